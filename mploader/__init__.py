"""A multiprocess shared-memory data loader. Importing it loads neither torch nor numba.

Its names are loaded on first use, so that the command line starts at once. Type checkers read
them from ``__init__.pyi``.
"""

import importlib
import importlib.util
from typing import Any

from mploader.version import __version__ as __version__

_NEED_TORCH = ("DataLoader", "install", "uninstall")


def __getattr__(name: str) -> Any:
    if name in _NEED_TORCH:
        importlib.import_module("mploader.extras").require("torch", "torch")
        return getattr(importlib.import_module("mploader.loader"), name)
    if name == "__all__" or (name.isidentifier() and not name.startswith("_")):
        if name.islower() and importlib.util.find_spec(f"mploader.{name}"):
            return importlib.import_module(f"mploader.{name}")
        public = importlib.import_module("mploader.public")
        if name == "__all__" or name in public.__all__:
            return globals().setdefault(name, getattr(public, name))
    raise AttributeError(f"module 'mploader' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__getattr__("__all__")})
