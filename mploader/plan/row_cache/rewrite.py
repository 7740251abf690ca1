"""Rewrites a plan so that each row is computed once, however the epochs order the rows.

Whatever only moves rows, such as a shuffle, is given their numbers to move. The work on a row is
then done, or looked up, in one stage after all of that.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from mploader.plan import build, nodes, orders, streams
from mploader.plan.base import Context, Node, OrderSeed, Plan, Rows, Stage, Stream
from mploader.plan.by_reference import SendByReference
from mploader.plan.grouping import Batched, Regrouped, Sized
from mploader.plan.iterable import Iterated
from mploader.plan.repeating import RepeatStream
from mploader.plan.row_cache import draw_check, versions
from mploader.plan.row_cache.lookup import (
    CacheLookup,
    CacheSegment,
    Numbers,
    Playback,
    RecordedStream,
    Recording,
)
from mploader.plan.row_cache.store import RowStore
from mploader.plan.sharding import PaddingMarks
from mploader.plan.source import Read
from mploader.workers.transport.arena import Arena

_HEAVY_ROW_BYTES = 32 << 10


class CacheContents:
    """What a cache holds. It belongs to the dataset, and so outlives each plan and its workers.

    Ranks that give one ``job`` share the rows that they can prove to be the same.
    """

    def __init__(self, budget: int | None, job: object = None) -> None:
        self._budget, self._job = budget, job
        self._arena: Arena | None = None
        self.stores: dict[
            object, tuple[RowStore, RowStore | None]
        ] = {}  # of rows, and of their stamps
        self.recorded_streams: dict[object, RecordedStream] = {}

    def arena(self, content: bytes | None = None) -> Arena:
        """Made when the first part needs it. That part's ``content`` names it among the ranks."""
        if self._arena is None:
            self._arena = Arena(self._budget, content and (self._job, self._budget, content))
        return self._arena

    def add_stores(self, key: object, segments: Sequence[CacheSegment]) -> None:
        content = _content(segments) if self._job else None
        arena, count = self.arena(content), sum(segment.node.length for segment in segments)
        store, has_files = (
            RowStore(arena, count, content),
            any(segment.files for segment in segments),
        )
        stamps = RowStore(arena, count, content and (content, "stamps")) if has_files else None
        self.stores[key] = store, stamps

    def rows(self) -> int:
        stored = sum(store.known() for store, _ in self.stores.values())
        return stored + sum(recorded.length or 0 for recorded in self.recorded_streams.values())


def _content(segments: Sequence[CacheSegment]) -> bytes | None:
    """Equal only where the rows are. The user's code may ask for the rank, or for anything else,
    and a rank may write to its arrays at any time, so rows that come of either have none."""
    changeable = any(plan.reads_user_state for segment in segments for plan in segment.node.walk())
    if changeable or any(segment.runs_user_code for segment in segments):
        return None
    return versions.digest(segments)


class _Step(NamedTuple):
    """A stage that follows some rows, and where it runs."""

    stage: Stage
    in_workers: bool = True


