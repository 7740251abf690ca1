"""A column of dicts that have the same keys, kept as a column for each key."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from mploader.columns import columns
from mploader.columns.columns import Column, LazyColumn, Selection
from mploader.columns.nested import packed_plain
from mploader.columns.strings import packed_text


def _packed(part: Column) -> Column:
    return columns.packed(packed_plain(packed_text(part)))


class Fields(LazyColumn):
    """A column of dicts. ``parts`` has a column for each key: one or more, of one length."""

    dtype = np.dtype(object)

    def __init__(self, parts: dict[Any, Column]) -> None:
        self.parts = parts

    def __len__(self) -> int:
        return len(next(iter(self.parts.values())))

    @property
    def nbytes(self) -> int:
        return sum(map(columns.nbytes, self.parts.values()))

    def take(self, selection: Selection) -> Fields:
        return Fields({key: columns.take(part, selection) for key, part in self.parts.items()})

    def materialize(self) -> Fields:
        return Fields({key: _packed(part) for key, part in self.parts.items()})

    def rows(self) -> list[dict[Hashable, object]]:
        return self._dicts(columns.rows)

    def arguments(self) -> Iterator[dict[Hashable, object]]:
        return iter(self._dicts(columns.arguments))

    def _dicts(
        self, values_of: Callable[[Column], Iterable[object]]
    ) -> list[dict[Hashable, object]]:
        values = zip(*map(values_of, self.parts.values()), strict=True)
        return [dict(zip(self.parts, row, strict=True)) for row in values]

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Column | None:
        if len({tuple(part.parts) for part in parts}) > 1:
            return None
        keys = parts[0].parts
        return Fields({key: columns.concat([part.parts[key] for part in parts]) for key in keys})


def parts_of(column: Column, keys: Sequence[str]) -> list[Column] | None:
    """A column for each of ``keys``, or None unless every row is a dict.

    Raises:
        ValueError: If a row lacks one of them.
    """
    if isinstance(column, Fields):
        _require(keys, column.parts)
        return [column.parts[key] for key in keys]
    rows = [row for row in column if isinstance(row, dict)] if isinstance(column, list) else []
    if len(rows) < len(column):
        return None
    for row in rows:
        _require(keys, row)
    return [[row[key] for row in rows] for key in keys]


def _require(keys: Sequence[str], given: Collection[Hashable]) -> None:
    if missing := [key for key in keys if key not in given]:
        raise ValueError(f"a row's dict has the keys {list(given)}, and lacks {missing}")
