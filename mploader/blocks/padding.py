"""Pads or cuts arrays at the end of each axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mploader.workers import slots


def filled(shape: Sequence[int], dtype: np.dtype[Any], value: Any) -> np.ndarray:
    """An array of ``value``, which for None is zero or empty text. Text widens to hold it."""
    text = dtype.kind in "SUT"
    if value is None:
        value = "" if text else 0
    if text != isinstance(value, str | bytes):
        raise TypeError(f"a column of {dtype.name} cannot be filled with {value!r}")
    if dtype.kind in "SU":
        dtype = np.promote_types(dtype, np.array(value, dtype.kind).dtype)
    elif dtype.kind in "iu" and not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
        raise ValueError(f"a column of {dtype.name} cannot hold {value}. Cast the column first.")
    out = slots.empty(shape, dtype)
    out[...] = value
    return out


def copy_corner(source: np.ndarray, target: np.ndarray) -> None:
    """Copy as much of ``source`` as fits to the start of ``target``."""
    corner = tuple(map(slice, map(min, source.shape, target.shape)))
    target[corner] = source[corner]


def target_shape(wanted: Sequence[int | None], shape: Sequence[int]) -> tuple[int, ...]:
    """``wanted``, with each None or -1 taken from ``shape``."""
    if len(wanted) != len(shape):
        raise ValueError(
            f"cannot pad an array of shape {tuple(shape)} to {list(wanted)}: "
            "give one size, or None, for each dimension"
        )
    pairs = zip(wanted, shape, strict=True)
    return tuple(have if want is None or want < 0 else want for want, have in pairs)
