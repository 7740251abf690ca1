"""Crops and resizes uint8 images: along each source row first, as Pillow does, and then down.

Weights have 14 bits and are applied two at a time. Each source row is read once, and only the few
that the next output row needs are held, so they stay in the first-level cache.
"""

from __future__ import annotations

import functools
import math

import numba
import numpy as np

from mploader.kernels.compiler.bytewise import kernel
from mploader.kernels.compiler.vectors import copy_bytes
from mploader.kernels.image.resize_passes import across, down

# The filters, numbered as in ``imaging.resampling.METHODS``.
NEAREST, LANCZOS, LINEAR, CUBIC, AREA, PILCUBIC, PILLINEAR, PILNEAREST = range(8)
_NARROW_AREA = -1  # OpenCV reads only two pixels each way if an image grows in either
_WEIGHT_BITS = 14


@kernel
def _weigh(method, size, scaled, skipped, count, starts, weights, exact):  # type: ignore[no-untyped-def]
    """Fill in each output's first source pixel and its weights, and return how many it has.

    An odd number is followed by a zero. No weight lies outside the ``size`` source pixels.
    """
    scale = size / scaled
    pillow = method == LANCZOS or method >= PILCUBIC
    stretch = max(scale, 1.0) if pillow else 1.0
    radius = 3 if method == LANCZOS else 2 if method in (CUBIC, PILCUBIC) else 1
    reach = (scale + 1) / 2 if method == AREA else radius * stretch
    nearest = method in (NEAREST, PILNEAREST) or size == scaled
    taps = 1 if nearest else min(math.ceil(2 * reach), size)
    padded, a, shrink = taps + taps % 2, -0.5 if pillow else -0.75, 1 / stretch
    place = scale / 2  # added up as Pillow does, so that ties agree
    for _ in range(skipped if method == PILNEAREST else 0):
        place += scale
    for i in range(count):
        centre = (skipped + i + 0.5) * scale
        if nearest:
            starts[i] = int((skipped + i) * (1 / (scaled / size)))  # as OpenCV rounds
            if method == PILNEAREST:
                starts[i], place = int(place), place + scale
            weights[2 * i], weights[2 * i + 1] = 1 << _WEIGHT_BITS, 0
            continue
        first = math.floor(centre - reach + 0.5)
        if method == _NARROW_AREA:  # as the linear filter, about another centre
            inverse = scaled / size
            first = math.floor((skipped + i) * (1 / inverse))
            share = np.float32(skipped + i + 1 - (first + 1) * inverse)
            centre = first + 0.5 + (share if 0 < share < 1 else 0.0)
        starts[i] = start = max(first, 0)
        for tap in range(padded):
            exact[tap] = 0.0
        total = 0.0
        for position in range(first, first + math.ceil(2 * reach)):
            x = abs(position + 0.5 - centre) * shrink
            if x >= reach * shrink or (pillow and not 0 <= position < size):
                continue
            if method == AREA:
                weight = min(reach - x, 1.0)
            elif radius == 1:
                weight = 1 - x
            elif radius == 3:
                x = max(x, 1e-9) * math.pi
                weight = 3 * math.sin(x) * math.sin(x / 3) / (x * x)
            elif x < 1:
                weight = ((a + 2) * x - a - 3) * x * x + 1
            else:
                weight = (((x - 5) * x + 8) * x - 4) * a
            exact[min(max(position, 0), size - 1) - start] += weight  # OpenCV repeats the edge
            total += weight
        unit, reached, given = (1 << _WEIGHT_BITS) / total, 0.5, 0
        for tap in range(padded):  # the running sum is rounded, so they add up to exactly one
            reached += exact[tap] * unit
            weights[i * padded + tap] = math.floor(reached) - given
            given = math.floor(reached)
    return taps


