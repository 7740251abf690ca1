"""WebDataset: tar files in which members with one name and different endings are a sample."""

from __future__ import annotations

import copy
import functools
import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import bracex
import numpy as np

from mploader import checks
from mploader.columns.columns import Column
from mploader.columns.layout import Numbers
from mploader.columns.nested import column_of
from mploader.columns.plain import boxed
from mploader.formats import containers, tar, webdataset
from mploader.plan.source import Reader
from mploader.samplers import Sampler, Shuffle, shuffle_mode
from mploader.sources import damage
from mploader.sources.base import FileSource
from mploader.sources.files import PathLike
from mploader.sources.filesets import FileSampler, Patterns, expand
from mploader.sources.images import members
from mploader.sources.images.base import ImageDataset, is_stray
from mploader.sources.images.members import ABSENT, IMAGES, INTEGERS, KEY, kind_of
from mploader.sources.images.streamed import TarBlocks
from mploader.sources.streaming.source import BlockSampler, StreamedSource, is_streamed
from mploader.storage.derived import cached_index
from mploader.storage.file import File, without_waiting

_MOST_SHARDS = 1_000_000


def unbraced(pattern: PathLike) -> Sequence[PathLike]:
    """The paths that "{train,val}-{000..099}.tar" stands for."""
    text = os.fspath(pattern) if isinstance(pattern, Path) else pattern
    if not isinstance(text, str) or "{" not in text or os.path.exists(text):
        return [pattern]
    try:
        return bracex.expand(text, keep_escapes=True, limit=_MOST_SHARDS)
    except bracex.ExpansionLimitException:
        raise ValueError(
            f"the number of files in {text} is over the limit of {_MOST_SHARDS:,}"
        ) from None


def _index(file: File) -> np.ndarray:
    def scan() -> np.ndarray:
        return webdataset.index(tar.members(file), members.is_stray_name)

    return cached_index(file, webdataset.INDEX_KIND, scan)


