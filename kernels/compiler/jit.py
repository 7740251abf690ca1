"""How every kernel is compiled, and kept for the next run.

A kernel fills an output that it is given, with no allocation, random draws or threads. Nothing is
bounds-checked: its caller checks shapes. Loading numba is slow, so callers import on first use.
A module imports numba itself before any part of it, or two threads that import it at once fail.

This folder has no ``__init__.py``. With one, a Python started in the checkout would import it in
place of the ``kernels`` package that Transformers uses.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numba

try:
    from mploader.kernels.compiler.numba_cache import keep_on_disk
except (ImportError, AttributeError):  # numba has moved the private classes that it uses

    def keep_on_disk(compiled: Any) -> None:
        """Leave the kernel to be compiled in each run."""


@contextlib.contextmanager
def _jit_enabled() -> Iterator[None]:
    """``NUMBA_DISABLE_JIT`` is meant for the user's own code. Ours cannot run uncompiled."""
    was, numba.config.DISABLE_JIT = numba.config.DISABLE_JIT, False
    try:
        yield
    finally:
        numba.config.DISABLE_JIT = was


def kernel(function: Callable[..., Any]) -> Any:
    """Compile on first call, for this CPU, and keep the result on disk if anywhere has room."""
    with _jit_enabled():
        compiled = numba.njit(nogil=True, error_model="numpy")(function)
    keep_on_disk(compiled)
    compiled.compile = _jit_enabled()(compiled.compile)
    return compiled
