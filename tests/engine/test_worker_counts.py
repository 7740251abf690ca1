"""No more workers start than there is work and room for."""

import gc
import resource
import threading
import time

import numpy as np
import psutil
import pytest
from conftest import workers_alive

import mploader as ml
from mploader.workers import system
from mploader.workers.platform import memory

MANY = 1024


def rows_of(kind, count):
    if kind == "stream":
        return ml.GeneratorDataset(lambda: ((n,) for n in range(count)), ["x"])
    return ml.NumpySlicesDataset({"x": np.arange(count)}, shuffle=False)


def most_alive(rows, count):
    """The most workers seen during an epoch, which must give the right rows."""
    seen, most = [], 0
    for (x,) in rows:
        seen.append(int(x))
        threads = [t for t in threading.enumerate() if t.name.startswith("mploader_")]
        most = max(most, len(workers_alive()) + len(threads))
    assert seen == list(range(count))
    return most


def slowly(x):
    time.sleep(0.02)
    return x


@pytest.fixture(autouse=True)
def two_cpus(monkeypatch):
    monkeypatch.setattr(system, "usable_cpus", lambda: 2)


@pytest.mark.parametrize(
    "ask",
    [
        ml.config.set_num_parallel_workers,
        lambda n: ml.NumpySlicesDataset([1], num_parallel_workers=n),
        lambda n: ml.GeneratorDataset([(1,)], ["x"], num_parallel_workers=n),
        lambda n: rows_of("array", 1).map(abs, num_parallel_workers=n),
        lambda n: rows_of("array", 1).filter(bool, num_parallel_workers=n),
        lambda n: rows_of("array", 1).batch(1, num_parallel_workers=n),
    ],
)
def test_a_number_past_the_limit_is_refused(ask):
    ask(MANY)
    with pytest.raises(ValueError, match="at most 1024, but it is 1025"):
        ask(MANY + 1)


@pytest.mark.parametrize("executor", ["processes", "threads"])
@pytest.mark.parametrize("kind", ["array", "stream"])
def test_each_worker_has_a_row(kind, executor):
    ml.config.set_executor(executor)
    assert 2 <= most_alive(rows_of(kind, 4).map(slowly, num_parallel_workers=MANY), 4) <= 4


def test_a_long_stream_gets_all_the_workers_that_it_asks_for():
    assert most_alive(rows_of("stream", 40).map(slowly, num_parallel_workers=5), 40) == 5


@pytest.mark.parametrize("executor", ["processes", "threads"])
@pytest.mark.parametrize("kind", ["array", "stream"])
def test_workers_leave_half_of_the_memory(kind, executor, monkeypatch):
    ml.config.set_executor(executor)
    monkeypatch.setattr(memory, "available", lambda: 8 * 64 << 20)
    assert 2 <= most_alive(rows_of(kind, 24).map(slowly, num_parallel_workers=MANY), 24) <= 4


def test_workers_leave_half_of_the_descriptors():
    gc.collect()  # or the files of earlier tests close in the middle of this one
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 48, limits[1]))
    try:
        rows = rows_of("array", 40).map(slowly, num_parallel_workers=MANY)
        assert 2 < most_alive(rows, 40) <= 6
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
