"""Tables of delimited text, indexed by our scan and parsed by pyarrow."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mploader import checks
from mploader.columns.columns import Column
from mploader.columns.strings import Strings
from mploader.formats.arrow import TEXT, Field, arrow
from mploader.samplers import Shuffle
from mploader.sources.filesets import Patterns, expand
from mploader.sources.tables.base import FileDataset, ParsedSource
from mploader.sources.tables.cells import Layout, Reading
from mploader.sources.tables.dialects import NUMBER, Dialect, Opening
from mploader.sources.tables.fields import by_column, require
from mploader.sources.tables.textfiles import FaultyRecord, Scan, TextFile, check_encoding

Defaults = Sequence[object] | Mapping[str, object]
_EMPTY_CELLS = tuple(" " * count for count in range(9))


class CsvSource(ParsedSource):
    faulty = "it has the wrong number of fields or a stray quote, or is not UTF-8 text"

    def __init__(
        self,
        openings: Sequence[Opening],
        scans: Sequence[Scan],
        layouts: Sequence[Layout],
        reading: Reading,
        skip_footer: int | None,
    ) -> None:
        self.reading, self.columns = reading, tuple(field.name for field in reading.fields)
        self._openings, self._skip_footer = openings, skip_footer
        super().__init__([opening.file for opening in openings], scans, layouts)
        self._openings = ()

    def scan(self, number: int) -> np.ndarray:
        try:
            index = super().scan(number)
        except FaultyRecord as fault:
            fields = self._scans[self._scan_of[number]].options[2]
            raise self._openings[number].explain(fault, fields) from None
        if self._skip_footer is None and len(index) > 2 and self._openings:
            self._openings[number].refuse_totals(*index[-1].tolist())
        return index[: max(len(index) - (self._skip_footer or 0), 0)]

    def parse(self, records: Strings, layout: Layout) -> list[Column]:
        return self.reading.plain(records, layout) or self.reading.parse(records.data, layout)

    def explain(self, row: int, layout: Layout, error: ValueError) -> str:
        record = self.records(np.array([row]))
        cells = layout.dialect.split(record.tolist()[0])
        for field, place in zip(self.reading.fields, layout.places, strict=True):
            try:
                self.reading.parse(record.data, layout, field)
            except ValueError:
                found = f"{cells[place]!r:.80}" if cells[place] else "empty"
                remedy = self.reading.remedy(field, cells[place])
                if row in self.bounds and cells[place][:1].isalpha():
                    remedy += " If this line is a header, give header=True, or skip_rows."
                return f"{field.name!r} is {found}, which is no {field.dtype.name}. {remedy}"
        return str(error)


class CSVDataset(FileDataset):
    r"""Rows of CSV files, with a column for each field.

    Args:
        dataset_files: A path, a glob pattern or a list of them. The files are read in sorted order,
            and may be compressed with gzip, Zstandard, xz or bzip2.
        field_delim: The ASCII character between fields. None is a comma.
        column_defaults: A value for each column, as a list or a dict by name, which sets its type:
            an int for int32, a float for float32, or a NumPy scalar for its own dtype. Other
            columns are text.
        column_names: The names of the fields. By default the first line names them.
        num_samples: The most rows in an epoch, counted after sharding. None or 0 keeps all.
        num_parallel_workers: The pipeline's workers, or 0 to run in this process. The largest
            number in a pipeline wins, and by default ``config`` decides.
        shuffle: ``Shuffle.GLOBAL`` or True shuffles all rows in each epoch, ``Shuffle.FILES`` only
            the order of the files, and False nothing.
        num_shards: The number of ranks that divide the rows into equal shares.
        shard_id: The share that this rank reads, from 0. Give it with ``num_shards``.
        columns_list: The columns to read, in this order, whatever the header's letter case and
            spacing. By default all are read.
        encoding: The encoding of the files. It is never guessed.
        skip_rows: The number of lines that come before the header.
        skip_footer: The number of rows that come after the data. Give 0 if a last row that looks
            like totals is data.
        header: Whether there is a header, where that is in doubt.
        quote_char: The character round quoted fields, or None if no field is quoted. In a
            tab-separated file it is an ordinary character if it would join or break whole rows.
        decimal_point: The character before a number's fraction.
        fill_empty: Whether an empty cell of a number column gets the column's default. If not, it
            is an error.
        missing_values: Other texts that count as an empty cell of a number column, such as "NA".
        keep_empty_rows: Whether rows whose cells are all empty are kept. By default they are only
            in files of text without a header.

    Raises:
        ValueError: If a file cannot be read, or its reading is in doubt. The error names the line
            and the argument that settles it.

    Example:
        >>> with open("reviews.csv", "w") as file:
        ...     print("text,stars", '"Slow, but good.",4', "Good!,5", sep="\n", file=file)
        >>> rows = ml.CSVDataset("reviews.csv", column_defaults={"stars": 0}, shuffle=False)
        >>> [(str(review), stars.item()) for review, stars in rows]
        [('Slow, but good.', 4), ('Good!', 5)]
    """

    recognition_rank = 8  # a folder that also has JSON Lines is read as those
    suffixes = (".csv", ".tsv")

    def __init__(
        self,
        dataset_files: Patterns,
        field_delim: str | None = ",",
        column_defaults: Defaults | None = None,
        column_names: checks.Names | None = None,
        num_samples: int | None = None,
        num_parallel_workers: int | None = None,
        shuffle: Shuffle | bool = Shuffle.GLOBAL,
        num_shards: int | None = None,
        shard_id: int | None = None,
        *,
        columns_list: checks.Names | None = None,
        encoding: str = "utf-8",
        skip_rows: int = 0,
        skip_footer: int | None = None,
        header: bool | None = None,
        quote_char: str | None = '"',
        decimal_point: str = ".",
        fill_empty: bool = False,
        missing_values: Sequence[str] | None = None,
        keep_empty_rows: bool | None = None,
    ) -> None:
        arrow("csv")
        quote = None if quote_char is None else _character("quote_char", quote_char)
        field_delim = "," if field_delim is None else field_delim
        dialect = Dialect(_character("field_delim", field_delim), quote)
        if field_delim == quote:
            raise ValueError(f"field_delim and quote_char must differ, but both are {quote!r}")
        given = checks.names("column_names", column_names) if column_names else None
        if header is not None and not checks.flag("header", header) and not given:
            raise ValueError("header=False needs column_names")
        encoding, skip_rows = check_encoding(encoding), checks.integer("skip_rows", skip_rows)
        files = [TextFile.of(file, encoding) for file in expand("dataset_files", dataset_files)]
        openings = [Opening(file, dialect, skip_rows, len(given or ())) for file in files]
        heads = [_head(opening, given, header, column_defaults) for opening in openings]
        if not (named := given or next((tuple(filter(None, n)) for n, _ in heads if n), None)):
            raise ValueError(f"{files[0].path} is empty, so it has no header. Give column_names.")
        chosen = named if columns_list is None else checks.names("columns_list", columns_list)
        fields = _fields(
            named, chosen, column_defaults, checks.flag("fill_empty", fill_empty), files[0]
        )
        all_text = all(field.dtype == TEXT for field in fields)
        if keep_empty_rows is not None:
            checks.flag("keep_empty_rows", keep_empty_rows)
        scans, layouts = [], []
        for opening, (names, has_header) in zip(openings, heads, strict=True):
            names = names or list(named)
            known = {name: place for place, name in enumerate(names) if name}
            places = [known[require(name, known, opening.file.path)] for name in chosen]
            if columns_list is None and len(known) > len(chosen):
                raise ValueError(
                    f"{opening.where} has the columns {list(known)}, but {files[0].path} has "
                    f"{list(named)}. Choose among them with columns_list."
                )
            if len(set(places)) < len(places):
                raise ValueError(f"columns_list names a column twice: {list(chosen)}")
            keep = all_text and not has_header if keep_empty_rows is None else keep_empty_rows
            start = opening.spans[0][1] if has_header else opening.start
            spaced = has_header and opening.is_spaced()
            scans.append(opening.dialect.scan(start, len(names), bool(keep), spaced))
            layouts.append(Layout(opening.dialect, len(names), tuple(places), spaced))
        missing = checks.names("missing_values", missing_values) if missing_values else ()
        point = _character("decimal_point", decimal_point)
        reading = Reading(fields, point, (*_EMPTY_CELLS, *missing))
        footer = checks.optional_integer("skip_footer", skip_footer)
        source = CsvSource(openings, scans, layouts, reading, footer)
        super().__init__(source, num_samples, num_parallel_workers, shuffle, num_shards, shard_id)

    def arguments(self) -> dict[str, Any]:
        """Return the arguments, with NumPy scalars as arrays, which are saved with their dtype."""

        def kept(default: object) -> object:
            return np.asarray(default) if isinstance(default, np.generic) else default

        arguments = super().arguments()
        if isinstance(defaults := arguments["column_defaults"], Mapping):
            arguments["column_defaults"] = {name: kept(value) for name, value in defaults.items()}
        elif defaults is not None:
            arguments["column_defaults"] = list(map(kept, defaults))
        return arguments

    @classmethod
    def from_path(cls, path: Path) -> CSVDataset | None:
        if not (files := cls.files_at(path)):
            return None
        return cls(files, "\t" if ".tsv" in files[0].name.lower() else ",")


def _character(name: str, value: object) -> str:
    if not isinstance(value, str) or len(value) != 1 or not value.isascii() or value in "\r\n\0":
        raise ValueError(f"{name} must be one ASCII character and no line end, but it is {value!r}")
    return value


def _head(
    opening: Opening, given: tuple[str, ...] | None, header: bool | None, defaults: Defaults | None
) -> tuple[list[str], bool]:
    """The name of each field of a file, and whether its first record is a header."""
    if not opening.rows:
        return [], False
    if not given:
        return opening.header(bool(header)), True
    is_numbers = all(map(NUMBER.fullmatch, opening.rows[0]))
    if (not is_numbers if header is None else header) and opening.spells(given):
        # A lone line of text that happens to equal the names is the file's data.
        values = defaults.values() if isinstance(defaults, Mapping) else defaults or ()
        if header or len(opening.rows) > 1 or not all(isinstance(value, str) for value in values):
            return [require(cell, given, "column_names") for cell in opening.rows[0]], True
    return list(given), bool(header)


def _fields(
    names: Sequence[str],
    chosen: Sequence[str],
    defaults: Defaults | None,
    fill: bool,
    file: TextFile,
) -> tuple[Field, ...]:
    """A list of ``defaults`` follows the ``chosen`` columns."""
    known = dict.fromkeys(names)
    for name in chosen:
        require(name, known, file.path)
    if isinstance(defaults, list | tuple):
        if len(defaults) > len(chosen):
            raise ValueError(
                f"column_defaults has {len(defaults)} values for the columns {list(chosen)} of "
                f"{file.path}. Check field_delim, and skip_rows if a title is above the header."
            )
        defaults = dict(zip(chosen, defaults, strict=False))
    values = by_column("column_defaults", defaults, chosen)  # type: ignore[arg-type]
    return tuple(_field(name, values.get(name, ""), fill) for name in chosen)


def _field(name: str, default: object, fill: bool) -> Field:
    if isinstance(default, str):
        return Field(name, (name,), TEXT)
    plain: dict[type, type[np.number]] = {int: np.int32, float: np.float32}
    value = np.asarray(default, plain.get(type(default)))
    if value.ndim or value.dtype.kind not in "biuf" or value.dtype == np.float16:
        raise TypeError(
            f"column_defaults must hold strings and numbers, but for {name!r} it has {default!r}"
        )
    return Field(name, (name,), value.dtype, value.item() if fill else None)
