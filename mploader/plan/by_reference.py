"""Keeps large rows that every process already has out of the coordinator.

Batching a stream would copy them twice: to the coordinator, and there into batches. So only their
numbers travel, and the workers gather each batch once it is known.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mploader.columns import columns
from mploader.columns.block import Block
from mploader.columns.columns import Column, LazyGather, Table
from mploader.plan.base import Node, Plan, Rows, Stage
from mploader.plan.grouping import Groups
from mploader.plan.source import Read
from mploader.plan.streams import Parallel

_TABLE, _ROW = "mploader's table", "mploader's row"
_PLACE = np.dtype([(_TABLE, np.int64), (_ROW, np.int64)])


def gathered_by_workers(batches: Rows) -> Rows:
    """``batches``, a plan of ``Groups``, which this may change. The rows stay the same."""
    lenders = [(each, _untouched_tables(each)) for each in _first_workers(batches)]
    tables = [table for _, own in lenders for table in own]
    if isinstance(batches, Parallel) or not tables:
        return batches
    for parallel, _ in lenders:
        parallel.stages = [*parallel.stages, _Lend(tables)]
    return Parallel(batches, [_Redeem(tables)])


def _first_workers(plan: Plan) -> list[Parallel]:
    """The nearest work of the workers whose results nothing looks at on their way to ``plan``."""
    if isinstance(plan, Parallel):
        return [plan]
    if isinstance(plan, Node) or not plan.moves_rows_only:
        return []
    return [found for child in plan.children for found in _first_workers(child)]


def _untouched_tables(parallel: Parallel) -> list[Table]:
    """A guess, for speed alone: those that are heavy, and that no map takes as its input."""
    plans = list(parallel.feed.walk())
    stages = [*parallel.stages, *(getattr(plan, "stage", None) for plan in plans)]
    mapped = {name for stage in stages for name in getattr(stage, "inputs", ())}
    return [
        table
        for plan in plans
        if isinstance(plan, Read)
        for name, table in getattr(plan.source, "tables", {}).items()
        if name not in mapped and columns.is_heavy(table.parts[0])
    ]


class _Lend(Stage):
    """Replaces each column that still lies in one of ``tables`` by its places there."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self.tables = tables

    def __call__(self, block: Block) -> Block:
        return Block({name: self._places(c) for name, c in block.columns.items()}, block.tags)

    def _places(self, column: Column) -> Column:
        if type(column) is not LazyGather or column.table not in self.tables:
            return column
        places = np.empty(len(column), _PLACE)
        places[_TABLE], places[_ROW] = self.tables.index(column.table), column.indices
        return places


class _Redeem(Stage):
    """Turns the places in each group back into rows."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self.tables = tables

    def __call__(self, block: Block) -> Block:
        return Block({name: self._groups(c) for name, c in block.columns.items()}, block.tags)

    def _groups(self, column: Column) -> Column:
        return column.of(self._rows(column.members)) if isinstance(column, Groups) else column

    def _rows(self, members: Column) -> Column:
        if isinstance(members, list):  # where a concat mixed them with other rows
            return [
                columns.rows(self._rows(row.reshape(1)))[0] if _is_places(row) else row
                for row in members
            ]
        if not isinstance(members, np.ndarray) or not _is_places(members):
            return members
        runs = np.split(members, np.flatnonzero(np.diff(members[_TABLE])) + 1)
        return columns.concat([LazyGather(self.tables[run[_TABLE][0]], run[_ROW]) for run in runs])


def _is_places(value: object) -> bool:
    return getattr(value, "dtype", None) == _PLACE