class TarShards(FileSource):
    """The samples in tar files. ``wanted`` gives the endings that may stand for each column."""

    def __init__(self, files: list[File], wanted: Mapping[str, list[str]] | None) -> None:
        files = list(map(containers.unpacked, files))
        indexes = list(map(_index, files))
        keys = [index["key"][np.diff(index["sample"], prepend=-1) > 0] for index in indexes]
        self.keys = np.concatenate(keys)
        super().__init__(files, list(map(len, keys)))
        if not len(self.keys):
            raise ValueError(f"{self._path(0)} holds no samples, such as 01.jpg with 01.cls")
        present = {os.fsdecode(e) for index in indexes for e in np.unique(index["ending"])}
        self.endings = wanted or members.default_columns(indexes, present)
        self.columns = tuple(self.endings)
        causes: dict[int, str] = {}
        self.extents: dict[str, np.ndarray] = {}  # each sample's offset and size
        for name, endings in self.endings.items():
            if endings != [KEY]:
                if present.isdisjoint(endings):
                    raise ValueError(f"no member ends in {endings}; they end in {sorted(present)}")
                found = [members.extents(index, endings) for index in indexes]
                self.extents[name], counts = map(np.concatenate, zip(*found, strict=True))
                causes |= members.miscounted(counts, endings, bool(wanted))
        self.damage = damage.Damage(causes)

    @functools.cached_property
    def strict(self) -> TarShards:
        """The same samples, where one that lacks a member which most have cannot be read."""
        twin, causes = copy.copy(self), dict(self.damage.causes)
        for name, extents in self.extents.items():
            lacking = np.flatnonzero(extents[:, 1] == ABSENT).tolist()
            if 2 * len(lacking) < len(self):
                cause = f"it lacks {name!r}, which most samples have"
                causes = dict.fromkeys(lacking, cause) | causes
        twin.damage = damage.Damage(causes)
        return twin

    def _path(self, shard: int) -> str:
        return (self.files[shard].original or self.files[shard]).path

    def file_at(self, row: int) -> str:
        return str(self._path(self.file_of(row)))

    def locate(self, row: int) -> str:
        path = self.file_at(row)
        return f"row {row} (sample {os.fsdecode(self.keys[row])!r} of {path})"

    def open(self) -> Reader:
        return lambda rows: self.verified(self._read, rows, self.columns)

    def _read(self, rows: np.ndarray, names: Sequence[str]) -> dict[str, Column]:
        self.damage.refuse(rows, self.locate)
        values: dict[str, list[Any]] = {name: [boxed(None)] * len(rows) for name in names}
        stored = [(n, members.parser(kind_of(self.endings[n]))) for n in names if n in self.extents]
        in_file_order = sorted(zip(self.file_of(rows).tolist(), rows.tolist(), itertools.count()))
        for shard, group in itertools.groupby(in_file_order, lambda item: item[0]):
            with open(self.files[shard].path, "rb", 0, opener=without_waiting) as file:
                for (_, row, place), (name, parse) in itertools.product(group, stored):
                    offset, size = self.extents[name][row].tolist()
                    if size == ABSENT:
                        continue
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
            elif kind_of(self.endings[name]) in INTEGERS:
                present = self.extents[name][rows, 1] != ABSENT
                numbers = np.zeros(len(rows), np.int32)
                numbers[present] = list(itertools.compress(values[name], present))
                columns[name] = column_of(Numbers(numbers).with_nulls(present))
        return columns

    def labels(self, column: str) -> np.ndarray | None:
        checks.columns("class_column", column, self.columns)
        known = self.known_labels(column)
        return known if known is not None and len(known) == len(self) else None

    def known_labels(self, column: str) -> np.ndarray | None:
        """The labels of the samples that have one, or None if the column holds no integers."""
        if kind_of(self.endings[column]) not in INTEGERS:
            return None
        labelled = np.flatnonzero(self.extents[column][:, 1] != ABSENT)
        parts = np.array_split(labelled, len(labelled) // 10_000 + 1)
        return np.concatenate([self.verified(self._read, rows, [column])[column] for rows in parts])


class WebDataset(ImageDataset):
    """The samples of tar files, read in any order as if they were one folder.

    By default a sample's picture is the column ``image``, its ``.cls`` is ``label``, and any other
    member is named by its ending. A ``.cls`` is an int32, ``.txt`` and ``.json`` are strings,
    ``.npy`` is an array, and the rest are bytes. A member that a sample lacks is None; but
    while bad samples are passed over, a sample that lacks what most samples have is one of them.

    Args:
        dataset_files: Paths, glob patterns, or braces as in ``{train,val}-{000..127}.tar``. A
            compressed file is unpacked once into the cache.
        columns_list: The members to read. A sample that lacks one of these is a bad sample. It is a
            list of endings, or a dict
            such as ``{"image": "jpg;png", "mask": "seg.png", "name": "__key__"}``.
        num_samples: The most rows in an epoch, counted after sharding. None or 0 keeps all.
        num_parallel_workers: The pipeline's workers, or 0 to run in this process. The largest
            number in a pipeline wins, and by default ``config`` decides.
        shuffle: True, the default, shuffles all rows in each epoch, ``Shuffle.BLOCKS`` shuffles as
            at a URL, ``Shuffle.FILES`` only the order of the files, and False nothing.
        sampler: A ``Sampler``, or row numbers, to use in place of ``shuffle`` and the shards.
        decode: Whether images are decoded to RGB. If not, each is its file's bytes.
        num_shards: The number of ranks that divide the rows into equal shares.
        shard_id: The share that this rank reads, from 0. Give it with ``num_shards``.
        index_file: What ``mploader index`` wrote, if that is not beside the files.

    Raises:
        ValueError: If a file is not a tar file. When it is read, if a sample lacks a chosen member.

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

    source: TarShards | StreamedSource

    def __init__(
        self,
        dataset_files: Patterns,
        columns_list: Sequence[str] | Mapping[str, str] | None = None,
        num_samples: int | None = None,
        num_parallel_workers: int | None = None,
        shuffle: Shuffle | bool | None = None,
        sampler: Sampler | Iterable[int] | None = None,
        decode: bool = False,
        num_shards: int | None = None,
        shard_id: int | None = None,
        *,
        index_file: PathLike | None = None,
    ) -> None:
        listed: Sequence[Any]  # expand checks them
        listed = dataset_files if isinstance(dataset_files, list | tuple) else [dataset_files]
        paths = [path for each in listed for path in unbraced(each)]
        files = expand("dataset_files", paths, fetch=False)
        if columns_list and not isinstance(columns_list, Mapping):
            usual = {"image": ";".join(IMAGES), "label": "cls;label"}
            columns_list = {n: usual.get(n, n) for n in checks.names("columns_list", columns_list)}
        wanted = {
            name: [ending.strip(". ").lower() for ending in str(endings).split(";")]
            for name, endings in dict(columns_list or {}).items()  # type: ignore[arg-type]
        }
        source: TarShards | StreamedSource
        endings: Mapping[str, list[str]]
        own: Sampler | None = None
        mode = shuffle_mode(True if shuffle is None else shuffle)
        if is_streamed(files, shuffle, index_file):
            source = StreamedSource(form := TarBlocks(files, wanted), index_file)
            endings = form.endings
            own = BlockSampler(source, mode, num_samples, num_shards, shard_id)
        else:
            source = TarShards(files, wanted)
            endings = source.endings
            if mode in (Shuffle.FILES, Shuffle.INFILE):
                own = FileSampler(source.counts, mode, num_samples, num_shards, shard_id)
        self._reads(decode, None, *(name for name in endings if kind_of(endings[name]) in IMAGES))
        if own is not None and sampler is None:
            super().__init__(source, None, None, num_parallel_workers, sampler=own)
        else:
            order = shuffle, sampler, num_shards, shard_id
            super().__init__(source, None, num_samples, num_parallel_workers, *order)

    def num_classes(self) -> int | None:
        """One more than the highest label, which takes reading them all. None if it is streamed."""
        if isinstance(self.source, StreamedSource) or "label" not in self._columns:
            return None
        labels = self.source.known_labels("label")
        return None if labels is None else int(labels.max()) + 1

    @classmethod
    def from_path(cls, path: Path) -> WebDataset | None:
        listed = sorted(path.glob("*")) if path.is_dir() else [path]
        named = (file for file in listed if containers.plain_name(file.name).endswith(".tar"))
        files = [file for file in named if file.is_file() and not is_stray(file.name)]
        return cls(files if len(files) > 1 else files[0]) if files else None
