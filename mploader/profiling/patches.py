"""Probes are put in place only while they are wanted, so they cost nothing otherwise."""

from __future__ import annotations

import functools
import importlib.abc
import importlib.util
import inspect
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Function = Callable[..., Any]  # whichever is wrapped


class Patches:
    """Changes to classes and modules, which ``undo`` takes back."""

    def __init__(self) -> None:
        self._originals: dict[tuple[object, str], object] = {}
        self._finders: list[_AfterImport] = []

    def wrap(self, owner: object, name: str, make: Callable[[Function], Function]) -> None:
        """Replace a function with ``make(function)``, once, where it is defined."""
        if inspect.isclass(owner):
            owner = next(kind for kind in owner.__mro__ if name in vars(kind))
        if (owner, name) not in self._originals:
            original = self._originals[owner, name] = vars(owner)[name]
            function = getattr(owner, name)
            wrapper = functools.wraps(function)(make(function))
            unbound = inspect.isclass(owner) and not inspect.isfunction(original)
            setattr(owner, name, staticmethod(wrapper) if unbound else wrapper)

    def on_import(self, module: str, action: Callable[[ModuleType], None]) -> None:
        """Now or later. A script may set variables that torch reads as it is imported."""
        if module in sys.modules:
            action(sys.modules[module])
        else:
            self._finders.append(finder := _AfterImport(module, action))
            sys.meta_path.insert(0, finder)

    def undo(self) -> None:
        while self._originals:
            (owner, name), original = self._originals.popitem()
            setattr(owner, name, original)
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder not in self._finders]


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, module: str, action: Callable[[ModuleType], None]) -> None:
        self._module, self._action, self._searching = module, action, False

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._module or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                self._action(module)

            spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec


probe_patches = Patches()  # of the running recording, for pipelines and torch loaders alike
