"""Makes a fork wait while another thread imports or compiles what its child may need.

That thread holds locks, and in the child nobody would ever release them.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
import time
from types import FrameType

# Its hooks and those of logging are registered first, so they run after our wait.
from mploader.workers import executors  # noqa: F401

_COMPILERS = ("numba.core.dispatcher", "mploader.kernels.native")
_IMPORTERS = ("importlib._bootstrap", "_frozen_importlib")
_RUNNERS = ("mploader.cli", "mploader.profiling")  # which run the user's whole program
_CACHED_PROPERTY = functools.cached_property.__get__.__code__  # before Python 3.12 it has a lock
_LONGEST_WAIT_S, _POLL_S = 60.0, 0.002  # the other thread may be waiting for this one


def wait_for_other_threads() -> None:
    deadline = time.monotonic() + _LONGEST_WAIT_S
    while _is_any_loading() and time.monotonic() < deadline:
        time.sleep(_POLL_S)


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


os.register_at_fork(before=wait_for_other_threads)
