"""Draws rows as a grid of pictures, with their boxes, masks, keypoints and labels."""

from __future__ import annotations

import colorsys
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mploader.cli.annotations import KnownForms, Row, boxes_of, instance_masks, keypoints_of
from mploader.cli.media_pictures import (
    SOUND_HEIGHT,
    SOUND_WIDTH,
    is_sound_file,
    is_video_file,
    shown_frames,
    sound_picture,
)
from mploader.extras import require
from mploader.imaging.image_files import EncodedImage
from mploader.transforms.forms import Form

LABEL_COLUMNS = ("label", "fine_label", "labels", "category_id", "class", "target", "cls")
_TEXT_COLUMNS = ("captions", "caption", "txt", "text", "transcript", "sentence")
_FLAT_IMAGE_WORDS = ("image", "img", "mask", "target", "seg.", "depth")
_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"BM", b"GIF8", b"II*", b"MM\0*", b"RIFF", b"P5", b"P6")
_CHANNELS = (1, 3, 4)
_CELL, _SMALL_CELL, _CAPTION, _GAP = 224, 128, 16, 6
_TINT = 140  # the opacity of a mask, out of 255
_BACKGROUND, _INK = (32, 32, 36), (235, 235, 235)


def is_encoded(value: np.ndarray) -> bool:
    is_bytes = value.dtype == np.uint8 and value.ndim == 1
    if is_sound_file(value) or is_video_file(value):  # which may begin as WebP does
        return False
    return is_bytes and value[:12].tobytes().startswith(_SIGNATURES) and len(value) > 24


def _pixels(name: str, value: np.ndarray) -> np.ndarray | None:
    """(height, width, channels), if the value is a picture."""
    if is_encoded(value):
        return EncodedImage(np.ascontiguousarray(value)).pixels()
    if value.dtype.kind not in "biuf" or not value.size or "box" in name.lower():
        return None
    if value.ndim == 2 and any(word in name.lower() for word in _FLAT_IMAGE_WORDS):
        return value[..., None]
    if value.ndim < 3:
        return None
    value = value.reshape(-1, *value.shape[-3:])[0]
    if value.shape[2] in _CHANNELS:
        return value[..., :3]
    return value[:3].transpose(1, 2, 0) if len(value) in _CHANNELS else None


def _colour(number: int) -> tuple[int, ...]:
    """Neighbouring numbers get hues that are far apart."""
    return tuple(round(255 * v) for v in colorsys.hsv_to_rgb(number * 0.618034 % 1, 0.75, 1))


def _as_bytes(images: list[np.ndarray], is_mask: bool) -> list[np.ndarray]:
    """A column's pictures in 0 to 255, all by one rule, so that they can be compared."""
    if is_mask and all(image.shape[2] == 1 and image.dtype.kind != "f" for image in images):
        palette = np.array([(0, 0, 0), *map(_colour, range(254)), (255, 255, 255)], np.uint8)
        return [palette[image[..., 0].astype(np.uint8)] for image in images]
    if all(image.dtype == np.uint8 for image in images):
        return images
    images = [np.nan_to_num(image.astype(np.float32), posinf=0, neginf=0) for image in images]
    images = [np.broadcast_to(image, (*image.shape[:2], 3)) for image in images]
    low = np.min([image.min(axis=(0, 1)) for image in images], axis=0)
    high = np.max([image.max(axis=(0, 1)) for image in images], axis=0)
    if low.min() >= 0 and high.max() <= 255:
        low, high = 0, 1 if high.max() <= 1 else 255
    # Otherwise stretching each channel undoes a normalisation, near enough.
    scale = 255 / np.maximum(high - low, 1e-12)
    return [np.rint((image - low) * scale).astype(np.uint8) for image in images]


