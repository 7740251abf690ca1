"""What sources made of a list of files share: finding the files, and ordering their rows."""

from __future__ import annotations

import glob
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from mploader import checks
from mploader.blocks.columns import bounds_of
from mploader.pipeline.source import check_shards
from mploader.plan import orders
from mploader.plan.base import OrderSeed
from mploader.plan.orders import Order
from mploader.samplers import BuiltinSampler, Population, Shuffle
from mploader.sources.files import DataFile, PathLike

Patterns = PathLike | Sequence[PathLike]


def expand(name: str, patterns: Patterns) -> list[DataFile]:
    """The files that paths and glob patterns name, sorted. Each pattern must match some."""
    listed: Any = patterns if isinstance(patterns, list | tuple) else [patterns]
    if not listed or not all(isinstance(item, str | os.PathLike) for item in listed):
        raise TypeError(f"{name} must be a path or a list of paths, but it is {patterns!r:.100}")
    found: list[str] = []
    for pattern in (os.path.expanduser(item) for item in listed):
        if os.path.isdir(pattern):
            raise IsADirectoryError(
                f"{name} {pattern} is a folder; name its files, as in {pattern}/*"
            )
        matches = [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True)
        if not (files := [path for path in matches if os.path.isfile(path)]):
            raise FileNotFoundError(f"{name} {pattern} matches no file")
        found += files
    return [DataFile.at(path) for path in sorted(found)]


class Runs(Order):
    """Runs of neighbouring rows, such as files, in the order given or in a new one each epoch."""

    def __init__(self, starts: np.ndarray, lengths: np.ndarray, seed: OrderSeed | None) -> None:
        self.length = int(lengths.sum())

        def arrange(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
            chosen = np.arange(len(starts)) if seed is None else rng.permutation(len(starts))
            bounds = bounds_of(lengths[chosen])
            return bounds[1:], starts[chosen] - bounds[:-1]

        self._arranged = orders.PerEpoch(seed or OrderSeed(0), arrange)

    def rows(self, positions: np.ndarray, epoch: int) -> np.ndarray:
        ends, shifts = self._arranged(epoch)
        return positions + shifts[ends.searchsorted(positions, "right")]


class FileSampler(BuiltinSampler, abstract=True):
    """MindSpore's order for files with ``counts`` rows each.

    With ``equal_rows`` a shard is one run of ``ceil(rows / num_shards)`` positions, wrapping round
    to the first. Without it, a shard is every ``num_shards``-th file.
    """

    def __init__(
        self,
        counts: Sequence[int] | np.ndarray,
        shuffle: Shuffle | bool,
        num_samples: int | None = None,
        num_shards: int | None = None,
        shard_id: int | None = None,
        equal_rows: bool = True,
    ) -> None:
        super().__init__(num_samples)
        check_shards(num_shards, shard_id)
        self.counts = np.asarray(counts, np.int64)
        self.mode = Shuffle.GLOBAL if shuffle is True else Shuffle(shuffle)
        self.shuffles = self.mode is not Shuffle.FALSE
        self.num_shards, self.shard_id = num_shards or 1, shard_id or 0
        self.shared_seed = 0 if self.num_shards > 1 else None
        self.equal_rows = checks.flag("shard_equal_rows", equal_rows)
        if not self.equal_rows and len(self.counts) < self.num_shards:
            raise ValueError(
                f"{len(self.counts)} file(s) cannot be shared among {self.num_shards} shards. "
                "Give shard_equal_rows=True to share their rows."
            )

    def order(self, population: Population) -> Order:
        ours = slice(None) if self.equal_rows else slice(self.shard_id, None, self.num_shards)
        file_seed = population.seed if self.mode is Shuffle.FILES else None
        order: Order = orders.Span(0, population.size)
        if file_seed or not self.equal_rows:
            order = Runs(bounds_of(self.counts)[:-1][ours], self.counts[ours], file_seed)
        if self.mode is Shuffle.GLOBAL:
            order = orders.Composed(orders.permutation(order.length, population.seed), order)
        if not self.equal_rows:  # its own stretch of keys, so that ranks augment differently
            return orders.Composed(
                orders.Strided(order.length, self.shard_id * order.length, 1, order.length), order
            )
        length = -(-order.length // self.num_shards)
        return orders.Composed(
            orders.Strided(order.length, self.shard_id * length, 1, length), order
        )
