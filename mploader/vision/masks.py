"""One random draw for an image and its segmentation masks."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from typing import Any

from mploader import checks
from mploader.blocks.columns import Column
from mploader.blocks.draws import Draws
from mploader.transforms.arrays import TypeCast
from mploader.transforms.base import Transform
from mploader.transforms.combinators import Operation, as_steps
from mploader.vision.base import ImageTransform, require_one_size


class _Unchanged(Transform):
    def apply(self, draws: Draws, values: list[Column]) -> list[Column]:
        return values


def _for_mask(transform: Any, fill: int) -> Transform:
    if isinstance(transform, ImageTransform):
        return transform.for_mask(fill) or _Unchanged()
    if isinstance(transform, TypeCast):
        return _Unchanged()
    if not hasattr(transform, "transforms"):
        raise TypeError(
            f"WithMask cannot tell what {transform.label} should do to a mask. "
            "Give that step a map() of its own."
        )
    twin = copy.copy(transform)
    twin.transforms = [_for_mask(part, fill) for part in transform.transforms]
    return twin


class WithMask(Transform):
    """Runs ``transforms`` on an image, and moves the masks in the columns after it the same way.

    A mask is never interpolated or recoloured, and is padded with ``fill_value``.
    """

    inputs = outputs = None

    def __init__(self, transforms: Sequence[Operation], fill_value: int = 0) -> None:
        fill = checks.integer("fill_value", fill_value, 0, 255)
        self.steps = [(step, _for_mask(step, fill)) for step in as_steps("transforms", transforms)]
        self.random = any(step.random for step, _ in self.steps)

    def parts(self) -> Iterator[Transform]:
        yield self
        for step, _ in self.steps:
            yield from step.parts()

    def column_of(self, value: Any) -> Column:
        return self.steps[0][0].column_of(value)

    def columns_after(self, count: int | None) -> int | None:
        if count == 1:
            raise ValueError("WithMask takes a column of images and then one or more of masks")
        return count

    def apply(self, draws: Draws, values: list[Column]) -> list[Column]:
        for step, twin in self.steps:
            moving = any(getattr(part, "moves_pixels", False) for part in step.parts())
            if step.random and moving:
                require_one_size(values)
            seed = draws.seed()
            values = [
                (twin if number else step).run(Draws(draws.tags, seed), [column])[0]
                for number, column in enumerate(values)
            ]
        return values
