"""Moves samples up from one default-collated batch to the one before, where some were skipped."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from mploader.device import rebuilt


def length(batch: Any) -> int:
    """Its samples, or 0 if it has no field."""
    if _is_field(batch):
        return len(batch)
    return max(map(length, batch.values() if isinstance(batch, Mapping) else batch), default=0)


def refilled(short: Any, following: Any, size: int) -> tuple[Any, Any]:
    """Up to ``size`` samples of the two, and the rest or None. Unlike batches stay as they are."""
    room = size - length(short)

    def join(first: Any, second: Any) -> Any:
        if isinstance(first, torch.Tensor):
            return torch.cat([first, second[:room]])
        return first + second[:room]

    def rest(field: Any) -> Any:
        return field[room:].clone() if isinstance(field, torch.Tensor) else field[room:]

    try:
        joined = _each_field(join, short, following)
    except (LookupError, RuntimeError, TypeError, ValueError):
        return short, following
    return joined, _each_field(rest, following) if length(following) > room else None


def _is_field(value: Any) -> bool:
    """A tensor, or a string of each sample. A sample's own strings are each collated apart."""
    listed = type(value) in (list, tuple) and len(value) > 0
    return isinstance(value[0], str | bytes) if listed else isinstance(value, torch.Tensor)


def _each_field(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    if _is_field(first):
        return function(first, *others)
    if any(len(other) != len(first) for other in others):
        raise ValueError("the batches have different fields")
    keys = first if isinstance(first, Mapping) else range(len(first))
    fields = [_each_field(function, first[key], *(other[key] for other in others)) for key in keys]
    return rebuilt(first, fields)
