"""Workers that die, stop or stall, and what they inherit, through both fronts."""

import ctypes
import ctypes.util
import multiprocessing
import os
import pickle
import re
import shutil
import signal
import sys
import time
import zipfile
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from conftest import eventually, workers_alive
from fault_cases import (
    batches_of,
    both_fronts,
    child,
    ended,
    filled,
    numbers,
    once,
    quiet_about_cpus,
)
from loader_cases import Made, Stream, assert_same, noise, transcript

import mploader as ml
from mploader.workers import system
from mploader.workers.transport import link

pytestmark = quiet_about_cpus
ALL = list(range(24))
SAMPLE_7 = r"(row|index) 7\b"


@both_fronts
def test_a_stopped_worker_is_continued(front, tmp_path, caplog):
    def make(index):
        if index == 7 and once(tmp_path / "stopped"):
            os.kill(os.getpid(), signal.SIGSTOP)
        return filled(index)

    assert numbers(batches_of(front, make)) == ALL
    assert re.search(r"worker \d \(pid \d+\) had been stopped", caplog.text)


@both_fronts
def test_each_stall_is_logged_with_its_worker_sample_and_stack(front, tmp_path, caplog):
    def first_place():
        assert eventually((tmp_path / "first_place").exists, 60)

    def second_place():
        assert eventually((tmp_path / "second_place").exists, 60)

    def make(index):
        {7: first_place, 19: second_place}.get(index, int)()
        return filled(index)

    def release(record):
        for name in re.findall(r"in (\w+_place)", record.getMessage()):
            (tmp_path / name).touch()
        return True

    caplog.handler.addFilter(release)
    ml.config.set_multiprocessing_timeout_interval(0.2)
    try:
        assert numbers(batches_of(front, make, workers=1)) == ALL
    finally:
        caplog.handler.removeFilter(release)
    first, second = (
        next(m for m in caplog.messages if f"in {n}_place" in m) for n in ("first", "second")
    )
    assert re.search(rf"worker 0 \(pid \d+\) has given nothing for \d+ seconds.*{SAMPLE_7}", first)
    assert re.search(r"(row|index) 19\b", second)
    assert "first_place" not in second


def test_a_stalled_thread_is_logged_with_its_stack(caplog):
    def stall(index):
        assert index != 7 or eventually(lambda: "in stall" in caplog.text, 60)
        return index

    ml.config.set_executor("threads")
    ml.config.set_multiprocessing_timeout_interval(0.1)
    assert numbers(batches_of("pipeline", stall)) == ALL
    assert "worker thread" in caplog.text


def test_a_pipelines_timeout_comes_in_its_turn_with_the_row_and_the_stack():
    def stall(index):
        time.sleep(600 * (index == 7))
        return index

    ml.config.set_worker_timeout(1.5)
    ml.config.set_prefetch_size(1)
    seen = []
    with pytest.raises(ml.WorkerDied, match=rf"(?s)timed out after 1.5 .*{SAMPLE_7}.* in stall"):
        numbers(batches_of("pipeline", stall), seen)
    assert seen == ALL[: len(seen)]
    assert 2 <= len(seen) <= 6


@both_fronts
@pytest.mark.parametrize("restart", [False, True])
def test_a_sample_that_always_kills_is_named_with_or_without_restarts(front, restart):
    ml.config.set_restart_workers(restart)
    seen = []
    with pytest.raises(ml.WorkerDied, match=rf"SIGKILL.*memory runs out.*{SAMPLE_7}") as caught:
        numbers(batches_of(front, lambda i: os.kill(os.getpid(), 9) if i == 7 else i), seen)
    assert ("Another had died" in str(caught.value)) == restart
    assert seen == ALL[: len(seen)]
    assert not workers_alive()


