"""Shows a transform its images with their channels last, and puts its results back as they were."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from mploader.columns import columns
from mploader.columns.columns import Column, Ragged
from mploader.imaging.pixels import USUAL_CHANNELS, Pixels
from mploader.imaging.regions import Regions
from mploader.transforms.forms import Form, Layout, Role

T = TypeVar("T")
Shape = tuple[int, ...]
_LEAST_WIDTH = 6  # of an image that is taken to have its channels first
_TABLE_WIDTH = 8  # a box's four numbers, and what else may follow them


class Axes(enum.Enum):
    LAST = enum.auto()  # (..., H, W, C), or (H, W)
    FIRST = enum.auto()  # (..., C, H, W)
    PLANES = enum.auto()  # (..., H, W): a batch of grey images, or a mask for each object


_ALL_LAST = [Axes.LAST]


def _shapes(column: Column) -> list[Shape]:
    """Return each row's shape, or a list of one if the column has a single shape."""
    if (shape := columns.row_shape(column)) is not None:
        return [shape]
    if isinstance(column, Regions):
        return list(map(tuple, column.shapes().tolist()))
    if isinstance(column, Ragged):
        return list(map(tuple, column.shapes.tolist()))
    if (inner := getattr(column, "images", None)) is not None:  # that stand for Pillow's
        return _shapes(inner)
    return [
        getattr(row, "shape", ())
        for row in (column if isinstance(column, list) else columns.rows(column))
    ]


def _axes(shape: Shape, form: Form, strict: bool, size: Shape | None) -> Axes:
    """Decide where an array of this shape has its channels.

    For a column after the first, ``size`` is the height and width of the row's image. With
    ``strict``, a shape that could be read in two ways is an error.
    """
    if len(shape) < 3:
        return Axes.LAST
    rank, (first, middle, last) = len(shape) - form.batch_axes, shape[-3:]
    wide = last > USUAL_CHANNELS
    if strict and form.batch_axes and rank == 2 and (wide or not form.reshaped):
        return Axes.PLANES
    if form.layout is Layout.FIRST:
        return Axes.FIRST
    if form.layout is Layout.EITHER and (first <= USUAL_CHANNELS) == wide:
        return Axes.FIRST if wide else Axes.LAST
    if not strict:
        return Axes.LAST
    if (middle, last) == size != (first, middle):
        return Axes.PLANES
    if form.role is Role.MASK and wide and not (first, middle) == size != (middle, last):
        raise ValueError(
            f"cannot tell whether a mask of shape {shape} is (masks, height, width) or (height, "
            "width, channels). Give it with its image and at its size, or add a last axis of 1."
        )
    if (first, middle) == size or form.layout is Layout.LAST:
        return Axes.LAST
    if form.layout is Layout.EITHER:
        raise ValueError(
            f"cannot tell where an image of shape {shape} has its channels, since an earlier step "
            "may have moved them. Put this step before ToTensor and HWC2CHW."
        )
    if last >= _LEAST_WIDTH and not first == middle != last:  # else a small patch of many bands
        for axis in (-3, -4)[: max(rank - 2, 1)]:
            if shape[axis] <= USUAL_CHANNELS:
                raise ValueError(
                    f"an image is (height, width, channels), with any frames in front, but the "
                    f"shape {shape} has its channels first. Move them last, with "
                    f"map(lambda x: np.moveaxis(x, {axis}, -1)), and end with HWC2CHW."
                )
    return Axes.LAST


