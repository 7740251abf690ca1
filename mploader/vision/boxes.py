"""Transforms of an image and its boxes, which are rows of (x, y, width, height, anything else)."""

from __future__ import annotations

import itertools
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from mploader import checks
from mploader.columns import columns
from mploader.columns.columns import Column, Ragged
from mploader.imaging.resampling import resized
from mploader.randomness.draws import Draws, scramble
from mploader.transforms.base import Transform
from mploader.transforms.combinators import Compose, Operation
from mploader.transforms.forms import Form, Forms, Layout, Role, form_at
from mploader.vision.axes import View
from mploader.vision.base import ImageTransform, OnImages, sizes_of
from mploader.vision.framing import RandomCrop, RandomHorizontalFlip, RandomVerticalFlip
from mploader.vision.resizing import RandomResize, RandomResizedCrop, Resize

_Motion = tuple[ArrayLike, ArrayLike, tuple[int, int] | None]  # scale, offset, size of the crop


def _tables(column: Column) -> list[np.ndarray]:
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


def _with_roles(label: str, forms: Forms) -> Forms:
    """Mark the columns as an image, its boxes, and their masks or entries.

    A column that had no such role before is assumed to line up with the image as it is now.
    """
    image, boxes = replace(forms[0], role=Role.IMAGE), form_at(forms, 1)
    others = forms[2:] or (Form(),)
    if any(form.role is Role.POINTS for form in forms) or any(f.role is Role.BOXES for f in others):
        raise ValueError(
            f"{label} moves one column of boxes, and no keypoints or outlines. "
            "Map a function of your own over those and their image."
        )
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
        raise TypeError(f"WithMask takes images and masks, and {self.label} takes boxes")

    @abstractmethod
    def mapping(self, draws: Draws, sizes: np.ndarray) -> _Motion:
        """Return how coordinates move: a scale, an offset to add after it, and the crop's size.

        The first two are (y, x), for each image or for all. The size is None if nothing is cropped.

        Args:
            draws: The same random numbers that moved the images.
            sizes: The images' heights and widths, as an array (images, 2).
        """

    def apply(self, draws: Draws, values: list[Column]) -> list[Column]:
        seed, sizes, tables = draws.seed(), sizes_of(values[0]), _tables(values[1])
        images = self.column(Draws(draws.tags, seed), values[0])
        scale, offset, limit = self.mapping(Draws(draws.tags, seed), sizes)
        counts = np.array([len(boxes) for boxes in tables])

        def each_box(pairs: ArrayLike) -> np.ndarray:
            return np.broadcast_to(pairs, sizes.shape)[:, ::-1].repeat(counts, axis=0)

        boxes = np.concatenate([boxes[:, :4] for boxes in tables], dtype=np.float64)
        if not (np.isfinite(boxes).all() and (boxes[:, 2:] >= 0).all()):
            raise ValueError("a box must be a finite (x, y, width, height), with no side below 0")
        corners = np.array([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])
        corners = np.sort(corners * each_box(scale) + each_box(offset), axis=0)
        if limit is not None:
            corners = corners.clip(0, each_box(limit))
        moved = np.hstack([corners[0], corners[1] - corners[0]])
        seen = np.asarray((moved[:, 2:] > 0).all(axis=1) | (limit is None))
        moved[~seen] = 0

        followed = [self._followed(draws.tags, seed, c, sizes, counts) for c in values[2:]]
        bounds = columns.bounds_of(counts)
        for row, (start, stop) in enumerate(itertools.pairwise(bounds.tolist())):
            table = tables[row]
            if table.dtype.kind != "f" and (table[:, 4:].astype("f4") != table[:, 4:]).any():
                raise ValueError(
                    "boxes become float32, which would round the integers after their first four "
                    "numbers. Give those as a column of their own, named after the boxes."
                )
            tables[row] = table = table.astype(table.dtype if table.dtype.kind == "f" else "f4")
            table[:, :4] = moved[start:stop]
            others = [rows for rows, whole in followed if not whole[row]]
            for other in others:
                if np.shape(other[row])[:1] != (len(table),):
                    raise ValueError(
                        f"a column after the boxes needs an entry for each of the {len(table)}, "
                        f"but it has the shape {np.shape(other[row])}"
                    )
            # A box is dropped only with its label. Otherwise it stays, empty, to keep the order.
            if limit is not None and (others or table.shape[1] > 4):
                for column in (tables, *others):
                    column[row] = column[row][seen[start:stop]]
        return [images, Ragged.of(tables) or tables, *(rows for rows, _ in followed)]

    def _followed(
        self, tags: np.ndarray, seed: int, column: Column, sizes: np.ndarray, counts: np.ndarray
    ) -> tuple[list[Any], list[bool]]:
        """Move the masks in a column after the boxes.

        Returns its rows, and for each whether it is one mask for the whole image.
        """
        rows, whole, masks = columns.rows(column), [], []
        if all(getattr(row, "ndim", 0) < 2 for row in rows):
            return rows, [False] * len(rows)
        for row, (size, count) in enumerate(zip(sizes.tolist(), counts.tolist(), strict=True)):
            shape = list(np.shape(rows[row]))
            each = shape in ([count, *size], [count, *size, 1])
            whole.append(not each and shape in (size, [*size, 1], [*size, 3]))
            if each or whole[-1]:
                masks.append(row)
            elif len(shape) > 2:
                raise ValueError(
                    f"a column after the boxes has the shape {tuple(shape)}, so it would not move "
                    f"with the image. Masks are {(count, *size)} or {tuple(size)}. If it holds "
                    "no masks or points, reshape it to two axes."
                )
        twin = super().for_mask(0)
        assert twin is not None  # it moves pixels
        # Read as a batch, a mask for each box is never mistaken for one with channels.
        for each in (False, True):
            if chosen := [row for row in masks if whole[row] != each]:
                view = View([rows[row] for row in chosen], Form(Layout.LAST, batch_axes=each))
                result = twin.column(Draws(tags[chosen], seed), view.images)
                for row, mask in zip(chosen, columns.rows(view.restored(result)), strict=True):
                    rows[row] = mask
        return rows, whole


