"""What Parquet and Arrow files share: typed columns, in groups of rows that are decoded forward."""

from __future__ import annotations

import contextlib
import copy
import functools
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Self

import numpy as np

from mploader.columns import columns
from mploader.columns.columns import Column, bounds_of
from mploader.columns.layout import Node
from mploader.columns.nested import column_of
from mploader.formats.arrow import Field, arrow, from_numpy
from mploader.sources.tables.base import SpanSource, naming_the_row
from mploader.sources.tables.fields import (
    Choice,
    Offer,
    integer_names,
    list_dtypes,
    offers_of,
    uneven_names,
)
from mploader.storage.cache_folders import cache_folder
from mploader.storage.change_detection import FileChanged
from mploader.storage.file import File

if TYPE_CHECKING:
    from pyarrow import RecordBatch, Schema

PIECE_BYTES = 4 << 20  # decoded at a time, however large the group
_FREE_ROWS, _MOST_ROWS_A_BYTE = 1 << 24, 10_000
_BLANK_ROWS = 1 << 16
_MOST_WASTE = 256  # rows decoded for each that is wanted

Decoder = Callable[[int], Iterator["RecordBatch"]]  # the pieces of one of a file's groups


@contextlib.contextmanager
def blaming(where: str, form: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError, NotImplementedError) as error:
        if getattr(error, "errno", None) or isinstance(error, FileChanged):
            raise
        raise ValueError(f"{where} is damaged, cut short or not {form}: {error}") from None


def _blank(count: int) -> Iterator[RecordBatch]:
    """Pieces of ``count`` rows in all, for columns that need nothing from the file."""
    pa = arrow()
    for first in range(0, count, _BLANK_ROWS):
        yield pa.RecordBatch.from_arrays([pa.nulls(min(count - first, _BLANK_ROWS))], [""])


class GroupedSource(SpanSource):
    """Files that each have a schema, and groups of rows of the ``sizes`` that they state.

    ``constants`` are the columns that each file's folders give it.
    """

    form: str  # the format's name, and its word for a group, in errors
    group_word: str

    def __init__(
        self,
        files: Sequence[File],
        schemas: Sequence[Schema],
        sizes: Sequence[list[int]],
        constants: Sequence[dict[str, Offer]],
        choice: Choice,
    ) -> None:
        offered: dict[str, dict[str, Offer]] = {}  # by the first of each run of files that agree
        self.first_alike, last = list[str](), None
        for file, schema, counts, more in zip(files, schemas, sizes, constants, strict=True):
            most = _FREE_ROWS + _MOST_ROWS_A_BYTE * file.size
            if min(counts, default=0) < 0 or sum(counts) > most:
                raise ValueError(
                    f"{file.path} claims {sum(counts):,} rows, and the limit is "
                    f"{_MOST_ROWS_A_BYTE:,} for each of its bytes"
                )
            if (schema, more) != last:
                last, first = (schema, more), str(file.path)
                own = offers_of(schema, first)
                offered[first] = own | {k: v for k, v in more.items() if k not in own}
            self.first_alike.append(first)
        self.columns, fields = choice.fields(offered)
        self._fields = dict(zip(offered, fields, strict=True))
        self.wholes = tuple(fields[0])[len(self.columns) :]
        self.uneven = {name for each in fields for name in uneven_names(each)}
        self.integers, self.lists = integer_names(fields[0]), list_dtypes(fields[0])
        # Groups are numbered through all files.
        self.first_groups = bounds_of(np.array(list(map(len, sizes))))
        self.group_bounds = bounds_of(np.array([n for file in sizes for n in file], np.int64))
        super().__init__(files, list(map(sum, sizes)))
        with contextlib.suppress(OSError):
            cache_folder()  # if it is one that ends with its process, the workers share ours

    def narrowed(self, names: Sequence[str]) -> Self:
        twin = copy.copy(self)
        twin.columns = tuple(names)
        return twin

    def fields(self, number: int) -> list[Field]:
        """How to make each column from a file's pieces."""
        return [self._fields[self.first_alike[number]][name] for name in self.columns]

    def stored_names(self, number: int) -> list[str]:
        """The file's own columns that must be decoded. There may be none."""
        return list(dict.fromkeys(field.path[0] for field in self.fields(number) if field.path))

    @abstractmethod
    def schema(self, number: int) -> Schema:
        """The types of a file's pieces."""

    @abstractmethod
    def decoder(self, number: int) -> Decoder:
        """Open a file for one thread. It is closed when the decoder is dropped."""

    def pieces(self, decode: Decoder, number: int, group: int) -> Iterator[tuple[int, RecordBatch]]:
        """A group of file ``number`` as record batches, each with its first row."""
        local = int(group - self.first_groups[number])
        first, stop = self.group_bounds[group : group + 2].tolist()
        with blaming(f"{self.files[number].path}, {self.group_word} {local},", self.form):
            for piece in decode(local) if self.stored_names(number) else _blank(stop - first):
                if first + piece.num_rows > stop:
                    break
                yield first, piece
                first += piece.num_rows
            if first != stop:
                raise ValueError("it does not hold the number of rows that the footer claims")

    def trees(self, number: int, first: int, piece: RecordBatch, rows: np.ndarray) -> list[Node]:
        """Copy these ``rows``, which ascend, out of one of the ``pieces``."""
        if (np.diff(rows) == 1).all():
            part = piece.slice(rows[0] - first, len(rows))
        else:
            part = piece.take(from_numpy(rows - first))
        return [field.tree(part) for field in self.fields(number)]


class InOrder:
    """Decodes forward through the groups that hold the rows asked for, and no others."""

    def __init__(self, source: GroupedSource) -> None:
        self.source = source
        self._opened: dict[int, Decoder] = {}  # the last file
        self._group, self._first, self._stop = -1, 0, 0
        self._piece: RecordBatch | None = None
        self._pieces: Iterator[tuple[int, RecordBatch]] = iter(())
        self._allowance = 4 * int(np.diff(source.group_bounds).max(initial=0))

    def is_wasteful(self) -> bool:
        return self._allowance < 0

    def read(self, rows: np.ndarray) -> list[Column]:
        if (np.diff(rows) < 0).any():
            order = np.argsort(rows)
            return [columns.take(column, np.argsort(order)) for column in self.read(rows[order])]
        self._allowance += _MOST_WASTE * len(rows)
        parts = []
        while len(rows):
            number = self._seek(int(rows[0]))
            count = rows.searchsorted(self._stop)
            convert = functools.partial(self._convert, number)
            parts.append(naming_the_row(rows[:count], convert, self._message))
            rows = rows[count:]
        return [columns.concat(column) for column in zip(*parts, strict=True)]

    def _convert(self, number: int, rows: np.ndarray) -> list[Column]:
        return [*map(column_of, self.source.trees(number, self._first, self._piece, rows))]

    def _message(self, row: int, error: ValueError) -> str:
        return f"{self.source.locate(row)}: {error}"

    def _seek(self, row: int) -> int:
        """Decode the piece that holds ``row``, and return its file's number."""
        source = self.source
        number = int(source.file_of(row))
        group = int(source.group_bounds[1:].searchsorted(row, "right"))
        if number not in self._opened:
            self._opened = {number: source.decoder(number)}
        if group != self._group or row < self._first:
            self._pieces, self._stop = source.pieces(self._opened[number], number, group), 0
        self._group = -1  # in case decoding fails
        while row >= self._stop:
            self._first, self._piece = next(self._pieces)
            self._stop = self._first + self._piece.num_rows
            self._allowance -= self._piece.num_rows
        self._group = group
        return number
