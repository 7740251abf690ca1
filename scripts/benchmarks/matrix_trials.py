"""Runs the matrix's trials: a request on each line of input, and its answer on a line of output.

The libraries are imported once, here. Each trial runs in a fork, so it starts as a script does
after its imports, and leaves nothing for the next.
"""

from __future__ import annotations

import dataclasses
import functools
import gc
import importlib
import json
import os
import resource
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from matrix_cases import CASES, Case
from matrix_data import Indexed

KEPT = "kept"
_DEADLINE_S = 120
_HOPELESS = 0.6  # of the best rate so far
_SHARE = 6  # times the time asked for, where epochs are longer than that
Epoch = Callable[[], Iterable[Any]]


@dataclasses.dataclass
class Trial:
    case: str
    way: str
    workers: int | None  # None for a pipeline's default
    root: str
    seconds: float
    repeats: int
    best: float = 0.0
    tenth: bool = False
    first: bool = False  # on these files, which may have left the page cache


class ShuffledBatches:
    """A sampler of arrays of indices."""

    def __init__(self, rows: int, batch: int) -> None:
        self.rows, self.batch = rows, batch

    def __iter__(self) -> Iterator[np.ndarray]:
        order = np.random.permutation(self.rows)
        return (order[start : start + self.batch] for start in range(0, self.rows, self.batch))


def unchanged(batch: Any) -> Any:
    return batch


def build(case: Case, way: str, workers: int | None, folder: Path) -> Epoch:
    work = case.work
    if way == KEPT:
        sys.modules["mploader"].config.set_prefetch_epochs(True)
        way = "GeneratorDataset"
    if way in ("pipeline", "GeneratorDataset", "MindSpore"):
        ds = sys.modules["mindspore.dataset" if way == "MindSpore" else "mploader"]
        options = {} if workers is None else {"num_parallel_workers": workers}
        if case.start_method:
            ds.config.set_multiprocessing_start_method(case.start_method)
        if way == "GeneratorDataset":
            samples = Indexed(work.rows, work.sample)
            dataset = ds.GeneratorDataset(samples, work.names, **options).batch(work.batch)
        else:
            dataset = work.pipeline(ds, folder, options)
        return dataset.create_tuple_iterator(
            num_epochs=-1, output_numpy=True, do_copy=False
        ).__iter__

    import torch.utils.data

    import mploader

    if way == "install()":
        mploader.install()
    kind: Any = mploader.DataLoader if way == "DataLoader" else torch.utils.data.DataLoader
    options = {"num_workers": workers}
    if workers:
        options |= {
            "persistent_workers": case.persistent,
            "multiprocessing_context": case.start_method or "fork",
        }
    work.open(folder)
    if way == "torch, by batch":
        options |= {"sampler": ShuffledBatches(work.rows, work.batch), "batch_size": None}
        # Tensors cross between processes more quickly, and arrays are quicker to leave as they are.
        convert = None if workers else unchanged
        return kind(Indexed(work.rows, work.by_batch), collate_fn=convert, **options).__iter__
    samples = Indexed(work.rows, work.sample)
    return kind(samples, work.batch, True, collate_fn=work.collate, **options).__iter__


def amount(batch: Any) -> int:
    """The characters, and the numbers other than zero: so neither dtype nor padding counts."""
    if isinstance(batch, dict | list | tuple):
        return sum(map(amount, batch.values() if isinstance(batch, dict) else batch))
    array = np.asarray(batch)
    if array.dtype.kind in "UT":
        return sum(map(len, array.ravel().tolist()))
    return int(np.count_nonzero(array))


def consume(epoch: Epoch, step_s: float) -> None:
    for _ in epoch():
        if step_s:
            until = time.thread_time() + step_s
            while time.thread_time() < until:
                sum(range(200))


def private_mib() -> float:
    """The memory that is not a file's, in this process, its workers and the one that forked it."""
    kib = 0
    for process in (me := psutil.Process(), me.parent(), *me.children(recursive=True)):
        for line in Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines():
            if line.startswith(("Pss_Anon:", "Pss_Shmem:")):
                kib += int(line.split()[1])
    return kib / 1024


def evict(folder: Path) -> None:
    """Drop the files' contents from the page cache. Their names and inodes stay cached."""
    for path in folder.rglob("*.*"):
        with open(path, "rb", 0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_through(folder: Path) -> None:
    for path in folder.rglob("*.*"):
        path.read_bytes()


def limit_memory(mib: int) -> None:
    """This bounds private memory. Only a cgroup could bound the page cache too."""
    limit = psutil.Process().memory_info().data + (mib << 20)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))


