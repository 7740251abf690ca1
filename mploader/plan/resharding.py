"""Resumes a stream on another number of ranks.

The ranks' states are followed back to the shard. There they say which rows of its input no rank has
delivered, and the new ranks divide those. What waited in a step after the shard is simply among
them. Only a row that was delivered in part needs more: the ``cuts`` of a ``Regrouping``.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np

from mploader.columns.block import Block
from mploader.plan import dealing, nodes
from mploader.plan.base import ENDLESS, Needs, Node, Resume, Rows, Run, Stream
from mploader.plan.block_orders import Worlds
from mploader.plan.cursor import Cursor
from mploader.plan.flat_map import FlatMapStream
from mploader.plan.metadata import Positioned
from mploader.plan.nodes import repeated_length
from mploader.plan.orders import Share, share_length
from mploader.plan.regrouping import Regrouping
from mploader.plan.repeating import RepeatStream
from mploader.plan.rest import NEVER, NO_ROWS, Rest
from mploader.plan.resuming import InputState, RestOrder, StreamState, resumed
from mploader.plan.sequential import SequentialStream, copied
from mploader.plan.sharding import ShardStream
from mploader.plan.stages import Fetch
from mploader.plan.streams import Parallel, UnaryStream, as_stream
from mploader.ranks import Place


class Remainder(TypedDict):
    """What is left of an epoch, for any number of ranks, as JSON."""

    passes: list[int]  # of each repeat after the shard, the last first
    cuts: list[list[list[int]]]  # of each ``Regrouping`` after the shard, the last first
    wanted: list[Any]  # the held rows of the shard's input, and the start of the others
    stream: InputState | None  # if that input is a stream: a rest with those, and its state
    worlds: NotRequired[Worlds]  # if its order depends on those that have divided it


class CannotReshard(ValueError):
    """The pipeline or the states do not allow it. The message says what would."""


class Rank(NamedTuple):
    """The rows of some step that a rank has yet to deliver, and that step's state."""

    wanted: Rest
    state: StreamState

    def input(self) -> Rank:
        if self.state is None:
            if self.wanted.is_whole:
                return self
            raise CannotReshard(
                "a step after the shard kept no state, as when bad samples are passed over"
            )
        if len(self.state["inputs"]) != 1:
            raise CannotReshard("rows of two passes of a repeat are waiting to be delivered")
        return _rank_of(self.state["inputs"][0])


def _rank_of(entry: InputState) -> Rank:
    return Rank(Rest(np.array(entry["held"], np.int64), entry["start"]), entry["state"])


def remainder(plan: Rows, ranks: Sequence[Rank], is_copied: bool) -> Remainder:
    """What ``ranks``, in their order, have left of ``plan``. ``is_copied``: one stands for all."""
    passes, cuts = list[int](), list[list[list[int]]]()
    while isinstance(plan, Stream) and not isinstance(plan, ShardStream):
        if not plan.children:
            raise _unsupported()
        inner, inputs = plan.children[0], [rank.input() for rank in ranks]
        if plan.makes_batches and any(cuts):
            raise CannotReshard("a batch that was made after the shard has been delivered in part")
        if isinstance(plan, RepeatStream):
            numbers = {r.state["own"][0][0] if r.state else plan.first_part for r in ranks}
            if len(numbers) > 1:
                raise CannotReshard("the ranks are in different passes: repeat() before shard()")
            passes += numbers
            inner = plan._whole_part(passes[-1])
        elif isinstance(plan, Regrouping):
            new = [cut for rank in ranks if rank.state for cut in rank.state["own"]["cuts"]]
            older = plan.cuts.keys() - {key for key, _, _ in new}
            cuts.append(new + [[key, *run] for key in sorted(older) for run in plan.cuts[key]])
        elif not _treats_any_rows_alike(plan):
            raise _unsupported()
        plan, ranks = inner, inputs
    if is_copied and len(ranks[0].wanted.held):
        raise CannotReshard("rows wait in a step after the shard, so give a list of all the states")
    if isinstance(plan, ShardStream):
        wanted, stream = _left_of_stream(plan, ranks)
    else:
        wanted, stream = _left_of_node(plan, ranks), None
    listed = [wanted.held.tolist(), wanted.start]
    left: Remainder = {"passes": passes, "cuts": cuts, "wanted": listed, "stream": stream}
    if isinstance(plan, Node) and isinstance(share := _share_in(plan)[0], dealing.Dealt):
        # The plan has been made for the new ranks, in the place of these.
        left["worlds"] = dealing.changed(share.worlds, share.worlds[-1][0], len(ranks))
    return left


