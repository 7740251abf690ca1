"""Downloads on the local disk, shared by all of a user's processes and held to a limit.

An entry is written as ``<name>.part`` under an exclusive lock, and renamed when it is whole.
Readers hold a shared lock, and eviction removes only what it can lock exclusively. The locks are
``flock``'s, so they end with the process that holds them.
"""

from __future__ import annotations

import contextlib
import fcntl
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from mploader.kernels.cachedir import NO_ROOM, cache_folder

LIMIT_VARIABLE = "MPLOADER_REMOTE_CACHE_GB"
_DEFAULT_GB = "50"
_PAGE = 4096
_KEPT_SHARE = 0.8  # eviction looks at every entry, so it makes room for many downloads


def limit_bytes() -> int:
    text = os.environ.get(LIMIT_VARIABLE) or _DEFAULT_GB
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return int(float(text) * 1e9)
    raise ValueError(f"{LIMIT_VARIABLE} must be a number above 0, but it is {text!r}")


class Entry:
    """An open file of the cache. Once locked, it is not evicted while this object lives."""

    descriptor = -1

    def __init__(self, path: str, flags: int = os.O_RDONLY) -> None:
        self.path, self.descriptor = path, os.open(path, flags | os.O_NOFOLLOW, 0o600)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.descriptor >= 0:
            close(self.descriptor)

    def lock(self, mode: int) -> bool:
        """Whether it is now locked, and is still the file at ``path``."""
        try:
            fcntl.flock(self.descriptor, mode)
            return os.path.samestat(os.fstat(self.descriptor), os.stat(self.path))
        except (BlockingIOError, FileNotFoundError):
            return False


class DiskCache:
    """Entries are named by a digest of an object's URL and version, so they never change."""

    def __init__(self) -> None:
        self.folder, self.limit = cache_folder() / "remote", limit_bytes()
        self.folder.mkdir(0o700, exist_ok=True)

    def _path(self, name: str) -> str:
        return f"{self.folder}/{name[:2]}/{name}"

    def find(self, name: str, size: int) -> Entry | None:
        try:
            entry = Entry(self._path(name))
        except FileNotFoundError:
            return None
        found = os.fstat(entry.descriptor)
        if (found.st_size, found.st_uid) != (size, os.geteuid()) or not entry.lock(fcntl.LOCK_SH):
            return None
        os.utime(entry.descriptor)  # the least recently used go first
        return entry

    def get(self, name: str, size: int, write: Callable[[int], None]) -> Entry:
        """The entry, which ``write(descriptor)`` fills unless another process is doing so.

        If the disk is full before the cache is, older downloads give way.
        """
        try:
            return self._get(name, size, write)
        except OSError as error:
            if error.errno not in NO_ROOM:
                raise
        used = sum(size for _, size, _ in self._files())
        self._evict(int(used * _KEPT_SHARE) - _on_disk(size))
        return self._get(name, size, write)

    def _get(self, name: str, size: int, write: Callable[[int], None]) -> Entry:
        path = self._path(name)
        while (entry := self.find(name, size)) is None:
            Path(path).parent.mkdir(0o700, exist_ok=True)
            part = Entry(f"{path}.part", os.O_RDWR | os.O_CREAT)
            if not part.lock(fcntl.LOCK_EX | fcntl.LOCK_NB):
                part.lock(fcntl.LOCK_SH)  # waits for the writer, and not for the readers after it
                fcntl.flock(part.descriptor, fcntl.LOCK_UN)
                continue
            try:
                if (entry := self.find(name, size)) is None:
                    self._reserve(part, size)
                    write(part.descriptor)
                    os.fsync(part.descriptor)
                    os.rename(part.path, path)
                    part.path = path
            finally:
                if part.path != path:
                    os.unlink(part.path)
                whole = part.lock(fcntl.LOCK_SH)
            if entry or whole:
                return entry or part
        return entry

    def _reserve(self, part: Entry, size: int) -> None:
        """The ledger may count too much, as after a failed download. Eviction counts afresh."""
        ledger = Entry(f"{self.folder}/ledger", os.O_RDWR | os.O_CREAT)
        ledger.lock(fcntl.LOCK_EX)
        try:
            noted = os.pread(ledger.descriptor, 8, 0)
            used = int.from_bytes(noted) if noted else self.limit
            if used + _on_disk(size) > self.limit:
                used = self._evict(int(self.limit * _KEPT_SHARE) - _on_disk(size))
            os.pwrite(ledger.descriptor, (used + _on_disk(size)).to_bytes(8), 0)
            os.ftruncate(part.descriptor, size)
        finally:
            fcntl.flock(ledger.descriptor, fcntl.LOCK_UN)  # a fork may have copied the descriptor

    def _evict(self, goal: int) -> int:
        """Remove what nobody is using until ``goal`` bytes are left, and say how many are."""
        files = sorted(self._files())
        used = sum(size for _, size, _ in files)
        for _, size, path in files:
            if used <= goal:
                break
            with contextlib.suppress(FileNotFoundError):
                if (entry := Entry(path, os.O_RDWR)).lock(fcntl.LOCK_EX | fcntl.LOCK_NB):
                    os.unlink(path)
                    used -= size
                fcntl.flock(entry.descriptor, fcntl.LOCK_UN)
        return used

    def _files(self) -> Iterator[tuple[int, int, str]]:
        for group in self.folder.glob("??"):
            for file in list(os.scandir(group)):
                try:
                    stat = file.stat()
                except FileNotFoundError:  # finished meanwhile, or given up
                    try:
                        stat = os.stat(file.path.removesuffix(".part"))
                    except FileNotFoundError:
                        continue
                yield stat.st_mtime_ns, _on_disk(stat.st_size), file.path


def _on_disk(size: int) -> int:
    return -(-size // _PAGE) * _PAGE
