"""Writes MindRecord version 3, with the SQLite index that MindSpore needs beside each shard."""

from __future__ import annotations

import contextlib
import errno
import json
import re
import sqlite3
import struct
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NotRequired, TypedDict

import numpy as np

from mploader.columns import casts
from mploader.columns.casts import BadRow
from mploader.formats.writers import Values, Writer

HEADER_BYTES, PAGE_BYTES = 4 << 20, 32 << 20  # what is not used of them is a hole in the file
_NO_BLOBS, _NO_SCALARS = bytes(4), b"\x81\xa2id\x00"
_WIDENED = {"bool": "int32", "uint32": "int64", "uint64": "int64", "float16": "float32"}
_WIDENED |= dict.fromkeys(("int8", "int16", "uint8", "uint16"), "int32")
_PLACES = (
    *("ROW_ID", "PAGE_ID_RAW", "PAGE_OFFSET_RAW", "PAGE_OFFSET_RAW_END", "ROW_GROUP_ID"),
    *("PAGE_ID_BLOB", "PAGE_OFFSET_BLOB", "PAGE_OFFSET_BLOB_END"),
)


class _Page(TypedDict):
    """A page, as the file's header describes it."""

    shard_id: int
    page_type: str
    page_id: int
    page_type_id: int
    start_row_id: int
    end_row_id: int
    page_size: int
    row_group_ids: list[dict[str, int]]


class _Field(TypedDict):
    """A column, as the file's schema describes it."""

    type: str
    shape: NotRequired[list[int]]


class _Shard:
    """The pages of one file."""

    def __init__(self, number: int) -> None:
        self.number, self.rows = number, 0
        self.pages: list[_Page] = []
        self._blob: _Page  # the page of each kind that is being filled
        self._raw: _Page

    def _page(self, kind: str, number: int, row: int) -> _Page:
        """Begin the page that has this ``number`` among those of its kind."""
        page = _Page(
            shard_id=self.number,
            page_type=kind,
            page_id=len(self.pages),
            page_type_id=number,
            start_row_id=row,
            end_row_id=row,
            page_size=0,
            row_group_ids=[],
        )
        self.pages.append(page)
        return page

    def place(self, raw_bytes: int, blob_bytes: int) -> tuple[int, ...]:
        """Make room for a row, and return its ``_PLACES``."""
        is_first = not self.pages
        raw_full = is_first or self._raw["page_size"] + raw_bytes > PAGE_BYTES
        if raw_full or self._blob["page_size"] + blob_bytes > PAGE_BYTES:
            if raw_full:
                number = 0 if is_first else self._raw["page_type_id"] + 1
                self._raw = self._page("RAW_DATA", number, 0)
            number = 0 if is_first else self._blob["page_type_id"] + 1
            self._blob = self._page("BLOB_DATA", number, self.rows)
            self._blob["row_group_ids"].append({"id": 0, "offset": 0})
            group = {"id": self._blob["page_type_id"], "offset": self._raw["page_size"]}
            self._raw["row_group_ids"].append(group)
        spans = []
        for page, size in ((self._raw, raw_bytes), (self._blob, blob_bytes)):
            spans.append((page["page_id"], page["page_size"], page["page_size"] + size))
            page["page_size"] += size
        self.rows = self._blob["end_row_id"] = self.rows + 1
        return self.rows - 1, *spans[0], self._blob["page_type_id"], *spans[1]


