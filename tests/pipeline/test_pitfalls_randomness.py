import functools
import os
import random

import numpy as np
import pytest
import torch

import mploader as ml
from mploader import DataLoader, config
from mploader.workers import system

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
MODULE_RNG = np.random.default_rng(1)


class Global:
    def __len__(self):
        return 16

    def __getitem__(self, index):
        return np.array([random.random(), np.random.rand(), torch.rand((), dtype=float).item()])


class Owner(Global):
    def __init__(self):
        self.rng, self.old = np.random.default_rng(), np.random.RandomState()
        self.steps = [{"python": random.Random(), "torch": torch.Generator()}]
        self.draw = functools.partial(np.random.Generator(np.random.Philox()).random, 1)

    def __getitem__(self, index):
        own = self.steps[0]
        theirs = torch.rand((), dtype=float, generator=own["torch"]).item()
        draws = self.rng.random(), self.old.rand(), own["python"].random(), MODULE_RNG.random()
        return np.array([*draws, theirs, *self.draw()])


def two_epochs(front, kind, workers, seed=0, **options):
    config.set_seed(seed)
    torch.manual_seed(seed)
    if front == "pipeline":
        rows = ml.GeneratorDataset(kind(), "x", num_parallel_workers=workers).batch(2)
        return np.array([[x for (x,) in rows] for _ in range(2)])
    loader = DataLoader(kind(), 2, True, num_workers=workers, **options)
    return np.array([[x.numpy() for x in loader] for _ in range(2)])


def all_differ(draws):
    return len(np.unique(draws)) == draws.size


@pytest.mark.parametrize("front", ["pipeline", "loader"])
def test_no_two_workers_or_epochs_share_a_stream_and_a_seed_repeats_the_run(front):
    draws = two_epochs(front, Global, 4)
    assert np.array_equal(draws, two_epochs(front, Global, 4))
    assert all_differ(np.array([draws, two_epochs(front, Global, 4, seed=1)]))


@pytest.mark.parametrize("front", ["pipeline", "loader"])
@pytest.mark.parametrize("kind", [Global, Owner])
def test_draws_need_not_depend_on_workers_even_from_the_datasets_own_generators(front, kind):
    draws = two_epochs(front, kind, 0, seed_batches=True)
    assert all_differ(draws) and 0.35 < draws.mean() < 0.65
    assert np.array_equal(draws, two_epochs(front, kind, 1, seed_batches=True))
    options = {"seed_batches": True, "persistent_workers": True}
    assert np.array_equal(draws, two_epochs(front, kind, 3, **options))


def test_a_function_kept_in_this_process_leaves_its_own_generator_as_it_was():
    rng = np.random.default_rng(5)
    rows = ml.NumpySlicesDataset({"n": range(4)}).map(
        lambda _: rng.random(), python_multiprocessing=False
    )
    assert len({float(n) for _ in range(2) for (n,) in rows}) == 8
    assert rng.random() == np.random.default_rng(5).random()


def test_seeded_batches_keep_torchs_order_and_leave_the_global_generators_alone():
    def run(kind, **options):
        torch.manual_seed(0)
        return [n.tolist() for n in kind(range(9), 2, True, **options)], torch.rand(())

    assert run(DataLoader, seed_batches=True) == run(torch.utils.data.DataLoader)
    with pytest.raises(ValueError, match="its own part of an IterableDataset"):
        DataLoader(torch.utils.data.ChainDataset([]), seed_batches=True)


@pytest.mark.parametrize("option", ["seed_batches", "prefetch_epochs"])
def test_seeded_batches_resume_exactly_on_other_workers(option):
    def build(workers):
        return DataLoader(Owner(), 4, True, num_workers=workers, **{option: True})

    loader, run, states = build(3), [], []
    for _ in range(2):
        for batch in loader:
            run.append(batch.tolist())
            states.append((len(run), loader.state_dict()))
        states.append((len(run), loader.state_dict()))
    for done, state in (states[0], states[3], states[4], states[6]):
        resumed = build(1 if option == "prefetch_epochs" else 0)
        resumed.load_state_dict(state)
        rest = [batch.tolist() for _ in range(2 - done // 4) for batch in resumed]
        assert rest == run[done:]


def test_automatic_workers_follow_a_quota_and_need_not_change_the_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(system, "cpu_quota", functools.partial(system.cpu_quota, tmp_path))
    (tmp_path / "cpu.max").write_text("200000 100000\n")
    assert DataLoader(Global(), num_workers="auto").num_workers == 2
    assert config.get_num_parallel_workers() == 2
    assert DataLoader(torch.ones(9), num_workers="auto").num_workers == 0
    for front, automatic in [("pipeline", None), ("loader", "auto")]:
        draws = two_epochs(front, Global, automatic, seed_batches=True)
        assert np.array_equal(draws, two_epochs(front, Global, 0, seed_batches=True))
    (tmp_path / "cpu.max").write_text("max 100000\n")
    assert config.get_num_parallel_workers() == 64
