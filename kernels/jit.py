"""How every kernel is compiled, and kept for the next run.

A kernel fills an output that it is given, with no allocation, random draws or threads. Nothing is
bounds-checked: its caller checks shapes. Loading numba is slow, so callers import on first use.
A module imports numba itself before any part of it, or two threads that import it at once fail.

This folder has no ``__init__.py``. With one, a Python started in the checkout would import it in
place of the ``kernels`` package that Transformers uses.
"""

import contextlib
import functools
import hashlib
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import caching, compiler, serialize

from mploader.kernels.store import Entry

FORMAT_VERSION = 1


def kernel(function: Callable[..., Any]) -> Any:
    """Compile on first call, for this CPU, and keep the result on disk if anywhere has room."""
    compiled = numba.njit(nogil=True, error_model="numpy")(function)
    compiled._cache = cache = _Cache(function)
    compiled.compile = functools.partial(cache.compile, compiled.compile)
    return compiled


class _Cache(caching.FunctionCache):  # type: ignore[misc]
    """A file of the store for each compilation.

    Numba's own cache runs whatever anybody has put in its folder, fails the call when the disk is
    full or a file is damaged, and overlooks changes to the modules that a kernel imports.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._py_func, self._cache_path = function, None
        self._source = Path(function.__code__.co_filename)
        self._turn = contextlib.ExitStack()

    def _entry(self, signature: Any, codegen: Any) -> Entry:
        versions = sys.version, numba.__version__, llvmlite.__version__, np.__version__
        options = FORMAT_VERSION, numba.config.BOUNDSCHECK, self._py_func.__qualname__
        key = repr((self._index_key(signature, codegen), versions, options))
        digest = hashlib.sha256(key.encode()).hexdigest()[:24]
        return Entry(f"{self._source.stem}.{self._py_func.__name__}-{digest}.kernel", self._source)

    def compile(self, compile: Callable[[Any], Any], signature: Any) -> Any:
        with self._turn:  # which a miss takes
            return compile(signature)

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        entry = self._entry(signature, context.codegen())
        if not (content := entry.read()):
            self._turn.enter_context(entry.turn())
            content = entry.read()
        return compiler.CompileResult._rebuild(context, *pickle.loads(content)) if content else None

    def save_overload(self, signature: Any, result: Any) -> None:
        if not result.library.has_dynamic_globals:  # addresses in this process
            self._entry(signature, result.codegen).write(serialize.dumps(result._reduce()))