@pytest.mark.parametrize("kind", [Made, Stream])
@pytest.mark.parametrize("persistent", [False, True])
def test_a_loader_that_restarts_its_workers_still_gives_torchs_batches(kind, persistent, tmp_path):
    def make(index):
        if ml.config.get_restart_workers() and index in (4, 20) and once(tmp_path / str(index)):
            os.kill(os.getpid(), signal.SIGKILL)
        return index + noise()

    def epochs(loader):
        options = {"batch_size": 2, "num_workers": 2, "persistent_workers": persistent}
        return transcript(loader, lambda: kind(make), options.copy, (1, None, None))

    theirs = epochs(torch.utils.data.DataLoader)
    ml.config.set_restart_workers(True)
    assert_same(epochs(ml.DataLoader), theirs)
    assert (tmp_path / "20").exists()


@both_fronts
@pytest.mark.parametrize("doing", ["starting", "between two tasks"])
def test_workers_that_never_get_to_a_task_are_not_replaced_for_ever(front, doing, monkeypatch):
    us, receive = os.getpid(), link.Link.receive

    def broken(*arguments, **options):
        return receive(*arguments, **options) if os.getpid() == us else 1 / 0

    if doing == "starting":
        monkeypatch.setattr(system, "die_with", broken)
    else:
        monkeypatch.setattr(link.Link, "receive", broken)
    ml.config.set_restart_workers(True)
    with pytest.raises(ml.WorkerDied, match=rf"(?s)status 1. It was {doing}.*ZeroDivisionError"):
        list(batches_of(front))


@both_fronts
def test_an_exit_in_a_sample_shows_where_it_was_called(front):
    def leave(index):
        return sys.exit(4) if index == 7 else index

    with pytest.raises(ml.WorkerDied, match=rf"(?s)status 4.*{SAMPLE_7}.*in leave"):
        list(batches_of(front, leave))


@both_fronts
def test_a_death_is_seen_although_the_workers_own_child_keeps_its_socket(front, tmp_path):
    def make(index):
        if index == 7 and not ctypes.CDLL(None).fork():
            eventually((tmp_path / "over").exists, 60)
        return os._exit(3) if index == 7 else index

    ml.config.set_restart_workers(False)
    try:
        with pytest.raises(ml.WorkerDied, match=rf"status 3.*{SAMPLE_7}"):
            list(batches_of(front, make))
    finally:
        (tmp_path / "over").touch()


def test_a_script_with_no_main_guard_is_told_so(script):
    process = script("""
        import mploader as ml
        ml.config.set_multiprocessing_start_method("spawn")
        ml.config.set_restart_workers(False)
        list(ml.NumpySlicesDataset(range(4), num_parallel_workers=1).map(lambda x: x))
    """)
    last = process.communicate(timeout=120)[1].splitlines()[-1]
    assert re.search(r"WorkerDied.* It was starting.*__main__", last)


@both_fronts
@pytest.mark.parametrize(
    ("state", "fatal"), [("idle", "SIGTERM"), ("busy", "SIGKILL"), ("stopped", "SIGKILL")]
)
def test_a_killed_run_leaves_nothing_and_disturbs_no_other(front, state, fatal):
    def make(index):
        if state == "busy" and index > 1:
            re.match("(a+)+$", "a" * 99 + "b")  # holds the GIL for ever
        return filled(index)

    def run(tell):
        batches = iter(batches_of(front, make, 999))
        tell(numbers([next(batches)]))
        time.sleep(600)

    with child(run) as (process, hear):
        assert hear() == [0, 1]
        other = iter(batches_of(front))
        seen = numbers([next(other)])
        workers = psutil.Process(process.pid).children()
        assert len(workers) == 2
        ours = {m.path for m in psutil.Process().memory_maps()}
        assert not [m for m in workers[0].memory_maps() if "/shm/" in m.path and m.path not in ours]
        if state == "stopped":
            workers[0].suspend()
        os.kill(process.pid, signal.Signals[fatal])
        assert ended(workers)
    assert numbers(other, seen) == ALL


class SlowToLoad:
    """Unpickling it takes for ever, with the GIL held, and pickling it is counted."""

    pickled = 0

    def __reduce__(self):
        self.pickled += 1
        return re.match, ("(a+)+$", "a" * 99 + "b")


