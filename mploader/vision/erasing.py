"""Transforms that erase rectangles."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

import numpy as np

from mploader import checks
from mploader.columns import columns
from mploader.columns.columns import Column
from mploader.imaging.on_device import beside, dtype_of, in_rectangles
from mploader.imaging.pixels import USUAL_CHANNELS
from mploader.randomness.draws import Draws
from mploader.transforms.base import Placement
from mploader.transforms.forms import Forms, Layout
from mploader.vision.base import ImageTransform, interval, not_an_image, uniforms
from mploader.vision.resizing import random_extents

if TYPE_CHECKING:
    import torch


class _Erasing(ImageTransform):
    random, reads_axes = True, False
    planar: bool | None = None  # if that is known

    @abstractmethod
    def channels_first(self, shape: tuple[int, ...]) -> bool:
        """Whether an image has its channels first, where no earlier step shows that.

        Args:
            shape: The sizes of its last three axes.
        """

    @abstractmethod
    def erase(self, draws: Draws, images: np.ndarray) -> None:
        """Overwrite the rectangles in place.

        Args:
            draws: The source of each image's random numbers.
            images: A view of shape (rows, ..., height, width, channels).
        """

    def uniform(self, draws: Draws, *values: Column) -> Column:
        array = np.require(columns.materialize(values[0]), requirements="W")
        axis = self._channel_axis(array.shape)
        self.erase(draws, array[..., None] if axis is None else np.moveaxis(array, axis, -1))
        return array

    def _channel_axis(self, shape: tuple[int, ...]) -> int | None:
        if len(shape) < 3:
            raise not_an_image(shape[1:])
        if len(shape) == 3:
            return None
        return (
            -3 if (self.channels_first(shape[-3:]) if self.planar is None else self.planar) else -1
        )


def _looks_planar(shape: tuple[int, ...]) -> bool:
    return shape[0] <= USUAL_CHANNELS < shape[2]


class CutOut(_Erasing):
    """Sets random squares of an image to zero.

    Each is centred on a random pixel, so it may lie partly outside the image.

    Args:
        length: The side of each square, in pixels.
        num_patches: The number of squares, which may overlap.
        is_hwc: Whether the channels are last. After ``ToTensor`` or ``HWC2CHW`` they are known to
            be first, whatever this says.

    Example:
        >>> int((vision.CutOut(1)(np.ones((8, 8), np.uint8)) == 0).sum())
        1
    """

    def __init__(self, length: int, num_patches: int = 1, is_hwc: bool = True) -> None:
        self.length = checks.integer("length", length, 1)
        self.num_patches = checks.integer("num_patches", num_patches, 1)
        self.is_hwc = checks.flag("is_hwc", is_hwc)

    def taking(self, forms: Forms) -> Self:
        twin = super().taking(forms)
        twin.planar = twin.is_given(Layout.FIRST) or None
        twin.reads_axes = self.is_hwc and not twin.planar and not twin.is_given(Layout.UNKNOWN)
        return twin

    def channels_first(self, shape: tuple[int, ...]) -> bool:
        if _looks_planar(shape if self.is_hwc else shape[::-1]):
            raise ValueError(f"an image of shape {shape} needs is_hwc={not self.is_hwc}")
        return not self.is_hwc

    def erase(self, draws: Draws, images: np.ndarray) -> None:
        for _ in range(self.num_patches):
            starts = (
                np.array([draws.below(size) for size in images.shape[-3:-1]]) - self.length // 2
            )
            edges = *np.maximum(starts, 0).tolist(), *(starts + self.length).tolist()
            for row, (top, left, bottom, right) in enumerate(zip(*edges, strict=True)):
                images[row, ..., top:bottom, left:right, :] = 0


class RandomErasing(_Erasing):
    """Overwrites a random rectangle in some images.

    Where no earlier step shows where the channels are, they are taken to be first, unless only the
    last axis is short enough to hold them.

    Args:
        prob: The probability, from 0 to 1, that an image is changed.
        scale: The range (least, most) of the rectangle's share of the area, from 0 to 1.
        ratio: The range (least, most) of its width over its height, which is drawn log-uniformly.
        value: What to write: a number, one for each channel, or "random" for noise. The noise is
            standard normal in a float image, and uniform from 0 to 255 in any other.
        inplace: Whether a direct call changes the caller's array. It makes no difference in a
            pipeline.
        max_attempts: How many rectangles to draw, from 1 to 1000, in search of one that fits. If
            none does, the image is unchanged.

    Example:
        >>> erase = vision.RandomErasing(prob=1, scale=(0.25, 0.25), ratio=(1, 1))
        >>> int((erase(np.ones((8, 8), np.uint8)) == 0).sum())
        16
    """

    has_device_code = True

    def __init__(
        self,
        prob: float = 0.5,
        scale: Sequence[float] = (0.02, 0.33),
        ratio: Sequence[float] = (0.3, 3.3),
        value: float | Sequence[float] | str = 0,
        inplace: bool = False,
        max_attempts: int = 10,
    ) -> None:
        self.prob = checks.number("prob", prob, 0, 1)
        self.scale, self.ratio = interval("scale", scale, 0, 1), interval("ratio", ratio, 1e-6)
        self.value = None
        if isinstance(value, str):
            checks.choice("value", value, ["random"])
        else:
            self.value = np.array([checks.number("value", v) for v in np.ravel(value).tolist()])
            self.placement = Placement.CLOSING  # noise would have to cross the bus
        self.inplace = checks.flag("inplace", inplace)
        self.max_attempts = checks.integer("max_attempts", max_attempts, 1, 1000)

    def taking(self, forms: Forms) -> Self:
        twin = super().taking(forms)
        known = [layout for layout in (Layout.FIRST, Layout.LAST) if twin.is_given(layout)]
        # A batch of grey images reads rightly as channels first, and so is left to its shape.
        planes = any(form.batch_axes for form in forms) and known == [Layout.LAST]
        twin.planar = known[0] is Layout.FIRST if known and not planes else None
        return twin

    def column_of(self, value: object) -> Column:
        return np.asarray(value)[None] if self.inplace else super().column_of(value)

    def channels_first(self, shape: tuple[int, ...]) -> bool:
        return not _looks_planar(shape[::-1])

    def _value_for(self, channels: int, dtype: np.dtype) -> np.ndarray | None:
        if (value := self.value) is None:
            return None
        if len(value) not in (1, channels):
            raise ValueError(f"value has {len(value)} numbers for {channels} channels")
        if dtype.kind in "iu":
            limits = np.iinfo(dtype)
            if not limits.min <= value.min() <= value.max() <= limits.max:
                raise ValueError(f"an image of {dtype} cannot hold {value.tolist()}")
        return value.astype(dtype).squeeze()

    def _rectangles(
        self, draws: Draws, size: Sequence[int]
    ) -> tuple[np.ndarray, np.ndarray, Draws]:
        """The rows to change, their (top, left, bottom, right) as (4, n), and their later draws."""
        rows = np.flatnonzero(draws.chance(self.prob))
        draws, sizes = draws.take(rows), np.broadcast_to(size, (len(rows), 2))
        units = uniforms(draws, 2 + 2 * self.max_attempts)
        extents, found = random_extents(units[2:], sizes, self.scale, self.ratio, 1)
        starts = (units[:2] * (sizes.T - extents + 1)).astype(np.int64)
        return rows, np.vstack([starts, starts + extents * found]), draws

    def erase(self, draws: Draws, images: np.ndarray) -> None:
        value = self._value_for(images.shape[-1], images.dtype)
        rows, edges, draws = self._rectangles(draws, images.shape[-3:-1])
        each = zip(draws.bits().tolist(), rows.tolist(), *edges.tolist(), strict=True)
        for seed, row, top, left, bottom, right in each:
            patch = images[row, ..., top:bottom, left:right, :]
            patch[...] = _noise(seed, patch) if value is None else value

    def apply_on_device(self, draws: Draws, values: list[torch.Tensor]) -> list[torch.Tensor]:
        (given,), axis = values, self._channel_axis(values[0].shape)
        images = given[..., None] if axis is None else given.movedim(axis, -1)
        value = self._value_for(images.shape[-1], dtype_of(images))
        assert value is not None
        rows, found, _ = self._rectangles(draws, size := images.shape[-3:-1])
        edges = np.zeros((4, len(images)), np.int64)
        edges[:, rows] = found
        inside = in_rectangles(images, edges, size).view(-1, *[1] * (images.ndim - 4), *size, 1)
        images.copy_(beside(images, value).where(inside, images))
        return values


class Erase(RandomErasing):
    """Overwrites one fixed rectangle of an image. Any part of it outside the image is ignored.

    Args:
        top, left: The rectangle's first row and column.
        height, width: Its size in pixels.
        value: What to write: a number, or one for each channel.
        inplace: Whether a direct call changes the caller's array. It makes no difference in a
            pipeline.

    Example:
        >>> vision.Erase(0, 1, 1, 2, value=9)(np.uint8([[1, 2, 3], [4, 5, 6]])).tolist()
        [[1, 9, 9], [4, 5, 6]]
    """

    random, reads_axes = False, True

    def __init__(
        self,
        top: int,
        left: int,
        height: int,
        width: int,
        value: float | Sequence[float] = 0.0,
        inplace: bool = False,
    ) -> None:
        super().__init__(value=np.ravel(value).tolist(), inplace=inplace)
        self.placement = Placement.WORKER
        top, left = checks.integer("top", top), checks.integer("left", left)
        self.rows = slice(top, top + checks.integer("height", height, 1))
        self.across = slice(left, left + checks.integer("width", width, 1))

    def taking(self, forms: Forms) -> Self:
        return super().taking(forms).but(planar=False)

    def channels_first(self, shape: tuple[int, ...]) -> bool:
        return False

    def erase(self, draws: Draws, images: np.ndarray) -> None:
        images[..., self.rows, self.across, :] = self._value_for(images.shape[-1], images.dtype)


def _noise(seed: int, like: np.ndarray) -> np.ndarray:
    """Return noise shaped as ``like``: standard normal for floats, or else uniform in 0 to 255."""
    generator = np.random.default_rng(seed)
    if like.dtype.kind == "f":
        return generator.standard_normal(like.shape, np.float32)
    return generator.integers(0, 256, like.shape, np.uint8)
