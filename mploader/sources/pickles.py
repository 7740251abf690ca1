"""Reads a pickled dict of arrays and plain values without running anything that it names."""

from __future__ import annotations

import pickle
from typing import Any

import numpy as np


class _Dtype:
    """Stands in for ``numpy.dtype``, whose own unpickling trusts its input."""

    def __init__(self, name: str | bytes, *_: Any) -> None:
        self.dtype = np.dtype(_text(name))
        if self.dtype.kind not in "biuf":
            raise pickle.UnpicklingError(f"it holds an array of {self.dtype}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(_text(state[1]))


class _Array:
    def __init__(self, *_: Any) -> None:
        self.array = np.zeros(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, fortran, data = state[-4:]
        self.array = _from_buffer(data, dtype, shape, "F" if fortran else "C")


def _from_buffer(data: bytes, dtype: _Dtype, shape: Any, order: Any) -> np.ndarray:
    return np.frombuffer(data, dtype.dtype).reshape(shape, order=order)


def _text(value: Any) -> Any:
    return value.decode("latin-1") if isinstance(value, bytes) else value


_STAND_INS = {
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _Array,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.multiarray.scalar": lambda dtype, data: _from_buffer(data, dtype, (), "C").item(),
    "numpy.core.numeric._frombuffer": _from_buffer,
    "_codecs.encode": lambda text, _: str.encode(text, "latin-1"),  # bytes, before protocol 3
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        stand_in = _STAND_INS.get(f"{module.replace('._core', '.core')}.{name}")
        if stand_in is None:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which is not data")
        return lambda *arguments: stand_in(*arguments)  # type: ignore[operator]


def load_plain_pickle(path: str) -> dict[str, Any]:
    """Python 2's byte strings become text where they are keys."""
    with open(path, "rb") as file:
        try:
            content = _Unpickler(file, encoding="bytes").load()
        except Exception as error:
            raise ValueError(f"{path} is not a whole pickle of plain data: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a dict, but it holds a {type(content).__name__}")
    return {_text(k): v.array if isinstance(v, _Array) else v for k, v in content.items()}
