"""Reads a pickle of arrays and plain values, without running anything that it names.

A pickle can claim any length, and can refer to one value many times over. So this builds on the
unpickler that is written in Python, which allocates nothing in advance and can be watched.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from typing import Any, BinaryIO, ClassVar, Literal

import numpy as np

MAX_DEPTH = 32
_MOST_GAIN = 16  # bytes and items that a pickle may make for each byte of its own
_MOST_HASHED = 1000  # items in a tuple at any depth, each of which a dict's key would hash


class _Dtype:
    """Stands in for ``numpy.dtype``, whose own unpickling trusts its input."""

    def __init__(self, name: str | bytes, *_: object) -> None:
        self.dtype = np.dtype(_name(name))
        if self.dtype.kind not in "biuf":
            raise ValueError(f"it holds an array of {self.dtype}")

    def __setstate__(self, state: tuple[object, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(_name(state[1]))


class _Array:
    def __init__(self, *_: object) -> None:
        self.array = np.zeros(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, fortran, data = state[-4:]
        self.array = _from_buffer(data, dtype, shape, "F" if fortran else "C")


def _from_buffer(
    data: bytes, dtype: _Dtype, shape: tuple[int, ...], order: Literal["C", "F"]
) -> np.ndarray:
    return np.frombuffer(data, dtype.dtype).reshape(shape, order=order)


def _name(value: object) -> Any:
    if not isinstance(value, str | bytes) or len(value) > 16:
        raise ValueError("it holds a damaged dtype")
    return value.decode("latin-1") if isinstance(value, bytes) else value


_STAND_INS: dict[str, Callable[..., object]] = {
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _Array,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.multiarray.scalar": lambda dtype, data: _from_buffer(data, dtype, (), "C").item(),
    "numpy.core.numeric._frombuffer": _from_buffer,
}


class _Bounded:
    """A file that is never asked for more than it has."""

    def __init__(self, file: BinaryIO) -> None:
        self.size, self.readline = file.seek(0, io.SEEK_END), file.readline
        self._read = file.read
        file.seek(0)

    def read(self, size: int) -> bytes:
        if size > self.size:
            raise ValueError(f"it claims a value of {size:,} bytes, and has {self.size:,}")
        return self._read(size)


_Base: Any = pickle._Unpickler


def _small_tuple(load: Callable[[_Unpickler], None]) -> Callable[[_Unpickler], None]:
    def checked(self: _Unpickler) -> None:
        load(self)
        waiting, count = [self.stack[-1]], 0
        while waiting:
            inner = [item for item in waiting.pop() if type(item) is tuple]
            waiting += inner
            if (count := count + sum(map(len, inner)) + len(inner)) > _MOST_HASHED:
                raise ValueError(f"it nests over {_MOST_HASHED:,} values in tuples")

    return checked


def _bytearray(self: _Unpickler) -> None:
    self.append(self.read(int.from_bytes(self.read(8), "little")))


def _refuse(self: _Unpickler) -> None:
    raise ValueError("it holds a set or an object, which is not plain data")


class _Unpickler(_Base):  # type: ignore[misc]
    dispatch: ClassVar = (
        _Base.dispatch
        | {c: _small_tuple(_Base.dispatch[c]) for c in pickle.TUPLE + b"\x85\x86\x87"}
        | dict.fromkeys(pickle.EMPTY_SET + pickle.FROZENSET + b"\x82\x83\x84", _refuse)  # EXT
        | {pickle.BYTEARRAY8[0]: _bytearray}
    )

    def __init__(self, file: BinaryIO, encoding: str) -> None:
        super().__init__(bounded := _Bounded(file), encoding=encoding)
        self._room = _MOST_GAIN * bounded.size + 1000

    def find_class(self, module: str, name: str) -> Callable[..., object]:
        known = _STAND_INS | {"_codecs.encode": self._bytes}  # bytes, before protocol 3
        stand_in = known.get(f"{module.replace('._core', '.core')}.{name}")
        if stand_in is None:
            raise ValueError(f"it asks to run {module:.80}.{name:.80}, which is not data")
        return lambda *arguments: stand_in(*arguments)

    def _bytes(self, text: str, _: object) -> bytes:
        self._spend(len(text))
        return str.encode(text, "latin-1")

    def _spend(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise ValueError(f"it unfolds to over {_MOST_GAIN} times its size, which is the limit")

    def plain(self, value: Any, depth: int = 0) -> object:
        """Replaces stand-ins by arrays, and checks the size. A value used twice counts twice."""
        if depth > MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
        value = value.array if isinstance(value, _Array) else value
        sized = isinstance(value, str | bytes | list | tuple | dict)
        self._spend(len(value) if sized else getattr(value, "nbytes", 0))
        if isinstance(value, dict):
            return {key: self.plain(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [item if type(item) is int else self.plain(item, depth + 1) for item in value]
        return value


def load_plain(file: BinaryIO, encoding: str) -> Any:
    """Reads a pickle of plain data, with lists for tuples. Any fault in it is a ``ValueError``.

    ``encoding`` is for Python 2's strings.
    """
    unpickler = _Unpickler(file, encoding)
    try:
        return unpickler.plain(unpickler.load())
    except OSError:
        raise
    except Exception as error:  # a damaged pickle may raise any
        cause = "it is cut short" if isinstance(error, EOFError) else f"{error}"
        raise ValueError(cause if len(cause) > 8 else "it is damaged") from None
