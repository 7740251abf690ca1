"""Pillow's work on single pixels, with its arithmetic. Images are vectors of interleaved uint8."""

from __future__ import annotations

import numpy as np

from mploader.kernels.compiler.bytewise import inlined, kernel, view

_u = np.uint64  # an index of this type is not tested for being negative
_f, _i = np.float32, np.int32


@kernel
def reframe(source, top, left, mirrored, upended, out):  # type: ignore[no-untyped-def]
    """Copy a window of ``source`` (H, W, C) to ``out``, flipped as asked. Outside is black."""
    height, width, channels = out.shape
    first = min(max(-left, 0), width)
    count = max(min(source.shape[1] - left, width) - first, 0)
    start = channels * (width - first - count if mirrored else first)
    for y in range(height):
        to = view(np.int64(out[height - 1 - y if upended else y].ctypes.data), width * channels)
        is_inside = 0 <= top + y < len(source) and count > 0
        if count < width or not is_inside:
            for at in range(len(to)):
                to[_u(at)] = 0
        if not is_inside:
            continue
        row = view(np.int64(source[top + y, left + first].ctypes.data), count * channels)
        to = to[start:]
        if not mirrored:
            for at in range(len(row)):
                to[_u(at)] = row[_u(at)]
        elif channels == 1:
            for at in range(count):
                to[_u(at)] = row[_u(count - 1 - at)]
        else:
            for x in range(count):
                at = 3 * (count - 1 - x)
                red, green, blue = row[_u(at)], row[_u(at + 1)], row[_u(at + 2)]
                to[_u(3 * x)], to[_u(3 * x + 1)], to[_u(3 * x + 2)] = red, green, blue


@kernel
def look_up(values, table, planar, address):  # type: ignore[no-untyped-def]
    """Write each value's entry in its channel's row of ``table`` (1 or 3, 256), at ``address``."""
    out = view(address, len(values) * table.itemsize).view(table.dtype)
    if len(table) == 1:
        for at in range(len(values)):
            out[_u(at)] = table[0, values[_u(at)]]
        return
    reds, greens, blues, count = table[0], table[1], table[2], len(values) // 3
    step, apart = (1, count) if planar else (3, 1)
    for n in range(count):
        at = n * step
        red, green, blue = values[_u(3 * n)], values[_u(3 * n + 1)], values[_u(3 * n + 2)]
        out[_u(at)] = reds[red]
        out[_u(at + apart)] = greens[green]
        out[_u(at + 2 * apart)] = blues[blue]


@kernel
def blend(one, other, alpha, rounding, out):  # type: ignore[no-untyped-def]
    """Go the share ``alpha`` of the way from ``one`` to ``other``, adding ``rounding``."""
    share, half = _f(alpha), _f(rounding)
    for at in range(_u(len(out))):
        start = _f(one[at])
        level = _i(start + share * (_f(other[at]) - start) + half)
        out[at] = min(max(level, _i(0)), _i(255))


@kernel
def to_luma(rgb, out):  # type: ignore[no-untyped-def]
    """Returns the sum of ``out`` too."""
    total = np.int64(0)
    for n in range(len(out)):
        red, green, blue = rgb[_u(3 * n)], rgb[_u(3 * n + 1)], rgb[_u(3 * n + 2)]
        out[_u(n)] = level = np.uint8(red * 19595 + green * 38470 + blue * 7471 + 0x8000 >> 16)
        total += level
    return total


@kernel
def from_luma(luma, out):  # type: ignore[no-untyped-def]
    for n in range(len(luma)):
        out[_u(3 * n)] = out[_u(3 * n + 1)] = out[_u(3 * n + 2)] = luma[_u(n)]


@kernel
def to_hsv(rgb, turn, out):  # type: ignore[no-untyped-def]
    """``turn`` is added to each hue. Which steps are float32 and which float64 is as in Pillow."""
    for n in range(len(rgb) // 3):
        red, green, blue = _f(rgb[_u(3 * n)]), _f(rgb[_u(3 * n + 1)]), _f(rgb[_u(3 * n + 2)])
        high = _larger(red, _larger(green, blue))
        spread = high + _larger(-red, _larger(-green, -blue))
        is_red, is_green, divisor = red == high, green == high, _larger(spread, _f(1))
        plus = (high - (blue if is_red else red if is_green else green)) / divisor
        minus = (high - (green if is_red else blue if is_green else red)) / divisor
        sixths = _f((0.0 if is_red else 2.0 if is_green else 4.0) + plus - minus)
        turns = sixths / 6.0 + 1.0
        hue = _f(turns - 1.0 if turns >= 1.0 else turns)
        out[_u(3 * n)] = _i(hue * 255.0) + turn
        out[_u(3 * n + 1)] = _i(spread / _larger(high, _f(1)) * 255.0)
        out[_u(3 * n + 2)] = _i(high)


@kernel
def from_hsv(hsv, out):  # type: ignore[no-untyped-def]
    for n in range(len(hsv) // 3):
        hue, saturation = _f(hsv[_u(3 * n)]) * _f(6), _f(hsv[_u(3 * n + 1)]) / _f(255)
        high = _f(hsv[_u(3 * n + 2)])
        sixth = np.floor((hue + _f(0.5)) * _f(1 / 255))
        rest = (hue - sixth * _f(255)) / _f(255)
        is_odd = (_i(sixth) & 1) == 1
        loss = np.float64(saturation * rest) if is_odd else saturation * (1.0 - rest)
        middle = _f(_i(high * (1.0 - loss) + 0.5))
        low = high * (_f(1) - saturation) + _f(0.5)  # never near a tie, so float32 will do
        red = high if (sixth < 1) | (sixth > 4) else low if abs(sixth - _f(2.5)) < 1 else middle
        green = high if abs(sixth - _f(1.5)) < 1 else low if abs(sixth - _f(4.5)) < 1 else middle
        blue = high if abs(sixth - _f(3.5)) < 1 else low if (sixth < 2) | (sixth > 5) else middle
        out[_u(3 * n)], out[_u(3 * n + 1)], out[_u(3 * n + 2)] = _i(red), _i(green), _i(blue)


@inlined
def _larger(one, other):  # type: ignore[no-untyped-def]
    """``max`` without its care for NaN, which would keep the loop from being vector code."""
    return one if one > other else other
