"""The shuffle buffer, for rows that can only be read in order."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from mploader.blocks.block import Block
from mploader.blocks.draws import scramble, unit_floats
from mploader.plan.base import OrderSeed, Rows, Run
from mploader.plan.iterated import expect_rows_to_wait
from mploader.plan.streams import After

_HANDOUT_BYTES = 8 << 20


class ShuffleBuffer(After):
    """Each arriving row takes the place of a random one of the ``size`` that are held."""

    def __init__(self, child: Rows, size: int, seed: OrderSeed) -> None:
        super().__init__(child)
        self.size, self.seed = size, seed
        expect_rows_to_wait(self.child)

    def blocks(self, run: Run, epoch: int) -> Iterator[Block]:
        seed = self.seed.at(epoch)
        held: list[Block] = []
        count = replaced = 0
        for block in self.child.blocks(run, epoch):
            held.append(block.movable().detached())
            count += len(block)
            # Exchanging rows rebuilds the buffer, so wait for enough of them to pay for that.
            if count > self.size + self.size // 4:
                yield from self._exchange(held, replaced, seed)
                replaced, count = replaced + count - self.size, self.size
        if count > self.size:
            yield from self._exchange(held, replaced, seed)
        if held:
            rest = Block.concat(held)
            yield from _hand_out(rest, np.random.default_rng(seed).permutation(len(rest)))

    def _exchange(self, held: list[Block], replaced: int, seed: int) -> Iterator[Block]:
        """Give out a row for each beyond ``size``, and leave the buffer alone in ``held``."""
        rows = Block.concat(held)
        arrivals = np.arange(self.size, len(rows))
        places = (unit_floats(scramble(arrivals + replaced, seed)) * self.size).astype(np.int64)
        # An arrival pushes out the last one to take the same place, or else the first holder.
        order = np.argsort(places, kind="stable")
        again = places[order[1:]] == places[order[:-1]]
        leaving = places.copy()
        leaving[order[1:][again]] = arrivals[order[:-1][again]]
        staying = np.arange(self.size)
        np.maximum.at(staying, places, arrivals)
        held[:] = [rows.take(staying)]
        return _hand_out(rows, leaving)


def _hand_out(rows: Block, chosen: np.ndarray) -> Iterator[Block]:
    step = max(_HANDOUT_BYTES // rows.take(chosen[:1]).nbytes, 1)
    return (rows.take(chosen[start : start + step]) for start in range(0, len(chosen), step))
