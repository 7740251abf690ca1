"""Hands a baseline JPEG to our kernels, which decode only the window that is wanted.

They give libjpeg-turbo's pixels. Whether a file is theirs depends on nothing but the file.
"""

from __future__ import annotations

import functools
import threading
from typing import Any, NamedTuple

import numpy as np

from mploader.formats.jpeg_index import ScanIndex

Window = tuple[int, int, int, int]  # top, left, bottom and right
MARK_BYTES = 512  # of the scan for each mark, at the least
LEAST_INDEXED_BYTES = 8 << 10
_MOST_BYTES = 255 << 20  # a mark has 31 bits for a position
_SMALL_BYTES, _STANDARD_CODES_BYTES = 3000, (208, 416)  # for grey, and for colour
_KEPT_STREAM_BYTES = 16 << 20
_WHOLE_SCAN = b"\0\x3f\0"  # every frequency, and every bit of each


class Baseline(NamedTuple):
    """What the segments before the scan hold, unchecked."""

    components: bytes  # the frame header, after the size
    scan_header: bytes
    codes: bytes
    quantisers: bytes
    restart_interval: int
    scan_at: int


class _Layout(NamedTuple):
    blocks: np.ndarray
    sizes: tuple[int, int, int, int]  # the height and width of a unit, and of a colour sample
    codes: tuple[
        tuple[int, int], ...
    ]  # each table's name in the file, and the bits of an AC lookup
    quantisers: bytes  # each component's


