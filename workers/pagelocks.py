"""Page-locks slots for CUDA, so that a GPU copies straight from them.

CUDA refuses to lock a page twice, so the locks belong to the process and not to any one loader.
Each lasts as long as its slot. A copy from locked memory runs on after its call returns, and
torch does not know to hold the batch, so such slots must never reach the user's own code.
"""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from typing import Any

from mploader.workers import slots

_MOST_BYTES = 8 << 30  # locked memory cannot be swapped; past this, copies are staged by CUDA
_PAGE_BYTES = 4096
_FOR_EVERY_DEVICE = 1  # cudaHostRegisterPortable


class _Lock:
    """The first ``size`` bytes of a slot, and the streams that have read them."""

    def __init__(self, cudart: Any, slot: slots.Slot, size: int) -> None:
        self._cudart = cudart
        if code := int(self._cudart.cudaHostRegister(slot.address, size, _FOR_EVERY_DEVICE)):
            raise RuntimeError(f"CUDA cannot page-lock {size:,} bytes: error {code}")
        self.size, self.streams = size, set[Any]()
        self._address, self._owner = slot.address, os.getpid()
        self._memory = slot.memory  # stays mapped until it is unlocked
        self.end = weakref.finalize(slot, self._unlock)
        self.end.atexit = False

    def _unlock(self) -> None:
        _locks.pop(self._address, None)
        if self._owner == os.getpid():
            with contextlib.suppress(RuntimeError):  # CUDA has shut down
                for stream in self.streams:
                    stream.synchronize()
                self._cudart.cudaHostUnregister(self._address)
        del self._memory


_locks: dict[int, _Lock] = {}  # by address
_changing = threading.RLock()


def cover(cudart: Any, address: int, nbytes: int, stream: Any) -> None:
    """Lock these bytes, which ``stream`` is about to read, if they lie in a shared slot."""
    slot = slots.shared_slot_at(address) if nbytes >= slots.SMALL_BYTES else None
    if slot is None:
        return
    needed = address + nbytes - slot.address
    with _changing:
        lock = _locks.get(slot.address)
        if lock is None or lock.size < needed:
            # A block's later batches lie further on in the slot, so take room for them too.
            size = min(-(-max(needed, slot.filled) // _PAGE_BYTES) * _PAGE_BYTES, slot.size)
            if lock:
                lock.end()
                size = min(max(size, lock.size * 2), slot.size)
            if size + sum(each.size for each in list(_locks.values())) > _MOST_BYTES:
                return
            lock = _locks[slot.address] = _Lock(cudart, slot, size)
        lock.streams.add(stream)


def end_all() -> None:
    with _changing:
        for lock in list(_locks.values()):
            lock.end()


def _in_child() -> None:
    global _changing
    _changing = threading.RLock()


# The driver may keep locked pages from a child, and new workers inherit our slots.
os.register_at_fork(before=end_all, after_in_child=_in_child)
