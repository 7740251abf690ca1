"""Operators on rows that have no positions, and the stream that hands work to the executor."""

from __future__ import annotations

import copy
import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from mploader.columns.block import Block
from mploader.plan.base import ENDLESS, Needs, Node, Resume, Rows, Run, Stage, Stream
from mploader.plan.cursor import Cursor
from mploader.plan.nodes import NumberedNode, Seam, epoch_of_pass, repeated_length, side_by_side
from mploader.plan.rest import NEVER, NUMBER, Forgotten, Rest, Trace
from mploader.randomness.draws import mix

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
        first: Any = self.children[0]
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
        """``blocks`` without the column ``NUMBER``, which goes into the trace."""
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


class Part(UnaryStream):
    """A stream that keeps the rows of one part of a split: see ``plan.splitting``."""

    moves_rows_only = True
    rearranges = True
    counts_rows = True


def _parts_wanted(trace: Trace, wanted: Rest) -> list[tuple[int, int, Rest]]:
    """For a stream of parts: each that has wanted rows, its first row, and those rows within it."""
    parts, firsts = np.array([*trace.firsts.items()], np.int64).reshape(-1, 2).T
    places = firsts.searchsorted(wanted.held, "right") - 1
    last = int(firsts.searchsorted(wanted.start, "right")) - 1 if wanted.goes_on else None
    if last == -1 or (places < 0).any():
        raise Forgotten
    found = []
    for place in sorted({*places.tolist(), *([] if last is None else [last])}):
        held = wanted.held[places.searchsorted(place) : places.searchsorted(place, "right")]
        rest = Rest(held, wanted.start if place == last else NEVER)
        found.append((int(parts[place]), int(firsts[place]), rest.shifted(-int(firsts[place]))))
    return found


def _forget_parts(trace: Trace, wanted: Rest) -> list[int]:
    """Returns the parts that are over."""
    kept = [part for part, _, _ in _parts_wanted(trace, wanted)]
    end = kept[-1] if wanted.goes_on else ENDLESS
    over = [*{part for part in trace.firsts if part < end}.difference(kept)]
    for part in over:
        del trace.firsts[part]
    return over


class _InTurn(Stream):
    """Gives the rows of several parts, one after another.

    A resumed one has, after its own children, the rest of each part that was begun.
    """

    keeps_state = True
    _begun: Sequence[int] = ()

    @abstractmethod
    def _whole_part(self, part: int) -> Stream: ...

    def _epoch_of(self, part: int, epoch: int) -> int:
        return epoch

    def _part(self, part: int) -> Stream:
        if part not in self._begun:
            return self._whole_part(part)
        return self.children[self._begun.index(part) - len(self._begun)]  # type: ignore[return-value]

    def needs(self, wanted: Rest, epoch: int) -> Needs:
        parts = _parts_wanted(self.trace_of(epoch), wanted)
        inputs = [(self._part(part), rest, self._epoch_of(part, epoch)) for part, _, rest in parts]
        return Needs([[part, first] for part, first, _ in parts], [*inputs])

    def resumed(self, wanted: Rest, own_state: Any, rests: list[Rest], resume: Resume) -> Stream:
        twin = copy.copy(self)
        twin.wanted, twin.own_state, twin._begun = wanted, own_state, [p for p, _ in own_state]
        begun = [resume(n, self._whole_part(part)) for n, part in enumerate(twin._begun)]
        # Each is a copy, since a plan holds no stream twice.
        twin.children = [*self.children, *map(_copied, begun)]
        return twin

    def forget(self, wanted: Rest, epoch: int) -> None:
        for part in _forget_parts(self.trace_of(epoch), wanted):
            self._forget_part(part, epoch)

    def forget_epoch(self, epoch: int) -> None:
        for part in self.traces.pop(epoch, Trace()).firsts:
            self._forget_part(part, epoch)

    def _forget_part(self, part: int, epoch: int) -> None:
        if (stream := self._part(part)).is_traced:
            stream.forget_epoch(self._epoch_of(part, epoch))

    def _parts(
        self, run: Run, epoch: int, count: int | None
    ) -> Iterator[tuple[int, Iterator[Block]]]:
        """Each part's number and its blocks, which must be read before the next is asked for."""
        trace = self.new_trace(epoch) or Trace()
        trace.firsts = dict(self.own_state or ())

        def counted(block: Block) -> Block:
            trace.received += len(block)
            return block

        later = range(max(self._begun, default=-1) + 1, ENDLESS if count is None else count)
        for part in itertools.chain(self._begun, later if self.wanted.goes_on else ()):
            if self.is_traced and part not in self._begun:
                trace.firsts[part] = self.wanted.start + trace.received - len(self.wanted.held)
            yield part, map(counted, self._part(part).blocks(run, self._epoch_of(part, epoch)))


