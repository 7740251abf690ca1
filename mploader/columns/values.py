"""Makes arrays of Python's values, and finds dtypes for several, without changing any value."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from pathlib import PurePath
from typing import Any

import numpy as np

from mploader.columns.casts import BadRow
from mploader.columns.plain import NOT_AN_ARRAY, boxed, is_boxed
from mploader.columns.strings import bytes_array, text_array

_WHOLE_FLOATS = 2.0**53  # float64 has every integer below this
_ROUNDING = np.dtype(np.float64), np.dtype(np.complex128)  # what NumPy promotes 64-bit integers to
_FAMILIES = {"U": "text", "T": "text", "S": "bytes", "V": "bytes", "O": "bytes"}
_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, Decimal})


def as_array(value: object) -> np.ndarray:
    """Convert as ``numpy.asarray`` does, but never round an integer, or cut or add a null."""
    array = np.asarray(value)
    kind = array.dtype.kind
    if kind in "biu" or (array is value and kind != "O"):
        return array
    if type(value) is list and kind == "f" and value and type(value[0]) is float:
        if math.hypot(*value) < _WHOLE_FLOATS:  # the usual list of floats, settled quickly
            return array
    elif isinstance(value, str):
        return text_array([value]).reshape(()) if value[-1:] == "\0" else array
    if isinstance(value, bytes):
        return array if value and value[-1] else np.asarray(np.void(value))
    if kind == "O":
        return _of_items(list(array.flat), array, value)
    if not (array.ndim and array.size and isinstance(value, (list, tuple, Sequence))):
        return array
    if kind in "SU" or (array.dtype in _ROUNDING and not _are_small_floats(value, array)):
        return _of_items(list(_items(value)), array, value)
    return array


def as_row(value: object) -> np.ndarray:
    """Convert as ``as_array`` does.

    A value whose nulls or nesting make no array is copied and boxed.
    """
    if value is not None and not (type(value) is list and value and type(value[0]) is dict):
        try:
            return as_array(value)
        except (TypeError, ValueError):
            if not _is_nested(value):
                raise
    return boxed(_plain_copy(value))


def _is_nested(value: object) -> bool:
    if isinstance(value, list | tuple):
        return not all(isinstance(v, str | bytes | int | float | np.generic) for v in value)
    return is_boxed(value) or isinstance(value, Mapping | Decimal)


def _plain_copy(value: object) -> object:
    if type(value) in _SCALARS:
        return value
    if isinstance(value, list | tuple):
        return [item if type(item) in _SCALARS else _plain_copy(item) for item in value]
    if isinstance(value, Mapping):
        return {k: v if type(v) in _SCALARS else _plain_copy(v) for k, v in value.items()}
    if isinstance(value, PurePath):
        return str(value)
    if is_boxed(value):
        return _plain_copy(value.tolist())
    array = as_array(value)
    if array.ndim:
        return array.copy()
    return array[()] if array.dtype.kind in "mM" else array.item()


def _are_small_floats(value: Sequence[object], array: np.ndarray) -> bool:
    """Whether it holds a float, and nothing so large that it could be a rounded integer."""
    first = value[0]
    while isinstance(first, (list, tuple)):
        first = first[0]
    return np.asarray(first).dtype.kind in "fc" and bool(np.abs(array).max() < _WHOLE_FLOATS)


def _items(value: Sequence[object]) -> Iterator[object]:
    for item in value:
        if isinstance(item, (str, bytes, int, float, complex)):
            yield item
        elif isinstance(item, Sequence):
            yield from _items(item)
        else:
            yield from np.asarray(item).ravel().tolist()


def _of_items(items: list[Any], array: np.ndarray, value: object) -> np.ndarray:
    """Checks and corrects ``array``, which NumPy made of ``value``, against the flat ``items``."""
    kinds = set(map(type, items))

    def are_all(kind: type) -> bool:
        return bool(kinds) and all(issubclass(each, kind) for each in kinds)

    if are_all(str):
        if any(item[-1:] == "\0" for item in items):
            return text_array(items).reshape(array.shape)
        return array.astype(str, copy=False)
    if are_all(bytes):
        return bytes_array(items).reshape(array.shape)
    if array.dtype.kind in "SU":
        raise TypeError(f"an array holds one of text, bytes and numbers, but got {value!r:.100}")
    if are_all(int):
        dtype = _integer_dtype(min(items), max(items))
        if dtype is None:
            raise ValueError(f"no 64-bit integer type holds {value!r:.100}. Give it as text.")
        return np.array(items, dtype).reshape(array.shape)
    if array.dtype.kind == "O":
        if kinds <= {*_SCALARS, list, dict, np.ndarray}:
            raise TypeError(f"expected an array, but got {array.tolist()!r:.100}: {NOT_AN_ARRAY}")
        raise TypeError(
            "a column holds arrays, numbers, strings, None, or lists and dicts of those, but got "
            f"{value!r:.100}"
        )
    for item in items:
        if isinstance(item, int) and float(item) != item:
            raise ValueError(f"{_rounded(item)} in {value!r:.100}. Give them as separate columns.")
    return array


def _rounded(integer: int) -> str:
    return f"the integer {integer} would be rounded to go with the floats"


def _integer_dtype(least: int, most: int) -> np.dtype | None:
    if least >= -(2**63) and most < 2**63:
        return np.dtype(np.int64)
    return np.dtype(np.uint64) if least >= 0 and most < 2**64 else None


def family(dtype: np.dtype) -> str:
    """Arrays can be joined only within one of "text", "bytes" and "numbers"."""
    return "numbers" if dtype.names else _FAMILIES.get(dtype.kind, "numbers")


def is_untyped(array: np.ndarray) -> bool:
    """Whether it may be an empty list, which NumPy calls float64 for want of any value."""
    return not array.size and array.dtype == np.float64


def mixes_signs(dtypes: Sequence[np.dtype]) -> bool:
    """Whether these are integers that NumPy would promote to floats."""
    return all(dtype.kind in "biu" for dtype in dtypes) and np.result_type(*dtypes).kind == "f"


def common_dtype(arrays: Sequence[np.ndarray]) -> np.dtype:
    """Returns a dtype that holds every value of these arrays exactly, or raises ``BadRow``."""
    if len(dtypes := {array.dtype for array in arrays}) == 1:
        return dtypes.pop()
    typed = list({array.dtype for array in arrays if not is_untyped(array)} or dtypes)
    dtype = np.result_type(*typed)
    if dtype.kind not in "fc":
        return dtype
    integers = {n: a for n, a in enumerate(arrays) if a.dtype.kind in "iu" and a.size}
    if mixes_signs(typed):
        least = min((int(array.min()) for array in integers.values()), default=0)
        for number, array in integers.items():
            if _integer_dtype(least, int(array.max())) is None:
                raise BadRow(number, f"no integer type holds both {array.max()} and {least}")
        return np.dtype(np.int64 if least < 0 else np.uint64)
    for number, array in integers.items():
        if array.itemsize == 8:
            for item in array[np.abs(array.astype(np.float64)) >= _WHOLE_FLOATS].tolist():
                if float(item) != item:
                    raise BadRow(number, _rounded(item))
    return dtype
