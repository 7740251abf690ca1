"""``zip`` where an input is a stream."""

from __future__ import annotations

from collections.abc import Iterator

from mploader.columns.block import Block
from mploader.plan.base import Run
from mploader.plan.cursor import Cursor
from mploader.plan.nodes import (
    side_by_side,
)
from mploader.plan.streams import MultiInputStream


class ZipStream(MultiInputStream):
    """Gives the columns of all its children side by side, until the shortest ends."""

    moves_rows_only = True
    counts_rows = True
    keeps_state = True

    def combine(self, lengths: list[int]) -> int:
        return min(lengths)

    def blocks(self, run: Run, epoch: int) -> Iterator[Block]:
        cursors = [Cursor(child.blocks(run, epoch)) for child in self.children]
        while all(cursor.available() for cursor in cursors):
            count = min(cursor.available() for cursor in cursors)
            yield side_by_side([cursor.up_to(count) for cursor in cursors])
