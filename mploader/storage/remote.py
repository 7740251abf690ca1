"""Paths for URLs. Sources treat one as a ``Path``; opening it opens a copy in the disk cache."""

from __future__ import annotations

import contextlib
import copy
import fnmatch
import functools
import glob
import math
import os
import re
import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, Literal

import numpy as np

from mploader.storage.cache_folders import cache_folder
from mploader.storage.disk_cache import NO_ROOM, DiskCache, Entry, digest
from mploader.storage.object_store import (
    FOLDER,
    OBJECTS_AT_ONCE,
    RANGE_BYTES,
    UNVERSIONED,
    Info,
    Range,
    Settings,
    Store,
    concurrently,
    without_credentials,
)
from mploader.workers.terminal import escaped

LIMIT_VARIABLE = "MPLOADER_REMOTE_CACHE_GB"
_DEFAULT_GB = "50"
_URL = re.compile(r"(\w+::)*[a-z][a-z0-9+.-]*://")
_SIGNATURE = re.compile(r"(?<=[?&])(x-amz-|x-goog-|signature=|expires=)[^&]*", re.IGNORECASE)
_LARGE_OBJECTS_AT_ONCE = 4  # each holds several ranges in memory
_pinned = threading.local()


def limit_bytes() -> int:
    text = os.environ.get(LIMIT_VARIABLE) or _DEFAULT_GB
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return max(int(float(text) * 1e9), 1)
    raise ValueError(f"{LIMIT_VARIABLE} must be a number above 0, but it is {text!r}")


def downloads() -> DiskCache:
    """The part of the disk cache that holds objects and ranges of objects."""
    return DiskCache(cache_folder() / "remote", limit_bytes())


def is_url(path: object) -> bool:
    return isinstance(path, str) and _URL.match(path) is not None


