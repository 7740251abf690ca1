"""Reads the user's iterables more than once without changing what they give."""

from __future__ import annotations

import copy
import inspect
import random
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar, cast

import numpy as np

T = TypeVar("T")

REPLAY_BYTES = 256 << 20
_COPIED_ARRAY_BYTES = 64 << 20
_HEAP_TYPE = 1 << 9  # the flag of a class that is not built into the interpreter


def is_one_shot(source: object) -> bool:
    """Whether it is a generator object or a built-in iterator. A user's class may rewind."""
    return isinstance(source, Iterator) and not inspect.isfunction(type(source).__iter__)


class Replay(Generic[T]):
    """Makes an iterator repeatable by keeping its items, up to ``REPLAY_BYTES`` of them."""

    def __init__(self, items: Iterable[T]) -> None:
        self._items = iter(items)
        self._kept: list[T] = []
        self._read = self._bytes = 0
        self._failure: Exception | None = None

    def __iter__(self) -> Iterator[T]:
        position = 0
        while True:
            if position < len(self._kept):
                yield self._kept[position]
            elif position < self._read:
                raise RuntimeError(
                    f"an iterator is repeated only if it gave under {REPLAY_BYTES >> 20} MiB. "
                    "Pass the generator function, and not the generator that it returns."
                )
            elif self._failure:  # the iterator is dead, and must not pass for a shorter one
                raise self._failure
            else:
                try:
                    item = self._pull()
                except StopIteration:
                    return
                yield item
            position += 1

    def _pull(self) -> T:
        try:
            item = next(self._items)
        except StopIteration:
            raise
        except BaseException as error:
            self._failure = RuntimeError(f"the iterator was ended earlier by {error!r}")
            raise
        self._read += 1
        if self._bytes <= REPLAY_BYTES:
            self._kept.append(self._snapshot(item))
            if self._bytes > REPLAY_BYTES:
                self._kept.clear()
        return item

    def _snapshot(self, item: Any) -> Any:
        """Returns a copy, since a generator may yield one buffer again and again."""
        self._bytes += 100
        if type(item) is np.ndarray:
            self._bytes += item.nbytes
            return item.copy()
        if type(item) in (tuple, list):
            return type(item)(map(self._snapshot, item))
        if type(item) is dict:
            return {key: self._snapshot(value) for key, value in item.items()}
        self._bytes += getattr(item, "nbytes", None) or sys.getsizeof(item)
        return item if isinstance(item, int | float | str | np.generic) else copy.deepcopy(item)


def copy_for_probing(source: Any, depth: int = 2) -> Any:
    """Returns a copy for a getter to iterate, with its own counters, lists and generators."""
    if isinstance(source, types.MethodType):
        return types.MethodType(source.__func__, copy_for_probing(source.__self__, depth))
    if isinstance(source, random.Random | np.random.Generator | np.random.RandomState):
        return copy.deepcopy(source)
    if isinstance(source, getattr(sys.modules.get("torch"), "Generator", ())):
        return cast(Any, source).clone_state()
    if type(source) in (list, dict, set) or (
        type(source) is np.ndarray and source.nbytes <= _COPIED_ARRAY_BYTES
    ):
        return source.copy()
    # Only a plain instance is copied: another might close what it shares with the original.
    plain = all(kind.__flags__ & _HEAP_TYPE for kind in type(source).__mro__[:-1])
    if not depth or not plain or isinstance(source, type | Replay) or hasattr(source, "__del__"):
        return source
    try:
        stand_in = copy.copy(source)
        if stand_in is not source:
            vars(stand_in).update(
                {k: copy_for_probing(v, depth - 1) for k, v in vars(source).items()}
            )
    except Exception:  # it cannot be copied
        return source
    return stand_in
