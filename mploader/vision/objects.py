"""Decides which of an image's objects are left after its geometry, and drops the others."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mploader.columns.columns import Column, Ragged
from mploader.imaging.motions import Track
from mploader.imaging.outlines import Outlines
from mploader.vision import coordinates
from mploader.vision.coordinates import per_row
from mploader.vision.stacks import Stacks


class Rules(NamedTuple):
    """The arguments of ``Joint`` that have these names."""

    min_size: float
    min_visibility: float
    fit_boxes: bool


class Objects:
    """The columns of a block that have an entry for each object, by their numbers.

    The first that is added says how many objects each row has.
    """

    def __init__(self) -> None:
        self.counts: list[int] = []
        self.boxes: dict[int, list[np.ndarray]] = {}
        self.masks: dict[int, Outlines | Stacks] = {}
        self.entries: dict[int, list[np.ndarray]] = {}
        self._counted = ""
        self._has_mask = self._has_lost_points = np.zeros(0, bool)

    def _count(self, name: str, shapes: list[tuple[int, ...]]) -> None:
        if not self.counts:
            self.counts, self._counted = [shape[0] for shape in shapes], name
        for shape, count in zip(shapes, self.counts, strict=True):
            if shape[:1] != (count,):
                raise ValueError(
                    f"a column of {name} needs an entry for each of the {count} {self._counted}, "
                    f"but it has the shape {shape}"
                )

    def add_boxes(self, number: int, tables: list[np.ndarray]) -> None:
        self._count("boxes", [table.shape for table in tables])
        self.boxes[number] = tables

    def add_masks(self, number: int, masks: Outlines | Stacks) -> None:
        """Call it before the masks move. The first such column decides what is left."""
        self._count("masks", list(map(tuple, masks.shapes().tolist())))
        if not self.masks:
            self._has_mask = masks.outlined()
        self.masks[number] = masks

    def add_keypoints(self, number: int, points: list[np.ndarray], lost: list[np.ndarray]) -> None:
        self._count("keypoints", [table.shape for table in points])
        self.entries[number], self._has_lost_points = points, np.concatenate(lost)

    def add_labels(self, number: int, labels: list[np.ndarray]) -> None:
        if self.counts:  # beside a mask of classes, they are the whole image's
            self._count("labels", list(map(np.shape, labels)))
            self.entries[number] = labels

    def kept(self, track: Track, rules: Rules, box_format: str) -> dict[int, Column]:
        """Return each column with the objects that are left, as they are now."""
        left, corners = self._left(track, rules)
        tables = [table for each in self.boxes.values() for table in each]
        has_labels = len(self.boxes) + len(self.masks) + len(self.entries) > 1
        # An object is dropped only with its label. Otherwise it stays, empty, to keep the order.
        stays = [not has_labels and table.shape[1] == 4 for table in tables] or not has_labels
        wanted = left | np.broadcast_to(stays, len(self.counts)).repeat(self.counts)
        each = per_row(wanted, self.counts)
        boxes = coordinates.in_format(corners, box_format)
        boxes[~left] = 0
        moved = list(map(coordinates.with_boxes, tables, per_row(boxes, self.counts)))
        found: dict[int, Column] = {
            n: masks.drawn(track, wanted) for n, masks in self.masks.items()
        }
        for number, rows in (dict.fromkeys(self.boxes, moved) | self.entries).items():
            if not wanted.all():
                rows = [row[own] for row, own in zip(rows, each, strict=True)]
            found[number] = Ragged.of(rows) or rows
        return found

    def _left(self, track: Track, rules: Rules) -> tuple[np.ndarray, np.ndarray]:
        """Return whether anything is left of each object, and the corners of any boxes."""
        masks = next(iter(self.masks.values()), None)
        if not self.boxes:
            left = ~self._has_lost_points
            if masks is not None:
                left = (masks.extents(track, self._has_mask)[:, 2] > 0) | ~self._has_mask
            return left, np.zeros((len(left), 4))
        corners, left, shares, loose = track.moved_boxes()
        left &= shares >= rules.min_visibility - 1e-9
        if masks is not None and rules.fit_boxes:
            extents = masks.extents(track, left)
            fitted = np.hstack(
                [np.maximum(corners, extents)[:, :2], np.minimum(corners, extents)[:, 2:]]
            )
            left &= (extents[:, 2] > 0) | ~self._has_mask
            corners = np.where((loose & self._has_mask)[:, None], fitted, corners)
        left &= (corners[:, 2:] - corners[:, :2] >= rules.min_size * (1 - 1e-9)).all(axis=1)
        return left, corners
