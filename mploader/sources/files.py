"""Files that sources read, and the check that they are still the files that were counted."""

from __future__ import annotations

import contextlib
import os
import platform
import stat
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from mploader.blocks import freshness
from mploader.blocks.freshness import FileChanged, State, state_of
from mploader.sources import mappings
from mploader.sources.remote import RemotePath, is_url, list_ahead
from mploader.workers.terminal import escaped

T = TypeVar("T")
PathLike = str | os.PathLike[str]
_MACHINE = platform.node()
_RECOVERED = "lost+found"  # root keeps one, closed, at the top of each disk
_SECOND_NS = 10**9
_MOST_SUMMED_BYTES = 1 << 20  # reading a file this small costs about as much as opening it
_TICK_NS = _SECOND_NS // 100  # the most by which the kernel's clock for files lags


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
    """Its data would be left out unnoticed, as when a disk is not mounted."""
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


def without_waiting(path: PathLike, flags: int = os.O_RDONLY) -> int:
    """``os.open``, but a pipe that has taken a file's place does not make it block."""
    return os.open(path, flags | os.O_NONBLOCK)


class DataFile(NamedTuple):
    """A file as it was when a dataset was built. An unpacked copy has the ``original`` too.

    For a URL, ``path`` is a ``RemotePath``: it can be opened, printed and compared, but not cut up.
    """

    path: str
    state: State
    attributes: int = 0
    machine: str = _MACHINE
    original: DataFile | None = None
    inode: int = 0
    checksum: int | None = None

    @classmethod
    def at(cls, path: PathLike) -> DataFile:
        """As it is now. Call it before reading the file."""
        if isinstance(path, RemotePath):
            return cls(cast(str, path), (path.file_info().size, 0, 0))
        found = os.stat(path)
        if not stat.S_ISREG(found.st_mode):
            kind = IsADirectoryError if stat.S_ISDIR(found.st_mode) else OSError
            raise kind(f"{path} is a folder, a pipe or a device, and must be a plain file")
        return cls.of(os.path.abspath(path), found)._replace(checksum=_checksum(path, found))

    @classmethod
    def of(cls, path: str, found: os.stat_result, original: DataFile | None = None) -> DataFile:
        return cls(path, state_of(found), _attributes(found), _MACHINE, original, found.st_ino)

    @property
    def size(self) -> int:
        return self.state[0]

    @property
    def remote(self) -> RemotePath | None:
        path: object = self.path
        return path if isinstance(path, RemotePath) else None

    def check(self, record: int | None = None) -> None:
        """Raise ``FileChanged`` unless all that has been read of it so far is as it was."""
        if self.original:
            self.original.check(record)
        failed = mappings.has_failed(self)  # first, so that a cut which caused it is then seen
        # A download never changes, and each is checked as it arrives.
        cause = self._change() if type(self.path) is str else None
        if failed and not cause:
            cause = "could not be read: its disk has failed, or the cache was cut short"
        if cause:
            name = f"the copy of {self.original.path} at " if self.original else ""
            lost = "" if record is None else f", so its record {record} cannot be read"
            raise FileChanged(
                f"{name}{self.path} {cause}{lost}. Build the dataset again."
            ) from None

    def _change(self) -> str | None:
        try:
            found = os.stat(self.path)
        except (FileNotFoundError, NotADirectoryError):
            return "has gone since the dataset was built"
        state = state_of(found)
        if state != self.state and state != _accepted.get(self):
            if cause := self._difference(found):
                return cause
            _accepted[self] = state
        freshness.note_read(self.path, state)
        return None

    def _difference(self, found: os.stat_result) -> str | None:
        """Why a file in another state cannot be taken for this one, if it cannot."""
        changed = "has changed since the dataset was built"
        if found.st_size != self.size:
            return f"{changed} (it had {self.size:,} bytes and has {found.st_size:,})"
        # chmod, chown and ln move the change time as a write does, and a replica has its own.
        is_replica = self.machine != _MACHINE and found.st_ino != self.inode
        is_excused = is_replica or self.attributes != _attributes(found)
        if found.st_mtime_ns != self.state[1] or not is_excused:
            return changed
        if self.checksum is not None:
            return None if _checksum(self.path, found) == self.checksum else changed
        if is_replica:
            return changed if self in _accepted else None
        return f"{changed} (its mode, owner or links have, and that would hide a write)"

    def verified(self, read: Callable[[], T]) -> T:
        """What ``read`` returns, unless the file changed before it was over."""
        try:
            found = read()
        except Exception:
            self.check()  # a change would be the cause
            raise
        self.check()
        return found

    def map(self) -> np.ndarray:
        """The file's bytes, read-only. What is read from them counts only after a ``check``."""

        def open_and_map() -> np.ndarray:
            with open(self.path, "rb", 0, opener=without_waiting) as file:
                return mappings.mapped(file, self.size, self)

        return self.verified(open_and_map)


_accepted: dict[DataFile, State] = {}  # the state in which it was last found to be the same


def _checksum(path: PathLike, found: os.stat_result) -> int | None:
    """That of a small file. Any write after the call leaves the file in a state not ``found``."""
    # Until the file system's clock has moved on, another write would leave the same times.
    tick = _TICK_NS + _SECOND_NS * (found.st_ctime_ns % _SECOND_NS == 0)
    if 0 <= (age := time.time_ns() - found.st_ctime_ns) < tick:
        time.sleep((tick - age) / _SECOND_NS)
    if found.st_size <= _MOST_SUMMED_BYTES:
        # If it cannot be read, its reader will tell.
        with contextlib.suppress(OSError), open(path, "rb", opener=without_waiting) as file:
            return zlib.crc32(file.read(found.st_size))
    return None


def _attributes(found: os.stat_result) -> int:
    return hash((found.st_mode, found.st_uid, found.st_gid, found.st_nlink))
