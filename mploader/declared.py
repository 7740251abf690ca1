"""Objects that remember how they were made. Declaring one is all it takes to export and save it."""

from __future__ import annotations

import enum
import importlib
import inspect
import pkgutil
import sys
from collections.abc import Callable
from typing import Any, ClassVar, Self

# The only classes that a pipeline file can name.
REGISTRY: dict[str, type[Declared]] = {}


def is_builtin(kind: type) -> bool:
    return kind.__module__.startswith("mploader.")


def bind(function: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> dict[str, Any]:
    """A method's arguments by name, defaults included and ``self`` left out."""
    bound = inspect.signature(function).bind(None, *args, **kwargs)
    bound.apply_defaults()
    return dict(list(bound.arguments.items())[1:])


def parameters(maker: Any) -> dict[str, inspect.Parameter]:
    """Those of a class or a method, without ``self``."""
    found = inspect.signature(maker.__init__ if inspect.isclass(maker) else maker).parameters
    return {name: parameter for name, parameter in found.items() if name != "self"}


class Declared:
    """Records its constructor's arguments. Built-in subclasses register themselves by name."""

    saved_as: ClassVar[str]  # set it only where MindSpore writes another name than the class's
    _given: tuple[tuple[Any, ...], dict[str, Any]]

    def __init_subclass__(cls, abstract: bool = False) -> None:
        cls.saved_as = vars(cls).get("saved_as", cls.__name__)
        if is_builtin(cls) and not abstract and not cls.__name__.startswith("_"):
            REGISTRY[cls.__name__] = REGISTRY[cls.saved_as] = cls

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        self._given = args, kwargs
        return self

    def __init__(self) -> None:
        pass

    def arguments(self) -> dict[str, Any]:
        """What to call the class with to get an equal object."""
        return bind(type(self).__init__, *self._given)

    @classmethod
    def from_mindspore(cls, saved: dict[str, Any], dialect: str) -> dict[str, Any]:
        """Convert the arguments that MindSpore saved in a pipeline file to this class's own.

        Args:
            saved: The arguments as the file has them, by MindSpore's names.
            dialect: The version of MindSpore's file format, "1.0" or "1.2".
        """
        return saved

    def __repr__(self) -> str:
        return describe(type(self).__name__, type(self).__init__, self._given)


def describe(name: str, function: Callable[..., Any], given: tuple[Any, Any]) -> str:
    """A call as the user wrote it, with long values cut short."""
    parameters = inspect.signature(function).parameters
    shown = [
        f"{key}={_brief(value)}"
        for key, value in bind(function, *given).items()
        if value is not parameters[key].default
    ]
    return f"{name}({', '.join(shown)})"


def name_of(function: Any) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _brief(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_brief, value[:8]))}{', ...' * (len(value) > 8)}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{k!r}: {_brief(v)}' for k, v in list(value.items())[:8])}}}"
    if isinstance(value, Declared):
        return repr(value).partition("\n")[0]
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if getattr(value, "ndim", 0):
        return f"<{type(value).__name__} {tuple(value.shape)}>"
    return name_of(value) if callable(value) else f"{value!r:.200}"


class Option(enum.IntEnum):
    """An enumeration numbered as in MindSpore's files, which also takes its members' names."""

    @classmethod
    def _missing_(cls, value: object) -> Any:
        if isinstance(value, str) and value.upper() in cls.__members__:
            return cls[value.upper()]
        raise ValueError(f"{value!r} is not a {cls.__name__}; use one of {list(cls.__members__)}")


def export(package: str, namespace: dict[str, Any]) -> list[str]:
    """Import every module under ``package``, put its public names in ``namespace``, and list them.

    Those are a module's ``__all__`` if it has one, or else its registered classes and options.
    """
    found: dict[str, Any] = {}
    for entry in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
        members = vars(importlib.import_module(entry.name))
        own = [
            name
            for name, value in members.items()
            if isinstance(value, type)
            and value.__module__ == entry.name
            and (REGISTRY.get(name) is value or issubclass(value, Option))
        ]
        found |= {name: members[name] for name in members.get("__all__", own)}
    namespace |= found
    if namespace is vars(module := sys.modules[package]):
        for inner in ("transforms", "utils"):  # as in mindspore.dataset.vision.utils.Inter
            namespace[inner] = sys.modules[f"{package}.{inner}"] = module
    return sorted(found)
