"""The loops that the soak runs, and the batches that they must give, worked out without them."""

from __future__ import annotations

import contextlib
import functools
import gc
import multiprocessing
import os
import random
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import mploader as ml
from mploader.workers.executors import process_handle

FRONTS = ("pipeline", "loader")
METHODS = ("fork", "forkserver", "spawn")
KINDS = {"pipeline": ("indexed", "stream", "built-in"), "loader": ("indexed", "stream")}
BATCH = 3
_STRIDE = 7919


def row(number: int, width: int) -> np.ndarray:
    return np.arange(width, dtype=np.int32) + np.int32(number * _STRIDE)


@functools.cache
def _table(count: int, width: int) -> tuple[np.ndarray, ...]:
    """Not one array, which its owner might change: the workers would then not be kept."""
    return tuple(row(number, width) for number in range(count))


def _nothing(number: int) -> None:
    """The hook of a loop in which no fault is planned."""


@dataclass
class Samples:
    """Each is its row, its number, and a draw from its worker's generator."""

    count: int
    width: int
    hook: Callable[[int], None]

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, number: int) -> tuple[np.ndarray, int, float]:
        self.hook(number)
        return row(number, self.width), number, random.random()

    def checked(self, values: np.ndarray, number: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        self.hook(int(number))
        return values, number


@dataclass
class Case:
    """One way to loop. ``hook`` is called in a worker with the number of each row."""

    front: str
    method: str
    kind: str
    workers: int = 2
    width: int = 9000
    batches: int = 24
    persistent: bool = False
    hook: Callable[[int], None] = _nothing

    @classmethod
    def drawn(cls, front: str, method: str, rng: random.Random) -> Case:
        slow_start = (front, method) == ("loader", "spawn")  # each worker imports torch
        return cls(
            front,
            method,
            rng.choice(KINDS[front]),
            1 if slow_start else rng.choice((1, 2, 2, 3) if method == "fork" else (1, 2)),
            rng.choice((16, 4000, 9000, 70_000)),  # in the message, and in slots
            persistent=slow_start or rng.random() < 0.5,
        )

    def build(self) -> Iterable[Any]:
        samples = Samples(self.batches * BATCH, self.width, self.hook)
        return self._pipeline(samples) if self.front == "pipeline" else self._loader(samples)

    def _pipeline(self, samples: Samples) -> Iterable[Any]:
        ml.config.set_multiprocessing_start_method(self.method)
        numbers, names = range(len(samples)), ["x", "n"]
        options: dict[str, Any] = {"shuffle": False, "num_parallel_workers": self.workers}
        if self.kind == "indexed":
            rows = ml.GeneratorDataset(samples, [*names, "draw"], **options).project(names)
        elif self.kind == "stream":  # its rows travel both ways
            rows = ml.GeneratorDataset(
                lambda: ((row(n, self.width), n) for n in numbers), names, **options
            ).map(samples.checked, names)
        else:  # no code of the user's, so the workers are kept and work ahead
            table = _table(len(numbers), self.width)
            rows = ml.NumpySlicesDataset({"x": table, "n": numbers}, **options)
        return rows.batch(BATCH)

    def _loader(self, samples: Samples) -> Iterable[Any]:
        from torch.utils.data import IterableDataset, get_worker_info

        class Stream(IterableDataset[Any]):
            def __init__(self, samples: Samples) -> None:
                self.samples = samples

            def __iter__(self) -> Iterator[Any]:
                info = get_worker_info()
                worker, workers = (info.id, info.num_workers) if info else (0, 1)
                ours = (n for n in range(len(self.samples)) if n // BATCH % workers == worker)
                return map(self.samples.__getitem__, ours)

        options: dict[str, Any] = {
            "worker_init_fn": _seed,
            "multiprocessing_context": self.method,
            "persistent_workers": self.persistent,
        }
        dataset = Stream(samples) if self.kind == "stream" else samples
        return ml.DataLoader(
            dataset, BATCH, num_workers=self.workers, **(options if self.workers else {})
        )

    def check(self, batches: list[Any], earlier_epochs: int = 0) -> None:
        """``batches`` must begin an epoch. Persistent workers have drawn for ``earlier_epochs``."""
        assert len(batches) <= self.batches, f"{len(batches)} batches came"
        generators = [random.Random(worker) for worker in range(self.workers)]
        for index in range(self.batches * earlier_epochs * self.persistent * bool(generators)):
            for _ in range(BATCH):
                generators[index % self.batches % self.workers].random()
        for index, (values, numbers, *draws) in enumerate(batches):
            due = range(index * BATCH, (index + 1) * BATCH)
            assert numbers.tolist() == list(due), f"batch {index} has rows {numbers.tolist()}"
            expected = np.stack([row(number, self.width) for number in due])
            assert np.array_equal(np.asarray(values), expected), f"batch {index} has wrong values"
            if draws and generators:
                rng = generators[index % self.workers]
                assert draws[0].tolist() == [rng.random() for _ in due], f"draws of batch {index}"

    def check_whole(self, batches: list[Any], earlier_epochs: int = 0) -> None:
        self.check(batches, earlier_epochs)
        assert len(batches) == self.batches, f"the epoch ended after {len(batches)} batches"


def _seed(worker: int) -> None:
    random.seed(worker)


def start_helpers(front: str, method: str) -> set[int]:
    """Start the processes of multiprocessing, which stay, and return their pids."""
    if method == "forkserver":
        loaded = ["mploader.loader"] * (front == "loader")
        multiprocessing.set_forkserver_preload(["mploader.pipeline.dataset", "psutil", *loaded])
    process_handle.start_helpers(method)
    return {child.pid for child in psutil.Process().children(recursive=True)}


@contextlib.contextmanager
def nothing_left(helpers: set[int], spare_slots: int) -> Iterator[None]:
    """The block must leave no process, thread or descriptor, but for those of ``spare_slots``."""
    us = psutil.Process()

    def held() -> set[object]:
        workers = {child.pid for child in us.children(recursive=True)} - helpers
        files = {
            (path.name, os.readlink(path))
            for path in Path("/proc/self/fd").iterdir()
            if path.exists()
        }
        return {*workers, *threading.enumerate(), *files}

    before = held()
    yield
    deadline = time.monotonic() + 10
    while len(left := held() - before) > min(str(left).count("memfd:mploader"), spare_slots):
        assert time.monotonic() < deadline, f"these are left: {left}"
        gc.collect()
        time.sleep(0.01)
