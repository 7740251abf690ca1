"""Keeps a dataset's rows in shared memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeVar, cast

import numpy as np

from mploader import checks, declared, progress, ranks
from mploader.engine.session import Session
from mploader.pipeline.bad_samples import policy_of
from mploader.pipeline.base import Operators, Pipeline, Result
from mploader.pipeline.operator import operator
from mploader.pipeline.state import Position
from mploader.pipeline.steps import Trait
from mploader.plan import build
from mploader.plan.base import Context, DeviceShare, Rows
from mploader.plan.row_cache.draw_check import Reader
from mploader.plan.row_cache.lookup import Recording
from mploader.plan.row_cache.rewrite import CacheContents, Rewriter, is_kept_by_source_row, parts_in
from mploader.plan.row_cache.versions import digest, own_files, stamps
from mploader.plan.source import Source
from mploader.plan.stages import OriginsInPlace
from mploader.transforms.combinators import as_transforms

T = TypeVar("T")


class CacheInfo(NamedTuple):
    rows: int
    bytes: int
    max_bytes: int


class _Cache:
    """What one ``cache()`` keeps, and the check that it is still of the same data."""

    def __init__(self, before: Pipeline, budget: int | None) -> None:
        self.before, self.budget = before, budget
        self.sources = [d.source for d in before._lineage() if hasattr(d, "source")]
        self.kept = CacheContents(budget)
        self.tolerant = False  # of bad samples, in the pipeline that is being planned
        self._basis: object = None
        self._on_device: tuple[CacheContents | None, object] = None, None
        self._readers: dict[object, Reader] = {}

    def reader(self, pipeline: Pipeline) -> Reader:
        """Pipelines with the same operators are one reader: a loop may build its own each time."""
        operators = tuple(dataset._step.name for dataset in pipeline._lineage())
        if operators not in self._readers:
            self._readers[operators] = Reader()
        return self._readers[operators]

    def plan(self, context: Context, is_trial: bool = False) -> Rows:
        # Origins are kept relative to this, since another plan may number its sources otherwise.
        base = context.origins.register(lambda row: f"row {row} of a cache")
        # What a function draws follows neither the seed nor the rest of the pipeline.
        own = context.but(seed=0, _operators=[])
        rows = self.before._plan(own)
        for _ in own._operators:
            context.operator_seed()
        checks_files = is_kept_by_source_row(rows)
        changeable = [
            source
            for source in self.sources
            if _shows_user_data(source) or (not checks_files and own_files(source))
        ]
        # A getter does without the cache, where it would first have to check all that data.
        is_trial |= context.probing and bool(changeable)
        kept = CacheContents(0) if is_trial else self._renewed(changeable)
        return Rewriter(context, kept, base, bool(changeable), self.tolerant).cached(rows)

    def on_device(self, dataset: Pipeline, fill: Callable[[], T]) -> T:
        """What ``fill`` has put on a device, made again whenever this cache starts empty."""
        self.plan(dataset._context())
        if self._on_device[0] is not self.kept:
            self._on_device = None, None  # so that the device never holds two
            self._on_device = self.kept, fill()
        return cast(T, self._on_device[1])

    def _renewed(self, changeable: list[Source]) -> CacheContents:
        """Return the contents, emptied if the data, a sampler or the rank has changed."""
        samplers = [dataset._sampler for dataset in self.before._lineage()]
        versions = [_version(source) for source in changeable]
        basis = (
            samplers,
            self.before._places(),
            ranks.place(),
            self.before._source_lengths(),
            versions,
        )
        if basis != self._basis:
            self.kept, self._basis = CacheContents(self.budget, ranks.proven_job()), basis
        return self.kept


def _shows_user_data(source: object) -> bool:
    return getattr(source, "changes_between_epochs", False) is True


def _version(source: Source) -> object:
    """Return a value that equals an earlier one only if the source's data is unchanged."""
    if files := own_files(source):
        return digest(stamps(files, np.arange(len(source))))
    return digest(source) or object()


