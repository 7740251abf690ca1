"""Copies rows into a batch that is too large for the cache, by the quicker way once that pays."""

from __future__ import annotations

import ctypes
import functools
import platform
from typing import Any

import numpy as np

from mploader.workers import link

COLUMN_BYTES = 16 << 20  # a smaller batch may still be in cache when it is used
_PAYS_AFTER_BYTES = 1 << 30  # of ordinary copying, which loses about what loading LLVM costs
_copied = 0


def copy(target: int, source: int, nbytes: int, cold: bool = False) -> None:
    """``memcpy``, for 128 bytes or more. A ``cold`` source is not likely to be in cache."""
    kernels = note(nbytes)
    (kernels[cold] if kernels else ctypes.memmove)(target, source, nbytes)


def gather(target: int, step: int, sources: np.ndarray, nbytes: int) -> None:
    """``copy`` from each of these addresses to rows ``step`` apart, if it can without the GIL."""
    if kernels := note(len(sources) * nbytes):
        table = np.ascontiguousarray(sources, np.int64)
        kernels[2](target, step, table.ctypes.data, len(table), nbytes)
        return
    for number, source in enumerate(sources.tolist()):
        ctypes.memmove(target + number * step, source, nbytes)


def copied() -> int:
    """The bytes that have been noted in this process."""
    return _copied


def note(nbytes: int) -> Any:
    """Count a copy, a worker's too, so that later forks inherit the kernels. Gives them if due."""
    global _copied
    _copied += nbytes
    return _kernels() if _copied >= _PAYS_AFTER_BYTES else None


def prepare() -> None:
    """Load the kernels now, for the workers that are about to be forked."""
    note(_PAYS_AFTER_BYTES)


@functools.cache
def _kernels() -> Any:
    if platform.machine() != "x86_64":  # ARM cores notice such a run of stores by themselves
        return None
    from mploader.kernels import streaming

    return streaming.copy(False), streaming.copy(True), streaming.gather()


link.copy_large = copy
