"""Single HTTP requests for an object's size or a range of its bytes, over kept connections.

It blocks the calling thread and has none of its own, so it works in a forked child.
"""

from __future__ import annotations

import functools
import os
import re
import ssl
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import urljoin, urlsplit

if TYPE_CHECKING:
    from urllib3 import BaseHTTPResponse, PoolManager

CONNECT_TIMEOUT_S = 10.0
READ_TIMEOUT_S = 30.0  # of silence, however long the whole answer takes
_KEPT_CONNECTIONS = 128
_MOST_REDIRECTS = 10
_VERSION_HEADERS = "ETag", "Content-MD5", "Digest", "Last-Modified"
_CONTENT_RANGE = re.compile(r"bytes (?:(\d+)-\d+|\*)/(?:(\d+)|\*)")


class Request(NamedTuple):
    url: str
    headers: Mapping[str, str]


class Answer(NamedTuple):
    """Some bytes, and the size and version of their whole object if the server gave them."""

    data: bytes
    size: int | None = None
    version: str | None = None


class StatusError(OSError):
    """The server answered, but not with the object."""

    def __init__(self, response: BaseHTTPResponse) -> None:
        super().__init__(f"HTTP {response.status} {response.reason or ''}".strip())
        self.status, self.headers = response.status, response.headers


def is_temporary(status: int) -> bool:
    """Whether the same request may well succeed later."""
    return status in (408, 425, 429) or (status >= 500 and status not in (501, 505))


def is_refusal(error: Exception) -> bool:
    """Whether the server said no for good, or has a certificate that this system does not trust."""
    if isinstance(error, StatusError):
        return not is_temporary(error.status)
    return any(isinstance(cause, ssl.SSLCertVerificationError) for cause in error.args)


def head(request: Request) -> Answer:
    """The object's size and version."""
    return _answer(*_send("HEAD", request))


def head_or_get(request: Request) -> Answer:
    """The same from any web server: some refuse HEAD, as a URL that is signed for GET does."""
    try:
        if (answer := head(request)).size is not None:
            return answer
    except StatusError as error:
        if is_temporary(error.status):
            raise
    try:
        response, version = _send("GET", _ranged(request, 0, 1))
    except StatusError as error:
        if error.status != 416:
            raise
        return Answer(b"", 0, _version(error.headers))
    response.close()  # unread, since it may be the whole object
    return _answer(response, version)


def get(request: Request, start: int, stop: int) -> Answer:
    """The bytes from ``start`` up to ``stop``, or all if the server knows nothing of ranges."""
    response, version = _send("GET", _ranged(request, start, stop))
    data = response.read(decode_content=False)
    given = _CONTENT_RANGE.match(response.headers.get("Content-Range", ""))
    if response.status == 206 and given and given[1] and int(given[1]) != start:
        raise OSError(f"the server gave {given[0]} when asked for those from {start}")
    return _answer(response, version, data)


def _ranged(request: Request, start: int, stop: int) -> Request:
    return Request(request.url, {**request.headers, "Range": f"bytes={start}-{stop - 1}"})


def _answer(response: BaseHTTPResponse, version: str | None, data: bytes = b"") -> Answer:
    if response.status == 206:
        given = _CONTENT_RANGE.match(response.headers.get("Content-Range", ""))
        size = given[2] if given else None
    else:
        size = response.headers.get("Content-Length")
    return Answer(data, int(size) if size else None, version or _version(response.headers))


def _version(headers: Mapping[str, str]) -> str | None:
    return next((headers[name].strip('"') for name in _VERSION_HEADERS if headers.get(name)), None)


def _send(method: str, request: Request) -> tuple[BaseHTTPResponse, str | None]:
    """A successful response with its body unread, and the version if a redirect gave that."""
    from urllib3 import Timeout

    # Sizes and ranges count the bytes as they are sent, so those must be the stored ones.
    url, headers, version = request.url, {**request.headers, "Accept-Encoding": "identity"}, ""
    for _ in range(_MOST_REDIRECTS):
        response = _pools(os.getpid(), url.startswith("https:")).urlopen(
            method,
            url,
            redirect=False,
            timeout=Timeout(connect=CONNECT_TIMEOUT_S, read=READ_TIMEOUT_S),
            headers=headers,
            preload_content=False,
            decode_content=False,
        )
        # The Hugging Face Hub names a large file's version as it points to another server.
        version = version or response.headers.get("X-Linked-Etag", "").strip('"')
        is_success = response.status in (200, 203, 206)
        if method == "HEAD" or not is_success:
            response.drain_conn()
        if is_success:
            return response, version
        if not (location := response.get_redirect_location()):
            break
        before, url = urlsplit(url), urljoin(url, location)
        if urlsplit(url)[:2] != before[:2]:
            private = "authorization", "cookie"
            headers = {name: text for name, text in headers.items() if name.lower() not in private}
    raise StatusError(response)


@functools.cache  # a child keeps its parent's too, unused
def _pools(pid: int, is_secure: bool) -> PoolManager:
    import urllib3

    return urllib3.PoolManager(
        maxsize=_KEPT_CONNECTIONS,
        retries=False,
        # Each connection would otherwise load the certificates again.
        ssl_context=ssl.create_default_context() if is_secure else None,
    )
