"""Requests to S3, web, Hub and FTP servers on loopback, some of which fail."""

import copy
import gc
import gzip
import hashlib
import io
import json
import os
import random
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from conftest import eventually, workers_alive

import mploader as ml
from mploader import transforms
from mploader.storage import http_client, object_store
from mploader.storage.direct_requests import request_for
from mploader.storage.remote import RemotePath


class Handler(BaseHTTPRequestHandler):
    """Serves ``objects`` as a web server, as S3 and as the Hub. ``fault`` says how each fails."""

    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        self.fault = server.fault(self)
        server.requests.append(copy.copy(self))  # a connection has one handler
        name, query = unquote(url.path), parse_qs(url.query)
        if isinstance(self.fault, tuple):
            self.answer(self.fault[0], b"", self.fault[1])
        elif self.fault in ("dropped", "silent"):
            time.sleep(0.4 * (self.fault == "silent"))
            self.close_connection = True
        elif "list-type" in query:
            self.answer(200, self.bucket_listing(query.get("prefix", [""])[0]))
        elif name.startswith("/api/"):
            self.answer(200, self.hub_listing() if "/tree/" in name else b'{"id": "me/notes"}')
        elif (body := server.objects.get(re.sub("^/bucket/|.*/resolve/main/", "", name))) is None:
            self.answer(404, b"")
        else:
            self.send_object(body)

    do_HEAD = do_GET

    def send_object(self, body):
        headers = {"ETag": f'"{version(body)}"'}
        if self.server.compresses and "gzip" in self.headers.get("Accept-Encoding", ""):
            body, headers["Content-Encoding"] = gzip.compress(body), "gzip"
        if "Range" not in self.headers:
            return self.answer(200, body, headers)
        first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        headers["Content-Range"] = f"bytes {first}-{min(last, len(body) - 1)}/{len(body)}"
        return self.answer(206, body[first : last + 1], headers)

    def bucket_listing(self, prefix):
        found = set()
        for name, body in self.server.objects.items():
            if name.startswith(prefix):
                folder, slash, _ = name.removeprefix(prefix).partition("/")
                found.add(
                    f"<CommonPrefixes><Prefix>{prefix}{folder}/</Prefix></CommonPrefixes>"
                    if slash
                    else f"<Contents><Key>{escape(name)}</Key><Size>{len(body)}</Size>"
                    f'<ETag>"{version(body)}"</ETag></Contents>'
                )
        return f"<ListBucketResult>{''.join(sorted(found))}</ListBucketResult>".encode()

    def hub_listing(self):
        files = self.server.objects.items()
        listed = [{"type": "file", "path": n, "size": len(b), "oid": version(b)} for n, b in files]
        return json.dumps(listed).encode()

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in ((headers or {}) | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.close_connection = self.fault == "cut"
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if self.fault == "cut" else body)


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *_):
        """A client may hang up."""


def version(body):
    return hashlib.md5(body).hexdigest()


@pytest.fixture(autouse=True)
def nothing_left_behind():
    """Connections stay open for the next request."""
    yield
    gc.collect()
    assert eventually(lambda: not workers_alive())


