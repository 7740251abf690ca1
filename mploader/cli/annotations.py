"""Finds a row's boxes, keypoints and instance masks, by what a pipeline knows or else by name."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from mploader.transforms.forms import Form, Role

Row = Mapping[str, np.ndarray]
KnownForms = Mapping[str, Form]


def _numbers(row: Row, forms: KnownForms, role: Role, word: str) -> Iterator[str]:
    for name, value in row.items():
        is_known = forms.get(name, Form()).role is role
        if (is_known or word in name.lower()) and value.dtype.kind in "biuf":
            yield name


def boxes_of(row: Row, forms: KnownForms | None = None) -> np.ndarray | None:
    """Return the row's boxes, each as x, y, width, height and anything else."""
    for name in _numbers(row, forms := forms or {}, Role.BOXES, "box"):
        if (boxes := row[name]).ndim > 1 and boxes.shape[-1] >= 4:
            box_format, boxes = forms.get(name, Form()).box_format, boxes.astype(float)
            if box_format == "xyxy":
                boxes[..., 2:4] -= boxes[..., :2]
            elif box_format == "cxcywh":
                boxes[..., :2] -= boxes[..., 2:4] / 2
            return boxes
    return None


def keypoints_of(row: Row, forms: KnownForms) -> dict[str, np.ndarray]:
    """Return each column of keypoints as an array (objects, points, 2 or 3)."""
    found = {}
    for name in _numbers(row, forms, Role.POINTS, "keypoints"):
        points = row[name]
        if points.ndim in (2, 3) and points.shape[-1] in (2, 3):
            found[name] = points if points.ndim == 3 else points[:, None]
        elif points.ndim == 2 and points.shape[1] % 3 == 0 and name != "segmentation":
            found[name] = points.reshape(len(points), points.shape[1] // 3, 3)
    return found


def instance_masks(row: Row, forms: KnownForms) -> set[str]:
    """Return the names of the columns that have a mask of zeros and ones for each object."""
    return {
        name
        for name in _numbers(row, forms, Role.MASK, "masks")
        if (masks := row[name]).ndim == 3 and masks.shape[2] > 4
        if not masks.size or masks.max() <= 1 or (masks[masks != 0] == 255).all()
    }
