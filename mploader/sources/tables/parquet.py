"""Parquet files: decoded in place when read in order, and from an unpacked copy when shuffled."""

from __future__ import annotations

import contextlib
import functools
import glob
import os
import sys
import threading
import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from mploader import checks
from mploader.columns import columns
from mploader.columns.columns import Column, bounds_of
from mploader.formats import rowwise
from mploader.formats.arrow import Field, arrow, from_numpy
from mploader.formats.compressed import FREE_BYTES, MOST_GAIN
from mploader.plan.source import Reader
from mploader.samplers import Shuffle, shuffle_mode
from mploader.sources.files import is_remote, resolve
from mploader.sources.filesets import Patterns, expand
from mploader.sources.tables.base import FileDataset, SpanSource, groups_of, naming_the_row
from mploader.sources.tables.fields import Choice
from mploader.storage.cache_folders import cache_folder
from mploader.storage.change_detection import FileChanged
from mploader.storage.derived import NoRoom, cached_copy
from mploader.storage.file import File
from mploader.storage.object_store import OBJECTS_AT_ONCE, Range, concurrently
from mploader.storage.ranges import RangeReader, blocks_of
from mploader.transforms.base import in_groups
from mploader.workers import system

if TYPE_CHECKING:
    from pyarrow import RecordBatch, Schema
    from pyarrow.parquet import FileMetaData, ParquetFile

_NO_BLOCKS = blocks_of([], 0)
_PIECE_BYTES = 4 << 20  # decoded at a time, however large the row group
_PIECE_ROWS = 1 << 16
_FIRST_PIECE_ROWS = 64
_FREE_ROWS, _MOST_ROWS_A_BYTE = 1 << 24, 10_000
_FREE_FAILURES = 200
_MOST_THREADS = 8
_SPAN_BYTES = 16
_STEPS_BACK = 8  # in one request, beyond which its order is taken for a shuffle
_MOST_WASTE = 256  # rows decoded for each that is wanted


@contextlib.contextmanager
def _blaming(where: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError) as error:
        if getattr(error, "errno", None) or isinstance(error, FileChanged):
            raise
        raise ValueError(f"{where} is damaged, cut short or not Parquet: {error}") from None


def _open(
    file: File, blocks: np.ndarray = _NO_BLOCKS, metadata: FileMetaData | None = None
) -> ParquetFile:
    """A remote file is not downloaded: its footer is fetched, and then ``blocks`` as needed."""
    file.check()
    with _blaming(file.path):
        return arrow("parquet").ParquetFile(
            RangeReader(file, blocks) if file.remote else file.path,
            metadata=metadata,
            buffer_size=1 << 20,
            pre_buffer=False,
            page_checksum_verification=True,
        )


def _describe(file: File) -> tuple[Schema, list[int]]:
    """The file's schema, and the number of rows in each of its row groups."""
    with _open(file) as opened:
        about = opened.metadata
        return opened.schema_arrow, [
            about.row_group(n).num_rows for n in range(about.num_row_groups)
        ]


def _column_chunks(opened: ParquetFile, names: list[str]) -> Iterator[Range]:
    """Where the values of these top-level columns lie, in every row group."""
    leaves = [n for n, path in enumerate(opened.reader.column_paths) if path[0] in names]
    for group in map(opened.metadata.row_group, range(opened.num_row_groups)):
        for chunk in map(group.column, leaves):
            start = min(chunk.data_page_offset, chunk.dictionary_page_offset or sys.maxsize)
            yield start, start + chunk.total_compressed_size


