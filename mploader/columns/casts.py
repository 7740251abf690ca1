"""Casts and reshapes that refuse to lose anything, and say which row would."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from mploader.columns import columns
from mploader.columns.columns import Column, Ragged
from mploader.workers.transport import slots


class BadRow(ValueError):
    """The row at ``position`` in this block is wrong. A caller adds its file and record."""

    def __init__(self, position: int | np.integer, cause: str) -> None:
        super().__init__(cause)
        self.position = int(position)


def cast(
    name: str, values: np.ndarray, counts: int | np.ndarray, dtype: np.dtype, rounding: bool = True
) -> np.ndarray:
    """Casts a vector that has ``counts`` values for each row, or raises ``BadRow`` if any is lost.

    With ``rounding``, a value may become the nearest float, but it may still not overflow.
    """
    if values.dtype == dtype:
        return values
    out = slots.empty(values.shape, dtype)
    with np.errstate(all="ignore"):
        np.copyto(out, values, "unsafe")
        if np.can_cast(values.dtype, dtype):
            return out
        if dtype.kind == "f" and rounding:
            wrong = np.isinf(out) & ~np.isinf(values)
        elif dtype.kind == "f":
            wrong = (out != values) & ~np.isnan(values)
        else:
            wrong = out != values
            if values.dtype.kind == "f" and dtype.itemsize == 8:  # the comparison rounds too
                wrong |= values >= float(np.iinfo(dtype).max)
    if wrong.any():
        at = wrong.argmax()
        row = at // counts if np.ndim(counts) == 0 else np.cumsum(counts).searchsorted(at, "right")
        raise BadRow(row, f"{name!r} holds {values[at]}, which does not fit {dtype}")
    return out


def shaped(name: str, values: np.ndarray, counts: np.ndarray, shape: Sequence[int]) -> Column:
    """Splits a vector into rows of ``counts`` values, each in a ``shape`` that may hold one -1."""
    free, fixed = -1 in shape, abs(math.prod(shape))
    alike = counts.min() == counts.max()
    seen = counts[:1] if alike else counts
    wrong = seen % fixed != 0 if free and fixed else seen != fixed
    if wrong.any():
        row = wrong.argmax()
        needed = f"{'a multiple of ' * free}{fixed:,}"
        raise BadRow(
            row, f"{name!r} has {seen[row]:,} value(s), but its shape {list(shape)} needs {needed}"
        )
    sizes = [seen // (fixed or 1) if size == -1 else np.full(len(seen), size) for size in shape]
    if alike:
        return values.reshape(len(counts), *(size[0] for size in sizes))
    return Ragged(values, np.column_stack(sizes))


def flat(name: str, column: Column) -> tuple[np.ndarray, np.ndarray]:
    """A column's values end to end, and each row's shape: (n, rank)."""
    column = columns.materialize(column)
    if isinstance(column, Ragged) and column.dtype.kind != "V":
        return column.values, column.shapes
    if isinstance(column, np.ndarray) and column.dtype.kind not in "VO":
        shape = np.array(column.shape[1:], np.int64)
        return column.reshape(-1), np.broadcast_to(shape, (len(column), len(shape)))
    rows = columns.rows(column)
    for position, row in enumerate(rows):
        if not isinstance(row, np.ndarray):
            raise BadRow(position, f"{name!r} is a {type(row).__name__} and not an array")
        if row.dtype.kind == "O" and not (row.size and all(type(v) is bytes for v in row.flat)):
            raise BadRow(
                position,
                f"{name!r} is {row.tolist()!r:.100}, and this format has no nulls or nesting. "
                "Save it as Parquet.",
            )
        if row.dtype.kind in "VO" and not row.dtype.names:
            if row.itemsize:
                raise BadRow(
                    position,
                    f"{name!r} holds bytes that end in a null, which a string cannot keep. "
                    "Give them as np.frombuffer(value, np.uint8).",
                )
            rows[position] = row = np.zeros(row.shape, "S1")
        if row.ndim != rows[0].ndim or kind(row.dtype) != kind(rows[0].dtype):
            raise BadRow(
                position, changed(name, row.dtype, row.shape, rows[0].dtype, rows[0].shape)
            )
    shapes = np.array([row.shape for row in rows], np.int64)
    return np.concatenate(rows, axis=None), shapes


def cut(items: Any, bounds: np.ndarray) -> list[Any]:
    return [items[start:stop] for start, stop in itertools.pairwise(bounds.tolist())]


def kind(dtype: np.dtype) -> str:
    """What two dtypes have in common if they differ at most in the width of their strings."""
    return {"S": "S", "U": "U", "T": "U"}.get(dtype.kind, dtype.name)


def changed(
    name: str,
    dtype: np.dtype,
    shape: Iterable[int],
    first_dtype: np.dtype,
    first_shape: Iterable[int],
) -> str:
    """Words the error for a row whose dtype or shape differs from an earlier row's."""
    return (
        f"{name!r} is {dtype} {list(map(int, shape))}, "
        f"but in an earlier row it is {first_dtype} {list(map(int, first_shape))}"
    )
