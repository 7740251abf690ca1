"""TFRecord files of ``tf.train.Example``, plain or compressed."""

from __future__ import annotations

import ctypes
import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mploader import checks
from mploader.columns.casts import BadRow
from mploader.columns.columns import Column, bounds_of
from mploader.columns.undecoded import Decode, Dtypes
from mploader.formats import compressed, tfrecord
from mploader.formats.channels import Feature
from mploader.pipeline.graph import refuse_unequal_steps
from mploader.samplers import Shuffle
from mploader.sources import damage
from mploader.sources.files import PathLike
from mploader.sources.filesets import FileSampler, Patterns, by_part, expand
from mploader.sources.perfile import Indexes, shared
from mploader.sources.records.indexed import Locator, RecordSource
from mploader.sources.records.packed import HELD_BYTES, PackedDataset, Packing
from mploader.sources.schema import Field, Schema
from mploader.storage.derived import cached_index
from mploader.storage.file import File

_ITEMS: Dtypes = {"bytes": np.dtype("u1"), "floats": np.dtype("f4"), "integers": np.dtype("i8")}
_DESCRIBED_RECORDS = 100  # searched for the type of a feature that the first leaves empty


class TFRecordSource(RecordSource):
    def __init__(
        self,
        files: Sequence[File],
        fields: Sequence[Field] | None,
        columns_list: checks.Names | None = None,
        compression: str | None = None,
        checksums: bool = True,
    ) -> None:
        self.files, self.checksums, self.tolerant = shared(files), checksums, damage.is_tolerated()
        self.compressed = np.array([_is_compressed(file, compression) for file in files])
        # One pass over a compressed file finds both its access points and its records.
        self._scanned: dict[int, np.ndarray] = {}
        with damage.could_be_tolerated():
            self.points = Indexes(self._points, len(files))
            self.indexes = Indexes(self._index, len(files))
        super().__init__(self.files, np.array(self.indexes.lengths()) - 1, {})
        self.content_bytes = sum(int(self.indexes[part][-1]) for part in range(len(files)))
        self.streamed = bool(self.compressed.any()) and self.content_bytes > HELD_BYTES
        self.features = self._features(fields, columns_list)
        self.dtypes = {name: feature.dtype for name, feature in self.features.items()}
        self.columns = tuple(self.features)

    def _points(self, part: int) -> np.ndarray:
        """The access points of a compressed file, and none for another."""
        if not self.compressed[part]:
            return np.zeros(0)
        file = self.files[part]

        def scan() -> np.ndarray:
            scanner = tfrecord.Scanner(file.path, file.size, self.tolerant)
            try:
                points = compressed.access_points(file.path, scanner.feed)
            except ValueError as error:
                if ", record " in str(error):
                    raise
                raise ValueError(
                    f"{error}, in or after record {max(scanner.count - 1, 0)}"
                ) from None
            self._scanned[part] = self._kept(part, scanner.bounds)
            return points

        return cached_index(file, compressed.INDEX_KIND, scan, True)

    def _index(self, part: int) -> np.ndarray:
        """The bounds of a file's records."""

        def scan() -> np.ndarray:
            file = self.files[part]
            scanner = tfrecord.Scanner(file.path, file.size, self.tolerant)
            if self.compressed[part]:
                for piece in compressed.Inflated(file.path, self.points[part]).pieces():
                    scanner.feed(piece)
            else:
                scanner.feed(file.map())
            return scanner.bounds()

        return self._scanned.pop(part) if part in self._scanned else self._kept(part, scan)

    def _kept(self, part: int, scan: Callable[[], np.ndarray]) -> np.ndarray:
        kind = tfrecord.INDEX_KIND + " tolerant" * self.tolerant
        return cached_index(self.files[part], kind, scan, bool(self.compressed[part]))

    def _features(
        self, fields: Sequence[Field] | None, columns_list: checks.Names | None
    ) -> dict[str, Feature]:
        lists = self._describe()
        if fields is None:
            if not lists:
                raise ValueError(
                    f"{self.locate(0)} is not a tf.train.Example with features"
                    if len(self)
                    else f"{self.files[0].path} has no records to take columns from; give a schema"
                )
            names = checks.columns("columns_list", columns_list or sorted(lists), sorted(lists))
            fields = [Field(name, _ITEMS[lists[name] or "floats"], (-1,)) for name in names]
        features = {}
        for number, field in enumerate(fields):
            name, dtype, shape = field.name, field.dtype, field.shape
            text = dtype.kind in "SU"
            storage: Any = lists.get(name) or (
                "bytes"
                if text or dtype == np.uint8
                else "floats"
                if dtype.kind == "f"
                else "integers"
            )
            if (text or dtype.name in ("uint8", "int8")) if storage == "bytes" else not text:
                item = None if storage == "integers" else _ITEMS[storage]
            else:
                raise ValueError(
                    f"{self.locate(0)}: {name!r} holds {storage}, which cannot be read as the "
                    f"schema's {'string' if text else dtype}"
                )
            if text:
                storage = "strings"
            elif storage == "bytes":
                item, shape = dtype, shape or (-1,)
            features[name] = Feature(name, number, storage, item, dtype, shape)
        return features

    def _describe(self) -> dict[str, str | None]:
        """The first record's features, and the kind of list that each holds."""
        from mploader.kernels.records.tfrecord import verify_record

        lists: dict[str, str | None] = {}
        locate = _Inflater(self)

        def copied(rows: np.ndarray) -> np.ndarray:
            address, length = locate(rows)[0, 0].tolist()
            return np.frombuffer(
                bytearray((ctypes.c_char * length).from_address(address)), np.uint8
            )

        for row in range(min(len(self), _DESCRIBED_RECORDS)):
            record = self.verified(copied, np.array([row]))
            if verify_record(record, self.checksums):
                if self.tolerant:
                    continue
                raise ValueError(
                    f"{self.locate(row)}: its data does not match its checksum, so it is damaged"
                )
            found = tfrecord.describe(record)
            lists = {name: kind or found.get(name) for name, kind in (lists or found).items()}
            if all(lists.values()):
                break
        return lists

    def decoder(self) -> Decode:
        decode = tfrecord.decoder(self.columns, self.checksums)
        locate: Callable[[np.ndarray], np.ndarray]
        locate = _Inflater(self) if self.streamed else Locator(self, self._load, 1)

        def decode_rows(rows: np.ndarray, dtypes: Dtypes) -> Mapping[str, Column]:
            return decode(locate(rows)[0], [(self.features[n], d) for n, d in dtypes.items()])

        return decode_rows

    def _load(self, part: int) -> tuple[np.ndarray, np.ndarray]:
        file, bounds = self.files[part], self.indexes[part]
        if not self.compressed[part]:
            return file.map(), bounds
        content = compressed.Inflated(file.path, self.points[part]).read(0, int(bounds[-1]))
        return np.frombuffer(content, np.uint8), bounds

    def place(self, part: int, record: int) -> str:
        return f"{super().place(part, record)} at byte {self.indexes[part][record]:,}"

    def packing(self) -> Packing | None:
        if not self.streamed:
            return None
        runs = []
        for part in range(len(self.files)):
            bounds, points = self.indexes[part], self.points[part]
            spaced = np.arange(0, bounds[-1], compressed.SPACING)
            starts = bounds.searchsorted(points["plain"] if len(points) else spaced)
            runs.append(np.diff(np.union1d(starts, [0, len(bounds) - 1])))
        return Packing(runs, self.content_bytes // len(self))


def _is_compressed(file: File, stated: str | None) -> bool:
    with open(file.path, "rb") as opened:
        head = opened.read(12)
    found = compressed.wrapping(head)
    if found and tfrecord.starts_with_record(head):  # a length can look like either
        found = None
    if stated and head and found != stated:
        actual = f"it is {found}" if found else "it is not compressed"
        raise ValueError(f"compression_type is {stated!r}, but of {file.path} {actual}")
    return found is not None


class _Inflater:
    """Finds records in compressed files. It inflates only those asked for, a run at a time."""

    def __init__(self, source: TFRecordSource) -> None:
        self._source = source
        self._reader: compressed.Inflated | None = None  # of the last file, to go on from there
        self._held: list[np.ndarray] = []

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        source, records = self._source, np.empty((1, len(rows), 2), np.int64)
        self._held = []
        for part, positions, numbers in by_part(source.bounds, rows):
            file, bounds, points = source.files[part], source.indexes[part], source.points[part]
            starts, lengths = bounds[numbers], bounds[numbers + 1] - bounds[numbers]
            if not len(points):
                data = file.map()
            else:
                data, starts = self._inflate(file, bounds, points, numbers)
            if (wrong := (starts < 0) | (lengths < 0) | (starts > len(data) - lengths)).any():
                raise BadRow(
                    np.arange(len(rows))[positions][wrong.argmax()], "it lies outside the file"
                )
            self._held.append(data)
            records[0, positions, 0], records[0, positions, 1] = starts + data.ctypes.data, lengths
        return records

    def _inflate(
        self, file: File, bounds: np.ndarray, points: np.ndarray, numbers: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """These records end to end, and where each starts."""
        if self._reader is None or self._reader.path != file.path:
            self._reader = compressed.Inflated(file.path, points)
        unique, inverse = np.unique(numbers, return_inverse=True)
        starts, stops = bounds[unique], bounds[unique + 1]
        gaps = np.flatnonzero(starts[1:] != stops[:-1])
        runs = zip(
            starts[np.r_[0, gaps + 1]].tolist(), stops[np.r_[gaps, -1]].tolist(), strict=True
        )
        content = b"".join(itertools.chain(*itertools.starmap(self._reader.pieces, runs)))
        return np.frombuffer(content, np.uint8), bounds_of(stops - starts)[inverse]


class TFRecordDataset(PackedDataset):
    """Rows of TFRecord files of ``tf.train.Example`` records, with a column for each feature.

    Args:
        dataset_files: A path, a glob pattern or a list of them. The files are sorted.
        schema: A ``Schema`` or its JSON file. Without one, the columns are the first record's
            features, sorted by name, as vectors of int64, float32 or uint8.
        columns_list: The features to read, in this order. By default all are read.
        num_samples: The most rows in an epoch, counted after sharding. By default it is the
            schema's ``numRows``, or else all.
        num_parallel_workers: The pipeline's workers, or 0 to run in this process. The largest
            number in a pipeline wins, and by default ``config`` decides.
        shuffle: ``Shuffle.GLOBAL`` or True shuffles all rows in each epoch, ``Shuffle.FILES`` only
            the order of the files, and False nothing.
        num_shards: The number of ranks that divide the data.
        shard_id: The share that this rank reads, from 0. Give it with ``num_shards``.
        shard_equal_rows: With True each shard gets as many rows, and with False whole files. By
            default it gets whole files, unless they are shuffled and that would put ranks out of
            step.
        compression_type: "GZIP" or "ZLIB". It is detected if it is left out.
        verify_checksums: False checks only each record's length.

    Raises:
        ValueError: If a record is damaged, lacks a feature or does not fit the schema.

    Example:
        >>> paths = ml.NumpySlicesDataset({"ids": [[1, 2, 3, 4]]}).save("data.tfrecord")
        >>> schema = ml.Schema()
        >>> schema.add_column("ids", "int32", [2, 2])
        >>> [ids.tolist() for (ids,) in ml.TFRecordDataset("*.tfrecord", schema)]
        [[[1, 2], [3, 4]]]
    """

    source: TFRecordSource

    def __init__(
        self,
        dataset_files: Patterns,
        schema: Schema | PathLike | None = None,
        columns_list: checks.Names | None = None,
        num_samples: int | None = None,
        num_parallel_workers: int | None = None,
        shuffle: Shuffle | bool = Shuffle.GLOBAL,
        num_shards: int | None = None,
        shard_id: int | None = None,
        shard_equal_rows: bool | None = None,
        *,
        compression_type: str | None = None,
        verify_checksums: bool = True,
    ) -> None:
        checks.shards(num_shards, shard_id)
        stated = str(compression_type).upper() if compression_type else None
        checks.choice("compression_type", stated, (None, "GZIP", "ZLIB"))
        fields = None
        if schema is not None:
            schema = Schema.of(schema)
            fields, num_samples = schema.select(columns_list), num_samples or schema.num_rows
        files = expand("dataset_files", dataset_files)
        checksums = checks.flag("verify_checksums", verify_checksums)
        source = TFRecordSource(files, fields, columns_list, stated, checksums)
        shuffle = Shuffle.GLOBAL if shuffle is True or shuffle is None else Shuffle(shuffle)
        if shard_equal_rows is None:
            shard_equal_rows = _needs_equal_rows(source.counts, num_shards or 1, shuffle)
        packing = source.packing()
        order = shuffle, num_samples, num_shards, shard_id, shard_equal_rows
        sampler = FileSampler(source.counts, *order, runs=packing.runs if packing else None)
        super().__init__(source, packing, sampler, num_parallel_workers)

    @classmethod
    def from_mindspore(cls, saved: dict[str, Any], dialect: str) -> dict[str, Any]:
        path, text = saved.pop("schema_file_path", None), saved.pop("schema_json_string", None)
        return saved | {"schema": Schema(json.loads(text)) if text else path or saved.get("schema")}

    @classmethod
    def from_path(cls, path: Path) -> TFRecordDataset | None:
        """Return the dataset of a TFRecord file, or else None.

        Args:
            path: The file, or a folder, whose files are read if they hold records.
        """
        listed = sorted(path.glob("[!.]*")) if path.is_dir() else [path]
        found = [file for file in listed if file.is_file() and is_tfrecord(file)]
        return cls(found) if found else None


def is_tfrecord(path: Path) -> bool:
    with open(path, "rb") as file:
        head = file.read(12)
    if compressed.wrapping(head) and ".tfrec" in path.name.lower():
        return True
    # No record is a terabyte long, which spares loading the kernels for most other files.
    return head[5:8] == bytes(3) and tfrecord.starts_with_record(head)


def _needs_equal_rows(counts: np.ndarray, shards: int, shuffle: Shuffle) -> bool:
    rows = [int(counts[shard::shards].sum()) for shard in range(shards)]
    if len(set(rows)) == 1:
        return False
    if not shuffle and len(counts) >= shards:
        refuse_unequal_steps(
            f"whole files give the shards {min(rows):,} to {max(rows):,} rows, so ranks will take "
            "different numbers of steps. Set shard_equal_rows to True, or to False to accept that."
        )
    return bool(shuffle)
