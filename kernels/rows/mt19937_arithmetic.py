"""The arithmetic that turns a seed into Mersenne Twister states, on arrays or in a kernel."""

from __future__ import annotations

from typing import Any

CONSTANTS = 1, 16, 0x7FEB352D


def states(noise: Any, low: Any, high: Any, constants: Any) -> list[Any]:
    """Words for each of three generators, from fixed ``noise`` and the halves of a random seed.

    All are uint32. Each step is one to one, so a state is as random as the noise.
    """
    one, half, odd = constants
    words, found = noise ^ low, []
    for factor in (high | one, odd, low | one, high | one):
        words = words * factor
        words ^= words >> half
        found.append(words)
    return found[1:]
