"""Shared memory that any process may add to, and that nobody changes afterwards.

It is one sparse file with no name. Processes claim their parts by moving the offset of the
descriptor that they share, which the kernel does atomically, so there is no lock for a killed
process to keep: it only leaves a gap.
"""

from __future__ import annotations

import mmap
import os
import weakref
from multiprocessing import reduction
from typing import Any

import numpy as np

from mploader.workers import memory, shipping, system

ALIGNMENT = 8
_CHECK_BYTES = 16 << 20  # claimed between two looks at the memory that is left


class Arena:
    """Takes at most ``budget`` bytes, and stops early if other uses leave little memory."""

    def __init__(self, budget: int | None) -> None:
        room = memory.available()
        ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
        share = room // 2 // max(int(ranks) if ranks.isdigit() else 1, 1)
        self._floor = room // 4
        size = min(share if budget is None else budget, room - self._floor)
        self.size = max(size - size % ALIGNMENT, ALIGNMENT)
        self._attach(system.memory_file(self.size))
        self.claim(ALIGNMENT)  # so that no part has the offset 0

    def _attach(self, descriptor: int) -> None:
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)
        self.bytes = np.frombuffer(
            system.map_file(descriptor, self.size, access=mmap.PROT_READ), np.uint8
        )
        self.words = self.bytes.view(np.int64)
        self.writable_words = np.frombuffer(system.map_file(descriptor, self.size), np.int64)

    def __getstate__(self) -> Any:
        return self.size, self._floor, reduction.DupFd(self._descriptor)

    def __setstate__(self, state: Any) -> None:
        self.size, self._floor, descriptor = state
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


shipping.SHARED_TESTS.append(lambda value: type(value) is Arena)
