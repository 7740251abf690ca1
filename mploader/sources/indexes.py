"""Keeps what a scan of a data file found, in the user's cache folder, for later runs and ranks."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from mploader.sources.cachedir import cache_folder
from mploader.sources.files import DataFile

_WORTH_KEEPING_BYTES = 4 << 20  # of data; a smaller file is scanned about as fast as looked up


def cached_index(
    file: DataFile, kind: str, scan: Callable[[], np.ndarray], slow: bool = False
) -> np.ndarray:
    """What ``scan`` returns for this state of ``file``, mapped from the cache if it can be.

    ``kind`` names the scan, its version and its options. Of several processes that ask at once,
    one scans. Where no cache can be used, each does. A ``slow`` scan, as of a compressed file, is
    kept for smaller files too.
    """
    if file.size * (32 if slow else 1) < _WORTH_KEEPING_BYTES:
        return scan()
    if file.remote:
        name, state = _digest(file.remote.origin(), kind), file.remote.identity()
    else:
        stat = os.stat(file.path)
        # The change time cannot be set back, as a copy that keeps the modification time does.
        state = _digest(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        name = _digest(os.path.realpath(file.path), kind)
    with contextlib.ExitStack() as stack:
        try:
            path = cache_folder() / f"{name}-{state}.npy"
            fcntl.flock(stack.enter_context(open(path.parent / f"{name}.lock", "a")), fcntl.LOCK_EX)
        except OSError:
            return scan()
        with contextlib.suppress(OSError, ValueError, EOFError):
            return _load(path)
        index = scan()
        file.check()
        with contextlib.suppress(OSError):  # a full disk
            for stale in path.parent.glob(f"{name}-*"):
                stale.unlink()
            with tempfile.NamedTemporaryFile(dir=path.parent, prefix=f"{name}-") as out:
                np.save(out, index, allow_pickle=False)
                out.flush()
                os.fsync(out.fileno())
                os.link(out.name, path)
            return _load(path)
        return index


def _load(path: Path) -> np.ndarray:
    """Mapped without the descriptor that ``numpy.load`` would keep for each file."""
    found = np.load(path, mmap_mode="r")
    order = "C" if found.flags.c_contiguous else "F"
    return np.ndarray(found.shape, found.dtype, DataFile.at(path).map(), found.offset, order=order)  # type: ignore[arg-type]


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]
