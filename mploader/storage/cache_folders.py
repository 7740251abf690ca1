"""Finds the folder in which a user's indexes, unpacked copies, downloads and kernels are kept.

What lies there is trusted, and holds the user's data, so only that user may enter it.
"""

from __future__ import annotations

import contextlib
import functools
import os
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import platformdirs

FORMAT_VERSION = 1
VARIABLE = "MPLOADER_CACHE"


class NotPrivate(PermissionError):
    """Another user could change what a folder holds."""


def cache_folder() -> Path:
    """``$MPLOADER_CACHE``, or ``mploader`` in the user's cache, or else a temporary folder."""
    return next(cache_folders())


def cache_folders(make_spare: bool = True) -> Iterator[Path]:
    """That folder, and then a spare one for when it is full. Each is made when it is reached."""
    folder, chosen = None, os.environ.get(VARIABLE)
    if parent := chosen or _usual_folder():
        try:
            folder = private_folder(Path(parent, f"v{FORMAT_VERSION}"))
        except OSError as error:
            if chosen or isinstance(error, NotPrivate):  # a read-only home is nobody's mistake
                warnings.warn(
                    f"mploader will keep its cache in the temporary folder: {error}. "
                    f"Set {VARIABLE} to a folder of your own.",
                    stacklevel=1,
                )
        else:
            yield folder
    with contextlib.suppress(OSError):
        spare = Path(tempfile.gettempdir(), f"mploader-{os.geteuid()}-v{FORMAT_VERSION}")
        if make_spare or not folder or spare.exists():
            yield (folder := private_folder(spare))
    if not folder:
        yield Path(_last_resort().name)


def _usual_folder() -> Path | None:
    """The platform's place for caches, unless that is in a home folder which does not exist."""
    home = Path(os.path.expanduser("~"))
    if not (os.path.isabs(os.environ.get("XDG_CACHE_HOME", "")) or home.is_dir()):
        return None
    usual = platformdirs.user_cache_path("mploader")
    return usual if usual.is_absolute() else home / ".cache/mploader"


@functools.cache
def _last_resort() -> tempfile.TemporaryDirectory[str]:
    """A folder that ends with this process."""
    try:
        return tempfile.TemporaryDirectory(prefix="mploader-")
    except OSError as error:
        error.add_note(f"mploader needs a folder that it can write to. Set {VARIABLE} to one.")
        raise


def private_folder(path: Path) -> Path:
    """Make or find a folder that only this user can enter, and return its path without links."""
    path = Path(os.path.expanduser(path))
    make_folders(path)
    folder = path.resolve()
    found = folder.stat()
    if {found.st_uid, path.lstat().st_uid} != {os.geteuid()} or found.st_mode & 0o002:
        raise NotPrivate(f"other users can write to {path}")
    if found.st_mode & 0o077:
        folder.chmod(0o700)
    if not os.access(folder, os.W_OK | os.X_OK):
        raise PermissionError(f"{folder} is read-only")
    return folder


def make_folders(path: Path) -> None:
    """Do as ``mkdir -p`` does, but make every new folder private, whatever the umask."""
    if not path.is_dir():
        make_folders(path.parent)
        path.mkdir(0o700, exist_ok=True)
