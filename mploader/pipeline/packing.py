"""The operator that packs documents into rows of one length."""

from __future__ import annotations

import bisect
from collections.abc import Mapping

import numpy as np

from mploader import checks
from mploader.columns import casts, columns, padding
from mploader.columns.block import Block, blame
from mploader.columns.casts import BadRow
from mploader.columns.columns import Column
from mploader.columns.nested import Nested
from mploader.columns.plain import is_boxed
from mploader.columns.runs import copy_runs, joined_runs
from mploader.columns.slices import LazySlices
from mploader.pipeline.base import Operators, Result
from mploader.pipeline.operator import operator
from mploader.pipeline.steps import Trait
from mploader.plan import build, stages
from mploader.plan.base import Context, Node, Rows
from mploader.plan.metadata import SIZE, CommonLength, Positioned, common_length, only_columns
from mploader.plan.regrouping import (
    LENGTH,
    OFFSET,
    ROW,
    FetchPlanned,
    Layout,
    Planner,
    Regrouping,
    cut_evenly,
)
from mploader.plan.streams import Parallel
from mploader.workers.transport import slots

_ADDED = ("position_ids", "segment_ids")
_USUAL_NAMES = ("tokens", "input_ids")
_LONGEST = 1 << 30  # so that positions fit int32
_JOINED_AT_ONCE = 1 << 18  # tokens


class Packing(Operators[Result]):
    @operator("Pack", Trait.COUNT_VARIES)
    def pack(
        self,
        length: int,
        columns: checks.Names | None = None,
        *,
        split: bool = True,
        drop_remainder: bool | None = None,
        pad_value: float | Mapping[str, float] = 0,
        too_long: str = "error",
        buffer_size: int = 256,
    ) -> Result:
        """Pack documents into rows of one length, and add ``position_ids`` and ``segment_ids``.

        A segment is a document, or its part in one row. ``position_ids`` count from 0 in each, and
        ``segment_ids`` number a row's segments from 1. Padding is a last segment with the id 0.

        Args:
            length: The tokens in each row.
            columns: The columns to pack; others are dropped. The first holds the tokens. Each of
                the rest has a value for each token, or one that is repeated for all of them. By
                default all are packed, with ``tokens`` or ``input_ids`` as the first.
            split: True joins the documents and cuts them wherever a row ends. False keeps each
                whole, fits them into rows as tightly as it can, and pads those.
            drop_remainder: False pads the epoch's last, incomplete row, where ``split=True`` would
                leave it out.
            pad_value: The value to pad with, or a dict of one for each column that is not to get 0.
            too_long: With ``split=False``, a document longer than a row is an "error", is "split"
                into as few parts as will fit, or is "truncated".
            buffer_size: With ``split=False``, the rows that are filled at a time. More waste less.

        Raises:
            ValueError: In the loop, if a document is too long or its columns differ in length.

        Example:
            >>> documents = ml.GeneratorDataset(lambda: (np.full(n, 7) for n in (3, 4, 1)), "ids")
            >>> for tokens, position_ids, segment_ids in documents.pack(4):
            ...     print(position_ids, segment_ids)
            [0 1 2 0] [1 1 1 2]
            [0 1 2 0] [1 1 1 2]
            >>> [tokens.tolist() for tokens, _, _ in documents.pack(5, split=False)]
            [[7, 7, 7, 0, 0], [7, 7, 7, 7, 7]]
        """
        length = checks.integer("length", length, 1, _LONGEST)
        kept = checks.columns("columns", columns or self._columns, self._columns)
        names = checks.names("the result", [*kept, *_ADDED])
        first = kept[0] if columns else next((n for n in _USUAL_NAMES if n in kept), kept[0])
        pads = _pad_values(pad_value, (first, *(name for name in kept if name != first)))
        checks.choice("too_long", too_long, ("error", "split", "truncated"))
        rows_at_once = checks.integer("buffer_size", buffer_size, 1)
        drops = drop_remainder is None or checks.flag("drop_remainder", drop_remainder)
        if checks.flag("split", split) and too_long != "error":
            raise ValueError("too_long is for split=False, since no document is too long to cut")
        if not split and drop_remainder:
            raise ValueError("drop_remainder is for split=True, since split=False pads every row")
        planner = (
            JoinAndCut(length, pads, drops)
            if split
            else BestFit(length, pads, too_long, rows_at_once)
        )

        def plan(context: Context) -> Rows:
            context = context.deciding_rows()
            rows = self._plan(context.but(batch_rows=1))
            rows = build.stage(context, rows, stages.Select({name: name for name in kept}))
            if lengths := only_columns(rows, {SIZE: first}, as_lengths=True):
                assert isinstance(rows, Node)
                plans = Regrouping(Positioned(lengths), planner, gives_plans=True)
                return Parallel(plans, [FetchPlanned(rows, planner)])
            measured = build.stage(context, rows, CommonLength("pack", tuple(pads), True))
            return Regrouping(measured, planner)

        return self._derive(names, plan)


