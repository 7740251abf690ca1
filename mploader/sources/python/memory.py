"""Datasets of what is already in memory."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from mploader import checks
from mploader.columns import bulk_copy
from mploader.columns.builder import ColumnWriter, as_array, as_value
from mploader.columns.columns import Column, LazyColumn, LazyGather, Ragged, Table, nbytes
from mploader.columns.strings import Strings, are_all_str
from mploader.pipeline.source import SourceDataset
from mploader.plan.source import Reader, Source
from mploader.samplers import Sampler
from mploader.sources.python.stored_arrays import StoredArray


class MemorySource(Source):
    """A source of columns in memory. Each is an array, or rows that differ in shape."""

    def __init__(self, values: Mapping[str, object]) -> None:
        self.values = {name: _column(name, value) for name, value in values.items()}
        self.columns = tuple(values)
        # Every process of a plan has these, so row numbers can stand for their rows.
        self.tables = {k: Table([v]) for k, v in self.values.items() if isinstance(v, np.ndarray)}
        lengths = {name: len(column) for name, column in self.values.items()}
        if len(set(lengths.values())) != 1:
            raise ValueError(f"the columns must have one length, but they have {lengths}")
        # An array is not copied, so its owner can still write to it.
        self.changes_between_epochs = any(
            _is_writable(column) and not isinstance(values[name], list | tuple | range)
            for name, column in self.values.items()
        )

    def __len__(self) -> int:
        return len(self.values[self.columns[0]])

    def open(self) -> Reader:
        readers = {name: self._reader(name) for name in self.values}
        return lambda rows: {name: read(rows) for name, read in readers.items()}

    def _reader(self, name: str) -> Callable[[np.ndarray], Column]:
        column = self.values[name]
        if name in self.tables:
            return functools.partial(LazyGather, self.tables[name])
        if isinstance(column, Ragged):
            return functools.partial(column.pick, bounds=column.bounds())
        if isinstance(column, Strings):
            return column.pick
        if isinstance(column, StoredArray):
            return column.take
        return lambda rows: [as_value(column[row]) for row in rows.tolist()]

    def locate(self, row: int) -> str:
        return f"row {row} of the data in memory"

    def labels(self, column: str) -> np.ndarray | None:
        values = self.values.get(column)
        return values if isinstance(values, np.ndarray) and values.ndim == 1 else None


def _is_writable(array: Any) -> bool:
    """Whether an array's values can change. Even a read-only one's can, unless it is ``bytes``."""
    if not isinstance(array, np.ndarray):
        return isinstance(array, StoredArray)
    while isinstance(array.base, np.ndarray):
        array = array.base
    return type(array.base) is not bytes or array.flags.writeable


def _has_gaps(value: object) -> bool:
    """Whether a column has missing values that an array would turn into numbers.

    A masked array would lose its mask, and integers of Arrow or pandas would become floats.
    """
    if isinstance(value, np.ndarray):
        return type(value).__module__.startswith("numpy.ma") and bool(np.ma.is_masked(value))
    if getattr(value, "null_count", 0) and hasattr(value, "type"):
        return "int" in str(value.type)
    integers = getattr(getattr(value, "dtype", None), "kind", None) in ("i", "u")
    return integers and bool(getattr(value, "hasnans", False))


def _column(name: str, value: Any) -> Any:
    if isinstance(value, StoredArray):
        return value
    if StoredArray.lacks_length(value):
        return StoredArray(value)
    if isinstance(value, str | bytes | Mapping) or not hasattr(value, "__len__"):
        raise TypeError(f"column {name!r} must be an array or a list of rows, not {value!r:.100}")
    if _has_gaps(value):
        raise ValueError(
            f"column {name!r} has missing values, which an array would turn into numbers. Fill "
            "them first."
        )
    # An array would give all strings the longest's room.
    if not (isinstance(value, Sequence) and any(isinstance(row, str | bytes) for row in value)):
        # Rows that no one array can hold stay apart, or are refused one by one.
        with contextlib.suppress(TypeError, ValueError):
            array = as_array(value) if isinstance(value, Sequence) else np.asarray(value)
            if array.dtype.kind != "O":
                return array
    writer = ColumnWriter(len(value))
    for row in value:
        writer.add(row)
    column = writer.finish(len(value))
    if not isinstance(column, list):
        return column.rows() if isinstance(column, LazyColumn) else column
    # Packed, short rows are gathered without a Python object each, and forked workers copy none.
    if column and are_all_str(column):
        return Strings.of(column)
    return (nbytes(column) < bulk_copy.ROW_BYTES * len(column) and Ragged.of(column)) or column


def _unpacked(column: Column) -> object:
    if isinstance(column, Strings):
        return column.tolist()
    return column.rows() if isinstance(column, LazyColumn) else column


class NumpySlicesDataset(SourceDataset):
    """Rows from arrays or lists in memory, sliced along their first axis.

    Arrays are not copied, so each loop sees them as they are then. Lists are copied now. A zarr
    array stays in its store.

    Args:
        data: One column, a tuple of columns, or a dict of them by name.
        column_names: The names of the columns. By default they are the dict's keys, or
            ``column_0``, ``column_1`` and so on.
        num_samples: The most rows in an epoch, counted after sharding. None or 0 keeps all.
        num_parallel_workers: The pipeline's workers, or 0 to run in this process. The largest
            number in a pipeline wins, and by default ``config`` decides.
        shuffle: Whether each epoch has a new random order. By default it has.
        sampler: A ``Sampler``, or row numbers, to use in place of ``shuffle`` and the shards.
        num_shards: The number of ranks that divide the rows into equal shares.
        shard_id: The share that this rank reads, from 0. Give it with ``num_shards``.

    Raises:
        ValueError: If the columns differ in length, or there is not one name for each.

    Example:
        >>> rows = ml.NumpySlicesDataset({"x": [[1, 2], [3, 4]], "y": [0, 1]}, shuffle=False)
        >>> [(x.tolist(), int(y)) for x, y in rows]
        [([1, 2], 0), ([3, 4], 1)]
    """

    def __init__(
        self,
        data: object,
        column_names: checks.Names | None = None,
        num_samples: int | None = None,
        num_parallel_workers: int | None = None,
        shuffle: bool | None = None,
        sampler: Sampler | Iterable[int] | None = None,
        num_shards: int | None = None,
        shard_id: int | None = None,
    ) -> None:
        if isinstance(data, Mapping):
            names, values = list(data), list(data.values())
        else:
            values = list(data) if isinstance(data, tuple) else [data]
            names = [f"column_{number}" for number in range(len(values))]
        named = checks.names("column_names", column_names or names)
        if len(named) != len(values):
            raise ValueError(
                f"column_names is {list(named)}, but data has {len(values)} column(s). "
                "Give several columns as a tuple or a dict."
            )
        source = MemorySource(dict(zip(named, values, strict=True)))
        order = shuffle, sampler, num_shards, shard_id
        super().__init__(source, None, num_samples, num_parallel_workers, *order)
        self._values = source.values

    def arguments(self) -> dict[str, Any]:
        data = {name: _unpacked(column) for name, column in self._values.items()}
        return super().arguments() | {"data": data, "column_names": None}


class PaddedDataset(SourceDataset):
    """A few rows in a fixed order, as filler to ``concat`` to another dataset before sharding.

    Args:
        padded_samples: The rows, each a dict of values by column name.

    Raises:
        ValueError: If there are no rows, or their keys differ.

    Example:
        >>> rows = ml.NumpySlicesDataset({"n": [1, 2, 3]}, shuffle=False)
        >>> [int(n) for (n,) in rows + ml.PaddedDataset([{"n": -1}])]
        [1, 2, 3, -1]
    """

    def __init__(self, padded_samples: Sequence[Mapping[str, object]]) -> None:
        if not padded_samples or not all(isinstance(row, Mapping) for row in padded_samples):
            raise ValueError(f"padded_samples must be a list of dicts, not {padded_samples!r:.100}")
        names = checks.names("each sample's keys", list(padded_samples[0]))
        for number, row in enumerate(padded_samples):
            if set(row) != set(names):
                raise ValueError(f"sample {number} has the keys {list(row)}, not {list(names)}")
        values = {name: [row[name] for row in padded_samples] for name in names}
        super().__init__(MemorySource(values), shuffle=False)
