"""Files that are made once and shared by all of a user's processes.

This serves indexes, unpacked copies, downloads and kernels. A name stands for one content for ever.
An entry is written under a name of its own and renamed when it is whole, so the lock that writers
take only keeps them from doing the same work twice. Locks end with the process that holds them.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import hashlib
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from mploader.storage.cache_folders import make_folders

NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
Write = Callable[[BinaryIO], object]
_PAGE_BYTES = 4096
_KEPT_SHARE = 0.8  # eviction looks at every entry, so it makes room for many more
_POLL_S = 0.01


def digest(*parts: object) -> str:
    """A name in the cache for what these values describe."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


class Entry:
    """An open file of the cache. Once it is locked, it is not evicted while this object lives."""

    descriptor = -1

    def __init__(self, path: str, flags: int = os.O_RDONLY) -> None:
        self.path = path
        self.descriptor = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.descriptor >= 0:
            close(self.descriptor)

    def open(self, mode: str = "rb") -> BinaryIO:
        return open(self.descriptor, mode, closefd=False)  # type: ignore[return-value]

    def read(self) -> bytes:
        with self.open() as file:
            file.seek(0)
            return file.read()

    def lock(self, mode: int) -> bool:
        """Whether it is now locked, and is still the file at ``path``.

        Readers need a shared lock, and filelock's are exclusive.
        """
        try:
            fcntl.flock(self.descriptor, mode)
            return os.path.samestat(os.fstat(self.descriptor), os.stat(self.path))
        except (BlockingIOError, FileNotFoundError):
            return False

    def unlock(self) -> None:
        """Release the lock. Closing would not do so if a fork has copied the descriptor."""
        fcntl.flock(self.descriptor, fcntl.LOCK_UN)


