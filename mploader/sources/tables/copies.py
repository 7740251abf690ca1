"""Unpacked copies of files whose rows cannot be read one by one, kept in the user's cache."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import hashlib
import json
import os
import platform
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO

from mploader.sources.cachedir import cache_folder
from mploader.sources.files import DataFile
from mploader.sources.remote import is_url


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
    origin = file.remote.origin() if file.remote else os.path.realpath(file.path)
    state = file.remote.identity() if file.remote else _state(origin)
    name, version = (
        hashlib.sha256(repr(x).encode()).hexdigest()[:24] for x in (origin, (state, kind))
    )
    path = copies_folder() / f"{name}-{version}"
    if not path.exists():
        _sweep_once(path.parent)
        _sweep(path.parent.glob(f"{name}-*.origin"), state)
        with open(path.with_suffix(".origin"), "a") as note:
            fcntl.flock(note, fcntl.LOCK_EX)
            if not path.exists():
                note.truncate(0)
                print(json.dumps([platform.node(), origin, state]), file=note, flush=True)
                _write(file, path, write)
    return DataFile.at(path)


def _state(path: str) -> list[int] | None:
    with contextlib.suppress(FileNotFoundError):
        stat = os.stat(path)
        return [stat.st_ino, stat.st_size, stat.st_ctime_ns]
    return None


def _write(file: DataFile, path: Path, write: Callable[[BinaryIO], None]) -> None:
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


def _sweep(notes: Iterable[Path], remote_state: object = None) -> None:
    """Remove the copies of files that have changed or gone.

    Another machine that shares the cache may have other files, so its copies are left alone. So are
    those of URLs, unless ``remote_state`` says what is there now.
    """
    for note in notes:
        with contextlib.suppress(OSError, ValueError):
            machine, origin, state = json.loads(note.read_text())
            now = (remote_state or state) if is_url(origin) else _state(origin)
            if machine == platform.node() and now != state:
                for suffix in ("", ".part", ".origin"):
                    note.with_suffix(suffix).unlink(missing_ok=True)


@functools.cache
def _sweep_once(folder: Path) -> None:
    _sweep(folder.glob("*.origin"))