class Rewriter:
    """``base`` is the origin that the plan's sources count from. If ``changeable``, the user may
    change their data between two loops. If ``tolerant``, bad samples will be passed over."""

    def __init__(
        self, context: Context, kept: CacheContents, base: int, changeable: bool, tolerant: bool
    ) -> None:
        self.context, self.kept, self.base, self.changeable = context, kept, base, changeable
        self.tolerant, self._parts = tolerant, 0

    def cached(self, rows: Rows, steps: Sequence[_Step] = ()) -> Rows:
        """Returns a plan that gives ``rows`` after ``steps``, from the cache where it can."""
        segments: list[CacheSegment] = []
        if not steps and isinstance(getattr(rows, "child", None), PaddingMarks):
            return rows  # the marks of a shard's padding, which are only arithmetic
        if isinstance(rows, nodes.Mapped):
            return self.cached(rows.child, [_Step(rows.stage), *steps])
        if isinstance(rows, streams.Local):
            return self.cached(rows.child, [_Step(rows.stage, rows.rows is None), *steps])
        if isinstance(rows, streams.Parallel):
            stages = (stage for stage in rows.stages if not isinstance(stage, SendByReference))
            steps = [*map(_Step, stages), *steps]  # a reference would not outlast its plan
            return self._fetched(rows.feed, steps) if rows.reads else self.cached(rows.feed, steps)
        by_members = self.tolerant and isinstance(rows, Node) and _keeps_members(rows, steps)
        whole = rows if isinstance(rows, Node) and not by_members else None
        if whole and (numbered := self._numbered(whole, steps, segments)):
            return self._looked_up(numbered, segments, steps)
        if isinstance(rows, Stream) and _is_steady(rows) and not isinstance(rows, RepeatStream):
            return self._recorded(self._staged(rows, steps))
        if rows.rearranges and (rows.keeps_every_row or all(step.stage.exact for step in steps)):
            return self._over_cached(rows, steps)
        only_joins = rows.children and _is_steady_itself(rows) and not rows.runs_user_code
        if only_joins and by_members and isinstance(rows, Node):
            return self._staged(self._over_members(rows), steps)
        if only_joins and all(s.stage.trivial or s.stage.moves_rows_only for s in steps):
            return self._staged(self._over_cached(rows, ()), steps)
        raise _refusal(rows)

    def _fetched(self, chosen: Rows, steps: Sequence[_Step]) -> Rows:
        """The first step reads the rows that a user's sampler, or batch size, has ``chosen``."""
        fetch: Any = copy.copy(steps[0].stage)
        node: Rows | None
        segments: list[CacheSegment] = []
        if not fetch.makes_batches:
            node = self._numbered(fetch.node, steps[1:], segments)
        elif all(step.stage.trivial for step in steps[1:]):
            node = self.cached(fetch.node)
        elif _is_steady(fetch.node):
            return self._recorded(self._staged(streams.Parallel(chosen, [fetch]), steps[1:]))
        else:
            node = None
        if not isinstance(node, Node):
            raise _refusal(streams.Parallel(chosen))
        fetch.node, fetch.reads = node, (node,)
        rows = streams.Parallel(chosen, [fetch])
        return self._looked_up(rows, segments, steps) if segments else self._staged(rows, steps[1:])

    def _over_cached(self, rows: Rows, steps: Sequence[_Step]) -> Rows:
        children = [self.cached(child, steps) for child in rows.children]
        if isinstance(rows, Stream):
            return rows.with_children(map(streams.as_stream, children))
        if not all(isinstance(child, Node) for child in children):
            raise _refusal(rows)
        return rows.with_children(children)

    def _over_members(self, join: Node) -> Node:
        """Caches the children with their fixed orders inside, or a later shuffle would differ."""
        children = []
        for child in join.children:
            segments: list[CacheSegment] = []
            if _is_steady(child) and not _keeps_members(child, ()):
                children.append(self._looked_up(self._numbers(child, (), segments), segments, ()))
            else:
                children.append(self.cached(child))
        return join.with_children(children)

    def _staged(self, rows: Rows, steps: Sequence[_Step]) -> Rows:
        for step in steps:
            rows = build.stage(self.context, rows, *step)
        return rows

    def _key(self, plans: Iterable[Plan]) -> object:
        """Another loop may plan the same dataset otherwise, and must not get these rows."""
        self._parts += 1
        return self._parts, *(_outline(each) for plan in plans for each in plan.walk())

    def _looked_up(
        self, numbered: Rows, segments: list[CacheSegment], steps: Sequence[_Step]
    ) -> Rows:
        if (key := self._key(segment.node for segment in segments)) not in self.kept.stores:
            self.kept.add_stores(key, segments)
        lookup = CacheLookup(*self.kept.stores[key], segments, self.base)
        for plan in numbered.walk():
            if isinstance(plan, Numbers) and plan.passes:
                # So no trial run counts as a pass. A complete cache has no row that drew.
                plan.runs_user_code = lookup.runs_user_code
                plan.passes = plan.passes if lookup.runs_user_code else None
        if all(step.in_workers for step in steps):
            return build.stage(self.context, numbered, lookup)
        return streams.Local(numbered, lookup, self.context.batch_rows)

    def _recorded(self, rows: Rows) -> Rows:
        recorded: Any = self.kept.recorded_streams.setdefault(self._key([rows]), RecordedStream())
        if rows.has_user_code():
            recorded.drawing = (
                draw_check.DrawingFunction() if recorded.drawing is None else recorded.drawing
            )
            _watch(rows, recorded.drawing)
        # Images are worth fetching in the workers, where the next transform reads them in place.
        heavy = (
            bool(recorded.length) and recorded.store.arena.used > _HEAVY_ROW_BYTES * recorded.length
        )
        arena = None if self.context.probing else self.kept.arena()
        rows = Recording(rows, recorded, arena, self.base, heavy)
        rows.reads_user_state = self.changeable
        return build.stage(self.context, rows, Playback(recorded.store)) if heavy else rows

    def _numbered(
        self, node: Node, steps: Sequence[_Step], segments: list[CacheSegment]
    ) -> Node | None:
        """Returns ``node`` with numbers for rows, or None. ``segments`` receives their meaning."""
        if isinstance(node, nodes.Mapped):
            return self._numbered(node.child, [_Step(node.stage), *steps], segments)
        if node.rearranges:
            children = [self._numbered(child, steps, segments) for child in node.children]
            return node.with_children(filter(None, children)) if all(children) else None
        return self._numbers(node, steps, segments) if _is_steady(node) else None

    def _numbers(self, node: Node, steps: Sequence[_Step], segments: list[CacheSegment]) -> Numbers:
        first = sum(segment.node.length for segment in segments)
        segments.append(segment := CacheSegment(first, node, [step.stage for step in steps]))
        passes = draw_check.PassCount(self.context.probing) if segment.runs_user_code else None
        numbers = Numbers(node, first, passes)
        numbers.reads_user_state = self.changeable
        return numbers


