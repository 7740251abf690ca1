"""Every call that differs between platforms."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import functools
import math
import mmap
import multiprocessing
import os
import resource
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import numpy as np

from mploader import ranks
from mploader.ranks import local_count as local_ranks
from mploader.workers.platform import cgroups
from mploader.workers.platform import memory as free_memory

_LINUX = sys.platform == "linux"
_MAP_FIXED, _MFD_CLOEXEC, _MFD_ALLOW_SEALING = 0x10, 1, 2
_F_ADD_SEALS, _F_SEAL_SHRINK = 1033, 2
_MADV_POPULATE_READ, _MADV_POPULATE_WRITE, _MADV_COLLAPSE = 22, 23, 25
_HUGE_PAGE = 2 << 20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_WATCH_INTERVAL_S = 0.5
_QUOTA_FILES = {2: ["cpu.max"], 1: ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)


def memory_file(size: int) -> int:
    """Return the descriptor of a sparse file with no name, so that nothing can outlive us.

    Only this user may open it, and nobody can shorten it under a mapping.
    """
    if _LINUX:
        # Conda builds its Pythons for an old glibc, so they lack os.memfd_create.
        if (descriptor := _libc.memfd_create(b"mploader", _MFD_CLOEXEC | _MFD_ALLOW_SEALING)) < 0:
            raise OSError(code := ctypes.get_errno(), os.strerror(code))
        with contextlib.suppress(OSError):  # sandboxes that imitate Linux
            os.fchmod(descriptor, 0o600)
            fcntl.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK)
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    try:
        os.ftruncate(descriptor, size)
    except OSError as error:
        os.close(descriptor)
        raise _refused(error.errno or errno.ENOMEM, size) from None
    return descriptor


def _refused(code: int, size: int) -> OSError:
    """The error for memory that was not to be had, with the figures that explain it."""
    text = (
        f"{os.strerror(code)}: {size:,} bytes were needed and {free_memory.available():,} are free"
    )
    for limit, flag in ((resource.RLIMIT_AS, "v"), (resource.RLIMIT_FSIZE, "f")):
        if (allowed := resource.getrlimit(limit)[0]) != resource.RLIM_INFINITY:
            text += f", but `ulimit -{flag}` allows {allowed:,} in all"
    return OSError(code, text)


def map_file(
    descriptor: int,
    size: int,
    flags: int = mmap.MAP_SHARED,
    access: int = mmap.PROT_READ | mmap.PROT_WRITE,
    offset: int = 0,
) -> mmap.mmap:
    """Map a file. The mapping holds no descriptor."""
    # mmap.mmap(descriptor) keeps a duplicate open, so lay the file over an anonymous mapping.
    try:
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE, access)
    except OSError as error:
        raise _refused(error.errno or errno.ENOMEM, size) from None
    start = np.frombuffer(memory, np.uint8).ctypes.data
    if _libc.mmap(start, size, access, flags | _MAP_FIXED, descriptor, offset) != start:
        code = ctypes.get_errno()
        raise OSError(code, f"cannot map {size:,} bytes: {os.strerror(code)}")
    return memory


def address(buffer: Any) -> int:
    """Where the bytes start, or 0 unless they are writable and in C order. NumPy's way is slow."""
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(buffer))
    except (TypeError, ValueError):  # the latter if there are none
        return 0


def populate(memory: mmap.mmap, size: int) -> None:
    """Enter the first ``size`` bytes in the page table at once, not one fault a page."""
    if _LINUX:
        with contextlib.suppress(OSError):  # kernels before 5.14
            memory.madvise(_MADV_POPULATE_READ, 0, size)


def commit(memory: Any, size: int) -> None:
    """Take the pages of the first ``size`` bytes now, or raise where a store would be SIGBUS."""
    try:
        if _LINUX:
            memory.madvise(_MADV_POPULATE_WRITE, 0, size)
    except OSError as error:
        if error.errno in (errno.EFAULT, errno.ENOMEM):  # otherwise, a kernel before 5.14
            raise _refused(errno.ENOMEM, size) from None


