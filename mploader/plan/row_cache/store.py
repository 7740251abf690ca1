"""Stores cached rows by number in shared memory, where every process can add some and read all.

A row's record is the offset of its layout, the shapes of its values, and then their bytes. It is
written first and entered in the index afterwards, with one store, so it is whole or it is absent.
"""

from __future__ import annotations

import itertools
import math
import pickle
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mploader.columns import columns
from mploader.columns.columns import Column, LazyGather, Ragged, Table
from mploader.columns.gathering import taken
from mploader.imaging.outlines import Outlines
from mploader.imaging.regions import Regions
from mploader.workers.transport import slots
from mploader.workers.transport.arena import ALIGNMENT, Arena

ABSENT, DROPPED = 0, -1  # in the index, where the rest are records' places in words
_HEAVY_BYTES = 1024  # from here on, a Python step for each row costs less than an index a byte
_MOST_TABLES = 64
_SCANNED_ROWS = 1 << 16
Sizes = TypeVar("Sizes", int, np.ndarray)
_BYTE = np.dtype(np.uint8)
Columns = dict[str, Column]


class _Entry(NamedTuple):
    """Describes how one column is stored. A row's layout is a tuple of these."""

    name: str
    form: str  # "array", "outlines" as their codes, or else "text" or "pickle" in a vector of bytes
    dtype: np.dtype
    rank: int


class _Views(list[np.ndarray]):
    """Large rows that may be views of the shared memory. ``_lent`` makes a safe column of them."""


