"""Transforms for arrays of any shape."""

from __future__ import annotations

import copy
import math
import operator as compare
from collections.abc import Sequence
from types import EllipsisType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from mploader import checks
from mploader.columns import columns, padding
from mploader.columns.bulk_copy import ROW_BYTES
from mploader.columns.columns import Column, LazyGather, Ragged
from mploader.columns.runs import copy_runs, joined_runs
from mploader.columns.values import as_array, common_dtype, family, is_untyped, mixes_signs
from mploader.declared import Option
from mploader.imaging.pixels import Pixels
from mploader.randomness.draws import Draws
from mploader.transforms.base import ArrayTransform, Placement, Transform, Uniform, UniformTransform
from mploader.workers.transport import slots

Scalar = float | str | bytes | np.generic


class _Sequential(UniformTransform, abstract=True):
    """A transform with a fast path for numeric rows of different lengths, such as token ids."""

    keeps_form = True

    def apply(self, draws: Draws, values: list[Column]) -> list[Column]:
        result = None
        if any(columns.row_shape(value) is None for value in values):
            packed: Any = [_as_ragged(value) for value in values]
            if all(rows and rows.dtype.kind in "biufc" for rows in packed):
                result = self.ragged(draws, *packed)
        return super().apply(draws, values) if result is None else [result]

    def ragged(self, draws: Draws, *values: Ragged) -> Column | None:
        """Transform rows of any lengths at once, or return None to have them grouped by shape.

        By default each number is transformed on its own, whichever row it is in.

        Args:
            draws: The source of each row's random numbers.
            values: The input columns, each with its rows packed end to end.
        """
        (rows,) = values
        if getattr(self, "dtype", rows.dtype).kind not in "biufc":  # text is as wide as each row's
            return None
        result: Any = self.uniform(draws, rows.values)
        return Ragged(result, rows.shapes)


def _as_ragged(column: Column) -> Ragged | None:
    """Pack the rows end to end. Returns None if that would copy large rows or run lazy work."""
    if isinstance(column, list):
        return Ragged.of(column) if columns.nbytes(column) < ROW_BYTES * len(column) else None
    if isinstance(column, np.ndarray | LazyGather) and not columns.is_heavy(column):
        return Ragged.of_array(np.asarray(columns.materialize(column)))
    return column if isinstance(column, Ragged) else None


class TypeCast(_Sequential):
    """Casts to another dtype, as ``ndarray.astype`` does, but never wraps an integer around.

    Args:
        data_type: Anything that ``numpy.dtype`` takes, a MindSpore dtype, or "string".

    Raises:
        ValueError: When it runs, if an integer does not fit in an integer ``data_type``.

    Example:
        >>> transforms.TypeCast(np.float32)(np.array([1, 2]))
        array([1., 2.], dtype=float32)
    """

    def __init__(self, data_type: DTypeLike) -> None:
        self.dtype = checks.dtype("data_type", data_type)
        if self.dtype.kind in "iuf" and self.dtype.isnative and self.dtype.itemsize <= 8:
            self.placement = Placement.WIDENING if self.dtype.kind == "f" else Placement.CLOSING

    def uniform(self, draws: Draws, *values: Uniform) -> Column:
        column: Column = values[0]
        dtype = values[0].dtype
        narrows = self.dtype.kind in "iu" and not np.can_cast(dtype, self.dtype)
        if narrows and dtype.kind in "iu":
            column = columns.materialize(column)
            self._check_range(np.asarray(column))
        if isinstance(column, Pixels) and self.dtype.kind in "iuf" and self.dtype.isnative:
            return column.cast(self.dtype)
        column = columns.readable(column)
        if isinstance(column, list) and self.dtype.itemsize:
            return columns.stacked(column, self.dtype)
        return self._cast(np.asarray(column))

    def _check_range(self, array: np.ndarray) -> None:
        limits = np.iinfo(self.dtype)
        for extreme in (int(array.min()), int(array.max())) if array.size else ():
            if not limits.min <= extreme <= limits.max:
                raise ValueError(f"{self.dtype.name} cannot hold {extreme}. Cast to a wider type.")

    def _cast(self, array: np.ndarray) -> np.ndarray:
        if not self.dtype.itemsize or array.dtype == self.dtype:
            return array.astype(self.dtype, copy=False)
        out = slots.empty(array.shape, self.dtype)
        np.copyto(out, array, casting="unsafe")
        return out


