"""The sweep's search, on a simulated machine whose true rates are known."""

import random

import pytest

import mploader as ml
from mploader import config
from mploader.profiling import sweep
from mploader.profiling.measure import Loop
from mploader.workers import system


def true_rate(workers, prefetch, executor):
    rate = {0: 0.6, 1: 0.6, 2: 1.0}.get(workers, 0.8)
    return rate * (0.76 if workers and executor == "threads" else 1) * (1 - 0.02 * (prefetch != 4))


@pytest.fixture
def choose(monkeypatch):
    monkeypatch.setattr(system, "usable_cpus", lambda: 2)

    def run(luck):
        def trial(*_):
            now = config.current()
            return true_rate(now.workers, now.prefetch, now.executor) * luck()

        monkeypatch.setattr(sweep, "trial", trial)
        best = sweep.sweep(ml.NumpySlicesDataset([0]), Loop(1))["best"]
        return true_rate(best["workers"], best["prefetch"], best["executor"])

    return run


@pytest.mark.parametrize("unlucky", range(16))
def test_no_single_slow_run_misleads_it(choose, unlucky):
    runs = iter(range(99))
    assert choose(lambda: 0.6 if next(runs) == unlucky else 1) > 0.9


def test_it_seldom_errs_on_a_noisy_machine(choose):
    rng = random.Random(0)
    found = [choose(lambda: rng.uniform(0.75, 1)) for _ in range(200)]
    assert sum(rate < 0.9 for rate in found) <= 2
