"""The pass that counts files which nothing describes. Ranks share it, and its result is kept."""

from __future__ import annotations

import base64
import contextlib
import json
import os
import time
import zlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from mploader import ranks
from mploader.plan.block_orders import WINDOW_BYTES
from mploader.sources.streaming.blocks import UNCOUNTED, Block, BlockFormat
from mploader.storage.cache_folders import cache_folder, make_folders
from mploader.storage.disk_cache import DiskCache, digest
from mploader.storage.file import File
from mploader.storage.object_store import OBJECTS_AT_ONCE, concurrently
from mploader.storage.remote import downloads, limit_bytes
from mploader.workers.executors.base import log

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

_PATIENCE_S, _POLL_S = 30.0, 0.02  # for another rank to count one more file
_WORTH_TELLING_BYTES = 1 << 30
_KEPT_SHARE = 0.25  # of the cache. Data that fits in it is downloaded once, for the epochs too.


def name_of(form: BlockFormat, file: File) -> str:
    """A name for this version of a file, as this format reads it."""
    return digest(form.name, str(file.path), file.version)


def counted_blocks(
    form: BlockFormat, numbers: Sequence[int], done: Callable[[File], object] | None = None
) -> list[list[Block]]:
    """The blocks of these files. ``done`` is called with each file that is finished."""
    cache = DiskCache(cache_folder() / "counts")
    files = {number: form.files[number] for number in numbers}
    names = {number: name_of(form, file) for number, file in files.items()}
    total = sum(file.size for file in files.values())
    found: dict[int, bytes] = {}

    def keep(number: int, text: bytes) -> None:
        found[number] = text
        with contextlib.suppress(OSError):  # a full disk
            cache.put(names[number], lambda out: out.write(text))

    def count(number: int) -> bytes:
        file = files[number]
        if number not in found:
            with cache.lock(names[number]):
                if entry := cache.find(names[number]):
                    found[number] = entry.read()
                else:
                    if file.remote and form.reads_to_count and total < _KEPT_SHARE * limit_bytes():
                        file.remote.fetch(downloads())
                    keep(number, json.dumps(file.verified(lambda: form.count(number))).encode())
        if done:
            done(file)
        return found[number]

    found |= {n: entry.read() for n, name in names.items() if (entry := cache.find(name))}
    left = sum(file.size for number, file in files.items() if number not in found)
    if left > _WORTH_TELLING_BYTES and form.reads_to_count and not done:
        log.warning(
            "mploader: reading %.1f GB to count its rows. `mploader index` does that once for all "
            "machines, and a pipeline with repeat() before shard() needs no count.",
            left / 1e9,
        )
    largest = max((file.size for file in files.values()), default=0)
    threads = min(max(2 * WINDOW_BYTES // max(largest, 1), 2), OBJECTS_AT_ONCE)
    if (store := ranks.group_store()) and not done:
        shared = _Shared(store, names)
        shared.publish(found)
        concurrently(lambda _: shared.take_turns(count), range(threads), threads)
        shared.collect(found, keep)
    # Ranks with no group but one cache start at different files, and find the others' counts.
    rank, world = ranks.place()
    concurrently(count, np.roll(numbers, len(numbers) * rank // world).tolist(), threads)
    return [list(map(Block._make, json.loads(found[number]))) for number in numbers]


class _Shared:
    """Divides files among a process group through its store. No rank has to take part."""

    def __init__(self, store: Store, names: dict[int, str]) -> None:
        self._store, self._numbers = store, list(names)
        self._next = f"mploader/counting {digest(list(names.values()))}"
        self._keys = {number: f"mploader/count {name}" for number, name in names.items()}

    def publish(self, found: dict[int, bytes]) -> None:
        for number, text in found.items():
            self._store.set(self._keys[number], text.decode())

    def take_turns(self, count: Callable[[int], bytes]) -> None:
        while (turn := self._store.add(self._next, 1) - 1) < len(self._numbers):
            number, text = self._numbers[turn], b""  # which tells the others to count it themselves
            if not self._store.check([self._keys[number]]):
                try:
                    text = count(number)
                finally:
                    self._store.set(self._keys[number], text.decode())

    def collect(self, found: dict[int, bytes], keep: Callable[[int, bytes], None]) -> None:
        """Take the others' counts, for as long as they keep coming."""
        for number in (number for number in self._numbers if number not in found):
            deadline = time.monotonic() + _PATIENCE_S
            while not (is_there := self._store.check([self._keys[number]])):
                if time.monotonic() > deadline:
                    break
                time.sleep(_POLL_S)
            if is_there and (text := self._store.get(self._keys[number])):
                keep(number, text)


class Tally:
    """The rows of each of ``size`` blocks, as far as any process of this machine has met them."""

    def __init__(self, name: str, size: int) -> None:
        self._name, self._read = name, 0
        self.counts = np.full(size, UNCOUNTED)

    def _open(self, flags: int) -> int:
        make_folders(folder := cache_folder() / "counts")
        return os.open(folder / f"{self._name}.log", flags | os.O_NOFOLLOW, 0o600)

    def add(self, blocks: np.ndarray, counts: np.ndarray) -> None:
        if (is_new := self.counts[blocks] == UNCOUNTED).any():
            self.counts[blocks] = counts
            notes = np.column_stack([blocks, counts, _seal(blocks, counts)])[is_new]
            flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
            with contextlib.suppress(OSError), open(self._open(flags), "wb", 0) as file:
                file.write(notes.tobytes())

    def as_text(self) -> str:
        self.refresh()
        packed = zlib.compress(self.counts.astype("<i8").tobytes(), 1)
        return f"{self._name} {base64.b64encode(packed).decode()}"

    def add_text(self, text: str) -> None:
        name, _, packed = text.partition(" ")
        if name == self._name:
            counts = np.frombuffer(zlib.decompress(base64.b64decode(packed)), "<i8")
            self.refresh()
            self.add(known := np.flatnonzero(counts != UNCOUNTED), counts[known])

    def refresh(self) -> None:
        with contextlib.suppress(OSError), open(self._open(os.O_RDONLY), "rb") as file:
            start = file.seek(self._read)
            data = file.read()
            notes = np.frombuffer(data, np.int64, len(data) // 24 * 3).reshape(-1, 3)
            blocks, counts, seals = notes.T
            sound = (seals == _seal(blocks, counts)) & (blocks >= 0) & (blocks < len(self.counts))
            self.counts[blocks[sound]], self._read = counts[sound], start + notes.nbytes


def _seal(blocks: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Tells a note from what a crash or a full disk may leave."""
    return (blocks + 1) * 0x2545F4914F6CDD1D ^ counts