def _pad_values(given: float | Mapping[str, float], names: tuple[str, ...]) -> dict[str, float]:
    values = given if isinstance(given, Mapping) else dict.fromkeys(names, given)
    for name, value in values.items():
        checks.columns("pad_value", name, names)
        if not isinstance(value, bool):
            checks.number("pad_value", value)
    return {name: values.get(name, 0) for name in names}


class _Packer(Planner):
    """Packs documents into rows.

    ``pads`` has the padding of each column. The first column decides a document's length.
    """

    def __init__(self, length: int, pads: Mapping[str, float]) -> None:
        self.length, self.pads = length, pads

    def build(self, rows: Block, layout: Layout) -> dict[str, Column]:
        extents = common_length("pack", rows, tuple(self.pads), True)
        (pieces, counts), length = layout, self.length
        if (pieces[:, OFFSET] + pieces[:, LENGTH] > extents[pieces[:, ROW]]).any():
            raise ValueError("pack found a document shorter than its source had said")
        bounds = columns.bounds_of(counts)
        starts = columns.bounds_of(pieces[:, LENGTH])
        gaps = length - np.diff(starts[bounds])
        places = starts[:-1] + (gaps.cumsum() - gaps).repeat(counts)
        packed: dict[str, Column] = {}
        for name, pad in self.pads.items():
            try:
                values, shape = _items(name, rows.columns[name], pieces)
            except BadRow as bad:
                error = ValueError(f"pack cannot use a row: {bad}")
                blame(error, "pack", rows.origins[bad.position])
                raise error from None
            if gaps.any():
                item = int(np.prod(shape))
                out = padding.filled((len(counts) * length * item,), values.dtype, pad)
                runs = starts[:-1] * item, out, places * item, pieces[:, LENGTH] * item
                values = copy_runs(values, *runs)
            packed[name] = values.reshape(len(counts), length, *shape)
        sizes = np.insert(pieces[:, LENGTH], bounds[1:], gaps)
        ids = np.insert(columns.spans(np.ones_like(counts), counts), bounds[1:], 0)
        positions = joined_runs(np.arange(length, dtype=np.int32), np.zeros_like(sizes), sizes)
        segments = slots.empty(positions.shape, np.dtype(np.int32))
        segments[:] = ids.astype(np.int32).repeat(sizes)
        for name, values in zip(_ADDED, (positions, segments), strict=True):
            packed[name] = values.reshape(-1, length)
        return packed


def _items(name: str, column: Column, pieces: np.ndarray) -> tuple[np.ndarray, tuple[int, ...]]:
    """The values of ``pieces`` end to end, and the shape of what each token has."""
    rows, offsets, lengths = pieces.T
    if isinstance(column, LazySlices):
        try:
            return column.cut(rows, offsets, lengths).values(), ()
        except BadRow as bad:
            raise BadRow(rows[bad.position], str(bad)) from None
    if isinstance(column, list | Nested):  # a null or an empty list has no dtype of its own
        column = _without_empty_rows(name, columns.rows(column), rows)
    values, shapes = casts.flat(name, column)
    if values.dtype.kind not in "biufc":
        raise BadRow(0, f"{name!r} does not hold numbers. Name the columns to pack in columns.")
    if not shapes.shape[1]:
        return values[rows].repeat(lengths), ()
    shape = shapes[rows[0], 1:]
    if (wrong := (shapes[rows, 1:] != shape).any(axis=1)).any():
        row = rows[wrong.argmax()]
        raise BadRow(row, casts.changed(name, values.dtype, shapes[row], values.dtype, shape))
    item, starts = int(shape.prod()), columns.bounds_of(shapes.prod(axis=1))
    return joined_runs(values, starts[rows] + offsets * item, lengths * item), tuple(shape.tolist())