@pytest.fixture(autouse=True)
def empty_cache_and_short_waits(default_settings, monkeypatch, tmp_path):
    monkeypatch.setenv("MPLOADER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(object_store, "FIRST_WAIT_S", 0.0002)


@pytest.fixture
def server(monkeypatch):
    with Server(("127.0.0.1", 0), Handler) as server:
        server.objects, server.requests, server.compresses = {}, [], False
        server.url, server.fault = f"http://127.0.0.1:{server.server_port}", lambda request: None
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        options = {"endpoint_url": server.url, "key": "me", "secret": "hunter2"}
        monkeypatch.setitem(fsspec.config.conf, "s3", options)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def in_turn(*faults):
    waiting = list(faults)
    return lambda request: waiting.pop(0) if waiting else None


def lines(url):
    return [str(line) for (line,) in ml.TextFileDataset(url, shuffle=False)]


BUSY = 503, {}


def test_the_batches_are_the_same_when_one_request_in_twenty_fails(server, tmp_path, monkeypatch):
    for n in range(100):
        server.objects[f"images/{n % 10}/{n}.jpg"] = b"%03d" % n
    for n in range(20):
        pq.write_table(pa.table({"n": range(n * 9, n * 9 + 9)}), out := io.BytesIO())
        server.objects[f"tables/{n:02}.parquet"] = out.getvalue()
    ml.config.set_error_samples_mode("skip")
    ml.config.set_executor("processes")

    def batches(cache):
        monkeypatch.setenv("MPLOADER_CACHE", str(tmp_path / cache))
        ml.config.set_seed(1)
        datasets = (
            ml.ImageFolderDataset("s3://bucket/images", num_parallel_workers=2),
            ml.ParquetDataset("s3://bucket/tables", num_parallel_workers=2),
            ml.ParquetDataset([f"{server.url}/bucket/tables/{n:02}.parquet" for n in range(20)]),
        )
        return [[c.tolist() for c in batch] for rows in datasets for batch in rows.batch(10)]

    expected, draw = batches("first"), random.Random(0)
    server.requests.clear()
    faults = BUSY, (500, {}), (429, {}), "dropped", "cut"
    server.fault = lambda request: draw.choice(faults) if draw.random() < 0.05 else None
    assert batches("second") == expected
    assert len(expected) == 10 + 2 * 18
    assert sum(bool(request.fault) for request in server.requests) > 3


@pytest.mark.parametrize("web_options", [{}, {"ssl": False}])  # the second is left to fsspec
@pytest.mark.parametrize("fault", [BUSY, "dropped"])
def test_a_failing_server_is_not_a_missing_file(server, monkeypatch, fault, web_options):
    monkeypatch.setitem(fsspec.config.conf, "http", web_options)
    server.objects["a.txt"] = b"one\n"
    server.fault = in_turn(*[fault] * 5)
    assert lines(f"{server.url}/bucket/a.txt") == ["one"]
    server.fault = lambda request: fault
    with pytest.raises(OSError, match=r"a\.txt could not be read in 8 attempts"):
        lines(f"{server.url}/bucket/a.txt")
    server.fault = in_turn()
    with pytest.raises(FileNotFoundError):
        lines(f"{server.url}/bucket/b.txt")


def test_a_listing_that_fails_is_asked_for_again(server):
    server.objects |= {"notes/a.txt": b"one\n", "notes/b.txt": b"two\n"}
    failures = in_turn(BUSY, "dropped", "cut", (500, {}))
    server.fault = lambda request: failures(request) if "notes%2F&" in request.path else None
    assert lines("s3://bucket/notes/*.txt") == ["one", "two"]
    assert failures(None) is None


def test_a_silent_server_is_asked_again(server, monkeypatch):
    monkeypatch.setattr(http_client, "READ_TIMEOUT_S", 0.1)
    server.objects["a"], server.fault = b"one", in_turn("silent", None, "silent")
    assert RemotePath.of("s3://bucket/a").read_bytes() == b"one"
    assert len(server.requests) >= 4


@pytest.mark.parametrize("by_name", [False, True])
def test_a_failing_server_makes_no_bad_samples_of_images(server, by_name):
    ml.config.set_error_samples_mode("skip")
    ml.config.set_error_samples_limit(1.0)
    ml.config.set_executor("inline")
    server.objects |= {"images/cat/1.jpg": b"1", "images/cat/2.jpg": b"2"}
    rows = ml.ImageFolderDataset("s3://bucket/images")
    if by_name:
        names = ml.NumpySlicesDataset({"data": list(server.objects)})
        rows = names.map(transforms.ReadFile("s3://bucket"), "data")
    server.fault = lambda request: BUSY if "2.jpg" in request.path else None
    with pytest.raises(OSError, match=r"2\.jpg could not be read in 8 attempts"):
        list(rows)


def test_a_refusal_is_not_retried_and_is_called_one(server):
    server.fault = lambda request: (403, {})
    with pytest.raises(PermissionError, match=r"a\.txt could not be read \(.*403 Forbidden"):
        lines(f"{server.url}/a.txt")
    assert len(server.requests) < object_store.ATTEMPTS


@pytest.mark.parametrize("web_options", [{}, {"ssl": False}])
def test_ranges_from_a_server_that_would_compress(server, monkeypatch, web_options):
    monkeypatch.setitem(fsspec.config.conf, "http", web_options)
    server.objects["a"], server.compresses = b"0123456789" * 100, True
    path = RemotePath.of(f"{server.url}/bucket/a")
    assert path.read_ranges([(1, 4), (995, 1000)]) == [b"123", b"56789"]


def test_a_login_is_sent_and_does_not_follow_a_redirect_to_another_server(server):
    server.objects["a"] = b"one"
    elsewhere = {"Location": f"http://localhost:{server.server_port}/bucket/a"}
    server.fault = lambda request: (302, elsewhere) if request.path == "/moved" else None
    assert RemotePath.of(server.url.replace("//", "//me:pw@") + "/moved").read_bytes() == b"one"
    logins = {(request.path, request.headers["Authorization"]) for request in server.requests}
    assert logins == {("/moved", "Basic bWU6cHc="), ("/bucket/a", None)}


def signed_region(request):
    """The region that a request is rightly signed for, going by what arrived."""
    given = re.search(
        r"\d/([^/]+)/s3.*Headers=(.*), Signature=(.*)", request.headers["Authorization"]
    )
    headers = {name: request.headers[name] for name in given[2].split(";")}
    again = AWSRequest(request.command, request.server.url + request.path, headers)
    again.context["timestamp"] = headers["x-amz-date"]
    signer = S3SigV4Auth(Credentials("me", "hunter2"), "s3", given[1])
    text = signer.string_to_sign(again, signer.canonical_request(again))
    return given[1] if signer.signature(text, again) == given[3] else None


def test_s3_is_read_in_one_signed_request_in_the_buckets_region(server):
    moved = 400, {"x-amz-bucket-region": "eu-west-1"}
    server.fault = lambda request: None if signed_region(request) == "eu-west-1" else moved
    server.objects[name := "a b/é+#?w=3&x.png"] = b"0123456789"
    path = RemotePath.of(f"s3://bucket/{name}")
    assert path.read_ranges([(2, 5)]) == [b"234"]
    assert [request.command for request in server.requests] == ["HEAD", "HEAD", "GET"]
    assert str(path) == f"s3://bucket/{name}"


def test_a_bucket_on_aws_is_addressed_in_its_region(monkeypatch):
    """Nothing is sent."""
    monkeypatch.setenv("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "true")
    monkeypatch.setenv("no_proxy", "*")
    options = {"key": "me", "secret": "hunter2", "client_kwargs": {"region_name": "af-south-1"}}
    request = request_for("s3", options, "GET", "photos/a b")
    assert request.url == "https://photos.s3.af-south-1.amazonaws.com/a%20b"


def test_a_bucket_that_answers_only_s3fs_is_left_to_it(server):
    server.objects["a"] = b"0123456789"
    server.fault = lambda r: None if "botocore" in r.headers.get("User-Agent", "") else (403, {})
    path = RemotePath.of("s3://bucket/a")
    assert path.read_ranges([(2, 5)]) == [b"234"]
    server.requests.clear()
    assert path.read_ranges([(5, 7)]) == [b"56"]
    assert not any(request.fault for request in server.requests)


def test_a_question_mark_is_part_of_a_name(tmp_path):
    names = [f"/{tmp_path.name}/cat/{name}" for name in ("a.png", "photo?w=3.png", "b#1.png")]
    fsspec.filesystem("memory").pipe(dict.fromkeys(names, b"x"))
    assert len(list(ml.ImageFolderDataset(f"memory://{tmp_path.name}"))) == 3


def test_a_dataset_built_after_a_commit_to_the_hub_holds_the_new_file(server, monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setitem(fsspec.config.conf, "hf", {"endpoint": server.url, "token": False})
    server.objects |= {"a.txt": b"first\n", "b.txt": b"old\n"}
    assert lines("hf://datasets/me/notes/*.txt") == ["first", "old"]
    stale = RemotePath.of("hf://datasets/me/notes/b.txt")
    stale.info()
    server.objects |= {"b.txt": b"new\n", "c.txt": b"added\n"}
    assert lines("hf://datasets/me/notes/*.txt") == ["first", "new", "added"]
    assert lines("hf://datasets/me/notes/b.txt") == ["new"]
    with pytest.raises(OSError, match=r"b\.txt has changed"):
        stale.store.read_ranges(stale.key, stale.info(), [(0, 2)])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:write permissions")
def test_ftp_is_listed_read_and_written_though_it_is_busy_at_times(tmp_path):
    from pyftpdlib import authorizers, handlers, ioloop, servers

    busy = {"MLSD": [False, True, True], "RETR": [True] * 3, "STOR": [True]}

    class Handler(handlers.FTPHandler):
        authorizer = authorizers.DummyAuthorizer()

        def process_command(self, command, *arguments, **options):
            if busy.get(command) and busy[command].pop():
                self.respond("425 Try again later.")
            else:
                super().process_command(command, *arguments, **options)

    (tmp_path / "notes").mkdir()
    for n in range(10):
        (tmp_path / f"notes/{n}.txt").write_text(f"line {n}\n")
    (tmp_path / "large").write_bytes(large := os.urandom(8 << 20))
    Handler.authorizer.add_user("me", "pw", str(tmp_path), "elrdfmw")
    ftp, stopped = servers.FTPServer(("127.0.0.1", 0), Handler, ioloop.IOLoop()), threading.Event()

    def serve():
        while not stopped.is_set():
            ftp.ioloop.loop(0.01, blocking=False)
        ftp.close_all()

    (thread := threading.Thread(target=serve)).start()
    try:
        url = f"ftp://me:pw@127.0.0.1:{ftp.address[1]}"
        assert lines(f"{url}/notes/?.txt") == [f"line {n}" for n in range(10)]
        parts = [(start, start + 9) for start in range(0, len(large), 1 << 20)]
        assert RemotePath.of(f"{url}/large").read_ranges(parts) == [large[a:b] for a, b in parts]
        for count in (2, 3):
            rows = ml.NumpySlicesDataset({"n": range(count)})
            rows.save(f"{url}/new/a.parquet", overwrite=True)
        assert pq.read_table(tmp_path / "new").num_rows == 3
        assert os.listdir(tmp_path / "new") == ["a.parquet"]
        assert not any(busy.values())
    finally:
        stopped.set()
        thread.join()
