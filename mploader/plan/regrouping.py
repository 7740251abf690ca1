"""The stream behind ``pack``, ``unbatch`` and ``batch_by_size``, which make rows of pieces of rows.

A *piece* is three numbers: a row, an offset in it and a length. The input is cut into *windows*,
whose ends depend on the rows alone. A ``Planner`` arranges each window's pieces into new rows, and
may leave some for the next. A state lists the pieces of the rows that are still to be given, so
resuming reads those and plans nothing again.

Where sizes are known without reading the rows, the stream sees only those and gives *plans*. Ranks
divide the plans, and the workers read the rows that each names.
"""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mploader.columns import columns, overheads
from mploader.columns.block import Block
from mploader.columns.columns import Column, Ragged
from mploader.plan.base import Needs, Node, Rows, Run
from mploader.plan.cursor import Cursor
from mploader.plan.iterable import expect_rows_to_wait
from mploader.plan.metadata import POSITION, SIZE
from mploader.plan.rest import NEVER, Forgotten, Rest, Trace
from mploader.plan.stages import Fetch
from mploader.plan.streams import UnaryStream
from mploader.randomness.draws import scramble

ROW, OFFSET, LENGTH, _KEY, _EXTENT = range(5)  # a trace adds the row's key and its whole length
NO_PIECES = np.zeros((0, 3), np.int64)
_PLANS_S = 1e-3  # roughly, to hand out and follow some plans, however few
_PLAN, _EPOCH = "plan", "epoch"
Cuts = Mapping[int, Sequence[Sequence[int]]]  # by a row's key: the offsets and lengths left of it


class Layout(NamedTuple):
    """New rows: their ``pieces``, one row after another, and how many of them each has."""

    pieces: np.ndarray
    counts: np.ndarray

    def firsts(self) -> np.ndarray:
        return self.pieces[self.counts.cumsum() - self.counts]

    def chosen(self, rows: np.ndarray) -> Layout:
        starts = columns.bounds_of(self.counts)[rows]
        return Layout(self.pieces[columns.spans(starts, self.counts[rows])], self.counts[rows])


class Planner(ABC):
    """Decides what new rows are made of. A window ends when its pieces are ``window`` long."""

    window: int

    def extents(self, rows: Block) -> np.ndarray:
        """The length of each row as one piece."""
        return np.asarray(rows.columns[SIZE])

    def fitted(self, rows: Block, pieces: np.ndarray) -> np.ndarray:
        """Return ``pieces`` in a form that ``arrange`` takes."""
        return pieces

    @abstractmethod
    def arrange(
        self, rows: Block, pieces: np.ndarray, carried: int, is_last: bool
    ) -> tuple[Layout, np.ndarray]:
        """The new rows, and the pieces that are left. The first ``carried`` were left before."""

    @abstractmethod
    def build(self, rows: Block, layout: Layout) -> dict[str, Column]:
        """The new rows' columns."""

    def tags(self, rows: Block, layout: Layout) -> np.ndarray:
        """Name each new row for its first piece."""
        firsts = layout.firsts()
        tags = rows.tags_of(firsts[:, ROW])
        tags[:, 0] = (scramble(tags[:, 0], 0) >> 2).view(np.int64) + firsts[:, OFFSET]
        return tags


def cut_evenly(pieces: np.ndarray, length: int, total: int) -> tuple[Layout, np.ndarray]:
    """The first ``total`` items of ``pieces`` in rows of ``length``, and the pieces after them."""
    bounds = columns.bounds_of(pieces[:, LENGTH])
    row_starts = np.arange(0, total, length)
    cuts = np.sort(np.append(bounds[: bounds.searchsorted(total)], row_starts))
    cuts = cuts[np.diff(cuts, append=total) > 0]  # several times quicker than union1d
    inside = bounds.searchsorted(cuts, "right") - 1
    used = pieces[inside]
    used[:, OFFSET] += cuts - bounds[inside]
    used[:, LENGTH] = np.diff(cuts, append=total)
    first_left = bounds.searchsorted(total, "right") - 1
    left = pieces[first_left:].copy()
    left[:1, OFFSET] += total - bounds[first_left]
    left[:1, LENGTH] -= total - bounds[first_left]
    return Layout(used, np.diff(cuts.searchsorted(row_starts), append=len(cuts))), left


class _Window(NamedTuple):
    """What a trace keeps of a window. Its pieces name rows by their numbers in the input."""

    numbers: np.ndarray  # of the new rows
    layout: Layout
    left: np.ndarray
    next_row: int
    next_input: int


class _WindowTrace(Trace):
    def __init__(self) -> None:
        super().__init__()
        self.windows: list[_Window] = []
        self.has_ended = False


