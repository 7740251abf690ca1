"""The common kinds of JPEG file, decoded by libjpeg-turbo no further down than is needed."""

from __future__ import annotations

import re
from typing import NamedTuple

import numpy as np

from mploader.extras import require

_SEQUENTIAL, _PROGRESSIVE = (0xC0, 0xC1), 0xC2  # frames, all with Huffman coding
_RESTART_INTERVAL, _SCAN = 0xDD, 0xDA
_START, _END = memoryview(b"\xff\xd8"), memoryview(b"\xff\xd9")
# Colour is stored at a lower resolution and interpolated, so a row depends on a few below it.
_CONTEXT_ROWS = 4
_PIXELS_PER_BYTE = 1024  # a block of 64 pixels takes a bit at the very least
_LOST_PIXELS = re.compile("premature end|bad Huffman code|instead of RST", re.IGNORECASE)


class Frame(NamedTuple):
    height: int
    width: int
    height_at: int | None  # where the height is written, if decoding can stop early


def read_frame(data: memoryview) -> Frame | None:
    """The header of an 8-bit, grey or RGB, Huffman-coded JPEG file. None for anything else."""
    if data[:2] != _START:
        return None
    at, start, one_pass, last = 2, 0, True, len(data) - 10
    while at < last and data[at] == 0xFF != data[at + 1]:
        marker = data[at + 1]
        if marker in _SEQUENTIAL or marker == _PROGRESSIVE:
            start = at + 4
        elif marker == _SCAN:
            bits, h1, h0, w1, w0, components = data[start : start + 6]
            height, width = h1 << 8 | h0, w1 << 8 | w0
            if not start or bits != 8:
                return None
            if height * width > _PIXELS_PER_BYTE * len(data):
                raise ValueError(f"{len(data)} bytes cannot hold {height} x {width} pixels")
            if components not in (1, 3):
                return None
            one_pass = one_pass and data[at + 4] == components
            return Frame(height, width, start + 1 if one_pass else None)
        one_pass = one_pass and marker not in (_PROGRESSIVE, _RESTART_INTERVAL)
        at += 2 + (data[at + 2] << 8 | data[at + 3])
    return None


def decode(data: memoryview, frame: Frame, rows: int, out: np.ndarray) -> bool:
    """Write at least the first ``rows`` of RGB to ``out``, which has room for the whole image.

    False if libjpeg-turbo objects to something that a more lenient decoder may accept.
    """
    source: memoryview | bytearray = data
    rows += _CONTEXT_ROWS
    # A file that has been cut short must fail whichever rows are wanted.
    if (at := frame.height_at) and rows < frame.height and data[-2:] == _END:
        source = bytearray(data)
        source[at : at + 2] = rows.to_bytes(2)
    try:
        require("simplejpeg", "vision").decode_jpeg(source, buffer=out)
    except ValueError as error:
        # Only the first complaint is reported, and this one comes after the last row.
        if source is not data and "extraneous bytes before marker 0xd9" in str(error):
            return True
        if _LOST_PIXELS.search(str(error)):
            raise
        return False
    return True
