"""Copies each large sample into its batch at once, while it is still in the CPU's cache.

Torch copies only when the batch is complete, and a dataset may change a sample until then. So an
array is moved only if nothing else can reach it. Its row in the batch then takes its place in the
sample, which stays a sample like any other, whatever the rest of the batch turns out to be.
"""

from __future__ import annotations

import operator
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from mploader.loader import private, streaming, tensors
from mploader.workers import slots

_LARGE_BYTES = 48 << 10  # below this, the checks cost more than they save
_MOST_BYTES = 2 << 30  # a stream's batch size may be far above what it will give
_ONE_HOLDER = 2  # sys.getrefcount also counts its own argument
_MOST_FIELDS, _DEEPEST = 64, 4


class Placer:
    """The columns of one batch of at most ``count`` samples."""

    def __init__(self, count: int, pool: slots.Pool) -> None:
        self._count, self._pool = count, pool
        # For each path into a sample: the column, and the rows of it that are filled.
        self.columns: dict[tuple[Any, ...], tuple[Any, list[Any]]] = {}

    def place(self, holder: Any, key: Any, path: tuple[Any, ...] = ()) -> None:
        """Move the large arrays in ``holder[key]``. The caller must hold no other reference."""
        if sys.getrefcount(holder[key]) != _ONE_HOLDER:
            return
        kind = type(holder[key])
        if kind is np.ndarray:
            if holder[key].nbytes >= _LARGE_BYTES and _owns_memory(holder[key]):
                holder[key] = self._move(holder[key], path)
        elif kind is torch.Tensor:
            if _is_large(holder[key]) and private.owns_memory(holder[key]):
                holder[key] = self._move(holder[key], path)
        elif kind in (tuple, list, dict) and len(holder[key]) <= _MOST_FIELDS:
            if len(path) == _DEEPEST:
                return
            fields = holder[key] = list(holder[key]) if kind is tuple else holder[key]
            for field in list(fields) if kind is dict else range(len(fields)):
                self.place(fields, field, (*path, field))
            if kind is tuple:
                holder[key] = tuple(fields)

    def stacked(self, values: Sequence[Any]) -> Any:
        """The column that these values are the rows of, if there is one."""
        for column, rows in self.columns.values():
            if len(values) == len(rows) and all(map(operator.is_, values, rows)):
                return column if len(rows) == len(column) else column[: len(rows)]
        return None

    def _move(self, value: Any, path: tuple[Any, ...]) -> Any:
        if weakref.getweakrefcount(value):
            return value
        if path not in self.columns:
            if value.nbytes * self._count > _MOST_BYTES:
                return value
            allocate: Any = slots.empty if type(value) is np.ndarray else tensors.empty
            self.columns[path] = allocate((self._count, *value.shape), value.dtype, self._pool), []
        column, rows = self.columns[path]
        row = column[len(rows)]
        if type(row) is not type(value) or row.dtype != value.dtype or row.shape != value.shape:
            return value
        if column.nbytes >= streaming.COLUMN_BYTES and (source := _start(value)):
            streaming.copy(_start(row), source, row.nbytes)
        else:
            row[...] = value
        rows.append(row)
        return row


def _start(value: Any) -> int:
    """The address of an array or tensor, or 0 if its bytes are not in order."""
    if type(value) is np.ndarray:
        return value.ctypes.data if value.flags.c_contiguous else 0
    return value.data_ptr() if value.is_contiguous() else 0


def _owns_memory(array: np.ndarray) -> bool:
    if array.dtype not in tensors.TORCH_DTYPES:
        return False
    if array.base is None:
        return array.flags.owndata
    return (
        type(array.base) is np.ndarray
        and array.base.flags.owndata
        and sys.getrefcount(array.base) == _ONE_HOLDER
        and not weakref.getweakrefcount(array.base)
    )


def _is_large(tensor: torch.Tensor) -> bool:
    return tensors.is_plain(tensor) and tensor.nbytes >= _LARGE_BYTES
