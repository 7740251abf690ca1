"""The bytes inside a gzip or zlib file, from any offset, in memory that does not grow with it.

``access_points`` inflates a file once, verifies it, and notes about every ``SPACING`` bytes where
inflating can start again. ``Inflated`` then reads any range for the price of the bytes since the
last point before it, so each worker reads its own part, and parts can come in any order::

    points = cached_index(file, INDEX_KIND, lambda: access_points(file.path), slow=True)
    data = Inflated(file.path, points).read(start, stop)
"""

from __future__ import annotations

import contextlib
import ctypes
import ctypes.util
import functools
import mmap
import tempfile
from collections.abc import Callable, Iterator
from typing import BinaryIO

import numpy as np
from isal import isal_zlib

from mploader.workers import system

INDEX_KIND = "deflate-points-1"
SPACING = 1 << 20
FREE_BYTES, MOST_GAIN = 256 << 20, 500  # what a file may inflate to: so much, and so many times
_WINDOW = 32 << 10  # how far back deflate can refer
_PIECE = 256 << 10
_INPUT = 64 << 10
# The last point is the end of the data, and has no window.
POINT = np.dtype([("plain", "i8"), ("packed", "i8"), ("window", "u1", _WINDOW)])
_BARE_POINT = np.dtype(POINT.descr[:2])

_GZIP_TRAILER = 8
_RAW, _GZIP, _EITHER = -15, 31, 47  # zlib's window bits for each wrapping
_Z_BLOCK, _Z_STREAM_END, _Z_BUF_ERROR = 5, 1, -5
_BETWEEN_BLOCKS_ON_A_BYTE = 128


def wrapping(head: bytes) -> str | None:
    """Gives "GZIP" or "ZLIB" if a file that starts with these three bytes could be one.

    Text can start like zlib ("x^"), so try the file as plain data first.
    """
    if head[:3] == b"\x1f\x8b\x08":
        return "GZIP"
    zlib_like = len(head) > 1 and head[0] & 0x8F == 8 and (head[0] << 8 | head[1]) % 31 == 0
    return "ZLIB" if zlib_like else None


def check_gain(path: str, plain: int, packed: int) -> None:
    """Raise if the first ``packed`` bytes of a file have given more than is allowed."""
    if plain > FREE_BYTES + MOST_GAIN * packed:
        raise ValueError(
            f"{path} inflates to over {MOST_GAIN} times its size, which is the limit "
            "(if it is sound, decompress it first)"
        )


class _Stream(ctypes.Structure):
    _fields_ = (
        *(("next_in", ctypes.c_char_p), ("avail_in", ctypes.c_uint), ("total_in", ctypes.c_ulong)),
        *(("next_out", ctypes.c_void_p), ("avail_out", ctypes.c_uint), ("total", ctypes.c_ulong)),
        *(("msg", ctypes.c_char_p), ("private", ctypes.c_void_p * 4)),
        *(("data_type", ctypes.c_int), ("unused", ctypes.c_ulong * 2)),
    )


@functools.cache
def _libz() -> ctypes.CDLL:
    """The system's zlib, since Python's binding cannot stop at the end of a deflate block."""
    library = ctypes.CDLL(ctypes.util.find_library("z") or "libz.so.1")
    library.zlibVersion.restype = ctypes.c_char_p
    return library


def _blocks(path: str) -> Iterator[tuple[bytes, int | None]]:
    """Pieces of the content, each with the file offset after it if inflating can start there."""
    libz, stream, out = _libz(), _Stream(), ctypes.create_string_buffer(_PIECE)
    state = ctypes.byref(stream)
    if libz.inflateInit2_(state, _EITHER, libz.zlibVersion(), ctypes.sizeof(stream)):
        raise MemoryError("zlib could not start")
    try:
        with open(path, "rb") as file:
            gzip, ended = wrapping(file.peek(3)) == "GZIP", False
            data, plain = b"", 0
            while data or (data := file.read(_INPUT)):
                if ended:  # another gzip member may follow, or padding
                    if not (data := data.lstrip(b"\0")):
                        continue
                    if not gzip:
                        raise ValueError(f"{path} has other data after the end of its zlib stream")
                    libz.inflateReset2(state, _GZIP)
                stream.next_in, stream.avail_in = data, len(data)
                stream.next_out, stream.avail_out = ctypes.addressof(out), _PIECE
                code = libz.inflate(state, _Z_BLOCK)
                data, ended = data[len(data) - stream.avail_in :], code == _Z_STREAM_END
                offset = file.tell() - len(data)
                if code not in (0, _Z_STREAM_END, _Z_BUF_ERROR):
                    cause = (stream.msg or b"it needs a preset dictionary").decode()
                    raise ValueError(
                        f"{path} is damaged before byte {offset:,}, or is not gzip or zlib: {cause}"
                    )
                check_gain(path, plain := plain + _PIECE - stream.avail_out, offset)
                resumable = not ended and stream.data_type == _BETWEEN_BLOCKS_ON_A_BYTE
                yield (
                    ctypes.string_at(out, _PIECE - stream.avail_out),
                    offset if resumable else None,
                )
            if not ended:
                raise ValueError(f"{path} is cut short: it ends too soon, at byte {file.tell():,}")
    finally:
        libz.inflateEnd(state)