class Regrouping(UnaryStream):
    """The rows that ``planner`` makes, or with ``gives_plans`` what ``FetchPlanned`` needs."""

    makes_batches = True
    keeps_state = True

    def __init__(self, child: Rows, planner: Planner, gives_plans: bool = False) -> None:
        super().__init__(child)
        expect_rows_to_wait(self.child)
        self.planner, self.gives_plans = planner, gives_plans
        self.cuts: Cuts = {}  # of rows that were begun on another number of ranks

    @property
    def kind(self) -> str:
        return type(self.planner).__name__

    def length_for(self, child_length: int) -> int | None:
        return None

    def _trace(self, epoch: int) -> _WindowTrace:
        trace = self.traces.get(epoch)
        return trace if isinstance(trace, _WindowTrace) else _WindowTrace()

    def needs(self, wanted: Rest, epoch: int) -> Needs:
        trace = self._trace(epoch)
        ends = [window.next_row for window in trace.windows]
        count = int(np.searchsorted(ends, wanted.start)) + 1
        if not ends or (count > len(ends) and wanted.goes_on and not trace.has_ended):
            raise Forgotten
        windows = trace.windows[:count]
        parts = [w.layout.chosen(np.flatnonzero(wanted.has(w.numbers))) for w in windows]
        pieces, counts = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
        last = windows[-1]
        if len(counts) != len(wanted.held) + max(last.next_row - wanted.start, 0):
            raise Forgotten
        left, start = (last.left, last.next_input) if wanted.goes_on else (last.left[:0], NEVER)
        every = np.concatenate([pieces, left])
        own = {
            "pieces": pieces[:, :_KEY].ravel().tolist(),
            "counts": counts.tolist(),
            "left": left[:, :_KEY].ravel().tolist(),
            "cuts": _cuts_in(every),
        }
        return Needs(own, [(self.child, Rest(np.unique(every[:, ROW]), start), epoch)])

    def forget(self, wanted: Rest, epoch: int) -> None:
        windows = self._trace(epoch).windows
        windows[:-1] = [
            w for w in windows[:-1] if w.next_row >= wanted.start or wanted.has(w.numbers).any()
        ]

    def blocks(self, run: Run, epoch: int) -> Iterator[Block]:
        trace, made = _WindowTrace(), 0
        if self.is_traced:
            self.traces[epoch] = trace
        for rows, numbers, layout, left, next_input in self._windows(run, epoch):
            if self.is_traced:
                facts = np.column_stack([numbers, rows.keys, self.planner.extents(rows)])
                noted = Layout(_with_facts(layout.pieces, facts), layout.counts)
                given = self.wanted.numbers(made, len(layout.counts) + 1)
                made += len(layout.counts)
                window = _Window(
                    given[:-1], noted, _with_facts(left, facts), int(given[-1]), next_input
                )
                trace.windows.append(window)
            if len(layout.counts):
                yield self._block(rows, layout, epoch)
        trace.has_ended = True

    def _block(self, rows: Block, layout: Layout, epoch: int) -> Block:
        tags = self.planner.tags(rows, layout)
        if not self.gives_plans:
            return Block(self.planner.build(rows, layout), tags)
        pieces = layout.pieces.copy()
        pieces[:, ROW] = np.asarray(rows.columns[POSITION])[pieces[:, ROW]]
        plans = Ragged(pieces.ravel(), 3 * layout.counts[:, None])
        return Block({_PLAN: plans, _EPOCH: [epoch] * len(tags)}, tags)

    def _windows(
        self, run: Run, epoch: int
    ) -> Iterator[tuple[Block, np.ndarray, Layout, np.ndarray, int]]:
        """Yield each window's rows, numbers, layout and pieces left, and the next input."""
        cursor = Cursor(self.child.blocks(run, epoch))
        numbers, start = self.given
        kept: list[Block] = []
        left = NO_PIECES
        if len(numbers):
            rows = cursor.exactly(len(numbers))
            if rows is None or len(rows) < len(numbers):
                raise ValueError("the state holds parts of rows which are no longer there")
            pieces, left = (
                self._saved(self.own_state[name], rows, numbers) for name in ("pieces", "left")
            )
            counts = np.array(self.own_state["counts"], np.int64)
            yield rows, numbers, Layout(pieces, counts), left, start
            kept, numbers, left = _rows_of(left, rows, numbers)
        arrivals = _Arrivals(cursor, self.planner, self.cuts)
        while self.given.goes_on:
            missing = self.planner.window - int(left[:, LENGTH].sum())
            new, arrived, is_last = arrivals.next(missing, len(numbers))
            if not (kept or new):
                return
            rows = Block.concat(kept + new)
            count = len(rows) - len(numbers)
            numbers, start = np.append(numbers, np.arange(start, start + count)), start + count
            pieces = np.concatenate([left, *arrived])
            layout, left = self.planner.arrange(rows, pieces, len(left), is_last)
            yield rows, numbers, layout, left, start
            kept, numbers, left = _rows_of(left, rows, numbers)

    def _saved(self, listed: list[int], rows: Block, numbers: np.ndarray) -> np.ndarray:
        pieces = np.array(listed, np.int64).reshape(-1, 3)
        pieces[:, ROW] = numbers.searchsorted(pieces[:, ROW])
        _check_inside(pieces, self.planner.extents(rows))
        return pieces


