"""Transforms as torchvision defines them, where MindSpore's definition is another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mploader import vision
from mploader.columns import columns
from mploader.columns.columns import Column
from mploader.imaging.pixels import Pixels
from mploader.imaging.resampling import opencv
from mploader.randomness.draws import Draws
from mploader.vision import tones
from mploader.vision.base import BlockTransform, ImageTransform, integers, interval
from mploader.vision.warping import inverse_maps, middle
from mploader.workers.transport import slots


class CenterCrop(vision.CenterCrop, abstract=True):
    """Half a pixel is rounded to even, and an odd pixel of padding goes last."""

    def padded(self, images: Pixels) -> Pixels:
        across, down = max(self.width - images.width, 0), max(self.height - images.height, 0)
        margins = across // 2, down // 2, across - across // 2, down - down // 2
        return images.pad(margins, "constant", self.fill)

    def corner(self, draws: Draws, height: Any, width: Any) -> tuple[Any, Any]:
        spare = height - self.height, width - self.width
        return spare[0] // 2 + (spare[0] % 4 == 3), spare[1] // 2 + (spare[1] % 4 == 3)


class RandomCrop(vision.RandomCrop, abstract=True):
    """What is missing is added on both sides, so that the image may lie anywhere."""

    def padded(self, images: Pixels) -> Pixels:
        images = images.pad(self.margins, self.mode, self.fill)
        if not self.pad_if_needed:
            return images
        missing = max(self.width - images.width, 0), max(self.height - images.height, 0)
        return images.pad(missing * 2, self.mode, self.fill)


class RandomAffine(vision.RandomAffine, abstract=True):
    """The shift is a whole number of pixels."""

    def images(self, draws: Draws, images: np.ndarray) -> Column:
        height, width = images.shape[1:3]
        degrees, x, y, scale, *shear = (draws.uniform(*limits) for limits in self.ranges)
        shift = np.rint(x * width), np.rint(y * height)
        inverses = inverse_maps(middle(height, width), degrees, shift, scale, shear)
        return self.warp_all(images, inverses, np.array([[height, width]]))


class RandomBlur(BlockTransform, abstract=True):
    """A Gaussian blur whose sigma is drawn for each image."""

    random = True

    def __init__(self, kernel_size: Sequence[int], sigma: Sequence[float]) -> None:
        self.size = integers("kernel_size", kernel_size, (1, 2), 1)
        self.sigma = interval("sigma", sigma, 1e-9)

    def images(self, draws: Draws, images: np.ndarray) -> Column:
        out, blur = slots.empty(images.shape, images.dtype), opencv().GaussianBlur
        for image, target, sigma in zip(images, out, draws.uniform(*self.sigma), strict=True):
            blur(image, self.size, sigma, target, sigma)
        return out


class ChannelsLast(ImageTransform, abstract=True):
    def uniform(self, draws: Draws, *values: Any) -> Column:
        if isinstance(images := values[0], Pixels):
            return images._but(planar=False)
        return np.moveaxis(np.asarray(columns.materialize(images)), 1, 3).copy()


def equalize(image: np.ndarray, _: object = None) -> None:
    """Pillow's, whose whole-number step overshoots on a small image."""
    cv2 = opencv()
    table = np.empty((256, 1, image.shape[2]), np.uint8)
    for channel in range(image.shape[2]):
        counts = cv2.calcHist([image], [channel], None, [256], [0, 256]).ravel().astype(np.int64)
        below = counts.cumsum() - counts
        step = int(below[np.flatnonzero(counts)[-1]]) // 255
        levels = np.minimum((below + step // 2) // step, 255) if step else np.arange(256)
        table[:, 0, channel] = levels
    cv2.LUT(image, table, image)


_POLICY_CHANGES = tuple(
    equalize if change is tones.equalize else change for change in vision.RandAugment.tone_changes
)


class RandomEqualize(vision.RandomEqualize, abstract=True):
    change = equalize


class RandAugment(vision.RandAugment, abstract=True):
    tone_changes = _POLICY_CHANGES


class TrivialAugmentWide(vision.TrivialAugmentWide, abstract=True):
    tone_changes = _POLICY_CHANGES
