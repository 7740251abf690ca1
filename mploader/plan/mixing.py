"""``mix``: rows of several datasets in the turns that a ``MixSchedule`` gives them."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from mploader.columns.block import Block
from mploader.plan import nodes
from mploader.plan.base import ENDLESS, Needs, Node, Resume, Rows, Run, Stream
from mploader.plan.cursor import Cursor
from mploader.plan.mix_schedule import MixSchedule
from mploader.plan.repeating import RepeatStream
from mploader.plan.rest import NEVER, Rest, Trace
from mploader.plan.streams import as_stream

_IS_REPEATED = "\0is repeated"
_TURNS_AT_ONCE = 4096


def mixed(children: Sequence[Rows], schedule: MixSchedule, stop: str) -> Rows:
    lengths = [child.length for child in children]
    for number, length in enumerate(lengths):
        if length == 0 and any(weights[number] for _, weights in schedule.phases):
            raise _no_rows(number)
    endless = [_without_end(child) for child in children]
    indexed = [child for child in endless if isinstance(child, Node)]
    if len(indexed) < len(endless):
        return MixStream(endless, lengths, schedule, stop)
    return Mixed(indexed, [length or 0 for length in lengths], schedule, stop)


def _no_rows(number: int) -> ValueError:
    return ValueError(f"dataset {number} of the mix has no rows. Give it the weight 0.")


def _without_end(child: Rows) -> Rows:
    if child.length == ENDLESS:
        return child
    return nodes.Repeated(child, None) if isinstance(child, Node) else _Passes(child, None, False)


class Mixed(Node):
    """A mix of nodes that never end. ``lengths`` are those of one pass of each."""

    moves_rows_only = True
    rearranges = True

    def __init__(
        self, children: Sequence[Node], lengths: Sequence[int], schedule: MixSchedule, stop: str
    ) -> None:
        self.children: Sequence[Node] = children
        self.lengths, self.schedule, self.joiner = lengths, schedule, nodes.ConcatJoiner("mix")
        self.length = schedule.end(lengths, stop)

    def get(self, positions: np.ndarray, epoch: int) -> Block:
        def get_part(part: int, inner: np.ndarray) -> Block:
            return self.joiner.join(part, self.children[part].get(inner, epoch))

        return nodes.by_part(*self.schedule.locate(positions), get_part)


class _Passes(RepeatStream):
    """Marks the rows after the first pass, which is how a mix learns a stream's length."""

    def _parts(
        self, run: Run, epoch: int, count: int | None
    ) -> Iterator[tuple[int, Iterator[Block]]]:
        def marked(part: int, block: Block) -> Block:
            return Block(block.columns | {_IS_REPEATED: np.full(len(block), part > 0)}, block.tags)

        for part, blocks in super()._parts(run, epoch, count):
            yield part, map(functools.partial(marked, part), blocks)


class _MixTrace(Trace):
    def __init__(self, lengths: Sequence[int | None]) -> None:
        super().__init__()
        self.lengths = list(lengths)


class MixStream(Stream):
    """The same rows as ``Mixed`` gives. A length that is None is learnt by reading."""

    rearranges = True
    keeps_state = True

    def __init__(
        self,
        children: Sequence[Rows],
        lengths: Sequence[int | None],
        schedule: MixSchedule,
        stop: str,
    ) -> None:
        self.children: Sequence[Stream] = [as_stream(child) for child in children]
        self.lengths, self.schedule, self.stop = lengths, schedule, stop
        self._rests = [Rest()] * len(children)
        is_endless = stop == "never" or (stop == "last" and self._end(lengths, 0) == ENDLESS)
        self._length = self._end(lengths) if is_endless or None not in lengths else None

    def _end(self, lengths: Sequence[int | None], unknown: int = ENDLESS) -> int:
        return self.schedule.end([unknown if n is None else n for n in lengths], self.stop)

    def predicted_length(self) -> int | None:
        return self._length

    def needs(self, wanted: Rest, epoch: int) -> Needs:
        datasets, rows = self.schedule.locate(wanted.held)
        starts = self.schedule.counts(wanted.start) if wanted.goes_on else None
        inputs: list[tuple[Rows, Rest, int]] = [
            (child, Rest(rows[datasets == n], NEVER if starts is None else int(starts[n])), epoch)
            for n, child in enumerate(self.children)
        ]
        trace = self.traces.get(epoch)
        return Needs(list(trace.lengths if isinstance(trace, _MixTrace) else self.lengths), inputs)

    def resumed(
        self, wanted: Rest, own_state: list[int | None], rests: list[Rest], resume: Resume
    ) -> Stream:
        clone = super().resumed(wanted, own_state, rests, resume)
        assert isinstance(clone, MixStream)
        clone.children = [as_stream(child) for child in clone.children]
        clone.lengths, clone._rests = own_state, rests
        return clone

    def blocks(self, run: Run, epoch: int) -> Iterator[Block]:
        trace, joiner = _MixTrace(self.lengths), nodes.ConcatJoiner("mix")
        if self.is_traced:
            self.traces[epoch] = trace
        cursors = [Cursor(self._read(n, run, epoch, trace)) for n in range(len(self.children))]
        known, end = list(trace.lengths), self._end(trace.lengths)
        for positions, datasets in self._turns():
            while len(positions) and positions[0] < end:
                count = self._at_hand(datasets[: positions.searchsorted(end)], cursors)

                def take(number: int, rows: np.ndarray) -> Block:
                    return joiner.join(number, cursors[number].up_to(len(rows)))

                block = nodes.by_part(datasets[:count], positions[:count], take)
                for number in np.unique(datasets[:count]).tolist():
                    if trace.lengths[number] is None and self.stop != "never":
                        cursors[number].available()  # which tells whether that was its last row
                if trace.lengths != known:
                    known, end = list(trace.lengths), self._end(trace.lengths)
                yield block.take(slice(0, min(count, int(positions.searchsorted(end)))))
                positions, datasets = positions[count:], datasets[count:]
            if len(positions):
                return

    def _turns(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The wanted positions, and the dataset of each."""
        total = ENDLESS if self.wanted.goes_on else len(self.wanted.held)
        for first in range(0, total, _TURNS_AT_ONCE):
            positions = self.wanted.numbers(first, min(_TURNS_AT_ONCE, total - first))
            yield positions, self.schedule.locate(positions)[0]

    @staticmethod
    def _at_hand(datasets: np.ndarray, cursors: Sequence[Cursor]) -> int:
        """How many of these turns the cursors' present blocks serve, which is one or more."""
        count = len(datasets)
        for number in np.unique(datasets).tolist():
            turns = np.flatnonzero(datasets[:count] == number)
            if len(turns) and not cursors[number].available():
                raise _no_rows(number)
            if len(turns) and len(turns) > (available := cursors[number].available()):
                count = int(turns[available])
        return count

    def _read(self, number: int, run: Run, epoch: int, trace: _MixTrace) -> Iterator[Block]:
        seen = 0
        for block in self.children[number].blocks(run, epoch):
            is_repeated = np.asarray(block.columns.pop(_IS_REPEATED, False))
            if trace.lengths[number] is None and is_repeated.any():
                first = self._rests[number].numbers(seen + int(is_repeated.argmax()), 1)
                trace.lengths[number] = int(first[0])
            seen += len(block)
            yield block
