"""Seeds the global generators of ``random``, NumPy and torch around user code.

Seeding them through their own functions takes ten times what a light function costs, so each
row's state is written into them directly, from ``kernels.stirring``.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import pickle
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from mploader.blocks import payback, twisters
from mploader.blocks.watching import watch_draws as watch_draws
from mploader.kernels import stirring
from mploader.workers import executors, system

_numpy: Any = np.random  # its type stubs lack the bit generator's accessors
_ROW_BITS = np.random.MT19937(0)  # what NumPy's global generator draws from during a row
_WHOLE = slice(None)
_STATE_BYTES, _ROWS_AT_ONCE = twisters.TWISTER.size - 4, 32
_CONSTANTS = tuple(np.array(stirring.CONSTANTS, np.uint32))
Saved = list[tuple[Any, ...]]  # functions, each with its arguments


def _torch_generator() -> Any:
    return getattr(sys.modules.get("torch"), "default_generator", None)


def _save() -> Saved:
    """The calls that put the global generators back as they are now."""
    saved: Saved = [(_numpy.set_bit_generator, _numpy.get_bit_generator())]
    if views := twisters.global_views():
        saved += [(v.__setitem__, _WHOLE, bytes(v)) for v in (*views, twisters.words_of(_ROW_BITS))]
        saved.append((setattr, twisters.python, "gauss_next", twisters.python.gauss_next))
    else:
        saved.append((random.setstate, random.getstate()))
        saved.append((np.random.set_state, np.random.get_state(legacy=False)))
    if generator := _torch_generator():
        saved.append((generator.set_state, generator.get_state()))
    return saved


def _restore(saved: Saved) -> None:
    for function, *arguments in saved:
        function(*arguments)


def states() -> object:
    """It differs once any of the global generators has been drawn from."""
    generator, bits = _torch_generator(), _numpy.get_bit_generator()
    torch = generator and bytes(twisters.torch_view(generator) or generator.get_state().numpy())
    if (views := twisters.global_views()) and type(bits) is np.random.MT19937:
        return *map(bytes, (*views, twisters.words_of(bits))), torch
    return random.getstate(), pickle.dumps(bits), torch


class PrivateRandomness:
    """While entered, the global generators continue a sequence of their own, from ``seed``."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._inside: Saved = []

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


@functools.cache
def _noise() -> np.ndarray:
    return np.random.PCG64(0).random_raw(_STATE_BYTES // 8).view(np.uint32)


def preload() -> None:
    """Load what ``seeded_rows`` needs, so that forked workers inherit it."""
    with seeded_rows(np.zeros(1, np.uint64)) as rows:
        next(rows)


@contextlib.contextmanager
def seeded_rows(seeds: np.ndarray) -> Iterator[Iterator[Any]]:
    """Gives an iterator that seeds the generators for the next row at each step.

    ``seeds`` is a uint64 a row. On leaving, the generators are as they were.
    """
    if executors.on_worker_thread():  # the generators are in use by other threads
        yield iter(seeds)
        return
    saved = _save()
    try:
        _numpy.set_bit_generator(_ROW_BITS)
        views, generator = twisters.global_views(), _torch_generator()
        # Without torch, the kernel is given somewhere else to write.
        torch = twisters.torch_view(generator) if generator else memoryview(bytearray(4096))
        yield _written(seeds, *views, torch, generator) if views and torch else _seeded(seeds)
    finally:
        _restore(saved)


def _written(
    seeds: np.ndarray, python: memoryview, spare: memoryview, torch: memoryview, generator: Any
) -> Iterator[None]:
    numpy, head = twisters.words_of(_ROW_BITS), twisters.TORCH_HEAD.size
    states = [state[:_STATE_BYTES] for state in (numpy, python[4:], torch[head:])]
    positions = [p.cast("I") for p in (numpy[-4:], python[:4], torch[head - 4 : head])]

    def forget(always: bool = False) -> None:
        """Each may hold a normal deviate from the last row."""
        twisters.python.gauss_next, spare[0] = None, 0
        positions[0][0] = positions[1][0] = 0
        if generator and (always or positions[2][0]):
            generator.manual_seed(0)

    forget(always=True)
    if not payback.python_rows.is_due(len(seeds)):
        return _written_by_numpy(seeds, states, torch[:8].cast("Q"), forget)
    from mploader.kernels.twisters import seed_twisters

    seeds = seeds.astype(np.uint64)
    table = np.array([*map(system.address, (seeds, _noise(), torch, *states, *positions))])
    seed_next = seed_twisters()((forget, system.address(table), table, seeds))
    return map(seed_next, itertools.repeat(None, len(seeds)))


def _written_by_numpy(
    seeds: np.ndarray, states: list[memoryview], torch_seed: memoryview, forget: Callable[[], None]
) -> Iterator[None]:
    (numpy, python, torch), size = states, _STATE_BYTES
    for start in range(0, len(seeds), _ROWS_AT_ONCE):
        some = seeds[start : start + _ROWS_AT_ONCE]
        low, high = (half.astype(np.uint32)[:, None] for half in (some, some >> 32))
        found = stirring.states(_noise(), low, high, _CONSTANTS)
        first, second, third = (words.data.cast("B") for words in found)
        for at, seed in zip(range(0, len(first), size), some.tolist(), strict=True):
            forget()
            numpy[:], python[:] = first[at : at + size], second[at : at + size]
            torch[:], torch_seed[0] = third[at : at + size], seed
            yield None


def _seeded(seeds: np.ndarray) -> Iterator[None]:
    generator = _torch_generator()
    for seed in seeds.tolist():
        random.seed(seed)
        np.random.seed([seed & 0xFFFF_FFFF, seed >> 32, 1])  # without the 1 it equals Python's
        if generator:
            generator.manual_seed(seed)
        yield None


def _unlock() -> None:
    """Another thread may have been drawing when this process was forked."""
    for bits in (_numpy.get_bit_generator(), _ROW_BITS):
        bits.lock._at_fork_reinit()  # type: ignore[union-attr]


os.register_at_fork(after_in_child=_unlock)
