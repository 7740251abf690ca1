"""Brings the dataset's epoch to persistent workers, which have their own copies of it.

What ``set_epoch`` did is copied, and the call is never made again: a shuffle in it would give each
worker another order.
"""

from __future__ import annotations

import contextlib
import numbers
from typing import NamedTuple

import torch

from mploader.loader import components
from mploader.loader.frameworks import user_code
from mploader.randomness.fingerprints import fingerprint


class Setting(NamedTuple):
    path: components.Path
    name: str
    value: object


def _is_scalar(value: object) -> bool:
    return value is None or isinstance(value, numbers.Number | str)


def _is_shared(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.is_shared()
    return type(value).__module__.startswith("multiprocessing.")


class EpochAttributes:
    """All that an epoch may have set in a dataset, in those inside it and in their transforms."""

    def __init__(self, dataset: object) -> None:
        self._scalars: dict[str, Setting] = {}
        self._rest: list[object] = []  # which cannot be sent
        for path, part in components.parts_of(dataset):
            held, method = components.attributes(part), getattr(type(part), "set_epoch", None)
            has_epoch = callable(method)
            scalars = {
                k: v for k, v in held.items() if _is_scalar(v) and (has_epoch or "epoch" in k)
            }
            self._scalars |= {f"{path}{k}": Setting(path, k, v) for k, v in scalars.items()}
            # A method that names only numbers changes nothing else, which spares us the search.
            names = user_code.names_in(method) if callable(method) else set()
            if any(not _is_scalar(held.get(name, getattr(type(part), name, ()))) for name in names):
                rest = [value for name, value in held.items() if name not in scalars]
                own = (v for v in rest if not (_is_shared(v) or hasattr(type(v), "set_epoch")))
                self._rest += [fingerprint(value) for value in own]

    def changes_since(self, earlier: EpochAttributes) -> list[Setting] | None:
        """What makes an ``earlier`` copy equal to this one, or None if it must be copied anew."""
        if self._rest != earlier._rest:
            return None
        was = earlier._scalars
        return [now for key, now in self._scalars.items() if repr(was.get(key)) != repr(now)]


def apply(dataset: object, settings: list[Setting]) -> None:
    for path, name, value in settings:
        with contextlib.suppress(AttributeError, LookupError):  # this copy has no such part
            object.__setattr__(components.part_at(dataset, path), name, value)
