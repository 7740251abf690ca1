"""Transforms that mix the images of a batch, and their labels with them."""

from __future__ import annotations

import math
from abc import abstractmethod
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mploader import checks
from mploader.columns import columns
from mploader.columns.columns import Column
from mploader.declared import Option
from mploader.imaging.on_device import beside, dtype_of, in_rectangles
from mploader.imaging.resampling import rounded
from mploader.randomness.draws import Draws
from mploader.transforms.base import Placement, Transform
from mploader.vision.axes import Shape

if TYPE_CHECKING:
    import torch


class ImageBatchFormat(Option):
    """Where a batch of images has its channels.

    ``NHWC`` is (images, height, width, channels), and ``NCHW`` is (images, channels, height,
    width).

    Example:
        >>> vision.CutMixBatch(vision.ImageBatchFormat.NCHW)
        CutMixBatch(image_batch_format=ImageBatchFormat.NCHW)
    """

    NHWC, NCHW = range(2)


class _Mix(NamedTuple):
    """One batch's draws. Each image of ``order`` takes from the next, in a ring."""

    order: np.ndarray
    shares: np.ndarray  # of each image that stay its own, or one for all
    edges: np.ndarray | None = None  # of what is pasted: tops, lefts, bottoms and rights

    @property
    def partners(self) -> np.ndarray:
        return np.roll(self.order, -1)[np.argsort(self.order)]

    def label_shares(self, axes: int) -> np.ndarray:
        return self.shares.astype(np.float32).reshape(-1, *[1] * (axes - 1))


class _Mixing(Transform):
    random = keeps_form = has_device_code = True
    inputs = outputs = 2
    placement = Placement.CLOSING

    def __init__(self, alpha: float = 1.0) -> None:
        self.alpha = checks.number("alpha", alpha, 1e-6, 1e30)

    @abstractmethod
    def _draw(self, generator: np.random.Generator, shape: Shape) -> _Mix: ...

    @abstractmethod
    def _mix(self, images: np.ndarray, mix: _Mix) -> None: ...

    @abstractmethod
    def _mixed(self, images: torch.Tensor, partners: torch.Tensor, mix: _Mix) -> torch.Tensor: ...

    def preload(self) -> None:
        self(np.zeros((2, 1, 1), np.float32), np.zeros((2, 1)))

    def _checked_draw(self, seed: int, images: Shape, labels: Shape) -> _Mix:
        if len(images) not in (3, 4, 5) or len(labels) < 2 or images[0] != labels[0]:
            raise ValueError(
                "it takes a batch of images and a batch of one-hot labels, not the shapes "
                f"{images} and {labels}. Put it after OneHot and batch()."
            )
        return self._draw(np.random.default_rng(seed), images)

    def apply(self, draws: Draws, values: list[Column]) -> list[Column]:
        images, mixed = columns.materialize(values[0]), []
        batches = columns.rows(images)
        if not all(batch.flags.carray for batch in batches):
            images = batches = [batch.copy() for batch in batches]
        rows = zip(draws.bits().tolist(), batches, columns.rows(values[1]), strict=True)
        for seed, batch, labels in rows:
            self._mix(batch, mix := self._checked_draw(seed, batch.shape, labels.shape))
            shares, labels = mix.label_shares(labels.ndim), labels.astype(np.float32, copy=False)
            mixed.append(shares * labels + (1 - shares) * labels[mix.partners])
        return [images, mixed]

    def apply_on_device(self, draws: Draws, values: list[torch.Tensor]) -> list[torch.Tensor]:
        images, labels = values[0], values[1].float()
        for seed, batch, own in zip(draws.bits().tolist(), images, labels, strict=True):
            mix = self._checked_draw(seed, tuple(batch.shape), tuple(own.shape))
            partners, shares = beside(own, mix.partners), beside(own, mix.label_shares(own.ndim))
            batch.copy_(self._mixed(batch, batch[partners], mix))
            own.copy_(shares * own + (1 - shares) * own[partners])
        return [images, labels]


