"""Moto's S3 server on loopback, with a delay added to each request. It prints its address.

    python scripts/benchmarks/slow_s3.py MILLISECONDS

``GET /_counts`` gives, and resets, the number of GETs of objects, the bytes that they gave, and
the most that ran at once.
"""

import json
import logging
import sys
import threading
import time

from moto.server import create_backend_app
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response


def main() -> None:
    delay = float(sys.argv[1]) / 1000
    moto, lock = create_backend_app("s3"), threading.Lock()
    counts, running = {"gets": 0, "bytes": 0, "at_once": 0}, set()

    @Request.application
    def serve(request: Request) -> Response:
        with lock:
            if request.path == "/_counts":
                seen = json.dumps(counts)
                counts.update(gets=0, bytes=0, at_once=0)
                return Response(seen)
            if request.method == "GET" and not request.args:
                running.add(request)
                counts.update(gets=counts["gets"] + 1, at_once=max(counts["at_once"], len(running)))
        time.sleep(delay)
        with lock:
            response = Response.from_app(moto, request.environ, buffered=True)
            if request in running:
                running.remove(request)
                counts["bytes"] += len(response.get_data())
            return response

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, serve, threaded=True)
    print(f"http://127.0.0.1:{server.port}", flush=True)
    server.serve_forever()


if __name__ == "__main__":
    main()
