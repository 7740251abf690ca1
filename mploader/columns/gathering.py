"""Copies rows out of an array by number."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable

import numpy as np

from mploader.workers import system
from mploader.workers.transport import slots

# The kernel gains by asking for rows early, so only where they are many and not in cache.
KERNEL_TABLE_BYTES, KERNEL_ROWS = 2 << 20, 128
_LONG_ROW_BYTES = 2 << 10  # ``take`` is as quick as the kernel for these


def taken(array: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return ``array[indices]`` in C order, and in reused memory. The indices are in range."""
    if array.nbytes < slots.SMALL_BYTES and len(indices) <= len(array):
        return array.take(indices, 0, None, "wrap")  # the quickest mode
    out = slots.empty((len(indices), *array.shape[1:]), array.dtype)
    return _take(array, indices, out, KERNEL_TABLE_BYTES)


def take_into(array: np.ndarray, indices: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Fills and returns ``out``, which is in C order. This is ``taken`` for a ``DataLoader``.

    Its workers would load the kernel again in every epoch, so only a much larger table uses it.
    """
    return _take(array, indices, out, 64 * KERNEL_TABLE_BYTES)


def _take(array: np.ndarray, indices: np.ndarray, out: np.ndarray, kernel_bytes: int) -> np.ndarray:
    flags = array.flags
    is_plain = flags.c_contiguous and flags.aligned  # or ``take`` would copy all of it first
    gains = out.strides[0] <= _LONG_ROW_BYTES if is_plain else array[:1].flags.c_contiguous
    suits = gains and out.size and not array.dtype.hasobject
    if suits and array.nbytes >= kernel_bytes and len(indices) >= KERNEL_ROWS:
        _take_by_kernel(array, np.array(indices, np.int64), out)
    elif is_plain:
        array.take(indices, 0, out, "wrap")  # "raise" copies twice
    else:
        out[...] = array[indices]
    return out


def take_at(addresses: np.ndarray, out: np.ndarray) -> None:
    """Fills each row of ``out``, which is in C order, from an address. It releases the GIL."""
    addresses = np.array(addresses, np.int64)
    rows = system.address(addresses), len(addresses)
    _kernel()(0, sys.maxsize, 1, *rows, out.ctypes.data, out[0].nbytes)


def _take_by_kernel(array: np.ndarray, indices: np.ndarray, out: np.ndarray) -> None:
    table = system.address(array) or array.ctypes.data, len(array) - 1, array.strides[0]
    target = system.address(out) or out.ctypes.data, out.strides[0]
    _kernel()(*table, system.address(indices), len(indices), *target)


@functools.cache
def _kernel() -> Callable[..., None]:
    from mploader.kernels.rows.gathering import take_rows

    return take_rows()
