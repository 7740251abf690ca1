"""Datasets that are only arrays in memory: one gather a batch, and no call for each sample."""

from __future__ import annotations

import array
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from mploader.columns.gathering import take_into
from mploader.loader import tensors, torch_private
from mploader.loader.sampling import PackedKeys
from mploader.workers.transport import slots


def is_subset(dataset: object) -> bool:
    """Whether it is exactly a ``Subset``. A subclass may read its samples another way."""
    return type(dataset) is Subset and "__getitems__" not in vars(dataset)


def _beneath_subsets(dataset: Any) -> Any:
    while is_subset(dataset):
        dataset = dataset.dataset
    return dataset


def can_gather(dataset: object) -> bool:
    dataset = _beneath_subsets(dataset)
    if type(dataset) is TensorDataset and "__getitems__" not in vars(dataset):
        return all(map(tensors.is_plain, dataset.tensors))
    if type(dataset) in (np.ndarray, np.memmap):
        return dataset.dtype in tensors.TORCH_DTYPES
    return tensors.is_plain(dataset)


def gather(
    dataset: object, keys: object, pool: slots.Pool
) -> torch.Tensor | list[torch.Tensor] | None:
    """The default collation of these samples, or None if they must be read one by one."""
    if not torch_private.rules_are_stock() or (rows := rows_of(dataset, keys)) is None:
        return None
    dataset = _beneath_subsets(dataset)
    try:
        if type(dataset) is TensorDataset:
            return [_take(tensor, rows, pool) for tensor in dataset.tensors]
        return _take(dataset, rows, pool)
    except (IndexError, TypeError, RuntimeError):
        return None  # the keys are negative, or wrong in a way that torch will put into words


def rows_of(dataset: Any, keys: object) -> np.ndarray | None:
    """The numbers that ``keys`` have beneath any subsets, or None if they are unusual."""
    try:
        rows = _as_rows(keys)
        while is_subset(dataset):
            rows, dataset = _through(dataset.indices, rows), dataset.dataset
        return rows
    except (LookupError, TypeError, ValueError, OverflowError, RuntimeError):
        return None


def _as_rows(keys: Any) -> np.ndarray:
    if type(keys) is PackedKeys:
        return np.frombuffer(keys, np.int64)
    if type(keys) is torch.Tensor:
        keys = keys.numpy()
    if type(keys) is np.ndarray:
        if keys.ndim == 1 and keys.dtype.kind == "i" and len(keys):
            return keys.astype(np.int64)
    elif type(keys) in (list, tuple) and keys and set(map(type, keys)) <= {int, np.int64, np.int32}:
        return np.frombuffer(array.array("q", keys), np.int64)
    raise TypeError("not row numbers")


def _through(indices: Any, rows: np.ndarray) -> np.ndarray:
    if type(indices) is torch.Tensor:
        return _as_rows(indices[torch.from_numpy(rows)])
    if type(indices) is np.ndarray:
        return _as_rows(indices[rows])
    return _as_rows([indices[row] for row in rows.tolist()])


def _take(table: Any, rows: np.ndarray, pool: slots.Pool) -> torch.Tensor:
    shape = (len(rows), *table.shape[1:])
    if type(table) is torch.Tensor:
        small = table.nbytes * len(rows) < slots.SMALL_BYTES * len(table)
        out = None if small else tensors.empty(shape, table.dtype, pool)
        return torch.index_select(table, 0, torch.from_numpy(rows), out=out).contiguous()
    taken = tensors.empty_array(shape, table.dtype, pool)
    if rows.view(np.uint64).max() < len(table):
        take_into(table, rows, taken)
    else:
        taken[...] = table[rows]  # some are negative, or it raises
    return tensors.from_array(taken)
