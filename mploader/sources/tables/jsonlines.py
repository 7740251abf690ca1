"""Files with a JSON object on each line, parsed by pyarrow."""

from __future__ import annotations

import copy
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import DTypeLike

from mploader import checks
from mploader.columns.columns import Column
from mploader.columns.layout import Lists, Numbers
from mploader.columns.strings import Strings
from mploader.formats import containers
from mploader.formats.arrow import Field, arrow, is_list, leaves
from mploader.samplers import Shuffle
from mploader.sources import damage
from mploader.sources.files import PathLike
from mploader.sources.filesets import Patterns, expand
from mploader.sources.streaming import blocks
from mploader.sources.streaming.blocks import Records
from mploader.sources.streaming.source import StreamedTable, is_streamed, read_whole
from mploader.sources.tables.base import FileDataset, ParsedSource
from mploader.sources.tables.fields import (
    Choice,
    find,
    folded,
    integer_names,
    list_dtypes,
    offers_of,
    uneven_names,
)
from mploader.sources.tables.jsonarrays import has_lines, json_lines
from mploader.sources.tables.jsontypes import Survey, as_text, is_mixed, parsed, unified
from mploader.sources.tables.streamed import LineBlocks, lines_of
from mploader.sources.tables.textfiles import check_encoding, line_scan
from mploader.storage.file import File

if TYPE_CHECKING:
    from pyarrow import DataType, Schema, Table

_EXACT_FLOATS = 2**53  # up to here, float64 holds every integer
_HEAD_BYTES = 256 << 10
_FLOAT = np.dtype(np.float64)


@dataclass(frozen=True)
class Layout:
    """The keys to parse, as one file spells them, and the columns to make of them.

    ``floats`` are the numbers in those that are parsed as floats without the user's asking.
    """

    keys: tuple[tuple[str, DataType], ...]
    fields: tuple[Field, ...]
    floats: tuple[Field, ...]
    is_mixed: bool

    @classmethod
    def of(cls, kinds: Mapping[str, DataType], fields: Sequence[Field]) -> Layout:
        used = {field.path[0]: kinds[field.path[0]] for field in fields if field.path}
        doubles = [
            path
            for key, kind in used.items()
            for path, inner in leaves(kind, (key,))
            if inner == "double"
        ]
        floats = {
            Field(".".join(path), path, _FLOAT, optional=True): None
            for field in (fields if doubles else ())
            if field.path and not (field.cast and field.dtype.kind == "f")
            for path in doubles
            if path[: len(field.path)] == field.path
        }
        # pyarrow miscounts the items of a list that has the type null.
        keys = tuple((key, as_text(kind, arrow().types.is_null)) for key, kind in used.items())
        return cls(keys, tuple(fields), tuple(floats), any(map(is_mixed, used.values())))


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


def _with_json(value: object, kind: DataType) -> object:
    """The value, with the JSON of each part that ``kind`` says may be of any kind."""
    if value is None:
        return None
    if kind == arrow().large_string():
        return json.dumps(value)
    if isinstance(value, list) and is_list(kind):
        return [_with_json(item, kind.value_type) for item in value]
    if isinstance(value, dict):
        return {key: _with_json(item, kind[key].type) for key, item in value.items()}
    return value


def _parsed_by_python(records: Strings, layout: Layout) -> Table:
    pa, rows = arrow(), list(map(json.loads, records.tolist()))
    arrays = []
    for key, kind in layout.keys:
        values = [row.get(key) for row in rows]
        if is_mixed(kind):
            values = [_with_json(value, kind) for value in values]
        try:
            arrays.append(pa.array(values, kind))
        except OverflowError as error:
            raise ValueError(f"{key!r} cannot be read as {kind}: {error}") from None
    return pa.Table.from_arrays(arrays, [key for key, _ in layout.keys])


