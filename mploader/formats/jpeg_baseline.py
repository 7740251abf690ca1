"""Hands baseline JPEG files to our kernels, which decode only the windows that are wanted.

They give libjpeg-turbo's pixels. Whether a file is theirs depends on nothing but the file.
"""

from __future__ import annotations

import functools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mploader.blocks import bulk
from mploader.blocks.columns import bounds_of
from mploader.formats.jpeg_index import ScanIndex

HEIGHT, WIDTH, UNITS, SCAN_BYTES, ADDRESS, LENGTH = range(6)  # the columns of a survey
MARK_BYTES = 512  # of the scan for each mark, at the least
LEAST_INDEXED_BYTES = 8 << 10
_KEPT_STREAM_BYTES = 16 << 20


def survey(files: Sequence[np.ndarray], wanted: bool = True) -> np.ndarray:
    """A row for each of these byte vectors. Its height is 0 unless the header is one of ours."""
    found = np.zeros((len(files), 6), np.int64)
    if wanted and any(len(file) and file[0] == 0xFF for file in files):  # or nothing is loaded
        found[:, ADDRESS], found[:, LENGTH] = [*map(bulk.address, files)], [*map(len, files)]
        _kernels().jpeg_header.survey(found, *_scratch.space(0, 0)[:2])
    return found


def decoder(
    files: Sequence[np.ndarray],
    found: np.ndarray,
    windows: np.ndarray,
    places: np.ndarray,
    index: ScanIndex | None,
) -> Callable[[int, int, np.ndarray, int], int]:
    """A function ``(first, stop, out, origin)`` that writes the RGB of those files' ``windows``.

    ``found`` is their survey. A window is a top, left, bottom and right, and a place is where it
    starts in the vector ``out``, after ``origin``, and its pitch. The function stops at a file that
    is unusual or damaged, and returns its number, or else ``stop``. That never depends on the
    window: only a sound file is ever indexed, and one that is not indexed is read to its end.
    """
    if not found[:, HEIGHT].any():
        return lambda first, *_: first
    inside = (
        (windows[:, :2] >= 0) & (windows[:, :2] < windows[:, 2:]) & (windows[:, 2:] <= found[:, :2])
    )
    if (found[~inside.all(axis=1), HEIGHT]).any():
        raise IndexError("each window must lie in its image")
    units, sizes = np.maximum(found[:, UNITS], 1), np.maximum(found[:, SCAN_BYTES], 1)
    cropped = (windows[:, 2:] - windows[:, :2] != found[:, [HEIGHT, WIDTH]]).any(axis=1)
    indexed = cropped & (found[:, SCAN_BYTES] > LEAST_INDEXED_BYTES) & bool(index)
    every = np.minimum(np.where(indexed, -(-units * MARK_BYTES // sizes), units), units)
    bounds = bounds_of(counts := -(-units // every))
    marks, marked = np.empty(bounds[-1], np.int64), np.zeros(len(files), bool)
    jobs = np.column_stack([found, windows, places, bounds[:-1], counts, every])
    space = _scratch.space(*found[:, [WIDTH, SCAN_BYTES]].max(axis=0).tolist())
    unsought = deque(
        (n, marks[bounds[n] : bounds[n + 1]]) for n in np.flatnonzero(indexed).tolist()
    )
    unknown: deque[tuple[int, bytes, np.ndarray]] = deque()

    def decode(first: int, stop: int, out: np.ndarray, origin: int) -> int:
        while index and unsought and unsought[0][0] < stop:
            number, its = unsought.popleft()
            key, marked[number] = index.find(files[number].data, its)
            if not marked[number]:
                unknown.append((number, key, its))
        done: int = _kernels().decode_files(jobs, first, stop, marks, marked, out, origin, space)
        while index and unknown and unknown[0][0] < done:
            number, key, its = unknown.popleft()
            if number >= first:
                index.add(key, its)
        return done

    return decode


@functools.cache
def _kernels() -> Any:
    from mploader.kernels import jpeg

    return jpeg


class _Scratch(threading.local):
    """A thread's working memory, which each image reuses."""

    _width = _scan_bytes = -1

    def space(self, width: int, scan_bytes: int) -> tuple[np.ndarray, ...]:
        if scan_bytes > _KEPT_STREAM_BYTES:
            return _kernels().workspace(width, scan_bytes)
        if width > self._width or scan_bytes > self._scan_bytes:
            self._width, self._scan_bytes = (
                max(width, self._width),
                max(2 * scan_bytes, self._scan_bytes),
            )
            self._arrays: tuple[np.ndarray, ...] = _kernels().workspace(
                self._width, self._scan_bytes
            )
        return self._arrays


_scratch = _Scratch()
