"""Hands a job to workers that cannot inherit it: pickled once, lambdas included.

The pickle and its large arrays lie in one memory file, which every worker maps copy-on-write.
"""

from __future__ import annotations

import io
import marshal
import mmap
import os
import pickle
import pkgutil
import sys
from collections.abc import Callable
from multiprocessing import reduction
from types import CodeType
from typing import Any

import cloudpickle
import numpy as np

from mploader.workers import system
from mploader.workers.transport.mapped_arrays import MappedArrays

# Objects that only multiprocessing can carry, because the worker must share them and not copy
# them. It pickles them for each worker as that starts.
SHARED_TESTS: list[Callable[[object], bool]] = [
    lambda value: type(value).__module__.startswith("multiprocessing."),
    lambda value: type(getattr(value, "__dict__", {}).get("_wrapper")).__name__ == "BufferWrapper",
]
# Exact types with a better way to travel. A reducer hands over its bytes as a PickleBuffer.
REDUCERS: dict[type, Callable[[Any], object]] = {
    # cloudpickle drops the file name, which tracebacks and stack dumps need.
    CodeType: lambda code: (marshal.loads, (marshal.dumps(code),)),
}
# `from random import random` gives a method of one of these. A copy would never be seeded.
_GLOBAL_GENERATORS = {
    id(pkgutil.resolve_name(name)): name
    for name in ("random:random.__self__", "numpy.random:rand.__self__")
}
_PLAIN = frozenset({str, bytes, int, float, bool, type(None), tuple, list, dict, set, type})


def global_generator(value: object) -> tuple[object, ...] | None:
    """How to pickle ``value`` by name if it is the generator of ``random`` or of NumPy."""
    name = _GLOBAL_GENERATORS.get(id(value))
    return (pkgutil.resolve_name, (name,)) if name else None


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, main_by_name: bool) -> None:
        self.buffers: list[pickle.PickleBuffer] = []
        self.shared: list[object] = []
        self.main_classes: list[type] = []
        self.last: object = None
        self._main_by_name, self._mapped = main_by_name, MappedArrays()
        super().__init__(file, 5, buffer_callback=self.buffers.append)

    def reducer_override(self, value: Any) -> object:
        self.last = value
        if type(value) not in _PLAIN and any(test(value) for test in SHARED_TESTS):
            self.shared.append(value)
            return _shared_object, (len(self.shared) - 1,)
        if by_name := global_generator(value):
            return by_name
        if type(value) in (np.ndarray, np.memmap) and (view := self._mapped.reduce(value)):
            return view
        if reduce := REDUCERS.get(type(value)):
            return reduce(value)
        name = getattr(value, "__qualname__", None) if callable(value) else None
        if isinstance(name, str) and getattr(sys.modules["__main__"], name, None) is value:
            if self._main_by_name:
                return NotImplemented
            if isinstance(value, type):
                self.main_classes.append(value)
        return super().reducer_override(value)


_shared: list[object] = []


def _shared_object(index: int) -> object:
    return _shared[index]


class PickledJob:
    """A pickled job. Pass it as an argument of the process, and ``open`` it there."""

    def __init__(self, job: object) -> None:
        # The main module's code goes by value: a notebook or an ``if __name__`` block cannot be
        # imported. If it refers to something unpicklable, importing it may still work.
        for main_by_name in (False, True):
            pickler = _Pickler(file := io.BytesIO(), main_by_name)
            try:
                pickler.dump(job)
                pickler.dump(list(pickler.main_classes))
                break
            except Exception as error:
                if main_by_name:
                    raise pickle.PicklingError(
                        f"workers that are not forked need a pickled copy of {pickler.last!r:.200}"
                        f", which failed: {error}. Create it in the worker, on first use."
                    ) from error
        self._shared = pickler.shared
        self._spans: list[tuple[int, int]] = []
        parts = [memoryview(file.getvalue()), *(buffer.raw() for buffer in pickler.buffers)]
        self._size = 0
        for part in parts:
            self._spans.append((self._size, self._size + part.nbytes))
            self._size += part.nbytes + -part.nbytes % 64
        self._descriptor: Any = system.memory_file(self._size)
        try:
            with open(self._descriptor, "wb", closefd=False) as out:
                for part, (start, _) in zip(parts, self._spans, strict=True):
                    out.seek(start)
                    out.write(part)
        except BaseException as error:
            self.close()
            error.add_note(f"mploader: while copying {self._size:,} bytes for the workers")
            raise

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_descriptor": reduction.DupFd(self._descriptor)}

    def open(self) -> Any:
        descriptor = self._descriptor.detach()
        memory = memoryview(system.map_file(descriptor, self._size, mmap.MAP_PRIVATE))
        os.close(descriptor)
        pickled, *buffers = (memory[start:stop] for start, stop in self._spans)
        _shared[:] = self._shared
        unpickler = pickle.Unpickler(io.BytesIO(pickled), buffers=buffers)
        job = unpickler.load()
        for kind in unpickler.load():  # so that results of these classes pickle by name
            setattr(sys.modules["__main__"], kind.__qualname__, kind)
        return job

    def close(self) -> None:
        os.close(self._descriptor)
