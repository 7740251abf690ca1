"""Arrow arrays as the columns of a block. Nothing here imports pandas, as ``pyarrow.array`` may."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from mploader import extras
from mploader.columns.columns import Column
from mploader.columns.layout import Encoded, Encoding, Lists, Maps, Node, Numbers, Structs
from mploader.columns.nested import column_of
from mploader.columns.strings import Strings
from mploader.workers.transport import slots

if TYPE_CHECKING:
    from pyarrow import Array, DataType, RecordBatch, Table

TEXT, BYTES = np.dtype(str), np.dtype(np.uint8)
PLAIN = np.dtype(object)  # dicts, decimals and other values that Python's own types hold
_FLOAT_DIGITS = 15  # float64 gives back every decimal that has no more
Path = tuple[str, ...]


@functools.cache
def arrow(module: str = "") -> ModuleType:
    """pyarrow, or one of its modules."""
    return extras.require(f"pyarrow.{module}" if module else "pyarrow", "tables")


def arrow_type(dtype: np.dtype) -> DataType:
    return arrow().string() if dtype.kind == "U" else arrow().from_numpy_dtype(dtype)


def is_list(kind: DataType) -> bool:
    pa = arrow()
    kinds = pa.ListType, pa.LargeListType, pa.FixedSizeListType
    plain = isinstance(kind, (*kinds, pa.ListViewType, pa.LargeListViewType))
    return plain and not isinstance(kind, pa.MapType)


def _stored(kind: DataType) -> DataType:
    """The type of the values, without extension, dictionary or run-length encoding."""
    pa = arrow()
    if isinstance(kind, pa.BaseExtensionType):
        return _stored(kind.storage_type)
    is_encoded = isinstance(kind, pa.DictionaryType | pa.RunEndEncodedType)
    return _stored(kind.value_type) if is_encoded else kind


def innermost(kind: DataType) -> DataType:
    """The type that is inside all of a type's lists."""
    kind = _stored(kind)
    return innermost(kind.value_type) if is_list(kind) else kind


def has_fields(kind: DataType) -> bool:
    """Whether it is a struct that is not empty, or lists of such."""
    return isinstance(inner := innermost(kind), arrow().StructType) and inner.num_fields > 0


def members(kind: DataType, path: Path) -> Iterator[tuple[Path, DataType]]:
    """A type, and each field of its structs at any depth, inside the lists that lead to it."""
    yield path, kind
    for field in innermost(kind) if has_fields(kind) else ():
        yield from members(_inside(kind, field.type), (*path, field.name))


def _inside(lists: DataType, item: DataType) -> DataType:
    if not is_list(lists := _stored(lists)):
        return item
    return arrow().list_(_inside(lists.value_type, item), getattr(lists, "list_size", -1))


def leaves(kind: DataType, path: Path) -> Iterator[tuple[Path, DataType]]:
    """The values inside a type's lists and structs, each with the fields that lead to it."""
    return ((at, innermost(inner)) for at, inner in members(kind, path) if not has_fields(inner))


def is_bytes(kind: DataType) -> bool:
    return "binary" in str(kind) and not kind.num_fields


def natural_dtype(kind: DataType) -> np.dtype | None:
    """The dtype that holds the innermost values of an Arrow type, if any does."""
    types, name = arrow().types, str(kind := innermost(kind))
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
    if types.is_decimal(kind):
        return np.dtype(np.float64) if kind.precision <= _FLOAT_DIGITS else PLAIN
    if types.is_floating(kind):
        return np.dtype(f"float{kind.bit_width}")
    if types.is_integer(kind) or types.is_boolean(kind):
        return np.dtype(name)
    if types.is_map(kind) or types.is_struct(kind):
        inner = (natural_dtype(kind.field(n).type) for n in range(kind.num_fields))
        return None if any(dtype is None for dtype in inner) else PLAIN
    return BYTES if is_bytes(kind) else None


