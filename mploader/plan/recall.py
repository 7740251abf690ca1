"""What a cache is made of: a stage for rows that have numbers, and a recording of a stream."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mploader.blocks import columns, freshness
from mploader.blocks.block import Block
from mploader.blocks.columns import Ragged
from mploader.blocks.draws import mix
from mploader.blocks.seeding import watch_draws
from mploader.blocks.shelf import ABSENT, DROPPED, Columns, Shelf
from mploader.blocks.strings import Strings
from mploader.plan import contents, redrawing
from mploader.plan.base import STAND_IN, Node, Plan, Rows, Run, Stage, parts_of
from mploader.plan.nodes import Repeated
from mploader.plan.rest import NUMBER
from mploader.plan.source import Read
from mploader.plan.streams import After, Passes
from mploader.plan.tolerance import Policy
from mploader.vision.decoding import PillowImages
from mploader.workers.arena import Arena

_NUMBER, _TAGS, _PILLOW = "\0number", "\0tags", "\0pillow "
_PIECE_BYTES = 2 << 20  # of rows computed at once, so that they are stored while still in cache


def _epochs_key(kept: Plan) -> Callable[[int], int]:
    """What an epoch adds to the keys of ``kept``. A repeat in it has added its passes'."""
    if any(isinstance(plan, Repeated | Passes) for plan in kept.walk()):
        return _key_beside_passes
    return mix


def _key_beside_passes(epoch: int) -> int:
    return mix(epoch, 1) if epoch else mix(0)


class Numbers(Node):
    """Stands for a node: the same tags as a source would give, and each row's number.

    With ``passes``, the number is inverted wherever the row must not have been drawn.
    """

    def __init__(self, node: Node, first: int, passes: redrawing.Passes | None) -> None:
        self.length, self.first, self.passes = node.length, first, passes
        self.first_origin: int = getattr(node, "first_origin", 0)
        self._key = _epochs_key(node)

    def get(self, positions: np.ndarray, epoch: int) -> Block:
        numbers = positions + self.first
        if self.passes and self.passes.refuse_draws(epoch):
            numbers = ~numbers
        return Block.tagged(
            {_NUMBER: numbers}, positions + self._key(epoch), positions + self.first_origin
        )


@dataclass(frozen=True)
class Recipe:
    """How the rows numbered from ``first`` on are computed."""

    first: int
    node: Node
    stages: Sequence[Stage]

    @property
    def runs_user_code(self) -> bool:
        return self.node.has_user_code() or any(stage.runs_user_code for stage in self.stages)

    @property
    def files(self) -> list[contents.PathOf]:
        """Where each row has files of its own."""
        return contents.own_files(self.node.source) if isinstance(self.node, Read) else []


