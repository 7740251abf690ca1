"""Adds an operator to a plan: as a node if its input has positions, and as a stream if not."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mploader.plan import dealing, grouping, nodes, orders, streams
from mploader.plan.base import ENDLESS, Context, Node, OrderSeed, Rows, Stage
from mploader.plan.concatenating import ConcatStream
from mploader.plan.gate import Gated
from mploader.plan.repeating import RepeatStream
from mploader.plan.shuffling import ShuffleBuffer
from mploader.plan.slicing import Window, window_length
from mploader.plan.zipping import ZipStream


def stage(context: Context, child: Rows, stage: Stage, in_workers: bool = True) -> Rows:
    stage.forget_generators()
    if any(isinstance(plan, Gated) for plan in child.walk()):
        return streams.Local(child, stage)
    if not in_workers and stage.runs_user_code:
        return streams.Local(child, stage, context.batch_rows)
    if isinstance(child, Node) and stage.exact:
        return nodes.Mapped(child, stage)
    if isinstance(child, streams.Parallel):
        return streams.Parallel(child.feed, [*child.stages, stage])
    return streams.Local(child, stage) if stage.trivial else streams.Parallel(child, [stage])


def window(child: Rows, start: int, count: int | None) -> Rows:
    if isinstance(child, Node):
        length = window_length(child.length, start, count)
        return nodes.Reordered(child, orders.Span(start, length))
    return Window(child, start, count)


def random_window(child: Rows, start: int, count: int | None, seed: OrderSeed) -> Rows:
    """Choose at random, once, as many rows as ``window`` gives, and keep their order."""
    if not isinstance(child, Node) or child.length == ENDLESS:
        return window(child, start, count)
    span = orders.Span(start, window_length(child.length, start, count))
    chosen = orders.Composed(span, orders.permutation(child.length, seed))
    return nodes.Reordered(child, orders.sorted_rows(chosen))


def repeat(child: Rows, count: int | None, is_shard: bool) -> Rows:
    if child.length == ENDLESS:
        return child
    return (
        nodes.Repeated(child, count)
        if isinstance(child, Node)
        else RepeatStream(child, count, is_shard)
    )


def shuffle(context: Context, child: Rows, buffer_size: int, number: int = 0) -> Rows:
    """Shuffles with different ``number``s are independent."""
    if context.in_order:
        if not (number and context.choice):
            return child
        context = context.but(order=context.choice)  # a split divides one set of random pairs
    # Salted by what lies beneath and not by place in the tree, so that a dataset which is zipped
    # with itself stays aligned.
    reorderings = sum(isinstance(plan, nodes.Reordered | ShuffleBuffer) for plan in child.walk())
    seed = context.order.salted(-1 - reorderings)
    seed = seed.salted(number) if number else seed
    if isinstance(child, Node) and dealing.is_in_blocks(child):
        return dealing.shuffled(child, seed)
    if isinstance(child, Node) and child.length != ENDLESS:
        return nodes.Reordered(child, orders.permutation(child.length, seed))
    return ShuffleBuffer(child, buffer_size, seed)


def concat(children: Sequence[Rows]) -> Rows:
    endless = [number for number, child in enumerate(children) if child.length == ENDLESS]
    reached = children[: endless[0] + 1] if endless else children
    indexed = [child for child in reached if isinstance(child, Node)]
    return nodes.Concatenated(indexed) if len(indexed) == len(reached) else ConcatStream(reached)


def side_by_side(children: Sequence[Rows]) -> Rows:
    indexed = [child for child in children if isinstance(child, Node)]
    return nodes.Zipped(indexed) if len(indexed) == len(children) else ZipStream(children)


def groups(
    context: Context,
    child: Rows,
    size: int | Callable[[grouping.BatchInfo], int],
    drop_remainder: bool,
    numbered: bool,
) -> Rows:
    if isinstance(child, Node) and not callable(size):
        return grouping.Batched(child, size, drop_remainder, numbered)
    seed = context.operator_seed() if callable(size) else 0
    if isinstance(child, Node) and callable(size):
        sizes = grouping.Sized(child.length, size, drop_remainder, seed)
        return streams.Parallel(sizes, [grouping.FetchGroups(child, numbered)])
    return grouping.Regrouped(child, size, drop_remainder, numbered, seed)
