"""Files with a JSON object on each line, parsed by pyarrow."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from mploader import checks
from mploader.columns.columns import Column, Ragged
from mploader.columns.strings import Strings
from mploader.formats.arrow import Field, arrow, is_list, leaves
from mploader.samplers import Shuffle
from mploader.sources import damage
from mploader.sources.filesets import Patterns, expand
from mploader.sources.tables.base import FileDataset, ParsedSource
from mploader.sources.tables.fields import Choice, by_column, find, folded
from mploader.sources.tables.jsonarrays import json_lines
from mploader.sources.tables.textfiles import Scan, TextFile, check_encoding, line_scan
from mploader.storage.derived import cached_index

if TYPE_CHECKING:
    from pyarrow import DataType, Schema, Table

MAX_DEPTH, MAX_KEYS = 64, 10_000
_MOST_CELLS = 1 << 24  # pyarrow gives every object room for every key
_EXACT_FLOATS = 2**53  # up to here, float64 holds every integer
_LEADING_NULL = re.compile(rb"\s*null")


class _PastLimit(ValueError):
    """The lines are too deep, or have too many keys, to be given to pyarrow."""


def _cells(data: bytes) -> int:
    """Count the objects times their keys. Raise if the lines are too deep or too wide."""
    from mploader.kernels.text.lines import json_extent

    paths = np.empty(MAX_DEPTH + 2, np.uint64)
    seen = np.zeros(2 << min(MAX_KEYS, len(data)).bit_length(), np.uint64)
    depth, objects, keys = json_extent(np.frombuffer(data, np.uint8), paths, seen)
    if depth > MAX_DEPTH:
        raise _PastLimit(f"it is nested more than {MAX_DEPTH} deep")
    if keys > MAX_KEYS:
        raise _PastLimit(f"there are over {MAX_KEYS:,} different keys")
    return int(objects * keys)


def _table(data: Any, count: int, schema: Schema | None = None) -> Table:
    """Parse ``count`` lines, with only the keys in ``schema`` if there is one."""
    pa, library = arrow(), arrow("json")
    if _LEADING_NULL.match(data):  # it crashes pyarrow 25 and earlier
        raise ValueError("it is not a JSON object")
    others = "infer" if schema is None else "ignore"
    table = library.read_json(
        pa.BufferReader(pa.py_buffer(data)),
        library.ReadOptions(use_threads=False, block_size=len(data)),
        library.ParseOptions(explicit_schema=schema, unexpected_field_behavior=others),
    )
    if table.num_rows != count:
        raise ValueError("each line must be one JSON object")
    return table


def _dates_as_text(kind: DataType) -> DataType:
    """Turn dates in a type back into text: JSON has none, but pyarrow guesses them."""
    pa = arrow()
    if is_list(kind):
        return pa.list_(_dates_as_text(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _dates_as_text(field.type)) for field in kind])
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _unified(*schemas: Schema) -> Schema:
    """Merge schemas. Integers beside fractions become floats, and nulls take any type."""
    pa = arrow()
    try:
        whole = pa.unify_schemas(schemas, promote_options="permissive")
    except TypeError as error:
        raise ValueError(str(error)) from None
    hashes = {field.name for schema in schemas for field in schema if field.type == pa.uint64()}
    return pa.schema(
        (f.name, pa.uint64() if f.name in hashes and f.type == pa.int64() else f.type)
        for f in whole
    )


class _Survey:
    """Reads a whole file for the types of the keys that ``names`` need, or of all keys."""

    def __init__(self, file: TextFile, scan: Scan, names: Sequence[str] | None) -> None:
        self.file, self.scan = file, scan
        self.names = None if names is None else sorted(map(folded, names))
        self._faults: list[tuple[int, str]] = []

    def schema(self) -> Schema:
        """The file's schema. Its metadata lists the lines that a tolerant scan left out."""
        pa = arrow()
        kind = f"json-types-2 {self.scan} {self.names}"
        found = cached_index(self.file.plain, kind, self._serialized)
        return pa.ipc.read_schema(pa.py_buffer(found.tobytes()))

    def _serialized(self) -> np.ndarray:
        schema = arrow().schema([])
        for spans in filter(len, self.scan.pieces(self.file)):
            data, sound = self.file.read(spans[0, 0], spans[-1, 1]), spans[:, 0] < spans[:, 1]
            try:
                # pyarrow may crash on a first line such as null.
                if not data.startswith(b"{") or not sound.all():
                    raise ValueError
                schema = _unified(schema, self._types(data, len(spans)))
            except ValueError:
                lines = {
                    a: data[a - spans[0, 0] : b - spans[0, 0]] for a, b in spans[sound].tolist()
                }
                schema = self._line_by_line(schema, lines)
            if sum(1 for field in schema for _ in leaves(field.type, ())) > MAX_KEYS:
                raise self._refusal(spans[0, 0], f"there are over {MAX_KEYS:,} different keys")
        schema = schema.with_metadata({"faults": json.dumps(self._faults)})
        return np.frombuffer(schema.serialize().to_pybytes(), np.uint8)

    def _fault(self, offset: int, cause: str) -> None:
        if not self.scan.tolerant:
            raise ValueError(f"{self.file.where(offset)}: {cause}") from None
        self._faults.append((offset, cause))

    def _refusal(self, offset: int, cause: object) -> ValueError:
        return ValueError(
            f"{self.file.where(offset)}, or a line soon after it: {cause}, which is the limit. "
            "Name the keys to read in columns_list."
        )

    def _wanted(self, key: str) -> bool:
        start = folded(key) + "."
        return self.names is None or any(f"{name}.".startswith(start) for name in self.names)

    def _types(self, data: bytes, count: int) -> Schema:
        if _cells(data) > _MOST_CELLS:
            if count == 1:
                raise _PastLimit(f"its objects times their different keys are over {_MOST_CELLS:,}")
            lines = [line.strip() for line in data.splitlines() if line.strip()]
            halves = lines[: count // 2], lines[count // 2 :]
            if len(lines) != count or not halves[1][0].startswith(b"{"):
                raise ValueError("each line must be one JSON object")
            return _unified(*(self._types(b"\n".join(half), len(half)) for half in halves))
        pa, table, types = arrow(), _table(data, count), []
        for name in filter(self._wanted, table.column_names):
            kind = _dates_as_text((column := table.column(name)).type)
            # pyarrow would round 64-bit hashes to floats.
            large = kind == "double" and (arrow("compute").max(column).as_py() or 0) >= 2**63
            if large and all(type(_loads(x).get(name) or 0) is int for x in data.splitlines()):
                kind = pa.uint64()
            types.append((name, kind))
        return pa.schema(types)

    def _line_by_line(self, schema: Schema, lines: Mapping[int, bytes]) -> Schema:
        """Find the types without the keys that are not wanted, and name a line that is wrong."""
        kept, wanted = {}, functools.cache(self._wanted)
        for offset, line in lines.items():
            try:
                row = _loads(line, parse_constant=lambda _: 0.5)  # NaN is a float like any other
            except (ValueError, RecursionError) as error:
                self._fault(
                    offset,
                    f"{line[:80].decode(errors='replace')!r} is not a JSON object "
                    f"({getattr(error, 'msg', error)}). Each line must be a whole one.",
                )
                continue
            kept[offset] = json.dumps({key: row[key] for key in row if wanted(key)}).encode()
        return self._with(schema, list(kept.items())) if kept else schema

    def _with(self, schema: Schema, lines: Sequence[tuple[int, bytes]]) -> Schema:
        """Add the types of these lines to ``schema``, halving them to find one that is wrong."""
        try:
            return _unified(schema, self._types(b"\n".join(line for _, line in lines), len(lines)))
        except _PastLimit as error:
            raise self._refusal(lines[0][0], error) from None
        except ValueError as error:
            if len(lines) == 1:
                self._fault(
                    lines[0][0],
                    f"{error}. A key must be once in a line and hold one type of value "
                    "throughout. Correct it, or leave it out of columns_list.",
                )
                return schema
        middle = len(lines) // 2
        return self._with(self._with(schema, lines[:middle]), lines[middle:])


def _loads(line: bytes, **options: Any) -> dict[str, Any]:
    row = json.loads(line.decode(), **options) if line.strip() else {}
    if not isinstance(row, dict):
        raise ValueError(f"it is {'null' if row is None else 'a ' + type(row).__name__}")
    return row


@dataclass(frozen=True)
class Layout:
    """The keys to parse, as one file spells them, and the columns to make of them.

    ``floats`` are the places of the columns that are parsed as floats without the user's asking.
    """

    keys: tuple[tuple[str, Any], ...]
    fields: tuple[Field, ...]
    floats: tuple[int, ...]


def _refuse_rounding(field: Field, value: object, path: Sequence[str]) -> None:
    """Raise if ``value`` has an integer at ``path`` that a float does not hold."""
    if isinstance(value, list):
        for item in value:
            _refuse_rounding(field, item, path)
    elif isinstance(value, dict) and path:
        _refuse_rounding(field, value.get(path[0]), path[1:])
    elif isinstance(value, int) and float(value) != value:
        raise ValueError(
            f"{field.name!r} holds {value}, which would be rounded, since its numbers are read as "
            f"float64. Write it as text, or give column_types={{{field.name!r}: 'float64'}}."
        )


class JsonSource(ParsedSource):
    """The rows of JSON Lines files. ``names`` renames the columns that ``choice`` gives."""

    def __init__(
        self, patterns: Patterns, encoding: str, choice: Choice, names: Sequence[str] | None = None
    ) -> None:
        pa, encoding = arrow(), check_encoding(encoding)
        files = [json_lines(file, encoding) for file in expand("dataset_files", patterns)]
        scans = [line_scan(file, True) for file in files]
        asked = choice.columns_list and checks.names("columns_list", choice.columns_list)
        self._faults: list[list[tuple[int, str]]] = []
        whole, spellings = pa.schema([]), []
        for file, scan in zip(files, scans, strict=True):
            with damage.could_be_tolerated():
                own = _Survey(file, scan, asked or None).schema()
            self._faults.append(json.loads(own.metadata[b"faults"]))
            known, here = dict.fromkeys(whole.names), set(own.names)
            others = [key for key in known if key not in here]
            common = [k if k in known else find(k, others, file.path) or k for k in own.names]
            spellings.append(dict(zip(common, own.names, strict=True)))
            try:
                whole = _unified(whole, pa.schema(zip(common, own.types, strict=True)))
            except ValueError as error:
                raise ValueError(f"{file.path} differs from the files before it: {error}") from None
        # The keys that were not asked for, to name them if one that was is not there.
        if asked and not all(any(folded(k) in folded(n) for k in whole.names) for n in asked):
            whole = _Survey(files[0], scans[0], None).schema()
        (fields,) = choice.fields({files[0].path: whole})
        kinds = {path: kind for key in whole for path, kind in leaves(key.type, (key.name,))}
        cast = by_column("column_types", choice.column_types, [field.name for field in fields])
        floats = tuple(
            place
            for place, field in enumerate(fields)
            if kinds[field.path] == "double" and (field.name not in cast or field.dtype.kind != "f")
        )
        layouts = [
            Layout(
                tuple((spelling.get(field.name, field.name), field.type) for field in whole),
                tuple(
                    replace(f, path=(spelling.get(f.path[0], f.path[0]), *f.path[1:]))
                    for f in fields
                ),
                floats,
            )
            for spelling in spellings
        ]
        self.columns = tuple(names or (field.name for field in fields))
        super().__init__(files, scans, layouts)
        del self._faults

    def faults(self, number: int, index: np.ndarray) -> Iterator[tuple[int, str]]:
        yield from super().faults(number, index)
        if causes := dict(self._faults[number]):
            rows = index[:, 0].searchsorted(list(causes))
            yield from zip(rows.tolist(), causes.values(), strict=True)

    def parse(self, records: Strings, layout: Layout) -> list[Column]:
        schema = arrow().schema(layout.keys)
        try:
            table = _table(records.data, len(records), schema)
        except ValueError:
            # Python writes NaN and Infinity, which are not JSON and which pyarrow may refuse.
            if not re.search(rb"NaN|Infinity", records.data.tobytes()):
                raise
            table = arrow().Table.from_pylist(list(map(json.loads, records.tolist())), schema)
        made = [field.column(table) for field in layout.fields]
        for place in layout.floats:
            field, column = layout.fields[place], made[place]
            if field.dtype != np.float64:
                column = replace(field, dtype=np.dtype(np.float64), fill=0.0).column(table)
            values = column.values if isinstance(column, Ragged) else np.asarray(column)
            if (np.abs(values) >= _EXACT_FLOATS).any():
                for line in records.tolist():
                    _refuse_rounding(field, json.loads(line), field.path)
        return made


class JsonlDataset(FileDataset):
    r"""Rows of files with a JSON object on each line, with a column for each key.

    A file may also be one array of objects, or a series of indented objects.

    A list adds an axis, and an inner object gives columns named ``outer.inner``. A column has the
    type that holds every line's value: bool, int64, uint64, float64 or text.

    Args:
        dataset_files: A path, a glob pattern or a list of them. The files are read in sorted order,
            and may be compressed with gzip, Zstandard, xz or bzip2.
        columns_list: The columns to read, in this order and whatever their letter case. By default
            all are read.
        num_samples: The most rows in an epoch, counted after sharding. None or 0 keeps all.
        num_parallel_workers: The pipeline's workers, or 0 to run in this process. The largest
            number in a pipeline wins, and by default ``config`` decides.
        shuffle: ``Shuffle.GLOBAL`` or True shuffles all rows in each epoch, ``Shuffle.FILES`` only
            the order of the files, and False nothing.
        num_shards: The number of ranks that divide the rows into equal shares.
        shard_id: The share that this rank reads, from 0. Give it with ``num_shards``.
        column_types: The dtype to cast to, by column name. Cutting a fraction is an error.
        fill_values: The value for one that is null or absent, by column name. Without it, such a
            value is an error.
        encoding: The encoding of the files. It is never guessed.

    Raises:
        ValueError: If a line is not a JSON object, or a value is missing or does not fit its
            column.

    Example:
        >>> with open("rows.jsonl", "w") as file:
        ...     print('{"ids": [1, 2], "meta": {"stars": 4}}', '{"ids": [3]}', sep="\n", file=file)
        >>> rows = ml.JsonlDataset("rows.jsonl", shuffle=False, fill_values={"meta.stars": -1})
        >>> [(ids.tolist(), int(stars)) for ids, stars in rows]
        [([1, 2], 4), ([3], -1)]
    """

    recognition_rank = 7
    suffixes = (".jsonl", ".ndjson")

    def __init__(
        self,
        dataset_files: Patterns,
        columns_list: checks.Names | None = None,
        num_samples: int | None = None,
        num_parallel_workers: int | None = None,
        shuffle: Shuffle | bool = Shuffle.GLOBAL,
        num_shards: int | None = None,
        shard_id: int | None = None,
        *,
        column_types: Mapping[str, Any] | None = None,
        fill_values: Mapping[str, Any] | None = None,
        encoding: str = "utf-8",
    ) -> None:
        source = JsonSource(
            dataset_files, encoding, Choice(columns_list, column_types, fill_values)
        )
        super().__init__(source, num_samples, num_parallel_workers, shuffle, num_shards, shard_id)