def steady_rates(case: Case, trial: Trial, start: Callable[[], Epoch]) -> dict[str, Any]:
    def rate(seconds: float) -> float:
        epochs, began = 0, time.perf_counter()
        while time.perf_counter() - began < seconds:
            consume(epoch, case.step_s)
            epochs += 1
        return epochs * case.work.rows / (time.perf_counter() - began)

    epoch = start()
    began = time.perf_counter()
    delivered = 0
    for batch in epoch():
        delivered += amount(batch)
        if trial.best and time.perf_counter() - began > 1 + 10 * case.work.rows / trial.best:
            return {"error": "far slower than another"}
    if (left := max(trial.seconds, case.settle_s) - (time.perf_counter() - began)) > 0:
        rate(left)
    rates = [rate(trial.seconds)]
    while _goes_on(trial, rates, time.perf_counter() - began):
        rates.append(rate(trial.seconds))
    return {"rates": rates, "amount": delivered}


def _goes_on(trial: Trial, rates: list[float], spent_s: float) -> bool:
    """A trial is not repeated if it cannot be the fastest, or has had its share of the time."""
    hopeful = max(rates) > _HOPELESS * trial.best
    return (
        len(rates) < trial.repeats and hopeful and spent_s < _SHARE * trial.seconds * trial.repeats
    )


def one_run(case: Case, start: Callable[[], Epoch]) -> dict[str, Any]:
    """The time from ``start``. Counting what arrives is left out of it."""
    delivered, counting_s, mib = 0, 0.0, 0.0
    before = private_mib() if case.measure == "scale" else 0
    began = time.perf_counter()
    epoch = start()
    if case.measure == "first batch":
        batch = next(batches := iter(epoch()))
        seconds = time.perf_counter() - began
        del batches
        return {"seconds": seconds, "amount": amount(batch[0])}
    middle = case.work.rows // case.work.batch // 2
    for _ in range(case.epochs):
        for number, batch in enumerate(epoch()):
            paused = time.thread_time()
            delivered += size(batch)
            if number == middle and case.measure == "scale":
                mib = private_mib() - before
            counting_s += time.thread_time() - paused
    return {"seconds": time.perf_counter() - began - counting_s, "amount": delivered, "mib": mib}


def size(batch: Any) -> int:
    """The numbers in a flat batch. Unlike ``amount``, it gives the workers no time to get ahead."""
    return sum(int(np.prod(column.shape)) for column in batch)


def forked(function: Callable[[], Any]) -> Callable[[], Any]:
    """Start ``function`` in a process, and return what waits for its answer."""
    reading, writing = os.pipe()
    if not (pid := os.fork()):
        os.setpgid(0, 0)
        signal.alarm(_DEADLINE_S)
        try:
            answer = function()
            gc.collect()  # loaders stop their workers
        except BaseException as error:
            traceback.print_exc()
            answer = {"error": type(error).__name__}
        os.write(writing, json.dumps(answer).encode() + b"\n")
        os.killpg(0, signal.SIGKILL)
    os.close(writing)

    def result() -> Any:
        os.waitpid(pid, 0)
        os.set_blocking(reading, False)
        with open(reading, "rb", 0) as pipe:
            return json.loads(pipe.read(1 << 16) or '{"error": "died"}')

    return result


def run(trial: Trial) -> dict[str, Any]:
    case = CASES[trial.case]
    if trial.tenth:
        case = dataclasses.replace(
            case, work=dataclasses.replace(case.work, rows=case.work.rows // 10)
        )
    work, folder = case.work, Path(trial.root, case.work.folder_name)
    if not folder.exists():
        folder.mkdir()
        forked(lambda: work.write(folder) or os.sync())()
    elif trial.first and not case.cold_files:
        forked(lambda: read_through(folder))()
    start = functools.partial(build, case, trial.way, trial.workers, folder)

    def rank(caches: str) -> dict[str, Any]:
        os.environ["MPLOADER_CACHE"] = caches
        if case.cold_kernels:
            os.environ["NUMBA_CACHE_DIR"] = caches
        work.generate()
        if case.memory_mib:
            limit_memory(case.memory_mib)
        return steady_rates(case, trial, start) if case.measure == "rate" else one_run(case, start)

    def once() -> dict[str, Any]:
        if case.cold_files:
            evict(folder)
        with tempfile.TemporaryDirectory(dir=trial.root) as caches:
            waits = [forked(functools.partial(rank, caches)) for _ in range(case.ranks)]
            return max((wait() for wait in waits), key=lambda r: r.get("seconds", np.inf))

    if case.measure == "rate":
        return once()
    samples = 1 if case.measure == "first batch" else work.rows * case.epochs
    rates: list[float] = []
    began = time.perf_counter()
    while not rates or _goes_on(trial, rates, time.perf_counter() - began):
        if "error" in (answer := once()):
            return answer
        rates.append(samples / answer.pop("seconds"))
    return answer | {"rates": rates}


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # for whatever a library prints
    warnings.simplefilter("ignore")
    for module in sys.argv[1:]:
        importlib.import_module(module)
    gc.freeze()
    for line in sys.stdin:
        print(json.dumps(run(Trial(**json.loads(line)))), file=answers, flush=True)
    os._exit(0)


if __name__ == "__main__":
    main()
