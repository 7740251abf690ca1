"""Writes Parquet, which is the one format of ``save`` that holds nulls and nesting.

A column's type is known only at the end, since a row may be the first that is not null or has some
key. So rows wait in a file of Arrow tables, each with a schema of its own.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mploader.columns import columns, strings
from mploader.columns.casts import BadRow
from mploader.columns.columns import Column, Ragged, bounds_of
from mploader.columns.dicts import Fields
from mploader.columns.layout import Encoded, Lists, Maps, Node, Numbers, Structs
from mploader.columns.nested import Nested
from mploader.columns.plain import unboxed
from mploader.columns.strings import Strings
from mploader.columns.values import is_untyped
from mploader.formats.arrow import arrow
from mploader.formats.writers import FileWriter

if TYPE_CHECKING:
    from pyarrow import Array, Schema, Table

_GROUP_BYTES = 32 << 20
_CODECS = {None: "snappy", "GZIP": "gzip"}


def _tree(column: Column) -> Node | None:
    """The column's values as a tree, if its form tells their one type."""
    if isinstance(column, Nested):
        return column.tree
    if isinstance(column, Fields):
        trees = {str(k): _tree(columns.materialize(part)) for k, part in column.parts.items()}
        found = {key: tree for key, tree in trees.items() if tree is not None}
        return Structs(found, len(column)) if len(found) == len(trees) else None
    if isinstance(column, np.ndarray) and column.dtype.kind in "biufmM":
        column = Ragged.of_array(column)
    elif isinstance(column, list):
        column = Ragged.of(column) or column
    tree: Node
    if isinstance(column, Strings):
        tree = Encoded(column.pick(slice(None)))
    elif isinstance(column, Ragged) and column.dtype.kind in "biufmM":
        if is_untyped(column.values):
            return None
        tree = Numbers(column.values)
    else:
        return None
    for axis in reversed(range(column.shapes.shape[1])):
        tree = Lists(tree, column.shapes[:, axis].repeat(column.shapes[:, :axis].prod(axis=1)))
    return tree


def _array(node: Node) -> Array:
    pa = arrow()
    mask = None if node.valid is None else pa.array(~node.valid)
    if isinstance(node, Numbers):
        values = node.values.astype(node.values.dtype.newbyteorder("="))
        return pa.array(values, mask=None if node.valid is None else ~node.valid)
    if isinstance(node, Structs) and node.fields:
        fields = map(_array, node.fields.values())
        return pa.StructArray.from_arrays(list(fields), list(node.fields), mask=mask)
    if isinstance(node, Maps) and isinstance(node.items, Structs):
        bounds = pa.array(bounds_of(node.lengths), pa.int32())
        pairs = map(_array, node.items.fields.values())
        return pa.MapArray.from_arrays(bounds, *pairs, mask=mask)
    if isinstance(node, Lists):
        bounds, items = pa.array(bounds_of(node.lengths), pa.int32()), _array(node.items)
        if items.type == pa.uint8() and not items.null_count:  # as bytes are given
            buffers = None, bounds.buffers()[1], items.buffers()[1]
            whole = pa.Array.from_buffers(pa.binary(), len(node), buffers)
            return whole if mask is None else arrow("compute").if_else(mask, None, whole)
        return pa.ListArray.from_arrays(bounds, items, mask=mask)
    kinds = {"text": pa.string(), "bytes": pa.binary()}
    kind = kinds.get(node.encoding) if isinstance(node, Encoded) else None
    return pa.array(node.tolist() if kind else [*map(_plain, node.tolist())], kind)


def _plain(value: object) -> object:
    """A value as pyarrow takes it. Vectors of numbers keep their dtype."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim > 1):
        return [_plain(item) for item in value]
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype.kind not in "biufmM" or is_untyped(value):
        return _plain(value.tolist())
    return value.tobytes() if value.ndim and value.dtype == np.uint8 else value[()]


def _converted(column: Column) -> Array:
    column = columns.materialize(strings.packed_text(column))
    if (tree := _tree(column)) is not None:
        return _array(tree)
    return arrow().array([_plain(unboxed(row)) for row in columns.rows(column)])


class ParquetWriter(FileWriter):
    def __init__(self, paths: Sequence[Path], compression: str | None) -> None:
        if compression not in _CODECS:
            raise ValueError(f"Parquet has no compression_type {compression!r}. Give 'GZIP'.")
        super().__init__(paths, compression)
        self._schemas: dict[str, Schema] = {}

    def add(self, file: int, columns: Mapping[str, Column]) -> None:
        pa = arrow()
        table = pa.table({name: self._checked(name, column) for name, column in columns.items()})
        with open(self._waiting(file), "ab") as out, pa.ipc.new_stream(out, table.schema) as stream:
            stream.write_table(table)

    def _checked(self, name: str, column: Column) -> Array:
        pa = arrow()
        try:
            array = _converted(column)
            schemas = [pa.schema({name: array.type}), self._schemas.get(name, pa.schema([]))]
            self._schemas[name] = pa.unify_schemas(schemas[::-1])
        except (ValueError, TypeError, NotImplementedError, OverflowError) as error:
            count = len(column)
            for row in range(count) if count > 1 else ():
                try:
                    self._checked(name, columns.take(column, slice(row, row + 1)))
                except BadRow as bad:
                    raise BadRow(row, str(bad)) from None
            raise BadRow(0, f"{name!r} has no one type that Parquet holds: {error}") from None
        return array

    def _waiting(self, file: int) -> Path:
        return self.paths[file].with_name(f".waiting-{file}")

    def _tables(self, file: int, schema: Schema) -> Iterator[Table]:
        pa, path = arrow(), self._waiting(file)
        if not path.exists():
            return
        with pa.OSFile(str(path)) as source:
            while source.tell() < source.size():
                table = pa.ipc.open_stream(source).read_all()
                arrays = [
                    held if held.type == field.type else pa.array(held.to_pylist(), field.type)
                    for held, field in zip(table.columns, schema, strict=True)
                ]
                yield pa.Table.from_arrays(arrays, schema=schema)
        path.unlink()

    def finish(self) -> None:
        pa, codec = arrow(), _CODECS[self.compression]
        schema = pa.schema(list(itertools.chain.from_iterable(self._schemas.values())))
        for file, path in enumerate(self.paths):
            with arrow("parquet").ParquetWriter(path, schema, compression=codec) as out:
                group, size = [], 0
                for table in self._tables(file, schema):
                    group.append(table)
                    if (size := size + table.nbytes) >= _GROUP_BYTES:
                        out.write_table(pa.concat_tables(group))
                        group, size = [], 0
                if group:
                    out.write_table(pa.concat_tables(group))
