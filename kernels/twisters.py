"""Writes the states of three Mersenne Twisters from one seed.

Each state is two windows on fixed random bytes, placed by the seed, and combined.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from llvmlite import ir

from mploader.kernels import native
from mploader.kernels.assembly import Function

WORDS = 624
POOL_BYTES = (1 << 16) + 4 * WORDS
_LANES = 16


@functools.cache
def seed_twisters() -> Callable[[int], None]:
    """The kernel. Its one argument is the address of these int64, for one row:

    the seed; two pools of ``POOL_BYTES``; NumPy's words, which its position follows; Python's,
    which follow its position; and torch's, which follow its seed and counters.
    """
    return native.load("seed_twisters", 1, _text, "twisters", releases_gil=False)


def _text() -> str:
    code, half = Function("seed_twisters", 1), ir.IntType(32)
    builder, vector = code.builder, ir.VectorType(half, _LANES)
    seed, first, second, numpy, python, torch = (code.arguments[0][n] for n in range(6))
    a, b, c, d = ((seed >> shift) & 0xFFFF for shift in (0, 16, 32, 48))
    for state, one, other in ((numpy, a, b), (python, c, d), (torch, b, c)):
        with code.each(0, WORDS // _LANES) as index:
            offset = index * (4 * _LANES)
            windows = (start + offset for start in (first + one, second + other))
            words = builder.xor(*(builder.load(at.pointer(vector), align=1) for at in windows))
            builder.store(words, (state + offset).pointer(vector), align=4)
    for position in (numpy + 4 * WORDS, python - 4):
        builder.store(half(0), position.pointer(half))
    (torch - 20)[0] = seed
    return code.finish()