def is_kept_by_source_row(rows: Plan) -> bool:
    """Whether each row of the cache is sure to be made from one row of a source."""
    staged = (Read, nodes.Mapped, streams.Parallel, streams.Local)
    return all(isinstance(p, staged) or (isinstance(p, Node) and p.rearranges) for p in rows.walk())


def parts_in(plan: Plan, repeated: bool = False) -> Iterator[tuple[Numbers | Recording, bool]]:
    """Where a finished plan reads caches, each with whether a ``repeat`` follows it."""
    if isinstance(plan, Numbers | Recording):
        yield plan, repeated
        return
    repeated |= isinstance(plan, nodes.Repeated | RepeatStream) and plan.count != 1
    for child in plan.children:
        yield from parts_in(child, repeated)


def _keeps_members(node: Node, steps: Sequence[_Step]) -> bool:
    """Whether to keep the members of steady batches, and not what is made of them.

    Only outside the cache can a batch do without a bad member.
    """
    batches = [plan for plan in node.walk() if isinstance(plan, Batched)]
    return bool(batches) and all(map(_is_steady, batches)) and all(s.stage.exact for s in steps)


def _outline(plan: Plan) -> object:
    length = plan.length if isinstance(plan, Node) else None
    order = getattr(plan, "order", None)
    return type(plan), length, order and versions.digest(order)


def _watch(rows: Plan, drawing: draw_check.DrawingFunction) -> None:
    """Changes the plan so that its stages note their draws."""

    def watched(stage: Stage) -> Stage:
        return draw_check.Watched(stage, drawing) if stage.runs_user_code else stage

    for plan in rows.walk():
        if isinstance(plan, nodes.Mapped | streams.Local):
            plan.stage = watched(plan.stage)
        elif isinstance(plan, streams.Parallel):
            plan.stages = [watched(stage) for stage in plan.stages]
        elif isinstance(plan, Regrouped | Sized) and callable(plan.size):
            plan.size = functools.partial(draw_check.call_watched, plan.size)


def _is_steady(plan: Plan) -> bool:
    """Whether every epoch has the same rows in the same order."""
    return all(map(_is_steady_itself, plan.walk()))


def _is_steady_itself(plan: Plan) -> bool:
    # A generator's seed is for the user's own draws, and those are watched for.
    return isinstance(plan, Iterated) or not any(map(_varies, vars(plan).values()))


def _varies(value: object) -> bool:
    if isinstance(value, orders.Order):
        made = isinstance(value, orders.Listed) and callable(value.array)
        return made or any(map(_varies, vars(value).values()))
    if isinstance(value, orders.PerEpoch):
        return True
    return isinstance(value, OrderSeed)


def _refusal(rows: Plan) -> ValueError:
    if not rows.children:
        return ValueError(
            "cache() cannot tell apart the rows of a source that is read in order, but in a new "
            "order each epoch. Give the source shuffle=False, and shuffle after cache()."
        )
    return ValueError(
        "cache() cannot keep these rows, because each epoch makes them from other rows: there is "
        "a shuffle or a sampler, then a batch, zip, take or flat_map, and then more work. Call "
        "cache() before that step, or shuffle after cache()."
    )
