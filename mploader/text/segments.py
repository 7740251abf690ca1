"""Describes the documents of a packed batch as attention kernels take them."""

from __future__ import annotations

import numpy as np

from mploader.columns import casts, columns
from mploader.columns.columns import Column, Ragged
from mploader.randomness.draws import Draws
from mploader.transforms.base import Transform


class CumulativeLengths(Transform):
    """Gives ``position_ids`` back, with the ``cu_seqlens`` and ``max_seqlen`` that they imply.

    Map it after ``pack`` and ``batch``. ``cu_seqlens`` has the start of each segment among all the
    batch's tokens, and then their number, as int32. ``max_seqlen`` is the longest segment's length.
    Padding counts as a segment.

    Raises:
        ValueError: When it runs, if the positions do not start at 0.

    Example:
        >>> _, cu_seqlens, max_seqlen = text.CumulativeLengths()([[0, 1, 2, 0], [0, 1, 0, 1]])
        >>> cu_seqlens.tolist(), int(max_seqlen)
        ([0, 3, 4, 6, 8], 3)
    """

    outputs = 3

    def apply(self, draws: Draws, values: list[Column]) -> list[Column]:
        column = columns.materialize(values[0])
        positions, shapes = casts.flat("position_ids", column)
        bounds = columns.bounds_of(shapes.prod(axis=1))
        if not np.diff(bounds).all() or positions[bounds[:-1]].any():
            raise ValueError("CumulativeLengths takes position_ids, which start at 0")
        starts = np.flatnonzero(positions == 0)
        firsts = starts.searchsorted(bounds)
        counts = np.diff(firsts)
        inside = np.insert(starts - bounds[:-1].repeat(counts), firsts[1:], np.diff(bounds))
        longest = np.maximum.reduceat(np.diff(starts, append=len(positions)), firsts[:-1])
        cumulative = Ragged(inside.astype(np.int32), counts[:, None] + 1)
        return [column, cumulative, longest.astype(np.int32)]
