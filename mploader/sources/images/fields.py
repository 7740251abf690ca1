"""A value for every row of a dataset, in a few arrays.

A worker that touches a Python object copies its page, so a million of them would cost every worker
a copy of its own. Arrays stay shared.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Protocol

import numpy as np
import numpy.typing as npt

from mploader.columns.columns import Column, Ragged, bounds_of, spans
from mploader.packed import PackedList


class Field(Protocol):
    """An array is one too."""

    def __getitem__(self, rows: np.ndarray, /) -> Column: ...


class Texts:
    """A string for each row."""

    def __init__(self, texts: Iterable[str]) -> None:
        self.items = PackedList(texts)

    def __getitem__(self, rows: np.ndarray) -> list[str]:
        return self.items.take(rows)


class Arrays:
    """An array of one dtype and rank for each row. ``shapes`` is (rows, rank)."""

    def __init__(self, values: np.ndarray, shapes: np.ndarray) -> None:
        self.values, self.shapes = values.ravel(), shapes
        self.bounds = bounds_of(shapes.prod(axis=1))

    @classmethod
    def tables(
        cls, values: npt.ArrayLike, counts: Sequence[int], width: int, dtype: npt.DTypeLike
    ) -> Arrays:
        """Row ``i`` has the next ``counts[i]`` of ``values``, each of ``width`` numbers."""
        shapes = np.full((len(counts), 2), width, np.int64)
        shapes[:, 0] = counts
        return cls(np.asarray(values, dtype), shapes)

    @classmethod
    def of(cls, tables: Sequence[np.ndarray]) -> Arrays:
        return cls(np.concatenate(tables, axis=None), np.array([t.shape for t in tables], np.int64))

    def __getitem__(self, rows: np.ndarray) -> Column:
        starts = self.bounds[rows]
        return Ragged(self.values[spans(starts, self.bounds[rows + 1] - starts)], self.shapes[rows])


class Labels(Arrays):
    """One class for a row is a scalar, and any other number of them is a vector."""

    def __getitem__(self, rows: np.ndarray) -> Column:
        if (self.shapes[rows] == 1).all():
            return self.values[self.bounds[rows]]
        vectors = (self.values[self.bounds[row] : self.bounds[row + 1]] for row in rows.tolist())
        return [np.array(vector[0] if len(vector) == 1 else vector) for vector in vectors]


class TextTables:
    """An (n, 1) array of strings for each row."""

    def __init__(self, groups: Sequence[Sequence[str]]) -> None:
        self.texts = Texts(itertools.chain.from_iterable(groups))
        self.bounds = bounds_of(np.array([len(group) for group in groups], np.int64))

    def __getitem__(self, rows: np.ndarray) -> Column:
        groups = (np.arange(self.bounds[row], self.bounds[row + 1]) for row in rows.tolist())
        return [np.array(self.texts[group], str).reshape(-1, 1) for group in groups]