class JsonSource(ParsedSource):
    """The rows of JSON Lines files. ``names`` renames the columns that ``choice`` gives."""

    def __init__(
        self,
        originals: Sequence[File],
        encoding: str,
        choice: Choice,
        names: Sequence[str] | None = None,
    ) -> None:
        pa, encoding = arrow(), check_encoding(encoding)
        files = [json_lines(file, encoding) for file in originals]
        scans = [line_scan(file, True) for file in files]
        asked = choice.columns_list and checks.names("columns_list", choice.columns_list)
        self._faults: list[list[tuple[int, str]]] = []
        whole, spellings = pa.schema([]), []
        for file, scan in zip(files, scans, strict=True):
            with damage.could_be_tolerated():
                own = Survey(file, scan, asked or None).schema()
            self._faults.append(json.loads(own.metadata[b"faults"]))
            known, here = dict.fromkeys(whole.names), set(own.names)
            others = [key for key in known if key not in here]
            common = [k if k in known else find(k, others, file.path) or k for k in own.names]
            spellings.append(dict(zip(common, own.names, strict=True)))
            whole = unified(whole, pa.schema(zip(common, own.types, strict=True)))
        # The keys that were not asked for, to name them if one that was is not there.
        if asked and not all(any(folded(k) in folded(n) for k in whole.names) for n in asked):
            whole = Survey(files[0], scans[0], None).schema()
        whole, where = self._widened(whole, choice), str(files[0].path)
        chosen, (fields,) = replace(choice, holds_json=True).fields(
            {where: offers_of(whole, where)}
        )
        self.columns, self.wholes = tuple(names or chosen), tuple(fields)[len(chosen) :]
        self._fields = dict(zip(self.columns + self.wholes, fields.values(), strict=True))
        self.uneven, self.integers = uneven_names(self._fields), integer_names(self._fields)
        self.lists = list_dtypes(self._fields)
        self._kinds: dict[str, DataType] = dict(zip(whole.names, whole.types, strict=True))
        respelt = [tuple(pair for pair in s.items() if pair[0] != pair[1]) for s in spellings]
        super().__init__(files, scans, respelt)
        self._spellings = self.layouts
        self._lay_out()
        del self._faults

    def _widened(self, schema: Schema, choice: Choice) -> Schema:
        return schema

    def _lay_out(self) -> None:
        self.layouts = []
        for pairs in self._spellings:
            spelling: dict[str, str] = dict(pairs)
            kinds = {spelling.get(key, key): kind for key, kind in self._kinds.items()}
            fields = [
                replace(f, path=(spelling.get(f.path[0], f.path[0]), *f.path[1:])) if f.path else f
                for f in map(self._fields.__getitem__, self.columns)
            ]
            self.layouts.append(Layout.of(kinds, fields))

    def narrowed(self, names: Sequence[str]) -> Self:
        twin = copy.copy(self)
        twin.columns = tuple(names)
        twin._lay_out()
        return twin

    def faults(self, number: int, index: np.ndarray) -> Iterator[tuple[int, str]]:
        yield from super().faults(number, index)
        if causes := dict(self._faults[number]):
            rows = index[:, 0].searchsorted(list(causes))
            yield from zip(rows.tolist(), causes.values(), strict=True)

    def parse(self, records: Strings, layout: Layout) -> list[Column]:
        table = self._table(records, layout)
        for field in layout.floats:
            numbers = field.tree(table)
            while isinstance(numbers, Lists):
                numbers = numbers.items
            if isinstance(numbers, Numbers) and (np.abs(numbers.values) >= _EXACT_FLOATS).any():
                for line in records.tolist():
                    _refuse_rounding(field, json.loads(line), field.path)
        return [field.column(table) for field in layout.fields]

    def _table(self, records: Strings, layout: Layout) -> Table:
        pa = arrow()
        if not layout.keys:  # they are null on every line
            return pa.Table.from_arrays([pa.nulls(len(records))], [""])
        if layout.is_mixed:
            return _parsed_by_python(records, layout)
        try:
            return self._parsed_by_arrow(records, pa.schema(layout.keys))
        except ValueError:
            # Python writes NaN and Infinity, which are not JSON and which pyarrow may refuse.
            if not re.search(rb"NaN|Infinity", records.data.tobytes()):
                raise
            return _parsed_by_python(records, layout)

    def _parsed_by_arrow(self, records: Strings, schema: Schema) -> Table:
        return parsed(records.data, len(records), schema)


class _FirstLines(JsonSource):
    """The first lines of a streamed dataset. They give the keys and types of all the others."""

    def __init__(self, head: File, choice: Choice) -> None:
        super().__init__([head], "utf-8", choice)
        self._takes_all = choice.columns_list is None

    def narrowed(self, names: Sequence[str]) -> Self:
        twin = super().narrowed(names)
        twin._takes_all = False
        return twin

    def _widened(self, schema: Schema, choice: Choice) -> Schema:
        """``column_types`` may tell of keys, and of fractions, that come only later."""
        pa, kinds = arrow(), dict(zip(schema.names, schema.types, strict=True))
        later = {"f": pa.float64(), "i": pa.int64(), "u": pa.int64(), "b": pa.bool_()}
        for name, dtype in (choice.column_types or {}).items():
            key = find(name, kinds, "the first lines") or name
            kind, known = later.get(np.dtype(dtype).kind, pa.string()), kinds.get(key, pa.null())
            is_wider = known == pa.null() or (known, kind) == (pa.int64(), pa.float64())
            if is_wider and "." not in name:
                kinds[key] = kind
        return pa.schema(kinds)

    def _table(self, records: Strings, layout: Layout) -> Table:
        if self._takes_all and layout.is_mixed:
            self._refuse_new({key for line in records.tolist() for key in json.loads(line)})
        return super()._table(records, layout)

    def _parsed_by_arrow(self, records: Strings, schema: Schema) -> Table:
        has_objects = any("struct" in str(kind) for kind in schema.types)
        table = parsed(records.data, len(records), schema, self._takes_all or has_objects)
        self._refuse_new(table.column_names if self._takes_all else ())
        if changed := [f.name for f in schema if table.schema.field(f.name).type != f.type]:
            raise ValueError(f"{changed[0]!r} holds an object with other keys than it had")
        return table

    def _refuse_new(self, keys: Iterable[str]) -> None:
        if new := sorted(set(keys) - self._kinds.keys()):
            raise ValueError(f"it has the new key {new[0]!r}")


