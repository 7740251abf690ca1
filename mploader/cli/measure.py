"""Times a loop over a loader, as a training loop would meet it."""

from __future__ import annotations

import contextlib
import time
from array import array
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import psutil

_TICK_S = 0.25
_MEMORY_SHARE = 0.01  # of the run's time, which reading memory figures may take


@dataclass(frozen=True)
class Measurement:
    """Rates and waits leave out the first batch, which pays for starting up."""

    samples_per_s: float
    mb_per_s: float
    first_batch_s: float
    wait_p50_ms: float
    wait_p99_ms: float
    peak_memory_mib: float  # of all processes, with shared pages counted once
    worker_processes: int
    samples: int
    batches: int
    epochs: int
    seconds: float
    interrupted: bool


def leaves(batch: Any) -> list[Any]:
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    if isinstance(batch, list | tuple) and batch and not isinstance(batch[0], str):
        return [
            leaf for item in batch for leaf in ([item] if hasattr(item, "shape") else leaves(item))
        ]
    return [batch]


def memory() -> tuple[int, int]:
    """The bytes of this process and its descendants, and how many of those are workers."""
    total, workers, ours = 0, 0, psutil.Process()
    for process in (ours, *ours.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            info = process.memory_full_info()
            total += getattr(info, "pss", info.rss)
            helper = "resource_tracker" in " ".join(process.cmdline()) or process.children()
            workers += process is not ours and not helper
    return total, workers


def measure(
    loader: Iterable[Any],
    batched: bool,
    seconds: float | None,
    epochs: int | None,
    report: Callable[[int, int, float], None],
) -> Measurement:
    """Loop until ``seconds`` or ``epochs`` are up, or Ctrl-C.

    ``report(epoch, samples, seconds)`` is called a few times a second.
    """
    waits, clock = array("d"), time.perf_counter
    samples = nbytes = epoch = peak = workers = first_samples = first_bytes = 0
    began = asked = next_tick = next_memory = ended = clock()
    started, over, interrupted = began, False, False
    try:
        while not over and epoch != epochs:
            before = len(waits)
            for batch in loader:
                ended = clock()
                waits.append(ended - asked)
                values = leaves(batch)
                samples += len(values[0]) if batched else 1
                nbytes += sum(getattr(value, "nbytes", 0) for value in values)
                if len(waits) == 1:
                    started, first_samples, first_bytes = ended, samples, nbytes
                if ended >= next_memory:
                    total, count = memory()
                    peak, workers = max(peak, total), max(workers, count)
                    next_memory = ended + (clock() - ended) / _MEMORY_SHARE
                if ended >= next_tick:
                    next_tick = ended + _TICK_S
                    report(epoch, samples, ended - started)
                if over := seconds is not None and ended - started >= seconds:
                    peak = max(peak, memory()[0])
                    break
                asked = clock()
            else:
                epoch += 1
            if len(waits) == before:
                break
    except KeyboardInterrupt:
        if not waits:
            raise
        interrupted = True
    if not waits:
        raise ValueError("the dataset gave no batch")
    if len(waits) == 1:
        started, first_samples, first_bytes = began, 0, 0
    elapsed = ended - started
    p50, p99 = np.percentile(waits[1:] or waits, [50, 99]) * 1e3
    return Measurement(
        samples_per_s=(samples - first_samples) / elapsed,
        mb_per_s=(nbytes - first_bytes) / elapsed / 1e6,
        first_batch_s=waits[0],
        wait_p50_ms=float(p50),
        wait_p99_ms=float(p99),
        peak_memory_mib=max(peak, memory()[0]) / 2**20,
        worker_processes=workers,
        samples=samples,
        batches=len(waits),
        epochs=epoch,
        seconds=elapsed,
        interrupted=interrupted,
    )
