"""Datasets of what is already in memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mploader import checks
from mploader.blocks.columns import Column, Picked, Table, Virtual
from mploader.blocks.writer import ColumnWriter, as_value
from mploader.pipeline.source import SourceDataset
from mploader.plan.source import Reader, Source


class MemorySource(Source):
    """Columns that are arrays, or lists of rows that differ in shape."""

    def __init__(self, values: Mapping[str, Any]) -> None:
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
        values, tables = self.values, self.tables

        def column(name: str, rows: np.ndarray) -> Column:
            if name in tables:
                return Picked(tables[name], rows)
            return [as_value(values[name][row]) for row in rows.tolist()]

        return lambda rows: {name: column(name, rows) for name in values}

    def locate(self, row: int) -> str:
        return f"row {row} of the data in memory"

    def labels(self, column: str) -> np.ndarray | None:
        values = self.values.get(column)
        return values if isinstance(values, np.ndarray) and values.ndim == 1 else None


def _is_writable(array: Any) -> bool:
    """False for a file mapped read-only. Other read-only arrays may be views of writable ones."""
    if isinstance(array, np.memmap):
        return array.mode != "r"
    return isinstance(array, np.ndarray) and (
        not isinstance(array.base, np.ndarray) or _is_writable(array.base)
    )


def _column(name: str, value: Any) -> Any:
    if isinstance(value, str | bytes | Mapping) or not hasattr(value, "__len__"):
        raise TypeError(f"column {name!r} must be an array or a list of rows, not {value!r:.100}")
    # NumPy would turn numbers among strings into strings, and give all strings the longest's room.
    if not (isinstance(value, list | tuple) and any(isinstance(row, str) for row in value)):
        try:
            array = np.asarray(value)
            if array.dtype.kind != "O":
                return array
        except ValueError:  # its rows differ in shape
            pass
    writer = ColumnWriter(len(value))
    for row in value:
        writer.add(row)
    column = writer.finish(len(value))
    return column.rows() if isinstance(column, Virtual) else column


class NumpySlicesDataset(SourceDataset):
    """Slices arrays or lists along their first axis. Arrays are not copied.

    ``data`` is one column, a tuple of columns (named ``column_0``, ... by default), or a dict
    of them. For the other arguments see ``SourceDataset``.
    """

    def __init__(
        self,
        data: Any,
        column_names: checks.Names | None = None,
        num_samples: int | None = None,
        num_parallel_workers: int | None = None,
        shuffle: bool | None = None,
        sampler: Any = None,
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
        return super().arguments() | {"data": self._values, "column_names": None}


class PaddedDataset(SourceDataset):
    """The rows ``padded_samples``, each a dict, in order: filler to concat to another dataset."""

    def __init__(self, padded_samples: Sequence[Mapping[str, Any]]) -> None:
        if not padded_samples or not all(isinstance(row, Mapping) for row in padded_samples):
            raise ValueError(f"padded_samples must be a list of dicts, not {padded_samples!r:.100}")
        names = checks.names("each sample's keys", list(padded_samples[0]))
        for number, row in enumerate(padded_samples):
            if set(row) != set(names):
                raise ValueError(f"sample {number} has the keys {list(row)}, not {list(names)}")
        values = {name: [row[name] for row in padded_samples] for name in names}
        super().__init__(MemorySource(values), shuffle=False)
