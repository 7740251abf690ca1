"""A data file, local or remote, and the check that it is still the one that was counted."""

from __future__ import annotations

import contextlib
import os
import pickle
import platform
import stat
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from isal import isal_zlib

from mploader import config
from mploader.storage import change_detection, mappings
from mploader.storage.cache_folders import cache_folder
from mploader.storage.change_detection import FileChanged, State, state_of
from mploader.storage.disk_cache import DiskCache, digest
from mploader.storage.object_store import Range
from mploader.storage.remote import RemotePath

T = TypeVar("T")
PathLike = str | os.PathLike[str]
_MACHINE = platform.node()
_SECOND_NS = 10**9
_SMALL_BYTES = 1 << 20  # reading a file this small costs about as much as opening it
_TICK_NS = _SECOND_NS // 100  # the most by which the kernel's clock for files lags
_LOCAL_DISKS = ("apfs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs")


def without_waiting(path: PathLike, flags: int = os.O_RDONLY) -> int:
    """Call ``os.open`` so that a pipe which has taken a file's place does not make it block."""
    return os.open(path, flags | os.O_NONBLOCK)


class Recipe:
    """Makes an unpacked copy again, in a process whose cache lacks it. Files compare without it."""

    def __init__(self, make: Callable[[], File] | bytes) -> None:
        self._make = make

    def __call__(self) -> File:
        return (pickle.loads(self._make) if isinstance(self._make, bytes) else self._make)()

    def __reduce__(self) -> tuple[object, ...]:
        import cloudpickle  # the function is often a closure

        make = self._make
        return Recipe, (make if isinstance(make, bytes) else cloudpickle.dumps(make),)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe)

    def __hash__(self) -> int:
        return 0


class File(NamedTuple):
    """A file as it was when a dataset was built. An unpacked copy has the ``original`` too.

    For a URL, ``path`` is a ``RemotePath``: it can be opened, printed and compared, but not cut up.
    """

    path: str
    state: State
    attributes: int = 0
    machine: str = _MACHINE
    original: File | None = None
    inode: int = 0
    checksum: int | None = None
    recipe: Recipe | None = None

    def __reduce__(self) -> tuple[object, ...]:
        """It may be going to another machine, which has its own cache and perhaps its own copy."""
        file = self
        is_unsummed = self.checksum is None and not self.remote and not self.original
        if is_unsummed and _may_have_replicas(self.path):  # Ray was chosen after this was made
            with contextlib.suppress(OSError):  # its reader will tell
                checksum = self.verified(lambda: _checksum(self.path, os.stat(self.path)))
                file = self._replace(checksum=checksum)
        return _unpickled, tuple(file)

    @classmethod
    def at(cls, path: PathLike) -> File:
        """The file as it is now. Call this before reading it."""
        if isinstance(path, RemotePath):
            return cls(cast(str, path), (path.file_info().size, 0, 0))
        found = os.stat(path)
        if not stat.S_ISREG(found.st_mode):
            kind = IsADirectoryError if stat.S_ISDIR(found.st_mode) else OSError
            raise kind(f"{path} is a folder, a pipe or a device, and must be a plain file")
        _wait_for_clock(found)
        file = cls.of(os.path.abspath(path), found)
        is_summed = file.size <= _SMALL_BYTES or _may_have_replicas(file.path)
        return file._replace(checksum=_checksum(file.path, found)) if is_summed else file

    @classmethod
    def of(cls, path: str, found: os.stat_result, original: File | None = None) -> File:
        return cls(path, state_of(found), _attributes(found), _MACHINE, original, found.st_ino)

    @property
    def size(self) -> int:
        return self.state[0]

    @property
    def version(self) -> State | str:
        """A value that changes whenever the content does."""
        return self.remote.identity() if self.remote else self.state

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
        change_detection.note_read(self.path, state)
        return None

    def _difference(self, found: os.stat_result) -> str | None:
        """Why a file in another state cannot be taken for this one, if it cannot."""
        changed = "has changed since the dataset was built"
        if found.st_size != self.size:
            return f"{changed} (it had {self.size:,} bytes and has {found.st_size:,})"
        # chmod, chown and ln move the change time as a write does, and a replica has its own.
        is_elsewhere, has_its_time = self.machine != _MACHINE, found.st_mtime_ns == self.state[1]
        if not is_elsewhere and not (has_its_time and self.attributes != _attributes(found)):
            return changed
        if self.checksum is not None:
            return None if _checksum(self.path, found) == self.checksum else changed
        if is_elsewhere and found.st_ino != self.inode:
            # Each machine's mount of a bucket or a share may invent inodes and change times.
            if has_its_time and not _is_on_local_disk(self.path):
                return None
            return (
                "is a copy on another machine, and nothing shows that it has the same bytes (call "
                "config.set_executor('ray') first, or keep it where all the machines share it)"
            )
        if not has_its_time or self.attributes == _attributes(found):
            return changed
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

    def read_ranges(self, ranges: Sequence[Range], ahead: Sequence[Range] = ()) -> list[bytes]:
        """The bytes from each start up to its stop. Those of a URL are fetched together, and kept.

        If a request must be made, the ranges ``ahead`` are fetched into the cache by it too.
        If the file has changed or its server fails, this raises ``FileChanged``.
        """
        if not all(0 <= start <= stop <= self.size for start, stop in ranges):
            raise ValueError(f"{self.path} has {self.size:,} bytes, and lacks one of {ranges}")
        if self.remote:
            try:
                return self.remote.read_ranges(ranges, ahead)
            except OSError as error:
                raise FileChanged(str(error)) from None

        def read() -> list[bytes]:
            with open(self.path, "rb", opener=without_waiting) as file:
                return [file.read(stop - file.seek(start)) for start, stop in ranges]

        return self.verified(read)

    def map(self) -> np.ndarray:
        """The file's bytes, read-only. What is read from them counts only after a ``check``.

        A remote file is downloaded whole for this.
        """

        def open_and_map() -> np.ndarray:
            with open(self.path, "rb", 0, opener=without_waiting) as file:
                return mappings.mapped(file, self.size, self)

        return self.verified(open_and_map)


