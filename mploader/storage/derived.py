"""What is made from a data file and kept for later runs and ranks: indexes and unpacked copies.

Each data file has a folder in the disk cache. An entry there is named for the file's version and
for its own kind. A note beside it says what it was made from, so that it can go when that does.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import platform
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO, Literal

import numpy as np

from mploader import progress
from mploader.storage import mappings
from mploader.storage.cache_folders import VARIABLE, cache_folder, cache_folders
from mploader.storage.change_detection import state_of
from mploader.storage.disk_cache import NO_ROOM, DiskCache, Entry, Write, digest, remove
from mploader.storage.file import File, Recipe
from mploader.storage.remote import is_url
from mploader.workers.terminal import escaped

_WORTH_KEEPING_BYTES = 4 << 20  # of data; a smaller file is scanned about as fast as looked up


class NoRoom(OSError):
    """No cache folder would take a copy. A reader that can do without one shows it as a warning."""

    def __str__(self) -> str:
        return escaped(super().__str__())


def cached_index(
    file: File, kind: str, scan: Callable[[], np.ndarray], slow: bool = False
) -> np.ndarray:
    """What ``scan`` returns for this version of ``file``, mapped from the cache if it can be.

    ``kind`` names the scan, its version and its options. Of several processes that ask at once,
    one scans. Where nothing can be kept, each does. A ``slow`` scan, as of a compressed file, is
    kept for smaller files too.
    """
    if file.size * (32 if slow else 1) < _WORTH_KEEPING_BYTES:
        return file.verified(scan)
    try:
        place = _Place(cache_folder(), file, kind, ".npy")
    except OSError:
        return file.verified(scan)
    if (index := _load(place, file)) is not None:
        return index
    place.remove_outdated()
    with _showing("indexing", file), place.cache.lock(place.name):
        if (index := _load(place, file)) is not None:
            return index
        scanned = file.verified(scan)
        with contextlib.suppress(OSError):  # a full disk
            place.put(lambda out: np.save(out, scanned, allow_pickle=False))
    return scanned if (index := _load(place, file)) is None else index


def _load(place: _Place, file: File) -> np.ndarray | None:
    """Map an index without the descriptor that ``numpy.load`` would keep, if it is whole."""
    with contextlib.suppress(OSError, ValueError, EOFError):
        if entry := place.cache.find(place.name):
            found = np.load(entry.path, mmap_mode="r")
            with open(entry.path, "rb") as opened:
                data = mappings.mapped(opened, found.offset + found.nbytes, file)
            order: Literal["C", "F"] = "C" if found.flags.c_contiguous else "F"
            return np.ndarray(found.shape, found.dtype, data, found.offset, order=order)
    return None


def cached_copy(file: File, kind: str, write: Write) -> File:
    """What ``write`` makes of this version of ``file``. ``kind`` names its format and options.

    Of several processes that ask at once, one writes it. Checking the copy checks ``file`` too.
    The copy holds ``write`` and is pickled with it, so that another machine can make its own.
    """

    def write_verified(out: BinaryIO) -> None:
        file.verified(lambda: write(out))

    def as_file(entry: Entry) -> File:
        recipe = Recipe(functools.partial(cached_copy, file, kind, write))
        return File.of(entry.path, os.fstat(entry.descriptor), file)._replace(recipe=recipe)

    file.check()
    for place in (_Place(folder, file, kind) for folder in cache_folders(make_spare=False)):
        if entry := place.cache.find(place.name):
            return as_file(entry)
    failures = []
    for place in (_Place(folder, file, kind) for folder in cache_folders()):
        try:
            place.remove_outdated()
            with _showing("unpacking", file), place.cache.lock(place.name):
                return as_file(place.cache.find(place.name) or place.put(write_verified))
        except OSError as error:
            if error.errno not in NO_ROOM:
                raise
            failures.append(f"{place.cache.folder.parent} ({error.strerror or error})")
    raise NoRoom(
        f"{file.path} could not be unpacked into {' or '.join(failures)}. "
        f"Make room, or set {VARIABLE} to a folder that has some."
    )


def _showing(work: str, file: File) -> contextlib.AbstractContextManager[None]:
    if file.size < _WORTH_KEEPING_BYTES:
        return contextlib.nullcontext()
    name = str((file.original or file).path).rpartition("/")[2]
    return progress.waiting(f"{work} {name} ({file.size / 2**20:,.0f} MiB)")


class _Place:
    """Where one kind of thing that is made from one version of a file is kept."""

    def __init__(self, folder: Path, file: File, kind: str, suffix: str = "") -> None:
        self.cache = DiskCache(folder / "derived")
        self._origin = file.remote.origin() if file.remote else os.path.realpath(file.path)
        self._version = file.version if file.remote else list(file.version)  # as JSON has it
        self.name = f"{digest(self._origin)}/{digest(self._version, kind)}{suffix}"

    def remove_outdated(self) -> None:
        _sweep_once(self.cache.folder)
        _sweep((self.cache.folder / self.name).parent.glob("*.note"), self._version)

    def put(self, write: Write) -> Entry:
        about = json.dumps([platform.node(), self._origin, self._version]).encode()
        note = self.cache.put(f"{self.name}.note", lambda out: out.write(about))
        try:
            return self.cache.put(self.name, write)
        except BaseException:
            remove(note.path)
            raise


def _sweep(notes: Iterable[Path], version_now: object = None) -> None:
    """Remove what was made from files that have changed or gone, and what killed writers left.

    Another machine that shares the cache may have other files, so its entries are left alone. So
    are those of URLs, unless ``version_now`` says what is there.
    """
    for note in list(notes):
        with contextlib.suppress(OSError, ValueError):
            machine, origin, version = json.loads(note.read_bytes())
            now = (version_now or version) if is_url(origin) else _version_at(origin)
            # An index can be taken from under its reader, and containers change their names.
            is_ours = machine == platform.node() or (version_now and note.stem.endswith(".npy"))
            is_outdated, made = is_ours and now != version, note.with_suffix("")
            if made.exists() and not is_outdated:
                continue
            with DiskCache(note.parent).lock(note.stem, timeout=0) as is_idle:
                if is_idle and (is_outdated or not made.exists()):
                    for path in (*note.parent.glob(f"{note.stem}.*.part"), made, note):
                        remove(path)
            if now is None:
                note.parent.rmdir()


@functools.cache
def _sweep_once(folder: Path) -> None:
    _sweep(folder.glob("*/*.note"))


def _version_at(path: str) -> list[int] | None:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return list(state_of(os.stat(path)))
    return None
