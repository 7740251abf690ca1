"""Keeps a dataset's rows in shared memory."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from mploader import checks, declared, ranks
from mploader.declared import Declared
from mploader.pipeline.base import Pipeline
from mploader.pipeline.operator import operator
from mploader.plan.base import Context, Rows
from mploader.plan.cache import Kept, Rewriter
from mploader.transforms.combinators import as_transforms

if TYPE_CHECKING:
    from mploader.pipeline.dataset import Dataset


_numbers = itertools.count()


class CacheInfo(NamedTuple):
    rows: int
    bytes: int
    max_bytes: int


class _Cache:
    def __init__(self, before: Pipeline, budget: int | None) -> None:
        self.before, self.budget = before, budget
        self._kept: Kept | None = None
        self._choices: object = None
        self._before_shard = False
        # Two caches can be described alike, and differ in what their functions hold. Ranks run one
        # program, so they build them in one order.
        self._number = next(_numbers)

    def kept(self, before_shard: bool = False) -> Kept:
        """It starts empty again if an earlier step has got another sampler, or another rank."""
        self._before_shard = self._before_shard or before_shard
        samplers = [dataset._sampler for dataset in self.before._lineage()]
        choices = samplers, self.before._places(), self._before_shard and ranks.job()
        if self._kept is None or choices != self._choices:
            self._kept, self._choices = Kept(self.budget, self._name_among_ranks()), choices
        return self._kept

    def _name_among_ranks(self) -> object:
        """None unless every rank must compute the same rows.

        Whatever precedes a shard must. So does built-in work after one, but the user's functions
        there might depend on the rank.
        """
        before, job = self.before, ranks.job()
        if job is None:
            return None
        if not self._before_shard:
            plan = before._plan(before._context(probing=True))
            if not before.is_sharded() or plan.has_user_code():
                return None
        sources = [dataset for dataset in before._lineage() if isinstance(dataset, Declared)]
        paths = [os.fspath(p) for source in sources for p in _paths(source.arguments().values())]
        described = repr((before._identity().steps, before._identity().batch_sizes, paths))
        return job, described, self._number

    def plan(self, context: Context, kept: Kept | None = None) -> Rows:
        rewriter = Rewriter(context, kept or self.kept(context.before_shard))
        # Kept rows outlive a change of seed, so what Python functions draw must not follow it.
        return rewriter.cached(self.before._plan(context.but(seed=0)))


def _paths(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        listed = value if isinstance(value, list | tuple) else [value]
        yield from (item for item in listed[:1000] if isinstance(item, str | os.PathLike))


class Caching(Pipeline):
    _cache: _Cache | None = None

    @operator("Cache")
    def cache(self, max_bytes: int | None = None) -> Dataset:
        """Keep the rows as they are here in shared memory, so that each is computed once.

        The order, and random transforms that come later, still change in each epoch. Rows that do
        not fit in ``max_bytes`` are computed again. By default that is half of the memory which the
        machine and the container have left. Ranks on one machine share the cache.
        """
        for dataset in self._lineage():
            _check_repeatable(dataset)
        cache = _Cache(self, checks.optional_integer("max_bytes", max_bytes))
        cache.plan(self._context(probing=True), Kept(0))  # to refuse now, and not in the loop
        dataset = self._derive(self._columns, cache.plan)
        dataset._cache = cache
        return dataset

    def cache_info(self) -> CacheInfo:
        """What the last ``cache`` of this pipeline holds so far."""
        for dataset in self._lineage():
            if cache := getattr(dataset, "_cache", None):
                kept = cache.kept()
                return CacheInfo(kept.rows(), kept.arena.used, kept.arena.size)
        raise ValueError("this pipeline has no cache()")


def _check_repeatable(dataset: Pipeline) -> None:
    step = dataset._step
    if step.name == "SyncWait":
        raise ValueError("cache() would hide each sync_update; call it before sync_wait")
    if step.name == "Map":
        operations = declared.bind(step.function, *step.given)["operations"]
        for transform in as_transforms("operations", operations):
            for part in reversed([part for part in transform.parts() if part.random]):
                raise ValueError(
                    f"cache() comes after {part.label}, which is random, so every epoch would get "
                    "the same draw. Call cache() first, and map the random transforms after it."
                )
