"""Paths for URLs. Sources treat one as a ``Path``; opening it opens a copy in the disk cache."""

from __future__ import annotations

import contextlib
import copy
import fnmatch
import functools
import glob
import os
import re
import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mploader.kernels.cachedir import NO_ROOM, digest
from mploader.sources.remote_cache import LIMIT_VARIABLE, DiskCache, Entry, limit_bytes
from mploader.sources.remote_store import (
    FOLDER,
    OBJECTS_AT_ONCE,
    RANGE_BYTES,
    UNVERSIONED,
    Info,
    Store,
    concurrently,
    without_credentials,
)
from mploader.workers.terminal import escaped

_URL = re.compile(r"(\w+::)*[a-z][a-z0-9+.-]*://")
_SIGNATURE = re.compile(r"(?<=[?&])(x-amz-|x-goog-|signature=|expires=)[^&]*", re.IGNORECASE)
_LARGE_OBJECTS_AT_ONCE = 4  # each holds several ranges in memory
_pinned = threading.local()


def is_url(path: object) -> bool:
    return isinstance(path, str) and _URL.match(path) is not None


class RemotePath:
    """The reading half of ``pathlib.Path``.

    As text it is the URL less any credentials. As an ``os.PathLike`` it is a local copy of the
    object as it was first seen, which is fetched again if it has been evicted.
    """

    def __init__(self, store: Store, key: str, info: Info | None = None) -> None:
        self.store, self.key, self._info = store, key, info

    @classmethod
    def of(cls, url: str) -> RemotePath:
        if re.search(r"^\w+::|::\w+://", url):
            raise ValueError(f"{without_credentials(url)} is a chained URL; give a plain one")
        store = Store(url)
        return cls(store, store.key)

    def __str__(self) -> str:
        return self.store.shown(self.key)

    def __repr__(self) -> str:
        return repr(str(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemotePath) and self.url == other.url

    def __hash__(self) -> int:
        return hash(self.url)

    def __lt__(self, other: RemotePath) -> bool:
        return self.key.split("/") < other.key.split("/")

    def __truediv__(self, names: str) -> RemotePath:
        if names.startswith("/") or is_url(names):
            raise ValueError(f"{without_credentials(names)} must be relative to {self}")
        key = self.key
        for name in names.split("/"):
            if name not in ("", "."):
                key = key.rpartition("/")[0] if name == ".." else f"{key}/{name}"
        return RemotePath(self.store, key)

    def __fspath__(self) -> str:
        _pinned.entry = self.fetch(DiskCache())  # not evicted before this thread has opened it
        return str(_pinned.entry.path)

    @property
    def url(self) -> str:
        return self.store.url(self.key)

    @property
    def name(self) -> str:
        return str(self).rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return os.path.splitext(self.name)[1]

    @property
    def parts(self) -> tuple[str, ...]:
        return tuple(str(self).split("/"))

    @property
    def parents(self) -> list[RemotePath]:
        return [] if self.parent is self else [self.parent, *self.parent.parents]

    def absolute(self) -> RemotePath:
        return self

    @property
    def parent(self) -> RemotePath:
        return self / ".." if "/" in self.key.split("://")[-1] else self

    def relative_to(self, folder: RemotePath) -> str:
        return self.key.removeprefix(f"{folder.key}/")

    def info(self) -> Info | None:
        if self._info is None:
            parent, _, name = self.key.rpartition("/")
            listed = self.store.listings.get(parent)
            self._info = self.store.info(self.key) if listed is None else listed.get(name)
        return self._info

    def file_info(self) -> Info:
        if (info := self.info()) is None:
            raise FileNotFoundError(f"{self} does not exist")
        if info == FOLDER:
            raise IsADirectoryError(f"{self} is a folder, and a file is needed")
        return info

    def exists(self) -> bool:
        return self.info() is not None

    def is_dir(self) -> bool:
        return self.info() == FOLDER

    def is_file(self) -> bool:
        return self.exists() and not self.is_dir()

    def iterdir(self) -> Iterator[RemotePath]:
        for name, info in self.store.listing(self.key).items():
            yield RemotePath(self.store, f"{self.key}/{name}", info)

    def glob(self, pattern: str) -> Iterator[RemotePath]:
        """As ``glob.glob`` with ``recursive``, so a wildcard passes over hidden names."""
        first, _, rest = pattern.partition("/")
        if not glob.has_magic(first):
            found = [self / first]
        else:
            found = [
                path
                for path in self.iterdir()
                if fnmatch.fnmatchcase(path.name, first)
                and (path.name[0] != "." or first[0] == ".")
            ]
            list_ahead(path for path in found if path.is_dir() and (rest or first == "**"))
        if first == "**":
            yield from self.glob(rest or "*")
            rest = pattern
        for path in found:
            if not rest:
                yield from [path] * path.exists()
            elif path._info in (None, FOLDER):
                yield from path.glob(rest)

    def matches(self) -> list[RemotePath]:
        """Itself if it exists, and otherwise what it names as a pattern."""
        magic = re.search(r"/[^/]*[*?[]", self.key)
        if self.exists() or magic is None:
            return [self]
        return list(
            RemotePath(self.store, self.key[: magic.start()]).glob(self.key[magic.start() + 1 :])
        )

    def open(self, mode: str = "rb") -> Any:
        return open(self, mode)

    def read_bytes(self) -> bytes:
        return Path(self).read_bytes()

    def read_text(self, encoding: str) -> str:
        return Path(self).read_text(encoding)

    def origin(self) -> str:
        """Names the object, however a request for it is signed, and can be written to disk."""
        unsigned = _SIGNATURE.sub("", self.url) if self.store.is_web else self.url
        # Two looks at an object with no version cannot be told to be of one thing.
        version = self.file_info().version
        return f"{self}#{digest(unsigned, version.startswith(UNVERSIONED) and version)}"

    def identity(self) -> str:
        """Names this version of the object."""
        return digest(self.origin(), *self.file_info())

    def cached(self, cache: DiskCache) -> Entry | None:
        """Makes no request."""
        return self._info and cache.find(self.identity(), self._info.size)

    def fetch(self, cache: DiskCache) -> Entry:
        info = self.file_info()
        if info.size > cache.limit:
            raise OSError(
                f"{self} has {info.size:,} bytes, and the cache may hold {cache.limit:,}. "
                f"Raise {LIMIT_VARIABLE}."
            )

        def write(descriptor: int) -> None:
            self.store.download(self.key, info, functools.partial(os.pwrite, descriptor))

        try:
            return cache.get(self.identity(), info.size, write)
        except OSError as error:
            if error.errno is not None:
                error.add_note(f"This was fetching {self} into {cache.folder}; see MPLOADER_CACHE.")
            raise


def list_ahead(folders: Iterable[object]) -> None:
    """List those that are remote, all at once. A failure shows when the listing is needed."""

    def listing(folder: RemotePath) -> None:
        with contextlib.suppress(PermissionError):
            folder.store.listing(folder.key)

    remote = (folder for folder in folders if isinstance(folder, RemotePath))
    # A web server's index page, if it has one, says nothing of sizes or versions.
    wanted = (f for f in remote if f.key not in f.store.listings and not f.store.is_web)
    concurrently(listing, wanted, OBJECTS_AT_ONCE)


def look_up(paths: Iterable[object]) -> None:
    """Ask about those that are remote, all at once."""
    concurrently(RemotePath.info, (p for p in paths if isinstance(p, RemotePath)), OBJECTS_AT_ONCE)


def fetch_ahead(paths: Iterable[object]) -> None:
    """Fetch those that are remote, several at once, or warn that they do not all fit."""
    if not (remote := [path for path in paths if isinstance(path, RemotePath)]):
        return
    look_up(path for path in remote if path._info is None)
    cache, sizes = DiskCache(), [path.file_info().size for path in remote]
    if sum(sizes) > cache.limit:
        warnings.warn(
            f"{escaped(str(remote[0]))} and the files with it have {sum(sizes):,} bytes, and the "
            f"cache may hold {cache.limit:,}, so they will be fetched again and again: in every "
            f"batch, if rows are shuffled across files. Raise {LIMIT_VARIABLE}, or shuffle only "
            "the files.",
            stacklevel=2,
        )
        return
    most = OBJECTS_AT_ONCE if max(sizes) <= RANGE_BYTES else _LARGE_OBJECTS_AT_ONCE
    concurrently(lambda p: p.fetch(cache).path, (p for p in remote if not p.cached(cache)), most)


def most_mapped(paths: Iterable[object], most: int) -> int:
    """How many of these a reader may keep mapped, since a mapped download cannot be evicted."""
    sizes = [path.file_info().size for path in paths if isinstance(path, RemotePath)]
    return most if not sizes or sum(sizes) <= limit_bytes() else 1


class Objects:
    """Many small objects below ``root``, with the versions that they had when this was built."""

    def __init__(self, root: RemotePath, names: Sequence[str]) -> None:
        list_ahead({root / name for name in {name.rpartition("/")[0] for name in names}})
        places = ((root / name).key.rpartition("/") for name in names)
        # One that is not listed is asked for by name when it is read.
        infos = [root.store.listings.get(up, {}).get(name, FOLDER) for up, _, name in places]
        self._sizes = np.array([info.size for info in infos], np.int64)
        self._versions = np.array([info.version.encode() for info in infos], bytes)
        self.root = RemotePath(copy.copy(root.store), root.key)  # without the listings

    def paths(self, rows: np.ndarray, names: Iterable[str]) -> list[RemotePath]:
        known = zip(names, self._sizes[rows].tolist(), self._versions[rows].tolist(), strict=True)
        return [
            RemotePath(self.root.store, (self.root / name).key, Info(size, version.decode()))
            if size >= 0
            else self.root / name
            for name, size, version in known
        ]


def _put(data: np.ndarray, piece: memoryview, start: int) -> int:
    data.data[start : start + len(piece)] = piece
    return len(piece)


def read_all(paths: Sequence[RemotePath]) -> list[np.ndarray]:
    """Each object's bytes. Those that are not in the cache are fetched at once."""

    def read(entry: Entry | None) -> np.ndarray | None:
        return np.fromfile(entry.path, np.uint8) if entry else None

    def fetch(place: int) -> np.ndarray | None:
        path = paths[place]
        try:
            return read(path.fetch(cache))
        except OSError as error:
            if error.errno not in NO_ROOM:
                raise
        data = np.empty(path.file_info().size, np.uint8)  # it need not be kept to be read
        path.store.download(path.key, path.file_info(), functools.partial(_put, data))
        return data

    cache = DiskCache()
    found: list[Any] = [read(path.cached(cache)) for path in paths]
    missing = [place for place, data in enumerate(found) if data is None]
    fetched = concurrently(fetch, missing, OBJECTS_AT_ONCE)
    for place, data in zip(missing, fetched, strict=True):
        found[place] = data
    for path, data in zip(paths, found, strict=True):
        if not len(data):
            raise ValueError(f"{path} is empty")
    return found
