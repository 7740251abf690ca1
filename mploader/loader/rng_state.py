"""Reads and sets what decides a dataset's next batch: random generators, and its own state.

A mark is a dict from the name of each such thing to its state. Workers take one after every batch,
so the global Mersenne Twisters are read straight from memory, and only what has moved is sent.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import pickle
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from mploader.loader import torch_private
from mploader.randomness import mt19937_state, user_generators
from mploader.randomness.mt19937_state import SPARE, STATE

RngSnapshot = dict[str, Any]
Rng = random.Random | np.random.Generator | np.random.RandomState | torch.Generator
Fetch = Callable[[Any], object]  # from a batch's keys to the batch
GLOBALS = ("random", "numpy", "torch")
GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)

_HEAD = 16  # bytes of a twister's first words, which change when it is seeded or runs out
_numpy_bits = np.random.get_bit_generator  # type: ignore[attr-defined]


def _python_state(rng: random.Random) -> tuple[bytes, float | None]:
    _, words, spare = rng.getstate()
    return STATE.pack(words[-1], *words[:-1]), spare


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, np.ndarray) else value


def state_of(rng: Rng) -> Any:
    """Return a generator's state, in types that ``torch.load(weights_only=True)`` accepts."""
    if isinstance(rng, torch.Generator):
        return rng.get_state().numpy().tobytes()
    if isinstance(rng, random.Random):
        return _python_state(rng)
    if isinstance(rng, np.random.Generator):
        return _plain(rng.bit_generator.state)
    state = _plain(rng.get_state(legacy=False))
    if state["bit_generator"] != "MT19937":
        return state
    words = STATE.pack(*state["state"]["key"], state["state"]["pos"])
    return words, SPARE.pack(state["has_gauss"], state["gauss"])


def set_state(rng: Rng, state: Any) -> None:
    if isinstance(rng, torch.Generator):
        rng.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(rng, random.Random):
        position, *words = STATE.unpack(state[0])
        rng.setstate((rng.VERSION, (*words, position), state[1]))
    elif isinstance(rng, np.random.Generator):
        rng.bit_generator.state = state
    elif isinstance(state, dict):
        rng.set_state(state)
    else:
        *words, position = STATE.unpack(state[0])
        has_spare, spare = SPARE.unpack(state[1])
        rng.set_state(("MT19937", np.array(words, np.uint32), position, has_spare, spare))


@functools.cache
def _torch_draws_show() -> bool:
    """Whether each kind of draw changes the bytes around the words of torch's twister."""
    probe, seen = torch.Generator().manual_seed(1), set()
    for dtype in (torch.float32, torch.float32, torch.float64, torch.float64):
        torch.randn(1, generator=probe, dtype=dtype, device="cpu")  # every other uses a spare
        seen.add(b"".join(_torch_ends(probe)))
    return len(seen) == 4


def _torch_ends(generator: torch.Generator) -> list[memoryview]:
    view, head = mt19937_state.torch_view(generator), mt19937_state.TORCH_HEAD.size
    return [view[: head + _HEAD], view[head + STATE.size - 4 :]] if view else []


@functools.lru_cache(1)
def change_indicators(bits: np.random.BitGenerator) -> list[memoryview] | None:
    """The few bytes of which any use of a global generator changes some. ``bits`` is NumPy's."""
    views = mt19937_state.global_views()
    if not views or type(bits) is not np.random.MT19937 or not _torch_draws_show():
        return None
    (python, spare), numpy = views, mt19937_state.words_of(bits)
    return [python[:_HEAD], numpy[:_HEAD], numpy[-4:], spare, *_torch_ends(torch.default_generator)]


def prepare() -> None:
    """Find the generators' memory now, for the workers that are about to be forked."""
    change_indicators(_numpy_bits())


def global_snapshot() -> RngSnapshot:
    views, bits = mt19937_state.global_views(), _numpy_bits()
    if views and type(bits) is np.random.MT19937:
        python = bytes(views[0]), mt19937_state.python.gauss_next
        numpy = bytes(mt19937_state.words_of(bits)), bytes(views[1])
    else:
        python, numpy = state_of(mt19937_state.python), state_of(mt19937_state.numpy)
    theirs = torch.default_generator.get_state().numpy().tobytes()
    return {"random": python, "numpy": numpy, "torch": theirs}


