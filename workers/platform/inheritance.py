"""What a forked worker inherits and cannot use as it is: thread pools, and positions in files."""

from __future__ import annotations

import contextlib
import fcntl
import os
import stat
import sys
import warnings

Position = tuple[int, os.stat_result, int]  # a descriptor, its file, and its offset


def limit_native_threads() -> None:
    """Thread pools inherited through fork have no threads, and waiting on them hangs."""
    for name in ("OMP_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"):  # for libraries yet to be loaded
        os.environ.setdefault(name, "1")
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    if cv2 := sys.modules.get("cv2"):
        cv2.setNumThreads(0)  # 1 would join the missing threads
    import threadpoolctl  # it sets a variable of the environment, so only workers import it

    # It warns when two kinds of runtime are loaded, which is the same in every worker.
    with warnings.catch_warnings(action="ignore"):
        threadpoolctl.threadpool_limits(1, "openmp")  # each wheel brings its own runtime


def file_positions() -> list[Position]:
    """Where this process is in each file that it has open for reading alone."""
    positions = []
    with contextlib.suppress(OSError):  # only Linux tells
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            try:
                file = os.fstat(descriptor)
                if stat.S_ISREG(file.st_mode) and not _flags(descriptor) & os.O_ACCMODE:
                    positions.append((descriptor, file, os.lseek(descriptor, 0, os.SEEK_CUR)))
            except OSError:  # closed since it was listed
                continue
    return positions


def separate(positions: list[Position]) -> None:
    """Open those files again under the same descriptors.

    A fork shares each offset, so one process's seek would move another's read to the wrong record.
    """
    for descriptor, file, offset in positions:
        with contextlib.suppress(OSError):
            if os.path.samestat(file, os.fstat(descriptor)):
                own = os.open(f"/proc/self/fd/{descriptor}", _flags(descriptor) & ~os.O_NOFOLLOW)
                os.lseek(own, offset, os.SEEK_SET)
                os.dup2(own, descriptor, os.get_inheritable(descriptor))
                os.close(own)


def _flags(descriptor: int) -> int:
    return fcntl.fcntl(descriptor, fcntl.F_GETFL)