@functools.cache
def specialise(channels: int, pillow: bool) -> numba.core.dispatcher.Dispatcher:
    """The kernel for images of 1 to 4 channels. See ``resample`` below for its arguments."""
    # Pillow rounds and clips between the passes. For OpenCV's filters six more bits are kept.
    extra = 0 if pillow else 6
    clips, x_shift, y_shift = int(pillow), _WEIGHT_BITS - extra, _WEIGHT_BITS + extra

    def resample(  # type: ignore[no-untyped-def]
        table, first, stop, method, starts, weights, spread, exact, rows, spare, held_rows, out
    ):
        """Write images ``first`` to ``stop`` end to end at the address ``out``.

        A row of ``table`` is the source's address and its three strides, the window's top, left,
        height and width, the size to scale that to, and the top, left, height and width to keep.
        The other arrays are scratch space: ``starts`` (2, outputs + 3) and ``rows`` (taps) of
        int64, ``weights`` (2, outputs * taps) of int16, ``spread`` (2 * (outputs + 3) * taps) of
        int32 and ``exact`` (taps) of float64. ``spare`` has the bytes of a row of either image,
        the taps and 64 more. ``held_rows`` has those of 2 * taps output rows of int16, with 128
        more for each, and 64.
        """
        xs, x_weights, ys, y_weights = starts[0], weights[0], starts[1], weights[1]
        line, ring = np.int64(spare.ctypes.data), np.int64(held_rows.ctypes.data) + 63 & -64
        x_pairs = x_taps = y_taps = 0
        for n in range(first, stop):
            row_bytes, pixel_bytes, plane_bytes = table[n, 1], table[n, 2], table[n, 3]
            origin = table[n, 0] + table[n, 4] * row_bytes + table[n, 5] * pixel_bytes
            height, width, out_height, out_width = (
                table[n, 6],
                table[n, 7],
                table[n, 12],
                table[n, 13],
            )
            groups, changed = (out_width + 3) // 4, n == first
            for column in range(6, 14):
                changed |= table[n, column] != table[max(n - 1, 0), column]
            if changed:
                grows = table[n, 8] > height or table[n, 9] > width
                way = _NARROW_AREA if method == AREA and grows else method
                y_taps = _weigh(
                    way, height, table[n, 8], table[n, 10], out_height, ys, y_weights, exact
                )
                x_taps = _weigh(
                    way, width, table[n, 9], table[n, 11], out_width, xs, x_weights, exact
                )
                x_pairs = (x_taps + 1) // 2
                for x in range(4 * groups):
                    xs[x] = xs[x] * channels if x < out_width else 0
                    at = (x >> 2) * x_pairs * 16 + (x & 1) * 8 + (x & 2) * 2
                    for pair in range(x_pairs if x < out_width else 0):
                        tap = 2 * (x * x_pairs + pair)
                        both = x_weights[tap] & 0xFFFF | x_weights[tap + 1] << 16
                        for lane in range(4):
                            spread[at + 16 * pair + lane] = both

            y_pairs, held, values = (y_taps + 1) // 2, 2, out_width * channels
            while held < y_taps:
                held *= 2
            pitch, done = (2 * values + 127) & -64, 0
            packed = pixel_bytes == channels and (plane_bytes == 1 or channels == 1)
            for y in range(out_height):
                if packed and x_taps == y_taps == 1:
                    source = origin + ys[y] * row_bytes
                    for x in range(out_width):
                        copy_bytes(out + x * channels, source + xs[x], channels)
                    out += values
                    continue
                for row in range(max(done, ys[y]), min(ys[y] + y_taps, height)):
                    source, done = origin + row * row_bytes, row + 1
                    if not packed:
                        for x in range(width):
                            for c in range(channels):
                                at = source + x * pixel_bytes + c * plane_bytes
                                copy_bytes(line + x * channels + c, at, 1)
                        source = line
                    elif (height - done) * row_bytes < 2 * x_pairs * channels + 16:
                        copy_bytes(line, source, width * channels)  # or it could read too far
                        source = line
                    across(
                        channels,
                        clips,
                        1,
                        x_shift,
                        source,
                        3 * row_bytes,
                        xs.ctypes.data,
                        spread.ctypes.data,
                        x_pairs,
                        groups,
                        ring + (row & held - 1) * pitch,
                    )
                for tap in range(2 * y_pairs):
                    rows[tap] = ring + (ys[y] + tap & held - 1) * pitch
                at = np.int64(y_weights.ctypes.data) + 4 * y * y_pairs
                spills = (out_height - 1 - y) * values < 32
                to = line if spills else out
                down(1, y_shift, rows.ctypes.data, at, y_pairs, (values + 31) // 32, to)
                if spills:
                    copy_bytes(out, line, values)
                out += values

    resample.__qualname__ = f"resample_{channels}_{extra}"  # a cache file and a symbol of its own
    return kernel(resample)