def _check_inside(pieces: np.ndarray, extents: np.ndarray) -> None:
    """Pieces from a state are copied by kernels that check no bounds."""
    ends = pieces[:, OFFSET] + pieces[:, LENGTH]
    if (pieces < 0).any() or (ends < 0).any() or (ends > extents[pieces[:, ROW]]).any():
        raise ValueError(
            "the state holds part of a row that is shorter now. The data has changed since it was "
            "saved, or a step that decides the rows' lengths has."
        )


def _with_facts(pieces: np.ndarray, facts: np.ndarray) -> np.ndarray:
    theirs = facts[pieces[:, ROW]]
    return np.column_stack([theirs[:, 0], pieces[:, OFFSET:], theirs[:, 1:]])


def _cuts_in(pieces: np.ndarray) -> list[list[int]]:
    """The key, offset and length of each run that is left of a row that was begun."""
    _, inverse = np.unique(pieces[:, ROW], return_inverse=True)
    begun = pieces[np.bincount(inverse, pieces[:, LENGTH])[inverse] != pieces[:, _EXTENT]]
    runs: list[list[int]] = []
    for key, offset, length in sorted(begun[:, [_KEY, OFFSET, LENGTH]].tolist()):
        if runs and runs[-1][0] == key and sum(runs[-1][1:]) == offset:
            runs[-1][2] += length
        else:
            runs.append([key, offset, length])
    return runs


def _rows_of(
    pieces: np.ndarray, rows: Block, numbers: np.ndarray
) -> tuple[list[Block], np.ndarray, np.ndarray]:
    """The rows that ``pieces`` are of, their numbers, and the pieces as those of these rows."""
    if not len(pieces):
        return [], numbers[:0], pieces
    used, inverse = np.unique(pieces[:, ROW], return_inverse=True)
    is_run = used[-1] - used[0] < len(used)  # so a long row is not copied for each window
    kept = rows.take(slice(used[0], used[-1] + 1) if is_run else used)
    return [kept], numbers[used], np.column_stack([inverse, pieces[:, OFFSET:]])


class _Arrivals:
    """The input's rows and their pieces, in runs that do not depend on where its blocks end."""

    def __init__(self, cursor: Cursor, planner: Planner, cuts: Cuts) -> None:
        self._cursor, self._planner, self._cuts = cursor, planner, cuts
        self._begun = np.array([*cuts], np.int64)
        self._block: Block | None = None
        self._start = 0

    def next(self, length: int, first: int) -> tuple[list[Block], list[np.ndarray], bool]:
        """The fewest rows that are ``length`` long, and whether the input ended before that.

        Their pieces number them from ``first``.
        """
        blocks, pieces = list[Block](), list[np.ndarray]()
        while length > 0:
            if self._block is None:
                if not (count := self._cursor.available()):
                    return blocks, pieces, True
                self._block, self._start = self._cursor.up_to(count).movable(), 0
                self._extents = self._planner.extents(self._block)
                self._bounds = columns.bounds_of(self._extents)
            start, bounds = self._start, self._bounds
            stop = min(int(bounds.searchsorted(bounds[start] + length)), len(self._block))
            rows = self._block.take(slice(start, stop))
            found = self._planner.fitted(rows, self._pieces(rows, self._extents[start:stop]))
            found[:, ROW] += first
            blocks.append(rows)
            pieces.append(found)
            first, length = first + len(rows), length - int(bounds[stop] - bounds[start])
            self._block, self._start = (self._block if stop < len(self._block) else None), stop
        return blocks, pieces, False

    def _pieces(self, rows: Block, extents: np.ndarray) -> np.ndarray:
        pieces = np.zeros((len(rows), 3), np.int64)
        pieces[:, ROW], pieces[:, LENGTH] = np.arange(len(rows)), extents
        if len(self._begun) and (begun := np.isin(rows.keys, self._begun)).any():
            runs = (
                [(row, *run) for run in self._cuts[int(rows.keys[row])]]
                for row in np.flatnonzero(begun)
            )
            pieces = np.concatenate([pieces[~begun], [*itertools.chain(*runs)]])
            pieces = pieces[pieces[:, ROW].argsort(kind="stable")]
            _check_inside(pieces, extents)
        return pieces[pieces[:, LENGTH] > 0]


class FetchPlanned(Fetch):
    """Reads the rows that the plans of a ``Regrouping`` name, and makes the new rows of them."""

    makes_batches = True

    def __init__(self, node: Node, planner: Planner) -> None:
        Fetch.__init__(self, node)
        self.planner = planner

    def __call__(self, block: Block) -> Block:
        given: Any = block.columns
        plans = given[_PLAN] if isinstance(given[_PLAN], Ragged) else Ragged.of(given[_PLAN])
        assert plans is not None
        overheads.note(_PLANS_S)
        pieces = plans.values.reshape(-1, 3).copy()
        is_new = np.diff(pieces[:, ROW], prepend=-1) != 0
        rows = self.node.get(pieces[is_new, ROW], given[_EPOCH][0])
        pieces[:, ROW] = is_new.cumsum() - 1
        return Block(self.planner.build(rows, Layout(pieces, plans.shapes[:, 0] // 3)), block.tags)
