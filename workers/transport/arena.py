"""Shared memory that any process may add to, and that nobody changes afterwards.

It is one sparse file with no name. Processes claim their parts by moving the offset of the
descriptor that they share, which the kernel does atomically, so there is no lock for a killed
process to keep: it only leaves a gap.
"""

from __future__ import annotations

import mmap
import os
import weakref
from collections.abc import Callable
from multiprocessing import reduction
from typing import Any, TypeVar

import numpy as np

from mploader import ranks
from mploader.workers import system
from mploader.workers.platform import memory
from mploader.workers.transport import job_pickle, rendezvous

ALIGNMENT = 8
_CHECK_BYTES = 16 << 20  # claimed between two looks at the memory that is left

T = TypeVar("T")


class Arena:
    """Takes at most ``budget`` bytes, and stops early if other uses leave little memory.

    Processes on this machine that give the same ``name`` get the same arena.
    """

    def __init__(self, budget: int | None, name: object = None) -> None:
        self.name = name
        if name is None:
            self._create(budget, ranks.local_count())
        elif offer := rendezvous.agree(name, self, lambda: self._create(budget, 1)):
            (self.size, self._floor), (descriptor,) = offer
            self._attach(descriptor)

    def _create(self, budget: int | None, sharers: int) -> rendezvous.Offer:
        room = memory.available()
        self._floor = room // 4
        size = min(room // 2 // sharers if budget is None else budget, room - self._floor)
        self.size = max(size - size % ALIGNMENT, ALIGNMENT)
        self._attach(system.memory_file(self.size))
        self.claim(ALIGNMENT)  # so that no part has the offset 0
        return (self.size, self._floor), [self._descriptor]

    def agreed(self, key: object, make: Callable[[], T]) -> T:
        """What ``make`` returns in the first process of this arena that asks for ``key``."""
        if self.name is None:
            return make()
        made = []

        def offer() -> rendezvous.Offer:
            made.append(make())
            return made[0], []

        theirs = rendezvous.agree((self.name, os.fstat(self._descriptor).st_ino, key), self, offer)
        return theirs[0] if theirs else made[0]

    def _attach(self, descriptor: int) -> None:
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)
        self.bytes = np.frombuffer(
            system.map_file(descriptor, self.size, access=mmap.PROT_READ), np.uint8
        )
        self.words = self.bytes.view(np.int64)
        self.writable_words = np.frombuffer(system.map_file(descriptor, self.size), np.int64)

    def __getstate__(self) -> tuple[int, int, object]:
        return self.size, self._floor, reduction.DupFd(self._descriptor)

    def __setstate__(self, state: tuple[int, int, Any]) -> None:
        self.name, (self.size, self._floor, descriptor) = None, state
        self._attach(descriptor.detach())

    @property
    def used(self) -> int:
        return min(os.lseek(self._descriptor, 0, os.SEEK_CUR), self.size)

    def claim(self, nbytes: int) -> int:
        """The offset of a new part. What of it lies beyond ``size`` does not exist."""
        nbytes += -nbytes % ALIGNMENT
        start = os.lseek(self._descriptor, nbytes, os.SEEK_CUR) - nbytes
        if self.is_short(start, nbytes):
            self.close()
            return self.size
        return start

    def is_short(self, used: int, more: int) -> bool:
        """Whether taking ``more`` would leave too little memory. It looks now and then."""
        due = used // _CHECK_BYTES != (used + more) // _CHECK_BYTES
        return due and memory.available() - more < self._floor

    def close(self) -> None:
        """Refuse all later claims."""
        os.lseek(self._descriptor, self.size, os.SEEK_CUR)

    def read(self, offset: int, nbytes: int) -> bytes:
        """A copy of a part. Where nothing was written, that takes no memory."""
        return os.pread(self._descriptor, nbytes, offset)

    def write(self, offset: int, data: Any) -> bool:
        """Fill a claimed part. It fails with False, where a store to a mapping would kill."""
        left = memoryview(data)
        if offset + len(left) > self.size:
            return False
        try:
            while left:
                count = os.pwrite(self._descriptor, left, offset)
                left, offset = left[count:], offset + count
        except OSError:
            self.close()
            return False
        return True


job_pickle.SHARED_TESTS.append(lambda value: type(value) is Arena)
