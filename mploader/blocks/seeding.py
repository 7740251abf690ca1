"""Seeds the global generators of ``random``, NumPy and torch around user code.

Seeding them through their own functions takes ten times what a light function costs, so each
row's state is written into them directly.
"""

from __future__ import annotations

import contextlib
import functools
import random
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from mploader.blocks import twisters
from mploader.workers import system

_numpy: Any = np.random  # its type stubs lack the bit generator's accessors
_ROW_BITS = np.random.MT19937(0)  # what NumPy's global generator draws from during a row
_WHOLE = slice(None)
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


def _shares_generators() -> bool:
    """On an executor's thread, the generators are in use by other threads at the same time."""
    return threading.current_thread().name.startswith("mploader_")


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
def _kernel() -> tuple[Callable[[int], None], np.ndarray]:
    """With its two pools of random bytes."""
    from mploader.kernels.twisters import POOL_BYTES, seed_twisters

    return seed_twisters(), np.random.default_rng(0).integers(256, size=(2, POOL_BYTES), dtype="u1")


def preload() -> None:
    """Load what ``seeded_rows`` needs, so that forked workers inherit it."""
    with seeded_rows(np.zeros(1, np.uint64)) as rows:
        next(rows)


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
    (seed_row, pools), head = _kernel(), twisters.TORCH_HEAD.size
    words = *pools, twisters.words_of(_ROW_BITS), python[4:], torch[head:]
    table = np.empty((len(seeds), 6), np.uint64)
    table[:, 0], table[:, 1:] = seeds, list(map(system.address, words))
    rng, torch_position = twisters.python, torch[head - 4 : head].cast("I")
    if generator:
        generator.manual_seed(0)
    for row in range(start := table.ctypes.data, start + table.nbytes, table.strides[0]):
        rng.gauss_next, spare[0] = None, 0  # each may hold a normal deviate from the last row
        if torch_position[0]:
            generator.manual_seed(0)
        seed_row(row)
        yield None


def _seeded(seeds: np.ndarray) -> Iterator[None]:
    generator = _torch_generator()
    for seed in seeds.tolist():
        random.seed(seed)
        np.random.seed([seed & 0xFFFF_FFFF, seed >> 32, 1])  # without the 1 it equals Python's
        if generator:
            generator.manual_seed(seed)
        yield None