class _ResizedBoxes(_WithBoxes, Resize):
    def mapping(self, draws: Draws, sizes: np.ndarray) -> _Motion:
        return self.targets(sizes) / sizes, 0, None


class ResizeWithBBox(_ResizedBoxes):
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


class RandomResizeWithBBox(_ResizedBoxes, RandomResize):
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

    crops = True

    def mapping(self, draws: Draws, sizes: np.ndarray) -> _Motion:
        windows, size = np.array(self.windows(draws, sizes)).T, (self.height, self.width)
        scale = size / windows[:, 2:]
        return scale, -windows[:, :2] * scale, size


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

    crops = True

    def mapping(self, draws: Draws, sizes: np.ndarray) -> _Motion:
        (left, top, right, bottom), size = self.margins, (self.height, self.width)
        padded = np.maximum(sizes + np.array([top + bottom, left + right]), size)
        return 1, (top, left) - np.array(self.corner(draws, *padded.T)).T, size


class _FlippedBoxes(_WithBoxes):
    axes: ClassVar[tuple[int, int]]
    prob: float

    def mapping(self, draws: Draws, sizes: np.ndarray) -> _Motion:
        flipped = draws.chance(self.prob)[:, None] * self.axes
        return 1 - 2 * flipped, flipped * sizes, None


class RandomHorizontalFlipWithBBox(_FlippedBoxes, RandomHorizontalFlip):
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

    axes = 0, 1


class RandomVerticalFlipWithBBox(_FlippedBoxes, RandomVerticalFlip):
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

    axes = 1, 0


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
        sizes, tables = sizes_of(values[0]).tolist(), _tables(values[1])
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
