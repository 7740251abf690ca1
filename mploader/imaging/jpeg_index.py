"""Where each part of a JPEG's scan starts, kept in shared memory for all workers.

An entry is found by a 128-bit hash of the file's bytes, so it serves any source, and a file that
has changed is simply another file. Entries hang in chains from a table of heads. Each is written
first and made a head afterwards, with one store, so it is whole or it is absent. If two processes
make heads at once, one entry is lost, and is made again when its file is next read.
"""

from __future__ import annotations

import contextlib
import functools
import os
import struct
from collections.abc import Callable
from multiprocessing.context import get_spawning_popen

import numpy as np

from mploader import ranks
from mploader.extras import require
from mploader.workers.platform import memory
from mploader.workers.transport import job_pickle
from mploader.workers.transport.arena import ALIGNMENT, Arena

MOST_BYTES = 4 << 30
_SHARE_OF_MEMORY = 8
_BYTES_PER_HEAD = 4096
_ENTRY = struct.Struct("=16sqq")  # the hash, the next entry's offset, and how many marks follow


class ScanIndex:
    """Remembers positions inside JPEG files, so that a crop can be decoded from the nearest one.

    It takes no memory until it is opened, and is shared with the workers that start after that.

    The ranks on a machine share one. Any other copy of it starts empty.
    """

    def __init__(self, budget: int | None = None) -> None:
        self._budget, self._owner, self._images = budget, os.getpid(), 0
        self._arena: Arena | None = None
        self._tried, self._start, self._heads = False, 0, 0

    def expect(self, images: int) -> None:
        """Opens the index at the second image, unless this process is a short-lived worker."""
        self._images += images
        if self._images > 1 and self._owner == os.getpid():
            self.open()

    def open(self) -> None:
        """Takes the shared memory. The index stays empty if the system refuses it."""
        if self._tried:
            return
        self._tried, job, budget = True, ranks.job(), self._budget
        if budget is None:
            sharers = _SHARE_OF_MEMORY * (1 if job else ranks.local_count())
            budget = min(memory.available() // sharers, MOST_BYTES)
        with contextlib.suppress(OSError):
            arena = Arena(budget, job and (job, "JPEG index"))
            heads = arena.size // _BYTES_PER_HEAD
            start = arena.agreed("heads", lambda: arena.claim(heads * ALIGNMENT)) // ALIGNMENT
            if start + heads <= len(arena.words):
                self._arena, self._start = arena, start
                self._heads = heads  # last, since other threads may be looking

    def __reduce__(self) -> tuple[object, ...]:
        if get_spawning_popen() is None:
            return ScanIndex, (self._budget,)
        self.open()
        return ScanIndex, (self._budget,), vars(self)

    def __bool__(self) -> bool:
        return self._heads > 0

    def find(self, data: memoryview, marks: np.ndarray, strict: bool = False) -> tuple[bytes, bool]:
        """A file's key, and whether its marks are known. If so they are copied to ``marks``.

        A ``strict`` reader proves more of a file, and so has keys of its own.
        """
        key = _hash()(data, int(strict))
        return key, self.lookup(key, marks)

    def lookup(self, key: bytes, marks: np.ndarray) -> bool:
        """Whether that many marks were added under this key. If so they are copied to ``marks``."""
        arena = self._arena
        assert arena is not None
        at = int(arena.words[self._head(key)])
        while at:
            found, following, count = _ENTRY.unpack_from(arena.bytes.data, at)
            if found == key and count == len(marks):
                first = (at + _ENTRY.size) // ALIGNMENT
                marks[:] = arena.words[first : first + count]
                return True
            at = following
        return False

    def add(self, key: bytes, marks: np.ndarray) -> None:
        """Keep a file's marks, if there is room."""
        arena = self._arena
        assert arena is not None
        head = self._head(key)
        entry = _ENTRY.pack(key, arena.words[head], len(marks)) + marks.tobytes()
        if arena.write(at := arena.claim(len(entry)), entry):
            arena.writable_words[head] = at

    def _head(self, key: bytes) -> int:
        return self._start + int.from_bytes(key[:8]) % self._heads


@functools.cache
def _hash() -> Callable[[memoryview, int], bytes]:
    return require("xxhash", "vision").xxh3_128_digest


job_pickle.SHARED_TESTS.append(lambda value: type(value) is ScanIndex)