def decode(
    data: memoryview,
    header: Baseline,
    shape: tuple[int, int],
    window: Window,
    out: np.ndarray,
    pitch: int,
    index: ScanIndex | None,
) -> bool:
    """Write the RGB of ``window`` to the vector ``out``, in rows that are ``pitch`` apart.

    False for an unusual or a damaged file, whatever the window: only a sound one is ever indexed,
    and one that is not indexed is read to its end.
    """
    (height, width), (top, left, bottom, right) = shape, window
    inside = 0 <= top < bottom <= height and 0 <= left < right <= width
    if not inside or not 3 * (right - left) <= min(pitch, len(out) - (bottom - top - 1) * pitch):
        raise IndexError(f"the window {window} must lie in {shape}, and fit {len(out)} bytes")
    size = len(data) - header.scan_at
    if not 0 < size <= _MOST_BYTES or width <= 4:  # libjpeg has another rule there
        return False
    if len(data) < _SMALL_BYTES and len(header.codes) not in _STANDARD_CODES_BYTES:
        return False  # libjpeg-turbo decodes it before tables for this one file could be built
    bits = min(max(size.bit_length() - 5, 9), _kernels().jpeg_huffman.MOST_BITS)  # as will pay
    layout = _layout(header.components, header.scan_header, bits)
    tables = layout and _tables(header.codes, layout.codes)
    steps = layout and _steps(header.quantisers, layout.quantisers)
    if layout is None or tables is None or steps is None:
        return False
    units = -(-height // layout.sizes[0]) * -(-width // layout.sizes[1])
    interval = header.restart_interval or units
    stream = _scratch.unescaped(data[header.scan_at :], (units - 1) // interval)
    if stream is None:
        return False

    every = min(-(-units * MARK_BYTES // size), units)
    count, key, marks = -(-units // every), None, None
    if index and size >= LEAST_INDEXED_BYTES and window != (0, 0, height, width):
        key, marks = index.find(data, count)
    marked = marks is not None
    if marks is None:
        marks = np.empty(count, np.int64)
    image = height, width, *layout.sizes, interval
    scan = stream, tables, steps, layout.blocks, image
    sound = _kernels().decode_window(
        *scan, window, marks, every, marked, out, pitch, _scratch.workspace(width)
    )
    if sound and index and key and not marked:
        index.add(key, marks)
    return bool(sound)


@functools.cache
def _kernels() -> Any:
    from mploader.kernels import jpeg

    return jpeg


class _Scratch(threading.local):
    """A thread's working memory, which each image reuses."""

    _stream, _width = np.empty(0, np.uint8), 0

    def unescaped(self, scan: memoryview, restarts: int) -> np.ndarray | None:
        huffman, stream = _kernels().jpeg_huffman, self._stream
        if len(stream) < len(scan) + huffman.SLACK_BYTES:
            stream = np.zeros(2 * len(scan) + huffman.SLACK_BYTES, np.uint8)
            if len(scan) <= _KEPT_STREAM_BYTES:
                self._stream = stream
        length = huffman.unescape(np.frombuffer(scan.toreadonly(), np.uint8), stream, restarts)
        return None if length < 0 else stream[: length + huffman.SLACK_BYTES]

    def workspace(self, width: int) -> tuple[np.ndarray, ...]:
        if self._width < width:
            self._arrays, self._width = _kernels().workspace(width), width
        return self._arrays


_scratch = _Scratch()


@functools.lru_cache(64)
def _layout(components: bytes, scan: bytes, bits: int) -> _Layout | None:
    """None unless one scan holds grey, or YCbCr whose colour is halved at most each way."""
    count, names, factors = components[0], components[1::3], components[2::3]
    if (
        len(components) != 1 + 3 * count
        or len(scan) != 4 + 2 * count
        or (scan[0], scan[1:-3:2], scan[-3:]) != (count, names, _WHOLE_SCAN)
        or len(set(names)) < count
        or names == b"RGB"
        or not set(factors) <= {0x11, 0x12, 0x21, 0x22}
    ):
        return None
    if count == 1:
        shapes, sizes = [(1, 1)], (8, 8, 0, 0)
    else:
        shapes = [(factor & 15, factor >> 4) for factor in factors]
        (down, across), colour = shapes[:2]
        sizes = 8 * down, 8 * across, down // colour[0], across // colour[1]
        if colour != shapes[2] or not all(sizes) or colour == (2, 2):
            return None
    codes: dict[int, int] = {}
    blocks = []
    for number, (chosen, (down, across)) in enumerate(zip(scan[2:-3:2], shapes, strict=True)):
        dc, ac = chosen >> 4, 16 | chosen & 15
        if dc > 3:
            return None
        codes.setdefault(dc, 0)
        codes.setdefault(ac, bits - bool(number))  # colour has far fewer coefficients
        tables = [*codes].index(dc), [*codes].index(ac), codes[ac]
        blocks += [(number, *tables, 8 * x, 8 * y) for y in range(down) for x in range(across)]
    return _Layout(np.array(blocks, np.int64), sizes, tuple(codes.items()), components[3::3])


@functools.lru_cache(8)
def _tables(segments: bytes, wanted: tuple[tuple[int, int], ...]) -> np.ndarray | None:
    """A row for each of the ``wanted`` Huffman tables."""
    huffman, lists, at = _kernels().jpeg_huffman, {}, 0
    while at < len(segments):
        symbols = sum(segments[at + 1 : at + 17])
        start, at = at, at + 17 + symbols
        if symbols > 256 or at > len(segments) or segments[start] & 0xEC:
            return None
        lists[segments[start]] = np.frombuffer(segments, np.uint8, 16 + symbols, start + 1)
    tables = np.empty((len(wanted) + 1, huffman.TABLE_WORDS), np.int64)
    for table, (name, bits) in zip(tables[:-1], wanted, strict=True):
        form = bits > 0, bits or huffman.DC_LOOKUP_BITS
        if name not in lists or not huffman.build_table(lists[name], *form, table, tables[-1]):
            return None
    return tables


@functools.lru_cache(64)
def _steps(segments: bytes, wanted: bytes) -> np.ndarray | None:
    """A row for each of the ``wanted`` 8-bit quantisers, in the order of a block's rows."""
    places = {name: number for number, name in enumerate(segments[::65])}
    if len(segments) % 65 or not set(wanted) <= places.keys() <= {0, 1, 2, 3}:
        return None
    given = np.frombuffer(segments, np.uint8).reshape(-1, 65)
    steps = np.empty((len(wanted), 64), np.int16)
    steps[:, _kernels().jpeg_huffman.ZIGZAG] = given[[places[name] for name in wanted], 1:]
    return steps
