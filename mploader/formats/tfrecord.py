"""TFRecord files of ``tf.train.Example``: finding the records, and what the first one holds."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from mploader.formats.channels import Decoder

INDEX_KIND = "tfrecord-1"
_FREE_RECORDS = 1 << 22  # a compressed file may hold so many, and one more for each of its bytes
_SCAN_RECORDS = 1 << 14
_LISTS = {1: "bytes", 2: "floats", 3: "integers"}


class Scanner:
    """Finds where a file's records start, given its content in pieces of any size.

    If it is ``tolerant``, all from a damaged length to the next sound one counts as one record,
    and so does a last one that is cut short.
    """

    def __init__(self, path: str, stored_bytes: int, tolerant: bool) -> None:
        self.path, self.count, self._most = path, 0, _FREE_RECORDS + stored_bytes
        self._bounds = [np.zeros(1, np.int64)]
        self._size = self._next = 0
        self._partial = b""  # the start of a header
        self._tolerant, self._lost = tolerant, False

    def feed(self, piece: bytes | np.ndarray) -> None:
        from mploader.kernels.records import channels, tfrecord

        data = np.frombuffer(self._partial + bytes(piece) if self._partial else piece, np.uint8)
        self._size += len(piece)
        base, status = self._size - len(data), channels.FULL
        ends = np.empty(_SCAN_RECORDS, np.int64)
        while status:
            if self._lost:
                found = tfrecord.find_header(data.ctypes.data, len(data), self._next - base)
                if found < 0:
                    self._next = max(self._next, self._size - int(tfrecord.HEADER) + 1)
                    break
                self._add(np.array([found + base]))
                self._lost = False
            status, count = tfrecord.scan(data.ctypes.data, len(data), self._next - base, ends)
            if count:
                self._add(ends[:count] + base)
            if status == channels.BAD_LENGTH:
                if not self._tolerant:
                    cause = "its length does not match its checksum, so the file is damaged"
                    raise self._error(self.count, self._next, cause)
                self._lost, self._next = True, self._next + 1
        self._partial = data[self._next - base :].tobytes()

    def _add(self, ends: np.ndarray) -> None:
        self._bounds.append(ends)
        self.count, self._next = self.count + len(ends), int(ends[-1])
        if self.count > self._most:
            cause = "that is more records than the file has bytes, which is the limit"
            raise self._error(self.count, self._next, cause)

    def bounds(self) -> np.ndarray:
        """Each record's start, and then the end of the last."""
        bounds = np.concatenate(self._bounds)
        if self._next != self._size or self._lost:
            record = self.count - (self._next > self._size)
            if self._tolerant and self.count:
                return np.append(bounds[: record + 1], self._size)
            cause = f"the data ends inside it, at byte {self._size:,}, so the file is cut short"
            raise self._error(record, bounds[record], cause)
        return bounds

    def _error(self, record: int, at: int, cause: str) -> ValueError:
        doubt = "" if self.count else " or is not TFRecord"
        return ValueError(f"{self.path}, record {record} at byte {at:,}: {cause}{doubt}")


def starts_with_record(head: bytes) -> bool:
    """Whether these first twelve bytes of a file are a record's header."""
    from mploader.kernels.records import tfrecord

    data = np.frombuffer(head, np.uint8)
    return bool(tfrecord.scan(data.ctypes.data, len(data), 0, np.empty(1, np.int64))[1])


def describe(record: np.ndarray) -> dict[str, str | None]:
    """Each feature's list ("bytes", "floats", "integers" or None), as far as it can be read."""
    content = record[12:-4].tobytes()
    found: dict[str, str | None] = {}
    for features in (body for number, body in _fields(content) if number == 1):
        for entry in (dict(_fields(body)) for number, body in _fields(features) if number == 1):
            kinds = [_LISTS[n] for n, _ in _fields(entry.get(2, b"")) if n in _LISTS]
            found[entry.get(1, b"").decode(errors="replace")] = kinds[-1] if kinds else None
    return found


def _fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """The number and content of each delimited field."""
    from mploader.kernels.records.tfrecord import field

    data, at = np.frombuffer(bytearray(message), np.uint8), 0
    while at < len(data):
        tag, start, at = field(data, at, len(data))
        if tag & 7 == 2:
            yield tag >> 3, message[start:at]


def decoder(names: Sequence[str], checksums: bool) -> Decoder:
    from mploader.kernels.records import channels, tfrecord

    table = channels.name_table([name.encode() for name in names])
    spans = np.empty((len(names), 2), np.int64)
    return Decoder(
        functools.partial(tfrecord.parse, *table, checksums, spans), "a tf.train.Example"
    )
