"""Decides which rows make each batch. ``collation`` then turns each group into arrays."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from mploader import checks
from mploader.columns import columns
from mploader.columns.block import Block
from mploader.columns.columns import Column, LazyColumn, Selection
from mploader.columns.plain import unboxed
from mploader.declared import name_of
from mploader.plan.base import ENDLESS, Needs, Node, Progress, Rows, Run, Stage, Stream
from mploader.plan.cursor import Cursor
from mploader.plan.nodes import epoch_of_loop
from mploader.plan.rest import Rest
from mploader.plan.stages import Fetch
from mploader.plan.streams import UnaryStream
from mploader.randomness import draw_detection
from mploader.randomness.draws import mix
from mploader.randomness.seeding import PrivateRandomness
from mploader.workers import spans

# A column of the engine's own. No user's name starts with a null character.
INFO = "\0info"
_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class BatchInfo:
    """Which batch a callable ``batch_size`` or a ``per_batch_map`` is being called for.

    Args:
        epoch: The epoch's number, from 0.
        batch: The batch's number within its epoch, from 0.

    Example:
        >>> rows = ml.NumpySlicesDataset({"n": range(6)}, shuffle=False)
        >>> [n.tolist() for (n,) in rows.batch(lambda info: info.get_batch_num() + 1)]
        [[0], [1, 2], [3, 4, 5]]
    """

    epoch: int
    batch: int

    def get_epoch_num(self) -> int:
        """Return the epoch's number, from 0."""
        draw_detection.note_draw(
            "a function that calls get_epoch_num()"
        )  # a cache would freeze it too
        return self.epoch

    def get_batch_num(self) -> int:
        """Return the batch's number within its epoch, from 0."""
        return self.batch


def told_loops_epoch(
    size: Callable[[BatchInfo], int], repeats: Sequence[int | None]
) -> Callable[[BatchInfo], int]:
    """Wraps ``size`` so that it is told the loop's epoch, and not the pass of later ``repeats``."""

    def told(info: BatchInfo) -> int:
        return size(BatchInfo(epoch_of_loop(info.epoch, repeats), info.batch))

    told.__name__ = name_of(size)
    return told


class LoopsEpoch(Stage):
    """Tells ``per_batch_map`` the loop's epoch, and not the pass of later ``repeats``."""

    trivial = True

    def __init__(self, repeats: Sequence[int | None]) -> None:
        self.repeats = repeats

    def __call__(self, block: Block) -> Block:
        infos = cast(list[BatchInfo], block.columns[INFO])
        told = [BatchInfo(epoch_of_loop(info.epoch, self.repeats), info.batch) for info in infos]
        return Block(block.columns | {INFO: told}, block.tags)


class Groups(LazyColumn):
    """A column whose rows are runs of ``members``. ``widths`` is a size to pad each run to."""

    dtype = np.dtype(object)

    def __init__(
        self, members: Column, sizes: np.ndarray, origins: np.ndarray, widths: np.ndarray | None
    ) -> None:
        self.members, self.sizes, self.origins, self.widths = members, sizes, origins, widths

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def nbytes(self) -> int:
        return columns.nbytes(self.members)

    def take(self, selection: Selection) -> Groups:
        sizes = self.sizes[selection]
        chosen = columns.spans(columns.bounds_of(self.sizes)[:-1][selection], sizes)
        part = slice(chosen[0], chosen[-1] + 1) if isinstance(selection, slice) else chosen
        widths = None if self.widths is None else self.widths[selection]
        return Groups(columns.take(self.members, part), sizes, self.origins[part], widths)

    def materialize(self) -> Groups:
        return self.of(columns.packed(self.members))

    def of(self, members: Column) -> Groups:
        """The same runs of other members."""
        return Groups(members, self.sizes, self.origins, self.widths)

    def rows(self) -> list[list[object]]:
        return self._cut(columns.rows(self.members))

    def arguments(self) -> Iterator[list[object]]:
        return iter(self._cut([*map(unboxed, columns.rows(self.members))]))

    def _cut(self, values: list[object]) -> list[list[object]]:
        bounds = columns.bounds_of(self.sizes).tolist()
        return [values[start:stop] for start, stop in itertools.pairwise(bounds)]


def grouped(
    block: Block,
    sizes: np.ndarray,
    info: tuple[int, np.ndarray] | None = None,
    widths: np.ndarray | None = None,
) -> Block:
    """A row for each run of ``sizes`` rows. ``info`` is the epoch and the batches' numbers."""
    origins = block.origins
    groups: dict[str, Column] = {
        name: Groups(column, sizes, origins, widths) for name, column in block.columns.items()
    }
    if info:
        groups[INFO] = [BatchInfo(info[0], number) for number in info[1].tolist()]
    return Block(groups, block.tags_of(sizes.cumsum() - sizes))


def batch_count(rows: int, size: int, drop_remainder: bool) -> int:
    return rows if rows == ENDLESS else rows // size if drop_remainder else -(-rows // size)


