"""Rows from the user's own Python objects."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from mploader import checks, config
from mploader.columns.builder import RowWriter, as_array
from mploader.columns.columns import Column
from mploader.columns.values import family
from mploader.declared import name_of
from mploader.pipeline import arguments
from mploader.pipeline.sampling import labels_of, sampled
from mploader.pipeline.source import RootDataset, choose_sampler
from mploader.plan import build, nodes, stages
from mploader.plan.bad_samples.policy import final
from mploader.plan.base import Context, Rows
from mploader.plan.batch_sampler import FetchLists, Lists
from mploader.plan.collation import Collate, PerBatchMap
from mploader.plan.iterable import SEVERAL, Iterated
from mploader.plan.replay import Replay, copy_for_probing, is_one_shot
from mploader.plan.source import Read, Reader, Source
from mploader.samplers import Sampler, row_numbers
from mploader.sources.files import PathLike
from mploader.sources.python.stored_arrays import StoredArray
from mploader.sources.schema import Schema
from mploader.transforms.python import PythonFunctions

RowCheck = Callable[[object], object]  # which returns the row
_INDEX = "index"


class _Indices(Source):
    """A source of row numbers. ``_Lookup`` then indexes the user's object with each."""

    columns = (_INDEX,)

    def __init__(self, source: Sized, label: str) -> None:
        self.source, self.label = source, label

    def __reduce__(self) -> tuple[object, ...]:
        """The object itself need not go to the workers."""
        return _Indices, (range(len(self)), self.label)

    def __len__(self) -> int:
        return len(self.source)

    def open(self) -> Reader:
        return lambda rows: {_INDEX: rows}

    def locate(self, row: int) -> str:
        return f"row {row} of {self.label}"


class _Fields:
    """Takes the columns out of a row that is a dict. ``chosen`` names may leave keys out."""

    def __init__(self, names: Sequence[str], chosen: bool) -> None:
        self.names, self._chosen = names, chosen

    def values_of(self, row: object) -> object:
        if type(row) is tuple or type(row) is np.ndarray or not isinstance(row, Mapping):
            return row
        names = self.names
        if all(name in row for name in names) and (self._chosen or len(row) == len(names)):
            return tuple(row[name] for name in names)
        if self._chosen and len(names) == 1:
            return row  # a column of dicts
        raise ValueError(f"a row is a dict of {list(row)}, but the columns are {list(names)}")


class _FieldWriter(RowWriter):
    def __init__(self, capacity: int, fields: _Fields) -> None:
        super().__init__(capacity, len(fields.names), SEVERAL)
        self._values_of = fields.values_of

    def add(self, row: object) -> None:
        RowWriter.add(self, row if type(row) is tuple else self._values_of(row))


def _keys_of_first_row(source: Any) -> list[str]:
    if _is_indexable(source):
        first = source[0] if len(source) else None
    else:
        copy = copy_for_probing(source)
        first = next(iter(copy if isinstance(copy, Iterable) else copy()), None)
    if not isinstance(first, Mapping):
        raise ValueError("give column_names or a schema, unless each row is a dict")
    return list(first)


class _Lookup(PythonFunctions):
    """The step that turns a row number into the user's row."""

    def __init__(self, source: Any, check: RowCheck | None, fields: _Fields) -> None:
        def __getitem__(index: int) -> object:
            return check and check(fields.values_of(source[index]))

        super().__init__(__getitem__ if check else source.__getitem__)
        self.fields = fields

    def writer(self, capacity: int) -> RowWriter:
        return _FieldWriter(capacity, self.fields)

    def arguments_in(self, column: Column) -> list[int]:
        return np.asarray(column).tolist()


def _type_checker(names: Sequence[str], dtypes: Sequence[np.dtype | None]) -> RowCheck:
    def checked(row: object) -> object:
        values = row if isinstance(row, SEVERAL) else (row,)
        for name, dtype, value in zip(names, dtypes, values, strict=False):
            if dtype is None:
                continue
            found = as_array(value).dtype
            if found != dtype and not family(found) == family(dtype) != "numbers":
                raise TypeError(f"column {name!r} is declared {dtype.name}, but is {found.name}")
        return row

    return checked


def _owners_of_a_new_iterator() -> int:
    rows = iter([0])
    return sys.getrefcount(rows)


_ONE_OWNER = _owners_of_a_new_iterator()


def _is_indexable(source: object) -> bool:
    # torch's IterableDataset inherits a __getitem__ that only raises.
    streams = any(kind.__name__ == "IterableDataset" for kind in type(source).__mro__)
    streams = streams or isinstance(source, RootDataset)  # only its loops have new orders
    return hasattr(source, "__getitem__") and hasattr(source, "__len__") and not streams


