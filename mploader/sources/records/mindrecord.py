"""MindRecord sets, of file version 2 or 3."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mploader import checks
from mploader.columns import casts, columns
from mploader.columns.columns import Column
from mploader.columns.strings import Strings
from mploader.columns.undecoded import Decode, Dtypes
from mploader.formats import mindrecord
from mploader.formats.channels import Feature
from mploader.pipeline.source import SourceDataset
from mploader.plan.source import Reader
from mploader.samplers import Sampler, Shuffle, shuffle_mode
from mploader.sources import damage
from mploader.sources.files import resolve
from mploader.sources.filesets import FileSampler, Patterns, expand
from mploader.sources.perfile import Indexes, shared
from mploader.sources.records.indexed import Locator, RecordSource
from mploader.storage.derived import cached_index
from mploader.storage.file import File
from mploader.storage.remote import fetch_ahead

_LABEL_ROWS = 1 << 16


class MindSource(RecordSource):
    """The rows of MindRecord files, and then ``padding`` copies of ``sample``."""

    def __init__(
        self,
        files: Sequence[File],
        columns_list: checks.Names | None = None,
        sample: Mapping[str, object] | None = None,
        padding: int = 0,
    ) -> None:
        headers = [
            file.verified(functools.partial(mindrecord.read_header, file.path)) for file in files
        ]
        schemas = [{field.name: field for field in h.blobs + h.scalars} for h in headers]
        fields = schemas[0]
        for file, schema in zip(files, schemas, strict=True):
            if differing := sorted(dict(schema.items() ^ fields.items())):
                raise ValueError(
                    f"{file.path} and {files[0].path} differ in schema or file version, in the "
                    f"fields {differing}. Open them apart, and concat the datasets."
                )
        names = checks.columns("columns_list", columns_list or sorted(fields), sorted(fields))
        super().__init__(files, [h.rows for h in headers], {n: fields[n].dtype for n in names})
        self.headers, self.padding, self.tolerant = shared(headers), padding, damage.is_tolerated()
        with damage.could_be_tolerated():
            self.indexes = Indexes(self._index, len(files))
        self.sample = {} if sample is None else {n: _padding(fields[n], sample) for n in names}

    def __len__(self) -> int:
        return super().__len__() + self.padding

    def _index(self, part: int) -> np.ndarray:
        file, header = self.files[part], self.headers[part]
        return cached_index(
            file,
            mindrecord.INDEX_KIND + " tolerant" * self.tolerant,
            lambda: mindrecord.scan(file.path, header, file.map(), self.tolerant),
        )

    def decoder(self) -> Decode:
        locate = Locator(self, lambda part: (self.files[part].map(), self.indexes[part]), 4)
        header = self.headers[0]
        halves = list(zip(mindrecord.decoders(header), (header.blobs, header.scalars), strict=True))

        def decode(rows: np.ndarray, dtypes: Dtypes) -> Mapping[str, Column]:
            decoded: dict[str, Column] = {}
            located = locate(rows, (mindrecord.BLOB, mindrecord.RAW))
            for records, (decoder, fields) in zip(located, halves, strict=True):
                if wanted := [(f, dtypes[f.name]) for f in fields if f.name in dtypes]:
                    decoded |= decoder(records, wanted)
            return decoded

        return decode

    def open(self) -> Reader:
        read, stored = super().open(), int(self.bounds[-1])

        def read_padded(rows: np.ndarray) -> Mapping[str, Column]:
            real = rows < stored
            if real.all():
                return read(rows)
            extra, places = int((~real).sum()), np.argsort(np.argsort(~real, kind="stable"))
            found = read(rows[real]) if real.any() else {n: [] for n in self.columns}
            pads = {n: columns.take(v, np.zeros(extra, np.int64)) for n, v in self.sample.items()}
            return {n: columns.take(columns.concat([found[n], pads[n]]), places) for n in pads}

        return read_padded if self.padding else read

    def locate(self, row: int) -> str:
        return super().locate(row) if row < self.bounds[-1] else "padded_sample"

    def labels(self, column: str) -> np.ndarray | None:
        """A scalar field gives the classes even if it is not among the columns."""
        scalars = {field.name for field in self.headers[0].scalars}
        if column not in scalars or self.padding:
            return None
        read, parts = MindSource(self.files, [column]).open(), []
        for start in range(0, len(self), _LABEL_ROWS):
            rows = np.arange(start, min(start + _LABEL_ROWS, len(self)))
            values = columns.materialize(read(rows)[column])
            parts.append(np.array(values.tolist() if isinstance(values, Strings) else values))
        return np.concatenate(parts) if parts else None


def _padding(field: Feature, sample: Mapping[str, object]) -> Column:
    """A column of one row."""
    if field.name not in sample:
        raise ValueError(f"padded_sample has no {field.name!r}. Add it, or give columns_list.")
    value = sample[field.name]
    array = np.frombuffer(value, np.uint8) if isinstance(value, bytes) else np.asarray(value)
    if field.dtype.kind == "U" and array.dtype.kind == "U" and not array.ndim:
        return [str(value)]
    try:
        if field.dtype.kind == "U" or array.dtype.kind not in "biuf":
            raise ValueError(f"{field.name!r} is {value!r:.60}, which is not {field.dtype.name}")
        values = casts.cast(field.name, array.flatten(), array.size, field.dtype)
        return casts.shaped(field.name, values, np.array([array.size]), field.shape)
    except ValueError as error:
        raise ValueError(f"in padded_sample, {error}") from None


def find_shards(given: Patterns) -> list[File]:
    """Find the files to read.

    A list is those files in that order. One name is every shard of its set.
    """
    if isinstance(given, list | tuple):
        listed = expand("dataset_files", given, keep_order=True)
        return [file for file in listed if not _is_index(file.path)]
    name = given
    if isinstance(name, str | os.PathLike) and not (stem := resolve(name)).exists():
        firsts = (stem.parent / (stem.name + "0" * n) for n in range(1, 5))
        name = next((first for first in firsts if first.is_file()), name)  # as given to ``save``
    shards: dict[str, File] = {}
    for file in expand("dataset_files", name):
        if file.path in shards or _is_index(file.path):
            continue
        names = mindrecord.read_header(file.path).shards
        own = resolve(file.path)
        paths = [own.parent / shard for shard in names] if len(names) > 1 else [own]
        for path in paths:
            if not path.is_file() or own not in paths:
                raise FileNotFoundError(
                    f"{file.path} belongs to a set with the shard {path}, which is missing or "
                    "was renamed. Give a list of files to read exactly those."
                )
            shard = File.at(path)
            shards[shard.path] = shard
    fetch_ahead(shards)
    return list(shards.values())


def _is_index(path: str) -> bool:
    return str(path).endswith(".db") and not mindrecord.looks_like_shard(path)


class MindDataset(SourceDataset):
    """Rows of MindRecord files, with a column for each field. ``bytes`` are uint8 vectors.

    Args:
        dataset_files: One name, of any shard, opens the whole set. A list opens exactly those
            files.
        columns_list: The fields to read, in this order. By default all are read, sorted by name.
        num_parallel_workers: The pipeline's workers, or 0 to run in this process. The largest
            number in a pipeline wins, and by default ``config`` decides.
        shuffle: ``Shuffle.GLOBAL``, True or None shuffles all rows in each epoch, ``Shuffle.FILES``
            only the order of the files, and False nothing.
        num_shards: The number of ranks that divide the rows into equal shares.
        shard_id: The share that this rank reads, from 0. Give it with ``num_shards``.
        sampler: A ``Sampler``, or row numbers, to use in place of ``shuffle`` and the shards.
        padded_sample: A filler row, as a dict of values by column name.
        num_padded: The copies of ``padded_sample`` that are added before sharding.
        num_samples: The most rows in an epoch, counted after sharding. None or 0 keeps all.

    Raises:
        ValueError: If a file is damaged, or the padded rows do not divide into ``num_shards``.

    Example:
        >>> paths = ml.NumpySlicesDataset({"n": [1, 2, 3]}, shuffle=False).save("data.mindrecord")
        >>> [int(n) for (n,) in ml.MindDataset("data.mindrecord", shuffle=False)]
        [1, 2, 3]
    """

    def __init__(
        self,
        dataset_files: Patterns,
        columns_list: checks.Names | None = None,
        num_parallel_workers: int | None = None,
        shuffle: Any = None,
        num_shards: int | None = None,
        shard_id: int | None = None,
        sampler: Sampler | Iterable[int] | None = None,
        padded_sample: Mapping[str, object] | None = None,
        num_padded: int | None = None,
        num_samples: int | None = None,
    ) -> None:
        padding = checks.optional_integer("num_padded", num_padded) or 0
        if (padded_sample is None and padding) or (padded_sample and num_padded is None):
            raise ValueError("give both padded_sample and num_padded, or neither")
        if not (files := find_shards(dataset_files)):
            raise ValueError(f"{dataset_files} is only an index; give the file without .db")
        source = MindSource(files, columns_list, padded_sample, padding)
        if shuffle is not None and shuffle_mode(shuffle) in (Shuffle.FILES, Shuffle.INFILE):
            if sampler is not None:
                raise ValueError("sampler decides the order, so leave out shuffle")
            counts = [*source.counts, padding]
            sampler = FileSampler(counts, shuffle, num_samples, num_shards, shard_id)
            super().__init__(source, None, None, num_parallel_workers, sampler=sampler)
        else:
            order = shuffle, sampler, num_shards, shard_id
            super().__init__(source, None, num_samples, num_parallel_workers, *order)
        if padding and len(source) % (num_shards or 1):
            raise ValueError(
                f"{len(source) - padding} rows and num_padded={padding} do not divide into "
                f"{num_shards} shards"
            )

    @classmethod
    def from_path(cls, path: Path) -> MindDataset | None:
        """Return the dataset of a MindRecord set, or else None.

        Args:
            path: Any shard of the set, or a folder, whose first shard is taken.
        """
        listed = sorted(path.glob("[!.]*")) if path.is_dir() else [path]
        shards = (file for file in listed if file.is_file() and mindrecord.looks_like_shard(file))
        return next(map(cls, shards), None)
