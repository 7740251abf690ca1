"""How every kernel is compiled.

A kernel fills an output that it is given, with no allocation, random draws or threads. Nothing is
bounds-checked: its caller checks shapes. Loading numba is slow, so callers import on first use.

This folder has no ``__init__.py``. With one, a Python started in the checkout would import it in
place of the ``kernels`` package that Transformers uses.
"""

from collections.abc import Callable
from typing import Any

from numba import njit


def kernel(function: Callable[..., Any]) -> Any:
    """Compile on first call, for this CPU, and keep the result on disk if anywhere is writable."""
    try:
        return njit(cache=True, nogil=True, error_model="numpy")(function)
    except RuntimeError:  # neither the installation nor the user's cache folder can be written
        return njit(nogil=True, error_model="numpy")(function)
