"""The base of the streams that give several parts one after another, and resume within any."""

from __future__ import annotations

import copy
import itertools
from abc import abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np

from mploader.columns.block import Block
from mploader.plan.base import ENDLESS, Needs, Node, Resume, Rows, Run, Stream
from mploader.plan.rest import NEVER, Forgotten, Rest, Trace


def parts_wanted(trace: Trace, wanted: Rest) -> list[tuple[int, int, Rest]]:
    """Lists each part that has wanted rows, with its first row and those rows within it."""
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


def forget_parts(trace: Trace, wanted: Rest) -> list[int]:
    """Returns the parts that are over."""
    kept = [part for part, _, _ in parts_wanted(trace, wanted)]
    end = kept[-1] if wanted.goes_on else ENDLESS
    over = [*{part for part in trace.firsts if part < end}.difference(kept)]
    for part in over:
        del trace.firsts[part]
    return over


class SequentialStream(Stream):
    """Gives the rows of several parts, one after another.

    A resumed one has, after its own children, the rest of each part that was begun.
    """

    keeps_state = True
    first_part = 0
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
        parts = parts_wanted(self.trace_of(epoch), wanted)
        inputs = [(self._part(part), rest, self._epoch_of(part, epoch)) for part, _, rest in parts]
        return Needs([[part, first] for part, first, _ in parts], [*inputs])

    def resumed(
        self, wanted: Rest, own_state: list[list[int]], rests: list[Rest], resume: Resume
    ) -> Stream:
        clone = copy.copy(self)
        clone.wanted, clone.own_state, clone._begun = wanted, own_state, [p for p, _ in own_state]
        begun = [resume(n, self._whole_part(part)) for n, part in enumerate(clone._begun)]
        # Each is a copy, since a plan holds no stream twice.
        clone.children = [*self.children, *map(copied, begun)]
        return clone

    def forget(self, wanted: Rest, epoch: int) -> None:
        for part in forget_parts(self.trace_of(epoch), wanted):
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
        """Yield each part's number and its blocks, which must be read before the next part's."""
        trace = self.new_trace(epoch) or Trace()
        trace.firsts = dict(self.own_state or ())

        def counted(block: Block) -> Block:
            trace.received += len(block)
            return block

        first = max(self._begun, default=self.first_part - 1) + 1
        later = range(first, ENDLESS if count is None else count)
        for part in itertools.chain(self._begun, later if self.wanted.goes_on else ()):
            if self.is_traced and part not in self._begun:
                trace.firsts[part] = self.wanted.start + trace.received - len(self.wanted.held)
            yield part, map(counted, self._part(part).blocks(run, self._epoch_of(part, epoch)))


def copied(plan: Rows) -> Rows:
    return plan if isinstance(plan, Node) else plan.with_children(map(copied, plan.children))
