"""What the writers of record files share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from mploader.columns import casts
from mploader.columns.casts import BadRow, cut
from mploader.columns.columns import Column, bounds_of


@dataclass(frozen=True)
class Values:
    """Rows of a column: their ``values`` end to end, and their ``shapes``, (rows, rank).

    Every block of one column has the same rank and dtype, but for the width of text.
    """

    name: str
    values: np.ndarray
    shapes: np.ndarray

    @property
    def counts(self) -> np.ndarray:
        return self.shapes.prod(axis=1)

    @property
    def rank(self) -> int:
        return int(self.shapes.shape[1])

    @property
    def is_text(self) -> bool:
        return self.values.dtype.kind in "SUT"

    def refusal(self, why: str) -> BadRow:
        shape = self.shapes[0].tolist()
        return BadRow(0, f"{self.name!r} is {self.values.dtype} {shape}, and {why}")

    def exactly(self, dtype: DTypeLike) -> np.ndarray:
        return casts.cast(self.name, self.values, self.counts, np.dtype(dtype), rounding=False)

    def strings(self) -> list[bytes]:
        """Every item, as UTF-8 if it is text."""
        items: list[bytes] = []
        try:
            for item in self.values.tolist():
                items.append(item if isinstance(item, bytes) else item.encode())
        except UnicodeEncodeError as error:
            row = np.cumsum(self.counts).searchsorted(len(items), "right")
            raise BadRow(row, f"{self.name!r} cannot be UTF-8 ({error.reason})") from None
        return items

    def row_bytes(self, dtype: DTypeLike) -> list[memoryview]:
        values = np.ascontiguousarray(self.exactly(dtype))
        return cut(values.view(np.uint8).data, bounds_of(self.counts) * values.itemsize)

    def packed_integers(self, kernel: Callable[..., None]) -> list[memoryview]:
        """Return each row as ``kernel`` packs it, in at most ten bytes a value and five more."""
        values, bounds = np.array(self.exactly(np.int64)), bounds_of(self.counts)
        out, ends = np.zeros(10 * len(values) + 5 * len(bounds), np.uint8), np.zeros_like(bounds)
        kernel(values, bounds, out, ends[1:])
        return cut(out.data, ends)


class FileWriter(ABC):
    """Writes ``paths``, and any files that belong beside them. It keeps none of them open."""

    def __init__(self, paths: Sequence[Path], compression: str | None) -> None:
        self.paths, self.compression = paths, compression

    @classmethod
    def names(cls, name: str, count: int) -> list[str]:
        """The files' names: ``a.b`` is ``a-00000-of-00002.b`` and so on, if there are several."""
        stem, dot, suffix = name.partition(".")
        numbered = [f"{stem}-{n:05}-of-{count:05}{dot}{suffix}" for n in range(count)]
        return numbered if count > 1 else [name]

    @classmethod
    def companions(cls, name: str) -> list[str]:
        return []

    @abstractmethod
    def add(self, file: int, columns: Mapping[str, Column]) -> None:
        """Add rows to a file. One that cannot be stored is a ``BadRow``."""

    @abstractmethod
    def finish(self) -> None:
        """Complete every file. At least one row has been written, but maybe not to each."""


class Writer(FileWriter):
    """Writes a format in which all rows of a column are arrays of one dtype and rank."""

    def __init__(self, paths: Sequence[Path], compression: str | None) -> None:
        super().__init__(paths, compression)
        self._first_rows: dict[str, Values] = {}

    def add(self, file: int, columns: Mapping[str, Column]) -> None:
        self.write(file, {name: self._values(name, column) for name, column in columns.items()})

    def _values(self, name: str, rows: Column) -> Values:
        column = Values(name, *casts.flat(name, rows))
        first = Values(name, column.values[:0].copy(), column.shapes[:1].copy())
        known = self._first_rows.setdefault(name, first)
        now, before = column.values.dtype, known.values.dtype
        if casts.kind(now) != casts.kind(before) or column.rank != known.rank:
            raise BadRow(0, casts.changed(name, now, column.shapes[0], before, known.shapes[0]))
        return column

    @abstractmethod
    def write(self, file: int, columns: Mapping[str, Values]) -> None:
        """Do what ``add`` does, for columns that agree with their first rows."""