class OneHot(ArrayTransform):
    """Turns class numbers into one-hot vectors.

    A scalar, or a vector of one label, gives the shape (num_classes,). Other shapes lose their axes
    of size 1 and gain a last axis. The result has the labels' dtype, or float64 if it is smoothed.

    Args:
        num_classes: The length of each vector. Labels run from 0 to ``num_classes - 1``.
        smoothing_rate: The share, from 0 to 1, that is taken from the true class and spread evenly
            over all classes.

    Raises:
        TypeError: When it runs, if the labels are not integers.
        ValueError: When it runs, if a label is out of range.

    Example:
        >>> transforms.OneHot(4)(2).tolist()
        [0, 0, 1, 0]
        >>> transforms.OneHot(2, smoothing_rate=0.5)(0).tolist()
        [0.75, 0.25]
    """

    def __init__(self, num_classes: int, smoothing_rate: float = 0.0) -> None:
        self.num_classes = checks.integer("num_classes", num_classes, 1)
        self.smoothing_rate = checks.number("smoothing_rate", smoothing_rate, 0, 1)

    def arrays(self, draws: Draws, *values: np.ndarray) -> Column:
        (labels,) = values
        if labels.dtype.kind not in "iu":
            raise TypeError(f"OneHot takes integer labels, but these are {labels.dtype.name}")
        if (wrong := labels[(labels < 0) | (labels >= self.num_classes)]).size:
            raise ValueError(
                f"OneHot({self.num_classes}) takes labels from 0 to {self.num_classes - 1}, "
                f"but one is {wrong[0]}"
            )
        off = self.smoothing_rate / self.num_classes
        shape = (len(labels), *[size for size in labels.shape[1:] if size != 1], self.num_classes)
        out = padding.filled(shape, np.dtype(np.float64) if off else labels.dtype, off)
        hot = np.arange(labels.size), labels.ravel()
        out.reshape(-1, self.num_classes)[hot] = 1 - self.smoothing_rate + off
        return out


class Fill(_Sequential):
    """Replaces every element by one value, and keeps the shape.

    Args:
        fill_value: A number for a column of numbers, or a string for a column of text.

    Example:
        >>> transforms.Fill(7)(np.array([1, 2, 3])).tolist()
        [7, 7, 7]
    """

    def __init__(self, fill_value: Scalar) -> None:
        self.value = _scalar("fill_value", fill_value)

    def uniform(self, draws: Draws, *values: Uniform) -> Column:
        (column,) = values
        shape = columns.row_shape(column) or ()
        if column.dtype == np.float64 and not len(column) * math.prod(shape):  # as of empty lists
            return columns.materialize(column)
        return padding.filled((len(column), *shape), column.dtype, self.value)


class Slice(_Sequential, ArrayTransform):
    """Keeps part of each axis of a row.

    Args:
        slices: One for each of the first axes: a ``slice``, an index, a list of indices, or
            ``None`` or ``...`` for the whole axis. Unlike in NumPy, an index keeps its axis.

    Raises:
        IndexError: When it runs, if an index is beyond its axis.
        ValueError: When it runs, if the row has fewer axes than there are ``slices``.

    Example:
        >>> transforms.Slice(slice(1, 3))(np.array([10, 11, 12, 13])).tolist()
        [11, 12]
        >>> transforms.Slice(None, [0, 2])(np.array([[1, 2, 3], [4, 5, 6]])).tolist()
        [[1, 3], [4, 6]]
    """

    def __init__(
        self, *slices: slice | int | Sequence[int] | np.ndarray | EllipsisType | None
    ) -> None:
        self.slices: list[slice | list[int]] = []
        for item in slices:
            if item is None or item is Ellipsis:
                self.slices.append(slice(None))
            elif isinstance(item, slice):
                self.slices.append(item)
            else:
                listed = item if isinstance(item, list | tuple | np.ndarray) else [item]
                self.slices.append([checks.integer("an index", index, None) for index in listed])

    def ragged(self, draws: Draws, *values: Ragged) -> Column | None:
        (rows,), inner = values, padding.inner_shape(values[0])
        if inner is None or len(self.slices) != 1 or not isinstance(part := self.slices[0], slice):
            return None
        if part.step not in (None, 1):
            return None
        lengths, places = np.unique(rows.shapes[:, 0], return_inverse=True)
        starts, stops, _ = np.array([*map(part.indices, lengths.tolist())])[places].T
        shapes, item = rows.shapes.copy(), math.prod(inner)
        shapes[:, 0] = np.maximum(stops - starts, 0)
        firsts = rows.bounds()[:-1] + starts * item
        return Ragged(joined_runs(rows.values, firsts, shapes[:, 0] * item), shapes)

    def arrays(self, draws: Draws, *values: np.ndarray) -> Column:
        (array,) = values
        if len(self.slices) >= array.ndim:
            raise ValueError(f"cannot slice {len(self.slices)} axes of shape {array.shape[1:]}")
        for axis, item in enumerate(self.slices, 1):
            size = array.shape[axis]
            if isinstance(item, list) and not all(-size <= index < size for index in item):
                raise IndexError(f"axis {axis - 1} has size {size}, too small for {item}")
            array = array[(slice(None),) * axis + (item,)]
        out = slots.empty(array.shape, array.dtype)
        out[...] = array
        return out


