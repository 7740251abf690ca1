"""Sends an array over a mapped file to a worker as the file's name, so that none of it is read."""

from __future__ import annotations

import contextlib
import mmap
import os
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mploader.workers import system

Reduced = tuple[Callable[..., object], tuple[object, ...]]


@dataclass(frozen=True)
class MappedFile:
    """The part of a file that one ``mmap`` shows. It is unpickled as a new mapping of that part."""

    path: str
    inode: int
    offset: int
    size: int
    writable: bool

    def __reduce__(self) -> Reduced:
        return _map_again, (self.path, self.inode, self.offset, self.size, self.writable)


class MappedArrays:
    """Serves one pickle, in which the views of one mapping stay views of one mapping."""

    def __init__(self) -> None:
        self._files: dict[mmap.mmap, MappedFile | None] = {}

    def reduce(self, array: np.ndarray) -> Reduced | None:
        """How to pickle ``array``, or None if its bytes must be copied."""
        memory: object = array
        while isinstance(memory, np.ndarray | memoryview):
            memory = memory.base if isinstance(memory, np.ndarray) else memory.obj
        if not isinstance(memory, mmap.mmap) or not array.size:
            return None
        start = np.frombuffer(memory, np.uint8).ctypes.data
        if memory not in self._files:
            self._files[memory] = _file_at(start, len(memory))
        if (file := self._files[memory]) is None:
            return None
        layout = array.shape, array.dtype, array.ctypes.data - start, array.strides
        return _view, (type(array), file, *layout, array.flags.writeable)


def _file_at(address: int, size: int) -> MappedFile | None:
    """Asks Linux, since the name that was opened may be another file's by now.

    A private mapping is left out: it may hold changes that its file lacks.
    """
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as maps:
        for line in maps:
            span, access, offset, _, _, *name = line.rstrip(b"\n").split(None, 5)
            low, high = (int(end, 16) for end in span.split(b"-"))
            if low <= address < high and name and access.endswith(b"s"):
                path = os.fsdecode(name[0])  # that of a removed file ends in " (deleted)"
                start = int(offset, 16) + address - low
                return MappedFile(path, os.stat(path).st_ino, start, size, b"w" in access)
    return None


def _map_again(path: str, inode: int, offset: int, size: int, writable: bool) -> mmap.mmap:
    with open(path, "r+b" if writable else "rb") as file:
        if os.fstat(file.fileno()).st_ino != inode:
            raise OSError(f"{path} has been replaced since the dataset mapped it")
        access = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
        return system.map_file(file.fileno(), size, mmap.MAP_SHARED, access, offset)


def _view(
    kind: type[np.ndarray],
    memory: mmap.mmap,
    shape: tuple[int, ...],
    dtype: np.dtype,
    offset: int,
    strides: tuple[int, ...],
    writable: bool,
) -> np.ndarray:
    array = np.ndarray(shape, dtype, memory, offset, strides)
    array.flags.writeable = writable
    return array.view(kind)