class _Cell:
    """A picture scaled to fit a square, on which things are placed in its own pixels."""

    def __init__(self, pixels: np.ndarray, longer_side: int, side: int) -> None:
        pillow = require("PIL.Image", "vision")
        height, width = pixels.shape[:2]
        self.scale, shrink = side / longer_side, side / max(height, width)
        size = max(round(width * shrink), 1), max(round(height * shrink), 1)
        how = pillow.Resampling.NEAREST if self.scale > 1 else pillow.Resampling.BILINEAR
        rgb = np.ascontiguousarray(np.broadcast_to(pixels, (height, width, 3)))
        self.image = pillow.fromarray(rgb).resize(size, how)
        self._pen = require("PIL.ImageDraw", "vision").Draw(self.image)

    def _placed(self, numbers: np.ndarray) -> list[Any]:
        return (np.nan_to_num(numbers.astype(float)) * self.scale).clip(-1e4, 1e4).tolist()

    def draw_boxes(
        self, boxes: np.ndarray, labels: Sequence[int], names: Mapping[int, str]
    ) -> None:
        for number, (x, y, width, height) in enumerate(self._placed(boxes[:, :4])):
            if width <= 0 or height <= 0:  # padding
                continue
            colour = _colour(labels[number] if labels else number)
            self._pen.rectangle((x, y, x + width, y + height), outline=colour, width=2)
            if labels and width > 30:
                text, corner = names.get(labels[number], str(labels[number])), (x + 2, max(y, 0))
                self._pen.rectangle(self._pen.textbbox(corner, text[:20]), colour)
                self._pen.text(corner, text[:20], (0, 0, 0))

    def draw_points(self, keypoints: np.ndarray) -> None:
        for number, points in enumerate(keypoints):
            for x, y, *seen in self._placed(points):
                if seen[0] > 0 if seen else x or y:  # zeros are padding
                    self._pen.ellipse((x - 3, y - 3, x + 3, y + 3), _colour(number), (0, 0, 0))

    def draw_masks(self, masks: np.ndarray, labels: Sequence[int]) -> None:
        """Tint each object in the colour of its box."""
        pillow = require("PIL.Image", "vision")
        size = [max(round(side * self.scale), 1) for side in masks.shape[:0:-1]]
        for number, mask in enumerate(masks if masks.size else ()):
            opacity = pillow.fromarray((mask != 0) * np.uint8(_TINT))
            opacity = opacity.resize(size, pillow.Resampling.BOX).crop((0, 0, *self.image.size))
            self.image.paste(_colour(labels[number] if labels else number), mask=opacity)


def _labels(row: Row) -> np.ndarray:
    found = (row[name] for name in LABEL_COLUMNS if name in row)
    short = (v for v in found if v.ndim < 2 or v.shape[1:] == (1,))
    return next((v for v in short if not is_encoded(v)), np.zeros(0, int)).ravel()


def _caption(row: Row, names: Mapping[int, str], has_boxes: bool) -> str:
    labels = _labels(row)
    if has_boxes or not labels.size:
        texts = (row[name].ravel() for name in _TEXT_COLUMNS if name in row)
        return next((str(text[0]) for text in texts if text.size), "")
    if labels.dtype.kind == "f" and labels.size > 1:  # one-hot, or mixed
        likeliest = [n for n in np.argsort(-labels)[:2].tolist() if labels[n] > 0]
        return ", ".join(f"{names.get(n, n)} {labels[n]:.2f}" for n in likeliest)
    if labels.size > 2 and labels.sum(dtype=object) == 1 and np.isin(labels, (0, 1)).all():
        labels = np.flatnonzero(labels)
    return ", ".join(str(names.get(label, label)) for label in labels[:8].tolist())


