"""TFRecord files of ``tf.train.Example`` or ``SequenceExample``, plain or compressed."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mploader import checks
from mploader.columns.casts import BadRow
from mploader.columns.columns import Column, bounds_of
from mploader.columns.undecoded import Decode, Dtypes
from mploader.formats import compressed, tfrecord
from mploader.formats.channels import Feature
from mploader.formats.tfrecord import FeatureForm
from mploader.pipeline.graph import refuse_unequal_steps
from mploader.samplers import Shuffle
from mploader.sources import damage
from mploader.sources.files import PathLike
from mploader.sources.filesets import FileSampler, Patterns, by_part, expand
from mploader.sources.perfile import Indexes, shared
from mploader.sources.records.indexed import Locator, RecordSource
from mploader.sources.records.packed import HELD_BYTES, PackedDataset, Packing
from mploader.sources.records.streamed import TFRecordBlocks, first_records
from mploader.sources.schema import Field, Schema
from mploader.sources.streaming.source import BlockSampler, StreamedSource, is_streamed, read_whole
from mploader.storage import mappings
from mploader.storage.derived import cached_index
from mploader.storage.file import File

_ITEMS: Dtypes = {"bytes": np.dtype("u1"), "floats": np.dtype("f4"), "integers": np.dtype("i8")}
_SURVEY_BYTES, _SURVEY_RECORDS = 8 << 20, 1 << 16  # at a time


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
        self.keys, self.features = self._features(fields, columns_list)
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
    ) -> tuple[list[str], dict[str, Feature]]:
        """The names to look for in records, and how each column is read."""
        found = self._forms(fields)
        if fields is None:
            if not found:
                raise ValueError(
                    f"{self.locate(0)} is damaged, or is not a tf.train.Example with features"
                    if len(self)
                    else f"{self.files[0].path} has no records to take columns from; give a schema"
                )
            names = checks.columns("columns_list", columns_list or sorted(found), sorted(found))
            fields = [_default_field(name, found[name]) for name in names]
        forms = [found.get(f.name) or FeatureForm(f.name, False, None, False) for f in fields]
        keys = {key: n for n, key in enumerate(dict.fromkeys(each.name for each in forms))}
        features = {}
        for field, seen in zip(fields, forms, strict=True):
            number = keys[seen.name] + len(keys) * seen.is_list
            # A name that no record has is misspelt, and must not pass for an empty feature.
            optional = -1 in field.shape and field.name in found
            try:
                features[field.name] = _feature(field, seen, number, optional)
            except ValueError as error:
                raise ValueError(f"{self.locate(0)}: {error}") from None
        return list(keys), features

    def _forms(self, fields: Sequence[Field] | None) -> dict[str, FeatureForm]:
        """The features of all the records by column, or enough of them to describe ``fields``."""
        merged: dict[tuple[bool, str], FeatureForm] = {}
        for part in range(len(self.files)):
            for seen in self._survey(part):
                old = merged.get(key := (seen.is_list, seen.name), seen)
                several = old.several or seen.several
                merged[key] = seen._replace(kind=old.kind or seen.kind, several=several)
            typed = {seen.name for seen in merged.values() if seen.kind} if fields else ()
            if fields and all(field.name in typed for field in fields):
                break
        return {
            "feature_lists/" * (is_list and (False, name) in merged) + name: seen
            for (is_list, name), seen in merged.items()
        }

    def _survey(self, part: int) -> list[FeatureForm]:
        file, bounds, locate = self.files[part], self.indexes[part], _Inflater(self)

        def batches() -> Iterator[np.ndarray]:
            start, count = 0, len(bounds) - 1
            while start < count:
                stop = int(bounds.searchsorted(bounds[start] + _SURVEY_BYTES))
                stop = min(stop, start + _SURVEY_RECORDS, count)
                yield locate(np.arange(start, stop) + self.bounds[part])[0]
                start = stop

        def scan() -> np.ndarray:
            mappings.guard()
            found = tfrecord.survey(file.path, batches(), self.checksums)
            return np.frombuffer(json.dumps(found).encode(), np.uint8)

        kind = f"{tfrecord.SURVEY_KIND} {self.tolerant} {self.checksums}"
        kept = cached_index(file, kind, scan, bool(self.compressed[part]))
        return list(map(FeatureForm._make, json.loads(kept.tobytes())))

    def decoder(self) -> Decode:
        decode = tfrecord.decoder(self.keys, self.checksums, self.features.values())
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


def _default_field(name: str, seen: FeatureForm) -> Field:
    is_items = seen.kind == "bytes" and (seen.several or seen.is_list)
    return Field(name, np.dtype(object) if is_items else _ITEMS[seen.kind or "floats"], (-1,))


def _feature(field: Field, seen: FeatureForm, number: int, optional: bool) -> Feature:
    name, dtype, shape = field.name, field.dtype, field.shape
    text = dtype.kind in "SUO"
    usual: tfrecord.Kind = "floats" if dtype.kind == "f" else "integers"
    kind = seen.kind or ("bytes" if text or dtype == np.uint8 else usual)
    if not ((text or dtype.name in ("uint8", "int8")) if kind == "bytes" else not text):
        wanted = "string" if text else dtype
        raise ValueError(f"{name!r} holds {kind}, which cannot be read as the schema's {wanted}")
    if text:
        steps = seen.is_list and seen.several and dtype.kind == "O"
        return Feature(name, number, "strings", _ITEMS[kind], dtype, shape, steps, optional)
    if kind == "bytes":
        return Feature(name, number, kind, dtype, dtype, shape or (-1,), False, optional)
    item, steps = _ITEMS[kind] if kind == "floats" else None, seen.is_list and shape == (-1,)
    return Feature(name, number, kind, item, dtype, shape, steps, optional)


def _is_compressed(file: File, stated: str | None) -> bool:
    with open(file.path, "rb") as opened:
        return tfrecord.wrapping(file.path, opened.read(12), stated) is not None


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
        """Return these records end to end, and where each starts."""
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

    Each feature list of a ``SequenceExample`` is a column too, with an axis for its steps.

    Args:
        dataset_files: A path, a glob pattern or a list of them. The files are sorted.
        schema: A ``Schema`` or its JSON file. Without one, the columns are the features of all
            the records, sorted by name, as vectors of int64, float32 or uint8. One that ever holds
            several strings is a list of ``bytes``, and one that a record lacks is empty there.
        columns_list: The features to read, in this order. By default all are read.
        num_samples: The most rows in an epoch, counted after sharding. By default it is the
            schema's ``numRows``, or else all.
        num_parallel_workers: The pipeline's workers, or 0 to run in this process. The largest
            number in a pipeline wins, and by default ``config`` decides.
        shuffle: ``Shuffle.GLOBAL`` or True shuffles all rows in each epoch, ``Shuffle.FILES`` only
            the order of the files, and False nothing. ``Shuffle.BLOCKS`` shuffles as at a URL.
        num_shards: The number of ranks that divide the data.
        shard_id: The share that this rank reads, from 0. Give it with ``num_shards``.
        shard_equal_rows: With True each shard gets as many rows, and with False whole files. By
            default it gets whole files, unless they are shuffled and that would put ranks out of
            step.
        compression_type: "GZIP" or "ZLIB". It is detected if it is left out.
        verify_checksums: False checks only each record's length.
        index_file: What ``mploader index`` wrote, if that is not beside the files.

    Raises:
        ValueError: If a record is damaged, or does not fit the schema.

    Example:
        >>> paths = ml.NumpySlicesDataset({"ids": [[1, 2, 3, 4]]}).save("data.tfrecord")
        >>> schema = ml.Schema()
        >>> schema.add_column("ids", "int32", [2, 2])
        >>> [ids.tolist() for (ids,) in ml.TFRecordDataset("*.tfrecord", schema)]
        [[[1, 2], [3, 4]]]
    """

    source: TFRecordSource | StreamedSource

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
        index_file: PathLike | None = None,
    ) -> None:
        checks.shards(num_shards, shard_id)
        stated = str(compression_type).upper() if compression_type else None
        checks.choice("compression_type", stated, (None, "GZIP", "ZLIB"))
        fields = None
        if schema is not None:
            schema = Schema.of(schema)
            fields, num_samples = schema.select(columns_list), num_samples or schema.num_rows
        files = expand("dataset_files", dataset_files, fetch=False)
        checksums = checks.flag("verify_checksums", verify_checksums)
        shuffle = Shuffle.GLOBAL if shuffle is True or shuffle is None else Shuffle(shuffle)
        by_files = shard_equal_rows is False and (num_shards or 1) > 1
        if is_streamed(files, shuffle, index_file) and not by_files:
            first = TFRecordSource(
                [first_records(files, stated)], fields, columns_list, None, checksums
            )
            known = set(first.keys) if fields is None and not columns_list else None
            form = TFRecordBlocks(files, first.keys, first.features, known, stated, checksums)
            streamed = StreamedSource(form, index_file)
            blocks = BlockSampler(streamed, shuffle, num_samples, num_shards, shard_id)
            super().__init__(streamed, None, blocks, num_parallel_workers)
            return
        read_whole(files, shuffle, index_file, "a dataset with shard_equal_rows=False")
        source = TFRecordSource(files, fields, columns_list, stated, checksums)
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
