"""Turns strings and ids into numbers. A string is ``data[start:stop]`` for a row of ``spans``.

Nothing is bounds-checked. Indices are unsigned where that spares numba its test for negative ones.
"""

# mypy: disable-error-code="no-untyped-def"

import numpy as np

from mploader.kernels.compiler.jit import kernel

u64 = np.uint64
_NO_DIGIT = 16
_DIGITS = np.full(256, _NO_DIGIT, np.uint8)
_DIGITS[[*b"0123456789abcdefABCDEF"]] = [*range(16), *range(10, 16)]


@kernel
def read_hex(data, spans, empty, out):
    """Fill ``out`` (uint64). Returns the first string that is no number of 64 bits, or -1."""
    for i in range(len(spans)):
        start, stop = u64(spans[i, 0]), u64(spans[i, 1])
        if stop - start > u64(2) and data[start] == 48 and data[start + u64(1)] | 32 == 120:  # 0x
            start += u64(2)
        value = seen = u64(0)
        for at in range(start, stop):
            digit = u64(_DIGITS[data[at]])
            value, seen = value << u64(4) | digit, seen | digit
        if seen >= _NO_DIGIT or stop - start > u64(16):
            return i
        out[i] = empty if start == stop else value
    return -1


@kernel
def fnv1a(data, spans, out):
    """Fill ``out`` (uint64) with each string's 64-bit FNV-1a hash."""
    for i in range(len(spans)):
        value = u64(0xCBF29CE484222325)
        for at in range(u64(spans[i, 0]), u64(spans[i, 1])):
            value = (value ^ u64(data[at])) * u64(0x100000001B3)
        out[i] = value


@kernel
def into_buckets(ids, seed, sizes, out):
    """``out[n, i]`` is SplitMix64's output for the state ``ids[n, i] + seed``, modulo ``sizes[i]``.

    All are uint64.
    """
    for n in range(len(ids)):
        for i in range(len(sizes)):
            bits = ids[n, i] + seed + u64(0x9E3779B97F4A7C15)
            bits = (bits ^ bits >> u64(30)) * u64(0xBF58476D1CE4E5B9)
            bits = (bits ^ bits >> u64(27)) * u64(0x94D049BB133111EB)
            out[n, i] = (bits ^ bits >> u64(31)) % sizes[i]
