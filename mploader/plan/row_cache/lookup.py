"""What a cache is made of: a stage for rows that have numbers, and a recording of a stream."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from mploader.columns import columns
from mploader.columns.block import Block
from mploader.columns.columns import Ragged
from mploader.columns.strings import Strings
from mploader.imaging.outlines import Outlines
from mploader.plan.bad_samples.policy import BadSamplePolicy
from mploader.plan.base import STAND_IN, Node, Plan, Rows, Run, Stage, parts_of
from mploader.plan.nodes import Repeated
from mploader.plan.repeating import RepeatStream
from mploader.plan.rest import NUMBER
from mploader.plan.row_cache import draw_check, versions
from mploader.plan.row_cache.store import ABSENT, DROPPED, Columns, RowStore
from mploader.plan.source import Read
from mploader.plan.streams import UnaryStream
from mploader.randomness.draw_detection import watch_draws
from mploader.randomness.draws import mix
from mploader.storage import change_detection
from mploader.vision.decoding import PillowImages
from mploader.workers.transport.arena import Arena

_NUMBER, _TAGS, _PILLOW = "\0number", "\0tags", "\0pillow "
_PIECE_BYTES = 2 << 20  # of rows computed at once, so that they are stored while still in cache


def _epochs_key(kept: Plan) -> Callable[[int], int]:
    """What an epoch adds to the keys of ``kept``. A repeat in it has added its passes'."""
    if any(isinstance(plan, Repeated | RepeatStream) for plan in kept.walk()):
        return _key_beside_passes
    return mix


def _key_beside_passes(epoch: int) -> int:
    return mix(epoch, 1) if epoch else mix(0)


class Numbers(Node):
    """Stands for a node: the same tags as a source would give, and each row's number.

    With ``passes``, the number is inverted wherever the row must not have been drawn.
    """

    def __init__(self, node: Node, first: int, passes: draw_check.PassCount | None) -> None:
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
class CacheSegment:
    """How the rows numbered from ``first`` on are computed."""

    first: int
    node: Node
    stages: Sequence[Stage]

    @property
    def runs_user_code(self) -> bool:
        return self.node.has_user_code() or any(stage.runs_user_code for stage in self.stages)

    @property
    def files(self) -> list[versions.PathOf]:
        """Where each row has files of its own."""
        return versions.own_files(self.node.source) if isinstance(self.node, Read) else []


