"""The common kinds of JPEG file: their headers, and all of their pixels by libjpeg-turbo."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterator
from types import ModuleType
from typing import NamedTuple

import numpy as np

from mploader.extras import require

MOST_SCANS = 500  # each is a pass over the image, and may take only a few bytes
PIXELS_PER_BYTE = 1024  # a block of 64 pixels takes a bit at the very least
_FRAMES, _SCAN = (0xC0, 0xC1, 0xC2), 0xDA  # the frames are those with Huffman coding
_SPACES = {1: "GRAY", 3: "RGB", 4: "CMYK"}
_START = memoryview(b"\xff\xd8")
_END = b"\xff\xd9"
_SEGMENT = re.compile(b"\xff([\xc0-\xcf\xd9-\xfe])")
_LOST_PIXELS = re.compile("premature end|bad Huffman code|instead of RST", re.IGNORECASE)


class Frame(NamedTuple):
    height: int
    width: int
    components: int


def read_frame(data: memoryview) -> Frame | None:
    """The header of an 8-bit, Huffman-coded JPEG file. None for anything else."""
    if data[:2] != _START:
        return None
    at, last, frame = 2, len(data) - 10, data[:0]
    while at < last and data[at] == 0xFF != (marker := data[at + 1]):
        start, at = at + 4, at + 2 + (data[at + 2] << 8 | data[at + 3])
        if marker == _SCAN:
            break
        if marker in _FRAMES:
            frame = data[start:at]
    else:
        return None
    if len(frame) < 6 or frame[0] != 8 or frame[5] not in (1, 3, 4):
        return None
    height, width = frame[1] << 8 | frame[2], frame[3] << 8 | frame[4]
    if height * width > PIXELS_PER_BYTE * len(data):
        raise ValueError(f"{len(data)} bytes cannot hold {height} x {width} pixels")
    return Frame(height, width, frame[5])


def decode(data: memoryview, out: np.ndarray) -> bool:
    """Write grey, RGB or inverted CMYK to ``out``, by its channels. An error if any is missing.

    False if libjpeg-turbo objects to something that a more lenient decoder may accept.
    """
    codes = np.frombuffer(data, np.uint8)
    if np.count_nonzero((codes[:-1] == 0xFF) & (codes[1:] == _SCAN)) > MOST_SCANS:
        _check_scans(data)
    try:
        simplejpeg().decode_jpeg(data, _SPACES[out.shape[2]], buffer=out)
    except ValueError as error:
        if not _LOST_PIXELS.search(str(error)):
            return False
        if not _lacks_only_its_end(data):
            raise
        try:  # the decoder still objects if the last scan is too short, or too long
            simplejpeg().decode_jpeg(b"".join([data, _END]), _SPACES[out.shape[2]], buffer=out)
        except ValueError:
            raise error from None
    return True


@functools.cache
def simplejpeg() -> ModuleType:
    return require("simplejpeg", "vision")


def _segments(data: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Yield each marker and its body. One is looked for after each segment, as the decoder does."""
    at = 2
    while found := _SEGMENT.search(data, at):
        at = found.end() + int.from_bytes(data[found.end() : found.end() + 2])
        yield found[1][0], data[found.end() + 2 : at]
        if found[1] == _END[1:]:
            return


def _check_scans(data: memoryview) -> None:
    scans = (marker for marker, _ in _segments(data) if marker == _SCAN)
    if next(itertools.islice(scans, MOST_SCANS, None), None):
        raise ValueError(f"it has more than {MOST_SCANS} scans, which is the limit")


def _lacks_only_its_end(data: memoryview) -> bool:
    """Whether a file has no end marker, and yet has a scan for the last bit of each coefficient.

    A file that is cut between two scans would decode without complaint, as a coarser picture.
    """
    lacking: dict[int, set[int]] = {}
    for marker, body in _segments(data):
        if marker == _END[1]:
            return False
        if marker in _FRAMES:
            lacking = {component: set(range(64)) for component in body[6::3]}
        elif marker == _SCAN and len(body) > 3 and not body[-1] & 0xF:
            for component in body[1:-3:2]:
                lacking.get(component, set()).difference_update(range(body[-3], body[-2] + 1))
    return not any(lacking.values())
