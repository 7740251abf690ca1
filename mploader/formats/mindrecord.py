"""A MindRecord shard: its header, and where its rows are. The ``.db`` beside it is not needed."""

from __future__ import annotations

import functools
import json
import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from mploader.formats.channels import Decoder, Feature

INDEX_KIND = "mindrecord-1"
BLOB, RAW = 0, 2  # where each span is among a row's four index entries
_LARGEST_HEADER = 128 << 20
_NUMBERS = ("int32", "int64", "float32", "float64")
_BYTE, _INT64, _FLOAT64 = map(np.dtype, ("uint8", "int64", "float64"))


@dataclass(frozen=True)
class Group:
    """Rows, and the spans of the file that their blob parts and their raw parts lie in."""

    rows: int
    blob: tuple[int, int]
    raw: tuple[int, int]


@dataclass(frozen=True)
class Header:
    shards: tuple[str, ...]
    blobs: tuple[Feature, ...]  # in the order stored
    scalars: tuple[Feature, ...]
    groups: tuple[Group, ...]

    @property
    def rows(self) -> int:
        return sum(group.rows for group in self.groups)


def looks_like_shard(path: str | os.PathLike[str]) -> bool:
    with open(path, "rb") as file:
        head = file.read(9)
    return head[8:] == b"{" and int.from_bytes(head[:8], "little") < _LARGEST_HEADER


def read_header(path: str) -> Header:
    if not looks_like_shard(path):
        raise ValueError(f"{path} is not a MindRecord file, or is encrypted: it has no header")
    with open(path, "rb") as file:
        text = file.read(int.from_bytes(file.read(8), "little"))
        size = os.fstat(file.fileno()).st_size
    try:
        header = _parse(json.loads(text))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"the header of {path} is damaged or cut short: {cause}") from None
    first = 0
    for group in header.groups:
        if (end := max(group.blob[1], group.raw[1])) > size:
            raise ValueError(
                f"{path} is cut short: it has {size:,} bytes, but records {first} to "
                f"{first + group.rows - 1} end at byte {end:,}"
            )
        first += group.rows
    if 8 * first > size:
        raise ValueError(f"the header of {path} is damaged: it claims {first:,} records")
    return header


def _whole(value: object) -> int:
    if type(value) is not int or value < 0:
        raise ValueError(f"{value!r:.40} is where a count belongs")
    return value


def _parse(header: dict[str, Any]) -> Header:
    if header["version"] not in ("2.0", "3.0"):
        raise ValueError(f"its version is {header['version']!r:.20}, and we read 2.0 and 3.0")
    (schema,) = header["schema"]
    fields, blob_names = schema["schema"], schema["blob_fields"] or []
    packs = header["version"] == "3.0"
    blobs = [_blob(name, n, fields[name], packs) for n, name in enumerate(blob_names)]
    raw_names = sorted(set(fields) - set(blob_names))
    scalars = [_scalar(name, n, fields[name]["type"]) for n, name in enumerate(raw_names)]

    blob_spans, raw_spans = [], {}
    for page in header["page"] or []:
        start = _whole(header["header_size"]) + _whole(page["page_id"]) * _whole(
            header["page_size"]
        )
        stop = start + _whole(page["page_size"])
        if page["page_type"] == "BLOB_DATA":
            first, last = _whole(page["start_row_id"]), _whole(page["end_row_id"])
            blob_spans.append((first, last, page["page_type_id"], (start, stop)))
        elif page["page_type"] == "RAW_DATA":
            places = sorted((start + _whole(g["offset"]), g["id"]) for g in page["row_group_ids"])
            for (at, group), (end, _) in zip(places, [*places[1:], (stop, 0)], strict=True):
                raw_spans[group] = min(at, stop), min(end, stop)
        else:
            raise ValueError(f"a page has the type {page['page_type']!r:.40}")
    groups, rows = [], 0
    for first, last, group, span in sorted(blob_spans):
        if first != rows or last < first:
            raise ValueError(f"a page holds records {first} to {last}, where {rows} comes next")
        if last > first:
            groups.append(Group(last - first, span, raw_spans[group]))
        rows = last
    shards = tuple(map(os.path.basename, header["shard_addresses"]))
    return Header(shards, tuple(blobs), tuple(scalars), tuple(groups))


def _number(name: str, kind: str) -> np.dtype:
    if kind not in _NUMBERS:
        raise ValueError(f"the field {name!r} has the type {kind!r:.40}")
    return np.dtype(kind)


def _blob(name: str, number: int, field: dict[str, Any], packs: bool) -> Feature:
    if field["type"] == "bytes":
        return Feature(name, number, "bytes", _BYTE, _BYTE, (-1,))
    dtype = _number(name, field["type"])
    shape = tuple(-1 if size == -1 else _whole(size) for size in field["shape"])
    if shape.count(-1) > 1 or abs(np.prod(shape, dtype=object)) >> 40:
        raise ValueError(f"the field {name!r} has the shape {list(shape)}")
    if packs and dtype.kind == "i":
        return Feature(name, number, "integers", None, dtype, shape)
    return Feature(name, number, "bytes", dtype, dtype, shape)


def _scalar(name: str, number: int, kind: str) -> Feature:
    if kind == "string":
        return Feature(name, number, "bytes", _BYTE, np.dtype(str), ())
    if (dtype := _number(name, kind)).kind == "i":
        return Feature(name, number, "integers", _INT64, dtype, ())
    return Feature(name, number, "floats", _FLOAT64, dtype, ())


def scan(path: str, header: Header, data: np.ndarray, tolerant: bool = False) -> np.ndarray:
    """The index: for each row, the span of its ``BLOB`` part and of its ``RAW`` part.

    With no checksums, a page whose lengths do not add up casts doubt on all its rows. If
    ``tolerant``, their spans are empty.
    """
    from mploader.kernels.records import mindrecord

    index, first = np.zeros((header.rows, 4), np.int64), 0
    for group in header.groups:
        spans = np.empty((group.rows, 2), np.int64)
        for at, (start, stop) in ((BLOB, group.blob), (RAW, group.raw)):
            found = mindrecord.scan(data.ctypes.data, start, min(stop, len(data)), spans)
            if found < group.rows or (at == BLOB and spans[-1, 1] != stop):
                if tolerant:
                    index[first : first + group.rows] = 0
                    break
                raise ValueError(
                    f"{path}, record {first + min(found, group.rows - 1)}: the rows' lengths do "
                    f"not add up to their page at byte {start:,}, so the file is damaged"
                )
            index[first : first + group.rows, at : at + 2] = spans
        first += group.rows
    return index


def decoders(header: Header) -> tuple[Decoder, Decoder]:
    """The decoder of a row's blob part, and that of its raw part."""
    from mploader.kernels.records import channels, mindrecord

    names = channels.name_table([field.name.encode() for field in header.scalars])
    spans, places = np.empty((len(header.blobs), 2), "i8"), np.empty(len(header.scalars), "i8")
    return (
        Decoder(functools.partial(mindrecord.parse_blobs, spans), "a row of this schema"),
        Decoder(
            functools.partial(mindrecord.parse_scalars, *names, places), "a row of this schema"
        ),
    )