class ParquetSource(SpanSource):
    """The rows of Parquet files. ``scattered`` says that they will be asked for in no order."""

    def __init__(self, files: list[File], choice: Choice, scattered: bool) -> None:
        self.scattered = scattered
        self._blocks: dict[int, np.ndarray] = {}  # of each remote file that has been read
        arrow("parquet")  # before any thread asks for it
        is_far = any(file.remote for file in files)
        footers = (
            concurrently(_describe, files, OBJECTS_AT_ONCE) if is_far else map(_describe, files)
        )
        schemas, sizes = {}, []
        for file, (schema, counts) in zip(files, footers, strict=True):
            schemas[file.path] = schema
            sizes.append(counts)
            if (
                min(counts, default=0) < 0
                or sum(counts) > _FREE_ROWS + _MOST_ROWS_A_BYTE * file.size
            ):
                raise ValueError(
                    f"{file.path} claims {sum(counts):,} rows, and the limit is "
                    f"{_MOST_ROWS_A_BYTE:,} for each of its bytes"
                )
        by_path = dict(zip(schemas, choice.fields(schemas), strict=True))
        alike: dict[tuple[Field, ...], tuple[Field, ...]] = {}  # one object for files that agree
        self.fields = [alike.setdefault(by_path[f.path], by_path[f.path]) for f in files]
        self.columns = tuple(field.name for field in self.fields[0])
        # Row groups are numbered through all files.
        self.first_groups = bounds_of(np.array(list(map(len, sizes))))
        self.group_bounds = bounds_of(np.array([n for file in sizes for n in file], np.int64))
        super().__init__(files, list(map(sum, sizes)))
        with contextlib.suppress(OSError):
            cache_folder()  # if it is one that ends with its process, the workers share ours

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
                    warnings.warn(f"{error} Shuffled rows will come slowly.", stacklevel=1)
            return in_order.read(rows)

        return lambda rows: dict(zip(self.columns, self.verified(read, rows), strict=True))

    def open_file(self, number: int, metadata: FileMetaData | None = None) -> ParquetFile:
        """Open a file to decode the chosen columns. No others are fetched if it is remote."""
        file = self.files[number]
        if file.remote and number not in self._blocks:
            with _open(file) as opened, _blaming(file.path):
                chunks = _column_chunks(opened, self._names(number))
                self._blocks[number], metadata = blocks_of(chunks, file.size), opened.metadata
        return _open(file, self._blocks.get(number, _NO_BLOCKS), metadata)

    def _names(self, number: int) -> list[str]:
        return list(dict.fromkeys(field.path[0] for field in self.fields[number]))

    def pieces(
        self, opened: ParquetFile, number: int, group: int
    ) -> Iterator[tuple[int, RecordBatch]]:
        """A row group of file ``number`` as record batches, each with its first row."""
        local, first = int(group - self.first_groups[number]), int(self.group_bounds[group])
        stop, about = int(self.group_bounds[group + 1]), opened.metadata.row_group(local)
        fitting = _PIECE_BYTES * about.num_rows // max(about.total_byte_size, 1)
        most = max(min(fitting, about.num_rows, _PIECE_ROWS), 1)
        # Only decoding tells the size of a row, which may be a long entry of a dictionary.
        size = least = most if most <= 16 * _FIRST_PIECE_ROWS else _FIRST_PIECE_ROWS
        with _blaming(f"{self.files[number].path}, row group {local},"):
            for piece in opened.iter_batches(size, [local], self._names(number), use_threads=False):
                if first + piece.num_rows > stop:
                    break
                if size < most:
                    decoded = (
                        getattr(c, "indices", c).get_total_buffer_size() for c in piece.columns
                    )
                    fitting = 4 * _PIECE_BYTES * piece.num_rows // max(sum(decoded), 1)
                    opened.reader.set_batch_size(size := max(min(fitting, most), least))
                yield first, piece
                first += piece.num_rows
            if first != stop:
                raise ValueError("it does not hold the number of rows that the footer claims")

    def convert(
        self, number: int, first: int, piece: RecordBatch, rows: np.ndarray
    ) -> list[Column]:
        """Make columns of these ``rows``, which ascend, from one of the ``pieces``."""
        if (np.diff(rows) == 1).all():
            part = piece.slice(rows[0] - first, len(rows))
        else:
            part = piece.take(from_numpy(rows - first))
        return [field.column(part) for field in self.fields[number]]


