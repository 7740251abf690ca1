"""Transforms that make a recommender's dense and sparse features of a table's columns."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from mploader import checks
from mploader.columns import columns
from mploader.columns.columns import Column, Ragged
from mploader.columns.layout import Encoded, Lists, Numbers
from mploader.columns.nested import Nested, column_of
from mploader.columns.plain import is_boxed, unboxed
from mploader.columns.runs import are_equal
from mploader.columns.strings import Strings, are_all_str, as_strings, frozen
from mploader.columns.values import common_dtype, family, is_untyped
from mploader.randomness.draws import Draws
from mploader.transforms.base import ArrayTransform, Transform, in_groups
from mploader.workers.transport import slots


class _EachItem(Transform, abstract=True):
    """Treats all of a block's items at once, whatever the shapes of its rows. Nulls stay null."""

    @abstractmethod
    def _items(self, items: np.ndarray | Strings, shapes: np.ndarray | None) -> np.ndarray:
        """A vector with a result for each item. ``shapes`` are the rows', where they have any."""

    def apply(self, draws: Draws, values: list[Column]) -> list[Column]:
        column = values[0] if isinstance(values[0], Strings) else columns.materialize(values[0])
        if isinstance(column, Nested):
            return [column_of(self._tree(column.tree))]
        if isinstance(column, list):
            if len(column) == 1 and is_boxed(column[0]) and unboxed(column[0]) is None:
                return [column]
            if len(column) == 1:
                column = np.asarray(columns.rows(column)[0])[None]
            elif packed := Ragged.of(column) or (are_all_str(column) and Strings.of(column)):
                column = packed
            else:
                rows = list(np.arange(len(column))[:, None])
                return in_groups(rows, lambda row: self.apply(draws, [columns.take(column, row)]))
        if column.dtype.kind in "SUT":
            column = as_strings(column) or column
        if isinstance(column, np.ndarray):
            shapes = np.array([column.shape[1:]], np.int64)
            return [self._items(column.reshape(-1), shapes).reshape(column.shape)]
        assert isinstance(column, Ragged | Strings)
        shapes = column.shapes
        results = self._items(column.values if isinstance(column, Ragged) else column, shapes)
        if not shapes.shape[1] or (shapes.shape[1] == 1 and are_equal(shapes[:, 0])):
            return [results.reshape(len(shapes), *shapes[0])]
        return [Ragged(results, shapes)]

    def _tree(self, tree: object) -> Lists | Numbers:
        if isinstance(tree, Lists):
            return Lists(self._tree(tree.items), tree.lengths).with_nulls(tree.valid)
        if not isinstance(tree, Numbers | Encoded):
            raise TypeError(f"{self.label} takes numbers, text or lists of them")
        items = tree.values if isinstance(tree, Numbers) else tree.runs
        return Numbers(self._items(items, None)).with_nulls(tree.valid)


class HashBuckets(_EachItem):
    """Turns each integer or string into an int64 from 0 up to a number of buckets.

    It takes rows of any shape, and gives the same buckets on every machine and in every version.

    Args:
        num_buckets: The number of buckets, or a list with one for each item of a row's last axis.
        method: "hash" spreads any ids evenly, by SplitMix64. "modulo" takes an integer's remainder,
            as DLRM does. A string counts as the 64-bit FNV-1a hash of its UTF-8.
        seed: Chooses one of many hash functions.

    Raises:
        TypeError: When it runs, if the column holds floats.

    Example:
        >>> transforms.HashBuckets(1000)([7, 8, 7]).tolist()
        [487, 622, 487]
        >>> transforms.HashBuckets([10, 100], "modulo")([1234, 1234]).tolist()
        [4, 34]
    """

    def __init__(self, num_buckets: int | Sequence[int], method: str = "hash", seed: int = 0):
        self.is_listed = np.ndim(num_buckets) > 0
        listed = np.ravel(np.array(num_buckets, object))
        sizes = [checks.integer("num_buckets", size, 1, (1 << 63) - 1) for size in listed]
        self.sizes = np.array(sizes, np.uint64)
        self.method = checks.choice("method", method, ("hash", "modulo"))
        self.seed = checks.integer("seed", seed, 0, (1 << 64) - 1)
        if not sizes or (seed and method != "hash"):
            raise ValueError("num_buckets must not be empty, and only method='hash' takes a seed")

    def _items(self, items: np.ndarray | Strings, shapes: np.ndarray | None) -> np.ndarray:
        from mploader.kernels.text import hashing

        count = len(self.sizes)
        if self.is_listed and (shapes is None or not shapes.size or (shapes[:, -1] != count).any()):
            raise ValueError(f"num_buckets has {count} numbers, so each row needs as many items")
        if isinstance(items, Strings):
            ids: np.ndarray = np.empty(len(items.spans), np.uint64)
            hashing.fnv1a(frozen(items.data), frozen(items.spans), ids)
        elif items.dtype.kind in "biu" or is_untyped(items):
            ids = np.ascontiguousarray(items, np.uint64 if items.dtype.kind == "u" else np.int64)
        else:
            raise TypeError(f"HashBuckets takes integers or text, but the column is {items.dtype}")
        ids = ids.reshape(-1, count)
        out = slots.empty(ids.shape, np.dtype(np.uint64))
        if self.method == "modulo":
            np.remainder(ids, self.sizes.view(ids.dtype), out.view(ids.dtype))
        else:
            hashing.into_buckets(frozen(ids.view(np.uint64)), np.uint64(self.seed), self.sizes, out)
        return out.reshape(-1).view(np.int64)


