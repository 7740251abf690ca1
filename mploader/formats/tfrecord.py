"""TFRecord files of ``Example`` or ``SequenceExample``: finding the records, and what they hold."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from mploader.formats import compressed
from mploader.formats.channels import Decoder, Feature

INDEX_KIND = "tfrecord-1"
_FREE_RECORDS = 1 << 22  # a compressed file may hold so many, and one more for each of its bytes
_SCAN_RECORDS = 1 << 14
SURVEY_KIND = "tfrecord-features-1"
MOST_FEATURES = 30_000
Kind = Literal["bytes", "floats", "integers"]
_KINDS: tuple[Kind | None, ...] = (None, "bytes", "floats", "integers")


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

    def whole_until(self, size: int) -> int:
        """The end of the last record that lies wholly within so many bytes."""
        bounds = np.concatenate(self._bounds)
        return int(bounds[bounds.searchsorted(size, "right") - 1])

    def bounds(self) -> np.ndarray:
        """Return each record's start, and then the end of the last."""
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


def wrapping(path: str, head: bytes, stated: str | None) -> str | None:
    """How a file that starts with these twelve bytes is compressed. It must be as ``stated``."""
    found = compressed.wrapping(head)
    if found and starts_with_record(head):  # a length can look like either
        found = None
    if stated and head and found != stated:
        actual = f"it is {found}" if found else "it is not compressed"
        raise ValueError(f"compression_type is {stated!r}, but of {path} {actual}")
    return found


class FeatureForm(NamedTuple):
    """A feature as some record has it. ``several`` says that it holds more than one string."""

    name: str
    is_list: bool
    kind: Kind | None
    several: bool


def survey(path: str, batches: Iterable[np.ndarray], checksums: bool) -> list[FeatureForm]:
    """List each form of a feature in these batches of records' addresses and lengths."""
    from mploader.kernels.records import tfrecord

    seen = np.zeros(2 << MOST_FEATURES.bit_length(), np.uint64)
    room = np.empty((MOST_FEATURES + 1, 5), np.int64)
    found: list[FeatureForm] = []
    for records in batches:
        count = tfrecord.survey(records, checksums, seen, room[len(found) :])
        for address, length, is_list, kind, several in room[len(found) :][:count].tolist():
            name = ctypes.string_at(address, length).decode(errors="replace")
            found.append(FeatureForm(name, bool(is_list), _KINDS[kind], bool(several)))
        if len(found) > MOST_FEATURES:
            raise ValueError(f"{path} has over {MOST_FEATURES:,} features, which is the limit")
    return found


def decoder(keys: Sequence[str], checksums: bool, features: Iterable[Feature] = ()) -> Decoder:
    """Make a decoder of these features.

    A feature's number is its place in ``keys``, and a feature list's is ``len(keys)`` more.
    """
    from mploader.kernels.records import channels, tfrecord

    table = channels.name_table([key.encode() for key in keys])
    numbers = {feature.number: feature.optional for feature in features}
    optional = np.zeros(len(keys) * (1 + (max(numbers, default=0) >= len(keys))), bool)
    optional[list(numbers)] = list(numbers.values())
    spans = np.empty((len(optional), 2), np.int64)
    parse = functools.partial(tfrecord.parse, *table, checksums, len(keys), optional, spans)
    return Decoder(parse, "a tf.train.Example")
