"""Builds a column from the values that Python code gives, one row at a time."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
from numpy import ndarray  # NumPy's module has a __getattr__, which slows each lookup in it

from mploader.columns import bulk_copy
from mploader.columns.columns import Column, rows
from mploader.columns.dicts import Fields
from mploader.columns.values import as_array as as_array
from mploader.columns.values import as_row
from mploader.workers.transport import slots

_MAX_GUESS_BYTES = 1 << 30
_NO_ROWS = np.empty(0)
_NUMBERS = {bool, int, float, complex, *(np.dtype(code).type for code in "?bhilqBHILQefdFD")}


def as_value(value: object) -> Any:
    """Copies a row's value, since the code that returned it may reuse its memory."""
    if isinstance(value, str | PurePath):
        return str(value)
    if isinstance(value, Mapping):
        return {key: _as_field(item) for key, item in value.items()}
    array = as_row(value)
    return array if array.dtype.kind == "O" else array.copy()


def _as_field(value: object) -> object:
    return as_array(value) if isinstance(value, str) else as_value(value)


def _converter(kind: Any) -> Callable[[Any], np.ndarray]:
    """Returns the function that makes an array of such a value. For a tensor, it is ``numpy``."""
    tensor: Any = getattr(sys.modules.get("torch"), "Tensor", None)
    return kind.numpy if kind is tensor else as_row


class ColumnWriter:
    """Takes up to ``capacity`` rows, in the most compact form that suits them all.

    That is one array while they are alike, a writer for each key while they are dicts with the
    same keys, and otherwise a list. Given a pool ``apart``, each heavy row gets a slot of it.
    """

    def __init__(self, capacity: int, apart: slots.Pool | None = None) -> None:
        self._capacity, self._apart, self._count = capacity, apart, 0
        # While the rows are alike:
        self._array = _NO_ROWS
        self._shape: tuple[int, ...] | None = None
        self._dtype: np.dtype | None = None
        self._scalar: type | None = None  # a type whose every value has that shape and dtype
        # While they are dicts:
        self._keys: list[object] | None = None
        self._fields: list[ColumnWriter] = []
        # Otherwise:
        self._values: list[np.ndarray | str | dict[str, object]] | None = None
        # The last type that was not NumPy's, such as a tensor, and what makes an array of it.
        self._foreign: type | None = None
        self._convert: Callable[[object], np.ndarray] = as_row

    def add(self, value: Any) -> None:
        kind = type(value)
        if kind is self._scalar or (
            kind is ndarray and value.shape == self._shape and value.dtype is self._dtype
        ):
            try:
                self._array[self._count] = value
            except OverflowError:  # a Python integer that is no int64
                return self._add_to_list(value)
            self._count += 1
        elif kind is self._foreign:
            self.add(self._convert(value))
        elif (values := self._values) is not None:
            plain = kind is ndarray and not value.dtype.hasobject
            values.append(self._copy(value) if plain else value if kind is str else as_value(value))
        elif kind is dict and list(value) == self._keys:
            for writer, item in zip(self._fields, value.values()):  # noqa: B905
                writer.add(item)
            self._count += 1
        else:
            self._add_other(value)
        return None

    def _copy(self, array: np.ndarray) -> np.ndarray:
        if self._apart is None or not bulk_copy.suits(array):
            return array.copy()
        copy = slots.empty(array.shape, array.dtype, self._apart)
        copy[...] = array
        return copy

    def _add_other(self, value: object) -> None:
        if type(value) is dict and value and not self._count:
            self._keys, self._fields = list(value), [ColumnWriter(self._capacity) for _ in value]
            return self.add(value)
        if self._keys or (type(value) is not list and isinstance(value, (str, Mapping, PurePath))):
            return self._add_to_list(value)
        array, kind = as_row(value), type(value)
        if array.dtype.kind == "O":
            return self._add_to_list(array)
        if kind is not np.ndarray and kind not in _NUMBERS and not array.dtype.hasobject:
            self._foreign, self._convert = kind, _converter(kind)
        apart = self._apart is not None and array.nbytes >= bulk_copy.ROW_BYTES
        if not (self._count or apart) and array.nbytes * (self._capacity - 1) <= _MAX_GUESS_BYTES:
            self._begin_array(value, array)
        if array.shape != self._shape or array.dtype != self._dtype:
            return self._add_to_list(array)
        self._dtype = array.dtype  # equal, and now the same object, which is quicker to check
        return self.add(array)

    def _begin_array(self, value: object, array: np.ndarray) -> None:
        self._shape, self._dtype = array.shape, array.dtype
        self._array = slots.empty((self._capacity, *array.shape), array.dtype)
        if type(value) in _NUMBERS and array.dtype == np.dtype(type(value)):
            self._scalar = type(value)

    def _add_to_list(self, value: object) -> None:
        copied = as_value(value)
        self._values = [*rows(self.finish(self._count)), copied]
        self._shape = self._scalar = self._keys = None

    def finish(self, count: int) -> Column:
        """The first ``count`` rows."""
        if self._values is not None:
            return self._values[:count]
        if self._keys:
            parts = (writer.finish(count) for writer in self._fields)
            return Fields(dict(zip(self._keys, parts, strict=True)))
        return [] if self._array is _NO_ROWS else self._array[:count]


class RowWriter:
    """Builds a column from each value of the rows. ``width`` is their number, if it is known.

    A row of one of the types ``several`` is a value for each column. Any other is a single value.
    """

    def __init__(
        self,
        capacity: int,
        width: int = 0,
        several: tuple[type, ...] = (tuple,),
        apart: slots.Pool | None = None,
    ) -> None:
        self._capacity, self._several = capacity, several
        self._columns = [ColumnWriter(capacity, apart) for _ in range(width)]
        self.count = 0

    def add(self, row: object) -> None:
        writers = self._columns
        # One column and two are the usual cases, and a loop would add a third to their time.
        if type(row) is tuple:
            if len(row) == 2 == len(writers):
                writers[0].add(row[0])
                writers[1].add(row[1])
            else:
                self._add_each(row)
        elif isinstance(row, self._several):
            self._add_each(row)
        elif len(writers) == 1:
            writers[0].add(row)
        else:
            self._add_each((row,))
        self.count += 1

    def _add_each(self, values: Any) -> None:
        writers = self._columns
        if len(values) != len(writers):
            if writers:
                raise ValueError(
                    f"a row has {len(values)} values for {len(writers)} column(s). A tuple is one "
                    "value for each column; give a NumPy array for one column of several numbers."
                )
            writers += [ColumnWriter(self._capacity) for _ in values]
        for writer, value in zip(writers, values):  # noqa: B905  (the keyword is slow)
            writer.add(value)

    def finish(self) -> list[Column]:
        return [writer.finish(self.count) for writer in self._columns]