class CacheLookup(Stage):
    """Turns numbers into rows, from the store or else from their segment.

    A row is always computed as in epoch 0 and keyed by its number, so it is the same whenever, and
    however often, that happens. ``base`` is the origin that the plan's sources count from.
    ``stamps`` tells how the files of each row were when it was computed.
    """

    def __init__(
        self, store: RowStore, stamps: RowStore | None, segments: Sequence[CacheSegment], base: int
    ) -> None:
        self.store, self.stamps, self.segments, self.base = store, stamps, segments, base
        stages = [stage for segment in segments for stage in segment.stages]
        self.exact = all(stage.exact for stage in stages)
        self._may_draw = any(segment.runs_user_code for segment in segments)
        self.runs_user_code = self._may_draw and not store.is_complete()
        self._keeps_tags = not all(isinstance(r.node, Read | Numbers) for r in segments)
        self._firsts = np.array([segment.first for segment in segments])
        self._piece = 1

    def inner_parts(self) -> Iterator[Plan | Stage]:
        for segment in self.segments:
            yield from parts_of(segment.node)
            for stage in segment.stages:
                yield from (*stage.inner_parts(), stage)

    def preload(self) -> None:
        for segment in self.segments:
            for plan in segment.node.walk():
                plan.preload()
            for stage in segment.stages:
                stage.preload()

    def users_objects(self) -> list[object]:
        plans = [plan for segment in self.segments for plan in segment.node.walk()]
        stages = [stage for segment in self.segments for stage in segment.stages]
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
        places, unstored = self.store.find(numbers), []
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
        restored = self._restored(self.store.get(places, others) | carried, tags)
        if keeps_keys:
            restored.tags[:, 0] = tags[:, 0]
        return restored

    def _forget_changed(self, numbers: np.ndarray, stamps: RowStore) -> None:
        for segment in self.segments:
            if files := segment.files:
                inside = (numbers >= segment.first) & (
                    numbers < segment.first + segment.node.length
                )
                ours = numbers[inside]
                now = versions.stamps(files, ours - segment.first)
                changed = (now != stamps.find(ours)) & (now != versions.MISSING)
                if changed.any():
                    self.store.mark(ours[changed], ABSENT)
                    stamps.mark(ours[changed], now[changed])

    def _fill(self, numbers: np.ndarray, places: np.ndarray, undrawn: np.ndarray) -> list[Block]:
        """Compute the absent rows and update ``places``. Returns those that are not kept.

        It is an error if a function draws for one of the numbers ``undrawn``.
        """
        absent = np.flatnonzero(places == ABSENT)
        wanted, unstored, dropped = np.unique(numbers[absent]), [], []
        shares = np.split(wanted, wanted.searchsorted(self._firsts[1:]))
        for segment, left in zip(self.segments, shares, strict=True):
            while len(left):
                count = len(left) if self.store.is_full else self._piece
                piece, left = left[:count], left[count:]
                with watch_draws() as watch:
                    computed = self._compute(segment, piece)
                if watch.drew:
                    if np.isin(piece, undrawn).any():
                        raise draw_check.refusal(watch.label)
                    draw_check.never_work_ahead()
                change_detection.confirm()  # what is kept outlives this task
                if len(computed) < len(piece):
                    dropped.append(np.setdiff1d(piece, computed.keys))
                    if not watch.drew:
                        self.store.mark(dropped[-1], DROPPED)
                if len(computed):
                    room = _PIECE_BYTES * len(piece) // computed.nbytes
                    self._piece = max(min(room, 16 * self._piece, 1 << 16), 1)
                    if not watch.drew:
                        self.store.put(computed.keys, computed.columns)
                    if not self.store.find(computed.keys).all():
                        unstored.append(computed)
        places[absent] = self.store.find(numbers[absent])
        if dropped:
            places[np.isin(numbers, np.concatenate(dropped))] = DROPPED
        return unstored

    def _compute(self, segment: CacheSegment, numbers: np.ndarray) -> Block:
        """Settled rows, whose keys are their numbers."""
        positions = numbers - segment.first
        block = segment.node.get(positions, 0)
        tags = block.tags - np.column_stack([positions + mix(0), np.full(len(block), self.base)])
        block.tags[:, 0] = numbers
        for stage in segment.stages:
            # The stage may be an earlier cache, whose rows have keys of their own.
            block = (
                stage(block, keeps_keys=True) if isinstance(stage, CacheLookup) else stage(block)
            )
            if not len(block):
                return block
        materialized = {name: columns.materialize(column) for name, column in block.columns.items()}
        for name, column in block.columns.items():
            if isinstance(column, PillowImages):
                materialized[_PILLOW + name] = np.empty((len(block), 0), np.uint8)
        if self._keeps_tags:
            materialized[_TAGS] = tags[numbers.searchsorted(block.keys)]
        return Block(materialized, block.tags)

    def _restored(self, rows: Columns, tags: np.ndarray) -> Block:
        for marker in [name for name in rows if name.startswith(_PILLOW)]:
            del rows[marker]
            name = marker.removeprefix(_PILLOW)
            rows[name] = PillowImages(rows[name])
        if self._keeps_tags:
            own = np.array(columns.materialize(rows.pop(_TAGS)))
            tags = np.column_stack([tags[:, 0] + own[:, 0], own[:, 1] + self.base])
        return Block(rows, tags)


def _chosen(computed: Block, rows: np.ndarray) -> Columns:
    """Returns the chosen rows. One that is chosen twice is copied, since either may be changed."""
    if len(rows) == len(computed) and (rows == np.arange(len(rows))).all():
        return computed.columns
    chosen = computed.take(rows).columns
    if len(np.unique(rows)) < len(rows):
        for name, column in chosen.items():
            if not isinstance(column, np.ndarray | Ragged | Strings | Outlines):  # take() copied
                values = column if isinstance(column, list) else columns.rows(column)
                chosen[name] = [copy.deepcopy(value) for value in values]
    return chosen


