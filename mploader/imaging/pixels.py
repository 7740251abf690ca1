"""Images with crops, pads, flips, arithmetic and a layout change still to be done to them.

Transforms only edit this description, so any run of them, in any order and across ``map`` calls,
costs one pass from the source's memory to the batch's.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mploader.columns import columns
from mploader.columns.columns import Column, LazyColumn, LazyGather, Selection, Table
from mploader.imaging import fusion
from mploader.imaging.pixel_steps import FILL, Axis, PerImage, Step
from mploader.imaging.regions import Regions

USUAL_CHANNELS = 4  # grey, RGB and RGBA have no more, so a longer axis is probably a side
_FLOAT32 = np.dtype(np.float32)


@dataclass
class Pixels(LazyColumn):
    """A lazy column of images: their source, and the steps that are still to be done to them.

    ``source`` gives (height, width, channels) images, with any strides. ``ys`` and ``xs`` say which
    of its rows and columns make up the result, and ``steps`` lists the casts and arithmetic.
    """

    source: Any  # a ``LazyGather``, or ``Regions`` of one size
    ys: Axis
    xs: Axis
    dtype: np.dtype
    steps: tuple[Step, ...] = ()
    colour: np.ndarray | None = None  # of constant padding
    colour_after: int = 0  # steps that came before the padding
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
        if isinstance(column, Regions) and not planar and not flat:
            ys, xs = map(Axis.whole, shape[-3:-1])
            return cls(column.each_frame(), ys, xs, column.dtype, frames=frames)
        if isinstance(column, LazyGather) and not frames:
            table, indices = column.table, column.indices
        else:
            array: Any = columns.materialize(column)
            count = len(array) * math.prod(frames)
            table, indices = Table([array.reshape(count, *shape[-3:])]), np.arange(count)
        if flat or planar:
            table = Table([p[..., None] if flat else p.transpose(0, 2, 3, 1) for p in table.parts])
        source = LazyGather(table, indices)
        ys, xs = map(Axis.whole, source.row_shape[:2])
        return cls(
            source, ys, xs, source.dtype, (), None, 0, bool(planar) and not flat, flat, frames
        )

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
            each = np.arange(len(self.source)).reshape(len(self), math.prod(self.frames))
            selection = each[selection].ravel()
        ys, xs = self.ys.take(selection), self.xs.take(selection)
        return self._but(source=self.source.take(selection), ys=ys, xs=xs)

    def _but(self, **changes: object) -> Pixels:
        changed = object.__new__(Pixels)  # dataclasses.replace is ten times slower
        changed.__dict__ = self.__dict__ | changes
        return changed

    def _each_frame(self, value: PerImage) -> PerImage:
        if not isinstance(value, np.ndarray):
            return int(value)
        return value.repeat(math.prod(self.frames)) if self.frames else value

    def crop(self, top: PerImage, left: PerImage, height: int, width: int) -> Pixels:
        """Keeps a window of each image. The window must lie inside the image."""
        ys = self.ys.crop(self._each_frame(top), height)
        return self._but(ys=ys, xs=self.xs.crop(self._each_frame(left), width))

    def flip_horizontally(self, chosen: PerImage = 1) -> Pixels:
        return self._but(xs=self.xs.flip(self._each_frame(chosen)))

    def flip_vertically(self, chosen: PerImage = 1) -> Pixels:
        return self._but(ys=self.ys.flip(self._each_frame(chosen)))

    def pad(self, margins: Sequence[int], mode: str, fill: Sequence[float]) -> Pixels:
        """Note a padding.

        ``margins`` are left, top, right and bottom. ``mode`` is one of ``numpy.pad``'s.
        """
        if not any(margins):
            return self
        pixels, fill_with = self, {}
        if mode == "constant":
            colour = np.array((list(fill) * self.channels)[: self.channels]).astype(self.dtype)
            if self.colour is not None and not np.array_equal(self.final_colour(), colour):
                pixels = Pixels.of(columns.materialize(self))  # a pass has one colour
            if pixels.colour is None:
                fill_with = {"colour": colour, "colour_after": len(pixels.steps)}
        left, top, right, bottom = margins
        ys, xs = pixels.ys.pad(top, bottom, mode), pixels.xs.pad(left, right, mode)
        return pixels._but(ys=ys, xs=xs, **fill_with)

    def with_channels(self) -> Pixels:
        return self._but(flat=False)

    def to_planar(self) -> Pixels:
        return self._but(planar=not self.flat)

    def to_interleaved(self) -> Pixels:
        return self._but(planar=False)

    def cast(self, dtype: np.dtype) -> Pixels:
        if dtype == self.dtype:
            return self
        return self._but(steps=(*self.steps, (dtype, None)), dtype=dtype)

    def compute(self, function: str, operand: float | tuple[float, ...]) -> Pixels:
        """Apply NumPy's "add", "subtract", "multiply" or "divide", in float32."""
        floats = self.cast(_FLOAT32)
        return floats._but(steps=(*floats.steps, (function, operand)))

    def final_colour(self) -> np.ndarray:
        """The padding's colour after all the steps."""
        if self.colour is None:
            return np.zeros(self.channels, self.dtype)
        return functools.reduce(_apply, self.steps[self.colour_after :], self.colour)

    def materialize(self) -> np.ndarray:
        out = fusion.by_kernel(self)
        return (self._by_numpy() if out is None else out).reshape(len(self), *self.row_shape)

    def _by_numpy(self) -> np.ndarray:
        """Computes images whose dtype, channel count or strides no kernel is generated for."""
        values = self.source.materialize()
        ys, xs = self.ys.coordinates()[:, :, None], self.xs.coordinates()[:, None, :]
        if not (self.ys.untouched and self.xs.untouched):
            values = values[np.arange(len(values))[:, None, None], ys, xs]
        values = functools.reduce(_apply, self.steps, values)
        if self.colour is not None:
            outside = np.broadcast_to((ys == FILL) | (xs == FILL), values.shape[:3])
            values[outside] = self.final_colour()
        return np.ascontiguousarray(values.transpose(0, 3, 1, 2) if self.planar else values)


def _apply(values: np.ndarray, step: Step) -> np.ndarray:
    action, operand = step
    if isinstance(action, str):
        return getattr(np, action)(values, np.asarray(operand, np.float32))
    return values.astype(action)


def is_image(column: Column) -> bool:
    """Whether a step that suits any array should join a fused pass."""
    shape = columns.row_shape(column) or ()
    return isinstance(column, Pixels) or (len(shape) > 2 and shape[-1] <= fusion.MAX_CHANNELS)
