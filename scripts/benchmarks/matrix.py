"""Times awkward cases through each way into mploader, beside the fastest peer. It needs Linux.

A way that runs the user's dataset (DataLoader, install(), mploader run, GeneratorDataset) is set
beside torch's loader on that same dataset. A pipeline is set beside the fastest of that, torch's
loader on NumPy code for a whole batch, and MindSpore. Each of those has the better of no workers
and one a core, which persist. Pipelines have their default settings, but one that runs the user's
Python is also tried with no workers. "kept" is GeneratorDataset with ``prefetch_epochs`` set,
so that its workers persist too. A number in brackets is the workers that were asked for.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from matrix_cases import CASES, CPUS, Case
from matrix_trials import KEPT, Trial
from timing import Rate, table

DROP_INS = ("DataLoader", "install()", "mploader run")
WAYS = ("pipeline", "GeneratorDataset", KEPT, *DROP_INS)
_MOST_WORKERS = 16
_IMPORTS = ("torchvision.transforms.v2", "mploader.pipeline.dataset", "mploader.loader", "cifar")
_LIMITS = """
Cold means that the files' contents were dropped from the page cache; their names, and any cache
beneath a virtual machine, stay warm. The memory limit is RLIMIT_DATA, which bounds each process's
private memory but neither shared memory nor the page cache: only a cgroup could. Imports are not
timed. A figure with no spread is from one run."""


@dataclasses.dataclass(frozen=True)
class Result:
    way: str
    workers: int | None
    rates: Sequence[float] = (0.0,)  # for a first batch, 1 / seconds
    amount: int = 0
    mib: float = 0.0
    error: str = ""

    @property
    def speed(self) -> float:
        return 0.0 if self.error else Rate.of(self.rates).median

    @property
    def label(self) -> str:
        return self.way if self.workers is None else f"{self.way} ({self.workers})"

    def figure(self, case: Case) -> str:
        if self.error:
            return f"fails: {self.error}"
        spread = f" ±{Rate.of(self.rates).spread / 2:.0%}" * (len(self.rates) > 1)
        if case.measure == "first batch":
            return f"{1 / self.speed:.2f} s{spread}"
        return f"{self.speed:,.{int(self.speed < 100)}f}/s{spread}"


class Bench:
    """Sends each trial to a process that has the imports of its way."""

    def __init__(self, options: argparse.Namespace, root: str) -> None:
        self._options, self._root = options, root
        self._begun: set[tuple[str, bool]] = set()
        self._servers: dict[tuple[str, ...], Any] = {}

    def _server(self, way: str) -> Any:
        script = str(Path(__file__).with_name("matrix_trials.py"))
        if way == "MindSpore":
            command = self._options.mindspore_python, script, "mindspore.dataset.vision"
        else:
            through = ("-m", "mploader", "run") * (way == "mploader run")
            command = sys.executable, *through, script, *_IMPORTS
        if command not in self._servers:
            pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            self._servers[command] = subprocess.Popen(
                command, env=os.environ | {"GLOG_v": "3"}, **pipes
            )
        return self._servers[command]

    def fastest(
        self,
        name: str,
        sides: Sequence[tuple[str, int | None]],
        best: float = 0,
        tenth: bool = False,
    ) -> Result:
        """Of these ways and worker counts. A trial far slower than ``best`` is cut short."""
        results, options = [], self._options
        for way, workers in sides:
            trial = Trial(name, way, workers, self._root, options.seconds, options.repeats, best)
            trial.tenth, trial.first = tenth, (name, tenth) not in self._begun
            self._begun.add((name, tenth))
            server = self._server(way)
            print(json.dumps(vars(trial)), file=server.stdin, flush=True)
            results.append(Result(way, workers, **json.loads(server.stdout.readline())))
            best = max(best, results[-1].speed)
        if len({result.amount for result in results if not result.error}) > 1:
            raise SystemExit(f"{name}: the amounts of data differ: {results}")
        return max(results, key=lambda result: result.speed)

    def close(self) -> None:
        for server in self._servers.values():
            server.communicate()

    def ours(self, name: str) -> Iterator[Result]:
        case, counts = CASES[name], _counts(CASES[name])
        for way in self._options.ways:
            if way in DROP_INS and case.drop_in:
                yield (result := self.fastest(name, [(way, count) for count in counts]))
                counts = [result.workers]  # they share an engine
            elif way == "pipeline" or (way == "GeneratorDataset" and case.work.names):
                runs_python = way == "GeneratorDataset" or case.work.pipeline_runs_python
                tried = [None, 0] if runs_python and not case.workers else [case.workers]
                yield self.fastest(name, [(way, count) for count in tried])
            elif way == KEPT and case.work.names and case.persistent and case.measure == "rate":
                yield self.fastest(name, [(way, case.workers)])

    def compared(self, name: str) -> Iterator[list[object]]:
        case, counts = CASES[name], _counts(CASES[name])
        torch = others = None
        for ours in self.ours(name):
            if not torch and (case.drop_in or not case.work.by_batch):
                torch = self.fastest(name, [("torch", count) for count in counts])
            peers = [torch] if torch else []
            if ours.way == "pipeline":
                sides = [("torch, by batch", count) for count in counts if case.work.by_batch]
                if case.mindspore and self._options.mindspore_python:
                    sides += [("MindSpore", count or 1) for count in counts]
                others = sides and self.fastest(name, sides, torch.speed if torch else 0)
                peers += [others] if others else []
            if len({result.amount for result in (ours, *peers) if not result.error}) > 1:
                raise SystemExit(f"{name}: the amounts of data differ: {[ours, *peers]}")
            peer = max(peers, key=lambda result: result.speed)
            figures = ours.figure(case), peer.label, peer.figure(case)
            yield [case.title, ours.label, *figures, _times(ours.speed, peer.speed)]

    def scaled(self, name: str) -> Iterator[list[object]]:
        case = CASES[name]
        for whole in self.ours(name):
            tenth = self.fastest(name, [(whole.way, whole.workers)], tenth=True)
            if whole.error or tenth.error or whole.amount != 10 * tenth.amount:
                raise SystemExit(f"{name}: the data is not ten times as much: {whole}, {tenth}")
            more = (whole.mib - tenth.mib) * 2**20 / (0.9 * case.work.rows)
            figures = (f"{each.figure(case)}, {each.mib:.0f} MiB" for each in (whole, tenth))
            cost = f"{_times(10 * tenth.speed, whole.speed)} the time, {more:+.0f} B a row"
            yield [case.title, whole.label, next(figures), "a tenth", next(figures), cost]


def _counts(case: Case) -> list[Any]:
    return [case.workers] if case.workers else [0, min(max(CPUS // case.ranks, 1), _MOST_WORKERS)]


def _times(larger: float, smaller: float) -> str:
    times = larger / smaller if smaller else math.inf
    return f"{times:.2f}x" if times < 2 else f"{times:.1f}x"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"prefixes of {', '.join(CASES)}; all by default")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--mindspore-python", help="a Python that has MindSpore")
    parser.add_argument("--seconds", type=float, default=0.1, help="for each run of a rate")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--data", help="a folder on a disk in which to make the data, and keep it")
    options = parser.parse_args()
    if unknown := [p for p in options.cases if not any(name.startswith(p) for name in CASES)]:
        parser.error(f"no such case: {', '.join(unknown)}")
    prefixes = [part for part in options.cases if part not in CASES]
    names = [n for n in CASES if n in options.cases or n.startswith(tuple(prefixes))]
    with tempfile.TemporaryDirectory() as scratch:
        os.makedirs(root := options.data or scratch, exist_ok=True)
        bench = Bench(options, root)
        rows = (
            row
            for name in names or CASES
            for row in (bench.scaled if CASES[name].measure == "scale" else bench.compared)(name)
        )
        try:
            table(["Case", "Way (workers)", "mploader", "Peer (workers)", "Peer's", "Ratio"], rows)
        finally:
            bench.close()
    print(_LIMITS)


if __name__ == "__main__":
    main()
