"""What a pipeline's coordinator does about bad samples: it counts the gaps, and closes them."""

from __future__ import annotations

import copy
import enum
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from mploader.columns.block import Block
from mploader.plan.bad_samples.bisect import Gap
from mploader.plan.bad_samples.budget import ErrorBudget
from mploader.plan.bad_samples.masking import ForwardFill, MaskedBlock, Part, Recovery
from mploader.plan.bad_samples.policy import (
    BadSamplePolicy,
    Fault,
    is_samples_fault,
)
from mploader.plan.bad_samples.skip_errors import SkipErrors
from mploader.plan.base import ENDLESS, STAND_IN, Rows, Run, Stream
from mploader.plan.cursor import Cursor
from mploader.plan.flat_map import FlatMapStream
from mploader.plan.iterable import Iterated
from mploader.plan.nodes import side_by_side
from mploader.plan.streams import UnaryStream
from mploader.plan.zipping import ZipStream


class GapAction(enum.Enum):
    """What is done about a gap."""

    DROP = enum.auto()
    FILL = enum.auto()
    MARK = enum.auto()  # filled for now, so that a later step still counts it, and then closed
    DONE = enum.auto()  # the worker has filled it


@dataclass(frozen=True)
class BudgetSpec:
    """The makings of a pass's budget: its count of ``samples``, and ``batch_size`` in each row."""

    report: Callable[[Fault], None]
    samples: int | None = None
    batch_size: int = 1

    def start(self, policy: BadSamplePolicy) -> ErrorBudget:
        known = self.samples is not None and self.samples < ENDLESS
        return ErrorBudget(policy, self.samples if known else None, self.report)


class DropOrFill(UnaryStream):
    """The rows of a stream that has ``MaskedBlock`` blocks, or with ``marked``, marked stand-ins.

    ``on_drop`` is told how many rows came before each that is dropped.
    """

    on_drop: Callable[[int], None] | None = None

    def __init__(
        self,
        child: Rows,
        recovery: Recovery,
        action: GapAction,
        limits: BudgetSpec,
        marked: bool = False,
    ) -> None:
        super().__init__(child)
        self.recovery, self.action, self.limits, self.marked = recovery, action, limits, marked

    def predicted_length(self) -> int | None:
        length = self.child.length
        return None if self.action is GapAction.DROP and length != ENDLESS else length

    def length_follows(self) -> bool:
        return self.action is not GapAction.DROP and self.child.length_follows()

    def blocks(self, run: Run, epoch: int) -> Iterator[Block]:
        budget, size = self.limits.start(self.recovery.policy), self.limits.batch_size
        fills = self.action in (GapAction.FILL, GapAction.MARK)
        fill, seen, given = ForwardFill(self.recovery.markers, self.action is GapAction.MARK), 0, 0
        parts = itertools.chain.from_iterable(map(self._parts, self.child.blocks(run, epoch)))
        for part in parts:
            if isinstance(part, Gap):
                rows = budget.note(part, seen * size, size)
            else:
                rows = part
                budget.note_good()
            count = 1 if rows is None else len(rows)
            seen += count
            if rows is None and fills:
                yield from fill.gap(part.origin if isinstance(part, Gap) else None)
            elif rows is None:
                self._lose(budget, given)
            elif count:
                given += count
                yield from fill.before(rows) if fills else ()
                yield rows
            del part, rows  # which would keep their memory while the next is waited for
        budget.finish(seen * size)
        if fill.pending:
            self._lose(budget, given)

    def _lose(self, budget: ErrorBudget, given: int) -> None:
        if self.action is not GapAction.DROP:
            budget.raise_unfilled()
        if self.on_drop:
            self.on_drop(given)

    def _parts(self, block: Block) -> Iterator[Part]:
        if self.marked:
            stand_ins = np.flatnonzero(block.origins >= STAND_IN).tolist()
            block = split_at(block, dict.fromkeys(stand_ins, Gap()))
        left = deque(block.parts if isinstance(block, MaskedBlock) else [block])
        return (left.popleft() for _ in range(len(left)))


def split_at(block: Block, gaps: dict[int, Gap[Block]]) -> Block:
    """Returns ``block`` with these rows, which are in order, turned into gaps."""
    parts: list[Part] = []
    start = 0
    for row, gap in [*gaps.items(), (len(block), None)] if gaps else ():
        if row > start:
            parts.append(block.take(slice(start, row)))
        if gap is not None:
            parts.append(gap)
        start = row + 1
    return MaskedBlock(parts) if gaps else block


class ZipWithGaps(ZipStream):
    """A zip whose row is marked as a stand-in if any of its sides is."""

    def blocks(self, run: Run, epoch: int) -> Iterator[Block]:
        cursors = [Cursor(child.blocks(run, epoch)) for child in self.children]
        while all(cursor.available() for cursor in cursors):
            count = min(cursor.available() for cursor in cursors)
            sides = [cursor.up_to(count) for cursor in cursors]
            marks = np.bitwise_or.reduce([side.origins & STAND_IN for side in sides])
            yield Block.tagged(side_by_side(sides).columns, sides[0].keys, sides[0].origins | marks)


class IterableWithGaps(Stream):
    """The rows of the user's iterator, with a gap wherever it raises and can go on."""

    runs_user_code = True

    def __init__(self, source: Iterated, policy: BadSamplePolicy) -> None:
        self.source, self.policy = source, BadSamplePolicy(True, policy.share, policy.in_a_row)

    def predicted_length(self) -> int | None:
        return self.source.length

    def blocks(self, run: Run, epoch: int) -> Iterator[Block]:
        source, seen = copy.copy(self.source), 0
        found: list[Fault] = []
        source.start = lambda: iter(SkipErrors(self.source.start(), self.policy, found))
        for block in source.blocks(run, epoch):
            gaps: dict[int, Gap[Block]] = {}
            while found and found[0].at < seen + len(block):
                fault = found.pop(0)
                gaps[fault.at - seen] = Gap([fault], origin=fault.at + source.first_origin)
                fault.at += source.first_origin
            seen += len(block)
            yield split_at(block, gaps)


class FlatMapWithGaps(UnaryStream):
    """A ``flat_map`` that gives up the rest of a row's dataset where that fails."""

    runs_user_code = True

    def __init__(
        self, plan: FlatMapStream, child: Rows, recovery: Recovery, limits: BudgetSpec
    ) -> None:
        super().__init__(child)
        self.expand, self.recovery, self.limits = plan.expand, recovery, limits

    def length_for(self, child_length: int) -> int | None:
        return None

    def blocks(self, run: Run, epoch: int) -> Iterator[Block]:
        budget, seen = self.limits.start(self.recovery.policy), 0

        def expand(row: Block, epoch: int, skipped: int) -> Iterator[Block]:
            nonlocal seen
            seen += 1
            try:
                yield from self.expand(row, epoch, skipped)
                budget.note_good()
            except Exception as error:
                if not is_samples_fault(error):
                    raise
                budget.note(Gap[Block](self.recovery.faults_of(error)), seen)

        yield from FlatMapStream(self.child, expand).blocks(run, epoch)
        budget.finish(seen)
