"""Reading S3 with 20 ms added to each request and an empty cache, against one object at a time.

    python scripts/benchmarks/remote.py [moto] [replay] [--runs N]

The server is moto's, on this machine, so it competes for the cores. In the "replay" case it
repeats its first answers, which costs it less. Our time includes listing and starting workers.
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import fsspec
import numpy as np
from timing import Rate, ratio, table

import mploader as ml

OBJECTS, OBJECT_BYTES, BATCH = 768, 100_000, 64
SERIAL_OBJECTS = 48


def timed(read: Callable[[], int], runs: int) -> Rate:
    rates = []
    for _ in range(runs + 1):
        with tempfile.TemporaryDirectory() as cache:
            os.environ["MPLOADER_CACHE"] = cache
            began = time.perf_counter()
            rates.append(read() / (time.perf_counter() - began))
    median = statistics.median(rates := rates[1:])
    return Rate(median, (max(rates) - min(rates)) / median)


def measure(case: str, endpoint: str, runs: int) -> list[object]:
    fsspec.config.conf["s3"] = {"endpoint_url": endpoint, "key": "dummy", "secret": "dummy"}
    s3, rng = fsspec.filesystem("s3"), np.random.default_rng(0)
    s3.mkdir("bench")
    names = [f"bench/images/{n % 8}/{n}.jpg" for n in range(OBJECTS)]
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

    loader, serial = timed(ours, runs), timed(one_at_a_time, runs)
    return [f"ImageFolder, 100 kB objects ({case})", loader, serial, ratio(loader, serial)]


def rows(cases: list[str], runs: int) -> Iterator[list[object]]:
    for case in cases:
        command = [sys.executable, str(Path(__file__).with_name("slow_s3.py")), "20", case]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                yield measure(case, server.stdout.readline().strip(), runs)
            finally:
                server.kill()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["moto", "replay"])
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - {"moto", "replay"}:
        parser.error(f"there is no case {unknown.pop()}")
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", no_proxy="127.0.0.1")
    header = ["Case", "mploader (objects/s)", "One at a time (objects/s)", "Ratio"]
    table(header, rows(arguments.cases, arguments.runs))
