"""How the time and memory of opening a file and reading it once grow at ten times its size.

Each reading is in a new process with an empty cache. Memory is what Python and NumPy allocate.
"""

from __future__ import annotations

import argparse
import io
import json
import multiprocessing
import os
import tarfile
import tempfile
import time
import tracemalloc
from collections.abc import Iterator
from pathlib import Path

from timing import table
from xopen import xopen

import mploader as ml

KINDS = ("jsonl.gz", "jsonl.zst", "jsonl.xz", "jsonl.bz2", "json", "tsv", "tar.gz")


def write(path: Path, rows: int) -> None:
    texts = [f'"{os.urandom(24).hex()} ' + "some more words " * 8 for _ in range(rows)]
    with xopen(path, "wb", compresslevel=1, threads=0) as file:
        if path.suffix == ".json":
            file.write(json.dumps([{"text": text} for text in texts], indent=2).encode())
        elif path.suffix == ".tsv":
            file.write("".join(f"{text}\t1\n" for text in ["text", *texts]).encode())
        elif ".tar" in path.name:
            with tarfile.open(fileobj=file, mode="w|") as archive:
                for number, text in enumerate(texts[: rows // 5]):
                    member = tarfile.TarInfo(f"{number}.txt")
                    member.size = len(text)
                    archive.addfile(member, io.BytesIO(text.encode()))
        else:
            file.write("".join(json.dumps({"text": text}) + "\n" for text in texts).encode())


def read(path: Path) -> float:
    with tempfile.TemporaryDirectory() as cache:
        os.environ["MPLOADER_CACHE"], began = cache, time.process_time()
        rows: ml.Dataset
        if path.suffix == ".tsv":
            rows = ml.CSVDataset(path, "\t", num_parallel_workers=0)
        elif ".tar" in path.name:
            rows = ml.WebDataset(path, num_parallel_workers=0)
        else:
            rows = ml.JsonlDataset(path, num_parallel_workers=0)
        for _ in rows.batch(256):
            pass
        return time.process_time() - began


def costs(paths: list[Path]) -> list[tuple[float, int]]:
    """The CPU seconds and the peak bytes for each file."""
    read(paths[0])  # to load the kernels
    found = []
    for path in paths:
        seconds = read(path)
        tracemalloc.start()
        read(path)
        found.append((seconds, tracemalloc.get_traced_memory()[1]))
        tracemalloc.stop()
    return found


def results(rows: int, folder: Path) -> Iterator[list[str]]:
    for kind in KINDS:
        paths = [folder / f"{times}.{kind}" for times in (1, 10)]
        for path, times in zip(paths, (1, 10), strict=True):
            write(path, rows * times)
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            (seconds, size), (more_seconds, more_size) = pool.apply(costs, [paths])
        growth = f"{more_seconds / seconds:.1f}x", f"{more_size / size:.1f}x"
        yield [kind, f"{more_seconds:.2f}", f"{more_size / 2**20:.0f}", *growth]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=15_000, help="in the smaller file")
    with tempfile.TemporaryDirectory() as scratch:
        header = "File", "CPU seconds at 10x", "MiB at 10x", "Growth in time", "Growth in memory"
        table(header, results(parser.parse_args().rows, Path(scratch)))
