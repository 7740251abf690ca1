"""Hands baseline JPEG files to our kernels, which decode only the windows that are wanted.

They give libjpeg-turbo's pixels. Whether a file is theirs depends on nothing but the file.
"""

from __future__ import annotations

import functools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Self

import numpy as np

from mploader.columns import bulk_copy
from mploader.imaging.jpeg_index import ScanIndex

HEIGHT, WIDTH, UNITS, SCAN_BYTES, ADDRESS, LENGTH = range(6)  # the columns of a survey
_WINDOW, _NEEDED, _OFFSET, _MARKS = slice(6, 10), slice(10, 14), 14, slice(15, 19)  # then, in a job
_STRICT = 19  # the last column of a job
MARK_BYTES = 512  # of the scan for each mark, at the least
LEAST_INDEXED_BYTES = 8 << 10
_KEPT_STREAM_BYTES = 16 << 20


def read_headers(files: Sequence[np.ndarray], channels: int = 3) -> np.ndarray:
    """Reads each file's header into a row of a table whose columns are named above.

    The height is 0 for a file that our kernels cannot decode to that many ``channels``.
    """
    found = np.zeros((len(files), 6), np.int64)
    if channels and any(len(file) and file[0] == 0xFF for file in files):  # or nothing is loaded
        found[:, ADDRESS], found[:, LENGTH] = [*map(bulk_copy.address, files)], [*map(len, files)]
        _kernels().jpeg_header.read_headers(found, channels, *_scratch.space(0, 0)[:2])
    return found


def decoder(
    files: Sequence[np.ndarray],
    found: np.ndarray,
    windows: np.ndarray,
    needed: np.ndarray,
    offsets: np.ndarray,
    channels: int,
    index: ScanIndex | None,
) -> Callable[[int, int, np.ndarray, int], int]:
    """Returns a function that decodes a range of these files. ``read_headers`` gave ``found``.

    It stops at a file that is unusual or damaged, and returns its number, or else ``stop``. That
    never depends on the window: only a sound file is ever indexed, and one that is not indexed is
    read to its end.
    """
    _, width, _, scan_bytes, _, _ = found.max(axis=0).tolist()
    if not width:
        return lambda first, *_: first
    jobs, space = np.zeros((len(files), _STRICT + 1), np.int64), _scratch.space(width, scan_bytes)
    jobs[:, : _WINDOW.start], jobs[:, _WINDOW] = found, windows
    jobs[:, _NEEDED], jobs[:, _OFFSET] = needed, offsets
    indexable = index and scan_bytes > LEAST_INDEXED_BYTES
    unsought = deque(enumerate(jobs.tolist()) if indexable else ())
    unknown: deque[tuple[int, bytes, np.ndarray]] = deque()  # files whose marks are to be kept
    held: list[np.ndarray] = []  # the marks whose addresses are in ``jobs``

    def decode(first: int, stop: int, out: np.ndarray, origin: int) -> int:
        while index and unsought and unsought[0][0] < stop:
            number, job = unsought.popleft()
            height, width, units, size = job[:ADDRESS]
            if size > LEAST_INDEXED_BYTES and job[_NEEDED] != [0, 0, height, width]:
                every, marks = _blank_marks(units, size)
                held.append(marks)
                key, known = index.find(files[number].data, marks)
                jobs[number, _MARKS] = bulk_copy.address(marks), len(marks), every, known
                unknown.extend([] if known else [(number, key, marks)])
        done: int = _kernels().decode_files(jobs, first, stop, out, origin, channels, space)
        while index and unknown and unknown[0][0] < done:
            number, key, marks = unknown.popleft()
            if number >= first:
                index.add(key, marks)
        return done

    return decode


