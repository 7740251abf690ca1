"""A text file as plain UTF-8, and an index of where its records are."""

from __future__ import annotations

import codecs
import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import BinaryIO

import numpy as np

from mploader.formats import containers
from mploader.sources import damage
from mploader.storage.derived import cached_copy, cached_index
from mploader.storage.file import File

MAX_RECORD_BYTES = 256 << 20
_CHUNK = 1 << 20
_LINE_END = re.compile(rb"[\r\n]")
_OTHER_CONTAINERS = {
    b"PK\x03\x04": "a ZIP archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"PAR1\x15": "a Parquet file",
}


def check_encoding(encoding: str) -> str:
    try:
        "".encode(encoding)
    except (LookupError, TypeError):
        raise ValueError(f"encoding must name a text encoding, but it is {encoding!r}") from None
    return codecs.lookup(encoding).name.removesuffix("-sig")


def refuse_other_containers(file: File, head: bytes) -> None:
    for start, kind in _OTHER_CONTAINERS.items():
        if head.startswith(start):
            raise ValueError(f"{file.path} is {kind}, and must be text or compressed text")


class Decoding:
    """Decodes a file piece by piece, with errors that name the line."""

    def __init__(self, path: str, encoding: str) -> None:
        self.path, self.encoding, self._line = path, encoding, 1
        self._decoder = codecs.getincrementaldecoder(encoding)()

    def __call__(self, piece: bytes) -> str:
        """Decode the next piece. An empty piece is the end of the file."""
        try:
            text = self._decoder.decode(piece, not piece)
        except UnicodeError as error:
            before = getattr(error, "object", b"")[: getattr(error, "start", 0)]
            lines = before.decode(self.encoding, "replace").count("\n")
            raise self._error(lines, getattr(error, "reason", str(error))) from None
        # UTF-16 without a byte-order mark is valid UTF-8, with a null beside each Latin letter.
        if self._line == 1 and text[:16].count("\0") > 3:
            raise self._error(0, "it is full of null characters")
        self._line += text.count("\n")
        return text

    def _error(self, lines: int, cause: str) -> ValueError:
        return ValueError(
            f"{self.path}, line {self._line + lines}, is not {self.encoding} text: {cause}. "
            'Give the file\'s encoding, as in encoding="cp1252" or encoding="utf-16".'
        )


@dataclass(frozen=True)
class TextFile:
    """A text file. ``plain`` is the file itself, or a copy in UTF-8 if it had to be unpacked.

    ``unit`` is what errors call a line of ``plain``, where that is no line of the original.
    """

    plain: File
    unit: str = "line"

    @classmethod
    def of(cls, file: File, encoding: str) -> TextFile:
        (magic,) = file.read_ranges([(0, min(file.size, 16))])
        refuse_other_containers(file, magic)
        if encoding == "utf-8" and not containers.compression(magic):
            return cls(file)

        def write(out: BinaryIO) -> None:
            decode, pieces = Decoding(file.path, encoding), containers.content(file)
            if encoding == "utf-8":  # which each scan checks
                out.writelines(pieces)
                return
            out.writelines(decode(piece).encode() for piece in pieces)
            out.write(decode(b"").encode())

        return cls(cached_copy(file, f"utf8-1 {encoding}", write))

    @property
    def path(self) -> str:
        return (self.plain.original or self.plain).path

    def read(self, start: int, stop: int) -> bytes:
        with open(self.plain.path, "rb") as stream:
            stream.seek(start)
            return stream.read(stop - start)

    def first_byte(self) -> int:
        return len(codecs.BOM_UTF8) * (self.read(0, 3) == codecs.BOM_UTF8)

    def line_ending(self) -> bytes:
        """A lone carriage return ends lines only in a file that has no line feeds."""
        seen = b"\n"
        for piece in _pieces(self.plain, self.plain.size):
            if b"\n" in piece:
                return b"\n"
            seen = b"\r" if b"\r" in piece else seen
        return seen

    def line_at(self, offset: int) -> int:
        ending = self.line_ending()
        return 1 + sum(piece.count(ending) for piece in _pieces(self.plain, offset))

    def where(self, offset: int) -> str:
        with contextlib.suppress(OSError):
            return f"{self.path}, {self.unit} {self.line_at(offset)}"
        return self.path