class Batched(Node):
    """Makes a group of each ``size`` positions of its child."""

    moves_rows_only = True
    makes_batches = True

    def __init__(self, child: Node, size: int, drop_remainder: bool, numbered: bool) -> None:
        self.child, self.children, self.size, self.numbered = child, (child,), size, numbered
        self.drop_remainder = drop_remainder
        self.length = batch_count(child.length, size, drop_remainder)

    def get(self, positions: np.ndarray, epoch: int) -> Block:
        with spans.span(spans.COLLATION):
            starts = positions * self.size
            sizes = np.minimum(self.child.length - starts, self.size)
            rows = self.child.get(columns.spans(starts, sizes), epoch)
            return grouped(rows, sizes, (epoch, positions) if self.numbered else None)

    def progress(self, delivered: int) -> Progress | None:
        return self.child.progress(min(delivered * self.size, self.child.length))

    def rest(self, progress: Progress) -> Node:
        return Batched(self.child.rest(progress), self.size, self.drop_remainder, self.numbered)


def _asker(
    size: int | Callable[[BatchInfo], int], seed: int, epoch: int
) -> Callable[[int, int], list[int]]:
    """A function from the next batch's number and the rows at hand to one or more sizes."""
    if not callable(size):
        return lambda _, rows: [size] * max(rows // size, 1)
    randomness = PrivateRandomness(seed)
    ahead: list[int] = []

    def ask(number: int, rows: int) -> list[int]:
        with randomness:  # costly to enter, so ask for every batch that starts in these rows
            total = sum(ahead)
            while total < rows:
                answer = size(BatchInfo(epoch, number + len(ahead)))
                ahead.append(checks.integer("what batch_size returns", answer, 1))
                total += ahead[-1]
        whole = len(ahead) - (total > rows) or 1
        sizes, ahead[:whole] = ahead[:whole], []
        return sizes

    return ask


class Regrouped(UnaryStream):
    """Batches of a stream."""

    moves_rows_only = True
    makes_batches = True

    def __init__(
        self,
        child: Rows,
        size: int | Callable[[BatchInfo], int],
        drop_remainder: bool,
        numbered: bool,
        seed: int,
    ) -> None:
        super().__init__(child)
        self.size, self.drop_remainder, self.numbered, self.seed = (
            size,
            drop_remainder,
            numbered,
            seed,
        )
        self.runs_user_code, self.keeps_state = callable(size), not callable(size)

    def needs(self, wanted: Rest, epoch: int) -> Needs:
        assert not callable(self.size)
        rows = wanted.of_members(self.size, self.trace_of(epoch).total)
        return Needs(self.trace_of(epoch).total, [(self.child, rows, epoch)])

    def length_for(self, child_length: int) -> int | None:
        if callable(self.size):
            return None
        return batch_count(child_length, self.size, self.drop_remainder)

    def blocks(self, run: Run, epoch: int) -> Iterator[Block]:
        cursor, next_sizes, number = (
            Cursor(self.child.blocks(run, epoch)),
            _asker(self.size, mix(self.seed, epoch), epoch),
            0,
        )
        if trace := self.new_trace(epoch):
            trace.total = self.own_state
        while rows := cursor.available():
            sizes = np.array(next_sizes(number, rows))
            block = cursor.exactly(int(sizes.sum()))
            assert block is not None
            if len(block) < sizes[0]:
                if self.drop_remainder:
                    return
                if trace:
                    trace.total = int(self.wanted.numbers(number, 1)[0] * sizes[0]) + len(block)
                sizes[0] = len(block)
            numbers = self.wanted.numbers(number, len(sizes))
            number += len(sizes)
            yield grouped(block, sizes, (epoch, numbers) if self.numbered else None)


class Sized(Stream):
    """The first position and size of each batch of ``length`` rows, as a function gives them."""

    runs_user_code = True

    def __init__(
        self, length: int, size: Callable[[BatchInfo], int], drop_remainder: bool, seed: int
    ) -> None:
        self.rows, self.size, self.drop_remainder, self.seed = length, size, drop_remainder, seed

    def predicted_length(self) -> int | None:
        return ENDLESS if self.rows == ENDLESS else None

    def blocks(self, run: Run, epoch: int) -> Iterator[Block]:
        next_sizes, start, number = _asker(self.size, mix(self.seed, epoch), epoch), 0, 0
        while (left := self.rows - start) > 0:
            sizes = np.array(next_sizes(number, min(left, _ROWS_AT_ONCE)))
            if sizes[0] > left and self.drop_remainder:
                return
            sizes, numbers = np.minimum(sizes, left), np.arange(number, number + len(sizes))
            starts, epochs = start + sizes.cumsum() - sizes, [epoch] * len(sizes)
            start, number = start + int(sizes.sum()), number + len(sizes)
            found: dict[str, Column] = {
                "runs": np.column_stack([starts, sizes, numbers]),
                "epoch": epochs,
            }
            yield Block.tagged(found, numbers, numbers)


class FetchGroups(Fetch):
    """Reads the batches that ``Sized`` describes."""

    makes_batches = True

    def __init__(self, node: Node, numbered: bool) -> None:
        super().__init__(node)
        self.numbered = numbered

    def __call__(self, block: Block) -> Block:
        starts, sizes, numbers = np.asarray(block.columns["runs"]).T
        epoch = cast(list[int], block.columns["epoch"])[0]
        rows = self.node.get(columns.spans(starts, sizes), epoch)
        return grouped(rows, sizes, (epoch, numbers) if self.numbered else None)
