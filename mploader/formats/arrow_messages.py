"""Finds the record batches of an Arrow file or stream from their headers, without their bodies."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple

from mploader.storage.file import File
from mploader.storage.ranges import read_once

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


def _header(data: bytes) -> tuple[int, int, int]:
    """The kind, the rows and the body's length, from the FlatBuffers table ``Message``."""

    def number(code: str, at: int) -> int:
        return int(struct.unpack_from(f"<{code}", data, at)[0])

    def place(table: int, field: int) -> int:
        """Where a field is, or 0 if it has its default."""
        offsets = table - number("i", table)
        offset = 4 + 2 * field < number("H", offsets) and number("H", offsets + 4 + 2 * field)
        return offset and table + offset

    def value(code: str, table: int, field: int) -> int:
        return (at := place(table, field)) and number(code, at)

    root = number("I", 0)
    kind, inner = value("B", root, 1), place(root, 2) + value("I", root, 2)
    return kind, value("q", inner, 0) if kind == RECORD_BATCH else 0, value("q", root, 3)
