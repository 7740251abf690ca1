import multiprocessing
import os
import pickle
import signal
import threading
import time
from contextlib import closing

import numpy as np
import pytest
from conftest import eventually

from mploader.workers import status
from mploader.workers.errors import WorkerDied
from mploader.workers.executors.base import InlineExecutor, ThreadExecutor
from mploader.workers.executors.processes import IdleSlots, ProcessExecutor
from mploader.workers.transport import slots

KINDS = ["inline", "threads", "fork", "forkserver", "spawn"]


def executor(kind, function, size=2, **options):
    def job(_):
        return function

    if kind == "inline":
        return closing(InlineExecutor(job))
    if kind == "threads":
        return closing(ThreadExecutor(job, size))
    return closing(ProcessExecutor(job, size, kind, **options))


def call(pool, task):
    return pool.result(pool.submit(task))


def filler():
    def fill(value):
        out = slots.empty((1 << 18,), np.int32)
        out[:] = value
        return out

    return fill


@pytest.mark.parametrize("kind", KINDS)
def test_results_match_their_tasks_and_outlive_the_executor(kind):
    with executor(kind, filler()) as pool:
        kept = [pool.result(t)[5:9] for t in [pool.submit(i) for i in range(40)]]
        for i in range(40):
            call(pool, i)[:] = -1
    assert [view.tolist() for view in kept] == [[i] * 4 for i in range(40)]


@pytest.mark.parametrize("kind", ["inline", "fork"])
def test_a_dropped_result_gives_its_memory_to_a_later_one(kind):
    with executor(kind, filler(), 1) as pool:
        assert len({call(pool, i).ctypes.data for i in range(50)}) <= 2


def test_any_structure_travels_both_ways():
    big = np.arange(300_000.0).reshape(600, 500)
    frozen = big.copy()
    frozen.flags.writeable = False
    arrays = [big, big.T, big[::2, ::-3], frozen, big[:0], np.array(3), big.astype(">i4")]
    arrays += [np.array(["a", "bcd"] * 9000), np.zeros(9000, "i4,f8"), np.array([None, 1])]
    with executor("fork", lambda task: task) as pool:
        echo = call(pool, {"arrays": arrays, "text": "x" * 3_000_000})
    assert echo["text"] == "x" * 3_000_000
    for sent, received in zip(arrays, echo["arrays"], strict=True):
        np.testing.assert_array_equal(received, sent, strict=True)
        assert received.flags.writeable


def test_many_large_tasks_for_a_busy_worker_do_not_deadlock():
    with executor("fork", lambda task: task, 1) as pool:
        tickets = [pool.submit(bytes([i]) * 60_000, worker=0) for i in range(200)]
        assert [pool.result(ticket)[0] for ticket in tickets] == list(range(200))


def test_holding_more_results_than_the_lease_budget_adds_no_mappings():
    def mappings():
        with open("/proc/self/maps") as maps:
            return sum("memfd:mploader" in line for line in maps)

    with executor("fork", lambda i: np.full(5000, i), 1) as pool:
        kept = [call(pool, i) for i in range(slots.MAX_LEASES + 300)]
        assert mappings() < slots.MAX_LEASES + 50
    assert [array[-1] for array in kept] == list(range(len(kept)))


def test_a_depot_passes_free_slots_on_and_never_held_ones():
    idle_slots = IdleSlots()
    with executor("fork", filler(), 1, idle_slots=idle_slots) as pool:
        held, dropped = call(pool, 1), call(pool, 2).ctypes.data
    with executor("fork", filler(), 1, idle_slots=idle_slots) as pool:
        later = [call(pool, 3) for _ in range(4)]
    assert later[0].ctypes.data == dropped
    assert set(held) == {1}


@pytest.mark.parametrize("kind", ["inline", "threads", "fork", "spawn"])
def test_an_exception_keeps_its_type_and_attributes(kind):
    class Picky(KeyError):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")
            self.first, self.lock = first, threading.Lock()

    def fail(task):
        raise Picky(task, "more")

    with executor(kind, fail, 1) as pool, pytest.raises(Picky, match="7 and more") as caught:
        call(pool, 7)
    assert caught.value.first == 7
    assert pool.in_process or "raise Picky(task" in str(caught.value.__cause__)


def test_an_unpicklable_result_fails_its_task_only():
    with executor("fork", lambda task: task or threading.Lock(), 1) as pool:
        with pytest.raises(TypeError, match="lock"):
            call(pool, 0)
        assert call(pool, 5) == 5


def test_an_unpicklable_job_is_named():
    lock = threading.Lock()
    with pytest.raises(pickle.PicklingError, match=r"_thread\.lock"):
        executor("spawn", lambda _: lock)


def test_spawned_workers_share_multiprocessing_objects():
    context = multiprocessing.get_context("spawn")
    value, raw = context.Value("i", 1), context.RawArray("i", 2)
    with executor("spawn", lambda _: (value.value, raw[1]), 1) as pool:
        assert call(pool, None) == (1, 0)
        value.value, raw[1] = 5, 6
        assert call(pool, None) == (5, 6)


def test_a_task_that_kills_one_worker_is_done_again(tmp_path):
    def once(task):
        if task == 3 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return task

    with executor("fork", once) as pool:
        assert [pool.result(t) for t in [pool.submit(i) for i in range(9)]] == list(range(9))


def test_a_task_that_kills_two_workers_fails_with_the_item_and_the_stack():
    def crash(task):
        status.words[status.ITEM] = task
        return os.kill(os.getpid(), signal.SIGSEGV) if task == 3 else task

    with executor("fork", crash) as pool:
        tickets = [pool.submit(i) for i in range(6)]
        with pytest.raises(WorkerDied, match="SIGSEGV") as caught:
            pool.result(tickets.pop(3))
        assert [pool.result(ticket) for ticket in tickets] == [0, 1, 2, 4, 5]
    assert caught.value.report.item == 3
    assert "in crash" in caught.value.report.stack


def test_without_restart_any_death_is_an_error():
    with executor("fork", lambda task: time.sleep(task) or os._exit(9), restart=False) as pool:
        slow = pool.submit(60, worker=0)
        pool.submit(0, worker=1)
        with pytest.raises(WorkerDied, match=r"worker 1 .* status 9"):
            pool.result(slow)


def test_workers_can_start_with_their_first_task_and_leave_after_their_last():
    with executor("fork", lambda task: time.sleep(task) or os.getpid(), 3, eager=False) as pool:
        assert len(pool.pids) == 1
        quick, slow = pool.submit(0, worker=0), pool.submit(0.4, worker=1)
        pool.start_all()
        pool.wind_down()
        assert [pool.result(quick), pool.result(slow)] == pool.pids[:2]
        assert eventually(lambda: len(multiprocessing.active_children()) == 1)


def test_ctrl_c_while_closing_kills_every_worker_and_is_then_raised():
    pool = ProcessExecutor(lambda _: time.sleep, 2, "fork")
    assert pool.wait([pool.submit(60), pool.submit(60)], 0.3) is None
    (timer := threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT))).start()
    with pytest.raises(KeyboardInterrupt):
        pool.close(grace_s=600)
    timer.join()
    assert not multiprocessing.active_children()


def test_a_stalled_worker_shows_its_stack():
    def stall(_):
        time.sleep(60)

    with executor("fork", stall, 1) as pool:
        assert pool.wait([pool.submit(0)], timeout=1) is None
        assert "in stall" in pool.inspect(0).stack
