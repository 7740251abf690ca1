"""What a cache is made of: a stage for rows that have numbers, and a recording of a stream."""

from __future__ import annotations

import warnings
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mploader.blocks import columns, freshness
from mploader.blocks.block import Block
from mploader.blocks.columns import Column
from mploader.blocks.draws import mix
from mploader.blocks.shelf import ABSENT, DROPPED, Columns, Shelf
from mploader.plan.base import STAND_IN, Node, Rows, Run, Stage
from mploader.plan.source import Read
from mploader.plan.streams import After
from mploader.vision.decoding import PillowImages
from mploader.workers.arena import Arena

_NUMBER, _TAGS, _PILLOW = "\0number", "\0tags", "\0pillow "
_PIECE_BYTES = 2 << 20  # of rows computed at once, so that they are stored while still in cache


class Numbers(Node):
    """Stands for a node: the same tags as a source would give, and each row's number."""

    def __init__(self, node: Node, first: int) -> None:
        self.length, self.first = node.length, first
        self.first_origin: int = getattr(node, "first_origin", 0)

    def get(self, positions: np.ndarray, epoch: int) -> Block:
        numbers: dict[str, Column] = {_NUMBER: positions + self.first}
        return Block.tagged(numbers, positions + mix(epoch), positions + self.first_origin)


@dataclass(frozen=True)
class Recipe:
    """How the rows numbered from ``first`` on are computed."""

    first: int
    node: Node
    stages: Sequence[Stage]


class Recall(Stage):
    """Turns numbers into rows, from the shelf or else from their recipe.

    A row is always computed as in epoch 0 and keyed by its number, so it is the same whenever, and
    however often, that happens. ``base`` is the origin that the plan's sources count from.
    """

    def __init__(self, shelf: Shelf, recipes: Sequence[Recipe], base: int) -> None:
        self.shelf, self.recipes, self.base = shelf, recipes, base
        stages = [stage for recipe in recipes for stage in recipe.stages]
        self.exact = all(stage.exact for stage in stages)
        self.runs_user_code = (
            any(stage.runs_user_code for stage in stages)
            or any(recipe.node.has_user_code() for recipe in recipes)
        ) and shelf.known() < shelf.count
        self._keeps_tags = not all(isinstance(r.node, Read | Numbers) for r in recipes)
        self._firsts = np.array([recipe.first for recipe in recipes])
        self._piece = 1

    def preload(self) -> None:
        for recipe in self.recipes:
            for plan in recipe.node.walk():
                plan.preload()
            for stage in recipe.stages:
                stage.preload()

    def users_objects(self) -> list[Any]:
        stages = [stage for recipe in self.recipes for stage in recipe.stages]
        return [each for stage in stages for each in stage.users_objects()]

    def __call__(self, block: Block) -> Block:
        numbers, tags = np.asarray(block.columns[_NUMBER]), block.tags
        places, unstored = self.shelf.find(numbers), []
        if not places.all():
            unstored = self._fill(numbers, places)
        if not self.exact:
            kept = places != DROPPED
            numbers, places, tags = numbers[kept], places[kept], tags[kept]
            if not len(tags):
                return Block({}, tags)
        others = []
        for computed in unstored:
            which = np.flatnonzero((places == ABSENT) & np.isin(numbers, computed.keys))
            rows = computed.keys.searchsorted(numbers[which])
            whole = len(rows) == len(computed) and (rows == np.arange(len(rows))).all()
            if len(rows):
                others.append((which, (computed if whole else computed.take(rows)).columns))
        return self._restored(self.shelf.get(places, others), tags)

    def _fill(self, numbers: np.ndarray, places: np.ndarray) -> list[Block]:
        """Compute the absent rows and update ``places``. Returns those that did not fit."""
        absent = np.flatnonzero(places == ABSENT)
        wanted, unstored, dropped = np.unique(numbers[absent]), [], []
        shares = np.split(wanted, wanted.searchsorted(self._firsts[1:]))
        for recipe, left in zip(self.recipes, shares, strict=True):
            while len(left):
                count = len(left) if self.shelf.is_full else self._piece
                piece, left = left[:count], left[count:]
                computed = self._compute(recipe, piece)
                freshness.confirm()  # what is kept outlives this task
                if len(computed) < len(piece):
                    dropped.append(np.setdiff1d(piece, computed.keys))
                    self.shelf.mark(dropped[-1], DROPPED)
                if len(computed):
                    room = _PIECE_BYTES * len(piece) // computed.nbytes
                    self._piece = max(min(room, 16 * self._piece, 1 << 16), 1)
                    self.shelf.put(computed.keys, computed.columns)
                    if not self.shelf.find(computed.keys).all():
                        unstored.append(computed)
        places[absent] = self.shelf.find(numbers[absent])
        if dropped:
            places[np.isin(numbers, np.concatenate(dropped))] = DROPPED
        return unstored

    def _compute(self, recipe: Recipe, numbers: np.ndarray) -> Block:
        """Settled rows, whose keys are their numbers."""
        positions = numbers - recipe.first
        block = recipe.node.get(positions, 0)
        tags = block.tags - np.column_stack([positions + mix(0), np.full(len(block), self.base)])
        block.tags[:, 0] = numbers
        for stage in recipe.stages:
            if not len(block := stage(block)):
                return block
        settled = {name: columns.settle(column) for name, column in block.columns.items()}
        for name, column in block.columns.items():
            if isinstance(column, PillowImages):
                settled[_PILLOW + name] = np.empty((len(block), 0), np.uint8)
        if self._keeps_tags:
            settled[_TAGS] = tags[numbers.searchsorted(block.keys)]
        return Block(settled, block.tags)

    def _restored(self, rows: Columns, tags: np.ndarray) -> Block:
        for marker in [name for name in rows if name.startswith(_PILLOW)]:
            del rows[marker]
            name = marker.removeprefix(_PILLOW)
            rows[name] = PillowImages(rows[name])
        if self._keeps_tags:
            own = np.array(columns.settle(rows.pop(_TAGS)))
            tags = np.column_stack([tags[:, 0] + own[:, 0], own[:, 1] + self.base])
        return Block(rows, tags)


