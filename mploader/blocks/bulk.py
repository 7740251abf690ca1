"""Copies of large rows, which are best written past the cache."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mploader.blocks import streaming
from mploader.workers import system

ROW_BYTES = 16 << 10  # smaller rows are better left in the cache


def suits(row: np.ndarray) -> bool:
    """Whether it is large, and just one run of bytes."""
    return row.nbytes >= ROW_BYTES and row.flags.c_contiguous and row.dtype.kind in "biufc"


def address(row: np.ndarray) -> int:
    return system.address(row) or row.ctypes.data


def copy_row(target: int, row: np.ndarray) -> None:
    """A row that suits. One that is part of a large array was not just made, so it is cold."""
    cold = getattr(row.base, "nbytes", 0) >= streaming.COLUMN_BYTES
    streaming.copy(target, address(row), row.nbytes, cold)


def copy_from(sources: np.ndarray | list[int], out: np.ndarray) -> np.ndarray:
    """Fill each row of ``out``, which must suit, from one of these addresses. Returns ``out``."""
    streaming.gather(address(out[0]), out.strides[0], sources, out[0].nbytes)
    return out


def copy_end_to_end(rows: Sequence[np.ndarray], out: np.ndarray) -> np.ndarray:
    """Fill ``out`` with ``rows``, which suit and have its dtype. Returns ``out``."""
    target = address(out)
    for row in rows:
        copy_row(target, row)
        target += row.nbytes
    return out


def copy_rows(rows: Sequence[np.ndarray], out: np.ndarray) -> np.ndarray:
    """``out[i] = rows[i]``, casting if need be. Returns ``out``."""
    first = out[0, ...]
    start, form = suits(first) and address(first), (first.dtype, first.shape)
    plain = [start and row.flags.c_contiguous and (row.dtype, row.shape) == form for row in rows]
    if all(plain) and streaming.helpers_for(out.nbytes):
        return copy_from([*map(address, rows)], out)
    for index, row in enumerate(rows):
        if plain[index]:
            copy_row(start + index * out.strides[0], row)
        else:
            out[index] = row
    return out
