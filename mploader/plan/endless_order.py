"""The order of blocks for a pipeline that never ends, which needs no counts to begin."""

from __future__ import annotations

import bisect
import functools
import itertools
import threading
from typing import Self

import numpy as np

from mploader.plan.base import ENDLESS
from mploader.plan.block_orders import (
    WINDOWS_KEPT,
    BlockOrder,
    Lane,
    Lanes,
    Passes,
    Window,
    Worlds,
    as_before,
    shares,
)

_EMPTY_PASSES = 100  # for each rank, after which a lane is taken to have no rows


class EndlessOrder(BlockOrder):
    """Passes without end over blocks that need not be counted. Lanes take whole blocks in turn.

    A block's rows are counted when its lane reaches it, so the order is the same whichever counts
    are known already.
    """

    length = ENDLESS

    def dealt(self, worlds: Worlds, passes: Passes | None = None) -> Self:
        start = passes.offset if passes else 0
        worlds = tuple({max(first - start, 0): world for first, world in worlds}.items())
        if len(worlds) > 1:  # what the other lanes have left must be known
            self.blocks.count_all()
        return super().dealt(worlds)

    @functools.cached_property
    def _epoch(self) -> functools._lru_cache_wrapper[_EndlessLanes | _Continued]:
        return functools.lru_cache(1)(self._dealing)

    def _dealing(self, epoch: int) -> _EndlessLanes | _Continued:
        dealing: _EndlessLanes | _Continued = _EndlessLanes(self, self.worlds[0][1], epoch, 0)
        for first, world in self.worlds[1:]:
            dealing = _Continued(dealing, first, world)
        return dealing

    def rows(self, positions: np.ndarray, epoch: int) -> np.ndarray:
        return self._epoch(epoch).rows(positions) if len(positions) else positions


class _EndlessLanes(Lanes):
    def __init__(self, order: BlockOrder, world: int, epoch: int, first_pass: int) -> None:
        super().__init__(order, world)
        self.epoch, self.first_pass = epoch, first_pass

    def _lane(self, number: int) -> _Turns:
        return _Turns(self, number)

    def number_of(self, own_pass: int) -> int:
        return (self.epoch << 32) + own_pass

    def seed_number(self, lane: Lane, window: int) -> int:
        assert isinstance(lane, _Turns)
        return self.number_of(lane.places[window][0])

    def left(self, first: int) -> tuple[np.ndarray, int]:
        """The rows of each lane from position ``first`` to the end of a pass, and the next pass."""
        places = [divmod(first + number, self.world) for number in range(self.world)]
        turns = [(_Turns(self, lane), turn) for turn, lane in places]
        last = max(lane.places[lane.numbers(np.array([turn]))[0]][0] for lane, turn in turns)
        return np.array([lane.end_of(last) - turn for lane, turn in turns]), last + 1


class _Turns:
    """A lane without end. ``places`` has the pass of each window so far, and its number there."""

    def __init__(self, lanes: _EndlessLanes, number: int) -> None:
        self._lanes, self._number = lanes, number
        self.places: list[tuple[int, int]] = []
        self._starts, self._lock = [0], threading.Lock()
        self._share = functools.lru_cache(3)(self._windows_of)
        self._window = functools.lru_cache(WINDOWS_KEPT)(self._made)

    def _windows_of(self, own_pass: int) -> list[np.ndarray]:
        lanes = self._lanes
        blocks = lanes.order.sequence(lanes.number_of(own_pass))
        ours = blocks[(self._number - own_pass * len(blocks)) % lanes.world :: lanes.world]
        return [ours[start:stop] for start, stop in itertools.pairwise(lanes.order.edges(ours))]

    def _after(self, number: int) -> tuple[int, int]:
        own_pass, place = self.places[number] if number >= 0 else (self._lanes.first_pass, -1)
        while (place := place + 1) >= len(self._share(own_pass)):
            own_pass, place = own_pass + 1, -1
        return own_pass, place

    def _extend(self) -> None:
        known = len(self.places)
        own_pass, place = self._after(known - 1)
        count = int(self._lanes.order.blocks.counts_of(self._share(own_pass)[place]).sum())
        with self._lock:  # threads may share a lane
            if len(self.places) == known:
                self.places.append((own_pass, place))
                self._starts.append(self._starts[-1] + count)
        since = self.places[min(bisect.bisect_left(self._starts, self._starts[-1]), known)][0]
        if not count and own_pass - since > _EMPTY_PASSES * self._lanes.world:
            raise ValueError("this rank's share of the files has no rows to repeat")

    def numbers(self, turns: np.ndarray) -> np.ndarray:
        while self._starts[-1] <= turns.max():
            self._extend()
        first = bisect.bisect_right(self._starts, turns.min()) - 1
        stop = bisect.bisect_right(self._starts, turns.max())
        return first + np.searchsorted(self._starts[first + 1 : stop], turns, "right")

    def end_of(self, own_pass: int) -> int:
        while self._after(len(self.places) - 1)[0] <= own_pass:
            self._extend()
        return self._starts[bisect.bisect_left(self.places, (own_pass + 1, 0))]

    def window(self, number: int) -> tuple[int, Window]:
        return self._starts[number], self._window(number)

    def _made(self, number: int) -> Window:
        order, (own_pass, place) = self._lanes.order, self.places[number]
        blocks = self._share(own_pass)[place]
        return order.window(blocks, order.blocks.bounds[blocks], order.blocks.counts_of(blocks))

    def blocks_after(self, number: int) -> np.ndarray:
        own_pass, place = self._after(number)
        return self._share(own_pass)[place]


class _Continued:
    """From position ``first``, ``world`` lanes finish the passes of ``old``, and then go on."""

    def __init__(self, old: _EndlessLanes | _Continued, first: int, world: int) -> None:
        self._old, self._first, self._world = old, first, world
        self._left, next_pass = old.left(first)
        self._end = first + int(self._left.sum())
        like = old._later if isinstance(old, _Continued) else old
        self._later: _EndlessLanes = _EndlessLanes(like.order, world, like.epoch, next_pass)

    def left(self, first: int) -> tuple[np.ndarray, int]:
        if first > self._end:
            return self._later.left(first - self._end)
        return shares(self._end - first, self._world), self._later.first_pass

    def rows(self, positions: np.ndarray) -> np.ndarray:
        rows, is_later = positions.copy(), positions >= self._end
        moved = (positions >= self._first) & ~is_later
        rows[moved] = self._first + as_before(rows[moved] - self._first, self._world, self._left)
        if not is_later.all():
            rows[~is_later] = self._old.rows(rows[~is_later])
        if is_later.any():
            rows[is_later] = self._later.rows(positions[is_later] - self._end)
        return rows
