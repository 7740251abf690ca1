"""The operator that batches lists without padding them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TypeGuard

import numpy as np

from mploader import checks
from mploader.columns import columns
from mploader.columns.block import Block, blame
from mploader.columns.casts import BadRow
from mploader.columns.columns import Column, Ragged
from mploader.columns.dicts import Fields
from mploader.columns.layout import Lists, Numbers
from mploader.columns.nested import Nested
from mploader.columns.plain import is_null
from mploader.columns.runs import copy_runs
from mploader.columns.strings import Strings
from mploader.columns.values import common_dtype, is_untyped
from mploader.pipeline import projection
from mploader.pipeline.base import Operators, Result
from mploader.pipeline.operator import operator
from mploader.plan import build, null_integers
from mploader.plan.base import Context, Rows, Stage
from mploader.plan.collation import Collate
from mploader.plan.grouping import Groups
from mploader.workers.transport import slots

_NAME = "jagged_batch"


class JaggedBatching(Operators[Result]):
    @operator("JaggedBatch")
    def jagged_batch(
        self,
        batch_size: int,
        columns: checks.Names | None = None,
        drop_remainder: bool = False,
        *,
        output_column: str | None = None,
    ) -> Result:
        """Make batches in which each list column is a dict of ``values`` and ``lengths``.

        ``values`` has the batch's lists end to end, and ``lengths``, which is int32, has the items
        in each. Nothing is padded, and a null list is empty. Other columns are stacked.

        Args:
            batch_size: The rows in a batch.
            columns: The list columns. A single value in one counts as a list of one. By default
                they are a file's lists of numbers, and any other column in a batch where it has a
                vector. Name them if a batch of your own rows may have only nulls, to have a dense
                vector stacked, or if their items are arrays of one shape, such as boxes or masks.
            drop_remainder: Whether a last, short batch is left out.
            output_column: A column to take the place of ``columns``, with the ``values`` and the
                ``lengths`` of one after another, as torchrec's ``KeyedJaggedTensor`` takes them.

        Raises:
            ValueError: If ``output_column`` is given without ``columns``. In the loop, if a row
                is not a list of numbers.

        Example:
            >>> rows = ml.GeneratorDataset(lambda: map(np.array, ([7, 8], [], [9])), "clicks")
            >>> [clicks for (clicks,) in rows.jagged_batch(3)]
            [{'values': array([7, 8, 9]), 'lengths': array([2, 0, 1], dtype=int32)}]
        """
        size = checks.integer("batch_size", batch_size, 1)
        drop_remainder = checks.flag("drop_remainder", drop_remainder)
        lists = None if columns is None else checks.columns("columns", columns, self._columns)
        names = self._columns
        if output_column is not None:
            if lists is None:
                raise ValueError("output_column joins the lists in columns, so give those too")
            names = checks.names(
                "the result", [*(n for n in names if n not in lists), output_column]
            )

        collate = Collate(_NAME, {}, projection.declared_types(self))

        def plan(context: Context) -> Rows:
            rows = self._plan(context.but(batch_rows=size))
            rows = null_integers.refused(context, rows, collate, lists or self._columns)
            groups = build.groups(context, rows, size, drop_remainder, False)
            return build.stage(context, groups, _Jagged(lists, output_column, collate))

        dataset = self._derive(names, plan)
        dataset._batch_size = size
        return dataset


class _Jagged(Stage):
    stacks = trivial = True

    def __init__(self, names: Sequence[str] | None, output: str | None, collate: Collate) -> None:
        self.names, self.output, self.collate = names, output, collate

    def __call__(self, block: Block) -> Block:
        others, lists, declared = dict(block.columns), {}, self.collate.declared
        for name in self.names or block.columns:
            groups = others[name]
            assert isinstance(groups, Groups)
            members = columns.materialize(groups.members)
            is_known = name in declared.lists or (name in declared.uneven and not self.names)
            if len(block) > 1 and not is_known and _rows_differ(members):
                # A batch's form and dtype must follow from its own rows, whatever its block.
                return Block.concat([self(block.take(slice(n, n + 1))) for n in range(len(block))])
            if self.names or (name in declared.lists if is_known else _are_lists(members)):
                del others[name]
                try:
                    lists[name] = _vectors(name, members, declared.lists.get(name))
                except BadRow as bad:
                    error = ValueError(f"{_NAME} cannot use a row: {bad}")
                    blame(error, _NAME, groups.origins[bad.position])
                    raise error from None
            else:
                others[name] = groups.of(members)
        assert isinstance(groups, Groups)
        batches = self.collate(Block(others, block.tags)).columns
        if self.output is not None:
            for name in (name for name, rows in lists.items() if rows.shapes.shape[1] > 1):
                raise ValueError(f"output_column joins lists of numbers, but {name!r} has arrays")
            batches[self.output] = _keyed([*lists.values()], groups.sizes)
        else:
            batches |= {name: _joined(name, rows, groups) for name, rows in lists.items()}
        return Block(batches, block.tags)


def _rows_differ(members: Column) -> bool:
    """Whether only some rows hold numbers, or they differ in dtype or rank. ``[]`` has no dtype."""
    if isinstance(members, Ragged):
        return members.dtype == np.float64 and not members.shapes.all()
    if not isinstance(members, list | Nested):
        return False
    rows = columns.rows(members)
    return len({_holds_numbers(r) and (r.dtype, r.ndim, is_untyped(r)) for r in rows}) > 1


def _holds_numbers(row: object) -> TypeGuard[np.ndarray]:
    return isinstance(row, np.ndarray) and row.dtype.kind in "biufc"


def _are_lists(members: Column) -> bool:
    if isinstance(members, Ragged):
        return members.shapes.shape[1] == 1 and members.dtype.kind in "biufc"
    if isinstance(members, np.ndarray):
        return members.ndim == 2 and members.dtype.kind in "biufc"
    if isinstance(members, Strings | Fields):
        return False
    return any(_holds_numbers(row) and row.ndim == 1 for row in columns.rows(members))


def _vectors(name: str, members: Column, declared: np.dtype | None) -> Ragged:
    """The rows as lists. If all are empty, they have the ``declared`` dtype, or else int64."""
    default = np.dtype(np.int64) if declared is None else declared
    if isinstance(members, np.ndarray) and members.dtype.kind != "O":
        members = Ragged.of_array(members[:, None] if members.ndim == 1 else members)
    if isinstance(members, Nested) and declared is not None and (stored := _stored_lists(members)):
        return stored
    if not isinstance(members, Ragged):
        rows = [
            np.zeros(0) if is_null(row) else np.atleast_1d(row) for row in columns.rows(members)
        ]
        for position, row in enumerate(rows):
            _check(name, position, row.dtype)
        typed = [row for row in rows if not is_untyped(row)]
        rank = typed[0].ndim if typed else 1
        rows = [
            row.reshape((0,) * rank) if is_untyped(row) and not row.size else row for row in rows
        ]
        for position in (n for n, row in enumerate(rows) if row.ndim != rank):
            raise BadRow(position, f"{name!r} has {rows[position].ndim} axes, and before it {rank}")
        dtype = common_dtype(typed) if typed else default
        values = slots.empty((sum(row.size for row in rows),), dtype)
        np.concatenate(rows, axis=None, out=values, casting="unsafe")
        return Ragged(values, np.array([row.shape for row in rows]))
    _check(name, 0, members.dtype)
    return Ragged(np.zeros(0, default), members.shapes) if is_untyped(members.values) else members


def _stored_lists(members: Nested) -> Ragged | None:
    """Lists of numbers, of which only whole lists are null. Those keep their dtype."""
    tree = members.tree
    if isinstance(tree, Lists) and isinstance(tree.items, Numbers) and tree.items.valid is None:
        return Ragged(tree.items.values, tree.lengths[:, None])
    return None


def _check(name: str, position: int, dtype: np.dtype) -> None:
    if dtype.kind not in "biufc":
        advice = " Hash or look up text first." if dtype.kind in "UTS" else ""
        raise BadRow(position, f"{name!r} is not a list of numbers.{advice}")


def _joined(name: str, rows: Ragged, groups: Groups) -> Fields:
    """Each batch's lists end to end. Their items may be arrays, of one shape in a batch."""
    batches = _keyed([rows], groups.sizes)
    if rows.shapes.shape[1] == 1:
        return batches
    shapes = []
    for start, stop in itertools.pairwise(columns.bounds_of(groups.sizes).tolist()):
        own = rows.shapes[start:stop]
        item = own[np.argmax(own[:, 0] > 0) if own[:, 0].any() else own.sum(axis=1).argmax(), 1:]
        for other in np.flatnonzero((own[:, 0] > 0) & (own[:, 1:] != item).any(axis=1)):
            error = ValueError(
                f"{_NAME} cannot join items of the shapes {tuple(item.tolist())} and "
                f"{tuple(own[other, 1:].tolist())} in {name!r}. Use padded_batch()."
            )
            blame(error, _NAME, groups.origins[start + other])
            raise error
        shapes.append([own[:, 0].sum(), *item])
    return Fields({**batches.parts, "values": Ragged(rows.values, np.array(shapes))})


def _keyed(lists: Sequence[Ragged], sizes: np.ndarray) -> Fields:
    """Return, for each batch of ``sizes`` rows, its part of each of ``lists`` in turn."""
    rows = columns.bounds_of(sizes)
    lengths = np.stack([each.shapes[:, 0] for each in lists]).astype(np.int32)
    starts = np.stack([each.bounds()[rows] for each in lists], axis=1)
    counts = np.diff(starts, axis=0)
    values = lists[0].values
    if len(lists) > 1:
        dtype = common_dtype([each.values for each in lists])
        values = slots.empty((int(counts.sum()),), dtype)
        places = columns.bounds_of(counts.ravel())[:-1].reshape(counts.shape)
        for n, each in enumerate(lists):
            given = each.values.astype(dtype, copy=False)
            copy_runs(given, starts[:-1, n], values, places[:, n], counts[:, n])
    in_turn = np.concatenate([lengths[:, a:b] for a, b in itertools.pairwise(rows)], axis=None)
    return Fields(
        {
            "values": Ragged(values, counts.sum(axis=1, keepdims=True)),
            "lengths": Ragged(in_turn, sizes[:, None] * len(lists)),
        }
    )