def _treats_any_rows_alike(plan: Stream) -> bool:
    is_unary = isinstance(plan, Parallel | UnaryStream)
    is_ordered = plan.counts_rows or isinstance(plan, SequentialStream | FlatMapStream)
    return plan.keeps_state and is_unary and not is_ordered


def _unsupported() -> CannotReshard:
    return CannotReshard(
        "the rows must be divided by shard(), with no padded_column, and with no take, skip, zip, "
        "concat, mix, flat_map or function for a batch's size after it"
    )


def _together(rests: Sequence[Rest]) -> Rest:
    """The rows of a shard's input, from those that each rank wants of its share."""
    if not all(rest.goes_on for rest in rests):
        raise CannotReshard("rows of two passes of a repeat are waiting to be delivered")
    world, start = len(rests), max(rest.start for rest in rests)
    held = [np.r_[r.held, r.start : start] * world + rank for rank, r in enumerate(rests)]
    return Rest(np.sort(np.concatenate(held)), start * world)


def _left_of_stream(plan: ShardStream, ranks: Sequence[Rank]) -> tuple[Rest, InputState]:
    wanted, inputs = _together([rank.wanted for rank in ranks]), [rank.input() for rank in ranks]
    if isinstance(earlier := plan.child, RestOfStream):
        wanted = earlier.rest.within(wanted)
        inputs = [earlier.source if r.state is None else r.input() for r in inputs]
    # The rank that is furthest behind has usually kept the place of all that the others need.
    covering = (r for r in inputs if r.wanted.start <= wanted.start)
    found = next((r for r in covering if r.wanted.has(wanted.held).all()), Rank(Rest(), None))
    held, start = found.wanted
    return wanted, {"held": held.tolist(), "start": start, "state": found.state}


def _left_of_node(node: Node, ranks: Sequence[Rank]) -> Rest:
    share, is_repeated = _share_in(node)
    total, world, rests = share.child.length, len(ranks), [rank.wanted for rank in ranks]
    if not is_repeated:
        wanted = _together(rests)
        wanted = Rest(wanted.held[wanted.held < total], min(wanted.start, total))
        order = getattr(share.child, "order", None)
        return order.rest.within(wanted) if isinstance(order, RestOrder) else wanted
    # As if the repeat came before the shard, so without the padding of each pass.
    assert isinstance(share.order, Share)
    lengths = [share_length(total, Place(n, world), share.order.remainder) for n in range(world)]
    places = [divmod(rest.start, length) for rest, length in zip(rests, lengths, strict=True)]
    start, held = max(number * total + min(turn * world, total) for number, turn in places), []
    for rank, (rest, length) in enumerate(zip(rests, lengths, strict=True)):
        stop = start // total * length + min(-(-(start % total) // world), length)
        numbers, turns = np.divmod(np.r_[rest.held, rest.start : stop], length)
        rows = turns * world + rank
        held.append((numbers * total + rows)[rows < total])
    return Rest(np.sort(np.concatenate(held)), start)


def _share_in(node: Node) -> tuple[nodes.Reordered, bool]:
    """The shard beneath ``node``, and whether it is repeated without end."""
    is_repeated = False
    while isinstance(node, nodes.Mapped | Positioned | nodes.Repeated):
        if isinstance(node, nodes.Repeated):
            if is_repeated or node.count is not None:
                raise _unsupported()
            is_repeated = True
        node = node.child
    is_shard = type(node) in (nodes.Reordered, dealing.Dealt)
    if not (is_shard and isinstance(node, nodes.Reordered) and isinstance(node.order, Share)):
        raise _unsupported()
    return node, is_repeated


def rest_of(plan: Rows, left: Remainder) -> Rows:
    """Return ``plan`` with its shard dividing only what is ``left``."""
    wanted = Rest(np.array(left["wanted"][0], np.int64), left["wanted"][1])
    worlds = tuple((first, world) for first, world in left.get("worlds", ()))
    if isinstance(plan, Node):
        return _rest_of_node(plan, wanted, worlds, _share_in(plan)[1])
    if isinstance(plan, ShardStream):
        assert left["stream"]
        return plan.with_children([RestOfStream(plan.child, wanted, _rank_of(left["stream"]))])
    if isinstance(plan, RepeatStream):
        number, *inner = left["passes"]
        return _RestOfRepeat(plan, number, rest_of(copied(plan.child), {**left, "passes": inner}))
    if isinstance(plan, Regrouping):
        own, *others = left["cuts"]
        clone = plan.with_children([rest_of(plan.child, {**left, "cuts": others})])
        by_key = itertools.groupby(sorted(own), lambda cut: cut[0])
        clone.cuts = {key: [cut[1:] for cut in cuts] for key, cuts in by_key}
        return clone
    first = rest_of(plan.children[0], left)
    if isinstance(plan, Parallel) and plan.reads and not left["stream"]:
        stages = [copy.copy(stage) for stage in plan.stages]
        for stage in stages:
            if isinstance(stage, Fetch):  # it reads by the positions that have now changed
                stage.node = _rest_of_node(stage.node, wanted, worlds, _share_in(stage.node)[1])
                stage.reads = (stage.node,)
        return Parallel(first, stages)
    return plan.with_children([first, *plan.children[1:]])


