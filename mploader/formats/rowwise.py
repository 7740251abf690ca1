"""Columns stored row by row, so that one read fetches a whole row.

A record is a header, with what each row has exactly one of, and then what is inside its lists and
strings. How much of that there is follows from the lengths that came before it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from mploader.columns.columns import bounds_of
from mploader.columns.gathering import take_at
from mploader.columns.layout import Encoded, Lists, Node, Numbers, Structs, sums
from mploader.columns.runs import copy_runs, runs_at
from mploader.columns.strings import Strings, spans_of
from mploader.workers.transport import slots

FORMAT_VERSION = 2
Counts = np.ndarray | None  # how many of a vector's items each row has, or None for one each
_BOOL, _BYTE, _LENGTH = np.dtype(bool), np.dtype(np.uint8), np.dtype(np.uint32)


def _may_be_null(node: Node) -> bool:
    return not isinstance(node, Numbers) or node.values.dtype.kind not in "fmM"


def _inner_counts(lengths: np.ndarray, counts: Counts) -> np.ndarray:
    return lengths if counts is None else sums(lengths, counts)


def _vectors(node: Node, counts: Counts, rows: int) -> Iterator[tuple[np.ndarray, Counts]]:
    """The vectors that make up a tree, in the order that ``_tree`` asks for them."""
    if _may_be_null(node) and counts is None:
        yield node.is_valid(), None
    elif _may_be_null(node):  # most lists have no nulls inside, and then spend no room on them
        yield (has_nulls := np.full(rows, node.valid is not None)), None
        yield (np.empty(0, bool) if node.valid is None else node.valid), counts * has_nulls
    if isinstance(node, Numbers):
        yield node.values, counts
    elif isinstance(node, Structs):
        for field in node.fields.values():
            yield from _vectors(field, counts, rows)
    else:
        assert isinstance(node, Lists | Encoded)
        lengths = node.lengths if isinstance(node, Lists) else node.runs.lengths()
        if lengths.max(initial=0) > np.iinfo(_LENGTH).max:
            raise ValueError("a value is too long to be copied")
        yield lengths.astype(_LENGTH), counts
        if isinstance(node, Lists):
            yield from _vectors(node.items, _inner_counts(lengths, counts), rows)
        else:
            runs = node.runs if node.runs.is_compact() else node.runs.compact()
            yield runs.data, _inner_counts(lengths, counts)


def _tree(
    model: Node, counts: Counts, rows: int, read: Callable[[np.dtype, Counts], np.ndarray]
) -> Node:
    valid = None
    if _may_be_null(model) and counts is None:
        valid = read(_BOOL, None)
    elif _may_be_null(model) and counts is not None and (has_nulls := read(_BOOL, None)).any():
        valid = np.ones(counts.sum(), bool)
        valid[has_nulls.repeat(counts)] = read(_BOOL, counts * has_nulls)
    node: Node
    if isinstance(model, Numbers):
        node = Numbers(read(model.values.dtype, counts))
    elif isinstance(model, Structs):
        fields = {name: _tree(field, counts, rows, read) for name, field in model.fields.items()}
        node = Structs(fields, rows if counts is None else int(counts.sum()))
    else:
        lengths = read(_LENGTH, counts).astype(np.int64)
        inner = _inner_counts(lengths, counts)
        if isinstance(model, Lists):
            node = type(model)(_tree(model.items, inner, rows, read), lengths, model.size)
        else:
            assert isinstance(model, Encoded)
            node = Encoded(Strings.packed(read(_BYTE, inner), bounds_of(lengths)), model.encoding)
    return node if valid is None or valid.all() else node.with_nulls(valid)


class RowFormat:
    """The row format of trees that have the types of ``model``'s, which are empty."""

    def __init__(self, model: Sequence[Node]) -> None:
        self._model = model
        vectors = (pair for tree in model for pair in _vectors(tree, None, 0))
        dtypes = [vector.dtype for vector, counts in vectors if counts is None]
        self._header = np.dtype([(str(number), dtype) for number, dtype in enumerate(dtypes)])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RowFormat) and self._types() == other._types()

    def _types(self) -> list[object]:
        return [tree.type for tree in self._model]

    def pack(self, trees: Sequence[Node]) -> tuple[np.ndarray, np.ndarray]:
        """The records end to end, and the span of each."""
        rows, names = len(trees[0]), iter(self._header.names or ())
        headers = np.empty(rows, self._header)
        parts = [(headers.view(np.uint8), np.full(rows, headers.itemsize))]
        for vector, counts in (pair for tree in trees for pair in _vectors(tree, None, rows)):
            if counts is None:
                headers[next(names)] = vector
            elif len(vector):
                parts.append((np.ascontiguousarray(vector).view(_BYTE), counts * vector.itemsize))
        bounds = bounds_of(np.sum([sizes for _, sizes in parts], axis=0))
        out, places = np.empty(bounds[-1], np.uint8), bounds[:-1].copy()
        for data, sizes in parts:
            copy_runs(data, bounds_of(sizes)[:-1], out, places, sizes)
            places += sizes
        return out, spans_of(bounds)

    def unpack(self, spans: np.ndarray) -> list[Node]:
        """The trees of the records that lie between these pairs of addresses."""
        headers = np.empty(len(spans), self._header)
        take_at(spans[:, 0], headers.view(np.uint8).reshape(len(spans), -1))
        names, places = iter(self._header.names or ()), spans[:, 0] + headers.itemsize

        def read(dtype: np.dtype, counts: Counts) -> np.ndarray:
            nonlocal places
            if counts is None:
                out = slots.empty((len(spans),), dtype)
                out[...] = headers[next(names)]
                return out
            starts, places = places, places + (sizes := counts * dtype.itemsize)
            if (places > spans[:, 1]).any():
                raise ValueError("a copy in the cache folder is damaged. Remove that folder.")
            return runs_at(starts, sizes).view(dtype)

        return [_tree(model, None, len(spans), read) for model in self._model]
