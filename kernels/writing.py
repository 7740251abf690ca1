"""The usual cases of a writer's ``add``. It hands every other value back to that method.

A writer's state is in slots, and it takes a value of the type ``_usual`` in one of these ways:

* with ``_array``, as its row ``_count``: a number, or an array of that shape and of ``_dtype``;
* with ``_values``, at the end of that list: a string, or a copy of an array of ``_dtype``;
* with ``_fields``, an item for each of those writers: of a dict with ``_keys``, of a tuple or a
  list, or else the value itself.

In place of a value of the type ``_foreign``, it takes what ``_convert`` makes of that.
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
from mploader.kernels.objects import (
    DATA,
    DTYPE,
    FLAGS,
    HEADER_BYTES,
    RANK,
    SHAPE,
    STRIDES,
    Method,
    type_of,
)

_INT, _C_CONTIGUOUS, _EQUAL = 0xFFFF_FFFF, 1, 2
_TYPES = {kind.__name__: kind for kind in (np.ndarray, int, bool, tuple, list)}


@functools.cache
def add(kind: type) -> Callable[[Any], Callable[[Any], Any]] | None:
    """What binds the kernel to a writer of this class. None if objects are not as we think."""
    words = struct.Struct(f"{kind.__basicsize__ // 8}Q")
    probe: Any = object.__new__(kind)
    for slot in (slots := kind.__slots__):  # type: ignore[attr-defined]
        setattr(probe, slot, slot)
    found = words.unpack(ctypes.string_at(id(probe), words.size))
    places = {slot: found.index(id(slot)) for slot in slots}
    if not objects.are_known():
        return None
    name = "add" + "".join(f"{slot}{place}" for slot, place in places.items())  # a cache key too
    constants = {"None": None, "add": "add", "copy": "copy", **_TYPES}
    return objects.load(name, lambda: _Add(name, places).text(), "writing", constants)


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
        with self.when(type_of(self.value).equals(self.slot("_foreign"))):
            array = self.python("PyObject_CallOneArg", self.slot("_convert"), self.value)
            self.fail_if(array.equals(0))
            failed = self._passed(self.writer, array)
            self.python("Py_DecRef", array)
            self.fail_if(failed)
            self.succeed()
        with self.when(type_of(self.value).equals(self.slot("_usual"))):
            for slot, way in ("_values", self._to_list), ("_array", self._to_array):
                with self.when(self.has(slot)):
                    way()
                    self._hand_back()
            self._to_fields()
        self._hand_back()
        return self.finish()

    def _hand_back(self) -> None:
        self.builder.ret(raw(self._method("add", self.writer, self.value)))

    def _method(self, name: str, *arguments: Word) -> Word:
        for index, argument in enumerate(arguments):
            self.words[index] = argument
        return self.python(
            "PyObject_VectorcallMethod", self.constant(name), self.words, len(arguments), 0
        )

    def _has_the_dtype(self) -> Word:
        return (self.value + HEADER_BYTES)[DTYPE].equals(self.slot("_dtype"))

    def _to_list(self) -> None:
        with self.either(self.is_a("ndarray")) as (array, text):
            with array, self.when(self._has_the_dtype()):
                self.fail_if((copy := self._method("copy", self.value)).equals(0))
                failed = self.python("PyList_Append", self.slot("_values"), copy) < 0
                self.python("Py_DecRef", copy)
                self.fail_if(failed)
                self.succeed()
            with text:
                self.fail_if(self.python("PyList_Append", self.slot("_values"), self.value) < 0)
                self.succeed()

    def _to_array(self) -> None:
        array, body = self.slot("_array") + HEADER_BYTES, self.value + HEADER_BYTES
        source = self.variable(body)  # a number's bytes follow its header
        with self.when(self.is_a("ndarray")):
            rank = body[RANK] & _INT
            alike = (rank + 1).equals(array[RANK] & _INT) & self._has_the_dtype()
            source.set((alike & (body[FLAGS] & _C_CONTIGUOUS > 0)).choose(body[DATA], 0))
            with self.each(0, alike.choose(rank, 0)) as axis:
                source.set(body[SHAPE][axis].equals(array[SHAPE][axis + 1]).choose(source, 0))
        with self.when(self.is_a("int", "bool")):
            overflow = self.words + 8
            self.words[0] = self.python("PyLong_AsLongLongAndOverflow", self.value, overflow)
            source.set((overflow[0] & _INT).equals(0).choose(self.words, 0))
        count, size = self._count(), array[STRIDES][0]
        with self.when(source.differs(0) & (count < array[SHAPE][0])):
            self.move(array[DATA] + count * size, source, size)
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
                    self.fail_if(self._passed(self.python("PyList_GetItem", fields, 0), self.value))
                    self._counted()

    def _to_each(self, fields: Word, items: Word) -> None:
        """``items`` is a new reference, so nothing that a writer calls can change it."""
        self.fail_if(items.equals(0))
        width = self.python("PyList_Size", fields)
        fits = width.equals(self.python("PySequence_Size", items))
        with self.each(0, fits.choose(width, 0)) as index:
            item = self.python("PySequence_GetItem", items, index)
            failed = self._passed(self.python("PyList_GetItem", fields, index), item)
            self.python("Py_DecRef", item)
            with self.when(failed):
                self.python("Py_DecRef", items)
                self.builder.ret(raw(0))
        self.python("Py_DecRef", items)
        with self.when(fits):
            self._counted()

    def _passed(self, writer: Word, item: Word) -> Word:
        """Give ``item`` to a writer. True if it raised."""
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
