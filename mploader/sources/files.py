"""Finds the files and folders that sources read, at a path or at a URL."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import cast

from mploader.storage.remote import RemotePath, is_url, list_ahead
from mploader.workers.terminal import escaped

PathLike = str | os.PathLike[str]
_RECOVERED = "lost+found"  # root keeps one, closed, at the top of each disk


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
    """The path with its links followed."""
    return path if is_remote(path) else Path(os.path.realpath(path))


def entries(place: Path) -> contextlib.AbstractContextManager[Iterator[Path | os.DirEntry[str]]]:
    """List a local or remote folder as ``os.scandir`` does."""
    return contextlib.nullcontext(place.iterdir()) if is_remote(place) else os.scandir(place)


def files_below(place: Path) -> Iterator[Path]:
    """The files at any depth, except those in hidden folders or behind links to folders."""
    paths = list(place.iterdir())
    inner = [path for path in paths if path.is_dir() and not path.name.startswith(".")]
    yield from (path for path in paths if not path.is_dir())
    list_ahead(inner)
    for path in inner:
        if is_remote(path) or (not path.is_symlink() and path.name != _RECOVERED):
            refuse_closed_folder(path)
            yield from files_below(path)


def refuse_closed_folder(path: PathLike, needed: int = os.R_OK | os.X_OK) -> None:
    """Raise for a folder that this user cannot search, since its files would be left out."""
    if not is_remote(path) and not os.access(path, needed) and Path(path).name != _RECOVERED:
        raise PermissionError(
            f"{escaped(str(path))} cannot be read, so any data in it would be left out. Change its "
            "permissions, or name the files or folders that you want."
        )


def refuse_broken_link(path: PathLike) -> None:
    """Raise for a link to nothing, as when a disk is not mounted: its data would be left out."""
    if not is_remote(path) and os.path.islink(path) and not os.path.exists(path):
        raise FileNotFoundError(
            f"{escaped(str(path))} is a link to {os.readlink(path)!r}, which does not exist. "
            "Mend the link or remove it."
        )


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
