"""Lets ``shard`` and ``shuffle`` reach a source that is read in blocks.

The source's order is changed so that each rank's positions lie in blocks of its own. That is done
only through steps which keep neighbouring positions in step. Any other leaves the order as it is.
"""

from __future__ import annotations

import copy
from collections.abc import Callable

import numpy as np

from mploader.plan import nodes
from mploader.plan.base import Node, OrderSeed, Plan, Progress
from mploader.plan.block_orders import BlockOrder, CountedOrder, Passes, Worlds
from mploader.plan.orders import Share
from mploader.plan.source import Read, Streamed

_PASSES_OF_AN_EPOCH = 1 << 32  # of a repeat without end: see ``nodes.epoch_of_pass``


class Dealt(nodes.Reordered):
    """One rank's share of rows whose order depends on the ``worlds`` that have divided them."""

    order: Share

    def __init__(self, child: Node, order: Share, worlds: Worlds | None = None) -> None:
        self.worlds = worlds or ((0, order.place.world),)
        super().__init__(dealt(child, self.worlds), order)

    def progress(self, delivered: int) -> Progress | None:
        prefix = super().progress(delivered)
        return prefix and [*prefix, *(number for pair in self.worlds for number in pair)]

    def rest(self, progress: Progress) -> Node:
        prefix, *flat = progress
        earlier = tuple(zip(flat[::2], flat[1::2], strict=True))
        worlds = changed(earlier, prefix, self.order.place.world)
        return Dealt(self.child, self.order.after(prefix), worlds)


def changed(worlds: Worlds, first: int, world: int) -> Worlds:
    """The record after ``world`` ranks have taken over at position ``first``."""
    return (*(pair for pair in worlds if pair[0] < first), (first, world))


def has_blocks(node: Plan) -> bool:
    """Whether some source beneath it is read in blocks."""
    return any(isinstance(plan, Read) and isinstance(plan.source, Streamed) for plan in node.walk())


def reaches_blocks(node: Plan) -> bool:
    return isinstance(node, Node) and dealt(node, ((0, 1),)) is not node


def dealt(node: Node, worlds: Worlds) -> Node:
    """The node with its blocks dealt to lanes, or the node itself if it reaches none."""
    return _with_orders(node, lambda order, passes: order.dealt(worlds, passes), Passes())


def is_in_blocks(node: Node) -> bool:
    """Whether its rows are those of one source, in an order of blocks."""
    while isinstance(node, nodes.Mapped):
        node = node.child
    return isinstance(getattr(node, "order", None), BlockOrder)


def shuffled(node: Node, seed: OrderSeed) -> Node:
    """The rows of a node that ``is_in_blocks``, in the block shuffle."""
    return _with_orders(node, lambda order, _: order.shuffled(seed), Passes())


def part(node: Node, rows: range | np.ndarray) -> Node:
    """Some ``rows``, in rising order, of a node that ``is_in_blocks`` and is not shuffled."""
    if isinstance(node, nodes.Mapped):
        return nodes.Mapped(part(node.child, rows), node.stage)
    assert isinstance(node, nodes.Sampled) and isinstance(node.order, CountedOrder)
    return nodes.Sampled(node.child, node.order.of_rows(rows))


def _with_orders(
    node: Node, change: Callable[[BlockOrder, Passes], BlockOrder], passes: Passes
) -> Node:
    if isinstance(node, nodes.Sampled) and isinstance(node.order, BlockOrder):
        clone = copy.copy(node)
        clone.order = change(node.order, passes)
        return clone
    if isinstance(node, nodes.Mapped):
        places = [passes]
    elif isinstance(node, nodes.Concatenated):
        places = [passes._replace(offset=passes.offset + n) for n in node.bounds[:-1].tolist()]
    elif isinstance(node, nodes.Repeated):
        own = node.child.length, node.count or _PASSES_OF_AN_EPOCH
        places = [passes._replace(repeats=(own, *passes.repeats))]
    else:
        return node
    pairs = zip(node.children, places, strict=True)
    children = [_with_orders(child, change, place) for child, place in pairs]
    is_same = all(new is old for new, old in zip(children, node.children, strict=True))
    return node if is_same else node.with_children(children)
