"""Writes the states of three Mersenne Twisters from one seed, as ``blocks.seeding`` describes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from mploader.kernels import objects, stirring
from mploader.kernels.assembly import Word

_WORDS, _LANES = 624, 16
_HALF = ir.IntType(32)
_VECTOR = ir.VectorType(_HALF, _LANES)


@functools.cache
def seed_twisters() -> Callable[[Any], Callable[[Any], Any]]:
    """What binds the kernel to a tuple. Each call, with any argument, uses the next seed.

    The tuple starts with a function to call first if any of them has been drawn from, and where an
    array is. That has the addresses of the next seed, of the noise, of torch's seed, of each one's
    words and of each one's position.
    """
    return objects.load("seed_twisters", _text, "twisters")


def _text() -> str:
    code = objects.Method("seed_twisters")
    builder = code.builder

    def spread(word: Word) -> Word:
        half = builder.insert_element(_VECTOR(None), builder.trunc(word.value, _HALF), _HALF(0))
        return Word(builder, builder.shuffle_vector(half, half, _VECTOR(None)))

    forget, table = (code.python("PyTuple_GetItem", code.arguments[0], n) for n in range(2))
    table = code.python("PyLong_AsUnsignedLongLong", table)
    cursor, noise, torch_seed, *places = (table[n] for n in range(9))
    states, positions = places[:3], [place.pointer(_HALF) for place in places[3:]]
    seed, table[0] = cursor[0], cursor + 8

    drawn = functools.reduce(builder.or_, map(builder.load, positions))
    with builder.if_then(builder.icmp_signed("!=", drawn, _HALF(0))):
        code.fail_if((result := code.python("PyObject_CallNoArgs", forget)).equals(0))
        code.python("Py_DecRef", result)
    low, high = spread(seed), spread(seed >> 32)
    constants = [Word(builder, _VECTOR([number] * _LANES)) for number in stirring.CONSTANTS]
    with code.each(0, _WORDS // _LANES) as index:
        offset = index * (4 * _LANES)
        fixed = Word(builder, builder.load((noise + offset).pointer(_VECTOR), align=4))
        for state, words in zip(states, stirring.states(fixed, low, high, constants), strict=True):
            builder.store(words.value, (state + offset).pointer(_VECTOR), align=4)
    torch_seed[0] = seed
    code.succeed()
    return code.finish()
