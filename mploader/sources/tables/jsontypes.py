"""Finds the Arrow type that holds each key's values on every line of a JSON Lines file.

Where they are of several kinds, such as text and lists, the type is ``large_string``, which pyarrow
never chooses itself. It stands for the JSON of each value.
"""

from __future__ import annotations

import functools
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mploader.formats.arrow import arrow, is_list, leaves
from mploader.sources.tables.fields import folded
from mploader.sources.tables.textfiles import Scan, TextFile
from mploader.storage.derived import cached_index

if TYPE_CHECKING:
    from pyarrow import DataType, Schema, Table

MAX_DEPTH, MAX_KEYS = 64, 10_000
_MOST_CELLS = 1 << 24  # pyarrow gives every object room for every key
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


def parsed(
    data: Any, count: int, schema: Schema | None = None, finds_others: bool = False
) -> Table:
    """Parse ``count`` lines, for the keys in ``schema``, or for all that it ``finds_others``."""
    pa, library = arrow(), arrow("json")
    if _LEADING_NULL.match(data):  # it crashes pyarrow 25 and earlier
        raise ValueError("it is not a JSON object")
    others = "infer" if schema is None or finds_others else "ignore"
    table = library.read_json(
        pa.BufferReader(pa.py_buffer(data)),
        library.ReadOptions(use_threads=False, block_size=len(data)),
        library.ParseOptions(explicit_schema=schema, unexpected_field_behavior=others),
    )
    if table.num_rows != count:
        raise ValueError("each line must be one JSON object")
    return table


def as_text(kind: DataType, is_replaced: Callable[[DataType], bool]) -> DataType:
    """The type with text in the place of some of the types inside it."""
    pa = arrow()
    if is_list(kind):
        return pa.list_(as_text(kind.value_type, is_replaced))
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, as_text(field.type, is_replaced)) for field in kind])
    return pa.string() if is_replaced(kind) else kind


def is_mixed(kind: DataType) -> bool:
    """Whether values of several kinds are anywhere inside it."""
    return any(inner == arrow().large_string() for _, inner in leaves(kind, ()))


def unified(first: Schema, second: Schema) -> Schema:
    """Merge schemas. Integers beside fractions become floats, and nulls take any type."""
    pa = arrow()
    return pa.schema(list(_merged(pa.struct(list(first)), pa.struct(list(second)))))


def _merged(first: DataType, second: DataType) -> DataType:
    pa = arrow()
    if first == second or second == pa.null():
        return first
    if first == pa.null():
        return second
    if is_list(first) and is_list(second):
        return pa.list_(_merged(first.value_type, second.value_type))
    if pa.types.is_struct(first) and pa.types.is_struct(second):
        kinds = {field.name: field.type for field in first}
        for field in second:
            kinds[field.name] = _merged(kinds.get(field.name, pa.null()), field.type)
        return pa.struct(kinds)
    numbers = [pa.int64(), pa.uint64(), pa.float64()]
    if first in numbers and second in numbers:
        return max(first, second, key=numbers.index)
    return pa.large_string()


def _type_of(values: list[Any]) -> DataType:
    """The type of values that Python has parsed, since pyarrow refuses those of several kinds."""
    pa, values = arrow(), [value for value in values if value is not None]
    kinds = frozenset(map(type, values))
    if kinds == {list}:
        return pa.list_(_type_of(list(itertools.chain.from_iterable(values))))
    if kinds == {dict}:
        by_key: defaultdict[str, list[Any]] = defaultdict(list)
        for key, item in itertools.chain.from_iterable(map(dict.items, values)):
            by_key[key].append(item)
        return pa.struct([(key, _type_of(items)) for key, items in by_key.items()])
    if kinds == {int} and -(2**63) <= min(values) <= max(values) < 2**63:
        return pa.int64()
    if kinds == {int} and 0 <= min(values) <= max(values) < 2**64:
        return pa.uint64()
    if kinds <= {int, float}:
        return pa.float64() if kinds else pa.null()
    return pa.string() if kinds == {str} else pa.bool_() if kinds == {bool} else pa.large_string()


class Survey:
    """Reads a whole file for the types of the keys that ``names`` need, or of all keys."""

    def __init__(self, file: TextFile, scan: Scan, names: Sequence[str] | None) -> None:
        self.file, self.scan = file, scan
        self.names = None if names is None else sorted(map(folded, names))
        self._faults: list[tuple[int, str]] = []

    def schema(self) -> Schema:
        """The file's schema. Its metadata lists the lines that a tolerant scan left out."""
        pa = arrow()
        kind = f"json-types-3 {self.scan} {self.names}"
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
                schema = unified(schema, self._types(data, len(spans)))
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
            return unified(*(self._types(b"\n".join(half), len(half)) for half in halves))
        pa, table, types = arrow(), parsed(data, count), []
        for name in filter(self._wanted, table.column_names):
            # JSON has no dates, but pyarrow guesses them.
            kind = as_text((column := table.column(name)).type, pa.types.is_timestamp)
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
            return unified(schema, self._types_of_sound([line for _, line in lines]))
        except _PastLimit as error:
            raise self._refusal(lines[0][0], error) from None
        except ValueError as error:
            if len(lines) == 1:
                self._fault(lines[0][0], f"{error}. Correct it, or leave it out of columns_list.")
                return schema
        middle = len(lines) // 2
        return self._with(self._with(schema, lines[:middle]), lines[middle:])

    def _types_of_sound(self, lines: Sequence[bytes]) -> Schema:
        """The types of lines that are known to be JSON objects."""
        try:
            return self._types(b"\n".join(lines), len(lines))
        except ValueError as error:
            if "changed from" not in str(error):
                raise
        return arrow().schema(list(_type_of(list(map(json.loads, lines)))))


def _loads(line: bytes, **options: Any) -> dict[str, Any]:
    row = json.loads(line.decode(), **options) if line.strip() else {}
    if not isinstance(row, dict):
        raise ValueError(f"it is {'null' if row is None else 'a ' + type(row).__name__}")
    return row