def use_huge_pages(memory: mmap.mmap, size: int) -> None:
    """Ask for the start of a fresh mapping in pages that cost little to map again."""
    whole = size - size % _HUGE_PAGE
    if _LINUX and whole:
        with contextlib.suppress(OSError):  # kernels before 6.1, or no huge page to be had
            for start in range(0, whole, _HUGE_PAGE):  # an empty range is refused
                memory.madvise(_MADV_POPULATE_WRITE, start, 1)
            memory.madvise(_MADV_COLLAPSE, 0, whole)


def keep_freed_memory() -> None:
    """Stop glibc from returning large blocks, which the next sample would fault in again."""
    if _LINUX and hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        _libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)


@functools.cache
def expect_to_free(nbytes: int) -> None:
    """Makes glibc keep freed blocks in the user's process, without changing its settings.

    Once glibc has freed a block of this size, it keeps up to twice as much of smaller ones.
    """
    np.empty(nbytes, np.uint8)  # never touched


def start_method(chosen: str | None = None) -> str:
    """Return ``chosen``, or Python's method.

    Asking for the default context would fix it for good.
    """
    method = chosen or multiprocessing.get_start_method(allow_none=True)
    return method or multiprocessing.get_all_start_methods()[0]


def pipeline_start_method(chosen: str | None) -> str:
    """As ``start_method``, but on Linux fork takes the place of Python's default, as in MindSpore.

    From 3.14 that is a fork server, whose workers import everything again for each epoch.
    """
    method, default = start_method(chosen), multiprocessing.get_all_start_methods()[0]
    return "fork" if _LINUX and chosen is None and method == default else method


def kill_on_close(parent_pipe: int, pid: int) -> None:
    """Have the kernel kill ``pid`` once nobody can write to the pipe that ``parent_pipe`` reads.

    That works while it is starting or stopped, and while native code holds its GIL.
    """
    if sys.platform == "linux":
        with contextlib.suppress(ProcessLookupError):
            fcntl.fcntl(parent_pipe, fcntl.F_SETOWN, pid)
            fcntl.fcntl(parent_pipe, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(parent_pipe, fcntl.F_SETFL, os.O_ASYNC)


def die_with(coordinator: int, parent_pipe: int) -> None:
    """End this process when ``coordinator`` does, which alone can write to ``parent_pipe``."""
    kill_on_close(parent_pipe, os.getpid())

    def watch() -> None:
        # A fork made by native code keeps the pipe open.
        with contextlib.suppress(OSError):
            while True:
                os.kill(coordinator, 0)
                time.sleep(_WATCH_INTERVAL_S)
        os._exit(1)

    threading.Thread(target=watch, name="mploader-watch", daemon=True).start()


def is_stopped(pid: int) -> bool:
    """Whether a signal has stopped the process. A debugger's stop does not count."""
    import psutil  # few runs come here

    try:
        return bool(psutil.Process(pid).status() == psutil.STATUS_STOPPED)
    except (psutil.Error, OSError):
        return False


def is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


def allow_more_descriptors() -> None:
    """Raise this process's limit as far as it may."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError, OSError):  # macOS states a limit that it does not grant
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def usable_cpus() -> int:
    """The CPUs that this rank may use, given its affinity, cgroup quota and sibling ranks."""
    machine = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else machine
    count = local_ranks()
    # Launchers that pin each rank to its own share have divided the machine already.
    pinned_by_launcher = allowed * count <= machine and ranks.may_be_pinned()
    share = allowed if pinned_by_launcher else allowed / count
    return max(1, math.floor(min(share, cpu_quota() / count) + 0.5))


def cpu_quota(root: Path = Path("/sys/fs/cgroup"), proc: Path = Path("/proc")) -> float:
    """The tightest CPU limit of this process's cgroups, in CPUs."""
    quota = math.inf
    for group, version in cgroups.folders("cpu", proc, root):
        with contextlib.suppress(OSError, ValueError):  # absent, or "max"
            text = " ".join((group / name).read_text() for name in _QUOTA_FILES[version])
            allowed, period = map(int, text.split())
            if allowed > 0:
                quota = min(quota, allowed / period)
    return quota
