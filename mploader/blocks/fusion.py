"""Runs a description of images on the fused kernel."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import numpy as np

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
    _, row, pixel, plane = source.table.parts[0].strides
    planar_source, planar = pixel == size, pixels.planar or channels == 1
    actions = tuple(action for action, _ in pixels.steps)
    if not (
        count * area
        and source.table.alike
        and (planar_source or (pixel, plane) == (size * channels, size))
        and _supported(source.dtype, channels, actions)
    ):
        return None

    images = np.empty((count, 5), np.int64)
    images[:, 0] = source.table.addresses(source.indices)
    for column, value in enumerate((ys.start, ys.step, xs.start, xs.step), 1):
        images[:, column] = value
    operands = _operands(tuple(o for _, o in pixels.steps if o is not None), channels)
    out = slots.aligned((count, area, channels), pixels.dtype)
    target, image_bytes = out.ctypes.data, out.strides[0]
    runs = np.empty((2 * xs.size, 4), np.int64)
    whole_lines = area * pixels.dtype.itemsize % _LINE_BYTES == 0

    recipe = source.dtype, channels, planar_source, actions, planar
    flat = _ONE_ROW, _counting(area), 1, area, operands[1], 0, runs  # each image as one long row
    geometry = row, plane, ys.table, xs.table, ys.size, xs.size
    streams = not xs.padded and xs.size * pixels.dtype.itemsize % _LINE_BYTES == 0
    if ys.untouched and xs.untouched and row == pixel * xs.size:
        _kernel(*recipe, whole_lines)(images, 0, plane, *flat, target)
    elif streams or not (actions and whole_lines) or pixels.colour_after:
        colour = pixels.final_colour()
        _kernel(*recipe, streams)(images, *geometry, operands[1], colour.ctypes.data, runs, target)
    else:
        # Runs of odd lengths cannot be streamed. So frame a few images in the cache, while they
        # are still small, and convert them from there in whole lines.
        frame = _kernel(source.dtype, channels, planar_source, (), planar_source, False)
        convert = _kernel(*recipe, True)
        step = min(max(_STAGING_BYTES // (area * channels * size), 1), count)
        staging = slots.aligned((step, area, channels), source.dtype)
        staged = np.array([[staging.ctypes.data, 0, 1, 0, 1]] * step)
        staged[:, 0] += np.arange(step) * staging.strides[0]
        colour = np.zeros(channels, source.dtype) if pixels.colour is None else pixels.colour
        values = 0, colour.ctypes.data, runs, staging.ctypes.data
        for first in range(0, count, step):
            frame(images[first : first + step], *geometry, *values)
            convert(staged[: count - first], 0, area * size, *flat, target + first * image_bytes)
    return out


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
