"""Numbers distinct words, so that work on a word is done once and not each time it occurs."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence

import numpy as np

from mploader.columns import columns
from mploader.columns.columns import bounds_of
from mploader.columns.strings import Strings, frozen
from mploader.workers.transport import slots

_MOST_REMEMBERED_WORDS = 1 << 19
_MOST_REMEMBERED_BYTES = 16 << 20


def split_words(lines: Strings, ideographs: bool = False) -> Strings:
    """Split each string at white space, and with ``ideographs`` round Chinese characters too."""
    from mploader.kernels.text import tokens

    count = len(lines.spans)
    spans = slots.empty((int(lines.lengths().sum()) // 2 + count, 2), np.int64)
    counts = np.empty(count, np.int64)
    used = tokens.split_words(frozen(lines.data), frozen(lines.spans), ideographs, spans, counts)
    return Strings(lines.data, spans[:used], counts[:, None])


def with_room(array: np.ndarray, size: int) -> np.ndarray:
    """Return ``array``, or if it is shorter than ``size`` a copy that is padded with zeros."""
    if size <= len(array):
        return array
    longer = np.zeros((max(size, 2 * len(array)), *array.shape[1:]), array.dtype)
    longer[: len(array)] = array
    return longer


class WordTable:
    """Numbers distinct strings from 0, in the order in which they are added."""

    def __init__(self) -> None:
        self._seed = int.from_bytes(os.urandom(7))  # so that no text is slow on every run
        self._count = 0
        self._data, self._bounds = np.zeros(1 << 12, np.uint8), np.zeros(1 << 8, np.int64)
        self._table = np.full(4 * len(self._bounds), -1, np.int32)

    def __len__(self) -> int:
        return self._count

    @property
    def nbytes(self) -> int:
        return int(self._bounds[self._count])

    def words(self, start: int = 0) -> Strings:
        return Strings.packed(self._data, self._bounds[start : self._count + 1])

    def chosen(self, numbers: np.ndarray, shapes: np.ndarray) -> Strings:
        spans = slots.empty((len(numbers), 2), np.int64)
        spans[:, 0], spans[:, 1] = self._bounds.take(numbers), self._bounds[1:].take(numbers)
        return Strings(self._data, spans, shapes)

    def numbers(self, strings: Strings, adding: bool = False) -> np.ndarray:
        """Return each string's number. A new one gets the next number if ``adding``, or else -1."""
        from mploader.kernels.text.tokens import number_words

        data, spans = frozen(strings.data), frozen(strings.spans)
        out, done = slots.empty((len(spans),), np.int64), 0
        while True:
            state = self._seed, self._table, self._data, self._bounds, self._count
            more, self._count = number_words(data, spans[done:], *state, adding, out[done:])
            if (done := done + more) == len(spans):
                return out
            self._grow(int(spans[done, 1] - spans[done, 0]))

    def _grow(self, size: int) -> None:
        self._data = with_room(self._data, self.nbytes + size)
        if self._count + 1 == len(self._bounds):
            words = self.words()
            self._bounds = with_room(self._bounds, self._count + 2)
            self._table, self._count = np.full(4 * len(self._bounds), -1, np.int32), 0
            self.numbers(words, True)


class _Memory:
    """The pieces that each word was split into.

    Those of word ``n`` are the entries ``numbers[bounds[n] : bounds[n + 1]]`` of ``pieces``.
    """

    def __init__(self) -> None:
        self.words, self.pieces = WordTable(), WordTable()
        self.bounds, self.numbers = np.zeros(1, np.int64), np.zeros(0, np.int64)

    def learn(self, known: int, results: Sequence[Sequence[str]]) -> None:
        pieces = Strings.of([piece for result in results for piece in result])
        bounds = bounds_of(np.array(list(map(len, results)))) + self.bounds[known]
        self.bounds = with_room(self.bounds, known + len(bounds))
        self.bounds[known : known + len(bounds)] = bounds
        self.numbers = with_room(self.numbers, bounds[-1])
        self.numbers[bounds[0] : bounds[-1]] = self.pieces.numbers(pieces, True)


class Expansions(threading.local):
    """Replaces words by their pieces, and remembers those of a bounded number of words."""

    _memory: _Memory | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return Expansions, ()

    def expand(self, words: Strings, pieces_of: Callable[[str], Sequence[str]]) -> Strings:
        """Return a vector of pieces for each row of words, or one empty string if it has none."""
        memory, self._memory = self._memory or _Memory(), None  # forgotten if this fails
        known = len(memory.words)
        found = memory.words.numbers(words, True)
        if len(memory.words) > known:
            memory.learn(known, list(map(pieces_of, memory.words.words(known).tolist())))
        starts = memory.bounds.take(found)
        sizes = memory.bounds[1:].take(found) - starts
        counts = np.diff(bounds_of(sizes)[words.bounds()])
        numbers = memory.numbers.take(columns.spans(starts, sizes))
        if not counts.all():
            empty = memory.pieces.numbers(Strings.of([""]), True)
            numbers = np.insert(numbers, counts.cumsum()[counts == 0], empty)
        size = memory.words.nbytes + memory.numbers.nbytes
        if len(memory.words) < _MOST_REMEMBERED_WORDS and size < _MOST_REMEMBERED_BYTES:
            self._memory = memory
        return memory.pieces.chosen(numbers, np.maximum(counts, 1)[:, None])
