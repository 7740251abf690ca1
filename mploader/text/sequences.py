"""Transforms of a vector of tokens or of ids."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mploader import checks
from mploader.columns import columns
from mploader.columns.columns import Column, Ragged, spans
from mploader.columns.strings import Strings, as_strings
from mploader.text.base import PackedTransform, check_text

Vectors = Strings | Ragged


def _picked(vectors: Vectors, chosen: np.ndarray, shapes: np.ndarray) -> Vectors:
    if isinstance(vectors, Strings):
        return vectors.pick(chosen, shapes)
    return Ragged(columns.gather(vectors.values, chosen), shapes)


def _cut(vectors: Vectors, lengths: np.ndarray) -> Vectors:
    if (lengths == vectors.shapes[:, 0]).all():
        return vectors
    return _picked(vectors, spans(vectors.bounds()[:-1], lengths), lengths[:, None])


def _surrounded(tokens: Strings, before: Sequence[str], after: Sequence[str]) -> Strings:
    every: Any = Strings.join([tokens.pick(slice(None)), Strings.of([*before, *after])])
    count, pieces = len(tokens.spans), np.empty((2, len(tokens), 3), np.int64)
    pieces[:, :, 0], pieces[:, :, 2] = (
        [[count], [len(before)]],
        [[count + len(before)], [len(after)]],
    )
    pieces[:, :, 1] = tokens.bounds()[:-1], tokens.shapes[:, 0]
    return every.pick(spans(*pieces.reshape(2, -1)), tokens.shapes + len(before) + len(after))


class _VectorTransform(PackedTransform):
    """A transform whose rows are vectors of text or of numbers."""

    def pack(self, column: Column) -> Vectors | None:
        vectors: Vectors | None
        if not isinstance(column, Vectors):
            column = [np.asarray(row) for row in columns.rows(column)]
        if not isinstance(column, list):
            vectors = column
        elif len({row.dtype.kind in "SUT" for row in column}) > 1:
            return None
        elif column[0].dtype.kind in "SUT":
            vectors = as_strings(column)
        elif column[0].ndim:
            vectors = Ragged.of(column)
        else:
            raise ValueError(f"{self.label} takes a vector for each row, but this is one number")
        if vectors is not None:
            self.need_rank(vectors, 1)
        return vectors


class Truncate(_VectorTransform):
    """Cuts a vector of tokens or ids to a greatest length.

    Args:
        max_seq_len: The number of items to keep from the start, at least 1.

    Example:
        >>> text.Truncate(2)(["a", "b", "c"]).tolist()
        ['a', 'b']
    """

    def __init__(self, max_seq_len: int) -> None:
        self.most = checks.integer("max_seq_len", max_seq_len, 1)

    def packed(self, vectors: Vectors) -> list[Column]:
        return [_cut(vectors, np.minimum(vectors.shapes[:, 0], self.most))]


class TruncateSequencePair(_VectorTransform):
    """Cuts two columns of vectors so that together they have a greatest length.

    Items are dropped one at a time from the end of the longer vector, or on a tie from the second.

    Args:
        max_length: The most items in both vectors together.

    Example:
        >>> [part.tolist() for part in text.TruncateSequencePair(4)([1, 2, 3, 4], [5, 6])]
        [[1, 2], [5, 6]]
    """

    inputs = outputs = 2

    def __init__(self, max_length: int) -> None:
        self.most = checks.integer("max_length", max_length)

    def packed(self, first: Vectors, second: Vectors) -> list[Column]:
        one, other = first.shapes[:, 0], second.shapes[:, 0]
        one = np.minimum(one, np.maximum(self.most - other, (self.most + 1) // 2))
        return [_cut(first, one), _cut(second, np.minimum(other, self.most - one))]


class SlidingWindow(_VectorTransform):
    """Turns a vector into a matrix, with a row for each run of neighbouring items.

    Args:
        width: The number of items in a run. A vector with fewer gives an empty vector.
        axis: 0 or -1, which both mean a vector's only axis.

    Example:
        >>> text.SlidingWindow(2)([1, 2, 3, 4]).tolist()
        [[1, 2], [2, 3], [3, 4]]
    """

    def __init__(self, width: int, axis: int = 0) -> None:
        self.width = checks.integer("width", width, 1)
        checks.integer("axis", axis, -1, 0)  # a vector's one axis, from either end

    def packed(self, vectors: Vectors) -> list[Column]:
        counts = np.maximum(vectors.shapes[:, 0] - self.width + 1, 0)
        starts = spans(vectors.bounds()[:-1], counts)
        shapes = np.column_stack([counts, np.full(len(counts), self.width)])
        windows = _picked(vectors, spans(starts, np.full(len(starts), self.width)), shapes)
        if counts.all():
            return [windows]
        return [[row if row.size else row.reshape(0) for row in windows.rows()]]


class AddToken(PackedTransform):
    """Adds a token to one end of a vector of tokens.

    Args:
        token: The token to add.
        begin: Whether it goes at the start. If not, it goes at the end.

    Example:
        >>> text.AddToken("[CLS]")(["good", "film"]).tolist()
        ['[CLS]', 'good', 'film']
    """

    def __init__(self, token: str, begin: bool = True) -> None:
        added = [check_text("token", token)]
        self.around = (added, []) if checks.flag("begin", begin) else ([], added)

    def packed(self, tokens: Strings) -> list[Column]:
        self.need_rank(tokens, 1)
        return [_surrounded(tokens, *self.around)]


class Ngram(PackedTransform):
    """Turns a vector of tokens into its n-grams: each run of ``n`` tokens, joined as one string.

    Args:
        n: The number of tokens in a run. A list gives the n-grams of each number in turn. Where
            there are too few tokens for a number, it gives one empty string.
        left_pad: A token, and how many of it to put before the others. At most ``n - 1`` are used.
        right_pad: The same, for after the others.
        separator: What to put between the tokens of a run.

    Example:
        >>> text.Ngram(2, left_pad=("<s>", 1))(["a", "good", "film"]).tolist()
        ['<s> a', 'a good', 'good film']
    """

    def __init__(
        self,
        n: int | Sequence[int],
        left_pad: tuple[str, int] = ("", 0),
        right_pad: tuple[str, int] = ("", 0),
        separator: str = " ",
    ) -> None:
        sizes = n if isinstance(n, list | tuple) and n else [n]
        self.sizes = np.array([checks.integer("n", size, 1) for size in sizes])
        self.left, self.right = self._pad("left_pad", left_pad), self._pad("right_pad", right_pad)
        self.separator = check_text("separator", separator)

    def _pad(self, name: str, pad: object) -> list[str]:
        if not isinstance(pad, list | tuple) or len(pad) != 2:
            raise TypeError(f"{name} must be (token, count), but it is {pad!r}")
        count = min(checks.integer(f"{name}'s count", pad[1]), self.sizes.max() - 1)
        return [check_text(f"{name}'s token", pad[0])] * count

    def packed(self, tokens: Strings) -> list[Column]:
        self.need_rank(tokens, 1)
        padded = _surrounded(tokens, self.left, self.right)
        # With a separator after every token, each n-gram is a span of one text.
        every: Any = Strings.join([padded.pick(slice(None)), Strings.of([self.separator])])
        order = np.full(2 * len(padded.spans), len(padded.spans))
        order[::2] = np.arange(len(padded.spans))
        text = every.pick(order).compact()
        places = np.vstack([text.spans[::2], [0, 0]])
        left, right = (np.minimum(len(pad), self.sizes - 1) for pad in (self.left, self.right))
        counts = tokens.shapes + left + right - self.sizes + 1  # by row and size
        firsts = padded.bounds()[:-1, None] + len(self.left) - left
        widths = np.where(counts > 0, self.sizes - 1, 0).ravel()
        firsts, counts = np.where(counts > 0, firsts, -1).ravel(), np.maximum(counts, 1)
        starts = spans(firsts, counts.ravel())
        stops = starts + np.repeat(widths, counts.ravel())
        grams = np.column_stack([places[starts, 0], places[stops, 1]])
        return [Strings(text.data, grams, counts.sum(axis=1, keepdims=True))]
