"""Resizes, with a crop first or without. They read their source where it lies."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np

from mploader import checks
from mploader.blocks import columns
from mploader.blocks.columns import Column
from mploader.blocks.draws import Draws
from mploader.blocks.regions import Regions
from mploader.blocks.resampling import METHODS
from mploader.formats.pictures import MAX_PIXELS
from mploader.transforms.base import in_groups
from mploader.transforms.forms import Layout
from mploader.vision.base import BlockTransform, Inter, Size, integers, interval, uniforms
from mploader.vision.decoding import Decode, PillowImages


class Resizing(BlockTransform, abstract=True):
    """Edits a description of images of any sizes."""

    moves_pixels = True
    method: str

    def preload(self) -> None:
        sample: Any = Regions.of(np.zeros((1, 1, 1, 3), np.uint8))
        sample.resize(2, 2, self.method).settle()

    def for_pillow(self) -> Self:
        return self.but(method=f"pil{self.method}") if f"pil{self.method}" in METHODS else self

    def for_mask(self, fill: int) -> Any:
        return self.but(method="nearest" if self.method == "nearest" else "pilnearest")

    @abstractmethod
    def edit(self, draws: Draws, images: Regions) -> Column:
        """The images with the crop and the new size that this step asks for."""

    def column(self, draws: Draws, images: Column) -> Column:
        regions = Regions.of(images.images if isinstance(images, PillowImages) else images)
        return super().column(draws, images) if regions is None else self.edit(draws, regions)

    def images(self, draws: Draws, images: np.ndarray) -> Column:
        return columns.settle(self.column(draws, images))


class Resize(Resizing):
    """Scales to ``size``: (height, width), or one number for the shorter side."""

    saved_names: ClassVar = {"py_size": "size"}

    def __init__(self, size: Size, interpolation: Inter = Inter.LINEAR) -> None:
        self.size = integers("size", size, (1, 2), 1)
        self.keeps_shape = np.size(size) == 1
        self.method = METHODS[Inter(interpolation)]

    def targets(self, sizes: np.ndarray) -> np.ndarray:
        """The new height and width for each of ``sizes``."""
        if not self.keeps_shape:
            return np.broadcast_to(self.size, sizes.shape)
        targets = sizes * self.size[0] // np.maximum(sizes.min(axis=1, keepdims=True), 1)
        if targets.prod(axis=1).max() > MAX_PIXELS:
            raise ValueError(f"the result would have more than {MAX_PIXELS:,} pixels")
        return targets

    def edit(self, draws: Draws, images: Regions) -> Column:
        heights, widths = self.targets(images.sizes).T
        return images.resize(heights, widths, self.method)


class RandomResize(Resize):
    """``Resize`` with a filter drawn for each image: linear, nearest, cubic or area."""

    random = True
    methods: tuple[str, ...] = ("linear", "nearest", "cubic", "area")

    def __init__(self, size: Size) -> None:
        super().__init__(size)

    def for_mask(self, fill: int) -> Any:
        return self.but(methods=("pilnearest", "nearest", "pilnearest", "pilnearest"))

    def edit(self, draws: Draws, images: Regions) -> Column:
        choices, targets = draws.below(len(self.methods)), self.targets(images.sizes)

        def resize(rows: np.ndarray) -> list[Column]:
            heights, widths = targets[rows].T
            return [images.take(rows).resize(heights, widths, self.methods[choices[rows[0]]])]

        return in_groups([np.flatnonzero(choices == c) for c in np.unique(choices)], resize)[0]


class ResizedCrop(Resizing):
    """Keeps a window, and scales it to ``size``: a side, or (height, width)."""

    def __init__(
        self,
        top: int,
        left: int,
        height: int,
        width: int,
        size: Size,
        interpolation: Inter = Inter.BILINEAR,
    ) -> None:
        self.top, self.left = checks.integer("top", top), checks.integer("left", left)
        self.extent = checks.integer("height", height, 1), checks.integer("width", width, 1)
        self.height, self.width = integers("size", size, (1, 2), 1)
        self.method = METHODS[Inter(interpolation)]

    def edit(self, draws: Draws, images: Regions) -> Column:
        bottom, right = self.top + self.extent[0], self.left + self.extent[1]
        for height, width in images.sizes[(images.sizes < (bottom, right)).any(axis=1)]:
            raise ValueError(
                f"the crop needs {bottom} x {right} pixels, but the image has {height} x {width}"
            )
        window = images.crop(self.top, self.left, *self.extent)
        return window.resize(self.height, self.width, self.method)


class RandomResizedCrop(Resizing):
    """Keeps a random window, and scales it to ``size``: a side, or (height, width).

    The window's share of the area is uniform in ``scale``, and its width over its height is
    log-uniform in ``ratio``. If ``max_attempts`` draws do not fit, the middle is kept.
    """

    random = True

    def __init__(
        self,
        size: Size,
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        interpolation: Inter = Inter.BILINEAR,
        max_attempts: int = 10,
    ) -> None:
        self.height, self.width = integers("size", size, (1, 2), 1)
        self.scale, self.ratio = interval("scale", scale, 0), interval("ratio", ratio, 1e-6)
        self.method = METHODS[Inter(interpolation)]
        self.max_attempts = checks.integer("max_attempts", max_attempts, 1, 1000)

    def windows(self, draws: Draws, sizes: np.ndarray) -> tuple[np.ndarray, ...]:
        """Tops, lefts, heights and widths."""
        units = uniforms(draws, 2 + 2 * self.max_attempts)
        extent, found = random_extents(units[2:], sizes, self.scale, self.ratio)
        corner = (units[:2] * (sizes.T - extent + 1)).astype(np.int64)
        if not found.all():
            heights, widths = sizes.T
            middle = np.rint([widths / self.ratio[0], heights * self.ratio[1]]).astype(np.int64)
            middle = np.minimum(np.maximum(middle, 1), sizes.T)
            extent = np.where(found, extent, middle)
            corner = np.where(found, corner, (sizes.T - middle) // 2)
        return (*corner, *extent)

    def edit(self, draws: Draws, images: Regions) -> Column:
        window = images.crop(*self.windows(draws, images.sizes))
        return window.resize(self.height, self.width, self.method)


class RandomCropDecodeResize(RandomResizedCrop):
    """``Decode`` and then ``RandomResizedCrop``, which fuse just the same when written apart."""

    decode: Decode
    reads_axes, gives = False, Layout.LAST

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls, *args, **kwargs)
        self.decode = Decode()  # with an index of its own
        return self

    def preload(self) -> None:
        self.decode.preload()
        super().preload()

    def for_mask(self, fill: int) -> Any:
        raise TypeError("for a mask, write Decode and RandomResizedCrop as two steps")

    def column_of(self, value: Any) -> Column:
        return self.decode.column_of(value)

    def act(self, draws: Draws, values: list[Column]) -> list[Column]:
        return super().act(draws, self.decode.apply(draws, values))


def random_extents(
    units: np.ndarray,
    sizes: np.ndarray,
    scale: Sequence[float],
    ratio: Sequence[float],
    spare: int = 0,
) -> tuple[np.ndarray, np.ndarray]:
    """Heights and widths (2, rows) of the first attempt that fits, and whether one did.

    ``units`` has two rows for each attempt. One fits if it leaves ``spare`` pixels each way.
    """
    areas = (scale[0] + units[::2] * (scale[1] - scale[0])) * sizes.prod(axis=1)
    ratios = ratio[0] * np.exp(units[1::2] * math.log(ratio[1] / ratio[0]))
    extents = np.rint(np.sqrt([areas / ratios, areas * ratios]))
    fits = ((extents > 0) & (extents <= sizes.T[:, None] - spare)).all(axis=0)
    first = extents[:, fits.argmax(axis=0), np.arange(len(sizes))]
    return first.astype(np.int64), fits.any(axis=0)
