"""Hands baseline JPEG files to our kernels, which decode only the windows that are wanted.

They give libjpeg-turbo's pixels. Whether a file is theirs depends on nothing but the file.
"""

from __future__ import annotations

import functools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from types import ModuleType

import numpy as np

from mploader.columns import bulk_copy
from mploader.imaging.jpeg_index import ScanIndex

HEIGHT, WIDTH, UNITS, SCAN_BYTES, ADDRESS, LENGTH = range(6)  # the columns of a survey
_WINDOW, _NEEDED, _OFFSET, _MARKS = slice(6, 10), slice(10, 14), 14, slice(15, 19)  # then, in a job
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
    jobs, space = np.zeros((len(files), _MARKS.stop), np.int64), _scratch.space(width, scan_bytes)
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
                every = min(-(-units * MARK_BYTES // size), units)
                held.append(marks := np.empty(-(-units // every), np.int64))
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


@functools.cache
def _kernels() -> ModuleType:
    from mploader.kernels.jpeg import decode as jpeg

    return jpeg


class _Scratch(threading.local):
    """A thread's working memory, which each image reuses."""

    _width = _scan_bytes = -1
    _arrays: tuple[np.ndarray, ...]

    def space(self, width: int, scan_bytes: int) -> tuple[np.ndarray, ...]:
        if scan_bytes > _KEPT_STREAM_BYTES:
            return _kernels().workspace(width, scan_bytes)
        if width > self._width or scan_bytes > self._scan_bytes:
            self._width = max(width, self._width)
            self._scan_bytes = max(2 * scan_bytes, self._scan_bytes)
            self._arrays = _kernels().workspace(self._width, self._scan_bytes)
        return self._arrays


_scratch = _Scratch()
