"""A multiprocess shared-memory data loader. Importing it loads neither torch nor numba.

Its names are listed in ``__init__.pyi``, and each is imported when it is first used.
"""

import importlib
import importlib.util

import lazy_loader

from mploader.version import __version__ as __version__

_load, _, _names = lazy_loader.attach_stub(__name__, __file__)
_NEED_TORCH = ("DataLoader", "install", "uninstall")
# `from mploader import *` leaves out what needs torch or is slow to import.
__all__ = [name for name in _names if name not in (*_NEED_TORCH, "criteo", "profiling")]


def __getattr__(name: str) -> object:
    if name in _NEED_TORCH:
        importlib.import_module("mploader.extras").require("torch", "torch")
    if name in _names:
        return _load(name)
    could_be_module = name.isidentifier() and name.islower() and not name.startswith("_")
    if could_be_module and importlib.util.find_spec(f"mploader.{name}"):  # such as samplers
        return importlib.import_module(f"mploader.{name}")
    raise AttributeError(f"module 'mploader' has no attribute {name!r}")


def __dir__() -> list[str]:
    # help() reads every name that is listed, so one that cannot be imported would stop it.
    has_torch = importlib.util.find_spec("torch") is not None
    return [name for name in _names if has_torch or name not in _NEED_TORCH]
