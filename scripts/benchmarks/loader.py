"""mploader.DataLoader beside torch's, with the same user code and the same arguments."""

from __future__ import annotations

import argparse
import multiprocessing
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from timing import rate, ratio, table
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data

import mploader
from mploader.packed import PackedList

LOADERS = (mploader.DataLoader, data.DataLoader)
Row = tuple[str, object, object, str]


class Arrays:
    """A new array and a label for each index."""

    def __init__(self, length: int, shape: tuple[int, ...]) -> None:
        self.length, self.shape = length, shape

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        return np.full(self.shape, index, np.float32), index % 10


class Costly(Arrays):
    def __getitem__(self, index: int) -> Any:
        until = time.thread_time() + 0.001
        while time.thread_time() < until:
            pass
        return super().__getitem__(index)


def pad(samples: list[list[int]]) -> dict[str, torch.Tensor]:
    ids = pad_sequence([torch.tensor(tokens) for tokens in samples], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.clone()}


def tokens() -> list[list[int]]:
    rng = np.random.default_rng(0)
    return [rng.integers(1, 30_000, size).tolist() for size in rng.integers(16, 256, 16_000)]


def in_memory() -> data.TensorDataset:
    return data.TensorDataset(torch.rand(1_000_000, 32), torch.arange(1_000_000))


def paths(pack: bool = False) -> Any:
    names = (f"/data/train/{index:09d}.jpeg" for index in range(1_000_000))
    return PackedList(names) if pack else list(names)


# For each workload: its dataset, the loader's arguments, and the worker counts.
WORKLOADS: dict[str, tuple[Callable[[], Any], dict[str, Any], tuple[int, ...]]] = {
    "small": (lambda: Arrays(50_000, (128,)), {"batch_size": 256}, (0, 2)),
    "large": (lambda: Arrays(2048, (3, 224, 224)), {"batch_size": 64}, (0, 2)),
    "tensors": (in_memory, {"batch_size": 1024}, (0,)),
    "tokens": (tokens, {"batch_size": 32, "collate_fn": pad}, (2,)),
    "costly": (lambda: Costly(640, (128,)), {"batch_size": 32}, (2,)),
}


def samples_in(batch: Any) -> int:
    return len(batch["labels"] if isinstance(batch, dict) else batch[0])


def loaders(name: str) -> Iterator[tuple[str, list[Any]]]:
    make, options, worker_counts = WORKLOADS[name]
    dataset = make()
    for count in worker_counts:
        pair = [kind(dataset, shuffle=True, num_workers=count, **options) for kind in LOADERS]
        yield f"{name}, {count} workers", pair


def throughput(name: str) -> Iterator[Row]:
    for label, pair in loaders(name):
        ours, theirs = (rate(loader.__iter__, samples_in) for loader in pair)
        yield f"{label}: samples/s", ours, theirs, ratio(ours, theirs)


def first_batch() -> Iterator[Row]:
    def wait_ms(loader: Any) -> float:
        began = time.perf_counter()
        next(batches := iter(loader))
        elapsed = time.perf_counter() - began
        del batches
        return 1000 * elapsed

    for name in WORKLOADS:
        for label, pair in loaders(name):
            trials = [[wait_ms(loader) for loader in pair] for _ in range(5)]
            ours, theirs = map(statistics.median, zip(*trials, strict=True))
            yield f"{label}: first batch, ms", f"{ours:.1f}", f"{theirs:.1f}", gain(ours, theirs)


def peak_mib(side: int, name: str) -> float:
    """The rise in memory that the system cannot reclaim, on Linux.

    Shared memory is counted for the whole machine, since torch's queued batches are mapped by no
    process, and so appear in nobody's proportional set size.
    """

    def kib(path: str, field: str) -> int:
        try:
            return int(Path(path).read_text().split(f"\n{field}:")[1].split()[0])
        except (OSError, IndexError):  # the worker has just ended
            return 0

    def total() -> float:
        tree = [me, *me.children(recursive=True)]
        private = sum(kib(f"/proc/{process.pid}/smaps_rollup", "Pss_Anon") for process in tree)
        return (private + kib("/proc/meminfo", "Shmem")) / 1024

    def watch() -> None:
        while not done.wait(0.02):
            readings.append(total())

    me, done = psutil.Process(), threading.Event()
    readings = [total()]
    if name == "large":
        dataset, batch_size = WORKLOADS[name][0](), 64
    else:
        dataset, batch_size = paths(pack=name == "packed paths" and side == 0), 4096
    loader = LOADERS[side](dataset, batch_size, True, num_workers=2, multiprocessing_context="fork")
    watcher = threading.Thread(target=watch)
    watcher.start()
    for _ in range(2 if name == "large" else 1):
        for _batch in loader:
            time.sleep(
                0.03 if name == "large" else 0.002
            )  # a training step, during which the workers get ahead
    done.set()
    watcher.join()
    return max(readings) - readings[0]


def memory() -> Iterator[Row]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "mploader.loader"])
    for name in ("large", "paths", "packed paths"):
        with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
            ours, theirs = pool.map(peak_mib, (0, 1), (name, name))
        yield f"{name}, 2 workers: peak MiB", f"{ours:.0f}", f"{theirs:.0f}", gain(ours, theirs)


def gain(ours: float, theirs: float) -> str:
    return f"{theirs / ours:.1f}x"


def main() -> None:
    others = {"first-batch": first_batch, "memory": memory}
    known = [*WORKLOADS, *others]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(known)}; all by default")
    cases = parser.parse_args().cases or known
    if unknown := set(cases) - set(known):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    rows = (row for c in cases for row in (others[c]() if c in others else throughput(c)))
    table(["case", "mploader", "torch", "gain"], rows)


if __name__ == "__main__":
    main()