def _copied(plan: Any) -> Any:
    return plan if isinstance(plan, Node) else plan.with_children(map(_copied, plan.children))


class RepeatStream(_InTurn, UnaryStream):
    """``count`` passes, or for None passes without end."""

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


class _Several(Stream):
    combine: Any  # the length, from the children's

    def __init__(self, children: Sequence[Rows]) -> None:
        self.children: Sequence[Stream] = [as_stream(child) for child in children]

    def predicted_length(self) -> int | None:
        known = [length for child in self.children if (length := child.length) is not None]
        return min(self.combine(known), ENDLESS) if len(known) == len(self.children) else None


class ConcatStream(_InTurn, _Several):
    rearranges = True
    keeps_every_row = True
    combine = staticmethod(sum)

    def _whole_part(self, part: int) -> Stream:
        return self.children[part]

    def blocks(self, run: Run, epoch: int) -> Iterator[Block]:
        seam = Seam()
        for part, blocks in self._parts(run, epoch, len(self.children) - len(self._begun)):
            for block in blocks:
                yield seam.join(part, block)


class ZipStream(_Several):
    moves_rows_only = True
    counts_rows = True
    combine = staticmethod(min)
    keeps_state = True

    def blocks(self, run: Run, epoch: int) -> Iterator[Block]:
        cursors = [Cursor(child.blocks(run, epoch)) for child in self.children]
        while all(cursor.available() for cursor in cursors):
            count = min(cursor.available() for cursor in cursors)
            yield side_by_side([cursor.up_to(count) for cursor in cursors])


Expand = Callable[[Block, int, int], Iterator[Block]]


class FlatMapStream(UnaryStream):
    """Each row replaced by the blocks that ``expand(row, epoch, rows to skip)`` gives."""

    runs_user_code = True
    keeps_state = True

    def __init__(self, child: Rows, expand: Expand) -> None:
        super().__init__(child)
        self.expand = expand

    def length_for(self, child_length: int) -> int | None:
        return None

    def needs(self, wanted: Rest, epoch: int) -> Needs:
        parts = _parts_wanted(self.trace_of(epoch), wanted)
        rows = np.array([row for row, _, _ in parts])
        rest = Rest(rows[:-1], int(rows[-1])) if wanted.goes_on else Rest(rows, NEVER)
        return Needs([[row, first] for row, first, _ in parts], [(self.child, rest, epoch)])

    def forget(self, wanted: Rest, epoch: int) -> None:
        _forget_parts(self.trace_of(epoch), wanted)

    def blocks(self, run: Run, epoch: int) -> Iterator[Block]:
        cursor, trace = Cursor(self.child.blocks(run, epoch)), self.new_trace(epoch) or Trace()
        trace.firsts = dict(self.own_state or ())
        begun = _parts_wanted(trace, self.wanted) if self.own_state else []
        later = itertools.count(self.given.start + bool(begun))
        next_row = self.wanted.start
        for number, _, rest in itertools.chain(begun, ((n, 0, Rest()) for n in later)):
            if not cursor.available():
                return
            if self.is_traced:
                trace.firsts.setdefault(number, next_row)
            row = cursor.up_to(1)
            seen = int(rest.held[0]) if len(rest.held) else rest.start
            for block in self.expand(row, epoch, seen):
                numbers, seen = np.arange(seen, seen + len(block)), seen + len(block)
                block = Block.tagged(block.columns, numbers + mix(int(row.keys[0])), row.origins)
                next_row += min(max(seen - rest.start, 0), len(block))
                if numbers[0] >= rest.start:
                    yield block
                elif len(chosen := np.flatnonzero(rest.has(numbers))):
                    yield block.movable().take(chosen)
