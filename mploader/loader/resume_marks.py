"""Reads and sets what decides a dataset's next batch: random generators, and its own state.

A mark is a dict from the name of each such thing to its state. Workers take one after every batch,
so the global Mersenne Twisters are read straight from memory, and only what has moved is sent.
"""

from __future__ import annotations

import contextlib
import copy
import ctypes
import functools
import pickle
import random
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from mploader.loader import mistakes, private

Mark = dict[str, Any]
GLOBALS = ("random", "numpy", "torch")
GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)

_TWISTER = struct.Struct("625I")  # its words, and a position among them
_SPARE = struct.Struct("i4xd")  # whether NumPy holds a normal deviate, and that deviate
_HEAD = 16  # bytes of a twister's first words, which change when it is seeded or runs out
_TORCH_COUNTERS, _TORCH_SPARES = 20, 28  # bytes before and after the words of torch's twister
_python: Any = random.random.__self__  # type: ignore[attr-defined]
_numpy: Any = np.random.random.__self__  # type: ignore[attr-defined]
_numpy_bits = np.random.get_bit_generator  # type: ignore[attr-defined]


def _view(address: int, size: int) -> Any:
    return (ctypes.c_char * size).from_address(address)


def _python_state(rng: Any) -> tuple[bytes, float | None]:
    _, words, spare = rng.getstate()
    return _TWISTER.pack(words[-1], *words[:-1]), spare


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, np.ndarray) else value


def state_of(rng: Any) -> Any:
    """In types that ``torch.load(weights_only=True)`` accepts."""
    if isinstance(rng, torch.Generator):
        return rng.get_state().numpy().tobytes()
    if isinstance(rng, random.Random):
        return _python_state(rng)
    if isinstance(rng, np.random.Generator):
        return _plain(rng.bit_generator.state)
    state = _plain(rng.get_state(legacy=False))
    if state["bit_generator"] != "MT19937":
        return state
    words = _TWISTER.pack(*state["state"]["key"], state["state"]["pos"])
    return words, _SPARE.pack(state["has_gauss"], state["gauss"])


def set_state(rng: Any, state: Any) -> None:
    if isinstance(rng, torch.Generator):
        rng.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(rng, random.Random):
        position, *words = _TWISTER.unpack(state[0])
        rng.setstate((rng.VERSION, (*words, position), state[1]))
    elif isinstance(rng, np.random.Generator):
        rng.bit_generator.state = state
    elif isinstance(state, dict):
        rng.set_state(state)
    else:
        *words, position = _TWISTER.unpack(state[0])
        rng.set_state(("MT19937", words, position, *_SPARE.unpack(state[1])))


@functools.cache
def _views() -> tuple[Any, Any] | None:
    """Of Python's twister and NumPy's spare deviate, if all is laid out as we think."""
    probe = np.random.RandomState(bits := np.random.MT19937(0))
    probe.standard_normal()
    words, spare = state_of(probe)
    place = _view(id(probe), type(probe).__basicsize__).raw.find(spare)
    python = _view(id(_python) + object.__basicsize__, _TWISTER.size)
    if place < 0 or _words_of(bits).raw != words or python.raw != _python_state(_python)[0]:
        return None
    return python, _view(id(_numpy) + place, _SPARE.size)


@functools.lru_cache(1)  # which also keeps the generator alive
def _words_of(bits: Any) -> Any:
    return _view(bits.ctypes.state_address, _TWISTER.size)


@functools.cache
def _torch_offset() -> int | None:
    """Of the words in a generator of torch, if each kind of draw shows around them."""
    probe = torch.Generator().manual_seed(1)
    words = np.frombuffer(state_of(probe), np.uint64, 4, 24).astype(np.uint32).tobytes()
    offset = _view(private.generator_address(probe), 256).raw.find(words)
    if offset < _TORCH_COUNTERS:
        return None
    views, seen = _torch_views(probe, offset), set()
    for dtype in (torch.float32, torch.float32, torch.float64, torch.float64):
        torch.randn(1, generator=probe, dtype=dtype, device="cpu")  # every other uses a spare
        seen.add(b"".join(views))
    return offset if len(seen) == 4 else None


def _torch_views(generator: torch.Generator, offset: int) -> list[Any]:
    words = private.generator_address(generator) + offset
    end = words + _TWISTER.size - 4
    return [_view(words - _TORCH_COUNTERS, _TORCH_COUNTERS + _HEAD), _view(end, _TORCH_SPARES)]


@functools.lru_cache(1)
def telltales(bits: Any) -> list[memoryview] | None:
    """The few bytes of which any use of a global generator changes some. ``bits`` is NumPy's."""
    views, offset = _views(), _torch_offset()
    if not views or offset is None or type(bits) is not np.random.MT19937:
        return None
    python, numpy = memoryview(views[0]), memoryview(_words_of(bits))
    others = [
        memoryview(view) for view in (views[1], *_torch_views(torch.default_generator, offset))
    ]
    return [python[:_HEAD], numpy[:_HEAD], numpy[-4:], *others]


def prepare() -> None:
    """Find the generators' memory now, for the workers that are about to be forked."""
    telltales(_numpy_bits())


