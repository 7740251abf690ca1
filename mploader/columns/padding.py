"""Pads or cuts arrays at the end of each axis, or pads the first axis at its start."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mploader.columns import bulk_copy, columns
from mploader.columns.columns import Ragged
from mploader.columns.runs import copy_runs
from mploader.workers.transport import slots


def _filler(dtype: np.dtype, value: Any) -> np.ndarray:
    """Converts the padding ``value`` to ``dtype``, or refuses it. None means zero or empty text."""
    text = dtype.kind in "SUT"
    if value is None:
        value = "" if text else 0
    if text != isinstance(value, str | bytes):
        raise TypeError(f"a column of {dtype.name} cannot be filled with {value!r}")
    if dtype.kind in "SU":
        if value[-1:] in ("\0", b"\0"):
            raise ValueError(f"a column of {dtype.name} would drop the final null of {value!r}")
        dtype = np.promote_types(dtype, np.array(value, dtype.kind).dtype)
    elif dtype.kind in "biuf" and not _holds(dtype, np.asarray(value).tolist()):
        raise ValueError(f"a column of {dtype.name} cannot hold {value}. Cast the column first.")
    return np.array(value).astype(dtype)


def _holds(dtype: np.dtype, value: Any) -> bool:
    """Whether ``dtype`` holds ``value`` exactly. A fraction may become the nearest float."""
    if isinstance(value, list):
        return all(_holds(dtype, item) for item in value)
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            kept = float(dtype.type(value))
        return kept == value or (isinstance(value, float) and not math.isinf(kept))
    least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return bool(least <= value <= most and value == int(value))


def is_empty_list(dtype: np.dtype, shape: Sequence[int]) -> bool:
    """Whether this is what NumPy makes of ``[]``. Once padded, it has the padding's dtype."""
    return dtype == np.float64 and tuple(shape) == (0,)


def dtype_of(value: object) -> np.dtype:
    """Returns the dtype of an array that holds nothing but the padding ``value``."""
    return np.asarray(0 if value is None else value).dtype


def filled(shape: Sequence[int], dtype: np.dtype, value: object) -> np.ndarray:
    filler = _filler(dtype, value)
    out = slots.empty(shape, filler.dtype)
    out[...] = filler
    return out


def padded(array: np.ndarray, shape: Sequence[int], value: object) -> np.ndarray:
    return padded_rows([array], shape, array.dtype, value)[0]


def padded_rows(
    arrays: Sequence[np.ndarray],
    shape: Sequence[int],
    dtype: np.dtype,
    value: object,
    on_left: bool = False,
) -> np.ndarray:
    """Cuts or pads each array to ``shape``, and stacks the results."""
    filler = _filler(dtype, value)
    if dtype.kind in "biufc" and all(array.shape == shape for array in arrays):
        return columns.stacked(arrays, dtype)
    out = slots.empty((len(arrays), *shape), filler.dtype)
    heavy = out.nbytes >= bulk_copy.ROW_BYTES * len(arrays) and not on_left
    if not heavy:
        out[...] = filler
    for index, array in enumerate(arrays):
        corner: Any = tuple(map(slice, map(min, array.shape, shape)))
        place = (slice(shape[0] - corner[0].stop, None), *corner[1:]) if on_left else corner
        out[(index, *place)] = array[corner]
        if heavy:  # write each element once
            for axis, kept in enumerate(corner):
                out[(index, *corner[:axis], slice(kept.stop, None))] = filler
    return out


def inner_shape(rows: Ragged) -> tuple[int, ...] | None:
    """Returns the rows' shape after their first axis, if they are small, numeric and share one."""
    inner, light = rows.shapes[:, 1:], rows.nbytes <= bulk_copy.ROW_BYTES * len(rows)
    if not light or rows.dtype.kind in "SUTV" or not rows.shapes.shape[1]:
        return None
    return tuple(inner[0].tolist()) if (inner == inner[0]).all() else None


def padded_ends(
    rows: Ragged, lengths: np.ndarray, value: object, on_left: bool = False
) -> np.ndarray:
    """Cuts or pads each row to its length, and returns them end to end in a vector.

    The rows must have an ``inner_shape``.
    """
    item = int(rows.shapes[0, 1:].prod())
    kept, bounds = np.minimum(rows.shapes[:, 0], lengths), columns.bounds_of(lengths * item)
    out = filled((int(bounds[-1]),), rows.dtype, value)
    places = bounds[1:] - kept * item if on_left else bounds[:-1]
    return copy_runs(rows.values, rows.bounds()[:-1], out, places, kept * item)


def target_shape(wanted: Sequence[int | None], shape: Sequence[int]) -> tuple[int, ...]:
    """Return ``wanted``, with each None or -1 taken from ``shape``."""
    if len(wanted) != len(shape):
        raise ValueError(
            f"cannot pad an array of shape {tuple(shape)} to {list(wanted)}: "
            "give one size, or None, for each dimension"
        )
    pairs = zip(wanted, shape, strict=True)
    return tuple(have if want is None or want < 0 else want for want, have in pairs)
