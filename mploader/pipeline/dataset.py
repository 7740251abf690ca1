"""``Dataset`` and its operators. Each returns a new dataset and leaves the old one as it was."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import Any, cast

from mploader import checks, config
from mploader.columns.block import Block, blame
from mploader.columns.columns import each_row
from mploader.declared import name_of
from mploader.engine.session import Session
from mploader.pipeline import arguments, forms, projection, serialization
from mploader.pipeline.base import Pipeline
from mploader.pipeline.batching import Batching
from mploader.pipeline.caching import Caching, varies
from mploader.pipeline.flattening import Flattening
from mploader.pipeline.identity import identity
from mploader.pipeline.jagged import JaggedBatching
from mploader.pipeline.mixing import Mixing, Schedule
from mploader.pipeline.offload import check_closing_step
from mploader.pipeline.on_device import DeviceTransfer
from mploader.pipeline.operator import operator
from mploader.pipeline.packing import Packing
from mploader.pipeline.sampling import sampled
from mploader.pipeline.saving import Saving
from mploader.pipeline.sharding import Sharding
from mploader.pipeline.size_batching import SizeBatching
from mploader.pipeline.splitting import Splitting
from mploader.pipeline.state import Identity
from mploader.pipeline.steps import Trait
from mploader.pipeline.syncing import Syncing
from mploader.pipeline.unbatching import Unbatching
from mploader.pipeline.vocabularies import Vocabularies
from mploader.pipeline.zipping import Zipping
from mploader.plan import build, stages
from mploader.plan.base import Context, Rows, Stage
from mploader.plan.flat_map import FlatMapStream
from mploader.plan.row_cache.draw_check import call_watched
from mploader.randomness import draw_detection, draws
from mploader.randomness.seeding import PrivateRandomness
from mploader.samplers import DistributedSampler
from mploader.transforms.combinators import Operation, as_steps


class Dataset(
    Batching["Dataset"],
    Caching["Dataset"],
    Flattening["Dataset"],
    JaggedBatching["Dataset"],
    Mixing["Dataset"],
    Packing["Dataset"],
    Saving,
    Sharding["Dataset"],
    SizeBatching["Dataset"],
    DeviceTransfer,
    Splitting["Dataset"],
    Syncing["Dataset"],
    Unbatching["Dataset"],
    Vocabularies,
    Zipping["Dataset"],
):
    """A pipeline: rows of named columns, from a source and through operators.

    Start from a source such as ``NumpySlicesDataset`` or ``Cifar10Dataset``, and do not call this
    class yourself. Each operator returns a new dataset and leaves this one as it was. Nothing is
    read until you loop over it. Each loop is an epoch, and gives each row as a list of NumPy arrays
    that are yours to keep and to change.

    Args:
        columns: The names of the columns, as the operator that makes this dataset gives them.
        children: The datasets that the operator reads.
        build: The operator's function that compiles it to a plan.
        num_parallel_workers: The pipeline's workers, or 0 to run in this process. The largest
            number in a pipeline wins, and by default ``config`` decides.

    Example:
        >>> rows = ml.NumpySlicesDataset({"n": range(5)}, shuffle=False)
        >>> batches = rows.map(lambda n: n * 10).batch(2)
        >>> isinstance(batches, ml.Dataset), len(batches)
        (True, 3)
        >>> [n.tolist() for (n,) in batches]
        [[0, 10], [20, 30], [40]]
    """

    _mapped: forms.Mapped | None = None
    _use: projection.Use | None = None
    _shuffles = False
    _identified: tuple[object, Identity] | None = None

    def _derive(
        self, columns: Sequence[str], plan: Callable[[Context], Rows], workers: int | None = None
    ) -> Dataset:
        return Dataset(columns, [self], plan, workers)

    def _combine(
        self, columns: Sequence[str], parts: Sequence[Pipeline], plan: Callable[[Context], Rows]
    ) -> Dataset:
        return Dataset(columns, parts, plan)

    def _staged(
        self,
        columns: Sequence[str],
        stage: Callable[[Context], Stage],
        workers: int | None = None,
        in_workers: bool = True,
    ) -> Dataset:
        def plan(context: Context) -> Rows:
            return build.stage(context, self._plan(context), stage(context), in_workers)

        return self._derive(columns, plan, workers)

    def _identity(self) -> Identity:
        if self._identified is None or self._identified[0] != self._conditions():
            self._identified = self._conditions(), identity(self)
        return self._identified[1]

    def _plan(self, context: Context) -> Rows:
        sampler = self._sampler
        # The user has padded the rows to suit the ranks, so no row is repeated to do so.
        if isinstance(sampler, DistributedSampler) and sampler.offset < 0 and self._is_padded():
            sampler = copy.copy(sampler)
            sampler.offset = 0
        assert self._builder is not None
        builder = self._builder
        return projection.planned(self, context, lambda c: sampled(c, sampler, builder))

    def _steps_per_epoch(self) -> int:
        return self._known_length() or self.get_dataset_size()

    def _varies(self) -> bool:
        return varies(self)

    def _is_padded(self) -> bool:
        return self._step.name == "Concat" and self._has_step("PaddedDataset")

    def _is_shuffled(self) -> bool:
        return self._shuffles or super()._is_shuffled()

    @operator("Map", Trait.EACH_ROW)
    def map(
        self,
        operations: Operation | Sequence[Operation],
        input_columns: checks.Names | None = None,
        output_columns: checks.Names | None = None,
        num_parallel_workers: int | None = None,
        *,
        column_order: checks.Names | None = None,
        columns_order: checks.Names | None = None,
        offload: bool | None = None,
        python_multiprocessing: bool = True,
        max_rowsize: int | Sequence[int] | None = None,
    ) -> Dataset:
        """Pass some columns of each row through transforms and functions, in turn.

        As many outputs as inputs take the inputs' places. Otherwise the outputs come first.

        Args:
            operations: A transform or a function, or a list of them. A function gets one row's
                arrays, and returns a value or a tuple of them.
            input_columns: The columns that the first operation gets. By default it gets the first.
                ``vision.Joint`` names its own.
            output_columns: The names of the results. By default they are named as the inputs were.
                Several names choose among the keys of a dict that the function returns.
            num_parallel_workers: The pipeline's workers, or 0 to run in this process. The largest
                number in a pipeline wins, and by default ``config`` decides.
            column_order: The columns to keep afterwards, in this order. By default all are kept.
            columns_order: Another spelling of ``column_order``.
            offload: Whether ``to_device`` does its closing casts, scaling, layout, erasing and
                mixing on the device. By default it does where that lets images cross as bytes.
            python_multiprocessing: False runs your code in this process, and not in the workers.
            max_rowsize: Not needed, since shared memory is sized to fit. A size gives a warning.

        Raises:
            ValueError: If a column is unknown, or there is not one name for each result.

        Example:
            >>> rows = ml.NumpySlicesDataset({"n": [7, 9]}, shuffle=False)
            >>> parts = rows.map(lambda n: (n // 4, n % 4), "n", ["fours", "rest"])
            >>> [(int(fours), int(rest)) for fours, rest in parts]
            [(1, 3), (2, 1)]
        """
        steps = as_steps("operations", operations)
        steps, input_columns = forms.with_named_columns(self, steps, input_columns)
        if offload is not None and checks.flag("offload", offload):
            check_closing_step(steps)
        known = projection.columns_with(self, "input_columns", input_columns or self._columns[0])
        inputs = checks.columns("input_columns", input_columns or self._columns[0], known)
        outputs = checks.names("output_columns", output_columns or inputs)
        count: int | None = len(inputs)
        for step in steps:
            count = step.columns_after(count)
        if count not in (None, len(outputs)):
            raise ValueError(
                f"{steps[-1].label} gives {count} column(s), but output_columns is {list(outputs)}"
            )
        names = arguments.mapped_columns(known, inputs, outputs)
        kept = checks.columns("column_order", column_order or columns_order or names, names)
        arguments.unneeded_row_limit(max_rowsize)
        fitted = forms.mapped(self, steps, inputs, outputs, offload)

        def stage(context: Context) -> Stage:
            left = dict(context.on_device.steps).get(fitted.token, 0)
            wanted = projection.wanted(dataset, context)
            return stages.Map(context, fitted.steps, inputs, outputs, wanted, left=left)

        dataset = self._staged(
            kept,
            stage,
            num_parallel_workers,
            checks.flag("python_multiprocessing", python_multiprocessing),
        )
        dataset._mapped, dataset._use = fitted, projection.Use(inputs, outputs)
        return dataset

    @operator("Filter", Trait.ORDER_FREE | Trait.COUNT_VARIES)
    def filter(
        self,
        predicate: Callable[..., object],
        input_columns: checks.Names | None = None,
        num_parallel_workers: int | None = None,
    ) -> Dataset:
        """Keep the rows for which a function is true.

        The result is a stream: it is read in order, and ``len`` counts it by reading it.

        Args:
            predicate: A function that gets one row's arrays, and returns whether to keep the row.
            input_columns: The columns that it gets. By default it gets all.
            num_parallel_workers: The pipeline's workers, or 0 to run in this process. The largest
                number in a pipeline wins, and by default ``config`` decides.

        Example:
            >>> rows = ml.NumpySlicesDataset({"n": range(6)}, shuffle=False)
            >>> [int(n) for (n,) in rows.filter(lambda n: n % 2 == 0)]
            [0, 2, 4]
        """
        checks.function("predicate", predicate)
        known = projection.columns_with(self, "input_columns", input_columns or self._columns)
        inputs = checks.columns("input_columns", input_columns or self._columns, known)

        def plan(context: Context) -> Rows:
            context = context.deciding_rows()
            child = self._plan(context)
            return build.stage(context, child, stages.Filter(context, predicate, inputs))

        dataset = self._derive(self._columns, plan, num_parallel_workers)
        dataset._use = projection.Use(inputs, selects=False)
        return dataset

    @operator("Project", Trait.EACH_ROW | Trait.MOVES_ROWS_ONLY)
    def project(self, columns: checks.Names) -> Dataset:
        """Keep some of the columns, and drop the rest. A table's source then reads no others.

        Args:
            columns: The name of the column to keep, or a list of them in the order wanted.

        Raises:
            ValueError: If a name is not a column's.

        Example:
            >>> rows = ml.NumpySlicesDataset({"a": [1], "b": [2], "c": [3]})
            >>> rows.project(["c", "a"]).get_col_names()
            ['c', 'a']
        """
        kept = checks.columns("columns", columns, projection.columns_with(self, "columns", columns))
        return self._selected({name: name for name in kept})

    def _selected(self, sources: dict[str, str]) -> Dataset:
        """A dataset of the columns that ``sources`` gives the present name of."""

        def stage(context: Context) -> Stage:
            wanted = projection.wanted(dataset, context)
            return stages.Select({name: sources.get(name, name) for name in wanted})

        dataset = self._staged(tuple(sources), stage)
        dataset._use = projection.Use(renamed=sources)
        return dataset

    @operator("Rename", Trait.EACH_ROW)
    def rename(self, input_columns: checks.Names, output_columns: checks.Names) -> Dataset:
        """Give columns other names. They keep their places.

        Args:
            input_columns: The present name, or a list of them.
            output_columns: The new name for each.

        Raises:
            ValueError: If a column is unknown, the lists differ in length, or a name is taken.

        Example:
            >>> ml.NumpySlicesDataset({"x": [1], "y": [2]}).rename("x", "image").get_col_names()
            ['image', 'y']
        """
        old = checks.columns("input_columns", input_columns, self._columns)
        new = checks.names("output_columns", output_columns)
        if len(old) != len(new):
            raise ValueError(f"cannot rename {list(old)} to {list(new)}: give one name for each")
        names = arguments.mapped_columns(self._columns, old, new)
        sources = {name: self._columns[index] for index, name in enumerate(names)}
        return self._selected(sources)

    @operator("Shuffle", Trait.ORDER_FREE | Trait.MOVES_ROWS_ONLY)
    def shuffle(self, buffer_size: int) -> Dataset:
        """Give the rows a new random order in each epoch.

        Args:
            buffer_size: The rows that are held and mixed at a time, at least 2. It bounds the
                shuffle only where rows must be read in order, as from a generator or after a
                ``filter``. Otherwise the shuffle is complete.

        Example:
            >>> rows = ml.NumpySlicesDataset({"n": range(100)}, shuffle=False).shuffle(16)
            >>> first, second = [int(n) for (n,) in rows], [int(n) for (n,) in rows]
            >>> first == second, sorted(first) == sorted(second)
            (False, True)
        """
        size = checks.integer("buffer_size", buffer_size, 2)

        def plan(context: Context) -> Rows:
            number = context.shuffles.get(key, 0)
            return build.shuffle(context, self._plan(context), size, number)

        dataset = self._derive(self._columns, plan)
        dataset._shuffles, key = True, id(dataset)
        return dataset

    @operator("Repeat", Trait.MOVES_ROWS_ONLY)
    def repeat(self, count: int | None = None) -> Dataset:
        """Go through the rows several times in one loop, each with its own order and augmentations.

        Args:
            count: The number of passes. With None or -1 it never ends.

        Example:
            >>> rows = ml.NumpySlicesDataset({"n": range(3)}, shuffle=False)
            >>> [int(n) for (n,) in rows.repeat(2)]
            [0, 1, 2, 0, 1, 2]
        """
        passes = None if count in (None, -1) else checks.integer("count", count, 1)

        def plan(context: Context) -> Rows:
            if passes is None and context.one_pass:
                return self._plan(context)
            endless = passes is None and self._goes_on_uncounted()
            later = (passes, *context.later_repeats)
            child = self._plan(context.but(later_repeats=later, endless=endless))
            return build.repeat(child, passes, any(place.world > 1 for place in self._places()))

        dataset = self._derive(self._columns, plan)
        dataset._repeat_count = passes or -1
        return dataset

    @operator("Skip", Trait.MOVES_ROWS_ONLY)
    def skip(self, count: int) -> Dataset:
        """Leave out the first rows of each epoch, which are not read if that can be avoided.

        Args:
            count: The number of rows to leave out. After ``batch``, it counts batches.

        Example:
            >>> rows = ml.NumpySlicesDataset({"n": range(5)}, shuffle=False)
            >>> [int(n) for (n,) in rows.skip(3)]
            [3, 4]
        """
        start = checks.integer("count", count)
        return self._derive(self._columns, lambda c: self._window(c, start, None))

    @operator("Take", Trait.MOVES_ROWS_ONLY)
    def take(self, count: int = -1) -> Dataset:
        """Keep only the first rows of each epoch. To hold rows out of training, use ``split``.

        Args:
            count: The most rows to keep, or -1 for all. After ``batch``, it counts batches.

        Example:
            >>> rows = ml.NumpySlicesDataset({"n": range(5)}, shuffle=False)
            >>> [int(n) for (n,) in rows.take(3)]
            [0, 1, 2]
        """
        length = None if count == -1 else checks.integer("count", count, 1)

        def plan(context: Context) -> Rows:
            return self._window(
                context.but(one_pass=context.one_pass and length is None), 0, length
            )

        return self._derive(self._columns, plan)

    def _window(self, context: Context, start: int, count: int | None) -> Rows:
        if context.choice and self.is_shuffled():  # a random choice, which a split must keep to
            return build.random_window(self._plan(context), start, count, context.choice)
        return build.window(self._plan(context), start, count)

    @operator("Concat", Trait.ORDER_FREE)
    def concat(self, datasets: Dataset | Sequence[Dataset]) -> Dataset:
        """Give this dataset's rows, and then those of others. ``first + second`` does the same.

        Args:
            datasets: The other dataset, or a list of them. All need the same columns and dtypes.

        Raises:
            ValueError: If the names of their columns differ.

        Example:
            >>> rows = ml.NumpySlicesDataset({"n": [1, 2]}, shuffle=False)
            >>> [int(n) for (n,) in rows.concat(ml.NumpySlicesDataset({"n": [9]}))]
            [1, 2, 9]
        """
        # A long sum stays one level deep.
        flat = self._step.name == "Concat" and self._sampler is None
        parts = [*(self._children if flat else [self]), *self._datasets(datasets)]
        for part in parts:
            if set(part._columns) != set(self._columns):
                raise ValueError(
                    f"cannot concat the columns {list(self._columns)} and {list(part._columns)}. "
                    "Rename or project one of the datasets."
                )
        return Dataset(self._columns, parts, lambda c: build.concat([p._plan(c) for p in parts]))

    def __add__(self, datasets: Dataset | Sequence[Dataset]) -> Dataset:
        return self.concat(datasets)

    @operator("FlatMap", Trait.ORDER_FREE | Trait.COUNT_VARIES)
    def flat_map(self, func: Callable[..., Dataset]) -> Dataset:
        """Replace each row by the rows of the dataset that a function returns for it.

        The function and those datasets run in this process.

        Args:
            func: A function that gets one row's arrays, and returns a ``Dataset``. It is called
                once now, to learn the names of the columns.

        Raises:
            TypeError: If ``func`` returns anything but a ``Dataset``.

        Example:
            >>> def count_to(stop):
            ...     return ml.NumpySlicesDataset({"n": np.arange(stop)}, shuffle=False)
            >>> stops = ml.NumpySlicesDataset({"stop": [2, 3]}, shuffle=False)
            >>> [int(n) for (n,) in stops.flat_map(count_to)]
            [0, 1, 0, 1, 2]
        """
        checks.function("func", func)

        def dataset_for(*row: object) -> Dataset:
            if not isinstance(result := call_watched(func, *row), Dataset):
                raise TypeError(f"flat_map's function must return a Dataset, not {result!r:.100}")
            return result

        with PrivateRandomness(0):
            first = self._first_rows(1, may_be_empty=True)
            names = dataset_for(*first[0])._columns if first else self._columns

        def plan(context: Context) -> Rows:
            context = context.deciding_rows()
            child, seed = self._plan(context), context.operator_seed()

            def expand(row: Block, epoch: int, skipped: int) -> Iterator[Block]:
                key = int(row.keys[0])
                try:
                    with PrivateRandomness(draws.mix(seed, key)):
                        inner = dataset_for(
                            *(next(each_row(row.columns[n])) for n in self._columns)
                        )
                    if set(inner._columns) != set(names):
                        raise ValueError(f"got the columns {inner._columns}, and earlier {names}")
                    if draw_detection.is_watched() and varies(inner):
                        draw_detection.note_draw(f"the dataset that {name_of(func)} returns")
                    own = Context(draws.mix(seed, key), context.order.salted(int(row.origins[0])))
                    own = own.but(in_order=context.in_order or context.choice is not None)
                    inline = dataclasses.replace(config.current(), executor="inline")
                    rows = inner._plan(own)
                    rows = build.window(rows, skipped, None) if skipped else rows
                    with closing(Session(rows, own.origins, inline)) as session:
                        yield from session.blocks(epoch)
                except Exception as error:
                    blame(error, name_of(func), row.origins[0], "flat_map")
                    raise

            return FlatMapStream(child, expand)

        return self._derive(names, plan)

    def apply(self, apply_func: Callable[[Dataset], Dataset]) -> Dataset:
        """Return ``apply_func(self)``, so that a function of datasets fits into a chain.

        Args:
            apply_func: A function that gets this dataset, and returns another.

        Raises:
            TypeError: If it returns anything but a ``Dataset``.

        Example:
            >>> def in_pairs(dataset):
            ...     return dataset.batch(2, drop_remainder=True)
            >>> len(ml.NumpySlicesDataset({"n": range(7)}).apply(in_pairs))
            3
        """
        if not isinstance(result := checks.function("apply_func", apply_func)(self), Dataset):
            raise TypeError(f"apply_func must return a Dataset, but it returned {result!r:.100}")
        return result

    def to_json(self, filename: str = "") -> dict[str, Any]:
        """Return the pipeline as a JSON-ready dict, as ``mploader.serialize`` does.

        Args:
            filename: A file to write it to as well.

        Example:
            >>> saved = ml.NumpySlicesDataset({"n": range(6)}).batch(2).to_json()
            >>> len(ml.deserialize(saved))
            3
        """
        return serialization.serialize(self, filename)

    def __reduce__(self) -> tuple[object, ...]:
        """A copy is built again from its declaration, and has workers of its own."""
        return *serialization.reduce(self), self._epochs.carried(self)

    def __setstate__(self, state: tuple[int, int | None]) -> None:
        self._epochs.carry_on(*state)


def mix(
    datasets: Sequence[Dataset],
    weights: Sequence[float] | None = None,
    stop: str = "last",
    *,
    schedule: Schedule | None = None,
    source_column: str | None = None,
) -> Dataset:
    """Take rows from several datasets, so that each has a given share at every point.

    Each dataset is used up before any of its rows repeats, and each pass has an order of its own.
    A saved state may be loaded with other weights, which then hold from its place on. An iterator's
    ``mix_report`` tells what each dataset has given.

    Args:
        datasets: A list of the datasets. All need the same columns and dtypes.
        weights: Each dataset's share of the rows, on any scale. By default they are equal.
        stop: An epoch ends when the "last" dataset is used up, or the "first", or "never".
        schedule: ``{row: weights}``, for weights that hold from that row of an epoch on. The rows
            of all ranks are counted together.
        source_column: The name of a column to add, with the number of each row's dataset.

    Raises:
        ValueError: If the datasets' columns differ, or there is not one weight for each.

    Example:
        >>> web = ml.NumpySlicesDataset({"n": range(6)}, shuffle=False)
        >>> books = ml.NumpySlicesDataset({"n": [100, 101]}, shuffle=False)
        >>> sorted(int(n) for (n,) in ml.mix([web, books], [2, 1]))
        [0, 1, 2, 3, 4, 5, 100, 100, 101]
    """
    first, *others = cast("list[Dataset]", Dataset._datasets(datasets))
    return first._mix(others, weights, stop, schedule, source_column)


def zip(datasets: Sequence[Dataset]) -> Dataset:
    """Put the columns of two or more datasets side by side, until the shortest ends.

    Row i of one source stays beside row i of the others, and if any of them shuffles, the pairs are
    shuffled. Datasets that you gave a ``shuffle()`` each are paired at random.

    Args:
        datasets: A list or a tuple of the datasets. No column name may occur twice.

    Raises:
        ValueError: If there are fewer than two, or they shuffle or shard in ways that would part
            their rows.

    Example:
        >>> words = ml.NumpySlicesDataset({"word": ["zero", "one"]})
        >>> pairs = ml.zip([ml.NumpySlicesDataset({"n": range(2)}), words])
        >>> sorted((int(n), str(word)) for n, word in pairs)
        [(0, 'zero'), (1, 'one')]
    """
    if len(Dataset._datasets(datasets)) < 2:
        raise ValueError("zip needs two or more datasets")
    return datasets[0].zip(datasets[1:])
