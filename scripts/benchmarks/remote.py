"""Reading S3 with 20 ms added to each request and an empty cache, against one object at a time.

    python scripts/benchmarks/remote.py [--objects N] [--runs N]

The server is moto's, on this machine, so it competes for the cores. Our time is that of a whole
first epoch, with building the dataset and starting its workers.
"""

from __future__ import annotations

import argparse
import os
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

OBJECT_BYTES, BATCH = 100_000, 64
SERIAL_OBJECTS = 48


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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--objects", type=int, default=2048)
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", no_proxy="127.0.0.1")
    command = [sys.executable, str(Path(__file__).with_name("slow_s3.py")), "20"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            if not (endpoint := server.stdout.readline().strip()):
                sys.exit("the S3 server did not start")
            row = measure(endpoint, arguments.objects, arguments.runs)
        finally:
            server.kill()
    table(["Case", "mploader (objects/s)", "One at a time (objects/s)", "Ratio"], [row])
