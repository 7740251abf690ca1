"""Decodes a window of a baseline JPEG, a row of units at a time, so that it stays in the cache."""

from __future__ import annotations

import numpy as np

from mploader.kernels import jpeg_huffman
from mploader.kernels.bytewise import kernel
from mploader.kernels.jpeg_huffman import COMPONENT, LEFT, TOP, UNIT, read_units, seek
from mploader.kernels.jpeg_pixels import blend_rows, copy_run, to_rgb, two_blocks

_UNITS_AT_ONCE = 8
_MOST_BLOCKS = 8  # in a unit
_HELD_ROWS = 32  # of each plane: two rows of units


def workspace(width: int) -> tuple[np.ndarray, ...]:
    """The last arguments of ``decode_window``, for windows up to ``width`` pixels wide."""
    pitch = _pitch(width + 32)
    return (
        np.empty(5, np.int64),
        np.empty((_UNITS_AT_ONCE * _MOST_BLOCKS + 1, 64), np.int16),
        np.empty(3 * _HELD_ROWS * pitch, np.uint8),
        np.empty(2 * pitch, np.int16),
        np.empty(3 * pitch, np.uint8),
    )


@jpeg_huffman.inlined
def _pitch(width):  # type: ignore[no-untyped-def]
    """Room for the vectors that overshoot. Rows at a power of two would evict one another."""
    return (width + 64) // 64 * 64 + 96


@kernel
def decode_window(  # type: ignore[no-untyped-def]
    stream, tables, steps, blocks, image, window, marks, every, marked, out, out_pitch, space
):
    """Write the RGB of ``window`` to the vector ``out``. False if the scan is unsound.

    ``image`` is the height and width, those of a unit, those of a colour sample (0 for grey), and
    the restart interval. ``window`` is the top, left, bottom and right. Unless ``marked``, the
    whole scan is read, and ``marks`` receives one for ``every`` so many units.
    """
    height, width, unit_height, unit_width, tall, wide, interval = image
    top, left, bottom, right = window
    state, coefficients, planes, sums, line = space
    across, size = (width + unit_width - 1) // unit_width, len(blocks)
    units = across * ((height + unit_height - 1) // unit_height)
    # An enlarged colour sample takes in its neighbour, which may be in the next unit.
    first = max(left - wide // 2, 0) // unit_width
    stop = min(right - 1 + wide // 2, width - 1) // unit_width + 1
    first_row = max(top - tall // 2, 0) // unit_height
    stop_row = min(bottom - 1 + tall // 2, height - 1) // unit_height + 1
    pitch, origin, start = _pitch((stop - first) * unit_width), first * unit_width, left & -2
    groups, y, ignored = (right - start + 31) // 32, top, len(coefficients) - 1

    for i in range(len(state)):
        state[i] = 0
    for i in range(_UNITS_AT_ONCE * size):
        for k in range(64):
            coefficients[i, k] = 0
    scan = stream, tables, blocks, interval, marks, every, state
    for row in range(first_row, stop_row):
        if marked:
            seek(state, marks, every, row * across + first)
        if not read_units(*scan, row * across + first, coefficients, ignored, np.int64(0)):
            return False
        for column in range(first, stop, _UNITS_AT_ONCE):
            count = min(stop - column, _UNITS_AT_ONCE)
            if not read_units(*scan, state[UNIT] + count, coefficients, np.int64(0), np.int64(1)):
                return False
            for b in range(size):
                component = blocks[b, COMPONENT]
                down = unit_height // tall if component else unit_height
                apart = unit_width // wide if component else unit_width
                at = (component * _HELD_ROWS + row * down % _HELD_ROWS + blocks[b, TOP]) * pitch
                at += (column - first) * apart + blocks[b, LEFT]
                for n in range(0, count, 2):
                    one = n * size + b
                    to = at + n * apart
                    two_blocks(
                        coefficients, one, one + size, steps, component, planes, to, apart, pitch
                    )

        ready = bottom if row == stop_row - 1 else (row + 1) * unit_height - tall // 2
        while y < min(ready, bottom):
            luma = y % _HELD_ROWS * pitch + start - origin
            near = far = y
            even_bias, odd_bias = 4, 4 * wide
            if tall == 2:
                near = y >> 1
                far = min(max(near + 2 * (y & 1) - 1, 0), height - 1 >> 1)
                even_bias = 8 if wide == 2 else 4 + 4 * (y & 1)
                odd_bias = 7 if wide == 2 else even_bias
            shift = wide // 2
            samples = ((stop - first) * unit_width >> shift) + 15 >> 4
            for plane in range(2 if wide else 0):
                at, to = (plane + 1) * _HELD_ROWS * pitch, plane * pitch + 16
                rows = at + near % _HELD_ROWS * pitch, at + far % _HELD_ROWS * pitch
                blend_rows(planes, rows[0], rows[1], samples, sums, to)
                sums[to - 1] = sums[to]  # the image's edge is repeated
                if right == width:
                    to += width - 1 - origin >> shift
                    sums[to + 1] = sums[to]
            blue = 16 + (start - origin >> shift)
            if wide == 2:
                to_rgb(2, planes, luma, groups, sums, blue, blue + pitch, even_bias, odd_bias, line)
            elif wide == 1:
                to_rgb(1, planes, luma, groups, sums, blue, blue + pitch, even_bias, odd_bias, line)
            else:
                to_rgb(0, planes, luma, groups, sums, blue, blue, 0, 0, line)
            copy_run(line, 3 * (left - start), out, (y - top) * out_pitch, 3 * (right - left))
            y += 1
    return marked or read_units(*scan, units, coefficients, ignored, np.int64(0))