@both_fronts
def test_spawned_workers_start_together_from_one_pickle_and_die_with_us_meanwhile(front):
    def run(tell):
        slow = SlowToLoad()

        def report(*_):
            if len(workers := multiprocessing.active_children()) == 3:
                tell((slow.pickled, [worker.pid for worker in workers]))

        signal.signal(signal.SIGALRM, report)
        signal.setitimer(signal.ITIMER_REAL, 0.2, 0.2)
        list(batches_of(front, lambda index: slow and index, workers=3, method="spawn"))

    with child(run) as (process, hear):
        pickled, pids = hear()
        workers = list(map(psutil.Process, pids))
        process.kill()
        assert ended(workers)
    assert pickled == 1


def test_thread_pools_that_the_parent_has_used_do_not_hang_a_worker(run_script, tmp_path):
    pytest.importorskip("cv2")
    loaded = re.search(r"/\S*libgomp\S*", Path("/proc/self/maps").read_text())
    if not loaded:
        pytest.skip("torch has no GNU OpenMP here")
    # A new process, since a fork of this one could not start pools of its own.
    source = """
        import ctypes, sys
        sys.path.append(sys.argv[2])
        import cv2, numpy as np, torch
        from fault_cases import FRONTS, batches_of, numbers

        openmp = ctypes.CDLL(sys.argv[1])
        openmp.omp_set_num_threads(3), torch.set_num_threads(3), cv2.setNumThreads(3)

        def make(index):
            openmp.GOMP_parallel(ctypes.CDLL(None).getpid, None, 0, 0)
            cv2.resize(np.ones((600, 600, 3), np.uint8), (900, 900))
            return int(torch.full((1 << 18,), float(index)).exp2().log2().mean().round())

        make(0)
        print([numbers(batches_of(front, make, 6)) for front in FRONTS])
    """
    a_wheels_copy = shutil.copy(loaded[0], tmp_path / "libgomp-1a2b.so.1")
    assert run_script(source, a_wheels_copy, Path(__file__).parent) == f"{[ALL[:6]] * 2}\n"


@both_fronts
def test_files_opened_before_the_fork_give_every_worker_the_right_rows(front, tmp_path):
    h5py = pytest.importorskip("h5py")
    table = np.arange(200).repeat(2000).reshape(200, -1)
    table.tofile(tmp_path / "raw")
    with h5py.File(tmp_path / "h5", "w") as file, zipfile.ZipFile(tmp_path / "zip", "w") as archive:
        file.create_dataset("x", data=table, compression="gzip", chunks=(1, 2000))
        for index, row in enumerate(table):
            archive.writestr(str(index), row.tobytes())

    def make(index):
        raw.seek(index * 16_000)
        time.sleep(0.0005)  # for another worker to seek in
        rows = raw.read(16_000), archive.read(str(index)), file["x"][index].tobytes()
        return np.frombuffer(b"".join(rows), table.dtype).copy()

    with (
        open(tmp_path / "raw", "rb") as raw,
        zipfile.ZipFile(tmp_path / "zip") as archive,
        h5py.File(tmp_path / "h5") as file,
    ):
        assert make(3)[0] == 3
        assert numbers(batches_of(front, make, 200, workers=4)) == list(range(200))
        assert raw.tell() == 4 * 16_000
        with pytest.raises(pickle.PicklingError, match=r"HDF5 file.*Create it in the worker"):
            list(batches_of(front, lambda index: file["x"][index], method="spawn"))


@both_fronts
def test_workers_go_on_past_a_slow_sample_in_order_and_within_a_bound(front, tmp_path):
    def done():
        return len(os.listdir(tmp_path))

    def make(index):
        if index == 1:
            assert eventually(lambda: done() >= 7, 60)
            time.sleep(0.2)
            assert done() <= 3 * 4
        time.sleep(0.01)  # so that a pipeline's blocks stay single batches
        (tmp_path / str(index)).touch()
        return index

    batches = batches_of(front, make, 40, 1, 3, prefetch_factor=4)
    assert numbers(batches) == list(range(40))