@dataclass(frozen=True)
class Field:
    """How to make the column ``name`` of the values at ``path``. ``fill`` stands for a null.

    With no ``path``, the file does not hold it: every row is ``constant``, or else a null.
    ``kind`` is its type in the files that do.
    """

    name: str
    path: Path
    dtype: np.dtype
    fill: object = None
    cast: bool = True  # the user chose the dtype, so integers may be rounded to it
    optional: bool = False  # a null that is not filled is a value, and not an error
    kind: DataType | None = None
    constant: str | int | None = None
    holds_json: bool = False  # a large_string in it is the JSON of a value of any type

    def column(self, table: Table | RecordBatch) -> Column:
        """Make the column from an Arrow table. A list adds an axis, and so do bytes."""
        return column_of(self.tree(table))

    def tree(self, table: Table | RecordBatch) -> Node:
        """Copy the values out of an Arrow table. The tree's type follows from the table's."""
        pa = arrow()
        if self.path:
            array = table.column(self.path[0])
        elif self.constant is None:
            array = pa.nulls(table.num_rows, self.kind)
        else:
            array = _repeated(self.constant, table.num_rows)
        if isinstance(array, pa.ChunkedArray):
            array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
        return self._node(array, self.path[1:])

    def _node(self, array: Array, path: Path) -> Node:
        pa, kind = arrow(), array.type
        if isinstance(kind, pa.FixedShapeTensorType):
            return _tensors(self._node(array.storage, path), kind.shape, kind.permutation)
        if isinstance(kind, pa.BaseExtensionType):
            return self._node(array.storage, path)
        if isinstance(kind, pa.DictionaryType):
            return self._node(array.dictionary_decode(), path)
        if isinstance(kind, pa.RunEndEncodedType):
            return self._node(arrow("compute").run_end_decode(array), path)
        if isinstance(kind, pa.StructType) and path:
            return self._node(array.flatten()[kind.get_field_index(path[0])], path[1:])
        valid = _validity(array)
        if valid is not None and self.fill is None and not self.optional:
            raise ValueError(f"{self.name!r} is missing or null")
        if isinstance(kind, pa.StructType):
            named = zip(kind, array.flatten(), strict=True)
            fields = {field.name: self._node(values, ()) for field, values in named}
            return Structs(fields, len(array)).with_nulls(valid)
        if isinstance(kind, pa.MapType):
            pairs = self._lists(array.cast(pa.list_(kind.field(0))), (), valid)
            return Maps(pairs.items, pairs.lengths).with_nulls(valid)
        if is_list(kind):
            return self._lists(array, path, valid)
        leaf = self._leaf(array, valid)
        return leaf if valid is None or self.fill is not None else leaf.with_nulls(valid)

    def _lists(self, array: Array, path: Path, valid: np.ndarray | None) -> Lists:
        """A null list that is filled is empty, or if its size is fixed, full of the filler."""
        pa, items, size = arrow(), array.flatten(), getattr(array.type, "list_size", None)
        lengths = array.value_lengths()
        lengths = _view(lengths, np.dtype(str(lengths.type))).astype(np.int64)
        if valid is not None and size and self.fill is not None:
            held, lengths = valid.repeat(size), np.full(len(array), size)
            places = np.where(held, held.cumsum() - 1, len(items))
            items = pa.concat_arrays([items, pa.nulls(1, items.type)]).take(from_numpy(places))
        elif valid is not None:
            lengths[~valid] = 0
        lists = Lists(self._node(items, path), lengths, size)
        return lists if valid is None or self.fill is not None else lists.with_nulls(valid)

    def _leaf(self, array: Array, valid: np.ndarray | None) -> Node:
        pa, kind = arrow(), array.type
        if self.dtype.kind == "O":
            if pa.types.is_decimal(kind):
                return self._encoded(array, pa.large_string(), "decimal")
            if self.holds_json and kind == pa.large_string():
                return self._encoded(array, kind, "json")
            return replace(self, dtype=np.dtype(natural_dtype(kind)))._leaf(array, valid)
        if self.dtype.kind == "U" and self.holds_json and kind == pa.large_string():
            texts = Strings.packed(*_bytes_of(array)).tolist()
            fill = self.fill if isinstance(self.fill, str) else ""
            return Encoded(
                Strings.of([json.loads(t) if t[:1] == '"' else t or fill for t in texts])
            )
        if self.dtype.kind == "U":
            return self._encoded(array, kind if kind == pa.string() else pa.large_string(), "text")
        if self.dtype == BYTES and is_bytes(kind):
            return self._encoded(array, kind if kind == pa.binary() else pa.large_binary(), "bytes")
        values = self._numbers(array)
        if valid is not None and self.fill is not None:
            values[~valid] = self.fill
        return Numbers(values)

    def _encoded(self, array: Array, kind: DataType, encoding: Encoding) -> Encoded:
        array = self._cast(array, kind)
        if array.null_count and self.fill is not None:
            array = array.fill_null(self.fill if isinstance(self.fill, str | bytes) else b"")
        return Encoded(Strings.packed(*_bytes_of(array)), encoding)

    def _cast(self, array: Array, kind: DataType) -> Array:
        if array.type == kind:
            return array
        pa = arrow()
        try:
            if pa.types.is_decimal(array.type) and self.dtype.kind == "f":
                array = array.cast(pa.string())  # a direct cast may miss the nearest float
            # Safe casts refuse to round, which a float may do.
            exact = not self.cast and pa.types.is_integer(array.type)
            return array.cast(kind, safe=exact or self.dtype.kind != "f")
        except (ValueError, NotImplementedError) as error:
            remedy = "" if self.cast else ". Choose its type with column_types."
            raise ValueError(f"{self.name!r} cannot be read as {kind}: {error}{remedy}") from None

    def _numbers(self, array: Array) -> np.ndarray:
        if self.dtype.kind in "mM" and array.null_count == len(array):
            return np.zeros(len(array), self.dtype)
        if self.dtype.kind in "mM":
            values = _view(array, np.dtype(f"int{array.type.bit_width}"))
            return values.astype(natural_dtype(array.type)).astype(self.dtype)
        array = self._cast(array, arrow_type(self.dtype))
        if self.dtype.kind == "b":
            array = array.cast(arrow().uint8())
        out = slots.empty((len(array),), self.dtype)
        out[:] = _view(array, self.dtype)
        return out


