"""Reads many small files, and lets the disk work on all of them at once if they are not cached."""

from __future__ import annotations

import contextlib
import os
import resource
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from mploader.columns.block import blame
from mploader.storage import change_detection
from mploader.storage.change_detection import state_of
from mploader.storage.file import without_waiting

T = TypeVar("T")
LARGEST_FILE = 4 << 30
ABSENT = -1, 0, 0  # the state of a file that could not be opened
_AHEAD_BYTES = 1 << 20  # of each file; the kernel reads ahead by itself in a longer one


class FileNames(dict[int, object]):
    """The path or URL that each row's bytes came from, by the row's origin."""

    @contextlib.contextmanager
    def blaming(self, step: str, origin: int) -> Iterator[None]:
        """Record that this row caused any error, and start a decoder's with the file's name."""
        try:
            yield
        except Exception as error:
            if (name := self.get(int(origin))) and type(error) is ValueError:
                error.args = (f"{name}: {error}",)
            blame(error, step, origin if origin >= 0 else None)
            raise


def read_file(path: str) -> np.ndarray:
    """The file as it is now, or an error if it is being written."""
    try:
        descriptor = without_waiting(path)
    except OSError:
        change_detection.note_read(path, ABSENT)  # it may be back by the next epoch
        raise
    try:
        change_detection.note_read(path, state := state_of(os.fstat(descriptor)))
        if not 0 < state[0] <= LARGEST_FILE:
            size = f"has {state[0]:,} bytes, and a sample's file may have {LARGEST_FILE:,}"
            raise ValueError(f"{path} {size if state[0] else 'is empty'}")
        data = np.empty(state[0], np.uint8)
        filled = os.readv(descriptor, [data.data])
        while filled < len(data) and (count := os.readv(descriptor, [data.data[filled:]])):
            filled += count
        now = state_of(os.fstat(descriptor))
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        os.close(descriptor)
    if filled != len(data) or now[:2] != state[:2]:  # the change time moves if it is only replaced
        raise OSError(f"{path} was being written while it was read")
    return data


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
