"""A loop on one thread neither disturbs another thread's global draws nor is disturbed by them."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from random import getrandbits
from random import random as uniform

import numpy as np
import pytest
import torch
from numpy.random import standard_normal

import mploader as ml
from mploader import config

RNG = np.random.default_rng()


def draw(*_):
    python = uniform(), getrandbits(20), random.gauss(), random.randrange(1000)
    numpy = standard_normal(), np.random.rand(), np.random.permutation(50)[0]
    tensors = torch.rand(1), torch.randn(1), torch.randint(3, 99, (1,)), torch.randperm(50)
    more = torch.randn_like(tensors[0]), torch.empty(1).uniform_(), torch.poisson(tensors[2] * 1.0)
    dropped = torch.nn.functional.dropout(torch.ones(64)).sum()
    return np.array([*python, *numpy, *(float(t[0]) for t in (*tensors, *more)), float(dropped)])


def seed_all(seed):
    random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)


def build(kind, pause):
    """Its code calls ``pause`` between draws, and seeds the generators itself at one point."""

    def row(n):
        first = draw()
        pause()
        if n == 5:
            seed_all(5)
        return first + draw()

    if kind == "function":
        return ml.GeneratorDataset(lambda: map(row, range(8)), "x")
    return ml.NumpySlicesDataset(np.arange(8), shuffle=False).map(row, python_multiprocessing=False)


def values(rows):
    return [x.tolist() for (x,) in rows]


@pytest.mark.parametrize("loop_on", ["main", "other"])
@pytest.mark.parametrize("kind", ["function", "map"])
def test_each_thread_draws_what_it_would_alone(kind, loop_on):
    config.set_seed(3)
    seed_all(1)
    alone = [draw().tolist() for _ in range(8)]
    rows_alone = values(build(kind, lambda: None))
    turn, drawn = threading.Barrier(2, timeout=20), []

    def train():
        for _ in range(8):
            turn.wait()
            drawn.append(draw().tolist())
            turn.wait()

    def loop():
        return values(build(kind, lambda: (turn.wait(), turn.wait())))

    seed_all(1)
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(train if loop_on == "main" else loop)
        rows = loop() if loop_on == "main" else train()
        rows = other.result() or rows
    assert drawn == alone
    assert rows == rows_alone
    assert type(random.random.__self__) is random.Random
    assert torch.random.default_generator is torch.default_generator


def test_the_threads_executor_gives_what_processes_give():
    def run(executor):
        config.set_seed(3)
        config.set_executor(executor)
        rows = ml.NumpySlicesDataset(np.arange(120)).map(draw, num_parallel_workers=3)
        return values(rows.map(lambda x: x + RNG.random()))

    assert run("threads") == run("processes") == run("inline")


def test_workers_forked_while_another_thread_is_in_its_function_are_seeded():
    inside, done = threading.Event(), threading.Event()

    def waits():
        inside.set()
        yield done.wait(20)

    def run():
        return values(ml.NumpySlicesDataset(np.arange(6)).map(draw, num_parallel_workers=2))

    config.set_seed(3)
    expected = run()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: [row for row in ml.GeneratorDataset(waits, "x")])  # noqa: C416
        inside.wait(20)
        found = run()
        done.set()
    assert found == expected


@pytest.mark.parametrize("loop_on", ["main", "other"])
def test_an_interrupt_during_a_draw_leaves_numpys_generator_usable(run_script, loop_on):
    source = """
        import faulthandler, signal, sys, threading
        import numpy as np
        import mploader as ml

        faulthandler.dump_traceback_later(60, exit=True)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        inside, done = threading.Event(), threading.Event()

        def draw_until_interrupted():
            signal.setitimer(signal.ITIMER_REAL, 0.002)
            while True:
                np.random.rand(5000)

        def rows(work):
            return [row for row in ml.GeneratorDataset(lambda: [work()], "x")]

        def wait():
            inside.set()
            return done.wait()

        on_main = sys.argv[1] == "main"
        threading.Thread(target=wait if on_main else lambda: rows(wait)).start()
        inside.wait()
        for seed in range(20):
            try:
                np.random.seed(seed)
                rows(draw_until_interrupted) if on_main else draw_until_interrupted()
            except KeyboardInterrupt:
                # Another thread, since the lock may let its holder in again.
                (other := threading.Thread(target=np.random.rand, args=(0,))).start()
                other.join()
                print(not on_main or np.random.rand() == np.random.RandomState(seed).rand())
        done.set()
    """
    assert run_script(source, loop_on).split() == ["True"] * 20


def test_threads_run_a_function_without_generators_side_by_side():
    both_inside = threading.Barrier(2, timeout=30)
    ml.config.set_executor("threads")
    rows = ml.NumpySlicesDataset([0, 1], num_parallel_workers=2).map(lambda _: both_inside.wait())
    assert sorted(int(place) for (place,) in rows) == [0, 1]
