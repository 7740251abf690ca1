"""Reads the first lines of a CSV file, and refuses a reading that is in doubt."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mploader.formats import containers
from mploader.sources import damage
from mploader.sources.tables.fields import folded
from mploader.sources.tables.textfiles import FaultyRecord, Scan, TextFile
from mploader.storage.derived import cached_index

MAX_COLUMNS = 100_000
_SAMPLE_RECORDS = 20
_USUAL_DELIMITERS = ",;\t|"
_TOTAL, _AMOUNT = re.compile(r"(?i)((grand )?totals?|sum):?"), re.compile(r"[-+\d., ]+")
NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?")


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quote: str | None

    @property
    def codes(self) -> tuple[int, int]:
        """The delimiter and the quote, as kernels take them."""
        return ord(self.delimiter), ord(self.quote) if self.quote else -1

    def scan(
        self, start: int, fields: int = 0, keep_empty: bool = False, spaced: bool = False
    ) -> Scan:
        return Scan("scan_csv", (*self.codes, fields, keep_empty, spaced), start)

    def unspaced(self, data: bytes) -> bytes:
        """Records that each follow a line feed, without the spaces that start their fields."""
        d, q = re.escape(self.delimiter), re.escape(self.quote or "")
        quoted = rf"{q}(?:[^{q}]++|{q}{q})*+{q}" if q else ""
        return re.sub(rf"([{d}\n]) *({quoted}|)".encode(), rb"\1\2", data)

    def split(self, record: str, delimiter: str | None = None) -> list[str]:
        """One record's cells without their outer spaces, for headers and for messages."""
        delimiter = delimiter or self.delimiter
        if not self.quote:
            return [cell.strip() for cell in record.split(delimiter)]
        d, q = re.escape(delimiter), re.escape(self.quote)
        cell = rf"{d}(?:(?:(?!{d}) )*{q}((?:[^{q}]++|{q}{q})*+){q} *(?={d}|\Z)|([^{d}]*))"
        found = re.findall(cell, delimiter + record)
        return [
            (quoted.replace(self.quote * 2, self.quote) or bare).strip() for quoted, bare in found
        ]


