"""Files that sources read, and the check that they are still the files that were counted."""

from __future__ import annotations

import mmap
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mploader.workers import system

PathLike = str | os.PathLike[str]


def folder(name: str, path: PathLike) -> Path:
    """An existing folder, as an absolute path so that a later ``chdir`` does not lose it."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{name} must be a path, but it is {path!r:.100}")
    found = Path(path).expanduser().absolute()
    if not found.exists():
        raise FileNotFoundError(f"{name} {found} does not exist")
    if not found.is_dir():
        raise NotADirectoryError(f"{name} {found} is a file; give the folder that holds it")
    return found


@dataclass(frozen=True)
class DataFile:
    """A file as it was when a dataset was built."""

    path: str
    size: int
    modified_ns: int

    @classmethod
    def at(cls, path: PathLike) -> DataFile:
        stat = os.stat(path)
        return cls(os.path.abspath(path), stat.st_size, stat.st_mtime_ns)

    def check(self) -> None:
        """Call it before each read of a mapping: touching a truncated one kills the process."""
        stat = os.stat(self.path)
        if stat.st_size != self.size or stat.st_mtime_ns != self.modified_ns:
            raise OSError(
                f"{self.path} has changed since the dataset was built (it had {self.size:,} bytes "
                f"and has {stat.st_size:,}). Build the dataset again."
            )

    def map(self) -> np.ndarray:
        """The file's bytes, read-only and shared with the page cache. It keeps no descriptor."""
        with open(self.path, "rb") as file:
            self.check()
            if not self.size:
                return np.zeros(0, np.uint8)
            memory = system.map_file(file.fileno(), self.size, access=mmap.PROT_READ)
        return np.frombuffer(memory, np.uint8)
