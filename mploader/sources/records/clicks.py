"""Click-through data as Wide&Deep's preprocessing leaves it. ``mploader.criteo`` is its front."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import numpy as np

from mploader import checks
from mploader.declared import Option
from mploader.formats.hdf5 import Catalog, Layout
from mploader.pipeline.dataset import Dataset
from mploader.pipeline.source import RootDataset
from mploader.plan.source import Reader, Source
from mploader.samplers import Shuffle
from mploader.sources.files import PathLike, files_below, folder
from mploader.sources.filesets import FileSampler
from mploader.sources.records.hdf5 import HDF5Source
from mploader.sources.records.mindrecord import MindSource, find_shards
from mploader.sources.records.packed import PackedDataset
from mploader.sources.records.tfrecord import TFRecordSource, is_tfrecord
from mploader.sources.schema import Field
from mploader.storage.file import File
from mploader.storage.remote import fetch_ahead

__all__: list[str] = []  # none of it belongs at the top level

FIELDS = 39
_WIDTHS = {"feat_ids": FIELDS, "feat_vals": FIELDS, "label": 1}
_DTYPES = {"feat_ids": "int32", "feat_vals": "float32", "label": "float32"}
_SIDECARS = (".idx", ".index", ".tfindex", ".json", ".txt", ".md5", ".sha256", ".crc", ".db")


class DataType(Option):
    """The format of the files that ``criteo.create_dataset`` reads. A member's name works too.

    Attributes:
        MINDRECORD: The files ``train_input_part.mindrecord*``, or the same with ``test``.
        TFRECORD: Files with ``tfrecord``, and ``train`` or ``test``, in their names.
        H5: Pairs of ``train_input_part_N.h5`` and ``train_output_part_N.h5``, or with ``test``.

    Example:
        >>> ml.criteo.DataType("h5")
        <DataType.H5: 3>
    """

    MINDRECORD, TFRECORD, H5 = 1, 2, 3


class CriteoDataset(RootDataset):
    """One epoch of ``criteo.create_dataset``."""

    def __init__(
        self,
        data_dir: PathLike,
        train_mode: bool,
        batch_size: int,
        data_type: DataType | int,
        line_per_sample: int,
        rank_size: int | None,
        rank_id: int | None,
    ) -> None:
        root, train = folder("data_dir", data_dir), checks.flag("train_mode", train_mode)
        if (rank_size is None) != (rank_id is None):
            raise ValueError(f"give both rank_size and rank_id, not {rank_size} and {rank_id}")
        checks.shards(rank_size, rank_id)
        if DataType(data_type) is DataType.H5:
            parts = Parts(root, train)
            self._batches = parts.batches(batch_size, train, train, rank_size or 1, rank_id or 0)
        else:
            source: MindSource | TFRecordSource
            if DataType(data_type) is DataType.MINDRECORD:
                source, packing = MindSource(_mindrecord_files(root, train), list(_WIDTHS)), None
            else:
                fields = [Field(name, np.dtype(kind), (-1,)) for name, kind in _DTYPES.items()]
                source = TFRecordSource(_tfrecord_files(root, train), fields)
                packing = source.packing()
            runs = packing.runs if packing else None
            order = train, None, rank_size, rank_id
            sampler = FileSampler(source.counts, *order, runs=runs, remainder="drop")
            records = _Rows(source, packing, sampler, None)
            self._batches = records.flatten(batch_size, _WIDTHS, line_per_sample, _DTYPES, True)
        super().__init__(self._batches.get_col_names(), build=self._batches._plan)
        self._batch_size = batch_size

    def _sources(self) -> list[Source]:
        return self._batches._sources()

    def _is_sharded(self) -> bool:
        return super()._is_sharded() or self._batches.is_sharded()

    def _is_shuffled(self) -> bool:
        return super()._is_shuffled() or self._batches.is_shuffled()


class _Rows(PackedDataset):
    """A source that is built already."""


def _usage(train: bool) -> str:
    return "train" if train else "test"


def _none_found(root: Path, wanted: str) -> FileNotFoundError:
    present = sorted(path.name for path in root.iterdir())
    return FileNotFoundError(
        f"{root} has no {wanted}. It holds {present[:8]}{' and more' * (len(present) > 8)}."
    )


def _tfrecord_files(root: Path, train: bool) -> list[File]:
    found = []
    for path in files_below(root):
        name = path.name.lower()
        sidecar = name.endswith(_SIDECARS) and not is_tfrecord(path)
        if "tfrecord" not in name or name.startswith(".") or sidecar:
            continue
        # The word itself decides where both occur, as in "latest_train" or "pretrained_test".
        usages = set(re.findall("train|test", name))
        if len(usages) > 1:
            usages = set(re.findall("(?<![a-z])(train|test)", name))
            if len(usages) != 1:
                raise ValueError(f"{path} could be for training or for testing; rename it")
        found += [path] * (_usage(train) in usages)
    if not found:
        raise _none_found(root, f"file whose name holds {_usage(train)!r} and 'tfrecord'")
    fetch_ahead(found)
    return [File.at(path) for path in sorted(found)]


def _mindrecord_files(root: Path, train: bool) -> list[File]:
    stem = f"{_usage(train)}_input_part.mindrecord"
    shards: dict[str, File] = {}
    for path in sorted(root.iterdir()):
        name = path.name.lower()
        if name.startswith(stem) and not name.endswith(_SIDECARS) and str(path) not in shards:
            shards |= {str(file.path): file for file in find_shards(path)}
    if not shards:
        raise _none_found(root, f"{stem}*")
    return list(shards.values())


class Parts(Source):
    """Pairs of pandas files: one of ids and values, and one of labels."""

    columns = ("ids", "weights", "labels")

    def __init__(self, root: Path, train: bool) -> None:
        found: dict[str, dict[int, Path]] = {"input": {}, "output": {}}
        pattern = re.compile(rf"{_usage(train)}_(input|output)_part_(\d+)\.h5")
        for path in root.iterdir():
            if match := pattern.fullmatch(path.name.lower()):
                twin = found[match[1]].setdefault(int(match[2]), path)
                if twin != path:
                    raise ValueError(f"{path} and {twin} are the same part; remove one")
        inputs, outputs = found.values()
        for number in sorted(inputs.keys() ^ outputs.keys()):
            lacking = "output" if number in inputs else "input"
            raise _none_found(root, f"{_usage(train)}_{lacking}_part_{number}.h5 for its twin")
        if not inputs:
            raise _none_found(root, f"{_usage(train)}_input_part_N.h5")
        fetch_ahead([*inputs.values(), *outputs.values()])
        self.inputs = HDF5Source([File.at(inputs[n]) for n in sorted(inputs)], _features)
        self.outputs = HDF5Source([File.at(outputs[n]) for n in sorted(inputs)], _labels)
        for part in np.flatnonzero(self.inputs.counts != self.outputs.counts).tolist():
            raise ValueError(
                f"{self.inputs.files[part].path} has {self.inputs.counts[part]:,} rows, but "
                f"{self.outputs.files[part].path} has {self.outputs.counts[part]:,}"
            )

    def __len__(self) -> int:
        return len(self.inputs)

    def open(self) -> Reader:
        inputs, outputs = self.inputs.open(), self.outputs.open()
        return lambda rows: {**inputs(rows), **outputs(rows)}

    def locate(self, row: int) -> str:
        return self.inputs.locate(row)

    def file_at(self, row: int) -> str:
        return self.inputs.file_at(row)

    def file_sizes(self) -> Iterable[tuple[str, int | None]]:
        return [*self.inputs.file_sizes(), *self.outputs.file_sizes()]

    def batches(
        self, size: int, shuffle_rows: bool, shuffle_parts: bool, ranks: int = 1, rank: int = 0
    ) -> Dataset:
        """Batch each row once.

        Ranks' shares differ by at most a row, and their steps not at all.
        """
        size, total = checks.integer("batch_size", size, 1), len(self)
        # Only where a rank cannot make the others' steps from its own rows is a row repeated.
        remainder: Literal["pad", "spread"] = "pad" if size == 1 or total < ranks else "spread"
        packing, options = self.inputs.packing(), dict[str, Any](within_files=shuffle_rows)
        mode = Shuffle.FILES if shuffle_parts else Shuffle.FALSE
        if packing and shuffle_rows:
            mode, options = Shuffle.GLOBAL, {"runs": packing.runs}
        order = mode, None, ranks, rank
        sampler = FileSampler(self.inputs.counts, *order, remainder=remainder, **options)
        rows = _Rows(self, packing, sampler, None)
        own, most = rows.get_dataset_size(), -(-total // ranks)
        if -(-own // size) == -(-most // size):
            return rows.batch(size)
        return rows.take(own - 1).batch(size) + rows.skip(own - 1).batch(size)


def _frame(catalog: Catalog, width: int) -> list[str]:
    if len(catalog.frames) != 1:
        raise ValueError(f"there must be one pandas frame, but there are {list(catalog.frames)}")
    (names,) = catalog.frames.values()
    for problem in filter(None, (catalog.columns[name].problem for name in names)):
        raise ValueError(f"a column {problem}")
    if len(names) != width:
        raise ValueError(f"the frame must have {width} column(s), but it has {len(names)}")
    return names


def _features(catalog: Catalog) -> dict[str, Layout]:
    names = _frame(catalog, 2 * FIELDS)
    return {
        "ids": catalog.matrix(names[:FIELDS], np.int32),
        "weights": catalog.matrix(names[FIELDS:], np.float32),
    }


def _labels(catalog: Catalog) -> dict[str, Layout]:
    return {"labels": catalog.matrix(_frame(catalog, 1), np.float32)}