class GeneratorDataset(RootDataset):
    """Rows from a Python object, such as a torch dataset or a generator function.

    A row is a tuple or list with a value for each column, a dict of them, or a single value. An
    object with ``__getitem__`` and a length or a ``shape`` is read by all the workers, in any
    order. A generator function, a generator or any other iterable is read once an epoch, in order,
    in this process, and cannot be sampled or sharded here: add ``shuffle(buffer_size)`` or
    ``shard()``.

    Args:
        source: The indexable object, generator function or iterable.
        column_names: The names of the columns. They choose among those of ``schema``, or among the
            keys of rows that are dicts. By default they are the keys of the first row.
        column_types: A dtype or None for each column. They are checked, and nothing is cast.
        schema: A ``Schema`` or its JSON file, which gives both the names and the types.
        num_samples: The most rows in an epoch, counted after sharding. None or 0 keeps all.
        num_parallel_workers: The pipeline's workers, or 0 to run in this process. The largest
            number in a pipeline wins, and by default ``config`` decides.
        shuffle: Whether each epoch has a new random order. By default an indexable source has.
        sampler: A ``Sampler``, or row numbers, to use in place of ``shuffle`` and the shards.
        num_shards: The number of ranks that divide the rows into equal shares.
        shard_id: The share that this rank reads, from 0. Give it with ``num_shards``.
        python_multiprocessing: False runs your code in this process, and not in the workers.
        max_rowsize: Not needed, since shared memory is sized to fit. A size gives a warning.
        batch_sampler: An iterable of each batch's row numbers, in place of every other choice of
            order. The dataset then gives batches.
        collate_fn: With ``batch_sampler``, a function that gets a list of rows for each column, and
            returns a batch of each.

    Raises:
        ValueError: If there are no names, or an order is asked of a source that is not indexable.

    Example:
        >>> def squares():
        ...     for n in range(3):
        ...         yield n, n * n
        >>> [(int(n), int(square)) for n, square in ml.GeneratorDataset(squares, ["n", "square"])]
        [(0, 0), (1, 1), (2, 4)]
    """

    def __init__(
        self,
        source: Any,
        column_names: checks.Names | None = None,
        column_types: Sequence[DTypeLike] | None = None,
        schema: Schema | PathLike | None = None,
        num_samples: int | None = None,
        num_parallel_workers: int | None = None,
        shuffle: bool | None = None,
        sampler: Sampler | Iterable[int] | None = None,
        num_shards: int | None = None,
        shard_id: int | None = None,
        python_multiprocessing: bool = True,
        max_rowsize: int | Sequence[int] | None = None,
        batch_sampler: Iterable[Sequence[int]] | None = None,
        collate_fn: Callable[..., object] | None = None,
    ) -> None:
        if schema is not None:
            fields = Schema.of(schema).select(column_names)
            column_names, column_types = [f.name for f in fields], [f.dtype for f in fields]
        if StoredArray.lacks_length(source):
            source = StoredArray(source)
        self._iterable = Replay(source) if is_one_shot(source) else source
        chosen = column_names is not None
        if column_names is None:
            column_names = _keys_of_first_row(self._iterable)
        names = checks.names("column_names", column_names)
        super().__init__(names, num_parallel_workers=num_parallel_workers)
        self._fields = _Fields(names, chosen)
        self._check: RowCheck | None = None
        if column_types is not None:
            if len(column_types) != len(names):
                raise ValueError(f"there are {len(column_types)} column_types for {list(names)}")
            self._check = _type_checker(
                names,
                [None if t is None else checks.dtype("each column type", t) for t in column_types],
            )
        self._in_workers = checks.flag("python_multiprocessing", python_multiprocessing)
        arguments.unneeded_row_limit(max_rowsize)
        self.source, self._label = source, f"GeneratorDataset({name_of(source)})"
        self._lists, self._collate_fn = batch_sampler, collate_fn
        if batch_sampler is not None:
            order = num_samples, shuffle, sampler, num_shards, shard_id
            self._take_batch_sampler(batch_sampler, any(each is not None for each in order))
            return
        if collate_fn is not None:
            raise ValueError(
                "collate_fn needs a batch_sampler. Otherwise use batch(per_batch_map=)."
            )
        if _is_indexable(source):
            self._sampler = choose_sampler(num_samples, shuffle, sampler, num_shards, shard_id)
            self._first_sampler = self._sampler
            return
        if not callable(source) and not isinstance(source, Iterable):
            raise TypeError(f"source must be indexable, iterable or callable, not {source!r:.100}")
        checks.shards(num_shards, shard_id)
        if sampler is not None or (num_shards or 1) > 1:
            raise ValueError("a sampler or num_shards needs a source with __getitem__ and __len__")
        if shuffle:
            raise ValueError(
                "shuffle=True needs a source with __getitem__ and __len__. Leave it out, and add "
                ".shuffle(buffer_size)."
            )
        self._limit = checks.optional_integer("num_samples", num_samples) or None
        self._rewinds = _Rewinds()

    def _take_batch_sampler(self, lists: object, has_another_order: bool) -> None:
        if has_another_order:
            raise ValueError(
                "batch_sampler decides the order, so leave out num_samples, shuffle, sampler, "
                "num_shards and shard_id"
            )
        if not _is_indexable(self.source):
            raise ValueError("a batch_sampler needs a source with __getitem__ and __len__")
        if not isinstance(lists, Iterable):
            raise TypeError(f"batch_sampler must be iterable, not {lists!r:.100}")
        if self._collate_fn is not None:
            checks.function("collate_fn", self._collate_fn)
        self._lists, self._batch_size = Replay(lists) if is_one_shot(lists) else lists, -1

    def set_dataset_size(self, size: int) -> None:
        """State how many rows an iterable gives, so that they need not be counted.

        Args:
            size: The rows in one epoch.

        Raises:
            ValueError: If the source is indexable, and so has a length of its own.

        Example:
            >>> rows = ml.GeneratorDataset(lambda: iter(range(1000)), "n")
            >>> rows.set_dataset_size(1000)
            >>> len(rows.batch(100))
            10
        """
        if _is_indexable(self.source):
            raise ValueError("this source has a length; use num_samples to keep fewer of its rows")
        self._stated_size = checks.integer("size", size)
        config.change()

    def _plan(self, context: Context) -> Rows:
        if self._lists is not None:
            return sampled(context, self._sampler, self._listed)
        if _is_indexable(self.source):
            return self._indexed(context)
        return sampled(context, self._sampler, self._iterated)

    def _lookup(self, context: Context) -> tuple[Read, stages.Map]:
        """The row numbers, and the stage that turns them into rows."""
        read = Read(context, _Indices(self.source, self._label), _Indices.columns)
        steps = [_Lookup(self.source, self._check, self._fields)]
        return read, stages.Map(context, steps, [_INDEX], self._columns, self._columns, "source")

    def _listed(self, context: Context) -> Rows:
        read, lookup = self._lookup(context)
        names, collate = self._columns, Collate("batch_sampler", {})

        def check(numbers: object) -> np.ndarray:
            if not len(rows := row_numbers("batch_sampler", numbers, read.length)):
                raise ValueError("batch_sampler gave an empty batch")
            return rows

        assert self._lists is not None
        lists = Lists(context, self._lists, check)
        rows = build.stage(context, lists, FetchLists(read, lookup), self._in_workers)
        if self._collate_fn is not None:
            steps = [PerBatchMap(self._collate_fn, collate, names)]
            mapped = stages.Map(context, steps, names, names, names, "collate_fn")
            rows = build.stage(context, rows, mapped, self._in_workers)
        return build.stage(context, rows, collate)

    def _indexed(self, context: Context) -> Rows:
        read, lookup = self._lookup(context)
        indices = sampled(
            context,
            self._sampler,
            lambda _: read,
            lambda name: labels_of(nodes.Mapped(read, lookup), name),
        )
        return build.stage(context, indices, lookup, self._in_workers)

    def _iterated(self, context: Context) -> Rows:
        source = copy_for_probing(self._iterable) if context.probing else self._iterable
        check, length, values_of = self._check, self._stated_size, self._fields.values_of
        rewinds = self._rewinds if source is self._iterable else _Rewinds()

        def start() -> Iterator[object]:
            rows = iter(source if isinstance(source, Iterable) else source())
            # An iterator that the source keeps may be the one that the last epoch used up.
            if isinstance(source, Iterator) or sys.getrefcount(rows) > _ONE_OWNER:
                rows = rewinds.checked(rows)
            rows = map(values_of, rows)
            return map(check, rows) if check else rows

        if length is None and isinstance(source, Sized):
            length = len(source)
        rows = Iterated(context, self._label, start, self._columns, length, source)
        return rows if self._limit is None else build.window(rows, 0, self._limit)


class _Next:
    """Wraps an iterator that has begun, so that its own ``__iter__`` cannot start it again."""

    def __init__(self, rows: Iterator[object]) -> None:
        self._rows = rows

    def __iter__(self) -> _Next:
        return self

    def __next__(self) -> object:
        return next(self._rows)


class _Rewinds:
    """Notices a source that gives an iterator again without starting it again."""

    def __init__(self) -> None:
        self._had_rows = False

    def checked(self, source: Iterator[object]) -> Iterator[object]:
        """Passes the rows on, and raises if there are none although an earlier epoch had some.

        This is not a generator, because one could not go on after a bad row.
        """
        empty = True

        def seen(item: object) -> object:
            nonlocal empty
            empty, self._had_rows = False, True
            return item

        def end() -> None:
            if empty and self._had_rows:
                problem = (
                    "the source is used up after one epoch. Rewind it in its __iter__, or make a "
                    "new iterator each time."
                )
                raise final(RuntimeError(problem))

        return itertools.chain(map(seen, _Next(source)), iter(end, None))
