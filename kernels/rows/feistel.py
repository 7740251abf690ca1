"""The arithmetic of a large shuffle. It runs on arrays, and on the words of a kernel."""

from __future__ import annotations

from typing import Any

ROUNDS = 4


def scrambled(index: Any, bits: Any, wrapped: Any, masks: Any, shifts: Any) -> Any:
    """Maps an index to its row by a Feistel network, which is one to one.

    The index is split at ``bits``, and each part is changed in turn by a function of the other.

    Each round has a table of ``masks`` for the low part, and one of ``shifts`` for the high part.
    ``wrapped`` brings a shifted part back into its range.
    """
    high = index >> bits
    low = index - (high << bits)
    for number in range(ROUNDS):
        low ^= masks[number][high]
        high = wrapped[high + shifts[number][low]]
    return high << bits | low
