"""What profiling costs, whether its stages add up, how well the sweep chooses, and --help."""

from __future__ import annotations

import argparse
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil
from timing import table

import mploader as ml
from mploader.cli import targets
from mploader.profiling import sweep, variants
from mploader.profiling.measure import Loop, measure, profile, trial
from mploader.workers import system
from mploader.workers.spans import ENGINE

Rows = Iterator[list[str]]


def cifar_aug(root: Path) -> Any:
    if not (folder := root / "cifar").exists():
        folder.mkdir()
        targets.write_random_cifar(folder)
    return targets.training_pipeline(ml.Cifar10Dataset(folder), 256, True)


def jpeg_train(root: Path) -> Any:
    from images import write_photos

    return targets.training_pipeline(ml.ImageFolderDataset(write_photos(root / "jpeg")), 64, True)


def overhead(name: str, rows: Any, pairs: int) -> Rows:
    """Runs take turns. Each starts its own workers, since probes reach only new ones."""
    loop = Loop(seconds=2, stride=system.usable_cpus())

    def rate(run: Callable[[], Any]) -> float:
        variants.release(rows)
        return float(run().figures["samples_per_s"])

    plain, probed = lambda: measure(rows, loop, with_memory=False), lambda: profile(rows, loop)
    rate(plain)
    costs = []
    for pair in range(pairs):
        order = (plain, probed) if pair % 2 else (probed, plain)
        rates = {run: rate(run) for run in order}
        costs.append(1 - rates[probed] / rates[plain])
    spread = f"{min(costs):.1%} to {max(costs):.1%}"
    yield [f"{name}: throughput lost", f"{statistics.median(costs):.1%} ({spread})", "< 3%"]


def sums(name: str, rows: Any) -> Rows:
    """The kernel's count of the workers' CPU time does not depend on our stopwatch."""
    marks: list[tuple[float, float]] = []

    def mark(*_: object) -> None:
        used = sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())
        marks.append((time.perf_counter(), used))

    records = profile(rows, Loop(seconds=2.5), mark).records
    variants.release(rows)
    (start, before), (end, after) = marks[1], marks[-1]
    records = [r for r in records if r.worker >= 0 and start < (r.start + r.end) / 2 < end]
    named = sum(s for r in records for stage, s in r.stages.items() if stage != ENGINE)
    busy = sum(r.end - r.start for r in records)
    cpu = sum(r.cpu_s for r in records)
    yield [f"{name}: named stages / busy time", f"{named / busy:.1%}", "within 10%"]
    yield [f"{name}: their CPU time / the kernel's", f"{cpu / (after - before):.1%}", "within 10%"]


def choice(name: str, rows: Any, seconds: float) -> Rows:
    def rate(setting: variants.Setting, seconds: float) -> float:
        with variants.configured(rows, setting) as configured:
            return trial(configured, Loop(seconds), setting.workers)

    best = sweep.sweep(rows, Loop(seconds))["best"]
    chosen = variants.Setting(best["workers"], best["prefetch"], best["executor"])
    counts = range(1, 2 * system.usable_cpus() + 1)
    grid = itertools.product(counts, (2, 4, 8), ("processes", "threads"))
    everything = [variants.Setting(0, 4), *itertools.starmap(variants.Setting, grid)]
    winner = max(everything, key=lambda setting: rate(setting, seconds))
    # Timed afresh, since the best of many noisy runs is flattered.
    share = statistics.median(rate(chosen, seconds) / rate(winner, seconds) for _ in range(3))
    yield [f"{name}: sweep's choice / best of {len(everything)}", f"{share:.0%}", "> 90%"]


def help_time() -> Rows:
    def seconds(*command: str) -> float:
        began = time.perf_counter()
        arguments = [sys.executable, "-m", "mploader", *command, "--help"]
        subprocess.run(arguments, check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - began

    for command in ([], ["profile"], ["run"]):
        median = statistics.median(seconds(*command) for _ in range(5))
        yield [" ".join(["mploader", *command, "--help"]), f"{median:.2f} s", "< 0.3 s"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="those whose names start so, or all")
    parser.add_argument("--pairs", type=int, default=5, help="of runs, for the overhead")
    options = parser.parse_args()
    cases: dict[str, Callable[[Path], Rows]] = {
        "help": lambda root: help_time(),
        "overhead-cifar": lambda root: overhead("cifar-aug", cifar_aug(root), options.pairs),
        "overhead-jpeg": lambda root: overhead("jpeg-train", jpeg_train(root), options.pairs),
        "sums-cifar": lambda root: sums("cifar-aug", cifar_aug(root)),
        "sums-jpeg": lambda root: sums("jpeg-train", jpeg_train(root)),
        "sweep-cifar": lambda root: choice("cifar-aug", cifar_aug(root), 0.4),
        "sweep-jpeg": lambda root: choice("jpeg-train", jpeg_train(root), 0.4),
    }
    chosen = [case for name, case in cases.items() if name.startswith(tuple(options.cases) or "")]
    with tempfile.TemporaryDirectory() as folder:
        rows = (row for case in chosen for row in case(Path(folder)))
        table(["Measurement", "Result", "Target"], rows)


if __name__ == "__main__":
    main()
