"""Orders of rows that are fetched a block at a time, so that a rank needs few blocks at once.

A pass puts the blocks in a new order and deals them to ``world`` **lanes**. Position ``p`` is turn
``p // world`` of lane ``p % world``, so a shard, which is every ``world``-th position, is one lane.
A lane is cut into **windows** of neighbouring blocks, and the rows of a window are mixed.

When the number of ranks changes, what the old lanes have left is put end to end, in the order that
it had, and divided among the new ones. ``Worlds`` records those changes.
"""

from __future__ import annotations

import contextvars
import copy
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple, Protocol, Self

import numpy as np

from mploader.columns.columns import bounds_of
from mploader.columns.runs import are_equal
from mploader.plan import orders
from mploader.plan.base import OrderSeed
from mploader.plan.orders import Order

# These decide the order, so a change to one makes saved states wrong.
WINDOW_BYTES = 512 << 20
FEWEST_BLOCKS, FIRST_BLOCKS, MOST_BLOCKS = 4, 64, 1024  # of a window; each has twice the last's

_NO_BLOCKS = np.zeros(0, np.int64)
_SCATTERED = 3  # windows in one request, beyond which there is no telling what comes next
_AHEAD_FROM = 16  # the next window is fetched once one part in so many of this one is used
_LAST_ROWS = 8  # for each block of a window. Before those, hardly any block is used up.
WINDOWS_KEPT = _SCATTERED + 1  # by a lane, once they are worked out
Worlds = tuple[tuple[int, int], ...]  # each first position, and the number of ranks from there
# False while rows are read only as a trial, after which the process may fork.
reads_ahead = contextvars.ContextVar("reads_ahead", default=True)


class Blocks(Protocol):
    """The blocks of a source, as an order sees them."""

    @property
    def block_files(self) -> np.ndarray: ...
    @property
    def block_sizes(self) -> np.ndarray: ...
    @property
    def bounds(self) -> np.ndarray:
        """The number of each block's first row."""

    def counts_of(self, blocks: np.ndarray) -> np.ndarray: ...
    def count_all(self) -> None: ...
    def expect(self, blocks: np.ndarray | None) -> None:
        """Hear which blocks will be read next, the soonest first, or None if any may be."""


class Mixing(NamedTuple):
    """What gets a new order in each pass."""

    files: bool = False  # whole files change places
    blocks: bool = False  # blocks do, among all files if those move and else within each
    rows: bool = False  # the rows of each window


class Window:
    """``counts`` rows of each of ``blocks``, from the rows ``firsts``."""

    def __init__(
        self, blocks: np.ndarray, firsts: np.ndarray, counts: np.ndarray, seed: OrderSeed | None
    ) -> None:
        self.blocks, self._bounds = blocks, bounds_of(counts)
        self._shifts, self.length = firsts - self._bounds[:-1], int(self._bounds[-1])
        self._order = seed and orders.permutation(self.length, seed.salted(int(firsts[0])))

    def rows(self, turns: np.ndarray, epoch: int) -> np.ndarray:
        turns = self._order.rows(turns, epoch) if self._order else turns
        return turns + self._shifts[self._bounds[1:].searchsorted(turns, "right")]

    def needed_from(self, turn: int, epoch: int) -> np.ndarray:
        """The blocks that have rows from this turn on."""
        if not self._order:
            return self.blocks[self._bounds[1:].searchsorted(turn, "right") :]
        if self.length - turn > _LAST_ROWS * len(self.blocks):
            return self.blocks
        left = self._order.rows(np.arange(turn, self.length), epoch)
        return self.blocks[np.unique(self._bounds[1:].searchsorted(left, "right"))]


class Lane(Protocol):
    def numbers(self, turns: np.ndarray) -> np.ndarray:
        """The window of each turn."""

    def window(self, number: int) -> tuple[int, Window]:
        """A window's first turn, and the window."""

    def blocks_after(self, number: int) -> np.ndarray:
        """The blocks of the next window."""


