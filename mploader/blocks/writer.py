"""Builds a column from the values that Python code gives, one row at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mploader.blocks import bulk
from mploader.blocks.columns import Column, rows
from mploader.workers import slots, streaming

_MAX_GUESS_BYTES = 1 << 30


def as_value(value: Any) -> Any:
    """A row's value that shares no memory with ``value``, whose owner may reuse it."""
    if isinstance(value, str):
        return str(value)
    if isinstance(value, Mapping):
        return {key: _as_field(item) for key, item in value.items()}
    return as_array(value).copy()


def _as_field(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, str) else as_value(value)


def as_array(value: Any) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype.hasobject and array.dtype.kind == "O":
        if array.size and all(isinstance(item, str) for item in array.flat):
            return array.astype(str)
        raise TypeError(
            f"a column holds arrays, numbers, strings or dicts of those, but got {value!r:.100}"
        )
    return array


class ColumnWriter:
    """Takes up to ``capacity`` rows, and keeps them in one array while they are alike."""

    __slots__ = (
        "_array",
        "_capacity",
        "_count",
        "_dtype",
        "_scalar",
        "_shape",
        "_start",
        "_values",
    )

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._count = 0
        self._start = 0  # of the array, if its rows are copied in bulk
        self._array: Any = None
        self._values: list[Any] | None = None
        self._shape: tuple[int, ...] | None = None
        self._dtype: np.dtype[Any] | None = None
        self._scalar: type | None = None  # a type whose every value has that shape and dtype

    def add(self, value: Any) -> None:
        kind = type(value)
        try:
            if kind is self._scalar or (
                kind is np.ndarray and value.dtype is self._dtype and value.shape == self._shape
            ):
                if self._start and value.flags.c_contiguous:
                    size = value.nbytes
                    streaming.copy(self._start + self._count * size, bulk.address(value), size)
                else:
                    self._array[self._count] = value
                self._count += 1
                return
        except OverflowError:  # a Python integer that is no int64
            pass
        self._add_other(value)

    def _add_other(self, value: Any) -> None:
        if type(value) is str and self._values is not None:
            self._values.append(value)
            return
        if self._values is None and not isinstance(value, str | Mapping):
            array = as_array(value)
            if self._array is None and array.nbytes * (self._capacity - 1) <= _MAX_GUESS_BYTES:
                self._shape, self._dtype = array.shape, array.dtype
                self._array = slots.empty((self._capacity, *array.shape), array.dtype)
                if bulk.suits(self._array[0, ...]):
                    self._start = bulk.address(self._array)
                if isinstance(value, int | float | np.number) and array.dtype == np.dtype(
                    type(value)
                ):
                    self._scalar = type(value)
            if array.shape == self._shape and array.dtype == self._dtype:
                bulk.copy_rows([array], self._array[self._count : self._count + 1])
                self._count += 1
                return
        value = as_value(value)
        if self._values is None:
            self._values = rows(self._array[: self._count]) if self._count else []
            self._shape = self._scalar = None
        self._values.append(value)

    def finish(self, count: int) -> Column:
        """The first ``count`` rows."""
        if self._values is not None:
            return self._values[:count]
        return [] if self._array is None else self._array[:count]


class RowWriter:
    """A ``ColumnWriter`` for each value of a row. ``width`` is their number, if it is known."""

    __slots__ = ("_capacity", "_writers", "count")

    def __init__(self, capacity: int, width: int = 0) -> None:
        self._capacity = capacity
        self._writers = [ColumnWriter(capacity) for _ in range(width)]
        self.count = 0

    def add(self, row: Sequence[Any]) -> None:
        writers = self._writers
        if len(row) != len(writers):
            if writers:
                raise ValueError(
                    f"a row has {len(row)} values for {len(writers)} column(s). A tuple is one "
                    "value for each column; give a NumPy array for one column of several numbers."
                )
            writers += [ColumnWriter(self._capacity) for _ in row]
        if len(row) == 1:
            writers[0].add(row[0])
        else:
            for index, writer in enumerate(writers):
                writer.add(row[index])
        self.count += 1

    def finish(self) -> list[Column]:
        return [writer.finish(self.count) for writer in self._writers]
