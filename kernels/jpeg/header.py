"""Reads the segments before a JPEG's scan, if they are of the kind that our kernels decode.

That is one 8-bit baseline scan of grey, or of YCbCr whose colour is halved at most each way.
"""

from __future__ import annotations

import numpy as np
from numba import extending

from mploader.kernels.compiler.bytewise import kernel, view
from mploader.kernels.jpeg.huffman import AC_TABLE, COMPONENT, DC_TABLE, LEFT, TOP, inlined

# The words of a header. A colour sample is ``TALL`` by ``WIDE`` pixels, which is 0 for grey. The
# last four are places in the file: of the scan, of each component's quantiser, of the Huffman
# tables (four for DC and then four for AC), and of the quantisers by name.
HEIGHT, WIDTH, UNIT_HEIGHT, UNIT_WIDTH, TALL, WIDE, INTERVAL, UNITS, BLOCKS, SCAN = range(10)
STEPS, CODES, _QUANTISERS, HEADER_WORDS = 10, 13, 21, 25
MOST_BLOCKS = 8  # in a unit
_BASELINE, _EXTENDED, _HUFFMAN, _START, _SCAN = 0xC0, 0xC1, 0xC4, 0xFFD8, 0xDA
_TABLES, _RESTARTS, _ADOBE, _COMMENT = 0xDB, 0xDD, 0xEE, 0xFE
_ADOBE_NAME, _RGB = int.from_bytes(b"Adobe"), int.from_bytes(b"RGB")
_WHOLE_SCAN = 0x003F00  # every frequency, and every bit of each
_MOST_BYTES = 255 << 20  # a mark has 31 bits for a position


@inlined
def _number(data, at, size):  # type: ignore[no-untyped-def]
    value = 0
    for i in range(at, at + size):
        value = value << 8 | data[i]
    return value


@inlined
def lists_end(data, at):  # type: ignore[no-untyped-def]
    """Where a Huffman table's 16 counts, which are at ``at``, and its symbols end."""
    end = at + 16
    for i in range(at, at + 16):
        end += data[i]
    return end


@extending.register_jitable(_nrt=False)
def read_header(data, header, blocks):  # type: ignore[no-untyped-def]
    """Fill ``header``, and a row of ``blocks`` for each in a unit. False for any other file."""
    for i in range(HEADER_WORDS):
        header[i] = 0
    if len(data) < 2 or _number(data, 0, 2) != _START:
        return False
    stop, frame = 2, 0
    while stop + 4 <= len(data) and data[stop] == 0xFF:
        marker, at, stop = data[stop + 1], stop + 4, stop + 2 + _number(data, stop + 2, 2)
        if not at <= stop < len(data):
            return False
        if marker == _SCAN:
            header[SCAN] = stop
            fits = frame > 0 and len(data) - stop <= _MOST_BYTES
            return fits and _lay_out(data, frame, at, header, blocks)
        if marker in (_BASELINE, _EXTENDED):
            if frame or stop - at < 6 or stop - at != 6 + 3 * data[at + 5]:
                return False
            frame, at = at, stop
        elif marker == _HUFFMAN:
            while at + 17 <= stop and not data[at] & 0xEC and lists_end(data, at + 1) <= at + 273:
                header[CODES + (data[at] >> 2 | data[at] & 3)] = at + 1
                at = lists_end(data, at + 1)
        elif marker == _TABLES:
            while at < stop and data[at] < 4:
                header[_QUANTISERS + data[at]], at = at + 1, at + 65
        elif marker == _RESTARTS and stop - at == 2:
            header[INTERVAL], at = _number(data, at, 2), stop
        elif marker == _ADOBE and stop - at >= 5 and _number(data, at, 5) == _ADOBE_NAME:
            at = stop if stop - at > 11 and data[at + 11] == 1 else 0  # or they are not YCbCr
        else:
            at = stop if marker >> 4 == 0xE or marker == _COMMENT else 0  # an application's data
        if at != stop:
            return False
    return False


@inlined
def _lay_out(data, frame, scan, header, blocks):  # type: ignore[no-untyped-def]
    count, names, size = np.int64(data[frame + 5]), 0, 0
    header[HEIGHT], header[WIDTH] = _number(data, frame + 1, 2), _number(data, frame + 3, 2)
    if data[frame] != 8 or count not in (1, 3) or header[SCAN] != scan + 4 + 2 * count:
        return False
    if data[scan] != count or _number(data, header[SCAN] - 3, 3) != _WHOLE_SCAN:
        return False
    for component in range(count):
        at, chosen = frame + 6 + 3 * component, data[scan + 2 + 2 * component]
        name, across, down, quantiser = data[at], data[at + 1] >> 4, data[at + 1] & 15, data[at + 2]
        dc, ac, names = chosen >> 4, 4 + (chosen & 15), names << 8 | name
        if name != data[scan + 1 + 2 * component] or quantiser > 3 or chosen & 0xCC:
            return False
        header[STEPS + component] = steps = header[_QUANTISERS + quantiser]
        if not (0 < across < 3 and 0 < down < 3 and steps and header[CODES + dc]):
            return False
        if count == 1:
            across = down = 1
        if not header[CODES + ac] or (component and across * down == 4):
            return False
        if not component:
            header[UNIT_HEIGHT], header[UNIT_WIDTH] = 8 * down, 8 * across
        else:
            header[TALL] = header[UNIT_HEIGHT] // (8 * down)
            header[WIDE] = header[UNIT_WIDTH] // (8 * across)
        for n in range(across * down):
            block, size = blocks[size], size + 1
            block[COMPONENT], block[DC_TABLE], block[AC_TABLE] = component, dc, ac
            block[TOP], block[LEFT] = 8 * (n // across), 8 * (n % across)
    if count == 3:
        first, second, third = names >> 16, names >> 8 & 255, names & 255
        if names == _RGB or first == second or second == third or third == first:
            return False
        if data[frame + 10] != data[frame + 13] or not header[TALL] * header[WIDE]:
            return False
    rows = (header[HEIGHT] + header[UNIT_HEIGHT] - 1) // header[UNIT_HEIGHT]
    header[UNITS] = rows * ((header[WIDTH] + header[UNIT_WIDTH] - 1) // header[UNIT_WIDTH])
    header[BLOCKS], header[INTERVAL] = size, header[INTERVAL] or header[UNITS]
    return rows > 0 and header[WIDTH] > 4  # libjpeg has another rule for narrower images


@kernel
def read_headers(found, channels, header, blocks):  # type: ignore[no-untyped-def]
    """Reads each file's header into its row of ``found``, which ends with its address and length.

    If that file is ours, and grey if there is only one of ``channels``, the row's first four become
    its height, width, units and bytes of scan.
    """
    for n in range(len(found)):
        ours = read_header(view(found[n, 4], found[n, 5]), header, blocks)
        if ours and (channels == 3 or header[BLOCKS] == 1):
            found[n, 0], found[n, 1], found[n, 2] = header[HEIGHT], header[WIDTH], header[UNITS]
            found[n, 3] = found[n, 5] - header[SCAN]