def global_mark() -> Mark:
    views, bits = _views(), _numpy_bits()
    if views and type(bits) is np.random.MT19937:
        python = views[0].raw, _python.gauss_next
        numpy = _words_of(bits).raw, views[1].raw
    else:
        python, numpy = state_of(_python), state_of(_numpy)
    theirs = torch.default_generator.get_state().numpy().tobytes()
    return {"random": python, "numpy": numpy, "torch": theirs}


def set_generators(mark: Mark, own: dict[str, Any] | None = None) -> None:
    """Set those of the global generators, and of ``own``, that are in ``mark``."""
    known = dict(zip(GLOBALS, (_python, _numpy, torch.default_generator), strict=True))
    for name, rng in (known | (own or {})).items():
        if name in mark:
            set_state(rng, mark[name])


def is_stateful(value: Any) -> bool:
    """A module's ``state_dict`` is its weights, and not a position."""
    kind = type(value)
    both = hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")
    return both and not issubclass(kind, torch.nn.Module)


class Frozen(NamedTuple):
    """What a user's ``state_dict`` gave, safe from later changes."""

    pickled: bytes


def freeze(holder: Any) -> Frozen | None:
    """If the holder cannot say where it is, the run goes on, and resuming will replay."""
    try:
        return Frozen(pickle.dumps(holder.state_dict()))
    except Exception:
        return None


def fresh(value: Any) -> Any:
    """A copy that shares nothing changeable with ``value``, and holds no ``Frozen``."""
    kind = type(value)
    if kind is dict:
        return {key: fresh(item) for key, item in value.items()}
    if kind is list:
        return list(map(fresh, value))
    if kind is tuple:
        return tuple(map(fresh, value))
    if kind is Frozen:
        return pickle.loads(value.pickled)
    return value if value is None or kind in (bytes, int, str, bool) else copy.deepcopy(value)


class Bookmark(NamedTuple):
    """Where one copy of a dataset was: at the epoch's start, and ``count`` batches later."""

    opening: Mark
    latest: Mark
    count: int  # type: ignore[assignment]
    keys: Any = None  # of each batch of a stream


class Keeper:
    """Takes and restores the marks of one copy of a dataset."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._holders = {"own state": dataset} if is_stateful(dataset) else {}
        self._sent: Mark = {}
        self._glimpse: Any = None
        self.lags = False  # behind its stream, whose own state would then lose samples
        self.spent = False  # its stream has ended, and may have rewound itself since

    @functools.cached_property
    def generators(self) -> dict[str, Any]:
        with contextlib.suppress(Exception):  # an odd object must not fail the run
            return dict(mistakes.generators_in(self._dataset))
        return {}

    def opened(self, stream: Any) -> None:
        self.spent = False
        self._sent.pop("spent", None)
        self._glimpse = None
        if stream is not self._dataset and is_stateful(stream):
            self._holders["iterator"] = stream

    def mark(self) -> Mark:
        mark = global_mark()
        mark["spent"] = self.spent
        if self._holders or self.generators:
            mark |= {name: state_of(rng) for name, rng in self.generators.items()}
            mark |= {name: None if self.lags else freeze(h) for name, h in self._holders.items()}
        return mark

    def start(self) -> None:
        """What is so now need not be sent, since a new worker comes to it in the same way."""
        self._sent = {name: state for name, state in self.mark().items() if name != "iterator"}

    def moved(self) -> Mark | None:
        """The part of the mark that has changed since the last call."""
        if not (self._holders or self.generators) and (views := telltales(_numpy_bits())):
            glimpse = b"".join(views), _python.gauss_next, self.spent
            if glimpse == self._glimpse:
                return None
            self._glimpse = glimpse
        sent, self._sent = self._sent, self.mark()
        if sent == self._sent:
            return None
        return {name: state for name, state in self._sent.items() if sent.get(name) != state}

    def restore(self, mark: Mark) -> None:
        self._load("own state", mark)
        set_generators(mark, self.generators)

    def _load(self, name: str, mark: Mark) -> None:
        if name in self._holders and mark.get(name) is not None:
            self._holders[name].load_state_dict(fresh(mark[name]))

    def reopen(self, at: Bookmark, open_stream: Callable[[], Any], first: Mark) -> Any:
        """The stream's fetch function, at the bookmark. ``first`` is how its first batch began."""
        knows = any(at.latest.get(name) is not None for name in ("own state", "iterator"))
        if at.latest.get("spent"):
            self.restore(at.latest)
            self.spent = True
            return _nothing_more
        if knows and at.count:
            self.restore(at.opening)
            self._load("own state", at.latest)
            fetch = open_stream()
            self._load("iterator", at.latest)
            set_generators(at.latest, self.generators)
            return fetch
        self.restore(at.opening)
        fetch = open_stream()
        set_generators(first)
        for done in range(at.count):
            try:
                fetch(at.keys)
            except StopIteration:
                raise ValueError(
                    f"the state is {at.count} batches into a stream that ends after {done}"
                ) from None
            except Exception:  # it was raised at its turn, before the state was saved
                continue
        return fetch


def _nothing_more(keys: Any) -> Any:
    raise StopIteration
