"""Requests to the server of a URL: listings, objects and ranges, retried and verified."""

from __future__ import annotations

import contextlib
import random
import re
import sys
import time
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

from mploader.extras import require
from mploader.storage import http_client
from mploader.storage.change_detection import FileChanged
from mploader.storage.direct_requests import find_bucket, follow_region, leave_to_s3fs, request_for
from mploader.storage.file_systems import OBJECTS_AT_ONCE as OBJECTS_AT_ONCE
from mploader.storage.file_systems import S3, Options, connected, read_ftp
from mploader.storage.http_client import Answer, Request, StatusError

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

T = TypeVar("T")
R = TypeVar("R")
Range = tuple[int, int]  # a start and a stop
Settings = dict[str, dict[str, object]]  # fsspec's options for each protocol

ATTEMPTS = 8
FIRST_WAIT_S = 0.05
_LONGEST_WAIT_S = 30  # that a server may ask for
RANGE_BYTES = 8 << 20
RANGES_AT_ONCE = 8
_FINAL = (FileNotFoundError, PermissionError, NotADirectoryError, IsADirectoryError)
_STATUS_ERRORS: dict[int, type[OSError]] = {
    **dict.fromkeys((401, 403), PermissionError),
    **dict.fromkeys((404, 410), FileNotFoundError),
}
_REFUSALS = "NoCredentialsError", "OfflineModeIsEnabled", "error_perm"  # of S3, the Hub and FTP
# What file systems call the thing that changes with an object, the most telling first.
_VERSION_KEYS = (
    *("ETag", "etag", "generation", "blob_id", "sha", "Content-MD5", "Digest"),
    *("mtime", "LastModified", "last_modified", "Last-Modified", "modify", "created"),
)
UNVERSIONED = "unversioned "
_USER = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"\?[^\s'\"/]*=[^\s'\"]*")
_SECRET_OPTION = re.compile("key|secret|token|pass|auth|credential|connection", re.IGNORECASE)

_takes_ranges: set[str] = set()  # the web servers that are known to


