"""Finds how many workers one training process can carry, on a machine with few cores.

The workers do nothing: each sleeps for as long as a real one would work, and hands over memory that
it has not written. So all that is measured is the training process's CPU for tasks and batches.

python scripts/benchmarks/coordinator.py [WORKERS...]
"""

from __future__ import annotations

import multiprocessing
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from timing import table

import mploader as ml
from mploader.workers.transport import slots

TASKS_PER_WORKER = 40


@dataclass
class Idle:
    """Rows that one real worker makes at ``rate`` a second. ``row`` is each column's dtype."""

    row: dict[str, np.dtype]
    rate: float
    batch: int

    def __post_init__(self) -> None:
        self.columns, self.tasks = tuple(self.row), multiprocessing.Value("q")

    def __len__(self) -> int:
        return 1 << 40

    def open(self) -> Callable[[np.ndarray], dict[str, np.ndarray]]:
        def read(rows: np.ndarray) -> dict[str, np.ndarray]:
            time.sleep(len(rows) / self.rate)
            with self.tasks.get_lock():
                self.tasks.value += 1
            return {n: slots.empty((len(rows), *d.shape), d.base) for n, d in self.row.items()}

        return read


def workloads() -> dict[str, Idle]:
    def cifar(dtype: str, rate: float, batch: int) -> Idle:
        return Idle({"image": np.dtype((dtype, (3, 32, 32))), "label": np.dtype("i8")}, rate, batch)

    clicks = {"ids": np.dtype(("i4", 39)), "values": np.dtype(("f4", 39)), "label": np.dtype("f4")}
    return {
        "CIFAR as bytes, 256": cifar("u1", 400e3, 256),
        "CIFAR as floats, 256": cifar("f4", 400e3, 256),
        "CIFAR as bytes, 4,096": cifar("u1", 400e3, 4096),
        "Criteo, 16,000": Idle(clicks, 7e6, 16_000),
    }


def measure(source: Idle, workers: int) -> list[object]:
    done = source.tasks.get_obj()
    rows = ml.SourceDataset(source, shuffle=False, num_parallel_workers=workers)
    with rows.batch(source.batch).create_tuple_iterator() as batches:
        for _ in range(2):  # the first round sizes the tasks and maps the memory
            count, tasks, cpu = 0, done.value, time.thread_time()
            while done.value - tasks < TASKS_PER_WORKER * workers:
                next(batches)
                count += 1
        cpu, tasks = time.thread_time() - cpu, done.value - tasks
    carried = count * source.batch / cpu / source.rate
    each = f"{cpu / tasks * 1e6:.0f}", f"{cpu / count * 1e6:.0f}"
    return [workers, *each, f"{tasks / cpu:,.0f}", f"{count / cpu:,.0f}", f"{carried:.0f}"]


def lines(counts: list[int]) -> Iterator[list[object]]:
    for name, source in workloads().items():
        for workers in counts:
            yield [name, *measure(source, workers)]


if __name__ == "__main__":
    header = ["Work and batch", "Workers", "CPU µs a task", "CPU µs a batch", "Most tasks/s"]
    header += ["Most batches/s", "Most workers"]
    table(header, lines([*map(int, sys.argv[1:])] or [16, 64, 128]))
