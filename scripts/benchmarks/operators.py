"""Times each operator beside MindSpore's, with the same program, on small and on 600 KB rows.

python scripts/benchmarks/operators.py --mindspore-python PATH [NAME ...]
"""

from __future__ import annotations

import argparse
import functools
import importlib
import itertools
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from timing import Rate, rate, ratio, table

# Rows in an epoch, float32 values in a row, and the batch size.
SIZES = {"small": (100_000, 16, 256), "600 KB": (1024, 150_000, 16)}
PER_ROW = " *"  # marks a case in which a Python function runs for each row
AFTER = ("arrays", "filter", "generator")  # what the operator reads
SOURCES = ("weighted sampler", "indexable source", "generator source", "ragged source")


class Indexable:
    def __init__(self, values: np.ndarray) -> None:
        self.values = values

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        return self.values[index], index


@functools.lru_cache(1)
def random_rows(count: int, width: int) -> np.ndarray:
    return np.random.default_rng(0).random((count, width), np.float32)


def cases(ds: Any, size: str, after: str, options: dict[str, Any]) -> dict[str, Callable[[], Any]]:
    """``options`` go to each operator that takes ``num_parallel_workers``."""
    count, width, batch = SIZES[size]
    values = random_rows(count, width)
    ops = importlib.import_module(f"{ds.__name__}.transforms")

    def rows(names: tuple[str, str] = ("x", "n"), **more: Any) -> Any:
        data = dict(zip(names, (values, np.arange(count)), strict=True))
        if after == "generator":
            return ds.GeneratorDataset(generate, list(names))
        slices = ds.NumpySlicesDataset(data, **(more or {"shuffle": False}))
        return slices.filter(lambda n: n % 8 > 0, names[1]) if after == "filter" else slices

    def generate() -> Iterator[tuple[np.ndarray, int]]:
        return zip(values, range(count), strict=True)

    def stepped() -> Any:
        return rows().sync_wait("step").batch(batch)

    padding = {"x": ([width + 8], 0)}
    every = {
        "rows, unbatched": rows,
        "batch": lambda: rows().batch(batch, **options),
        "batch, callable size": lambda: rows().batch(lambda info: batch),
        "batch, per_batch_map": lambda: rows().batch(
            batch, input_columns=["x"], per_batch_map=lambda x, info: (x[::-1],), **options
        ),
        "padded_batch": lambda: rows().padded_batch(batch, pad_info=padding, **options),
        "bucket_batch_by_length": lambda: rows().bucket_batch_by_length(["x"], [9], [batch] * 2),
        "ragged source, in buckets" + PER_ROW: lambda: ds.GeneratorDataset(
            lambda: ((x[: width - n % 8 * width // 16], n) for x, n in generate()), ["x", "n"]
        ).bucket_batch_by_length(["x"], [width * 3 // 4], [batch] * 2),
        "map, built-in": lambda: rows().map(ops.TypeCast(np.int32), "x", **options).batch(batch),
        "shuffle": lambda: rows().shuffle(batch * 8).batch(batch),
        "repeat": lambda: rows().repeat(2).batch(batch),
        "skip": lambda: rows().skip(count // 8).batch(batch),
        "take": lambda: rows().take(count * 7 // 8).batch(batch),
        "zip": lambda: ds.zip((rows(), rows(("y", "m")))).batch(batch),
        "concat": lambda: (rows() + rows()).batch(batch),
        "project": lambda: rows().project(["x"]).batch(batch),
        "rename": lambda: rows().rename("n", "m").batch(batch),
        "split": lambda: rows().split([0.875, 0.125])[0].batch(batch),
        "weighted sampler": lambda: rows(sampler=ds.WeightedRandomSampler([1] * count)).batch(
            batch
        ),
        "sync_wait": stepped,
        "map, function" + PER_ROW: lambda: rows().map(np.negative, "x", **options).batch(batch),
        "filter" + PER_ROW: lambda: rows().filter(lambda n: n % 8 > 0, "n", **options).batch(batch),
        "flat_map" + PER_ROW: lambda: (
            rows().project(["n"]).take(8).flat_map(lambda n: rows().take(count // 8)).batch(batch)
        ),
        "indexable source" + PER_ROW: lambda: ds.GeneratorDataset(
            Indexable(values), ["x", "n"], **options
        ).batch(batch),
        "generator source" + PER_ROW: lambda: ds.GeneratorDataset(generate, ["x", "n"]).batch(
            batch
        ),
    }
    return {
        name: case
        for name, case in every.items()
        if after == "arrays" or not name.startswith(SOURCES)
    }


def bare_copy(size: str, seconds: float) -> Rate:
    """The most that this machine can do: each CPU copies rows into one batch, with no loader."""
    from mploader.columns import bulk_copy

    count, width, batch = SIZES[size]
    values, cpus = random_rows(count, width), os.cpu_count() or 1

    def copy_part(part: int) -> Rate:
        out, starts = np.ones_like(values[:batch]), range(part * batch, count, cpus * batch)
        return rate(
            lambda: ([bulk_copy.copy_rows(values[n : n + batch], out)] for n in starts),
            seconds=seconds,
        )

    with ThreadPoolExecutor(cpus) as threads:
        parts = list(threads.map(copy_part, range(cpus)))
    return Rate(sum(part.median for part in parts), max(part.spread for part in parts))


def time_case(name: str, build: Callable[[], Any], seconds: float) -> Rate:
    dataset = build()
    iterator = dataset.create_tuple_iterator(num_epochs=-1, output_numpy=True, do_copy=False)

    def epoch() -> Iterator[Any]:
        for batch in iterator:
            if name == "sync_wait":
                dataset.sync_update("step")
            yield batch

    return rate(epoch, lambda row: len(row[0]) if row[0].ndim > 1 else 1, seconds)


def serve(library: str, seconds: float) -> None:
    """Time each case that arrives on standard input."""
    ds = importlib.import_module(library)
    # MindSpore gets the better of one worker an operator and one a CPU. We get our defaults.
    counts = (
        [{}]
        if library == "mploader"
        else [{"num_parallel_workers": n} for n in (1, os.cpu_count())]
    )
    for line in sys.stdin:
        size, after, name = json.loads(line)
        builds = [cases(ds, size, after, options)[name] for options in counts]
        builds = builds if "options" in builds[0].__code__.co_freevars else builds[:1]
        best = max((time_case(name, build, seconds) for build in builds), key=lambda r: r.median)
        print("RESULT", best.median, best.spread, flush=True)
    os._exit(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="run the cases whose names hold one of these")
    parser.add_argument("--mindspore-python", help="a Python that has MindSpore")
    parser.add_argument("--size", choices=SIZES)
    parser.add_argument("--after", choices=AFTER, nargs="+", default=AFTER[:1])
    parser.add_argument("--seconds", type=float, default=0.3)
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        serve(args.serve, args.seconds)

    def start(python: str, library: str) -> Callable[..., Rate]:
        command = [python, __file__, "--serve", library, "--seconds", str(args.seconds)]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        process = subprocess.Popen(command, env=os.environ | {"GLOG_v": "3"}, **pipes)

        def ask(*case: str) -> Rate:
            print(json.dumps(case), file=process.stdin, flush=True)
            line = next(line for line in process.stdout or () if line.startswith("RESULT"))
            return Rate(*map(float, line.split()[1:]))

        return ask

    ours = start(sys.executable, "mploader")
    theirs = args.mindspore_python and start(args.mindspore_python, "mindspore.dataset")

    def results() -> Iterator[list[object]]:
        for size, after in itertools.product([args.size] if args.size else SIZES, args.after):
            for name in cases(importlib.import_module("mploader"), "small", after, {}):
                if not args.names or any(part in name for part in args.names):
                    first, peer = ours(size, after, name), theirs and theirs(size, after, name)
                    yield [
                        name,
                        after,
                        size,
                        first,
                        peer or "-",
                        ratio(first, peer) if peer else "-",
                    ]

    table(
        ["Operator", "After", "Rows", "mploader, rows/s", "MindSpore, rows/s", "Ratio"], results()
    )
    if args.size != "small":
        print(
            f"A bare copy of 600 KB rows on every CPU: {bare_copy('600 KB', args.seconds)} rows/s"
        )
    print(f"{PER_ROW.strip()} A Python function runs for each row.")


if __name__ == "__main__":
    main()
