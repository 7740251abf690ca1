"""Resumes a stream without computing again the rows that were delivered.

Each stream that ``keeps_state`` can say which rows of its inputs any ``Rest`` of its own rows
needs. A state is that answer, from the last step back to the sources. Rows with positions are then
fetched directly. Any other stream, such as the user's generator, is read again up to the place.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, TypedDict, TypeGuard

import numpy as np

from mploader.columns.block import Block
from mploader.plan import nodes, streams
from mploader.plan.base import ENDLESS, Node, Rows, Run, Stream
from mploader.plan.orders import Order
from mploader.plan.rest import NO_ROWS, Forgotten, Rest
from mploader.plan.slicing import window_length


class InputState(TypedDict):
    """The rows that a stream still needs of one input, and that input's state, as JSON."""

    held: list[int]
    start: int
    state: StreamState


StreamState = dict[str, Any] | None  # None: the stream is replayed, or has positions
_BLOCKS_REMEMBERED = 32  # a state may be asked for a place that was passed a few batches ago


class Traced(streams.UnaryStream):
    """The last step of a plan of streams. It gives the rest after ``delivered`` rows."""

    def __init__(self, plan: Stream, delivered: int, state: StreamState) -> None:
        self.wanted = Rest(NO_ROWS, delivered)
        try:
            rest = resumed(plan, self.wanted, state)
        except _OtherPlan:
            rest = resumed(plan, self.wanted, None)
        super().__init__(_traced(rest))
        self._rest_length = plan.length and window_length(plan.length, delivered, None)

    def predicted_length(self) -> int | None:
        return self._rest_length

    def blocks(self, run: Run, epoch: int) -> Iterator[Block]:
        for plan in self.child.walk():
            if isinstance(plan, Stream):
                plan.traces = {}
        given, passed, counts = self.wanted.start, 0, itertools.count(1)
        for block in self.child.blocks(run, epoch):
            if next(counts) % _BLOCKS_REMEMBERED == 0:
                _forget(self.child, Rest(NO_ROWS, passed), epoch)
                passed = given
            given += len(block)
            yield block
            del block  # which would keep its memory while the next is waited for

    def state(self, delivered: int, epoch: int) -> StreamState:
        """Returns the state that resumes ``epoch`` after that many rows."""
        try:
            return _state(self.child, Rest(NO_ROWS, delivered), epoch)
        except Forgotten:
            return None


class _OtherPlan(Exception):
    """The state is of the same pipeline, planned otherwise."""


def _keeps_state(plan: Rows) -> TypeGuard[Stream]:
    return isinstance(plan, Stream) and plan.keeps_state


def _state(plan: Rows, wanted: Rest, epoch: int) -> StreamState:
    if wanted.is_whole or not _keeps_state(plan):
        return None
    if wanted.start == plan.wanted.start and np.array_equal(wanted.held, plan.wanted.held):
        return plan.loaded_state  # it may not have been read since, as in a mix
    own, inputs = plan.needs(wanted, epoch)
    return {
        "step": plan.kind,
        "own": own,
        "inputs": [
            {"held": rest.held.tolist(), "start": rest.start, "state": _state(child, rest, its)}
            for child, rest, its in inputs
        ],
    }


def _forget(plan: Rows, wanted: Rest, epoch: int) -> None:
    if wanted.is_whole or not _keeps_state(plan):
        return
    try:
        inputs = plan.needs(wanted, epoch).inputs
    except Forgotten:
        return
    plan.forget(wanted, epoch)
    for child, rest, its in inputs:
        _forget(child, rest, its)


def resumed(plan: Rows, wanted: Rest, state: StreamState) -> Rows:
    """A plan of the rows ``wanted``."""
    if wanted.is_whole:
        return plan
    if isinstance(plan, Node):
        return nodes.Reordered(plan, RestOrder(wanted, plan.length))
    if state is None:
        return _Replayed(plan, wanted)
    if not plan.keeps_state or state["step"] != plan.kind:
        raise _OtherPlan
    rests = [Rest(np.array(each["held"], np.int64), each["start"]) for each in state["inputs"]]

    def resume(number: int, child: Rows) -> Rows:
        return resumed(child, rests[number], state["inputs"][number]["state"])

    rest = plan.resumed(wanted, state["own"], rests, resume)
    rest.loaded_state = state
    return rest


def _traced(plan: Rows) -> Rows:
    if not _keeps_state(plan):
        return plan
    return plan.with_children(map(_traced, plan.children)).tracing()


class RestOrder(Order):
    def __init__(self, rest: Rest, total: int) -> None:
        later = window_length(total, rest.start, None) if rest.goes_on else 0
        self.rest, self.length = rest, min(len(rest.held) + later, ENDLESS)

    def rows(self, positions: np.ndarray, epoch: int) -> np.ndarray:
        return self.rest.at(positions)


class _Replayed(streams.UnaryStream):
    """Reads its child from the beginning, and passes over the rows that are not wanted."""

    def __init__(self, child: Stream, wanted: Rest) -> None:
        super().__init__(child)
        self.wanted = wanted

    def length_for(self, child_length: int) -> int | None:
        return RestOrder(self.wanted, child_length).length

    def blocks(self, run: Run, epoch: int) -> Iterator[Block]:
        seen, wanted = 0, self.wanted
        if not (wanted.goes_on or len(wanted.held)):
            return
        for block in self.child.blocks(run, epoch):
            first, seen = seen, seen + len(block)
            if first >= wanted.start:
                yield block
            elif len(chosen := np.flatnonzero(wanted.has(np.arange(first, seen)))):
                yield block.movable().take(chosen)
            if not wanted.goes_on and seen > wanted.held[-1]:
                return