class Opening:
    """The first records of a file, after ``skip_rows`` lines.

    ``named`` is the number of names that the user gave. If it is 0, the first record is a header.
    """

    def __init__(self, file: TextFile, dialect: Dialect, skip_rows: int, named: int) -> None:
        self.file, self.dialect = file, dialect
        self.start = file.first_byte()
        self.start += sum(map(len, self._lines(self.start, skip_rows)))
        first = b"".join(self._lines(self.start, 1))
        if first.rstrip(b"\r\n") == f"sep={dialect.delimiter}".encode():  # a note for Excel
            self.start += len(first)
        if dialect.delimiter == "\t" and dialect.quote and self._has_bare_quotes(named):
            self.dialect = dialect = Dialect("\t", None)
        self.spans: list[list[int]] = []
        spaced = not named and f"{dialect.delimiter} ".encode() in first
        try:
            for spans in dialect.scan(self.start, spaced=spaced).pieces(file, 16 << 10):
                self.spans += spans[: _SAMPLE_RECORDS - len(self.spans)].tolist()
                if len(self.spans) == _SAMPLE_RECORDS:
                    break
        except FaultyRecord as fault:
            raise self.explain(fault, 0) from None
        if self.spans and self.spans[0][0] == self.spans[0][1] and not named:
            raise ValueError(f"{self.where}, the header, has a stray quote or is not UTF-8 text")
        self.spans = [span for span in self.spans if span[0] < span[1]]  # the others are damaged
        self.records = [file.read(*span).decode() for span in self.spans]
        for record in self.records[:1]:
            unquoted = record.split(dialect.quote)[::2] if dialect.quote else [record]
            if sum(part.count(dialect.delimiter) for part in unquoted) >= MAX_COLUMNS:
                raise ValueError(f"{self.where} has over {MAX_COLUMNS:,} columns, the limit")
        self.rows = [dialect.split(record) for record in self.records]

    def _has_bare_quotes(self, named: int) -> bool:
        """Whether this tab-separated file has sounder rows, or more, if nothing is quoted.

        Most programs that write such files never quote. One that does quote has no use for a
        field of several lines, each with a whole row's tabs.
        """
        quoted, bare = self.dialect, Dialect("\t", None)
        first = next(filter(bytes.strip, self._lines(self.start, _SAMPLE_RECORDS)), b"")
        mark = str(quoted.quote).encode()
        if not named and first.startswith(mark):  # a header has no stray quotes
            return False

        def badness(dialect: Dialect) -> tuple[float, int]:
            scan = dialect.scan(self.start, named or first.count(b"\t") + 1)
            faulty = rows = 0
            try:
                for spans in replace(scan, tolerant=True).pieces(self.file):
                    faulty, rows = (
                        faulty + int((spans[:, 0] == spans[:, 1]).sum()),
                        rows + len(spans),
                    )
            except ValueError:  # a record without an end
                return math.inf, 0
            return faulty, -rows

        def decide() -> np.ndarray:
            has_marks = any(mark in piece for piece in containers.content(self.file.plain))
            return np.array([has_marks and badness(bare) < badness(quoted)])

        kind = f"bare-quotes-1 {quoted} {self.start} {named}"
        return bool(cached_index(self.file.plain, kind, decide)[0])

    def _lines(self, start: int, count: int) -> list[bytes]:
        with open(self.file.plain.path, encoding="latin-1", newline="") as stream:
            stream.seek(start)  # one byte a character, so its positions are those of the file
            lines = (stream.readline(1 << 24) for _ in range(count))
            return [line.encode("latin-1") for line in itertools.takewhile(bool, lines)]

    @property
    def where(self) -> str:
        return self.file.where(self.spans[0][0])

    def spells(self, names: Sequence[str]) -> bool:
        """Whether the first record is these names, in any order."""
        return sorted(map(folded, self.rows[0])) == sorted(map(folded, names))

    def is_spaced(self) -> bool:
        """Whether the header and the first rows have a space after every delimiter."""
        delimiter = self.dialect.delimiter
        gaps = zip(self.records, self.rows, strict=True)
        spaced = (1 < len(row) <= record.count(f"{delimiter} ") + 1 for record, row in gaps)
        return delimiter != " " and all(spaced)

    def header(self, stated: bool) -> list[str]:
        """The first record as names. One that is empty heads a column that is empty too."""
        names = self.rows[0].copy()
        if other := self._other_delimiter(self.records, stated or self.dialect.delimiter != ","):
            raise ValueError(
                f"{self.where}: the fields seem to be separated by {other!r}, not "
                f"{self.dialect.delimiter!r}. Give field_delim={other!r}; or, if they are not, "
                "header=True and column_names."
            )
        most_fit = 2 * sum(len(row) == len(names) for row in self.rows) > len(self.rows)
        for (start, _), record, row in zip(self.spans, self.records, self.rows, strict=True):
            if len(row) != len(names) and not (most_fit and damage.is_tolerated()):
                raise self._miscounted(start, record, len(names))
        if not names[0] and all(names[1:]):
            names[0] = "index"  # as pandas writes it
        for place, name in enumerate(names):
            if not name and any("".join(row[place : place + 1]) for row in self.rows):
                raise ValueError(
                    f"{self.where}: column {place + 1} has no name. {self.advice()}"
                    "For a file without a header, give column_names."
                )
        if twice := [name for name, count in Counter(filter(None, names)).items() if count > 1]:
            raise ValueError(
                f"{self.where}: the header has {twice[0]!r} twice. Give column_names, and "
                "header=True if this line is not data."
            )
        if not stated and self._looks_like_data(names):
            raise ValueError(
                f"{self.where}: {self.records[0]!r:.80} looks like data and not like a header. "
                "Give column_names; or, if it is the header, header=True."
            )
        return names

    def refuse_totals(self, start: int, stop: int) -> None:
        """Raise if the file's last record is a row of totals that a spreadsheet added."""
        cells = self.dialect.split(self.file.read(start, stop).decode(errors="replace"))
        label, *others = [cell for cell in cells if cell] or [""]
        if _TOTAL.fullmatch(label) and others and all(map(_AMOUNT.fullmatch, others)):
            raise ValueError(
                f"{self.file.where(start)} looks like a row of totals. Give skip_footer=1 to leave "
                "it out; or, if it is data, skip_footer=0."
            )

    @staticmethod
    def _looks_like_data(names: list[str]) -> bool:
        numbers = [float(name) for name in names if NUMBER.fullmatch(name)]
        fractions = sum(not number.is_integer() for number in numbers)
        return len(numbers) == len(names) or 2 * fractions >= len(names)

    def _other_delimiter(self, records: Sequence[str], sure: bool) -> str | None:
        """A delimiter that splits what ours leaves whole or, unless ``sure``, does as well."""
        ours = {len(self.dialect.split(record)) for record in records}
        for other in _USUAL_DELIMITERS.replace(self.dialect.delimiter, ""):
            counts = [len(self.dialect.split(record, other)) for record in records]
            if counts[0] > 1 and ours == {1}:
                return other
            even = min(counts) == max(counts) > 1
            if even and not sure and (len(ours) > 1 or counts[0] >= max(ours)):
                return other
        return None

    def advice(self) -> str:
        """The arguments that would make the first lines a table, if there are such."""
        lines = [line.decode(errors="replace") for line in self._lines(0, 2 * _SAMPLE_RECORDS)]
        best, advice = (0, 1), ""
        for delimiter in dict.fromkeys(self.dialect.delimiter + _USUAL_DELIMITERS):
            rows = [self.dialect.split(line.rstrip("\r\n"), delimiter) for line in lines]
            widths = Counter(len(row) for row in reversed(rows) if len(row) > 1)
            for width, count in widths.most_common(1):
                full = (n for n, row in enumerate(rows) if len(row) == width and all(row[1:]))
                if (count, width) > best:
                    best, advice, above = (count, width), "", next(full, 0)
                    if delimiter != self.dialect.delimiter:
                        advice += f"If fields are separated by {delimiter!r}, give "
                        advice += f"field_delim={delimiter!r}. "
                    if any(map(any, rows[:above])) and above >= self.file.line_at(self.start):
                        advice += f"If a title is above line {above + 1}, give skip_rows={above}. "
        return advice

    def explain(self, fault: FaultyRecord, fields: int) -> ValueError:
        from mploader.kernels.text import lines

        code, offset = fault.args
        if code == lines.FIELD_COUNT:
            pieces = self.dialect.scan(offset).pieces(self.file, 16 << 10)
            span = next(spans[0] for spans in pieces if len(spans))
            return self._miscounted(offset, self.file.read(*span).decode(), fields)
        cause = {
            lines.UNCLOSED_QUOTE: "a quote is never closed",
            lines.TEXT_AFTER_QUOTE: "a quoted field has text after its closing quote",
        }[code]
        return ValueError(
            f"{self.file.where(offset)}: {cause}. {self.advice()}"
            "If quotes are ordinary characters in this file, give quote_char=None."
        )

    def _miscounted(self, offset: int, record: str, fields: int) -> ValueError:
        count = len(self.dialect.split(record))
        remedy = f"Quote each field that holds {self.dialect.delimiter!r}." * (count > fields)
        return ValueError(
            f"{self.file.where(offset)}: {record!r:.80} has {count} field(s), where {fields} are "
            f"expected. {self.advice() or remedy}".strip()
        )