def set_generators(snapshot: RngSnapshot, own: dict[str, Rng] | None = None) -> None:
    """Set those of the global generators, and of ``own``, that are in ``snapshot``."""
    known = dict(
        zip(
            GLOBALS,
            (mt19937_state.python, mt19937_state.numpy, torch.default_generator),
            strict=True,
        )
    )
    for name, rng in (known | (own or {})).items():
        if name in snapshot:
            set_state(rng, snapshot[name])


def is_stateful(value: object) -> bool:
    """Whether it can save and load its position. A module's ``state_dict`` is only weights."""
    kind = type(value)
    both = hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")
    return both and not issubclass(kind, torch.nn.Module)


class PickledState(NamedTuple):
    """What a user's ``state_dict`` gave, safe from later changes."""

    pickled: bytes


def pickle_state(holder: Any) -> PickledState | None:
    """Return the holder's state, or None if it cannot give one. Resuming will then replay."""
    try:
        return PickledState(pickle.dumps(holder.state_dict()))
    except Exception:
        return None


def deep_copy(value: Any) -> Any:
    """A copy that shares nothing changeable with ``value``, and holds no ``PickledState``."""
    kind = type(value)
    if kind is dict:
        return {key: deep_copy(item) for key, item in value.items()}
    if kind is list:
        return list(map(deep_copy, value))
    if kind is tuple:
        return tuple(map(deep_copy, value))
    if kind is PickledState:
        return pickle.loads(value.pickled)
    return value if value is None or kind in (bytes, int, str, bool) else copy.deepcopy(value)


def same(first: object, second: object) -> bool:
    """Whether two of a user's states are known to be equal. Either may be ``PickledState``."""
    try:
        np.testing.assert_equal(deep_copy(first), deep_copy(second))
    except Exception:
        return False
    return first is not None


def load_if_moved(holder: Any, state: object) -> None:
    if state is not None and not same(pickle_state(holder), state):
        holder.load_state_dict(deep_copy(state))


def generators_in(root: object, name: str) -> dict[str, Rng]:
    """Datapipes are left out, since they share one seed on purpose."""
    with contextlib.suppress(Exception):  # an odd object must not fail the run
        return dict(user_generators.generators_in(root, name, torch_private.DATAPIPES))
    return {}


class FoundGenerators(NamedTuple):
    """Generators by their paths. A search writes to each object, so it comes before a fork."""

    of_dataset: dict[str, Rng]
    of_collate: dict[str, Rng]

    @classmethod
    def search(cls, dataset: object, collate_fn: object) -> FoundGenerators:
        return cls(generators_in(dataset, "dataset"), generators_in(collate_fn, "collate_fn"))

    def with_new(self, dataset: object) -> FoundGenerators:
        """Add those that ``worker_init_fn`` has given the dataset, outside its long lists."""
        near: dict[str, Rng] = {}
        with contextlib.suppress(Exception):
            search = user_generators.Search(
                dataset, "dataset", torch_private.DATAPIPES, shallow=True
            )
            named = (*search.numbered, *search.others())
            near = {path: rng for path, rng in named if isinstance(rng, GENERATORS)}
        if set(map(id, near.values())) <= set(map(id, self.of_dataset.values())):
            return self
        return self._replace(of_dataset=near | self.of_dataset | near)


class ResumePoint(NamedTuple):
    """Where one copy of a dataset was: at the epoch's start, and ``count`` batches later."""

    opening: RngSnapshot
    latest: RngSnapshot
    count: int  # type: ignore[assignment]
    keys: list[None] | None = None  # of each batch of a stream


