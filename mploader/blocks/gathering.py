"""Copies rows out of an array by number."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from mploader.blocks import payback
from mploader.workers import slots

_LONGEST_ROW_BYTES = 2 << 10  # the processor reads ahead by itself within longer ones
_INT64 = np.dtype(np.int64)


def taken(array: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """``array[indices]`` in reused memory. It is aligned and in C order, and they are in range."""
    if array.nbytes < slots.SMALL_BYTES and array.strides[0] * len(indices) < slots.SMALL_BYTES:
        return array.take(indices, 0, None, "wrap")  # the quickest mode
    return take_into(array, indices, slots.empty((len(indices), *array.shape[1:]), array.dtype))


def take_into(array: np.ndarray, indices: np.ndarray, out: np.ndarray) -> np.ndarray:
    """As ``taken``, into an array in C order. Returns ``out``."""
    suits = array.size and out.strides[0] <= _LONGEST_ROW_BYTES and not out.dtype.hasobject
    if suits and payback.gathers.is_due(len(indices) + out.nbytes // 128) and (kernel := _kernel()):
        kernel((array, np.ascontiguousarray(indices, _INT64), out))
        return out
    return array.take(indices, 0, out, "wrap")  # "raise" copies twice


@functools.cache
def _kernel() -> Callable[[Any], Any] | None:
    from mploader.kernels.gathering import take_rows

    return take_rows()
