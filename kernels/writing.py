"""The usual cases of a writer's ``add``. It hands every other value back to that method.

A writer has the slots ``SLOTS``, and takes a value of the type ``_usual`` in one of these ways:

* with ``_array``, as its row ``_count``: a number, or an array of that shape and of ``_dtype``;
* with ``_values``, at the end of that list;
* with ``_fields``, an item for each of those writers: of a dict with ``_keys``, of a tuple or a
  list, or else the value itself.
"""

from __future__ import annotations

import ctypes
import functools
import operator
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from mploader.kernels import objects
from mploader.kernels.assembly import Word, raw
from mploader.kernels.objects import HEADER_BYTES, Method, type_of

SLOTS = ("_array", "_count", "_dtype", "_fields", "_keys", "_usual", "_values")
_DATA, _RANK, _SHAPE, _STRIDES, _BASE, _DTYPE, _FLAGS = range(7)  # the words of a PyArrayObject
_INT, _C_CONTIGUOUS, _EQUAL = 0xFFFF_FFFF, 1, 2
_TYPES = {kind.__name__: kind for kind in (np.ndarray, int, bool, tuple, list)}


@functools.cache
def add(kind: type) -> Callable[[Any], Callable[[Any], Any]] | None:
    """What binds the kernel to a writer of this class. None if objects are not as we think."""
    words = struct.Struct(f"{kind.__basicsize__ // 8}Q")
    probe: Any = object.__new__(kind)
    for slot in SLOTS:
        setattr(probe, slot, slot)
    found = words.unpack(ctypes.string_at(id(probe), words.size))
    places = {slot: found.index(id(slot)) for slot in SLOTS}
    if not _layouts_hold():
        return None
    name = "_".join(["add_value", *map(str, places.values())])
    constants = {"None": None, "add": "add", **_TYPES}
    return objects.load(name, lambda: _Add(name, places).text(), "writing", constants)


def _layouts_hold() -> bool:
    def body(value: Any, size: int) -> bytes:
        return ctypes.string_at(id(value) + HEADER_BYTES, size)

    array = np.zeros((3, 5))[1:]
    data, rank, _, _, base, dtype, flags = struct.unpack("PiPPPPi", body(array, 52))
    known = array.ctypes.data, 2, id(array.base), id(array.dtype), array.flags.num
    numbers = 1.5, 2j, np.int16(-3), np.True_, np.complex64(4j)
    return (data, rank, base, dtype, flags) == known and all(
        body(number, len(stored := np.array(number).tobytes())) == stored for number in numbers
    )


class _Add(Method):
    """Each way either returns, or goes on to the next having changed nothing."""

    def __init__(self, name: str, places: dict[str, int]) -> None:
        super().__init__(name)
        self.writer, self.value = self.arguments
        self.places, self.words = places, self.scratch(2)

    def slot(self, name: str) -> Word:
        return self.writer[self.places[name]]

    def has(self, name: str) -> Word:
        return self.slot(name).differs(self.constant("None"))

    def is_a(self, *names: str) -> Word:
        tests = (type_of(self.value).equals(self.constant(name)) for name in names)
        return functools.reduce(operator.or_, tests)

    def text(self) -> str:
        with self.when(type_of(self.value).equals(self.slot("_usual"))):
            with self.when(self.has("_values")):
                self.fail_if(self.python("PyList_Append", self.slot("_values"), self.value) < 0)
                self.succeed()
            with self.either(self.has("_array")) as (in_array, in_fields):
                with in_array:
                    self._to_array()
                with in_fields:
                    self._to_fields()
        self.words[0], self.words[1] = self.writer, self.value
        result = self.python("PyObject_VectorcallMethod", self.constant("add"), self.words, 2, 0)
        self.builder.ret(raw(result))
        return self.finish()

    def _to_array(self) -> None:
        array, body = self.slot("_array") + HEADER_BYTES, self.value + HEADER_BYTES
        source = self.variable(body)  # a number's bytes follow its header
        with self.when(self.is_a("ndarray")):
            rank = body[_RANK] & _INT
            alike = (rank + 1).equals(array[_RANK] & _INT) & body[_DTYPE].equals(
                self.slot("_dtype")
            )
            source.set((alike & (body[_FLAGS] & _C_CONTIGUOUS > 0)).choose(body[_DATA], 0))
            with self.each(0, alike.choose(rank, 0)) as axis:
                source.set(body[_SHAPE][axis].equals(array[_SHAPE][axis + 1]).choose(source, 0))
        with self.when(self.is_a("int", "bool")):
            overflow = self.words + 8
            self.words[0] = self.python("PyLong_AsLongLongAndOverflow", self.value, overflow)
            source.set((overflow[0] & _INT).equals(0).choose(self.words, 0))
        count, size = self._count(), array[_STRIDES][0]
        with self.when(source.differs(0) & (count < array[_SHAPE][0])):
            self.move(array[_DATA] + count * size, source, size)
            self._counted()

    def _to_fields(self) -> None:
        fields = self.slot("_fields")
        with self.either(self.has("_keys")) as (of_dict, of_row):
            with of_dict:
                self.fail_if((keys := self.python("PyDict_Keys", self.value)).equals(0))
                same = self.python("PyObject_RichCompareBool", keys, self.slot("_keys"), _EQUAL)
                self.python("Py_DecRef", keys)
                self.fail_if(same < 0)
                with self.when(same > 0):
                    self._to_each(fields, self.python("PyDict_Values", self.value))
            with of_row, self.either(self.is_a("tuple", "list")) as (several, lone):
                with several:
                    self._to_each(fields, self.python("PySequence_Tuple", self.value))
                with lone:
                    self.fail_if(self._passed(fields, 0, self.value))
                    self._counted()

    def _to_each(self, fields: Word, items: Word) -> None:
        """``items`` is a new reference, so nothing that a writer calls can change it."""
        self.fail_if(items.equals(0))
        width = self.python("PyList_Size", fields)
        fits = width.equals(self.python("PySequence_Size", items))
        with self.each(0, fits.choose(width, 0)) as index:
            item = self.python("PySequence_GetItem", items, index)
            failed = self._passed(fields, index, item)
            self.python("Py_DecRef", item)
            with self.when(failed):
                self.python("Py_DecRef", items)
                self.builder.ret(raw(0))
        self.python("Py_DecRef", items)
        with self.when(fits):
            self._counted()

    def _passed(self, fields: Word, index: Word | int, item: Word) -> Word:
        """Give ``item`` to that one of the writers. True if it raised."""
        writer = self.python("PyList_GetItem", fields, index)
        result = Word(
            self.builder, self.builder.call(self.builder.function, [raw(writer), raw(item)])
        )
        self.python("Py_DecRef", result)  # which accepts 0
        return result.equals(0)

    def _count(self) -> Word:
        return self.python("PyLong_AsUnsignedLongLong", self.slot("_count"))

    def _counted(self) -> None:
        count = self.python("PyLong_FromLongLong", self._count() + 1)
        self.fail_if(count.equals(0))
        self.python("Py_DecRef", self.slot("_count"))
        self.writer[self.places["_count"]] = count
        self.succeed()
