"""Arrow's own files and streams, as Feather and Hugging Face ``datasets`` write them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from mploader import checks, jsonfile
from mploader.formats.arrow import arrow
from mploader.formats.arrow_messages import DICTIONARY, FILE_MAGIC, SCHEMA, messages, unpacked_bytes
from mploader.formats.compressed import FREE_BYTES, MOST_GAIN
from mploader.plan.source import Reader
from mploader.samplers import Shuffle, shuffle_mode
from mploader.sources.files import PathLike, resolve
from mploader.sources.filesets import Patterns
from mploader.sources.streaming import blocks
from mploader.sources.streaming.blocks import Block
from mploader.sources.streaming.source import StreamedTable, is_streamed
from mploader.sources.tables import folders, unpacked
from mploader.sources.tables.base import FileDataset
from mploader.sources.tables.columnar import PIECE_BYTES, Decoder, GroupedSource, blaming
from mploader.sources.tables.fields import Choice, Offer
from mploader.sources.tables.streamed import BatchBlocks
from mploader.storage.derived import cached_index
from mploader.storage.file import File
from mploader.storage.object_store import OBJECTS_AT_ONCE, concurrently
from mploader.storage.ranges import read_once

if TYPE_CHECKING:
    from pyarrow import RecordBatch, Schema

_STATE, _SPLITS = "state.json", "dataset_dict.json"


class _Batches:
    """A file's record batches by number. A stream is read again to go back."""

    def __init__(self, data: np.ndarray | bytes) -> None:
        self._data = arrow().py_buffer(data)
        self._is_stream = self._data[: len(FILE_MAGIC)].to_pybytes() != FILE_MAGIC
        self._begin()
        self.schema: Schema = self._reader.schema

    def _begin(self) -> None:
        ipc = arrow("ipc")
        opener = ipc.open_stream if self._is_stream else ipc.open_file
        self._reader = opener(self._data, options=ipc.IpcReadOptions(use_threads=False))
        self._next = 0

    def __iter__(self) -> Iterator[RecordBatch]:
        """All the batches. Ask before any is read."""
        if self._is_stream:
            return iter(self._reader)
        return map(self._reader.get_batch, range(self._reader.num_record_batches))

    def require_within_limit(self, file: File) -> None:
        """Raise if a compressed batch, which is unpacked whole, states too large a size."""
        with blaming(file.path, "Arrow"):
            stated = unpacked_bytes(self._data)
        if stated > (most := FREE_BYTES + MOST_GAIN * file.size):
            raise ValueError(
                f"{file.path} has a compressed record batch of {stated:,} bytes, and the limit for "
                f"a file of its size is {most:,}. Write it uncompressed, or in smaller batches."
            )

    def __getitem__(self, number: int) -> RecordBatch:
        if not self._is_stream:
            self._begin()  # a kept reader trusts the footer that it mapped, which may be rewritten
            return self._reader.get_batch(number)
        if number < self._next:
            self._begin()
        skipped, self._next = number - self._next, number + 1
        if (batch := next(itertools.islice(self._reader, skipped, None), None)) is None:
            raise ValueError("it ends too soon")
        return batch


def _describe(file: File) -> tuple[Schema, list[int]]:
    def count(batches: _Batches) -> np.ndarray:
        batches.require_within_limit(file)
        with blaming(file.path, "Arrow"):
            return np.array([batch.num_rows for batch in batches], np.int64)

    def read() -> tuple[Schema, list[int]]:
        with blaming(file.path, "Arrow"):
            batches = _Batches(file.map())
        counts = cached_index(file, "arrow-batches-2", lambda: count(batches))
        return batches.schema, counts.tolist()

    return file.verified(read)


