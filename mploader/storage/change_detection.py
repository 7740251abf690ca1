"""Keeps a task from delivering rows of files that have changed.

A source checks its files after each read. Two cases escape that, and are caught here: a lazy column
reads its file later in the task, and work done ahead into the next epoch may wait for any time.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from mploader.workers.executors import base as executors

State = tuple[int, int, int]  # a file's size, modification time and change time
_READING = frozenset({"open", "os.listdir", "os.scandir", "sqlite3.connect"})  # audit events


class FileChanged(OSError):
    """A file is no longer the one that its dataset was built on. No one sample is to blame."""


class Early(tuple[Any, ...]):
    """A task of an epoch that has not begun. Its outcome is a ``Stored``."""


class Stored(NamedTuple):
    """The result of work done ahead, or None if that failed, and the files that it came from."""

    result: Any
    files: dict[str, State | None]

    def if_fresh(self) -> Any:
        """The result, or None if the task must be done again."""
        fresh = all(state_at(path) == state for path, state in self.files.items())
        return self.result if fresh else None


class _Task(threading.local):
    checks: list[Callable[[], None]] | None = None
    files: dict[str, State | None] | None = None


_task = _Task()


def state_of(stat: os.stat_result) -> State:
    """Return what shows that a file has changed.

    It holds the change time, which a copy cannot set back as it can the modification time.
    """
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def note_read(path: str, state: State) -> None:
    """Say that the rows of this thread's task come from the file in this state."""
    if _task.files is not None:
        _task.files.setdefault(path, state)


def state_at(path: str) -> State | None:
    try:
        return state_of(os.stat(path))
    except (OSError, ValueError):
        return None


def note_opened_files() -> None:
    """Note the files that the user's code is about to open, if this is work done ahead."""
    if _task.files is not None and executors.in_worker():
        _listen()


@functools.cache
def _listen() -> None:
    def hear(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _READING and (files := _task.files) is not None:
            path = arguments[0]
            writes = event == "open" and arguments[2] & os.O_WRONLY
            if not writes and isinstance(path, str | bytes | os.PathLike):
                files.setdefault(path := os.fsdecode(path), state_at(path))

    sys.addaudithook(hear)


def check_later(check: Callable[[], None]) -> None:
    """Call ``check`` once this thread's task has settled its lazy columns. With no task, now."""
    if _task.checks is None:
        check()
    else:
        _task.checks.append(check)


def confirm() -> None:
    """Raise unless what lazy columns have read so far is sound. Call it before keeping any."""
    for check in _task.checks or ():
        check()


def watched(run: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wrap a function that runs a task, so that the task's files are checked when it ends."""

    def run_watched(task: object) -> Any:
        outer = _task.checks, _task.files
        files = dict[str, State | None]() if type(task) is Early else None
        _task.checks, _task.files = [], files
        try:
            try:
                result = run(task)
            except Exception:
                confirm()  # a change would be the cause
                raise
            confirm()
        except Exception:
            if files is None:
                raise
            return Stored(None, {})  # it may well succeed when its epoch comes
        finally:
            _task.checks, _task.files = outer
        return result if files is None else Stored(result, files)

    return run_watched