class RowStore:
    """A store for the rows numbered below ``count``, or for as many as fit in the ``arena``."""

    def __init__(self, arena: Arena, count: int, key: object = None) -> None:
        """In an arena that ranks share, those that give the same ``key`` share the store.

        The index takes memory only where it is used.
        """

        def claim_index() -> tuple[int, int]:
            covered = min(count, (arena.size - arena.used) // (3 * ALIGNMENT))
            start = arena.claim(covered * ALIGNMENT) // ALIGNMENT
            return start, covered if (start + covered) * ALIGNMENT <= arena.size else 0

        self.arena, self.count = arena, count
        index: tuple[int, int] = arena.agreed(key, claim_index) if key else claim_index()
        self._start, self._covered = index
        self._forget()

    def _forget(self) -> None:
        self._layouts: dict[int, tuple[_Entry, ...]] = {}
        self._written: dict[tuple[_Entry, ...], int] = {}
        self._tables: dict[tuple[np.dtype, tuple[int, ...]], Table] = {}

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_layouts": {}, "_written": {}, "_tables": {}}

    @property
    def _index(self) -> np.ndarray:
        return self.arena.writable_words[self._start : self._start + self._covered]

    @property
    def is_full(self) -> bool:
        return self.arena.used >= self.arena.size

    def known(self) -> int:
        """How many rows need not be computed again."""
        return sum(int(np.count_nonzero(piece)) for piece in self._scanned())

    def is_complete(self) -> bool:
        return self._covered == self.count and all(piece.all() for piece in self._scanned())

    def _scanned(self) -> Iterator[np.ndarray]:
        """Reads the index in pieces. Reading it through the mapping would allocate unused pages."""
        for first in range(0, self._covered, _SCANNED_ROWS):
            count = min(self._covered - first, _SCANNED_ROWS)
            data = self.arena.read((self._start + first) * ALIGNMENT, count * ALIGNMENT)
            yield np.frombuffer(data, np.int64)

    def find(self, numbers: np.ndarray) -> np.ndarray:
        """Returns each row's place in the store, or ``ABSENT`` or ``DROPPED``."""
        if self._covered == self.count:
            return self._index[numbers]
        places, inside = np.zeros(len(numbers), np.int64), numbers < self._covered
        places[inside] = self._index[numbers[inside]]
        return places

    def mark(self, numbers: np.ndarray, places: np.ndarray | int) -> None:
        inside = numbers < self._covered
        self._index[numbers[inside]] = np.broadcast_to(places, numbers.shape)[inside]

    def put(self, numbers: np.ndarray, rows: Mapping[str, Column]) -> None:
        """Keep as many of these settled rows as fit. ``numbers`` are ascending."""
        if not self.is_full and (count := int(numbers.searchsorted(self._covered))):
            places = self.store(rows, count)
            self.mark(numbers[: len(places)], places)

    def store(self, rows: Mapping[str, Column], count: int) -> np.ndarray:
        """Write as many of the first ``count`` rows as fit, and return their places."""
        encoded = [_encoded(name, column) for name, column in rows.items()]
        layout = self._place_of(tuple(entry for entry, _ in encoded))
        shapes = [ragged.shapes for _, ragged in encoded]
        heads = np.column_stack([np.full(len(shapes[0]), layout), *shapes])
        parts = [(heads.ravel(), np.full(len(heads), heads[0].nbytes))]
        parts += [(r.values, r.shapes.prod(axis=1) * r.dtype.itemsize) for _, r in encoded]
        bounds = columns.bounds_of(np.sum([_padded(sizes) for _, sizes in parts], axis=0))
        records, starts = slots.empty((int(bounds[-1]),), _BYTE), bounds[:-1]
        for values, sizes in parts:
            _scatter(np.ascontiguousarray(values).view(_BYTE), sizes, records, starts)
            starts = starts + _padded(sizes)

        offset = self.arena.claim(int(bounds[count]))
        count = int(bounds[1 : count + 1].searchsorted(self.arena.size - offset, "right"))
        written = layout and count and self.arena.write(offset, records[: bounds[count]])
        return (offset + bounds[: count if written else 0]) // ALIGNMENT

    def _place_of(self, layout: tuple[_Entry, ...]) -> int:
        """Returns the offset of a layout. Each process writes its own copy, so that none waits."""
        if layout not in self._written:
            pickled = pickle.dumps([(e.name, e.form, e.dtype.str, e.rank) for e in layout])
            offset = self.arena.claim(len(pickled))
            self._written[layout] = offset if self.arena.write(offset, pickled) else 0
        return self._written[layout]

    def _layout_at(self, offset: int) -> tuple[_Entry, ...]:
        if offset not in self._layouts:
            entries = pickle.loads(self.arena.bytes[offset:].data)
            self._layouts[offset] = tuple(_Entry(n, f, np.dtype(d), r) for n, f, d, r in entries)
        return self._layouts[offset]

    def get(self, places: np.ndarray, others: Sequence[tuple[np.ndarray, Columns]] = ()) -> Columns:
        """The rows at ``places``. ``others`` fill those that are absent: (which ones, the rows).

        Images stay where they are until a transform reads them. Nothing can write to them.
        """
        stored = np.flatnonzero(places > ABSENT)
        offsets = taken(self.arena.words, places[stored])
        groups: dict[tuple[_Entry, ...], list[int]] = {}
        for offset in np.unique_values(offsets).tolist():
            groups.setdefault(self._layout_at(offset), []).append(offset)
        parts = list(others)
        for layout, copies in groups.items():
            chosen = stored if len(groups) == 1 else stored[np.isin(offsets, copies)]
            parts.append((chosen, self._read(layout, places[chosen])))
        if len(parts) == 1:
            return {name: _lent(column) for name, column in parts[0][1].items()}
        order = np.argsort(np.concatenate([chosen for chosen, _ in parts]))
        return {name: _merged([rows[name] for _, rows in parts], order) for name in parts[0][1]}

    def _read(self, layout: tuple[_Entry, ...], places: np.ndarray) -> Columns:
        ends = list(itertools.accumulate(entry.rank for entry in layout))
        heads = taken(self._table(np.dtype(np.int64), (ends[-1],)).parts[0], places + 1)
        starts, rows = places + (1 + ends[-1]), {}
        alike = (heads == heads[0]).all(axis=0).tolist()
        for entry, end in zip(layout, ends, strict=True):
            shapes = heads[:, end - entry.rank : end]
            sizes: Any
            if entry.form == "array" and all(alike[end - entry.rank : end]):
                shape = tuple(shapes[0].tolist())
                table, sizes = self._table(entry.dtype, shape), math.prod(shape)
                column: Column = (
                    LazyGather(table, starts) if shape else taken(table.parts[0], starts)
                )
            else:
                sizes = shapes.prod(axis=1)
                column = self._uneven(entry, starts * ALIGNMENT, shapes, sizes)
            rows[entry.name] = column
            starts = starts + _padded(sizes * entry.dtype.itemsize) // ALIGNMENT
        return rows

    def _table(self, dtype: np.dtype, shape: tuple[int, ...]) -> Table:
        """Views the arena as a table with a row of this shape at every word. The rows overlap."""
        if (table := self._tables.get((dtype, shape))) is None:
            if len(self._tables) > _MOST_TABLES:
                self._tables = {}
            memory = self.arena.bytes
            count = (len(memory) - math.prod(shape) * dtype.itemsize) // ALIGNMENT + 1
            strides = ALIGNMENT, *np.ndarray(shape, dtype, memory).strides
            table = Table([np.ndarray((count, *shape), dtype, memory, 0, strides)])
            self._tables[dtype, shape] = table
        return table

    def _uneven(
        self, entry: _Entry, starts: np.ndarray, shapes: np.ndarray, sizes: np.ndarray
    ) -> Column:
        memory, dtype = self.arena.bytes, entry.dtype
        if entry.form == "outlines":
            values = memory[columns.spans(starts, sizes * dtype.itemsize)]
            return Outlines(Ragged(values.view(dtype), np.ascontiguousarray(shapes)))
        if entry.form != "array":
            view = memory.data
            data = [
                view[a:b] for a, b in zip(starts.tolist(), (starts + sizes).tolist(), strict=True)
            ]
            if entry.form == "text":
                return [str(text, "utf-8", "surrogatepass") for text in data]
            return list(map(pickle.loads, data))
        if sizes.sum() * dtype.itemsize < _HEAVY_BYTES * len(sizes):
            values = memory[columns.spans(starts, sizes * dtype.itemsize)]
            return Ragged(values.view(dtype), np.ascontiguousarray(shapes))
        extents = zip(shapes.tolist(), starts.tolist(), strict=True)
        return _Views(np.ndarray(shape, dtype, memory, start) for shape, start in extents)


def _padded(sizes: Sizes) -> Sizes:
    return sizes + (ALIGNMENT - 1) & -ALIGNMENT


def _encoded(name: str, column: Column) -> tuple[_Entry, Ragged]:
    if isinstance(column, Outlines):
        return _Entry(name, "outlines", column.codes.dtype, 1), column.codes
    packed: Any = column
    if not isinstance(column, np.ndarray | Ragged):
        column = column if isinstance(column, list) else columns.rows(column)
        packed = Ragged.of(column)
    if packed is not None and packed.dtype.kind in "biufcmM":
        if isinstance(packed, np.ndarray):
            packed = Ragged.of_array(packed)
        return _Entry(name, "array", packed.dtype, packed.shapes.shape[1]), packed
    values = column if isinstance(column, list) else columns.rows(column)
    if is_text := all(map(_is_text, values)):
        data = [str(value).encode("utf-8", "surrogatepass") for value in values]
    else:
        data = [pickle.dumps(value, 4) for value in values]  # 5 would keep arrays read-only
    lengths = np.array([[len(item)] for item in data], np.int64)
    vector = Ragged(np.frombuffer(b"".join(data), _BYTE), lengths)
    return _Entry(name, "text" if is_text else "pickle", _BYTE, 1), vector


def _is_text(value: object) -> bool:
    return type(value) is str or (
        type(value) is np.ndarray and not value.ndim and value.dtype.kind == "U"
    )


def _scatter(values: np.ndarray, sizes: np.ndarray, out: np.ndarray, starts: np.ndarray) -> None:
    """Copy each run of ``sizes`` bytes to its start."""
    if (sizes == sizes[0]).all():
        size = int(sizes[0])
        windows = np.ndarray((len(out) - size + 1, size), _BYTE, out, 0, (1, 1))
        windows[starts] = values[: len(sizes) * size].reshape(len(sizes), size)
    elif len(values) < _HEAVY_BYTES * len(sizes):
        out[columns.spans(starts, sizes)] = values[: sizes.sum()]
    else:
        for start, size, end in zip(starts, sizes, sizes.cumsum(), strict=True):
            out[start : start + size] = values[end - size : end]


def _lent(column: Column) -> Column:
    """Makes a column that cannot write to the store: images become lazy, and other views copies."""
    if not isinstance(column, _Views):
        return column
    views = list(column)
    pictures = Regions.of(views) if np.ndim(views[0]) > 1 else None
    return pictures or Ragged.of(views) or [view.copy() for view in views]


def _merged(parts: list[Column], order: np.ndarray) -> Column:
    """The parts' rows in ``order``, with no copy of the heavy ones."""
    if all(isinstance(part, _Views) or _is_heavy(part) for part in parts):
        rows = [row for part in parts for row in _unmoved(part)]
        return _lent(_Views(rows[index] for index in order.tolist()))
    return columns.take(columns.concat([_lent(part) for part in parts]), order)


def _is_heavy(part: Column) -> bool:
    if isinstance(part, LazyGather):
        return math.prod(part.row_shape) * part.dtype.itemsize > 16 * _HEAVY_BYTES
    is_numbers = isinstance(part, np.ndarray | Ragged) and part.dtype.kind in "iuf"
    return is_numbers and columns.nbytes(part) > _HEAVY_BYTES * len(part)


def _unmoved(part: Column) -> list[np.ndarray]:
    if isinstance(part, LazyGather):
        return [part.table.parts[0][index] for index in part.indices.tolist()]
    return part if isinstance(part, _Views) else columns.rows(part)
