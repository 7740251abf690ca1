"""Looks near the top of the user's datasets and functions, for generators and for changes."""

from __future__ import annotations

import contextlib
import functools
import itertools
import pickle
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from mploader.blocks import seeding, watching
from mploader.blocks.draws import mix

_MOST_OBJECTS, _MOST_ITEMS = 500, 32  # searched in all, and in one container
_SAMPLED_VALUES = 256  # of an array
_SCALARS = frozenset({str, bytes, int, float, bool, type(None)})
_CONTAINERS = (list, tuple, dict)
_LIBRARIES = {"mploader", "numpy", "torch", "torchvision", "PIL"}  # keep no generator of their own
_ENTRY_POINTS = ("__getitem__", "__call__")
_PCG_MULTIPLIER = 0x2360ED051FC65DA44385DF649FCCF645  # spreads a seed over the 128 bits


def reachable(root: Any, name: str, opaque: tuple[type, ...] = ()) -> Iterator[tuple[str, Any]]:
    """``root`` and what it holds or its code names, the nearest first, each with its path."""
    seen: set[int] = set()
    queue = deque([(name, root)])
    while queue and len(seen) < _MOST_OBJECTS:
        path, value = queue.popleft()
        if type(value) in _SCALARS:
            yield path, value
        elif id(value) not in seen and not issubclass(type(value), opaque):
            seen.add(id(value))
            yield path, value
            with contextlib.suppress(Exception):  # an odd object must not fail the run
                queue += _held_by(path, value)


def _held_by(path: str, value: Any) -> list[tuple[str, Any]]:
    kind = type(value)
    if kind in _CONTAINERS:
        items = value.items() if kind is dict else enumerate(value)
        return [(f"{path}[{key!r}]", item) for key, item in itertools.islice(items, _MOST_ITEMS)]
    if kind is types.FunctionType:
        code, scope = value.__code__, value.__globals__
        cells = (cell.cell_contents for cell in value.__closure__ or ())
        named = [*zip(code.co_freevars, cells, strict=True), (path, value.__defaults__)]
        if scope.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            named += [(name, scope[name]) for name in code.co_names if name in scope]
        return named
    if kind is functools.partial:
        return [(path, value.func), (f"{path}.args", value.args), (path, value.keywords)]
    if kind in (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType):
        return [(path, value.__self__), (path, getattr(value, "__func__", None))]
    if not kind.__dictoffset__ or issubclass(kind, type | types.ModuleType):
        return []
    held = [(f"{path}.{k}", v) for k, v in object.__getattribute__(value, "__dict__").items()]
    methods = (getattr(kind, name, None) for name in _ENTRY_POINTS)
    return held + [(path, method) for method in methods if type(method) is types.FunctionType]


def generators_in(root: Any, name: str, opaque: tuple[type, ...] = ()) -> Iterator[tuple[str, Any]]:
    """The random generators that are ``reachable``, less the global ones."""
    torch = sys.modules.get("torch")
    kinds = (random.Random, np.random.Generator, np.random.RandomState)
    shared = (random.random.__self__, np.random.random.__self__, torch and torch.default_generator)  # type: ignore[attr-defined]
    for path, value in reachable(root, name, opaque):
        of_torch = torch and type(value) is torch.Generator and value.device.type == "cpu"
        if (type(value) in kinds or of_torch) and not any(value is each for each in shared):
            yield path, value


def fingerprint(root: Any) -> list[Any]:
    """It differs after an attribute, a length or most of an array that is ``reachable`` changes."""
    return [(path, _glimpse(value)) for path, value in reachable(root, "")]


def _glimpse(value: Any) -> Any:
    if type(value) in _SCALARS:
        return repr(value) if type(value) is float else value  # a NaN must equal itself
    if type(value) in (*_CONTAINERS, set):
        return len(value)
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return id(value), value.shape, value.flat[:: value.size // _SAMPLED_VALUES + 1].tobytes()
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return id(value), None if value.is_inference() else value._version
    return id(value)


def _seeder(rng: Any) -> Callable[[int], Any]:
    if type(rng) is np.random.RandomState:
        return lambda seed: rng.seed([seed & 0xFFFFFFFF, seed >> 32])
    if type(rng) is not np.random.Generator:
        return rng.seed if type(rng) is random.Random else rng.manual_seed
    bits: Any = rng.bit_generator
    if type(bits) is not np.random.PCG64:
        return lambda seed: setattr(bits, "state", type(bits)(seed).state)
    whole = np.random.PCG64(0).state

    def seed_pcg(seed: int) -> None:  # a tenth of the time that making a new one takes
        whole["state"]["state"] = seed * _PCG_MULTIPLIER % (1 << 128)
        bits.state = whole

    return seed_pcg


def _restorer(rng: Any) -> Callable[[], Any]:
    if type(rng) is np.random.Generator:
        return functools.partial(setattr, rng.bit_generator, "state", rng.bit_generator.state)
    if type(rng) is random.Random:
        return functools.partial(rng.setstate, rng.getstate())
    return functools.partial(rng.set_state, rng.get_state())


@contextlib.contextmanager
def reseeding(generators: Sequence[Any]) -> Iterator[Callable[[int], None]]:
    """Gives the function that seeds each of them differently. On leaving, they are as they were."""
    seeders = [(mix(number), _seeder(rng)) for number, rng in enumerate(generators)]

    def reseed(seed: int) -> None:
        for salt, set_seed in seeders:
            set_seed(seed ^ salt)

    with contextlib.ExitStack() as stack:
        for rng in generators:
            stack.callback(_restorer(rng))
        yield reseed


def _state(rng: Any) -> object:
    if isinstance(rng, random.Random):
        return rng.getstate()
    return bytes(rng.get_state().numpy()) if hasattr(rng, "manual_seed") else pickle.dumps(rng)


@contextlib.contextmanager
def seeded_rows(
    seeds: np.ndarray, generators: Sequence[Any], label: Callable[[], str]
) -> Iterator[Iterator[Any]]:
    """``seeding.seeded_rows``, for the user's own ``generators`` as well as the global ones."""
    with contextlib.ExitStack() as stack:
        steps = stack.enter_context(seeding.seeded_rows(seeds))
        if generators:
            reseed = stack.enter_context(reseeding(generators))
            steps = zip(steps, map(reseed, seeds.tolist()), strict=False)
        if watching.is_watched():

            def states() -> object:
                return seeding.states(), *map(_state, generators)

            steps = stack.enter_context(watching.watched_steps(steps, states, label()))
        yield steps
