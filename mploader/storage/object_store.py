"""Requests to an fsspec file system: listings, objects and ranges, retried and verified."""

from __future__ import annotations

import hashlib
import os
import random
import re
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from mploader.extras import require

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

T = TypeVar("T")
R = TypeVar("R")
Range = tuple[int, int]  # a start and a stop
Settings = dict[str, dict[str, object]]  # fsspec's options for each protocol

ATTEMPTS = 4
FIRST_WAIT_S = 0.25
RANGE_BYTES = 8 << 20
RANGES_AT_ONCE = 8
OBJECTS_AT_ONCE = 32
_FINAL = (FileNotFoundError, PermissionError, NotADirectoryError, IsADirectoryError)
# What file systems call the thing that changes with an object, the most telling first.
_VERSION_KEYS = (
    *("ETag", "etag", "generation", "blob_id", "sha", "Content-MD5", "Digest"),
    *("mtime", "LastModified", "last_modified", "Last-Modified", "modify", "created"),
)
UNVERSIONED = "unversioned "
_USER = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"\?[^\s'\"/]*=[^\s'\"]*")
_SECRET_OPTION = re.compile("key|secret|token|pass|auth|credential|connection", re.IGNORECASE)

# A forked worker keeps its parent's too, unused: collecting one would close shared sockets.
_connections: dict[tuple[int, str], AbstractFileSystem] = {}
_locks: dict[int, threading.Lock] = {}


class Info(NamedTuple):
    size: int  # -1 for a folder
    version: str


FOLDER = Info(-1, "")


def without_credentials(text: str) -> str:
    return _QUERY.sub("", _USER.sub("", text))


def present_settings() -> Settings | None:
    """A copy of fsspec's settings, or None if no code can have changed them."""
    config = sys.modules.get("fsspec.config")
    return None if config is None else {name: dict(each) for name, each in config.conf.items()}


def concurrently(work: Callable[[T], R], items: Iterable[T], most: int) -> list[R]:
    """Do the work in threads that end with the call, so that none is lost in a fork."""
    if len(listed := list(items)) < 2:
        return [work(item) for item in listed]
    with ThreadPoolExecutor(most, "mploader-remote") as pool:
        return list(pool.map(work, listed))


