"""Reused memory for large arrays. Fresh pages fill ten times slower than used ones.

A *slot* is one buffer. A *lease* is a new byte array over it, which every view made from it
keeps alive, so the death of the lease proves that nobody can see the slot any more.
"""

from __future__ import annotations

import bisect
import math
import mmap
import os
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import DTypeLike

from mploader.workers import system

SMALL_BYTES = 32 << 10  # below this, copying is cheaper than tracking
LARGE_BYTES = 8 << 20  # worth huge pages, and a message of its own when it is free again
MAX_LEASES = 512  # a mapping each; past it arrays get ordinary memory
MANY_LEASES = 16  # with more leases than this at an epoch's end, the user is collecting batches
_IDLE_S = 10.0
_ALIGNMENT = 64


class Slot:
    """One buffer, with the count of its holders: a lease, and the other process."""

    __slots__ = (
        "__weakref__",
        "address",
        "away",
        "backed",
        "filled",
        "holds",
        "idle_since",
        "memory",
        "number",
        "size",
        "stale",
    )

    def __init__(self, number: int, memory: mmap.mmap | memoryview) -> None:
        self.number = number
        self.memory = memory
        self.size = len(memory)
        self.address: int = np.frombuffer(memory, np.uint8).ctypes.data
        self.backed = self.size  # the bytes that can be stored to without a bus error
        self.filled = 0  # the most bytes that the reader has been sent in it
        self.holds = 0
        self.away = False
        self.stale = False  # inherited through fork, so missing from the page table
        self.idle_since = 0.0


class Leases:
    """The live leases on a set of slots."""

    def __init__(self) -> None:
        self._live: dict[int, tuple[weakref.ref[np.ndarray], Slot]] = {}
        self._dead: deque[weakref.ref[np.ndarray]] = deque()

    def __len__(self) -> int:
        return len(self._live) - len(self._dead)

    def lend(self, slot: Slot) -> np.ndarray:
        lease = np.frombuffer(slot.memory, np.uint8)
        # The callback runs no bytecode, so it cannot swallow a Ctrl-C.
        watch = weakref.ref(lease, self._dead.append)
        self._live[id(watch)] = watch, slot
        return lease

    def ended(self) -> Iterator[Slot]:
        """Yield each slot whose lease has died since the last call."""
        while self._dead:
            try:
                entry = self._live.pop(id(self._dead.popleft()), None)
            except IndexError:  # another thread took it
                return
            if entry:
                yield entry[1]

    def abandon(self) -> list[Slot]:
        """Stop watching, and return the slots that are still lent."""
        lent = [
            (key, slot) for key, (watch, slot) in self._live.copy().items() if watch() is not None
        ]
        # A fork calls this from any thread, so another may just have handed one back.
        return [slot for key, slot in lent if self._live.pop(key, None)]


class Pool:
    """Slots in this process's private memory."""

    def __init__(self) -> None:
        self._free: defaultdict[int, list[Slot]] = defaultdict(list)
        self._leases = Leases()

    @property
    def leased(self) -> int:
        return len(self._leases)

    def take(self, nbytes: int) -> np.ndarray:
        """Return at least ``nbytes`` of memory, reused once no view of it is left."""
        self._collect()
        if self._full():
            return _aligned_bytes(nbytes)
        size = 1 << (nbytes - 1).bit_length()  # untouched pages cost nothing
        try:
            # The last one freed may still be in cache.
            slot = (self._free[size] or self._free[2 * size]).pop()
        except IndexError:
            slot = self._create(size, nbytes)
        if slot.stale and isinstance(slot.memory, mmap.mmap):
            system.populate(slot.memory, nbytes)
            slot.stale = False
        slot.holds = 1
        lease = self._leases.lend(slot)
        if nbytes > slot.backed:
            system.commit(slot.memory, nbytes)
            slot.backed = nbytes
        return lease

    def trim(self, idle_s: float = _IDLE_S) -> list[Slot]:
        """Let go of the slots that have been free for ``idle_s``, and return them."""
        self._collect()
        cutoff = time.monotonic() - idle_s
        dropped = []
        for free in list(self._free.values()):
            while (oldest := free[:1]) and oldest[0].idle_since <= cutoff:
                dropped += oldest
                del free[:1]
        return dropped

    def rest(self) -> None:
        """Drop idle slots as an epoch ends. If many are leased, free them with their views."""
        if len(self._leases) > MANY_LEASES:
            self._leases.abandon()
        self.trim()

    def _full(self) -> bool:
        return len(self._leases) >= MAX_LEASES

    def _create(self, size: int, wanted: int) -> Slot:
        return Slot(0, _aligned_bytes(size).data)  # NumPy asks for huge pages

    def _collect(self) -> None:
        for slot in self._leases.ended():
            self._release(slot)

    def _release(self, slot: Slot) -> None:
        slot.holds -= 1
        if not slot.holds:
            slot.idle_since = time.monotonic()
            self._free[slot.size].append(slot)


