"""Decodes windows of baseline JPEGs, a row of units at a time, so that it stays in the cache."""

from __future__ import annotations

import numpy as np

from mploader.kernels.compiler.bytewise import kernel, view, words
from mploader.kernels.jpeg import header as jpeg_header
from mploader.kernels.jpeg import huffman
from mploader.kernels.jpeg.colours import blend_rows, copy_run, to_rgb, two_blocks
from mploader.kernels.jpeg.header import BLOCKS, CODES, INTERVAL, MOST_BLOCKS, SCAN, STEPS, UNITS
from mploader.kernels.jpeg.huffman import (
    AC_BITS,
    AC_TABLE,
    COMPONENT,
    DC_TABLE,
    LEFT,
    SLACK_BYTES,
    TOP,
    UNIT,
    inlined,
    read_units,
    seek,
)

_UNITS_AT_ONCE = 8
_HELD_ROWS = 32  # of each plane: two rows of units
_TABLES, _LISTS_BYTES = 8, 16 + 256
_LEAST_BITS = 8
# A picture's block has at most 1024 ** 2. Above this, 16-bit sums may overflow, each decoder's
# in its own way.
_MOST_ENERGY = 1400**2
_ZIGZAG = np.array(huffman.ZIGZAG, np.uint8)


def workspace(width: int, scan_bytes: int) -> tuple[np.ndarray, ...]:
    """Allocates the arrays that decoding needs, for files up to that wide and that long.

    ``read_headers`` uses the first two as well.
    """
    pitch = _pitch(width + 32)
    return (
        np.empty(jpeg_header.HEADER_WORDS, np.int64),
        np.empty((MOST_BLOCKS, 6), np.int64),
        np.zeros(scan_bytes + SLACK_BYTES, np.uint8),
        np.empty((_TABLES + 1, huffman.TABLE_WORDS), np.int64),
        np.zeros((_TABLES, _LISTS_BYTES + 1), np.uint8),  # what each was built from, and its bits
        np.empty((3, 64), np.int16),
        np.empty(1, np.int64),
        np.empty(5, np.int64),
        np.empty((_UNITS_AT_ONCE * MOST_BLOCKS + 1, 64), np.int16),
        np.empty(3 * _HELD_ROWS * pitch, np.uint8),
        np.empty(2 * pitch, np.int16),
        np.empty(3 * pitch, np.uint8),
    )


