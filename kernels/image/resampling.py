"""Crops and resizes uint8 images: along each source row first, as Pillow does, and then down.

Weights have 14 bits and are applied two at a time. Each source row is read once, and only the few
that the next output row needs are held, so they stay in the first-level cache.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable

import numpy as np
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.dispatcher import Dispatcher
from numba.core.typing import Signature
from numba.extending import intrinsic

from mploader.kernels.compiler.bytewise import Values, kernel
from mploader.kernels.compiler.vectors import (
    BYTES,
    HALF_BYTES,
    I8,
    I32,
    I64,
    SUMS,
    WORDS,
    Emitter,
    copy_bytes,
    ir,
)

# The filters, numbered as in ``blocks.resampling.METHODS``.
NEAREST, LANCZOS, LINEAR, CUBIC, AREA, PILCUBIC, PILLINEAR, PILNEAREST = range(8)
_NARROW_AREA = -1  # OpenCV reads only two pixels each way if an image grows in either
_WEIGHT_BITS = 14


class _Emitter(Emitter):
    def weigh(
        self,
        pairs: ir.Value,
        shift: int,
        count: int,
        terms: Callable[[ir.Value], Iterable[ir.Value]],
    ) -> list[ir.Value]:
        """``count`` sums of ``terms(pair)``, rounded to ``shift`` fewer bits."""
        b = self.builder
        half = SUMS(1 << shift - 1)
        sums = [cgutils.alloca_once_value(b, half) for _ in range(count)]
        with cgutils.for_range(b, pairs) as loop:
            for total, term in zip(sums, terms(loop.index), strict=True):
                b.store(b.add(b.load(total), term), total)
        return [b.ashr(b.load(total), SUMS(shift)) for total in sums]

    def unrolled(self, pairs: ir.Value, emit: Callable[[ir.Value], None], small: int = 1) -> None:
        """Emit a version for each of the commonest numbers of pairs, and one for any."""
        if small > 2:
            return emit(pairs)
        with self.builder.if_else(self.builder.icmp_signed("==", pairs, I64(small))) as branches:
            with branches[0]:
                emit(I64(small))
            with branches[1]:
                self.unrolled(pairs, emit, small + 1)
        return None


@intrinsic(prefer_literal=True)
def _across(  # type: ignore[no-untyped-def]
    _, channels, extra, line, ahead, starts, weights, pairs, groups, target
):
    """Resize one row to int16, in groups of four pixels. It reads and writes a little too far."""
    depth, shift = channels.literal_value, _WEIGHT_BITS - extra.literal_value

    def generate(
        context: BaseContext, b: ir.IRBuilder, signature: Signature, values: Values
    ) -> None:
        line, ahead, starts, weights, pairs, groups, target = values[2:]
        e = _Emitter(context, b)

        def row(pairs: ir.Value) -> None:
            with cgutils.for_range(b, groups) as loop:
                first = e.offset(starts, loop.index, 32)
                origins = [b.add(line, e.load(I64, e.offset(first, i, 8))) for i in range(4)]
                soon = b.inttoptr(b.add(origins[0], ahead), I8.as_pointer())
                e.call("llvm.prefetch.p0", ir.VoidType(), soon, *map(I32, (0, 3, 1)))

                def terms(pair: ir.Value) -> Iterable[ir.Value]:
                    pixels = [e.load(HALF_BYTES, e.offset(at, pair, 2 * depth)) for at in origins]
                    table = e.offset(weights, b.add(b.mul(loop.index, pairs), pair), 64)
                    taps = [tap * depth + min(c, depth - 1) for c in range(4) for tap in (0, 1)]
                    for odd in (0, 1):
                        both = e.shuffle(pixels[odd], range(32), pixels[odd + 2])
                        words = b.bitcast(e.pick(both, [p for t in taps for p in (t, -1)]), WORDS)
                        yield e.dot_pairs(words, e.load(WORDS, e.offset(table, odd, 32)))

                words = e.narrow(*e.weigh(pairs, shift, 2, terms))
                if not extra.literal_value:
                    words = e.clamp(words, WORDS(0), WORDS(255))
                kept = [*range(2 * depth), *range(8, 8 + 2 * depth), *[-1] * (16 - 4 * depth)]
                packed = e.pick(b.bitcast(words, BYTES), kept)
                for half in (0, 1):
                    to = e.offset(e.offset(target, loop.index, 8 * depth), half, 4 * depth)
                    e.store(e.shuffle(packed, range(16 * half, 16 * half + 16)), to)

        e.unrolled(pairs, row)

    return types.void(channels, extra, *[types.int64] * 7), generate


@intrinsic(prefer_literal=True)
def _down(_, extra, rows, weights, pairs, groups, target):  # type: ignore[no-untyped-def]
    """Blend the int16 rows whose addresses are at ``rows`` to uint8, in groups of 32 values."""

    def generate(
        context: BaseContext, b: ir.IRBuilder, signature: Signature, values: Values
    ) -> None:
        rows, weights, pairs, groups, target = values[1:]
        e = _Emitter(context, b)

        def operands(pair: ir.Value) -> list[ir.Value]:
            both = b.bitcast(e.splat(e.load(I32, e.offset(weights, pair, 4)), SUMS), WORDS)
            first = e.offset(rows, pair, 16)
            return [both, e.load(I64, first), e.load(I64, e.offset(first, 1, 8))]

        def row(pairs: ir.Value) -> None:
            fixed = operands(I64(0)) if getattr(pairs, "constant", 0) == 1 else None
            with cgutils.for_range(b, groups) as loop:

                def terms(pair: ir.Value) -> Iterable[ir.Value]:
                    both, *lines = fixed or operands(pair)
                    for part in (0, 1):
                        upper, lower = (
                            e.load(WORDS, e.offset(e.offset(line, loop.index, 64), part, 32))
                            for line in lines
                        )
                        for words in e.interleave(upper, lower):
                            yield e.dot_pairs(words, both)

                sums = e.weigh(pairs, _WEIGHT_BITS + extra.literal_value, 4, terms)
                words = e.shuffle(e.narrow(*sums[:2]), range(32), e.narrow(*sums[2:]))
                words = e.clamp(words, words.type([0] * 32), words.type([255] * 32))
                e.store(b.trunc(words, ir.VectorType(I8, 32)), e.offset(target, loop.index, 32))

        e.unrolled(pairs, row)

    return types.void(extra, *[types.int64] * 5), generate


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
def specialise(channels: int, pillow: bool) -> Dispatcher:
    """The kernel for images of 1 to 4 channels. See ``resample`` below for its arguments."""
    # Pillow rounds and clips between the passes. For OpenCV's filters six more bits are kept.
    extra = 0 if pillow else 6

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
                    _across(
                        channels,
                        extra,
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
                _down(extra, rows.ctypes.data, at, y_pairs, (values + 31) // 32, to)
                if spills:
                    copy_bytes(out, line, values)
                out += values

    resample.__qualname__ = f"resample_{channels}_{extra}"  # a cache file and a symbol of its own
    return kernel(resample)
