"""How every kernel is compiled, and kept for the next run.

A kernel fills an output that it is given, with no allocation, random draws or threads. Nothing is
bounds-checked: its caller checks shapes. Loading numba is slow, so callers import on first use.

This folder has no ``__init__.py``. With one, a Python started in the checkout would import it in
place of the ``kernels`` package that Transformers uses.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import caching, compiler, serialize

from mploader.kernels.cachedir import cache_folder, private_folder

FORMAT_VERSION = 1
_HERE = Path(__file__).parent
_IMPORT = re.compile(r"^from mploader\.kernels(?:\.(\w+) import| import ([\w, ]+))", re.MULTILINE)
_SEAL_BYTES = 32


def kernel(function: Callable[..., Any]) -> Any:
    """Compile on first call, for this CPU, and keep the result on disk if anywhere has room."""
    compiled = numba.njit(nogil=True, error_model="numpy")(function)
    compiled._cache = _Cache(function)
    return compiled


class _Cache(caching.FunctionCache):  # type: ignore[misc]
    """A file for each compilation, which is used only if it is whole, current and trusted.

    Numba's own cache runs whatever anybody has put in its folder, fails the call when the disk is
    full or a file is damaged, and overlooks changes to the modules that a kernel imports.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._py_func, self._cache_path = function, None
        self._source = Path(function.__code__.co_filename)

    def _name(self, signature: Any, codegen: Any) -> str:
        versions = sys.version, numba.__version__, llvmlite.__version__, np.__version__
        options = FORMAT_VERSION, numba.config.BOUNDSCHECK, self._py_func.__qualname__
        key = repr((self._index_key(signature, codegen), versions, options))
        digest = hashlib.sha256(key.encode()).hexdigest()[:24]
        return f"{self._source.stem}.{self._py_func.__name__}-{digest}.kernel"

    def _seal(self, name: str, content: bytes) -> bytes:
        return hashlib.sha256(name.encode() + _stamp(self._source) + content).digest()

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        name = self._name(signature, context.codegen())
        for folder in _folders():
            with contextlib.suppress(OSError):
                stored = _read_trusted(folder / name)
                if stored[:_SEAL_BYTES] == self._seal(name, content := stored[_SEAL_BYTES:]):
                    return compiler.CompileResult._rebuild(context, *pickle.loads(content))
            if os.access(folder, os.W_OK):
                break
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        if result.library.has_dynamic_globals:  # addresses in this process
            return
        name, content = self._name(signature, result.codegen), serialize.dumps(result._reduce())
        for folder in (folder for folder in _folders() if os.access(folder, os.W_OK)):
            with contextlib.suppress(OSError), tempfile.NamedTemporaryFile(dir=folder) as out:
                out.write(self._seal(name, content) + content)
                out.flush()
                os.chmod(out.fileno(), 0o644)  # whoever shares the installation may use it
                os.replace(out.name, folder / name)
            return


def _folders() -> Iterator[Path]:
    """Where kernels are looked for, up to the first that can be written."""
    if numba.config.CACHE_DIR:
        with contextlib.suppress(OSError):
            yield private_folder(Path(numba.config.CACHE_DIR, f"mploader-{os.geteuid()}"))
    with contextlib.suppress(OSError):
        (_HERE / "__pycache__").mkdir(exist_ok=True)
        yield _HERE / "__pycache__"
    with contextlib.suppress(OSError):
        installation = hashlib.sha256(os.fsencode(_HERE)).hexdigest()[:12]
        (folder := cache_folder() / f"kernels-{installation}").mkdir(0o700, exist_ok=True)
        yield folder


def _read_trusted(path: Path) -> bytes:
    """Nothing, unless only this user or the owner of our own code can have written the file."""
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        found = os.fstat(file.fileno())
        ours = found.st_uid in (os.geteuid(), os.stat(__file__).st_uid)
        return file.read() if ours and not found.st_mode & 0o022 else b""


@functools.cache
def _stamp(source: Path) -> bytes:
    """A digest of a module, and of the modules here that it imports."""
    text = source.read_bytes()
    names = {n for found in _IMPORT.findall(text.decode()) for n in re.findall(r"\w+", str(found))}
    imported = (_HERE / f"{name}.py" for name in sorted(names - {"jit"}))
    return hashlib.sha256(text + b"".join(map(_stamp, imported))).digest()
