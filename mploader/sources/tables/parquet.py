"""Parquet files: decoded in place when read in order, and from an unpacked copy when shuffled."""

from __future__ import annotations

import contextlib
import glob
import os
import threading
import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO

import numpy as np

from mploader import checks
from mploader.blocks import columns
from mploader.blocks.columns import Column, bounds_of
from mploader.formats import rowwise
from mploader.formats.arrow import arrow, from_numpy
from mploader.plan.source import Reader
from mploader.samplers import Shuffle
from mploader.sources.derived import NoRoom, cached_copy
from mploader.sources.files import DataFile, is_remote, resolve
from mploader.sources.filesets import Patterns, expand
from mploader.sources.tables.base import FileDataset, SpanSource, groups_of, naming_the_row
from mploader.sources.tables.fields import Choice
from mploader.transforms.base import in_groups
from mploader.workers import system

_PIECE_BYTES = 4 << 20  # decoded at a time, however large the row group
_PIECE_ROWS = 1 << 16
_MOST_THREADS = 8
_SPAN_BYTES = 16
_STEPS_BACK = 8  # in one request, beyond which its order is taken for a shuffle
_MOST_WASTE = 256  # rows decoded for each that is wanted


@contextlib.contextmanager
def _blaming(where: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError) as error:
        if getattr(error, "errno", None):
            raise
        raise ValueError(f"{where} is damaged, cut short or not Parquet: {error}") from None


def _open(file: DataFile, metadata: Any = None) -> Any:
    file.check()
    with _blaming(file.path):
        return arrow("parquet").ParquetFile(
            file.path,
            metadata=metadata,
            buffer_size=1 << 20,
            pre_buffer=False,
            page_checksum_verification=True,
        )


class ParquetSource(SpanSource):
    """``scattered`` says that rows will be asked for in no order."""

    def __init__(self, files: list[DataFile], choice: Choice, scattered: bool) -> None:
        self.scattered = scattered
        schemas, sizes = {}, []
        for file in files:
            with _open(file) as opened:
                schemas[file.path], about = opened.schema_arrow, opened.metadata
                sizes.append([about.row_group(n).num_rows for n in range(about.num_row_groups)])
        by_path = dict(zip(schemas, choice.fields(schemas), strict=True))
        self.fields = [by_path[file.path] for file in files]
        self.columns = tuple(field.name for field in self.fields[0])
        # Row groups are numbered through all files.
        self.first_groups = bounds_of(np.array(list(map(len, sizes))))
        self.group_bounds = bounds_of(np.array([n for file in sizes for n in file], np.int64))
        super().__init__(files, list(map(sum, sizes)))

    def open(self) -> Reader:
        in_order, unpacked = _InOrder(self), _Unpacked(self)
        scattered, has_room = self.scattered, True

        def read(rows: np.ndarray) -> list[Column]:
            nonlocal scattered, has_room
            if not scattered:
                scattered = in_order.is_wasteful() or (np.diff(rows) < 0).sum() > _STEPS_BACK
            if scattered and has_room:
                try:
                    return unpacked.read(rows)
                except NoRoom as error:
                    has_room = False
                    warnings.warn(f"{error} Until then shuffled rows come slowly.", stacklevel=1)
            return in_order.read(rows)

        return lambda rows: dict(zip(self.columns, self.verified(read, rows), strict=True))

    def pieces(self, opened: Any, number: int, group: int) -> Iterator[tuple[int, Any]]:
        """A row group of file ``number`` as record batches, each with its first row."""
        local, first = int(group - self.first_groups[number]), int(self.group_bounds[group])
        about = opened.metadata.row_group(local)
        size = _PIECE_BYTES * about.num_rows // max(about.total_byte_size, 1)
        names = list(dict.fromkeys(field.path[0] for field in self.fields[number]))
        with _blaming(f"{self.files[number].path}, row group {local},"):
            for piece in opened.iter_batches(
                min(max(size, 1), _PIECE_ROWS), [local], names, use_threads=False
            ):
                yield first, piece
                first += piece.num_rows

    def convert(self, number: int, first: int, piece: Any, rows: np.ndarray) -> list[Column]:
        """Those ``rows``, in ascending order, of one of the ``pieces``."""

        def attempt(some: np.ndarray) -> list[Column]:
            if (np.diff(some) == 1).all():
                part = piece.slice(some[0] - first, len(some))
            else:
                part = piece.take(from_numpy(some - first))
            return [field.column(part) for field in self.fields[number]]

        return naming_the_row(rows, attempt, lambda row, error: f"{self.locate(row)}: {error}")


