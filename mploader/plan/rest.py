"""Which of a stream's rows are still wanted, and the record of where its rows came from."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

NO_ROWS = np.zeros(0, np.int64)
NEVER = 1 << 62  # the ``start`` of a rest that has only held rows
NUMBER = "\0row number"  # a column that tells which rows a filter kept


class Rest(NamedTuple):
    """Rows by their number in an epoch: those ``held``, in rising order, and all from ``start``.

    Held rows were given out before, but still wait in a later step, such as a shuffle buffer.
    """

    held: np.ndarray = NO_ROWS
    start: int = 0

    @property
    def is_whole(self) -> bool:
        return not self.start

    @property
    def goes_on(self) -> bool:
        return self.start != NEVER

    def numbers(self, first: int, count: int) -> np.ndarray:
        """The numbers of ``count`` of these rows, from the ``first``."""
        return self.at(np.arange(first, first + count))

    def at(self, positions: np.ndarray) -> np.ndarray:
        numbers = positions + (self.start - len(self.held))
        if len(self.held):
            early = positions < len(self.held)
            numbers[early] = self.held[positions[early]]
        return numbers

    def has(self, numbers: np.ndarray) -> np.ndarray:
        return (numbers >= self.start) | np.isin(numbers, self.held)

    def within(self, inner: Rest) -> Rest:
        """The rows that ``inner`` chooses from these, which it numbers from 0."""
        held = np.append(self.at(inner.held), self.held[inner.start :])
        passed = max(inner.start - len(self.held), 0)
        return Rest(held, self.start + passed if inner.goes_on else NEVER)

    def shifted(self, by: int) -> Rest:
        return Rest(self.held + by, self.start + by if self.goes_on else NEVER)

    def of_members(self, size: int, total: int | None) -> Rest:
        """The rows of these groups of ``size``. The last group ends at ``total``, if known."""
        held, end = (self.held[:, None] * size + np.arange(size)).ravel(), total or NEVER
        return Rest(held[held < end], min(self.start * size, end) if self.goes_on else NEVER)


class Forgotten(Exception):
    """The record does not reach the rows that were asked about, so they must be replayed."""


class Log:
    """Pairs of numbers: a row that was given out, and a row of the input that went into it."""

    def __init__(self) -> None:
        self._parts = [np.zeros((2, 0), np.int64)]

    def add(self, outputs: np.ndarray, inputs: np.ndarray) -> None:
        """Records pairs. ``outputs`` must be in order, and not below those recorded so far."""
        self._parts.append(np.stack([outputs, inputs]))

    def _pairs(self) -> np.ndarray:
        if len(self._parts) > 1:
            self._parts = [np.concatenate(self._parts, axis=1)]
        return self._parts[0]

    def inputs_of(self, numbers: np.ndarray) -> np.ndarray:
        outputs, inputs = self._pairs()
        firsts, ends = outputs.searchsorted(numbers), outputs.searchsorted(numbers, "right")
        if (firsts == ends).any():
            raise Forgotten
        counts = ends - firsts
        return inputs[np.repeat(ends - counts.cumsum(), counts) + np.arange(counts.sum())]

    def input_of(self, number: int) -> int:
        return int(self.inputs_of(np.array([number]))[0])

    def inputs_from(self, start: int) -> np.ndarray:
        outputs, inputs = self._pairs()
        return inputs[outputs.searchsorted(start) :]

    def keep(self, wanted: Rest) -> None:
        """Forget the rows that are not wanted, but for the one before ``start``."""
        pairs = self._pairs()
        self._parts = [pairs[:, wanted.has(pairs[0]) | (pairs[0] == wanted.start - 1)]]


class Trace:
    """What a stream notes of one epoch, so that it can say what any rest of it needs."""

    def __init__(self) -> None:
        self.rows = Log()
        self.reached = Log()  # for each row given out, how far the input had been read
        self.waiting = NO_ROWS  # the input's rows that are held now
        self.received = 0
        self.total: int | None = None  # of the input's rows, once it has ended
        self.firsts: dict[int, int] = {}  # the first row of each part or expanded row
