"""The base of sources whose rows lie in a list of files."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from mploader.columns import overheads
from mploader.columns.columns import bounds_of
from mploader.plan.source import Source
from mploader.sources.filesets import parts_of
from mploader.sources.perfile import shared
from mploader.storage import change_detection, mappings
from mploader.storage.change_detection import FileChanged
from mploader.storage.file import File

T = TypeVar("T")
_FEW_FILES = 8


class FileSource(Source):
    """Rows numbered through ``files``, which hold ``counts`` each.

    A subclass passes every read through ``verified``, and is then safe from files that change.
    """

    def __init__(self, files: Sequence[File], counts: Sequence[int] | np.ndarray) -> None:
        self.files, self.counts = shared(files), np.array(counts, np.int64)
        self.bounds = bounds_of(self.counts)

    def __len__(self) -> int:
        return int(self.bounds[-1])

    def file_of(self, rows: Any) -> Any:
        """The number of the file that holds a row, or each of some."""
        return self.bounds[1:].searchsorted(rows, "right")

    def locate(self, row: int) -> str:
        part = int(self.file_of(row))
        return f"row {row} (record {row - self.bounds[part]} of {self.files[part].path})"

    def file_at(self, row: int) -> str:
        return str(self.files[int(self.file_of(row))].path)

    def file_sizes(self) -> Iterable[tuple[str, int | None]]:
        originals = (file.original or file for file in self.files)
        return ((str(file.path), file.size) for file in originals)

    def verified(self, read: Callable[..., T], rows: np.ndarray, *more: object) -> T:
        """Return ``read(rows, *more)``, or raise if a file of those rows changed meanwhile."""
        mappings.guard()
        try:
            found = read(rows, *more)
        except Exception:
            self.verify(rows)  # a change would be the cause
            raise
        self.verify(rows)
        return found

    def verify_lazily(self, rows: np.ndarray) -> None:
        """Check these rows' files when the task ends, after lazy columns have read them."""
        mappings.guard()
        change_detection.check_later(lambda: self.verify(rows))

    def verify(self, rows: np.ndarray) -> None:
        """Raise ``FileChanged`` if one of these rows is in a file that has."""
        overheads.note(overheads.FILE_S * len(touched := self._touched(rows)))
        for part in touched:
            try:
                self.check_file(part)
            except FileChanged:
                for row in rows[self.file_of(rows) == part][:1].tolist():
                    self.check_file(part, row - int(self.bounds[part]))

    def check_file(self, part: int, record: int | None = None) -> None:
        """Check one file. Override this if a file's rows rest on other files too."""
        self.files[part].check(record)

    def _touched(self, rows: np.ndarray) -> Sequence[int]:
        """The files of these rows, and others too if it is quicker to check them than to tell."""
        if len(self.counts) <= _FEW_FILES:
            return range(len(self.counts))
        first, last = self.file_of([rows.min(), rows.max()]).tolist()
        if last - first < _FEW_FILES + len(rows) // 16:
            return range(first, last + 1)
        return parts_of(self.bounds, rows)[1]
