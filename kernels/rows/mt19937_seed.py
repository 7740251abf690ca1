"""Writes three Mersenne GeneratorSet' states from one seed, as ``randomness.seeding`` describes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path

from llvmlite import ir

from mploader.kernels.compiler import native
from mploader.kernels.compiler.assembly import Function, Word
from mploader.kernels.rows import mt19937_arithmetic

_NAME = "seed_states"
_WORDS, _LANES = 624, 16
_HALF = ir.IntType(32)
_VECTOR = ir.VectorType(_HALF, _LANES)


@functools.cache
def seed_states() -> Callable[..., None]:
    """The kernel ``(table)``. Each call writes the three states that follow from the next seed.

    ``table`` is the address of six more: those of the next seed, which the kernel moves on, of the
    noise, of the place where torch keeps its seed, and of each generator's words.
    """
    return native.load(_NAME, 1, _text, Path(__file__), keep_gil=True)


def _text() -> str:
    code = Function(_NAME, 1)
    builder = code.builder

    def spread(word: Word) -> Word:
        half = builder.insert_element(_VECTOR(None), builder.trunc(word.value, _HALF), _HALF(0))
        return Word(builder, builder.shuffle_vector(half, half, _VECTOR(None)))

    (table,) = code.arguments
    cursor, noise, torch_seed, *states = (table[n] for n in range(6))
    seed, table[0] = cursor[0], cursor + 8
    low, high = spread(seed), spread(seed >> 32)
    constants = [
        Word(builder, _VECTOR([number] * _LANES)) for number in mt19937_arithmetic.CONSTANTS
    ]
    with code.each(0, _WORDS // _LANES) as index:
        offset = index * (4 * _LANES)
        fixed = Word(builder, builder.load((noise + offset).pointer(_VECTOR), align=4))
        for state, words in zip(
            states, mt19937_arithmetic.states(fixed, low, high, constants), strict=True
        ):
            builder.store(words.value, (state + offset).pointer(_VECTOR), align=4)
    torch_seed[0] = seed
    return code.finish()
