"""The forms that a block's column can take, and functions that work on all of them.

A column is one of these:

* an array whose first axis is the row, when all rows have one shape and dtype;
* a list of each row's value: an array, a ``str``, or a dict of those (see also ``plain``);
* a ``LazyColumn``, which packs its rows or puts off computing them.

A column's memory belongs to its block: nothing else writes to it or relies on it.
"""

from __future__ import annotations

import copy
import functools
import itertools
import math
import operator
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, TypeAlias, TypeGuard, TypeVar

import numpy as np

from mploader.columns import bulk_copy
from mploader.columns.gathering import taken
from mploader.columns.plain import unboxed
from mploader.columns.runs import joined_runs
from mploader.columns.runs import spans as spans
from mploader.workers.spans import materializing
from mploader.workers.transport import slots

Column: TypeAlias = "np.ndarray | list[Any] | LazyColumn"
Selection: TypeAlias = "np.ndarray | slice"  # row numbers, or a slice without a step
T = TypeVar("T")
_DTYPE, _RANK, _SHAPE = map(operator.attrgetter, ("dtype", "ndim", "shape"))
_SIZES: dict[type, Callable[[Any], int]] = {str: len, np.ndarray: operator.attrgetter("nbytes")}
_KEEPS_NULLS = np.dtypes.StringDType()  # dtype U drops those at the end
_KERNEL_BYTES = 32 << 20  # a smaller table of large rows is copied before LLVM could load
_OWN_BUFFER_BYTES = 1 << 20  # rows this large travel as they are, which spares a copy


class LazyColumn:
    """The base of columns that pack their rows, or compute them only when they are needed.

    It is not an ``ABC``, because that would make ``isinstance`` slow.
    """

    dtype: np.dtype
    row_shape: tuple[int, ...] | None = None  # if every row has the same

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, selection: Selection) -> Column: ...

    @abstractmethod
    def materialize(self) -> Column:
        """Do the work that was put off. The result refers to no source, and can be pickled."""

    def rows(self) -> list[Any]:
        """Returns each row's value. Override it where ``materialize`` returns ``self``."""
        return rows(materialize(self))

    def each(self) -> Iterator[Any]:
        """Iterates over the rows. A subclass may make each one only when it is asked for."""
        return iter(self.rows())

    def arguments(self) -> Iterator[Any]:
        """Iterates over the rows in the form that the user's functions are given."""
        return map(unboxed, each_row(self)) if self.dtype.kind == "O" else each_row(self)

    @property
    def nbytes(self) -> int:
        return 0

    @classmethod
    def join(cls, parts: Sequence[Any]) -> Column | None:
        """Concatenates columns of this class, or returns None to have it done row by row."""
        return None

    def stack(self, bounds: np.ndarray) -> Column | None:
        """Makes a batch of each run ``bounds[i]:bounds[i + 1]``, or returns None if it cannot."""
        return None


def are_alike(trait: Callable[[T], object], values: Sequence[T]) -> bool:
    """Whether ``trait`` is the same for all. If it is a built-in, no Python runs for each."""
    count = len(values)
    return count == 1 or operator.countOf(map(trait, values), trait(values[0])) == count


def bounds_of(lengths: np.ndarray) -> np.ndarray:
    """Returns where each run starts if runs of these lengths lie end to end, and then the total."""
    bounds = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, 0, np.int64, bounds[1:])
    return bounds


