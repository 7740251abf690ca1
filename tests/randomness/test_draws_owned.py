"""A generator object is seeded wherever the user's code keeps it."""

import dataclasses
import functools
import random
import threading
import types
from collections import OrderedDict, deque

import numpy as np
import pytest
import torch

import mploader as ml
from mploader import config

MODULE = types.ModuleType("utils")
MODULE.inner = types.ModuleType("utils.inner")
MODULE.inner.rng = np.random.default_rng()
NAMED = np.random.RandomState()


class Subclass(random.Random):
    pass


@dataclasses.dataclass(slots=True, eq=False)
class Slotted:
    rng: object


class Noise(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator()
        self.generator.seed()

    def forward(self, _):
        return torch.rand((), generator=self.generator, dtype=torch.float64).item()


class Base:
    rng = random.Random()

    @property
    def noise(self):
        return self.rng.random()

    @staticmethod
    def helper():
        return sum(NAMED.rand() for _ in range(2))


class Derived(Base):
    pass


def chain(rng, depth):
    return functools.reduce(lambda inner, _: Slotted(inner), range(depth), rng)


def end_of(link):
    while isinstance(link, Slotted):
        link = link.rng
    return link


def cycle(rng):
    first = [{"self": None}, rng]
    first[0]["self"] = first
    return first


def holding(held, draw):
    return lambda _: draw(held)


def keyword(_, *, rng=random.Random()):  # noqa: B008
    return rng.random()


class Lazy:
    def __init__(self, make, draw, first_at=0):
        self.make, self.draw, self.first_at, self.rng = make, draw, first_at, None

    def __call__(self, n):
        n += 1  # in place
        if n <= self.first_at:
            return random.random()
        if self.rng is None:
            self.rng = self.make()
        return self.draw(self.rng) + n


def cached():
    get = functools.cache(lambda: np.random.default_rng(0))
    return lambda _: get().random()


def per_thread():
    local = threading.local()

    def draw(_):
        if not hasattr(local, "rng"):
            local.rng = np.random.RandomState(0)
        return local.rng.rand()

    return draw


new = np.random.default_rng
PLACES = {
    "module": lambda: lambda _: MODULE.inner.rng.random(),
    "class": lambda: holding(Derived(), lambda d: d.noise),
    "static": lambda: holding(Derived(), lambda d: d.helper()),
    "keyword": lambda: keyword,
    "long list": lambda: holding([*([k] for k in range(9000)), new()], lambda a: a[-1].random()),
    "deep": lambda: holding(chain(new(), 700), lambda link: end_of(link).random()),
    "cycle": lambda: holding(cycle(new()), lambda held: held[1].random()),
    "set": lambda: holding({Subclass()}, lambda held: next(iter(held)).random()),
    "deque": lambda: holding(deque([OrderedDict(a=new())]), lambda q: q[0]["a"].random()),
    "objects": lambda: holding(np.array([None, new()]), lambda a: a[1].random()),
    "bits": lambda: holding(np.random.Philox(), lambda bits: bits.random_raw() / 2**64),
    "legacy": lambda: holding(np.random.RandomState(np.random.PCG64()), lambda r: r.rand()),
    "bound": lambda: holding(Slotted(new().random), lambda held: held.rng()),
    "torch": lambda: torch.nn.Sequential(*(torch.nn.Identity() for _ in range(60)), Noise()),
    "lazy": lambda: Lazy(new, lambda rng: rng.random()),
    "lazy, late": lambda: Lazy(lambda: random.Random(1), lambda rng: rng.random(), 15),
    "lazy torch": lambda: Lazy(
        lambda: torch.Generator(), lambda g: torch.rand((), generator=g, dtype=float).item(), 15
    ),
    "cached": cached,
    "thread-local": per_thread,
}


def epochs(rows):
    return [float(x) for _ in range(2) for (x,) in rows]


def mapped(function, executor, **options):
    config.set_seed(1)
    config.set_executor(executor)
    rows = ml.NumpySlicesDataset(np.arange(24.0), shuffle=False)
    return epochs(rows.map(function, num_parallel_workers=2, **options))


@pytest.mark.parametrize("place", PLACES)
def test_draws_follow_the_seed_and_the_epoch_alone(place):
    forked = mapped(PLACES[place](), "processes")
    assert len(set(forked)) == 48
    assert mapped(PLACES[place](), "inline") == forked
    assert mapped(PLACES[place](), "threads") == forked
    assert mapped(PLACES[place](), "inline", python_multiprocessing=False) == forked


@pytest.mark.parametrize("executor", ["inline", "threads"])
def test_a_late_generator_is_found_although_another_is_freed_meanwhile(executor):
    def lazy(spare):
        return Lazy(lambda: (spare.clear(), random.Random(1))[1], lambda rng: rng.random(), 15)

    assert mapped(lazy([random.SystemRandom()]), executor) == mapped(lazy([]), "inline")


def test_a_generator_that_is_seeded_for_each_row_is_obeyed():
    class Own:
        def __call__(self, n):
            self.rng = np.random.default_rng(int(n))
            return self.rng.random()

    expected = [np.random.default_rng(n).random() for n in range(24)] * 2
    assert mapped(Own(), "processes") == mapped(Own(), "inline") == expected


def test_filters_and_batch_functions_are_seeded():
    def run(workers):
        config.set_seed(1)
        held = Slotted(new())
        rows = ml.NumpySlicesDataset(np.zeros(60), "x", num_parallel_workers=workers)
        kept = rows.filter(lambda _: held.rng.random() < 0.5)
        noisy = kept.batch(1, per_batch_map=lambda xs, _: [held.rng.random() for _ in xs])
        return [x.item() for _ in range(2) for (x,) in noisy]

    found = run(2)
    assert found == run(1)
    assert len(set(found)) == len(found) > 30


def unseeded_torch():
    (generator := torch.Generator()).manual_seed(random.SystemRandom().getrandbits(63) | 1 << 62)
    return generator


def stream(rng):
    def draw():
        if isinstance(rng, torch.Generator):
            return torch.rand((), generator=rng, dtype=float).item()
        return rng.random()

    return ml.GeneratorDataset(lambda: (draw() for _ in range(5)), "x"), draw


@pytest.mark.parametrize("make", [new, random.Random, np.random.RandomState, unseeded_torch])
def test_a_streams_unseeded_generator_follows_the_seed_and_the_epoch(make):
    config.set_seed(1)
    both = epochs(stream(make())[0])
    assert len(set(both)) == 10
    (later := stream(make())[0]).set_epoch(1)
    assert epochs(later)[:5] == both[5:]


@pytest.mark.parametrize("make", [new, random.Random, np.random.RandomState])
def test_streams_whose_generators_the_user_seeded_alike_agree_under_any_seed(make):
    runs = []
    for seed in (1, 2):
        config.set_seed(seed)
        runs.append(epochs(stream(make(7))[0]))
    draw = stream(make(7))[1]
    assert runs[0] == runs[1]
    assert runs[0][:5] == [draw() for _ in range(5)]
    assert len(set(runs[0])) == 10
