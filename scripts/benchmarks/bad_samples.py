"""Times the modes for bad samples beside the default, on generated data.

python scripts/benchmarks/bad_samples.py [pipelines] [loaders]
"""

from __future__ import annotations

import logging
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from cifar import ours
from timing import rate, table

import mploader as ml
from mploader.cli.targets import write_random_cifar

MODES = ("return", "replace", "skip")


class Vectors:
    """512-byte samples, of which every ``bad_every``-th fails."""

    def __init__(self, bad_every: int = 0) -> None:
        self.rows, self.bad_every = np.zeros((50_000, 128), np.float32), bad_every

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        if self.bad_every and index % self.bad_every == 0:
            raise OSError("bad")
        return self.rows[index], index


def pipelines(folder: Path) -> dict[str, Callable[[int], Any]]:
    write_random_cifar(folder)

    def streamed(bad_every: int) -> Any:
        rows = Vectors(bad_every)
        numbers = ml.GeneratorDataset(lambda: iter(range(len(rows))), "n")
        return numbers.map(lambda n: rows[int(n)], "n", ["x", "n"]).batch(256)

    return {
        "CIFAR, augmented": lambda bad: None if bad else ours(folder, 256),
        "Python rows": lambda bad: ml.GeneratorDataset(Vectors(bad), ["x", "n"]).batch(256),
        "A stream and a map": streamed,
    }


def loaders(_: Path) -> dict[str, Callable[[int], Any]]:
    def loader(workers: int) -> Callable[[int], Any]:
        options: Any = {"num_workers": workers, "persistent_workers": workers > 0}
        return lambda bad: ml.DataLoader(Vectors(bad), 256, True, **options)

    return {"DataLoader, no workers": loader(0), "DataLoader, 2 workers": loader(2)}


def measured(build: Callable[[int], Any], mode: str, bad_every: int) -> object:
    ml.config.set_error_samples_mode(mode)
    batches = build(bad_every)
    return "" if batches is None else rate(lambda: batches, seconds=0.2)


def main() -> None:
    logging.disable(logging.WARNING)
    columns = [(mode, 0) for mode in MODES] + [(mode, 1000) for mode in MODES[1:]]
    groups = [each for each in (pipelines, loaders) if each.__name__ in sys.argv[1:]]
    with tempfile.TemporaryDirectory() as folder:
        cases = [
            case for each in groups or (pipelines, loaders) for case in each(Path(folder)).items()
        ]
        table(
            ["Samples/s", *(mode + ", 0.1% bad" * bool(bad) for mode, bad in columns)],
            ([name, *(measured(build, *column) for column in columns)] for name, build in cases),
        )


if __name__ == "__main__":
    main()