class Store:
    """The file system of one URL. It remembers listings, so each dataset makes its own.

    ``settings`` stand in for fsspec's present ones.
    """

    def __init__(self, url: str, settings: Settings | None = None) -> None:
        fsspec = require("fsspec", "remote")
        self.protocol = url.partition("://")[0]
        self.is_web = self.protocol in ("http", "https")
        try:
            kind = fsspec.get_filesystem_class(self.protocol)
        except (ValueError, ImportError) as error:
            raise type(error)(f"{without_credentials(url)} cannot be read: {error}") from None
        # Settings travel with the dataset, since a spawned worker lacks those made in code.
        self.options: dict[str, Any] = fsspec.config.apply_config(kind, {}, settings)
        self.options |= kind._get_kwargs_from_urls(url)
        self.key: str = kind._strip_protocol(url).rstrip("/")
        given = url.rstrip("/")
        self._prefix = given.removesuffix(self.key) if given.endswith(self.key) else ""
        if not self._prefix and "://" not in self.key:
            self._prefix = f"{self.protocol}://"
        self.listings: dict[str, dict[str, Info]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"listings": {}}

    def url(self, key: str) -> str:
        """The whole URL. It may hold credentials, so it is for digests and not for messages."""
        return self._prefix + key

    def shown(self, key: str) -> str:
        url = self.url(key)
        return without_credentials(url.partition("?")[0] if self.is_web else url)

    def _connection(self) -> AbstractFileSystem:
        """This process's own file system, since fsspec's connections do not survive a fork."""
        name = os.getpid(), repr((self.protocol, self.options))
        with _locks.setdefault(name[0], threading.Lock()):
            if name not in _connections:
                options: dict[str, Any] = self.options | {
                    "skip_instance_cache": True,
                    "use_listings_cache": False,
                }
                if self.protocol in ("s3", "s3a"):  # botocore allows ten connections
                    pool = {"max_pool_connections": OBJECTS_AT_ONCE}
                    options["config_kwargs"] = pool | (options.get("config_kwargs") or {})
                system = require("fsspec", "remote").filesystem(self.protocol, **options)
                if self.protocol in ("s3", "s3a"):  # or each thread's first request makes a client
                    system.connect()
                _connections[name] = system
            return _connections[name]

    def _request(self, key: str, send: Callable[[AbstractFileSystem], T]) -> T:
        for attempt in range(ATTEMPTS):
            if attempt:  # not the global generator, which is the user's
                time.sleep(FIRST_WAIT_S * 2 ** (attempt - 1) * random.SystemRandom().uniform(1, 2))
            try:
                return send(self._connection())
            except Exception as error:  # each file system has errors of its own
                cause = f"{type(error).__name__}: {error}"
                final = next((kind for kind in _FINAL if isinstance(error, kind)), None)
            if final:
                break
        for secret in _secrets(self.options | {"token": key.partition("?")[2]}):
            cause = cause.replace(secret, "***")
        # Raised out here so that it has no context, whose text may hold credentials.
        tried = "" if final else f" in {ATTEMPTS} attempts"
        message = f"{self.shown(key)} could not be read{tried} ({without_credentials(cause)})"
        raise (final or OSError)(message)

    def info(self, key: str) -> Info | None:
        """Ask the server. The answer is None if there is no such object or folder."""
        try:
            details = self._request(key, lambda system: system.info(key))
        except (FileNotFoundError, NotADirectoryError):
            return None
        if details["type"] != "directory" and details.get("size") is None:
            raise OSError(f"{self.shown(key)} cannot be read: its server does not give its size")
        return _info(details)

    def listing(self, key: str) -> dict[str, Info]:
        """What a folder holds, by name. Nothing, if it is not a folder."""
        if key not in self.listings:
            try:
                listed = self._request(key, lambda system: system.ls(key, detail=True))
            except (FileNotFoundError, NotADirectoryError):
                listed = []
            found = {}
            for details in listed:
                parent, _, name = details["name"].rstrip("/").rpartition("/")
                # The empty object "a/" marks a folder, and is listed inside that folder.
                if parent == key and name not in (".", ".."):
                    known = details["type"] == "directory" or details.get("size") is not None
                    if info := _info(details) if known else self.info(f"{key}/{name}"):
                        found[name] = info
            self.listings[key] = found
        return self.listings[key]

    def download(self, key: str, info: Info, put: Callable[[memoryview, int], int]) -> None:
        """Write exactly this version of the object, or raise. ``put`` acts as ``os.pwrite``."""

        def copy(start: int, length: int = RANGE_BYTES) -> memoryview:
            (piece,) = self._receive(key, info, [(start, min(start + length, info.size))])
            rest = data = memoryview(piece)
            if start and len(data) == info.size:
                rest = data = data[start : start + length]
            while rest:
                rest = rest[put(rest, start + len(data) - len(rest)) :]
            return data

        if not info.size:
            return
        try:
            first = copy(0, RANGE_BYTES if info.size <= RANGE_BYTES else RANGE_BYTES >> 7)
            starts = range(len(first), info.size, RANGE_BYTES)
            concurrently(lambda start: len(copy(start)), starts, RANGES_AT_ONCE)
        except OSError as error:
            if error.errno is None:  # not the local disk's
                self._check(key, info)
            raise
        # S3's version of a plain object is its MD5, which saves asking again.
        if starts or hashlib.md5(first, usedforsecurity=False).hexdigest() != info.version:
            self._check(key, info)

    def read_ranges(self, key: str, info: Info, ranges: Sequence[Range]) -> list[bytes]:
        """Fetch ranges of exactly this version of the object, or raise.

        A server that knows nothing of ranges gives the whole object for each.
        """
        try:
            return self._receive(key, info, ranges)
        finally:
            self._check(key, info)

    def _receive(self, key: str, info: Info, ranges: Sequence[Range]) -> list[bytes]:
        def send(system: AbstractFileSystem) -> list[bytes]:
            starts, stops = map(list, zip(*ranges, strict=True))
            pieces = system.cat_ranges([key] * len(ranges), starts, stops)
            for piece, (start, stop) in zip(pieces, ranges, strict=True):
                if isinstance(piece, Exception):
                    raise piece
                if len(piece) not in (stop - start, info.size):
                    raise OSError(f"{len(piece):,} bytes came, of {stop - start:,}")
            return pieces

        return self._request(key, send)

    def _check(self, key: str, then: Info) -> None:
        if (now := self.info(key)) is None:
            raise FileNotFoundError(f"{self.shown(key)} has gone since the dataset was built")
        versioned = not then.version.startswith(UNVERSIONED)
        if now.size != then.size or (versioned and now.version != then.version):
            raise OSError(
                f"{self.shown(key)} has changed since the dataset was built (it had "
                f"{then.size:,} bytes and has {now.size:,}). Build the dataset again."
            ) from None


def _info(details: Mapping[str, Any]) -> Info:
    if details["type"] == "directory":
        return FOLDER
    version = next((details[key] for key in _VERSION_KEYS if details.get(key)), None)
    if isinstance(version, datetime):  # a listing may give the same time as a number
        version = version.timestamp()
    # With nothing to tell a change by, no later dataset may use the download.
    return Info(details["size"], str(version or UNVERSIONED + uuid.uuid4().hex).strip('"'))


def _secrets(options: Mapping[str, Any]) -> Iterable[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif isinstance(value, str) and value and _SECRET_OPTION.search(str(name)):
            yield value
