"""WebDataset: tar files in which neighbours with one name and different endings are a sample."""

from __future__ import annotations

import io
import itertools
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mploader import checks
from mploader.columns.columns import Column
from mploader.formats import tar
from mploader.plan.source import Reader
from mploader.sources import damage
from mploader.sources.base import FileSource
from mploader.sources.filesets import Patterns, expand
from mploader.sources.images.base import IMAGE_EXTENSIONS, ImageDataset, is_stray
from mploader.storage.derived import cached_index
from mploader.storage.file import File, without_waiting

KEY = "__key__"
_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")
_MOST_SHARDS = 1_000_000
_IMAGES = tuple(suffix[1:] for suffix in IMAGE_EXTENSIONS)
_INTEGERS = ("cls", "cls2", "class", "label", "index", "id")
_TEXTS = ("txt", "text", "caption", "transcript", "json")


def _unbraced(pattern: Any) -> list[Any]:
    """The paths that "train-{000..099}.tar" stands for."""
    match = _RANGE.search(pattern) if isinstance(pattern, str) else None
    if match is None or os.path.exists(pattern):
        return [pattern]
    count = math.prod(max(int(last) - int(first) + 1, 0) for first, last in _RANGE.findall(pattern))
    checks.integer(f"the number of files in {pattern}", count, 1, _MOST_SHARDS)
    numbers = range(int(match[1]), int(match[2]) + 1)
    before, after = pattern[: match.start()], _unbraced(pattern[match.end() :])
    return [f"{before}{number:0{len(match[1])}}{rest}" for number in numbers for rest in after]


def _scan(path: str) -> np.ndarray:
    """A record for each member, with the number of its sample."""
    records: list[tuple[Any, ...]] = []
    last, sample = None, -1
    for name, offset, size in tar.members(path):
        folder, slash, base = name.removeprefix(b"./").rpartition(b"/")
        stem, dot, ending = base.partition(b".")
        if stem and dot and not is_stray(os.fsdecode(base)) and not name.startswith(b"__MACOSX"):
            key = folder + slash + stem
            sample, last = sample + (key != last), key
            records.append((sample, offset, size, ending.lower(), key))
    ending_width, key_width = (max((len(r[i]) for r in records), default=1) or 1 for i in (3, 4))
    numbers = [("sample", "i8"), ("offset", "i8"), ("size", "i8")]
    return np.array(records, [*numbers, ("ending", f"S{ending_width}"), ("key", f"S{key_width}")])


def _default_columns(endings: list[str]) -> dict[str, list[str]]:
    columns: dict[str, list[str]] = {}
    for ending in sorted(endings, key=lambda e: (e not in _IMAGES, e != "cls", e)):
        name = "image" if ending in _IMAGES else "label" if ending == "cls" else ending
        columns.setdefault(name, []).append(ending)
    return columns


def _kind(endings: Sequence[str]) -> str:
    """The part after the last dot decides how a member is read, as in "left.depth.npy"."""
    return endings[0].rpartition(".")[2]


def _parser(kind: str) -> Callable[[np.ndarray], Any]:
    if kind in _INTEGERS:
        return lambda data: np.array(int(data.tobytes()), np.int32)
    if kind in _TEXTS:
        return lambda data: data.tobytes().decode("utf-8-sig")
    if kind == "npy":
        return lambda data: np.lib.format.read_array(io.BytesIO(data.data), allow_pickle=False)
    return lambda data: data


