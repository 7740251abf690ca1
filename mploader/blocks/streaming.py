"""Copies rows into a batch that is too large for the cache, by the quicker way once that pays."""

from __future__ import annotations

import ctypes
import functools
import platform
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mploader.workers import executors, link, system

COLUMN_BYTES = 16 << 20  # a smaller batch may still be in cache when it is used
_PAYS_AFTER_BYTES = 1 << 30  # of ordinary copying, which loses about what loading LLVM costs
_BYTES_PER_THREAD = 2 << 20
MOST_THREADS = 4  # enough to fill the memory bus
_copied = 0
_cpus = functools.cache(system.usable_cpus)


class _Kernels(NamedTuple):
    """Each for a source in cache, and for a cold one."""

    copy: list[Callable[..., None]]
    gather: list[Callable[..., None]]


def copy(target: int, source: int, nbytes: int, cold: bool = False) -> None:
    """``memcpy``, for 128 bytes or more. A ``cold`` source is not likely to be in cache."""
    if helpers_for(nbytes):
        return gather(target, 0, [source], nbytes, cold)
    kernels = note(nbytes)
    (kernels.copy[cold] if kernels else ctypes.memmove)(target, source, nbytes)
    return None


def gather(target: int, step: int, sources: Any, nbytes: int, cold: bool = True) -> None:
    """``copy`` from each of these addresses to rows ``step`` apart, if it can without the GIL."""
    table = np.array(sources, np.int64)
    if kernels := note(total := len(table) * nbytes):
        job = np.array(
            [target, step, system.address(table), len(table), nbytes, helpers_for(total), 0]
        )
        kernels.gather[cold](system.address(job))
        return
    for number, source in enumerate(table.tolist()):
        ctypes.memmove(target + number * step, source, nbytes)


def helpers_for(nbytes: int) -> int:
    """The threads that would help with such a copy. A worker has none: its siblings are busy."""
    if nbytes < 2 * _BYTES_PER_THREAD or executors.in_worker():
        return 0
    return min(nbytes // _BYTES_PER_THREAD, _cpus(), MOST_THREADS) - 1


def copied() -> int:
    """The bytes that have been noted in this process."""
    return _copied


def note(nbytes: int) -> _Kernels | None:
    """Count a copy, a worker's too, so that later forks inherit the kernels. Gives them if due."""
    global _copied
    _copied += nbytes
    return _kernels() if _copied >= _PAYS_AFTER_BYTES else None


def prepare() -> None:
    """Load the kernels now, for the workers that are about to be forked."""
    note(_PAYS_AFTER_BYTES)


@functools.cache
def _kernels() -> _Kernels | None:
    if platform.machine() != "x86_64":  # ARM cores notice such a run of stores by themselves
        return None
    from mploader.kernels import streaming

    return _Kernels(*([make(False), make(True)] for make in (streaming.copy, streaming.gather)))


link.copy_large = copy
