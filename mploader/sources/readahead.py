"""Reads many small files, and lets the disk work on all of them at once if they are not cached."""

from __future__ import annotations

import contextlib
import os
import resource
from collections.abc import Callable, Sequence
from typing import TypeVar

from mploader.storage.file import without_waiting

T = TypeVar("T")
_AHEAD_BYTES = 1 << 20  # of each file; the kernel reads ahead by itself in a longer one


def read_each(read: Callable[[str], T], paths: Sequence[str]) -> list[T]:
    """Call ``read`` on each path. Once one has needed the disk, ask it for all the others."""
    found: list[T] = []
    before = _blocks_read()
    while (done := len(found)) < len(paths):
        if done and _blocks_read() > before:
            _ask_for(paths[done:])
            return found + [read(path) for path in paths[done:]]
        found += [read(path) for path in paths[done : 2 * done + 1]]
    return found


def _blocks_read() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock


def _ask_for(paths: Sequence[str]) -> None:
    for path in paths if hasattr(os, "posix_fadvise") else ():
        with contextlib.suppress(OSError):  # reading it will tell
            descriptor = without_waiting(path)
            try:
                os.posix_fadvise(descriptor, 0, _AHEAD_BYTES, os.POSIX_FADV_WILLNEED)
            finally:
                os.close(descriptor)
