"""Pillow's blur, smoothing and affine map, with its arithmetic. Images are (H, W, C) of uint8."""

from __future__ import annotations

import numpy as np
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from mploader.kernels.compiler.bytewise import Values, inlined, kernel, view
from mploader.kernels.compiler.vectors import I8, I32, I64, Emitter, copy_bytes, ir

_u = np.uint64  # an index of this type is not tested for being negative
_w = np.uint32
_PASSES = 3  # of a box, which stand for a Gaussian
_CHANNELS, _LEVELS = ir.VectorType(ir.DoubleType(), 4), ir.VectorType(I32, 4)


@kernel
def _box(start, step, radius, inner, outer, sums, to):  # type: ignore[no-untyped-def]
    """Blur the values at the address ``start``, whose neighbours lie ``step`` apart, to ``to``.

    Those within ``radius`` weigh ``inner`` and the next two ``outer``, of 2 ** 24.
    """
    count = len(sums)
    middle, out = view(start, count), view(to, count)
    before = view(start - (radius + 1) * step, count)
    after = view(start + (radius + 1) * step, count)
    for at in range(_u(count)):
        sums[at] = middle[at]
    for distance in range(1, radius + 1):
        one, other = view(start - distance * step, count), view(start + distance * step, count)
        for at in range(_u(count)):
            sums[at] += one[at] + other[at]
    for at in range(_u(count)):
        far = _w(before[at]) + _w(after[at])
        out[at] = _w(sums[at] * _w(inner) + far * _w(outer) + _w(1 << 23)) >> _w(24)


@kernel
def blur(image, radius, inner, outer, sums, lines, planes, out):  # type: ignore[no-untyped-def]
    """Three boxes along the rows and three down. See ``_box`` for the weights.

    The scratch arrays have a margin of ``radius + 1`` pixels at both ends: ``lines`` is
    (2, W + margins, C) and ``planes`` (2, H + margins, W, C). ``sums`` is a row of uint16.
    """
    height, width, channels = image.shape
    margin, size = radius + 1, width * channels
    for y in range(height):
        copy_bytes(_at(lines[0, margin]), _at(image[y]), size)
        for n in range(_PASSES):
            line = lines[n % 2]
            for x in range(margin):
                for c in range(channels):
                    line[x, c] = line[margin, c]
                    line[margin + width + x, c] = line[margin + width - 1, c]
            to = _at(planes[0, margin + y]) if n == _PASSES - 1 else _at(lines[1 - n % 2, margin])
            _box(_at(line[margin]), channels, radius, inner, outer, sums, to)
    for n in range(_PASSES):
        plane = planes[n % 2]
        for y in range(margin):
            copy_bytes(_at(plane[y]), _at(plane[margin]), size)
            copy_bytes(_at(plane[margin + height + y]), _at(plane[margin + height - 1]), size)
        for y in range(height):
            to = _at(out[y]) if n == _PASSES - 1 else _at(planes[1 - n % 2, margin + y])
            _box(_at(plane[margin + y]), size, radius, inner, outer, sums, to)


@inlined
def _at(array):  # type: ignore[no-untyped-def]
    return np.int64(array.ctypes.data)


@kernel
def smooth(image, out):  # type: ignore[no-untyped-def]
    """Fill all but the edge of ``out``: each pixel weighs 5, and its eight neighbours 1.

    No thirteenth is near a half, so whole numbers round as Pillow's floats do.
    """
    height, width, channels = image.shape
    size = width * channels
    for y in range(1, height - 1):
        around, to = view(_at(image[y - 1]), 3 * size), view(_at(out[y, 1]), size - 2 * channels)
        for at in range(len(to)):
            total = 4 * around[_u(at + size + channels)] + 6
            for row in range(3):
                for column in range(3):
                    total += around[_u(at + row * size + column * channels)]
            to[_u(at)] = np.uint16(total) // np.uint16(13)


@intrinsic
def _sample(_, pixels, rows, columns, across, down):  # type: ignore[no-untyped-def]
    """Interpolates between the words of ``pixels`` at two or four ``rows`` and ``columns``."""
    taps = len(rows)

    def generate(
        context: BaseContext, b: ir.IRBuilder, signature: Signature, values: Values
    ) -> ir.Value:
        e = Emitter(context, b)

        def between(v: list[ir.Value], share: ir.Value) -> ir.Value:
            d = e.shuffle(b.insert_element(_CHANNELS(None), share, I32(0)), [0] * 4)
            if taps == 2:
                return b.fadd(v[0], b.fmul(b.fsub(v[1], v[0]), d))
            drop = b.fsub(v[0], v[1])
            square = b.fsub(b.fadd(b.fadd(drop, drop), v[2]), v[3])
            cube = b.fadd(b.fsub(b.fsub(v[1], v[0]), v[2]), v[3])
            total = b.fadd(b.fsub(v[2], v[0]), b.fmul(d, b.fadd(square, b.fmul(d, cube))))
            return b.fadd(v[1], b.fmul(d, total))

        def pixel(row: int, column: int) -> ir.Value:
            at = b.add(b.extract_value(values[1], row), b.extract_value(values[2], column))
            word = e.load(ir.VectorType(I8, 4), e.address(pixels, values[0], at, 1))
            return b.sitofp(b.zext(word, _LEVELS), _CHANNELS)

        lines = [between([pixel(y, x) for x in range(taps)], values[3]) for y in range(taps)]
        levels = e.clamp(b.fptosi(between(lines, values[4]), _LEVELS), _LEVELS(0), _LEVELS(255))
        return b.zext(b.bitcast(b.trunc(levels, ir.VectorType(I8, 4)), I32), I64)

    return types.int64(pixels, rows, columns, types.float64, types.float64), generate


@inlined
def _four(at, last, stride):  # type: ignore[no-untyped-def]
    """The places from one before ``at`` to two after it, held within the image."""
    before, own = max(at - 1, 0), max(at, 0)
    return before * stride, own * stride, min(at + 1, last) * stride, min(at + 2, last) * stride


@kernel
def affine(image, matrix, is_cubic, fill, pixels, out):  # type: ignore[no-untyped-def]
    """``matrix`` takes the centres of ``out`` to the RGB ``image``, and ``fill`` is 0xBBGGRR.

    ``pixels`` is scratch space of a uint32 for each of the image's.
    """
    height, width, _ = image.shape
    source, target = view(_at(image), image.size), view(_at(out), out.size)
    for n in range(len(pixels)):
        pixels[_u(n)] = source[_u(3 * n)] | source[_u(3 * n + 1)] << 8 | source[_u(3 * n + 2)] << 16
    a, b, c, d, e, f = matrix
    at = 0
    for row in range(out.shape[0]):
        for column in range(out.shape[1]):
            x = a * (column + 0.5) + b * (row + 0.5) + c
            y = d * (column + 0.5) + e * (row + 0.5) + f
            colour = fill
            if (x >= 0) & (x < width) & (y >= 0) & (y < height):
                left, top = np.floor(x - 0.5), np.floor(y - 0.5)
                ys, xs = _four(int(top), height - 1, width), _four(int(left), width - 1, 1)
                x, y = x - 0.5 - left, y - 0.5 - top
                if is_cubic:
                    colour = _sample(pixels, ys, xs, x, y)
                else:
                    colour = _sample(pixels, (ys[1], ys[2]), (xs[1], xs[2]), x, y)
            target[_u(at)], target[_u(at + 1)] = colour, colour >> 8
            target[_u(at + 2)], at = colour >> 16, at + 3
