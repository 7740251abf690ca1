"""A large read-only list that workers share instead of copying."""

from __future__ import annotations

import array
import operator
import pickle
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, SupportsIndex, TypeVar, overload

import numpy as np

T = TypeVar("T")

# Every pickle starts with this byte, and no UTF-8 text does.
_PICKLE_MARK = pickle.PROTO[0]


def _unpack(packed: memoryview) -> Any:
    if packed and packed[0] == _PICKLE_MARK:
        return pickle.loads(packed)
    return str(packed, "utf-8", "surrogatepass")


class PackedList(Sequence[T]):
    """A read-only list of picklable items, kept in two flat arrays that all workers share.

    Reading a Python object writes its reference count, so each forked worker slowly copies a plain
    list that it reads. A packed list stays one copy, under every start method. Each access builds a
    new item, so changing that item does not change the list.

    Args:
        items: Any iterable of strings or other picklable objects. It is read once, now.

    Example:
        >>> samples = ml.PackedList((f"{number}.jpg", number % 2) for number in range(1000))
        >>> len(samples), samples[-1], list(samples[:2])
        (1000, ('999.jpg', 1), [('0.jpg', 0), ('1.jpg', 1)])
    """

    def __init__(self, items: Iterable[T] = ()) -> None:
        data, offsets = bytearray(), array.array("q", [0])
        item: Any
        for item in items:
            if type(item) is str:
                data += item.encode("utf-8", "surrogatepass")
            else:
                data += pickle.dumps(item, pickle.HIGHEST_PROTOCOL)
            offsets.append(len(data))
        self.__setstate__((np.frombuffer(data, np.uint8), np.frombuffer(offsets, np.int64)))

    @property
    def nbytes(self) -> int:
        """The bytes of memory that the list takes."""
        return self._data.nbytes + self._starts.nbytes + self._starts.itemsize

    def __len__(self) -> int:
        return len(self._starts)

    @overload
    def __getitem__(self, index: SupportsIndex) -> T: ...

    @overload
    def __getitem__(self, index: slice) -> PackedList[T]: ...

    def __getitem__(self, index: Any) -> Any:
        if type(index) is slice:
            return PackedList(map(self.__getitem__, range(len(self))[index]))
        index = operator.index(index)
        try:
            packed = self._data[self._starts[index] : self._stops[index]]
        except IndexError:
            raise IndexError(f"index {index} is outside a list of {len(self)} items") from None
        return _unpack(packed)

    def take(self, indices: np.ndarray) -> list[T]:
        """Return several items as a plain list.

        Args:
            indices: An array of their indices, which must not be negative.

        Example:
            >>> ml.PackedList(["a", "b", "c"]).take(np.array([2, 0]))
            ['c', 'a']
        """
        offsets, data = self._arrays[1], self._data
        spans = zip(offsets[indices].tolist(), offsets[indices + 1].tolist(), strict=True)
        return [_unpack(data[start:stop]) for start, stop in spans]

    def __iter__(self) -> Iterator[T]:
        return map(self.__getitem__, range(len(self)))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, PackedList | list):
            return NotImplemented
        return len(self) == len(other) and all(map(operator.eq, self, other))

    def __repr__(self) -> str:
        return f"<PackedList of {len(self):,} items in {self.nbytes:,} bytes>"

    def __getstate__(self) -> tuple[np.ndarray, np.ndarray]:
        return self._arrays  # arrays reach spawned workers through one shared mapping

    def __setstate__(self, arrays: tuple[np.ndarray, np.ndarray]) -> None:
        self._arrays = data, offsets = arrays
        self._data = data.data
        self._starts, self._stops = offsets[:-1].data, offsets[1:].data
