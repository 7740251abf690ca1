"""One random draw for an image and its segmentation masks."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mploader import checks
from mploader.columns import padding
from mploader.columns.columns import Column
from mploader.randomness.draws import Draws
from mploader.transforms.arrays import TypeCast
from mploader.transforms.base import Transform
from mploader.transforms.combinators import Operation, as_steps, in_turn
from mploader.transforms.forms import COORDINATES, Form, Forms, Layout, Role, form_at
from mploader.vision.axes import View, refuse_tables
from mploader.vision.base import ImageTransform, require_one_size, sizes_of


class _Unchanged(Transform):
    keeps_form = True

    def apply(self, draws: Draws, values: list[Column]) -> list[Column]:
        return values


def _for_mask(transform: Transform, fill: int) -> Transform:
    if isinstance(transform, ImageTransform):
        return transform.for_mask(fill) or _Unchanged()
    if isinstance(transform, TypeCast):
        return _Unchanged()
    if not hasattr(transform, "transforms"):
        raise TypeError(
            f"WithMask cannot tell what {transform.label} should do to a mask. "
            "Give that step a map() of its own."
        )
    twin: Any = copy.copy(transform)
    twin.transforms = [_for_mask(part, fill) for part in transform.transforms]
    return twin


class WithMask(Transform):
    """Runs transforms on an image, and moves its segmentation masks in the same way.

    It takes a column of images and then one or more of masks. A mask is (height, width), (height,
    width, channels) or (objects, height, width), and is never interpolated or recoloured.

    Args:
        transforms: The image transforms to run in turn. They may be inside a ``Compose``, a
            ``RandomApply`` or the like.
        fill_value: The class, from 0 to 255, for a mask's pixels that come from outside it, such as
            the index that the loss ignores.

    Raises:
        TypeError: If a step is a function of your own or a transform of boxes, since what it should
            do to a mask is unknown.

    Example:
        >>> both = vision.WithMask([vision.Pad((1, 0, 0, 0)), vision.Invert()], fill_value=99)
        >>> image, mask = both(np.uint8([[10, 20]]), np.uint8([[1, 2]]))
        >>> image.tolist(), mask.tolist()
        ([[255, 245, 235]], [[99, 1, 2]])
    """

    inputs = outputs = None

    def __init__(self, transforms: Sequence[Operation], fill_value: int = 0) -> None:
        self.fill = fill = checks.integer("fill_value", fill_value, 0, 255)
        steps, plain = as_steps("transforms", transforms), (Form(Layout.LAST),)
        self.steps = [(step, _for_mask(step, fill).given(plain)[0]) for step in steps]
        self.random = any(step.random for step in steps)
        self._fit((Form(),))

    def given(self, forms: Forms) -> tuple[Transform, Forms]:
        for form in forms:
            if form.role in COORDINATES:
                raise ValueError(f"WithMask takes masks, but a column holds {form.role.value}")
        twin = copy.copy(self)
        return twin, twin._fit(forms)

    def _fit(self, forms: Forms) -> Forms:
        """Fit the steps to input columns of these forms, and return the forms of the results."""
        image, steps, before = replace(forms[0], role=Role.IMAGE), [], []
        for step, twin in self.steps:
            before.append(replace(image, moves=()))
            (step,), (image, *_) = in_turn([step], (image,))
            steps.append((step, twin))
        # A mask that was not known as one is taken to fit the image as it is now.
        masks = [
            form if form.role is Role.MASK else replace(form, role=Role.MASK, moves=forms[0].moves)
            for form in forms[1:] or forms
        ]
        self.steps, self._images = steps, before
        self._masks = tuple(replace(form, moves=(), drops=()) for form in masks)
        in_line = (replace(m, moves=image.moves) if m.moves == forms[0].moves else m for m in masks)
        return image, *in_line

    def parts(self) -> Iterator[Transform]:
        yield self
        for step, _ in self.steps:
            yield from step.parts()

    def column_of(self, value: object) -> Column:
        return self.steps[0][0].column_of(value)

    def columns_after(self, count: int | None) -> int | None:
        if count == 1:
            raise ValueError("WithMask takes a column of images and then one or more of masks")
        return count

    def apply(self, draws: Draws, values: list[Column]) -> list[Column]:
        views: list[View] = []
        for (step, twin), form in zip(self.steps, self._images, strict=True):
            moving = any(getattr(part, "moves_pixels", False) for part in step.parts())
            if moving and (step.random or not views):
                images = View(values[0], form).images
                if not views:
                    views = self._views(images, values[1:])
                    values = [values[0], *(view.images for view in views)]
                if step.random:
                    require_one_size([images, *values[1:]])
            seed = draws.seed()
            values = [
                (twin if number else step).run(Draws(draws.tags, seed), [column])[0]
                for number, column in enumerate(values)
            ]
        return [values[0], *map(View.restored, views, values[1:])] if views else values

    def _views(self, images: Column, masks: list[Column]) -> list[View]:
        refuse_tables(self.label, [images, *masks], self._masks[0].batch_axes)
        for column in masks if self.fill > 1 else ():
            for dtype in (
                {np.asarray(row).dtype for row in column}
                if isinstance(column, list)
                else [column.dtype]
            ):
                padding.filled((), dtype, self.fill)  # which raises if the mask cannot hold it
        return [
            View(column, form_at(self._masks, number), sizes=lambda: sizes_of(images))
            for number, column in enumerate(masks)
        ]
