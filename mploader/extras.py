"""Imports of the libraries that only some features need."""

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Import ``module``, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0]:
            raise
        raise ModuleNotFoundError(
            f"this feature needs {error.name}, which comes with mploader's {extra!r} extra: "
            f'run pip install ".[{extra}]" in the mploader checkout',
            name=error.name,
        ) from None
