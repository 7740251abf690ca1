"""A file object over ``File.read_ranges``, for libraries that read some parts of a remote file."""

from __future__ import annotations

import functools
import io
import os
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from mploader.storage.change_detection import FileChanged
from mploader.storage.file import File
from mploader.storage.object_store import RANGES_AT_ONCE, Range
from mploader.storage.remote import downloads

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

BLOCK_BYTES = 4 << 20
_SMALL_BLOCK_BYTES = 256 << 10  # where it is not known what will be read
_GAP_BYTES = 4096  # which cost less to fetch than a request does
_BLOCKS_HELD = 8


def blocks_of(ranges: Iterable[Range], size: int) -> np.ndarray:
    """The start and stop of each request that it takes to fetch these ranges of a file.

    Neighbouring ranges are joined, and long ones are cut.
    """
    runs: list[list[int]] = []
    for start, stop in sorted((max(start, 0), min(stop, size)) for start, stop in ranges):
        if runs and start - runs[-1][1] <= _GAP_BYTES:
            runs[-1][1] = max(runs[-1][1], stop)
        else:
            runs.append([start, stop])
    blocks = [
        (first, min(first + BLOCK_BYTES, stop))
        for start, stop in runs
        for first in range(start, stop, BLOCK_BYTES)
    ]
    return np.array(blocks, np.int64).reshape(-1, 2)


def read_once(file: File, ranges: Sequence[Range]) -> list[bytes]:
    """As ``File.read_ranges``, but what is fetched is not kept, and a long range comes in parts."""
    if not ranges:
        return []
    remote = file.remote
    if not remote or not remote.is_versioned() or remote.cached(downloads()):
        return file.read_ranges(ranges)
    parts = [
        [(a, min(a + BLOCK_BYTES, b)) for a in range(start, b, BLOCK_BYTES)] for start, b in ranges
    ]
    wanted = [part for each in parts for part in each]
    try:
        pieces = remote.store.read_ranges(remote.key, remote.file_info(), wanted) if wanted else []
    except OSError as error:
        raise FileChanged(str(error)) from None
    # A server that knows nothing of ranges gives the whole object.
    found = {
        part: piece[slice(*part)] if len(piece) == file.size else piece
        for part, piece in zip(wanted, pieces, strict=True)
    }
    return [b"".join(map(found.__getitem__, each)) for each in parts]


class RangeReader(io.RawIOBase):
    """Reads ``file`` in whole ``blocks``, and what lies outside them exactly as it is asked for.

    All readers of the same blocks share them through the cache. One that must be fetched brings
    the next few with it. With ``at_once``, all are fetched now, and none is kept on the disk.
    """

    def __init__(self, file: File, blocks: np.ndarray, at_once: bool = False) -> None:
        self._file, self._position = file, 0
        self._starts, self._stops = np.ascontiguousarray(blocks.T)
        self._block: Callable[[int], bytes] = (
            read_once(file, [*map(tuple, blocks.tolist())]).__getitem__
            if at_once
            else functools.lru_cache(_BLOCKS_HELD)(functools.partial(_read_block, file, blocks))
        )

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        stop = self._file.size if size < 0 else min(self._position + size, self._file.size)
        pieces = []
        while (start := self._position) < stop:
            number = int(self._stops.searchsorted(start, "right"))
            first = int(self._starts[number]) if number < len(self._starts) else stop
            if first <= start:
                pieces.append(self._block(number)[start - first : stop - first])
            else:
                pieces += self._file.read_ranges([(start, min(first, stop))])
            self._position += len(pieces[-1])
        return b"".join(pieces)

    def readinto(self, buffer: WriteableBuffer) -> int:
        target = memoryview(buffer).cast("B")
        data = self.read(len(target))
        target[: len(data)] = data
        return len(data)


class Sequential(RangeReader):
    """For one pass over a file, behind a large buffer. It keeps nothing."""

    def __init__(self, file: File) -> None:
        super().__init__(file, blocks_of([], 0))

    def read(self, size: int = -1) -> bytes:
        start = min(self._position, end := self._file.size)
        self._position = end if size < 0 else min(start + size, end)
        return read_once(self._file, [(start, self._position)])[0]


def reader_of(content: File | np.ndarray) -> RangeReader | io.BytesIO:
    """A file object for a library that finds its own way through a file, or through its bytes."""
    if not isinstance(content, File):
        return io.BytesIO(content.data)
    starts = np.arange(0, content.size if content.remote else 0, _SMALL_BLOCK_BYTES)
    stops = np.minimum(starts + _SMALL_BLOCK_BYTES, content.size)
    return RangeReader(content, np.column_stack([starts, stops]))


def _read_block(file: File, blocks: np.ndarray, number: int) -> bytes:
    wanted, *ahead = map(tuple, blocks[number : number + RANGES_AT_ONCE].tolist())
    return file.read_ranges([wanted], ahead)[0]
