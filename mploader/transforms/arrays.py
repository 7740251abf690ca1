"""Transforms for arrays of any shape."""

from __future__ import annotations

import copy
import operator as compare
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from mploader import checks
from mploader.blocks import columns, padding
from mploader.blocks.columns import Column, Ragged
from mploader.blocks.draws import Draws
from mploader.blocks.pixels import Pixels
from mploader.declared import Option
from mploader.transforms.base import ArrayTransform, Transform, UniformTransform
from mploader.workers import slots


class TypeCast(UniformTransform):
    """Casts to ``data_type``, as ``ndarray.astype`` does."""

    def __init__(self, data_type: DTypeLike) -> None:
        self.dtype = checks.dtype("data_type", data_type)

    def apply(self, draws: Draws, values: list[Column]) -> list[Column]:
        if isinstance(column := values[0], Ragged) and self.dtype.kind in "biufc":
            return [Ragged(self._cast(column.values), column.shapes)]
        return super().apply(draws, values)

    def uniform(self, draws: Draws, *values: Any) -> Column:
        (column,) = values
        if isinstance(column, Pixels) and self.dtype.kind in "iuf" and self.dtype.isnative:
            return column.cast(self.dtype)
        column = columns.readable(column)
        if isinstance(column, list) and self.dtype.itemsize:
            return columns.stacked(column, self.dtype)
        return self._cast(np.asarray(column))

    def _cast(self, array: Any) -> np.ndarray:
        if not self.dtype.itemsize or array.dtype == self.dtype:
            return array.astype(self.dtype, copy=False)
        out = slots.empty(array.shape, self.dtype)
        np.copyto(out, array, casting="unsafe")
        return out


class OneHot(ArrayTransform):
    """Turns class numbers into vectors of their dtype, or of float64 if they are smoothed.

    A scalar, or a vector of one label, gives shape (num_classes,). Other shapes gain a last axis.
    """

    def __init__(self, num_classes: int, smoothing_rate: float = 0.0) -> None:
        self.num_classes = checks.integer("num_classes", num_classes, 1)
        self.smoothing_rate = checks.number("smoothing_rate", smoothing_rate, 0, 1)

    def arrays(self, draws: Draws, *values: Any) -> Column:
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


class Fill(UniformTransform):
    """Replaces every element by ``fill_value``."""

    def __init__(self, fill_value: float | str | bytes) -> None:
        self.value = _scalar("fill_value", fill_value)

    def uniform(self, draws: Draws, *values: Any) -> Column:
        (column,) = values
        shape = columns.row_shape(column) or ()
        return padding.filled((len(column), *shape), column.dtype, self.value)


class Slice(ArrayTransform):
    """Keeps part of each axis: a slice, an index, a list of indices, or ``None`` for all of it.

    An index keeps its axis, and ``...`` stands for one whole axis.
    """

    def __init__(self, *slices: Any) -> None:
        self.slices: list[slice | list[int]] = []
        for item in slices:
            if item is None or item is Ellipsis:
                self.slices.append(slice(None))
            elif isinstance(item, slice):
                self.slices.append(item)
            else:
                listed = item if isinstance(item, list | tuple | np.ndarray) else [item]
                self.slices.append([checks.integer("an index", index, None) for index in listed])

    def arrays(self, draws: Draws, *values: Any) -> Column:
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


class PadEnd(ArrayTransform):
    """Pads or cuts the end of each axis to ``pad_shape``, in which None leaves an axis as it is."""

    def __init__(self, pad_shape: Sequence[int | None], pad_value: Any = None) -> None:
        self.shape = [checks.optional_integer("a size in pad_shape", n, -1) for n in pad_shape]
        self.value = None if pad_value is None else _scalar("pad_value", pad_value)

    def apply(self, draws: Draws, values: list[Column]) -> list[Column]:
        if (
            isinstance(rows := values[0], Ragged)
            and (inner := padding.inner_shape(rows)) is not None
        ):
            first_is_fixed = self.shape and self.shape[0] not in (None, -1)
            shape = padding.target_shape(self.shape, rows.shapes[0].tolist())
            if first_is_fixed and shape[1:] == inner:
                out = padding.padded_ends(rows, np.full(len(rows), shape[0]), self.value)
                return [out.reshape(len(rows), *shape)]
        return super().apply(draws, values)

    def arrays(self, draws: Draws, *values: Any) -> Column:
        (array,) = values
        if array.ndim == 1:
            return array
        shape = padding.target_shape(self.shape, array.shape[1:])
        return padding.padded(array, (len(array), *shape), self.value)


class Concatenate(ArrayTransform):
    """Joins ``prepend``, the input columns and ``append``, which are all vectors, into one."""

    inputs = None

    def __init__(self, axis: int = 0, prepend: Any = None, append: Any = None) -> None:
        checks.choice("axis", axis, (0, -1))
        self.prepend, self.append = ([] if v is None else [np.array(v)] for v in (prepend, append))
        for vector in self.prepend + self.append:
            if vector.ndim != 1:
                raise ValueError(f"prepend and append must be vectors, but one is {vector.shape}")

    def arrays(self, draws: Draws, *values: Any) -> Column:
        if shapes := [array.shape[1:] for array in values if array.ndim != 2]:
            raise ValueError(f"Concatenate joins vectors, but a row has the shape {shapes[0]}")
        before, after = (
            [np.broadcast_to(vector, (len(values[0]), len(vector))) for vector in vectors]
            for vectors in (self.prepend, self.append)
        )
        parts = [*before, *values, *after]
        if len({part.dtype.kind in "SUT" for part in parts}) > 1:
            raise TypeError(f"Concatenate cannot join {[part.dtype.name for part in parts]}")
        shape = len(values[0]), sum(part.shape[1] for part in parts)
        return np.concatenate(parts, axis=1, out=slots.empty(shape, np.result_type(*parts)))


class Relational(Option):
    """The comparisons of ``Mask``."""

    EQ, NE, GT, GE, LT, LE = range(6)


class Mask(ArrayTransform):
    """Compares each element with ``constant``, and gives the answers as ``dtype``."""

    def __init__(self, operator: Relational, constant: Any, dtype: DTypeLike = bool) -> None:
        self.compare = getattr(compare, Relational(operator).name.lower())
        self.constant = _scalar("constant", constant)
        self.dtype = checks.dtype("dtype", dtype)

    def arrays(self, draws: Draws, *values: Any) -> Column:
        (array,) = values
        if (array.dtype.kind in "SUT") != isinstance(self.constant, str | bytes):
            raise TypeError(f"Mask cannot compare {array.dtype.name} with {self.constant!r}")
        return self.compare(array, self.constant).astype(self.dtype, copy=False)


class Duplicate(Transform):
    """Gives the column and a copy of it."""

    outputs = 2

    def apply(self, draws: Draws, values: list[Column]) -> list[Column]:
        column = columns.settle(values[0])
        if isinstance(column, np.ndarray):
            return [column, columns.gather(column, np.arange(len(column)))]
        return [column, copy.deepcopy(column)]


class Unique(ArrayTransform):
    """Gives a row's distinct values in order of appearance, each element's place among them, and
    how often each occurs."""

    outputs = 3

    def arrays(self, draws: Draws, *values: Any) -> tuple[Column, ...]:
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


def _scalar(name: str, value: Any) -> Any:
    if not isinstance(value, int | float | str | bytes | np.generic):
        raise TypeError(f"{name} must be a number or a string, but it is {value!r}")
    return value