def _first_lines(files: Sequence[File]) -> bytes:
    def whole_part(data: bytes) -> bytes:
        return data[: max(map(data.rfind, b"\n\r")) + 1] if has_lines(data) else data

    for file in files:
        content = containers.content(file, piece_bytes=blocks.HEAD_PIECE_BYTES)
        if (head := blocks.head_of(file, content, _HEAD_BYTES, whole_part)).strip():
            return head
    return b""


class JsonBlocks(LineBlocks):
    """JSON lines, read in blocks. ``head`` is the first of them."""

    name, spaces_are_blank = "json-lines-1", True

    def __init__(self, files: Sequence[File], head: bytes, choice: Choice) -> None:
        super().__init__(files)
        kind = f"json {zlib.crc32(head)}"
        self.first_lines = _FirstLines(blocks.head_copy(files[0], kind, lambda: head), choice)
        self.columns = self.first_lines.columns

    def narrowed(self, names: Sequence[str]) -> Self:
        twin = super().narrowed(names)
        twin.first_lines = self.first_lines.narrowed(names)
        return twin

    def _parse(self, records: Records) -> Mapping[str, Column]:
        lines, first_lines = lines_of(records), self.first_lines
        try:
            values = first_lines.parse(lines, first_lines.layouts[0])
        except ValueError as error:
            raise ValueError(
                f"{str(error).rstrip('.')}. A streamed dataset has the keys and types of its first "
                "lines: name others in column_types, or leave them out of columns_list."
            ) from None
        return dict(zip(self.columns, values, strict=True))


class JsonlDataset(FileDataset):
    r"""Rows of files with a JSON object on each line, with a column for each key.

    A file may also be one array of objects, or a series of indented objects.

    A list adds an axis, and an inner object gives columns named ``outer.inner``. Name ``outer`` to
    get it whole, as dicts. A column has the type that holds every line's value: bool, int64,
    uint64, float64 or text, or else each line's own. A null or an absent key is None, or NaN among
    floats.

    Args:
        dataset_files: A path, a glob pattern or a list of them. The files are read in sorted order,
            and may be compressed with gzip, Zstandard, xz or bzip2.
        columns_list: The columns to read, in this order and whatever their letter case. By default
            all are read.
        num_samples: The most rows in an epoch, counted after sharding. None or 0 keeps all.
        num_parallel_workers: The pipeline's workers, or 0 to run in this process. The largest
            number in a pipeline wins, and by default ``config`` decides.
        shuffle: ``Shuffle.GLOBAL`` or True shuffles all rows in each epoch, ``Shuffle.FILES`` only
            the order of the files, and False nothing. ``Shuffle.BLOCKS`` shuffles as at a URL.
        num_shards: The number of ranks that divide the rows into equal shares.
        shard_id: The share that this rank reads, from 0. Give it with ``num_shards``.
        column_types: The dtype to cast to, by column name. Cutting a fraction is an error.
        fill_values: The value for one that is null or absent, by column name.
        encoding: The encoding of the files. It is never guessed.
        index_file: What ``mploader index`` wrote, if that is not beside the files.

    Raises:
        ValueError: If a line is not a JSON object, or a value does not fit its column.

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
        column_types: Mapping[str, DTypeLike] | None = None,
        fill_values: Mapping[str, object] | None = None,
        encoding: str = "utf-8",
        index_file: PathLike | None = None,
    ) -> None:
        files, encoding = (
            expand("dataset_files", dataset_files, fetch=False),
            check_encoding(encoding),
        )
        choice = Choice(columns_list, column_types, fill_values)
        may_stream = encoding == "utf-8" and is_streamed(files, shuffle, index_file)
        source: JsonSource | StreamedTable
        if may_stream and has_lines(head := _first_lines(files)):
            form = JsonBlocks(files, head, choice)
            source = StreamedTable(form, form.first_lines, index_file)
        else:
            read_whole(files, shuffle, index_file, "JSON that is not lines of UTF-8")
            source = JsonSource(files, encoding, choice)
        super().__init__(source, num_samples, num_parallel_workers, shuffle, num_shards, shard_id)