def _pieces(file: File, stop: int) -> Iterator[bytes]:
    with open(file.path, "rb") as stream:
        while piece := stream.read(min(_CHUNK, stop - stream.tell())):
            yield piece


@dataclass(frozen=True)
class Scan:
    """Finds records from byte ``start`` on, with the named kernel of ``kernels.text.lines``.

    If it is ``tolerant``, a faulty line, or a record that is not UTF-8, is given an empty span.
    """

    kernel: str
    options: tuple[object, ...]
    start: int
    tolerant: bool = field(default_factory=damage.is_tolerated)

    def pieces(self, file: TextFile, size: int = _CHUNK) -> Iterator[np.ndarray]:
        """The (start, stop) of every record, some at a time. May raise ``FaultyRecord``."""
        decode = Decoding(file.path, "utf-8")
        offset, data, out = self.start, b"", np.empty((0, 2), np.int64)
        with open(file.plain.path, "rb") as stream:
            if offset:
                decode(stream.read(offset))
            while True:
                piece = stream.read(max(size, min(len(data), MAX_RECORD_BYTES + 2 - len(data))))
                if not self.tolerant:
                    decode(piece)
                data += piece
                # Line ends are counted only where room for a record at every byte would be much.
                most = len(data) if len(data) <= 2 * _CHUNK else sum(map(data.count, b"\r\n"))
                if len(out) <= most:
                    out = np.empty((most + _CHUNK // 16, 2), np.int64)
                count, used, fault = self._scanned(data, not piece, out)
                yield out[:count] + offset
                offset, data = offset + used, data[used:]
                if fault:
                    raise FaultyRecord(fault, offset)
                if len(data) > MAX_RECORD_BYTES:
                    raise ValueError(
                        f"{file.where(offset)}, starts a record of more than "
                        f"{MAX_RECORD_BYTES >> 20} MiB, which is the limit. A line end or a "
                        "closing quote may be missing."
                    )
                if not piece:
                    return

    def spans(self, data: bytes, ending: int) -> np.ndarray:
        """The (start, stop) of every record in these bytes, each of which has this ``ending``."""
        out = np.empty((data.count(ending) + 1, 2), np.int64)
        return out[: self._scanned(data, True, out)[0]]

    def _scanned(self, data: bytes, last: bool, out: np.ndarray) -> tuple[int, int, int]:
        """Run the kernel, and go on after each fault if that is tolerated."""
        from mploader.kernels.text import lines

        scan, array = getattr(lines, self.kernel), np.frombuffer(data, np.uint8)
        count, used, fault = scan(array, last, out, *self.options)
        if not self.tolerant:
            return count, used, fault
        while fault and ((end := _LINE_END.search(data, used)) or last):
            out[count], count, start = used, count + 1, end.end() if end else len(data)
            more, used, fault = scan(array[start:], last, out[count:], *self.options)
            out[count : count + more] += start
            count, used = count + more, used + start
        if not _is_utf8(data[:used]):
            for span in out[:count]:
                span[1] = span[1] if _is_utf8(data[span[0] : span[1]]) else span[0]
        return count, used, 0

    def index(self, file: TextFile) -> np.ndarray:
        """All of ``pieces``, from the cache if it is there."""
        dtype = np.uint32 if file.plain.size < 1 << 32 else np.int64

        def scan() -> np.ndarray:
            found = bytearray()  # grows in place
            for spans in self.pieces(file):
                found += spans.astype(dtype).tobytes()
            return np.frombuffer(found, dtype).reshape(-1, 2)

        return cached_index(file.plain, f"text-records-1 {self}", scan)


def _is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True


class FaultyRecord(Exception):
    """A scan met a wrong record. The arguments are the kernel's fault and the offset."""


def line_scan(file: TextFile, spaces_are_blank: bool) -> Scan:
    return Scan("scan_lines", (file.line_ending()[0], spaces_are_blank), file.first_byte())
