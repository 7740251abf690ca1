"""Reading S3 with 20 ms added to each request and an empty cache, against one object at a time.

    python scripts/benchmarks/remote.py [--objects N] [--runs N]

The server is moto's, on this machine, so it competes for the cores. Our time is that of a whole
first epoch, with building the dataset and starting its workers.

A second table gives the CPU time that the client spends on ranges, beside s3fs and, if it is
installed, obstore. It also says whether each can still read in a forked child.
"""

from __future__ import annotations

import argparse
import importlib.util
import multiprocessing
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import fsspec
import numpy as np
from timing import Rate, ratio, table

import mploader as ml
from mploader.storage.object_store import RANGES_AT_ONCE, concurrently
from mploader.storage.remote import RemotePath

OBJECT_BYTES, BATCH = 100_000, 64
SERIAL_OBJECTS = 48
SMALL_RANGES, LARGE_RANGES = (400, 10_000), (48, 4 << 20)  # how many, and their bytes
FORKED_TIMEOUT_S = 5
Read = Callable[[int], object]  # fetches so many of an object's first bytes


def timed(read: Callable[[], int], runs: int) -> Rate:
    rates = []
    for _ in range(runs):
        with tempfile.TemporaryDirectory() as cache:
            os.environ["MPLOADER_CACHE"] = cache
            began = time.perf_counter()
            rates.append(read() / (time.perf_counter() - began))
    median = statistics.median(rates)
    return Rate(median, (max(rates) - min(rates)) / median)


def measure(endpoint: str, objects: int, runs: int) -> list[object]:
    fsspec.config.conf["s3"] = {"endpoint_url": endpoint, "key": "dummy", "secret": "dummy"}
    s3, rng = fsspec.filesystem("s3"), np.random.default_rng(0)
    s3.mkdir("bench")
    names = [f"bench/images/{n % 8}/{n}.jpg" for n in range(objects)]
    s3.pipe({name: rng.bytes(OBJECT_BYTES) for name in names}, batch_size=16)

    def one_at_a_time() -> int:
        # With a range, s3fs makes one request for an object; without, it asks for the size first.
        return len(
            [s3.cat_file(name, start=0, end=OBJECT_BYTES) for name in names[:SERIAL_OBJECTS]]
        )

    def ours() -> int:
        return sum(
            len(labels) for _, labels in ml.ImageFolderDataset("s3://bench/images").batch(BATCH)
        )

    timed(lambda: len(ml.ImageFolderDataset("s3://bench/images").output_shapes()), 1)  # imports
    loader, serial = timed(ours, runs), timed(one_at_a_time, runs)
    return [f"ImageFolder, {objects:,} objects of 100 kB", loader, serial, ratio(loader, serial)]


def clients(endpoint: str, key: str) -> dict[str, Callable[[], Read]]:
    """For each client, a function that opens it in this process."""

    def ours() -> Read:
        info = (path := RemotePath.of(f"s3://bench/{key}")).file_info()
        return lambda size: path.store.read_ranges(path.key, info, [(0, size)])

    def s3fs() -> Read:
        s3 = fsspec.filesystem("s3", skip_instance_cache=True)
        return lambda size: s3.cat_file(f"bench/{key}", start=0, end=size)

    def obstore() -> Read:
        from obstore.store import S3Store

        login = {"access_key_id": "dummy", "secret_access_key": "dummy"}
        store = S3Store("bench", endpoint=endpoint, client_options={"allow_http": True}, **login)
        return lambda size: store.get_range(key, start=0, end=size)

    optional = {"obstore": obstore} if importlib.util.find_spec("obstore") else {}
    return {"mploader": ours, "s3fs": s3fs} | optional


def cpu_s(read: Read, count: int, size: int) -> float:
    began = time.process_time()
    concurrently(lambda _: bool(read(size)), range(count), RANGES_AT_ONCE)
    return (time.process_time() - began) / count


def works_when_forked(connect: Callable[[], Read]) -> bool:
    """Whether a child can read after its parent has. That parent may crash, so it is not us."""

    def read_and_fork(forks: int) -> None:
        signal.alarm(FORKED_TIMEOUT_S * (1 + forks))
        connect()(1)
        sys.exit(forks and in_child(forks - 1))

    def in_child(forks: int) -> int | None:
        child = multiprocessing.get_context("fork").Process(target=read_and_fork, args=[forks])
        child.start()
        child.join()
        return child.exitcode

    return in_child(1) == 0


def compare_clients(endpoint: str) -> list[list[object]]:
    fsspec.filesystem("s3").pipe("bench/large", np.random.default_rng(0).bytes(LARGE_RANGES[1] + 1))
    rows, ours = [], None
    for name, connect in clients(endpoint, "large").items():
        is_safe = works_when_forked(connect)
        (read := connect())(1)
        costs = cpu_s(read, *SMALL_RANGES) * 1e3, cpu_s(read, *LARGE_RANGES) * 1e9 / LARGE_RANGES[1]
        ours = ours or costs
        shown = [f"{cost:.2f} ({cost / our:.1f}x)" for cost, our in zip(costs, ours, strict=True)]
        rows.append([name, *shown, "yes" if is_safe else "no"])
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--objects", type=int, default=1024)
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", no_proxy="127.0.0.1")
    command = [sys.executable, str(Path(__file__).with_name("slow_s3.py")), "20"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            if not (endpoint := server.stdout.readline().strip()):
                sys.exit("the S3 server did not start")
            row = measure(endpoint, arguments.objects, arguments.runs)
            compared = compare_clients(endpoint)
        finally:
            server.kill()
    table(["Case", "mploader (objects/s)", "One at a time (objects/s)", "Ratio"], [row])
    print()
    table(["Client", "CPU ms for 10 kB", "CPU s for 1 GB", "Works when forked"], compared)
