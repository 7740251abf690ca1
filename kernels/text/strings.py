"""Loops over packed UTF-8. A string is ``data[start:stop]`` for a row of ``spans`` (n, 2).

Nothing is bounds-checked. Indices are unsigned where that spares numba its test for negative ones.
"""

# mypy: disable-error-code="no-untyped-def"

import numpy as np
from numba import types

from mploader.kernels.compiler.jit import kernel

u64 = np.uint64
_memset = types.ExternalFunction("memset", types.intp(types.intp, types.intc, types.intp))


@kernel
def _is_ascii(data, start, stop):
    seen = np.uint8(0)
    for at in range(start, stop):
        seen = np.uint8(seen | data[at])
    return seen < 0x80


@kernel
def measure(data, spans, bounds, out):
    """For each run of strings, fill a row of ``out`` with three numbers.

    They are the characters in the longest, those in all, and how many strings end in a null.
    """
    for row in range(len(bounds) - 1):
        longest = total = nulls = 0
        for i in range(bounds[row], bounds[row + 1]):
            start, stop = u64(spans[i, 0]), u64(spans[i, 1])
            count = spans[i, 1] - spans[i, 0]
            for at in range(start, start if _is_ascii(data, start, stop) else stop):
                count -= (data[at] & 0xC0) == 0x80
            longest, total = max(longest, count), total + count
            nulls += count > 0 and data[spans[i, 1] - 1] == 0
        out[row, 0], out[row, 1], out[row, 2] = longest, total, nulls


@kernel
def widen(data, spans, bounds, widths, out):
    """Write each run of strings as ``widths[run]`` code points each, or skip it if that is 0."""
    _memset(np.intp(out.ctypes.data), 0, out.nbytes)
    place, one = u64(0), u64(1)
    for row in range(len(widths)):
        for i in range(bounds[row], bounds[row + 1] if widths[row] else 0):
            to, start, stop = place, u64(spans[i, 0]), u64(spans[i, 1])
            if stop - start <= u64(widths[row]):  # it may be ASCII, for which this loop is enough
                seen = 0
                for k in range(stop - start):
                    out[place + k] = data[start + k]
                    seen |= data[start + k]
                if seen < 0x80:
                    start = stop
                for k in range(stop - start):
                    out[place + k] = 0
            for at in range(start, stop):
                byte = data[at]
                if byte < 0x80:
                    out[to] = byte
                    to += one
                elif byte >= 0xC0:
                    out[to] = byte & (0x1F if byte < 0xE0 else 0x0F if byte < 0xF0 else 0x07)
                    to += one
                elif to > place:
                    out[to - one] = out[to - one] << 6 | byte & 0x3F
            place += u64(widths[row])
