"""Vectors that hold runs of items end to end, as ragged rows and strings are kept."""

from __future__ import annotations

import numpy as np

from mploader.workers.transport import slots

_WORTH_A_KERNEL = 1 << 14  # items


def are_equal(numbers: np.ndarray) -> bool:
    """Whether all the numbers are the same. On a short vector this is far quicker than NumPy."""
    raw = numbers.tobytes()
    return raw[numbers.itemsize :] == raw[: -numbers.itemsize]


def spans(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Join ``arange(start, start + length)`` for each pair, end to end."""
    ends = lengths.cumsum()
    shifts, total = starts - ends + lengths, ends[-1] if len(ends) else 0
    if total and are_equal(shifts):  # each starts where the last one ended
        return np.arange(shifts[0], shifts[0] + total)
    return shifts.repeat(lengths) + np.arange(total)


def copy_runs(
    source: np.ndarray,
    starts: np.ndarray,
    target: np.ndarray,
    places: np.ndarray,
    lengths: np.ndarray,
) -> np.ndarray:
    """Copy ``lengths[i]`` items from ``source[starts[i]]`` to ``target[places[i]]``.

    The runs must lie inside both vectors. Returns ``target``.
    """
    alike = source.dtype == target.dtype and source.dtype.kind not in "OT"
    if len(target) < _WORTH_A_KERNEL or not (alike and source.flags.forc and target.flags.forc):
        target[spans(places, lengths)] = source[spans(starts, lengths)]
        return target
    from mploader.kernels.rows import runs

    starts, places, lengths = (np.ascontiguousarray(a, np.int64) for a in (starts, places, lengths))
    addresses = (array.ctypes.data for array in (source, starts, target, places, lengths))
    runs.copy_runs()(*addresses, len(lengths), source.itemsize)
    return target


def joined_runs(source: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Join ``source[start : start + length]`` for each pair, end to end."""
    ends = lengths.cumsum(dtype=np.int64)
    out = slots.empty((int(ends[-1]) if len(ends) else 0,), source.dtype)
    return copy_runs(source, starts, out, ends - lengths, lengths)


def runs_at(addresses: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The ``sizes[i]`` bytes at each of ``addresses``, end to end. Both are new int64 vectors."""
    from mploader.kernels.rows import runs

    ends = sizes.cumsum()
    out, places = slots.empty((int(ends[-1]),), np.dtype(np.uint8)), ends - sizes
    arrays = (array.ctypes.data for array in (addresses, out, places, sizes))
    runs.copy_runs()(0, *arrays, len(sizes), 1)
    return out
