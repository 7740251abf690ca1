"""One random draw for an image and its segmentation masks."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace

from mploader.columns import columns
from mploader.columns.columns import Column
from mploader.imaging.outlines import Outlines
from mploader.randomness.draws import Draws
from mploader.transforms.base import Transform
from mploader.transforms.combinators import Operation
from mploader.transforms.forms import COORDINATES, Form, Forms, Role, form_at
from mploader.vision.axes import View, refuse_tables
from mploader.vision.base import sizes_of
from mploader.vision.following import Following


class WithMask(Following):
    """Runs transforms on an image, and moves its segmentation masks in the same way.

    It takes a column of images and then one or more of masks. A mask is (height, width), (height,
    width, channels) or (objects, height, width), and is never interpolated or recoloured. ``Joint``
    also moves boxes and keypoints.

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

    def __init__(self, transforms: Sequence[Operation], fill_value: int = 0) -> None:
        super().__init__(transforms, fill_value)
        self._masks: Forms = (Form(role=Role.MASK),)

    def given(self, forms: Forms) -> tuple[Transform, Forms]:
        for form in forms:
            if form.role in COORDINATES:
                raise ValueError(
                    f"WithMask takes masks, but a column holds {form.role.value}. Use Joint."
                )
        twin, before = copy.copy(self), forms[0].moves
        image = twin._fit(replace(forms[0], role=Role.IMAGE))
        # A mask that was not known as one is taken to fit the image as it is now.
        masks = [
            form if form.role is Role.MASK else replace(form, role=Role.MASK, moves=before)
            for form in forms[1:] or forms
        ]
        twin._masks = tuple(replace(form, moves=(), drops=()) for form in masks)
        in_line = (replace(m, moves=image.moves) if m.moves == before else m for m in masks)
        return twin, (image, *in_line)

    def columns_after(self, count: int | None) -> int | None:
        if count == 1:
            raise ValueError("WithMask takes a column of images and then one or more of masks")
        return count

    def apply(self, draws: Draws, values: list[Column]) -> list[Column]:
        images, *masks = values = self._through(self.opening, draws, values)
        if not self.moving:
            return values
        masks = [columns.rows(each) if isinstance(each, Outlines) else each for each in masks]
        shown = View(images, self._opened).images
        refuse_tables(self.label, [shown, *masks], self._masks[0].batch_axes)
        sizes = sizes_of(shown)
        views = [self._mask_view(c, form_at(self._masks, n), sizes) for n, c in enumerate(masks)]
        images, *masks = self._through(self.moving, draws, [images, *(v.images for v in views)])
        return [images, *map(View.restored, views, masks)]