@dataclass
class RecordedStream:
    """A whole stream on a store. A part is of no use: the rest is only reached by reading it."""

    store: RowStore | None = None
    blocks: list[Block] = field(default_factory=list)  # of each row's place
    too_long: bool = False
    drawing: draw_check.DrawingFunction | None = None  # if the stream has the user's code in it
    policy: BadSamplePolicy | None = None  # for bad samples, while it was recorded
    has_gaps: bool = False  # stand-ins for bad samples, which only a tolerant plan knows about

    @property
    def length(self) -> int | None:
        return None if self.store is None else sum(map(len, self.blocks))


class Playback(Stage):
    """Turns the places of a recording into rows."""

    def __init__(self, store: RowStore) -> None:
        self.store = store

    def __call__(self, block: Block) -> Block:
        if _NUMBER not in block.columns:  # the recording was of no use to this loop
            return block
        return Block(self.store.get(np.asarray(block.columns[_NUMBER])), block.tags)


def _in_epoch(block: Block, key: int, shift: int) -> Block:
    return Block(dict(block.columns), block.tags + np.array([key - mix(0), shift]))


class Recording(UnaryStream):
    """Gives the child's epoch 0 every time, from a recording once it has been read to the end.

    ``arena`` is what that is charged to, or None to record nothing. With ``as_places``, a
    ``Playback`` follows.
    """

    counts_rows = True
    tolerant = False
    policy: BadSamplePolicy | None = None

    def __init__(
        self, child: Rows, recorded: RecordedStream, arena: Arena | None, base: int, as_places: bool
    ) -> None:
        super().__init__(child)
        self.recorded, self.arena, self.base, self.as_places = recorded, arena, base, as_places
        self.passes = draw_check.PassCount(arena is None) if recorded.drawing is not None else None

    @property
    def _plays(self) -> bool:
        """Whether the recording can be used. One made in another mode for bad samples cannot."""
        return self.recorded.store is not None and self.recorded.policy in (None, self.policy)

    def predicted_length(self) -> int | None:
        return self.recorded.length if self._plays else super().predicted_length()

    def length_follows(self) -> bool:
        return False  # the child must be counted as in epoch 0

    def blocks(self, run: Run, epoch: int) -> Iterator[Block]:
        if self.recorded.has_gaps and not self.tolerant:
            raise ValueError(
                "this cache was filled while bad samples were passed over, and now they are "
                "errors. Build the dataset again."
            )
        key = _epochs_key(self.child)(epoch)
        if self.recorded.store is None or not self._plays:
            blocks: Iterator[Block] = (block.packed() for block in self.child.blocks(run, 0))
            if self.passes and self.recorded.drawing is not None:
                blocks = self._watched(
                    blocks, self.recorded.drawing, self.passes.refuse_draws(epoch)
                )
            if self.arena and self.recorded.store is None and not self.recorded.too_long:
                blocks = self._recorded(blocks, self.arena)
            return (_in_epoch(block, key, 0) for block in blocks)
        places = (_in_epoch(block, key, self.base) for block in self.recorded.blocks)
        playback = Playback(self.recorded.store)
        return places if self.as_places else (playback(block).packed() for block in places)

    def _watched(
        self, blocks: Iterator[Block], drawing: draw_check.DrawingFunction, refuses: bool
    ) -> Iterator[Block]:
        """This sees the draws of the coordinator, and ``Watched`` stages those of the workers."""
        while not (refuses and drawing):
            with watch_draws() as watch:
                block = next(blocks, None)
            if watch.drew:
                drawing.note(watch.label)
            if refuses and drawing:
                break
            if block is None:
                return
            yield block
        raise draw_check.refusal(str(drawing))

    def _recorded(self, blocks: Iterator[Block], arena: Arena) -> Generator[Block, None, None]:
        # An arena of its own, so that a loop which is left early takes its memory with it.
        store = RowStore(Arena(arena.size - arena.used), 0)
        taken: list[Block] = []
        has_gaps = False
        for block in blocks:
            if self.recorded.drawing:
                del store
                yield block
                yield from blocks
                return
            has_gaps = has_gaps or bool(block.origins.max() >= STAND_IN)
            places = store.store(block.columns, len(block))
            store.arena.claim(places.nbytes + block.tags.nbytes)  # only to count them
            if len(places) < len(block):
                del store
                self.recorded.too_long = True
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
        if self.recorded.store is None and not self.recorded.drawing:
            arena.claim(store.arena.used)
            self.recorded.policy = self.policy
            self.recorded.blocks, self.recorded.store, self.recorded.has_gaps = (
                taken,
                store,
                has_gaps,
            )
