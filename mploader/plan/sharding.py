"""One rank's share of the rows: every ``world``-th, so that the ranks advance through one order."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from mploader.columns.block import Block
from mploader.plan import dealing, nodes, streams
from mploader.plan.base import ENDLESS, Needs, Node, Rows, Run
from mploader.plan.cursor import Cursor
from mploader.plan.orders import Share, share_length
from mploader.plan.regrouping import Regrouping
from mploader.plan.rest import NO_ROWS, Rest, Trace
from mploader.ranks import Place


def shard(child: Rows, place: Place, remainder: str, marker: str | None) -> Rows:
    """Returns one rank's share. ``marker`` names a new column that is true for padding."""
    if isinstance(child, Node):
        kind = dealing.Dealt if dealing.reaches_blocks(child) else nodes.Reordered
        ours = kind(child, Share(child.length, place, remainder))
        if marker is None:
            return ours
        marks = kind(
            PaddingMarks(marker, child.length), Share(child.length, place, remainder, wraps=False)
        )
        return nodes.Zipped([ours, marks])
    if isinstance(child, streams.Parallel) and marker is None and _divides_plans(child):
        return streams.Parallel(ShardStream(child.feed, place, remainder, None), child.stages)
    if isinstance(child, streams.Parallel) and marker is None and not child.reads:
        # Divide the rows before the work that does not decide which rows there are, or make them.
        last = max(
            (n + 1 for n, s in enumerate(child.stages) if not s.exact or s.stacks), default=0
        )
        before, after = child.stages[:last], child.stages[last:]
        if after:
            feed = streams.Parallel(child.feed, before) if before else child.feed
            return streams.Parallel(shard(feed, place, remainder, None), after)
    return ShardStream(child, place, remainder, marker)


def _divides_plans(rows: streams.Parallel) -> bool:
    """Whether ranks can divide the feed's plans, and each read only the rows of its own."""
    is_planned = isinstance(rows.feed, Regrouping) and rows.feed.gives_plans
    return is_planned and all(stage.exact for stage in rows.stages)


class PaddingMarks(Node):
    """One column, which says whether the position is past the ``total`` real rows."""

    def __init__(self, name: str, total: int) -> None:
        self.name, self.length = name, total

    def get(self, positions: np.ndarray, epoch: int) -> Block:
        return Block.tagged({self.name: positions >= self.length}, positions, positions)


class ShardStream(streams.UnaryStream):
    """Every rank reads the whole stream, and keeps its row of each round."""

    counts_rows = True
    keeps_state = True

    def __init__(self, child: Rows, place: Place, remainder: str, marker: str | None) -> None:
        super().__init__(child)
        self.place, self.remainder, self.marker = place, remainder, marker
        self.rearranges, self.is_endless = marker is None, child.length == ENDLESS

    def length_for(self, child_length: int) -> int:
        return share_length(child_length, self.place, self.remainder)

    def needs(self, wanted: Rest, epoch: int) -> Needs:
        if self.is_endless:
            # Ranks may be at different rows. Without gaps, the state of the one that is furthest
            # behind serves them all on another number of ranks.
            first = int(wanted.held.min(initial=wanted.start))
            rows = Rest(NO_ROWS, first).of_members(self.place.world, None)
            return Needs(None, [(self.child, rows, epoch)])
        if self.remainder == "pad":  # with the rows of the first round
            wanted = Rest(np.union1d(wanted.held, [0]), wanted.start)
        total = self.trace_of(epoch).total
        return Needs(total, [(self.child, wanted.of_members(self.place.world, total), epoch)])

    def blocks(self, run: Run, epoch: int) -> Iterator[Block]:
        (rank, world), cursor = self.place, Cursor(self.child.blocks(run, epoch))
        trace, first_round = self.new_trace(epoch) or Trace(), None
        trace.total = self.own_state
        if self.is_endless:
            yield from self._endless_blocks(cursor)
            return
        if self.remainder == "pad" and not self.wanted.has(np.array([0]))[0]:
            first_round = cursor.exactly(world)
            trace.received = len(first_round or ())
        while rounds := cursor.exactly(max(cursor.available() // world, 1) * world):
            trace.received += len(rounds)
            if len(rounds) < world:
                trace.total = int(self.given.numbers(trace.received - 1, 1)[0]) + 1
            if first_round is None:
                first_round = rounds.take(np.arange(min(world, len(rounds))))
            if len(rounds) >= world or (rank < len(rounds) and self.remainder != "drop"):
                yield self._marked(rounds.take(np.arange(rank, len(rounds), world)), False)
            elif self.remainder == "pad":
                wrapped = (rank - len(rounds)) % len(first_round)
                yield self._marked(first_round.take(np.array([wrapped])), True)

    def _endless_blocks(self, cursor: Cursor) -> Iterator[Block]:
        (rank, world), wanted = self.place, self.wanted
        turn = self.given.start // world
        end = ENDLESS if wanted.goes_on else int(wanted.held.max(initial=-1)) + 1
        while turn < end and (
            rounds := cursor.exactly(max(cursor.available() // world, 1) * world)
        ):
            rows = np.arange(rank, len(rounds), world)
            rows, turn = rows[wanted.has(turn + np.arange(len(rows)))], turn + len(rows)
            if len(rows):
                yield self._marked(rounds.take(rows), False)

    def _marked(self, block: Block, padded: bool) -> Block:
        if self.marker is not None:
            block.columns[self.marker] = np.full(len(block), padded)
        return block
