"""The shuffle buffer, for rows that can only be read in order."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from mploader.columns.block import Block
from mploader.plan.base import Needs, OrderSeed, Rows, Run
from mploader.plan.cursor import Cursor
from mploader.plan.iterable import expect_rows_to_wait
from mploader.plan.rest import NEVER, NO_ROWS, Rest, Trace
from mploader.plan.streams import UnaryStream
from mploader.randomness.draws import scramble, unit_floats

_HANDOUT_BYTES = 8 << 20


class ShuffleBuffer(UnaryStream):
    """Each arriving row takes the place of a random one of the ``size`` that are held."""

    moves_rows_only = True
    rearranges = True
    keeps_every_row = True
    keeps_state = True

    def __init__(self, child: Rows, size: int, seed: OrderSeed) -> None:
        super().__init__(child)
        self.size, self.seed = size, seed
        expect_rows_to_wait(self.child)

    def needs(self, wanted: Rest, epoch: int) -> Needs:
        """Its own state is the rows to give first, in their order. The others fill the buffer."""
        trace = self.trace_of(epoch)
        first, start = trace.rows.inputs_of(wanted.held), NEVER
        held, later = first, trace.rows.inputs_from(wanted.start)
        if wanted.goes_on and trace.total is not None and wanted.start + self.size > trace.total:
            held = first = np.append(first, later)  # the buffer is being emptied
        elif wanted.goes_on:
            start, later = wanted.start + self.size, np.append(later, trace.waiting)
            held = np.append(first, later[later < start])
        own = {"first": first.tolist(), "total": trace.total}
        return Needs(own, [(self.child, Rest(np.sort(held), start), epoch)])

    def blocks(self, run: Run, epoch: int) -> Iterator[Block]:
        seed, trace = self.seed.at(epoch), self.new_trace(epoch) or Trace()
        cursor, held = Cursor(self.child.blocks(run, epoch)), list[Block]()
        replaced = self.wanted.start
        if not self.wanted.is_whole:
            yield from self._refill(cursor, held, seed, trace)
        count = sum(map(len, held))
        while available := cursor.available():
            held.append(cursor.up_to(available).movable().detached())
            count += available
            # Exchanging rows rebuilds the buffer, so wait for enough of them to pay for that.
            if count > self.size + self.size // 4:
                yield from self._exchange(held, replaced, seed, trace)
                replaced, count = replaced + count - self.size, self.size
        if count > self.size:
            yield from self._exchange(held, replaced, seed, trace)
            replaced, count = replaced + count - self.size, self.size
        if held:
            order = np.random.default_rng(seed).permutation(count)
            self._note(trace, replaced, (trace.waiting if replaced else np.arange(count))[order])
            trace.waiting, trace.total = NO_ROWS, replaced + count
            yield from _hand_out(Block.concat(held), order)

    def _places(self, arrivals: np.ndarray, seed: int) -> np.ndarray:
        """Where in the buffer the rows of these numbers go, once it is full."""
        return (unit_floats(scramble(arrivals, seed)) * self.size).astype(np.int64)

    def _note(self, trace: Trace, start: int, inputs: np.ndarray) -> None:
        if self.is_traced:
            trace.rows.add(np.arange(start, start + len(inputs)), inputs)

    def _refill(
        self, cursor: Cursor, held: list[Block], seed: int, trace: Trace
    ) -> Iterator[Block]:
        """Put the buffer back as a state found it, and give the rows that had left it."""
        numbers, first = self.given.held, np.array(self.own_state["first"], np.int64)
        trace.rows.add(self.wanted.numbers(0, len(first)), first)
        inside = np.setdiff1d(numbers, first)
        places = np.where(inside < self.size, inside, self._places(inside, seed))
        trace.waiting = inside[places.argsort()]
        trace.total = None if len(inside) else self.own_state["total"]
        parts, missing = [], len(numbers)
        while missing and cursor.available():
            parts.append(cursor.up_to(missing).movable().detached())
            missing -= len(parts[-1])
        if missing:
            raise ValueError("the state is of a shuffle that held rows which are no longer there")
        if parts:
            rows = Block.concat(parts)
            held += [rows.take(numbers.searchsorted(trace.waiting))] if len(inside) else []
            yield from _hand_out(rows, numbers.searchsorted(first)) if len(first) else ()

    def _exchange(
        self, held: list[Block], replaced: int, seed: int, trace: Trace
    ) -> Iterator[Block]:
        """Give out a row for each beyond ``size``, and leave the buffer alone in ``held``."""
        rows = Block.concat(held)
        arrivals = np.arange(self.size, len(rows))
        places = self._places(arrivals + replaced, seed)
        # An arrival pushes out the last one to take the same place, or else the first holder.
        order = np.argsort(places, kind="stable")
        again = places[order[1:]] == places[order[:-1]]
        leaving = places.copy()
        leaving[order[1:][again]] = arrivals[order[:-1][again]]
        staying = np.arange(self.size)
        np.maximum.at(staying, places, arrivals)
        held[:] = [rows.take(staying)]
        numbers = np.append(
            trace.waiting if replaced else np.arange(self.size), arrivals + replaced
        )
        self._note(trace, replaced, numbers[leaving])
        trace.waiting = numbers[staying]
        return _hand_out(rows, leaving)


def _hand_out(rows: Block, chosen: np.ndarray) -> Iterator[Block]:
    step = max(_HANDOUT_BYTES // rows.take(chosen[:1]).nbytes, 1)
    return (rows.take(chosen[start : start + step]) for start in range(0, len(chosen), step))
