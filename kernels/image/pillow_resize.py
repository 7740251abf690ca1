"""Resizes an RGB image to the very bytes that Pillow gives, or that torch gives for uint8.

Both work out the same weights in float64, and round and clip between the two passes. Pillow keeps
22 bits of each weight. Torch keeps as many as leave the largest of an axis within an int16.
"""

from __future__ import annotations

import math

import numpy as np

from mploader.kernels.compiler.bytewise import inlined, kernel, view, words
from mploader.kernels.compiler.vectors import copy_bytes
from mploader.kernels.image.resize_passes import LOW_BITS, across, down

_PILLOW_BITS = 22
_u = np.uint64  # an index of this type is not tested for being negative


@inlined
def _sinc(x):  # type: ignore[no-untyped-def]
    return math.sin(x * math.pi) / (x * math.pi) if x else 1.0


@inlined
def _filter(radius, x):  # type: ignore[no-untyped-def]
    """The triangle, the cubic or Lanczos's filter, for a radius of 1, 2 or 3."""
    if radius == 3:
        return _sinc(x) * _sinc(x / 3) if -3 <= x < 3 else 0.0
    x = abs(x)
    if radius == 1:
        return max(1 - x, 0.0)
    if x < 1:
        return (1.5 * x - 2.5) * x * x + 1
    return (((x - 5) * x + 8) * x - 4) * -0.5 if x < 2 else 0.0


@kernel
def _weigh(radius, size, scaled, is_fine, spans, exact, weights):  # type: ignore[no-untyped-def]
    """Fill in each output's first source pixel and their count, and its row of ``weights``.

    Returns the length of those rows, the largest count and the bits of a weight.
    """
    scale = size / scaled
    stretch = max(scale, 1.0)
    reach, shrink = radius * stretch, 1 / stretch
    pitch, most, largest = 2 * math.ceil(reach) + 2, 0, 0.0
    for i in range(scaled):
        centre, at = (i + 0.5) * scale, i * pitch
        first = max(int(centre - reach + 0.5), 0)
        count, total = min(int(centre + reach + 0.5), size) - first, 0.0
        for tap in range(count):
            exact[_u(at + tap)] = weight = _filter(radius, (tap + first - centre + 0.5) * shrink)
            total += weight
        for tap in range(pitch):
            exact[_u(at + tap)] = weight = exact[_u(at + tap)] / total if tap < count else 0.0
            largest = max(largest, weight)
        spans[2 * i], spans[2 * i + 1], most = first, count, max(most, count)
    bits = _PILLOW_BITS if is_fine else 0
    while bits < _PILLOW_BITS and int(0.5 + largest * (2 << bits)) < 1 << 15:
        bits += 1
    for at in range(scaled * pitch):
        weight = exact[_u(at)] * (1 << bits)
        weights[_u(at)] = np.int32(weight + math.copysign(0.5, weight))
    return pitch, most, bits


@inlined
def _pair(weights, at, plane, is_fine):  # type: ignore[no-untyped-def]
    """One plane of two weights, as the halves of an int32."""
    one, other = np.int64(weights[_u(at)]), np.int64(weights[_u(at + 1)])
    if plane:
        one, other = one & (1 << LOW_BITS) - 1, other & (1 << LOW_BITS) - 1
    elif is_fine:
        one, other = one >> LOW_BITS, other >> LOW_BITS
    return one & 0xFFFF | other << 16


def workspace(outputs: int, inputs: int) -> tuple[np.ndarray, ...]:
    """Scratch space for images of up to that many pixels a side, after and before."""
    outputs += 4
    weights = 6 * inputs + 10 * outputs + 64  # a row has two radii of them, and up to four more
    return (
        np.empty(6 * outputs + 6 * inputs + 16, np.int64),
        np.empty(weights, np.float64),
        np.empty((2, weights), np.int32),
        np.empty(4 * weights + 64 * inputs, np.int32),
        np.empty(3 * max(outputs, inputs) + 18 * inputs + 128, np.uint8),
    )


def ring_bytes(radius: int, height: int, scaled_height: int, width: int) -> int:
    """The size of ``resize``'s ``ring``, for a result that is ``width`` wide."""
    taps = min(2 * math.ceil(radius * max(height / scaled_height, 1)) + 2, height + 1)
    return 2 * taps * (6 * width + 128) + 64


