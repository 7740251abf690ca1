"""Transforms that mix the images of a batch, and their labels with them."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any

import numpy as np

from mploader import checks
from mploader.blocks import columns
from mploader.blocks.columns import Column
from mploader.blocks.draws import Draws
from mploader.blocks.resampling import for_opencv, opencv, rounded
from mploader.declared import Option
from mploader.transforms.base import Transform
from mploader.workers import slots


class ImageBatchFormat(Option):
    """Whether a batch has its channels last or first."""

    NHWC, NCHW = range(2)


class _Mixing(Transform):
    random = True
    inputs = outputs = 2

    def __init__(self, alpha: float = 1.0) -> None:
        self.alpha = checks.number("alpha", alpha, 1e-6, 1e30)

    @abstractmethod
    def mix(
        self, generator: np.random.Generator, images: np.ndarray, partners: np.ndarray
    ) -> tuple[np.ndarray, Any]:
        """The mixed images, and the share of each that is still its own."""

    def apply(self, draws: Draws, values: list[Column]) -> list[Column]:
        batches = zip(draws.bits().tolist(), *map(columns.rows, values), strict=True)
        mixed = [self._batch(np.random.default_rng(seed), *batch) for seed, *batch in batches]
        return [list(column) for column in zip(*mixed, strict=True)]

    def _batch(self, generator: Any, images: np.ndarray, labels: np.ndarray) -> tuple[Any, Any]:
        if images.ndim not in (3, 4) or labels.ndim < 2 or len(images) != len(labels):
            raise ValueError(
                "it takes a batch of images and a batch of one-hot labels, not the shapes "
                f"{images.shape} and {labels.shape}. Put it after OneHot and batch()."
            )
        partners = generator.permutation(len(images))
        images, shares = self.mix(generator, images, partners)
        shares = np.reshape(shares, (-1, *[1] * (labels.ndim - 1))).astype(np.float32)
        labels = labels.astype(np.float32, copy=False)
        return images, shares * labels + (1 - shares) * labels[partners]


class MixUpBatch(_Mixing):
    """Blends each image and one-hot label with another of its batch.

    One share for the whole batch is drawn from Beta(``alpha``, ``alpha``).
    """

    def preload(self) -> None:
        opencv()

    def mix(self, generator: Any, images: np.ndarray, partners: np.ndarray) -> tuple[Any, Any]:
        share, blend = generator.beta(self.alpha, self.alpha), opencv().addWeighted
        flat = for_opencv(np.ascontiguousarray(images)).reshape(len(images), 1, -1)
        out = slots.empty(flat.shape, flat.dtype)
        for image, partner, target in zip(flat, partners.tolist(), out, strict=True):
            blend(image, share, flat[partner], 1 - share, 0, target)
        return rounded(out, images.dtype).reshape(images.shape), share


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

    def mix(self, generator: Any, images: np.ndarray, partners: np.ndarray) -> tuple[Any, Any]:
        images, count = np.require(images, requirements="W"), len(images)
        view = images.transpose(0, 2, 3, 1) if self.planar and images.ndim == 4 else images
        if view.ndim == 4 and view.shape[3] > 4 >= images.shape[3 if self.planar else 1]:
            other = "NHWC" if self.planar else "NCHW"
            raise ValueError(f"a batch of shape {images.shape} needs ImageBatchFormat.{other}")
        size = np.array(view.shape[1:3])
        sides = np.sqrt(1 - generator.beta(self.alpha, self.alpha, (count, 1))) * size
        sides = sides.astype(np.int64) * (generator.random((count, 1)) < self.prob)
        starts = generator.integers(0, size, (count, 2)) - sides // 2
        starts, stops = np.maximum(starts, 0), np.minimum(starts + sides, size)
        windows = [
            tuple(map(slice, *ends)) for ends in zip(starts.tolist(), stops.tolist(), strict=True)
        ]
        pairs = zip(partners.tolist(), windows, strict=True)
        patches = [view[partner, *window].copy("K") for partner, window in pairs]
        for image, window, patch in zip(view, windows, patches, strict=True):
            image[window] = patch
        return images, 1 - (stops - starts).prod(axis=1) / size.prod()
