"""Arrow arrays as the columns of a block. Nothing here imports pandas, as ``pyarrow.array`` may."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from mploader import extras
from mploader.columns.columns import Column, Ragged, bounds_of
from mploader.columns.strings import Strings
from mploader.workers.transport import slots

if TYPE_CHECKING:
    from pyarrow import Array, DataType, RecordBatch, Table

TEXT = np.dtype(str)


@functools.cache
def arrow(module: str = "") -> ModuleType:
    """pyarrow, or one of its modules."""
    return extras.require(f"pyarrow.{module}" if module else "pyarrow", "tables")


def arrow_type(dtype: np.dtype) -> DataType:
    return arrow().string() if dtype.kind == "U" else arrow().from_numpy_dtype(dtype)


def is_list(kind: DataType) -> bool:
    pa = arrow()
    plain = isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    return plain and not isinstance(kind, pa.MapType)


def leaves(kind: DataType, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], DataType]]:
    """The plain values inside a type, each with the names of the fields that lead to it."""
    pa = arrow()
    if isinstance(kind, pa.BaseExtensionType):
        yield from leaves(kind.storage_type, path)
    elif is_list(kind) or isinstance(kind, pa.DictionaryType):
        yield from leaves(kind.value_type, path)
    elif isinstance(kind, pa.StructType):
        for field in kind:
            yield from leaves(field.type, (*path, field.name))
    else:
        yield path, kind


def _is_bytes(kind: DataType) -> bool:
    return "binary" in str(kind) and not kind.num_fields


def natural_dtype(kind: DataType) -> np.dtype | None:
    """The dtype that holds a plain Arrow type, if any does."""
    types, name = arrow().types, str(kind)
    if name in ("string", "large_string", "string_view", "null"):
        return TEXT
    if types.is_timestamp(kind):
        return np.dtype(f"datetime64[{kind.unit}]")
    if types.is_duration(kind) or types.is_time(kind):
        return np.dtype(f"timedelta64[{kind.unit}]")
    if types.is_date(kind):
        return np.dtype("datetime64[D]" if kind.bit_width == 32 else "datetime64[ms]")
    if types.is_decimal(kind) and kind.scale <= 0:  # as databases export their integers
        return np.dtype(np.int64)
    if types.is_floating(kind) or types.is_decimal(kind):
        return np.dtype(f"float{min(kind.bit_width, 64) if types.is_floating(kind) else 64}")
    if types.is_integer(kind) or types.is_boolean(kind):
        return np.dtype(name)
    return np.dtype(np.uint8) if _is_bytes(kind) else None


@dataclass(frozen=True)
class Field:
    """How to make the column ``name`` of the values at ``path``. ``fill`` stands for a null."""

    name: str
    path: tuple[str, ...]
    dtype: np.dtype
    fill: object = None
    cast: bool = True  # the user chose the dtype, so integers may be rounded to it

    def column(self, table: Table | RecordBatch) -> Column:
        """Make the column from an Arrow table. A list adds an axis, and so do bytes."""
        pa, array, inner = arrow(), table.column(self.path[0]), list(self.path[1:])
        if isinstance(array, pa.ChunkedArray):
            array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
        shapes, sizes = np.empty((len(array), 0), np.int64), []
        while True:
            kind = array.type
            if isinstance(kind, pa.BaseExtensionType):
                array = array.storage
            elif isinstance(kind, pa.DictionaryType):
                array = array.dictionary_decode()
            elif isinstance(kind, pa.StructType):
                array = array.flatten()[kind.get_field_index(inner.pop(0))]
            elif is_list(kind) or (_is_bytes(kind) and self.dtype != TEXT):
                sizes.append(getattr(kind, "list_size", 0))
                array, lengths = self._unnest(array, all(sizes))
                shapes = self._deeper(shapes, lengths, sizes[-1])
            else:
                break
        if self.dtype == TEXT:
            return Strings.packed(*_bytes_of(self._complete(array, pa.string())), shapes)
        values = self._numbers(array)
        return values.reshape(len(shapes), *sizes) if all(sizes) else Ragged(values, shapes)

    def _check(self, array: Array, can_fill: bool = True) -> None:
        if array.null_count and not can_fill:
            raise ValueError(f"{self.name!r} is a null where a list of fixed size must be")
        if array.null_count and self.fill is None:
            raise ValueError(
                f"{self.name!r} is missing or null. Give a value for it, as in "
                f"fill_values={{{self.name!r}: {'' if self.dtype == TEXT else 0!r}}}, or leave it "
                "out of columns_list."
            )

    def _unnest(self, array: Array, fixed: bool) -> tuple[Array, np.ndarray]:
        """The items of all lists, and each list's length. A null that may be filled is empty."""
        pa = arrow()
        self._check(array, not fixed)
        if not is_list(array.type):
            array = array.cast(pa.large_binary())
            data, bounds = _bytes_of(array.fill_null(b"") if array.null_count else array)
            return from_numpy(data), np.diff(bounds)
        lengths = array.value_lengths()
        lengths = lengths.fill_null(0) if array.null_count else lengths
        return array.flatten(), _view(lengths, np.dtype(str(lengths.type)))

    def _deeper(self, shapes: np.ndarray, lengths: np.ndarray, when_empty: int) -> np.ndarray:
        """``shapes`` with one more axis, given the length of every list at that depth."""
        if not shapes.shape[1]:
            return lengths.astype(np.int64)[:, None]
        counts = shapes.prod(axis=1)
        sizes = np.full(len(shapes), when_empty)
        sizes[counts > 0] = lengths[bounds_of(counts)[:-1][counts > 0]]
        if (np.repeat(sizes, counts) != lengths).any():
            raise ValueError(
                f"{self.name!r} holds lists of unequal lengths, which make no array. "
                "Leave it out of columns_list."
            )
        return np.column_stack([shapes, sizes])

    def _complete(self, array: Array, kind: DataType) -> Array:
        """The array with its nulls filled, cast to the type ``kind``."""
        self._check(array)
        if array.type != kind and not (self.dtype == TEXT and array.type == "large_string"):
            try:
                # Safe casts refuse to round, which a float may do.
                exact = not self.cast and arrow().types.is_integer(array.type)
                array = array.cast(kind, safe=exact or self.dtype.kind != "f")
            except (ValueError, NotImplementedError) as error:
                remedy = "" if self.cast else ". Choose its type with column_types."
                problem = f"{self.name!r} cannot be read as {kind}: {error}{remedy}"
                raise ValueError(problem) from None
        return array.fill_null(self.fill) if array.null_count else array

    def _numbers(self, array: Array) -> np.ndarray:
        if self.dtype.kind in "mM":
            array = self._complete(array, array.type)
            values = _view(array, np.dtype(f"int{array.type.bit_width}"))
            return values.astype(natural_dtype(array.type)).astype(self.dtype)
        array = self._complete(array, arrow_type(self.dtype))
        if self.dtype.kind == "b":
            array = array.cast(arrow().uint8())
        out = slots.empty((len(array),), self.dtype)
        out[:] = _view(array, self.dtype)
        return out


def _view(array: Array, dtype: np.dtype, extra: int = 0) -> np.ndarray:
    if not len(array):
        return np.zeros(extra, dtype)
    return np.frombuffer(
        array.buffers()[1], dtype, len(array) + extra, array.offset * dtype.itemsize
    )


def _bytes_of(array: Array) -> tuple[np.ndarray, np.ndarray]:
    """The bytes of an array of strings, and where each starts and stops."""
    large = str(array.type).startswith("large")
    bounds = _view(array, np.dtype(np.int64 if large else np.int32), 1)
    data = slots.empty((int(bounds[-1] - bounds[0]),), np.uint8)
    data[:] = np.frombuffer(array.buffers()[2] or b"", np.uint8)[bounds[0] : bounds[-1]]
    return data, bounds - bounds[0]


def from_numpy(values: np.ndarray) -> Array:
    """A contiguous vector of numbers, without a copy."""
    pa = arrow()
    return pa.Array.from_buffers(
        arrow_type(values.dtype), len(values), [None, pa.py_buffer(values)]
    )
