"""Tells the user's samplers the epoch, if they have a ``set_epoch`` and nobody else calls it."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Protocol, cast

_LARGEST = (1 << 31) - 1  # samplers make seeds of it, and the passes of a repeat count past that
_left_as: dict[
    int, tuple[weakref.ref[object], dict[str, int]]
] = {}  # each sampler's numbers, by id


class _HasEpoch(Protocol):
    def set_epoch(self, epoch: int, /) -> object: ...


def tell(sampler: object, epoch: int) -> None:
    """Call ``set_epoch`` on it, and on the samplers that it wraps."""
    for each in _with_set_epoch(sampler):
        each.set_epoch(epoch % _LARGEST)
        _remember(each)


def advance(sampler: object, epoch: int) -> None:
    """Sets the epoch of each sampler that would otherwise give its last order again."""
    for each in _with_set_epoch(sampler):
        if id(each) in _left_as:
            unchanged = _left_as[id(each)][1] == _numbers(each)
        else:
            unchanged = epoch > 0 and not getattr(each, "epoch", 0)
        if unchanged:
            each.set_epoch(epoch % _LARGEST)
        if unchanged or id(each) not in _left_as:
            _remember(each)


def _with_set_epoch(sampler: object) -> Iterator[_HasEpoch]:
    seen: list[object] = []
    while sampler is not None and not any(sampler is each for each in seen):
        seen.append(sampler)
        if callable(getattr(sampler, "set_epoch", None)):
            yield cast(_HasEpoch, sampler)
        sampler = getattr(sampler, "sampler", getattr(sampler, "batch_sampler", None))


def _numbers(sampler: object) -> dict[str, int]:
    held = getattr(sampler, "__dict__", {})
    if type(held.get("epoch")) is int:
        return {"epoch": held["epoch"]}
    return {k: v for k, v in held.items() if type(v) is int and k != "dataset_size"}


def _remember(sampler: object) -> None:
    if hasattr(sampler, "__weakref__"):
        key = id(sampler)
        _left_as[key] = weakref.ref(sampler, lambda _: _left_as.pop(key, None)), _numbers(sampler)
