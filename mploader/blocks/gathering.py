"""Copies rows out of an array by number."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from mploader.blocks import payback
from mploader.workers import slots, system

_LONG_ROW_BYTES = 2 << 10  # ``take`` is as quick as the kernel for these


def taken(array: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """``array[indices]`` in C order, and in reused memory. The indices are in range."""
    if array.nbytes < slots.SMALL_BYTES and len(indices) <= len(array):
        return array.take(indices, 0, None, "wrap")  # the quickest mode
    return take_into(array, indices, slots.empty((len(indices), *array.shape[1:]), array.dtype))


def take_into(array: np.ndarray, indices: np.ndarray, out: np.ndarray) -> np.ndarray:
    """As ``taken``, into an array in C order. Returns ``out``."""
    flags = array.flags
    is_plain = flags.c_contiguous and flags.aligned  # or ``take`` would copy all of it first
    gains = out.strides[0] <= _LONG_ROW_BYTES if is_plain else array[:1].flags.c_contiguous
    suits = gains and out.size and not array.dtype.hasobject
    if suits and payback.gathers.is_due(len(indices) + out.nbytes // 128):
        _take_by_kernel(array, np.array(indices, np.int64), out)
    elif is_plain:
        array.take(indices, 0, out, "wrap")  # "raise" copies twice
    else:
        out[...] = array[indices]
    return out


def _take_by_kernel(array: np.ndarray, indices: np.ndarray, out: np.ndarray) -> None:
    table = system.address(array) or array.ctypes.data, len(array) - 1, array.strides[0]
    target = system.address(out) or out.ctypes.data, out.strides[0]
    _kernel()(*table, system.address(indices), len(indices), *target)


@functools.cache
def _kernel() -> Callable[..., None]:
    from mploader.kernels.gathering import take_rows

    return take_rows()
