"""Copies large rows, on several threads where one would leave memory bandwidth unused."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from mploader.columns import gathering
from mploader.workers import system
from mploader.workers.executors import base as executors

ROW_BYTES = 16 << 10  # from here on, a Python step for each row costs little beside its copy
COLUMN_BYTES = 16 << 20  # the same for a whole batch, whose rows would first need checking
MOST_THREADS = 4  # enough to fill the memory bus
_BYTES_PER_THREAD = 4 << 20
_cpus = functools.cache(system.usable_cpus)


def suits(row: np.ndarray) -> bool:
    """Whether a row is large, and is one run of bytes that hold numbers."""
    return row.nbytes >= ROW_BYTES and row.flags.c_contiguous and row.dtype.kind in "biufc"


def address(row: np.ndarray) -> int:
    return system.address(row) or row.ctypes.data


def copy_from(sources: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Fills each row of ``out``, which is in C order, from one of these addresses. Returns it."""
    _share(lambda part: gathering.take_at(sources[part], out[part]), out)
    return out


def copy_rows(rows: Sequence[np.ndarray], out: np.ndarray) -> np.ndarray:
    """Does ``out[i] = rows[i]`` for each row, casting if need be. Returns ``out``."""

    def copy(part: slice) -> None:
        for index in range(len(rows))[part]:
            out[index] = rows[index]

    _share(copy, out)
    return out


def _share(copy: Callable[[slice], object], out: np.ndarray) -> None:
    """Calls ``copy`` on parts of ``out``. A worker uses no threads, since its siblings are busy."""
    count = min(out.nbytes // _BYTES_PER_THREAD, len(out), MOST_THREADS)
    if count < 2 or executors.in_worker() or (count := min(count, _cpus())) < 2:
        copy(slice(None))
        return
    own, *others = (slice(len(out) * n // count, len(out) * (n + 1) // count) for n in range(count))
    with ThreadPoolExecutor(len(others), "mploader-copy") as threads:
        try:
            copies = threads.map(copy, others)
        except RuntimeError:  # no thread can start: there are too many, or the main one has ended
            copies = map(copy, others)
        copy(own)
        list(copies)  # which raises their errors
