"""What is made from a data file and kept for later runs and ranks: indexes and unpacked copies.

Each data file has a folder in the user's cache. An entry there is named for the file's state and
for its own kind, is written under the lock of a note beside it, and gets its name when it is whole.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import json
import os
import platform
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from mploader.blocks.freshness import state_of
from mploader.kernels.cachedir import NO_ROOM, VARIABLE, cache_folder, cache_folders, digest
from mploader.sources import mappings
from mploader.sources.files import DataFile
from mploader.sources.remote import is_url
from mploader.workers.terminal import escaped

_WORTH_KEEPING_BYTES = 4 << 20  # of data; a smaller file is scanned about as fast as looked up
Write = Callable[[BinaryIO], Any]


class NoRoom(OSError):
    """No cache folder would take a copy. A reader that can do without one shows it as a warning."""

    def __str__(self) -> str:
        return escaped(super().__str__())


def cached_index(
    file: DataFile, kind: str, scan: Callable[[], np.ndarray], slow: bool = False
) -> np.ndarray:
    """What ``scan`` returns for this state of ``file``, mapped from the cache if it can be.

    ``kind`` names the scan, its version and its options. Of several processes that ask at once,
    one scans. Where nothing can be kept, each does. A ``slow`` scan, as of a compressed file, is
    kept for smaller files too.
    """
    if file.size * (32 if slow else 1) < _WORTH_KEEPING_BYTES:
        return file.verified(scan)
    with contextlib.ExitStack() as stack:
        try:
            entry = _Entry(cache_folder(), file, kind, ".npy")
            if (index := _load(entry, file)) is None:
                stack.enter_context(entry.locked())
                index = _load(entry, file)
        except OSError:
            return file.verified(scan)
        if index is not None:
            return index
        scanned = file.verified(scan)
        with contextlib.suppress(OSError):  # a full disk
            entry.write(lambda out: np.save(out, scanned, allow_pickle=False))
        return scanned if (index := _load(entry, file)) is None else index


def _load(entry: _Entry, file: DataFile) -> np.ndarray | None:
    """Mapped without the descriptor that ``numpy.load`` would keep. None if it is not whole."""
    if entry.exists():
        with contextlib.suppress(OSError, ValueError, EOFError), open(entry.path, "rb") as opened:
            found = np.load(entry.path, mmap_mode="r")
            data = mappings.mapped(opened, found.offset + found.nbytes, file)
            order: Any = "C" if found.flags.c_contiguous else "F"
            return np.ndarray(found.shape, found.dtype, data, found.offset, order=order)
    return None


def cached_copy(file: DataFile, kind: str, write: Write) -> DataFile:
    """What ``write`` makes of this state of ``file``. ``kind`` names its format and options.

    Of several processes that ask at once, one writes it. Checking the copy checks ``file`` too.
    """
    file.check()
    for entry in (_Entry(folder, file, kind) for folder in cache_folders(make_spare=False)):
        if entry.exists():
            return DataFile.of(str(entry.path), entry.path.stat(), file)
    failures = []
    for entry in (_Entry(folder, file, kind) for folder in cache_folders()):
        try:
            with entry.locked():
                if not entry.exists():
                    entry.write(lambda out: file.verified(lambda: write(out)))
            return DataFile.of(str(entry.path), entry.path.stat(), file)
        except OSError as error:
            if error.errno not in NO_ROOM:
                raise
            failures.append(f"{entry.path.parents[2]} ({error.strerror or error})")
    raise NoRoom(
        f"{file.path} could not be unpacked into {' or '.join(failures)}. "
        f"Make room, or set {VARIABLE} to a folder that has some."
    )


class _Entry:
    def __init__(self, cache: Path, file: DataFile, kind: str, suffix: str = "") -> None:
        remote = file.remote
        self.origin = remote.origin() if remote else os.path.realpath(file.path)
        self.state = remote.identity() if remote else list(file.state)
        self.path = cache / "derived" / digest(self.origin) / (digest(self.state, kind) + suffix)

    def exists(self) -> bool:
        """A file of somebody else's was put there while the folder was open to them."""
        with contextlib.suppress(OSError):
            return self.path.lstat().st_uid == os.geteuid()
        return False

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Waits for whoever is writing it. Entries for other states of the file are removed."""
        folder = self.path.parent
        _sweep_once(folder.parent)
        _sweep(folder.glob("*.note"), self.state)
        folder.parent.mkdir(0o700, exist_ok=True)
        folder.mkdir(0o700, exist_ok=True)
        with open(f"{self.path}.note", "a", opener=_privately) as note:
            _lock(note, fcntl.LOCK_EX)
            try:
                if not os.fstat(note.fileno()).st_size:
                    os.write(
                        note.fileno(),
                        json.dumps([platform.node(), self.origin, self.state]).encode(),
                    )
                yield
            finally:
                if not self.exists():
                    Path(note.name).unlink(missing_ok=True)
                _lock(note, fcntl.LOCK_UN)  # a fork may have copied the descriptor

    def write(self, write: Write) -> None:
        unfinished = Path(f"{self.path}.{os.urandom(4).hex()}.part")
        try:
            with open(unfinished, "xb", opener=_privately) as out:
                write(out)
                out.flush()
                os.fsync(out.fileno())
            unfinished.rename(self.path)
        finally:
            unfinished.unlink(missing_ok=True)


def _lock(file: Any, mode: int) -> None:
    """It only saves work, so a file system that has no locks does without."""
    with contextlib.suppress(OSError):
        fcntl.flock(file, mode)


def _privately(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


def _sweep(notes: Iterable[Path], state_now: object = None) -> None:
    """Remove what was made from files that have changed or gone, and what killed writers left.

    Another machine that shares the cache may have other files, so its entries are left alone. So
    are those of URLs, unless ``state_now`` says what is there.
    """
    for note in notes:
        with contextlib.suppress(OSError, ValueError), open(note, "r+") as opened:
            fcntl.flock(opened, fcntl.LOCK_EX | fcntl.LOCK_NB)
            machine, origin, state = json.load(opened)
            for unfinished in note.parent.glob(f"{note.stem}.*.part"):
                unfinished.unlink()
            now = (state_now or state) if is_url(origin) else _state(origin)
            # An index can be taken from under its reader, and containers change their names.
            ours = machine == platform.node() or (state_now and note.stem.endswith(".npy"))
            if ours and now != state:
                note.with_suffix("").unlink(missing_ok=True)
                note.unlink()
                if now is None:
                    note.parent.rmdir()


@functools.cache
def _sweep_once(folder: Path) -> None:
    _sweep(folder.glob("*/*.note"))


def _state(path: str) -> list[int] | None:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return list(state_of(os.stat(path)))
    return None
