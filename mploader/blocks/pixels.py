"""Images with crops, pads, flips, arithmetic and a layout change still to be done to them.

Transforms only edit this description, so any run of them, in any order and across ``map`` calls,
costs one pass from the source's memory to the batch's.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mploader.blocks import columns
from mploader.blocks.columns import Column, Picked, Selection, Table, Virtual
from mploader.workers import slots

FILL = -1  # as in the kernel, which is too slow to import here
MAX_KERNEL_CHANNELS = 4
_FLOAT32 = np.dtype(np.float32)
_LINE_BYTES = 64
PerImage = np.ndarray | int
# A dtype to cast to, or a NumPy function with its float32 operand for each channel.
Step = tuple[str, np.ndarray | None]


@dataclass(frozen=True, slots=True)
class Axis:
    """Output coordinate ``i`` of an image is source coordinate ``table[start + step * i]``."""

    table: np.ndarray
    size: int
    start: PerImage = 0
    step: PerImage = 1
    padded: bool = False

    @classmethod
    def whole(cls, size: int) -> Axis:
        return cls(np.arange(size), size)

    @property
    def untouched(self) -> bool:
        same = isinstance(self.start, int) and isinstance(self.step, int) and self.step == 1
        return same and not self.padded and self.size == len(self.table)

    def coordinates(self) -> np.ndarray:
        """(images, size), or (1, size) if the images are alike."""
        start, step = np.reshape(self.start, (-1, 1)), np.reshape(self.step, (-1, 1))
        return self.table[start + step * np.arange(self.size)]

    def crop(self, offset: PerImage, size: int) -> Axis:
        return Axis(self.table, size, self.start + self.step * offset, self.step, self.padded)

    def flip(self, chosen: PerImage) -> Axis:
        """``chosen`` is 1 or 0."""
        start = self.start + self.step * chosen * (self.size - 1)
        return Axis(self.table, self.size, start, self.step * (1 - 2 * chosen), self.padded)

    def pad(self, before: int, after: int, mode: Any) -> Axis:
        if not before and not after:
            return self
        inner, size = self.coordinates(), before + self.size + after
        if mode == "constant":
            table = np.full((len(inner), size), FILL)
            table[:, before : before + self.size] = inner
        else:
            table = np.ascontiguousarray(np.pad(inner, [(0, 0), (before, after)], mode))
        start = 0 if len(table) == 1 else np.arange(len(table)) * size
        return Axis(table.ravel(), size, start, 1, padded=True)

    def take(self, selection: Selection) -> Axis:
        start, step = (v if isinstance(v, int) else v[selection] for v in (self.start, self.step))
        return Axis(self.table, self.size, start, step, self.padded)


@dataclass(frozen=True, slots=True)
class Pixels(Virtual):
    """``source`` holds (height, width, channels) images, with any strides."""

    source: Picked
    ys: Axis
    xs: Axis
    dtype: np.dtype[Any]
    steps: tuple[Step, ...] = ()
    colour: np.ndarray | None = None  # of constant padding, after the steps
    planar: bool = False  # the result is CHW
    flat: bool = False  # the result has no channel axis
    frames: tuple[int, ...] = ()  # axes before the image's, as after ``batch``

    @classmethod
    def of(cls, column: Column, planar: bool | None = False) -> Pixels:
        """Rows of one shape, read as (..., H, W, C), as (..., C, H, W) if ``planar``, or as (H, W).

        With ``planar=None``, a description keeps whichever layout it has.
        """
        if isinstance(column, Pixels) and planar in (None, column.planar):
            return column
        shape = columns.row_shape(column)
        if shape is None or len(shape) < 2:
            raise ValueError(f"an image has 2 or more dimensions, but this has the shape {shape}")
        flat, frames = len(shape) == 2, shape[:-3]
        if isinstance(column, Picked) and not frames:
            parts, indices = column.table.parts, column.indices
        else:
            array: Any = columns.settle(column)
            count = len(array) * math.prod(frames)
            parts, indices = [array.reshape(count, *shape[-3:])], np.arange(count)
        if flat or planar:
            parts = [part[..., None] if flat else part.transpose(0, 2, 3, 1) for part in parts]
        source = Picked(Table(parts), indices)
        ys, xs = map(Axis.whole, source.row_shape[:2])
        return cls(source, ys, xs, source.dtype, (), None, bool(planar) and not flat, flat, frames)

    @property
    def height(self) -> int:
        return self.ys.size

    @property
    def width(self) -> int:
        return self.xs.size

    @property
    def channels(self) -> int:
        return self.source.row_shape[2]

    @property
    def row_shape(self) -> tuple[int, ...]:  # type: ignore[override]
        size, channels = (self.height, self.width), () if self.flat else (self.channels,)
        return self.frames + (channels + size if self.planar else size + channels)

    def __len__(self) -> int:
        return len(self.source) // max(math.prod(self.frames), 1)

    def take(self, selection: Selection) -> Column:
        if self.frames:
            return columns.take(self.settle(), selection)
        ys, xs = self.ys.take(selection), self.xs.take(selection)
        return replace(self, source=self.source.take(selection), ys=ys, xs=xs)

    def _each_frame(self, value: Any) -> PerImage:
        if np.ndim(value) == 0:
            return int(value)
        return np.repeat(value.astype(np.int64), math.prod(self.frames))

    def crop(self, top: PerImage, left: PerImage, height: int, width: int) -> Pixels:
        """The window must lie inside the image."""
        ys = self.ys.crop(self._each_frame(top), height)
        return replace(self, ys=ys, xs=self.xs.crop(self._each_frame(left), width))

    def flip_horizontally(self, chosen: PerImage = 1) -> Pixels:
        return replace(self, xs=self.xs.flip(self._each_frame(chosen)))

    def flip_vertically(self, chosen: PerImage = 1) -> Pixels:
        return replace(self, ys=self.ys.flip(self._each_frame(chosen)))

    def pad(self, margins: Sequence[int], mode: str, fill: Sequence[float]) -> Pixels:
        """``margins`` are left, top, right and bottom. ``mode`` is one of ``numpy.pad``'s."""
        if not any(margins):
            return self
        pixels, colour = self, self.colour
        if mode == "constant":
            colour = np.resize(np.asarray(fill), self.channels).astype(self.dtype)
            if self.colour is not None and not np.array_equal(self.colour, colour):
                pixels = Pixels.of(self.settle())  # a pass has one colour
        left, top, right, bottom = margins
        ys, xs = pixels.ys.pad(top, bottom, mode), pixels.xs.pad(left, right, mode)
        return replace(pixels, ys=ys, xs=xs, colour=colour)

    def to_planar(self) -> Pixels:
        return replace(self, planar=not self.flat)

    def cast(self, dtype: np.dtype[Any]) -> Pixels:
        return self if dtype == self.dtype else self._then((dtype.name, None), dtype)

    def compute(self, function: str, operand: float | Sequence[float]) -> Pixels:
        """Apply NumPy's "add", "subtract", "multiply" or "divide", in float32."""
        operands = np.empty(self.channels, np.float32)
        operands[:] = operand
        return self.cast(_FLOAT32)._then((function, operands), _FLOAT32)

    def _then(self, step: Step, dtype: np.dtype[Any]) -> Pixels:
        colour = None if self.colour is None else _apply(step, self.colour)
        return replace(self, steps=(*self.steps, step), dtype=dtype, colour=colour)

    def settle(self) -> np.ndarray:
        out = self._by_kernel() if self._suits_kernel() else self._by_numpy()
        return out.reshape(len(self), *self.row_shape)

    def _source_layout(self) -> bool | None:
        """Whether the source is planar, or None if the kernel cannot read it."""
        parts, size = self.source.table.parts, self.source.dtype.itemsize
        if any(part.strides[1:] != parts[0].strides[1:] for part in parts):
            return None
        _, _, pixel, channel = parts[0].strides
        if pixel == size:
            return True
        return False if (pixel, channel) == (size * self.channels, size) else None

    def _suits_kernel(self) -> bool:
        casts = [np.dtype(name) for name, operand in self.steps if operand is None]
        dtypes = [self.source.dtype, *casts]
        if dtypes[-2:] == [_FLOAT32, np.float16]:
            dtypes.pop()
        return (
            0 < self.channels <= MAX_KERNEL_CHANNELS
            and len(self.source) * self.height * self.width > 0
            and all(d.isnative and d.kind in "iuf" and d.name != "float16" for d in dtypes)
            and "uint64" not in [cast.name for cast in casts]
            and self._source_layout() is not None
        )

    def _by_kernel(self) -> np.ndarray:
        from mploader.kernels.pixels import Recipe, specialise

        ys, xs, count = self.ys, self.xs, len(self.source)
        _, row, pixel, plane = self.source.table.parts[0].strides
        if ys.untouched and xs.untouched and row == pixel * xs.size:  # one long row is quicker
            ys, xs = Axis.whole(1), Axis.whole(ys.size * xs.size)
        recipe = Recipe(
            self.source.dtype.name,
            self.channels,
            bool(self._source_layout()),
            tuple(name for name, _ in self.steps),
            self.planar or self.channels == 1,
            streaming=not xs.padded and xs.size * self.dtype.itemsize % _LINE_BYTES == 0,
        )
        images = np.empty((count, 5), np.int64)
        images[:, 0] = self.source.table.addresses(self.source.indices)
        images[:, 1], images[:, 2], images[:, 3], images[:, 4] = (
            ys.start,
            ys.step,
            xs.start,
            xs.step,
        )
        operands = np.array([operand for _, operand in self.steps if operand is not None])
        colour = np.zeros(self.channels, self.dtype) if self.colour is None else self.colour
        out = slots.aligned((count, ys.size, xs.size, self.channels), self.dtype)
        geometry = row, plane, ys.table, xs.table, ys.size, xs.size
        runs = np.empty((xs.size if xs.padded else 1, 3), np.int64)
        values = operands.ctypes.data, colour.ctypes.data
        specialise(recipe)(images, *geometry, *values, runs, out.ctypes.data)
        return out

    def _by_numpy(self) -> np.ndarray:
        """For the dtypes, channel counts and strides that the kernel is not generated for."""
        values = self.source.settle()
        ys, xs = self.ys.coordinates()[:, :, None], self.xs.coordinates()[:, None, :]
        if not (self.ys.untouched and self.xs.untouched):
            values = values[np.arange(len(values))[:, None, None], ys, xs]
        for step in self.steps:
            values = _apply(step, values)
        if self.colour is not None:
            values[np.broadcast_to((ys == FILL) | (xs == FILL), values.shape[:3])] = self.colour
        return np.ascontiguousarray(values.transpose(0, 3, 1, 2) if self.planar else values)


def _apply(step: Step, values: np.ndarray) -> np.ndarray:
    name, operand = step
    return values.astype(name) if operand is None else getattr(np, name)(values, operand)


def is_image(column: Column) -> bool:
    """Whether a step that suits any array should join a fused pass."""
    shape = columns.row_shape(column) or ()
    return isinstance(column, Pixels) or (len(shape) > 2 and shape[-1] <= MAX_KERNEL_CHANNELS)
