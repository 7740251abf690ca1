"""What the sources of lines and tables share: rows numbered through several files."""

from __future__ import annotations

import itertools
import os
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from mploader.columns.columns import Column
from mploader.columns.strings import Strings
from mploader.formats.containers import plain_name
from mploader.pipeline.source import SourceDataset
from mploader.plan.source import Reader
from mploader.samplers import Shuffle
from mploader.sources import damage
from mploader.sources.base import FileSource
from mploader.sources.filesets import FileSampler
from mploader.sources.perfile import Indexes, shared
from mploader.sources.streaming.source import BlockSampler, StreamedSource
from mploader.sources.tables.textfiles import Scan, TextFile
from mploader.storage.file import File, without_waiting
from mploader.transforms.base import in_groups
from mploader.workers.transport import slots


def groups_of(numbers: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each distinct number, and the positions that hold it, in order."""
    if (numbers == numbers[0]).all():
        yield int(numbers[0]), np.arange(len(numbers))
        return
    order = np.argsort(numbers, kind="stable")
    edges = [0, *(np.flatnonzero(np.diff(numbers[order])) + 1).tolist(), len(order)]
    for start, stop in itertools.pairwise(edges):
        yield int(numbers[order[start]]), order[start:stop]


class SpanSource(FileSource):
    """Rows that are each a span of bytes."""

    def fetch(self, rows: np.ndarray, stored: Callable[[int], tuple[File, np.ndarray]]) -> Strings:
        """The records' bytes, in order, with nothing but line feeds between them.

        ``stored`` gives a file and the spans of its records. Files are read and not mapped, so
        what has been read does not stay in this process's memory. They are not yet verified.
        """
        from mploader.kernels.text import lines

        numbers = self.file_of(rows)
        spans, places = (slots.empty((len(rows), 2), np.int64) for _ in range(2))
        groups = [(number, chosen, *stored(number)) for number, chosen in groups_of(numbers)]
        for number, chosen, _, index in groups:
            whole = slice(None) if len(groups) == 1 else chosen
            spans[whole] = index.take(rows[whole] - self.bounds[number], axis=0)
        data = slots.empty((lines.place(numbers, spans, places),), np.uint8)
        for _, chosen, file, _ in groups:
            descriptor = without_waiting(file.path)
            try:
                complete = lines.fetch(descriptor, chosen, spans, places, data)
            finally:
                os.close(descriptor)
            if not complete:
                raise OSError(f"the system could not read all that was asked of {file.path}")
        return Strings(data, places)


class RecordSource(SpanSource):
    """Text files, each with the scan that finds its records."""

    faulty = "it is not UTF-8 text"  # what an empty span means

    def __init__(self, files: Sequence[TextFile], scans: Sequence[Scan]) -> None:
        numbers = {scan: number for number, scan in enumerate(dict.fromkeys(scans))}
        self._scans, self._scan_of = list(numbers), np.array([numbers[scan] for scan in scans])
        self._units = {n: file.unit for n, file in enumerate(files) if file.unit != "line"}
        self.files = plain = shared([file.plain for file in files])
        with damage.could_be_tolerated():
            self.indexes = Indexes(self.scan, len(files))
        super().__init__(plain, self.indexes.lengths())
        self.damage = damage.Damage(
            {
                int(self.bounds[number]) + row: cause
                for number, scan in enumerate(scans)
                for row, cause in (
                    self.faults(number, self.indexes[number]) if scan.tolerant else ()
                )
            }
        )

    def _text_file(self, number: int) -> TextFile:
        return TextFile(self.files[number], self._units.get(number, "line"))

    def scan(self, number: int) -> np.ndarray:
        """The span of each record of a file."""
        return self._scans[self._scan_of[number]].index(self._text_file(number))

    def faults(self, number: int, index: np.ndarray) -> Iterator[tuple[int, str]]:
        """Yield each record of a file that a tolerant scan found to be damaged, and how."""
        rows = np.flatnonzero(index[:, 0] == index[:, 1]).tolist()
        return zip(rows, itertools.repeat(self.faulty), strict=False)

    def records(self, rows: np.ndarray) -> Strings:
        return self.verified(self.fetch, rows, lambda n: (self.files[n], self.indexes[n]))

    def where(self, row: int) -> str:
        number = int(self.file_of(row))
        file = self._text_file(number)
        try:
            file.plain.check()
            return file.where(int(self.indexes[number][row - self.bounds[number], 0]))
        except OSError:  # its lines have moved
            return f"{file.path}, record {row - self.bounds[number]}"

    def locate(self, row: int) -> str:
        return f"row {row} ({self.where(row)})"


class ParsedSource(RecordSource):
    """Records that a parser turns into columns. ``layouts`` says how, for each file.

    Records of files with equal layouts are parsed in one call.
    """

    def __init__(
        self, files: Sequence[TextFile], scans: Sequence[Scan], layouts: Sequence[Hashable]
    ) -> None:
        super().__init__(files, scans)
        numbers = {layout: number for number, layout in enumerate(dict.fromkeys(layouts))}
        self.layouts: list[Any] = list(numbers)
        self._layout_of = np.array([numbers[layout] for layout in layouts])

    @abstractmethod
    def parse(self, records: Strings, layout: Any) -> list[Column]:
        """A column for each of ``columns``, or a ``ValueError``."""

    def explain(self, row: int, layout: Any, error: ValueError) -> str:
        """Why ``parse`` refused this row."""
        return str(error)

    def open(self) -> Reader:
        return self._read

    def _read(self, rows: np.ndarray) -> dict[str, Column]:
        self.damage.refuse(rows, self.where)
        if len(self.layouts) == 1:
            values = self._parsed(rows)
        else:
            groups = [chosen for _, chosen in groups_of(self._layout_of[self.file_of(rows)])]
            values = in_groups(groups, lambda chosen: self._parsed(rows[chosen]))
        return dict(zip(self.columns, values, strict=True))

    def _parsed(self, rows: np.ndarray) -> list[Column]:
        layout = self.layouts[self._layout_of[self.file_of(rows[0])]]
        return naming_the_row(
            rows,
            lambda some: self.parse(self.records(some), layout),
            lambda row, error: f"{self.where(row)}: {self.explain(row, layout, error)}",
        )


def naming_the_row(
    rows: np.ndarray,
    attempt: Callable[[np.ndarray], list[Column]],
    message: Callable[[int, ValueError], str],
) -> list[Column]:
    """Return ``attempt(rows)``, or raise with the ``message`` of the first row that fails it."""
    try:
        return attempt(rows)
    except ValueError as error:
        if len(rows) == 1:
            raise ValueError(message(int(rows[0]), error)) from None
        failure = error
    for half in np.array_split(rows, 2):
        naming_the_row(half, attempt, message)
    raise failure


class FileDataset(SourceDataset, abstract=True):
    """Orders and shards files as MindSpore does its text files, or else in blocks."""

    suffixes: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self,
        source: FileSource | StreamedSource,
        num_samples: int | None,
        num_parallel_workers: int | None,
        shuffle: Shuffle | bool,
        num_shards: int | None,
        shard_id: int | None,
    ) -> None:
        order = shuffle, num_samples, num_shards, shard_id
        sampler = (
            BlockSampler(source, *order)
            if isinstance(source, StreamedSource)
            else FileSampler(source.counts, *order)
        )
        super().__init__(source, None, None, num_parallel_workers, sampler=sampler)

    @classmethod
    def files_at(cls, path: Path) -> list[Path]:
        """Return the files that are named like this kind of data.

        Args:
            path: A file, or a folder of them.
        """
        listed = sorted(path.glob("[!._]*")) if path.is_dir() else [path]
        named = (p for p in listed if plain_name(p.name).endswith(cls.suffixes))
        return [file for file in named if file.is_file()]

    @classmethod
    def from_path(cls, path: Path) -> FileDataset | None:
        make: Any = cls
        return make(files) if (files := cls.files_at(path)) else None
