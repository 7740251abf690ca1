"""Copies of large rows, which are best written past the cache."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mploader.workers import streaming

ROW_BYTES = 16 << 10  # smaller rows are better left in the cache


def copy_rows(rows: Sequence[np.ndarray], out: np.ndarray) -> np.ndarray:
    """``out[i] = rows[i]``, casting if need be. Returns ``out``."""
    first = out[0, ...]
    large = first.nbytes >= ROW_BYTES and first.flags.c_contiguous and first.dtype.kind in "biufc"
    start = out.ctypes.data if large else 0
    for index, row in enumerate(rows):
        if (
            large
            and row.flags.c_contiguous
            and (row.dtype, row.shape) == (first.dtype, first.shape)
        ):
            streaming.copy(start + index * out.strides[0], row.ctypes.data, row.nbytes)
        else:
            out[index] = row
    return out
