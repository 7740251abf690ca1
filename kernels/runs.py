"""Copies runs of bytes. It needs no numba, so short jobs on text and ragged rows start quickly."""

from __future__ import annotations

import functools
from collections.abc import Callable

from llvmlite import ir

from mploader.kernels import native
from mploader.kernels.assembly import Function

_NAME, _ARGUMENT_COUNT = "copy_runs", 7


@functools.cache
def copy_runs() -> Callable[..., None]:
    """The kernel ``(source, starts, target, places, lengths, count, itemsize)``.

    It copies ``lengths[i]`` items from ``source[starts[i]]`` to ``target[places[i]]``. Arrays are
    given by address, and those three hold int64.
    """
    return native.load(_NAME, _ARGUMENT_COUNT, _text, "runs")


def _text() -> str:
    code = Function(_NAME, _ARGUMENT_COUNT)
    source, starts, target, places, lengths, count, itemsize = code.arguments
    with code.each(0, count) as run:
        ends = target + places[run] * itemsize, source + starts[run] * itemsize
        to, at = (end.pointer(ir.IntType(8)) for end in ends)
        size, volatile = (lengths[run] * itemsize).value, ir.IntType(1)(0)
        code.call("llvm.memmove.p0.p0.i64", ir.VoidType(), to, at, size, volatile)
    return code.finish()