def access_points(path: str, visit: Callable[[bytes], object] | None = None) -> np.ndarray:
    """An array of ``POINT``, backed by a file. ``visit`` sees all the content, piece by piece.

    A file that is cut short, is damaged or fails its checksum is a ``ValueError`` naming it.
    """
    plain, due, window = 0, 0, bytes(_WINDOW)
    with contextlib.closing(_Spool()) as points:
        for piece, offset in _blocks(path):
            plain, window = plain + len(piece), (window + piece[-_WINDOW:])[-_WINDOW:]
            if piece and visit:
                visit(piece)
            if offset is not None and plain >= due:
                points.add(np.array([plain, offset]).tobytes() + window)
                due = plain + SPACING
        points.add(np.array([plain, 0]).tobytes() + bytes(_WINDOW))
        found = np.frombuffer(points.whole(), POINT)
    # A small file, of which there may be many, needs no windows.
    return found[["plain", "packed"]].astype(_BARE_POINT) if len(found) == 2 else found


class _Spool:
    """Bytes that wait in a temporary file once they are many, and in memory if it has no room."""

    def __init__(self) -> None:
        self._file: BinaryIO | None = None
        self._rest, self._stored = bytearray(), 0

    def add(self, data: bytes) -> None:
        self._rest += data
        if len(self._rest) > SPACING or self._stored:
            with contextlib.suppress(OSError):
                self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                written = self._file.write(self._rest)
                self._stored += written
                del self._rest[:written]

    def whole(self) -> bytes | bytearray | mmap.mmap:
        if not (self._file and self._stored):
            return self._rest
        stored = system.map_file(self._file.fileno(), self._stored, access=mmap.PROT_READ)
        return b"".join([stored, self._rest]) if self._rest else stored

    def close(self) -> None:
        if self._file:
            self._file.close()


class Inflated:
    """One thread's reader. It holds no descriptor, and reading on from the last range is free.

    ``size`` is the length of the content. Ranges that start at ``starts`` waste no work.
    """

    def __init__(self, path: str, points: np.ndarray) -> None:
        self.path, self._points = path, points
        self.size = int(points["plain"][-1])
        self.starts = np.ascontiguousarray(points["plain"][:-1])
        self._resume(0)

    def read(self, start: int, stop: int) -> bytes:
        """Bytes ``start`` to ``stop`` of the content, or to its end."""
        return b"".join(self.pieces(start, stop))

    def pieces(self, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
        """The bytes that ``read`` gives, in pieces of bounded size."""
        stop = self.size if stop is None else min(stop, self.size)
        point = int(self.starts.searchsorted(start, "right")) - 1
        if not self.starts[point] <= self._plain <= start:
            self._resume(point)
        with open(self.path, "rb", buffering=0) as file:
            while self._plain < stop:
                skipping = self._plain < start
                piece = self._inflate(
                    file, min((start if skipping else stop) - self._plain, _PIECE)
                )
                self._plain += len(piece)
                if not skipping:
                    yield piece

    def _resume(self, point: int) -> None:
        plain, packed, *window = self._points[point]
        self._plain, self._packed, self._input = int(plain), int(packed), b""
        self._inflater = isal_zlib.decompressobj(_RAW, zdict=b"".join(window))
        self._trailer = _GZIP_TRAILER  # what a raw inflater leaves unread of its member

    def _inflate(self, file: BinaryIO, most: int) -> bytes:
        while True:
            if self._inflater.eof:
                self._next_member(file)
            if not self._input:
                file.seek(self._packed)
                self._input = file.read(_INPUT)
                self._packed += len(self._input)
            given = self._input
            try:
                piece = self._inflater.decompress(given, most)
            except isal_zlib.error as error:  # type: ignore[misc]
                raise ValueError(
                    f"{self.path} is damaged before byte {self._packed:,}: {error}"
                ) from None
            self._input = self._inflater.unconsumed_tail
            if piece:
                return piece
            if not given and not self._inflater.eof:
                raise ValueError(f"{self.path} is cut short: it ends at byte {self._packed:,}")

    def _next_member(self, file: BinaryIO) -> None:
        self._packed += self._trailer - len(self._inflater.unused_data)
        file.seek(self._packed)
        while (data := file.read(_INPUT)) and not data.lstrip(b"\0"):
            pass
        self._input, self._packed, self._trailer = data.lstrip(b"\0"), file.tell(), 0
        self._inflater = isal_zlib.decompressobj(_GZIP)