class Recall(Stage):
    """Turns numbers into rows, from the shelf or else from their recipe.

    A row is always computed as in epoch 0 and keyed by its number, so it is the same whenever, and
    however often, that happens. ``base`` is the origin that the plan's sources count from.
    ``stamps`` tells how the files of each row were when it was computed.
    """

    def __init__(
        self, shelf: Shelf, stamps: Shelf | None, recipes: Sequence[Recipe], base: int
    ) -> None:
        self.shelf, self.stamps, self.recipes, self.base = shelf, stamps, recipes, base
        stages = [stage for recipe in recipes for stage in recipe.stages]
        self.exact = all(stage.exact for stage in stages)
        self._may_draw = any(recipe.runs_user_code for recipe in recipes)
        self.runs_user_code = self._may_draw and not shelf.is_complete()
        self._keeps_tags = not all(isinstance(r.node, Read | Numbers) for r in recipes)
        self._firsts = np.array([recipe.first for recipe in recipes])
        self._piece = 1

    def inner_parts(self) -> Iterator[Plan | Stage]:
        for recipe in self.recipes:
            yield from parts_of(recipe.node)
            for stage in recipe.stages:
                yield from (*stage.inner_parts(), stage)

    def preload(self) -> None:
        for recipe in self.recipes:
            for plan in recipe.node.walk():
                plan.preload()
            for stage in recipe.stages:
                stage.preload()

    def users_objects(self) -> list[Any]:
        plans = [plan for recipe in self.recipes for plan in recipe.node.walk()]
        stages = [stage for recipe in self.recipes for stage in recipe.stages]
        stages += [stage for plan in plans for stage in plan.own_stages()]
        sources = [p.source for p in plans if isinstance(p, Read) and p.reads_user_state]
        return [*sources, *(each for stage in stages for each in stage.users_objects())]

    def __call__(self, block: Block, keeps_keys: bool = False) -> Block:
        numbers, tags = np.asarray(block.columns[_NUMBER]), block.tags
        refuses_draws = numbers < 0 if self._may_draw else None
        if refuses_draws is not None:
            numbers = np.where(refuses_draws, ~numbers, numbers)
        if self.stamps:
            self._forget_changed(numbers, self.stamps)
        places, unstored = self.shelf.find(numbers), []
        if not places.all():
            undrawn = numbers[:0] if refuses_draws is None else numbers[refuses_draws]
            unstored = self._fill(numbers, places, undrawn)
        carried = {}
        if not self.exact:
            kept = places != DROPPED
            if NUMBER in block.columns:
                carried[NUMBER] = np.asarray(block.columns[NUMBER])[kept]
            numbers, places, tags = numbers[kept], places[kept], tags[kept]
            if not len(tags):
                return Block({}, tags)
        others = []
        for computed in unstored:
            which = np.flatnonzero((places == ABSENT) & np.isin(numbers, computed.keys))
            rows = computed.keys.searchsorted(numbers[which])
            if len(rows):
                others.append((which, _chosen(computed, rows)))
        restored = self._restored(self.shelf.get(places, others) | carried, tags)
        if keeps_keys:
            restored.tags[:, 0] = tags[:, 0]
        return restored

    def _forget_changed(self, numbers: np.ndarray, stamps: Shelf) -> None:
        for recipe in self.recipes:
            if files := recipe.files:
                inside = (numbers >= recipe.first) & (numbers < recipe.first + recipe.node.length)
                ours = numbers[inside]
                now = contents.stamps(files, ours - recipe.first)
                changed = (now != stamps.find(ours)) & (now != contents.MISSING)
                if changed.any():
                    self.shelf.mark(ours[changed], ABSENT)
                    stamps.mark(ours[changed], now[changed])

    def _fill(self, numbers: np.ndarray, places: np.ndarray, undrawn: np.ndarray) -> list[Block]:
        """Compute the absent rows and update ``places``. Returns those that are not kept.

        It is an error if a function draws for one of the numbers ``undrawn``.
        """
        absent = np.flatnonzero(places == ABSENT)
        wanted, unstored, dropped = np.unique(numbers[absent]), [], []
        shares = np.split(wanted, wanted.searchsorted(self._firsts[1:]))
        for recipe, left in zip(self.recipes, shares, strict=True):
            while len(left):
                count = len(left) if self.shelf.is_full else self._piece
                piece, left = left[:count], left[count:]
                with watch_draws() as watch:
                    computed = self._compute(recipe, piece)
                if watch.drew:
                    if np.isin(piece, undrawn).any():
                        raise redrawing.refusal(watch.label)
                    redrawing.never_work_ahead()
                freshness.confirm()  # what is kept outlives this task
                if len(computed) < len(piece):
                    dropped.append(np.setdiff1d(piece, computed.keys))
                    if not watch.drew:
                        self.shelf.mark(dropped[-1], DROPPED)
                if len(computed):
                    room = _PIECE_BYTES * len(piece) // computed.nbytes
                    self._piece = max(min(room, 16 * self._piece, 1 << 16), 1)
                    if not watch.drew:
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
            # The stage may be an earlier cache, whose rows have keys of their own.
            block = stage(block, keeps_keys=True) if isinstance(stage, Recall) else stage(block)
            if not len(block):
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


def _chosen(computed: Block, rows: np.ndarray) -> Columns:
    """A settled row that is chosen twice becomes two values, since either may be changed."""
    if len(rows) == len(computed) and (rows == np.arange(len(rows))).all():
        return computed.columns
    chosen = computed.take(rows).columns
    if len(np.unique(rows)) < len(rows):
        for name, column in chosen.items():
            if not isinstance(column, np.ndarray | Ragged | Strings):  # which take() has copied
                values = column if isinstance(column, list) else columns.rows(column)
                chosen[name] = [copy.deepcopy(value) for value in values]
    return chosen


