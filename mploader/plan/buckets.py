"""Groups rows of a stream by their length."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from mploader.columns import columns
from mploader.columns.block import Block, blame
from mploader.columns.columns import Ragged
from mploader.columns.plain import is_null
from mploader.columns.strings import Strings
from mploader.plan.base import Needs, Rows, Run, Stage
from mploader.plan.grouping import grouped
from mploader.plan.iterable import expect_rows_to_wait
from mploader.plan.rest import NEVER, Forgotten, Rest, Trace
from mploader.plan.streams import UnaryStream

LENGTH = "\0length"  # no user's name starts with a null character


class Buckets(UnaryStream):
    """Batches of rows whose ``LENGTH`` falls between the same two ``boundaries``."""

    moves_rows_only = True
    makes_batches = True
    keeps_state = True

    def __init__(
        self,
        child: Rows,
        boundaries: Sequence[int],
        sizes: Sequence[int],
        pad_to_boundary: bool,
        drop_remainder: bool,
    ) -> None:
        super().__init__(child)
        expect_rows_to_wait(self.child)
        self.boundaries, self.sizes = np.array(boundaries), sizes
        self.pad_to_boundary, self.drop_remainder = pad_to_boundary, drop_remainder

    def length_for(self, child_length: int) -> int | None:
        return None

    def needs(self, wanted: Rest, epoch: int) -> Needs:
        trace = self.trace_of(epoch)
        held, start = trace.rows.inputs_of(wanted.held), NEVER
        if wanted.goes_on:
            if trace.received < len(self.given.held):
                raise Forgotten
            is_first = wanted.start == self.wanted.start
            start = self.given.start if is_first else trace.reached.input_of(wanted.start - 1)
            later = np.append(trace.rows.inputs_from(wanted.start), trace.waiting)
            held = np.append(held, later[later < start])
        return Needs(None, [(self.child, Rest(np.sort(held), start), epoch)])

    def blocks(self, run: Run, epoch: int) -> Iterator[Block]:
        waiting: list[Block] = []
        buckets = np.zeros(0, np.int64)  # of the waiting rows
        trace, made = self.new_trace(epoch) or Trace(), 0

        def note(members: list[np.ndarray], reached: np.ndarray) -> None:
            nonlocal made
            if self.is_traced:
                numbers = self.wanted.numbers(made, len(members))
                inputs = trace.waiting[np.concatenate(members)]
                trace.rows.add(numbers.repeat([len(rows) for rows in members]), inputs)
                trace.reached.add(numbers, np.maximum(reached, self.given.start))
                made += len(members)

        for block in self.child.blocks(run, epoch):
            buckets = np.append(buckets, self._buckets_of(block))
            waiting.append(block.movable())
            trace.waiting = np.append(trace.waiting, self.given.numbers(trace.received, len(block)))
            trace.received += len(block)
            members = [np.flatnonzero(buckets == number) for number in range(len(self.sizes))]
            full = [
                rows[start : start + size]
                for rows, size in zip(members, self.sizes, strict=True)
                for start in range(0, len(rows) - size + 1, size)
            ]
            if full:
                full.sort(key=lambda rows: rows[-1])  # a batch leaves when its last row arrives
                note(full, trace.waiting[[rows[-1] for rows in full]] + 1)
                rows = Block.concat(waiting)
                left = np.delete(np.arange(len(rows)), np.concatenate(full))
                batches = self._batches(rows, buckets, full)
                waiting, buckets = [rows.take(left).detached()] if len(left) else [], buckets[left]
                trace.waiting = trace.waiting[left]
                yield batches
        if waiting and not self.drop_remainder:
            rest = [np.flatnonzero(buckets == number) for number in np.unique(buckets)]
            note(rest, self.given.numbers(trace.received, 1).repeat(len(rest)))
            trace.waiting = trace.waiting[:0]
            yield self._batches(Block.concat(waiting), buckets, rest)

    def _buckets_of(self, block: Block) -> np.ndarray:
        lengths = np.asarray(block.columns.pop(LENGTH))
        if self.pad_to_boundary and lengths.max() >= self.boundaries[-1]:
            error = ValueError(
                f"a row of length {lengths.max()} is past the boundary {self.boundaries[-1]}, "
                "so pad_to_bucket_boundary has nothing to pad it to. Add a larger boundary."
            )
            blame(error, "bucket_batch_by_length", block.origins[lengths.argmax()])
            raise error
        return np.searchsorted(self.boundaries, lengths, side="right")

    def _batches(self, rows: Block, buckets: np.ndarray, members: list[np.ndarray]) -> Block:
        widths = None
        if self.pad_to_boundary:
            widths = self.boundaries[buckets[[batch[0] for batch in members]]] - 1
        sizes = np.array([len(batch) for batch in members])
        return grouped(rows.take(np.concatenate(members)), sizes, widths=widths)


class Lengths(Stage):
    """Adds ``LENGTH``: the size of the first axis of ``column``."""

    trivial = True

    def __init__(self, column: str) -> None:
        self.column = column

    def __call__(self, block: Block) -> Block:
        column = block.columns[self.column]
        if isinstance(column, Ragged | Strings) and column.shapes.shape[1]:
            lengths = column.shapes[:, 0]
        elif shape := columns.row_shape(column):
            lengths = np.full(len(block), shape[0])
        else:
            shapes = [(0,) if is_null(row) else np.shape(row) for row in columns.rows(column)]
            if not all(shapes):
                raise ValueError(
                    f"bucket_batch_by_length cannot take the length of {self.column!r}, which is "
                    "a scalar. Give element_length_function."
                )
            lengths = np.array([shape[0] for shape in shapes])
        return Block(block.columns | {LENGTH: lengths}, block.tags)
