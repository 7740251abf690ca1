"""Writes the states of three Mersenne Twisters from one seed, as ``blocks.seeding`` describes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from mploader.kernels import objects

_WORDS, _LANES = 624, 16


@functools.cache
def seed_twisters() -> Callable[[Any], Callable[[int], Any]]:
    """What binds the kernel to a tuple. Its argument is the seed.

    The tuple starts with a function to call first if any of them has been drawn from. Then come
    the addresses of the two pools, of torch's seed, and of each one's words and its position.
    """
    return objects.load("seed_twisters", _text, "twisters")


def _text() -> str:
    code, half = objects.Method("seed_twisters"), ir.IntType(32)
    builder, vector = code.builder, ir.VectorType(half, _LANES)
    forget, table = (code.python("PyTuple_GetItem", code.arguments[0], n) for n in range(2))
    table = code.python("PyLong_AsUnsignedLongLong", table)
    seed = code.python("PyLong_AsUnsignedLongLong", code.arguments[1])
    first, second, torch_seed, *places = (table[n] for n in range(9))
    states, positions = places[:3], [place.pointer(half) for place in places[3:]]

    drawn = functools.reduce(builder.or_, map(builder.load, positions))
    with builder.if_then(builder.icmp_signed("!=", drawn, half(0))):
        code.fail_if((result := code.python("PyObject_CallNoArgs", forget)).equals(0))
        code.python("Py_DecRef", result)
    for number, state in enumerate(states):
        one, other = (seed >> 16 * part & 0xFFFF for part in (number, number + 1))
        with code.each(0, _WORDS // _LANES) as index:
            offset = index * (4 * _LANES)
            windows = (start + offset for start in (first + one, second + other))
            words = builder.xor(*(builder.load(at.pointer(vector), align=1) for at in windows))
            builder.store(words, (state + offset).pointer(vector), align=4)
    torch_seed[0] = seed
    code.succeed()
    return code.finish()
