"""A kernel that does what ``numpy.take`` does, and prefetches each row so that it seldom waits."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path

from llvmlite import ir

from mploader.kernels.compiler import native
from mploader.kernels.compiler.assembly import Function, Word

_NAME, _ARGUMENT_COUNT = "take_rows", 7
_LINE_BYTES = 64
_MOST_AHEAD, _AHEAD_BYTES = 128, 6 << 10  # in rows, and in all
_LONG_ROW_BYTES = 2 << 10  # the processor reads ahead by itself within these
_SCALAR_BYTES, _SCALARS_AT_ONCE = 8, 8


@functools.cache
def take_rows() -> Callable[..., None]:
    """The kernel ``(table, last, step, indices, count, out, size)``. Arrays are given by address.

    It copies ``count`` rows of ``size`` bytes to ``out``, end to end. The table's rows are ``step``
    bytes apart. Indices are int64, and are clipped to ``last``. Neither count nor size may be 0.
    With a table at 0 and a step of 1, the indices are addresses.
    """
    return native.load(_NAME, _ARGUMENT_COUNT, lambda: _Take().text(), Path(__file__))


class _Take(Function):
    def __init__(self) -> None:
        super().__init__(_NAME, _ARGUMENT_COUNT)
        self.table, self.last, self.step = self.arguments[:3]
        self.indices, self.count, self.out, self.size = self.arguments[3:]

    def text(self) -> str:
        size, done = self.size, self.variable(0)
        with self.when(size > _LONG_ROW_BYTES), self.each(0, self.count) as number:
            self.move(self.out + number * size, self._row(number), size)
            done.set(number + 1)
        for width in (1 << power for power in range(_LINE_BYTES.bit_length())):
            if width <= _SCALAR_BYTES:
                with self.when(size.equals(width)):
                    done.set(self._scalars(width))
            with self.when((size > width - 1) & (size.at_most(_LINE_BYTES) < 2 * width)):
                self._rows(width, done)
        return self.finish()

    def _row(self, number: Word) -> Word:
        return self.table + self.indices[number].clipped(self.last) * self.step

    def _scalars(self, size: int) -> Word:
        """Copies scalars in groups, since a load may wait for each store. Returns how many."""
        kind, groups = ir.IntType(8 * size), self.count // _SCALARS_AT_ONCE
        with self.each(0, groups) as group:
            first = group * _SCALARS_AT_ONCE
            ahead = (first + _MOST_AHEAD).at_most(self.count - _SCALARS_AT_ONCE)
            values = []
            for n in range(_SCALARS_AT_ONCE):
                self.prefetch(self.table + self.indices[ahead + n] * self.step)
                values.append(self.builder.load(self._row(first + n).pointer(kind), align=1))
            for n, value in enumerate(values):
                self.builder.store(value, (self.out + (first + n) * size).pointer(kind), align=1)
        return groups * _SCALARS_AT_ONCE

    def _rows(self, width: int, first: Word) -> None:
        """Copies rows in moves of ``width`` bytes. A row's last move may overlap the one before."""
        kind, size = ir.VectorType(ir.IntType(8), width), self.size
        distance = (self.variable(_AHEAD_BYTES) // size + 1).at_most(_MOST_AHEAD)
        with self.each(first, self.count) as number:
            ahead = self._row((number + distance).at_most(self.count - 1))
            source, target = self._row(number), self.out + number * size
            self.prefetch(ahead + size - 1)
            with self.each(0, (size + width - 1) // width) as move:
                self.prefetch(ahead + (offset := (move * width).at_most(size - width)))
                value = self.builder.load((source + offset).pointer(kind), align=1)
                self.builder.store(value, (target + offset).pointer(kind), align=1)