class _InOrder:
    """Decodes forward through the row groups that hold the rows asked for, and no others."""

    def __init__(self, source: ParquetSource) -> None:
        self.source = source
        self._opened: tuple[int, ParquetFile | None] = -1, None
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
            convert = functools.partial(self.source.convert, number, self._first, self._piece)
            parts.append(naming_the_row(rows[:count], convert, self._message))
            rows = rows[count:]
        return [columns.concat(column) for column in zip(*parts, strict=True)]

    def _message(self, row: int, error: ValueError) -> str:
        return f"{self.source.locate(row)}: {error}"

    def _seek(self, row: int) -> int:
        """Decode the piece that holds ``row``, and return its file's number."""
        source = self.source
        number = int(source.file_of(row))
        group = int(source.group_bounds[1:].searchsorted(row, "right"))
        if self._opened[0] != number:
            self._opened = number, source.open_file(number)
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
        self.source, self._in_order = source, _InOrder(source)
        self._copies: dict[int, tuple[File, np.ndarray]] = {}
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
            if (records.spans[:, 0] == records.spans[:, 1]).any():
                return self._in_order.read(rows[chosen])  # which says what is wrong
            return self._formats[formats[chosen[0]]].unpack(records.data, records.spans[:, 0])

        return in_groups([chosen for _, chosen in groups_of(formats)], unpack)

    def _prepare(self, number: int) -> None:
        pa, file, fields = arrow(), self.source.files[number], self.source.fields[number]
        with self.source.open_file(number) as opened:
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

    def _write(
        self, number: int, metadata: FileMetaData, form: rowwise.RowFormat, out: BinaryIO
    ) -> None:
        """Write a file's copy, on threads that have ended before anything can fork."""
        source, lock, stopped = self.source, threading.Lock(), threading.Event()
        file, failures = source.files[number], 0
        index = np.zeros((source.counts[number], 2), np.int64)  # a row that is wrong stays empty

        def pack(first: int, piece: RecordBatch, rows: np.ndarray) -> None:
            nonlocal failures
            try:
                data, spans = form.pack(source.convert(number, first, piece, rows))
            except ValueError:
                if (failures := failures + 1) > _FREE_FAILURES + len(index) // 100:
                    stopped.set()  # so many are wrong that finding each would take too long
                for half in np.array_split(rows, 2) if len(rows) > 1 else ():
                    if not stopped.is_set():
                        pack(first, piece, half)
                return
            with lock:
                if out.tell() > FREE_BYTES + MOST_GAIN * file.size:
                    raise NoRoom(f"{file.path} unpacks to over {MOST_GAIN} times its size.")
                index[rows - source.bounds[number]] = spans + out.tell()
                out.write(data.data)

        def unpack(group: int) -> None:
            with source.open_file(number, metadata) as opened, contextlib.suppress(ValueError):
                for first, piece in source.pieces(opened, number, group):
                    if stopped.is_set():
                        return
                    pack(first, piece, np.arange(first, first + piece.num_rows))

        with ThreadPoolExecutor(min(system.usable_cpus(), _MOST_THREADS), "mploader") as pool:
            try:
                list(pool.map(unpack, range(*source.first_groups[number : number + 2])))
            finally:
                stopped.set()
        out.write(bytes(-out.tell() % _SPAN_BYTES))
        out.write(index.data)


class ParquetDataset(FileDataset):
    """Rows of Parquet files, with the files' own columns and types.

    A list adds an axis, bytes are a uint8 vector, and a struct gives columns named ``outer.inner``.
    A shuffled file is unpacked once into the cache folder, so that every row is as near as any
    other.

    Args:
        dataset_files: A path, a glob pattern or a list of them, or a folder for all the Parquet
            files under it. The files are sorted.
        columns_list: The columns to read, in this order and whatever their letter case. Only those
            are decoded. By default all are read.
        num_samples: The most rows in an epoch, counted after sharding. None or 0 keeps all.
        num_parallel_workers: The pipeline's workers, or 0 to run in this process. The largest
            number in a pipeline wins, and by default ``config`` decides.
        shuffle: ``Shuffle.GLOBAL`` or True shuffles all rows in each epoch, ``Shuffle.FILES`` only
            the order of the files, and False nothing.
        num_shards: The number of ranks that divide the rows into equal shares.
        shard_id: The share that this rank reads, from 0. Give it with ``num_shards``.
        column_types: The dtype to cast to, by column name. Cutting a fraction is an error.
        fill_values: The value for one that is null or absent, by column name. Without it, such a
            value is an error.

    Raises:
        ValueError: If a file is damaged, or a value is null or does not fit its column.

    Example:
        >>> import pyarrow, pyarrow.parquet
        >>> table = pyarrow.table({"word": ["one", "two"], "n": [1, None]})
        >>> pyarrow.parquet.write_table(table, "rows.parquet")
        >>> rows = ml.ParquetDataset("rows.parquet", shuffle=False, fill_values={"n": 0})
        >>> [(str(word), int(n)) for word, n in rows]
        [('one', 1), ('two', 0)]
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
        scattered = shuffle_mode(shuffle) not in (Shuffle.FALSE, Shuffle.FILES)
        choice = Choice(columns_list, column_types, fill_values)
        source = ParquetSource(
            expand("dataset_files", dataset_files, fetch=False), choice, scattered
        )
        super().__init__(source, num_samples, num_parallel_workers, shuffle, num_shards, shard_id)
