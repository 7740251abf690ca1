"""Keeps numba's compiled functions in our own store.

Numba's cache runs whatever anybody has put in its folder, fails the call when the disk is full or a
file is damaged, and overlooks changes to the modules that a kernel imports.

This rests on private parts of numba. If they change, kernels are compiled in each run instead.
"""

from __future__ import annotations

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

from mploader import progress
from mploader.kernels.compiler.store import Entry

FORMAT_VERSION = 1


def keep_on_disk(compiled: Any) -> None:
    """Give a function of ``numba.njit`` our cache."""
    with contextlib.suppress(Exception):
        cache = _Cache(compiled.py_func)
        compiled.compile = functools.partial(cache.compile, compiled.compile)
        compiled._cache = cache


class _Cache(caching.NullCache):  # type: ignore[misc]
    """A file of the store for each compilation. Any failure to load or save one is a miss."""

    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__()
        self._function, self._source = function, Path(function.__code__.co_filename)
        self._turn = contextlib.ExitStack()

    def _entry(self, signature: object, codegen: Any) -> Entry:
        function = self._function
        closure = serialize.dumps([cell.cell_contents for cell in function.__closure__ or ()])
        code = function.__qualname__, function.__code__.co_code, closure
        versions = sys.version, numba.__version__, llvmlite.__version__, np.__version__
        options = FORMAT_VERSION, numba.config.BOUNDSCHECK, codegen.magic_tuple()
        digest = hashlib.sha256(repr((signature, code, versions, options)).encode()).hexdigest()
        return Entry(f"{self._source.stem}.{function.__name__}-{digest[:24]}.kernel", self._source)

    def compile(self, compile: Callable[..., object], *given: object, **named: object) -> object:
        with self._turn:  # which a miss takes
            return compile(*given, **named)

    def load_overload(self, *given: Any, **_: object) -> object:
        with contextlib.suppress(Exception):
            signature, context = given
            context.refresh()
            entry = self._entry(signature, context.codegen())
            if not (content := entry.read()):
                text = f"compiling {self._function.__name__}, which is kept for later runs"
                for held in (progress.waiting(text), entry.turn()):
                    self._turn.enter_context(held)
                content = entry.read()
            if content:
                return compiler.CompileResult._rebuild(context, *pickle.loads(content))
        return None

    def save_overload(self, *given: Any, **_: object) -> None:
        with contextlib.suppress(Exception):
            signature, result = given
            if not result.library.has_dynamic_globals:  # addresses in this process
                self._entry(signature, result.codegen).write(serialize.dumps(result._reduce()))
