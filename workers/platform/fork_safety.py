"""Finds a moment to fork when no other thread is importing or compiling what a worker may need.

Such a thread holds locks, and in the child nobody would ever release them. It may begin at any
time, so each fork is checked as it happens. Waiting then is not safe: other libraries' hooks have
taken their locks.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType

_COMPILERS = ("numba.core.dispatcher", "llvmlite.binding.ffi", "mploader.kernels.compiler.native")
_IMPORTERS = ("importlib._bootstrap", "_frozen_importlib")
_RUNNERS = ("mploader.cli", "mploader.profiling")  # which run the user's whole program
_CACHED_PROPERTY = functools.cached_property.__get__.__code__  # before Python 3.12 it has a lock
_LONGEST_WAIT_S, _POLL_S = 60.0, 0.002  # the other thread may be waiting for this one


class _Fork(threading.local):
    watched = unsafe = False


_fork = _Fork()


def wait_for_other_threads() -> bool:
    """Wait until no other thread is importing or compiling. Return False if that takes too long."""
    deadline = time.monotonic() + _LONGEST_WAIT_S
    while (busy := _is_any_loading()) and time.monotonic() < deadline:
        time.sleep(_POLL_S)
    return not busy


@contextlib.contextmanager
def watching(wanted: bool) -> Iterator[None]:
    """Check each fork in this block, for ``was_unsafe``."""
    try:
        _fork.watched, _fork.unsafe = wanted, False
        yield
    finally:
        _fork.watched = False


def was_unsafe() -> bool:
    """Whether the child of the last watched fork is unfit for use. It gets the same answer."""
    return _fork.unsafe


def _before_fork() -> None:
    if _fork.watched:
        _fork.unsafe = _is_any_loading()


def _is_any_loading() -> bool:
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return any(map(_is_loading, frames.values()))


def _is_loading(frame: FrameType | None) -> bool:
    """An import counts only if it is ours: the user's whole program may run inside another."""
    holds_lock = False
    while frame:
        module = str(frame.f_globals.get("__name__"))
        is_ours = module.startswith("mploader.") and not module.startswith(_RUNNERS)
        if module in _COMPILERS or (holds_lock and is_ours):
            return True
        holds_lock = holds_lock or module in _IMPORTERS or frame.f_code is _CACHED_PROPERTY
        frame = frame.f_back
    return False


os.register_at_fork(before=_before_fork)
