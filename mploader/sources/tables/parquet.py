"""Parquet files: decoded in place when read in order, and from an unpacked copy when shuffled."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from mploader import checks
from mploader.formats.arrow import arrow
from mploader.plan.source import Reader
from mploader.samplers import Shuffle, shuffle_mode
from mploader.sources.filesets import Patterns
from mploader.sources.streaming.blocks import Block
from mploader.sources.streaming.source import StreamedTable, is_streamed
from mploader.sources.tables import folders, unpacked
from mploader.sources.tables.base import FileDataset
from mploader.sources.tables.columnar import PIECE_BYTES, Decoder, GroupedSource, blaming
from mploader.sources.tables.fields import Choice
from mploader.sources.tables.streamed import BatchBlocks
from mploader.storage.file import File
from mploader.storage.object_store import OBJECTS_AT_ONCE, Range, concurrently
from mploader.storage.ranges import RangeReader, blocks_of

if TYPE_CHECKING:
    from pyarrow import RecordBatch, Schema
    from pyarrow.parquet import FileMetaData, ParquetFile

_NO_BLOCKS = blocks_of([], 0)
_TAIL_BYTES, _FOOTERS_HELD = 4096, 256
_PIECE_ROWS = 1 << 16
_FIRST_PIECE_ROWS = 64
_INT64_DIGITS = 18


def _open(file: File, blocks: np.ndarray = _NO_BLOCKS) -> ParquetFile:
    """A remote file is not downloaded: only its footer is fetched, and ``blocks``."""
    file.check()
    with blaming(file.path, "Parquet"):
        return arrow("parquet").ParquetFile(
            RangeReader(file, blocks, at_once=True) if file.remote else file.path,
            metadata=_footer(file, file.version) if file.remote else None,
            buffer_size=1 << 20,
            pre_buffer=False,
            page_checksum_verification=True,
        )


@functools.lru_cache(_FOOTERS_HELD)
def _footer(file: File, version: object) -> FileMetaData:
    """pyarrow would fetch the last 64 KiB of each file to find it."""
    (tail,) = file.read_ranges([(max(file.size - _TAIL_BYTES, 0), file.size)])
    size = int.from_bytes(tail[-8:-4], "little") + 8
    if len(tail) < size <= file.size and tail.endswith(b"PAR1"):
        tail = file.read_ranges([(file.size - size, file.size - len(tail))])[0] + tail
    return arrow("parquet").read_metadata(arrow().BufferReader(tail))


def _describe(file: File) -> tuple[Schema, list[int], list[int]]:
    """The file's schema, and the rows and the uncompressed bytes of each of its row groups."""
    with _open(file) as opened:
        groups = [*map(opened.metadata.row_group, range(opened.num_row_groups))]
        sizes = [max(group.total_byte_size, 0) for group in groups]
        return _with_long_integers(opened), [group.num_rows for group in groups], sizes


def _with_long_integers(opened: ParquetFile) -> Schema:
    """The schema, with a fraction given to each whole decimal that has values beyond int64."""
    pa, schema = arrow(), opened.schema_arrow
    for place, field in enumerate(schema):
        kind = field.type
        if pa.types.is_decimal(kind) and kind.scale == 0 and kind.precision > _INT64_DIGITS:
            leaf = opened.reader.column_paths.index([field.name])
            groups = map(opened.metadata.row_group, range(opened.num_row_groups))
            known = filter(None, (group.column(leaf).statistics for group in groups))
            if any(s.has_min_max and not -(2**63) <= s.min <= s.max < 2**63 for s in known):
                schema = schema.set(place, field.with_type(pa.decimal256(kind.precision, 1)))
    return schema


def _column_chunks(opened: ParquetFile, group: int, names: list[str]) -> Iterator[Range]:
    """Where the values of these top-level columns lie in a row group."""
    leaves = [n for n, path in enumerate(opened.reader.column_paths) if path[0] in names]
    for chunk in map(opened.metadata.row_group(group).column, leaves):
        start = min(chunk.data_page_offset, chunk.dictionary_page_offset or sys.maxsize)
        yield start, start + chunk.total_compressed_size


def _pieces(opened: ParquetFile, group: int, names: list[str]) -> Iterator[RecordBatch]:
    about = opened.metadata.row_group(group)
    fitting = PIECE_BYTES * about.num_rows // max(about.total_byte_size, 1)
    most = max(min(fitting, about.num_rows, _PIECE_ROWS), 1)
    # Only decoding tells the size of a row, which may be a long entry of a dictionary.
    size = least = most if most <= 16 * _FIRST_PIECE_ROWS else _FIRST_PIECE_ROWS
    for piece in opened.iter_batches(size, [group], names, use_threads=False):
        if size < most:
            decoded = (getattr(c, "indices", c).get_total_buffer_size() for c in piece.columns)
            fitting = 4 * PIECE_BYTES * piece.num_rows // max(sum(decoded), 1)
            opened.reader.set_batch_size(size := max(min(fitting, most), least))
        yield piece


