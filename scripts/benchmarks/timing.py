"""What the benchmarks share: timing a loop over a loader, and printing the results."""

from __future__ import annotations

import importlib
import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Rate:
    """Samples a second: the median of several runs, and their (largest - smallest) / median."""

    median: float
    spread: float

    @classmethod
    def of(cls, runs: Sequence[float]) -> Rate:
        median = statistics.median(runs)
        return cls(median, (max(runs) - min(runs)) / median)

    def __str__(self) -> str:
        return f"{self.median:,.0f} (±{self.spread / 2:.0%})"


def rate(
    epoch: Callable[[], Iterable[Any]],
    samples_in: Callable[[Any], int] = lambda batch: len(batch[0]),
    seconds: float = 0.5,
    runs: int = 3,
) -> Rate:
    """Time loops over ``epoch()``, after one untimed run.

    A run is whole epochs for at least ``seconds``, but a slow epoch is left after twice that.
    """

    def run() -> float:
        samples, began = 0, time.perf_counter()
        while time.perf_counter() - began < seconds:
            for batch in epoch():
                samples += samples_in(batch)
                if time.perf_counter() - began > 2 * seconds:
                    break
        return samples / (time.perf_counter() - began)

    run()
    return Rate.of([run() for _ in range(runs)])


def ratio(ours: Rate, peer: Rate) -> str:
    return f"{ours.median / peer.median:.1f}x"


def is_installed(module: str) -> bool:
    try:
        importlib.import_module(module)
    except (ImportError, OSError, RuntimeError) as error:
        print(f"{module} is left out: {str(error).splitlines()[0]}")
        return False
    return True


def with_workers(count: int) -> dict[str, Any]:
    return {"num_workers": count, "persistent_workers": count > 0}


def whole_epochs(loader: Iterable[Any], clock: Callable[[], float]) -> Rate:
    """After one untimed. A batch takes so long that an epoch cut short would favour the quicker."""
    runs = []
    for _ in range(4):
        began = clock()
        runs.append(sum(len(batch[0]) for batch in loader) / (clock() - began))
    return Rate.of(runs[1:])


def compared(work: str, loaders: dict[str, Iterable[Any]], workers: int) -> Iterator[list[object]]:
    def measure(name: str) -> Rate:
        loader = loaders.pop(name)  # so that its workers end before the next start
        return whole_epochs(loader, time.perf_counter if workers else time.process_time)

    ours = measure("mploader")
    for name in list(loaders):
        yield [work, ours, name, peer := measure(name), ratio(ours, peer)]


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, each row as soon as it is made, and then the machine."""
    print(f"| {' | '.join(header)} |\n|---{'|--:' * (len(header) - 1)}|", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    cpu = next((line.partition(": ")[2] for line in lines if "model name" in line), "")
    print(
        f"\n{cpu or platform.machine()}, {os.cpu_count()} CPUs, Python {platform.python_version()}"
    )
