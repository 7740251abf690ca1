"""Iterators that are shared, nested, interrupted, abandoned or inherited, through both fronts."""

import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from conftest import eventually, workers_alive
from fault_cases import (
    batches_of,
    both_fronts,
    child,
    ended,
    in_child,
    numbers,
    once,
    quiet_about_cpus,
)

import mploader as ml
from mploader.workers import system

pytestmark = quiet_about_cpus
ALL = list(range(24))


@pytest.fixture
def restless_threads():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


@both_fronts
@pytest.mark.parametrize("workers", [0, 2])
def test_threads_that_share_an_iterator_get_each_batch_once(front, workers, restless_threads):
    batches = iter(batches_of(front, length=600, workers=workers))
    with ThreadPoolExecutor(3) as threads:
        parts = list(threads.map(numbers, [batches] * 3))
    assert all(part == sorted(part) for part in parts)
    assert sorted(np.concatenate(parts)) == list(range(600))


def test_threads_that_share_an_iterator_never_mix_the_columns_of_two_rows(restless_threads):
    data = {"a": np.arange(6000), "b": -np.arange(6000)}
    rows = ml.NumpySlicesDataset(data).create_dict_iterator(1, output_numpy=False)
    with ThreadPoolExecutor(3) as threads:
        parts = threads.map(lambda _: list(iter(rows.__next__, None)), range(3))
        pairs = [(int(row["a"]), int(row["b"])) for part in parts for row in part]
    assert sorted(pairs) == [(n, -n) for n in range(6000)]


@both_fronts
def test_threads_may_each_run_loops_over_one_dataset(front, restless_threads):
    batches = batches_of(front)
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(numbers, [batches] * 9)) == [ALL] * 9


@pytest.mark.parametrize("under_way", ["numba", "mploader.kernels.text.tokens"])
def test_workers_may_start_while_another_thread_loads_kernels(run_script, under_way):
    source = """
        import signal, sys, threading, time
        import mploader as ml
        from mploader import text

        def tokens(workers):
            lines = ml.NumpySlicesDataset(["a b"] * 4, num_parallel_workers=workers)
            return sum(len(row) for row, in lines.map(lambda x: text.WhitespaceTokenizer()(x)))

        signal.alarm(100)
        threading.Thread(target=tokens, args=[0]).start()
        while sys.argv[1] not in sys.modules:
            time.sleep(0.001)
        print(tokens(1))
    """
    assert run_script(source, under_way).split() == ["8"]


def test_a_worker_is_forked_again_if_another_thread_began_to_load_just_before(run_script):
    source = """
        import os, signal, sys, threading, time
        from mploader import NumpySlicesDataset, text

        def tokens(workers):
            lines = NumpySlicesDataset(["a b"] * 4, num_parallel_workers=workers)
            return sum(len(row) for row, in lines.map(lambda x: text.WhitespaceTokenizer()(x)))

        def interfere():
            forks.append(threading.Thread(target=tokens, args=[0]))
            if len(forks) == 1:
                forks[0].start()
            while "numba" not in sys.modules:
                time.sleep(0.001)

        forks = []
        signal.alarm(100)
        os.register_at_fork(before=interfere)
        print(tokens(1), len(forks) > 1)
    """
    assert run_script(source).split() == ["8", "True"]


def test_a_loader_may_start_while_another_thread_draws_from_numpy(run_script):
    source = """
        import os, threading, numpy as np, mploader as ml

        lock = np.random.get_bit_generator().lock  # which a long draw holds without the GIL
        drawing, forked = threading.Event(), threading.Event()

        def draw():
            with lock:
                drawing.set()
                forked.wait()

        os.register_at_fork(
            before=lambda: (threading.Thread(target=draw).start(), drawing.wait()),
            after_in_parent=forked.set,
        )
        options = {"num_workers": 1, "timeout": 20, "multiprocessing_context": "fork"}
        print(*ml.DataLoader(range(3), None, **options))
    """
    assert run_script(source).split() == ["0", "1", "2"]


def test_a_program_that_runs_inside_an_import_does_not_delay_its_own_forks(run_script, tmp_path):
    (tmp_path / "program.py").write_text(
        "import concurrent.futures, mploader as ml\n"
        "rows = ml.NumpySlicesDataset(range(-3, 0), num_parallel_workers=1).map(abs)\n"
        "print(*sum(concurrent.futures.ThreadPoolExecutor().submit(list, rows).result(), []))\n"
    )
    source = """
        import signal
        from mploader.workers.platform import fork_safety

        fork_safety._LONGEST_WAIT_S = 1e9
        signal.alarm(100)
        import program
    """
    assert sorted(run_script(source).split()) == ["1", "2", "3"]


@both_fronts
def test_workers_outlive_the_thread_that_started_them_and_loops_may_nest(front):
    batches, begun = batches_of(front, length=12), []

    def begin():
        begun.append(outer := iter(batches))
        begun.append(next(outer))

    thread = threading.Thread(target=begin)
    thread.start(), thread.join()
    outer, first = begun
    seen = numbers([first])
    for batch in outer:
        assert numbers(batches) == ALL[:12]
        numbers([batch], seen)
    assert seen == ALL[:12]


@both_fronts
def test_an_abandoned_iterator_takes_its_workers_along_even_if_they_are_stopped(front):
    batches = iter(batches_of(front, length=999))
    next(batches)
    for worker in workers_alive():
        worker.suspend()
    del batches
    assert not workers_alive()