class Ragged(LazyColumn):
    """A column of arrays that differ in shape, stored end to end in the vector ``values``.

    They have one dtype and one number of dimensions.

    ``shapes`` is (n, rank).
    """

    def __init__(self, values: np.ndarray, shapes: np.ndarray) -> None:
        self.values, self.shapes, self.dtype = values, shapes, values.dtype

    @classmethod
    def of(cls, values: list[Any]) -> Ragged | None:
        """Pack a list column, if its rows allow it."""
        first = values[0] if values else None
        if type(first) is not np.ndarray or not first.ndim or first.dtype.kind in "OT":
            return None
        if not all(are_alike(trait, values) for trait in (type, _DTYPE, _RANK)):
            return None
        dtype, rank = first.dtype, first.ndim
        sizes = itertools.chain.from_iterable(map(_SHAPE, values))
        shapes = np.fromiter(sizes, np.int64, rank * len(values)).reshape(-1, rank)
        out = slots.empty((int(shapes.prod(axis=1).sum()),), dtype)
        return cls(np.concatenate(values, axis=None if rank > 1 else 0, out=out), shapes)

    @classmethod
    def of_array(cls, array: np.ndarray) -> Ragged:
        return cls(array.ravel(), np.tile(np.array(array.shape[1:], np.int64), (len(array), 1)))

    def __len__(self) -> int:
        return len(self.shapes)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    def bounds(self) -> np.ndarray:
        return bounds_of(self.shapes.prod(axis=1))

    def take(self, selection: Selection) -> Column:
        bounds = self.bounds()
        if isinstance(selection, slice):
            start, stop, _ = selection.indices(len(self))
            return Ragged(self.values[bounds[start] : bounds[stop]], self.shapes[selection])
        return self.pick(selection, bounds)

    def pick(self, chosen: np.ndarray, bounds: np.ndarray) -> Ragged:
        """Returns the rows with these numbers. ``bounds`` is the result of ``bounds()``."""
        starts = bounds[chosen]
        values = joined_runs(self.values, starts, bounds[chosen + 1] - starts)
        return Ragged(values, self.shapes[chosen])

    def materialize(self) -> Column:
        return self

    def rows(self) -> list[np.ndarray]:
        values, stop = self.values, 0
        if self.shapes.shape[1] == 1:
            return [values[stop : (stop := stop + size)] for size in self.shapes.ravel().tolist()]
        return [
            values[stop : (stop := stop + math.prod(shape))].reshape(shape)
            for shape in self.shapes.tolist()
        ]

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Column | None:
        if len({(part.dtype, part.shapes.shape[1]) for part in parts}) > 1:
            return None
        values = _concatenate([part.values for part in parts])
        return Ragged(values, np.concatenate([part.shapes for part in parts]))

    def stack(self, bounds: np.ndarray) -> Column | None:
        sizes, firsts = np.diff(bounds), self.shapes[bounds[:-1]]
        if not (np.repeat(firsts, sizes, axis=0) == self.shapes).all():
            return None
        return Ragged(self.values, np.column_stack([sizes, firsts]))


class Table:
    """Arrays with one row shape and dtype, read as if they were one. They are never written."""

    def __init__(self, parts: Sequence[np.ndarray]) -> None:
        self.parts, self.dtype, self.row_shape = parts, parts[0].dtype, parts[0].shape[1:]
        lengths = [len(part) for part in parts]
        self.bounds = np.array([0, *itertools.accumulate(lengths)])
        self.nbytes = sum(part.nbytes for part in parts)
        self._equal_parts = len(set(lengths)) == 1

    def __reduce__(self) -> tuple[type[Table], tuple[Sequence[np.ndarray]]]:
        return Table, (self.parts,)  # without the addresses, which are this process's

    def part_of(self, indices: np.ndarray) -> np.ndarray:
        if self._equal_parts:
            return indices // len(self.parts[0])  # ten times quicker than searching
        return np.searchsorted(self.bounds[1:], indices, side="right")

    def addresses(self, indices: np.ndarray) -> np.ndarray:
        """Where each row starts in memory. The parts must have the same strides."""
        origins = self._origins[0 if len(self.parts) == 1 else self.part_of(indices)]
        return indices * self.parts[0].strides[0] + origins

    @functools.cached_property
    def _origins(self) -> np.ndarray:
        """For each part, the address that row 0 would have if the part began with that row."""
        starts = np.array([part.ctypes.data for part in self.parts])
        return starts - self.bounds[:-1] * self.parts[0].strides[0]

    @functools.cached_property
    def plain(self) -> np.ndarray | None:
        """The table's only array, or None if it has several or its rows are large."""
        return None if len(self.parts) > 1 or is_heavy(self.parts[0]) else self.parts[0]

    @functools.cached_property
    def alike(self) -> bool:
        """Whether all the parts have the same strides."""
        return len({part.strides for part in self.parts}) == 1


