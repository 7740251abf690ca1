"""``repeat`` on a stream."""

from __future__ import annotations

from collections.abc import Iterator

from mploader.columns.block import Block
from mploader.plan.base import ENDLESS, Rows, Run, Stream
from mploader.plan.nodes import (
    epoch_of_pass,
    repeated_length,
)
from mploader.plan.sequential import SequentialStream
from mploader.plan.streams import UnaryStream


class RepeatStream(SequentialStream, UnaryStream):
    """Gives its child ``count`` times, or for None without end."""

    moves_rows_only = True
    rearranges = True
    keeps_every_row = True

    def __init__(self, child: Rows, count: int | None, is_shard: bool) -> None:
        super().__init__(child)
        self.count, self.is_shard = count, is_shard

    def predicted_length(self) -> int | None:
        if (length := self.child.length) is None:
            return ENDLESS if self.count is None else None
        return repeated_length(length, self.count)

    def length_follows(self) -> bool:
        return False  # a random filter keeps another number of rows in each pass

    def _whole_part(self, part: int) -> Stream:
        return self.child

    def _epoch_of(self, part: int, epoch: int) -> int:
        return epoch_of_pass(epoch, self.count, part)

    def blocks(self, run: Run, epoch: int) -> Iterator[Block]:
        empty_passes = 0
        for _, blocks in self._parts(run, epoch, self.count):
            empty_passes += 1
            for block in blocks:
                empty_passes = 0
                yield block
            if self.count is None and empty_passes == 100:  # a random filter may empty a few
                if self.is_shard:
                    raise ValueError(
                        "this rank's share has no rows to repeat, so the other ranks would wait "
                        "for it. Call shard() after the filter."
                    )
                return
