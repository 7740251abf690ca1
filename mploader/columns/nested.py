"""The column of values that have nulls or nesting.

One rule decides a row's form, from that row alone. Numbers or text that fill a rectangle are an
array, and bytes are a uint8 vector. Any other value is *plain*: lists, dicts, None and scalars.
A user's function is given it as it is, and an iterator gives it in an array of objects.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Self

import numpy as np

from mploader.columns import columns
from mploader.columns.columns import Column, LazyColumn, Ragged, Selection, bounds_of
from mploader.columns.layout import Encoded, Lists, Maps, Node, Numbers, Structs, sums
from mploader.columns.plain import boxed, is_boxed
from mploader.columns.runs import are_equal
from mploader.columns.strings import Strings


def column_of(tree: Node) -> Column:
    """Makes the simplest column that holds these values: ``Nested`` only if a row is plain."""
    shapes, are_arrays = _shapes(tree)
    return _arrays(tree, shapes) if are_arrays.all() and _has_arrays(tree) else Nested(tree)


def levels_of(tree: Node) -> tuple[list[Lists], Node]:
    """The lists from the outermost inwards, and what the innermost holds."""
    levels = []
    while type(tree) is Lists:
        levels.append(tree)
        tree = tree.items
    return levels, tree


def _has_arrays(tree: Node) -> bool:
    """Whether a value of this type can be an array."""
    levels, leaf = levels_of(tree)
    if isinstance(leaf, Encoded):
        return leaf.encoding == "text" or (leaf.encoding == "bytes" and not levels)
    return isinstance(leaf, Numbers)


def _shapes(tree: Node) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's shape, (rows, rank), and whether it is an array of that shape."""
    levels, leaf = levels_of(tree)
    shapes = np.empty((len(tree), len(levels)), np.int64)
    if not _has_arrays(tree):
        return shapes, np.zeros(len(tree), bool)
    are_arrays = tree.is_valid()
    if not levels:
        return shapes, are_arrays
    shapes[:, 0] = counts = levels[0].lengths
    for axis, level in enumerate(levels[1:], 1):
        filled = counts > 0
        shapes[:, axis] = level.size or 0
        shapes[filled, axis] = level.lengths[bounds_of(counts)[:-1][filled]]
        if level.valid is not None or not are_equal(level.lengths):
            odd = (shapes[:, axis].repeat(counts) != level.lengths) | ~level.is_valid()
            are_arrays = are_arrays & (sums(odd, counts) == 0)
        counts = sums(level.lengths, counts)
    if leaf.valid is not None:
        are_arrays = are_arrays & (sums(~leaf.valid, counts) == 0)
    return shapes, are_arrays


def _arrays(tree: Node, shapes: np.ndarray) -> Column:
    levels, leaf = levels_of(tree)
    if isinstance(leaf, Numbers):
        sizes = [level.size or 0 for level in levels]
        return leaf.values.reshape(len(tree), *sizes) if all(sizes) else Ragged(leaf.values, shapes)
    assert isinstance(leaf, Encoded)
    if leaf.encoding == "text":
        return Strings(leaf.runs.data, leaf.runs.spans, shapes)
    runs = leaf.runs
    is_whole = runs.data.flags.writeable and runs.is_compact()
    return Ragged((runs if is_whole else runs.compact()).data, runs.lengths()[:, None])


class Nested(LazyColumn):
    """The values of ``tree``, of which some are plain. ``column_of`` makes it."""

    dtype = np.dtype(object)

    def __init__(self, tree: Node) -> None:
        self.tree = tree

    def __len__(self) -> int:
        return len(self.tree)

    @property
    def nbytes(self) -> int:
        return self.tree.nbytes

    def take(self, selection: Selection) -> Column:
        return column_of(self.tree.take(selection))

    def materialize(self) -> Nested:
        return Nested(self.tree.compact())

    def rows(self) -> list[object]:
        return self._values(boxed)

    def arguments(self) -> Iterator[object]:
        return iter(self._values(None))

    def _values(self, box: Callable[[object], np.ndarray] | None) -> list[object]:
        shapes, are_arrays = _shapes(self.tree)
        if not are_arrays.any():
            return [*map(box, self.tree.tolist())] if box else self.tree.tolist()
        chosen = np.flatnonzero(are_arrays)
        arrays = iter(columns.rows(_arrays(self.tree.take(chosen), shapes[chosen])))
        others = self.tree.take(np.flatnonzero(~are_arrays)).tolist()
        plain = map(box, others) if box else iter(others)
        return [next(arrays if is_array else plain) for is_array in are_arrays.tolist()]

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Column | None:
        if len({part.tree.type for part in parts}) > 1:
            return None
        return Nested(parts[0].tree.join([part.tree for part in parts]))

    def stack(self, bounds: np.ndarray) -> Column | None:
        if not isinstance(levels_of(self.tree)[1], Structs | Maps):
            return None  # it may have numbers to stack, which each batch's own values decide
        return Nested(Lists(self.tree, np.diff(bounds)))


def packed_plain(column: Column) -> Column:
    """Puts a list of plain values, as a user's function returned them, in one buffer.

    They may have any mix of types and keys, which pickle keeps and a tree would not.
    """
    if not isinstance(column, list) or not column or not all(map(is_boxed, column)):
        return column
    if any(row.ndim > 1 for row in column):
        return column
    return Nested(Encoded.of([pickle.dumps(row.tolist(), 5) for row in column], "pickle"))
