"""The common kinds of JPEG file: their headers, and all of their pixels by libjpeg-turbo."""

from __future__ import annotations

import functools
import re
from typing import Any, NamedTuple

import numpy as np

from mploader.extras import require
from mploader.formats import jpeg_baseline
from mploader.formats.jpeg_baseline import Baseline

MOST_SCANS = 500  # each is a pass over the image, and may take only a few bytes
_SEQUENTIAL, _PROGRESSIVE = (0xC0, 0xC1), 0xC2  # frames, all with Huffman coding
_HUFFMAN, _SCAN, _QUANTISERS, _RESTARTS, _ADOBE, _COMMENT = 0xC4, 0xDA, 0xDB, 0xDD, 0xEE, 0xFE
_START = memoryview(b"\xff\xd8")
_PIXELS_PER_BYTE = 1024  # a block of 64 pixels takes a bit at the very least
_SEGMENT = re.compile(b"\xff([\xc0-\xcf\xd9-\xfe])")
_LOST_PIXELS = re.compile("premature end|bad Huffman code|instead of RST", re.IGNORECASE)


class Frame(NamedTuple):
    height: int
    width: int
    components: int
    baseline: Baseline | None  # if it may be one that our kernels decode


def read_frame(data: memoryview) -> Frame | None:
    """The header of an 8-bit, Huffman-coded JPEG file. None for anything else."""
    if data[:2] != _START:
        return None
    at, last, usual, interval = 2, len(data) - 10, True, 0
    frame, codes, quantisers = b"", [], []
    while at < last and data[at] == 0xFF != (marker := data[at + 1]):
        start, at = at + 4, at + 2 + (data[at + 2] << 8 | data[at + 3])
        if marker == _HUFFMAN:
            codes.append(data[start:at])
        elif marker == _QUANTISERS:
            quantisers.append(data[start:at])
        elif marker in _SEQUENTIAL or marker == _PROGRESSIVE:
            usual, frame = usual and not frame and marker != _PROGRESSIVE, bytes(data[start:at])
        elif marker == _RESTARTS:
            interval = int.from_bytes(data[start:at][:2])
        elif marker == _ADOBE:  # which may say that the components are not YCbCr
            usual = usual and (
                data[start : start + 5] != b"Adobe" or data[start:at][11:12] == b"\1"
            )
        elif marker == _SCAN:
            break
        elif not 0xE0 <= marker <= _COMMENT:
            usual = False
    else:
        return None
    if len(frame) < 6 or frame[0] != 8:
        return None
    height, width = frame[1] << 8 | frame[2], frame[3] << 8 | frame[4]
    if height * width > _PIXELS_PER_BYTE * len(data):
        raise ValueError(f"{len(data)} bytes cannot hold {height} x {width} pixels")
    if not usual or frame[5] not in (1, 3):
        return Frame(height, width, frame[5], None)
    tables = b"".join(codes), b"".join(quantisers)
    baseline = Baseline(frame[5:], bytes(data[start:at]), *tables, interval, at)
    return Frame(height, width, frame[5], baseline)


def decode(data: memoryview, frame: Frame, out: np.ndarray) -> bool:
    """Write the RGB image to ``out``. An error if any of it is missing.

    False if it is left to Pillow: CMYK, or something that a more lenient decoder may accept.
    """
    _check_scans(data)
    try:
        require("simplejpeg", "vision").decode_jpeg(data, buffer=out)
    except ValueError as error:
        if _LOST_PIXELS.search(str(error)):
            raise
        return False
    return frame.components in (1, 3)


@functools.cache
def preload() -> None:
    """Load both decoders."""
    require("xxhash", "vision")
    out = np.zeros((128, 128, 3), np.uint8)
    data = memoryview(
        require("simplejpeg", "vision").encode_jpeg(out + np.arange(3, dtype=np.uint8), 100)
    )
    frame: Any = read_frame(data)
    jpeg_baseline.decode(data, frame.baseline, frame[:2], (0, 0, 1, 1), out.ravel(), 3, None)


def _check_scans(data: memoryview) -> None:
    """Markers are looked for after each segment, as the decoder does."""
    at, scans = 2, 0
    while (found := _SEGMENT.search(data, at)) and found[1] != b"\xd9":
        at = found.end() + int.from_bytes(data[found.end() : found.end() + 2])
        scans += found[1][0] == _SCAN
        if scans > MOST_SCANS:
            raise ValueError(f"it has more than {MOST_SCANS} scans, which is the limit")
