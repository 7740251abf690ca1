"""Imports of the libraries that only some features need."""

import functools
import importlib
from types import ModuleType

OLDEST_TORCH = "2.6"


def require(module: str, extra: str) -> ModuleType:
    """Import ``module``, or say which extra installs it."""
    try:
        imported = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0]:
            raise
        raise ModuleNotFoundError(
            f"this feature needs {error.name}, which comes with mploader's {extra!r} extra: "
            f'run pip install ".[{extra}]" in the mploader checkout',
            name=error.name,
        ) from None
    if module == "torch":
        _check_torch(str(imported.__version__))
    return imported


@functools.cache
def _check_torch(version: str) -> None:
    """An older torch would fail later, for want of some private name."""
    ours, theirs = ([*map(int, each.split(".")[:2])] for each in (OLDEST_TORCH, version))
    if theirs < ours:
        raise ImportError(
            f"mploader needs torch {OLDEST_TORCH} or later, but torch {version} is installed. "
            "Upgrade it, or loop over a pipeline's NumPy batches, which need no torch."
        )
