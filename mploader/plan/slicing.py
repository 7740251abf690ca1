"""``skip`` and ``take`` on a stream."""

from __future__ import annotations

from collections.abc import Iterator

from mploader.columns.block import Block
from mploader.plan.base import ENDLESS, Needs, Rows, Run
from mploader.plan.cursor import Cursor
from mploader.plan.rest import Rest
from mploader.plan.streams import UnaryStream


def window_length(length: int, start: int, count: int | None) -> int:
    left = length if length == ENDLESS else max(length - start, 0)
    return left if count is None else min(left, count)


class Window(UnaryStream):
    """Passes over ``start`` rows, and gives the next ``count``, or for None all the rest."""

    moves_rows_only = True
    rearranges = True
    counts_rows = True
    keeps_state = True

    def __init__(self, child: Rows, start: int, count: int | None) -> None:
        super().__init__(child)
        self.start, self.count = start, count

    def predicted_length(self) -> int | None:
        length = self.child.length
        return None if length is None else window_length(length, self.start, self.count)

    def length_follows(self) -> bool:
        return self.count is None  # otherwise it may be what ends an endless generator

    def needs(self, wanted: Rest, epoch: int) -> Needs:
        return Needs(None, [(self.child, wanted.shifted(self.start), epoch)])

    def blocks(self, run: Run, epoch: int) -> Iterator[Block]:
        cursor, wanted = Cursor(self.child.blocks(run, epoch)), self.wanted
        to_skip = self.start if wanted.is_whole else 0
        end = ENDLESS if self.count is None else self.count
        to_give = len(wanted.held) + max(end - wanted.start, 0)
        while to_skip and cursor.available():
            to_skip -= len(cursor.up_to(to_skip))
        while to_give and (count := min(cursor.available(), to_give)):
            to_give -= count
            yield cursor.up_to(count)
