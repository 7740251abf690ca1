"""The form in which one string reaches the user's function."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from mploader.columns import columns
from mploader.columns.columns import Column
from mploader.columns.strings import Strings, text_array


class Text(str):
    """A ``str``, as ``json.loads`` and tokenizers need, that also acts as an array with no axes.

    MindSpore gives such an array, so functions call ``item()`` on it, or read its ``shape``.
    After ``text[...] = other``, ``str`` and the array's methods give the new value.
    """

    _changed: np.ndarray | None = None

    def _array(self) -> np.ndarray:
        return text_array([str(self)]).reshape(()) if self._changed is None else self._changed

    def __setitem__(self, key: Any, value: object) -> None:
        self._changed = self._array()
        self._changed[key] = value

    def __str__(self) -> str:
        return super().__str__() if self._changed is None else self._changed.item()

    def item(self) -> str:
        return str(self)

    tolist = item

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"'str' object has no attribute {name!r}")
        return getattr(self._array(), name)

    def __getitem__(self, key: Any) -> Any:
        if key is None or key is ... or type(key) is tuple:
            return self._array()[key]
        return super().__getitem__(key)


def arguments_with_text(column: Column) -> Iterator[object]:
    """Return what ``columns.arguments`` does, with ``Text`` for each lone string."""
    if isinstance(column, Strings) and not column.rank:
        return map(Text, column.tolist())
    values = columns.arguments(column)
    may_hold_text = isinstance(column, list) or column.dtype.kind in "UTO"
    return map(_with_text, values) if may_hold_text else values


def _with_text(value: object) -> object:
    if type(value) is np.ndarray:
        return Text(value.item()) if not value.ndim and value.dtype.kind in "UT" else value
    if type(value) is dict:
        return {key: _with_text(item) for key, item in value.items()}
    return value
