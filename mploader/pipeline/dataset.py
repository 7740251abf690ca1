"""``Dataset`` and its operators. Each returns a new dataset and leaves the old one as it was."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import Any

from mploader import checks, config
from mploader.blocks import columns as block_columns
from mploader.blocks import watching
from mploader.blocks.block import Block, blame
from mploader.blocks.draws import mix
from mploader.blocks.seeding import PrivateRandomness
from mploader.declared import name_of
from mploader.engine.session import Session
from mploader.pipeline import arguments, forms, serialization
from mploader.pipeline import offload as offloading
from mploader.pipeline.base import Pipeline
from mploader.pipeline.batching import Batching
from mploader.pipeline.caching import Caching, varies
from mploader.pipeline.flattening import Flattening
from mploader.pipeline.identity import identity
from mploader.pipeline.operator import operator
from mploader.pipeline.sampling import sampled
from mploader.pipeline.saving import Saving
from mploader.pipeline.sharding import Sharding
from mploader.pipeline.sink import Sinking
from mploader.pipeline.splitting import Splitting
from mploader.pipeline.state import Identity
from mploader.pipeline.steps import Trait
from mploader.pipeline.vocabularies import Vocabularies
from mploader.pipeline.zipping import Zipping
from mploader.plan import build, stages, streams
from mploader.plan.base import Context, Rows, Stage
from mploader.plan.gate import Gate, Gated
from mploader.plan.redrawing import call_watched
from mploader.samplers import DistributedSampler
from mploader.transforms.combinators import Operation, as_steps


class Dataset(
    Batching["Dataset"],
    Caching["Dataset"],
    Flattening["Dataset"],
    Saving,
    Sharding["Dataset"],
    Sinking,
    Splitting["Dataset"],
    Vocabularies,
    Zipping["Dataset"],
):
    """Rows of named columns. Start from a source such as ``Cifar10Dataset``."""

    _gate: Gate | None = None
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
        return sampled(context, sampler, self._builder)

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
        offload: bool = False,
        python_multiprocessing: bool = True,
        max_rowsize: Any = None,
    ) -> Dataset:
        """Pass ``input_columns`` (by default the first) through transforms and functions in turn.

        A function gets one row's arrays, and returns a value or a tuple of them. The results are
        named ``output_columns``, by default as the inputs were. ``column_order`` (also spelt
        ``columns_order``) then picks and orders the columns. With
        ``python_multiprocessing=False``, functions run in this process and not in the workers. With
        ``offload``, ``to_device`` does the closing casts, scaling and layout on the device.
        """
        steps = as_steps("operations", operations)
        if checks.flag("offload", offload):
            offloading.split(steps)
        inputs = checks.columns("input_columns", input_columns or self._columns[0], self._columns)
        outputs = checks.names("output_columns", output_columns or inputs)
        count: int | None = len(inputs)
        for step in steps:
            count = step.columns_after(count)
        if count not in (None, len(outputs)):
            raise ValueError(
                f"{steps[-1].label} gives {count} column(s), but output_columns is {list(outputs)}"
            )
        names = arguments.mapped_columns(self._columns, inputs, outputs)
        kept = checks.columns("column_order", column_order or columns_order or names, names)
        arguments.unneeded_row_limit(max_rowsize)
        fitted = forms.mapped(self, steps, inputs, outputs)
        dataset = self._staged(
            kept,
            lambda context: stages.Map(context, fitted.steps, inputs, outputs, kept),
            num_parallel_workers,
            checks.flag("python_multiprocessing", python_multiprocessing),
        )
        forms.MAPS[dataset] = fitted
        return dataset

    @operator("Filter", Trait.ORDER_FREE | Trait.COUNT_VARIES)
    def filter(
        self,
        predicate: Callable[..., Any],
        input_columns: checks.Names | None = None,
        num_parallel_workers: int | None = None,
    ) -> Dataset:
        """Keep the rows for whose ``input_columns`` (by default all) ``predicate`` is true."""
        checks.function("predicate", predicate)
        inputs = checks.columns("input_columns", input_columns or self._columns, self._columns)

        def plan(context: Context) -> Rows:
            context = context.deciding_rows()
            child = self._plan(context)
            return build.stage(context, child, stages.Filter(context, predicate, inputs))

        return self._derive(self._columns, plan, num_parallel_workers)

    @operator("Project", Trait.EACH_ROW | Trait.MOVES_ROWS_ONLY)
    def project(self, columns: checks.Names) -> Dataset:
        """Keep these columns, in this order."""
        kept = checks.columns("columns", columns, self._columns)
        return self._staged(kept, lambda _: stages.Select({name: name for name in kept}))

    @operator("Rename", Trait.EACH_ROW)
    def rename(self, input_columns: checks.Names, output_columns: checks.Names) -> Dataset:
        """Give ``input_columns`` the names ``output_columns``. They keep their places."""
        old = checks.columns("input_columns", input_columns, self._columns)
        new = checks.names("output_columns", output_columns)
        if len(old) != len(new):
            raise ValueError(f"cannot rename {list(old)} to {list(new)}: give one name for each")
        names = arguments.mapped_columns(self._columns, old, new)
        sources = {name: self._columns[index] for index, name in enumerate(names)}
        return self._staged(names, lambda _: stages.Select(sources))

    @operator("Shuffle", Trait.ORDER_FREE | Trait.MOVES_ROWS_ONLY)
    def shuffle(self, buffer_size: int) -> Dataset:
        """A new order in each epoch. ``buffer_size`` bounds it only where rows must be read in
        order, as from a generator or after a ``filter``; otherwise the shuffle is complete."""
        size = checks.integer("buffer_size", buffer_size, 2)

        def plan(context: Context) -> Rows:
            number = context.shuffles.get(key, 0)
            return build.shuffle(context, self._plan(context), size, number)

        dataset = self._derive(self._columns, plan)
        dataset._shuffles, key = True, id(dataset)
        return dataset

    @operator("Repeat", Trait.MOVES_ROWS_ONLY)
    def repeat(self, count: int | None = None) -> Dataset:
        """``count`` passes, each with its own order and augmentations. None or -1 never ends."""
        passes = None if count in (None, -1) else checks.integer("count", count, 1)

        def plan(context: Context) -> Rows:
            if passes is None and context.one_pass:
                return self._plan(context)
            child = self._plan(context.but(later_repeats=(passes, *context.later_repeats)))
            return build.repeat(child, passes, any(place.world > 1 for place in self._places()))

        dataset = self._derive(self._columns, plan)
        dataset._repeat_count = passes or -1
        return dataset

    @operator("Skip", Trait.MOVES_ROWS_ONLY)
    def skip(self, count: int) -> Dataset:
        """All but the first ``count`` rows, which are not read if that can be avoided."""
        start = checks.integer("count", count)
        return self._derive(self._columns, lambda c: self._window(c, start, None))

    @operator("Take", Trait.MOVES_ROWS_ONLY)
    def take(self, count: int = -1) -> Dataset:
        """The first ``count`` rows, or for -1 all."""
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
        """This dataset's rows and then the others'. They need the same columns and dtypes."""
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
        """Replace each row by the rows of the dataset that ``func`` returns for its columns.

        ``func`` and those datasets run in this process. It is called once now, to learn the names.
        """
        checks.function("func", func)

        def dataset_for(*row: Any) -> Dataset:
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
                    with PrivateRandomness(mix(seed, key)):
                        inner = dataset_for(
                            *(block_columns.rows(row.columns[n])[0] for n in self._columns)
                        )
                    if set(inner._columns) != set(names):
                        raise ValueError(f"got the columns {inner._columns}, and earlier {names}")
                    if watching.is_watched() and varies(inner):
                        watching.note_draw(f"the dataset that {name_of(func)} returns")
                    own = Context(mix(seed, key), context.order.salted(int(row.origins[0])))
                    own = own.but(in_order=context.in_order or context.choice is not None)
                    inline = dataclasses.replace(config.current(), executor="inline")
                    rows = inner._plan(own)
                    rows = build.window(rows, skipped, None) if skipped else rows
                    with closing(Session(rows, own.origins, inline)) as session:
                        yield from session.blocks(epoch)
                except Exception as error:
                    blame(error, name_of(func), row.origins[0], "flat_map")
                    raise

            return streams.Expanded(child, expand)

        return self._derive(names, plan)

    def apply(self, apply_func: Callable[[Dataset], Dataset]) -> Dataset:
        """``apply_func(self)``, which must be a dataset."""
        if not isinstance(result := checks.function("apply_func", apply_func)(self), Dataset):
            raise TypeError(f"apply_func must return a Dataset, but it returned {result!r:.100}")
        return result

    @operator("SyncWait", Trait.EACH_ROW)
    def sync_wait(
        self, condition_name: str, num_batch: int = 1, callback: Callable[[Any], Any] | None = None
    ) -> Dataset:
        """Let ``num_batch`` batches through, and more only after each ``sync_update``.

        The operators after it run in this process, so they see what ``callback`` changes.
        """
        if condition_name in self._gates():
            raise ValueError(f"this pipeline has a sync_wait named {condition_name!r} already")
        if callback is not None:
            checks.function("callback", callback)
        gate = Gate(condition_name, checks.integer("num_batch", num_batch, 1), callback)

        def plan(context: Context) -> Rows:
            child = self._plan(context)
            return child if context.probing else Gated(child, gate, context.batch_rows)

        dataset = self._derive(self._columns, plan)
        dataset._gate = gate
        return dataset

    def sync_update(
        self, condition_name: str, num_batch: int | None = None, data: Any = None
    ) -> None:
        """Call that ``sync_wait``'s callback with ``data``, and let more batches through."""
        gates = self._gates()
        gate = gates[checks.choice("condition_name", condition_name, gates)]
        gate.release(checks.optional_integer("num_batch", num_batch, 1), data)

    def _gates(self) -> dict[str, Gate]:
        gates = (getattr(dataset, "_gate", None) for dataset in self._lineage())
        return {gate.name: gate for gate in gates if gate}

    def to_json(self, filename: str = "") -> dict[str, Any]:
        """``mploader.serialize(self, filename)``."""
        return serialization.serialize(self, filename)

    def __reduce__(self) -> Any:
        """A copy is built again from its declaration, and has workers of its own."""
        return *serialization.reduce(self), self._epochs.carried(self)

    def __setstate__(self, state: tuple[int, int | None]) -> None:
        self._epochs.carry_on(*state)


def zip(datasets: Sequence[Dataset]) -> Dataset:
    """The columns of two or more datasets side by side, until the shortest ends."""
    if len(Dataset._datasets(datasets)) < 2:
        raise ValueError("zip needs two or more datasets")
    return datasets[0].zip(datasets[1:])
