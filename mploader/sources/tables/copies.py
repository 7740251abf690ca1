"""Unpacked copies of files whose rows cannot be read one by one, kept in the user's cache."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from mploader.sources.files import DataFile
from mploader.sources.indexes import cache_folder


@functools.cache
def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="mploader-")


def copies_folder() -> Path:
    """In the cache, or where there is none in a folder that ends with this process."""
    with contextlib.suppress(OSError):
        (folder := cache_folder() / "copies").mkdir(0o700, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    return Path(_temporary_folder().name)


def cached_copy(file: DataFile, kind: str, write: Callable[[BinaryIO], None]) -> DataFile:
    """What ``write`` makes of this state of ``file``. ``kind`` names its format and options.

    Of several processes that ask at once, one writes it.
    """
    file.check()
    origin, stat = os.path.realpath(file.path), os.stat(file.path)
    name, state = (
        hashlib.sha256(repr(parts).encode()).hexdigest()[:24]
        for parts in [(origin, kind), (stat.st_ino, stat.st_size, stat.st_ctime_ns)]
    )
    path = copies_folder() / f"{name}-{state}"
    if not path.exists():
        _drop_orphans(path.parent)
        with open(path.parent / f"{name}.origin", "wb", buffering=0) as lock:
            lock.write(os.fsencode(origin))
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                _write(file, path, write)
    return DataFile.at(path)


def _write(file: DataFile, path: Path, write: Callable[[BinaryIO], None]) -> None:
    _drop(path.parent, path.name.partition("-")[0])
    unfinished = path.with_suffix(".part")
    try:
        with open(unfinished, "wb") as out:
            write(out)
            out.flush()
            os.fsync(out.fileno())
        file.check()
        unfinished.rename(path)
    except OSError as error:
        error.add_note(f"This was unpacking {file.path} into {path.parent}; see MPLOADER_CACHE.")
        raise
    finally:
        unfinished.unlink(missing_ok=True)


def _drop(folder: Path, name: str) -> None:
    for path in folder.glob(f"{name}-*"):
        path.unlink(missing_ok=True)


@functools.cache
def _drop_orphans(folder: Path) -> None:
    """Once in a process, remove the copies of files that have been deleted."""
    for note in folder.glob("*.origin"):
        with contextlib.suppress(OSError):
            if (origin := note.read_bytes()) and not os.path.exists(origin):
                _drop(folder, note.stem)
                note.unlink()
