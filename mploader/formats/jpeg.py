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
_FRAMES, _PROGRESSIVE = (0xC0, 0xC1, 0xC2), 0xC2  # those with Huffman coding
_HUFFMAN, _SCAN, _QUANTISERS, _RESTARTS, _ADOBE, _COMMENT = 0xC4, 0xDA, 0xDB, 0xDD, 0xEE, 0xFE
_START = memoryview(b"\xff\xd8")
_LEAST_SCAN_BYTES, _LONGEST_KEPT_HEADER = 10, 2048
_PIXELS_PER_BYTE = 1024  # a block of 64 pixels takes a bit at the very least
_SEGMENT = re.compile(b"\xff([\xc0-\xcf\xd9-\xfe])")
_LOST_PIXELS = re.compile("premature end|bad Huffman code|instead of RST", re.IGNORECASE)


class Frame(NamedTuple):
    height: int
    width: int
    components: int
    baseline: Baseline | None  # if it may be one that our kernels decode


_latest: tuple[bytes, Frame] = b"\0", Frame(0, 0, 0, None)


def read_frame(data: memoryview) -> Frame | None:
    """The header of an 8-bit, Huffman-coded JPEG file. None for anything else."""
    global _latest  # the files of a dataset of one size often have one header
    header, frame = _latest
    if bytes(data[: len(header)]) != header:
        if not (parsed := _parse(data)):
            return None
        frame, length = parsed
        if length <= min(_LONGEST_KEPT_HEADER, len(data)):
            _latest = bytes(data[:length]), frame
    if frame.height * frame.width > _PIXELS_PER_BYTE * len(data):
        raise ValueError(f"{len(data)} bytes cannot hold {frame.height} x {frame.width} pixels")
    return frame


def _parse(data: memoryview) -> tuple[Frame, int] | None:
    """The frame, and where its scan starts."""
    if data[:2] != _START:
        return None
    at, last, usual, interval = 2, len(data) - 10, True, 0
    frame, codes, quantisers = b"", [], []
    while at < last and data[at] == 0xFF != (marker := data[at + 1]):
        start, at = at + 4, at + 2 + (data[at + 2] << 8 | data[at + 3])
        if marker == _SCAN:
            break
        if marker in _FRAMES:
            usual, frame = usual and not frame and marker != _PROGRESSIVE, bytes(data[start:at])
        elif not usual:
            continue
        elif marker == _HUFFMAN:
            codes.append(data[start:at])
        elif marker == _QUANTISERS:
            quantisers.append(data[start:at])
        elif marker == _RESTARTS:
            interval = int.from_bytes(data[start:at][:2])
        elif marker == _ADOBE:  # which may say that the components are not YCbCr
            content = bytes(data[start:at])
            usual = not content.startswith(b"Adobe") or content[11:12] == b"\1"
        elif marker >> 4 != 0xE and marker != _COMMENT:  # the others hold an application's data
            usual = False
    else:
        return None
    if len(frame) < 6 or frame[0] != 8 or frame[5] not in (1, 3, 4):
        return None
    height, width = frame[1] << 8 | frame[2], frame[3] << 8 | frame[4]
    baseline = None
    if usual and frame[5] != 4:
        tables = b"".join(codes), b"".join(quantisers)
        baseline = Baseline(frame[5:], bytes(data[start:at]), *tables, interval, at)
    return Frame(height, width, frame[5], baseline), at


def decode(data: memoryview, out: np.ndarray) -> bool:
    """Write RGB to ``out``, or inverted CMYK if it has four channels. An error if any is missing.

    False if libjpeg-turbo objects to something that a more lenient decoder may accept.
    """
    if len(data) > _LEAST_SCAN_BYTES * MOST_SCANS:
        _check_scans(data)
    try:
        _simplejpeg().decode_jpeg(data, "CMYK" if out.shape[2] == 4 else "RGB", buffer=out)
    except ValueError as error:
        if _LOST_PIXELS.search(str(error)):
            raise
        return False
    return True


@functools.cache
def _simplejpeg() -> Any:
    return require("simplejpeg", "vision")


@functools.cache
def preload() -> None:
    """Load both decoders."""
    noise = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    data = memoryview(_simplejpeg().encode_jpeg(noise, 100))
    frame: Any = read_frame(data)
    jpeg_baseline.decode(data, frame.baseline, frame[:2], (0, 0, 1, 1), noise.ravel(), 3, None)


def _check_scans(data: memoryview) -> None:
    """Markers are looked for after each segment, as the decoder does."""
    at, scans = 2, 0
    while (found := _SEGMENT.search(data, at)) and found[1] != b"\xd9":
        at = found.end() + int.from_bytes(data[found.end() : found.end() + 2])
        scans += found[1][0] == _SCAN
        if scans > MOST_SCANS:
            raise ValueError(f"it has more than {MOST_SCANS} scans, which is the limit")