class MixUpBatch(_Mixing):
    """Blends each image with another of its batch, and their labels likewise (mixup).

    It takes two columns, the images and their one-hot labels, so it goes after ``OneHot`` and
    ``batch``. The images keep their dtype, and the labels become float32. They may be clips.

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

    def _draw(self, generator: np.random.Generator, shape: Shape) -> _Mix:
        order = generator.permutation(shape[0])
        return _Mix(order, np.array([generator.beta(self.alpha, self.alpha)]))

    @staticmethod
    def _factors(dtype: np.dtype, mix: _Mix) -> np.ndarray:
        """For an image and its partner, and what rounds their sum, in the dtype to work in."""
        number = np.float32 if dtype in (np.uint8, np.float32) else np.float64
        return np.array([mix.shares[0], 1 - mix.shares[0], 0.5 * (dtype == np.uint8)], number)

    def _mix(self, images: np.ndarray, mix: _Mix) -> None:
        from mploader.kernels.image.mixing import blend

        flat, factors = images.reshape(len(images), -1), self._factors(images.dtype, mix)
        values = flat if factors.dtype == np.float32 else flat.astype(np.float64)
        blend(values, mix.order, values[mix.order[0]].copy(), *factors)
        if values is not flat:
            flat[:] = rounded(values, flat.dtype)

    def _mixed(self, images: torch.Tensor, partners: torch.Tensor, mix: _Mix) -> torch.Tensor:
        dtype = dtype_of(images)
        own, other, half = beside(images, self._factors(dtype, mix))[:, None]
        blended = images * own + partners * other
        return (
            blended + half
            if dtype == np.uint8
            else blended
            if dtype.kind == "f"
            else blended.round()
        )


class CutMixBatch(_Mixing):
    """Pastes into each image a rectangle from another of its batch, and mixes their labels.

    It takes two columns, the images and their one-hot labels, so it goes after ``OneHot`` and
    ``batch``. The labels become float32, and are mixed by the area that was really pasted. In
    a batch of clips, every frame of a clip gets the same rectangle.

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

    def _size(self, shape: Shape) -> Shape:
        """The images' height and width."""
        if len(shape) == 5:  # clips
            return self._size((shape[0], *shape[2:]))
        if len(shape) == 4:
            channels, other = (shape[axis] for axis in ((1, 3) if self.planar else (3, 1)))
            if channels > 4 >= other:
                name = "NHWC" if self.planar else "NCHW"
                raise ValueError(f"a batch of shape {shape} needs ImageBatchFormat.{name}")
        return shape[-2:] if self.planar else shape[1:3]

    def _draw(self, generator: np.random.Generator, shape: Shape) -> _Mix:
        count, size = shape[0], np.array(self._size(shape))[:, None]
        order = generator.permutation(count)
        units, shares = generator.random((3, count)), generator.beta(self.alpha, self.alpha, count)
        shares[units[2] >= self.prob] = 1
        extents = (np.sqrt(1 - shares) * size).astype(np.int64)
        starts = (units[:2] * size).astype(np.int64) - extents // 2
        starts, ends = np.maximum(starts, 0), np.minimum(starts + extents, size)
        return _Mix(order, 1 - (ends - starts).prod(0) / size.prod(), np.vstack([starts, ends]))

    def _mix(self, images: np.ndarray, mix: _Mix) -> None:
        from mploader.kernels.image.mixing import paste

        height, width = self._size(images.shape)
        planes = math.prod(images.shape[1 : -2 if self.planar or images.ndim == 3 else -3])
        lines = images.reshape(len(images), planes, height, -1).view(np.uint8)
        paste(lines, mix.order, lines[mix.order[0]].copy(), width, mix.edges)

    def _mixed(self, images: torch.Tensor, partners: torch.Tensor, mix: _Mix) -> torch.Tensor:
        assert mix.edges is not None
        inside = in_rectangles(images, mix.edges, self._size(images.shape))
        inside = inside if images.ndim == 3 else inside.unsqueeze(1 if self.planar else 3)
        return partners.where(inside.unsqueeze(1) if images.ndim == 5 else inside, images)
