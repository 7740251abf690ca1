"""Transforms that mix the images of a batch, and their labels with them."""

from __future__ import annotations

from abc import abstractmethod

import numpy as np

from mploader import checks
from mploader.columns import columns
from mploader.columns.columns import Column
from mploader.declared import Option
from mploader.imaging.resampling import rounded
from mploader.randomness.draws import Draws
from mploader.transforms.base import Transform


class ImageBatchFormat(Option):
    """Where a batch of images has its channels.

    ``NHWC`` is (images, height, width, channels), and ``NCHW`` is (images, channels, height,
    width).

    Example:
        >>> vision.CutMixBatch(vision.ImageBatchFormat.NCHW)
        CutMixBatch(image_batch_format=ImageBatchFormat.NCHW)
    """

    NHWC, NCHW = range(2)


class _Mixing(Transform):
    random = keeps_form = True
    inputs = outputs = 2

    def __init__(self, alpha: float = 1.0) -> None:
        self.alpha = checks.number("alpha", alpha, 1e-6, 1e30)

    @abstractmethod
    def mix(
        self, generator: np.random.Generator, images: np.ndarray, order: np.ndarray
    ) -> float | np.ndarray:
        """Mix a batch in place, and return the share of each image that is still its own.

        Args:
            generator: The source of this batch's random numbers.
            images: The batch.
            order: A permutation of the images. Each is mixed with the next, and the last with the
                first.
        """

    def preload(self) -> None:
        self(np.zeros((2, 1, 1), np.float32), np.zeros((2, 1)))

    def apply(self, draws: Draws, values: list[Column]) -> list[Column]:
        images = columns.materialize(values[0])
        batches = columns.rows(images)
        if not all(batch.flags.carray for batch in batches):
            images = batches = [batch.copy() for batch in batches]
        rows = zip(draws.bits().tolist(), batches, columns.rows(values[1]), strict=True)
        return [images, [self._labels(np.random.default_rng(seed), *row) for seed, *row in rows]]

    def _labels(
        self, generator: np.random.Generator, images: np.ndarray, labels: np.ndarray
    ) -> np.ndarray:
        if images.ndim not in (3, 4) or labels.ndim < 2 or len(images) != len(labels):
            raise ValueError(
                "it takes a batch of images and a batch of one-hot labels, not the shapes "
                f"{images.shape} and {labels.shape}. Put it after OneHot and batch()."
            )
        order, partners = generator.permutation(len(images)), np.empty(len(images), np.int64)
        partners[order[:-1]], partners[order[-1]] = order[1:], order[0]
        shares = np.asarray(self.mix(generator, images, order), np.float32)
        shares = shares.reshape(-1, *[1] * (labels.ndim - 1))
        labels = labels.astype(np.float32, copy=False)
        return shares * labels + (1 - shares) * labels[partners]


class MixUpBatch(_Mixing):
    """Blends each image with another of its batch, and their labels likewise (mixup).

    It takes two columns, the images and their one-hot labels, so it goes after ``OneHot`` and
    ``batch``. The images keep their dtype, and the labels become float32.

    Args:
        alpha: Above 0. The share that each image keeps is drawn once for the batch, from
            Beta(``alpha``, ``alpha``). A smaller value mixes less.

    Raises:
        ValueError: When it runs, if it is not given a batch of images with one-hot labels.

    Example:
        >>> images = np.float32([0, 1]).reshape(2, 1, 1, 1)
        >>> images, labels = vision.MixUpBatch(alpha=0.2)(images, np.eye(2))
        >>> np.allclose(images.ravel(), labels[:, 1], atol=1e-6)  # labels follow pixels
        True
    """

    def mix(
        self, generator: np.random.Generator, images: np.ndarray, order: np.ndarray
    ) -> float | np.ndarray:
        from mploader.kernels.image.mixing import blend

        share, flat = generator.beta(self.alpha, self.alpha), images.reshape(len(images), -1)
        values = flat if flat.dtype in (np.uint8, np.float32) else flat.astype(np.float64)
        number = np.float64 if values.dtype == np.float64 else np.float32
        factors = map(number, (share, 1 - share, 0.5 * (values.dtype == np.uint8)))
        blend(values, order, values[order[0]].copy(), *factors)
        if values is not flat:
            flat[:] = rounded(values, flat.dtype)
        return share


class CutMixBatch(_Mixing):
    """Pastes into each image a rectangle from another of its batch, and mixes their labels.

    It takes two columns, the images and their one-hot labels, so it goes after ``OneHot`` and
    ``batch``. The labels become float32, and are mixed by the area that was really pasted.

    Args:
        image_batch_format: Where the channels are, an ``ImageBatchFormat`` or its name.
        alpha: Above 0. The share of its area that an image keeps is drawn from Beta(``alpha``,
            ``alpha``).
        prob: The probability, from 0 to 1, that an image is changed.

    Raises:
        ValueError: When it runs, if it is not given a batch of images in that format with one-hot
            labels.

    Example:
        >>> images = np.stack([np.zeros((8, 8, 3), np.uint8), np.ones((8, 8, 3), np.uint8)])
        >>> images, labels = vision.CutMixBatch(vision.ImageBatchFormat.NHWC)(images, np.eye(2))
        >>> np.allclose(images.mean(axis=(1, 2, 3)), labels[:, 1])  # labels follow area
        True
    """

    def __init__(
        self, image_batch_format: ImageBatchFormat | str, alpha: float = 1.0, prob: float = 1.0
    ) -> None:
        super().__init__(alpha)
        self.planar = ImageBatchFormat(image_batch_format) is ImageBatchFormat.NCHW
        self.prob = checks.number("prob", prob, 0, 1)

    def mix(
        self, generator: np.random.Generator, images: np.ndarray, order: np.ndarray
    ) -> float | np.ndarray:
        from mploader.kernels.image.mixing import paste

        count, planes, (height, width) = len(images), 1, images.shape[1:3]
        if images.ndim == 4:
            channels, other = (images.shape[axis] for axis in ((1, 3) if self.planar else (3, 1)))
            if channels > 4 >= other:
                name = "NHWC" if self.planar else "NCHW"
                raise ValueError(f"a batch of shape {images.shape} needs ImageBatchFormat.{name}")
            if self.planar:
                planes, height, width = images.shape[1:]
        units, shares = generator.random((3, count)), generator.beta(self.alpha, self.alpha, count)
        shares[units[2] >= self.prob] = 1
        lines = images.reshape(count, planes, height, -1).view(np.uint8)
        paste(lines, order, lines[order[0]].copy(), width, units, shares)
        return shares
