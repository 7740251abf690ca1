"""Undoes the filter that PNG applies to each row before compressing it."""

from __future__ import annotations

import numpy as np

from mploader.kernels.compiler.jit import kernel

_SUB, _UP, _AVERAGE, _PAETH = 1, 2, 3, 4


@kernel
def unfilter(filtered, step, zeros, out):  # type: ignore[no-untyped-def]
    """Fill ``out`` (rows, n) from ``filtered`` (rows, 1 + n). False if a row's filter is unknown.

    A pixel has ``step`` bytes. ``zeros`` stands for the row above the first.
    """
    width, back = np.uint64(out.shape[1]), np.uint64(step)
    for y in range(len(out)):
        kind, given, row, above = (
            filtered[y, 0],
            filtered[y, 1:],
            out[y],
            out[y - 1] if y else zeros,
        )
        if kind > _PAETH:
            return False
        if kind < _AVERAGE:
            for x in range(width):
                row[x] = given[x] + (above[x] if kind == _UP else np.uint8(0))
            for x in range(back, width if kind == _SUB else back):
                row[x] += row[x - back]
            continue
        for x in range(back):
            row[x] = given[x] + (above[x] >> (kind == _AVERAGE))
        for x in range(back, width):
            left, up, corner = (
                np.int64(row[x - back]),
                np.int64(above[x]),
                np.int64(above[x - back]),
            )
            if kind == _AVERAGE:
                guess = left + up >> 1
            else:  # whichever is nearest to left + up - corner, found without a branch
                threshold, low, high = 3 * corner - left - up, min(left, up), max(left, up)
                guess = corner + ((low - corner) & (high - threshold - 1) >> 63)
                guess += (high - guess) & (threshold - low - 1) >> 63
            row[x] = given[x] + guess
    return True
