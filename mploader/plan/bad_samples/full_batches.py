"""Skipping among rows that have positions: batches stay full, and resuming still seeks."""

from __future__ import annotations

import dataclasses
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np

from mploader.columns.block import Block
from mploader.plan import build, nodes, orders
from mploader.plan.bad_samples.drop_or_fill import BudgetSpec, DropOrFill, GapAction
from mploader.plan.bad_samples.masking import MaskingParallel, Recovery
from mploader.plan.bad_samples.policy import is_samples_fault
from mploader.plan.base import ENDLESS, Node, Plan, Run, Stage, Stream
from mploader.plan.grouping import INFO, Batched, BatchInfo, Regrouped, batch_count
from mploader.plan.stages import Fetch
from mploader.plan.streams import Local, Parallel

_KEPT_OFFSETS = 4096  # a state may be saved for a place that was passed a few batches ago
_POSITIONS_AT_ONCE = 1 << 16


class SkipOffset(NamedTuple):
    """Says that ``batch`` of pass ``number``, ``skipped`` rows on, follows ``delivered`` rows.

    The epoch is over at ``end`` rows at the latest.
    """

    delivered: int
    number: int
    batch: int
    skipped: int
    end: int

    def at(self, delivered: int) -> SkipOffset:
        return self._replace(delivered=delivered, batch=self.batch + delivered - self.delivered)


class SkipLog:
    """Records how far skipping has moved an epoch's rows from their positions."""

    def __init__(self, offset: SkipOffset | None = None) -> None:
        self._offsets = deque([offset] if offset else [], _KEPT_OFFSETS)

    def note(self, offset: SkipOffset) -> None:
        if not self._offsets or self._offsets[-1].at(offset.delivered) != offset:
            self._offsets.append(offset)

    def at(self, delivered: int) -> SkipOffset | None:
        earlier = (offset for offset in reversed(self._offsets) if offset.delivered <= delivered)
        return next((offset.at(delivered) for offset in earlier), None)


class SkippingStream(Stream):
    """A stream that writes a ``skip_log``. Each epoch's position gives it a new one."""

    skip_log: SkipLog


class SkippingRows(SkippingStream):
    """Gives the good rows among ``length`` positions from ``start`` on, and logs the others."""

    def __init__(self, closed: DropOrFill, length: int, delivered: int, start: int) -> None:
        self.closed, self.children, self.skip_log = closed, (closed,), SkipLog()
        self.positions, self.delivered, self.start = length, delivered, start

    def blocks(self, run: Run, epoch: int) -> Iterator[Block]:
        skip_log, dropped = self.skip_log, itertools.count(self.start - self.delivered + 1)

        def note(given: int) -> None:
            delivered, lost = self.delivered + given, next(dropped)
            skip_log.note(SkipOffset(delivered, 0, delivered + lost, 0, self.positions - lost))

        self.closed.on_drop = note
        return self.closed.blocks(run, epoch)


@dataclass(frozen=True)
class Batches:
    """A node taken apart: ``batched``, then ``stages``, ``repeated``, and the first ``limit``."""

    batched: Batched
    stages: Sequence[Stage]
    repeated: nodes.Repeated | None
    limit: int

    @classmethod
    def of(cls, node: Node) -> Batches | None:
        """Returns None if the node does anything else, for which batches must keep their places."""
        stages: list[Stage] = []
        repeated, limit = None, ENDLESS
        while not isinstance(node, Batched):
            if not isinstance(node, nodes.Mapped | nodes.Repeated | nodes.Reordered):
                return None
            order = node.order if type(node) is nodes.Reordered else None
            if isinstance(node, nodes.Mapped):
                stages.insert(0, node.stage)
            elif isinstance(node, nodes.Repeated) and not repeated:
                repeated = node
            elif isinstance(order, orders.Span) and not order.start and not repeated:
                limit = min(limit, order.length)
            else:
                return None
            node = node.child
        if has_batches(node.child):
            return None
        repeats = repeated or any(isinstance(each, nodes.Repeated) for each in node.walk())
        if not repeats and limit < node.length:  # later rows may be another split's
            length = min(node.child.length, limit * node.size)
            rows = nodes.Reordered(node.child, orders.Span(0, length))
            node = Batched(rows, node.size, node.drop_remainder, node.numbered)
        return cls(node, stages, repeated, limit)


def has_batches(plan: Plan) -> bool:
    return any(isinstance(each, Batched) for each in plan.walk())


class Positions(Stream):
    """The positions of ``node`` from ``start`` on, each with the epoch, as the tags of a block."""

    start = 0

    def __init__(self, node: Node) -> None:
        self.node = node

    def blocks(self, run: Run, epoch: int) -> Iterator[Block]:
        for first in range(self.start, self.node.length, _POSITIONS_AT_ONCE):
            positions = np.arange(first, min(first + _POSITIONS_AT_ONCE, self.node.length))
            yield Block.tagged({"epoch": [epoch] * len(positions)}, positions, positions * 0)


class _FetchPositions(Fetch):
    """Reads the rows that ``Positions`` names."""

    def __call__(self, block: Block) -> Block:
        epochs = cast(list[int], block.columns["epoch"])
        return self.node.get(block.keys.copy(), epochs[0])


