"""Tells whether anything that the user's dataset or function holds or names has changed."""

from __future__ import annotations

import array
import functools
import io
import marshal
import mmap
import pickle
import struct
import sys
import types
from collections.abc import Callable
from itertools import chain, compress
from operator import not_
from typing import Any

import numpy as np
from isal.isal_zlib import crc32

from mploader.randomness import generators, named_objects
from mploader.randomness.reachable import ATOMS, CONTAINERS, Reach, is_machinery

_MOST_BYTES = 1 << 30  # reading more takes longer than starting workers does
_PIECE_BYTES = 1 << 20
_HEAP_TYPE, _COLLECTED = 1 << 9, 1 << 14  # a type's flags
_WORD = struct.calcsize("P")
_BUFFERS = (bytearray, memoryview, array.array, mmap.mmap, np.generic)
# The collector sees all that matters in the other native types of these modules.
_TRANSPARENT = {"builtins", "functools", "collections", "types", "_thread", "_abc", "weakref"}
_TRANSPARENT |= {"_multiprocessing", "typing", "pydantic_core._pydantic_core"}
_OURS: tuple[str, ...] = ("mploader.engine", "mploader.workers", "mploader.pipeline.idle_workers")
_OURS += ("mploader.randomness.tracking",)


class _Unknown(Exception):
    """Something is too large to read, or does not show what it holds."""


def fingerprint(root: object) -> list[object]:
    """Returns a value that differs after any change to what ``root`` holds or its code names.

    If that cannot be told, it equals no other.
    """
    try:
        return [*_Digest(root).sums]
    except Exception:
        return [object()]


class _Digest:
    """Walks everything that can be reached from ``root``, and collects checksums in ``sums``."""

    def __init__(self, root: object) -> None:
        self.sums: list[int] = []
        self._bytes = 0
        self._read: dict[int, object] = {}
        self._shared: list[Any] = []
        self._counters: set[str] = set()
        reach = Reach(root, self._visit, _is_closed)
        paths = reach.paths(self._shared)
        for value in self._shared:
            # What the workers themselves add to is their output.
            if paths[id(value)].rpartition(".")[2] not in self._counters:
                self.of_buffer(value.get_obj() if hasattr(value, "get_obj") else value)
        for holders in reach.holders():
            sized = [each for each in holders if isinstance(each, CONTAINERS)]
            self._add(array.array("q", map(len, sized)))
            # The collector leaves out keys that are strings, and an OrderedDict's order.
            keys = chain.from_iterable(each for each in sized if isinstance(each, dict))
            self._add(array.array("q", map(hash, keys)))

    def _add(self, data: bytes | array.array[int] | np.ndarray) -> None:
        self.sums.append(crc32(data))

    def _visit(self, objects: list[Any], kinds: list[type], distinct: set[type]) -> None:
        if distinct <= ATOMS:
            self._add(marshal.dumps(objects, 2))  # later versions depend on reference counts
            return
        plain = list(map(ATOMS.__contains__, kinds))
        self._add(bytes(plain))
        self._add(marshal.dumps(list(compress(objects, plain)), 2))
        others = list(compress(objects, map(not_, plain)))
        # A list's address says only whether it is shared, and some are made just to be read.
        self._add(array.array("Q", [id(each) for each in others if type(each) is not list]))
        readers = {kind: read for kind in distinct if (read := _reader(kind))}
        for value in compress(objects, map(readers.__contains__, kinds)) if readers else ():
            if id(value) not in self._read:
                self._read[id(value)] = value
                readers[type(value)](self, value)

    def of_array(self, value: np.ndarray) -> None:
        value = np.asarray(value)
        self._add(f"{value.dtype.str}{value.dtype.names}{value.shape}".encode())
        self._bytes += value.nbytes
        if self._bytes > _MOST_BYTES:
            raise _Unknown
        if value.dtype.kind == "T":
            self._add(marshal.dumps(value.tolist(), 2))
        elif not value.dtype.hasobject and value.size:
            self._of_elements(value if value.flags.c_contiguous else value.T)

    def _of_elements(self, value: np.ndarray) -> None:
        if value.flags.c_contiguous:
            self._add(value.reshape(-1).view(np.uint8))
            return
        step = max(_PIECE_BYTES * len(value) // value.nbytes, 1)
        for start in range(0, len(value), step):
            self._add(value[start : start + step].tobytes())

    def of_buffer(self, value: Any) -> None:
        self.of_array(np.asarray(value if isinstance(value, np.generic) else memoryview(value)))

    def of_tensor(self, value: Any) -> None:
        """Reads the values, since a write through ``numpy()`` does not change the version."""
        if value.device.type != "cpu":
            raise _Unknown
        self._add(f"{value.dtype}{value.shape}".encode())
        flat = value.detach().contiguous().reshape(-1)
        self.of_array(flat.view(sys.modules["torch"].uint8).numpy())

    def of_function(self, value: types.FunctionType) -> None:
        self.sums.append(id(value.__code__))
        self._counters.update(named_objects.counters_in(value.__code__))

    def of_shared(self, value: object) -> None:
        self._shared.append(value)

    def of_native(self, value: object) -> None:
        self._add(pickle.dumps(value))


def _is_closed(kind: type) -> bool:
    """Whether to skip the insides of such objects: ours, shared values and random generators.

    A generator is seeded for each row, so its state does not matter.
    """
    ours = str(kind.__module__).startswith(_OURS)
    return ours or generators.is_generator(kind) or _is_shared(kind)


def _is_shared(kind: type) -> bool:
    """Whether this is a shared value or array of ``multiprocessing``."""
    return any(base.__name__ in ("_CData", "SynchronizedBase") for base in kind.__mro__)


@functools.lru_cache(4096)
def _reader(kind: type) -> Callable[[_Digest, Any], None] | None:
    """Returns the method that reads what the garbage collector cannot see in such an object."""
    if _is_shared(kind):
        return _Digest.of_shared
    if kind in ATOMS or is_machinery(kind) or _is_closed(kind) or issubclass(kind, type):
        return None
    if issubclass(kind, np.ndarray):
        return _Digest.of_array
    if issubclass(kind, _BUFFERS):
        return _Digest.of_buffer
    if issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())):
        return _Digest.of_tensor
    if kind is types.FunctionType:
        return _Digest.of_function
    if issubclass(kind, io.TextIOWrapper) or kind.__name__ == "PyCapsule":  # a log, or a pointer
        return None
    native: Any = kind
    while _is_written_in_python(native):
        native = native.__base__
    hidden = native.__basicsize__ > object.__basicsize__ and native.__module__ not in _TRANSPARENT
    if native.__module__ == "builtins" and native is not object:  # as some libraries' types claim
        hidden = bool(native.__flags__ & _HEAP_TYPE or not native.__flags__ & _COLLECTED)
    return _Digest.of_native if hidden else None


def _is_written_in_python(kind: type) -> bool:
    """Whether it adds nothing to its base but slots, a dict and a list of weak references."""
    if not kind.__flags__ & _HEAP_TYPE or kind.__base__ is None:
        return False
    slots = sum(type(each) is types.MemberDescriptorType for each in vars(kind).values())
    words = slots + ("__dict__" in vars(kind)) + ("__weakref__" in vars(kind))
    return kind.__basicsize__ - kind.__base__.__basicsize__ <= words * _WORD
