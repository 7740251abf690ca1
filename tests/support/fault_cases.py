"""One dataset through either front, and a child process to try limits and signals in."""

import contextlib
import multiprocessing
import os
import signal
import traceback

import numpy as np
import psutil
import pytest
from conftest import eventually

import mploader as ml
from mploader.workers.platform import inheritance

WIDTH = 10_000  # makes a row large enough to travel through a slot
FRONTS = ("pipeline", "loader")
both_fronts = pytest.mark.parametrize("front", FRONTS)
quiet_about_cpus = pytest.mark.filterwarnings("ignore:This DataLoader will create")
NOBODY = 65534


def filled(index):
    return np.full(WIDTH, index)


class Samples:
    def __init__(self, make, length):
        self.make, self.length = make, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return (self.make(int(index)),)


def batches_of(front, make=filled, length=24, size=2, workers=2, method="fork", **for_loader):
    """Batches of one column, in order. The front "stream" reads here, and maps in the workers."""
    if front == "loader":
        context = method if workers else None
        return ml.DataLoader(
            Samples(make, length),
            size,
            num_workers=workers,
            multiprocessing_context=context,
            **for_loader,
        )
    ml.config.set_multiprocessing_start_method(method)
    options = {"shuffle": False, "num_parallel_workers": workers}
    if front == "stream":
        rows = ml.GeneratorDataset(lambda: map(make, range(length)), ["x"], **options)
        return rows.map(lambda x: x).batch(size)
    return ml.GeneratorDataset(Samples(make, length), ["x"], **options).batch(size)


def numbers(batches, seen=None):
    """The number that each row is filled with. They are added to ``seen`` as they come."""
    seen = [] if seen is None else seen
    for (batch,) in batches:
        rows = np.asarray(batch).reshape(len(batch), -1)
        assert (rows.min(1) == rows.max(1)).all()
        seen += rows[:, 0].tolist()
    return seen


def once(path):
    """True for the first caller, in any process."""
    with contextlib.suppress(FileExistsError):
        path.touch(exist_ok=False)
        return True
    return False


def ended(processes):
    def gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return eventually(lambda: all(map(gone, processes)))


@contextlib.contextmanager
def child(function):
    """Runs ``function(tell)`` in a fork. Gives the process, and a way to get what it tells."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)

    def main():
        os.setsid()
        inheritance.limit_native_threads()  # earlier tests may have started pools
        try:
            theirs.send((None, function(lambda news: theirs.send((None, news)))))
        except pytest.skip.Exception as reason:
            theirs.send((pytest.skip, str(reason)))
        except BaseException:
            theirs.send((pytest.fail, traceback.format_exc()))

    def hear():
        assert ours.poll(120), "the child hangs"
        try:
            complain, news = ours.recv()
        except EOFError:
            process.join()
            pytest.fail(f"the child ended with status {process.exitcode}")
        return complain(news) if complain else news

    process = context.Process(target=main)
    with ours:
        with theirs:
            process.start()
        try:
            yield process, hear
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()
            process.close()


def in_child(function):
    """What ``function`` returns in a fork, which must then exit by itself."""
    with child(lambda _: function()) as (process, hear):
        answer = hear()
        assert eventually(lambda: process.exitcode is not None, 60)
        assert process.exitcode == 0
    return answer


def become_nobody():
    if os.geteuid():
        pytest.skip("only root can act as another user")
    try:
        os.setgid(NOBODY)
        os.setuid(NOBODY)
    except OSError as error:
        pytest.skip(f"there is no other user to be: {error}")
