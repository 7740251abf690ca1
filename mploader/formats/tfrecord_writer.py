"""Writes rows as ``tf.train.Example`` records. The format keeps values, and not their shapes."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from mploader.columns.casts import BadRow, cut
from mploader.columns.columns import bounds_of
from mploader.formats.writers import Values, Writer

_LARGEST_MESSAGE = (1 << 31) - 1  # protobuf's limit
_BYTES, _FLOATS, _INTEGERS = 1, 2, 3


class TFRecordWriter(Writer):
    def __init__(self, paths: Sequence[Path], compression: str | None) -> None:
        super().__init__(paths, compression)
        self._deflaters: dict[int, zlib._Compress] = {}

    def write(self, file: int, columns: Mapping[str, Values]) -> None:
        from mploader.kernels.records.tfrecord import seal

        records = bytearray()
        for row, entries in enumerate(zip(*map(_entries, columns.values()), strict=True)):
            size = sum(len(head) + len(body) for head, body in entries)
            start = _head(1, size)
            if len(start) + size > _LARGEST_MESSAGE:
                raise BadRow(row, f"it takes {size:,} bytes, and an Example must be under 2 GiB")
            records += (len(start) + size).to_bytes(12, "little") + start
            for head, body in entries:
                records += head
                records += body
            records += bytes(4)
        seal(np.frombuffer(records, np.uint8))
        self._append(file, self._deflater(file).compress(records) if self.compression else records)

    def finish(self) -> None:
        for file in range(len(self.paths)):
            self._append(file, self._deflater(file).flush() if self.compression else b"")

    def _deflater(self, file: int) -> zlib._Compress:
        if file not in self._deflaters:
            self._deflaters[file] = zlib.compressobj(wbits=31 if self.compression == "GZIP" else 15)
        return self._deflaters[file]

    def _append(self, file: int, data: bytes | bytearray) -> None:
        with open(self.paths[file], "ab") as out:
            out.write(data)


def _head(number: int, size: int) -> bytes:
    """What precedes a delimited field of ``size`` bytes."""
    head = bytearray([number << 3 | 2])
    while size > 127:
        head.append(size & 127 | 128)
        size >>= 7
    head.append(size)
    return bytes(head)


@functools.lru_cache(4096)
def _entry_head(name: str, kind: int, size: int, one_item: bool) -> bytes:
    """The map entry of a feature, up to its list's content or the content of its one item."""
    head = _head(1, size) if one_item and (size or kind == _BYTES) else b""
    head = _head(kind, len(head) + size) + head
    key = name.encode()
    head = _head(1, len(key)) + key + _head(2, len(head) + size) + head
    return _head(1, len(head) + size) + head


def _entries(column: Values) -> list[tuple[bytes, bytes | memoryview]]:
    """Return each row's map entry, in two parts."""
    from mploader.kernels.records.tfrecord import pack_varints

    dtype = column.values.dtype
    bodies: Sequence[bytes | memoryview]
    if column.is_text:
        items = [_head(1, len(item)) + item for item in column.strings()]
        kind, bodies = _BYTES, [b"".join(row) for row in cut(items, bounds_of(column.counts))]
    elif dtype == np.uint8 and column.rank:
        kind, bodies = _BYTES, column.row_bytes(np.uint8)
    elif dtype.kind in "biu":
        kind, bodies = _INTEGERS, column.packed_integers(pack_varints)
    elif dtype.kind == "f":
        try:
            kind, bodies = _FLOATS, column.row_bytes("<f4")
        except BadRow as error:
            cause = f"{error}, TFRecord's only float. Cast the column first, to accept rounding."
            raise BadRow(error.position, cause) from None
    else:
        raise column.refusal("TFRecord stores only integers, floats and strings")
    one_item = not column.is_text
    return [(_entry_head(column.name, kind, len(body), one_item), body) for body in bodies]
