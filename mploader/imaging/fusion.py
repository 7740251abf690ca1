"""Computes a ``Pixels`` column, with all of its pending steps, in one pass of a kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from mploader.columns import bulk_copy
from mploader.columns.columns import LazyGather
from mploader.imaging.pixel_steps import Axis, Step
from mploader.workers.transport import slots

MAX_CHANNELS = 4
_LINE_BYTES = 64
_STAGING_BYTES = 192 << 10  # stays in the second-level cache
_IMAGE_BYTES = 5 * 8  # of a row in the kernel's table


class PendingImages(Protocol):
    """What a kernel needs to know about a ``Pixels`` column, which explains each field."""

    source: Any
    ys: Axis
    xs: Axis
    dtype: np.dtype
    steps: tuple[Step, ...]
    colour: np.ndarray | None
    colour_after: int
    planar: bool

    @property
    def channels(self) -> int: ...

    def final_colour(self) -> np.ndarray: ...


def by_kernel(pixels: PendingImages) -> np.ndarray | None:
    """Returns the finished images, or None if no kernel suits their dtype, channels or strides."""
    source, ys, xs, channels = pixels.source, pixels.ys, pixels.xs, pixels.channels
    count, area, size = len(source), ys.size * xs.size, source.dtype.itemsize
    stored = isinstance(source, LazyGather)
    if stored:
        _, row, pixel, plane = source.table.parts[0].strides
    else:
        row, pixel, plane = source.row_shape[1] * channels * size, channels * size, size
    actions = tuple(action for action, _ in pixels.steps)
    if not (
        count * area
        and (not stored or source.table.alike)
        and (pixel == size or (pixel, plane) == (size * channels, size))
        and _supported(source.dtype, channels, actions)
    ):
        return None

    images = np.empty((count, 5), np.int64)
    for column, value in enumerate((ys.start, ys.step, xs.start, xs.step), 1):
        images[:, column] = value
    out = slots.aligned((count, area, channels), pixels.dtype)
    table, target = bulk_copy.address(images), bulk_copy.address(out)
    if stored:
        images[:, 0] = source.table.addresses(source.indices)
        _Converter(pixels, actions, row, pixel, plane, count).run(table, count, target)
        return out

    # Decode and resize a few images at a time, and finish them while they are in the cache.
    source_bytes = row * source.row_shape[0]
    step = min(max(_STAGING_BYTES // source_bytes, 1), count)
    staging = slots.aligned((step * source_bytes // size,), source.dtype)
    images[:, 0] = bulk_copy.address(staging) + np.arange(count) % step * source_bytes
    render, converter = source.renderer(), _Converter(pixels, actions, row, pixel, plane, step)
    for first in range(0, count, step):
        render(first, stop := min(first + step, count), staging)
        converter.run(table + first * _IMAGE_BYTES, stop - first, target + first * out.strides[0])
    return out


class _Converter:
    """Chooses the kernels for some images, and holds the arrays that they are given addresses of.

    ``run`` takes the address of up to ``most`` rows of the kernel's table, their number, and the
    address to fill.
    """

    def __init__(
        self,
        pixels: PendingImages,
        actions: tuple[np.dtype | str, ...],
        row: int,
        pixel: int,
        plane: int,
        most: int,
    ) -> None:
        ys, xs, channels, dtype = pixels.ys, pixels.xs, pixels.channels, pixels.source.dtype
        area, size, target_size = ys.size * xs.size, dtype.itemsize, pixels.dtype.itemsize
        planar_source, planar = pixel == size, pixels.planar or channels == 1
        program = dtype, channels, planar_source, actions, planar
        whole_lines = area * target_size % _LINE_BYTES == 0
        streams = not xs.padded and xs.size * target_size % _LINE_BYTES == 0
        self._held: list[np.ndarray] = []
        self._frame: Callable[..., None] | None = None
        held = self._hold
        given = tuple(operand for _, operand in pixels.steps if operand is not None)
        operands = held(_operands(given, channels)) if given else 0

        def as_one_row(plane: int) -> tuple[int, ...]:
            return 0, plane, 0, 0, 1, area, operands, 0, 0

        def by_tables(colour: np.ndarray) -> tuple[int, ...]:
            tables, runs = (held(ys.table), held(xs.table)), np.empty((2 * xs.size, 4), np.int64)
            return row, plane, *tables, ys.size, xs.size, operands, held(colour), held(runs)

        if ys.untouched and xs.untouched and row == pixel * xs.size:
            self._convert, self._arguments = _kernel(*program, whole_lines, True), as_one_row(plane)
        elif streams or not (actions and whole_lines) or pixels.colour_after:
            self._convert = _kernel(*program, streams)
            self._arguments = by_tables(pixels.final_colour())
        else:
            # Runs of odd lengths cannot be streamed. So frame a few images in the cache, while
            # they are still small, and convert them from there in whole lines.
            self._frame = _kernel(dtype, channels, planar_source, (), planar_source, False)
            colour = np.zeros(channels, dtype) if pixels.colour is None else pixels.colour
            self._framing = by_tables(colour)
            self._convert, self._arguments = _kernel(*program, True, True), as_one_row(area * size)
            self._step = step = min(max(_STAGING_BYTES // (area * channels * size), 1), most)
            self._staging = held(slots.aligned((step, area, channels), dtype))
            staged = np.empty((step, 5), np.int64)
            staged[:] = self._staging, 0, 1, 0, 1
            staged[:, 0] += np.arange(step) * (area * channels * size)
            self._staged, self._target_bytes = held(staged), area * channels * target_size

    def _hold(self, array: np.ndarray) -> int:
        self._held.append(array := np.ascontiguousarray(array))
        return bulk_copy.address(array)

    def run(self, images: int, count: int, target: int) -> None:
        if self._frame is None:
            self._convert(images, count, target, *self._arguments)
            return
        for first in range(0, count, self._step):
            few = min(self._step, count - first)
            self._frame(images + first * _IMAGE_BYTES, few, self._staging, *self._framing)
            self._convert(self._staged, few, target + first * self._target_bytes, *self._arguments)


@functools.cache
def _supported(source: np.dtype, channels: int, actions: tuple[np.dtype | str, ...]) -> bool:
    casts = [action for action in actions if not isinstance(action, str)]
    dtypes = [source, *casts]
    if dtypes[-2:] == [np.float32, np.float16]:
        dtypes.pop()
    plain = all(
        d.isnative and d.kind in "iuf" and d.name not in ("float16", "float128") for d in dtypes
    )
    return plain and np.uint64 not in casts and 0 < channels <= MAX_CHANNELS


@functools.cache
def _kernel(
    source: np.dtype,
    channels: int,
    planar_source: bool,
    actions: tuple[np.dtype | str, ...],
    planar_target: bool,
    streaming: bool,
    whole: bool = False,
) -> Callable[..., None]:
    from mploader.kernels.image.pixel_program import PixelProgram
    from mploader.kernels.image.pixels import specialise

    steps = tuple(map(str, actions))
    layouts = planar_source, steps, planar_target
    return specialise(PixelProgram(source.name, channels, *layouts, streaming, whole))


@functools.lru_cache(256)
def _operands(given: tuple[float | tuple[float, ...], ...], channels: int) -> np.ndarray:
    """The kernel's table of operands."""
    table = np.ones((len(given), 2, channels), np.float32)
    for (values, reciprocals), operand in zip(table, given, strict=True):
        values[:] = operand
        np.divide(1, values, reciprocals, where=values != 0)
    return table