class ServerFailed(FileChanged):
    """A server failed again and again. No one sample is to blame."""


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
        self._is_object_store: bool = kind.async_impl
        # Settings travel with the dataset, since a spawned worker lacks those made in code.
        self.options: Options = fsspec.config.apply_config(kind, {}, settings)
        self.options |= kind._get_kwargs_from_urls(url)
        # Only on the web do these two start a query and a fragment. Elsewhere names hold them.
        masked = kind._strip_protocol(url.replace("?", "\ue000").replace("#", "\ue001"))
        self.key: str = masked.replace("\ue000", "?").replace("\ue001", "#").rstrip("/")
        given = url.rstrip("/")
        self._prefix = given.removesuffix(self.key) if given.endswith(self.key) else ""
        if not self._prefix and "://" not in self.key:
            self._prefix = f"{self.protocol}://"
        self.listings: dict[str, dict[str, Info]] = {}
        self.refusals: dict[str, str] = {}  # the error for each key that a web server refused

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"listings": {}, "refusals": {}}

    def url(self, key: str) -> str:
        """The whole URL. It may hold credentials, so it is for digests and not for messages."""
        return self._prefix + key

    def shown(self, key: str) -> str:
        if self.is_web:
            return without_credentials(self.url(key).partition("?")[0])
        return _USER.sub("", self.url(key))

    def _retried(self, key: str, send: Callable[[], T], done: str = "read") -> T:
        asked_s = 0.0
        for attempt in range(ATTEMPTS):
            if attempt:  # not the global generator, which is the user's
                wait_s = FIRST_WAIT_S * 2 ** (attempt - 1) * random.SystemRandom().uniform(1, 2)
                time.sleep(max(wait_s, asked_s))
            try:
                return send()
            except Exception as error:  # each file system has errors of its own
                cause, final = f"{type(error).__name__}: {error}", _final_kind(error)
                asked_s = _retry_after_s(error)
            if final:
                break
        for secret in _secrets(self.options | {"token": self.is_web and key.partition("?")[2]}):
            cause = cause.replace(secret, "***")
        # Raised out here so that it has no context, whose text may hold credentials.
        tried = "" if final else f" in {ATTEMPTS} attempts"
        message = f"{self.shown(key)} could not be {done}{tried} ({without_credentials(cause)})"
        raise (final or ServerFailed)(message)

    def _ask(self, key: str, send: Callable[[AbstractFileSystem], T], done: str = "read") -> T:
        """Make a request through the file system."""

        def attempt() -> T:
            with connected(self.protocol, self.options) as system:
                return send(system)

        return self._retried(key, attempt, done)

    def _ask_directly(
        self,
        method: str,
        key: str,
        direct: Callable[[Request], T],
        otherwise: Callable[[AbstractFileSystem], T],
    ) -> T:
        """Make a request ourselves if we can. A file system has the last word on a refusal."""

        def attempt(may_move: bool = True) -> T:
            was_refused = False
            try:
                if request := request_for(self.protocol, self.options, method, key):
                    return direct(request)
            except Exception as error:
                if self.is_web or not http_client.is_refusal(error):
                    raise
                was_refused = self.protocol in S3 and getattr(error, "status", None) != 404
                may_move &= was_refused
                if (
                    may_move
                    and isinstance(error, StatusError)
                    and follow_region(self.options, key, error)
                ):
                    return attempt(may_move=False)
            with connected(self.protocol, self.options) as system:
                found = otherwise(system)
            if was_refused and method == "GET":
                leave_to_s3fs(self.options, key)
            return found

        return self._retried(key, attempt)

    def info(self, key: str) -> Info | None:
        """Ask the server. The answer is None if there is no such object or folder."""

        def direct(request: Request) -> Info:
            head = http_client.head_or_get if self.is_web else http_client.head
            _, size, version = head(request)
            return _info({"type": "file", "size": size, "ETag": version})

        try:
            found = self._ask_directly("HEAD", key, direct, lambda system: self._look(system, key))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except PermissionError as error:
            if not self.is_web:
                raise
            # Many say 403 of what they lack, so this is an error only if the object is needed.
            self.refusals[key] = str(error)
            return None
        if found.size is None:
            raise OSError(f"{self.shown(key)} cannot be read: its server does not give its size")
        return found

    def _look(self, system: AbstractFileSystem, key: str) -> Info:
        if (
            self.protocol != "hf"
            or key.startswith("buckets/")
            or not system.resolve_path(key).path_in_repo
        ):
            return _info(system.info(key))
        for details in self._list(system, key.rpartition("/")[0]):
            if details["name"] == key:
                return _info(details)
        raise FileNotFoundError(key)

    def _list(self, system: AbstractFileSystem, key: str) -> list[dict[str, Any]]:
        if self.protocol == "hf":  # which keeps listings although it is told not to
            system.invalidate_cache(key)
            return list(system.ls(key, detail=True, refresh=True))
        if self.protocol in S3 and key:  # now, so that forked workers inherit it
            find_bucket(self.options, key)
        return list(system.ls(key, detail=True))

    def listing(self, key: str) -> dict[str, Info]:
        """What a folder holds, by name. Nothing, if it is not a folder."""
        if key not in self.listings:
            try:
                listed = self._ask(key, lambda system: self._list(system, key))
            except (FileNotFoundError, NotADirectoryError):
                listed = []
            except PermissionError:
                if not self.is_web:
                    raise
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

        def write(part: Range, piece: bytes) -> None:
            start = 0 if len(piece) == info.size else part[0]
            rest = memoryview(piece)
            while rest:
                rest = rest[put(rest, start + len(piece) - len(rest)) :]

        starts = range(0, info.size, RANGE_BYTES)
        parts = [(start, min(start + RANGE_BYTES, info.size)) for start in starts]
        self._fetch(key, info, parts, write, RANGES_AT_ONCE)

    def read_ranges(self, key: str, info: Info, ranges: Sequence[Range]) -> list[bytes]:
        """Fetch ranges of exactly this version of the object, all at once, or raise.

        A server that knows nothing of ranges gives the whole object for each.
        """
        found: dict[Range, bytes] = {}
        self._fetch(key, info, ranges, found.__setitem__, OBJECTS_AT_ONCE)
        return [found[part] if part in found else found[ranges[0]] for part in ranges]

    def _fetch(
        self,
        key: str,
        info: Info,
        ranges: Sequence[Range],
        use: Callable[[Range, bytes], None],
        at_once: int,
    ) -> None:
        """Give each range to ``use``. If the first brings the whole object, it may be the last."""
        unconfirmed: list[Range] = []

        def fetch(part: Range) -> int:
            data, size, version = self._receive(key, info, part)
            if version != info.version or size not in (None, info.size):
                unconfirmed.append(part)
            use(part, data)
            return len(data)

        server = key.split("/")[2] if self.is_web else None
        if server and server not in _takes_ranges and len(ranges) > 1:
            if fetch(ranges[0]) == info.size:
                ranges = []
            else:
                _takes_ranges.add(server)
            ranges = ranges[1:]
        concurrently(fetch, ranges, at_once)
        if unconfirmed:
            self._check(key, info)

    def _receive(self, key: str, info: Info, part: Range) -> Answer:
        start, stop = part

        def whole(answer: Answer) -> Answer | None:
            if len(answer.data) in (stop - start, info.size):
                return answer
            if answer.size not in (None, info.size):
                return None  # another version, so asking again would not help
            raise OSError(f"{len(answer.data):,} bytes came, of {stop - start:,}")

        def otherwise(system: AbstractFileSystem) -> Answer | None:
            if self.protocol == "ftp":
                data = read_ftp(system.ftp, key, start, stop)
            else:
                data = system.cat_file(key, start=start, end=stop)
            is_cut = len(data) < stop - start
            return whole(Answer(data, self._look(system, key).size if is_cut else None))

        try:
            answer = self._ask_directly(
                "GET", key, lambda request: whole(http_client.get(request, *part)), otherwise
            )
        except ServerFailed:
            raise
        except OSError:
            self._check(key, info)  # a change would be the cause
            raise
        if answer is None:
            raise FileChanged(self._changed(key))
        return answer

    def _check(self, key: str, then: Info) -> None:
        now = self.info(key)
        if self.protocol == "hf" and now and now != then:  # a mirror's headers may be its own
            now = self._ask(key, lambda system: self._look(system, key))
        if now is None and key in self.refusals:
            raise PermissionError(self.refusals[key]) from None
        if now is None:
            raise FileNotFoundError(f"{self.shown(key)} has gone since the dataset was built")
        versioned = not then.version.startswith(UNVERSIONED)
        if now.size != then.size or (versioned and now.version != then.version):
            sizes = f" (it had {then.size:,} bytes and has {now.size:,})"
            raise FileChanged(self._changed(key, sizes)) from None

    def _changed(self, key: str, how: str = "") -> str:
        return (
            f"{self.shown(key)} has changed since the dataset was built{how}. "
            "Build the dataset again."
        )

    def upload(self, path: str, key: str) -> None:
        """Make an object of a local file."""

        def send(system: AbstractFileSystem) -> None:
            if not self._is_object_store:  # which has no folders, and would make a bucket
                system.makedirs(key.rpartition("/")[0], exist_ok=True)
            system.put_file(path, key)

        self._ask(key, send, "written")

    def move(self, key: str, new_key: str) -> None:
        if self._is_object_store:  # whose mv would take a name for a pattern
            self._ask(new_key, lambda system: system.cp_file(key, new_key), "written")
            self.remove(key)
        else:
            self._ask(new_key, lambda system: system.mv(key, new_key), "written")

    def remove(self, key: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._ask(key, lambda system: system.rm_file(key), "removed")


def _final_kind(error: Exception) -> type[OSError] | None:
    """What to raise for an error that another attempt would only repeat."""
    cause = error.__cause__
    if isinstance(error, FileNotFoundError) and type(cause).__module__.startswith("aiohttp"):
        return _final_kind(cast(Exception, cause))  # fsspec calls any failure a missing file
    if isinstance(error, FileNotFoundError) and isinstance(cause, TimeoutError | ConnectionError):
        return None
    status = getattr(error, "status", None)
    if isinstance(status, int) and status >= 300 and not http_client.is_temporary(status):
        return _STATUS_ERRORS.get(status, OSError)
    if type(error).__name__ in _REFUSALS or http_client.is_refusal(error):
        return PermissionError
    return next((kind for kind in _FINAL if isinstance(error, kind)), None)


def _retry_after_s(error: Exception) -> float:
    asked = error.headers.get("Retry-After", "") if isinstance(error, StatusError) else ""
    return min(int(asked), _LONGEST_WAIT_S) if asked.isdecimal() else 0


def _info(details: Mapping[str, Any]) -> Info:
    if details["type"] == "directory":
        return FOLDER
    version = next((details[key] for key in _VERSION_KEYS if details.get(key)), None)
    if large_file := details.get("lfs"):  # the Hub's answers name these by their content
        version = large_file["sha256"]
    if isinstance(version, datetime):  # a listing may give the same time as a number
        version = version.timestamp()
    # With nothing to tell a change by, no later dataset may use the download.
    return Info(details["size"], str(version or UNVERSIONED + uuid.uuid4().hex).strip('"'))


def _secrets(options: Mapping[str, object]) -> Iterable[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif isinstance(value, str) and value and _SECRET_OPTION.search(str(name)):
            yield value
