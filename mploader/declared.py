"""Objects that remember their constructor's arguments, so that they can be shown and saved."""

from __future__ import annotations

import enum
import functools
import importlib
import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self

_Call = tuple[tuple[object, ...], dict[str, object]]  # positional and keyword arguments
_PACKAGES = ("audio", "sources", "text", "transforms", "video", "vision")
_classes: dict[str, type[Declared]] = {}  # those that have been imported so far


@functools.cache
def import_builtins() -> None:
    """Import every module of sources and transforms, which are otherwise imported on first use."""
    for package in (f"mploader.{name}" for name in _PACKAGES):
        for entry in pkgutil.walk_packages(
            importlib.import_module(package).__path__, f"{package}."
        ):
            importlib.import_module(entry.name)


class _Registry(Mapping[str, "type[Declared]"]):
    """Every built-in class by name. Neither its contents nor their order depend on past imports."""

    def __getitem__(self, name: str) -> type[Declared]:
        import_builtins()
        return _classes[name]

    def __iter__(self) -> Iterator[str]:
        import_builtins()
        return iter(sorted(_classes, key=lambda name: _classes[name].__module__))

    def __len__(self) -> int:
        import_builtins()
        return len(_classes)


# The only classes that a pipeline file can name.
REGISTRY = _Registry()


def is_builtin(kind: type) -> bool:
    return kind.__module__.startswith("mploader.")


def bind(
    function: Callable[..., object], args: tuple[object, ...], kwargs: Mapping[str, object]
) -> dict[str, Any]:
    """Return a method call's arguments by name, with the defaults and without ``self``."""
    bound = inspect.signature(function).bind(None, *args, **kwargs)
    bound.apply_defaults()
    return dict(list(bound.arguments.items())[1:])


def parameters(maker: Callable[..., object]) -> dict[str, inspect.Parameter]:
    """Return the parameters of a method or of a class's constructor, without ``self``."""
    found = inspect.signature(maker.__init__ if inspect.isclass(maker) else maker).parameters
    return {name: parameter for name, parameter in found.items() if name != "self"}


class Declared:
    """Records its constructor's arguments. Built-in subclasses register themselves by name."""

    # Set it only where MindSpore writes another name than the class's, or as "package.Name" where
    # another package has a class of that name.
    saved_as: ClassVar[str]
    _given: _Call

    def __init_subclass__(cls, abstract: bool = False) -> None:
        cls.saved_as = vars(cls).get("saved_as", cls.__name__)
        if is_builtin(cls) and not abstract and not cls.__name__.startswith("_"):
            _classes[cls.saved_as] = cls
            if "." not in cls.saved_as:
                _classes[cls.__name__] = cls

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        self = super().__new__(cls)
        self._given = args, kwargs
        return self

    def __init__(self) -> None:
        pass

    def arguments(self) -> dict[str, Any]:
        """Return the arguments, by name, that would construct an equal object."""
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


def describe(name: str, function: Callable[..., object], given: _Call) -> str:
    """Format a call as the user wrote it, with long values cut short."""
    parameters = inspect.signature(function).parameters
    shown = [
        f"{key}={_brief(value)}"
        for key, value in bind(function, *given).items()
        if value is not parameters[key].default
    ]
    return f"{name}({', '.join(shown)})"


def name_of(function: object) -> str:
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

    if TYPE_CHECKING:

        def __new__(cls, value: int | str) -> Self: ...

    @classmethod
    def _missing_(cls, value: object) -> Self:
        if isinstance(value, str) and value.upper() in cls.__members__:
            return cls[value.upper()]
        raise ValueError(f"{value!r} is not a {cls.__name__}; use one of {list(cls.__members__)}")


def add_mindspore_aliases(package: str, *siblings: str) -> None:
    """Make ``package.transforms`` and ``package.utils`` other names for the package itself.

    MindSpore's programs use those, as in ``from mindspore.dataset.vision.utils import Inter``.
    They also reach its ``siblings`` through it, as in ``transforms.vision``.
    """
    module = sys.modules[package]
    for alias in ("transforms", "utils"):
        vars(module)[alias] = sys.modules[f"{package}.{alias}"] = module
    for name in siblings:
        sibling = importlib.import_module(f"mploader.{name}")
        vars(module)[name] = sys.modules[f"{package}.{name}"] = sibling
