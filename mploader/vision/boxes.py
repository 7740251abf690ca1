"""Transforms of an image and its boxes, which are rows of (x, y, width, height, anything else)."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar, NoReturn

import numpy as np

from mploader import checks
from mploader.columns import columns
from mploader.columns.columns import Column
from mploader.imaging.motions import Cut
from mploader.imaging.outlines import Outlines
from mploader.imaging.resampling import resized
from mploader.randomness.draws import Draws, scramble
from mploader.transforms.base import Transform
from mploader.transforms.combinators import Compose, Operation
from mploader.transforms.forms import Form, Forms, Layout, Role, form_at
from mploader.vision.base import ImageTransform, OnImages, sizes_of
from mploader.vision.coordinates import box_tables
from mploader.vision.framing import RandomCrop, RandomHorizontalFlip, RandomVerticalFlip
from mploader.vision.joint import Joint
from mploader.vision.resizing import RandomResize, RandomResizedCrop, Resize


def _with_roles(label: str, forms: Forms) -> Forms:
    """Mark the columns as an image, its boxes, and their masks or entries.

    A column that had no such role before is assumed to line up with the image as it is now.
    """
    image, boxes = replace(forms[0], role=Role.IMAGE), form_at(forms, 1)
    others = forms[2:] or (Form(),)
    if any(form.role is Role.POINTS for form in forms) or any(f.role is Role.BOXES for f in others):
        raise ValueError(
            f"{label} moves one column of boxes, and no keypoints or outlines. "
            "Use vision.Joint for keypoints."
        )
    if boxes.box_format not in (None, "xywh"):
        raise ValueError(f"{label} takes boxes as 'xywh', but these are {boxes.box_format!r}")
    if boxes.role is not Role.BOXES:
        boxes = replace(boxes, role=Role.BOXES, moves=image.moves)
    known = Role.MASK, Role.ENTRIES
    entries = (
        form if form.role in known else replace(form, role=Role.ENTRIES, drops=boxes.drops)
        for form in others
    )
    return image, boxes, *entries


class _WithBoxes(ImageTransform):
    """A transform of images, their boxes, and any masks or columns with an entry for each box."""

    plain: ClassVar[type[ImageTransform]]  # the transform of images alone
    crops = False

    def given(self, forms: Forms) -> tuple[Transform, Forms]:
        (image, *others), move = _with_roles(self.label, forms), self.move()
        drops = (move,) if self.crops and any(f.role is not Role.MASK for f in forms[2:]) else ()
        after = (replace(form.moved(move), drops=form.drops + drops) for form in others)
        return self.taking(forms), (self.form_after(image, move, True), *after)

    def act(self, draws: Draws, values: list[Column]) -> list[Column]:
        return OnImages.act(self, draws, values)

    def columns_after(self, count: int | None) -> int | None:
        if count == 1:
            raise ValueError(f"{self.label} takes a column of images and then one of boxes")
        return count

    def for_mask(self, fill: int) -> NoReturn:
        raise TypeError(f"in Joint and WithMask, write {self.plain.__name__} for {self.label}")

    def apply(self, draws: Draws, values: list[Column]) -> list[Column]:
        step = self.plain.__new__(self.plain)
        vars(step).update(vars(self))
        sizes = sizes_of(values[0]).tolist()
        masks = [n for n in range(2, len(values)) if _holds_masks(values[n], sizes)]
        labels = [n for n in range(2, len(values)) if n not in masks]
        names = [str(n) for n in masks], None, [str(n) for n in labels]
        joint = Joint([step], "0", "1", *names, min_size=0, fit_boxes=False)
        joint.first_cut, order = Cut.NONE, [0, 1, *masks, *labels]
        fitted = joint.given((Form(Layout.LAST), Form()))[0]
        results = fitted.apply(draws, [values[number] for number in order])
        return [results[order.index(number)] for number in range(len(values))]


def _holds_masks(column: Column, sizes: list[list[int]]) -> bool:
    """Whether a column after the boxes has masks. If not, it has an entry for each box."""
    if isinstance(column, Outlines):
        return True
    for row, size in zip(columns.rows(column), sizes, strict=True):
        shape = list(np.shape(row))
        if shape in (size, [*size, 1], [*size, 3]) or shape[1:] in (size, [*size, 1]):
            return True
        if len(shape) > 2:
            raise ValueError(
                f"a column after the boxes has the shape {tuple(shape)}, so it would not move with "
                f"the image. Masks are (boxes, {size[0]}, {size[1]}) or {tuple(size)}. Keypoints "
                "need vision.Joint. If it holds neither, reshape it to two axes."
            )
    return False


class ResizeWithBBox(_WithBoxes, Resize):
    """Scales an image to a new size, and its boxes with it.

    It takes a column of images, then one of boxes as rows of (x, y, width, height, ...) in pixels,
    and then any masks or columns with an entry for each box. Integer boxes become float32.

    Args:
        size: The result's (height, width) in pixels. One number is the length of the shorter side,
            and the image keeps its proportions.
        interpolation: The filter, an ``Inter`` or its name. ``Inter.PILLINEAR`` antialiases as
            torchvision does.

    Example:
        >>> image, boxes = np.zeros((20, 40, 3), np.uint8), np.float32([[4, 2, 10, 8]])
        >>> image, boxes = vision.ResizeWithBBox(10)(image, boxes)
        >>> image.shape, boxes.tolist()
        ((10, 20, 3), [[2.0, 1.0, 5.0, 4.0]])
    """

    plain = Resize


class RandomResizeWithBBox(_WithBoxes, RandomResize):
    """Scales an image and its boxes with a random filter: linear, nearest, cubic or area.

    It takes a column of images, then one of boxes as rows of (x, y, width, height, ...) in pixels,
    and then any masks or columns with an entry for each box. Integer boxes become float32.

    Args:
        size: The result's (height, width) in pixels. One number is the length of the shorter side,
            and the image keeps its proportions.

    Example:
        >>> image, boxes = np.zeros((20, 40, 3), np.uint8), np.float32([[4, 2, 10, 8]])
        >>> image, boxes = vision.RandomResizeWithBBox(10)(image, boxes)
        >>> image.shape, boxes.tolist()
        ((10, 20, 3), [[2.0, 1.0, 5.0, 4.0]])
    """

    plain = RandomResize


class RandomResizedCropWithBBox(_WithBoxes, RandomResizedCrop):
    """Applies ``RandomResizedCrop`` to an image, and cuts its boxes to the window.

    It takes a column of images, then one of boxes as rows of (x, y, width, height, ...) in pixels,
    and then any masks or columns with an entry for each box. Integer boxes become float32.

    A box outside the window is dropped with its entries. If it has none, and only four numbers, it
    stays as four zeros, so that labels in other columns keep their order.

    Args:
        size: The result's (height, width) in pixels, or one number for a square.
        scale: The range (least, most) of the window's share of the image's area.
        ratio: The range (least, most) of the window's width over its height, which is drawn
            log-uniformly.
        interpolation: The filter, an ``Inter`` or its name. ``Inter.PILLINEAR`` antialiases as
            torchvision does.
        max_attempts: How many windows to draw, from 1 to 1000, in search of one that fits. If none
            does, the largest middle window within ``ratio`` is kept.

    Example:
        >>> image, boxes = np.zeros((30, 40, 3), np.uint8), np.float32([[0, 0, 40, 30]])
        >>> image, boxes = vision.RandomResizedCropWithBBox(16)(image, boxes)
        >>> image.shape, boxes.tolist()
        ((16, 16, 3), [[0.0, 0.0, 16.0, 16.0]])
    """

    plain, crops = RandomResizedCrop, True


class RandomCropWithBBox(_WithBoxes, RandomCrop):
    """Applies ``RandomCrop`` to an image, and cuts its boxes to the window.

    It takes a column of images, then one of boxes as rows of (x, y, width, height, ...) in pixels,
    and then any masks or columns with an entry for each box. Integer boxes become float32.

    A box outside the window is dropped with its entries. If it has none, and only four numbers, it
    stays as four zeros, so that labels in other columns keep their order.

    Args:
        size: The result's (height, width) in pixels, or one number for a square.
        padding: A margin to add first, in pixels: one number for all sides, (left and right, top
            and bottom), or (left, top, right, bottom). None adds none.
        pad_if_needed: Whether an image that is still too small is padded at the bottom and right.
        fill_value: The colour for ``Border.CONSTANT``: a level from 0 to 255, or (red, green,
            blue).
        padding_mode: What to pad with, a ``Border`` or its name.

    Raises:
        ValueError: When it runs, if the image is too small and ``pad_if_needed`` is not set.

    Example:
        >>> image, boxes = np.zeros((30, 40, 3), np.uint8), np.float32([[0, 0, 40, 30]])
        >>> image, boxes, labels = vision.RandomCropWithBBox(16)(image, boxes, [7])
        >>> image.shape, boxes.tolist(), labels.tolist()
        ((16, 16, 3), [[0.0, 0.0, 16.0, 16.0]], [7])
    """

    plain, crops = RandomCrop, True


class RandomHorizontalFlipWithBBox(_WithBoxes, RandomHorizontalFlip):
    """Mirrors some images from left to right, and their boxes with them.

    It takes a column of images, then one of boxes as rows of (x, y, width, height, ...) in pixels,
    and then any masks or columns with an entry for each box. Integer boxes become float32.

    Args:
        prob: The probability, from 0 to 1, that an image is changed.

    Example:
        >>> image, boxes = np.zeros((20, 40, 3), np.uint8), np.float32([[0, 0, 10, 8]])
        >>> vision.RandomHorizontalFlipWithBBox(prob=1)(image, boxes)[1].tolist()
        [[30.0, 0.0, 10.0, 8.0]]
    """

    plain = RandomHorizontalFlip


class RandomVerticalFlipWithBBox(_WithBoxes, RandomVerticalFlip):
    """Mirrors some images from top to bottom, and their boxes with them.

    It takes a column of images, then one of boxes as rows of (x, y, width, height, ...) in pixels,
    and then any masks or columns with an entry for each box. Integer boxes become float32.

    Args:
        prob: The probability, from 0 to 1, that an image is changed.

    Example:
        >>> image, boxes = np.zeros((20, 40, 3), np.uint8), np.float32([[0, 0, 10, 8]])
        >>> vision.RandomVerticalFlipWithBBox(prob=1)(image, boxes)[1].tolist()
        [[0.0, 12.0, 10.0, 8.0]]
    """

    plain = RandomVerticalFlip


class BoundingBoxAugment(OnImages):
    """Runs a transform on the insides of some of an image's boxes.

    It takes two columns: the image, and its boxes as rows of (x, y, width, height) in pixels. The
    boxes are unchanged. Where they overlap, the later one works on the result of the earlier.

    Args:
        transform: A transform or function of an image. A result of another size is scaled to fit.
        ratio: The probability, from 0 to 1, that a box is changed.

    Raises:
        ValueError: When it runs, if ``transform`` changes the dtype or the number of channels.

    Example:
        >>> augment = vision.BoundingBoxAugment(vision.Invert(), ratio=1)
        >>> augment(np.uint8([[0, 0, 0, 0]]), np.float32([[1, 0, 2, 1]]))[0].tolist()
        [[0, 255, 255, 0]]
    """

    random = True
    inputs = outputs = 2

    def __init__(self, transform: Operation, ratio: float = 0.3) -> None:
        self.transform: Transform = Compose([transform]).given((Form(Layout.LAST),))[0]
        self.runs_user_code = self.transform.runs_user_code
        self.ratio = checks.number("ratio", ratio, 0, 1)

    def given(self, forms: Forms) -> tuple[Transform, Forms]:
        return self.taking(forms), _with_roles(self.label, forms)[:2]

    def parts(self) -> Iterator[Transform]:
        yield self
        yield from self.transform.parts()

    def apply(self, draws: Draws, values: list[Column]) -> list[Column]:
        sizes, tables = sizes_of(values[0]).tolist(), box_tables(values[1])
        images = [np.require(image, requirements="W") for image in columns.rows(values[0])]
        counts = np.array([len(boxes) for boxes in tables])
        tags = draws.tags.repeat(counts, axis=0)  # a key for each box, from its image's
        keys = columns.spans(draws.bits().view(np.int64) >> 1, counts)
        tags[:, 0] = scramble(keys, 0).view(np.int64)
        box_draws, rows = Draws(tags, 0), np.arange(len(images)).repeat(counts).tolist()
        boxes = np.concatenate([boxes[:, :4] for boxes in tables], dtype=np.float64)

        # In each round an image has one box changed at most, so a round is one block.
        rounds: list[list[tuple[int, np.ndarray]]] = []
        done = [0] * len(images)
        for index in np.flatnonzero(box_draws.chance(self.ratio)).tolist():
            row, (x, y, width, height) = rows[index], boxes[index].tolist()
            top, left = max(round(y), 0), max(round(x), 0)
            bottom, right = (
                min(round(y + height), sizes[row][0]),
                min(round(x + width), sizes[row][1]),
            )
            if top < bottom and left < right:
                rounds += [[]] if done[row] == len(rounds) else []
                rounds[done[row]].append((index, images[row][top:bottom, left:right]))
                done[row] += 1
        for chosen in rounds:
            indices, patches = zip(*chosen, strict=True)
            part = box_draws.branch(0).take(np.array(indices))
            (results,) = self.transform.run(part, [[patch.copy() for patch in patches]])
            for patch, result in zip(patches, columns.rows(results), strict=True):
                if result.dtype != patch.dtype or result.shape[2:] != patch.shape[2:]:
                    raise ValueError(
                        f"the transform must keep the dtype and channels, but {patch.dtype} of "
                        f"shape {patch.shape} became {result.dtype} of shape {result.shape}"
                    )
                same = result.shape == patch.shape
                patch[...] = (
                    result if same else resized(result, len(patch), patch.shape[1], "linear")
                )
        return [images, values[1]]