class View:
    """Presents ``column`` as ``images``, with the channels last, and can undo that on a result.

    For a column after the first, ``sizes`` gives the height and width of each row's image.
    """

    def __init__(
        self,
        column: Column,
        form: Form,
        strict: bool = True,
        sizes: Callable[[], np.ndarray] | None = None,
    ) -> None:
        self.images, self._axes = column, _ALL_LAST
        if isinstance(column, Regions) and form.layout is not Layout.FIRST and not sizes:
            return  # they come from a file, or from a step that has had this view
        shape = columns.row_shape(column)
        if shape is not None and not sizes and _axes(shape, form, strict, None) is Axes.LAST:
            return
        self._shapes = shapes = _shapes(column)
        if sizes and max(map(len, shapes)) > 2:
            pairs = zip(_each(shapes, len(column)), map(tuple, sizes().tolist()), strict=True)
            self._axes = [_axes(shape, form, strict, size) for shape, size in pairs]
        else:
            found = {shape: _axes(shape, form, strict, None) for shape in dict.fromkeys(shapes)}
            self._axes = [found[shape] for shape in shapes]
        if self._are_all(Axes.LAST):
            self._axes = _ALL_LAST
            return
        if self._are_all(Axes.FIRST) and columns.row_shape(column):
            self.images = Pixels.of(column, planar=True).to_interleaved()
        else:
            rows = columns.rows(column)
            self.images = list(map(_with_channels_last, rows, _each(self._axes, len(rows))))

    def _are_all(self, axes: Axes) -> bool:
        return self._axes.count(axes) == len(self._axes)

    def restored(self, result: Column, planar: bool = False) -> Column:
        """Give a transform's result the axes that the column had.

        ``planar`` says that the transform has itself put the channels first.
        """
        if self._axes is _ALL_LAST or (planar and Axes.PLANES not in self._axes):
            return result
        shape = columns.row_shape(result)
        if shape and self._are_all(Axes.FIRST) and len(shape) == len(self._shapes[0]):
            return Pixels.of(result).to_planar()
        rows = columns.rows(columns.materialize(result))
        before = zip(_each(self._shapes, len(rows)), _each(self._axes, len(rows)), strict=True)
        return [_as_before(row, *was, planar) for row, was in zip(rows, before, strict=True)]


def _each(values: list[T], count: int) -> list[T]:
    return values * count if len(values) == 1 else values


def _with_channels_last(array: np.ndarray, axes: Axes) -> np.ndarray:
    if axes is Axes.PLANES:  # where there is no mask, a blank one finds the new size
        return (array if len(array) else np.zeros((1, *array.shape[1:]), array.dtype))[..., None]
    return np.ascontiguousarray(np.moveaxis(array, -3, -1)) if axes is Axes.FIRST else array


def _as_before(array: np.ndarray, shape: Shape, axes: Axes, planar: bool) -> np.ndarray:
    if axes is Axes.PLANES:
        channels = -3 if planar else -1
        alone = array.ndim > len(shape) and array.shape[channels] == 1
        return (array.squeeze(channels) if alone else array)[: shape[0]]
    if axes is Axes.FIRST and not planar and array.ndim == len(shape):
        return np.ascontiguousarray(np.moveaxis(array, -1, -3))
    return array


def refuse_tables(label: str, values: Sequence[Column], batch_axes: int) -> None:
    """Raise an error if a column beside an image looks like a table of boxes.

    Such a table has two axes, as a grey image does, but it is narrow and not of its image's size.
    """

    def is_table(shape: Shape) -> bool:
        return shape in ((0,), (4,)) or (len(shape) == 2 and shape[1] <= _TABLE_WIDTH)

    each = [_each(_shapes(column), len(values[0])) for column in values]
    for row in dict.fromkeys(zip(*each, strict=True)):
        shapes = [shape[batch_axes:] for shape in row]
        images = [shape for shape in shapes if len(shape) > 1 and not is_table(shape)]
        sizes = {size for image in images for size in (image[-3:-1], image[-2:])}
        for shape in shapes if images else ():
            if is_table(shape) and shape not in sizes:
                raise ValueError(
                    f"{label} takes only images, but beside one of shape {images[0]} it is given "
                    f"the shape {shape}. Boxes need a transform such as ResizeWithBBox. Give any "
                    "other column a map() of its own."
                )
