"""Torch's default collation, written straight into slots.

Torch's own code walks the structure. Each rule here covers the usual case for one kind of value,
and leaves every other, errors included, to the rule that it stands in for.
"""

from __future__ import annotations

import array
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from mploader.loader import private, tensors
from mploader.loader.placing import Placer
from mploader.workers import slots

_ARRAY_TYPES = frozenset({np.ndarray, np.memmap})
_dtype = operator.attrgetter("dtype")


def collate(samples: Any, pool: slots.Pool, placer: Placer | None = None) -> Any:
    """``default_collate(samples)``."""
    if type(samples) is not list or not samples or not private.rules_are_stock():
        return default_collate(samples)
    rules = _Rules(_RULES)
    rules.pool, rules.placer = pool, placer
    if type(samples[0]) is tuple:
        try:
            columns = list(zip(*samples, strict=True))
        except (TypeError, ValueError):
            return default_collate(samples)
        return [private.collate_by_rules(column, collate_fn_map=rules) for column in columns]
    return private.collate_by_rules(samples, collate_fn_map=rules)


class _Rules(private.Rules):
    """Torch hands the table of rules to each rule, so it also carries what they need."""

    __slots__ = ("placer", "pool")
    placer: Placer | None
    pool: slots.Pool


def _tensors(values: Sequence[Any], rules: _Rules) -> torch.Tensor | None:
    if rules.placer and (stacked := rules.placer.stacked(values)) is not None:
        return stacked
    first = values[0]
    if not tensors.is_plain(first) or set(map(type, values)) != {torch.Tensor}:
        return None
    if len(set(map(_dtype, values))) > 1:
        return None
    if first.nbytes * len(values) < slots.SMALL_BYTES:
        return torch.stack(tuple(values))
    out = tensors.empty((len(values), *first.shape), first.dtype, rules.pool)
    return torch.stack(tuple(values), out=out)


def _arrays(values: Sequence[Any], rules: _Rules) -> torch.Tensor | None:
    if rules.placer and (stacked := rules.placer.stacked(values)) is not None:
        return stacked
    first = values[0]
    if first.dtype not in tensors.TORCH_DTYPES or not set(map(type, values)) <= _ARRAY_TYPES:
        return None
    if len(set(map(len, values))) > 1 or not first.size:
        return None
    out = slots.empty((len(values), *first.shape), first.dtype, rules.pool)
    np.concatenate(values, out=out.reshape(-1, *first.shape[1:]), casting="no")
    return tensors.from_array(out)


def _numpy_scalars(values: Sequence[Any], _: _Rules) -> torch.Tensor | None:
    dtype = values[0].dtype
    if dtype not in tensors.TORCH_DTYPES or len(set(map(type, values))) > 1:
        return None
    return tensors.from_array(np.array(values, dtype))


def _floats(values: Sequence[Any], _: _Rules) -> torch.Tensor | None:
    return tensors.from_array(np.frombuffer(array.array("d", values), np.float64))


def _integers(values: Sequence[Any], _: _Rules) -> torch.Tensor | None:
    if type(values[0]) is bool:
        return None
    return tensors.from_array(np.frombuffer(array.array("q", values), np.int64))


def _rule(kind: Any, quick: Any) -> Any:
    stock = private.STOCK_RULES[kind]

    def rule(values: Sequence[Any], *, collate_fn_map: _Rules) -> Any:
        try:
            batch = quick(values, collate_fn_map)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            batch = None
        return stock(values, collate_fn_map=collate_fn_map) if batch is None else batch

    return rule


_QUICK = {
    torch.Tensor: _tensors,
    np.ndarray: _arrays,
    private.NUMPY_SCALARS: _numpy_scalars,
    float: _floats,
    int: _integers,
}
_RULES = private.STOCK_RULES | {kind: _rule(kind, quick) for kind, quick in _QUICK.items()}
