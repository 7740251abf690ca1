"""Turns the cells of CSV records into columns."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from mploader.columns.columns import Column
from mploader.columns.strings import Strings, frozen
from mploader.formats.arrow import TEXT, Field, arrow, arrow_type
from mploader.sources.tables.dialects import NUMBER, Dialect
from mploader.workers.transport import slots

if TYPE_CHECKING:
    from pyarrow import ChunkedArray, Table


@dataclass(frozen=True)
class Layout:
    """A file's dialect, its number of fields, which is each column, and if spaces start them."""

    dialect: Dialect
    width: int
    places: tuple[int, ...]
    spaced: bool


@dataclass(frozen=True)
class Reading:
    """How cells become values."""

    fields: tuple[Field, ...]
    decimal_point: str
    missing: tuple[str, ...]

    def plain(self, records: Strings, layout: Layout) -> list[Column] | None:
        """What ``parse`` would give, several times sooner, if no cell is out of the ordinary."""
        from mploader.kernels.text import cells

        kinds = _kinds(self, layout)
        if kinds is None or len(records.data) >> 31:
            return None
        # An odd number of cache lines from one field's values to the next keeps them apart there.
        out = slots.empty((layout.width, (len(records) | 15) + 9), np.int64)
        starts, point = np.ascontiguousarray(records.spans[:, 0]), ord(self.decimal_point)
        if not cells.read_plain(
            frozen(records.data),
            starts,
            *layout.dialect.codes,
            point,
            kinds,
            _fills(self, layout),
            out,
        ):
            return None
        columns: list[Column] = []
        for field, place in zip(self.fields, layout.places, strict=True):
            found = out[place, : len(records)]
            if field.dtype == TEXT:
                spans = slots.empty((len(found), 2), np.int64)
                spans[:, 0] = firsts = found >> 32
                spans[:, 1] = firsts + (found & 0xFFFFFFFF)
                columns.append(Strings(records.data, spans))
                continue
            values = slots.empty(found.shape, field.dtype)
            values[:] = found.view(np.float64) if field.dtype.kind == "f" else found
            if field.dtype.kind != "f" and (values != found).any():
                return None
            columns.append(values)
        return columns

    def parse(self, data: np.ndarray, layout: Layout, only: Field | None = None) -> list[Column]:
        """The columns of the records in ``data``, or ``only`` one of them."""
        fields = (only,) if only else self.fields
        if layout.spaced:
            data = np.frombuffer(layout.dialect.unspaced(data.tobytes()), np.uint8)
        try:
            table = self._table(data, layout, fields)
        except ValueError:
            whole = [field.name for field in fields if field.dtype.kind in "iu"]
            if not whole:
                raise
            as_text = tuple(replace(f, dtype=TEXT) if f.name in whole else f for f in fields)
            table = self._table(data, layout, as_text)
            for name in whole:
                place = table.schema.get_field_index(name)
                table = table.set_column(place, name, self._bare_integers(table[name]))
        return [field.column(table) for field in fields]

    def _table(self, data: np.ndarray, layout: Layout, fields: tuple[Field, ...]) -> Table:
        pa, csv = arrow(), arrow("csv")
        names, parsing, converting = _options(self, layout, fields)
        # In one block, so pyarrow has no need to look for the line ends that are outside quotes.
        reading = csv.ReadOptions(use_threads=False, block_size=len(data), column_names=names)
        return csv.read_csv(pa.BufferReader(pa.py_buffer(data)), reading, parsing, converting)

    def _bare_integers(self, cells: ChunkedArray) -> ChunkedArray:
        """Rewrite +1 and 1.0 for pyarrow, but not 1.000, which in some countries is 1000."""
        compute, point = arrow("compute"), re.escape(self.decimal_point)
        missing = compute.is_in(cells, arrow().array(self.missing))
        cells = compute.utf8_trim(compute.if_else(missing, None, cells), " \t")
        return compute.replace_substring_regex(
            cells, rf"^(?:\+|(-))?(\d+)(?:{point}00?)?$", r"\1\2"
        )

    def remedy(self, field: Field, cell: str) -> str:
        if cell in self.missing:
            return "Give fill_empty=True to put the column's default in such cells."
        point = "," if self.decimal_point == "." else "."
        if re.fullmatch(rf"[-+]?\d*{re.escape(point)}\d+([eE][-+]?\d+)?", cell):
            return f"If {point!r} is the decimal mark, give decimal_point={point!r}."
        if re.fullmatch(r"[-+]?\d+", cell):
            return "Give np.int64(0) or 0.0 for it in column_defaults."
        if NUMBER.fullmatch(cell.replace(self.decimal_point, ".")):
            return "Give 0.0 for it in column_defaults to read fractions."
        return (
            f"Give '' for it in column_defaults to read text, or missing_values=[{cell!r:.40}] "
            "and fill_empty=True if it stands for no value."
        )


@functools.lru_cache(16)
def _kinds(reading: Reading, layout: Layout) -> np.ndarray | None:
    """How the kernel is to read each field, or None if it cannot read this file."""
    from mploader.kernels.text import cells

    point, delimiter = reading.decimal_point, layout.dialect.delimiter
    numeric = any(re.search(r"\d", cell) for cell in reading.missing)
    if numeric or layout.spaced or point == delimiter or re.search(r"[-+\w]", point + delimiter):
        return None
    kinds = np.full(layout.width, cells.SKIP)
    for field, place in zip(reading.fields, layout.places, strict=True):
        if field.dtype.kind == "b":
            return None
        floating = cells.FLOAT32 if field.dtype.itemsize == 4 else cells.FLOAT64
        kinds[place] = {"U": cells.TEXT, "f": floating}.get(field.dtype.kind, cells.INTEGER)
    return kinds


@functools.lru_cache(16)
def _fills(reading: Reading, layout: Layout) -> np.ndarray:
    """Say for each field whether an empty cell has a value, and how the kernel writes it."""
    fills = np.zeros((layout.width, 2), np.int64)
    for field, place in zip(reading.fields, layout.places, strict=True):
        if field.dtype.kind in "iuf" and field.fill is not None:
            wide = np.asarray(field.fill, field.dtype).astype(
                "f8" if field.dtype.kind == "f" else "i8"
            )
            fills[place] = 1, wide.view(np.int64)
    return fills


@functools.lru_cache(16)
def _options(
    reading: Reading, layout: Layout, fields: tuple[Field, ...]
) -> tuple[list[str], Any, Any]:
    csv = arrow("csv")
    names = [f"\0{place}" for place in range(layout.width)]
    for field, place in zip(reading.fields, layout.places, strict=True):
        names[place] = field.name
    converting = csv.ConvertOptions(
        column_types={field.name: arrow_type(field.dtype) for field in fields},
        include_columns=[field.name for field in fields],
        null_values=reading.missing,
        decimal_point=reading.decimal_point,
        check_utf8=False,  # the scan has
    )
    dialect = layout.dialect
    parsing = csv.ParseOptions(delimiter=dialect.delimiter, quote_char=dialect.quote or False)
    return names, parsing, converting
