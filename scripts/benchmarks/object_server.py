"""Serves a folder on loopback, as a web server and as enough of S3 to list and read it.

Each folder in it is a bucket. It counts what it gives, and can be slow or fail. Moto would take
more CPU time than the loaders that are measured.
"""

from __future__ import annotations

import random
import threading
import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape


def _version(path: Path) -> str:
    return f'"{path.stat().st_mtime_ns}"'


def _listing(bucket: Path, prefix: str, is_recursive: bool) -> bytes:
    folder, found = bucket / prefix.rpartition("/")[0], []
    for path in sorted(folder.glob("**/*" if is_recursive else "*")):
        if not (key := escape(str(path.relative_to(bucket)))).startswith(prefix):
            continue
        if path.is_file():
            found.append(
                f"<Contents><Key>{key}</Key><Size>{path.stat().st_size}</Size><ETag>{_version(path)}"
                "</ETag><LastModified>2020-01-01T00:00:00Z</LastModified></Contents>"
            )
        elif not is_recursive:
            found.append(f"<CommonPrefixes><Prefix>{key}/</Prefix></CommonPrefixes>")
    count = f"<KeyCount>{len(found)}</KeyCount>"
    return f"<ListBucketResult>{count}{''.join(found)}</ListBucketResult>".encode()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: ObjectServer

    def log_message(self, *_: object) -> None:
        pass

    def do_GET(self) -> None:
        server, url = self.server, urlsplit(self.path)
        query, name = parse_qs(url.query), unquote(url.path[1:])
        path = server.folder / name
        time.sleep(server.delay_s)
        if server.chance.random() < server.failing:
            server.failures += 1
            self._answer(503)
        elif "list-type" in query:
            self._answer(
                200, _listing(path, query.get("prefix", [""])[0], "delimiter" not in query)
            )
        elif path.is_file() and ".." not in name:
            self._send_file(name, path)
        else:
            self._answer(404)

    do_HEAD = do_GET

    def _answer(self, status: int, body: bytes = b"") -> None:
        self._start(status, {"Content-Length": len(body)})
        self.wfile.write(body * (self.command == "GET"))

    def _start(self, status: int, headers: dict[str, object]) -> None:
        self.send_response(status)
        for key, value in headers.items():
            self.send_header(key, str(value))
        self.end_headers()

    def _send_file(self, name: str, path: Path) -> None:
        start, stop = 0, (size := path.stat().st_size)
        headers: dict[str, object] = {"ETag": _version(path), "Accept-Ranges": "bytes"}
        headers["Last-Modified"] = "Wed, 01 Jan 2020 00:00:00 GMT"
        if wanted := self.headers["Range"]:
            first, last = wanted.removeprefix("bytes=").split("-")
            start, stop = int(first), min(int(last or size) + 1, size)
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        if self.command == "GET":
            self.server.given.append((name, stop - start))
            self.server.watch()
        self._start(206 if wanted else 200, headers | {"Content-Length": stop - start})
        if self.command == "GET" and stop > start:
            with path.open("rb") as file:
                self.connection.sendfile(file, start, stop - start)


class ObjectServer(ThreadingHTTPServer):
    """``failing`` is the share of requests that get a 503, and ``watch`` is called at each GET."""

    request_queue_size = 512

    def __init__(self, folder: Path, delay_s: float = 0) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self.delay_s, self.failing, self.failures, self.chance = delay_s, 0.0, 0, random.Random(0)
        self.given: list[tuple[str, int]] = []
        self.watch: Callable[[], object] = lambda: None
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def handle_error(self, *_: object) -> None:
        """A client that ends drops its connections."""

    def taken(self) -> dict[str, int]:
        """The bytes that each file has given since the last call."""
        given, self.given, sizes = self.given, [], dict[str, int]()
        for name, size in given:
            sizes[name] = sizes.get(name, 0) + size
        return sizes