class MindRecordWriter(Writer):
    def __init__(self, paths: Sequence[Path], compression: str | None) -> None:
        if compression:
            raise ValueError("MindRecord files cannot be compressed; leave out compression_type")
        super().__init__(paths, compression)
        self._shards = [_Shard(number) for number in range(len(paths))]
        self._schema: dict[str, _Field] = {}

    @classmethod
    def names(cls, name: str, count: int) -> list[str]:
        return [f"{name}{n:0{len(str(count - 1))}}" for n in range(count)] if count > 1 else [name]

    @classmethod
    def companions(cls, name: str) -> list[str]:
        return [f"{name}.db"]

    def _begin(self, columns: Mapping[str, Values]) -> None:
        self._schema = schema = {name: _field(columns[name]) for name in sorted(columns)}
        self._blobs = [n for n, f in schema.items() if "shape" in f or f["type"] == "bytes"]
        self._scalars = [name for name in schema if name not in self._blobs]
        # SQLite would turn NaN into NULL, and its column names ignore case.
        indexed = [n for n in self._scalars if "float" not in schema[n]["type"]]
        self._indexed = list({name.lower(): name for name in indexed}.values())[:100]
        fields, keys = [f"{place} INT NOT NULL" for place in _PLACES], ["ROW_ID"]
        for number, name in enumerate(self._indexed):
            kind = "TEXT" if schema[name]["type"] == "string" else "INTEGER"
            fields += [f"INC_{number} INT", f'"{name}_0" {kind}']
            keys.append(f"INC_{number}")
        for path in self.paths:
            path.touch()
            with self._index(path) as index:
                index.execute("CREATE TABLE SHARD_NAME(NAME TEXT NOT NULL)")
                index.execute("INSERT INTO SHARD_NAME VALUES (?)", [path.name])
                index.execute(
                    f"CREATE TABLE INDEXES({', '.join(fields)}, PRIMARY KEY({', '.join(keys)}))"
                )

    @contextlib.contextmanager
    def _index(self, path: Path) -> Iterator[sqlite3.Connection]:
        try:
            with contextlib.closing(sqlite3.connect(f"{path}.db", isolation_level=None)) as index:
                index.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF")
                yield index
        except sqlite3.OperationalError as error:
            code = errno.ENOSPC if error.sqlite_errorcode == sqlite3.SQLITE_FULL else errno.EIO
            raise OSError(code, str(error)) from error

    def write(self, file: int, columns: Mapping[str, Values]) -> None:
        columns = _with_stored_names(columns)
        if not self._schema:
            self._begin(columns)
        count, shard = len(next(iter(columns.values())).shapes), self._shards[file]
        blobs = [_blobs(columns[name], self._schema[name]) for name in self._blobs]
        scalars = {name: _scalars(columns[name], self._schema[name]) for name in self._scalars}
        start = b"\xdf" + len(scalars).to_bytes(4) if scalars else _NO_SCALARS
        keys = [_packed(name) for name in scalars]
        entries, pieces = [], dict[int, tuple[int, bytearray]]()
        for row in range(count):
            raw = start + b"".join(
                key + _packed(values[row])
                for key, values in zip(keys, scalars.values(), strict=True)
            )
            parts = [column[row] for column in blobs] or [_NO_BLOBS]
            if len(parts) > 1:
                parts = [piece for part in parts for piece in (len(part).to_bytes(8), part)]
            blob = b"".join(parts)
            if (size := max(len(raw), len(blob)) + 8) > PAGE_BYTES:
                raise BadRow(row, f"it takes {size:,} bytes, and a page has {PAGE_BYTES:,}")
            places = shard.place(len(raw) + 8, len(blob) + 8)
            for (page, at), data in ((places[1:3], raw), (places[5:7], blob)):
                piece = pieces.setdefault(page, (at, bytearray()))[1]
                piece += len(data).to_bytes(8, "little")
                piece += data
            entries.append((*places, *(v for n in self._indexed for v in (0, scalars[n][row]))))
        with open(self.paths[file], "r+b") as out:
            for page, (at, piece) in pieces.items():
                out.seek(HEADER_BYTES + page * PAGE_BYTES + at)
                out.write(piece)
        with self._index(self.paths[file]) as index:
            index.execute("BEGIN")
            index.executemany(
                f"INSERT INTO INDEXES VALUES (?{',?' * (len(entries[0]) - 1)})", entries
            )
            index.execute("COMMIT")

    def finish(self) -> None:
        for shard, path in zip(self._shards, self.paths, strict=True):
            header = {
                "version": "3.0",
                "header_size": HEADER_BYTES,
                "page_size": PAGE_BYTES,
                "compression_size": 0,
                "statistics": None,
                "shard_id": shard.number,
                "shard_addresses": [path.name for path in self.paths],
                "schema": [{"desc": "", "blob_fields": self._blobs, "schema": self._schema}],
                "index_fields": [{"index_field": n, "schema_id": 0} for n in self._indexed] or None,
                "page": shard.pages or None,
            }
            text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
            if len(text) + 8 > HEADER_BYTES:
                raise ValueError(f"{path.name} has too many pages for its header; raise num_files")
            with open(path, "r+b") as out:
                out.write(len(text).to_bytes(8, "little") + text)
                out.truncate(max(out.seek(0, 2), HEADER_BYTES))


def _with_stored_names(columns: Mapping[str, Values]) -> dict[str, Values]:
    """Rename as MindSpore does, so that TFRecord's ``image/label`` is ``image_label``."""
    stored: dict[str, Values] = {}
    for name, column in columns.items():
        if stored.setdefault(plain := name.replace("/", "_"), column) is not column:
            raise column.refusal(f"MindRecord would store two columns as {plain!r}. Rename one.")
    return stored


def _field(column: Values) -> _Field:
    dtype = column.values.dtype
    if not re.fullmatch(r"[\w/]+", column.name, re.ASCII):
        raise column.refusal("MindRecord's names have only letters, digits and _. Rename it.")
    if column.is_text:
        if column.rank and not (dtype.kind == "S" and column.counts[0] == 1):
            raise column.refusal("MindRecord stores only single strings")
        return {"type": "bytes" if dtype.kind == "S" else "string"}
    if dtype == np.uint8 and column.rank == 1:
        return {"type": "bytes"}
    kind, inner = _WIDENED.get(dtype.name, dtype.name), column.shapes[0, 1:].tolist()
    if kind not in ("int32", "int64", "float32", "float64") or 0 in inner:
        raise column.refusal("MindRecord has no such type")
    return {"type": kind, "shape": [-1, *inner]} if column.rank else {"type": kind}


def _blobs(column: Values, field: _Field) -> Sequence[bytes | memoryview]:
    from mploader.kernels.records.mindrecord import pack_integers

    shape = field.get("shape", [-1])
    wrong = (
        column.counts != 1 if column.is_text else (column.shapes[:, 1:] != shape[1:]).any(axis=1)
    )
    if wrong.any():
        dtype, row = column.values.dtype, wrong.argmax()
        change = casts.changed(column.name, dtype, column.shapes[row], dtype, shape)
        raise BadRow(row, f"{change}, and only the first size may vary")
    if column.is_text:
        return column.strings()
    if "int" in field["type"]:
        return column.packed_integers(pack_integers)
    return column.row_bytes("u1" if field["type"] == "bytes" else field["type"])


def _scalars(column: Values, field: _Field) -> list[str] | list[float]:
    if column.is_text:
        return [item.decode() for item in column.strings()]
    return column.exactly(field["type"]).tolist()


def _packed(value: str | float) -> bytes:
    """Encode the value as MessagePack."""
    if isinstance(value, str):
        text = value.encode()
        return (
            bytes([0xA0 | len(text)]) if len(text) < 32 else b"\xdb" + len(text).to_bytes(4)
        ) + text
    if isinstance(value, float):
        return struct.pack(">Bd", 0xCB, value)
    return struct.pack("b", value) if -32 <= value < 128 else struct.pack(">Bq", 0xD3, value)
