"""Finds the rows that no batch could hold before they are grouped, so that each fails alone."""

from __future__ import annotations

from collections.abc import Collection

from mploader.columns import columns
from mploader.columns.block import Block
from mploader.columns.casts import BadRow
from mploader.columns.columns import Column
from mploader.columns.layout import Lists
from mploader.columns.nested import Nested
from mploader.columns.plain import is_boxed, is_null
from mploader.plan import build
from mploader.plan.base import Context, Rows, Stage
from mploader.plan.collation import Collate


def refused(context: Context, rows: Rows, collate: Collate, lists: Collection[str] = ()) -> Rows:
    """``rows``, where one that would make ``collate`` stack a null integer is a bad sample.

    A null in one of ``lists``, as in a list that is padded, is an empty list.
    """
    declared = collate.declared
    integer_lists = {name for name, dtype in declared.lists.items() if dtype.kind in "biu"}
    if not (names := [*sorted(declared.integers), *sorted(integer_lists)]):
        return rows
    optional = integer_lists & {*collate.paddings, *lists}
    return build.stage(context, rows, RefuseNulls(names, optional, collate))


class RefuseNulls(Stage):
    """Raises for a null in the columns ``inputs``. A whole row of the ``optional`` may be null."""

    moves_rows_only = trivial = True

    def __init__(self, inputs: list[str], optional: Collection[str], collate: Collate) -> None:
        self.inputs, self.optional, self.collate = inputs, optional, collate

    def __call__(self, block: Block) -> Block:
        for name in self.inputs:
            if name in block.columns and (
                bad := _first(block.columns[name], name in self.optional)
            ):
                raise self.collate.null_refusal(name, bad, block.origins)
        return block


def _first(column: Column, is_optional: bool) -> BadRow | None:
    if not isinstance(column, list) and column.dtype.kind != "O":
        return None
    tree = column.tree if isinstance(column, Nested) else None
    if is_optional and isinstance(tree, Lists) and tree.items.valid is None:
        return None
    for position, row in enumerate(columns.rows(column)):
        if is_boxed(row) and not (is_optional and is_null(row)):
            found = "is null" if is_null(row) else "has a null"
            return BadRow(position, f"it {found}, which an integer or a bool cannot be")
    return None
