"""Where a transform takes the points of an image, and where a series of them has taken them.

Coordinates are continuous: pixel (0, 0) covers the square from (0, 0) to (1, 1).
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from mploader.columns.columns import Column, LazyColumn, Selection

_ROUNDING = 1e-6  # in pixels
_TO_MIDDLES = np.array([[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]])
_FROM_MIDDLES = np.linalg.inv(_TO_MIDDLES)


class Cut(enum.IntEnum):
    """What a step does to the boxes that reach outside its result."""

    NONE = 0
    CLIP = 1
    BY_CENTRE = 2  # it also drops those whose centres are outside


class Motion(NamedTuple):
    """For each image, the matrix (3, 3) that moves (x, y, 1), and its new height and width."""

    matrices: np.ndarray
    sizes: np.ndarray
    cut: Cut | np.ndarray = Cut.NONE

    @classmethod
    def scaling(
        cls, scale: ArrayLike, offset: ArrayLike, sizes: np.ndarray, cut: Cut = Cut.NONE
    ) -> Motion:
        """A scale and then an offset. Both are (y, x), for each image or for all."""
        matrices = np.zeros((len(sizes), 3, 3))
        matrices[:, (1, 0), (1, 0)], matrices[:, (1, 0), 2], matrices[:, 2, 2] = scale, offset, 1
        return cls(matrices, sizes, cut)

    @classmethod
    def warping(cls, inverses: np.ndarray, sizes: np.ndarray) -> Motion:
        """From OpenCV's matrices, of 2 or 3 rows, which take a result's pixel to its source's."""
        square = np.tile(np.eye(3), (len(sizes), 1, 1))
        square[:, : inverses.shape[1]] = inverses
        matrices = _TO_MIDDLES @ np.linalg.inv(square) @ _FROM_MIDDLES
        return cls(matrices / matrices[:, 2:, 2:], sizes, Cut.CLIP)


class MovedBoxes(NamedTuple):
    corners: np.ndarray  # (boxes, 4): left, top, right and bottom
    seen: np.ndarray  # whether any of it is left
    shares: np.ndarray  # of its area that no cut has taken
    loose: np.ndarray  # it was cut or turned, so it may be larger than its object


