"""A column of vectors that still lie in larger ones, such as documents in a mapped token file."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

import numpy as np

from mploader.columns import casts, columns
from mploader.columns.columns import Column, LazyColumn, Ragged, Selection
from mploader.columns.runs import are_equal, copy_runs, joined_runs
from mploader.workers.transport import slots


class LazySlices(LazyColumn):
    """Row ``i`` is ``vectors[which][start : start + length]``, for ``places[i]``, as ``dtype``.

    ``names`` says in an error where each vector is from.
    """

    def __init__(
        self,
        vectors: Sequence[np.ndarray],
        names: Sequence[str],
        places: np.ndarray,
        dtype: np.dtype,
    ) -> None:
        self.vectors, self.names, self.places, self.dtype = vectors, names, places, dtype

    def __len__(self) -> int:
        return len(self.places)

    @property
    def lengths(self) -> np.ndarray:
        return self.places[:, 2]

    def take(self, selection: Selection) -> LazySlices:
        return LazySlices(self.vectors, self.names, self.places[selection], self.dtype)

    def cut(self, rows: np.ndarray, offsets: np.ndarray, lengths: np.ndarray) -> LazySlices:
        """A part of each of ``rows``. The rest of them is never read."""
        places = self.places[rows]
        places[:, 1] += offsets
        places[:, 2] = lengths
        return LazySlices(self.vectors, self.names, places, self.dtype)

    def values(self) -> np.ndarray:
        """All the rows, end to end."""
        which, starts, lengths = self.places.T
        if are_equal(which):
            return self._read(int(which[0]), starts, lengths)
        bounds = columns.bounds_of(lengths)
        out, order = slots.empty((int(bounds[-1]),), self.dtype), which.argsort(kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(which[order])) + 1):
            sizes = lengths[rows]
            read = self._read(int(which[rows[0]]), starts[rows], sizes)
            copy_runs(read, sizes.cumsum() - sizes, out, bounds[rows], sizes)
        return out

    def _read(self, which: int, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        stored = joined_runs(self.vectors[which], starts, lengths)
        return casts.cast(self.names[which], stored, lengths, self.dtype)

    def materialize(self) -> Column:
        if not len(self):
            return []
        if are_equal(self.lengths):
            return self.values().reshape(len(self), int(self.lengths[0]))
        return Ragged(self.values(), self.places[:, 2:].copy())

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Column | None:
        if len({part.dtype for part in parts}) > 1:
            return None
        vectors: list[np.ndarray] = []
        names: list[str] = []
        places = []
        for part in parts:
            places.append(part.places + np.array([len(vectors), 0, 0]))
            vectors += part.vectors
            names += part.names
        return LazySlices(vectors, names, np.concatenate(places), parts[0].dtype)
