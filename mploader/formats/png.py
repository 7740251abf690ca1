"""The commonest kinds of PNG file: 8-bit RGB, with alpha or without, and not interlaced."""

from __future__ import annotations

import struct
import zlib
from typing import NamedTuple

import numpy as np

from mploader.blocks.resampling import opencv

_START = memoryview(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR")
_HEADER, _CHUNK = struct.Struct(">16sIIBB3s4x"), struct.Struct(">I4s")
_CHANNELS = {2: 3, 6: 4}  # by colour type
_MOST_INFLATION = 1032


class Frame(NamedTuple):
    height: int
    width: int
    components: int


def read_frame(data: memoryview) -> Frame | None:
    """The header of such a file. None for anything else."""
    if len(data) < _HEADER.size or data[: len(_START)] != _START:
        return None
    _, width, height, bits, colour, methods = _HEADER.unpack_from(data)
    if height * width * bits > 8 * _MOST_INFLATION * len(data):
        raise ValueError(f"{len(data)} bytes cannot hold {height} x {width} pixels")
    if bits != 8 or colour not in _CHANNELS or any(methods):
        return None
    return Frame(height, width, _CHANNELS[colour])


def decode(data: memoryview, frame: Frame, rows: int, out: np.ndarray) -> bool:
    """Write the first ``rows`` of RGB to ``out``. The whole file's checksum is verified."""
    from mploader.kernels.png import unfilter

    at, parts = _HEADER.size, []
    while at + _CHUNK.size <= len(data):
        length, kind = _CHUNK.unpack_from(data, at)
        if kind == b"IEND":
            break
        if kind == b"IDAT":
            parts.append(data[at + 8 : at + 8 + length])
        at += length + 12
    line, inflater = frame.width * frame.components, zlib.decompressobj()
    size = frame.height * (line + 1)
    filtered = np.frombuffer(inflater.decompress(b"".join(parts), size + 1), np.uint8)
    if len(filtered) != size or not inflater.eof:
        return False
    pixels = out[:rows] if frame.components == 3 else np.empty((rows, frame.width, 4), np.uint8)
    lines, zeros = filtered.reshape(frame.height, -1), np.zeros(line, np.uint8)
    if not unfilter(lines, frame.components, zeros, pixels.reshape(rows, line)):
        return False
    if frame.components == 4:
        opencv().cvtColor(pixels, opencv().COLOR_RGBA2RGB, out[:rows])
    return True