@dataclass
class Tape:
    """A whole stream on a shelf. A part is of no use: the rest is only reached by reading it."""

    shelf: Shelf | None = None
    blocks: list[Block] = field(default_factory=list)  # of each row's place
    too_long: bool = False
    culprit: redrawing.Culprit | None = None  # if the stream has the user's code in it
    policy: Policy | None = None  # for bad samples, while it was recorded
    has_gaps: bool = False  # stand-ins for bad samples, which only a guarded plan knows about

    @property
    def length(self) -> int | None:
        return None if self.shelf is None else sum(map(len, self.blocks))


class Playback(Stage):
    """Turns the places of a tape into rows."""

    def __init__(self, shelf: Shelf) -> None:
        self.shelf = shelf

    def __call__(self, block: Block) -> Block:
        if _NUMBER not in block.columns:  # the tape was of no use to this loop
            return block
        return Block(self.shelf.get(np.asarray(block.columns[_NUMBER])), block.tags)


def _in_epoch(block: Block, key: int, shift: int) -> Block:
    return Block(dict(block.columns), block.tags + np.array([key - mix(0), shift]))


class Recording(After):
    """Gives the child's epoch 0 every time, and from the tape once it has been read to the end.

    ``arena`` is what the tape is charged to, or None to record nothing. With ``as_places``, a
    ``Playback`` follows.
    """

    counts_rows = True
    guarded = False
    policy: Policy | None = None

    def __init__(
        self, child: Rows, tape: Tape, arena: Arena | None, base: int, as_places: bool
    ) -> None:
        super().__init__(child)
        self.tape, self.arena, self.base, self.as_places = tape, arena, base, as_places
        self.passes = redrawing.Passes(arena is None) if tape.culprit is not None else None

    @property
    def _plays(self) -> bool:
        """What one mode for bad samples made of them is not what another would."""
        return self.tape.shelf is not None and self.tape.policy in (None, self.policy)

    def predicted_length(self) -> int | None:
        return self.tape.length if self._plays else super().predicted_length()

    def length_follows(self) -> bool:
        return False  # the child must be counted as in epoch 0

    def blocks(self, run: Run, epoch: int) -> Iterator[Block]:
        if self.tape.has_gaps and not self.guarded:
            raise ValueError(
                "this cache was filled while bad samples were passed over, and now they are "
                "errors. Build the dataset again."
            )
        key = _epochs_key(self.child)(epoch)
        if self.tape.shelf is None or not self._plays:
            blocks: Iterator[Block] = (block.packed() for block in self.child.blocks(run, 0))
            if self.passes and self.tape.culprit is not None:
                blocks = self._watched(blocks, self.tape.culprit, self.passes.refuse_draws(epoch))
            if self.arena and self.tape.shelf is None and not self.tape.too_long:
                blocks = self._recorded(blocks, self.arena)
            return (_in_epoch(block, key, 0) for block in blocks)
        places = (_in_epoch(block, key, self.base) for block in self.tape.blocks)
        playback = Playback(self.tape.shelf)
        return places if self.as_places else (playback(block).packed() for block in places)

    def _watched(
        self, blocks: Iterator[Block], culprit: redrawing.Culprit, refuses: bool
    ) -> Iterator[Block]:
        """This sees the draws of the coordinator, and ``Watched`` stages those of the workers."""
        while not (refuses and culprit):
            with watch_draws() as watch:
                block = next(blocks, None)
            if watch.drew:
                culprit.note(watch.label)
            if refuses and culprit:
                break
            if block is None:
                return
            yield block
        raise redrawing.refusal(str(culprit))

    def _recorded(self, blocks: Iterator[Block], arena: Arena) -> Generator[Block, None, None]:
        # An arena of its own, so that a loop which is left early takes its memory with it.
        shelf = Shelf(Arena(arena.size - arena.used), 0)
        taken: list[Block] = []
        has_gaps = False
        for block in blocks:
            if self.tape.culprit:
                del shelf
                yield block
                yield from blocks
                return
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
            taken.append(_in_epoch(Block({_NUMBER: places}, block.tags), mix(0), -self.base))
            yield block
        if self.tape.shelf is None and not self.tape.culprit:
            arena.claim(shelf.arena.used)
            self.tape.policy = self.policy
            self.tape.blocks, self.tape.shelf, self.tape.has_gaps = taken, shelf, has_gaps
