"""The operator that fills batches up to a budget, with rows of similar size."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from mploader import checks
from mploader.columns import columns
from mploader.columns.block import ROW_BITS, ROW_MASK, Block, blame
from mploader.columns.columns import Column
from mploader.columns.plain import is_null
from mploader.pipeline import arguments, projection
from mploader.pipeline.arguments import PadInfo
from mploader.pipeline.base import Operators, Result
from mploader.pipeline.operator import operator
from mploader.pipeline.steps import Trait
from mploader.plan import build, null_integers, stages
from mploader.plan.base import STAND_IN, Context, Node, Rows, Stage
from mploader.plan.collation import Collate
from mploader.plan.grouping import FetchGroups, grouped
from mploader.plan.metadata import SIZE, Positioned, lengths_of, only_columns
from mploader.plan.regrouping import ROW, FetchPlanned, Layout, Planner, Regrouping
from mploader.plan.source import Read
from mploader.plan.streams import Parallel

Measure = str | Callable[..., object] | ArrayLike
_NAME, _BUCKET = "batch_by_size", "\0bucket"


class SizeBatching(Operators[Result]):
    @operator("BatchBySize", Trait.COUNT_VARIES)
    def batch_by_size(
        self,
        max_size: float,
        size: Measure | None = None,
        *,
        bucket: Measure | None = None,
        input_columns: checks.Names | None = None,
        max_rows: int | None = None,
        buffer_size: int = 2000,
        too_large: str = "error",
        pad_info: PadInfo | None = None,
        pad_side: str | None = None,
        pad_to_multiple_of: int | None = None,
    ) -> Result:
        """Make padded batches of rows of similar size, each as large as a budget allows.

        A batch costs its number of rows times the size of its largest, so padding is counted. If
        the sizes are an array or a column of the source, the batches are planned from those alone.
        Then ``len`` runs no ``map``, and after ``shard`` each rank computes only its own rows.

        Args:
            max_size: The budget for a batch, in the unit of ``size``, such as tokens or seconds.
            size: A row's size. It is a column of numbers, a column of lists whose lengths count, a
                function of the row, or an array with a number for each row of the source. By
                default it is the first column.
            bucket: A value that all rows of a batch must share, such as an aspect ratio, a shape or
                a language. It is a column, a function of the row, or an array, as ``size`` is.
            input_columns: The columns that a function gets. By default it gets all.
            max_rows: The most rows in a batch.
            buffer_size: The rows that are sorted at a time. More give less padding, and fewer give
                batches that differ more between epochs.
            too_large: A row over the budget is an "error", is a batch "alone", or is "skipped".
            pad_info: ``{name: (shape, value)}`` for each column to pad, as ``padded_batch`` takes
                it. By default every column is padded with zeros.
            pad_side: "left" puts the padding of a row's first axis before its values.
            pad_to_multiple_of: Rounds the length of a row's first axis up to a multiple of this.
                Sizes are rounded up alike, so give them as lengths.

        Raises:
            ValueError: If an array does not have a number for each row. In the loop, if a size is
                negative or over the budget.

        Example:
            >>> rows = ml.GeneratorDataset(lambda: (np.ones(n) for n in (2, 6, 3, 5, 2)), "ids")
            >>> [ids.shape for (ids,) in rows.batch_by_size(12)]
            [(2, 6), (3, 3)]
        """
        paddings = arguments.paddings(pad_info or {}, self._columns, pad_side, pad_to_multiple_of)
        planner = SimilarSizes(
            checks.number("max_size", max_size, 0),
            checks.optional_integer("max_rows", max_rows, 1),
            checks.integer("buffer_size", buffer_size, 1),
            checks.choice("too_large", too_large, ("error", "alone", "skipped")),
            pad_to_multiple_of,
        )
        measures = {SIZE: self._measure("size", self._columns[0] if size is None else size)}
        if bucket is not None:
            measures[_BUCKET] = self._measure("bucket", bucket)
        has_function = any(map(callable, measures.values()))
        if input_columns and not has_function:
            raise ValueError("input_columns is for a function, and neither size nor bucket is one")
        inputs = checks.columns("input_columns", input_columns or self._columns, self._columns)
        named = [given for given in measures.values() if isinstance(given, str)]
        needed = {name: name for name in [*named, *(inputs if has_function else ())]}

        collate = Collate(_NAME, paddings, projection.declared_types(self))

        def plan(context: Context) -> Rows:
            context = context.deciding_rows()
            rows = self._plan(context.but(batch_rows=1))
            few = None
            if not (has_function and len(inputs) == len(self._columns)):
                needs_values = has_function or isinstance(bucket, str)
                few = only_columns(rows, needed, as_lengths=not needs_values)
                few = few or only_columns(rows, needed)
            rows = null_integers.refused(context, rows, collate)
            measured = few or rows
            for name, given in measures.items():
                stage = _measuring(context, name, given, inputs, rows)
                measured = build.stage(context, measured, stage)
            batches: Rows
            if few and isinstance(rows, Node) and isinstance(measured, Node):
                measured = build.stage(context, measured, stages.Select({n: n for n in measures}))
                assert isinstance(measured, Node)
                plans = Regrouping(Positioned(measured), planner, gives_plans=True)
                batches = Parallel(plans, [_FetchBatches(rows, planner)])
            else:
                batches = Regrouping(measured, planner)
            return build.stage(context, batches, collate)

        dataset = self._derive(self._columns, plan)
        dataset._batch_size = -1
        return dataset

    def _measure(self, name: str, given: Measure) -> str | Callable[..., object] | np.ndarray:
        if isinstance(given, str):
            return checks.columns(name, given, self._columns)[0]
        if callable(given):
            return given
        array = np.asarray(given)
        if name == "bucket" and array.ndim and array.dtype.kind != "O":
            array = np.unique(array, return_inverse=True, axis=0)[1].ravel()
        if array.ndim != 1 or array.dtype.kind not in "biuf":
            raise TypeError(
                f"{name} must be a column, a function or a vector of numbers, not {given!r:.100}"
            )
        if (lengths := self._source_lengths()) and sum(lengths) != len(array):
            raise ValueError(
                f"{name} has {len(array):,} numbers, but the source has {sum(lengths):,} rows. "
                "Give one for each, in the order of shuffle=False."
            )
        return array.astype(np.float64)


def _measuring(
    context: Context,
    name: str,
    given: str | Callable[..., object] | np.ndarray,
    inputs: Sequence[str],
    rows: Rows,
) -> Stage:
    if isinstance(given, str):
        return _Buckets(given) if name == _BUCKET else _FromColumn(name, given)
    if isinstance(given, np.ndarray):
        return _FromArray(name, given, [plan for plan in rows.walk() if isinstance(plan, Read)])
    scalar = _bucket_number if name == _BUCKET else float
    return stages.Measure(context, _NAME, given, scalar, inputs, name)


def _bucket_number(value: object) -> int:
    """A number that equal values share, in every process."""
    digest = hashlib.blake2b(repr(_comparable(value)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


def _comparable(value: object) -> object:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return [*map(_comparable, value)]
    return int(value) if isinstance(value, int | float) and value % 1 == 0 else value


class _Buckets(Stage):
    """Adds ``_BUCKET``, for the values in ``column``."""

    trivial = True

    def __init__(self, column: str) -> None:
        self.column = column

    def __call__(self, block: Block) -> Block:
        column = columns.materialize(block.columns[self.column])
        if isinstance(column, np.ndarray) and column.ndim == 1 and column.dtype.kind in "biuf":
            distinct, places = np.unique(column, return_inverse=True)
            numbers = np.array([*map(_bucket_number, distinct)], np.int64)[places]
        else:
            numbers = np.array([*map(_bucket_number, columns.rows(column))], np.int64)
        return Block(block.columns | {_BUCKET: numbers}, block.tags)


class _FromColumn(Stage):
    """Adds the column ``name``: the number in ``column``, or the length of its list."""

    trivial = True

    def __init__(self, name: str, column: str) -> None:
        self.name, self.column = name, column

    def __call__(self, block: Block) -> Block:
        column = block.columns[self.column]
        if ((numbers := lengths_of(column)) < 0).any():
            column = columns.materialize(column)
            if isinstance(column, np.ndarray):
                numbers = column
            else:
                numbers = np.array([0 if is_null(row) else row for row in columns.rows(column)])
            if numbers.dtype.kind not in "biuf":
                raise TypeError(
                    f"{_NAME} needs numbers or lists, but {self.column!r} holds {numbers.dtype}. "
                    "Name another column, or give a function."
                )
        return Block(block.columns | {self.name: numbers.astype(np.float64)}, block.tags)


class _FromArray(Stage):
    """Adds the column ``name``, from ``numbers`` for the rows of ``reads``, one after another."""

    trivial = True

    def __init__(self, name: str, numbers: np.ndarray, reads: Sequence[Read]) -> None:
        self.name, self.numbers = name, numbers
        lengths = {read.first_origin >> ROW_BITS: read.length for read in reads}
        self.sources = np.array(sorted(lengths), np.int64)
        self.starts = columns.bounds_of(np.array([lengths[n] for n in sorted(lengths)], np.int64))

    def __call__(self, block: Block) -> Block:
        origins = block.origins % STAND_IN
        rows = self.starts[self.sources.searchsorted(origins >> ROW_BITS)] + (origins & ROW_MASK)
        if rows.max() >= len(self.numbers):
            raise ValueError(f"{_NAME} was given {len(self.numbers):,} numbers for more rows")
        return Block(block.columns | {self.name: self.numbers[rows]}, block.tags)


class SimilarSizes(Planner):
    """Sorts a window's rows, and fills each batch from the largest that is left."""

    def __init__(
        self, budget: float, max_rows: int | None, window: int, too_large: str, multiple: int | None
    ) -> None:
        self.budget, self.too_large, self.multiple = budget, too_large, multiple
        self.window, self.max_rows = window, min(max_rows or window, window)

    def extents(self, rows: Block) -> np.ndarray:
        return np.ones(len(rows), np.int64)

    def _sizes(self, rows: Block) -> np.ndarray:
        sizes = np.asarray(rows.columns[SIZE], np.float64)
        return np.ceil(sizes / self.multiple) * self.multiple if self.multiple else sizes

    def fitted(self, rows: Block, pieces: np.ndarray) -> np.ndarray:
        sizes = self._sizes(rows)
        is_large, is_wrong = sizes > self.budget, ~(sizes >= 0)
        if (refused := is_wrong | (is_large & (self.too_large == "error"))).any():
            row = refused.argmax()
            error = ValueError(
                f"a row's size must be a number that is not negative, but it is {sizes[row]:g}"
                if is_wrong[row]
                else f"a row's size is {sizes[row]:g}, which is over max_size={self.budget:g}. "
                "Give too_large='alone' or 'skipped', or a larger budget."
            )
            blame(error, _NAME, rows.origins[row])
            raise error
        return pieces[~is_large[pieces[:, ROW]]] if self.too_large == "skipped" else pieces

    def _capacity(self, size: float) -> int:
        return self.max_rows if size * self.max_rows <= self.budget else int(self.budget / size)

    def arrange(
        self, rows: Block, pieces: np.ndarray, carried: int, is_last: bool
    ) -> tuple[Layout, np.ndarray]:
        sizes = self._sizes(rows)[pieces[:, ROW]]
        buckets = np.asarray(rows.columns.get(_BUCKET, np.zeros(len(rows))))[pieces[:, ROW]]
        order = np.lexsort([-sizes, buckets])
        batches, left = list[np.ndarray](), [order[:0]]
        for members in np.split(order, np.flatnonzero(np.diff(buckets[order])) + 1):
            while len(members):
                count = max(self._capacity(float(sizes[members[0]])), 1)
                batch, members = members[:count], members[count:]
                # A short batch waits for more rows, but no row waits twice.
                waits = len(batch) < count and not is_last and batch.min() >= carried
                (left if waits else batches).append(batch)
        batches.sort(key=lambda batch: batch[0])  # each comes where its largest row did
        chosen = np.concatenate([order[:0], *batches])
        counts = np.array([len(batch) for batch in batches], np.int64)
        return Layout(pieces[chosen], counts), pieces[np.sort(np.concatenate(left))]

    def build(self, rows: Block, layout: Layout) -> dict[str, Column]:
        own = {name: c for name, c in rows.columns.items() if name not in (SIZE, _BUCKET)}
        members, chosen = Block(own, rows.tags), layout.pieces[:, ROW]
        if not np.array_equal(chosen, np.arange(len(rows))):
            members = members.take(chosen)
        return grouped(members, layout.counts).columns


class _FetchBatches(FetchPlanned, FetchGroups):
    """As a ``FetchGroups``, it loses one row to a bad sample, and not the whole batch."""
