"""A web server for a folder, with ranges and versions. It counts what it gives, and can fail."""

import random
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        server, name = self.server, unquote(self.path[1:])
        path, status, headers, body = server.folder / name, 404, {}, b""
        if server.chance.random() < server.failing:
            status = 503
            server.failures += 1
        elif path.is_file():
            status, body = 200, path.read_bytes()
            headers["ETag"] = f'"{path.stat().st_mtime_ns}"'
            if wanted := self.headers["Range"]:
                first, last = map(int, wanted.removeprefix("bytes=").split("-"))
                headers["Content-Range"] = f"bytes {first}-{min(last, len(body) - 1)}/{len(body)}"
                status, body = 206, body[first : last + 1]
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            server.given.append((name, len(body)))
            server.watch()
            self.wfile.write(body)

    do_HEAD = do_GET


class ObjectServer(ThreadingHTTPServer):
    """``failing`` is the share of requests that get a 503, and ``watch`` is called at each GET."""

    request_queue_size = 256

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self.failing, self.failures, self.chance = 0.0, 0, random.Random(0)
        self.given, self.watch = [], lambda: None
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *details):
        self.shutdown()
        super().__exit__(*details)

    def taken(self):
        """The bytes that each file has given since the last call."""
        given, self.given, sizes = self.given, [], {}
        for name, size in given:
            sizes[name] = sizes.get(name, 0) + size
        return sizes