class TarShards(FileSource):
    """The samples in tar files. ``wanted`` gives the endings that may stand for each column."""

    def __init__(self, files: list[File], wanted: Mapping[str, list[str]] | None) -> None:
        indexes = [cached_index(f, "webdataset 1", lambda f=f: _scan(f.path)) for f in files]  # type: ignore[misc]
        keys = [index["key"][np.diff(index["sample"], prepend=-1) > 0] for index in indexes]
        self.keys = np.concatenate(keys)
        super().__init__(files, list(map(len, keys)))
        if not len(self.keys):
            raise ValueError(f"{files[0].path} holds no samples, such as 01.jpg with 01.cls")
        present = {os.fsdecode(e) for index in indexes for e in np.unique(index["ending"])}
        self.endings = wanted or _default_columns(list(present))
        self.columns = tuple(self.endings)
        causes: dict[int, str] = {}
        self.extents: dict[str, np.ndarray] = {}  # each sample's offset and size
        for name, endings in self.endings.items():
            if endings != [KEY]:
                if present.isdisjoint(endings):
                    raise ValueError(f"no member ends in {endings}; they end in {sorted(present)}")
                self.extents[name] = self._extents(indexes, endings, causes)
        self.damage = damage.Damage(causes)
        if not damage.is_tolerated():
            with damage.could_be_tolerated():
                self.damage.refuse(np.array(list(causes), np.int64), self.locate)

    def _extents(
        self, indexes: list[np.ndarray], endings: list[str], causes: dict[int, str]
    ) -> np.ndarray:
        extents = np.zeros((len(self), 2), np.int64)
        counts = np.zeros(len(self), np.int64)
        for index, first in zip(indexes, self.bounds, strict=False):
            ours = index[np.isin(index["ending"], list(map(os.fsencode, endings)))]
            extents[first + ours["sample"]] = np.column_stack([ours["offset"], ours["size"]])
            np.add.at(counts, first + ours["sample"], 1)
        for count in set(np.unique(counts).tolist()) - {1}:
            causes |= dict.fromkeys(
                np.flatnonzero(counts == count).tolist(),
                f"it has {count} members that end in {' or '.join(endings)}. A sample's members "
                "must be neighbours (tar --sort=name packs them so); columns_list chooses the "
                "endings to read.",
            )
        return extents

    def locate(self, row: int) -> str:
        path = self.files[self.file_of(row)].path
        return f"row {row} (sample {os.fsdecode(self.keys[row])!r} of {path})"

    def open(self) -> Reader:
        return lambda rows: self.verified(self._read, rows, self.columns)

    def _read(self, rows: np.ndarray, names: Sequence[str]) -> dict[str, Column]:
        self.damage.refuse(rows, self.locate)
        values: dict[str, list[Any]] = {name: [None] * len(rows) for name in names}
        stored = [(n, _parser(_kind(self.endings[n]))) for n in names if n in self.extents]
        in_file_order = sorted(zip(self.file_of(rows).tolist(), rows.tolist(), itertools.count()))
        for shard, group in itertools.groupby(in_file_order, lambda item: item[0]):
            with open(self.files[shard].path, "rb", 0, opener=without_waiting) as file:
                for (_, row, place), (name, parse) in itertools.product(group, stored):
                    offset, size = self.extents[name][row].tolist()
                    data = np.empty(size, np.uint8)
                    try:
                        if os.preadv(file.fileno(), [data.data], offset) != size:
                            raise ValueError("the file is cut short")
                        values[name][place] = parse(data)
                    except (ValueError, OverflowError, MemoryError) as error:
                        raise ValueError(f"{name!r} of {self.locate(row)}: {error}") from None
        columns: dict[str, Column] = dict(values)
        for name in names:
            if name not in self.extents:
                columns[name] = [os.fsdecode(key) for key in self.keys[rows]]
            elif _kind(self.endings[name]) in _INTEGERS:
                columns[name] = np.array(values[name], np.int32)
        return columns

    def labels(self, column: str) -> np.ndarray | None:
        checks.columns("class_column", column, self.columns)
        if _kind(self.endings[column]) not in _INTEGERS:
            return None
        parts = np.array_split(np.arange(len(self)), len(self) // 10_000 + 1)
        return np.concatenate([self.verified(self._read, rows, [column])[column] for rows in parts])


class WebDataset(ImageDataset):
    """The samples of uncompressed tar files, read in any order as if they were one folder.

    By default a sample's picture is the column ``image``, its ``.cls`` is ``label``, and any other
    member is named by its ending. A ``.cls`` is an int32, ``.txt`` and ``.json`` are strings,
    ``.npy`` is an array, and the rest are bytes.

    Args:
        dataset_files: Paths, glob patterns, or ranges such as ``train-{000..127}.tar``.
        columns_list: The members to read, which every sample must have. It is a list of endings, or
            a dict such as ``{"image": "jpg;png", "mask": "seg.png", "name": "__key__"}``.
        num_samples: The most rows in an epoch, counted after sharding. None or 0 keeps all.
        num_parallel_workers: The pipeline's workers, or 0 to run in this process. The largest
            number in a pipeline wins, and by default ``config`` decides.
        shuffle: Whether each epoch has a new random order. By default it has.
        sampler: A ``Sampler``, or row numbers, to use in place of ``shuffle`` and the shards.
        decode: Whether images are decoded to RGB. If not, each is its file's bytes.
        num_shards: The number of ranks that divide the rows into equal shares.
        shard_id: The share that this rank reads, from 0. Give it with ``num_shards``.

    Raises:
        ValueError: If a file is not an uncompressed tar file, or a sample lacks a chosen member.

    Example:
        >>> import pathlib, tarfile
        >>> with tarfile.open("train-0.tar", "w") as tar:
        ...     for name, content in [("a.txt", "a cat"), ("a.cls", "3")]:
        ...         _ = pathlib.Path(name).write_text(content)
        ...         tar.add(name)
        >>> samples = ml.WebDataset("train-*.tar", {"caption": "txt", "label": "cls"})
        >>> [(str(caption), int(label)) for caption, label in samples]
        [('a cat', 3)]
    """

    def __init__(
        self,
        dataset_files: Patterns,
        columns_list: Sequence[str] | Mapping[str, str] | None = None,
        num_samples: int | None = None,
        num_parallel_workers: int | None = None,
        shuffle: bool | None = None,
        sampler: Any = None,
        decode: bool = False,
        num_shards: int | None = None,
        shard_id: int | None = None,
    ) -> None:
        listed = dataset_files if isinstance(dataset_files, list | tuple) else [dataset_files]
        files = expand("dataset_files", [path for each in listed for path in _unbraced(each)])
        if columns_list and not isinstance(columns_list, Mapping):
            usual = {"image": ";".join(_IMAGES), "label": "cls;label"}
            columns_list = {n: usual.get(n, n) for n in checks.names("columns_list", columns_list)}
        wanted = {
            name: [ending.strip(". ").lower() for ending in str(endings).split(";")]
            for name, endings in dict(columns_list or {}).items()  # type: ignore[arg-type]
        }
        source = TarShards(files, wanted)
        self._reads(decode, None, *(n for n, e in source.endings.items() if _kind(e) in _IMAGES))
        order = shuffle, sampler, num_shards, shard_id
        super().__init__(source, None, num_samples, num_parallel_workers, *order)

    def num_classes(self) -> int | None:
        """One more than the highest label, which takes reading them all."""
        labels = self.source.labels("label") if "label" in self._columns else None
        return None if labels is None else int(labels.max()) + 1

    @classmethod
    def from_path(cls, path: Path) -> WebDataset | None:
        found = sorted(path.glob("*.tar")) if path.is_dir() else [path] * (path.suffix == ".tar")
        files = [file for file in found if file.is_file() and not is_stray(file.name)]
        return cls(files if len(files) > 1 else files[0]) if files else None
