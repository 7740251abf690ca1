"""Seeds, saves and restores generator objects of ``random``, NumPy and torch alike."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import pickle
import random
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from mploader.randomness.draws import mix

if TYPE_CHECKING:
    import torch

Rng: TypeAlias = (
    "random.Random | np.random.Generator | np.random.RandomState | np.random.BitGenerator"
    " | torch.Generator"
)

_KINDS = (random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator)
_PCG_MULTIPLIER = 0x2360ED051FC65DA44385DF649FCCF645  # spreads a seed over the 128 bits
_LOCK = type(np.random.PCG64(0).lock)
_LONGEST_WAIT_S = 300
_locks: weakref.WeakValueDictionary[int, threading.RLock] = weakref.WeakValueDictionary()
_making_lock = threading.Lock()


def is_generator(kind: type) -> bool:
    kinds = (*_KINDS, getattr(sys.modules.get("torch"), "Generator", ()))
    return issubclass(kind, kinds) and not issubclass(kind, random.SystemRandom)


def core_of(rng: object) -> object:
    """Returns the object that holds a generator's state. Several of NumPy's may share one."""
    return getattr(rng, "_bit_generator", rng)


def is_private(rng: object) -> bool:
    """Whether it is on the CPU, and not one of the global generators."""
    torch = sys.modules.get("torch")
    if torch and isinstance(rng, torch.Generator):
        return rng is not torch.default_generator and rng.device.type == "cpu"
    numpy = np.random.random.__self__  # type: ignore[attr-defined]
    return rng is not random.random.__self__ and rng is not numpy and rng is not core_of(numpy)  # type: ignore[attr-defined]


def reference_count() -> int:
    """Returns a number that rises when a generator of Python's or NumPy's is made and kept.

    An instance holds a reference to its class, and each of NumPy's has a lock.
    """
    kinds: list[type] = [random.Random]
    for kind in kinds:  # which grows
        kinds += kind.__subclasses__()
    return sum(map(sys.getrefcount, [*kinds, _LOCK])) + _collected[0]


_collected = [
    0,
    0,
]  # what the collector has freed of those, and the count as it last began


def count_collected() -> None:
    """Keep garbage that is collected from hiding a new generator from ``reference_count``."""
    if _note_collection not in gc.callbacks:
        gc.callbacks.append(_note_collection)


def _note_collection(phase: str, _: object) -> None:
    if phase == "start":
        _collected[1] = reference_count()
    else:
        _collected[0] += _collected[1] - reference_count()


def seeder(rng: Any) -> Callable[[int], object]:
    """Returns a function that seeds ``rng`` from an integer."""
    if isinstance(rng, random.Random):
        return rng.seed
    bits = core_of(rng)
    if not isinstance(bits, np.random.BitGenerator):
        return rng.manual_seed
    if isinstance(rng, np.random.RandomState):
        if isinstance(bits, np.random.MT19937):
            return lambda seed: rng.seed([seed & 0xFFFFFFFF, seed >> 32])
        return lambda seed: rng.set_state(type(bits)(seed).state)  # type: ignore[arg-type]
    if type(bits) is not np.random.PCG64:
        return lambda seed: setattr(bits, "state", type(bits)(seed).state)
    whole = np.random.PCG64(0).state

    def seed_pcg(seed: int) -> None:  # a tenth of the time that making a new one takes
        whole["state"]["state"] = seed * _PCG_MULTIPLIER % (1 << 128)
        bits.state = whole

    return seed_pcg


def restorer(rng: Any) -> functools.partial[None]:
    """Returns a call that restores the present state of ``rng``. Its last argument is the state."""
    if isinstance(rng, random.Random):
        return functools.partial(rng.setstate, rng.getstate())
    if isinstance(rng, np.random.RandomState):
        return functools.partial(rng.set_state, rng.get_state(legacy=False))
    if isinstance(bits := core_of(rng), np.random.BitGenerator):
        return functools.partial(setattr, bits, "state", bits.state)
    return functools.partial(rng.set_state, rng.get_state())


def state_of(rng: object) -> bytes:
    state = restorer(rng).args[-1]
    return bytes(state.numpy()) if hasattr(state, "numpy") else pickle.dumps(state)


def has_chosen_seed(rng: Any) -> bool:
    """Returns False if the operating system seeded it, so that nothing relies on its sequence."""
    if isinstance(rng, random.Random):
        return not _has_systems_key(random.Random.getstate(rng)[1][:-1])
    if isinstance(bits := core_of(rng), np.random.BitGenerator):
        if bits.seed_seq is None and isinstance(bits, np.random.MT19937):
            return not _has_systems_key(bits.state["state"]["key"])
        entropy = getattr(bits.seed_seq, "entropy", None)
        return not isinstance(entropy, int) or entropy < 1 << 64
    return bool(rng.initial_seed() < 1 << 53)


def _has_systems_key(words: Sequence[int] | np.ndarray) -> bool:
    """Whether the operating system seeded this Mersenne Twister, judged by undoing the seeding.

    The system's key has 624 different words, and a user's seed repeats a few.
    """
    mixed, places = np.array(words, np.uint32), np.arange(len(words), dtype=np.uint32)
    first = (mixed + places)[1:] ^ (mixed ^ mixed >> 30)[:-1] * np.uint32(1566083941)
    base = np.random.RandomState(19650218).get_state()[1][2:]  # type: ignore[index]
    key = first[1:] - (base ^ (first ^ first >> 30)[:-1] * np.uint32(1664525))
    return bool(words[0] == 1 << 31) and len(set(key.tolist())) > len(words) // 2  # until a draw


def seeding_all(generators: Sequence[object], salts: Sequence[int]) -> Callable[[int], None]:
    seeders = list(zip(salts, map(seeder, generators), strict=True))

    def reseed(seed: int) -> None:
        for salt, set_seed in seeders:
            set_seed(seed ^ salt)

    return reseed


@contextlib.contextmanager
def borrowed(generators: Sequence[object]) -> Iterator[None]:
    """Keeps our other threads from using these generators, and restores their states on leaving."""
    with contextlib.ExitStack() as stack:
        for key in sorted({id(core_of(rng)) for rng in generators}):
            stack.enter_context(turn_at(key))
        for rng in generators:
            stack.callback(restorer(rng))
        yield


@contextlib.contextmanager
def turn_at(key: int) -> Iterator[None]:
    """Holds the lock for the object whose id is ``key``."""
    with _making_lock:
        lock = _locks.setdefault(key, threading.RLock())
    if not lock.acquire(timeout=_LONGEST_WAIT_S):
        raise RuntimeError(
            "a random generator is in use by a function on another thread, which may be waiting "
            "for this one. Give each function a generator of its own."
        )
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def reseeding(generators: Sequence[object]) -> Iterator[Callable[[int], None]]:
    """Gives the function that seeds each of them differently. On leaving, they are as they were."""
    with borrowed(generators):
        yield seeding_all(generators, [mix(number) for number in range(len(generators))])


def _forget_locks() -> None:
    _making_lock._at_fork_reinit()  # type: ignore[attr-defined]
    _locks.clear()


os.register_at_fork(after_in_child=_forget_locks)
