"""The objects that a dataset or a sampler is built from."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

Path = tuple[Any, ...]  # of attributes' names, and of keys in one-item lists
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType)
_PROTOCOLS = ("__getitem__", "__iter__", "__call__", "set_epoch")


def attributes(value: object) -> dict[str, Any]:
    """Return the instance's attributes, those in slots too. None of its code is run."""
    with contextlib.suppress(Exception):
        state: Any = object.__getstate__(value)
        return (state[0] or {}) | state[1] if type(state) is tuple else state or {}
    return {}


def is_part(value: object) -> bool:
    """Whether it is like a dataset, a sampler or a transform, and not plain data."""
    kind = type(value)
    if issubclass(kind, (*_CODE, torch.Tensor)) or kind.__module__ in ("builtins", "numpy"):
        return False
    if issubclass(kind, tuple) or (hasattr(kind, "keys") and not hasattr(kind, "set_epoch")):
        return False  # a record, of which a dataset may hold millions
    return any(name in vars(base) for base in kind.__mro__ for name in _PROTOCOLS)


def parts_of(
    root: object,
    wanted: Callable[[object], bool] = is_part,
    path: Path = (),
    seen: set[int] | None = None,
) -> Iterator[tuple[Path, Any]]:
    """Yield ``root`` and the ``wanted`` objects in it, also in containers that begin with one."""
    seen = set() if seen is None else seen
    if id(root) in seen:
        return
    seen.add(id(root))
    yield path, root
    for name, value in list(attributes(root).items()):
        if wanted(value):
            yield from parts_of(value, wanted, (*path, name), seen)
        elif type(value) in (list, tuple, dict) and value:
            first = next(iter(value.values() if type(value) is dict else value))
            if not (wanted(first) or callable(first)):
                continue
            for key, item in value.items() if type(value) is dict else enumerate(value):
                if wanted(item):
                    yield from parts_of(item, wanted, (*path, name, [key]), seen)


def part_at(root: Any, path: Path) -> Any:
    for step in path:
        root = root[step[0]] if type(step) is list else getattr(root, step)
    return root
