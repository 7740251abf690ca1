"""Numbers and names the generators near the top of an object, as saved states know them.

A generator's seed follows from its number, and a loader's state holds it under its name. So this
walk must never change. It decides nothing about which are seeded: ``user_generators`` finds all.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

from mploader.randomness.named_objects import CORE_LIBRARIES

_MOST_OBJECTS, _MOST_ITEMS = 500, 32  # in all, and in one container
_SCALARS = frozenset({str, bytes, int, float, bool, type(None)})
_CONTAINERS = (list, tuple, dict)
_ENTRY_POINTS = ("__getitem__", "__call__")


def nearest(root: object, name: str, opaque: tuple[type, ...]) -> Iterator[tuple[str, Any]]:
    """Yields ``root`` and the first objects that it holds or its code names, each with its path."""
    seen: set[int] = set()
    queue = deque([(name, root)])
    while queue and len(seen) < _MOST_OBJECTS:
        path, value = queue.popleft()
        kind = type(value)
        if kind not in _SCALARS and id(value) not in seen and not issubclass(kind, opaque):
            seen.add(id(value))
            yield path, value
            with contextlib.suppress(Exception):  # an odd object must not fail the run
                queue += _held_by(path, value)


def _held_by(path: str, value: Any) -> list[tuple[str, Any]]:
    kind = type(value)
    if kind in _CONTAINERS:
        items = value.items() if kind is dict else enumerate(value)
        return [(f"{path}[{key!r}]", item) for key, item in itertools.islice(items, _MOST_ITEMS)]
    if kind is types.FunctionType:
        code, scope = value.__code__, value.__globals__
        cells = (cell.cell_contents for cell in value.__closure__ or ())
        named = [*zip(code.co_freevars, cells, strict=True), (path, value.__defaults__)]
        if scope.get("__name__", "").partition(".")[0] not in CORE_LIBRARIES:
            named += [(name, scope[name]) for name in code.co_names if name in scope]
        return named
    if kind is functools.partial:
        return [(path, value.func), (f"{path}.args", value.args), (path, value.keywords)]
    if kind in (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType):
        return [(path, value.__self__), (path, getattr(value, "__func__", None))]
    if not kind.__dictoffset__ or issubclass(kind, type | types.ModuleType):
        return []
    held = [(f"{path}.{k}", v) for k, v in object.__getattribute__(value, "__dict__").items()]
    methods = (getattr(kind, name, None) for name in _ENTRY_POINTS)
    return held + [(path, method) for method in methods if type(method) is types.FunctionType]
