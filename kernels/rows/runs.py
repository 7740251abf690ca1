"""Copies runs of bytes. It needs no numba, so short jobs on text and ragged rows start quickly."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path

from mploader.kernels.compiler import native
from mploader.kernels.compiler.assembly import Function

_NAME, _ARGUMENT_COUNT = "copy_runs", 7


@functools.cache
def copy_runs() -> Callable[..., None]:
    """The kernel ``(source, starts, target, places, lengths, count, itemsize)``.

    It copies ``lengths[i]`` items from ``source[starts[i]]`` to ``target[places[i]]``. Arrays are
    given by address, and those three hold int64.
    """
    return native.load(_NAME, _ARGUMENT_COUNT, _text, Path(__file__))


def _text() -> str:
    code = Function(_NAME, _ARGUMENT_COUNT)
    source, starts, target, places, lengths, count, itemsize = code.arguments
    with code.each(0, count) as run:
        ends = target + places[run] * itemsize, source + starts[run] * itemsize
        code.move(*ends, lengths[run] * itemsize)
    return code.finish()
