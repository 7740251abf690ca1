"""Gaussian blurs, of images of any dtype and depth."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from mploader import checks
from mploader.imaging.resampling import opencv
from mploader.randomness.draws import Draws
from mploader.vision.base import BlockTransform, Range, Size, integers, interval
from mploader.vision.warping import on_any_image
from mploader.workers.transport import slots

_REACH = 3.5  # in standard deviations. What lies further adds less than an eighth of a level.


def _odd_sides(kernel_size: Size) -> tuple[int, ...]:
    sides = integers("kernel_size", kernel_size, (1, 2), 1)
    if not all(side % 2 for side in sides):
        raise ValueError(f"kernel_size must be odd, but it is {kernel_size}")
    return sides


def _blur(image: np.ndarray, size: Sequence[int], sigmas: Sequence[float], out: np.ndarray) -> None:
    function, (across, down) = opencv().GaussianBlur, sigmas
    on_any_image(lambda source, target: function(source, size, across, target, down), image, out)


class GaussianBlur(BlockTransform):
    """Blurs an image with a Gaussian kernel.

    Args:
        kernel_size: The kernel's odd size in pixels: one number, or (width, height).
        sigma: The standard deviation in pixels: one number, or (across, down). None or 0 means
            ``0.15 * kernel_size + 0.35``.

    Example:
        >>> vision.GaussianBlur(3, sigma=0.85)(np.uint8([[0, 0, 100, 0, 0]])).tolist()
        [[0, 25, 50, 25, 0]]
    """

    def __init__(self, kernel_size: Size, sigma: Range | None = None) -> None:
        self.size = _odd_sides(kernel_size)
        given = np.ravel(0 if sigma is None else sigma).tolist()
        if len(given) not in (1, 2):
            raise ValueError(f"sigma must be 1 or 2 numbers, but it is {sigma!r}")
        self.sigmas = [
            checks.number("sigma", value, 0) or 0.15 * side + 0.35
            for value, side in zip(given * 2, self.size, strict=False)
        ]

    def images(self, draws: Draws, images: np.ndarray) -> np.ndarray:
        out = slots.empty(images.shape, images.dtype)
        for image, target in zip(images, out, strict=True):
            _blur(image, self.size, self.sigmas, target)
        return out


class RandomGaussianBlur(BlockTransform):
    """Blurs some images with a Gaussian kernel, whose standard deviation is drawn for each.

    Args:
        kernel_size: The kernel's odd size in pixels: one number, or (width, height). None makes it
            as large as each standard deviation needs.
        sigma: The range (least, most) of the standard deviation in pixels, which is above 0.
        prob: The probability, from 0 to 1, that an image is changed.

    Example:
        >>> blur = vision.RandomGaussianBlur(3, sigma=(0.85, 0.85))
        >>> blur(np.uint8([[0, 0, 100, 0, 0]])).tolist()
        [[0, 25, 50, 25, 0]]
    """

    random = True

    def __init__(
        self,
        kernel_size: Size | None = None,
        sigma: Sequence[float] = (0.1, 2.0),
        prob: float = 1.0,
    ) -> None:
        self.size = None if kernel_size is None else _odd_sides(kernel_size)
        self.sigma = interval("sigma", sigma, 1e-6, 1e4)
        self.prob = checks.number("prob", prob, 0, 1)

    def images(self, draws: Draws, images: np.ndarray) -> np.ndarray:
        images, sigmas = np.require(images, requirements="W"), draws.uniform(*self.sigma).tolist()
        for row in np.flatnonzero(draws.chance(self.prob)).tolist():
            needed = 2 * math.ceil(_REACH * sigmas[row] - 0.5) + 1
            size = [min(side, needed) for side in self.size or (needed, needed)]
            _blur(images[row].copy(), size, [sigmas[row]] * 2, images[row])
        return images
