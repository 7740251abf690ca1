"""Instance masks that are given as pixels, while they follow their images."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np

from mploader.columns import columns
from mploader.columns.columns import Column, LazyColumn, Selection
from mploader.imaging.motions import Track
from mploader.workers.transport import slots


class Stacks(LazyColumn):
    """A column whose rows are (objects, height, width), held as a column with a row an object.

    Transforms then fuse on the masks as they do on images. ``blanks`` has an array for each row,
    with its dtype and any last axis. ``Outlines`` has the same methods for polygons.
    """

    dtype = np.dtype(object)

    def __init__(self, planes: Column, counts: np.ndarray, blanks: list[np.ndarray]) -> None:
        self.planes, self.counts, self.blanks = planes, counts, blanks

    @classmethod
    def of(cls, rows: list[np.ndarray]) -> Stacks:
        viewed = (row.view(np.uint8) if row.dtype == bool else row for row in rows)  # for kernels
        planes = [plane for row in viewed for plane in row]
        return cls(planes, np.array([len(row) for row in rows]), [row[:0] for row in rows])

    def __len__(self) -> int:
        return len(self.counts)

    def take(self, selection: Selection) -> Stacks:
        rows = np.arange(len(self))[selection]
        chosen = columns.spans(columns.bounds_of(self.counts)[rows], self.counts[rows])
        planes = columns.take(self.planes, chosen) if len(chosen) else []
        return Stacks(planes, self.counts[rows], [self.blanks[row] for row in rows.tolist()])

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Stacks:
        planes = columns.concat([part.planes for part in parts])
        counts = np.concatenate([part.counts for part in parts])
        return cls(planes, counts, [blank for part in parts for blank in part.blanks])

    def materialize(self) -> Column:
        return self

    def shapes(self) -> np.ndarray:
        """The shape that each row began with."""
        return np.column_stack([self.counts, [blank.shape[1:3] for blank in self.blanks]])

    def moved(self, move: Callable[[np.ndarray, Column], Column]) -> Stacks:
        """Transform the masks. ``move`` takes the row of each, and the column of them all."""
        if not len(self.planes):
            return self
        rows = np.arange(len(self)).repeat(self.counts)
        return Stacks(move(rows, self.planes), self.counts, self.blanks)

    def outlined(self) -> np.ndarray:
        """Whether each object of each row has any pixel."""
        return np.array([plane.any() for plane in columns.rows(self.planes)], bool)

    def _computed(self, wanted: np.ndarray) -> list[np.ndarray]:
        """Compute the masks that are ``wanted``, and no others. Each call may only want fewer."""
        if not isinstance(self.planes, list):
            chosen = np.flatnonzero(wanted)
            whole = len(chosen) == len(wanted) or isinstance(self.planes, np.ndarray)
            if whole:
                self.planes = columns.rows(self.planes)
            else:
                found = iter(columns.rows(columns.take(self.planes, chosen)) if len(chosen) else ())
                self.planes = [next(found) if is_wanted else None for is_wanted in wanted]
        return list(itertools.compress(self.planes, wanted))

    def extents(self, track: Track, wanted: np.ndarray) -> np.ndarray:
        """The left, top, right and bottom of each object's pixels, or zeros if it has none."""
        extents = np.zeros((len(wanted), 4), np.int64)
        for number, plane in zip(np.flatnonzero(wanted), self._computed(wanted), strict=True):
            plane = plane.reshape(plane.shape[:2])
            ys = np.flatnonzero(plane.any(axis=1))
            if len(ys):
                xs = np.flatnonzero(plane[ys[0] : ys[-1] + 1].any(axis=0))
                extents[number] = xs[0], ys[0], xs[-1] + 1, ys[-1] + 1
        return extents

    def drawn(self, track: Track, wanted: np.ndarray) -> Column:
        """The masks of the objects that are ``wanted``."""
        planes, rows = iter(self._computed(wanted)), []
        counts = np.diff(columns.bounds_of(wanted)[columns.bounds_of(self.counts)]).tolist()
        for count, size, blank in zip(counts, track.sizes.tolist(), self.blanks, strict=True):
            rows.append(slots.empty((count, *size, *blank.shape[3:]), blank.dtype))
            for target in rows[-1]:
                target[...] = next(planes)
        return rows
