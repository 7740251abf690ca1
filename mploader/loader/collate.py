"""Torch's default collation, written straight into slots.

Each rule here covers the usual case for one kind of value, and leaves every other, errors included,
to torch's rule. Torch's own code also walks every container but the plain tuple, list and dict.
"""

from __future__ import annotations

import array
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate, get_worker_info

from mploader.columns import bulk_copy
from mploader.columns.columns import are_alike
from mploader.loader import tensors, torch_private
from mploader.loader.early_collate import EarlyCollator
from mploader.loader.fuse import pending
from mploader.workers.transport import slots

_ARRAY_TYPES = frozenset({np.ndarray, np.memmap})
_dtype, _form = operator.attrgetter("dtype"), operator.attrgetter("dtype", "shape")


def collate(
    samples: Any,
    pool: slots.Pool,
    collator: EarlyCollator | None,
    finish: Callable[[np.ndarray], object],
) -> object:
    """Return what ``default_collate`` would. ``finish`` makes a tensor, or what will become one."""
    if type(samples) is not list or not samples or not torch_private.rules_are_stock():
        return default_collate(samples)
    rules = _Rules(_RULES)
    rules.pool, rules.collator = pool, collator if collator and collator.columns else None
    return _walk(samples, rules, finish)


def _walk(values: Sequence[Any], rules: _Rules, finish: Callable[[np.ndarray], object]) -> object:
    first = values[0]
    kind = type(first)
    if rule := _RULE_OF_TYPE.get(kind):
        return _leaf(rule, values, collate_fn_map=rules, finish=finish)
    if kind is str or kind is bytes:
        return values
    if kind is dict and len(first) > 1:
        columns = zip(first, zip(*map(operator.itemgetter(*first), values)))  # noqa: B905
        return {key: _walk(list(column), rules, finish) for key, column in columns}
    if kind is dict:
        return {key: _walk([value[key] for value in values], rules, finish) for key in first}
    if kind is tuple or kind is list:
        try:
            transposed = list(zip(*values, strict=True))
        except (TypeError, ValueError):
            pass
        else:
            return [_walk(column, rules, finish) for column in transposed]
    return torch_private.collate_by_rules(values, collate_fn_map=rules)


def _leaf(
    kind: object,
    values: Sequence[object],
    *,
    collate_fn_map: _Rules,
    finish: Callable[[np.ndarray], object] = tensors.from_array,
) -> object:
    try:
        batch = _QUICK[kind](values, collate_fn_map)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        batch = None
    if batch is None:
        if kind is np.ndarray:
            values = list(map(in_native_order, values))
        return torch_private.STOCK_RULES[kind](values, collate_fn_map=collate_fn_map)
    return finish(batch) if type(batch) is np.ndarray else batch


def in_native_order(value: object) -> object:
    """Torch refuses the big-endian arrays that medical and astronomical files hold."""
    if isinstance(value, np.ndarray) and not value.dtype.isnative:
        return value.astype(value.dtype.newbyteorder("="))
    return value


class _Rules(torch_private.Rules):
    """Torch hands the table of rules to each rule, so it also carries what they need."""

    __slots__ = ("collator", "pool")
    collator: EarlyCollator | None
    pool: slots.Pool


def _tensors(values: Sequence[torch.Tensor], rules: _Rules) -> torch.Tensor | np.ndarray | None:
    if rules.collator and (stacked := rules.collator.stacked(values)) is not None:
        return stacked
    if isinstance(first := values[0], pending.PendingTensor):
        return pending.stacked(values)
    if not (tensors.is_plain(first) and are_alike(type, values) and are_alike(_dtype, values)):
        return None
    if first.nbytes * len(values) < slots.SMALL_BYTES:
        stacked = torch.stack(tuple(values))  # which keeps channels last, as torch's workers do not
        return stacked.contiguous() if get_worker_info() else stacked
    out = tensors.empty((len(values), *first.shape), first.dtype, rules.pool)
    return torch.stack(tuple(values), out=out)


def _arrays(values: Sequence[np.ndarray], rules: _Rules) -> np.ndarray | None:
    if rules.collator and (stacked := rules.collator.stacked(values)) is not None:
        return stacked
    first = values[0]
    if type(first) not in _ARRAY_TYPES or first.dtype not in tensors.TORCH_DTYPES:
        return None
    if not (first.size and are_alike(type, values)):
        return None
    if not first.ndim:
        return np.array(values, first.dtype) if are_alike(_form, values) else None
    if not are_alike(len, values):  # NumPy checks the rest
        return None
    out = tensors.empty_array((len(values), *first.shape), first.dtype, rules.pool)
    if out.nbytes >= bulk_copy.COLUMN_BYTES and bulk_copy.suits(first) and are_alike(_form, values):
        bulk_copy.copy_rows(values, out)
    elif len(values) == 1:
        out[0] = first
    else:
        np.concatenate(values, out=out.reshape(-1, *first.shape[1:]), casting="no")
    return out


def _numpy_scalars(values: Sequence[np.generic], _: _Rules) -> np.ndarray | None:
    dtype = values[0].dtype
    if dtype not in tensors.TORCH_DTYPES or not are_alike(type, values):
        return None
    return np.array(values, dtype)


def _floats(values: Sequence[float], _: _Rules) -> np.ndarray | None:
    return np.frombuffer(array.array("d", values), np.float64)


def _integers(values: Sequence[int], _: _Rules) -> np.ndarray | None:
    if type(values[0]) is bool:
        return np.array(values, bool) if are_alike(type, values) else None
    return np.frombuffer(array.array("q", values), np.int64)


_QUICK: dict[object, Callable[[Sequence[Any], _Rules], Any]] = {
    torch.Tensor: _tensors,
    np.ndarray: _arrays,
    torch_private.NUMPY_SCALARS: _numpy_scalars,
    float: _floats,
    int: _integers,
}
# For exact types, the rule that torch's search of its table would end at.
_RULE_OF_TYPE: dict[type, object] = {
    **{kind: kind for kind in (torch.Tensor, np.ndarray, float, int)},
    **{dtype.type: torch_private.NUMPY_SCALARS for dtype in tensors.TORCH_DTYPES},
    bool: int,
}
_RULES = torch_private.STOCK_RULES | {kind: functools.partial(_leaf, kind) for kind in _QUICK}
