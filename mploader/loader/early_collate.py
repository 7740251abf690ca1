"""Copies each large sample into its batch at once, while it is still in the CPU's cache.

Torch copies only when the batch is complete, and a dataset may change a sample until then. So an
array is moved only if nothing else can reach it. Its row in the batch then takes its place in the
sample, which stays a sample like any other, whatever the rest of the batch turns out to be.
"""

from __future__ import annotations

import ctypes
import operator
import sys
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch

from mploader.columns import bulk_copy
from mploader.loader import tensors, torch_private
from mploader.workers import system
from mploader.workers.transport import slots

_LARGE_BYTES = 48 << 10  # below this, the checks cost more than they save
_MOST_BYTES = 2 << 30  # a stream's batch size may be far above what it will give
_ONE_HOLDER = 2  # sys.getrefcount also counts its own argument
_MOST_FIELDS, _DEEPEST = 64, 4
_CONTAINERS = frozenset({tuple, list, dict})
_TV_IMAGE = "torchvision.tv_tensors._image"
_WORTH_A_LOOK = _CONTAINERS | {np.ndarray, torch.Tensor}


class _Column:
    """One array of a batch, and the rows of it that are filled."""

    def __init__(self, first: Any, count: int, pool: slots.Pool) -> None:
        self.form = type(first), first.dtype, first.shape
        allocate: Any = slots.empty if type(first) is np.ndarray else tensors.empty
        self.whole = allocate((count, *first.shape), first.dtype, pool)
        self.rows: list[np.ndarray | torch.Tensor] = []
        self._row_bytes: int = first.nbytes
        self._start = _start(self.whole) if self.whole.nbytes >= bulk_copy.COLUMN_BYTES else 0

    def add(self, value: Any) -> np.ndarray | torch.Tensor:
        """Copy ``value`` to the next row, and return that row."""
        number, size = len(self.rows), self._row_bytes
        row = self.whole[number]
        if self._start and (source := _start(value)):
            ctypes.memmove(self._start + number * size, source, size)
        else:
            row[...] = value
        self.rows.append(row)
        return row


class EarlyCollator:
    """The columns of one batch of at most ``count`` samples, by their paths into a sample."""

    def __init__(self, count: int, pool: slots.Pool) -> None:
        self._count, self._pool = count, pool
        self.columns: dict[tuple[Hashable, ...], _Column] = {}

    def place(self, holder: Any, key: Hashable, path: tuple[Hashable, ...] = ()) -> None:
        """Move the large arrays in ``holder[key]``. The caller must hold no other reference."""
        if sys.getrefcount(holder[key]) != _ONE_HOLDER:
            return
        value = holder[key]
        kind = type(value)
        if kind in _CONTAINERS:
            if len(value) > _MOST_FIELDS or len(path) == _DEEPEST:
                return
            if kind is tuple:
                value = holder[key] = list(value)
            for field in list(value) if kind is dict else range(len(value)):
                if (inner := type(value[field])) in _WORTH_A_LOOK or inner.__module__ == _TV_IMAGE:
                    self.place(value, field, (*path, field))
            if kind is tuple:
                holder[key] = tuple(value)
            return
        if kind.__module__ == _TV_IMAGE and _collates_as_tensor(value):
            kind = value.__class__ = torch.Tensor
        if kind is np.ndarray:
            movable = value.nbytes >= _LARGE_BYTES and _owns_memory(value)
        else:
            movable = _is_large(value) and torch_private.owns_memory(value)
        if not movable or weakref.getweakrefcount(value):
            return
        column = self.columns.get(path)
        if column is None and value.nbytes * self._count <= _MOST_BYTES:
            column = self.columns[path] = _Column(value, self._count, self._pool)
        if column and column.form == (kind, value.dtype, value.shape):
            holder[key] = column.add(value)

    def stacked(self, values: Sequence[object]) -> Any:
        """The array or tensor that these values are the rows of, if there is one."""
        for column in self.columns.values():
            whole, rows = column.whole, column.rows
            if len(values) == len(rows) and all(map(operator.is_, values, rows)):
                return whole if len(rows) == len(whole) else whole[: len(rows)]
        return None


def _start(value: np.ndarray | torch.Tensor) -> int:
    """The address of an array or tensor, or 0 if its bytes cannot be copied as they lie."""
    if isinstance(value, np.ndarray):
        return system.address(value)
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


def _collates_as_tensor(image: torch.Tensor) -> bool:
    """Torchvision's ``Image`` does, unless the user has asked for it to keep its class."""
    is_plain = not weakref.getweakrefcount(image) and torch_private.rules_are_stock()
    return is_plain and type(image.unsqueeze(0)) is torch.Tensor
