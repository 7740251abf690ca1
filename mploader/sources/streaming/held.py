"""The unpacked blocks that one process holds, and the threads that fetch the next ones.

A block is fetched by one of a machine's processes, which leaves it in the disk cache for the others
to map. A mapped block cannot be evicted. One that finds no room there stays in its process's
memory, so the cache never passes its limit.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np

from mploader.plan.block_orders import MOST_BLOCKS, WINDOW_BYTES
from mploader.sources.streaming.blocks import Unpacking
from mploader.storage import mappings
from mploader.storage.change_detection import FileChanged
from mploader.storage.disk_cache import DiskCache, Entry
from mploader.storage.object_store import OBJECTS_AT_ONCE, concurrently
from mploader.storage.remote import downloads

_THREADS_AHEAD = 16
_TRAILER = np.dtype([("rows", np.int64), ("entries", np.int64)])


class Unpacked(NamedTuple):
    """A block's ``data``, with the addresses of its bytes and of its rows' entries."""

    data: np.ndarray
    rows: int
    origin: int
    entries: int

    @classmethod
    def of(cls, data: np.ndarray) -> Unpacked:
        rows, entries = data[-_TRAILER.itemsize :].view(_TRAILER)[0].tolist()
        return cls(data, rows, data.ctypes.data, data.ctypes.data + entries)


class Supply(NamedTuple):
    """For a block's number: its name in the ``cache``, and its bytes with its rows' entries."""

    cache: DiskCache
    name: Callable[[int], str]
    unpack: Callable[[int], Unpacking]


class HeldBlocks:
    """It holds the blocks that are expected. If none are, it holds the last two windows' worth."""

    def __init__(self) -> None:
        self._held: dict[int, Unpacked] = {}
        self._expected: list[int] | None = None
        self._is_new = False  # nothing has been done about those yet
        self._begin()

    def _begin(self) -> None:
        self._process, self._lock = os.getpid(), threading.Lock()
        self._loading = defaultdict[int, threading.Lock](threading.Lock)
        self._queue, self._threads = deque[int](), 0

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return HeldBlocks, ()

    def expect(self, blocks: np.ndarray | None) -> None:
        if (listed := None if blocks is None else blocks.tolist()) != self._expected:
            self._expected, self._is_new = listed, True

    def get(self, blocks: list[int], supply: Supply) -> list[Unpacked]:
        """These blocks. Those that are expected after them are fetched in the background."""
        if self._process != os.getpid():
            self._begin()
        found = {block: self._held.get(block) for block in blocks}
        missing = [block for block in blocks if found[block] is None]
        if missing and not set(missing).issubset(self._expected or ()):
            self._expected = None
        is_new, self._is_new = self._is_new, False
        if missing or is_new:
            self._drop_others(blocks)
        # Workers start at different blocks, and wait for each other's only when no other is left.
        missing = np.roll(missing, os.getpid() * OBJECTS_AT_ONCE).tolist()
        for patience in (0, -1):
            load = functools.partial(self._load, supply=supply, patience=patience)
            found.update(zip(missing, concurrently(load, missing, OBJECTS_AT_ONCE), strict=True))
            missing = [block for block in missing if found[block] is None]
        if is_new:
            self._fetch_ahead(supply)
        return [unpacked for unpacked in found.values() if unpacked]

    def check(self) -> None:
        """Raise unless what has been read from the mapped blocks is sound."""
        if mappings.has_failed(id(self)):
            raise FileChanged(f"a block in {downloads().folder} was cut short, or its disk failed")

    def _drop_others(self, needed: list[int]) -> None:
        with self._lock:
            held, expected = self._held, self._expected
            kept = {*needed, *(expected or ())}
            size = 0
            for count, block in enumerate(reversed(list(held))):
                size += held[block].data.nbytes
                is_spare = (
                    expected is not None or size > 2 * WINDOW_BYTES or count > 2 * MOST_BLOCKS
                )
                if is_spare and block not in kept:
                    del held[block]
                    self._loading.pop(block, None)

    def _fetch_ahead(self, supply: Supply) -> None:
        with self._lock:
            self._queue = deque(b for b in self._expected or () if b not in self._held)
            more = max(min(len(self._queue), _THREADS_AHEAD) - self._threads, 0)
            self._threads += more
        for _ in range(more):
            threading.Thread(target=self._work, args=[supply], name="mploader-ahead").start()

    def _work(self, supply: Supply) -> None:
        while True:
            with self._lock:
                if not (self._queue and threading.main_thread().is_alive()):
                    self._threads -= 1
                    return
                block = self._queue.popleft()
            try:
                self._load(block, supply, 0)
            except Exception:  # it is raised again when the block is needed
                with self._lock:
                    self._queue.clear()

    def _load(self, block: int, supply: Supply, patience: float) -> Unpacked | None:
        """With no ``patience``, it gives None for a block that another process is fetching."""
        with self._lock:
            own_lock = self._loading[block]
        with own_lock:
            if (unpacked := self._held.get(block)) is None:
                if (data := self._data(block, supply, patience)) is None:
                    return None
                unpacked = Unpacked.of(data)
                with self._lock:
                    self._held[block] = unpacked
            return unpacked

    def _data(self, block: int, supply: Supply, patience: float) -> np.ndarray | None:
        cache, name = supply.cache, supply.name(block)
        name = f"{name[:2]}/{name}"
        if entry := cache.find(name):
            return self._mapped(entry)
        with cache.lock(name, patience) as is_ours:
            if entry := cache.find(name):
                return self._mapped(entry)
            if not (is_ours or patience):
                return None
            parts = _laid_out(*supply.unpack(block))

            def write(out: BinaryIO) -> None:
                out.writelines(part.data for part in parts)

            with contextlib.suppress(OSError):  # it need not be kept to be read
                if entry := cache.offer(name, write, sum(map(len, parts))):
                    return self._mapped(entry)
            return np.concatenate(parts)

    def _mapped(self, entry: Entry) -> np.ndarray:
        """The mapping keeps the entry's lock."""
        with entry.open() as file:
            return mappings.mapped(file, os.fstat(entry.descriptor).st_size, id(self))


def _laid_out(data: Sequence[bytes | np.ndarray], entries: np.ndarray) -> list[np.ndarray]:
    """The bytes, then the entries at a multiple of eight, and then where those are."""
    parts = [np.frombuffer(part, np.uint8) for part in data]
    size = sum(map(len, parts))
    trailer = np.array([(len(entries), size + -size % 8)], _TRAILER)
    rest = np.ascontiguousarray(entries, np.int64).reshape(-1), trailer
    return [*parts, np.zeros(-size % 8, np.uint8), *(part.view(np.uint8) for part in rest)]
