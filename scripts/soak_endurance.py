"""Many batches, epochs and iterators in one process, whose holdings must stay flat."""

from __future__ import annotations

import ctypes
import gc
import itertools
import random
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from soak_cases import BATCH, KINDS, Case, row

# What each figure may rise by over the run. Slots come and go with the timing.
_SLACK = {"heap MiB": 12, "all MiB": 48, "descriptors": 0, "mappings": 40, "threads": 0}


def endure(front: str, method: str, batches: int, seed: int) -> list[dict[str, float]]:
    """Take that many batches, and return the readings. Raises if one of them climbs."""
    rng = random.Random(seed)
    count, length = (10, 500) if batches >= 100_000 else (4, 30)
    cases = [
        Case(front, method, kind, workers, width, length, persistent)
        for kind in KINDS[front]
        for workers, width, persistent in ((2, 4000, True), (2, 8, False), (0, 4000, False))
    ]
    sources = [case.build() for case in cases]
    readings, taken = [], 0
    for reading in range(1, count + 1):
        while taken < batches * reading // count:
            index = rng.randrange(len(cases))
            if rng.random() < 0.1:
                sources[index] = cases[index].build()
            stop = rng.randrange(1, length) if rng.random() < 0.3 else None
            taken += _epoch(cases[index], sources[index], stop)
        for case, source in zip(cases, sources, strict=True):  # the same workers each time
            taken += _epoch(case, source, None)
        readings.append({"batches": taken} | _holdings())
        print(readings[-1], file=sys.stderr)
    third = max(count // 3, 2)
    for name, slack in _SLACK.items():
        figures = [reading[name] for reading in readings]
        assert min(figures[-third:]) <= max(figures[:third]) + slack, f"{name} climb: {figures}"
    return readings


def _epoch(case: Case, source: Iterable[Any], stop: int | None) -> int:
    count, base = 0, row(0, case.width)
    for values, numbers, *_ in itertools.islice(source, stop):
        last = count * BATCH + BATCH - 1
        assert numbers.tolist() == list(range(count * BATCH, last + 1))
        assert np.array_equal(np.asarray(values)[-1] - row(last, 1), base)
        count += 1
    assert count == (stop or case.batches)
    return count


def _holdings() -> dict[str, float]:
    """Of this process and its workers together, except for the heap, which is this process's."""
    gc.collect()
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)  # what is free is not held
    us = psutil.Process()
    family = [us, *us.children(recursive=True)]
    own = us.memory_info()
    return {
        "heap MiB": (own.rss - own.shared) >> 20,
        "all MiB": sum(map(_own_kib, family)) >> 10,
        "descriptors": us.num_fds(),
        "mappings": len(Path("/proc/self/maps").read_text().splitlines()),
        "threads": sum(process.num_threads() for process in family),
    }


def _own_kib(process: psutil.Process) -> int:
    """Without files: our share of a library's pages depends on who else has loaded it."""
    text = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
    return sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", text)))