def _blank_marks(units: int, scan_bytes: int) -> tuple[int, np.ndarray]:
    """The units between a file's marks, and room for those."""
    every = min(-(-units * MARK_BYTES // scan_bytes), units)
    return every, np.empty(-(-units // every), np.int64)


class SoundFile:
    """One file whose whole scan has been decoded without a fault, now or by way of the index.

    Nothing in it overflows, so even a damaged one has the pixels that libjpeg-turbo gives.
    """

    __slots__ = ("_data", "_found", "_marks", "_noted", "_reads", "_whole", "shape")

    def __init__(self, data: np.ndarray, found: list[int], channels: int) -> None:
        self._data, self._found, self._reads = data, found, 0
        self.shape = found[HEIGHT], found[WIDTH], channels
        self._noted: tuple[int, ...] = (0, 0, 0, 0)
        self._marks: np.ndarray | None = None  # whose address is in ``_noted``
        self._whole: np.ndarray | None = None

    @classmethod
    def of(cls, content: bytes, shape: tuple[int, ...], index: ScanIndex | None) -> Self | None:
        """Return the file if it is sound, suits our kernels and has this shape, or else None."""
        data, survey = np.frombuffer(content, np.uint8), _scratch.survey
        survey[0] = 0, 0, 0, 0, bulk_copy.address(data), len(data)
        _kernels().jpeg_header.read_headers(survey, shape[2], *_scratch.space(0, 0)[:2])
        file = cls(data, found := survey[0].tolist(), shape[2])
        if file.shape != shape:
            return None
        if not index or found[SCAN_BYTES] <= LEAST_INDEXED_BYTES:
            return file if file._decode_whole() else None
        every, marks = _blank_marks(found[UNITS], found[SCAN_BYTES])
        key, known = index.find(data.data, marks, strict=True)
        file._marks, file._noted = marks, (bulk_copy.address(marks), len(marks), every, known)
        if not known:
            if not file._decode_whole():
                return None
            index.add(key, marks)
        return file

    @property
    def nbytes(self) -> int:
        return len(self._data) + (0 if self._whole is None else self._whole.nbytes)

    def read(self, top: int, left: int, height: int, width: int) -> tuple[np.ndarray, int, int]:
        """Pixels that hold this window, and its corner among them. Nobody may change them.

        A file that is cropped again and again is decoded whole. So is the next, from the start.
        """
        self._reads += 1
        if self._reads == 1:
            is_reused, _scratch.is_reused = _scratch.is_reused, False
        else:
            is_reused = _scratch.is_reused = True
        if self._whole is None and not is_reused and (height, width) != self.shape[:2]:
            out = np.empty((height, width, self.shape[2]), np.uint8)
            if self._decode(top, left, out):
                return out, 0, 0
        elif self._whole is None:
            self._decode_whole()
        if self._whole is None:
            raise RuntimeError("the index of JPEG files does not match this file")
        return self._whole, top, left

    def _decode_whole(self) -> bool:
        out = np.empty(self.shape, np.uint8)
        self._whole = out if self._decode(0, 0, out) else None
        return self._whole is not None

    def _decode(self, top: int, left: int, out: np.ndarray) -> bool:
        (height, width, channels), job = out.shape, _scratch.job
        window = top, left, height, width, top, left, top + height, left + width
        job[0] = *self._found, *window, 0, *self._noted, not self._noted[-1]
        space = _scratch.space(self._found[WIDTH], self._found[SCAN_BYTES])
        return bool(_kernels().decode_files(job, 0, 1, out.ravel(), 0, channels, space))


@functools.cache
def _kernels() -> ModuleType:
    from mploader.kernels.jpeg import decode as jpeg

    return jpeg


class _Scratch(threading.local):
    """A thread's working memory, which each image reuses."""

    _width = _scan_bytes = -1
    _arrays: tuple[np.ndarray, ...]

    def __init__(self) -> None:
        self.survey = np.zeros((1, LENGTH + 1), np.int64)
        self.job = np.zeros((1, _STRICT + 1), np.int64)
        self.is_reused = False  # whether the last ``SoundFile`` was read more than once

    def space(self, width: int, scan_bytes: int) -> tuple[np.ndarray, ...]:
        if scan_bytes > _KEPT_STREAM_BYTES:
            return _kernels().workspace(width, scan_bytes)
        if width > self._width or scan_bytes > self._scan_bytes:
            self._width = max(width, self._width)
            self._scan_bytes = max(2 * scan_bytes, self._scan_bytes)
            self._arrays = _kernels().workspace(self._width, self._scan_bytes)
        return self._arrays


_scratch = _Scratch()
