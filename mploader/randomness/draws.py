"""Random numbers that are a function of a row's key, and so of nothing that timing can change."""

from __future__ import annotations

import numpy as np

from mploader.columns.columns import Selection

_MASK = (1 << 64) - 1
_GOLDEN = 0x9E3779B97F4A7C15
_FIRST, _SECOND = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB  # the SplitMix64 finaliser


def mix(*numbers: int) -> int:
    """Hash integers to 62 bits, which leaves room to add a position within int64."""
    state = 0
    for number in numbers:
        if number > _MASK:  # as the passes of a repeat within a repeat are
            number += mix(number >> 64)
        state = (state + _GOLDEN + number) & _MASK
        state = ((state ^ state >> 30) * _FIRST) & _MASK
        state = ((state ^ state >> 27) * _SECOND) & _MASK
        state ^= state >> 31
    return state >> 2


def scramble(keys: np.ndarray, seed: int) -> np.ndarray:
    """Hashes each int64 key with ``seed``, and returns a uint64 for each."""
    bits = keys.astype(np.uint64)
    bits *= _GOLDEN
    bits += seed
    bits ^= bits >> 30
    bits *= _FIRST
    bits ^= bits >> 27
    bits *= _SECOND
    bits ^= bits >> 31
    return bits


def unit_floats(bits: np.ndarray) -> np.ndarray:
    """A float in [0, 1) for each uint64."""
    return (bits >> 11).view(np.int64) * 2.0**-53


class Draws:
    """One operator's randomness for a block. Each call gives a fresh value for every row."""

    def __init__(self, tags: np.ndarray, seed: int) -> None:
        self.tags, self._seed, self._calls = tags, seed, 0

    @classmethod
    def fresh(cls) -> Draws:
        """Makes the draws for one row outside a pipeline. They follow ``numpy.random``'s seed."""
        return _Fresh(np.full((1, 2), -1), 0)

    def __len__(self) -> int:
        return len(self.tags)

    @property
    def origins(self) -> np.ndarray:
        return self.tags[:, 1]

    def seed(self) -> int:
        self._calls += 1
        return mix(self._seed, self._calls)

    def take(self, selection: Selection) -> Draws:
        """The draws that these rows would get from ``self``, which is left as it is."""
        part = type(self)(self.tags[selection], self._seed)
        part._calls = self._calls
        return part

    def branch(self, number: int) -> Draws:
        """Independent draws for a step inside this operator, however many others are made."""
        return type(self)(self.tags, mix(self._seed, -1 - number))

    def bits(self) -> np.ndarray:
        return scramble(self.tags[:, 0], self.seed())

    def uniform(self, low: float = 0.0, high: float = 1.0) -> np.ndarray:
        """Floats in [low, high)."""
        unit = unit_floats(self.bits())
        return unit if (low, high) == (0, 1) else low + unit * (high - low)

    def chance(self, probability: float) -> np.ndarray:
        return self.uniform() < probability

    def below(self, limit: int | np.ndarray) -> np.ndarray:
        """Integers in [0, limit)."""
        return (self.uniform() * limit).astype(np.int64)


class _Fresh(Draws):
    def seed(self) -> int:
        return int(np.random.randint(1 << 62))
