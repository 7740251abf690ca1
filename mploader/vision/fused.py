"""The base of the transforms that join one fused pass."""

from __future__ import annotations

from abc import abstractmethod

import numpy as np

from mploader.columns.columns import Column
from mploader.imaging.pixels import Pixels
from mploader.randomness.draws import Draws
from mploader.transforms.base import Placement
from mploader.vision.base import ImageTransform


class PixelTransform(ImageTransform, abstract=True):
    """A transform that only adds a step to a lazy column. One pass later runs all the steps."""

    placement = Placement.EITHER
    planar_input: bool | None = False  # see ``Pixels.of``

    @abstractmethod
    def edit(self, draws: Draws, images: Pixels) -> Pixels:
        """Return the lazy column with this transform's step added.

        Args:
            draws: The source of each image's random numbers.
            images: The images, with the steps so far.
        """

    def uniform(self, draws: Draws, *values: Column) -> Column:
        return self.edit(draws, Pixels.of(values[0], self.planar_input))

    def preload(self) -> None:
        Pixels.of(
            np.zeros((1, 1, 1), np.uint8)
        ).materialize()  # the first kernel starts the compiler
