"""Runs a description of images on the fused kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from mploader.blocks.columns import Picked
from mploader.workers import slots

if TYPE_CHECKING:
    from mploader.blocks.pixels import Pixels

MAX_CHANNELS = 4
_LINE_BYTES = 64
_STAGING_BYTES = 192 << 10  # stays in the second-level cache
_ONE_ROW = np.zeros(1, np.int64)


def by_kernel(pixels: Pixels) -> np.ndarray | None:
    """The finished images, or None if the kernel is not generated for such as these."""
    source, ys, xs, channels = pixels.source, pixels.ys, pixels.xs, pixels.channels
    count, area, size = len(source), ys.size * xs.size, source.dtype.itemsize
    stored = isinstance(source, Picked)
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
    if stored:
        images[:, 0] = source.table.addresses(source.indices)
        _converter(pixels, actions, row, pixel, plane, count)(images, out.ctypes.data)
        return out

    # Decode and resize a few images at a time, and finish them while they are in the cache.
    source_bytes = row * source.row_shape[0]
    step = min(max(_STAGING_BYTES // source_bytes, 1), count)
    staging = slots.aligned((step * source_bytes // size,), source.dtype)
    images[:, 0] = staging.ctypes.data + np.arange(count) % step * source_bytes
    render, convert = source.renderer(), _converter(pixels, actions, row, pixel, plane, step)
    target, image_bytes = out.ctypes.data, out.strides[0]
    for first in range(0, count, step):
        render(first, min(first + step, count), staging)
        convert(images[first : first + step], target + first * image_bytes)
    return out


def _converter(
    pixels: Pixels, actions: tuple[Any, ...], row: int, pixel: int, plane: int, most: int
) -> Callable[[np.ndarray, int], None]:
    """A function of up to ``most`` rows of the kernel's table, and the address to fill."""
    ys, xs, channels, dtype = pixels.ys, pixels.xs, pixels.channels, pixels.source.dtype
    area, size, target_size = ys.size * xs.size, dtype.itemsize, pixels.dtype.itemsize
    planar_source, planar = pixel == size, pixels.planar or channels == 1
    operands = _operands(tuple(o for _, o in pixels.steps if o is not None), channels)
    runs = np.empty((2 * xs.size, 4), np.int64)
    whole_lines = area * target_size % _LINE_BYTES == 0
    streams = not xs.padded and xs.size * target_size % _LINE_BYTES == 0
    recipe = dtype, channels, planar_source, actions, planar
    geometry = row, plane, ys.table, xs.table, ys.size, xs.size

    def as_one_row(images: np.ndarray, target: int) -> None:
        flat = _ONE_ROW, _counting(area), 1, area
        _kernel(*recipe, whole_lines)(images, 0, plane, *flat, operands[1], 0, runs, target)

    if ys.untouched and xs.untouched and row == pixel * xs.size:
        return as_one_row
    if streams or not (actions and whole_lines) or pixels.colour_after:
        convert, colour = _kernel(*recipe, streams), pixels.final_colour()
        return lambda images, target: convert(
            images, *geometry, operands[1], colour.ctypes.data, runs, target
        )

    # Runs of odd lengths cannot be streamed. So frame a few images in the cache, while they are
    # still small, and convert them from there in whole lines.
    frame = _kernel(dtype, channels, planar_source, (), planar_source, False)
    step = min(max(_STAGING_BYTES // (area * channels * size), 1), most)
    staging = slots.aligned((step, area, channels), dtype)
    staged = np.array([[staging.ctypes.data, 0, 1, 0, 1]] * step)
    staged[:, 0] += np.arange(step) * staging.strides[0]
    colour = np.zeros(channels, dtype) if pixels.colour is None else pixels.colour

    def in_two_steps(images: np.ndarray, target: int) -> None:
        values = 0, colour.ctypes.data, runs, staging.ctypes.data
        convert = _kernel(*recipe, True)
        flat = 0, area * size, _ONE_ROW, _counting(area), 1, area, operands[1], 0, runs
        for first in range(0, len(images), step):
            frame(images[first : first + step], *geometry, *values)
            at = target + first * area * channels * target_size
            convert(staged[: len(images) - first], *flat, at)

    return in_two_steps


@functools.cache
def _supported(source: np.dtype[Any], channels: int, actions: tuple[Any, ...]) -> bool:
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
    source: np.dtype[Any],
    channels: int,
    planar_source: bool,
    actions: tuple[Any, ...],
    planar_target: bool,
    streaming: bool,
) -> Any:
    from mploader.kernels.pixels import Recipe, specialise

    steps = tuple(map(str, actions))
    return specialise(Recipe(source.name, channels, planar_source, steps, planar_target, streaming))


@functools.lru_cache(256)
def _operands(given: tuple[Any, ...], channels: int) -> tuple[np.ndarray, int]:
    """The kernel's table of operands, and its address."""
    table = np.ones((len(given), 2, channels), np.float32)
    for (values, reciprocals), operand in zip(table, given, strict=True):
        values[:] = operand
        np.divide(1, values, reciprocals, where=values != 0)
    return table, table.ctypes.data


_counting = functools.lru_cache(16)(np.arange)
