"""``concat`` where an input is a stream."""

from __future__ import annotations

from collections.abc import Iterator

from mploader.columns.block import Block
from mploader.plan.base import Run, Stream
from mploader.plan.nodes import (
    ConcatJoiner,
)
from mploader.plan.sequential import SequentialStream
from mploader.plan.streams import MultiInputStream


class ConcatStream(SequentialStream, MultiInputStream):
    """Gives all the rows of each child in turn."""

    moves_rows_only = True
    rearranges = True
    keeps_every_row = True

    def combine(self, lengths: list[int]) -> int:
        return sum(lengths)

    def _whole_part(self, part: int) -> Stream:
        return self.children[part]

    def blocks(self, run: Run, epoch: int) -> Iterator[Block]:
        joiner = ConcatJoiner()
        for part, blocks in self._parts(run, epoch, len(self.children) - len(self._begun)):
            for block in blocks:
                yield joiner.join(part, block)
