"""Makes a batch of rows among which some are plain values, such as None or ragged lists."""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Sequence

import numpy as np

from mploader.columns import padding
from mploader.columns.casts import BadRow
from mploader.columns.layout import Encoded, Node, Numbers
from mploader.columns.nested import levels_of
from mploader.columns.plain import boxed, unboxed
from mploader.columns.runs import spans
from mploader.columns.strings import text_array
from mploader.columns.values import as_array, common_dtype, family, is_untyped

_SCALARS = (str, float, numbers.Integral, complex, np.generic)


def as_objects(rows: Sequence[object]) -> np.ndarray:
    """Returns a vector with each row as a plain value. Bytes and images stay uint8 arrays."""
    return boxed([_plain(unboxed(row)) for row in rows])


def _plain(value: object) -> object:
    if isinstance(value, np.ndarray) and value.dtype != np.uint8 and value.dtype.kind not in "mM":
        return value.tolist()
    return value


def as_arrays(rows: Sequence[object], pads: bool, pad_value: object) -> list[np.ndarray] | None:
    """Makes an array of each row, or returns None if the batch has to hold objects.

    A null float becomes NaN and a null time NaT. If it ``pads``, ragged lists are filled out with
    ``pad_value``, a null list is empty, and a null string in a list is padding.

    Raises:
        BadRow: If a null would have to be an integer or a bool.
    """
    values = [unboxed(row) for row in rows]
    found: list[tuple[int, np.ndarray]] = []
    for value in values:
        for depth, part in _parts(value, 0):
            if part is None:
                return None
            found.append((depth + part.ndim, part))
    typed = [(rank, part) for rank, part in found if not is_untyped(part)]
    kinds = {(rank, family(part.dtype)) for rank, part in typed if part.size}
    kinds = kinds or {(rank, family(part.dtype)) for rank, part in typed}
    if len(kinds) != 1:
        return None
    ((rank, kind),) = kinds
    if kind == "bytes" or (kind == "text" and not (pads and rank)):
        return None
    if any(deepest > rank for deepest, _ in found):
        return None
    try:
        dtype = common_dtype([part for _, part in typed])
    except (BadRow, TypeError):
        return None
    filler, arrays = _Filler(dtype, pads, pad_value), []
    for position, value in enumerate(values):
        try:
            arrays.append(filler.array(value, rank))
        except _Ragged:
            return None
        except _NullInteger:
            raise BadRow(position, f"it has a null, which {dtype.name} cannot hold") from None
    try:
        return filler.completed(arrays, rank)
    except _Ragged:
        return None
    except _NullInteger:
        position = next(n for n, array in enumerate(arrays) if array is None)
        raise BadRow(position, f"it is null, which {dtype.name} cannot hold") from None


def padded(tree: Node, pad_value: object) -> np.ndarray | None:
    """Pads a batch of lists as ``as_arrays`` would, without an object for each item.

    Returns None if the batch is not an array, or its items do not tell.
    """
    levels, leaf = levels_of(tree)
    is_text = isinstance(leaf, Encoded) and leaf.encoding == "text"
    is_numbers = isinstance(leaf, Numbers) and leaf.valid is None
    if not (levels and (is_text or is_numbers) and leaf.is_valid().any()):
        return None
    shape, places = [len(tree)], np.arange(len(tree))
    for level in levels:
        shape.append(int(level.lengths.max()))
        places = spans(places * shape[-1], level.lengths)
    if isinstance(leaf, Numbers):
        out = padding.filled(shape, leaf.values.dtype, pad_value)
        out.reshape(-1)[places] = leaf.values
        return out
    assert isinstance(leaf, Encoded)
    present = np.flatnonzero(leaf.is_valid())
    texts = text_array(leaf.runs.pick(present).tolist())
    out = padding.filled(shape, texts.dtype, pad_value)
    out.reshape(-1)[places[present]] = texts
    return out


def _parts(value: object, depth: int) -> Iterator[tuple[int, np.ndarray | None]]:
    """The arrays and innermost lists in a value, without its nulls. None is for anything else."""
    if isinstance(value, list):
        items = [item for item in value if item is not None]
        if items and all(isinstance(item, _SCALARS) for item in items):
            try:
                yield depth, as_array(items)
            except (TypeError, ValueError):
                yield depth, None
        elif items:
            for item in items:
                yield from _parts(item, depth + 1)
        else:
            yield depth, np.empty(0)
    elif value is not None:
        is_array = isinstance(value, (np.ndarray, *_SCALARS)) and not isinstance(value, int)
        yield depth, as_array(value) if is_array or _fits_int64(value) else None


def _fits_int64(value: object) -> bool:
    return isinstance(value, int) and -(2**63) <= value < 2**63


class _Ragged(Exception):
    """Lists differ in length, and are not to be padded."""


class _NullInteger(Exception):
    """A null is where the dtype has no value for one."""


class _Filler:
    """Makes rectangles of ``dtype`` from plain values."""

    def __init__(self, dtype: np.dtype, pads: bool, pad_value: object) -> None:
        self.dtype, self.pads, self.pad_value = dtype, pads, pad_value

    def array(self, value: object, rank: int) -> np.ndarray | None:
        if value is None:
            return None
        if not isinstance(value, list):
            array = as_array(value)
            if array.ndim < rank:  # an empty list
                return np.empty((0,) * rank, self.dtype)
            return array.astype(self.dtype)
        if not value:
            return np.empty((0,) * rank, self.dtype)
        if rank == 1:
            return np.array([self._null() if item is None else item for item in value], self._wide)
        items = self.completed([self.array(item, rank - 1) for item in value], rank - 1)
        shape = np.max([item.shape for item in items], axis=0).tolist()
        return padding.padded_rows(items, tuple(shape), np.result_type(*items), self.pad_value)

    @property
    def _wide(self) -> np.dtype:
        """The dtype, with room for a padding string of any length."""
        return np.dtype(str) if self.dtype.kind == "U" else self.dtype

    def completed(self, arrays: Sequence[np.ndarray | None], rank: int) -> list[np.ndarray]:
        """Returns the arrays, with one in the place of each None."""
        shapes = {array.shape for array in arrays if array is not None}
        if self.pads and rank:
            shape = (0,) * rank
        elif len(shapes) == 1:
            shape = shapes.pop()
        else:
            raise _Ragged
        return [self._nulls(shape) if array is None else array for array in arrays]

    def _nulls(self, shape: tuple[int, ...]) -> np.ndarray:
        if self.pads and shape:
            return np.empty(shape, self.dtype)
        return np.full(shape, self._null(), self._wide)

    def _null(self) -> object:
        if self.dtype.kind in "UT":
            return self.pad_value or ""
        if self.dtype.kind in "fcmM":
            return np.array("nan" if self.dtype.kind in "fc" else "NaT", self.dtype)[()]
        raise _NullInteger
