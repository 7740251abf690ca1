"""Seeds the global generators of ``random``, NumPy and torch around user code.

Seeding the first two through their own functions takes 10 µs, several times what a light
function costs. Both are Mersenne Twisters, so each row's state is written into them directly.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import random
import sys
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

_WORDS = 624  # of a Mersenne Twister's state, which also has a position among them
_POOL_BITS = 16
_numpy: Any = np.random  # its type stubs lack the bit generator's accessors


def _generators() -> list[tuple[Any, Any]]:
    """(get state, set state) of each global generator."""

    def get_numpy() -> Any:
        return _numpy.get_bit_generator(), np.random.get_state(legacy=False)

    def set_numpy(state: Any) -> None:
        _numpy.set_bit_generator(state[0])
        np.random.set_state(state[1])

    found = [(random.getstate, random.setstate), (get_numpy, set_numpy)]
    if generator := _torch_generator():
        found.append((generator.get_state, generator.set_state))
    return found


def _torch_generator() -> Any:
    return getattr(sys.modules.get("torch"), "default_generator", None)


def _save() -> list[tuple[Any, Any]]:
    return [(restore, get()) for get, restore in _generators()]


def _restore(saved: list[tuple[Any, Any]]) -> None:
    for restore, state in saved:
        restore(state)


def _shares_generators() -> bool:
    """On an executor's thread, the generators are in use by other threads at the same time."""
    return threading.current_thread().name.startswith("mploader_")


class PrivateRandomness:
    """While entered, the global generators continue a sequence of their own, from ``seed``."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._inside: list[tuple[Any, Any]] = []

    def __enter__(self) -> None:
        self._outside = _save()
        if self._inside:
            _restore(self._inside)
            return
        random.seed(self._seed)
        _numpy.set_bit_generator(np.random.MT19937(self._seed))
        if generator := _torch_generator():
            generator.manual_seed(self._seed)

    def __exit__(self, *_: object) -> None:
        self._inside = _save()
        _restore(self._outside)


def _words_at(address: int, count: int) -> np.ndarray:
    return np.ctypeslib.as_array((ctypes.c_uint32 * count).from_address(address)).view(np.uint32)


class _Twisters:
    """Writable views of the two generators' states."""

    def __init__(self) -> None:
        size = (2, (1 << _POOL_BITS) + _WORDS)
        self.first, self.second = np.random.default_rng(0).integers(0, 1 << 32, size, np.uint32)
        self.python: Any = random.random.__self__  # type: ignore[attr-defined]
        self.numpy = np.random.MT19937(0)
        numpy_state = _words_at(self.numpy.ctypes.state_address, _WORDS + 1)
        python_state = _words_at(id(self.python) + object.__basicsize__, _WORDS + 1)
        self.numpy_words, self.numpy_position = numpy_state[:-1], numpy_state[-1:].data
        self.python_words, self.python_position = python_state[1:], python_state[:1].data
        # Write there only if both hold their state where we think.
        known = self.numpy.state["state"]
        self.usable = numpy_state.tolist() == [*known["key"], known["pos"]] and (
            tuple(np.roll(python_state, -1).tolist()) == random.getstate()[1]
        )


_twisters = functools.cache(_Twisters)


@contextlib.contextmanager
def seeded_rows(seeds: np.ndarray) -> Iterator[Iterator[Any]]:
    """Gives an iterator that seeds the generators for the next row at each step.

    ``seeds`` is a uint64 a row. On leaving, the generators are as they were.
    """
    if _shares_generators():
        yield iter(seeds)
        return
    saved = _save()
    try:
        yield _seed_each(seeds)
    finally:
        _restore(saved)


def _seed_each(seeds: np.ndarray) -> Iterator[None]:
    twisters, torch_generator = _twisters(), _torch_generator()
    first, second, xor = twisters.first, twisters.second, np.bitwise_xor
    _numpy.set_bit_generator(twisters.numpy)
    offsets = seeds.view(np.uint16).reshape(-1, 4).tolist()
    for seed, (a, b, c, d) in zip(seeds.tolist(), offsets, strict=True):
        if twisters.usable:
            # Each state is two windows on fixed random words, placed by the row's seed.
            xor(first[a : a + _WORDS], second[b : b + _WORDS], twisters.numpy_words)
            xor(first[c : c + _WORDS], second[d : d + _WORDS], twisters.python_words)
            if twisters.numpy_position[0]:  # it was used, and may hold a spare normal deviate
                _numpy.set_bit_generator(twisters.numpy)
            twisters.numpy_position[0] = twisters.python_position[0] = 0
            twisters.python.gauss_next = None
        else:
            random.seed(seed)
            np.random.seed([a, b, c, d])
        if torch_generator:
            torch_generator.manual_seed(seed)
        yield None
