"""Tight limits on memory and descriptors, each set on a child process, and other users."""

import contextlib
import ctypes
import errno
import functools
import gc
import os
import resource
import socket
import stat
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from conftest import workers_alive
from fault_cases import (
    FRONTS,
    batches_of,
    become_nobody,
    both_fronts,
    child,
    filled,
    in_child,
    numbers,
    quiet_about_cpus,
)

import mploader as ml
from mploader.packed import PackedList
from mploader.workers import system
from mploader.workers.transport import rendezvous

pytestmark = [quiet_about_cpus, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")]
with_streams = pytest.mark.parametrize("front", [*FRONTS, "stream"])
MIB = 1 << 20


def shrink_dev_shm(mib):
    """For this process and its workers alone."""
    libc = ctypes.CDLL(None, use_errno=True)
    new_mounts, all_private = 0x20000, ctypes.c_ulong(0x44000)
    if (
        libc.unshare(new_mounts)
        or libc.mount(b"none", b"/", None, all_private, None)
        or libc.mount(b"none", b"/dev/shm", b"tmpfs", ctypes.c_ulong(0), f"size={mib}m".encode())
    ):
        pytest.skip(f"we may not have our own mounts: {os.strerror(ctypes.get_errno())}")


def of_mib(mib):
    return lambda index: np.full(mib * MIB, index, np.uint8)


@contextlib.contextmanager
def limited(kind, most):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (most, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def outcome_of(batches, length):
    """None after the right batches, or the error that followed some of them."""
    seen = []
    try:
        assert numbers(batches, seen) == list(range(length))
    except (OSError, MemoryError, ml.WorkerDied) as error:
        assert seen == list(range(len(seen)))
        return "\n".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
    return None


@with_streams
def test_batches_of_40_mb_pass_with_a_dev_shm_of_64(front):
    def run():
        shrink_dev_shm(64)
        kept = list(batches_of(front, of_mib(20), 8, workers=4))
        return numbers(kept), os.listdir("/dev/shm")

    assert in_child(run) == (list(range(8)), [])


@with_streams
def test_shared_memory_that_cannot_be_filled_is_an_error_and_no_bus_error(front):
    def in_dev_shm(size):
        descriptor = os.open("/dev/shm", os.O_TMPFILE | os.O_RDWR)
        os.ftruncate(descriptor, size)
        return descriptor

    def run(mib):
        shrink_dev_shm(12)
        system.memory_file = in_dev_shm
        batches = batches_of(front, of_mib(mib), 8, workers=1)
        with pytest.raises(OSError, match=r"[\d,]+ bytes were needed and [\d,]+ are free"):
            list(batches)

    for mib in (13, 5):  # at once, and after a batch has fitted
        in_child(functools.partial(run, mib))


@with_streams
def test_any_limit_on_address_space_gives_the_right_batches_or_an_error(front):
    def run():
        assert outcome_of(batches_of(front, of_mib(2), 12), 12) is None
        outcomes = []
        for room in (3, 12, 24, 48, 100, 4000):
            batches = batches_of(front, of_mib(2), 12)
            with limited(resource.RLIMIT_AS, psutil.Process().memory_info().vms + room * MIB):
                outcomes.append(outcome_of(batches, 12))
            assert not psutil.Process().children()
        with limited(resource.RLIMIT_FSIZE, MIB):
            return outcomes, outcome_of(batches_of(front, of_mib(3), 4), 4)

    outcomes, too_large = in_child(run)
    assert outcomes[-1] is None
    for error in filter(None, outcomes):
        assert any(cause in error for cause in ("emory", "ulimit -v", "new thread")), error
    assert too_large is None or "`ulimit -f` allows 1,048,576" in too_large


@with_streams
def test_a_reply_that_cannot_be_mapped_never_shifts_the_others(front, monkeypatch):
    ml.config.set_image_kernels(False)  # their index maps memory too, and does without it
    us, map_file, errors = os.getpid(), system.map_file, []
    for failing in range(2, 9):
        calls = iter(range(999))

        def failing_once(*arguments, calls=calls, failing=failing):
            if os.getpid() == us and next(calls) == failing:
                time.sleep(0.02)  # for more replies to queue up
                raise OSError(errno.ENOMEM, "no room")
            return map_file(*arguments)

        monkeypatch.setattr(system, "map_file", failing_once)
        errors.append(outcome_of(batches_of(front, filled, 200), 200))
    assert "no room" in errors[0]


@with_streams
def test_any_limit_on_descriptors_gives_the_right_batches_or_says_what_is_needed(front):
    def run():
        assert outcome_of(batches_of(front), 24) is None
        highest = max(map(int, os.listdir("/proc/self/fd")))
        while os.open(os.devnull, os.O_RDONLY) <= highest:  # so that no gap is left below
            pass
        outcomes = []
        for room in range(17):
            batches = batches_of(front)
            with limited(resource.RLIMIT_NOFILE, psutil.Process().num_fds() + room):
                outcomes.append(outcome_of(batches, 24))
            assert not psutil.Process().children()
        return outcomes

    outcomes = in_child(run)
    assert "2 worker(s) need about 16 free descriptors" in outcomes[0]
    assert all(error is None or "ulimit -n" in error for error in outcomes), outcomes
    assert outcomes[16] is None


def test_more_slots_on_their_way_than_the_descriptor_limit_only_wait():
    def run():
        def ragged():
            return ml.DataLoader(
                range(8), 1, num_workers=2, collate_fn=lambda i: [filled(*i) for _ in range(90)]
            )

        list(ragged())  # loads what another user may not be able to read
        resource.setrlimit(resource.RLIMIT_NOFILE, (most := psutil.Process().num_fds() + 40, most))
        if not os.geteuid():
            become_nobody()  # root has no such limit
        gc.collect()  # the first loader, with its slots
        batches = iter(ragged())
        time.sleep(0.3)
        return [{int(row[-1]) for row in batch} for batch in batches]

    assert in_child(run) == [{index} for index in range(8)]


@both_fronts
def test_workers_that_read_a_packed_list_copy_none_of_it(front):
    names = PackedList(f"{index:0400}" for index in range(100_000))

    def private_bytes():
        text = Path("/proc/self/smaps_rollup").read_text()
        return int(text.split("Private_Dirty:")[1].split()[0]) << 10

    def growth(index):
        before = private_bytes()
        assert sum(map(len, names)) == 400 * len(names)
        return private_bytes() - before

    assert max(numbers(batches_of(front, growth, 2, 1))) < names.nbytes / 10


@both_fronts
def test_our_memory_and_sockets_have_no_names_and_other_users_cannot_open_them(front):
    batches = iter(batches_of(front, length=999))
    kept = next(batches)
    pids = [os.getpid(), *(worker.pid for worker in workers_alive())]
    files = [
        path
        for pid in pids
        for folder in ("fd", "map_files")
        for path in Path(f"/proc/{pid}/{folder}").iterdir()
        if "memfd:mploader" in os.path.realpath(path)
    ]
    pages = [path for path in files if path.parent.name == "fd" and path.exists()]
    assert len(pages) >= 2
    for path in pages:
        with contextlib.suppress(FileNotFoundError):  # a slot's, which has been sent since
            assert (stat.S_IMODE(path.stat().st_mode), path.stat().st_nlink) == (0o600, 0)
            with pytest.raises(PermissionError):
                os.truncate(path, 0)
    named = {c.laddr for c in psutil.Process().net_connections("all")}
    for worker in workers_alive():
        assert {c.laddr for c in worker.net_connections("all")} - named <= {""}

    def pry():
        become_nobody()
        for path in [*files, *(f"/proc/{pid}/mem" for pid in pids)]:
            with pytest.raises((PermissionError, FileNotFoundError)):
                os.open(path, os.O_RDONLY)

    in_child(pry)
    assert numbers([kept]) == [0, 1]


class Owner:
    """An offer stands while one of these lives."""


def test_an_offer_goes_to_its_own_user_alone(tmp_path):
    owner, name = Owner(), str(tmp_path)
    address, descriptor = rendezvous.address_of(name), system.memory_file(8)

    def ask_as_another():
        become_nobody()
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(address)
            return socket.recv_fds(connection, 99, 4)[:2]

    try:
        assert rendezvous.agree(name, owner, lambda: ("secret", [descriptor])) is None
        value, (_,) = in_child(lambda: rendezvous.agree(name, Owner(), None))
        assert value == "secret"
        assert in_child(ask_as_another) == (b"", [])
    finally:
        os.close(descriptor)


def test_another_users_offer_under_our_name_is_not_taken(tmp_path):
    address, made = rendezvous.address_of(str(tmp_path)), []

    def squat(tell):
        become_nobody()
        with socket.socket(socket.AF_UNIX) as server:
            server.bind(address), server.listen(), tell("listening")
            while True:
                with server.accept()[0] as connection, contextlib.suppress(OSError):
                    connection.send(b'"planted"')

    with child(squat) as (_, hear):
        assert hear() == "listening"
        assert rendezvous.agree(str(tmp_path), Owner(), lambda: made.append(1) or (1, [])) is None
    assert made == [1]
