"""Closes the executors that are open when the program ends, or that a fork has copied."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing.util
import os
import threading
import weakref
from collections.abc import Iterator
from typing import Any

_executors: weakref.WeakSet[Any] = weakref.WeakSet()
_exiting = False


def watch(executor: Any) -> None:
    """Call its ``close`` at exit, and set its ``closed`` in a forked child."""
    _close_at_exit(os.getpid())
    _executors.add(executor)


def is_abandoned() -> bool:
    """Whether the program is ending, and will not wait for this thread."""
    ending = _exiting or not threading.main_thread().is_alive()
    return ending and threading.current_thread().daemon


@contextlib.contextmanager
def quietly_if_ending() -> Iterator[None]:
    """Python 3.12 refuses a fork before ``is_abandoned`` can tell that the program is ending."""
    try:
        yield
    except RuntimeError as error:
        if "interpreter shutdown" in str(error) and threading.current_thread().daemon:
            raise SystemExit from None
        raise


@functools.cache
def _close_at_exit(pid: int) -> None:
    """Unlike ``atexit``, this also runs in a process that multiprocessing has forked."""
    multiprocessing.util.Finalize(None, _close_all, exitpriority=20)


def _close_all() -> None:
    global _exiting
    _exiting = True
    for executor in list(_executors):
        executor.close()


def _in_child() -> None:
    global _exiting
    _exiting = False
    for executor in list(_executors):
        executor.closed = True


os.register_at_fork(after_in_child=_in_child)
