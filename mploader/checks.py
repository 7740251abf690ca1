"""Argument checks that say what was given and what is allowed."""

from __future__ import annotations

import difflib
import numbers
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, TypeVar

import numpy as np

Names = str | Sequence[str]

T = TypeVar("T")
MOST_WORKERS = 1024


def integer(name: str, value: object, least: int | None = 0, most: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, but it is {value!r}")
    _within(name, value, least, most)
    return int(value)


def optional_integer(name: str, value: object, least: int = 0) -> int | None:
    return None if value is None else integer(name, value, least)


def workers(name: str, value: object) -> int | None:
    """A number of workers, or None to leave it to the machine."""
    count = optional_integer(name, value)
    if count is not None and count > MOST_WORKERS:
        raise ValueError(
            f"{name} must be at most {MOST_WORKERS}, but it is {count}. It counts the workers "
            "that run at once, so about one for each CPU is enough."
        )
    return count


def number(
    name: str, value: object, least: float | None = None, most: float | None = None
) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, but it is {value!r}")
    _within(name, value, least, most)
    return float(value)


def _within(name: str, value: Any, least: float | None, most: float | None) -> None:
    if (least is not None and not value >= least) or (most is not None and not value <= most):
        allowed = f"at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{name} must be {allowed}, but it is {value}")


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, but it is {value!r}")
    return bool(value)


def choice(name: str, value: T, allowed: Collection[object]) -> T:
    if value not in list(allowed):
        raise ValueError(f"{name} must be one of {list(allowed)}, but it is {value!r}")
    return value


def function(name: str, value: T) -> T:
    if not callable(value):
        raise TypeError(f"{name} must be callable, but it is {value!r:.100}")
    return value


def is_mindspore_dtype(value: object) -> bool:
    return any(
        kind.__name__ == "Type" and "mindspore" in kind.__module__ for kind in type(value).__mro__
    )


def dtype(name: str, value: Any) -> np.dtype:
    """Anything that ``numpy.dtype`` takes, MindSpore's dtypes, and its name for text."""
    if is_mindspore_dtype(value):
        value = str(value).lower()  # such as Int32
    try:
        if value is None:
            raise TypeError
        return np.dtype(str if isinstance(value, str) and value == "string" else value)
    except TypeError:
        raise TypeError(f"{name} must be a NumPy dtype, but it is {value!r}") from None


def shards(num_shards: int | None, shard_id: int | None) -> None:
    if (num_shards is None) != (shard_id is None):
        raise ValueError(f"give both num_shards and shard_id, not {num_shards} and {shard_id}")
    if num_shards is not None:
        integer("shard_id", shard_id, 0, integer("num_shards", num_shards, 1) - 1)


def names(name: str, value: Names) -> tuple[str, ...]:
    """One column name or several, none of them twice."""
    listed = (value,) if isinstance(value, str) else value
    if not isinstance(listed, list | tuple) or not all(isinstance(item, str) for item in listed):
        raise TypeError(f"{name} must be a column name or a list of them, but it is {value!r:.100}")
    if not listed or not all(listed):
        raise ValueError(f"{name} must not be empty, but it is {value!r}")
    if twice := [item for item, count in Counter(listed).items() if count > 1]:
        raise ValueError(f"{name} would hold {twice[0]!r} twice: {list(listed)}. Rename one.")
    return tuple(listed)


def columns(name: str, value: Names, known: Sequence[str]) -> tuple[str, ...]:
    """Names, each of which is among the ``known`` columns."""
    listed = names(name, value)
    for unknown in (item for item in listed if item not in known):
        raise ValueError(
            f"{name} names the column {unknown!r}, but the columns are {list(known)}."
            + suggestion(unknown, known)
        )
    return listed


def suggestion(unknown: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(unknown, known, 1)
    return f" Did you mean {close[0]!r}?" if close else ""