@kernel
def resize(  # type: ignore[no-untyped-def]
    source, top, left, shapes, y, x, radius, is_fine, mirrored, upended, out, ring, space
):
    """Write to ``out`` (h, w, 3) the part at (``y``, ``x``) of a resized image, flipped as asked.

    ``shapes`` are the image's height and width, and those that it is scaled to. Its corner is at
    (``top``, ``left``) of ``source``, which need hold only the pixels that reach ``out``.
    ``is_fine`` chooses Pillow's weights, and otherwise they are torch's.
    """
    height, width, scaled_height, scaled_width = shapes
    tables, exact, weights, spread, spare = space
    out_height, out_width, _ = out.shape
    groups, values, planes = (out_width + 3) // 4, 3 * out_width, 1 + is_fine
    y_spans, x_spans = tables[: 2 * scaled_height], tables[2 * scaled_height :]
    xs = x_spans[2 * scaled_width :]
    rows, x_weights, y_weights = xs[4 * groups :], weights[0], weights[1]
    x_pitch = x_taps = x_bits = y_pitch = y_taps = y_bits = 1
    if width != scaled_width:
        x_pitch, x_taps, x_bits = _weigh(
            radius, width, scaled_width, is_fine, x_spans, exact, x_weights
        )
    if height != scaled_height:
        y_pitch, y_taps, y_bits = _weigh(
            radius, height, scaled_height, is_fine, y_spans, exact, y_weights
        )
    x_pairs, first, stop = (x_taps + 1) // 2, x, x + out_width
    if width != scaled_width:
        first, stop = x_spans[2 * x], x_spans[2 * stop - 2] + x_spans[2 * stop - 1]
        for n in range(4 * groups):
            column = min(n, out_width - 1)
            column = x + (out_width - 1 - column if mirrored else column)
            xs[n] = 3 * (x_spans[2 * column] - first)
            at = (n >> 2) * x_pairs * planes * 16 + (n & 1) * 8 + (n & 2) * 2
            for pair in range(x_pairs):
                for plane in range(planes):
                    both = _pair(x_weights, column * x_pitch + 2 * pair, plane, is_fine)
                    for lane in range(4):
                        spread[_u(at + lane)] = both
                    at += 16
    y_pairs_at = groups * x_pairs * planes * 16

    row_bytes, start = 3 * source.shape[1], np.int64(source.ctypes.data)
    origin, end = start + top * row_bytes + 3 * (left + first), start + source.size
    line, held_rows = np.int64(spare.ctypes.data), np.int64(ring.ctypes.data) + 63 & -64
    tabled, pairs_at = np.int64(xs.ctypes.data), np.int64(spread.ctypes.data)
    pitch, held, done = (2 * values + 127) & -64, 2, 0
    while held < y_taps:
        held *= 2
    for n in range(out_height):
        begin, count = y + n, 1
        if height != scaled_height:
            begin, count = y_spans[2 * (y + n)], y_spans[2 * (y + n) + 1]
        for row in range(max(done, begin), begin + count):
            at, to = origin + row * row_bytes, held_rows + (row & held - 1) * pitch
            if width == scaled_width:
                _widen(view(at, values), mirrored, words(to, pitch // 8).view(np.int16))
                continue
            if at + 3 * (stop - first) + 6 * x_pairs + 16 > end:  # it would read too far
                copy_bytes(line, at, 3 * (stop - first))
                at = line
            if is_fine:
                across(3, 1, 2, x_bits, at, 3 * row_bytes, tabled, pairs_at, x_pairs, groups, to)
            else:
                across(3, 1, 1, x_bits, at, 3 * row_bytes, tabled, pairs_at, x_pairs, groups, to)
        done, y_pairs = begin + count, (count + 1) // 2
        for tap in range(2 * y_pairs):
            rows[tap] = held_rows + (begin + tap & held - 1) * pitch
        spread[y_pairs_at], spread[y_pairs_at + 1] = 0 if is_fine else 2, 2  # a weight of one
        for pair in range(y_pairs if height != scaled_height else 0):
            for plane in range(planes):
                both = _pair(y_weights, (y + n) * y_pitch + 2 * pair, plane, is_fine)
                spread[y_pairs_at + pair * planes + plane] = both
        to = np.int64(out.ctypes.data) + (out_height - 1 - n if upended else n) * values
        spills = values % 32 != 0 and (upended or (out_height - 1 - n) * values < 32)
        at, blended = pairs_at + 4 * y_pairs_at, line if spills else to
        if is_fine:
            down(2, y_bits, rows.ctypes.data, at, y_pairs, (values + 31) // 32, blended)
        else:
            down(1, y_bits, rows.ctypes.data, at, y_pairs, (values + 31) // 32, blended)
        if spills:
            copy_bytes(to, line, values)


@inlined
def _widen(row, mirrored, out):  # type: ignore[no-untyped-def]
    if mirrored:
        for at in range(0, len(row), 3):
            for c in range(3):
                out[_u(at + c)] = row[_u(len(row) - 3 - at + c)]
    else:
        for at in range(len(row)):
            out[_u(at)] = row[_u(at)]
