"""Cuts and joins default-collated batches, so that samples can move up where some were skipped."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from mploader.device import rebuilt


class Collated:
    """A ``batch`` as a run of samples, for a ``Rebatcher``."""

    def __init__(self, batch: Any) -> None:
        self.batch = batch

    def __len__(self) -> int:
        return _length(self.batch)

    def take(self, selection: slice) -> Collated:
        return Collated(_each_field(operator.itemgetter(selection), self.batch))

    def detached(self) -> object:
        """A copy of the batch. A view would bring all that it was cut from into a saved state."""
        return _each_field(lambda f: f.clone() if isinstance(f, torch.Tensor) else f, self.batch)

    @staticmethod
    def join(parts: Sequence[Collated]) -> Collated:
        return Collated(_each_field(_joined, *(part.batch for part in parts)))

    def fits(self, other: Collated) -> bool:
        """Whether the two have the same fields, with samples of the same shapes."""
        return _layout(self.batch) == _layout(other.batch)


def _is_field(value: object) -> bool:
    """A tensor, or a string of each sample. A sample's own strings are each collated apart."""
    if isinstance(value, list | tuple):
        return type(value) in (list, tuple) and bool(value) and isinstance(value[0], str | bytes)
    return isinstance(value, torch.Tensor)


def _length(batch: Any) -> int:
    """Count the batch's samples. It has 0 if it has no field."""
    if _is_field(batch):
        return len(batch)
    return max(map(_length, batch.values() if isinstance(batch, Mapping) else batch), default=0)


def _layout(batch: Any) -> object:
    if _is_field(batch):
        return (batch.shape[1:], batch.device) if isinstance(batch, torch.Tensor) else str
    if isinstance(batch, Mapping):
        return {key: _layout(value) for key, value in batch.items()}
    return [_layout(value) for value in batch]


def _joined(first: Any, *others: Any) -> object:
    if isinstance(first, torch.Tensor):
        return torch.cat([first, *others]) if others else first
    return type(first)(itertools.chain(first, *others))


def _each_field(function: Callable[..., object], first: Any, *others: Any) -> object:
    if _is_field(first):
        return function(first, *others)
    keys = first if isinstance(first, Mapping) else range(len(first))
    fields = [_each_field(function, first[key], *(other[key] for other in others)) for key in keys]
    return rebuilt(first, fields)
