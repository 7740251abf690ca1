"""Follows a place in a pipeline back to its mix."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mploader.plan import nodes
from mploader.plan.base import ENDLESS, Rows, Stream
from mploader.plan.grouping import Batched
from mploader.plan.metadata import Positioned
from mploader.plan.mixing import Mixed, MixStream
from mploader.plan.orders import Share, Span
from mploader.plan.repeating import RepeatStream
from mploader.plan.resharding import CannotReshard, Rank, RestOfStream
from mploader.plan.rest import Rest
from mploader.plan.resuming import RestOrder
from mploader.plan.sharding import ShardStream


class PlaceInMix(NamedTuple):
    """The rows of a ``mix`` that are ``wanted``. Unless it ``is_exact``, some were delivered."""

    mix: Mixed | MixStream
    wanted: Rest
    is_exact: bool

    def rows_given(self) -> list[int]:
        """The rows of each dataset that are not wanted."""
        schedule = self.mix.schedule
        waiting = np.bincount(schedule.locate(self.wanted.held)[0], minlength=schedule.size)
        return (schedule.counts(self.wanted.start) - waiting).tolist()


def place_in_mix(plan: Rows, rank: Rank) -> PlaceInMix | None:
    """Where all ranks are, if they have come as far as this one.

    It is None where that cannot be told, as after a complete shuffle.
    """
    is_exact = True
    while isinstance(plan, Stream) and not isinstance(plan, MixStream):
        if isinstance(plan, RestOfStream) and rank.wanted.is_whole:
            rank, plan = Rank(plan.rest, plan.source.state), plan.child
            continue
        inner = plan.children[0]
        if isinstance(plan, RepeatStream):
            inner = plan._whole_part(rank.state["own"][-1][0] if rank.state else plan.first_part)
        try:
            inputs = rank.input()
        except CannotReshard:
            return None
        if isinstance(plan, ShardStream):
            rows = rank.wanted.of_members(plan.place.world, None)
            if not plan.is_endless:  # without the rows that it keeps for padding
                inputs = Rank(Rest(rows.held, inputs.wanted.start), inputs.state)
            elif isinstance(inner, MixStream):
                inputs = Rank(rows, inputs.state)
            else:  # the input's state goes back to the first held row
                is_exact &= not len(rows.held)
        plan, rank = inner, inputs
    wanted: Rest | None = rank.wanted
    while wanted is not None and not isinstance(plan, Mixed | MixStream):
        plan, wanted = plan.children[0], _in_child(plan, wanted)
    if wanted is None or not wanted.goes_on or not isinstance(plan, Mixed | MixStream):
        return None
    return PlaceInMix(plan, wanted, is_exact)


def _in_child(node: Rows, wanted: Rest) -> Rest | None:
    if isinstance(node, nodes.Mapped | Positioned | nodes.Zipped):
        return wanted
    if isinstance(node, Batched):
        return wanted.of_members(node.size, node.child.length)
    if isinstance(node, nodes.Repeated) and 0 < node.child.length < ENDLESS:
        first = wanted.start - wanted.start % node.child.length
        return Rest(wanted.held[wanted.held >= first], wanted.start).shifted(-first)
    order = node.order if isinstance(node, nodes.Reordered) else None
    if isinstance(order, Share):
        rows = wanted.of_members(order.stride, None).shifted(order.first)
        return Rest(rows.held[rows.held < order.total], min(rows.start, order.total))
    if isinstance(order, RestOrder):
        return order.rest.within(wanted)
    return wanted.shifted(order.start) if isinstance(order, Span) else None
