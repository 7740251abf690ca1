"""Keeps a dataset's rows in shared memory."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from mploader import checks, declared
from mploader.pipeline.base import Pipeline
from mploader.pipeline.operator import operator
from mploader.plan.base import Context, Rows
from mploader.plan.cache import Kept, Rewriter
from mploader.transforms.combinators import as_transforms

if TYPE_CHECKING:
    from mploader.pipeline.dataset import Dataset


class CacheInfo(NamedTuple):
    rows: int
    bytes: int
    max_bytes: int


class _Cache:
    def __init__(self, before: Pipeline, budget: int | None) -> None:
        self.before, self.budget = before, budget
        self._kept: Kept | None = None
        self._choices: object = None

    @property
    def kept(self) -> Kept:
        """It starts empty again if an earlier step has got another sampler, or another rank."""
        choices = [d._sampler for d in self.before._lineage()], self.before._places()
        if self._kept is None or choices != self._choices:
            self._kept, self._choices = Kept(self.budget), choices
        return self._kept

    def plan(self, context: Context, kept: Kept | None = None) -> Rows:
        rewriter = Rewriter(context, kept or self.kept)
        # Kept rows outlive a change of seed, so what Python functions draw must not follow it.
        return rewriter.cached(self.before._plan(context.but(seed=0)))


class Caching(Pipeline):
    _cache: _Cache | None = None

    @operator("Cache")
    def cache(self, max_bytes: int | None = None) -> Dataset:
        """Keep the rows as they are here in shared memory, so that each is computed once.

        The order, and random transforms that come later, still change in each epoch. Rows that do
        not fit in ``max_bytes`` are computed again. By default that is half of the memory which the
        machine and the container have left, divided among the ranks.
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
                kept = cache.kept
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
