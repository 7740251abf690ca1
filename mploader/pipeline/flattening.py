"""The operator that makes batches of records which each pack several rows."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from numpy.typing import DTypeLike

from mploader import checks
from mploader.columns import columns
from mploader.columns.block import Block, blame
from mploader.columns.casts import BadRow, cast, flat
from mploader.columns.columns import Column, Ragged
from mploader.columns.undecoded import Undecoded
from mploader.pipeline.base import Operators, Result
from mploader.pipeline.operator import operator
from mploader.plan import build, stages
from mploader.plan.base import Context, Rows, Stage
from mploader.plan.grouping import Groups


class Flattening(Operators[Result]):
    """The ``flatten`` operator."""

    @operator("Flatten")
    def flatten(
        self,
        batch_size: int,
        widths: Mapping[str, int],
        line_per_sample: int = 1,
        dtypes: Mapping[str, DTypeLike] | None = None,
        drop_remainder: bool = False,
    ) -> Result:
        """Make batches of shape ``(batch_size, width)`` from records that each pack several rows.

        Right after a record source, decoding, casting and layout are one pass.

        Args:
            batch_size: The rows in a batch, which is a multiple of ``line_per_sample``.
            widths: The columns to keep, with the number of values in one row of each.
            line_per_sample: The rows in each record.
            dtypes: The dtype to cast to, by column name. A value that does not fit is an error.
            drop_remainder: Whether a last, short batch is left out.

        Raises:
            ValueError: If ``batch_size`` is not a multiple of ``line_per_sample``. In the loop, if
                a record has another number of values.

        Example:
            >>> records = ml.NumpySlicesDataset({"ids": np.arange(8).reshape(2, 4)}, shuffle=False)
            >>> [ids.tolist() for (ids,) in records.flatten(4, {"ids": 2}, line_per_sample=2)]
            [[[0, 1], [2, 3], [4, 5], [6, 7]]]
        """
        lines = checks.integer("line_per_sample", line_per_sample, 1)
        records, extra = divmod(checks.integer("batch_size", batch_size, 1), lines)
        if extra:
            raise ValueError(
                f"batch_size ({batch_size}) must be a multiple of line_per_sample ({lines})"
            )
        if not isinstance(widths, Mapping) or not isinstance(dtypes or {}, Mapping):
            raise TypeError("widths and dtypes must be dicts keyed by column name")
        names = checks.columns("widths", list(widths), self._columns)
        sizes = {name: checks.integer(f"the width of {name!r}", widths[name], 1) for name in names}
        casts = {}
        for name, given in (dtypes or {}).items():
            casts[name] = checks.dtype(f"the dtype of {name!r}", given)
            checks.columns("dtypes", name, names)
            checks.choice(f"the kind of {casts[name]}", casts[name].kind, "biuf")
        drop_remainder = checks.flag("drop_remainder", drop_remainder)

        def plan(context: Context) -> Rows:
            rows = self._plan(context.but(batch_rows=records))
            rows = build.stage(context, rows, stages.Select({name: name for name in names}))
            rows = build.stage(context, rows, _Unpack(sizes, lines, casts))
            rows = build.groups(context, rows, records, drop_remainder, False)
            return build.stage(context, rows, _Join())

        dataset = self._derive(names, plan)
        dataset._batch_size = int(batch_size)
        return dataset


class _Unpack(Stage):
    """Gives each record the shape ``(lines, width)``."""

    trivial = True

    def __init__(
        self, widths: Mapping[str, int], lines: int, dtypes: Mapping[str, np.dtype]
    ) -> None:
        self.widths, self.lines, self.dtypes = widths, lines, dtypes

    def __call__(self, block: Block) -> Block:
        for name, dtype in self.dtypes.items():
            if isinstance(column := block.columns[name], Undecoded):
                column.retype(dtype)
        try:
            unpacked = {name: self._column(name, block.columns[name]) for name in self.widths}
        except BadRow as bad:
            error = ValueError(f"flatten cannot use a record: {bad}")
            blame(error, "flatten", block.origins[bad.position])
            raise error from None
        return Block(unpacked, block.tags)

    def _column(self, name: str, column: Column) -> Column:
        column, width = columns.materialize(column), self.widths[name]
        if isinstance(column, np.ndarray):
            values, counts = column.reshape(-1), np.array([column[0].size])
        else:
            values, shapes = flat(name, column)
            counts = shapes.prod(axis=1)
        if (wrong := counts != self.lines * width).any():
            raise BadRow(
                wrong.argmax(),
                f"{name!r} has {counts[wrong.argmax()]:,} value(s), but line_per_sample="
                f"{self.lines} rows of {width} need {self.lines * width:,}",
            )
        if name in self.dtypes:
            values = cast(name, values, self.lines * width, self.dtypes[name])
        return values.reshape(-1, self.lines, width)


class _Join(Stage):
    """Makes each group of records one batch, without moving them."""

    trivial = True

    def __call__(self, block: Block) -> Block:
        batches: dict[str, Column] = {}
        for name, groups in block.columns.items():
            assert isinstance(groups, Groups)
            members, sizes = np.asarray(groups.members), groups.sizes
            _, lines, width = members.shape
            if (sizes == sizes[0]).all():
                batches[name] = members.reshape(len(sizes), -1, width)
            else:
                shapes = np.column_stack([sizes * lines, np.full(len(sizes), width)])
                batches[name] = Ragged(members.reshape(-1), shapes)
        return Block(batches, block.tags)