class SharedPool(Pool):
    """Slots that this process fills and one other process reads.

    ``announce(number, size, descriptor)`` hands each new slot over, and closes the descriptor.
    Neither the pool nor the channel behind that has a lock. So once it has an ``owner``, any other
    thread gets ordinary memory, which is copied to a slot if it is sent.
    """

    def __init__(self, announce: Callable[[int, int, int], None], inherited: Sequence[Slot] = ()):
        super().__init__()
        self._announce = announce
        self.owner: int | None = None  # a thread
        self._slots: dict[int, Slot] = {}
        self._by_address: list[Slot] = []
        self._last_number = max((slot.number for slot in inherited), default=0)
        for slot in inherited:
            slot.holds, slot.stale = 1, True
            self._add(slot)
            self._release(slot)

    def take(self, nbytes: int) -> np.ndarray:
        if self.owner is not None and self.owner != threading.get_ident():
            return _aligned_bytes(nbytes)
        return super().take(nbytes)

    def find(self, address: int, nbytes: int) -> Slot | None:
        """The slot that holds these bytes, if there is one."""
        index = bisect.bisect(self._by_address, address, key=_address) - 1
        if index < 0:
            return None
        slot = self._by_address[index]
        return slot if address + nbytes <= slot.address + slot.size else None

    def send(self, slot: Slot) -> None:
        slot.away = True
        slot.holds += 1

    def take_back(self, number: int) -> None:
        if slot := self._slots.get(number):
            slot.away = False
            self._release(slot)

    def forget(self, number: int) -> None:
        if slot := self._slots.pop(number, None):
            self._by_address.remove(slot)

    def _full(self) -> bool:
        return False  # the reader bounds what it holds

    def _create(self, size: int, wanted: int) -> Slot:
        descriptor = system.memory_file(size)
        self._last_number += 1
        try:
            memory = system.map_file(descriptor, size)
        except OSError:
            os.close(descriptor)
            raise
        if wanted >= LARGE_BYTES:
            system.use_huge_pages(memory, wanted)
        slot = Slot(self._last_number, memory)
        self._announce(slot.number, size, descriptor)
        self._add(slot)
        return slot

    def _add(self, slot: Slot) -> None:
        slot.backed = slot.filled
        self._slots[slot.number] = slot
        bisect.insort(self._by_address, slot, key=_address)


class ReaderSlots:
    """The reader's side of a ``SharedPool``. It can outlive its writer and serve the next one."""

    def __init__(self) -> None:
        self.slots: dict[int, Slot] = {}
        self.leases = Leases()
        self.returned: list[int] = []  # not yet told to the writer
        self.retired: list[int] = []
        self.largest = 0  # of the slots that it has mapped, in bytes
        _readers.add(self)

    def retire_leased(self) -> None:
        """Give up the slots that arrays still view. Each is unmapped with its last view."""
        for slot in self.leases.abandon():
            self.slots.pop(slot.number, None)
            self.retired.append(slot.number)

    def hand_to_new_worker(self) -> list[Slot]:
        """The slots that a new, forked writer may fill. The old writer must be gone."""
        self.retire_leased()
        self.leases, self.returned, self.retired = Leases(), [], []
        return list(self.slots.values())


def _address(slot: Slot) -> int:
    return slot.address


_readers: weakref.WeakSet[ReaderSlots] = weakref.WeakSet()
_pool = Pool()


def shared_slot_at(address: int) -> Slot | None:
    """The slot, filled by another process, that holds this address."""
    for reader in list(_readers):
        for slot in list(reader.slots.values()):
            if slot.address <= address < slot.address + slot.size:
                return slot
    return None


def current_pool() -> Pool:
    return _pool


def trim_private() -> None:
    """Let go of this process's free slots, unless they are a worker's, which its link trims."""
    if not isinstance(_pool, SharedPool):
        _pool.trim(0)


def use_pool(pool: Pool) -> None:
    """Make ``empty`` draw from ``pool``, as a worker does so that results need no copy."""
    global _pool
    _pool = pool


def empty(shape: Sequence[int], dtype: DTypeLike, pool: Pool | None = None) -> np.ndarray:
    """``numpy.empty`` in reused memory, which in a worker is shared with the coordinator.

    Use it for results and temporaries, and not for arrays that outlive the task.
    """
    kind: np.dtype = np.dtype(dtype)
    nbytes = math.prod(shape) * kind.itemsize
    if nbytes < SMALL_BYTES or kind.hasobject or kind.kind == "T":
        return np.empty(shape, kind)
    return np.ndarray(shape, kind, (pool or _pool).take(nbytes))


def aligned(shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
    """Allocate an array of numbers as ``empty`` does, starting on a cache line."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    return np.ndarray(
        shape, dtype, (_aligned_bytes if nbytes < SMALL_BYTES else _pool.take)(nbytes)
    )


def _aligned_bytes(nbytes: int) -> np.ndarray:
    memory = np.empty(nbytes + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + nbytes]


def _before_fork() -> None:
    # The child may keep these views for as long as it likes, and we would never hear of it.
    for reader in list(_readers):
        reader.retire_leased()


def _in_child() -> None:
    use_pool(Pool())
    for reader in list(_readers):
        reader.slots.clear()


os.register_at_fork(before=_before_fork, after_in_child=_in_child)
