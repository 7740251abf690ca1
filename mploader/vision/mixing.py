"""Transforms that mix the images of a batch, and their labels with them."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any

import numpy as np

from mploader import checks
from mploader.blocks import columns
from mploader.blocks.columns import Column
from mploader.blocks.draws import Draws
from mploader.blocks.resampling import rounded
from mploader.declared import Option
from mploader.transforms.base import Transform


class ImageBatchFormat(Option):
    """Whether a batch has its channels last or first."""

    NHWC, NCHW = range(2)


class _Mixing(Transform):
    random = keeps_form = True
    inputs = outputs = 2

    def __init__(self, alpha: float = 1.0) -> None:
        self.alpha = checks.number("alpha", alpha, 1e-6, 1e30)

    @abstractmethod
    def mix(self, generator: np.random.Generator, images: np.ndarray, order: np.ndarray) -> Any:
        """Mix each image in ``order`` with the next. Returns the share of each that is its own."""

    def preload(self) -> None:
        self(np.zeros((2, 1, 1), np.float32), np.zeros((2, 1)))

    def apply(self, draws: Draws, values: list[Column]) -> list[Column]:
        images = columns.settle(values[0])
        batches = columns.rows(images)
        if not all(batch.flags.carray for batch in batches):
            images = batches = [batch.copy() for batch in batches]
        rows = zip(draws.bits().tolist(), batches, columns.rows(values[1]), strict=True)
        return [images, [self._labels(np.random.default_rng(seed), *row) for seed, *row in rows]]

    def _labels(self, generator: Any, images: np.ndarray, labels: np.ndarray) -> np.ndarray:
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
    """Blends each image and one-hot label with another of its batch.

    One share for the whole batch is drawn from Beta(``alpha``, ``alpha``).
    """

    def mix(self, generator: np.random.Generator, images: np.ndarray, order: np.ndarray) -> Any:
        from mploader.kernels.mixing import blend

        share, flat = generator.beta(self.alpha, self.alpha), images.reshape(len(images), -1)
        values = flat if flat.dtype in (np.uint8, np.float32) else flat.astype(np.float64)
        number = np.float64 if values.dtype == np.float64 else np.float32
        factors = map(number, (share, 1 - share, 0.5 * (values.dtype == np.uint8)))
        blend(values, order, values[order[0]].copy(), *factors)
        if values is not flat:
            flat[:] = rounded(values, flat.dtype)
        return share


class CutMixBatch(_Mixing):
    """With probability ``prob``, gives an image a rectangle from another of its batch.

    The share to keep is drawn from Beta(``alpha``, ``alpha``). One-hot labels follow the true area.
    """

    def __init__(
        self, image_batch_format: ImageBatchFormat, alpha: float = 1.0, prob: float = 1.0
    ) -> None:
        super().__init__(alpha)
        self.planar = ImageBatchFormat(image_batch_format) is ImageBatchFormat.NCHW
        self.prob = checks.number("prob", prob, 0, 1)

    def mix(self, generator: np.random.Generator, images: np.ndarray, order: np.ndarray) -> Any:
        from mploader.kernels.mixing import paste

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
