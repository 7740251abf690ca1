"""Puts a chain of samplers in front of rows that have positions."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sized
from dataclasses import replace
from typing import cast

import numpy as np

from mploader import checks
from mploader.columns import columns
from mploader.columns.block import Block
from mploader.plan import build as plan_build
from mploader.plan import nodes, orders, sampler_epochs, sharding
from mploader.plan.base import Context, Node, Rows, Run, Stream
from mploader.plan.orders import Order
from mploader.plan.replay import copy_for_probing
from mploader.plan.source import Read
from mploader.plan.splitting import RepeatedRows
from mploader.plan.stages import Fetch
from mploader.plan.streams import Parallel
from mploader.randomness.draws import mix, scramble
from mploader.randomness.tracking import StreamRandomness
from mploader.samplers import (
    BuiltinSampler,
    DistributedSampler,
    PKSampler,
    Population,
    Sampler,
    SequentialSampler,
    row_numbers,
)

_ROWS_AT_ONCE = 4096
_ROW, _EPOCH = "row", "epoch"
Labels = Callable[[str], np.ndarray]


def sampled(
    context: Context,
    sampler: Sampler | None,
    build: Callable[[Context], Rows],
    labels: Labels | None = None,
) -> Rows:
    """Returns the rows of ``build`` as ``sampler`` chooses them."""
    if sampler is None:
        return build(context)
    chain = sampler.chain()
    for link in chain:
        if link.shared_seed is not None:
            context = context.same_order_everywhere(link.shared_seed)
    node = build(context)
    if not isinstance(node, Node):
        for link in chain:
            node = _sampled_stream(node, link)
        return node
    labels = labels or (lambda column: labels_of(node, column))
    salt = sum(isinstance(plan, nodes.Reordered) for plan in node.walk())
    seed = context.order.salted(salt)
    source, is_repeated = (
        node.source if isinstance(node, Read) else None,
        bool(context.later_repeats),
    )
    population = Population(node.length, seed, labels, context.first_rules, source, is_repeated)
    if context.choice and not sampler.is_users() and not sampler.only_reorders():
        order = _once_each(sampler, replace(population, seed=context.choice.salted(salt)))
        if context.in_order or sampler.picks_at_random():
            return nodes.Sampled(node, order)
    if context.in_order:
        chain = [s.unshuffled() if isinstance(s, BuiltinSampler) else s for s in chain]
    if not sampler.is_users() and not any(
        isinstance(s, PKSampler)
        for s in chain[1:]  # its classes would depend on the epoch
    ):
        rows = nodes.Sampled(node, _compose(chain, population, 0))
        if isinstance(chain[0], PKSampler):  # it has read the labels, which their owner may change
            rows.reads_user_state = any(plan.reads_user_state for plan in node.walk())
        return rows
    if context.probing:
        chain = [copy_for_probing(link, 3) for link in chain]
    return Parallel(_Chosen(context, chain, population), [_Fetch(node)])


def _sampled_stream(rows: Rows, sampler: Sampler) -> Rows:
    """Rows that can only be iterated take the samplers that keep their order."""
    if isinstance(sampler, SequentialSampler):
        return plan_build.window(rows, sampler.start_index, sampler.num_samples)
    if isinstance(sampler, DistributedSampler) and not sampler.shuffles:
        return plan_build.window(
            sharding.shard(rows, *sampler._share(), None), 0, sampler.num_samples
        )
    raise ValueError(
        f"{type(sampler).__name__} needs rows that can be read in any order, and these can only be "
        "iterated. Give it to the source, before any filter, or give it shuffle=False."
    )


def _once_each(sampler: Sampler, population: Population) -> Order:
    """The rows that a split divides: one choice for all epochs, and not shuffled."""
    chain, random = sampler.chain(), sampler.picks_at_random()
    if not random:
        chain = [s.unshuffled() if isinstance(s, BuiltinSampler) else s for s in chain]
    order = _compose(chain, population, 0)
    rising = orders.sorted_rows(order)
    if not np.diff(rising.rows(np.arange(order.length), 0)).all():
        raise RepeatedRows.by_sampler()
    return rising if random else order


def labels_of(node: Node, column: str) -> np.ndarray:
    """Every row's value in ``column``."""
    if isinstance(node, Read) and hasattr(node.source, "labels"):
        known = node.source.labels(column)
        if known is not None:
            return known
    parts = []
    for start in range(0, node.length, _ROWS_AT_ONCE // 16):
        block = node.get(np.arange(start, min(start + _ROWS_AT_ONCE // 16, node.length)), 0)
        values = columns.rows(
            block.columns[checks.columns("class_column", column, list(block.columns))[0]]
        )
        if any(value.size != 1 for value in values):
            raise ValueError(f"PKSampler needs one class a row, but {column!r} holds several")
        parts += [value.item() for value in values]
    return np.array(parts)


def _compose(chain: list[Sampler], whole: Population, epoch: int) -> Order:
    """The order of a chain. Users' samplers and a later ``PKSampler`` make it that of ``epoch``."""
    order: Order = orders.Span(0, whole.size)
    for depth, sampler in enumerate(chain):
        if isinstance(sampler, BuiltinSampler):

            def chosen_labels(column: str, order: Order = order) -> np.ndarray:
                return whole.labels(column)[order.rows(np.arange(order.length), epoch)]

            population = replace(
                whole, size=order.length, seed=whole.seed.salted(depth), labels=chosen_labels
            )
            outer = orders.first(sampler.order(population), sampler.num_samples)
        else:
            rows = np.concatenate([np.zeros(0, np.int64), *_pieces(sampler, order.length, 1)])
            outer = orders.Listed(len(rows), rows)
        order = orders.Composed(outer, order) if depth else outer
    return order


def _pieces(sampler: Sampler, size: int, multiple: int) -> Iterator[np.ndarray]:
    """A user's row numbers, read as they are needed, since they may never end."""
    sampler.dataset_size = size
    numbers, count = itertools.islice(sampler, sampler.num_samples), multiple
    while piece := list(itertools.islice(numbers, count)):
        yield row_numbers(type(sampler).__name__, piece, size)
        count *= 4 if count < _ROWS_AT_ONCE else 1
    sampler.reset()


class _Chosen(Stream):
    """The row numbers of a chain that has to be run in the coordinator, in every epoch."""

    runs_user_code = True

    def __init__(self, context: Context, chain: list[Sampler], population: Population) -> None:
        self.chain, self.population, self.seed = chain, population, population.seed
        self.batch_rows = context.batch_rows
        self.sets_epochs = not (context.probing or context.first_rules)

    def predicted_length(self) -> int | None:
        last: object = getattr(self.chain[-1], "sampler", self.chain[-1])
        if len(self.chain) > 1 or not isinstance(last, Sized):
            return None
        self.chain[-1].dataset_size = self.population.size
        return min(len(last), self.chain[-1].num_samples or len(last))

    def _rows(self, epoch: int) -> Iterator[tuple[np.ndarray, Order]]:
        *inner, last = self.chain
        for sampler in self.chain if self.sets_epochs else ():
            sampler_epochs.advance(sampler, epoch)
        if isinstance(last, BuiltinSampler):
            order = _compose(self.chain, self.population, epoch)
            step = self.batch_rows * -(-_ROWS_AT_ONCE // self.batch_rows)
            for start in range(0, order.length, step):
                yield np.arange(start, min(start + step, order.length)), order
        else:
            order = _compose(inner, self.population, epoch)
            for piece in _pieces(last, order.length, self.batch_rows):
                yield piece, order

    def blocks(self, run: Run, epoch: int) -> Iterator[Block]:
        randomness = StreamRandomness(self.chain, self.seed.at(epoch), epoch, "the sampler")
        pieces, seen = self._rows(epoch), 0
        while True:
            with randomness.entered():
                positions, order = next(pieces, (None, None))
            if positions is None or order is None:
                return
            rows = order.rows(positions, epoch)
            # A user's sampler may be sharding, so the row is part of the key, beside the position.
            keys = scramble(rows, mix(epoch)).view(np.int64) + np.arange(seen, seen + len(rows))
            seen += len(rows)
            yield Block.tagged({_ROW: rows, _EPOCH: [epoch] * len(rows)}, keys, rows)


class _Fetch(Fetch):
    """Reads the rows that a user's sampler has chosen."""

    def __call__(self, block: Block) -> Block:
        rows, epochs = np.asarray(block.columns[_ROW]), cast(list[int], block.columns[_EPOCH])
        fetched = self.node.get(rows, epochs[0])
        fetched.tags[:, 0] = block.keys
        return fetched
