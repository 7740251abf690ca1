"""What sources made of a list of files share: finding the files, and ordering their rows."""

from __future__ import annotations

import copy
import functools
import glob
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np

from mploader import checks
from mploader.columns.columns import Selection, bounds_of
from mploader.plan import orders
from mploader.plan.base import OrderSeed
from mploader.plan.orders import Order
from mploader.samplers import BuiltinSampler, Population, Shuffle, row_shuffle_mode, shuffled
from mploader.sources.files import PathLike, refuse_broken_link, refuse_closed_folder, resolve
from mploader.storage.file import File
from mploader.storage.remote import RemotePath, fetch_ahead, is_url, look_up

Patterns = PathLike | Sequence[PathLike]
MOST_MIXED_FILES = 4096  # among more, a full shuffle would open a file for each row


def expand(
    name: str, patterns: Patterns, keep_order: bool = False, fetch: bool = True
) -> list[File]:
    """The files that paths, URLs and glob patterns name. Each pattern must match some.

    They are sorted, or with ``keep_order`` only those of each pattern are. A file comes once
    however many patterns match it, but a path or a pattern that is repeated repeats its files.
    With ``fetch``, remote files are downloaded now, all at once.
    """
    items = patterns if isinstance(patterns, list | tuple) else [patterns]
    given = [item for item in items if isinstance(item, str | os.PathLike)]
    if not given or len(given) < len(items):
        raise TypeError(f"{name} must be a path or a list of paths, but it is {patterns!r:.100}")
    listed = [resolve(item) if is_url(item) else item for item in given]
    look_up(listed)
    real_folder = functools.cache(os.path.realpath)

    def identity(path: PathLike) -> PathLike:
        if isinstance(path, RemotePath):
            return path
        parent, own = os.path.split(path)
        return os.path.join(real_folder(parent), own)

    found: list[PathLike] = []
    taken = Counter[PathLike]()
    asked = Counter[tuple[PathLike | None, PathLike]]()  # by each pattern, and by plain paths
    for item in listed:
        pattern = item if isinstance(item, RemotePath) else os.path.expanduser(item)
        files = sorted(_matches(name, pattern), key=str, reverse=True)
        for key, path in reversed({identity(path): path for path in files}.items()):
            asked[asker := (None if path == pattern else pattern, key)] += 1
            if asked[asker] > taken[key]:
                taken[key] += 1
                found.append(path)
    if fetch:
        fetch_ahead(found)
    return [File.at(path) for path in (found if keep_order else sorted(found, key=str))]


def _matches(name: str, pattern: str | RemotePath) -> Sequence[PathLike]:
    if pattern.is_dir() if isinstance(pattern, RemotePath) else os.path.isdir(pattern):
        raise IsADirectoryError(f"{name} {pattern} is a folder; name its files, as in {pattern}/*")
    files: Sequence[PathLike]
    if isinstance(pattern, RemotePath):
        files = [path for path in pattern.matches() if path.is_file()]
    else:
        matches = [pattern] if os.path.exists(pattern) else _glob(pattern)
        files = [path for path in matches if os.path.isfile(path)]
        for other in sorted(set(matches) - set(files)):
            refuse_broken_link(other)
    if not files:
        raise FileNotFoundError(f"{name} {pattern} matches no file")
    return files


def _glob(pattern: str) -> list[str]:
    """Match as ``glob.glob`` does, but raise for a folder that cannot be searched."""
    parts = pattern.split("/")
    for depth, part in enumerate(parts):
        above = "/".join(parts[: depth + (part == "**")])
        for place in glob.iglob(f"{above}/", recursive=True) if above else ():
            refuse_closed_folder(place, os.X_OK | os.R_OK * glob.has_magic(part))
    return glob.glob(pattern, recursive=True)