class DatasetState:
    """Takes and restores the marks of one copy of a dataset."""

    def __init__(
        self, dataset: object, collate_fn: object = None, found: FoundGenerators | None = None
    ) -> None:
        self._found = found
        self._dataset, self._collate_fn = dataset, collate_fn
        self._first_state: RngSnapshot | None = (
            None  # of a stream, after the first batch of its epoch
        )
        self._rewinds = False  # the stream is its own iterator
        self._holders: dict[str, Any] = {"own state": dataset} if is_stateful(dataset) else {}
        self._sent: RngSnapshot = {}
        self._last_indicators: tuple[bytes, float | None, bool] | None = None
        self.lags = False  # behind its stream, whose own state would then lose samples
        self.spent = False  # its stream has ended, and may have rewound itself since

    @property
    def found(self) -> FoundGenerators:
        self._found = self._found or FoundGenerators.search(self._dataset, self._collate_fn)
        return self._found

    @functools.cached_property
    def generators(self) -> dict[str, Rng]:
        ours, others = self.found
        known = set(map(id, ours.values()))
        return ours | {name: rng for name, rng in others.items() if id(rng) not in known}

    def opened(self, stream: Iterator[object]) -> None:
        self.spent = False
        self._sent.pop("spent", None)
        self._sent.pop("first state", None)
        self._last_indicators = self._first_state = None
        self._rewinds = stream is self._dataset
        if stream is not self._dataset and is_stateful(stream):
            self._holders["iterator"] = stream

    def note_first_batch(self) -> None:
        if self._holders and not self.lags:
            self._first_state = {
                name: pickle_state(holder) for name, holder in self._holders.items()
            }

    def snapshot(self) -> RngSnapshot:
        snapshot = global_snapshot()
        snapshot["spent"] = self.spent
        if self._holders or self.generators:
            snapshot |= {name: state_of(rng) for name, rng in self.generators.items()}
            snapshot |= {
                name: None if self.lags else pickle_state(h) for name, h in self._holders.items()
            }
        if self._first_state:
            snapshot["first state"] = self._first_state
        return snapshot

    def start(self) -> None:
        """What is so now need not be sent, since a new worker comes to it in the same way."""
        self._sent = {name: state for name, state in self.snapshot().items() if name != "iterator"}

    def moved(self) -> RngSnapshot | None:
        """The part of the mark that has changed since the last call."""
        if not (self._holders or self.generators) and (views := change_indicators(_numpy_bits())):
            indicators = b"".join(views), mt19937_state.python.gauss_next, self.spent
            if indicators == self._last_indicators:
                return None
            self._last_indicators = indicators
        sent, self._sent = self._sent, self.snapshot()
        if sent == self._sent:
            return None
        return {name: state for name, state in self._sent.items() if sent.get(name) != state}

    def restore(self, snapshot: RngSnapshot) -> None:
        self._load("own state", snapshot)
        set_generators(snapshot, self.generators)

    def _load(self, name: str, snapshot: RngSnapshot) -> None:
        if name in self._holders and snapshot.get(name) is not None:
            self._holders[name].load_state_dict(deep_copy(snapshot[name]))

    def reopen(
        self, at: ResumePoint, open_stream: Callable[[], Fetch], first: RngSnapshot
    ) -> Fetch:
        """Return the stream's fetch function at ``at``. ``first`` is how its first batch began."""
        knows = any(at.latest.get(name) is not None for name in ("own state", "iterator"))
        if at.latest.get("spent"):
            self.restore(at.latest)
            self.spent = True
            return _nothing_more
        if knows and at.count:
            start = pickle_state(self._dataset) if "own state" in self._holders else None
            self.restore(at.opening)
            self._load("own state", at.latest)
            fetch = open_stream()
            if self._rewinds:
                load_if_moved(self._dataset, at.latest.get("own state"))
            self._load("iterator", at.latest)
            set_generators(at.latest, self.generators)
            return self._checked(fetch, at, lambda: self._replay(at, open_stream, first, start))
        return self._replay(at, open_stream, first, None)

    def _checked(self, fetch: Fetch, at: ResumePoint, replay: Callable[[], Fetch]) -> Fetch:
        """Wrap ``fetch`` to notice a stream that ignores its state.

        Such a stream begins again, which its next state shows.
        """
        first_state = self._first_state = at.latest.get("first state")
        unchecked = bool(first_state)

        def checked(keys: object) -> object:
            nonlocal fetch, unchecked
            if not unchecked:
                return fetch(keys)
            unchecked, before = False, global_snapshot()
            batch = fetch(keys)
            now, self._first_state = self._first_state, first_state
            if not same(now, first_state) or self.spent:
                return batch
            fetch = replay()
            set_generators(before)
            return fetch(keys)

        return checked

    def _replay(
        self,
        at: ResumePoint,
        open_stream: Callable[[], Fetch],
        first: RngSnapshot,
        start: PickledState | None,
    ) -> Fetch:
        self._load("own state", {"own state": start})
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


def _nothing_more(keys: object) -> object:
    raise StopIteration