def _pieces(batch: RecordBatch) -> Iterator[RecordBatch]:
    batch.validate(full=True)  # offsets that are damaged would crash whatever followed them
    size = max(PIECE_BYTES * batch.num_rows // max(batch.get_total_buffer_size(), 1), 1)
    return (batch.slice(first, size) for first in range(0, batch.num_rows, size))


def _saved_files(item: PathLike) -> list[PathLike]:
    """The files that ``save_to_disk`` listed. Those of a cache may lie beside them."""
    if not (folder := resolve(item)).is_dir():
        return [item]
    if (folder / _SPLITS).exists():
        splits = sorted(path.name for path in folder.iterdir() if path.is_dir())
        raise ValueError(f"{folder} holds the splits {splits}. Give the folder of one of them.")
    if not (folder / _STATE).exists():
        return [item]
    try:
        listed = jsonfile.read_json(folder / _STATE)["_data_files"]
        return [folder / entry["filename"] for entry in listed]
    except (KeyError, TypeError):
        raise ValueError(f"{folder / _STATE} does not list a dataset's files") from None


class ArrowSource(GroupedSource):
    """The rows of Arrow files. ``scattered`` says that they will be asked for in no order."""

    form, group_word = "Arrow", "record batch"

    def __init__(
        self, files: list[File], constants: list[dict[str, Offer]], choice: Choice, scattered: bool
    ) -> None:
        self.scattered = scattered
        schemas, sizes = zip(*map(_describe, files), strict=True)
        super().__init__(files, schemas, sizes, constants, choice)

    def open(self) -> Reader:
        return unpacked.reader(self, self.scattered)

    def schema(self, number: int) -> Schema:
        return _Batches(self.files[number].map()).schema

    def decoder(self, number: int) -> Decoder:
        batches, names = _Batches(self.files[number].map()), self.stored_names(number)
        return lambda group: _pieces(batches[group].select(names))


def _schema_message(file: File) -> bytes:
    with blaming(file.path, "Arrow"):
        first = next(messages(file), None)
        if first is None or first.kind != SCHEMA:
            raise ValueError("it does not begin with a schema")
        return file.read_ranges([(first.start, first.stop)])[0]


class _Schemas(GroupedSource):
    """The columns of Arrow files whose rows have not been counted."""

    form, group_word = ArrowSource.form, ArrowSource.group_word

    def __init__(
        self, files: list[File], constants: list[dict[str, Offer]], choice: Choice
    ) -> None:
        found = concurrently(_schema_message, files, OBJECTS_AT_ONCE)
        self.messages = list(map({message: message for message in found}.__getitem__, found))
        self.files = files
        schemas = list(map(self.schema, range(len(files))))
        super().__init__(files, schemas, [[]] * len(files), constants, choice)

    def schema(self, number: int) -> Schema:
        with blaming(self.files[number].path, self.form):
            return _Batches(self.messages[number]).schema

    def open(self) -> Reader:
        raise TypeError("its rows are read in blocks")

    def decoder(self, number: int) -> Decoder:
        raise TypeError("its rows are read in blocks")


class ArrowBlocks(BatchBlocks):
    """Runs of record batches. A file with dictionaries, which any batch may need, is one block."""

    name, reads_to_count = "arrow-1", False
    table: _Schemas

    def count(self, number: int) -> list[Block]:
        file, cut, rows = self.files[number], [Block(0, 0, 0, 0)], 0
        with blaming(file.path, "Arrow"):
            found = list(messages(file))
        is_one = any(message.kind == DICTIONARY for message in found)
        for message in found:
            start, rows = cut[-1].stop, rows + message.rows
            if message is found[-1]:
                cut.append(Block(start, file.size, file.size - start, rows))
            elif rows and not is_one and message.stop - start >= blocks.BLOCK_BYTES:
                cut.append(Block(start, message.stop, message.stop - start, rows))
                rows = 0
        return cut[1:]

    def batches(self, number: int, block: Block) -> Iterator[RecordBatch]:
        file, names = self.files[number], self.table.stored_names(number)
        blocks.check_size(file, block.size)
        (data,) = read_once(file, [block[:2]])
        if block.start:  # which makes a stream of it
            has_footer = block.stop == file.size and data.endswith(FILE_MAGIC)
            footer = has_footer and int.from_bytes(data[-10:-6], "little") + 10
            data = self.table.messages[number] + data[: len(data) - footer]
        elif block.stop < file.size and data.startswith(FILE_MAGIC):
            data = data[8:]
        with blaming(file.path, "Arrow"):
            batches = _Batches(data)
        batches.require_within_limit(file)
        with blaming(file.path, "Arrow"):
            for batch in batches:
                yield from _pieces(batch.select(names))


class ArrowDataset(FileDataset):
    """Rows of Arrow or Feather files, or of a folder that Hugging Face ``datasets`` has saved.

    The columns are as ``ParquetDataset`` gives them, and a shuffled file is likewise unpacked once
    into the cache folder.

    Args:
        dataset_files: A file, a folder for all the Arrow files under it, a glob pattern, or a list
            of those. The files are sorted. A folder from ``save_to_disk`` gives the files it lists.
        columns_list: The columns to read, in this order and whatever their letter case. By default
            all are read.
        num_samples: The most rows in an epoch, counted after sharding. None or 0 keeps all.
        num_parallel_workers: The pipeline's workers, or 0 to run in this process. The largest
            number in a pipeline wins, and by default ``config`` decides.
        shuffle: ``Shuffle.GLOBAL`` or True shuffles all rows in each epoch, ``Shuffle.FILES`` only
            the order of the files, and False nothing. ``Shuffle.BLOCKS`` shuffles as at a URL.
        num_shards: The number of ranks that divide the rows into equal shares.
        shard_id: The share that this rank reads, from 0. Give it with ``num_shards``.
        column_types: The dtype to cast to, by column name. Cutting a fraction is an error.
        fill_values: The value for one that is null or absent, by column name.
        index_file: What ``mploader index`` wrote, if that is not beside the files.

    Raises:
        ValueError: If a file is damaged, a value does not fit its column, or the folder holds
            several splits.

    Example:
        >>> import pyarrow, pyarrow.feather
        >>> pyarrow.feather.write_feather(pyarrow.table({"ids": [[1, 2], None]}), "rows.arrow")
        >>> [ids.tolist() for (ids,) in ml.ArrowDataset("rows.arrow", shuffle=False)]
        [[1, 2], None]
    """

    recognition_rank = 5
    suffixes = (".arrow", ".arrows", ".feather", ".ipc")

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
        index_file: PathLike | None = None,
    ) -> None:
        named = [
            path for item in folders.listed_paths(dataset_files) for path in _saved_files(item)
        ]
        files, constants = folders.table_files(named, self.suffixes)
        choice = Choice(columns_list, column_types, fill_values)
        source: ArrowSource | StreamedTable
        if is_streamed(files, shuffle, index_file):
            table = _Schemas(files, constants, choice)
            source = StreamedTable(ArrowBlocks(table), table, index_file)
        else:
            scattered = shuffle_mode(shuffle) not in (Shuffle.FALSE, Shuffle.FILES)
            source = ArrowSource(files, constants, choice, scattered)
        super().__init__(source, num_samples, num_parallel_workers, shuffle, num_shards, shard_id)

    @classmethod
    def from_path(cls, path: Path) -> ArrowDataset | None:
        return cls(path) if folders.holds(path, cls.suffixes) else None
