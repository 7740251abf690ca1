"""How far all ranks together have come, and the plan for the rest on any number of ranks.

Ranks take turns through one order. So when each has had the same number of rows, they have had a
prefix of it, and its length says all that a different number of ranks needs to know.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from mploader.blocks.block import Block
from mploader.plan import nodes, orders
from mploader.plan.base import ENDLESS, Node, Plan
from mploader.plan.grouping import Batched
from mploader.plan.orders import Order, Share
from mploader.plan.streams import window_length

# The pass of each repeat between the shard and the end, the last first, and then the prefix.
Progress = list[int]


def progress_of(plan: Plan, delivered: int) -> Progress | None:
    """None if the rows delivered need not be a prefix."""
    if isinstance(plan, _Rest):
        if delivered < plan.first.length:
            inner = progress_of(plan.first, delivered)
            return inner and [plan.number, *inner]
        return progress_of(plan.whole, delivered - plan.first.length + plan.later.start)
    if isinstance(plan, nodes.Repeated) and plan.child.length:
        number, delivered = divmod(delivered, plan.child.length)
        inner = progress_of(plan.child, delivered)
        return inner and [number, *inner]
    if isinstance(plan, nodes.Mapped):
        return progress_of(plan.child, delivered)
    if isinstance(plan, Batched):
        return progress_of(plan.child, min(delivered * plan.size, plan.child.length))
    if isinstance(plan, nodes.Zipped):
        first, *others = (progress_of(child, delivered) for child in plan.children)
        return first if all(other == first for other in others) else None
    if isinstance(plan, nodes.Reordered) and (share := _share_in(plan.order)):
        return [min(share.first + delivered * share.stride, share.rows_in_all)]
    return None


def rest_of(plan: Any, progress: Progress) -> Node:
    """What is left after ``progress``. ``progress_of`` must work on ``plan``."""
    if isinstance(plan, nodes.Repeated):
        return _Rest(plan, progress[0], rest_of(plan.child, progress[1:]))
    if isinstance(plan, nodes.Mapped):
        return nodes.Mapped(rest_of(plan.child, progress), plan.stage)
    if isinstance(plan, Batched):
        return Batched(rest_of(plan.child, progress), plan.size, plan.drop_remainder, plan.numbered)
    if isinstance(plan, nodes.Zipped):
        return nodes.Zipped([rest_of(child, progress) for child in plan.children])
    return type(plan)(plan.child, _from_row(plan.order, progress[0]))


def _share_in(order: Order) -> Share | None:
    while isinstance(order, orders.Composed):
        order = order.outer
    return order if isinstance(order, Share) else None


def _from_row(order: Any, first: int) -> Order:
    if isinstance(order, orders.Composed):
        return orders.Composed(_from_row(order.outer, first), order.inner)
    return Share(order.rows_in_all, order.place, order.remainder, first, order.wraps)


class _Rest(Node):
    """``first``, the rest of pass ``number``, and then the later passes of ``whole``."""

    def __init__(self, whole: nodes.Repeated, number: int, first: Node) -> None:
        self.whole, self.number, self.first, self.children = whole, number, first, (first, whole)
        start = (number + 1) * whole.child.length
        self.later = orders.Span(start, window_length(whole.length, start, None))
        self.length = min(first.length + self.later.length, ENDLESS)

    def get(self, positions: np.ndarray, epoch: int) -> Block:
        def get_part(is_later: int, inner: np.ndarray) -> Block:
            if is_later:
                return self.whole.get(self.later.rows(inner - self.first.length, epoch), epoch)
            return self.first.get(inner, nodes.epoch_of_pass(epoch, self.whole.count, self.number))

        return nodes.by_part((positions >= self.first.length).astype(np.int64), positions, get_part)
