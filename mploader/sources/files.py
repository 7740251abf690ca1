"""Files that sources read, and the check that they are still the files that were counted."""

from __future__ import annotations

import contextlib
import mmap
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np

from mploader.sources.remote import RemotePath, is_url, list_ahead
from mploader.workers import system

PathLike = str | os.PathLike[str]


def resolve(path: PathLike) -> Path:
    """An absolute path, which a later ``chdir`` does not lose, or what stands for one at a URL.

    Use its methods and ``/``: ``os.path`` and ``Path()`` see only the copy of a remote file.
    """
    if isinstance(path, str) and is_url(path):
        if not path.startswith("file://"):
            return cast(Path, RemotePath.of(path))
        path = path.removeprefix("file://")
    return cast(Path, path) if is_remote(path) else Path(path).expanduser().absolute()


def is_remote(path: object) -> bool:
    return isinstance(path, RemotePath)


def real(path: Path) -> Path:
    """With its links followed."""
    return path if is_remote(path) else Path(os.path.realpath(path))


def entries(place: Path) -> contextlib.AbstractContextManager[Iterator[Any]]:
    """As ``os.scandir``: things with a ``name`` and ``is_dir()``."""
    return contextlib.nullcontext(place.iterdir()) if is_remote(place) else os.scandir(place)


def files_below(place: Path) -> Iterator[Path]:
    """At any depth, but not through hidden folders or links to folders."""
    paths = list(place.iterdir())
    inner = [path for path in paths if path.is_dir() and not path.name.startswith(".")]
    yield from (path for path in paths if not path.is_dir())
    list_ahead(inner)
    for path in inner:
        if is_remote(path) or (not path.is_symlink() and os.access(path, os.R_OK | os.X_OK)):
            yield from files_below(path)


def folder(name: str, path: PathLike) -> Path:
    """An existing folder, resolved."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{name} must be a path, but it is {path!r:.100}")
    found = resolve(path)
    if not found.exists():
        raise FileNotFoundError(f"{name} {found} does not exist")
    if not found.is_dir():
        raise NotADirectoryError(f"{name} {found} is a file; give the folder that holds it")
    return found


@dataclass(frozen=True)
class DataFile:
    """A file as it was when a dataset was built.

    For a URL, ``path`` is a ``RemotePath``: it can be opened, printed and compared, but not cut up.
    """

    path: str
    size: int
    modified_ns: int

    @classmethod
    def at(cls, path: PathLike) -> DataFile:
        if isinstance(path, RemotePath):
            return cls(cast(str, path), path.file_info().size, 0)
        stat = os.stat(path)
        return cls(os.path.abspath(path), stat.st_size, stat.st_mtime_ns)

    @property
    def remote(self) -> RemotePath | None:
        path: object = self.path
        return path if isinstance(path, RemotePath) else None

    def check(self) -> None:
        """Call it before each read of a mapping: touching a truncated one kills the process."""
        if not isinstance(self.path, str):
            return  # a download never changes, and each is checked as it arrives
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
