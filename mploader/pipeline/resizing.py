"""Loads the states of a stream that were saved on another number of ranks."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Sequence
from typing import Any

from mploader.engine.checkpoint import PIPELINE
from mploader.pipeline import state
from mploader.pipeline.state import Identity, Position
from mploader.plan import resharding
from mploader.plan.base import Progress, Rows
from mploader.plan.resharding import CannotReshard

Saved = dict[str, Any]


def by_rank(given: Saved | Sequence[Saved]) -> list[Saved]:
    """One state, or that of every rank in order."""
    states = list(given) if isinstance(given, list | tuple) and given else [given]
    found = {}
    for saved in states:
        with PIPELINE.reading(saved):
            found[saved["rank"], saved["world"], saved["epoch"]] = saved  # type: ignore[call-overload]
    _, world, epoch = min(found)
    if len(states) > 1 and sorted(found) != [(rank, world, epoch) for rank in range(world)]:
        raise ValueError(
            "a list of states needs one from each rank, all from one epoch, but it has these "
            f"ranks, numbers of ranks and epochs: {sorted(found)}"
        )
    return [found[key] for key in sorted(found)]  # type: ignore[misc]


def resized(
    states: Sequence[Saved], here: Identity, plan_at: Callable[[Progress | str | None], Rows]
) -> Position:
    """The start of what the ranks that saved ``states`` have left of their epoch."""
    positions = [_as_saved(saved, here) for saved in states]
    first, world = positions[0], states[0]["world"]
    if not any(position.delivered for position in positions):
        return Position(first.epoch, first.seed, 0, first.base)
    try:
        if any(position.offset for position in positions):
            raise CannotReshard("bad samples were skipped in it")
        if len(states) < world and not here.ranks_alike:
            raise CannotReshard(
                "each rank has read its shard to another row, so give load_state_dict a list of "
                "all the ranks' states"
            )
        ranks = [resharding.after(position.delivered, position.stream) for position in positions]
        left = resharding.remainder(
            plan_at(first.base), ranks * (world // len(ranks)), len(ranks) < world
        )
    except CannotReshard as error:
        raise ValueError(
            f"the state is from the middle of an epoch on {world} rank(s), and there are now "
            f"{here.world}. It cannot be resumed: {error}."
        ) from None
    return Position(first.epoch, first.seed, 0, json.dumps(left, separators=(",", ":")))


def _as_saved(saved: Saved, here: Identity) -> Position:
    with PIPELINE.reading(saved):
        theirs = {name: saved[name] for name in ("rank", "world", "batch_sizes")}
    return state.load(saved, dataclasses.replace(here, **theirs), None, False)