@both_fronts
def test_ctrl_c_is_not_lost_while_an_abandoned_iterators_workers_leave(front, tmp_path):
    def make(index):
        if index > 1 and once(tmp_path / "busy"):
            time.sleep(600)
        return index

    def press():
        assert eventually(lambda: signal.getsignal(signal.SIGINT) is not signal.default_int_handler)
        os.kill(os.getpid(), signal.SIGINT)

    batches = iter(batches_of(front, make))
    next(batches)
    assert eventually((tmp_path / "busy").exists)
    (finger := threading.Thread(target=press)).start()
    with pytest.raises(KeyboardInterrupt):
        del batches
        time.sleep(10)
    finger.join()
    assert not workers_alive()


@both_fronts
@pytest.mark.parametrize("workers", [0, 2])
def test_an_interrupted_epoch_never_passes_for_a_whole_one(front, workers, tmp_path, monkeypatch):
    def press(*_):
        if (tmp_path / "stuck").exists() and once(tmp_path / "pressed"):
            signal.raise_signal(signal.SIGINT)

    def make(index):
        if index == 15 and not (tmp_path / "pressed").exists():
            (tmp_path / "stuck").touch()
            time.sleep(600) if workers else press()
        return index

    monkeypatch.setattr(system, "is_stopped", press)  # asked only while the loop waits
    source, seen = batches_of(front, make, workers=workers), []
    batches = iter(source)
    with pytest.raises(KeyboardInterrupt):
        seen.extend(batches)
    assert not workers_alive()
    with pytest.raises(RuntimeError, match="stopped by KeyboardInterrupt"):
        list(batches)
    saver = source if front == "loader" else batches
    saver.load_state_dict(saver.state_dict())
    assert numbers([*seen, *saver]) == ALL
    assert numbers(source) == ALL


@both_fronts
def test_ctrl_c_from_a_terminal_reaches_only_the_loop_which_can_then_run_again(front, capfd):
    def notebook(tell):
        source = batches_of(front, persistent_workers=True)
        with pytest.raises(KeyboardInterrupt):
            batches = iter(source)
            next(batches)
            tell("training")
            for _ in range(6000):
                time.sleep(0.01)
        rest = numbers(batches)
        return rest, numbers(source)

    with child(notebook) as (process, hear):
        assert hear() == "training"
        os.killpg(process.pid, signal.SIGINT)
        assert hear() == (ALL[2:], ALL)
    assert capfd.readouterr().err == ""


def test_an_iterator_of_many_epochs_begins_the_next_after_ctrl_c(tmp_path):
    def make(index):
        if index == 15 and once(tmp_path / "pressed"):
            raise KeyboardInterrupt
        return index

    batches = batches_of("pipeline", make, workers=0).create_tuple_iterator()
    with pytest.raises(KeyboardInterrupt):
        list(batches)
    assert numbers(batches) == ALL


@both_fronts
def test_a_forked_child_keeps_its_batches_and_is_refused_its_parents_iterator(front):
    source = batches_of(front, length=400, persistent_workers=True)
    batches = iter(source)
    kept = [next(batches) for _ in range(3)]

    def later(tell):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        tell("forked")
        signal.sigwait([signal.SIGUSR1])
        seen = numbers(kept)
        with pytest.raises(RuntimeError, match="from which this one was forked"):
            numbers(batches, seen)
        assert seen == list(range(len(seen)))
        return numbers(source)

    with child(later) as (process, hear):
        assert hear() == "forked"
        kept.clear()
        for (batch,) in batches:
            batch[...] = -1
        os.kill(process.pid, signal.SIGUSR1)
        assert hear() == list(range(400))


def test_another_thread_may_shut_down_a_loader_that_is_waited_for():
    batches = iter(batches_of("loader", lambda _: time.sleep(600)))
    batches._feed.executor.grace_s = 0
    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(next, batches)
        time.sleep(0.1)
        batches._shutdown_workers()
        assert "have been stopped" in str(error := waiting.exception()) or not error.args


@both_fronts
def test_a_rank_that_multiprocessing_forked_exits_with_a_live_iterator_and_a_stopped_worker(front):
    held = []

    def rank():
        held.append(batches := iter(batches_of(front, length=999)))
        next(batches)
        workers = psutil.Process().children()
        workers[0].suspend()
        return [worker.pid for worker in workers]

    assert not any(map(psutil.pid_exists, in_child(rank)))


def test_a_program_exits_quietly_while_its_daemon_threads_still_loop(script):
    process = script(
        """
        import sys, threading
        sys.path.insert(0, sys.argv[1])
        from fault_cases import FRONTS, batches_of

        def loop(batches, running):
            while True:
                for _ in batches:
                    running.set()

        idle = [iter(batches_of(front, persistent_workers=True)) for front in FRONTS]
        print(*[len(next(batches)) for batches in idle])
        for front in FRONTS:
            for length in (4, 99_999):
                arguments = batches_of(front, abs, length), threading.Event()
                threading.Thread(target=loop, args=arguments, daemon=True).start()
                arguments[1].wait()
        print(flush=True), input()
        """,
        os.path.dirname(__file__),
        env={"PYTHONWARNINGS": "ignore"},
    )
    assert [process.stdout.readline() for _ in range(2)] == ["1 1\n", "\n"]
    family = psutil.Process(process.pid).children(recursive=True)
    assert process.communicate("\n", timeout=60) == ("", "")
    assert process.returncode == 0
    assert ended(family)