@kernel
def decode_files(jobs, first, stop, out, origin, channels, space):  # type: ignore[no-untyped-def]
    """Write the pixels of files ``first`` to ``stop``. Returns the first that fails, or ``stop``.

    A job is a row of ``read_headers``; a window's top, left, height and width; the top, left,
    bottom and right of the part that is needed; the window's start in ``out``, after ``origin``;
    zeros, or the address, number and interval of the marks, and whether they are known; and
    whether a block in the window that no picture could give is a failure.
    """
    header, blocks, stream, tables, built, steps, lone_mark = space[:7]
    for n in range(first, stop):
        height, width, units, scan_bytes, address, size, y, x, rows, across = jobs[n, :10]
        top, left, bottom, right, start, marks, mark_count, every, marked, strict = jobs[n, 10:]
        if not (
            0 <= y <= top < bottom <= y + rows <= height
            and 0 <= x <= left < right <= x + across <= width
        ):
            return n
        data = view(address, size)
        if not jpeg_header.read_header(data, header, blocks):
            return n
        image = header[0], header[1], header[2], header[3], header[4], header[5], header[INTERVAL]
        unit, scan = blocks[: header[BLOCKS]], data[header[SCAN] :]
        if (image[0], image[1], header[UNITS], len(scan)) != (height, width, units, scan_bytes):
            return n  # it is mapped, and has changed since the survey
        length = huffman.unescape(scan, stream, (units - 1) // header[INTERVAL])
        if length < 0 or not _set_tables(data, header, unit, length, tables, built, steps):
            return n
        coded = stream[: length + SLACK_BYTES], tables, steps, unit, image
        noted = words(marks, mark_count) if marks else lone_mark, every or units, marked, strict
        window = top, left, bottom, right
        target = out[origin + start + channels * ((top - y) * across + left - x) :]
        if not _decode_window(*coded, window, *noted, target, across, channels, space[7:]):
            return n
    return stop


@inlined
def _set_tables(data, header, blocks, scan_bytes, tables, built, steps):  # type: ignore[no-untyped-def]
    """Build the Huffman tables that differ from the last file's, as large as will pay."""
    bits = _LEAST_BITS
    while bits < huffman.MOST_BITS and scan_bytes >> bits + 4:
        bits += 1
    for b in range(len(blocks)):
        component = blocks[b, COMPONENT]
        if not b or component != blocks[b - 1, COMPONENT]:
            for i in range(64):
                steps[component, _ZIGZAG[i]] = data[header[STEPS + component] + i]
            for name in (blocks[b, DC_TABLE], blocks[b, AC_TABLE]):
                at, is_ac = header[CODES + name], name >= _TABLES // 2
                # Colour has far fewer coefficients.
                wanted = bits - (component > 0) if is_ac else huffman.DC_LOOKUP_BITS
                lists = data[at : min(jpeg_header.lists_end(data, at), at + _LISTS_BYTES)]
                if not _is_built(built[name], lists, wanted):
                    if not huffman.build_table(lists, is_ac, wanted, tables[name], tables[-1]):
                        return False
                    built[name, -1] = wanted
        blocks[b, AC_BITS] = built[blocks[b, AC_TABLE], -1]
    return True


@inlined
def _is_built(record, lists, bits):  # type: ignore[no-untyped-def]
    """Whether a table is built from these ``lists``. If not, ``record`` notes them as unbuilt."""
    differs = record[-1] < bits
    for i in range(len(lists)):
        differs, record[i] = differs | (record[i] != lists[i]), lists[i]
    record[-1] *= not differs
    return not differs


@inlined
def _energy(block, steps):  # type: ignore[no-untyped-def]
    """The sum of the squares of a block's frequencies, which is that of its samples."""
    total = np.int32(0)
    for k in range(64):
        value = np.int32(min(abs(np.int32(np.int32(block[k]) * steps[k])), np.int32(2048)))
        total = np.int32(total + value * value)
    return total


@inlined
def _pitch(width):  # type: ignore[no-untyped-def]
    """Returns the bytes between rows, with room for the vectors that overshoot.

    It is no power of two, since such rows would evict one another from the cache.
    """
    return (width + 64) // 64 * 64 + 96


@inlined
def _decode_window(  # type: ignore[no-untyped-def]
    stream,
    tables,
    steps,
    blocks,
    image,
    window,
    marks,
    every,
    marked,
    strict,
    out,
    out_width,
    channels,
    space,
):
    """Write the RGB or the luma of ``window`` to the vector ``out``. False if the scan is unsound.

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
                for n in range(count if strict else 0):
                    if _energy(coefficients[n * size + b], steps[component]) > _MOST_ENERGY:
                        return False
                for n in range(0, count, 2):
                    one = n * size + b
                    to = at + n * apart
                    two_blocks(
                        coefficients, one, one + size, steps, component, planes, to, apart, pitch
                    )

        ready = bottom if row == stop_row - 1 else (row + 1) * unit_height - tall // 2
        while y < min(ready, bottom):
            luma = y % _HELD_ROWS * pitch + start - origin
            to_out = (y - top) * out_width * channels
            if channels == 1:
                copy_run(planes, luma + left - start, out, to_out, right - left)
                y += 1
                continue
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
            copy_run(line, 3 * (left - start), out, to_out, 3 * (right - left))
            y += 1
    return marked != 0 or read_units(*scan, units, coefficients, ignored, np.int64(0))