@dataclass
class Tape:
    """A whole stream on a shelf. A part is of no use: the rest is only reached by reading it."""

    shelf: Shelf | None = None
    blocks: list[Block] = field(default_factory=list)  # of each row's place
    too_long: bool = False
    has_gaps: bool = False  # stand-ins for bad samples, which only a guarded plan knows about

    @property
    def length(self) -> int | None:
        return None if self.shelf is None else sum(map(len, self.blocks))


class Playback(Stage):
    """Turns the places of a tape into rows."""

    def __init__(self, shelf: Shelf) -> None:
        self.shelf = shelf

    def __call__(self, block: Block) -> Block:
        return Block(self.shelf.get(np.asarray(block.columns[_NUMBER])), block.tags)


def _in_epoch(block: Block, epoch: int, shift: int) -> Block:
    return Block(dict(block.columns), block.tags + np.array([mix(epoch) - mix(0), shift]))


class Recording(After):
    """Gives the child's epoch 0 every time, and from the tape once it has been read to the end.

    ``arena`` is what the tape is charged to, or None to record nothing. With ``as_places``, a
    ``Playback`` follows.
    """

    guarded = False

    def __init__(
        self, child: Rows, tape: Tape, arena: Arena | None, base: int, as_places: bool
    ) -> None:
        super().__init__(child)
        self.tape, self.arena, self.base, self.as_places = tape, arena, base, as_places

    def predicted_length(self) -> int | None:
        return super().predicted_length() if self.tape.shelf is None else self.tape.length

    def length_follows(self) -> bool:
        return False  # the child must be counted as in epoch 0

    def blocks(self, run: Run, epoch: int) -> Iterator[Block]:
        if self.tape.shelf is None:
            blocks = (block.packed() for block in self.child.blocks(run, 0))
            if self.arena and not self.tape.too_long:
                blocks = self._recorded(blocks, self.arena)
            return (_in_epoch(block, epoch, 0) for block in blocks)
        if self.tape.has_gaps and not self.guarded:
            raise ValueError(
                "this cache was filled while bad samples were passed over, and now they are "
                "errors. Build the dataset again."
            )
        places = (_in_epoch(block, epoch, self.base) for block in self.tape.blocks)
        playback = Playback(self.tape.shelf)
        return places if self.as_places else (playback(block).packed() for block in places)

    def _recorded(self, blocks: Iterator[Block], arena: Arena) -> Generator[Block, None, None]:
        # An arena of its own, so that a loop which is left early takes its memory with it.
        shelf = Shelf(Arena(arena.size - arena.used), 0)
        taken: list[Block] = []
        has_gaps = False
        for block in blocks:
            has_gaps = has_gaps or bool(block.origins.max() >= STAND_IN)
            places = shelf.store(block.columns, len(block))
            shelf.arena.claim(places.nbytes + block.tags.nbytes)  # only to count them
            if len(places) < len(block):
                del shelf
                self.tape.too_long = True
                warnings.warn(
                    f"cache() has room for only {sum(map(len, taken)) + len(places):,} rows of a "
                    "stream, so all of it will be read again in each epoch",
                    stacklevel=2,
                )
                yield block
                yield from blocks
                return
            taken.append(_in_epoch(Block({_NUMBER: places}, block.tags), 0, -self.base))
            yield block
        if self.tape.shelf is None:
            arena.claim(shelf.arena.used)
            self.tape.blocks, self.tape.shelf, self.tape.has_gaps = taken, shelf, has_gaps
