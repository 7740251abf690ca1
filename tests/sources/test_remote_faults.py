"""Servers that fail, and processes that share the cache, race and die."""

import gc
import gzip
import io
import json
import os
import threading
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import eventually, workers_alive

import mploader as ml
from mploader.storage import object_store
from mploader.storage.remote import downloads

ROWS = [f"line {number}" for number in range(2000)]
BODY = "\n".join(ROWS).encode()


class Handler(BaseHTTPRequestHandler):
    """Each GET takes the next of the server's ``faults``."""

    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.answer(200, self.server.body, 0)

    def do_GET(self):
        server = self.server
        server.gets.append(self.client_address)
        fault = server.faults.pop(0) if server.faults else None
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        part = server.body[first : last + 1]
        if fault == "busy":
            self.answer(503, b"")
        elif fault == "no ranges":
            self.answer(200, server.body)
        elif fault == "cut":
            self.answer(206, part, len(part) // 2)
            self.close_connection = True
        else:
            if fault == "replaced":
                server.body, server.headers = server.body.upper(), {"ETag": "2"}
            self.answer(206, part[:-1] if fault == "short" else part)

    def answer(self, status, body, sent=None):
        self.send_response(status)
        for name, value in (self.server.headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[:sent])


@pytest.fixture(autouse=True)
def empty_cache_and_short_waits(default_settings, monkeypatch, tmp_path):
    monkeypatch.setenv("MPLOADER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(object_store, "FIRST_WAIT_S", 0.001)


@pytest.fixture(autouse=True)
def nothing_left_behind():
    """Connections stay open for the next request."""
    yield
    gc.collect()
    assert eventually(lambda: not workers_alive())


@pytest.fixture
def web():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.body, server.headers, server.faults, server.gets = BODY, {"ETag": "1"}, [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def downloaded(url):
    """Text that is not UTF-8 is fetched whole, when the dataset is built."""
    return ml.TextFileDataset(url, shuffle=False, encoding="latin-1")


def read(url):
    return [str(line) for (line,) in downloaded(url)]


def kept():
    return list(downloads().folder.glob("??/*"))


@pytest.mark.parametrize("faults", [["busy", "cut", "short"], ["no ranges"], [None, "cut"]])
def test_passing_faults_are_survived(web, faults, monkeypatch):
    monkeypatch.setattr(object_store, "RANGE_BYTES", 4096)
    web.faults = list(faults)
    assert read(f"{web.url}/a.txt") == ROWS
    assert not web.faults


@pytest.mark.parametrize("fault", ["busy", "cut"])
def test_retries_end_and_leave_nothing_and_tell_no_secret(web, fault):
    web.faults = [fault] * 100
    url = web.url.replace("//", "//me:hunter2@") + "/a.txt?sig=hunter3/hunter4"
    with pytest.raises(OSError, match=f"^{web.url}/a.txt could not be read in 8 att") as caught:
        read(url)
    assert "hunter" not in "".join(traceback.format_exception(caught.value))
    assert len(web.gets) == 8
    assert not kept()


def test_an_object_replaced_between_ranges_is_refused(web, monkeypatch):
    monkeypatch.setattr(object_store, "RANGE_BYTES", 4096)
    web.faults = ["replaced"]
    with pytest.raises(OSError, match="has changed"):
        read(f"{web.url}/a.txt")
    assert not kept()


def serve_parquet(web):
    pq.write_table(pa.table({"a": range(20_000), "b": range(20_000)}), out := io.BytesIO())
    web.body = out.getvalue()
    return ml.ParquetDataset(f"{web.url}/a.parquet", "a", shuffle=False).batch(20_000)


@pytest.mark.parametrize(
    ("faults", "headers", "gets"),
    [
        (["cut", None, "busy", "short"], {"ETag": "1"}, 5),
        (["no ranges"], {"ETag": "1"}, 1),
        ([], {}, 1),
    ],
)
def test_parquet_from_servers_that_fail_or_lack_ranges_or_versions(web, faults, headers, gets):
    web.faults, web.headers = list(faults), headers
    assert [a.tolist() for (a,) in serve_parquet(web)] == [list(range(20_000))]
    assert len(web.gets) == gets


def test_a_server_that_fails_does_not_make_parquet_rows_bad_samples(web):
    ml.config.set_error_samples_mode("skip")
    ml.config.set_error_samples_limit(1.0)
    dataset = serve_parquet(web)
    web.faults = ["busy"] * 100
    with pytest.raises(OSError, match=r"a\.parquet could not be read in 8 attempts"):
        list(dataset)


def test_an_object_without_a_version_is_fetched_for_each_dataset(web):
    web.headers = {}
    assert read(f"{web.url}/a.txt") == ROWS
    web.body = BODY.upper()
    assert read(f"{web.url}/a.txt") == [row.upper() for row in ROWS]


def test_urls_that_differ_in_their_query_are_different_objects(web):
    datasets = []
    for name in "ab":
        web.body = gzip.compress(name.encode())
        datasets.append(downloaded(f"{web.url}/get?name={name}"))
    assert [str(line) for dataset in datasets for (line,) in dataset] == ["a", "b"]


def test_an_evicted_file_is_fetched_again(web):
    dataset = ml.CSVDataset(f"{web.url}/a.txt", column_names=["line"], shuffle=False)
    (download,) = kept()
    assert not download.stat().st_mode & 0o077
    download.unlink()
    assert [str(line) for (line,) in dataset] == ROWS


def test_an_object_larger_than_the_cache_is_refused(web, monkeypatch):
    monkeypatch.setenv("MPLOADER_REMOTE_CACHE_GB", "1e-6")
    with pytest.warns(UserWarning, match="may hold"), pytest.raises(OSError, match="Raise MPL"):
        list(ml.CSVDataset(f"{web.url}/a.txt"))
    assert len(web.gets) <= 1  # for its first bytes


def test_forked_workers_make_their_own_connections(web, tmp_path):
    read(f"{web.url}/a.txt")
    listed = [json.dumps({"source": f"{web.url}/{number}.jpg"}) for number in range(40)]
    (tmp_path / "list").write_text("\n".join(listed))
    dataset = ml.ManifestDataset(tmp_path / "list", shuffle=False)
    batches = iter(dataset.map(lambda x: x, "image", num_parallel_workers=2).batch(4))
    first = next(batches)
    parents = {tuple(link.laddr) for link in psutil.Process().net_connections()}
    assert [images.tobytes() for images, _ in (first, *batches)] == [BODY * 4] * 10
    assert web.gets[0] in parents
    assert len([client for client in web.gets if client not in parents]) >= 20
    assert read(f"{web.url}/b.txt") == ROWS  # and the parent's still work


def fill(cache, name, size=4096):
    return cache.get(f"ab/{name}", lambda out: out.write(b"x" * size), size)


def test_eviction_takes_the_oldest_that_is_not_in_use(monkeypatch):
    monkeypatch.setenv("MPLOADER_REMOTE_CACHE_GB", str(10 * 4096 / 1e9))
    cache = downloads()
    held = fill(cache, "held")
    for number in range(30):
        fill(cache, f"n{number}")
        assert len(kept()) <= 10
    assert os.path.exists(held.path)
    assert cache.find("ab/n29", 4096)
    assert not cache.find("ab/n0", 4096)


def test_a_killed_download_leaves_no_lock_and_is_not_served(script):
    process = script("""
        import os, time
        from mploader.storage.remote import downloads

        def write(out):
            os.write(out.fileno(), b"half")
            print(flush=True)
            time.sleep(100)

        downloads().get("ab/entry", write, 8)
    """)
    process.stdout.readline()
    assert downloads().find("ab/entry", 8) is None
    threading.Timer(0.1, process.kill).start()
    assert os.pread(fill(downloads(), "entry", 8).descriptor, 100, 0) == b"x" * 8
    process.wait()


def test_processes_racing_in_a_small_cache_read_the_right_bytes(run_script):
    source = """
        import multiprocessing, os, random
        from mploader.storage.remote import downloads

        def race(seed):
            for number in random.Random(seed).choices(range(12), k=150):
                data = bytes([number + 1]) * 4096
                entry = downloads().get(f"ab/n{number}", lambda out: out.write(data), 4096)
                with open(entry.path, "rb") as file:
                    assert file.read() == data

        with multiprocessing.get_context("fork").Pool(4) as pool:
            pool.map(race, range(4))
    """
    run_script(source, env={"MPLOADER_REMOTE_CACHE_GB": str(6 * 4096 / 1e9)})
    assert 0 < len(kept()) <= 8