def _annotate(
    cell: _Cell, row: Row, names: Mapping[int, str], forms: KnownForms, masks: set[str]
) -> bool:
    """Returns whether the row has a column of boxes or of instance ``masks``."""
    labels, boxes = _labels(row), boxes_of(row, forms)

    def labels_of(objects: np.ndarray) -> list[int]:
        fit = len(labels) == len(objects) and labels.dtype.kind in "iu"
        return labels.tolist() if fit else []

    for name in sorted(masks):
        cell.draw_masks(row[name], labels_of(row[name]))
    if has_boxes := boxes is not None and boxes.ndim == 2:
        cell.draw_boxes(boxes, labels_of(boxes), names)
    for points in keypoints_of(row, forms).values():
        cell.draw_points(points)
    return has_boxes or bool(masks)


def _thinned(pixels: np.ndarray) -> tuple[np.ndarray, int]:
    """A copy small enough to keep many of, and the longer side that it had."""
    longer = max(pixels.shape[:2])
    step = max(longer // (3 * _CELL), 1)
    return pixels[::step, ::step].copy(), longer


def _pictures(name: str, value: np.ndarray) -> list[tuple[np.ndarray, int]]:
    found = (_pixels(name, frame) for frame in shown_frames(value))
    return [_thinned(pixels) for pixels in found if pixels is not None]


def contact_sheet(
    rows: Sequence[Row], names: Mapping[int, str], forms: KnownForms | None = None
) -> Any:
    """A Pillow image. A row's pictures stand side by side, and ``names`` are those of labels."""
    pictures: list[list[tuple[np.ndarray, int]]] = []
    sounds, forms = 0, forms or {}
    masks = set.intersection(*(instance_masks(row, forms) for row in rows))
    for name in rows[0]:
        if (name in masks and len(rows[0]) > 1) or name in keypoints_of(rows[0], forms):
            continue  # they are drawn on the first picture
        role = forms.get(name, Form()).role
        try:
            drawn = [p for row in rows if (p := sound_picture(name, row[name], role)) is not None]
            each = [_pictures(name, row[name]) for row in rows] if len(drawn) < len(rows) else []
        except ValueError as error:
            raise ValueError(f"cannot draw the column {name!r}: {error}") from None
        if len(drawn) == len(rows):
            pictures.append([(picture, SOUND_WIDTH) for picture in drawn])
            sounds += 1
            continue
        if count := min(map(len, each)):  # a clip has several
            found = [picture for some in each for picture in some[:count]]
            images = _as_bytes([pixels for pixels, _ in found], is_mask=bool(pictures))
            pairs = [(image, n) for image, (_, n) in zip(images, found, strict=True)]
            pictures += [pairs[first::count] for first in range(count)]
    if not pictures:
        raise ValueError(
            f"none of the columns {list(rows[0])} holds images, clips or sounds to draw"
        )
    longest = max(longer for _, longer in pictures[0])
    tallest = side = _CELL if longest > _SMALL_CELL else _SMALL_CELL // longest * longest
    if sounds == len(pictures):
        tallest, side = SOUND_HEIGHT, SOUND_WIDTH
    width, height = (side + _GAP) * len(pictures), tallest + _CAPTION + _GAP
    width += 3 * _GAP * (len(pictures) > 2)  # so that one clip is told from the next
    across = min(math.ceil(math.sqrt(1.4 * len(rows) * height / width)), len(rows))
    size = across * width + _GAP, -(-len(rows) // across) * height + _GAP
    sheet = require("PIL.Image", "vision").new("RGB", size, _BACKGROUND)
    pen = require("PIL.ImageDraw", "vision").Draw(sheet)
    for number, row in enumerate(rows):
        left, top = number % across * width + _GAP, number // across * height + _GAP
        cells = [_Cell(*column[number], side) for column in pictures]
        has_objects = _annotate(cells[0], row, names, forms, masks)
        caption = " ".join(_caption(row, names, has_objects).split())[:100]
        for place, cell in enumerate(cells):
            corner = left + place * (side + _GAP), top + tallest - cell.image.height
            sheet.paste(cell.image, corner)
        while pen.textlength(caption) > width - _GAP:
            caption = caption[:-1]
        pen.text((left, top + tallest + 2), caption, _INK)
    return sheet
