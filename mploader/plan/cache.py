"""Rewrites a plan so that each row is computed once, however the epochs order the rows.

Whatever only moves rows, such as a shuffle, is given their numbers to move. The work on a row is
then done, or recalled, in one stage after all of that.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

from mploader.blocks.shelf import Shelf
from mploader.plan import build, nodes, orders, streams
from mploader.plan.base import Context, Node, OrderSeed, Plan, Rows, Stage, Stream
from mploader.plan.grouping import FetchGroups
from mploader.plan.iterated import Iterated
from mploader.plan.recall import Numbers, Playback, Recall, Recipe, Recording, Tape
from mploader.plan.sharding import Beyond, Dealt
from mploader.plan.shuffling import ShuffleBuffer
from mploader.workers.arena import Arena

_HEAVY_ROW_BYTES = 32 << 10
_NODE_MOVERS = (nodes.Reordered, nodes.Repeated, nodes.Concatenated)
_WHOLE_STREAM_MOVERS = (ShuffleBuffer, streams.Passes, streams.Chain)  # a filter may go first
_MOVERS = (*_NODE_MOVERS, *_WHOLE_STREAM_MOVERS, streams.Window, streams.Part)


class Kept:
    """What a cache holds. It belongs to the dataset, and so outlives each plan and its workers."""

    def __init__(self, budget: int | None, name: object = None) -> None:
        self.arena = Arena(budget, name)
        self.parts: dict[tuple[Any, ...], Shelf | Tape] = {}

    def rows(self) -> int:
        parts = self.parts.values()
        return sum(p.known() if isinstance(p, Shelf) else p.length or 0 for p in parts)


class _Step(NamedTuple):
    stage: Stage
    in_workers: bool = True


class Rewriter:
    """Make it before the plan that it is to rewrite."""

    def __init__(self, context: Context, kept: Kept) -> None:
        self.context, self.kept, self._parts = context, kept, 0
        # Origins are kept relative to this, since another plan may number its sources otherwise.
        self.base = context.origins.register(lambda row: f"row {row} of a cache")

    def cached(self, rows: Rows, steps: Sequence[_Step] = ()) -> Rows:
        """The rows of ``rows`` after ``steps``."""
        recipes: list[Recipe] = []
        if not steps and isinstance(getattr(rows, "child", None), Beyond):
            return rows  # the marks of a shard's padding, which are only arithmetic
        if isinstance(rows, nodes.Mapped):
            return self.cached(rows.child, [_Step(rows.stage), *steps])
        if isinstance(rows, streams.Local):
            return self.cached(rows.child, [_Step(rows.stage, rows.rows is None), *steps])
        if isinstance(rows, streams.Parallel):
            steps = [*map(_Step, rows.stages), *steps]
            return self._fetched(rows.feed, steps) if rows.reads else self.cached(rows.feed, steps)
        if isinstance(rows, Node) and (numbered := _numbered(rows, steps, recipes)):
            return self._recalled(numbered, recipes, steps)
        if isinstance(rows, Stream) and _is_steady(rows) and not isinstance(rows, streams.Passes):
            return self._recorded(self._staged(rows, steps))
        moves = isinstance(rows, _MOVERS) or (isinstance(rows, Dealt) and rows.marker is None)
        if moves and (
            isinstance(rows, _WHOLE_STREAM_MOVERS) or all(step.stage.exact for step in steps)
        ):
            return self._over_cached(rows, steps)
        only_joins = rows.children and _is_steady_itself(rows) and not rows.runs_user_code
        if only_joins and all(step.stage.trivial for step in steps):  # a batch or a zip
            return self._staged(self._over_cached(rows, ()), steps)
        raise _refusal(rows)

    def _fetched(self, chosen: Rows, steps: Sequence[_Step]) -> Rows:
        """The first step reads the rows that a user's sampler, or batch size, has ``chosen``."""
        fetch: Any = copy.copy(steps[0].stage)
        node: Rows | None
        recipes: list[Recipe] = []
        if not isinstance(fetch, FetchGroups):
            node = _numbered(fetch.node, steps[1:], recipes)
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
        return self._recalled(rows, recipes, steps) if recipes else self._staged(rows, steps[1:])

    def _over_cached(self, rows: Rows, steps: Sequence[_Step]) -> Any:
        children = [self.cached(child, steps) for child in rows.children]  # type: ignore[arg-type]
        if isinstance(rows, Stream):
            return rows.with_children(map(streams.as_stream, children))
        if not all(isinstance(child, Node) for child in children):
            raise _refusal(rows)
        return rows.with_children(children)

    def _staged(self, rows: Rows, steps: Sequence[_Step]) -> Rows:
        for step in steps:
            rows = build.stage(self.context, rows, *step)
        return rows

    def _key(self, *lengths: int) -> tuple[int, ...]:
        self._parts += 1
        return self._parts, *lengths

    def _recalled(self, numbered: Rows, recipes: list[Recipe], steps: Sequence[_Step]) -> Rows:
        lengths = [recipe.node.length for recipe in recipes]
        if (key := self._key(*lengths)) not in self.kept.parts:
            self.kept.parts[key] = Shelf(self.kept.arena, sum(lengths), key)
        recall = Recall(self.kept.parts[key], recipes, self.base)  # type: ignore[arg-type]
        if all(step.in_workers for step in steps):
            return build.stage(self.context, numbered, recall)
        return streams.Local(numbered, recall, self.context.batch_rows)

    def _recorded(self, rows: Rows) -> Rows:
        tape: Any = self.kept.parts.setdefault(self._key(), Tape())
        # Images are worth fetching in the workers, where the next transform reads them in place.
        heavy = bool(tape.length) and tape.shelf.arena.used > _HEAVY_ROW_BYTES * tape.length
        arena = None if self.context.probing else self.kept.arena
        rows = Recording(rows, tape, arena, self.base, heavy)
        return build.stage(self.context, rows, Playback(tape.shelf)) if heavy else rows


def _numbered(node: Node, steps: Sequence[_Step], recipes: list[Recipe]) -> Node | None:
    """``node`` with numbers for rows, which ``recipes`` receives the meaning of, if it can be."""
    if isinstance(node, nodes.Mapped):
        return _numbered(node.child, [_Step(node.stage), *steps], recipes)
    if isinstance(node, _NODE_MOVERS):
        children = [_numbered(child, steps, recipes) for child in node.children]  # type: ignore[arg-type]
        return node.with_children(children) if all(children) else None
    if not _is_steady(node):
        return None
    first = sum(recipe.node.length for recipe in recipes)
    recipes.append(Recipe(first, node, [step.stage for step in steps]))
    return Numbers(node, first)


def _is_steady(plan: Plan) -> bool:
    """Whether every epoch has the same rows in the same order."""
    return all(map(_is_steady_itself, plan.walk()))


def _is_steady_itself(plan: Plan) -> bool:
    # A generator's seed is for the user's own draws, whose first results a cache is there to keep.
    return isinstance(plan, Iterated) or not any(map(_varies, vars(plan).values()))


def _varies(value: Any) -> bool:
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