_accepted: dict[File, State] = {}  # the state in which it was last found to be the same


def _unpickled(*fields: Any) -> File:
    file = File(*fields)
    if file.recipe and change_detection.state_at(file.path) != file.state:
        return file.recipe()
    return file


def _wait_for_clock(found: os.stat_result) -> None:
    """Wait for the file system's clock to move on, so that another write changes the times."""
    tick = _TICK_NS + _SECOND_NS * (found.st_ctime_ns % _SECOND_NS == 0)
    if 0 <= (age := time.time_ns() - found.st_ctime_ns) < tick:
        time.sleep((tick - age) / _SECOND_NS)


def _may_have_replicas(path: str) -> bool:
    """Whether workers may run on other machines, which cannot see the disk that this is on."""
    return config.get_executor() == "ray" and _is_on_local_disk(path)


def _is_on_local_disk(path: str) -> bool:
    import psutil

    disks = psutil.disk_partitions(all=True)
    kinds = {os.path.join(disk.mountpoint, ""): disk.fstype for disk in disks}
    mount = max(filter(os.path.realpath(path).startswith, kinds), key=len, default=None)
    return mount is None or kinds[mount] in _LOCAL_DISKS


def _checksum(path: str, found: os.stat_result) -> int | None:
    """The CRC of a file in this state. That of a large one is worked out once on each machine."""

    def compute() -> int:
        crc = 0
        with open(path, "rb", opener=without_waiting) as file:
            while piece := file.read(min(found.st_size, _SMALL_BYTES)):
                crc = isal_zlib.crc32(piece, crc)
        return crc

    _wait_for_clock(found)
    if found.st_size > _SMALL_BYTES:
        with contextlib.suppress(OSError):
            cache = DiskCache(cache_folder() / "checksums")
            name = digest(_MACHINE, path, found.st_ino, state_of(found))
            kept = cache.get(name, lambda out: out.write(compute().to_bytes(4)), 4)
            return int.from_bytes(kept.read())
    with contextlib.suppress(OSError):  # if it cannot be read, its reader will tell
        return compute()
    return None


def _attributes(found: os.stat_result) -> int:
    return hash((found.st_mode, found.st_uid, found.st_gid, found.st_nlink))