class DiskCache:
    """The entries below ``folder``, whose names are relative paths.

    With a ``limit`` in bytes, those that were used least recently are removed to make room; their
    names must then be one folder deep. If an ``owner`` is given, that user's entries are trusted
    too, and ours are readable by all.
    """

    def __init__(self, folder: Path, limit: int | None = None, owner: int | None = None) -> None:
        self.folder, self.limit, self._owner = folder, limit, owner

    def find(self, name: str, size: int | None = None) -> Entry | None:
        """The entry, if it has this size and no untrusted user can have written it."""
        try:
            entry = Entry(f"{self.folder}/{name}")
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EACCES):
                raise
            return None
        found = os.fstat(entry.descriptor)
        is_trusted = found.st_uid in (os.geteuid(), self._owner) and not found.st_mode & 0o022
        if not (is_trusted and stat.S_ISREG(found.st_mode) and size in (None, found.st_size)):
            return None
        if self.limit:
            if not entry.lock(fcntl.LOCK_SH):
                return None
            os.utime(entry.descriptor)
        return entry

    def get(self, name: str, write: Write, size: int | None = None) -> Entry:
        """The entry. If it is missing, one of the processes that ask for it calls ``write``."""
        if entry := self.find(name, size):
            return entry
        with self.lock(name):
            return self.find(name, size) or self.put(name, write, size or 0)

    @contextlib.contextmanager
    def lock(self, name: str, timeout: float = -1) -> Iterator[bool]:
        """Wait for whoever is making this entry, and tell whether the lock was taken.

        It is not taken once ``timeout`` seconds have passed, or on a disk that has no locks.
        """
        import filelock  # slow to import, and a run that finds its entries never needs it

        path = self.folder / f"{name}.lock"
        with contextlib.ExitStack() as held:
            is_taken = False
            with contextlib.suppress(OSError, NotImplementedError):
                make_folders(path.parent)
                lock = filelock.FileLock(path, mode=0o600)
                held.enter_context(lock.acquire(timeout, _POLL_S))
                held.callback(remove, path)
                is_taken = True
            yield is_taken

    def put(self, name: str, write: Write, size: int = 0) -> Entry:
        """Make the entry with ``write``. Under a limit, ``size`` is the room that it needs.

        If the disk is full before that limit is reached, older entries give way.
        """
        try:
            return self._put(name, write, size)
        except OSError as error:
            if error.errno not in NO_ROOM or not self.limit:
                raise
        used = sum(size for _, size, _ in self._files())
        self._evict(int(used * _KEPT_SHARE) - _on_disk(size))
        return self._put(name, write, size)

    def offer(self, name: str, write: Write, size: int) -> Entry | None:
        """As ``put``, unless there is no room for it beside the entries that are in use."""
        if self.limit and _on_disk(size) > self.limit:
            return None
        try:
            return self._put(name, write, size, False)
        except OSError as error:
            if error.errno not in NO_ROOM:
                raise
        return None

    def _put(self, name: str, write: Write, size: int, may_exceed: bool = True) -> Entry:
        path = f"{self.folder}/{name}"
        make_folders(Path(path).parent)
        entry = Entry(f"{path}.{os.urandom(4).hex()}.part", os.O_RDWR | os.O_CREAT | os.O_EXCL)
        if self.limit and not entry.lock(fcntl.LOCK_SH):  # it was evicted at once
            return self._put(name, write, size, may_exceed)
        try:
            if self.limit:
                self._reserve(entry, size, self.limit, may_exceed)
            with entry.open("wb") as out:
                write(out)
            if self._owner is not None:
                os.chmod(entry.descriptor, 0o644)
            os.fsync(entry.descriptor)
            os.replace(entry.path, path)
        except BaseException:
            remove(entry.path)
            raise
        entry.path = path
        return entry

    def _reserve(self, entry: Entry, size: int, limit: int, may_exceed: bool) -> None:
        """Add to the count of bytes in use. It may be too high, so eviction counts afresh."""
        ledger = Entry(f"{self.folder}/ledger", os.O_RDWR | os.O_CREAT)
        ledger.lock(fcntl.LOCK_EX)
        try:
            noted = os.pread(ledger.descriptor, 8, 0)
            used = int.from_bytes(noted) if noted else limit
            if used + _on_disk(size) > limit:
                used = self._evict(int(limit * _KEPT_SHARE) - _on_disk(size))
            if used + _on_disk(size) > limit and not may_exceed:
                os.pwrite(ledger.descriptor, used.to_bytes(8), 0)
                raise OSError(errno.ENOSPC, "the cache is full of entries that are in use")
            os.pwrite(ledger.descriptor, (used + _on_disk(size)).to_bytes(8), 0)
            os.ftruncate(entry.descriptor, size)
        finally:
            ledger.unlock()

    def _evict(self, goal: int) -> int:
        """Remove what nobody is using until ``goal`` bytes are left, and return how many are."""
        files = sorted(self._files())
        used = sum(size for _, size, _ in files)
        for _, size, path in files:
            if used <= goal:
                break
            with contextlib.suppress(FileNotFoundError):
                if (entry := Entry(path, os.O_RDWR)).lock(fcntl.LOCK_EX | fcntl.LOCK_NB):
                    os.unlink(path)
                    used -= size
                entry.unlock()
        return used

    def _files(self) -> Iterator[tuple[int, int, str]]:
        """When each entry was last used, the room that it takes, and its path."""
        for group in self.folder.glob("*/"):
            for file in list(os.scandir(group)):
                # One that is being written may get its name meanwhile.
                names = file.path, os.path.join(group, file.name.partition(".")[0])
                for path in () if file.name.endswith(".lock") else names:
                    with contextlib.suppress(FileNotFoundError):
                        found = os.stat(path)
                        yield found.st_mtime_ns, _on_disk(found.st_size), path
                        break


def remove(path: str | Path) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


def _on_disk(size: int) -> int:
    return -(-size // _PAGE_BYTES) * _PAGE_BYTES
