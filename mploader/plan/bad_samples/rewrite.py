"""Rewrites a finished plan so that it passes over bad samples. The default mode never comes here.

A gap is closed only after every step that counts rows, such as a ``zip``, ``split``, ``take`` or
``shard``. So pairs stay pairs, and a stand-in is one of the pipeline's own rows.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from mploader.plan import build, nodes, streams
from mploader.plan.bad_samples.bisect import (
    Level,
    MaskingParallel,
    MaskingStage,
    Substitute,
    Trim,
    reach_for,
)
from mploader.plan.bad_samples.drop_or_fill import (
    Account,
    Closing,
    DropOrFill,
    FlatMapWithGaps,
    IterableWithGaps,
    ZipWithGaps,
)
from mploader.plan.bad_samples.full_batches import Anchor, Batches, Refilled, Thinned, has_batches
from mploader.plan.bad_samples.policy import BadSamplePolicy, Fault
from mploader.plan.base import ENDLESS, Node, Plan, Rows, Stage, Stream, parts_of
from mploader.plan.grouping import Batched, FetchGroups
from mploader.plan.iterable import Iterated
from mploader.plan.row_cache.lookup import Recording
from mploader.plan.sharding import PaddingMarks, ShardStream
from mploader.plan.stages import Select


@dataclass(frozen=True)
class _Later:
    """What the later steps of the plan do with these rows."""

    counts: bool = False  # their number must not change
    divides: bool = False  # some of them are not this pipeline's own
    pairs: bool = False  # each belongs with the row of another dataset
    stacks: bool = False  # they are batches, and must be equally large


class Guard:
    def __init__(self, policy: BadSamplePolicy, report: Callable[[Fault], None]) -> None:
        self.policy, self.account = policy, Account(report)
        self.closing = Closing.FILL if policy.replaces else Closing.DROP

    def root(self, plan: Rows, delivered: int, anchor: Anchor | None) -> Rows:
        """``plan``, guarded, from where it was after ``delivered`` rows."""
        if isinstance(plan, Stream):
            rows = self._stream(plan, _Later())
            return build.window(rows, delivered, None) if delivered else rows
        if not self.policy.replaces and (whole := Batches.of(plan)):
            return Refilled(
                whole, self._level(whole.batched.child), self.account, delivered, anchor
            )
        start = anchor.batch if anchor else delivered
        closed = self._positions(plan, _Later(), start)
        return closed if self.policy.replaces else Thinned(closed, plan.length, delivered, start)

    def _level(self, plan: Plan) -> Level:
        return Level(self.policy, _are_batches(plan), _markers(plan))

    def _account(self, rows: Rows) -> Account:
        if isinstance(rows, Stream):
            return replace(self.account, samples=rows.length)
        samples, size = _samples_in(rows)
        return replace(self.account, samples=samples, batch_size=size)

    def _closing(self, later: _Later) -> Closing:
        return Closing.MARK if later.counts else self.closing

    def _positions(self, node: Node, later: _Later, start: int = 0) -> DropOrFill:
        level, account, closing = self._level(node), self._account(node), self._closing(later)
        feed: Rows = self._node(node, later)
        if closing is Closing.FILL:  # in the worker, which can look back past a resumed start
            assert isinstance(feed, Node)
            feed, closing = Substitute(feed, level, reach_for(account.batch_size)), Closing.DONE
        feed = build.window(feed, start, None) if start else feed
        return DropOrFill(MaskingParallel(feed, (), level), level, closing, account)

    def _node(self, node: Any, later: _Later) -> Any:
        """With a ``Substitute`` under each of the first batchings."""
        if not has_batches(node):
            return node
        if isinstance(node, Batched) and not has_batches(node.child):
            spare = self._spare(node.child, later, node.drop_remainder)
            batched = Batched(spare, node.size, node.drop_remainder, node.numbered)
            return nodes.Mapped(batched, Trim()) if spare.marks else batched
        later = _Later(
            later.counts,
            later.divides or isinstance(node, nodes.Reordered | nodes.Zipped),
            later.pairs or isinstance(node, nodes.Zipped),
            later.stacks or isinstance(node, Batched),
        )
        return node.with_children(self._node(child, later) for child in node.children)

    def _spare(self, rows: Node, later: _Later, must_be_full: bool) -> Substitute:
        trims = not (self.policy.replaces or must_be_full or later.stacks or later.pairs)
        reach = reach_for(1) if self.policy.replaces and not later.divides else 0
        return Substitute(rows, self._level(rows), reach, not later.pairs, trims)

    def _stream(self, plan: Any, later: _Later) -> Rows:
        if isinstance(plan, streams.Parallel):
            return self._parallel(plan, later)
        if isinstance(plan, Iterated):
            return self._with_gaps_closed(IterableWithGaps(plan, self.policy), plan, plan, later)
        if plan.makes_batches:
            if later.pairs or later.divides:  # a gap would shift rows from one batch to the next
                return plan
            later = _Later()
        if plan.counts_rows:
            return self._counter(plan, later)
        twin = plan.with_children(self._stream(child, later) for child in plan.children)
        if isinstance(plan, streams.FlatMapStream) and not later.pairs:
            return FlatMapWithGaps(
                plan, twin.child, self._level(plan.child), self._account(plan.child)
            )
        if isinstance(plan, streams.Local) and _can_fail(plan):
            twin.stage = MaskingStage(plan.stage, self._level(plan))
            return self._with_gaps_closed(twin, plan, plan.child, later)
        return twin

    def _with_gaps_closed(
        self, damaged: Stream, plan: Plan, given: Rows, later: _Later
    ) -> DropOrFill:
        return DropOrFill(damaged, self._level(plan), self._closing(later), self._account(given))

    def _counter(self, plan: Any, later: _Later) -> Rows:
        pairs = isinstance(plan, streams.ZipStream)
        divides = isinstance(plan, streams.Part) or bool(getattr(plan, "start", 0))
        inner = replace(later, counts=True, pairs=later.pairs or pairs)
        inner = replace(inner, divides=later.divides or divides)
        twin = plan.with_children(self._stream(child, inner) for child in plan.children)
        if pairs:
            twin = ZipWithGaps(twin.children)
        elif isinstance(twin, Recording):
            twin.guarded = True
        if later.counts:
            return twin
        return DropOrFill(twin, self._level(plan), self.closing, self.account, marked=True)

    def _parallel(self, plan: streams.Parallel, later: _Later) -> Rows:
        feed = plan.feed
        if isinstance(feed, Node) and not plan.stages:
            if self._closing(later) is Closing.DROP and (whole := Batches.of(feed)):
                return Refilled(whole, self._level(whole.batched.child), self.account, 0, None)
            return self._positions(feed, later)
        full = getattr(feed, "drop_remainder", False)
        stages = [each for stage in plan.stages for each in self._stages(stage, later, full)]
        rows = self._node(feed, later) if isinstance(feed, Node) else self._stream(feed, later)
        closed = self._with_gaps_closed(
            MaskingParallel(rows, stages, self._level(plan)), plan, feed, later
        )
        if isinstance(fetch := plan.stages[0] if plan.stages else None, FetchGroups):
            closed.account = replace(self.account, samples=_samples_in(fetch.node)[0])
        return closed

    def _stages(self, stage: Any, later: _Later, must_be_full: bool) -> list[Stage]:
        if not stage.reads:
            return [stage]
        fetch = copy.copy(stage)
        groups = isinstance(stage, FetchGroups)
        if groups and not has_batches(stage.node):
            fetch.node = self._spare(stage.node, later, must_be_full)
        else:
            fetch.node = self._node(stage.node, replace(later, divides=True, stacks=groups))
        fetch.reads = (fetch.node,)
        return [fetch, Trim()] if getattr(fetch.node, "marks", False) else [fetch]


def _are_batches(plan: Plan) -> bool:
    return any(
        each.makes_batches or any(stage.makes_batches for stage in each.own_stages())
        for each in plan.walk()
    )


def _can_fail(plan: streams.Local) -> bool:
    """Whether a sample can be to blame. Trivial work on batches only arranges them."""
    return not isinstance(plan.stage, Select) and not (plan.stage.trivial and _are_batches(plan))


def _markers(plan: Plan) -> tuple[str, ...]:
    """The present names of the ``padded_column``s."""
    names: set[str | None] = set()
    for each in parts_of(plan):
        if isinstance(each, PaddingMarks | ShardStream):
            names.add(each.name if isinstance(each, PaddingMarks) else each.marker)
        elif isinstance(each, Select):
            names |= {new for new, old in each.sources.items() if old in names}
    return tuple(filter(None, names))


def _samples_in(node: Any) -> tuple[int, int]:
    """In all, and at each position."""
    if not has_batches(node):
        return node.length, 1
    inner = [_samples_in(child) for child in node.children]
    samples, size = sum(count for count, _ in inner), max(size for _, size in inner)
    if isinstance(node, Batched):
        return samples, size * node.size
    if isinstance(node, nodes.Mapped | nodes.Concatenated):
        return samples, size
    return min(node.length * size, ENDLESS), size
