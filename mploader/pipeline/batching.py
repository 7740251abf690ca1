"""The operators that make batches."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mploader import checks
from mploader.pipeline import arguments, projection
from mploader.pipeline.arguments import PadInfo
from mploader.pipeline.base import Operators, Result
from mploader.pipeline.operator import operator
from mploader.pipeline.steps import Trait
from mploader.plan import buckets, build, by_reference, grouping, null_integers, stages
from mploader.plan.base import Context, Rows, Stage
from mploader.plan.collation import Collate, PerBatchMap
from mploader.plan.grouping import BatchInfo

BatchSize = int | Callable[[BatchInfo], int]


class Batching(Operators[Result]):
    """The operators that make batches."""

    @operator("Batch", Trait.MOVES_ROWS_ONLY)
    def batch(
        self,
        batch_size: BatchSize,
        drop_remainder: bool = False,
        num_parallel_workers: int | None = None,
        *,
        per_batch_map: Callable[..., object] | None = None,
        input_columns: checks.Names | None = None,
        output_columns: checks.Names | None = None,
        column_order: checks.Names | None = None,
        pad_info: PadInfo | None = None,
        python_multiprocessing: bool = True,
        max_rowsize: int | Sequence[int] | None = None,
    ) -> Result:
        """Stack consecutive rows into batches, which gives each column a new first axis.

        Args:
            batch_size: The rows in a batch, or a function that gives that for a ``BatchInfo``.
            drop_remainder: Whether a last, short batch is left out.
            num_parallel_workers: The pipeline's workers, or 0 to run in this process. The largest
                number in a pipeline wins, and by default ``config`` decides.
            per_batch_map: A function that gets a list of rows for each of ``input_columns``, and
                then a ``BatchInfo``. It returns a list for each of ``output_columns``.
            input_columns: The columns that ``per_batch_map`` gets. By default it gets all.
            output_columns: The names of its results. By default they are named as its inputs were.
            column_order: The columns to keep afterwards, in this order. By default all are kept.
            pad_info: ``{name: (shape, value)}`` for each column to pad or cut. None for a shape, or
                in one, is the largest in the batch. An empty dict pads every column with zeros.
            python_multiprocessing: False runs your code in this process, and not in the workers.
            max_rowsize: Not needed, since shared memory is sized to fit. A size gives a warning.

        Raises:
            ValueError: If columns are named without ``per_batch_map``. In the loop, if the rows of
                a batch differ in shape and are not padded.

        Example:
            >>> rows = ml.NumpySlicesDataset({"n": range(5)}, shuffle=False)
            >>> [n.tolist() for (n,) in rows.batch(2)]
            [[0, 1], [2, 3], [4]]
        """
        size = batch_size if callable(batch_size) else checks.integer("batch_size", batch_size, 1)
        drop_remainder = checks.flag("drop_remainder", drop_remainder)
        in_workers = checks.flag("python_multiprocessing", python_multiprocessing)
        arguments.unneeded_row_limit(max_rowsize)
        names = inputs = outputs = self._columns
        if per_batch_map is not None:
            checks.function("per_batch_map", per_batch_map)
            inputs = checks.columns("input_columns", input_columns or names, names)
            outputs = checks.names("output_columns", output_columns or inputs)
            names = arguments.mapped_columns(names, inputs, outputs)
        elif input_columns or output_columns:
            raise ValueError(
                "input_columns and output_columns are for per_batch_map, which is None"
            )
        kept = checks.columns("column_order", column_order or names, names)
        unstacked = {*self._columns} - {*kept} | {*(inputs if per_batch_map else ())}
        declared = projection.declared_types(self, unstacked)
        collate = Collate("batch", arguments.paddings(pad_info, names), declared)
        rows = 1 if callable(size) else size

        def plan(context: Context) -> Rows:
            child = self._plan(context.but(batch_rows=rows))
            child = null_integers.refused(context, child, collate)
            repeats = () if context.first_rules else context.later_repeats
            sizes = grouping.told_loops_epoch(size, repeats) if callable(size) else size
            numbered = per_batch_map is not None
            batches = build.groups(context.deciding_rows(), child, sizes, drop_remainder, numbered)
            batches = by_reference.gathered_by_workers(batches)
            if per_batch_map is not None:
                if repeats:
                    batches = build.stage(context, batches, grouping.LoopsEpoch(repeats))
                steps = [PerBatchMap(per_batch_map, collate, outputs)]
                given = [*inputs, grouping.INFO]
                mapped = stages.Map(context, steps, given, outputs, kept, "batch")
                batches = build.stage(context, batches, mapped, in_workers)
            elif kept != names:
                batches = build.stage(context, batches, stages.Select({n: n for n in kept}))
            return build.stage(context, batches, collate)

        dataset = self._derive(kept, plan, num_parallel_workers)
        dataset._batch_size = -1 if callable(size) else size
        return dataset

    @operator("PaddedBatch")
    def padded_batch(
        self,
        batch_size: BatchSize,
        drop_remainder: bool = False,
        num_parallel_workers: int | None = None,
        pad_info: PadInfo | None = None,
        *,
        pad_side: str | None = None,
        pad_to_multiple_of: int | None = None,
    ) -> Result:
        """Pad or cut rows to one shape, and stack them into batches.

        Args:
            batch_size: The rows in a batch, or a function that gives that for a ``BatchInfo``.
            drop_remainder: Whether a last, short batch is left out.
            num_parallel_workers: The pipeline's workers, or 0 to run in this process. The largest
                number in a pipeline wins, and by default ``config`` decides.
            pad_info: ``{name: (shape, value)}`` for each column to pad or cut. None for a shape, or
                in one, is the largest in the batch. Without it, or with an empty dict, every column
                is padded that way with zeros.
            pad_side: "left" puts the padding of a row's first axis before its values, as text
                generation needs. By default it comes after them.
            pad_to_multiple_of: Rounds the length of each padded column's first axis up to a
                multiple of this, unless ``pad_info`` gives that length.

        Example:
            >>> rows = ml.GeneratorDataset(lambda: (np.arange(1, n) for n in (2, 4)), "ids")
            >>> [ids.tolist() for (ids,) in rows.padded_batch(2)]
            [[[1, 0, 0], [1, 2, 3]]]
            >>> [ids.tolist() for (ids,) in rows.padded_batch(2, pad_info={"ids": ([2], -1)})]
            [[[1, -1], [1, 2]]]
            >>> prompts = rows.padded_batch(2, pad_side="left", pad_to_multiple_of=4)
            >>> [ids.tolist() for (ids,) in prompts]
            [[[0, 0, 0, 1], [0, 1, 2, 3]]]
        """
        paddings = arguments.paddings(pad_info or {}, self._columns, pad_side, pad_to_multiple_of)
        return self.batch(batch_size, drop_remainder, num_parallel_workers, pad_info=paddings)

    @operator("BucketBatchByLength", Trait.COUNT_VARIES)
    def bucket_batch_by_length(
        self,
        column_names: checks.Names,
        bucket_boundaries: Sequence[int],
        bucket_batch_sizes: Sequence[int],
        element_length_function: Callable[..., int] | None = None,
        pad_info: PadInfo | None = None,
        pad_to_bucket_boundary: bool = False,
        drop_remainder: bool = False,
    ) -> Result:
        """Make padded batches of rows of similar length. The rows left over come last.

        Args:
            column_names: The column whose first axis is a row's length, or the columns that
                ``element_length_function`` gets.
            bucket_boundaries: Rising numbers b0, b1, ... bn, which make buckets of the lengths in
                [0, b0), [b0, b1), ... and [bn, infinity).
            bucket_batch_sizes: The batch size of each bucket, so one more than the boundaries.
            element_length_function: A function that gives a row's length from those columns.
            pad_info: ``{name: (shape, value)}`` for each column to pad or cut. None for a shape, or
                in one, is the largest in the batch. By default every column is padded that way with
                zeros.
            pad_to_bucket_boundary: Whether each None in a shape of ``pad_info`` is instead one less
                than the bucket's upper boundary. A row for the last bucket is then an error.
            drop_remainder: Whether each bucket's last, short batch is left out.

        Raises:
            ValueError: If the boundaries do not rise, the sizes do not match them, or several
                columns are named without a function.

        Example:
            >>> rows = ml.GeneratorDataset(lambda: (np.ones(n) for n in (1, 8, 2, 9)), "ids")
            >>> [ids.shape for (ids,) in rows.bucket_batch_by_length("ids", [5], [2, 2])]
            [(2, 2), (2, 9)]
        """
        inputs = checks.columns("column_names", column_names, self._columns)
        boundaries, sizes = arguments.buckets(bucket_boundaries, bucket_batch_sizes)
        length_of = element_length_function
        if length_of is not None:
            checks.function("element_length_function", length_of)
        elif len(inputs) > 1:
            raise ValueError(f"give element_length_function to make one length of {list(inputs)}")
        to_boundary = checks.flag("pad_to_bucket_boundary", pad_to_bucket_boundary)
        drop_remainder = checks.flag("drop_remainder", drop_remainder)
        label, paddings = (
            "bucket_batch_by_length",
            arguments.paddings(pad_info or {}, self._columns),
        )
        collate = Collate(label, paddings, projection.declared_types(self))

        def plan(context: Context) -> Rows:
            context = context.deciding_rows()
            child = null_integers.refused(context, self._plan(context.but(batch_rows=1)), collate)
            measure: Stage = buckets.Lengths(inputs[0])
            if length_of is not None:
                measure = stages.Measure(context, label, length_of, int, inputs, buckets.LENGTH)
            child = build.stage(context, child, measure)
            groups = buckets.Buckets(child, boundaries, sizes, to_boundary, drop_remainder)
            return build.stage(context, by_reference.gathered_by_workers(groups), collate)

        dataset = self._derive(self._columns, plan)
        dataset._batch_size = -1
        return dataset
