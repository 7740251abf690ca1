"""The operator that divides a dataset into parts that never overlap."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np

from mploader import checks
from mploader.pipeline import arguments
from mploader.pipeline.base import Operators, Pipeline, Result
from mploader.pipeline.operator import operator
from mploader.pipeline.steps import Trait
from mploader.plan import build, dealing, nodes, orders, splitting
from mploader.plan.base import ENDLESS, Context, Node, OrderSeed, Rows
from mploader.plan.source import Read
from mploader.plan.splitting import Checksums, Numbering, RepeatedRows

_BUFFER_ROWS = 1000  # reshuffles a part of a stream that had to be read in order


class _Cut(NamedTuple):
    """Which rows a split divides: the source's, or as in the files of 0.1, those of one order."""

    seed: int
    of_source: bool

    @property
    def order(self) -> OrderSeed:
        return OrderSeed(self.seed, frozen=True)

    def fixed(self, context: Context) -> Context:
        """Return the context of a plan that gives the same rows, in one order, in every epoch."""
        if self.of_source:
            return context.but(in_order=True, choice=self.order, shuffles={})
        return context.but(order=self.order)


class _Listing(NamedTuple):
    numbering: Numbering
    checksums: list[Checksums]


class Splitting(Operators[Result]):
    """The ``split`` operator."""

    def split(
        self, sizes: Sequence[int] | Sequence[float], randomize: bool = True, seed: int = 0
    ) -> tuple[Result, ...]:
        """Divide the rows into parts that never overlap, whether or not the source shuffles.

        If this dataset is shuffled, each part gets a new order in each epoch. A stream is read
        once now, and a Python iterable twice, to learn which rows it has.

        Args:
            sizes: The rows in each part, or fractions that add up to 1.
            randomize: Whether the parts are random choices. If not, they are runs of the source's
                rows, so the last part holds the end.
            seed: Decides which part a row is in, alike in every epoch, process and run.

        Raises:
            ValueError: If a row could fall into two parts, as after ``repeat`` or sharding.

        Example:
            >>> days = ml.NumpySlicesDataset({"day": range(10)})
            >>> train, test = days.split([8, 2], randomize=False)
            >>> sorted(int(day) for (day,) in test)
            [8, 9]
        """
        self._check_not_sharded()
        cut = _Cut(checks.integer("seed", seed), True)
        try:
            self._check_rows_come_once()
            total = self._rows_to_cut(cut)
        except RepeatedRows:
            if randomize or self.is_shuffled():
                raise
            # Nothing is random, so this is a sequence of the user's own making, cut where asked.
            total = self._rows_to_cut(cut := cut._replace(of_source=False))
        counts = arguments.split_sizes(sizes, total)
        parts = range(len(counts))
        return tuple(self._part(counts, part, randomize, seed, cut.of_source) for part in parts)

    def _rows_to_cut(self, cut: _Cut) -> int:
        rows = self._plan(cut.fixed(self._context(probing=True)))
        return rows.length if isinstance(rows, Node) else len(self._listing(cut).numbering)

    @operator("Split", Trait.ORDER_FREE)
    def _part(
        self, sizes: Sequence[int], part: int, randomize: bool, seed: int, of_source: bool = False
    ) -> Result:
        self._check_not_sharded()
        start = sum(sizes[: checks.integer("part", part, 0, len(sizes) - 1)])
        ranks, total = range(start, start + sizes[part]), sum(sizes)
        cut = _Cut(checks.integer("seed", seed), checks.flag("of_source", of_source))
        order: orders.Order = orders.Span(0, total)
        if checks.flag("randomize", randomize):
            order = orders.permutation(total, cut.order.salted(total))
        chosen = orders.Composed(orders.Span(ranks.start, len(ranks)), order)

        @functools.cache
        def rising() -> range | np.ndarray:
            return np.sort(chosen.rows(np.arange(len(ranks)), 0)) if randomize else ranks

        def plan(context: Context) -> Rows:
            free = cut.of_source and not context.in_order and self._may_come_in_any_order()
            trial = self._plan(self._context(probing=True).but(choice=cut.order)) if free else None
            # A stream keeps its own shuffle, which mixes it better than a buffer would.
            free = free and not isinstance(trial, Node)
            base = context.origins.upcoming
            rows = self._plan(context.but(choice=cut.order) if free else cut.fixed(context))
            if isinstance(rows, Node):
                _check_total(total, rows.length)
                in_blocks = (
                    self.is_shuffled() and not context.in_order and dealing.is_in_blocks(rows)
                )
                rows = dealing.part(rows, rising()) if in_blocks else nodes.Reordered(rows, chosen)
            else:
                numbering, checksums = self._listing(cut)
                _check_total(total, len(numbering))
                rows = splitting.checked(rows, checksums, context.order, False)
                rows = splitting.StreamPart(rows, base, numbering, order, ranks)
            mixed = not self.is_shuffled() or (free and not self._has_step("FlatMap"))
            return rows if mixed else build.shuffle(context, rows, _BUFFER_ROWS)

        return self._derive(self._columns, plan)

    def _check_not_sharded(self) -> None:
        if self.is_sharded():
            raise ValueError("split before sharding, or each rank would have its own split")

    def _check_rows_come_once(self) -> None:
        if any(dataset._repeat_count not in (None, 1) for dataset in self._lineage()):
            if self._known_length() == ENDLESS:
                raise ValueError("an endless dataset cannot be split. Split it before repeat().")
            raise RepeatedRows.of("the dataset is repeated", "Split it before repeat()")
        whole = [*_whole_sources(self)]
        if len(set(map(id, whole))) < len(whole):
            remedy = "Split the source first, and concat what you make of each part"
            raise RepeatedRows.of("a concat holds one source twice", remedy)

    def _may_come_in_any_order(self) -> bool:
        """Whether it has the same rows, with the same origins, however its sources shuffle."""
        datasets = list(self._lineage())
        reshuffles = self._has_step("Shuffle") or self._has_step("Split")
        if self._has_step("FlatMap") and reshuffles:  # rows with one origin must keep their order
            return False
        return all(
            d._is_order_free() and not (d._sampler is not None and d._sampler.picks_at_random())
            for d in datasets
        )

    def _listing(self, cut: _Cut) -> _Listing:
        if cut not in self._listings:
            self._listings[cut] = self._list_rows(cut)
        return self._listings[cut]

    def _list_rows(self, cut: _Cut) -> _Listing:
        """Find which rows a stream has, by reading it unless they are all those of its sources."""
        rows = self._plan(cut.fixed(self._context(probing=True)))
        leaves = [plan for plan in rows.walk() if not plan.children]
        reads = [plan for plan in leaves if isinstance(plan, Read)]
        samplers = [d._sampler for d in self._lineage() if d._sampler is not None]
        if (
            cut.of_source
            and self._may_come_in_any_order()
            and all(sampler.only_reorders() for sampler in samplers)
            and reads == leaves
            and rows.length == sum(read.length for read in reads)
        ):
            origins = [np.arange(read.length) + read.first_origin for read in reads]
            return _Listing(Numbering(np.concatenate(origins)), [])
        checksums = [Checksums(iterable.label) for iterable in splitting.iterables_in(rows)]
        for seed in range(2 if checksums else 1):
            context, origins = cut.fixed(Context(0, OrderSeed(0), probing=True)), []
            rows = splitting.checked(self._plan(context), checksums, OrderSeed(seed), True)
            with closing(self._session(context, splitting.OriginList(rows, 0, origins))) as session:
                list(session.blocks(0))
        for each in checksums:
            each.compare_passes()
        numbering = Numbering(np.concatenate([np.zeros(0, np.int64), *origins]))
        if cut.of_source and numbering.has_repeats() and not self._has_step("FlatMap"):
            if self._has_step("Pack") or self._has_step("Unbatch"):
                raise RepeatedRows.of("pack or unbatch has cut rows into several", "Split first")
            if self._has_step("Mix"):
                raise RepeatedRows.of("the mix repeats rows", "Split each of its datasets first")
            raise RepeatedRows.by_sampler()
        return _Listing(numbering, checksums)


def _check_total(total: int, found: int) -> None:
    if found != total:
        raise ValueError(f"split divided {total} rows, but the dataset now has {found}")


def _keeps_some(dataset: Pipeline) -> bool:
    return Trait.COUNT_VARIES in dataset._step.traits or dataset._step.name == "Split"


def _whole_sources(dataset: Pipeline) -> Iterator[Pipeline]:
    """The sources that give ``dataset`` all of their rows, each as often as it does."""
    traits = dataset._step.traits
    if not dataset._children:
        yield dataset
    elif dataset._sampler is None and Trait.ORDER_FREE in traits and not _keeps_some(dataset):
        for child in dataset._children:
            yield from _whole_sources(child)
