"""Instance masks that are kept as polygons and run lengths until their pixels are needed."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

from mploader.columns import columns
from mploader.columns.columns import Column, LazyColumn, Ragged, Selection
from mploader.imaging.motions import Track
from mploader.workers.transport import slots

POLYGON, RUNS = 0, 1
_STILL = np.eye(3)


class Outlines(LazyColumn):
    """A column whose rows are uint8 masks (objects, height, width), of zeros and ones.

    Each row of ``codes`` is a float64 vector: the height, the width and the number of objects, and
    then the objects' parts in order. A part is its object's number, its kind, its length, and
    that many numbers: a polygon's x and y in turn, or runs that add up to the image's area.

    The column stays in this form between processes, so where its masks are drawn never depends on
    the workers.
    """

    dtype = np.dtype(np.uint8)

    def __init__(self, codes: Ragged) -> None:
        self.codes = codes

    def __len__(self) -> int:
        return len(self.codes)

    def take(self, selection: Selection) -> Outlines:
        return Outlines(self.codes.pick(np.arange(len(self))[selection], self.codes.bounds()))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Outlines:
        values = np.concatenate([part.codes.values for part in parts])
        return cls(Ragged(values, np.concatenate([part.codes.shapes for part in parts])))

    def materialize(self) -> Column:
        return self

    def shapes(self) -> np.ndarray:
        """The shape of each row."""
        return self.codes.values[self.codes.bounds()[:-1, None] + (2, 0, 1)].astype(np.int64)

    def rows(self) -> list[np.ndarray]:
        shapes = self.shapes()
        return self.drawn(Track.start(shapes[:, 1:]), np.ones(shapes[:, 0].sum(), bool)).rows()

    def each(self) -> Iterator[np.ndarray]:
        return (self.take(slice(row, row + 1)).rows()[0] for row in range(len(self)))

    def outlined(self) -> np.ndarray:
        """Whether each object of each row has any part."""
        found = []
        for code in self.codes.rows():
            found.append(has_part := np.zeros(int(code[2]), bool))
            at = 3
            while at < len(code):
                has_part[int(code[at])], at = True, at + 3 + int(code[at + 2])
        return np.concatenate(found)

    def extents(self, track: Track, wanted: np.ndarray) -> np.ndarray:
        """The left, top, right and bottom of each object's pixels once it has moved.

        An object that has none, or is not ``wanted``, has a right edge of 0.
        """
        extents = np.tile(np.array([1 << 40, 1 << 40, 0, 0]), (len(wanted), 1))
        nowhere = [np.empty((0, *size), np.uint8) for size in track.sizes.tolist()]
        self._draw(track, np.where(wanted, np.arange(len(wanted)), -1), extents, nowhere)
        return extents

    def drawn(self, track: Track, wanted: np.ndarray) -> Ragged:
        """The masks of the objects that are ``wanted``, once they have moved."""
        counts, before = self.shapes()[:, 0], columns.bounds_of(wanted)
        firsts = before[columns.bounds_of(counts)]
        shapes = np.column_stack([np.diff(firsts), track.sizes])
        masks = Ragged(slots.empty((int(shapes.prod(axis=1).sum()),), np.uint8), shapes)
        places = np.where(wanted, before[:-1] - firsts[:-1].repeat(counts), -1)
        self._draw(track, places, np.empty((0, 4), np.int64), masks.rows())
        return masks

    def _draw(
        self, track: Track, places: np.ndarray, extents: np.ndarray, outs: list[np.ndarray]
    ) -> None:
        from mploader.kernels.image.outlines import draw

        shapes, (forward, back, edges) = self.shapes(), track.composed()
        scratch = (
            np.empty((track.sizes[:, 0].max(), 2), np.int64),
            np.empty(shapes[:, 1:].prod(axis=1).max(), np.uint8),
            np.empty(track.sizes.prod(axis=1).max(), np.uint8),
        )
        # Where whole pixels move, so do those of the polygons, since COCO's rule is not symmetric.
        is_whole = (np.abs(forward - np.rint(forward)) < 1e-9).all(axis=(1, 2))
        is_whole &= np.abs(forward[:, :, :2]).sum(axis=(1, 2)) < 2.5
        moves = (is_whole & (forward != _STILL).any(axis=(1, 2))).tolist()
        each = np.split(places, shapes[:-1, 0].cumsum())
        codes = Ragged(np.require(self.codes.values, requirements="W"), self.codes.shapes).rows()
        for *row, own, out in zip(codes, forward, back, edges, moves, each, outs, strict=True):
            if (own >= 0).any():
                draw(*row, _STILL, own, *scratch, extents, out)


@functools.cache
def preload() -> None:
    """Load the kernel."""
    Outlines(Ragged.of_array(np.array([[1.0, 1, 1]]))).rows()
