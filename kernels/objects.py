"""Kernels that take Python's objects, for work that is done for each row or column.

Such a kernel is a method of one argument, which Python calls in a tenth of the time that ctypes
takes. It is given the GIL, and returns a new reference, or 0 with an exception set.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from llvmlite import binding, ir

from mploader.kernels import native
from mploader.kernels.assembly import WORD, Function, Word, raw

HEADER_BYTES = object.__basicsize__  # its last word is the type
DATA, RANK, SHAPE, STRIDES, _BASE, DTYPE, FLAGS = range(7)  # the words of an array after that
_METH_O = 8
_RETURN_AN_INT = ("PyList_Append", "PyObject_RichCompareBool")
_FUNCTIONS = (
    *_RETURN_AN_INT,
    "Py_DecRef",
    "Py_IncRef",
    "PyDict_Keys",
    "PyDict_Values",
    "PyEval_RestoreThread",
    "PyEval_SaveThread",
    "PyList_GetItem",
    "PyList_Size",
    "PyLong_AsLongLongAndOverflow",
    "PyLong_AsUnsignedLongLong",
    "PyLong_FromLongLong",
    "PyObject_CallNoArgs",
    "PyObject_CallOneArg",
    "PyObject_VectorcallMethod",
    "PySequence_GetItem",
    "PySequence_Size",
    "PySequence_Tuple",
    "PyTuple_GetItem",
)
_bind = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


class _Definition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class Method(Function):
    """Its ``arguments`` are the object that it is bound to, and what it is called with."""

    def __init__(self, name: str) -> None:
        super().__init__(name, 2, WORD)

    def python(self, name: str, *arguments: Word | int) -> Word:
        """Call a function of Python's C API."""
        assert name in _FUNCTIONS
        kind = ir.IntType(32) if name in _RETURN_AN_INT else WORD
        result = self.call(name, kind, *map(raw, arguments))
        return Word(self.builder, self.builder.sext(result, WORD))

    def constant(self, name: str) -> Word:
        """One of the ``constants`` that it is loaded with."""
        symbol = self.module.globals.get(_symbol(name))
        symbol = symbol or ir.GlobalVariable(self.module, WORD, _symbol(name))
        return Word(self.builder, self.builder.ptrtoint(symbol, WORD))

    def fail_if(self, condition: Word) -> None:
        with self.when(condition):
            self.builder.ret(raw(0))

    def succeed(self) -> None:
        """Return its own object, which is as good as any."""
        self.python("Py_IncRef", self.arguments[0])
        self.builder.ret(raw(self.arguments[0]))


def type_of(value: Word) -> Word:
    return (value + HEADER_BYTES)[-1]


def are_known() -> bool:
    """Whether arrays and numbers are laid out as the kernels think."""

    def body(value: Any, size: int) -> bytes:
        return ctypes.string_at(id(value) + HEADER_BYTES, size)

    array = np.zeros((3, 5))[1:]
    data, rank, _, _, base, dtype, flags = struct.unpack("PiPPPPi", body(array, 52))
    known = array.ctypes.data, 2, id(array.base), id(array.dtype), array.flags.num
    numbers = 1.5, 2j, np.int16(-3), np.True_, np.complex64(4j)
    return (data, rank, base, dtype, flags) == known and all(
        body(number, len(stored := np.array(number).tobytes())) == stored for number in numbers
    )


def load(
    name: str, write: Callable[[], str], source: str, constants: Mapping[str, Any] = {}
) -> Callable[[Any], Callable[[Any], Any]]:
    """As ``native.load``, for a ``Method``. The result binds it to an object."""
    for function in _FUNCTIONS:
        address = ctypes.cast(ctypes.pythonapi[function], ctypes.c_void_p)
        binding.add_symbol(function, address.value)
    for key, value in constants.items():
        binding.add_symbol(_symbol(key), id(value))
    kernel: Any = native.load(name, 2, write, source)
    definition = _Definition(name.encode(), ctypes.cast(kernel, ctypes.c_void_p), _METH_O)
    # Never freed, since a bound method may be alive until the interpreter's last moment.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((kernel, definition, dict(constants))))
    return lambda owner: _bind(ctypes.addressof(definition), owner, None)


def _symbol(name: str) -> str:
    return f"mploader_constant_{name}"
