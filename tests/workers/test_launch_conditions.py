"""Workers under a scheduler's signals, inside a daemon, and under a container's quota."""

import io
import multiprocessing
import os
import pickle
import signal
import sys

import numpy as np
import psutil
import pytest

import mploader as ml
from mploader.workers import system
from mploader.workers.transport import job_pickle

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


@pytest.mark.parametrize("notice", [signal.SIGTERM, signal.SIGUSR1])
def test_a_loaders_workers_outlive_a_preemption_notice(notice):
    batches = iter(ml.DataLoader(range(40), 2, num_workers=2))
    for worker in batches._workers:
        os.kill(worker.pid, notice)
    assert [n for batch in batches for n in batch.tolist()] == list(range(40))


def test_workers_outlive_a_fork_server_that_the_notice_kills(run_script):
    source = """
        import os, signal, time, psutil, mploader as ml

        def slow(n):
            time.sleep(0.05)
            return n

        if __name__ == "__main__":
            ml.config.set_multiprocessing_start_method("forkserver")
            ml.config.set_restart_workers(False)
            rows = ml.NumpySlicesDataset({"n": range(20)}, num_parallel_workers=1).map(slow)
            seen = [next(batches := iter(rows))]
            for process in psutil.Process().children(recursive=True):
                process.terminate()
            print(len([*seen, *batches]))
    """
    assert run_script(source).split() == ["20"]


def count_in_workers(_):
    loader = ml.DataLoader(range(8), 2, num_workers=2, collate_fn=lambda _: os.getpid())
    return len(set(loader) - {os.getpid()}), multiprocessing.current_process().daemon


def test_a_loader_has_workers_inside_a_daemon_process():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.map(count_in_workers, [0]) == [(2, True)]


def test_closing_an_iterator_as_ultralytics_does_ends_its_workers():
    batches = iter(ml.DataLoader(range(99), num_workers=2))
    pids = [worker.pid for worker in batches._workers if worker.is_alive()]
    batches._shutdown_workers()
    assert len(pids) == 2
    assert not any(map(psutil.pid_exists, pids))


def test_a_quota_of_cgroups_v1_is_found_below_the_root(tmp_path):
    (tmp_path / "self").mkdir()
    (tmp_path / "self/cgroup").write_text("5:cpuset:/other\n4:cpu,cpuacct:/job/step\n0::/\n")
    for group, quota in [("", -1), ("job", 250_000), ("job/step", -1), ("other", 50_000)]:
        (folder := tmp_path / "cpu" / group).mkdir()
        (folder / "cpu.cfs_quota_us").write_text(f"{quota}\n")
        (folder / "cpu.cfs_period_us").write_text("100000\n")
    assert system.cpu_quota(tmp_path, tmp_path) == 2.5


def sent(value):
    """What a spawned worker gets, and the bytes that were copied for it."""
    pickler = job_pickle._Pickler(file := io.BytesIO(), False)
    pickler.dump(value)
    copied = len(file.getvalue()) + sum(buffer.raw().nbytes for buffer in pickler.buffers)
    return pickle.loads(file.getvalue(), buffers=pickler.buffers), copied


@linux_only
def test_a_memory_map_travels_by_name_unless_its_file_differs(tmp_path):
    values = np.arange(100_000)
    values.tofile(path := tmp_path / "a b.bin")
    mapped = np.memmap(path, values.dtype, "r", offset=8 * 1000)
    (whole, part), copied = sent([mapped, np.asarray(mapped)[:5:-3]])
    assert copied < 2000
    assert np.array_equal(whole, values[1000:])
    assert np.array_equal(part, values[1000:][:5:-3])
    assert not whole.flags.writeable

    private = np.memmap(path, values.dtype, "c")
    private[0] = 7
    assert sent(private)[0][0] == 7
    path.unlink()
    np.zeros_like(values).tofile(path)
    assert np.array_equal(sent(mapped)[0], values[1000:])