def _without_empty_rows(name: str, values: list[object], used: np.ndarray) -> list[object]:
    """``values``, with a stand-in of the right dtype for each that is not ``used``."""
    for row in (wanted := dict.fromkeys(used.tolist())):
        if is_boxed(value := values[row]):
            raise BadRow(
                row,
                f"{name!r} is {value.tolist()!r:.100}, which is no array of numbers. Name the "
                "columns to pack in columns, or give the source fill_values.",
            )
    model = values[used[0]]
    stand_in = model[:0] if isinstance(model, np.ndarray) and model.ndim else model
    return [value if row in wanted else stand_in for row, value in enumerate(values)]


class JoinAndCut(_Packer):
    def __init__(self, length: int, pads: Mapping[str, float], drop_remainder: bool) -> None:
        super().__init__(length, pads)
        self.drop_remainder = drop_remainder
        self.window = length * min(max(_JOINED_AT_ONCE // length, 4), 1024)

    def arrange(
        self, rows: Block, pieces: np.ndarray, carried: int, is_last: bool
    ) -> tuple[Layout, np.ndarray]:
        total = min(int(pieces[:, LENGTH].sum()), self.window)
        if self.drop_remainder or not is_last:
            total -= total % self.length
        layout, left = cut_evenly(pieces, self.length, total)
        return layout, left[:0] if is_last else left


class BestFit(_Packer):
    """From the longest document to the shortest, each goes to the fullest row that has room."""

    def __init__(self, length: int, pads: Mapping[str, float], too_long: str, rows: int) -> None:
        super().__init__(length, pads)
        self.too_long, self.window = too_long, length * rows

    def fitted(self, rows: Block, pieces: np.ndarray) -> np.ndarray:
        lengths = pieces[:, LENGTH]
        if not (is_long := lengths > self.length).any():
            return pieces
        if self.too_long == "error":
            error = ValueError(
                f"a document of {lengths[is_long][0]:,} tokens does not fit a row of "
                f"{self.length:,}. Give too_long='split' or 'truncated', or filter it out."
            )
            blame(error, "pack", rows.origins[pieces[is_long, ROW][0]])
            raise error
        if self.too_long == "split":
            parts = -(-lengths // self.length)
            skipped = columns.spans(np.zeros_like(parts), parts) * self.length
            pieces = pieces.repeat(parts, axis=0)
            pieces[:, OFFSET] += skipped
            pieces[:, LENGTH] -= skipped
        pieces[:, LENGTH] = pieces[:, LENGTH].clip(max=self.length)
        return pieces

    def arrange(
        self, rows: Block, pieces: np.ndarray, carried: int, is_last: bool
    ) -> tuple[Layout, np.ndarray]:
        count = int(pieces[:, LENGTH].cumsum().searchsorted(self.window)) + 1
        pieces, later = pieces[:count], pieces[count:]
        order = np.argsort(-pieces[:, LENGTH], kind="stable")
        # A row is named for its longest document, whose place in the input then orders the rows.
        names = []
        rooms: list[tuple[int, int]] = []
        for piece, size in zip(order.tolist(), pieces[order, LENGTH].tolist(), strict=True):
            place = bisect.bisect_left(rooms, (size, 0))
            room, name = rooms.pop(place) if place < len(rooms) else (self.length, piece)
            names.append(name)
            if room > size:
                bisect.insort(rooms, (room - size, name))
        row_of = np.empty_like(order)
        row_of[order] = names
        counts = np.bincount(row_of)
        return Layout(pieces[row_of.argsort(kind="stable")], counts[counts > 0]), later