class _InOrder:
    """Decodes forward through the row groups that hold the rows asked for, and no others."""

    def __init__(self, source: ParquetSource) -> None:
        self.source = source
        self._opened: tuple[int, Any] = -1, None
        self._group, self._first, self._stop = -1, 0, 0
        self._piece: Any = None
        self._pieces: Iterator[tuple[int, Any]] = iter(())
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
            parts.append(self.source.convert(number, self._first, self._piece, rows[:count]))
            rows = rows[count:]
        return [columns.concat(column) for column in zip(*parts, strict=True)]

    def _seek(self, row: int) -> int:
        """Decode the piece that holds ``row``, and return its file's number."""
        source = self.source
        number = int(source.file_of(row))
        group = int(source.group_bounds[1:].searchsorted(row, "right"))
        if self._opened[0] != number:
            self._opened = number, _open(source.files[number])
        if group != self._group or row < self._first:
            self._pieces, self._stop = source.pieces(self._opened[1], number, group), 0
        self._group = -1  # in case decoding fails
        while row >= self._stop:
            self._first, self._piece = next(self._pieces)
            self._stop = self._first + self._piece.num_rows
            self._allowance -= self._piece.num_rows
        self._group = group
        return number


class _Unpacked:
    """Reads from a copy of each file's columns: ``rowwise`` records, then the span of each."""

    def __init__(self, source: ParquetSource) -> None:
        self.source = source
        self._copies: dict[int, tuple[DataFile, np.ndarray]] = {}
        self._formats: list[rowwise.RowFormat] = []
        self._format_of = np.full(len(source.files), -1)

    def read(self, rows: np.ndarray) -> list[Column]:
        numbers = self.source.file_of(rows)
        if len(missing := numbers[self._format_of[numbers] < 0]):
            # Workers start at different files, so that they unpack them side by side.
            for number in np.roll(np.unique(missing), os.getpid()).tolist():
                self._prepare(number)
        formats = self._format_of[numbers]

        def unpack(chosen: np.ndarray) -> list[Column]:
            try:
                records = self.source.fetch(rows[chosen], self._copies.__getitem__)
            finally:
                for number in np.unique(numbers[chosen]).tolist():
                    self._copies[number][0].check()
            return self._formats[formats[chosen[0]]].unpack(records.data, records.spans[:, 0])

        return in_groups([chosen for _, chosen in groups_of(formats)], unpack)

    def _prepare(self, number: int) -> None:
        pa, file, fields = arrow(), self.source.files[number], self.source.fields[number]
        with _open(file) as opened:
            schema, metadata = opened.schema_arrow, opened.metadata
        nothing = pa.RecordBatch.from_arrays([pa.nulls(0, f.type) for f in schema], schema.names)
        form = rowwise.RowFormat([field.column(nothing) for field in fields])
        kind = f"rows-{rowwise.FORMAT_VERSION} {fields}"
        copy = cached_copy(file, kind, lambda out: self._write(number, metadata, form, out))
        spans = copy.map()[copy.size - _SPAN_BYTES * self.source.counts[number] :]
        self._copies[number] = copy, spans.view(np.int64).reshape(-1, 2)
        if form not in self._formats:
            self._formats.append(form)
        self._format_of[number] = self._formats.index(form)

    def _write(self, number: int, metadata: Any, form: rowwise.RowFormat, out: BinaryIO) -> None:
        """Row groups are decoded on threads, which have ended before anything can fork."""
        source, lock, stopped = self.source, threading.Lock(), threading.Event()
        index = np.empty((source.counts[number], 2), np.int64)

        def unpack(group: int) -> None:
            with _open(source.files[number], metadata) as opened:
                for first, piece in source.pieces(opened, number, group):
                    if stopped.is_set():
                        return
                    rows = np.arange(first, first + piece.num_rows)
                    data, spans = form.pack(source.convert(number, first, piece, rows))
                    with lock:
                        index[rows - source.bounds[number]] = spans + out.tell()
                        out.write(data.data)

        with ThreadPoolExecutor(min(system.usable_cpus(), _MOST_THREADS), "mploader") as pool:
            try:
                list(pool.map(unpack, range(*source.first_groups[number : number + 2])))
            finally:
                stopped.set()
        out.write(bytes(-out.tell() % _SPAN_BYTES))
        out.write(index.data)


class ParquetDataset(FileDataset):
    """The columns of Parquet files, or of all those under a folder.

    Only those in ``columns_list`` are decoded. A shuffled file is unpacked once into the cache
    folder, so that every row is as near as any other. For the arguments see ``JsonlDataset``.
    """

    recognition_rank = 5
    suffixes = (".parquet", ".pq")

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
    ) -> None:
        if (
            isinstance(dataset_files, str | os.PathLike)
            and (root := resolve(dataset_files)).is_dir()
        ):
            inside = "**/[!_.]*.parquet"
            if is_remote(root):
                dataset_files = list(root.glob(inside)) or root / inside
            else:
                dataset_files = os.path.join(glob.escape(str(root)), inside)
        scattered = shuffle is True or Shuffle(shuffle) is Shuffle.GLOBAL
        choice = Choice(columns_list, column_types, fill_values)
        source = ParquetSource(expand("dataset_files", dataset_files), choice, scattered)
        super().__init__(source, num_samples, num_parallel_workers, shuffle, num_shards, shard_id)
