"""Builds a column from the values that Python code gives, one row at a time."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mploader.blocks import bulk, payback
from mploader.blocks.columns import Column, rows
from mploader.blocks.fields import Fields
from mploader.blocks.values import as_array as as_array
from mploader.workers import slots

_MAX_GUESS_BYTES = 1 << 30
_NUMBERS = {bool, int, float, complex, *(np.dtype(code).type for code in "?bhilqBHILQefdFD")}


def as_value(value: Any) -> Any:
    """A row's value that shares no memory with ``value``, whose owner may reuse it."""
    if isinstance(value, str):
        return str(value)
    if isinstance(value, Mapping):
        return {key: _as_field(item) for key, item in value.items()}
    return as_array(value).copy()


def _as_field(value: Any) -> Any:
    return as_array(value) if isinstance(value, str) else as_value(value)


def _converter(kind: Any) -> Callable[[Any], np.ndarray]:
    """``as_array``, or for torch's tensors the method that it would end in."""
    tensor: Any = getattr(sys.modules.get("torch"), "Tensor", None)
    return kind.numpy if kind is tensor else as_array


class _Writer:
    """What ``kernels.writing`` reads."""

    __slots__ = (
        "_array",
        "_convert",
        "_count",
        "_dtype",
        "_fields",
        "_foreign",
        "_keys",
        "_usual",
        "_values",
    )

    def __init__(self) -> None:
        self._count = 0
        self._array: Any = None
        self._convert: Any = None  # makes an array of a value of the type ``_foreign``
        self._foreign: type | None = None
        self._dtype: np.dtype[Any] | None = None
        self._fields: list[ColumnWriter] = []
        self._keys: list[Any] | None = None
        self._usual: type | None = None
        self._values: list[Any] | None = None


class ColumnWriter(_Writer):
    """Takes up to ``capacity`` rows, in the most compact form that suits them all.

    That is one array while they are alike, a writer for each key while they are dicts with the
    same keys, and otherwise a list. Given a pool ``apart``, each heavy row gets a slot of it.
    """

    __slots__ = ("_apart", "_capacity", "_scalar", "_shape", "_start")

    def __init__(self, capacity: int, apart: slots.Pool | None = None) -> None:
        super().__init__()
        self._capacity, self._apart = capacity, apart
        self._start = 0  # of the array, if its rows are copied in bulk
        self._shape: tuple[int, ...] | None = None
        self._scalar: type | None = None  # a type whose every value has that shape and dtype

    def add(self, value: Any) -> None:
        kind = type(value)
        if kind is self._scalar or (
            kind is np.ndarray and value.shape == self._shape and value.dtype is self._dtype
        ):
            if self._start and value.flags.c_contiguous:
                bulk.copy_row(self._start + self._count * value.nbytes, value)
            else:
                try:
                    self._array[self._count] = value
                except OverflowError:  # a Python integer that is no int64
                    return self._add_to_list(value)
            self._count += 1
        elif kind is self._foreign:
            self.add(self._convert(value))
        elif (values := self._values) is not None:
            plain = kind is np.ndarray and not value.dtype.hasobject
            values.append(self._copy(value) if plain else value if kind is str else as_value(value))
        elif kind is dict and list(value) == self._keys:
            for writer, item in zip(self._fields, value.values()):  # noqa: B905
                writer.add(item)
            self._count += 1
        else:
            self._add_other(value)
        return None

    def _copy(self, array: np.ndarray) -> np.ndarray:
        if self._apart is None or not bulk.suits(array):
            return array.copy()
        return bulk.copy_end_to_end([array], slots.empty(array.shape, array.dtype, self._apart))

    def _add_other(self, value: Any) -> None:
        if type(value) is dict and value and not self._count:
            self._keys, self._fields = list(value), [ColumnWriter(self._capacity) for _ in value]
            self._usual = dict
            return self.add(value)
        if self._keys or (type(value) is not list and isinstance(value, (str, Mapping))):
            return self._add_to_list(value)
        array, kind = as_array(value), type(value)
        if kind is not np.ndarray and kind not in _NUMBERS and not array.dtype.hasobject:
            self._foreign, self._convert = kind, _converter(kind)
        apart = self._apart is not None and array.nbytes >= bulk.ROW_BYTES
        if not (self._count or apart) and array.nbytes * (self._capacity - 1) <= _MAX_GUESS_BYTES:
            self._begin_array(value, array)
        if array.shape != self._shape or array.dtype != self._dtype:
            return self._add_to_list(array)
        self._dtype = array.dtype  # equal, and now the same object, which is quicker to check
        return self.add(array)

    def _begin_array(self, value: Any, array: np.ndarray) -> None:
        self._shape, self._dtype = array.shape, array.dtype
        self._array = slots.empty((self._capacity, *array.shape), array.dtype)
        if bulk.suits(self._array[0, ...]):
            self._start = bulk.address(self._array)
        elif type(value) in _NUMBERS and array.dtype == np.dtype(type(value)):
            self._usual = self._scalar = type(value)
        elif array.nbytes and not array.dtype.hasobject:
            self._usual = np.ndarray

    def _add_to_list(self, value: Any) -> None:
        value = as_value(value)
        self._values = [*rows(self.finish(self._count)), value]
        self._shape = self._scalar = self._keys = None
        light = type(value) is np.ndarray and (self._apart is None or value.nbytes < bulk.ROW_BYTES)
        self._usual = np.ndarray if light else str
        self._dtype = value.dtype if light and not value.dtype.hasobject else None

    def finish(self, count: int) -> Column:
        """The first ``count`` rows."""
        if self._values is not None:
            return self._values[:count]
        if self._keys:
            parts = (writer.finish(count) for writer in self._fields)
            return Fields(dict(zip(self._keys, parts, strict=True)))
        return [] if self._array is None else self._array[:count]


class RowWriter(_Writer):
    """A ``ColumnWriter`` for each value of a row. ``width`` is their number, if it is known.

    A row of one of the types ``several`` is a value for each column. Any other is a single value.
    """

    __slots__ = ("_capacity", "_several")

    def __init__(
        self,
        capacity: int,
        width: int = 0,
        several: tuple[type, ...] = (tuple,),
        apart: slots.Pool | None = None,
    ) -> None:
        super().__init__()
        self._capacity, self._several = capacity, several
        self._fields = [ColumnWriter(capacity, apart) for _ in range(width)]

    @property
    def count(self) -> int:
        return self._count

    def adder(self) -> Callable[[Any], Any]:
        """``add``, or a kernel that does the same."""
        bind = _kernel() if payback.python_rows.is_due(self._capacity) else None
        return bind(self) if bind else self.add

    def add(self, row: Any) -> None:
        writers, kind = self._fields, type(row)
        values: Any = row if isinstance(row, self._several) else (row,)
        if len(values) != len(writers):
            if writers:
                raise ValueError(
                    f"a row has {len(values)} values for {len(writers)} column(s). A tuple is one "
                    "value for each column; give a NumPy array for one column of several numbers."
                )
            writers += [ColumnWriter(self._capacity) for _ in values]
        for writer, value in zip(writers, values):  # noqa: B905  (the keyword is slow)
            writer.add(value)
        self._count += 1
        if (values is row) == (kind is tuple or kind is list):  # as the kernel would take it
            self._usual = kind

    def finish(self) -> list[Column]:
        return [writer.finish(self._count) for writer in self._fields]


def _kernel() -> Callable[[_Writer], Callable[[Any], Any]] | None:
    from mploader.kernels import writing

    return writing.add(_Writer)