def _rest_of_node(node: Node, wanted: Rest, worlds: Worlds, is_repeated: bool) -> Node:
    if isinstance(node, nodes.Mapped):
        return nodes.Mapped(_rest_of_node(node.child, wanted, worlds, is_repeated), node.stage)
    if isinstance(node, Positioned):
        return Positioned(_rest_of_node(node.child, wanted, worlds, is_repeated))
    if isinstance(node, nodes.Repeated):
        return _rest_of_node(node.child, wanted, worlds, is_repeated)
    assert isinstance(node, nodes.Reordered) and isinstance(node.order, Share)
    rows = nodes.Repeated(node.child, None) if is_repeated else node.child
    if worlds:
        worlds = dealing.changed(worlds, wanted.start, node.order.place.world)
        rows = dealing.dealt(rows, worlds)
    rest = nodes.Reordered(rows, RestOrder(wanted, rows.length))
    share = Share(rest.length, node.order.place, node.order.remainder)
    return dealing.Dealt(rest, share, worlds) if worlds else nodes.Reordered(rest, share)


class RestOfStream(UnaryStream):
    """The rows ``rest`` of ``whole``, numbered from 0. ``source`` resumes a rest that has them."""

    keeps_state = True

    def __init__(self, whole: Stream, rest: Rest, source: Rank) -> None:
        super().__init__(resumed(whole, *source))
        self.rest, self.source, self._whole = rest, source, [whole]  # listed, as it is no child
        self._length = whole.length and RestOrder(rest, whole.length).length
        self.given = source.wanted

    def predicted_length(self) -> int | None:
        return self._length

    def length_follows(self) -> bool:
        return False

    def needs(self, wanted: Rest, epoch: int) -> Needs:
        start = NEVER
        if wanted.start == self.wanted.start:
            start = self.given.start
        elif wanted.goes_on:  # the child can answer only for the rows that it has given
            start = max(int(self.rest.numbers(wanted.start - 1, 1)[0]) + 1, self.given.start)
        every = self.rest.within(wanted).held
        return Needs(None, [(self.child, Rest(every[every < start], start), epoch)])

    def resumed(self, wanted: Rest, own_state: object, rests: list[Rest], resume: Resume) -> Stream:
        clone = self.with_children([as_stream(resume(0, self._whole[0]))])
        clone.wanted, clone.given = wanted, rests[0]
        return clone

    def blocks(self, run: Run, epoch: int) -> Iterator[Block]:
        cursor, seen = Cursor(self.child.blocks(run, epoch)), 0
        # All the held rows are read at once, since a state will ask the child about each of them.
        while block := cursor.exactly(max(len(self.given.held) - seen, cursor.available(), 1)):
            is_wanted, seen = self.rest.has(self.given.numbers(seen, len(block))), seen + len(block)
            if is_wanted.all():
                yield block
            elif is_wanted.any():
                yield block.movable().take(np.flatnonzero(is_wanted))


class _RestOfRepeat(RepeatStream):
    """Gives ``first``, the rest of pass ``number``, and then the later passes of ``whole``."""

    def __init__(self, whole: RepeatStream, number: int, first: Rows) -> None:
        super().__init__(whole.child, whole.count, whole.is_shard)
        self.first_part, self.first = number, as_stream(first)
        self.children = (self.child, self.first)

    def predicted_length(self) -> int | None:
        if self.count is None:
            return ENDLESS
        if self.first.length is None or self.child.length is None:
            return None
        later = self.count - self.first_part - 1
        return self.first.length + repeated_length(self.child.length, later)

    def _whole_part(self, part: int) -> Stream:
        return self.first if part == self.first_part else self.child


def after(delivered: int, state: StreamState) -> Rank:
    """A rank that has delivered so many rows of a plan."""
    return Rank(Rest(NO_ROWS, delivered), state)