class Caching(Operators[Result]):
    """The ``cache`` operator."""

    _cache: _Cache | None = None

    def _caches(self) -> list[_Cache]:
        """Returns the pipeline's caches, the last first."""
        return [cache for d in self._lineage() if (cache := getattr(d, "_cache", None))]

    def _context(self, **options: object) -> Context:
        for cache in self._caches():
            cache.tolerant = policy_of(self, probing=True) is not None
        return super()._context(**options)

    def _session(
        self, context: Context, plan: Rows | None = None, start: Position | None = None
    ) -> Session:
        """Tells the caches what only the whole pipeline knows."""
        if caches := self._caches():
            plan = self._plan(context) if plan is None else plan
            for part, repeated in parts_in(plan):
                if isinstance(part, Recording):
                    part.policy = policy_of(self, context.probing)
                if part.passes and not context.probing:
                    part.passes.reader = caches[0].reader(self)
                    part.passes.repeated |= repeated
        return super()._session(context, plan, start)

    def _reporter(self) -> Callable[[], None]:
        if not (caches := self._caches()):
            return super()._reporter()

        def describe() -> str:
            rows = caches[0].kept.rows()
            used = caches[0].kept.arena().used if rows else 0
            return f"filling the cache: {rows:,} rows, {used / 2**20:,.0f} MiB"

        return progress.reporter(describe)

    @operator("Cache", Trait.EACH_ROW)
    def cache(self, max_bytes: int | None = None, device: str | None = None) -> Result:
        """Keep the rows as they are here in shared memory, so that each is computed once.

        The order, and random transforms that come later, still change in each epoch.

        Args:
            max_bytes: The most memory to use. Rows that do not fit are computed again. By default
                it is half of the memory that the machine and the container have left.
            device: The name of a device, such as "cuda", that holds the images too. They must be
                of one size. Crops, pads, flips, scaling, erasing and mixing then run there, and
                the pipeline must end in ``to_device``.

        Raises:
            ValueError: If anything before it draws random numbers, since each epoch would get the
                same. A draw by your own code is found in the loop.

        Example:
            >>> squares = ml.NumpySlicesDataset({"n": range(4)}).map(np.square).cache()
            >>> sorted(int(n) for (n,) in squares)
            [0, 1, 4, 9]
            >>> squares.cache_info().rows
            4
        """
        if device is not None and self.is_sharded():
            raise ValueError("cache(device=) holds all ranks' rows. Call shard() after it.")
        for earlier in self._lineage():
            _check_repeatable(earlier)
        cache = _Cache(self, checks.optional_integer("max_bytes", max_bytes))
        cache.plan(self._context(probing=True), is_trial=True)  # to refuse now, and not in the loop

        def plan(context: Context) -> Rows:
            rows = cache.plan(context.but(on_device=DeviceShare()))
            held = context.on_device.held
            return build.stage(context, rows, OriginsInPlace(held)) if held else rows

        dataset = self._derive(self._columns, plan)
        vars(dataset)["_cache"] = cache
        return dataset

    def cache_info(self) -> CacheInfo:
        """Return the ``rows``, ``bytes`` and ``max_bytes`` of this pipeline's last ``cache``.

        Raises:
            ValueError: If the pipeline has no ``cache``.

        Example:
            >>> rows = ml.NumpySlicesDataset({"n": range(4)}).map(np.square).cache()
            >>> rows.cache_info().rows
            0
            >>> epoch = list(rows)
            >>> rows.cache_info().rows
            4
        """
        for cache in self._caches():
            if cache._basis is None:
                cache.plan(self._context())
            arena = cache.kept.arena()
            return CacheInfo(cache.kept.rows(), arena.used, arena.size)
        raise ValueError("this pipeline has no cache()")


def _check_repeatable(dataset: Pipeline) -> None:
    step = dataset._step
    if isinstance(inner := getattr(dataset, "source", None), Pipeline):
        if inner.is_shuffled():
            raise ValueError(
                "cache() comes after a source that is a shuffled dataset, so every epoch would get "
                "the same order. Call cache() first, on that dataset."
            )
        for each in inner._lineage():
            _check_repeatable(each)
    if step.name == "SyncWait":
        raise ValueError("cache() would hide each sync_update; call it before sync_wait")
    for label in reversed(_random_transforms(dataset)):
        raise ValueError(
            f"cache() comes after {label}, which is random, so every epoch would get the same "
            "draw. Call cache() first, and map the random transforms after it."
        )


def _random_transforms(dataset: Pipeline) -> list[str]:
    if (step := dataset._step).name != "Map":
        return []
    operations = declared.bind(step.function, *step.given)["operations"]
    parts = (part for each in as_transforms("operations", operations) for part in each.parts())
    return [part.label for part in parts if part.random]


def varies(pipeline: Pipeline) -> bool:
    """Whether a shuffle or a built-in transform makes one epoch differ from another."""
    return pipeline.is_shuffled() or any(map(_random_transforms, pipeline._lineage()))
