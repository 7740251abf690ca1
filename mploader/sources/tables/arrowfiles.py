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
from mploader.plan.source import Reader
from mploader.samplers import Shuffle, shuffle_mode
from mploader.sources.files import PathLike, resolve
from mploader.sources.filesets import Patterns
from mploader.sources.tables import folders, unpacked
from mploader.sources.tables.base import FileDataset
from mploader.sources.tables.columnar import PIECE_BYTES, Decoder, GroupedSource, blaming
from mploader.sources.tables.fields import Choice
from mploader.storage.derived import cached_index
from mploader.storage.file import File
from mploader.storage.remote import fetch_ahead

if TYPE_CHECKING:
    from pyarrow import RecordBatch, Schema

_FILE_MAGIC = b"ARROW1"
_STATE, _SPLITS = "state.json", "dataset_dict.json"


class _Batches:
    """A mapped file's record batches by number. A stream is read again to go back."""

    def __init__(self, file: File) -> None:
        self._data = arrow().py_buffer(file.map())
        self._is_stream = self._data[: len(_FILE_MAGIC)].to_pybytes() != _FILE_MAGIC
        self._begin()
        self.schema: Schema = self._reader.schema

    def _begin(self) -> None:
        ipc = arrow("ipc")
        opener = ipc.open_stream if self._is_stream else ipc.open_file
        self._reader = opener(self._data, options=ipc.IpcReadOptions(use_threads=False))
        self._next = 0

    def counts(self) -> np.ndarray:
        """The rows in each batch. Ask before any batch is read."""
        if self._is_stream:
            return np.array([batch.num_rows for batch in self._reader], np.int64)
        numbers = range(self._reader.num_record_batches)
        return np.array([self[number].num_rows for number in numbers], np.int64)

    def __getitem__(self, number: int) -> RecordBatch:
        if not self._is_stream:
            return self._reader.get_batch(number)
        if number < self._next:
            self._begin()
        skipped, self._next = number - self._next, number + 1
        if (batch := next(itertools.islice(self._reader, skipped, None), None)) is None:
            raise ValueError("it ends too soon")
        return batch


def _describe(file: File) -> tuple[Schema, list[int]]:
    def read() -> tuple[Schema, list[int]]:
        with blaming(file.path, "Arrow"):
            batches = _Batches(file)
            return batches.schema, cached_index(file, "arrow-batches-1", batches.counts).tolist()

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

    def __init__(self, patterns: Patterns, choice: Choice, scattered: bool) -> None:
        self.scattered = scattered
        listed = [path for item in folders.listed_paths(patterns) for path in _saved_files(item)]
        files, constants = folders.table_files(listed, ArrowDataset.suffixes)
        fetch_ahead([file.path for file in files])
        schemas, sizes = zip(*map(_describe, files), strict=True)
        super().__init__(files, schemas, sizes, constants, choice)

    def open(self) -> Reader:
        return unpacked.reader(self, self.scattered)

    def schema(self, number: int) -> Schema:
        return _Batches(self.files[number]).schema

    def decoder(self, number: int) -> Decoder:
        batches, names = _Batches(self.files[number]), self.stored_names(number)
        return lambda group: _pieces(batches[group].select(names))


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
            the order of the files, and False nothing.
        num_shards: The number of ranks that divide the rows into equal shares.
        shard_id: The share that this rank reads, from 0. Give it with ``num_shards``.
        column_types: The dtype to cast to, by column name. Cutting a fraction is an error.
        fill_values: The value for one that is null or absent, by column name.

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
    ) -> None:
        scattered = shuffle_mode(shuffle) not in (Shuffle.FALSE, Shuffle.FILES)
        source = ArrowSource(
            dataset_files, Choice(columns_list, column_types, fill_values), scattered
        )
        super().__init__(source, num_samples, num_parallel_workers, shuffle, num_shards, shard_id)

    @classmethod
    def from_path(cls, path: Path) -> ArrowDataset | None:
        return cls(path) if folders.holds(path, cls.suffixes) else None
