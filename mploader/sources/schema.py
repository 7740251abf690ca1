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
    """The names, dtypes and shapes of a dataset's columns, as ``TFRecordDataset`` takes them.

    Args:
        schema_file: MindSpore's schema JSON, as a file or as its content in a dict. Without it, the
            schema starts empty.

    Attributes:
        fields: The columns, each with a ``name``, a ``dtype`` and a ``shape``.
        num_rows: The file's ``numRows``, or None.

    Raises:
        ValueError: If the file or the dict is not a usable schema.
        TypeError: If a type in the dict is not a dtype.

    Example:
        >>> schema = ml.Schema({"columns": {"label": {"type": "int32", "shape": []}}})
        >>> schema.add_column("image", "uint8", [28, 28])
        >>> ml.RandomDataset(4, schema).output_shapes()
        [[], [28, 28]]
    """

    def __init__(self, schema_file: PathLike | Mapping[str, object] | None = None) -> None:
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
    def of(cls, given: Schema | PathLike | Mapping[str, object]) -> Schema:
        """Return ``given`` if it is a schema, or else the schema that it describes.

        Args:
            given: A ``Schema``, a schema file, or such a file's content as a dict.
        """
        return given if isinstance(given, Schema) else cls(given)

    def arguments(self) -> dict[str, Any]:
        return {"schema_file": json.loads(self.to_json())}

    def add_column(self, name: str, de_type: DTypeLike, shape: Sequence[int] | None = None) -> None:
        """Add a column after the others.

        Args:
            name: The column's name.
            de_type: Its dtype: a kind of number, bool, "string" for UTF-8 text or "S" for bytes.
            shape: Its shape, which may hold one -1 for a size that the data decides. ``[]`` is a
                scalar, and None is a vector of any length.

        Raises:
            ValueError: If the name is taken, the dtype is of another kind, or -1 occurs twice.

        Example:
            >>> schema = ml.Schema()
            >>> schema.add_column("boxes", "float32", [-1, 4])
            >>> schema.fields
            [Field(name='boxes', dtype=dtype('float32'), shape=(-1, 4))]
        """
        checks.names("the schema", [*(field.name for field in self.fields), name])
        dtype = checks.dtype(f"the type of column {name!r}", de_type)
        checks.choice(f"the kind of {dtype}, the type of column {name!r},", dtype.kind, "biufSU")
        sizes = [-1] if shape is None else list(shape)
        if [checks.integer(f"a size of column {name!r}", n, -1) for n in sizes].count(-1) > 1:
            raise ValueError(f"the shape of column {name!r} may hold one -1, but it is {sizes}")
        self.fields.append(Field(name, dtype, tuple(sizes)))

    def parse_columns(self, columns: object) -> None:
        """Replace the columns with those that a schema file describes.

        Args:
            columns: A list of dicts that each have a "name", or a dict of them by name, which is
                sorted. Each has a "type", and may have a "shape" or a "rank" of 0.

        Raises:
            ValueError: If a column lacks a name or a type.
        """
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
            scalar: list[int] | None = [] if entry.get("rank") == 0 else None
            self.add_column(name, str(entry["type"]).lower(), entry.get("shape", scalar))

    def from_json(self, json_obj: Mapping[str, object]) -> None:
        """Take the columns and the number of rows from a parsed schema file.

        Args:
            json_obj: A dict with the key "columns", and perhaps "numRows".

        Raises:
            ValueError: If it has no "columns", or one of them lacks a name or a type.
        """
        if not isinstance(json_obj, Mapping) or "columns" not in json_obj:
            raise ValueError("a schema must be an object with the key 'columns'")
        self.parse_columns(json_obj["columns"])
        self.num_rows = checks.optional_integer("numRows", json_obj.get("numRows")) or None

    def to_json(self) -> str:
        """Return the text of a schema file that describes these columns."""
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
        """Return some of the fields.

        Args:
            columns_list: Their names, in the order wanted, or None for all.

        Raises:
            ValueError: If a name is not a column's.
        """
        fields = {field.name: field for field in self.fields}
        return [
            fields[n] for n in checks.columns("columns_list", columns_list or [*fields], [*fields])
        ]
