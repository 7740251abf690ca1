"""``flat_map``: each row becomes any number of rows."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from mploader.columns.block import Block
from mploader.plan.base import Needs, Rows, Run
from mploader.plan.cursor import Cursor
from mploader.plan.rest import NEVER, Rest, Trace
from mploader.plan.sequential import forget_parts, parts_wanted
from mploader.plan.streams import UnaryStream
from mploader.randomness.draws import mix
from mploader.workers import spans

Expand = Callable[[Block, int, int], Iterator[Block]]


class FlatMapStream(UnaryStream):
    """Replaces each row by the blocks that ``expand(row, epoch, rows to skip)`` gives."""

    runs_user_code = True
    keeps_state = True

    def __init__(self, child: Rows, expand: Expand) -> None:
        super().__init__(child)
        self.expand = expand

    def length_for(self, child_length: int) -> int | None:
        return None

    def needs(self, wanted: Rest, epoch: int) -> Needs:
        parts = parts_wanted(self.trace_of(epoch), wanted)
        rows = np.array([row for row, _, _ in parts])
        rest = Rest(rows[:-1], int(rows[-1])) if wanted.goes_on else Rest(rows, NEVER)
        return Needs([[row, first] for row, first, _ in parts], [(self.child, rest, epoch)])

    def forget(self, wanted: Rest, epoch: int) -> None:
        forget_parts(self.trace_of(epoch), wanted)

    def blocks(self, run: Run, epoch: int) -> Iterator[Block]:
        cursor, trace = Cursor(self.child.blocks(run, epoch)), self.new_trace(epoch) or Trace()
        trace.firsts = dict(self.own_state or ())
        begun = parts_wanted(trace, self.wanted) if self.own_state else []
        later = itertools.count(self.given.start + bool(begun))
        next_row = self.wanted.start
        for number, _, rest in itertools.chain(begun, ((n, 0, Rest()) for n in later)):
            if not cursor.available():
                return
            if self.is_traced:
                trace.firsts.setdefault(number, next_row)
            row = cursor.up_to(1)
            seen = int(rest.held[0]) if len(rest.held) else rest.start
            blocks = spans.listener.expansion(self.expand(row, epoch, seen), int(row.origins[0]))
            for block in blocks:
                numbers, seen = np.arange(seen, seen + len(block)), seen + len(block)
                block = Block.tagged(block.columns, numbers + mix(int(row.keys[0])), row.origins)
                next_row += min(max(seen - rest.start, 0), len(block))
                if numbers[0] >= rest.start:
                    yield block
                elif len(chosen := np.flatnonzero(rest.has(numbers))):
                    yield block.movable().take(chosen)
