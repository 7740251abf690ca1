"""Reads files that hold their pixels as they are: 24-bit BMP, and 8-bit binary PPM and PGM.

Pillow takes five to ten times as long on a small one. OpenCV cannot read a header alone, and gives
other pixels than Pillow for some files, so it would need these checks anyway.
"""

from __future__ import annotations

import re
import struct
from typing import NamedTuple

import numpy as np

from mploader.imaging.resampling import opencv
from mploader.workers.transport import slots

_BMP = struct.Struct("<2s8xIIii2xHI")
_BMP_FILE_HEADER_BYTES, _BMP_HEADER_BYTES = 14, (40, 108, 124)
_GAP = rb"\s(?:\s|#[^\r\n]*[\r\n])*"
_PNM = re.compile(rb"P([56])%b(\d{1,9})%b(\d{1,9})%b255\s" % ((_GAP,) * 3))
_LONGEST_PNM_HEADER = 1024


class Frame(NamedTuple):
    height: int
    width: int
    channels: int
    start: int
    row_bytes: int
    is_bgr: bool = False
    is_bottom_up: bool = False


def read_frame(data: memoryview) -> Frame | None:
    """Reads the header of such a file, or returns None if it is cut short or of another kind."""
    frame = _pnm_frame(data) or _bmp_frame(data)
    return frame if frame and frame.start + frame.height * frame.row_bytes <= len(data) else None


def _pnm_frame(data: memoryview) -> Frame | None:
    if not (header := _PNM.match(data, 0, _LONGEST_PNM_HEADER)):
        return None
    channels, width, height = 3 if header[1] == b"6" else 1, int(header[2]), int(header[3])
    return Frame(height, width, channels, header.end(), width * channels)


def _bmp_frame(data: memoryview) -> Frame | None:
    if len(data) < _BMP.size:
        return None
    name, start, header_bytes, width, height, bits, compression = _BMP.unpack_from(data)
    if (name, bits, compression) != (b"BM", 24, 0) or header_bytes not in _BMP_HEADER_BYTES:
        return None
    if start < _BMP_FILE_HEADER_BYTES + header_bytes or width <= 0:
        return None
    return Frame(abs(height), width, 3, start, (3 * width + 3) // 4 * 4, True, height > 0)


def decode(data: memoryview, frame: Frame, mode: str) -> np.ndarray | None:
    """Returns the pixels in ``mode``, perhaps as a view of ``data``. None leaves it to Pillow."""
    height, width, channels, start, row_bytes, is_bgr, is_bottom_up = frame
    pixels = np.ndarray((height, width, channels), np.uint8, data, start, (row_bytes, channels, 1))
    if channels == 1 and mode != "RGB":
        return pixels[..., 0]
    if mode == "L":
        return None
    if channels == 1 or is_bgr:
        cv2, rgb = opencv(), slots.empty((height, width, 3), np.uint8)
        pixels = cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB if is_bgr else cv2.COLOR_GRAY2RGB, rgb)
    return pixels[::-1] if is_bottom_up else pixels