class PadEnd(_Sequential, ArrayTransform):
    """Pads or cuts the end of each axis, to give every row one shape. A scalar is left as it is.

    Args:
        pad_shape: The new size of each axis. None or -1 leaves that axis as it is.
        pad_value: What to pad with. None means 0 for numbers, and "" for text.

    Example:
        >>> transforms.PadEnd([4], -1)(np.array([1, 2])).tolist()
        [1, 2, -1, -1]
        >>> transforms.PadEnd([2])(np.array([1, 2, 3])).tolist()
        [1, 2]
    """

    def __init__(self, pad_shape: Sequence[int | None], pad_value: Scalar | None = None) -> None:
        self.shape = [checks.optional_integer("a size in pad_shape", n, -1) for n in pad_shape]
        self.value = None if pad_value is None else _scalar("pad_value", pad_value)

    def ragged(self, draws: Draws, *values: Ragged) -> Column | None:
        (rows,), inner = values, padding.inner_shape(values[0])
        if inner is None or not self.shape or self.shape[0] in (None, -1):
            return None
        shape = padding.target_shape(self.shape, rows.shapes[0].tolist())
        if shape[1:] != inner or padding.is_empty_list(rows.dtype, rows.shapes.min(axis=0)):
            return None
        out = padding.padded_ends(rows, np.full(len(rows), shape[0]), self.value)
        return out.reshape(len(rows), *shape)

    def arrays(self, draws: Draws, *values: np.ndarray) -> Column:
        (array,) = values
        if array.ndim == 1:
            return array
        shape = padding.target_shape(self.shape, array.shape[1:])
        if padding.is_empty_list(array.dtype, array.shape[1:]) and all(shape):
            array = array.astype(padding.dtype_of(self.value))
        return padding.padded(array, (len(array), *shape), self.value)


class Concatenate(_Sequential, ArrayTransform):
    """Joins the input columns, which are all vectors, into one column.

    Args:
        axis: 0 or -1, which both mean a vector's only axis.
        prepend: A vector to put before each row, or None for nothing.
        append: A vector to put after each row, or None for nothing.

    Raises:
        TypeError: When it runs, if text would be joined to numbers.
        ValueError: If ``prepend``, ``append`` or a row is not a vector.

    Example:
        >>> transforms.Concatenate(prepend=[101], append=[102])(np.array([7, 8])).tolist()
        [101, 7, 8, 102]
    """

    inputs, keeps_form = None, False

    def __init__(
        self, axis: int = 0, prepend: ArrayLike | None = None, append: ArrayLike | None = None
    ) -> None:
        checks.choice("axis", axis, (0, -1))
        self.prepend, self.append = (
            [] if vector is None else [as_array(vector).copy()] for vector in (prepend, append)
        )
        for vector in self.prepend + self.append:
            if vector.ndim != 1:
                raise ValueError(f"prepend and append must be vectors, but one is {vector.shape}")

    def ragged(self, draws: Draws, *values: Ragged) -> Column | None:
        count = len(values[0])
        before, after = (
            [Ragged.of_array(np.tile(vector, (count, 1))) for vector in vectors]
            for vectors in (self.prepend, self.append)
        )
        parts = [*before, *values, *after]
        if any(part.shapes.shape[1] != 1 or part.dtype.kind not in "biufc" for part in parts):
            return None
        dtypes = [part.dtype for part in parts]
        if len(set(dtypes)) > 1 and (
            mixes_signs(dtypes) or any(p.dtype == np.float64 and not p.shapes.all() for p in parts)
        ):
            return None  # a row's dtype follows from its own values
        dtype = common_dtype([part.values for part in parts])
        shapes = np.sum([part.shapes for part in parts], axis=0)
        bounds = columns.bounds_of(shapes[:, 0])
        out, places = slots.empty((int(bounds[-1]),), dtype), bounds[:-1]
        for part in parts:
            numbers, lengths = part.values.astype(dtype, copy=False), part.shapes[:, 0]
            copy_runs(numbers, part.bounds()[:-1], out, places, lengths)
            places = places + lengths
        return Ragged(out, shapes)

    def arrays(self, draws: Draws, *values: np.ndarray) -> Column:
        if shapes := [array.shape[1:] for array in values if array.ndim != 2]:
            raise ValueError(f"Concatenate joins vectors, but a row has the shape {shapes[0]}")
        before, after = (
            [np.broadcast_to(vector, (len(values[0]), len(vector))) for vector in vectors]
            for vectors in (self.prepend, self.append)
        )
        parts = [*before, *values, *after]
        parts = [part for part in parts if not is_untyped(part)] or parts
        dtypes = [part.dtype for part in parts]
        if len(set(map(family, dtypes))) > 1:
            raise TypeError(f"Concatenate cannot join {[dtype.name for dtype in dtypes]}")
        if mixes_signs(dtypes):
            return [_end_to_end(row) for row in zip(*parts, strict=True)]
        if family(dtypes[0]) == "bytes" and any(dtype.kind != "S" for dtype in dtypes):
            joined = np.concatenate([part.astype(object) for part in parts], axis=1)
            return list(map(as_array, joined))
        return _end_to_end(parts)


