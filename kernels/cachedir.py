"""The folder in which a user's indexes, unpacked copies, downloads and kernels are kept.

What lies there is trusted, and holds the user's data, so nobody else may reach it or put another
folder in its place. It is in this package because kernels are the lowest layer that needs it.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import grp
import hashlib
import os
import pwd
import stat
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

FORMAT_VERSION = 1
VARIABLE = "MPLOADER_CACHE"
NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
_MOST_LINKS = 40
_UNMAPPED_USER = 65534


class Exposed(PermissionError):
    """Another user could change what a folder holds."""


def cache_folder() -> Path:
    """``$MPLOADER_CACHE``, or ``mploader`` in the user's cache, or else a temporary folder."""
    return next(cache_folders())


def cache_folders(make_spare: bool = True) -> Iterator[Path]:
    """That folder, and then a spare one for when it is full. Each is made when it is reached."""
    folder = None
    chosen, home = os.environ.get(VARIABLE), os.path.expanduser("~")
    usual = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(usual):
        usual = f"{home}/.cache" if os.path.isabs(home) and os.path.isdir(home) else ""
    if chosen or usual:
        try:
            folder = private_folder(Path(chosen or f"{usual}/mploader", f"v{FORMAT_VERSION}"))
        except OSError as error:
            if chosen or isinstance(error, Exposed):  # a read-only home is nobody's mistake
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


@functools.cache
def _last_resort() -> tempfile.TemporaryDirectory[str]:
    """It ends with this process."""
    try:
        return tempfile.TemporaryDirectory(prefix="mploader-")
    except OSError as error:
        error.add_note(f"mploader needs a folder that it can write to. Set {VARIABLE} to one.")
        raise


def digest(*parts: object) -> str:
    """A name in the cache for what these values describe."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def private_folder(path: Path) -> Path:
    """Make or find a folder that only this user can enter, and return its path without links."""
    folder = _reached(Path(os.path.expanduser(path)).absolute())
    found = folder.stat()
    if found.st_uid != os.geteuid() or _others_can_write(found):
        raise Exposed(f"other users can write to {folder}")
    if found.st_mode & 0o077:
        folder.chmod(0o700)
    if not os.access(folder, os.W_OK | os.X_OK):
        raise PermissionError(f"{folder} is read-only")
    return folder


def _reached(path: Path) -> Path:
    """Walk there, making what is missing, by a way that no other user can divert."""
    place, ahead, links = Path("/"), list(path.parts[1:]), 0
    while ahead:
        here = place.stat()
        if _others_can_write(here) and not here.st_mode & stat.S_ISVTX:
            raise Exposed(f"other users can write to {place}")
        step = Path(os.path.normpath(place / ahead.pop(0)))
        if not os.path.lexists(step):
            step.mkdir(0o700, exist_ok=True)
        found = step.lstat()
        if found.st_uid not in (os.geteuid(), 0, _root_from_outside()):
            raise Exposed(f"{step} belongs to another user")
        if stat.S_ISLNK(found.st_mode) and (links := links + 1) < _MOST_LINKS:
            place, ahead = Path("/"), [*(place / step.readlink()).parts[1:], *ahead]
        elif stat.S_ISDIR(found.st_mode):
            place = step
        else:
            raise NotADirectoryError(f"{step} is not a folder")
    return place


def _others_can_write(found: os.stat_result) -> bool:
    if found.st_mode & stat.S_IWOTH or not found.st_mode & stat.S_IWGRP:
        return bool(found.st_mode & stat.S_IWOTH)
    with contextlib.suppress(KeyError):  # many systems give each user a group of their own
        user, group = pwd.getpwuid(os.geteuid()).pw_name, grp.getgrgid(found.st_gid)
        return {group.gr_name, *group.gr_mem} != {user}
    return True


@functools.cache
def _root_from_outside() -> int:
    """Who seems to own the system's folders, which in a rootless container is not user 0."""
    with contextlib.suppress(OSError):
        if Path("/proc/self/uid_map").read_text().split()[:2] != ["0", "0"]:
            return _UNMAPPED_USER
    return 0
