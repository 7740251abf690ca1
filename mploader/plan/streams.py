"""Operators on rows that have no positions, and the stream that hands work to the executor."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from mploader.blocks.block import Block
from mploader.blocks.draws import mix
from mploader.plan.base import ENDLESS, Node, Rows, Run, Stage, Stream
from mploader.plan.cursor import Cursor
from mploader.plan.nodes import Seam, epoch_of_pass, repeated_length, side_by_side

_LOCAL_ROWS = 32  # enough to spread the cost of a call, and little to wait for


class Parallel(Stream):
    """The rows of ``feed`` after ``stages``, computed block by block in the workers."""

    def __init__(self, feed: Rows, stages: Sequence[Stage] = ()) -> None:
        self.feed, self.stages = feed, stages
        self.reads = [node for stage in stages for node in stage.reads]
        self.children = [feed, *self.reads]
        self.runs_user_code = any(stage.runs_user_code for stage in stages)

    def preload(self) -> None:
        for stage in self.stages:
            stage.preload()

    def predicted_length(self) -> int | None:
        return self.feed.length if self.length_follows() or self.feed.length == ENDLESS else None

    def length_follows(self) -> bool:
        return all(stage.exact for stage in self.stages)

    def blocks(self, run: Run, epoch: int) -> Iterator[Block]:
        return run.dispatch(self, epoch)


def as_stream(rows: Rows) -> Stream:
    return Parallel(rows) if isinstance(rows, Node) else rows


class After(Stream):
    """A stream that reads one other. Unless it says otherwise, it has as many rows."""

    def __init__(self, child: Rows) -> None:
        self.child = as_stream(child)
        self.children = (self.child,)

    def predicted_length(self) -> int | None:
        length = self.child.length
        return length if length is None or length == ENDLESS else self.length_for(length)

    def length_for(self, child_length: int) -> int | None:
        return child_length

    def length_follows(self) -> bool:
        return self.length_for(1) is not None


class Local(After):
    """Runs a stage in the coordinator: on each block as it comes, or ``rows`` at a time."""

    def __init__(self, child: Rows, stage: Stage, rows: int | None = None) -> None:
        super().__init__(child)
        self.stage, self.runs_user_code = stage, stage.runs_user_code
        self.rows = rows and rows * -(-_LOCAL_ROWS // rows)

    def length_for(self, child_length: int) -> int | None:
        return child_length if self.stage.exact else None

    def blocks(self, run: Run, epoch: int) -> Iterator[Block]:
        blocks = self.child.blocks(run, epoch)
        if rows := self.rows:
            cursor = Cursor(blocks)
            blocks = iter(lambda: cursor.exactly(rows), None)
        return filter(len, map(self.stage, blocks))


def window_length(length: int, start: int, count: int | None) -> int:
    left = length if length == ENDLESS else max(length - start, 0)
    return left if count is None else min(left, count)


class Window(After):
    """Passes over ``start`` rows, and gives the next ``count``, or for None all the rest."""

    def __init__(self, child: Rows, start: int, count: int | None) -> None:
        super().__init__(child)
        self.start, self.count = start, count

    def predicted_length(self) -> int | None:
        length = self.child.length
        return None if length is None else window_length(length, self.start, self.count)

    def length_follows(self) -> bool:
        return self.count is None  # otherwise it may be what ends an endless generator

    def blocks(self, run: Run, epoch: int) -> Iterator[Block]:
        cursor = Cursor(self.child.blocks(run, epoch))
        to_skip, to_give = self.start, ENDLESS if self.count is None else self.count
        while to_skip and cursor.available():
            to_skip -= len(cursor.up_to(to_skip))
        while to_give and (count := min(cursor.available(), to_give)):
            to_give -= count
            yield cursor.up_to(count)


class Part(After):
    """A stream that keeps the rows of one part of a split: see ``plan.splitting``."""


class Passes(After):
    """``count`` passes, or for None passes without end."""

    def __init__(self, child: Rows, count: int | None) -> None:
        super().__init__(child)
        self.count = count

    def predicted_length(self) -> int | None:
        if (length := self.child.length) is None:
            return ENDLESS if self.count is None else None
        return repeated_length(length, self.count)

    def length_follows(self) -> bool:
        return False  # a random filter keeps another number of rows in each pass

    def blocks(self, run: Run, epoch: int) -> Iterator[Block]:
        empty_passes = 0
        for number in itertools.count() if self.count is None else range(self.count):
            empty_passes += 1
            for block in self.child.blocks(run, epoch_of_pass(epoch, self.count, number)):
                empty_passes = 0
                yield block
            if self.count is None and empty_passes == 100:  # a random filter may empty a few
                return


class _Several(Stream):
    combine: Any  # the length, from the children's

    def __init__(self, children: Sequence[Rows]) -> None:
        self.children: Sequence[Stream] = [as_stream(child) for child in children]

    def predicted_length(self) -> int | None:
        known = [length for child in self.children if (length := child.length) is not None]
        return min(self.combine(known), ENDLESS) if len(known) == len(self.children) else None


class Chain(_Several):
    combine = staticmethod(sum)

    def blocks(self, run: Run, epoch: int) -> Iterator[Block]:
        seam = Seam()
        for part, child in enumerate(self.children):
            for block in child.blocks(run, epoch):
                yield seam.join(part, block)


class Abreast(_Several):
    combine = staticmethod(min)

    def blocks(self, run: Run, epoch: int) -> Iterator[Block]:
        cursors = [Cursor(child.blocks(run, epoch)) for child in self.children]
        while all(cursor.available() for cursor in cursors):
            count = min(cursor.available() for cursor in cursors)
            yield side_by_side([cursor.up_to(count) for cursor in cursors])


class Expanded(After):
    """Each row replaced by the blocks that ``expand(row, epoch)`` gives."""

    runs_user_code = True

    def __init__(self, child: Rows, expand: Callable[[Block, int], Iterator[Block]]) -> None:
        super().__init__(child)
        self.expand = expand

    def length_for(self, child_length: int) -> int | None:
        return None

    def blocks(self, run: Run, epoch: int) -> Iterator[Block]:
        cursor = Cursor(self.child.blocks(run, epoch))
        while cursor.available():
            row, seen = cursor.up_to(1), 0
            for block in self.expand(row, epoch):
                keys = np.arange(seen, seen + len(block)) + mix(int(row.keys[0]))
                seen += len(block)
                yield Block.tagged(block.columns, keys, row.origins)
