"""What every dataset can do apart from adding operators: be iterated, and be asked about."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, Generic, TypeVar

import numpy as np

from mploader import checks, declared
from mploader.columns.block import Block
from mploader.columns.columns import each_row
from mploader.engine.session import Session
from mploader.pipeline.bad_samples import policy_of
from mploader.pipeline.iterators import DictIterator, TupleIterator
from mploader.pipeline.loops import Loops
from mploader.pipeline.runnable import Runnable
from mploader.plan import build, sampler_epochs
from mploader.plan.bad_samples.log import BadSamples
from mploader.plan.base import ENDLESS, Context, Rows, Stream
from mploader.plan.cursor import Cursor
from mploader.workers.executors.base import log

Result = TypeVar("Result", bound="Pipeline")
Kind = TypeVar("Kind", TupleIterator, DictIterator)
_ESTIMATE_ROWS = 100
_READ_AHEAD_BYTES = 256 << 20


class _Latest(threading.local):
    """The token of the dataset that this thread last called ``iter`` on, with that iterator."""

    loop: tuple[object, weakref.ref[TupleIterator]] | None = None


_latest = _Latest()


class Pipeline(Runnable):
    """A description of rows. Nothing is read until it is iterated."""

    _dynamic_columns: Mapping[str, Sequence[int | None]] = {}

    def __init__(
        self,
        columns: Sequence[str],
        children: Sequence[Pipeline] = (),
        build: Callable[[Context], Rows] | None = None,
        num_parallel_workers: int | None = None,
    ) -> None:
        super().__init__(columns, children, num_parallel_workers)
        self._builder = build
        self._listings: dict[object, Any] = {}  # of its rows, for each way that it was split
        self._counted: tuple[object, int] | None = None

    def bad_samples(self) -> BadSamples:
        """Return the samples that loops over this dataset have replaced or skipped so far.

        Example:
            >>> ml.config.set_error_samples_mode("skip")
            >>> cells = ml.NumpySlicesDataset({"n": ["1", "two", "3"]}, shuffle=False)
            >>> numbers = cells.map(int)
            >>> [int(n) for (n,) in numbers]
            [1, 3]
            >>> [(bad.index, bad.action) for bad in numbers.bad_samples()]
            [(1, 'skipped')]
        """
        return self._epochs.bad_samples.samples()

    def set_epoch(self, epoch: int) -> None:
        """Make the next loop the epoch of this number. Epochs advance without this call.

        It holds for the datasets that are built on this one too, and is passed on to your own
        samplers.

        Args:
            epoch: The number, from 0.

        Example:
            >>> rows = ml.NumpySlicesDataset({"n": range(100)})
            >>> first = [int(n) for (n,) in rows]
            >>> rows.set_epoch(0)
            >>> [int(n) for (n,) in rows] == first
            True
        """
        self._epochs.set_upcoming(epoch := checks.integer("epoch", epoch))
        for dataset in self._lineage():
            for sampler in dataset._users_samplers():
                sampler_epochs.tell(sampler, epoch)

    def reset(self) -> None:
        """Do nothing, as in MindSpore: each loop starts a new epoch by itself."""

    def __iter__(self) -> TupleIterator:
        return self._iterator_for_one_loop(output_numpy=True)

    def _iterator_for_one_loop(self, output_numpy: bool) -> TupleIterator:
        iterator = TupleIterator(Loops(self), self._columns, None, output_numpy)
        _latest.loop = self._token, weakref.ref(iterator)
        return iterator

    def create_tuple_iterator(
        self,
        columns: checks.Names | None = None,
        num_epochs: int = -1,
        output_numpy: bool = True,
        do_copy: bool = False,
    ) -> TupleIterator:
        """Return an iterator that gives each row as a list, and can save and load its place.

        Args:
            columns: The columns to give, in this order. By default all are given.
            num_epochs: The number of loops that it allows, or -1 for any number.
            output_numpy: False gives torch tensors, with uint16 and uint32 as int64.
            do_copy: At either setting, each value is yours to keep and to change.

        Example:
            >>> rows = ml.NumpySlicesDataset({"x": [1, 2], "y": [3, 4]}, shuffle=False)
            >>> [(int(y), int(x)) for y, x in rows.create_tuple_iterator(["y", "x"])]
            [(3, 1), (4, 2)]
        """
        names = (
            self._columns if columns is None else checks.columns("columns", columns, self._columns)
        )
        return self._iterator(TupleIterator, names, num_epochs, output_numpy, do_copy)

    def create_dict_iterator(
        self, num_epochs: int = -1, output_numpy: bool = True, do_copy: bool = False
    ) -> DictIterator:
        """Return an iterator that gives each row as a dict, and can save and load its place.

        Args:
            num_epochs: The number of loops that it allows, or -1 for any number.
            output_numpy: False gives torch tensors, with uint16 and uint32 as int64.
            do_copy: At either setting, each value is yours to keep and to change.

        Example:
            >>> batches = ml.NumpySlicesDataset({"x": [1, 2], "y": [3, 4]}, shuffle=False).batch(2)
            >>> next(batches.create_dict_iterator())
            {'x': array([1, 2]), 'y': array([3, 4])}
        """
        return self._iterator(DictIterator, self._columns, num_epochs, output_numpy, do_copy)

    def _iterator(
        self, kind: type[Kind], names: Sequence[str], num_epochs: int, numpy: bool, do_copy: bool
    ) -> Kind:
        checks.flag("do_copy", do_copy)
        if checks.integer("num_epochs", num_epochs, -1) == 0:
            raise ValueError("num_epochs must be at least 1, or -1 for no limit, but it is 0")
        numpy = checks.flag("output_numpy", numpy)
        return kind(Loops(self), names, num_epochs, numpy)

    def get_col_names(self) -> list[str]:
        """Return the names of the columns, in order.

        Example:
            >>> ml.NumpySlicesDataset({"x": [1], "y": [2]}).get_col_names()
            ['x', 'y']
        """
        return list(self._columns)

    def get_dataset_size(self) -> int:
        """Return the rows in an epoch, or in one pass of an endless ``repeat``, as ``len`` does.

        After ``batch``, it counts batches. Where rows can only be counted, as after a ``filter``,
        that part of the pipeline is run. That does not use up an epoch.

        Example:
            >>> ml.NumpySlicesDataset({"n": range(10)}).batch(4).get_dataset_size()
            3
        """
        return self._size(None)

    def __len__(self) -> int:
        loop = _latest.loop
        return self._size(loop[1]() if loop and loop[0] is self._token else None)

    def _size(self, iterator: TupleIterator | DictIterator | None) -> int:
        """Counts the rows. An ``iterator`` that has yet to give any is left with those it reads.

        ``list(dataset)`` asks for the length just after ``iter``, and must not read a stream twice.
        """
        conditions = self._conditions(), self._samplers_now()
        if self._counted and self._counted[0] == conditions:
            return self._counted[1]
        context = self._context(probing=True)
        plan = self._plan(context)
        if plan.length == ENDLESS:
            context = self._context(probing=True, one_pass=True)
            plan = self._plan(context)
        if plan.length is not None:
            return plan.length
        # Otherwise the loop is endless, begins in the middle, or waits for the user.
        is_plain = not (context.one_pass or self.get_init_step() or self._has_step("SyncWait"))
        if iterator and iterator._is_unread and is_plain:
            if (count := iterator._read_ahead(_READ_AHEAD_BYTES)) is not None:
                return count
            _check_second_reading(plan)
        epoch = self._epochs.upcoming(self)
        with closing(self._session(context, plan)) as session:
            self._counted = conditions, _count(session, session.root, epoch)
        return self._counted[1]

    def __bool__(self) -> bool:
        return True

    def _probe(self, count: int) -> Iterator[Block]:
        """The first ``count`` rows of the next epoch, which is not used up."""
        context = self._context(probing=True)
        plan = self._plan(context)
        if policy_of(self, probing=True) is None:  # otherwise a later row may have to stand in
            plan = build.window(plan, 0, count)
        with closing(self._session(context, plan)) as session:
            cursor = Cursor(session.blocks(self._epochs.upcoming(self)))
            while count and cursor.available():
                yield (block := cursor.up_to(count))
                count -= len(block)

    def _first_rows(self, count: int, may_be_empty: bool = False) -> list[tuple[Any, ...]]:
        blocks = list(self._probe(count))
        if not blocks:
            if may_be_empty:
                return []
            raise ValueError("the dataset is empty, so it has no shapes or types")
        values = Block.concat(blocks).columns
        return list(zip(*(each_row(values[name]) for name in self._columns), strict=True))

    def output_shapes(self, estimate: bool = False) -> list[list[int | None]]:
        """Return the shape of each column in the first row.

        Args:
            estimate: Whether to read the first 100 rows, and give None for sizes that vary there.

        Raises:
            ValueError: If the dataset is empty.

        Example:
            >>> rows = ml.GeneratorDataset(lambda: (np.ones((n, 4)) for n in (2, 3)), "boxes")
            >>> rows.output_shapes(), rows.output_shapes(estimate=True)
            ([[2, 4]], [[None, 4]])
        """
        rows = self._first_rows(_ESTIMATE_ROWS if checks.flag("estimate", estimate) else 1)
        shapes = [{np.shape(value) for value in column} for column in zip(*rows, strict=True)]
        return [
            [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*seen, strict=False)]
            for seen in shapes
        ]

    def set_dynamic_columns(self, columns: Mapping[str, Sequence[int | None]]) -> None:
        """State which sizes vary, for ``dynamic_min_max_shapes`` and ``DatasetHelper``.

        Args:
            columns: ``{name: shape}``, with None for each size that varies.

        Example:
            >>> rows = ml.GeneratorDataset(lambda: (np.ones((n, 4)) for n in (2, 3)), "boxes")
            >>> rows.set_dynamic_columns({"boxes": [None, 4]})
            >>> ml.DatasetHelper(rows, dataset_sink_mode=False).types_shapes()
            ([dtype('float64')], [[None, 4]])
        """
        checks.columns("columns", list(columns), self._columns)
        self._dynamic_columns = {name: list(shape) for name, shape in columns.items()}

    def dynamic_min_max_shapes(self) -> tuple[list[list[int]], list[list[int]]]:
        """Return each column's smallest shape and its largest, found by reading one epoch.

        Raises:
            RuntimeError: If ``set_dynamic_columns`` has not been called.
            ValueError: If a size varies that it did not mark.

        Example:
            >>> rows = ml.GeneratorDataset(lambda: (np.ones((n, 4)) for n in (2, 7, 3)), "boxes")
            >>> rows.set_dynamic_columns({"boxes": [None, 4]})
            >>> rows.dynamic_min_max_shapes()
            ([[2, 4]], [[7, 4]])
        """
        if not self._dynamic_columns:
            raise RuntimeError("call set_dynamic_columns first, to say which sizes vary")
        shapes: dict[str, set[tuple[int, ...]]] = {name: set() for name in self._columns}
        for block in self._probe(self.get_dataset_size()):
            for name, seen in shapes.items():
                seen.update(map(np.shape, each_row(block.columns[name])))
        for name, seen in shapes.items():
            stated = self._dynamic_columns.get(name, min(seen, default=()))
            for shape in seen:
                if len(shape) != len(stated) or any(
                    a not in (None, b) for a, b in zip(stated, shape, strict=True)
                ):
                    raise ValueError(
                        f"column {name!r} should be {list(stated)}, but a row is {list(shape)}"
                    )
        sizes = [list(zip(*seen, strict=True)) for seen in shapes.values()]
        return [[*map(min, axes)] for axes in sizes], [[*map(max, axes)] for axes in sizes]

    def output_types(self) -> list[np.dtype]:
        """Return the dtype of each column in the first row.

        Raises:
            ValueError: If the dataset is empty.

        Example:
            >>> ml.NumpySlicesDataset({"x": np.ones(2, np.float32), "y": [0, 1]}).output_types()
            [dtype('float32'), dtype('int64')]
        """
        return [np.asarray(value).dtype for value in self._first_rows(1)[0]]

    def get_batch_size(self) -> int:
        """Return the size of the last ``batch``: 1 if there is none, and -1 if it is not a number.

        Example:
            >>> ml.NumpySlicesDataset({"n": range(10)}).batch(4).get_batch_size()
            4
        """
        return next(iter(self._batch_sizes()), 1)

    def is_batched(self) -> bool:
        """Return whether its rows are batches.

        Example:
            >>> rows = ml.NumpySlicesDataset({"n": range(4)})
            >>> rows.is_batched(), rows.batch(2).is_batched()
            (False, True)
        """
        return bool(self._batch_sizes())

    def get_repeat_count(self) -> int:
        """Return the count of the last ``repeat``: 1 if there is none, and -1 if it is endless.

        Example:
            >>> ml.NumpySlicesDataset({"n": range(4)}).repeat(3).get_repeat_count()
            3
        """
        return next((d._repeat_count for d in self._first_branch() if d._repeat_count), 1)

    def num_classes(self) -> int | None:
        """Return the number of classes, or None if the source does not know it.

        Example:
            >>> ml.FakeImageDataset(num_classes=5).batch(8).num_classes()
            5
        """
        return self._children[0].num_classes() if self._children else None

    def get_class_indexing(self) -> dict[str, Any]:
        """Return the label of each class name, or an empty dict if the source does not know them.

        Example:
            >>> import os
            >>> from PIL import Image
            >>> for name in ("cat", "dog"):
            ...     os.makedirs(f"pets/{name}")
            ...     Image.new("RGB", (6, 4)).save(f"pets/{name}/1.png")
            >>> ml.ImageFolderDataset("pets").get_class_indexing()
            {'cat': 0, 'dog': 1}
        """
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


class Operators(Pipeline, Generic[Result]):
    """The base of each group of operators. They all return a ``Result``, which is ``Dataset``."""

    def _derive(
        self, columns: Sequence[str], plan: Callable[[Context], Rows], workers: int | None = None
    ) -> Result:
        """A dataset of ``columns`` that comes after this one."""
        raise NotImplementedError

    def _combine(
        self, columns: Sequence[str], parts: Sequence[Pipeline], plan: Callable[[Context], Rows]
    ) -> Result:
        """A dataset of ``columns`` that comes after several."""
        raise NotImplementedError

    @staticmethod
    def _datasets(given: object) -> list[Pipeline]:
        listed = list(given) if isinstance(given, list | tuple) else [given]
        datasets = [item for item in listed if isinstance(item, Pipeline)]
        if not listed or len(datasets) < len(listed):
            raise TypeError(f"datasets must be a Dataset or a list of them, not {given!r:.100}")
        return datasets


def _check_second_reading(plan: Rows) -> None:
    """Raises or warns, if counting would read again what a loop has begun to read."""
    sources = (each for each in plan.walk() if isinstance(each, Stream) and not each.children)
    if any(source.runs_user_code for source in sources):
        # It may be one that can be read only once. list() takes a TypeError for "no length".
        raise TypeError(
            f"this stream has over {_READ_AHEAD_BYTES >> 20} MiB, and a loop over it is open, so "
            "counting it could take rows from that loop. Call len() before iter(), or state the "
            "length with set_dataset_size()."
        )
    if plan.has_user_code():
        log.warning(
            "mploader: len() or list() is counting a stream of over %d MiB, so your filters see "
            "each row twice. [row for row in dataset] does not count it.",
            _READ_AHEAD_BYTES >> 20,
        )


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
