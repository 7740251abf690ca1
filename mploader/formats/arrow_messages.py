"""Finds the record batches of an Arrow file or stream from their headers, without their bodies."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from mploader.formats.arrow import arrow
from mploader.storage.file import File
from mploader.storage.ranges import read_once

if TYPE_CHECKING:
    from pyarrow import Buffer, ipc

FILE_MAGIC = b"ARROW1"
SCHEMA, DICTIONARY, RECORD_BATCH = 1, 2, 3
_CONTINUATION = b"\xff\xff\xff\xff"
_USUAL_HEADER_BYTES = 2048


class Message(NamedTuple):
    kind: int
    start: int
    stop: int
    rows: int


def messages(file: File) -> Iterator[Message]:
    """Each message in turn. A header that is damaged is a ``ValueError``."""
    magic, tail = file.read_ranges([(0, min(file.size, 8)), (max(file.size - 10, 0), file.size)])
    start, end = 0, file.size
    if magic.startswith(FILE_MAGIC):
        start, end = 8, file.size - 10 - int.from_bytes(tail[:4], "little")
        if not tail.endswith(FILE_MAGIC) or end < start:
            raise ValueError("it lacks its footer")
    while start < end:
        (data,) = read_once(file, [(start, min(start + _USUAL_HEADER_BYTES, end))])
        prefix = 8 if data.startswith(_CONTINUATION) else 4  # before version 0.15 there was none
        if not (length := int.from_bytes(data[prefix - 4 : prefix], "little")):
            return
        if start + prefix + length > end:
            raise ValueError(f"the header at byte {start:,} runs past the end")
        if prefix + length > len(data):
            (data,) = read_once(file, [(start, start + prefix + length)])
        try:
            kind, rows, body = _header(data[prefix : prefix + length])
        except struct.error:
            raise ValueError(f"the header at byte {start:,} is damaged") from None
        if not start < (stop := start + prefix + length + body) <= end or min(rows, body) < 0:
            raise ValueError(f"the message at byte {start:,} runs past the end")
        yield Message(kind, start, stop, rows)
        start = stop


def unpacked_bytes(data: Buffer) -> int:
    """The memory that a file's or a stream's largest compressed batch needs, with dictionaries.

    pyarrow allocates whatever a buffer states, and has no limit of its own.
    """
    dictionaries = largest = 0
    try:
        for message in _loaded(data):
            kind, inner = _content(_Table.root(message.metadata))
            if kind == DICTIONARY:
                dictionaries += _stated_bytes(inner.table(1), message.body)
            elif kind == RECORD_BATCH:
                largest = max(largest, _stated_bytes(inner, message.body))
    except (struct.error, EOFError, IndexError):
        raise ValueError("a header is damaged") from None
    return dictionaries + largest


def _loaded(data: Buffer) -> Iterator[ipc.Message]:
    """The messages that pyarrow would read: in a file, those that its footer lists."""
    library = arrow("ipc")
    if data[: len(FILE_MAGIC)].to_pybytes() != FILE_MAGIC:
        return iter(library.MessageReader.open_stream(data))
    (length,) = struct.unpack_from("<i", data, len(data) - 10)
    footer = _Table.root(data[len(data) - 10 - length :])
    listed = (start for field in (2, 3) for start, _, _ in footer.structs(field, "qqq"))
    return (library.read_message(data.slice(start)) for start in listed)


def _stated_bytes(batch: _Table, body: Buffer) -> int:
    """Each buffer of a compressed batch begins with its unpacked length, or with -1."""
    if not batch.place(3):
        return 0
    starts = (start for start, length in batch.structs(2, "qq") if length)
    return sum(max(struct.unpack_from("<q", body, start)[0], 0) for start in starts)


def _header(data: bytes) -> tuple[int, int, int]:
    """The kind, the rows and the body's length."""
    kind, inner = _content(message := _Table.root(data))
    return kind, inner.value("q", 0) if kind == RECORD_BATCH else 0, message.value("q", 3)


def _content(message: _Table) -> tuple[int, _Table]:
    return message.value("B", 1), message.table(2)


class _Table(NamedTuple):
    """A FlatBuffers table. Its fields are numbered as in Arrow's Message.fbs and File.fbs."""

    data: bytes | Buffer
    start: int

    @classmethod
    def root(cls, data: bytes | Buffer) -> _Table:
        return cls(data, struct.unpack_from("<I", data)[0])

    def _number(self, code: str, at: int) -> int:
        return int(struct.unpack_from(f"<{code}", self.data, at)[0])

    def place(self, field: int) -> int:
        """Where a field is, or 0 if it has its default."""
        offsets, entry = self.start - self._number("i", self.start), 4 + 2 * field
        offset = entry < self._number("H", offsets) and self._number("H", offsets + entry)
        return offset and self.start + offset

    def value(self, code: str, field: int) -> int:
        return (at := self.place(field)) and self._number(code, at)

    def table(self, field: int) -> _Table:
        return _Table(self.data, self.place(field) + self.value("I", field))

    def structs(self, field: int, codes: str) -> Iterator[tuple[int, ...]]:
        if not self.place(field):
            return iter(())
        start, layout = self.table(field).start, struct.Struct(f"<{codes}")
        stop = start + 4 + self._number("I", start) * layout.size
        return layout.iter_unpack(self.data[start + 4 : stop])