class Log1p(_EachItem):
    """Gives ``log(1 + x)`` for each number, as float32, or as float64 if it was that.

    Args:
        minimum: Smaller numbers count as this one. Give 0 for counts that may be negative.

    Raises:
        ValueError: When it runs, if a number is -1 or less, which has no such logarithm.

    Example:
        >>> transforms.Log1p(minimum=0)([-2, 0, 99]).round(1)
        array([0. , 0. , 4.6], dtype=float32)
    """

    def __init__(self, minimum: float | None = None) -> None:
        self.minimum = None if minimum is None else checks.number("minimum", minimum)

    def _items(self, items: np.ndarray | Strings, shapes: np.ndarray | None) -> np.ndarray:
        if isinstance(items, Strings) or items.dtype.kind not in "biuf":
            raise TypeError("Log1p takes numbers. Give the column a number in column_defaults.")
        out = slots.empty(items.shape, np.dtype("f8" if items.dtype == np.float64 else "f4"))
        out[:] = items
        if self.minimum is not None:
            np.maximum(out, self.minimum, out=out)
        if (out <= -1).any():
            raise ValueError(f"Log1p cannot take {np.nanmin(out):g}. Give minimum=0 to clip it.")
        return np.log1p(out, out)


class Stack(ArrayTransform):
    """Joins any number of columns of one shape into one column, along a new last axis.

    Raises:
        TypeError: When it runs, if text would be joined to numbers.
        ValueError: When it runs, if the shapes differ, or no dtype holds all the values exactly.

    Example:
        >>> rows = ml.NumpySlicesDataset({"a": [1, 2], "b": [3, 4]}, shuffle=False)
        >>> [pair.tolist() for (pair,) in rows.map(transforms.Stack(), ["a", "b"], "pair")]
        [[1, 3], [2, 4]]
    """

    inputs = None

    def apply(self, draws: Draws, values: list[Column]) -> list[Column]:
        texts = [value for value in values if isinstance(value, Strings) and not value.rank]
        if len(texts) < len(values):
            return super().apply(draws, values)
        buffers = {id(text.data): text.data for text in texts}
        starts = dict(
            zip(buffers, columns.bounds_of(np.array([*map(len, buffers.values())])), strict=False)
        )
        spans = slots.empty((len(draws), len(texts), 2), np.dtype(np.int64))
        pairs = spans.view(np.complex128)[..., 0]  # so that NumPy moves each span as one item
        for number, text in enumerate(texts):
            pairs[:, number] = (text.spans + starts[id(text.data)]).view(np.complex128)[:, 0]
        data = np.concatenate([*buffers.values()]) if len(buffers) > 1 else texts[0].data
        return [Strings(data, spans.reshape(-1, 2), np.full((len(draws), 1), len(texts)))]

    def arrays(self, draws: Draws, *values: np.ndarray) -> Column:
        if len(shapes := {array.shape[1:] for array in values}) > 1:
            raise ValueError(f"Stack needs columns of one shape, but they have {sorted(shapes)}")
        if any(array.dtype.kind == "O" for array in values):
            raise ValueError("Stack cannot take a null. Give the source fill_values.")
        if len({family(array.dtype) for array in values}) > 1:
            raise TypeError("Stack cannot join text to numbers. Parse or hash the text first.")
        return np.stack(values, axis=-1, dtype=common_dtype(values), casting="unsafe")