def _end_to_end(parts: Sequence[np.ndarray]) -> np.ndarray:
    shape = *parts[0].shape[:-1], sum(part.shape[-1] for part in parts)
    out = slots.empty(shape, common_dtype(parts))
    return np.concatenate(parts, axis=-1, out=out, casting="unsafe")


class Relational(Option):
    """The comparisons of ``Mask``.

    ``EQ`` is ==, ``NE`` is !=, ``GT`` is >, ``GE`` is >=, ``LT`` is < and ``LE`` is <=.

    Example:
        >>> transforms.Mask(transforms.Relational.GE, 2)(np.array([1, 2, 3])).tolist()
        [False, True, True]
    """

    EQ, NE, GT, GE, LT, LE = range(6)


class Mask(_Sequential, ArrayTransform):
    """Compares each element with a constant, and gives the answers.

    Args:
        operator: The comparison, a ``Relational`` or its name. The element is on its left.
        constant: A number for a column of numbers, or a string for a column of text.
        dtype: The dtype of the answers. In a numeric one they are 1 and 0.

    Raises:
        TypeError: When it runs, if text would be compared with a number.

    Example:
        >>> transforms.Mask(transforms.Relational.NE, 0, np.int32)(np.array([5, 9, 0])).tolist()
        [1, 1, 0]
    """

    def __init__(
        self, operator: Relational | str, constant: Scalar, dtype: DTypeLike = bool
    ) -> None:
        self.compare = getattr(compare, Relational(operator).name.lower())
        self.constant = _scalar("constant", constant)
        self.dtype = checks.dtype("dtype", dtype)

    def arrays(self, draws: Draws, *values: np.ndarray) -> Column:
        (array,) = values
        if (array.dtype.kind in "SUT") != isinstance(self.constant, str | bytes):
            raise TypeError(f"Mask cannot compare {array.dtype.name} with {self.constant!r}")
        return self.compare(array, self.constant).astype(self.dtype, copy=False)


class Duplicate(Transform):
    """Gives two columns: the input and a copy of it.

    Example:
        >>> rows = ml.NumpySlicesDataset({"x": [5]}).map(transforms.Duplicate(), "x", ["x", "y"])
        >>> [(int(x), int(y)) for x, y in rows]
        [(5, 5)]
    """

    outputs, keeps_form = 2, True

    def apply(self, draws: Draws, values: list[Column]) -> list[Column]:
        column = columns.materialize(values[0])
        if isinstance(column, np.ndarray):
            return [column, columns.gather(column, np.arange(len(column)))]
        return [column, copy.deepcopy(column)]


class Unique(ArrayTransform):
    """Finds the distinct values of each row, which is flattened first.

    It gives three columns: the distinct values in order of appearance, each element's index among
    them, and how often each occurs. The last two are int32.

    Example:
        >>> [column.tolist() for column in transforms.Unique()(np.array([7, 3, 7, 7]))]
        [[7, 3], [0, 1, 0, 0], [3, 1]]
    """

    outputs = 3

    def arrays(self, draws: Draws, *values: np.ndarray) -> tuple[Column, ...]:
        flat = values[0].reshape(len(values[0]), values[0][0, ...].size)
        count, width = flat.shape
        order = np.argsort(flat, axis=1, kind="stable")
        ordered = np.take_along_axis(flat, order, axis=1)
        order = (order + np.arange(count)[:, None] * width).ravel()
        starts = np.ones(flat.shape, bool)
        starts[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
        # The sort is stable, so each run of equal values starts with its first appearance.
        first_of = np.empty(flat.size, np.int64)
        first_of[order] = order[starts.ravel()][np.cumsum(starts) - 1]
        is_first = first_of == np.arange(flat.size)
        number = (np.cumsum(is_first) - 1)[first_of]
        distinct = starts.sum(axis=1, keepdims=True)
        places = number.reshape(flat.shape) - (np.cumsum(distinct) - distinct[:, 0])[:, None]
        counts = Ragged(np.bincount(number).astype(np.int32), distinct)
        return Ragged(flat.ravel()[is_first], distinct), places.astype(np.int32), counts


def _scalar(name: str, value: object) -> Scalar:
    if not isinstance(value, int | float | str | bytes | np.generic):
        raise TypeError(f"{name} must be a number or a string, but it is {value!r}")
    return value
