"""Something for each of many files, in a few arrays.

A worker copies each page on which it touches a Python object, so a list of objects would cost every
worker a copy of its own. Arrays stay shared, under every start method.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from mploader import progress
from mploader.packed import PackedList
from mploader.storage.file import File

T = TypeVar("T")
MOST_OBJECTS = 4096
_MOST_MAPPED = 8192
_NOT_HELD = -1


def shared(items: Sequence[T]) -> Sequence[T]:
    """The items, packed into an array if they are many. Each is then a little slower to get."""
    if not isinstance(items, list) or len(items) <= MOST_OBJECTS:
        return items
    # An unpacked copy must be pickled as a File, to be made again on another machine.
    are_plain = all(isinstance(item, File) and not item.original for item in items)
    return _Files(map(tuple, items)) if are_plain else PackedList(items)


class _Files(PackedList[Any]):
    """Files that are stored as plain tuples, which unpickle several times sooner."""

    def __getitem__(self, index: Any) -> Any:
        return File._make(super().__getitem__(index))


class Indexes:
    """The indexes of ``count`` files, each of which is made by ``build(number)``.

    An index that is mapped from the cache stays there, and another process finds it again. The
    others are held end to end.
    """

    def __init__(self, build: Callable[[int], np.ndarray], count: int) -> None:
        self._build = build
        self._mapped: dict[int, np.ndarray] = {}
        self._places = np.full((count, 3), _NOT_HELD)  # the form, the offset and the length
        forms: dict[tuple[np.dtype, tuple[int, ...]], int] = {}
        held = bytearray()
        for number in progress.counted(range(count), "indexing the files"):
            index = build(number)
            if not index.flags.writeable and len(self._mapped) < _MOST_MAPPED:
                self._mapped[number] = index
                continue
            form = forms.setdefault((index.dtype, index.shape[1:]), len(forms))
            self._places[number] = form, len(held), len(index)
            held += np.ascontiguousarray(index).reshape(-1).view(np.uint8).data
            held += bytes(-len(held) % 8)
        self._forms, self._held = list(forms), np.frombuffer(held, np.uint8)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_mapped": {}}

    def __getitem__(self, number: int) -> np.ndarray:
        form, offset, length = self._places[number].tolist()
        if form != _NOT_HELD:
            dtype, inner = self._forms[form]
            return np.ndarray((length, *inner), dtype, self._held.data, offset)
        if number not in self._mapped:
            self._mapped[number] = self._build(number)
        return self._mapped[number]

    def lengths(self) -> list[int]:
        return [len(self[number]) for number in range(len(self._places))]
