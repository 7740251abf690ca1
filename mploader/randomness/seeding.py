"""Seeds the global generators of ``random``, NumPy and torch around user code.

Seeding them through their own functions takes ten times what a light function costs, so each
row's state is written into them directly, from ``kernels.rows.mt19937_arithmetic``.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from mploader.kernels.rows import mt19937_arithmetic
from mploader.randomness import mt19937_state, per_thread
from mploader.randomness.mt19937_state import GeneratorSet
from mploader.workers import system

_STATE_BYTES, _ROWS_AT_ONCE = mt19937_state.STATE.size - 4, 32
KERNEL_ROWS = 1024  # a job whose blocks stay smaller would not win back the time to load LLVM
_CONSTANTS = tuple(np.array(mt19937_arithmetic.CONSTANTS, np.uint32))


class _Saved:
    """The states of the generators, which can be put into any thread's."""

    def __init__(self, of: GeneratorSet) -> None:
        self._bits = of.numpy._bit_generator
        self._torch = of.torch and of.torch.get_state()
        self._states: list[Any]
        if views := of.views:
            row = mt19937_state.words_of(of.row_bits)
            self._states = [*map(bytes, (*views, row)), of.python.gauss_next]
        else:
            self._states = [of.python.getstate(), of.numpy.get_state(legacy=False)]

    def restore(self, to: GeneratorSet) -> None:
        per_thread.set_bits(to, self._bits)
        if views := to.views:
            row = mt19937_state.words_of(to.row_bits)
            views[0][:], views[1][:], row[:], to.python.gauss_next = self._states
        else:
            to.python.setstate(self._states[0])
            to.numpy.set_state(self._states[1])
        if self._torch is not None:
            to.torch.set_state(self._torch)


@contextlib.contextmanager
def _borrowed() -> Iterator[GeneratorSet]:
    """Gives this thread's global generators, to be seeded, and restores them on leaving."""
    with per_thread.apart() as own:
        saved = _Saved(own)
        try:
            yield own
        finally:
            per_thread.end_interrupted_draw()
            saved.restore(own)


def states() -> object:
    """Returns a value that differs once this thread has drawn from any global generator."""
    own = per_thread.current()
    generator, bits = own.torch, own.numpy._bit_generator
    torch = generator and bytes(
        mt19937_state.torch_view(generator) or generator.get_state().numpy()
    )
    if (views := own.views) and type(bits) is np.random.MT19937:
        return *map(bytes, (*views, mt19937_state.words_of(bits))), own.python.gauss_next, torch
    return own.python.getstate(), pickle.dumps(bits), torch


def number_of_row(is_a_draw: Callable[[], bool]) -> int | None:
    """Inside ``seeded_rows``, a number that follows from the row's seed. Elsewhere, None."""
    own = per_thread.current()
    if own.numpy._bit_generator is not own.row_bits:
        return None
    return (own.python.getrandbits(30) if is_a_draw() else hash(own.python.getstate()[1])) % 2**30


class PrivateRandomness:
    """While entered, this thread's global draws continue a sequence of their own, from ``seed``."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._inside: _Saved | None = None

    def __enter__(self) -> None:
        with contextlib.ExitStack() as stack:
            own = self._own = stack.enter_context(_borrowed())
            if self._inside:
                self._inside.restore(own)
            else:
                own.python.seed(self._seed)
                per_thread.set_bits(own, np.random.MT19937(self._seed))
                if own.torch:
                    own.torch.manual_seed(self._seed)
            self._entered = stack.pop_all()

    def __exit__(self, *_: object) -> None:
        with self._entered:
            per_thread.end_interrupted_draw()
            self._inside = _Saved(self._own)


@functools.cache
def _noise() -> np.ndarray:
    return np.random.PCG64(0).random_raw(_STATE_BYTES // 8).view(np.uint32)


def preload() -> None:
    """Load what ``seeded_rows`` needs, so that forked workers inherit it."""
    with seeded_rows(np.zeros(1, np.uint64), preloaded=True) as rows:
        next(rows)


@contextlib.contextmanager
def seeded_rows(seeds: np.ndarray, preloaded: bool = False) -> Iterator[Iterator[None]]:
    """Gives an iterator that seeds the generators for the next row at each step.

    ``seeds`` is a uint64 a row. On leaving, the generators are as they were. The kernel writes
    the states if it is ``preloaded`` or the rows are many, and otherwise NumPy writes the same.
    """
    with _borrowed() as own:
        per_thread.set_bits(own, own.row_bits)
        # Without torch, the kernel is given somewhere else to write.
        torch = mt19937_state.torch_view(own.torch) if own.torch else memoryview(bytearray(4096))
        views = own.views
        write = _write_by_kernel if preloaded or len(seeds) >= KERNEL_ROWS else _write_by_numpy
        yield _written(seeds, write, *views, torch, own) if views and torch else _seeded(seeds, own)


def _written(
    seeds: np.ndarray,
    write: Callable[..., Iterator[None]],
    python: memoryview,
    spare: memoryview,
    torch: memoryview,
    own: GeneratorSet,
) -> Iterator[None]:
    """Seeds by writing into the generators' memory."""
    numpy, head, generator = (
        mt19937_state.words_of(own.row_bits),
        mt19937_state.TORCH_HEAD.size,
        own.torch,
    )
    states = [state[:_STATE_BYTES] for state in (numpy, python[4:], torch[head:])]
    numpy_at, python_at = numpy[-4:].cast("I"), python[:4].cast("I")
    torch_at = torch[head - 4 : head].cast("I")
    rows, is_first = write(seeds, states, torch[:8].cast("Q")), True
    for _ in range(len(seeds)):
        # One that the last row drew from has moved on, and may hold a spare normal deviate.
        if numpy_at[0] or python_at[0] or torch_at[0] or is_first:
            own.python.gauss_next, spare[0] = None, 0
            if generator and (is_first or torch_at[0]):
                generator.manual_seed(0)
            numpy_at[0], python_at[0], is_first = 0, 0, False
        yield next(rows)


def _write_by_kernel(
    seeds: np.ndarray, states: list[memoryview], torch_seed: memoryview
) -> Iterator[None]:
    from mploader.kernels.rows.mt19937_seed import seed_states

    seeds = seeds.astype(np.uint64)
    table = np.array([*map(system.address, (seeds, _noise(), torch_seed, *states))])
    write, address = seed_states(), ctypes.c_int64(system.address(table))
    while True:
        yield write(address)


def _write_by_numpy(
    seeds: np.ndarray, states: list[memoryview], torch_seed: memoryview
) -> Iterator[None]:
    (numpy, python, torch), size = states, _STATE_BYTES
    for start in range(0, len(seeds), _ROWS_AT_ONCE):
        some = seeds[start : start + _ROWS_AT_ONCE]
        low, high = (half.astype(np.uint32)[:, None] for half in (some, some >> 32))
        found = mt19937_arithmetic.states(_noise(), low, high, _CONSTANTS)
        first, second, third = (words.data.cast("B") for words in found)
        for at, seed in zip(range(0, len(first), size), some.tolist(), strict=True):
            numpy[:], python[:] = first[at : at + size], second[at : at + size]
            torch[:], torch_seed[0] = third[at : at + size], seed
            yield None


def _seeded(seeds: np.ndarray, own: GeneratorSet) -> Iterator[None]:
    for seed in seeds.tolist():
        own.python.seed(seed)
        own.numpy.seed([seed & 0xFFFF_FFFF, seed >> 32, 1])  # without the 1 it equals Python's
        if own.torch:
            own.torch.manual_seed(seed)
        yield None
