"""The names, dtypes and shapes of a dataset's columns."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from mploader import checks
from mploader.declared import Declared
from mploader.jsonfile import read_json
from mploader.sources.files import PathLike, resolve


@dataclass(frozen=True)
class Field:
    """One column of a schema. ``shape`` may hold one -1, for a size that the data decides."""

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]


class Schema(Declared):
    """Starts empty, or from MindSpore's schema JSON: a file, or its content as a dict."""

    def __init__(self, schema_file: PathLike | Mapping[str, Any] | None = None) -> None:
        self.fields: list[Field] = []
        self.num_rows: int | None = None
        if isinstance(schema_file, Mapping):
            self.from_json(schema_file)
        elif schema_file is not None:
            content = read_json(schema_file := resolve(schema_file))
            try:
                self.from_json(content)
            except (ValueError, TypeError) as error:
                raise ValueError(f"{schema_file} is not a usable schema: {error}") from error

    @classmethod
    def of(cls, given: Any) -> Schema:
        """``given`` if it is a schema, or else the schema that it describes."""
        return given if isinstance(given, Schema) else cls(given)

    def arguments(self) -> dict[str, Any]:
        return {"schema_file": json.loads(self.to_json())}

    def add_column(self, name: str, de_type: DTypeLike, shape: Sequence[int] | None = None) -> None:
        """Without ``shape`` the column is a vector of any length. ``[]`` is a scalar."""
        checks.names("the schema", [*(field.name for field in self.fields), name])
        dtype = checks.dtype(f"the type of column {name!r}", de_type)
        checks.choice(f"the kind of {dtype}, the type of column {name!r},", dtype.kind, "biufSU")
        sizes = [-1] if shape is None else list(shape)
        if [checks.integer(f"a size of column {name!r}", n, -1) for n in sizes].count(-1) > 1:
            raise ValueError(f"the shape of column {name!r} may hold one -1, but it is {sizes}")
        self.fields.append(Field(name, dtype, tuple(sizes)))

    def parse_columns(self, columns: Any) -> None:
        """Replace the columns: a list of objects with a "name", or an object keyed by name."""
        if isinstance(columns, Mapping):
            named = [(name, columns[name]) for name in sorted(columns)]
        elif isinstance(columns, list):
            named = [(isinstance(entry, Mapping) and entry.get("name"), entry) for entry in columns]
        else:
            raise ValueError(f"'columns' must be a list or an object, but it is {columns!r:.60}")
        self.fields = []
        for name, entry in named:
            if not name or not isinstance(entry, Mapping) or "type" not in entry:
                raise ValueError(f"each column needs a name and a 'type', but one is {entry!r:.60}")
            scalar: Any = [] if entry.get("rank") == 0 else None
            self.add_column(name, str(entry["type"]).lower(), entry.get("shape", scalar))

    def from_json(self, json_obj: Mapping[str, Any]) -> None:
        """Take the columns and the number of rows from a parsed schema file."""
        if not isinstance(json_obj, Mapping) or "columns" not in json_obj:
            raise ValueError("a schema must be an object with the key 'columns'")
        self.parse_columns(json_obj["columns"])
        self.num_rows = checks.optional_integer("numRows", json_obj.get("numRows")) or None

    def to_json(self) -> str:
        """The text of a schema file."""
        columns = [
            {
                "name": field.name,
                "type": {"U": "string", "S": "bytes"}.get(field.dtype.kind, field.dtype.name),
                "rank": len(field.shape),
                "shape": list(field.shape),
            }
            for field in self.fields
        ]
        rows = {} if self.num_rows is None else {"numRows": self.num_rows}
        return json.dumps({"columns": columns, **rows}, indent=2)

    def select(self, columns_list: checks.Names | None) -> list[Field]:
        """The fields of these names in this order, or for None all."""
        fields = {field.name: field for field in self.fields}
        return [
            fields[n] for n in checks.columns("columns_list", columns_list or [*fields], [*fields])
        ]
