"""Decides which large columns travel by reference, so that they are not copied on the way.

Batching a stream would copy its rows twice: to the coordinator, and there into batches. If every
process has them, the workers gather each batch once it is known. In the other direction, a column
of a stream stays in the coordinator if the workers would only carry it along.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from mploader.columns import columns
from mploader.columns.block import Block
from mploader.columns.by_reference import Referent, resolved
from mploader.columns.columns import LazyGather, Table
from mploader.plan.base import Node, Plan, Rows, Stage
from mploader.plan.grouping import Groups
from mploader.plan.null_integers import RefuseNulls
from mploader.plan.source import Read
from mploader.plan.stages import Map, Measure, Select
from mploader.plan.streams import Parallel

_LEAST_ROW_BYTES = 1 << 10  # of a column that stays in the coordinator


def gathered_by_workers(batches: Rows) -> Rows:
    """Returns a plan of ``Groups`` with the same rows as ``batches``, which it may change."""
    senders = _first_workers(batches)
    referents = {table: Referent(table) for each in senders for table in _untouched_tables(each)}
    if isinstance(batches, Parallel) or not referents:
        return batches
    for parallel in senders:
        parallel.stages = [*parallel.stages, SendByReference(referents)]
    return Parallel(batches, [_ResolveGroups()])


def _first_workers(plan: Plan) -> list[Parallel]:
    """Finds the nearest ``Parallel``s whose rows nothing looks at on their way to ``plan``."""
    if isinstance(plan, Parallel):
        return [plan]
    if isinstance(plan, Node) or not plan.moves_rows_only:
        return []
    return [found for child in plan.children for found in _first_workers(child)]


def _untouched_tables(parallel: Parallel) -> list[Table]:
    """Guesses which tables have large rows that no map takes. A wrong guess costs only time."""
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


class SendByReference(Stage):
    """Replaces each column that still lies in one of the tables by a reference to its rows."""

    def __init__(self, referents: Mapping[Table, Referent]) -> None:
        self.referents = referents

    def __call__(self, block: Block) -> Block:
        sent = dict(block.columns)
        for name, column in block.columns.items():
            if type(column) is LazyGather and column.table in self.referents:
                sent[name] = self.referents[column.table].reference(column.indices)
        return Block(sent, block.tags)


class _ResolveGroups(Stage):
    """Turns the references in each group back into rows."""

    moves_rows_only = True

    def __call__(self, block: Block) -> Block:
        groups = {
            name: column.of(resolved(column.members)) if isinstance(column, Groups) else column
            for name, column in block.columns.items()
        }
        return Block(groups, block.tags)


def without_carried(block: Block, stages: Sequence[Stage]) -> tuple[Block, list[Referent]]:
    """Puts references in place of the large columns that ``stages`` would only carry along.

    The caller keeps the referents until it has passed the result to ``with_carried``.
    """
    sent, referents = dict(block.columns), []
    for name, column in block.columns.items():
        later = _names_after(stages, name)
        if later is not None and len(later) < 2:  # two columns must not share their memory
            sent[name] = column = columns.materialize(column)
            if columns.nbytes(column) >= _LEAST_ROW_BYTES * len(block):
                referents.append(Referent(column))
                sent[name] = referents[-1].reference(np.arange(len(block)))
    return Block(sent, block.tags), referents


def with_carried(result: Block) -> Block:
    return Block({name: resolved(column) for name, column in result.columns.items()}, result.tags)


def _names_after(stages: Sequence[Stage], name: str) -> list[str] | None:
    """Returns the names of a column after ``stages``, or None if one of them may look at it."""
    names = [name]
    for stage in stages:
        if isinstance(stage, Select):
            names = [new for new, old in stage.sources.items() if old in names]
            continue
        if isinstance(stage, RefuseNulls) and not set(names) & set(stage.inputs):
            continue
        mapping = stage.map if isinstance(stage, Measure) else stage
        if type(mapping) is not Map or set(names) & set(mapping.inputs):
            return None
        if mapping is stage:
            names = [name for name in names if name in mapping.kept and name not in mapping.outputs]
    return names
