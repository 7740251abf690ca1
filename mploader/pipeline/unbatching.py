"""The operator that makes a row of each item of a row."""

from __future__ import annotations

import numpy as np

from mploader.columns import columns
from mploader.columns.block import Block
from mploader.columns.builder import as_value
from mploader.columns.columns import Column, Ragged
from mploader.columns.dicts import Fields
from mploader.columns.plain import is_boxed
from mploader.columns.strings import Strings
from mploader.pipeline.base import Operators, Result
from mploader.pipeline.operator import operator
from mploader.pipeline.steps import Trait
from mploader.plan import build
from mploader.plan.base import Context, Rows
from mploader.plan.metadata import SIZE, CommonLength
from mploader.plan.regrouping import LENGTH, OFFSET, ROW, Layout, Planner, Regrouping, cut_evenly

_MOST_AT_ONCE = 4096  # a state lists those that are yet to be given


class Unbatching(Operators[Result]):
    @operator("Unbatch", Trait.COUNT_VARIES)
    def unbatch(self) -> Result:
        """Make a row of each item along the first axis of the columns, which undoes ``batch``.

        After a ``map`` that returns lists, it gives several rows for one, in the workers' time.
        A null in the place of a list gives no rows.

        Raises:
            ValueError: In the loop, if the columns of a row differ in length.

        Example:
            >>> lists = ml.GeneratorDataset(lambda: map(np.array, ([1, 2, 3], [4])), "n")
            >>> [int(n) for (n,) in lists.unbatch()]
            [1, 2, 3, 4]
        """

        def plan(context: Context) -> Rows:
            context = context.deciding_rows()
            rows = self._plan(context.but(batch_rows=1))
            measured = build.stage(context, rows, CommonLength("unbatch", self._columns, False))
            return Regrouping(measured, EachItem())

        dataset = self._derive(self._columns, plan)
        dataset._unbatches = True
        return dataset


class EachItem(Planner):
    window = 64

    def arrange(
        self, rows: Block, pieces: np.ndarray, carried: int, is_last: bool
    ) -> tuple[Layout, np.ndarray]:
        return cut_evenly(pieces, 1, min(int(pieces[:, LENGTH].sum()), _MOST_AT_ONCE))

    def build(self, rows: Block, layout: Layout) -> dict[str, Column]:
        chosen = layout.pieces[:, ROW], layout.pieces[:, OFFSET]
        return {k: _items(column, *chosen) for k, column in rows.columns.items() if k != SIZE}


def _items(column: Column, rows: np.ndarray, offsets: np.ndarray) -> Column:
    if isinstance(column, Fields):
        return Fields({key: _items(part, rows, offsets) for key, part in column.parts.items()})
    if isinstance(column, np.ndarray) and column.dtype.kind != "O":
        return column[rows, offsets]
    if isinstance(column, Ragged | Strings) and column.shapes.shape[1] == 1:
        places = column.bounds()[rows] + offsets
        return column.values[places] if isinstance(column, Ragged) else column.pick(places)
    values = columns.rows(column)
    pairs = zip(rows.tolist(), offsets.tolist(), strict=True)
    return [_item(values[row], offset) for row, offset in pairs]


def _item(value: object, offset: int) -> object:
    if isinstance(value, dict):
        return {key: _item(part, offset) for key, part in value.items()}
    return as_value(value[offset]) if is_boxed(value) else np.asarray(value)[offset, ...].copy()
