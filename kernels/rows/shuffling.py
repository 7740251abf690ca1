"""``feistel`` as a kernel, which takes a third of NumPy's time."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path

from mploader.kernels.compiler import native
from mploader.kernels.compiler.assembly import Function
from mploader.kernels.rows import feistel

_NAME, _ARGUMENT_COUNT = "shuffle", 4


@functools.cache
def shuffle() -> Callable[..., None]:
    """The kernel ``(indices, count, length, table)``, which turns each index into its row.

    Both arrays are given by address and hold int64. ``table`` has the bits, and then the addresses
    of ``wrapped``, of each round's masks and of each round's shifts.
    """
    return native.load(_NAME, _ARGUMENT_COUNT, _text, Path(__file__))


def _text() -> str:
    code = Function(_NAME, _ARGUMENT_COUNT)
    indices, count, length, table = code.arguments
    bits, wrapped, *rounds = (table[n] for n in range(2 + 2 * feistel.ROUNDS))
    masks, shifts = rounds[: feistel.ROUNDS], rounds[feistel.ROUNDS :]
    with code.each(0, count) as at, code.loop() as only_while:
        indices[at] = row = feistel.scrambled(indices[at], bits, wrapped, masks, shifts)
        only_while(row > length - 1)
    return code.finish()