class Runs(Order):
    """Runs of neighbouring rows, such as files, in the order given or in a new one each epoch.

    ``within`` shuffles the rows inside each run.
    """

    def __init__(
        self,
        starts: np.ndarray,
        lengths: np.ndarray,
        seed: OrderSeed | None,
        within: OrderSeed | None = None,
    ) -> None:
        self.length = int(lengths.sum())
        self._starts, self._lengths, self._within = starts, lengths, within
        self._inner: dict[int, Order] = {}  # of the last runs read

        def arrange(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            chosen = np.arange(len(starts)) if seed is None else rng.permutation(len(starts))
            bounds = bounds_of(lengths[chosen])
            return chosen, bounds, starts[chosen] - bounds[:-1]

        self._arranged = orders.PerEpoch(seed or OrderSeed(0), arrange)

    def rows(self, positions: np.ndarray, epoch: int) -> np.ndarray:
        chosen, bounds, shifts = self._arranged(epoch)
        if self._within is None or not len(positions):
            return positions + shifts[bounds[1:].searchsorted(positions, "right")]
        rows = np.empty_like(positions)
        for place, where, inside in by_part(bounds, positions):
            run = int(chosen[place])
            inner = self._inner.get(run)
            if inner is None:
                inner = orders.permutation(int(self._lengths[run]), self._within.salted(run))
                self._inner = dict([*self._inner.items()][-3:]) | {run: inner}
            rows[where] = inner.rows(inside, epoch) + self._starts[run]
        return rows


class _FilesExchanged(Order):
    """In each epoch, files with equally many rows take each other's places at random."""

    def __init__(self, counts: np.ndarray, seed: OrderSeed) -> None:
        self._bounds = bounds = bounds_of(counts)
        self.length = int(bounds[-1])

        def shifts(rng: np.random.Generator) -> np.ndarray:
            mixed, partners = rng.permutation(len(counts)), np.empty(len(counts), np.int64)
            partners[counts.argsort(kind="stable")] = mixed[counts[mixed].argsort(kind="stable")]
            return bounds[partners] - bounds[:-1]

        self._shifts = orders.PerEpoch(seed, shifts)

    def rows(self, positions: np.ndarray, epoch: int) -> np.ndarray:
        return positions + self._shifts(epoch)[self._bounds[1:].searchsorted(positions, "right")]


def parts_of(bounds: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, list[int]]:
    """The part that each row is in, and those parts, each once."""
    first, last = bounds[1:].searchsorted([rows.min(), rows.max()], "right").tolist()
    if first == last:
        return np.broadcast_to(np.int64(first), len(rows)), [first]
    parts = bounds[first + 1 : last + 1].searchsorted(rows, "right")
    return parts + first, (np.flatnonzero(np.bincount(parts)) + first).tolist()


def by_part(bounds: np.ndarray, rows: np.ndarray) -> Iterator[tuple[int, Selection, np.ndarray]]:
    """Yield each part that has some of ``rows``, their places in ``rows``, and their numbers."""
    parts, touched = parts_of(bounds, rows)
    if len(touched) == 1:
        yield touched[0], slice(0, len(rows)), rows - bounds[touched[0]]
        return
    order = np.argsort(parts.astype(np.min_scalar_type(len(bounds))), kind="stable")
    groups = np.split(order, parts[order].searchsorted(touched[1:]))
    for part, group in zip(touched, groups, strict=True):
        first, last = int(group[0]), int(group[-1])
        where = slice(first, last + 1) if last - first < len(group) else group
        yield part, where, rows[where] - bounds[part]


class FileSampler(BuiltinSampler, abstract=True):
    """MindSpore's order for files with ``counts`` rows each.

    With ``equal_rows`` a shard is one run of ``ceil(rows / num_shards)`` positions, wrapping round
    to the first; or, by ``remainder``, the rows left over are dropped, or spread over the shards.
    Without it, a shard is every ``num_shards``-th file, and a shuffle deals the files anew.

    With ``runs``, the lengths of each file's pieces, a global shuffle moves only whole pieces.
    Of over ``MOST_MIXED_FILES`` it shuffles the files, and mixes a quarter of that many at a time.
    ``within_files`` shuffles the rows inside each file.
    """

    def __init__(
        self,
        counts: Sequence[int] | np.ndarray,
        shuffle: Shuffle | bool,
        num_samples: int | None = None,
        num_shards: int | None = None,
        shard_id: int | None = None,
        equal_rows: bool = True,
        *,
        runs: Sequence[np.ndarray] | None = None,
        within_files: bool = False,
        remainder: Literal["pad", "drop", "spread"] = "pad",
    ) -> None:
        super().__init__(num_samples)
        checks.shards(num_shards, shard_id)
        self.counts = np.asarray(counts, np.int64)
        self.mode = row_shuffle_mode(shuffle)
        if self.mode is Shuffle.INFILE:
            self.mode, within_files = Shuffle.FALSE, True
        self.partial = self.mode is Shuffle.PARTIAL
        self.shuffles = self.mode is not Shuffle.FALSE or within_files
        self.runs = runs if self.mode is Shuffle.GLOBAL else None
        self.within_files, self.remainder = within_files, remainder
        self.num_shards, self.shard_id = num_shards or 1, shard_id or 0
        self.shared_seed = 0 if self.num_shards > 1 else None
        self.equal_rows = checks.flag("shard_equal_rows", equal_rows)
        if not self.equal_rows and len(self.counts) < self.num_shards:
            raise ValueError(
                f"{len(self.counts)} file(s) cannot be shared among {self.num_shards} shards. "
                "Give shard_equal_rows=True to share their rows."
            )

    def keeps_every_row(self) -> bool:
        return self.num_shards == 1

    def unshuffled(self) -> FileSampler:
        twin = copy.copy(self)
        twin.shuffles, twin.mode, twin.runs, twin.within_files = False, Shuffle.FALSE, None, False
        return twin

    def settings(self) -> list[object]:
        by_rows = self.mode is Shuffle.GLOBAL and self.runs is None and not self.within_files
        if self.shuffles and not (by_rows and len(self.counts) <= MOST_MIXED_FILES):
            layout = self.counts.tolist(), [run.tolist() for run in self.runs or ()]
        else:
            layout = [] if self.equal_rows else self.counts.tolist(), []
            if self.num_shards == 1:
                return super().settings()
        shard = self.num_shards, self.shard_id, self.equal_rows, self.remainder
        return [self.mode, self.within_files, shard, layout]

    def order(self, population: Population) -> Order:
        order, shard, shards = self._unsharded(population), self.shard_id, self.num_shards
        total = order.length
        if shards == 1:
            return order
        if not self.equal_rows and self.mode and not population.first_rules:
            order = orders.Composed(order, _FilesExchanged(self.counts, population.seed.salted(1)))
        if not self.equal_rows:  # its own stretch of keys, so that ranks augment differently
            start, length = -(-2 * shard * population.size // max(total, 1)) * total, total
        elif self.remainder == "spread":
            start = shard * total // shards
            length = (shard + 1) * total // shards - start
        else:
            length = total // shards if self.remainder == "drop" else -(-total // shards)
            start = shard * length
        return orders.Composed(orders.Strided(total, start, 1, length), order)

    def _unsharded(self, population: Population) -> Order:
        ours = slice(None) if self.equal_rows else slice(self.shard_id, None, self.num_shards)
        seed, starts = population.seed, bounds_of(self.counts)[:-1][ours]
        if self.runs is not None:
            runs = self.runs[ours]
            firsts = [start + bounds_of(run)[:-1] for start, run in zip(starts, runs, strict=True)]
            return Runs(np.concatenate(firsts), np.concatenate(runs), seed)
        if self.mode is Shuffle.FILES or self.within_files:
            outer = seed if self.mode else None
            return Runs(starts, self.counts[ours], outer, seed if self.within_files else None)
        counts = self.counts[ours]
        if self.mode is Shuffle.GLOBAL and len(counts) > MOST_MIXED_FILES and counts.any():
            files = Runs(starts, counts, seed)
            size = -(-files.length // -(-4 * len(counts) // MOST_MIXED_FILES))
            return orders.Composed(orders.ShuffledChunks(files.length, size, seed.salted(0)), files)
        if self.equal_rows or self.num_shards == 1:
            size = population.size
            return shuffled(size, seed, self.partial) if self.shuffles else orders.Span(0, size)
        files = Runs(starts, counts, None)
        if self.shuffles:
            return orders.Composed(shuffled(files.length, seed, self.partial), files)
        return files
