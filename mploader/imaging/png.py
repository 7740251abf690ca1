"""The commonest kinds of PNG file: 8 bits a value, and not interlaced."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from isal import isal_zlib

from mploader.imaging.resampling import opencv
from mploader.workers.transport import slots

_START = memoryview(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR")
_HEADER, _CHUNK = struct.Struct(">16sIIBB3s4x"), struct.Struct(">I4s")
_GREY, _RGB, _PALETTE, _GREY_ALPHA, _RGBA = 0, 2, 3, 4, 6
_CHANNELS = {_GREY: 1, _RGB: 3, _PALETTE: 1, _GREY_ALPHA: 2, _RGBA: 4}
_MOST_INFLATION = 1032


class Frame(NamedTuple):
    height: int
    width: int
    colour: int


def read_frame(data: memoryview) -> Frame | None:
    """Reads the header of such a file, or returns None for any other kind."""
    if len(data) < _HEADER.size or data[: len(_START)] != _START:
        return None
    _, width, height, bits, colour, methods = _HEADER.unpack_from(data)
    if height * width * bits > 8 * _MOST_INFLATION * len(data):
        raise ValueError(f"{len(data)} bytes cannot hold {height} x {width} pixels")
    if bits != 8 or colour not in _CHANNELS or any(methods):
        return None
    return Frame(height, width, colour)


def decode(data: memoryview, frame: Frame, mode: str, rows: int) -> np.ndarray | None:
    """Decodes the first ``rows`` in ``mode``, or returns None to leave the file to Pillow.

    The checksum of all the pixels is checked, however few rows are wanted.
    """
    (height, width, colour), channels = frame, _CHANNELS[frame.colour]
    if mode == "L" and colour not in (_GREY, _GREY_ALPHA):
        return None
    compressed, palette = _chunks(data)
    size, inflater = height * (width * channels + 1), isal_zlib.decompressobj()
    filtered = np.frombuffer(inflater.decompress(compressed, size + 1), np.uint8)
    if len(filtered) != size or not inflater.eof:
        return None
    stored = slots.empty((rows, width, channels), np.uint8)
    lines, zeros = filtered.reshape(height, -1), np.zeros(width * channels, np.uint8)
    if not _unfilter()(lines, channels, zeros, stored.reshape(rows, -1)):
        return None
    if mode == "stored" or colour == _RGB:
        return stored[..., 0] if channels == 1 else stored
    if mode == "L":
        return stored[..., 0]
    cv2, rgb = opencv(), slots.empty((rows, width, 3), np.uint8)
    if colour == _RGBA:
        return cv2.cvtColor(stored, cv2.COLOR_RGBA2RGB, rgb)
    rgb = cv2.cvtColor(stored[..., 0], cv2.COLOR_GRAY2RGB, rgb)
    if colour != _PALETTE:
        return rgb
    if not 0 < len(palette) <= 3 * 256 or len(palette) % 3:
        return None
    return cv2.LUT(
        rgb, np.frombuffer(palette.ljust(3 * 256, b"\0"), np.uint8).reshape(1, -1, 3), rgb
    )


def _chunks(data: memoryview) -> tuple[bytes, bytes]:
    """The compressed pixels, and the palette if there is a sound one."""
    at, parts, palette = _HEADER.size, [], b""
    while at + _CHUNK.size <= len(data):
        length, kind = _CHUNK.unpack_from(data, at)
        start, stop = at + _CHUNK.size, at + _CHUNK.size + length
        if kind == b"IEND":
            break
        if kind == b"IDAT":
            parts.append(data[start:stop])
        elif kind == b"PLTE" and not parts:
            sound = isal_zlib.crc32(data[at + 4 : stop]) == int.from_bytes(data[stop : stop + 4])
            palette = bytes(data[start:stop]) * sound
        at = stop + 4
    return b"".join(parts), palette


@functools.cache
def _unfilter() -> Callable[..., bool]:
    from mploader.kernels.image.png import unfilter

    return unfilter