class LazyGather(LazyColumn):
    """Chosen rows of a ``Table``, copied only when needed. ``indices`` must be in range."""

    row_shape: tuple[int, ...]

    def __init__(self, table: Table, indices: np.ndarray) -> None:
        self.table, self.indices = table, indices
        self.dtype, self.row_shape = table.dtype, table.row_shape

    def __len__(self) -> int:
        return len(self.indices)

    def take(self, selection: Selection) -> LazyGather:
        return LazyGather(self.table, self.indices[selection])

    def views(self) -> list[np.ndarray]:
        """Returns a view of each row. These must not be written to, nor handed to the user."""
        parts, table = self.table.part_of(self.indices), self.table
        places = zip(parts.tolist(), (self.indices - table.bounds[parts]).tolist(), strict=True)
        return [table.parts[part][row, ...] for part, row in places]

    def materialize(self) -> np.ndarray:
        if (array := self.table.plain) is not None:
            return taken(array, self.indices)
        if is_heavy(self):
            is_large = self.table.nbytes >= _KERNEL_BYTES
            if is_large and self.table.alike and bulk_copy.suits(self.table.parts[0][0]):
                out = slots.empty((len(self), *self.row_shape), self.dtype)
                return bulk_copy.copy_from(self.table.addresses(self.indices), out)
            return stacked(self.views(), self.dtype)
        out = slots.empty((len(self), *self.row_shape), self.dtype)
        part = self.table.part_of(self.indices)
        local = self.indices - self.table.bounds[part]
        for number in np.unique(part):
            out[part == number] = taken(self.table.parts[number], local[part == number])
        return out

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Column | None:
        if any(part.table is not parts[0].table for part in parts):
            return None
        return LazyGather(parts[0].table, np.concatenate([part.indices for part in parts]))


def is_heavy(column: Column) -> bool:
    """Whether its rows are alike, and large enough to be handled one at a time."""
    if isinstance(column, list) or (shape := row_shape(column)) is None or not len(column):
        return False
    return math.prod(shape) * column.dtype.itemsize >= bulk_copy.ROW_BYTES


def is_heavy_pick(column: Column) -> TypeGuard[LazyGather]:
    """Whether this is a ``LazyGather`` of large rows, better read in place than copied."""
    return type(column) is LazyGather and is_heavy(column)


def copy_of(column: Column) -> Column:
    """A column whose rows may be changed. Heavy rows are copied only as each is asked for."""
    if isinstance(column, np.ndarray) and is_heavy(column):
        return LazyGather(Table([column]), np.arange(len(column)))
    return column if type(column) is LazyGather else copy.deepcopy(column)


def readable(column: Column) -> Column:
    """Computes a column for reading only. Large rows may come as views of their source."""
    return column.views() if is_heavy_pick(column) else materialize(column)


def stacked(arrays: Sequence[np.ndarray], dtype: np.dtype) -> np.ndarray:
    """Stacks arrays of one shape as the rows of a new array."""
    out = slots.empty((len(arrays), *arrays[0].shape), dtype)
    if is_heavy(out):
        return bulk_copy.copy_rows(arrays, out)
    if out.ndim == 1:
        out[:] = arrays
    else:  # quicker than numpy.stack, which reshapes each
        np.concatenate(
            arrays, out=out.reshape(len(out) * out.shape[1], *out.shape[2:]), casting="unsafe"
        )
    return out