class BlockOrder(Order):
    """The base of the two orders. As it is made, it has one lane."""

    def __init__(self, blocks: Blocks, seed: OrderSeed, mixing: Mixing) -> None:
        self.blocks, self.seed, self.mixing = blocks, seed, mixing
        self.worlds: Worlds = ((0, 1),)

    def __getstate__(self) -> dict[str, object]:
        """What has been worked out is left behind, by a copy too."""
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def dealt(self, worlds: Worlds, passes: Passes | None = None) -> Self:
        twin = copy.copy(self)
        twin.worlds = worlds
        return twin

    def shuffled(self, seed: OrderSeed) -> Self:
        twin = copy.copy(self)
        twin.seed, twin.mixing = seed, Mixing(True, True, True)
        return twin

    def sequence(self, number: int) -> np.ndarray:
        """The blocks, in the order of the pass whose seed has this number."""
        files, rng = self.blocks.block_files, np.random.default_rng(self.seed.at(number))
        if self.mixing.files and self.mixing.blocks:
            return _spread(len(files), rng)
        chosen = rng.permutation(len(files)) if self.mixing.blocks else np.arange(len(files))
        if not (len(files) and (self.mixing.files or self.mixing.blocks)):
            return chosen
        places = rng.permutation(files[-1] + 1)[files] if self.mixing.files else files
        return chosen[places[chosen].argsort(kind="stable")]

    def edges(self, blocks: np.ndarray) -> list[int]:
        """Where a lane of these blocks is cut into windows."""
        ends, most = bounds_of(self.blocks.block_sizes[blocks]), FIRST_BLOCKS
        stops = [len(blocks)]
        if self.mixing.blocks and not self.mixing.files:  # no window mixes two files
            stops[:0] = (np.flatnonzero(np.diff(self.blocks.block_files[blocks])) + 1).tolist()
        edges = [0]
        for stop in stops:
            while (start := edges[-1]) < stop:
                fitting = int(ends.searchsorted(ends[start] + WINDOW_BYTES, "right")) - 1 - start
                size, left = min(max(fitting, FEWEST_BLOCKS), most), stop - start
                # The last two are evened out, since a short one would mix little.
                edges.append(start + min(size, left if left <= size else -(-left // 2)))
                most = min(2 * most, MOST_BLOCKS)
        return edges

    def window(self, blocks: np.ndarray, firsts: np.ndarray, counts: np.ndarray) -> Window:
        return Window(blocks, firsts, counts, self.seed if self.mixing.rows else None)


def _spread(count: int, rng: np.random.Generator) -> np.ndarray:
    """A random order in which every part of the data has a block in each round.

    So a window of sorted data has rows from all over it, which a plain shuffle leaves to chance.
    """
    parts = np.arange(count) * FIRST_BLOCKS // max(count, 1)
    rounds = np.empty(count)
    rounds[(parts + rng.random(count)).argsort()] = np.arange(count) - parts.searchsorted(parts)
    return ((rounds + rng.random(count)) / np.bincount(parts)[parts]).argsort()


class Lanes:
    """The lanes of one dealing, each made when it is first needed."""

    def __init__(self, order: BlockOrder, world: int) -> None:
        self.order, self.world = order, world
        self.lane = functools.cache(self._lane)

    def _lane(self, number: int) -> Lane:
        raise NotImplementedError

    def seed_number(self, lane: Lane, window: int) -> int:
        raise NotImplementedError

    def rows(self, positions: np.ndarray) -> np.ndarray:
        turns, numbers = np.divmod(positions, self.world)
        rows, windows, soon = np.empty_like(positions), 0, _NO_BLOCKS
        latest = int(positions.max())
        for lane_number, ours in _groups(numbers):
            lane, own_turns = self.lane(lane_number), turns[ours]
            found = np.empty_like(own_turns)
            for number, chosen in _groups(lane.numbers(own_turns)):
                (first, window), windows = lane.window(number), windows + 1
                found[chosen] = window.rows(
                    own_turns[chosen] - first, self.seed_number(lane, number)
                )
                if lane_number == latest % self.world:  # its last window comes last
                    turn = latest // self.world - first
                    # The first row of a lane may be only another rank's padding.
                    soon = (
                        window.needed_from(turn, self.seed_number(lane, number))
                        if first + turn
                        else _NO_BLOCKS
                    )
                    if turn * _AHEAD_FROM >= window.length:
                        soon = np.append(soon, lane.blocks_after(number))
            rows[ours] = found
        # Rows that are not mixed here may have been by a later step, which then knows better.
        is_followed = self.order.mixing.rows or (len(rows) > 2 and are_equal(np.diff(positions)))
        if is_followed and reads_ahead.get():
            self.order.blocks.expect(soon if windows <= _SCATTERED else None)
        return rows


def _groups(numbers: np.ndarray) -> Iterator[tuple[int, np.ndarray | slice]]:
    """Each distinct number from the lowest, and where it is."""
    if (numbers == numbers[0]).all():
        yield int(numbers[0]), slice(None)
        return
    order = numbers.argsort(kind="stable")
    for group in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1):
        yield int(numbers[group[0]]), group


def shares(total: int, world: int) -> np.ndarray:
    """How many of ``total`` positions each lane has."""
    return (total + world - 1 - np.arange(world)) // world


def as_before(positions: np.ndarray, world: int, left: np.ndarray) -> np.ndarray:
    """The old positions of new ones, where ``world`` lanes divide what the old ones had ``left``.

    Both are counted from the change.
    """
    ends = bounds_of(left)
    turns, lanes = np.divmod(positions, world)
    places = bounds_of(shares(int(ends[-1]), world))[lanes] + turns
    old = ends[1:].searchsorted(places, "right")
    return old + (places - ends[old]) * len(left)


class Passes(NamedTuple):
    """Where an order lies among a shard's positions: from ``offset`` in each pass of ``repeats``.

    Each of those has the positions in a pass and the passes in an epoch. The innermost is first.
    """

    offset: int = 0
    repeats: tuple[tuple[int, int], ...] = ()


class CountedOrder(BlockOrder):
    """One pass over blocks whose rows are counted. A lane is a stretch of the blocks' sequence.

    If it ``is_repeated``, the next pass is fetched as this one ends.
    """

    def __init__(self, blocks: Blocks, seed: OrderSeed, mixing: Mixing, is_repeated: bool) -> None:
        super().__init__(blocks, seed, mixing)
        self.length, self.is_repeated, self.passes = int(blocks.bounds[-1]), is_repeated, Passes()
        # If only some rows are given: those, and how many of them come before each block.
        self.chosen: range | np.ndarray = range(self.length)
        self.bounds = blocks.bounds

    def dealt(self, worlds: Worlds, passes: Passes | None = None) -> Self:
        twin = super().dealt(worlds)
        twin.passes = passes or Passes()
        return twin

    def of_rows(self, chosen: range | np.ndarray) -> Self:
        """An order of only these of the source's rows, which rise."""
        twin, bounds = copy.copy(self), self.blocks.bounds
        twin.chosen, twin.length = chosen, len(chosen)
        if isinstance(chosen, range):
            twin.bounds = bounds.clip(chosen.start, chosen.stop) - chosen.start
        else:
            twin.bounds = chosen.searchsorted(bounds)
        return twin

    def start_of(self, epoch: int) -> int:
        """The shard's position of this pass's first row."""
        start = self.passes.offset
        for period, count in self.passes.repeats:
            epoch, number = divmod(epoch, count)
            start += period * number
        return start

    def worlds_of(self, epoch: int) -> list[tuple[int, int]]:
        start = self.start_of(epoch)
        inside = {max(first - start, 0): world for first, world in self.worlds}
        return [pair for pair in inside.items() if pair[0] < self.length or not pair[0]]

    @functools.cached_property
    def _pass(self) -> functools._lru_cache_wrapper[_CountedLanes]:
        return functools.lru_cache(3)(functools.partial(_CountedLanes, self))

    def lanes(self, epoch: int) -> _CountedLanes:
        return self._pass(self.worlds_of(epoch)[0][1], epoch)

    def rows(self, positions: np.ndarray, epoch: int) -> np.ndarray:
        if not len(positions):
            return positions
        for (_, old), (first, world) in reversed([*itertools.pairwise(self.worlds_of(epoch))]):
            positions, later = positions.copy(), positions >= first
            left = shares(self.length - first, old)
            positions[later] = first + as_before(positions[later] - first, world, left)
        places, chosen = self.lanes(epoch).rows(positions), self.chosen
        return places + chosen.start if isinstance(chosen, range) else chosen[places]


class _CountedLanes(Lanes):
    order: CountedOrder

    def __init__(self, order: CountedOrder, world: int, epoch: int) -> None:
        super().__init__(order, world)
        counts, blocks = np.diff(order.bounds), order.sequence(epoch)
        self.epoch, self.blocks = epoch, blocks[counts[blocks] > 0]
        self.ends = bounds_of(counts[self.blocks])
        self.stretches = bounds_of(shares(order.length, world))

    def _lane(self, number: int) -> _Stretch:
        return _Stretch(self, number)

    def seed_number(self, lane: Lane, window: int) -> int:
        return self.epoch


class _Stretch:
    """A lane of a counted pass. It may share its first block and its last with other lanes."""

    def __init__(self, lanes: _CountedLanes, number: int) -> None:
        self._lanes, self._number, order, ends = lanes, number, lanes.order, lanes.ends
        start, stop = lanes.stretches[number : number + 2].tolist()
        first, last = int(ends[1:].searchsorted(start, "right")), int(ends.searchsorted(stop))
        self._blocks, clipped = lanes.blocks[first:last], ends[first : last + 1].clip(start, stop)
        self._firsts = order.bounds[self._blocks] + clipped[:-1] - ends[first:last]
        self._counts, self._edges = np.diff(clipped), order.edges(self._blocks)
        self._starts = clipped[self._edges] - start
        self._window = functools.lru_cache(WINDOWS_KEPT)(self._made)

    def numbers(self, turns: np.ndarray) -> np.ndarray:
        return self._starts[1:].searchsorted(turns, "right")

    def window(self, number: int) -> tuple[int, Window]:
        return int(self._starts[number]), self._window(number)

    def _made(self, number: int) -> Window:
        part = slice(*self._edges[number : number + 2])
        return self._lanes.order.window(self._blocks[part], self._firsts[part], self._counts[part])

    def blocks_after(self, number: int) -> np.ndarray:
        order, epoch = self._lanes.order, self._lanes.epoch
        if number + 2 < len(self._edges):
            return self._blocks[self._edges[number + 1] : self._edges[number + 2]]
        if not order.is_repeated or len(order.worlds_of(epoch)) > 1:
            return _NO_BLOCKS
        lanes = order.lanes(epoch + 1)
        own = (self._number + order.start_of(epoch) - order.start_of(epoch + 1)) % lanes.world
        return lanes.lane(own).blocks_after(-1) if own < order.length else _NO_BLOCKS