class RemotePath:
    """The reading half of ``pathlib.Path``.

    As text it is the URL less any credentials. As an ``os.PathLike`` it is a local copy of the
    object as it was first seen, which is fetched again if it has been evicted.
    """

    def __init__(self, store: Store, key: str, info: Info | None = None) -> None:
        self.store, self.key, self._info, self._identity = store, key, info, ""

    @classmethod
    def of(cls, url: str, settings: Settings | None = None) -> RemotePath:
        if re.search(r"^\w+::|::\w+://", url):
            raise ValueError(f"{without_credentials(url)} is a chained URL; give a plain one")
        store = Store(url, settings)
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
        _pinned.entry = self.fetch(downloads())  # not evicted before this thread has opened it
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

    def with_suffix(self, suffix: str) -> RemotePath:
        return RemotePath(self.store, self.key.removesuffix(self.suffix) + suffix)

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
            self._raise_if_refused()
            raise FileNotFoundError(f"{self} does not exist")
        if info == FOLDER:
            raise IsADirectoryError(f"{self} is a folder, and a file is needed")
        return info

    def _raise_if_refused(self) -> None:
        if refusal := self.store.refusals.get(self.key):
            raise PermissionError(refusal)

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
        """This path if it exists, and otherwise what it names as a pattern."""
        magic = re.search(r"/[^/]*[*?[]", self.key)
        if self.exists():
            return [self]
        if magic:
            folder = RemotePath(self.store, self.key[: magic.start()])
            if found := list(folder.glob(self.key[magic.start() + 1 :])):
                return found
        self._raise_if_refused()
        return [] if magic else [self]

    def open(self, mode: Literal["rb"] = "rb") -> BinaryIO:
        return open(self, mode)

    def read_bytes(self) -> bytes:
        return Path(self).read_bytes()

    def read_text(self, encoding: str) -> str:
        return Path(self).read_text(encoding)

    def origin(self) -> str:
        """A name for the object, however a request for it is signed, that holds no secret."""
        unsigned = _SIGNATURE.sub("", self.url) if self.store.is_web else self.url
        # Two looks at an object with no version cannot be told to be of one thing.
        version = self.file_info().version
        return f"{self}#{digest(unsigned, version.startswith(UNVERSIONED) and version)}"

    def identity(self) -> str:
        """A name for this version of the object."""
        self._identity = self._identity or digest(self.origin(), *self.file_info())
        return self._identity

    def is_versioned(self) -> bool:
        """Whether its server tells when it has changed."""
        return not self.file_info().version.startswith(UNVERSIONED)

    def _name(self, part: Range | None = None) -> str:
        """The name in the cache of the object, or of a part of it."""
        is_whole = part in (None, (0, self.file_info().size))
        name = self.identity() if is_whole else digest(self.identity(), part)
        return f"{name[:2]}/{name}"

    def cached(self, cache: DiskCache) -> Entry | None:
        """The whole object, if it is in the cache. This makes no request."""
        return self._info and cache.find(self._name(), self._info.size)

    def read_ranges(self, ranges: Sequence[Range], ahead: Sequence[Range] = ()) -> list[bytes]:
        """Each range's bytes, from the cache or else from the server. See ``File.read_ranges``.

        A range is kept under its own start and stop, so readers should ask for the same ones.
        """
        cache, info = downloads(), self.file_info()
        # Without a version, ranges that came at different times could be of different objects.
        if whole := self.cached(cache) if self.is_versioned() else self.fetch(cache):
            with whole.open() as file:
                return [file.read(stop - file.seek(start)) for start, stop in ranges]
        found = {part: b"" for part in ranges if part[0] == part[1]}

        def missing(parts: Iterable[Range]) -> list[Range]:
            absent = []
            for part in sorted(set(parts) - found.keys()):
                if not (entry := cache.find(self._name(part), part[1] - part[0])):
                    absent.append(part)
                elif part in ranges:
                    found[part] = entry.read()
            return absent

        wanted = missing(ranges) and missing([*ranges, *ahead])
        with contextlib.ExitStack() as locks:
            for part in wanted:  # sorted, so that no two readers wait for each other
                locks.enter_context(cache.lock(self._name(part)))
            if missing(ranges) and (wanted := missing([*ranges, *wanted])):
                pieces = self.store.read_ranges(self.key, info, wanted)
                for part, piece in zip(wanted, pieces, strict=True):
                    is_whole = len(piece) == info.size
                    found[part] = piece[slice(*part)] if is_whole else piece
                    _keep(cache, self._name(None if is_whole else part), piece)
        return [found[part] for part in ranges]

    def fetch(self, cache: DiskCache) -> Entry:
        """The whole object, which is downloaded unless it is in the cache."""
        info = self.file_info()
        if info.size > (limit := limit_bytes()):
            raise OSError(
                f"{self} has {info.size:,} bytes, and the cache may hold {limit:,}. "
                f"Raise {LIMIT_VARIABLE}."
            )

        def write(out: BinaryIO) -> None:
            self.store.download(self.key, info, functools.partial(os.pwrite, out.fileno()))

        try:
            return cache.get(self._name(), write, info.size)
        except OSError as error:
            if error.errno is not None:
                error.add_note(f"This was fetching {self} into {cache.folder}; see MPLOADER_CACHE.")
            raise


def _keep(cache: DiskCache, name: str, data: bytes) -> None:
    """Put bytes in the cache, if there is room. They need not be kept to be read."""
    with contextlib.suppress(OSError):
        cache.offer(name, lambda out: out.write(data), len(data))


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
    cache, limit = downloads(), limit_bytes()
    sizes = [path.file_info().size for path in remote]
    if sum(sizes) > limit:
        warnings.warn(
            f"{escaped(str(remote[0]))} and the files with it have {sum(sizes):,} bytes, and the "
            f"cache may hold {limit:,}, so they will be fetched again and again: in every "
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
    """Return each object's bytes. Those that are not in the cache are fetched at once."""

    def read(entry: Entry) -> np.ndarray:
        return np.fromfile(entry.path, np.uint8)

    def fetch(place: int) -> np.ndarray:
        path = paths[place]
        try:
            return read(path.fetch(cache))
        except OSError as error:
            if error.errno not in NO_ROOM:
                raise
        data = np.empty(path.file_info().size, np.uint8)  # it need not be kept to be read
        path.store.download(path.key, path.file_info(), functools.partial(_put, data))
        return data

    cache = downloads()
    cached = enumerate(path.cached(cache) for path in paths)
    known = {place: read(entry) for place, entry in cached if entry}
    missing = [place for place in range(len(paths)) if place not in known]
    known.update(zip(missing, concurrently(fetch, missing, OBJECTS_AT_ONCE), strict=True))
    found = [known[place] for place in range(len(paths))]
    for path, data in zip(paths, found, strict=True):
        if not len(data):
            raise ValueError(f"{path} is empty")
    return found
