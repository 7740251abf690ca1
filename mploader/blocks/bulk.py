"""Copies of large rows. A kernel does them in two thirds of the time, once it is worth loading."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

ROW_BYTES = 16 << 10  # smaller rows are better left in the cache
_WORTH_LOADING_BYTES = 2 << 30  # by then, plain copies have cost as much as loading numba does
_moved = 0


def note(nbytes: int) -> Any:
    """Count bytes moved in large rows, here or by workers. Returns the kernel if it is time."""
    global _moved
    _moved += nbytes
    if _moved < _WORTH_LOADING_BYTES:
        return None
    from mploader.kernels.copying import stream_rows

    if not stream_rows.signatures:  # now, so that workers forked later inherit it
        stream_rows(np.zeros(0, np.int64), 0, 0, 0)
    return stream_rows


def moved() -> int:
    return _moved


def copy_rows(rows: Sequence[np.ndarray], out: np.ndarray) -> np.ndarray:
    """``out[i] = rows[i]``, casting if need be. Returns ``out``."""
    first = out[0, ...]
    stream = first.nbytes >= ROW_BYTES and first.flags.c_contiguous and note(out.nbytes)
    if stream and first.dtype.kind in "biufc" and all(_alike(row, first) for row in rows):
        sources = np.array([row.ctypes.data for row in rows])
        stream(sources, first.nbytes, out.ctypes.data, out.strides[0])
    else:
        for index, row in enumerate(rows):
            out[index] = row
    return out


def _alike(row: np.ndarray, first: np.ndarray) -> bool:
    return row.flags.c_contiguous and row.dtype == first.dtype and row.shape == first.shape