def gather(array: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return ``array[indices]`` in reused memory."""
    if is_heavy(array) and len(indices):
        return stacked([array[index] for index in indices.tolist()], array.dtype)
    return taken(array, indices)


def _concatenate(arrays: Sequence[np.ndarray]) -> np.ndarray:
    if is_heavy(arrays[0]):
        return stacked([row for array in arrays for row in array], arrays[0].dtype)
    shape = (sum(map(len, arrays)), *arrays[0].shape[1:])
    return np.concatenate(arrays, out=slots.empty(shape, arrays[0].dtype))


def take(column: Column, selection: Selection) -> Column:
    """The chosen rows. A slice may share memory with ``column``."""
    if isinstance(column, LazyColumn):
        return column.take(selection)
    if isinstance(selection, slice):
        return column[selection]
    if isinstance(column, list):
        return [column[index] for index in selection.tolist()]
    return gather(column, selection)


def materialize(column: Column) -> Column:
    """Does any work that a lazy column has put off. Other columns are returned as they are."""
    if not isinstance(column, LazyColumn):
        return column
    with materializing(column):
        return column.materialize()


def rows(column: Column) -> list[Any]:
    """Return each row as users see it: an array, with 0 dimensions for a scalar, or a dict."""
    if isinstance(column, LazyColumn):
        return column.rows()
    if isinstance(column, list):
        return [
            np.asarray(value, _KEEPS_NULLS if value[-1:] == "\0" else None)
            if type(value) is str
            else value
            for value in column
        ]
    return list(each_row(column))


def each_row(column: Column) -> Iterator[Any]:
    """Iterates over the values that ``rows`` would return, making each when it is asked for."""
    if type(column) is Ragged:
        return iter(column.rows())
    if not isinstance(column, np.ndarray):
        if is_heavy_pick(column):  # so each is still in cache when it is used
            return map(np.ndarray.copy, column.views())
        column = materialize(column)
        if not isinstance(column, np.ndarray):
            return column.each() if isinstance(column, LazyColumn) else iter(rows(column))
    if column.ndim > 1:
        return iter(column)
    return map(column.__getitem__, zip(range(len(column)), itertools.repeat(...), strict=False))


def arguments(column: Column) -> Iterator[Any]:
    """Iterates over the rows in the form that the user's functions are given."""
    if isinstance(column, LazyColumn):
        return column.arguments()
    may_be_plain = isinstance(column, list) or column.dtype.kind == "O"
    return map(unboxed, each_row(column)) if may_be_plain else each_row(column)


def concat(parts: Sequence[Column]) -> Column:
    """The parts' rows, end to end, each with the shape and dtype that it had."""
    parts = [part for part in parts if len(part)] or parts[:1]
    first = parts[0]
    if len(parts) == 1:
        return first
    if isinstance(first, LazyColumn) and all(type(part) is type(first) for part in parts):
        joined = first.join(parts)
        if joined is not None:
            return joined
    parts = [materialize(part) for part in parts]
    arrays = [part for part in parts if isinstance(part, np.ndarray)]
    if len(arrays) == len(parts) and len({(a.dtype, a.shape[1:]) for a in arrays}) == 1:
        return _concatenate(arrays)
    return [value for part in parts for value in (part if isinstance(part, list) else rows(part))]


def row_shape(column: Column) -> tuple[int, ...] | None:
    """The shape of every row, if the column's form tells that they have the same."""
    if isinstance(column, list):
        return None
    return column.row_shape if isinstance(column, LazyColumn) else column.shape[1:]


def nbytes(column: Column) -> int:
    """Roughly the memory that a settled column takes."""
    if not isinstance(column, list):
        return column.nbytes
    quick = column and are_alike(type, column) and _SIZES.get(type(column[0]))
    return sum(map(quick or _value_bytes, column))


def _value_bytes(value: object) -> int:
    if type(value) is dict:
        return sum(map(_value_bytes, value.values()))
    return len(value) if type(value) is str else getattr(value, "nbytes", 0)


def packed(column: Column) -> Column:
    """Computes a column and puts it in few buffers, ready to be sent to another process."""
    column = materialize(column)
    if isinstance(column, list) and 1 < len(column) > nbytes(column) // _OWN_BUFFER_BYTES:
        return Ragged.of(column) or column
    return column


def movable(column: Column) -> Column:
    """Computes a column, and puts large rows in a list so that reordering them copies nothing."""
    column = materialize(column)
    if isinstance(column, list) or column.nbytes < bulk_copy.ROW_BYTES * len(column):
        return column
    return rows(column)


def detached(column: Column) -> Column:
    """Copies rows that are views of much larger arrays, so that those arrays can be freed."""
    if not isinstance(column, list):
        return column
    return [
        value.copy() if getattr(value, "base", None) is not None and _is_part(value) else value
        for value in column
    ]


def _is_part(view: np.ndarray) -> bool:
    return bool(getattr(view.base, "nbytes", math.inf) >= 2 * view.nbytes)