class ParquetSource(GroupedSource):
    """The rows of Parquet files. ``scattered`` says that they will be asked for in no order."""

    form, group_word = "Parquet", "row group"

    def __init__(self, patterns: Patterns, choice: Choice, scattered: bool) -> None:
        self.scattered = scattered
        arrow("parquet")  # before any thread asks for it
        files, constants = folders.table_files(patterns, ParquetDataset.suffixes)
        is_far = any(file.remote for file in files)
        footers = (
            concurrently(_describe, files, OBJECTS_AT_ONCE) if is_far else map(_describe, files)
        )
        schemas, sizes, group_bytes = zip(*footers, strict=True)
        self.group_bytes = np.array([n for file in group_bytes for n in file], np.int64)
        super().__init__(files, schemas, sizes, constants, choice)

    def open(self) -> Reader:
        return unpacked.reader(self, self.scattered)

    def schema(self, number: int) -> Schema:
        with _open(self.files[number]) as opened:
            return opened.schema_arrow

    def decoder(self, number: int) -> Decoder:
        """No columns but the chosen ones are fetched from a remote file."""
        file, names = self.files[number], self.stored_names(number)
        opened = _open(file)

        def decode(group: int) -> Iterator[RecordBatch]:
            chunks = _column_chunks(opened, group, names)
            fetched = _open(file, blocks_of(chunks, file.size)) if file.remote else opened
            return _pieces(fetched, group, names)

        return decode


class ParquetBlocks(BatchBlocks):
    """Each row group is a block, which starts at its number in the file."""

    name = "parquet-1"
    table: ParquetSource

    def pieces(self, number: int) -> list[Block]:
        table = self.table
        first, stop = table.first_groups[number : number + 2].tolist()
        counts, sizes = np.diff(table.group_bounds[first : stop + 1]), table.group_bytes[first:stop]
        pairs = enumerate(zip(sizes.tolist(), counts.tolist(), strict=True))
        return [Block(group, group + 1, size, count) for group, (size, count) in pairs]

    def batches(self, number: int, block: Block) -> Iterator[RecordBatch]:
        group = int(self.table.first_groups[number]) + block.start
        for _, piece in self.table.pieces(self.table.decoder(number), number, group):
            yield piece


class ParquetDataset(FileDataset):
    """Rows of Parquet files, with the files' own columns and types.

    A list adds an axis, bytes are a uint8 vector, and a struct gives columns named ``outer.inner``.
    Name ``outer`` to get it whole, as dicts. A folder such as ``year=2024`` gives a column too. A
    null, or a column that a file lacks, is None, NaN or NaT. A shuffled local file is unpacked once
    into the cache folder, so that every row is as near as any other. One at a URL is streamed.

    Args:
        dataset_files: A file, a folder for all the Parquet files under it, a glob pattern, or a
            list of those. The files are sorted. Names that begin with "_" or "." are left out.
        columns_list: The columns to read, in this order and whatever their letter case. Only those
            are decoded. By default all are read.
        num_samples: The most rows in an epoch, counted after sharding. None or 0 keeps all.
        num_parallel_workers: The pipeline's workers, or 0 to run in this process. The largest
            number in a pipeline wins, and by default ``config`` decides.
        shuffle: ``Shuffle.GLOBAL`` or True shuffles all rows in each epoch, ``Shuffle.FILES`` only
            the order of the files, and False nothing. ``Shuffle.BLOCKS`` shuffles as at a URL.
        num_shards: The number of ranks that divide the rows into equal shares.
        shard_id: The share that this rank reads, from 0. Give it with ``num_shards``.
        column_types: The dtype to cast to, by column name. Cutting a fraction is an error.
        fill_values: The value for one that is null or absent, by column name.

    Raises:
        ValueError: If a file is damaged, or a value does not fit its column.

    Example:
        >>> import pyarrow, pyarrow.parquet
        >>> table = pyarrow.table({"word": ["one", "two"], "n": [1, None]})
        >>> pyarrow.parquet.write_table(table, "rows.parquet")
        >>> rows = ml.ParquetDataset("rows.parquet", shuffle=False, fill_values={"n": 0})
        >>> [(str(word), int(n)) for word, n in rows]
        [('one', 1), ('two', 0)]
    """

    recognition_rank = 5
    suffixes = (".parquet", ".pq", ".parq")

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
        column_types: Mapping[str, DTypeLike] | None = None,
        fill_values: Mapping[str, object] | None = None,
    ) -> None:
        scattered = shuffle_mode(shuffle) not in (Shuffle.FALSE, Shuffle.FILES)
        choice = Choice(columns_list, column_types, fill_values)
        table = ParquetSource(dataset_files, choice, scattered)
        streams = is_streamed(table.files, shuffle)
        source = StreamedTable(ParquetBlocks(table), table) if streams else table
        super().__init__(source, num_samples, num_parallel_workers, shuffle, num_shards, shard_id)

    @classmethod
    def from_path(cls, path: Path) -> ParquetDataset | None:
        return cls(path) if folders.holds(path, cls.suffixes) else None