class _Renumbered(Regrouped):
    """Batches whose numbers begin at ``first``."""

    first = 0

    def blocks(self, run: Run, epoch: int) -> Iterator[Block]:
        return map(self._renumbered, super().blocks(run, epoch))

    def _renumbered(self, block: Block) -> Block:
        if self.numbered:
            infos = cast(list[BatchInfo], block.columns[INFO])
            block.columns[INFO] = [BatchInfo(i.epoch, i.batch + self.first) for i in infos]
        return block


class SkippingBatches(SkippingStream):
    """Whole batches from the workers until one fails, and then good rows, which it regroups."""

    def __init__(
        self,
        whole: Batches,
        recovery: Recovery,
        limits: BudgetSpec,
        delivered: int,
        offset: SkipOffset | None,
    ) -> None:
        self.whole, self.skip_log = whole, SkipLog()
        batched, size = whole.batched, whole.batched.size
        node: Node = batched
        for stage in whole.stages:
            node = nodes.Mapped(node, stage)
        self.start = offset or SkipOffset(
            delivered, *divmod(delivered, node.length or 1), 0, ENDLESS
        )
        self._has_skipped = offset is not None
        firsts = {0} if self.start.skipped else {0, self.start.batch}
        self._unbroken = {first: Parallel(build.window(node, first, None)) for first in firsts}

        self._positions = Positions(batched.child)
        fetched = MaskingParallel(self._positions, [_FetchPositions(batched.child)], recovery)
        samples = dataclasses.replace(limits, samples=batched.child.length)
        self._rows = DropOrFill(fetched, recovery, GapAction.DROP, samples)
        self._groups = _Renumbered(self._rows, size, batched.drop_remainder, batched.numbered, 0)
        self._mapped: DropOrFill | None = None
        regrouped: Stream = self._groups
        if all(stage.trivial for stage in whole.stages):
            for stage in whole.stages:
                regrouped = Local(regrouped, stage)
        else:
            above = dataclasses.replace(recovery, batches=True)
            mapped = MaskingParallel(regrouped, whole.stages, above)
            samples = dataclasses.replace(samples, batch_size=size)
            regrouped = self._mapped = DropOrFill(mapped, above, GapAction.DROP, samples)
        self._regrouped = regrouped
        self.children = [*self._unbroken.values(), regrouped]

    def blocks(self, run: Run, epoch: int) -> Iterator[Block]:
        repeated, limit = self.whole.repeated, self.whole.limit
        passes = (repeated.count or ENDLESS) if repeated else 1
        skip_log, at = self.skip_log, self.start
        has_skipped = self._has_skipped
        while at.number < passes and at.delivered < limit:
            own = nodes.epoch_of_pass(epoch, repeated.count, at.number) if repeated else epoch
            began, is_last = at, at.number + 1 == passes

            def note(offset: SkipOffset, is_last: bool = is_last) -> None:
                nonlocal has_skipped
                has_skipped = True
                skip_log.note(offset._replace(end=self._end(offset) if is_last else ENDLESS))

            if has_skipped:
                note(at)
            for block in self._pass(run, own, at, note):
                count = min(len(block), limit - at.delivered)
                at = at.at(at.delivered + count)
                yield block if count == len(block) else block.take(slice(0, count))
                del block  # which would keep its memory while the next is waited for
                if at.delivered == limit:
                    return
            if at == began and not began.batch and passes == ENDLESS:
                return  # too few rows are good to make a batch
            at = SkipOffset(at.delivered, at.number + 1, 0, 0, ENDLESS)

    def _end(self, at: SkipOffset) -> int:
        batched = self.whole.batched
        left = max(batched.child.length - at.batch * batched.size - at.skipped, 0)
        return at.delivered + batch_count(left, batched.size, batched.drop_remainder)

    def _pass(
        self, run: Run, epoch: int, at: SkipOffset, note: Callable[[SkipOffset], None]
    ) -> Iterator[Block]:
        if not at.skipped:
            try:
                for block in self._unbroken[at.batch].blocks(run, epoch):
                    at = at.at(at.delivered + len(block))
                    yield block
                    del block
                return
            except Exception as error:
                if not is_samples_fault(error):
                    raise
                error.__traceback__ = None  # a cycle, which would keep the workers for a while
        yield from self._regroup(run, epoch, at, note)

    def _regroup(
        self, run: Run, epoch: int, first: SkipOffset, note: Callable[[SkipOffset], None]
    ) -> Iterator[Block]:
        """Yields batches of good rows.

        A block has no gap, so the offsets at its ends place them all.
        """
        size = self.whole.batched.size
        self._positions.start, self._groups.first = first.batch * size + first.skipped, first.batch
        lost_rows: deque[int] = deque()
        lost_batches: deque[int] = deque()
        self._rows.on_drop = lost_rows.append
        if self._mapped:
            self._mapped.on_drop = lost_batches.append
        at = first

        def move_on(batches: int, lost: int, inclusive: bool) -> None:
            nonlocal at
            at = at.at(at.delivered + batches)
            good_rows = (at.batch + lost - first.batch) * size
            skipped = at.skipped + _pop_below(lost_rows, good_rows + inclusive)
            note(at := at._replace(batch=at.batch + lost, skipped=skipped))

        for block in self._regrouped.blocks(run, epoch):
            move_on(0, _pop_below(lost_batches, at.delivered - first.delivered + 1), True)
            move_on(len(block), 0, False)
            yield block
            del block


def _pop_below(numbers: deque[int], bound: int) -> int:
    count = 0
    while numbers and numbers[0] < bound:
        numbers.popleft()
        count += 1
    return count