def _tensors(flat: Node, shape: list[int], permutation: list[int] | None) -> Node:
    """Give lists of one size the axes of Arrow's tensor type."""
    assert isinstance(flat, Lists)
    items, count = flat.items, np.count_nonzero(flat.is_valid())
    if permutation:
        order = np.arange(len(items)).reshape(count, *shape)
        items = items.take(order.transpose(0, *(axis + 1 for axis in permutation)).ravel())
        shape = [shape[axis] for axis in permutation]
    if not shape:
        return flat
    for axis in reversed(range(1, len(shape))):
        items = Lists(items, np.full(count * math.prod(shape[:axis]), shape[axis]), shape[axis])
    return Lists(items, flat.is_valid() * shape[0], shape[0]).with_nulls(flat.valid)


def _validity(array: Array) -> np.ndarray | None:
    """Which values are not null, or None if all are."""
    if not array.null_count:
        return None
    if array.null_count == len(array):
        return np.zeros(len(array), bool)
    first, skipped = divmod(array.offset, 8)
    bits = np.frombuffer(array.buffers()[0], np.uint8)[first:]
    return np.unpackbits(bits, count=skipped + len(array), bitorder="little")[skipped:].view(bool)


def _repeated(value: str | int, count: int) -> Array:
    if isinstance(value, int):
        return from_numpy(np.full(count, value))
    pa, raw = arrow(), value.encode(errors="replace")
    buffers = None, pa.py_buffer(np.arange(count + 1) * len(raw)), pa.py_buffer(raw * count)
    return pa.Array.from_buffers(pa.large_string(), count, buffers)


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
