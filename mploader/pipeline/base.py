"""What every dataset can do apart from adding operators: be iterated, and be asked about."""

from __future__ import annotations

import copy
import dataclasses
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any

import numpy as np

from mploader import checks, config, declared
from mploader.blocks import columns as block_columns
from mploader.blocks.block import Block
from mploader.engine.session import Session
from mploader.pipeline.epochs import Epochs
from mploader.pipeline.iterators import DictIterator, TupleIterator
from mploader.pipeline.sampling import sampled
from mploader.plan import build
from mploader.plan.base import ENDLESS, Context, OrderSeed, Rows, Stream
from mploader.samplers import Sampler, as_sampler

if TYPE_CHECKING:
    from mploader.pipeline.dataset import Dataset

_ESTIMATE_ROWS = 100


@dataclasses.dataclass(frozen=True)
class Step:
    """How a dataset was made: its name in a pipeline file, and the call."""

    name: str
    function: Callable[..., Any]
    given: tuple[tuple[Any, ...], dict[str, Any]]


class Pipeline:
    """A description of rows. Nothing is read until it is iterated."""

    _step: Step
    _sampler: Sampler | None = None
    _stated_size: int | None = None
    _batch_size: int | None = None
    _repeat_count: int | None = None

    def __init__(
        self,
        columns: Sequence[str],
        children: Sequence[Pipeline] = (),
        build: Callable[[Context], Rows] | None = None,
        num_parallel_workers: int | None = None,
    ) -> None:
        self._columns, self._children, self._builder = tuple(columns), tuple(children), build
        self._workers = checks.optional_integer("num_parallel_workers", num_parallel_workers)
        self._epochs = Epochs()
        self._counted: tuple[config.Settings, int] | None = None
        self._iter_call: tuple[int, int] | None = None

    def _plan(self, context: Context) -> Rows:
        """Compile this dataset and those before it. Sources override it."""
        assert self._builder is not None
        return sampled(context, self._sampler, self._builder)

    def _derive(
        self, columns: Sequence[str], plan: Callable[[Context], Rows], workers: int | None = None
    ) -> Dataset:
        """A dataset of ``columns`` that comes after this one."""
        raise NotImplementedError

    def _lineage(self) -> Iterator[Pipeline]:
        """This dataset, and then each that it is made from."""
        yield self
        for child in self._children:
            yield from child._lineage()

    def _is_sharded(self) -> bool:
        return self._sampler is not None and self._sampler.is_sharded()

    def _is_shuffled(self) -> bool:
        return self._sampler is not None and self._sampler.is_shuffled()

    def is_sharded(self) -> bool:
        return any(dataset._is_sharded() for dataset in self._lineage())

    def is_shuffled(self) -> bool:
        return any(dataset._is_shuffled() for dataset in self._lineage())

    def use_sampler(self, new_sampler: Any) -> None:
        """Replace this dataset's sampler. Its rows must be readable in any order."""
        self._sampler = as_sampler(new_sampler)
        config.change()

    def add_sampler(self, new_sampler: Any) -> None:
        """Let ``new_sampler`` choose among the rows of the present sampler."""
        parent = copy.copy(as_sampler(new_sampler))
        if self._sampler is not None:
            parent.add_child(self._sampler)
        self.use_sampler(parent)

    # Running

    def _context(self, **options: Any) -> Context:
        return Context(self._epochs.seed, OrderSeed(self._epochs.seed), **options)

    def _session(self, context: Context, plan: Rows | None = None) -> Session:
        asked = [d._workers for d in self._lineage() if d._workers is not None]
        plan = self._plan(context) if plan is None else plan
        workers = max(asked, default=None)
        return Session(plan, context.origins, config.current(), workers, self._epochs.depot)

    def _next_epoch(self) -> Generator[tuple[Block, bool], None, None]:
        epoch = self._epochs.upcoming(self.is_sharded())
        self._epochs.set_upcoming(epoch + 1)
        return self._blocks(epoch)

    def _blocks(self, epoch: int) -> Generator[tuple[Block, bool], None, None]:
        """Each block, and whether the user is holding on to many."""
        many = 16 * len(self._columns)
        with self._epochs.session(lambda: self._session(self._context())) as session:
            executor = session.executor
            with closing(session.blocks(epoch)) as blocks:
                yield from map(lambda block: (block, executor.leased > many), blocks)  # noqa: C417

    def set_epoch(self, epoch: int) -> None:
        """Make the next loop the epoch of this number. Epochs advance without this call."""
        self._epochs.set_upcoming(checks.integer("epoch", epoch))

    def __iter__(self) -> TupleIterator:
        caller = sys._getframe(1)
        self._iter_call = id(caller.f_code), caller.f_lasti
        return TupleIterator(self._next_epoch, self._epochs.release, self._columns, None, True)

    def create_tuple_iterator(
        self,
        columns: checks.Names | None = None,
        num_epochs: int = -1,
        output_numpy: bool = True,
        do_copy: bool = False,
    ) -> TupleIterator:
        """Rows as lists of ``columns``, for ``num_epochs`` loops or, with -1, any number.

        ``output_numpy=False`` gives torch tensors. Each value is yours to keep and to change,
        which is what ``do_copy`` asks for, at either of its settings.
        """
        names = (
            self._columns if columns is None else checks.columns("columns", columns, self._columns)
        )
        return self._iterator(TupleIterator, names, num_epochs, output_numpy, do_copy)

    def create_dict_iterator(
        self, num_epochs: int = -1, output_numpy: bool = True, do_copy: bool = False
    ) -> DictIterator:
        """As ``create_tuple_iterator``, with each row a dict."""
        return self._iterator(DictIterator, self._columns, num_epochs, output_numpy, do_copy)

    def _iterator(self, kind: Any, names: Any, num_epochs: int, numpy: bool, do_copy: bool) -> Any:
        checks.flag("do_copy", do_copy)
        if checks.integer("num_epochs", num_epochs, -1) == 0:
            raise ValueError("num_epochs must be at least 1, or -1 for no limit, but it is 0")
        numpy = checks.flag("output_numpy", numpy)
        return kind(self._next_epoch, self._epochs.release, names, num_epochs, numpy)

    # Getters. None of them changes what a later loop gives.

    def get_col_names(self) -> list[str]:
        return list(self._columns)

    def get_dataset_size(self) -> int:
        """The rows in an epoch, or in one pass of an endless ``repeat``.

        Where they can only be counted, as after a ``filter``, that part of the pipeline is run.
        """
        if self._counted and self._counted[0] is config.current():
            return self._counted[1]
        context = self._context(probing=True)
        plan = self._plan(context)
        if plan.length == ENDLESS:
            context = self._context(probing=True, one_pass=True)
            plan = self._plan(context)
        if plan.length is not None:
            return plan.length
        epoch = self._epochs.upcoming(self.is_sharded())
        with closing(self._session(context, plan)) as session:
            self._counted = config.current(), _count(session, session.root, epoch)
        return self._counted[1]

    def __len__(self) -> int:
        caller = sys._getframe(1)
        if self._iter_call == (id(caller.f_code), caller.f_lasti):
            # list(dataset) asks, just after iter(). A hint is not worth reading a stream twice.
            raise TypeError("no hint")
        return self.get_dataset_size()

    def __bool__(self) -> bool:
        return True

    def _first_rows(self, count: int, may_be_empty: bool = False) -> list[tuple[Any, ...]]:
        context = self._context(probing=True)
        plan = build.window(self._plan(context), 0, count)
        with closing(self._session(context, plan)) as session:
            blocks = list(session.blocks(self._epochs.upcoming(self.is_sharded())))
        if not blocks:
            if may_be_empty:
                return []
            raise ValueError("the dataset is empty, so it has no shapes or types")
        values = Block.concat(blocks).columns
        return list(zip(*(block_columns.rows(values[name]) for name in self._columns), strict=True))

    def output_shapes(self, estimate: bool = False) -> list[list[int | None]]:
        """The first row's shapes. With ``estimate``, None marks sizes that vary early on."""
        rows = self._first_rows(_ESTIMATE_ROWS if checks.flag("estimate", estimate) else 1)
        shapes = [{np.shape(value) for value in column} for column in zip(*rows, strict=True)]
        return [
            [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*seen, strict=False)]
            for seen in shapes
        ]

    def output_types(self) -> list[np.dtype[Any]]:
        """The first row's dtypes."""
        return [np.asarray(value).dtype for value in self._first_rows(1)[0]]

    def _first_branch(self) -> Iterator[Pipeline]:
        yield self
        if self._children:
            yield from self._children[0]._first_branch()

    def get_batch_size(self) -> int:
        """The size of the last ``batch``: 1 if there is none, and -1 if it is not a number."""
        return next((d._batch_size for d in self._first_branch() if d._batch_size), 1)

    def is_batched(self) -> bool:
        return any(dataset._batch_size for dataset in self._first_branch())

    def get_repeat_count(self) -> int:
        """The count of the last ``repeat``: 1 if there is none, and -1 if it is endless."""
        return next((d._repeat_count for d in self._first_branch() if d._repeat_count), 1)

    def num_classes(self) -> int | None:
        """The number of classes, if the source knows it."""
        return self._children[0].num_classes() if self._children else None

    def get_class_indexing(self) -> dict[str, Any]:
        """The label of each class name, if the source knows them."""
        return self._children[0].get_class_indexing() if self._children else {}

    def __repr__(self) -> str:
        """The pipeline as a tree, with the last operator first."""
        lines = [declared.describe(self._step.name, self._step.function, self._step.given)]
        for number, child in enumerate(self._children, 1):
            first, *rest = repr(child).split("\n")
            last = number == len(self._children)
            lines.append(("`- " if last else "|- ") + first)
            lines += [("   " if last else "|  ") + line for line in rest]
        return "\n".join(lines)


def _count(session: Session, stream: Stream, epoch: int) -> int:
    """Read only the streams whose length does not follow from their input's."""
    if stream.length is None and stream.length_follows():
        for child in stream.children:
            if isinstance(child, Stream):
                _count(session, child, epoch)
    if stream.length is None:
        stream.counted = sum(map(len, session.blocks(epoch, stream)))
    assert stream.length is not None
    return stream.length
