"""Every call that differs between platforms."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import math
import mmap
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

_LINUX = sys.platform == "linux"
_MAP_FIXED, _MFD_CLOEXEC = 0x10, 1
_MADV_POPULATE_READ, _MADV_COLLAPSE = 22, 25
_HUGE_PAGE = 2 << 20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_WATCH_INTERVAL_S = 0.5
# torchrun, Open MPI, MPICH and Slurm, in that order.
_LOCAL_RANK_COUNTS = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_NTASKS_PER_NODE",
)

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)


def memory_file(size: int) -> int:
    """Return the descriptor of a sparse file with no name, so that nothing can outlive us."""
    if _LINUX:
        # Conda builds its Pythons for an old glibc, so they lack os.memfd_create.
        if (descriptor := _libc.memfd_create(b"mploader", _MFD_CLOEXEC)) < 0:
            raise OSError(code := ctypes.get_errno(), os.strerror(code))
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size)
    return descriptor


def map_file(
    descriptor: int,
    size: int,
    flags: int = mmap.MAP_SHARED,
    access: int = mmap.PROT_READ | mmap.PROT_WRITE,
) -> mmap.mmap:
    """Map a file. The mapping holds no descriptor."""
    # mmap.mmap(descriptor) keeps a duplicate open, so lay the file over an anonymous mapping.
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE, access)
    start = np.frombuffer(memory, np.uint8).ctypes.data
    if _libc.mmap(start, size, access, flags | _MAP_FIXED, descriptor, 0) != start:
        code = ctypes.get_errno()
        raise OSError(code, f"cannot map {size:,} bytes: {os.strerror(code)}")
    return memory


def address(buffer: Any) -> int:
    """Where the bytes start, or 0 unless they are writable and in C order. NumPy's way is slow."""
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(buffer))
    except TypeError:
        return 0


def populate(memory: mmap.mmap, size: int) -> None:
    """Enter the first ``size`` bytes in the page table at once, not one fault a page."""
    if _LINUX:
        with contextlib.suppress(OSError):  # kernels before 5.14
            memory.madvise(_MADV_POPULATE_READ, 0, size)


def use_huge_pages(memory: mmap.mmap, size: int) -> None:
    """Ask for the start of a fresh mapping in pages that cost little to map again."""
    whole = size - size % _HUGE_PAGE
    if _LINUX and whole:
        np.frombuffer(memory, np.uint8)[:whole:_HUGE_PAGE] = 0  # an empty range is refused
        with contextlib.suppress(OSError):  # kernels before 6.1, or no huge page to be had
            memory.madvise(_MADV_COLLAPSE, 0, whole)


def keep_freed_memory() -> None:
    """Stop glibc from returning large blocks, which the next sample would fault in again."""
    if _LINUX and hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        _libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def start_method(chosen: str | None = None) -> str:
    """``chosen``, or Python's method. Asking for the default context would fix it for good."""
    method = chosen or multiprocessing.get_start_method(allow_none=True)
    return method or multiprocessing.get_all_start_methods()[0]


def limit_native_threads() -> None:
    """Thread pools inherited through fork have no threads, and waiting on them hangs."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    if cv2 := sys.modules.get("cv2"):
        cv2.setNumThreads(0)  # 1 would join the missing threads


@contextlib.contextmanager
def ctrl_c_deferred() -> Iterator[list[int]]:
    """Deliver a Ctrl-C only after the block, which can see in the list that one has come.

    A signal mask would not do: any other thread may take the signal on the main thread's behalf.
    """
    came: list[int] = []
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield came
        return
    signal.signal(signal.SIGINT, lambda number, _: came.append(number))
    try:
        yield came
    finally:
        signal.signal(signal.SIGINT, handler)
        if came:
            signal.raise_signal(signal.SIGINT)


def die_with(coordinator: int, lifeline: int) -> None:
    """End this process when ``coordinator`` does. It alone can write to the ``lifeline`` pipe."""
    if sys.platform == "linux":
        # The kernel kills us when the pipe closes, even while native code holds the GIL.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        # A fork made by native code keeps the pipe open.
        with contextlib.suppress(OSError):
            while True:
                os.kill(coordinator, 0)
                time.sleep(_WATCH_INTERVAL_S)
        os._exit(1)

    threading.Thread(target=watch, name="mploader-watch", daemon=True).start()


def local_ranks() -> int:
    """How many ranks the launcher started on this machine."""
    counts = (os.environ.get(name, "") for name in _LOCAL_RANK_COUNTS)
    return next((int(count) for count in counts if count.isdigit()), 1) or 1


def usable_cpus() -> int:
    """The CPUs that this rank may use, given its affinity, cgroup quota and sibling ranks."""
    machine = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else machine
    ranks = local_ranks()
    # Launchers that pin each rank to its own share have divided the machine already.
    pinned_by_launcher = allowed * ranks <= machine and "LOCAL_WORLD_SIZE" not in os.environ
    share = allowed if pinned_by_launcher else allowed / ranks
    return max(1, math.floor(min(share, cpu_quota() / ranks) + 0.5))


def cpu_quota(root: Path = Path("/sys/fs/cgroup")) -> float:
    """The tightest CPU limit of this process's cgroups, in CPUs."""
    quota = math.inf
    groups = [root]
    with contextlib.suppress(OSError):
        own = Path(Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip())
        groups += [root / group for group in (own, *own.parents)]
    files = [[group / "cpu.max"] for group in groups]
    files.append([root / "cpu/cpu.cfs_quota_us", root / "cpu/cpu.cfs_period_us"])
    for paths in files:
        with contextlib.suppress(OSError, ValueError):  # absent, or "max"
            allowed, period = map(int, " ".join(path.read_text() for path in paths).split())
            if allowed > 0:
                quota = min(quota, allowed / period)
    return quota
