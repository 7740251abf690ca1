"""Rewrites a finished plan so that it passes over bad samples. The default mode never comes here.

A gap is closed only after every step that counts rows, such as a ``zip``, ``split``, ``take`` or
``shard``. So pairs stay pairs, and a stand-in is one of the pipeline's own rows.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from mploader.plan import build, nodes, streams
from mploader.plan.bad_samples.drop_or_fill import (
    BudgetSpec,
    DropOrFill,
    FlatMapWithGaps,
    GapAction,
    IterableWithGaps,
    ZipWithGaps,
)
from mploader.plan.bad_samples.full_batches import (
    Batches,
    SkipOffset,
    SkippingBatches,
    SkippingRows,
    has_batches,
)
from mploader.plan.bad_samples.masking import (
    MaskingParallel,
    MaskingStage,
    Recovery,
    Substitute,
    Trim,
    reach_for,
)
from mploader.plan.bad_samples.policy import BadSamplePolicy, Fault
from mploader.plan.base import ENDLESS, Node, Plan, Rows, Stage, Stream, parts_of
from mploader.plan.flat_map import FlatMapStream
from mploader.plan.grouping import Batched, FetchGroups
from mploader.plan.iterable import Iterated
from mploader.plan.row_cache.lookup import Recording
from mploader.plan.sharding import PaddingMarks, ShardStream
from mploader.plan.source import Read
from mploader.plan.splitting import Part
from mploader.plan.stages import Fetch, Select
from mploader.plan.zipping import ZipStream


@dataclass(frozen=True)
class _Later:
    """What the later steps of the plan do with these rows."""

    counts: bool = False  # their number must not change
    divides: bool = False  # some of them are not this pipeline's own
    pairs: bool = False  # each belongs with the row of another dataset
    stacks: bool = False  # they are batches, and must be equally large


def _reads(plan: Plan) -> Iterator[Read]:
    if isinstance(plan, Read):
        yield plan
    for child in plan.children:
        yield from _reads(child)


class BadSampleRewriter:
    """Rewrites a plan under one policy, and has each fault passed to ``report``."""

    def __init__(self, policy: BadSamplePolicy, report: Callable[[Fault], None]) -> None:
        self.policy, self.limits = policy, BudgetSpec(report)
        self.action = GapAction.FILL if policy.replaces else GapAction.DROP

    def root(self, plan: Rows, delivered: int, offset: SkipOffset | None) -> Rows:
        """Returns the rewritten plan, which goes on after ``delivered`` rows."""
        for read in _reads(plan):
            read.be_strict()
        if isinstance(plan, Stream):
            rows: Rows = self._stream(plan, _Later())
            return build.window(rows, delivered, None) if delivered else rows
        if not self.policy.replaces and (whole := Batches.of(plan)):
            return SkippingBatches(
                whole, self._recovery(whole.batched.child), self.limits, delivered, offset
            )
        start = offset.batch if offset else delivered
        closed = self._positions(plan, _Later(), start)
        return (
            closed if self.policy.replaces else SkippingRows(closed, plan.length, delivered, start)
        )

    def _recovery(self, plan: Plan) -> Recovery:
        return Recovery(self.policy, _are_batches(plan), _markers(plan))

    def _limits(self, rows: Rows) -> BudgetSpec:
        if isinstance(rows, Stream):
            return replace(self.limits, samples=rows.length)
        samples, size = _samples_in(rows)
        return replace(self.limits, samples=samples, batch_size=size)

    def _action(self, later: _Later) -> GapAction:
        return GapAction.MARK if later.counts else self.action

    def _positions(self, node: Node, later: _Later, start: int = 0) -> DropOrFill:
        recovery, limits, action = self._recovery(node), self._limits(node), self._action(later)
        feed: Rows = self._node(node, later)
        if action is GapAction.FILL:  # in the worker, which can look back past a resumed start
            assert isinstance(feed, Node)
            feed, action = Substitute(feed, recovery, reach_for(limits.batch_size)), GapAction.DONE
        feed = build.window(feed, start, None) if start else feed
        return DropOrFill(MaskingParallel(feed, (), recovery), recovery, action, limits)

    def _node(self, node: Node, later: _Later) -> Node:
        """Returns the node with a ``Substitute`` under each of its first batchings."""
        if not has_batches(node):
            return node
        if isinstance(node, Batched) and not has_batches(node.child):
            substitute = self._substitute(node.child, later, node.drop_remainder)
            batched = Batched(substitute, node.size, node.drop_remainder, node.numbered)
            return nodes.Mapped(batched, Trim()) if substitute.marks else batched
        later = _Later(
            later.counts,
            later.divides or isinstance(node, nodes.Reordered | nodes.Zipped),
            later.pairs or isinstance(node, nodes.Zipped),
            later.stacks or isinstance(node, Batched),
        )
        return node.with_children(self._node(child, later) for child in node.children)

    def _substitute(self, rows: Node, later: _Later, must_be_full: bool) -> Substitute:
        trims = not (self.policy.replaces or must_be_full or later.stacks or later.pairs)
        reach = reach_for(1) if self.policy.replaces and not later.divides else 0
        return Substitute(rows, self._recovery(rows), reach, not later.pairs, trims)

    def _stream(self, plan: Rows, later: _Later) -> Stream:
        assert isinstance(plan, Stream)  # only a ``Parallel`` reads a node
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
        clone = plan.with_children(self._stream(child, later) for child in plan.children)
        if isinstance(plan, FlatMapStream) and not later.pairs:
            return FlatMapWithGaps(
                plan, clone.children[0], self._recovery(plan.child), self._limits(plan.child)
            )
        if isinstance(clone, streams.Local) and isinstance(plan, streams.Local) and _can_fail(plan):
            clone.stage = MaskingStage(clone.stage, self._recovery(plan))
            return self._with_gaps_closed(clone, plan, plan.children[0], later)
        return clone

    def _with_gaps_closed(
        self, masked: Stream, plan: Plan, given: Rows, later: _Later
    ) -> DropOrFill:
        return DropOrFill(masked, self._recovery(plan), self._action(later), self._limits(given))

    def _counter(self, plan: Stream, later: _Later) -> Stream:
        pairs = isinstance(plan, ZipStream)
        divides = isinstance(plan, Part) or bool(getattr(plan, "start", 0))
        inner = replace(later, counts=True, pairs=later.pairs or pairs)
        inner = replace(inner, divides=later.divides or divides)
        clone = plan.with_children(self._stream(child, inner) for child in plan.children)
        if pairs:
            clone = ZipWithGaps(clone.children)
        elif isinstance(clone, Recording):
            clone.tolerant = True
        if later.counts:
            return clone
        return DropOrFill(clone, self._recovery(plan), self.action, self.limits, marked=True)

    def _parallel(self, plan: streams.Parallel, later: _Later) -> Stream:
        feed = plan.feed
        if isinstance(feed, Node) and not plan.stages:
            if self._action(later) is GapAction.DROP and (whole := Batches.of(feed)):
                return SkippingBatches(
                    whole, self._recovery(whole.batched.child), self.limits, 0, None
                )
            return self._positions(feed, later)
        full = getattr(feed, "drop_remainder", False)
        stages = [each for stage in plan.stages for each in self._stages(stage, later, full)]
        rows = self._node(feed, later) if isinstance(feed, Node) else self._stream(feed, later)
        closed = self._with_gaps_closed(
            MaskingParallel(rows, stages, self._recovery(plan)), plan, feed, later
        )
        if isinstance(fetch := plan.stages[0] if plan.stages else None, FetchGroups):
            closed.limits = replace(self.limits, samples=_samples_in(fetch.node)[0])
        return closed

    def _stages(self, stage: Stage, later: _Later, must_be_full: bool) -> list[Stage]:
        if not isinstance(stage, Fetch):
            return [stage]
        fetch = copy.copy(stage)
        groups = isinstance(stage, FetchGroups)
        if groups and not has_batches(stage.node):
            fetch.node = self._substitute(stage.node, later, must_be_full)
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
    """Returns the present names of the ``padded_column``s."""
    names: set[str | None] = set()
    for each in parts_of(plan):
        if isinstance(each, PaddingMarks | ShardStream):
            names.add(each.name if isinstance(each, PaddingMarks) else each.marker)
        elif isinstance(each, Select):
            names |= {new for new, old in each.sources.items() if old in names}
    return tuple(filter(None, names))


def _samples_in(node: Node) -> tuple[int, int]:
    """Returns the number of samples in the whole node, and at each of its positions."""
    if not has_batches(node):
        return node.length, 1
    inner = [_samples_in(child) for child in node.children]
    samples, size = sum(count for count, _ in inner), max(size for _, size in inner)
    if isinstance(node, Batched):
        return samples, size * node.size
    if isinstance(node, nodes.Mapped | nodes.Concatenated):
        return samples, size
    return min(node.length * size, ENDLESS), size
