"""A column that travels between processes as row numbers, while its large rows stay in place."""

from __future__ import annotations

import secrets
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from mploader.columns import columns
from mploader.columns.columns import Column, LazyColumn, LazyGather, Selection, Table


class Referent:
    """Rows that can be referred to, in each process that has this object, for as long as it does.

    Workers have those that are part of their job.
    """

    def __init__(self, rows: Table | Column, key: int | None = None) -> None:
        self.rows = rows
        self.key = secrets.randbits(63) if key is None else key  # the same in every process
        _referents[self.key] = self

    def __reduce__(self) -> tuple[Callable[..., Referent], tuple[Table | Column, int]]:
        return _unpickled, (self.rows, self.key)

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes if isinstance(self.rows, Table) else columns.nbytes(self.rows)

    def reference(self, numbers: np.ndarray) -> ByReference:
        """Returns a column that stands for the rows with these numbers."""
        places = np.empty((len(numbers), 2), np.int64)
        places[:, 0], places[:, 1] = self.key, numbers
        return ByReference(places, np.dtype(getattr(self.rows, "dtype", object)))

    def take(self, numbers: np.ndarray) -> Column:
        if isinstance(self.rows, Table):
            return LazyGather(self.rows, np.ascontiguousarray(numbers))
        if np.array_equal(numbers, np.arange(len(self.rows))):
            return self.rows
        return columns.take(columns.movable(self.rows), numbers)


_referents: weakref.WeakValueDictionary[int, Referent] = weakref.WeakValueDictionary()


def _unpickled(rows: Table | Column, key: int) -> Referent:
    return _referents.get(key) or Referent(rows, key)


class ByReference(LazyColumn):
    """Each row of ``places`` is a referent's key and a row's number in it.

    Any process can cut, reorder, join and send it. Only one that has the referents can read it.
    """

    def __init__(self, places: np.ndarray, dtype: np.dtype) -> None:
        self.places, self.dtype = places, dtype

    def __len__(self) -> int:
        return len(self.places)

    @property
    def nbytes(self) -> int:
        return self.places.nbytes

    def take(self, selection: Selection) -> ByReference:
        return ByReference(self.places[selection], self.dtype)

    def materialize(self) -> ByReference:
        return self

    def rows(self) -> list[Any]:
        return columns.rows(resolved(self))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> ByReference:
        return ByReference(np.concatenate([part.places for part in parts]), parts[0].dtype)


def resolved(column: Column) -> Column:
    """Returns the rows that a ``ByReference`` stands for, or any other column as it is."""
    if type(column) is not ByReference:
        return column
    runs = np.split(column.places, np.flatnonzero(np.diff(column.places[:, 0])) + 1)
    return columns.concat([_referents[int(run[0, 0])].take(run[:, 1]) for run in runs])
