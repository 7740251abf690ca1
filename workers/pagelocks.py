"""Page-locks slots for CUDA, so that a GPU copies straight from them.

CUDA stages a copy from memory that is not locked, and refuses one from memory that is partly so.
It also refuses to lock a page twice, so the locks belong to the process and not to any one loader.
Each lasts as long as its slot. A copy from locked memory runs on after its call returns, and
torch does not know to hold the batch, so such slots must never reach the user's own code.
"""

from __future__ import annotations

import contextlib
import math
import os
import threading
import weakref
from typing import Any

from mploader.workers.transport import slots

_MOST_BYTES = 8 << 30  # locked memory cannot be swapped; past this, copies are staged by CUDA
_PAGE_BYTES = 4096
_FOR_EVERY_DEVICE = 1  # cudaHostRegisterPortable


class _Lock:
    """A slot's first ``size`` bytes, which CUDA has locked, and the streams that read them."""

    def __init__(self, cudart: Any, slot: slots.Slot, size: int) -> None:
        self._cudart = cudart
        self.size, self.streams = size, set[Any]()
        self._address, self._owner = slot.address, os.getpid()
        self._memory = slot.memory  # stays mapped until it is unlocked
        self.end = weakref.finalize(slot, self._unlock)
        self.end.atexit = False

    def reaches(self, stop: int) -> bool:
        return stop <= self._address + self.size

    def _unlock(self) -> None:
        _locks.pop(self._address, None)
        if self._owner == os.getpid():
            with contextlib.suppress(RuntimeError):  # CUDA has shut down
                for stream in self.streams:
                    stream.synchronize()
                self._cudart.cudaHostUnregister(self._address)
        del self._memory


_locks: dict[int, _Lock] = {}  # by address
_refused_bytes = math.inf  # CUDA would not lock so many in all, and is not asked for each batch
_changing = threading.RLock()


def cover(cudart: Any, address: int, nbytes: int, stream: object) -> bool:
    """Leave all or none of these bytes locked, which ``stream`` is about to read.

    It is False if CUDA refused a lock, and then CUDA keeps that error for this thread's next check.
    """
    global _refused_bytes
    with _changing:
        lock = _lock_at(address)
        if lock and lock.reaches(address + nbytes):
            lock.streams.add(stream)
            return True
        # A small copy is not worth a lock of its own.
        slot = slots.shared_slot_at(address) if lock or nbytes >= slots.SMALL_BYTES else None
        if slot is None:
            if lock:  # its slot has been retired
                lock.end()
            return True
        # A block's later batches lie further on in the slot, so take room for them too.
        needed = max(address + nbytes - slot.address, slot.filled)
        size = min(-(-needed // _PAGE_BYTES) * _PAGE_BYTES, slot.size)
        if lock := _locks.get(slot.address):
            lock.end()
            size = min(max(size, lock.size * 2), slot.size)
        total = size + sum(each.size for each in list(_locks.values()))
        if total > _MOST_BYTES or total >= _refused_bytes:
            return True
        if int(cudart.cudaHostRegister(slot.address, size, _FOR_EVERY_DEVICE)):
            _refused_bytes = total
            return False
        lock = _locks[slot.address] = _Lock(cudart, slot, size)
        lock.streams.add(stream)
        return True


def _lock_at(address: int) -> _Lock | None:
    for start, lock in list(_locks.items()):
        if start <= address < start + lock.size:
            return lock
    return None


def end_all() -> None:
    global _refused_bytes
    with _changing:
        _refused_bytes = math.inf
        for lock in list(_locks.values()):
            lock.end()


def _in_child() -> None:
    global _changing
    _changing = threading.RLock()


# The driver may keep locked pages from a child, and new workers inherit our slots.
os.register_at_fork(before=end_all, after_in_child=_in_child)
