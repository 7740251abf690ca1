"""Reads and writes the tables of boxes and keypoints that follow an image."""

from __future__ import annotations

import numpy as np

from mploader.columns import columns
from mploader.columns.columns import Column
from mploader.imaging.motions import Track

BOX_FORMATS = {
    "xywh": "(x, y, width, height)",
    "xyxy": "(left, top, right, bottom)",
    "cxcywh": "(centre x, centre y, width, height)",
}


def box_tables(column: Column) -> list[np.ndarray]:
    """Return each image's boxes as a checked array (boxes, 4 or more)."""
    tables = [np.asarray(boxes) for boxes in columns.rows(column)]
    for row, boxes in enumerate(tables):
        if boxes.ndim == 2 and boxes.shape[1] >= 4 and boxes.dtype.kind in "iuf":
            continue
        if boxes.size:
            raise ValueError(
                "boxes must be numbers of shape (boxes, 4 or more), "
                f"but they are {boxes.dtype} of shape {boxes.shape}"
            )
        tables[row] = np.empty((0, 4), np.float32)
    return tables


def corners_of(tables: list[np.ndarray], box_format: str) -> list[np.ndarray]:
    """Return each table's boxes as float64 rows of (left, top, right, bottom)."""
    boxes = np.concatenate([table[:, :4] for table in tables], dtype=np.float64)
    first, second = boxes[:, :2], boxes[:, 2:]
    sides = second - first if box_format == "xyxy" else second
    for bad in boxes[~(np.isfinite(boxes).all(axis=1) & (sides >= 0).all(axis=1))]:
        raise ValueError(
            f"a box must be a finite {BOX_FORMATS[box_format]}, with no side below 0, but one is "
            f"{bad.tolist()}"
        )
    if box_format == "cxcywh":
        first -= second / 2
    if box_format != "xyxy":
        second += first
    return per_row(boxes, [len(table) for table in tables])


def in_format(corners: np.ndarray, box_format: str) -> np.ndarray:
    if box_format == "xyxy":
        return corners.copy()
    sides = corners[:, 2:] - corners[:, :2]
    return np.hstack([corners[:, :2] + sides / 2 * (box_format == "cxcywh"), sides])


def per_row(values: np.ndarray, counts: list[int]) -> list[np.ndarray]:
    """Divide the objects of a block among its rows."""
    stop = 0
    return [values[stop : (stop := stop + count)] for count in counts]


def with_boxes(table: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Return a float copy of ``table`` whose rows begin with ``boxes``."""
    if table.dtype.kind != "f" and (table[:, 4:].astype("f4") != table[:, 4:]).any():
        raise ValueError(
            "boxes become float32, which would round the integers after their first four "
            "numbers. Give those as a column of their own, named with the labels."
        )
    table = _floats(table)
    table[:, :4] = boxes
    return table


def _floats(table: np.ndarray) -> np.ndarray:
    return table.astype(table.dtype if table.dtype.kind == "f" else np.float32, order="C")


def moved_keypoints(
    column: Column, track: Track, pairs: np.ndarray
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return each row's keypoints as they are now, and which of its objects have lost them all.

    In a mirrored image, the points in each of ``pairs`` change places.
    """
    tables = []
    lost: list[np.ndarray] = []
    rows = zip(columns.rows(column), track.mirrored().tolist(), strict=True)
    for row, (given, is_mirrored) in enumerate(rows):
        table: np.ndarray = np.asarray(given)
        if not table.size:
            tables.append(_floats(table.reshape(table.shape or (0,))))
            lost.append(np.zeros(len(table), bool))
            continue
        grouped = _grouped(table).shape
        tables.append(table := _floats(table))
        points: np.ndarray = table.reshape(grouped)
        each: np.ndarray = points.reshape(-1, points.shape[2])
        labelled = (each[:, 2:] > 0).all(axis=1) & np.isfinite(each[:, :2]).all(axis=1)
        seen = np.zeros(len(each), bool)
        each[labelled, :2], seen[labelled] = track.moved_points(row, each[labelled, :2])
        if each.shape[1] > 2:
            each[labelled & ~seen] = 0  # as COCO marks a point that is not in the image
        had, has = (flags.reshape(len(table), -1).any(axis=1) for flags in (labelled, seen))
        lost.append(np.asarray(had & ~has))
        if len(pairs) and pairs.max() >= points.shape[1]:
            raise ValueError(
                f"flip_pairs names point {pairs.max()}, but there are {points.shape[1]} keypoints"
            )
        if is_mirrored:
            points[:, pairs] = points[:, pairs[:, ::-1]]
    return tables, lost


def _grouped(table: np.ndarray) -> np.ndarray:
    """Show keypoints as (groups, points, 2 or 3)."""
    if table.dtype.kind in "iuf":
        if table.ndim in (2, 3) and table.shape[-1] in (2, 3):
            return table if table.ndim == 3 else table[None]
        if table.ndim == 2 and table.shape[1] % 3 == 0:
            return table.reshape(len(table), -1, 3)
    raise ValueError(
        "keypoints must be numbers of shape (objects, points, 2 or 3), (points, 2 or 3) or COCO's "
        f"(objects, 3 * points), but they are {table.dtype} of shape {table.shape}"
    )
