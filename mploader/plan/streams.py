"""The base classes of stream operators, and the two streams that run stages."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np

from mploader.columns.block import Block
from mploader.plan.base import ENDLESS, Needs, Node, Rows, Run, Stage, Stream
from mploader.plan.cursor import Cursor
from mploader.plan.nodes import (
    NumberedNode,
)
from mploader.plan.rest import NUMBER, Rest

_LOCAL_ROWS = 32  # enough to spread the cost of a call, and little to wait for


class _Staged(Stream):
    """A stream that runs stages on its first child's rows. Some of them may drop rows."""

    keeps_state = True

    @property
    def _filters(self) -> int:
        return sum(not stage.exact for stage in self.own_stages())

    @property
    def kind(self) -> str:
        return f"{self._filters} filter(s)"

    @property
    def _input(self) -> Rows:
        first = self.children[0]
        return first.child if isinstance(first, NumberedNode | _NumberedStream) else first

    def tracing(self) -> Stream:
        if self._filters:
            first = self._input
            numbered = NumberedNode(first) if isinstance(first, Node) else _NumberedStream(first)
            self = self.with_children([numbered, *self.children[1:]])
        return Stream.tracing(self)

    def needs(self, wanted: Rest, epoch: int) -> Needs:
        if self._filters:
            log, start = self.trace_of(epoch).rows, wanted.start
            if wanted.goes_on:
                is_first = start == self.wanted.start
                start = self.given.start if is_first else log.input_of(start - 1) + 1
            wanted = Rest(log.inputs_of(wanted.held), start)
        return Needs(None, [(self._input, wanted, epoch)])

    def _noted(self, blocks: Iterator[Block], epoch: int) -> Iterator[Block]:
        """Moves the column ``NUMBER`` out of each block and into the trace."""
        if not self._filters or not (trace := self.new_trace(epoch)):
            return blocks

        def note(block: Block) -> Block:
            inputs = self.given.at(np.asarray(block.columns.pop(NUMBER)))
            trace.rows.add(self.wanted.numbers(trace.received, len(block)), inputs)
            trace.received += len(block)
            return block

        return map(note, blocks)


class Parallel(_Staged):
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
        return self._noted(run.dispatch(self, epoch), epoch)


def as_stream(rows: Rows) -> Stream:
    return Parallel(rows) if isinstance(rows, Node) else rows


class UnaryStream(Stream):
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


class _NumberedStream(UnaryStream):
    """The child's rows, with their count so far in the column ``NUMBER``."""

    is_traced = True

    def blocks(self, run: Run, epoch: int) -> Iterator[Block]:
        seen = 0

        def numbered(block: Block) -> Block:
            nonlocal seen
            seen += len(block)
            return Block(block.columns | {NUMBER: np.arange(seen - len(block), seen)}, block.tags)

        return map(numbered, self.child.blocks(run, epoch))


class Local(_Staged, UnaryStream):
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
        return self._noted(filter(len, map(self.stage, blocks)), epoch)


class MultiInputStream(Stream):
    """A stream that reads several others."""

    def __init__(self, children: Sequence[Rows]) -> None:
        self.children: Sequence[Stream] = [as_stream(child) for child in children]

    @abstractmethod
    def combine(self, lengths: list[int]) -> int:
        """Returns its length, from those of its children."""

    def predicted_length(self) -> int | None:
        known = [length for child in self.children if (length := child.length) is not None]
        return min(self.combine(known), ENDLESS) if len(known) == len(self.children) else None