def _projected(matrices: np.ndarray, xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
    """Move points (n, k) by matrices (n, 3, 3), and return their x and y as (2, n, k)."""
    terms = matrices.transpose(2, 1, 0)[..., None]
    moved = terms[0] * xs + terms[1] * ys + terms[2]
    return moved[:2] / moved[2]


class Track(LazyColumn):
    """A column of the motions that each row has been through, and of the boxes that it began with.

    The arrays are (rows, steps, ...). The first step is the image as it came, and moves nothing.
    """

    dtype = np.dtype(object)

    def __init__(
        self, matrices: np.ndarray, frames: np.ndarray, cuts: np.ndarray, boxes: list[np.ndarray]
    ) -> None:
        self.matrices, self.frames, self.cuts, self.boxes = matrices, frames, cuts, boxes

    @classmethod
    def start(
        cls, sizes: np.ndarray, boxes: list[np.ndarray] | None = None, cut: Cut = Cut.NONE
    ) -> Track:
        """Begin with images of these ``sizes``, and with the corners of each one's ``boxes``."""
        count = len(sizes)
        still, cuts = np.tile(np.eye(3), (count, 1, 1, 1)), np.full((count, 1), cut)
        return cls(still, sizes[:, None], cuts, boxes or [np.empty((0, 4))] * count)

    def __len__(self) -> int:
        return len(self.matrices)

    @property
    def sizes(self) -> np.ndarray:
        """The height and width of each image now."""
        return self.frames[:, -1]

    def then(self, motion: Motion) -> Track:
        added = motion.matrices, motion.sizes, np.full(len(self), motion.cut)
        pairs = zip((self.matrices, self.frames, self.cuts), added, strict=True)
        matrices, frames, cuts = (np.concatenate([old, new[:, None]], 1) for old, new in pairs)
        return Track(matrices, frames, cuts, self.boxes)

    def take(self, selection: Selection) -> Track:
        boxes = [self.boxes[row] for row in np.arange(len(self))[selection].tolist()]
        return Track(self.matrices[selection], self.frames[selection], self.cuts[selection], boxes)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Track:
        steps, even = max(part.cuts.shape[1] for part in parts), list[Track](parts)
        for number, part in enumerate(parts):
            for _ in range(steps - part.cuts.shape[1]):
                even[number] = even[number].then(Motion.scaling(1, 0, part.sizes))
        return cls(
            np.concatenate([part.matrices for part in even]),
            np.concatenate([part.frames for part in even]),
            np.concatenate([part.cuts for part in even]),
            [boxes for part in even for boxes in part.boxes],
        )

    def materialize(self) -> Column:
        return self

    def moved_boxes(self) -> MovedBoxes:
        """Where all the rows' boxes are now. A turned box becomes the upright one round it."""
        rows = np.arange(len(self)).repeat([len(boxes) for boxes in self.boxes])
        corners = np.concatenate(self.boxes)
        seen, shares, loose = (
            np.ones(len(rows), bool),
            np.ones(len(rows)),
            np.zeros(len(rows), bool),
        )
        for step in range(self.cuts.shape[1]):
            matrices, cuts = self.matrices[rows, step], self.cuts[rows, step]
            if step:
                points = _projected(matrices, corners[:, (0, 2, 2, 0)], corners[:, (1, 1, 3, 3)])
                corners = np.concatenate([points.min(axis=2), points.max(axis=2)]).T
            if not cuts.any():
                continue
            limits = self.frames[rows, step][:, (1, 0, 1, 0)]
            inside = np.where(cuts[:, None], corners.clip(0, limits), corners)
            before, after = corners[:, 2:] - corners[:, :2], inside[:, 2:] - inside[:, :2]
            centres = corners[:, :2] + before / 2
            seen &= (after > 0).all(axis=1) | (cuts == Cut.NONE)
            seen &= ((centres > 0) & (centres < limits[:, :2])).all(axis=1) | (
                cuts != Cut.BY_CENTRE
            )
            shares *= np.divide(after, before, np.ones_like(after), where=before > 0).prod(axis=1)
            if step:
                slant = np.abs(matrices[:, :2, 0] * matrices[:, :2, 1]).sum(axis=1)
                slant += np.abs(matrices[:, 2, :2]).sum(axis=1)
                loose |= (slant > 1e-9) | (before - after > _ROUNDING).any(axis=1)
            corners = inside
        return MovedBoxes(corners, seen, shares, loose)

    def moved_points(self, row: int, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where one row's points (n, 2) are now, and whether each has stayed in the image."""
        places, seen = points.T[:, None], np.ones(len(points), bool)
        for matrix, size in zip(self.matrices[row], self.frames[row], strict=True):
            places = _projected(matrix[None], *places)
            within = (places[:, 0] >= -_ROUNDING) & (places[:, 0] <= size[::-1, None] + _ROUNDING)
            seen &= within.all(axis=0)
        return places[:, 0].T, seen

    def mirrored(self) -> np.ndarray:
        """Whether each image has become its mirror image."""
        return np.linalg.det(self.matrices).prod(axis=1) < 0

    def composed(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each row's whole motion, its inverse, and the edges of what is left of the image.

        The last is (rows, edges, 3). A point of the result has been inside every step's image if
        ``edges @ (x, y, 1)`` is nowhere negative.
        """
        forward = back = np.eye(3)
        inverses, edges = np.linalg.inv(self.matrices), []
        for step in reversed(range(self.cuts.shape[1])):
            near = np.broadcast_to(back, (len(self), 3, 3))
            edges += [near[:, :2], self.frames[:, step, ::-1, None] * near[:, 2:] - near[:, :2]]
            forward, back = forward @ self.matrices[:, step], inverses[:, step] @ back
        return forward, back, np.concatenate(edges, axis=1)
