"""Plain values: None, and lists and dicts that make no array of numbers or text.

A column's rows are arrays, so each plain value is *boxed* in an array of objects, whose ``tolist``
gives it back. A list is a vector of its items, and any other value has no dimensions.
"""

from __future__ import annotations

from typing import TypeGuard

import numpy as np
from numpy import ndarray

_OBJECT = np.dtype(object)
NOT_AN_ARRAY = (
    "a null or a nested value makes no array. Give the source fill_values, filter such rows out, "
    "or map a function of your own over them"
)


def boxed(value: object) -> np.ndarray:
    if type(value) is list:
        return np.fromiter(value, _OBJECT, len(value))
    box = np.empty((), _OBJECT)
    box[()] = value
    return box


def is_boxed(value: object) -> TypeGuard[np.ndarray]:
    return type(value) is ndarray and value.dtype.kind == "O"


def is_null(value: object) -> bool:
    return is_boxed(value) and not value.ndim and value[()] is None


def unboxed(value: object) -> object:
    """Returns a row's value as a user's function is given it."""
    if type(value) is ndarray:
        return value.tolist() if value.dtype.kind == "O" else value
    if type(value) is dict:
        return {key: unboxed(item) for key, item in value.items()}
    return value
