"""Resizes, with a crop first or without. They read their source where it lies."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NoReturn, Self

import numpy as np

from mploader import checks
from mploader.columns import columns
from mploader.columns.columns import Column
from mploader.imaging.image_files import MAX_PIXELS
from mploader.imaging.motions import Cut, Motion
from mploader.imaging.regions import Regions
from mploader.imaging.resampling import METHODS
from mploader.randomness.draws import Draws
from mploader.transforms.base import in_groups
from mploader.transforms.forms import Layout
from mploader.vision.base import BlockTransform, Inter, Size, integers, interval, uniforms
from mploader.vision.decoding import Decode, PillowImages


class Resizing(BlockTransform, abstract=True):
    """The base of the resizes, which add a crop and a new size to a lazy column of images."""

    moves_pixels = True
    method: str

    def preload(self) -> None:
        sample = Regions.of(np.zeros((1, 1, 1, 3), np.uint8))
        assert sample is not None
        sample.resize(2, 2, self.method).materialize()

    def for_pillow(self) -> Self:
        return self.but(method=f"pil{self.method}") if f"pil{self.method}" in METHODS else self

    def for_mask(self, fill: int) -> Self:
        return self.but(method="nearest" if self.method == "nearest" else "pilnearest")

    @abstractmethod
    def edit(self, draws: Draws, images: Regions) -> Column:
        """Return the images with the crop and the new size that this transform asks for.

        Args:
            draws: The source of each image's random numbers.
            images: The lazy column, whose images may differ in size.
        """

    def column(self, draws: Draws, images: Column) -> Column:
        regions = Regions.of(images.images if isinstance(images, PillowImages) else images)
        return super().column(draws, images) if regions is None else self.edit(draws, regions)

    def images(self, draws: Draws, images: np.ndarray) -> Column:
        return columns.materialize(self.column(draws, images))


class Resize(Resizing):
    """Scales an image to a new size.

    Args:
        size: The result's (height, width) in pixels. One number is the length of the shorter side,
            and the image keeps its proportions.
        interpolation: The filter, an ``Inter`` or its name. ``Inter.PILLINEAR`` antialiases as
            torchvision does.

    Example:
        >>> image = np.zeros((20, 40, 3), np.uint8)
        >>> vision.Resize(10)(image).shape, vision.Resize((10, 10))(image).shape
        ((10, 20, 3), (10, 10, 3))
    """

    saved_names: ClassVar = {"py_size": "size"}

    def __init__(self, size: Size, interpolation: Inter | str = Inter.LINEAR) -> None:
        self.size = integers("size", size, (1, 2), 1)
        self.keeps_shape = np.size(size) == 1
        self.method = METHODS[Inter(interpolation)]

    def targets(self, sizes: np.ndarray) -> np.ndarray:
        """Return the new height and width of each image.

        Args:
            sizes: Their heights and widths now, as an array (images, 2).
        """
        if not self.keeps_shape:
            return np.broadcast_to(self.size, sizes.shape)
        targets = sizes * self.size[0] // np.maximum(sizes.min(axis=1, keepdims=True), 1)
        if targets.prod(axis=1).max() > MAX_PIXELS:
            raise ValueError(f"the result would have more than {MAX_PIXELS:,} pixels")
        return targets

    def edit(self, draws: Draws, images: Regions) -> Column:
        heights, widths = self.targets(images.sizes).T
        return images.resize(heights, widths, self.method)

    def motions(self, draws: Draws, sizes: np.ndarray) -> list[Motion]:
        targets = self.targets(sizes)
        return [Motion.scaling(targets / sizes, 0, targets)]


class RandomResize(Resize):
    """Scales an image to a fixed size with a random filter: linear, nearest, cubic or area.

    Args:
        size: The result's (height, width) in pixels. One number is the length of the shorter side,
            and the image keeps its proportions.

    Example:
        >>> vision.RandomResize(10)(np.zeros((20, 40, 3), np.uint8)).shape
        (10, 20, 3)
    """

    random = True
    methods: tuple[str, ...] = ("linear", "nearest", "cubic", "area")

    def __init__(self, size: Size) -> None:
        super().__init__(size)

    def for_mask(self, fill: int) -> Self:
        return self.but(methods=("pilnearest", "nearest", "pilnearest", "pilnearest"))

    def edit(self, draws: Draws, images: Regions) -> Column:
        choices, targets = draws.below(len(self.methods)), self.targets(images.sizes)

        def resize(rows: np.ndarray) -> list[Column]:
            heights, widths = targets[rows].T
            return [images.take(rows).resize(heights, widths, self.methods[choices[rows[0]]])]

        return in_groups([np.flatnonzero(choices == c) for c in np.unique(choices)], resize)[0]


class ResizedCrop(Resizing):
    """Keeps a fixed window of an image, and scales it to a new size.

    Args:
        top, left: The window's first row and column.
        height, width: The window's size in pixels.
        size: The result's (height, width) in pixels, or one number for a square.
        interpolation: The filter, an ``Inter`` or its name. ``Inter.PILLINEAR`` antialiases as
            torchvision does.

    Raises:
        ValueError: When it runs, if the window reaches outside the image.

    Example:
        >>> zoom = vision.ResizedCrop(0, 1, 1, 2, (1, 4), vision.Inter.NEAREST)
        >>> zoom(np.uint8([[1, 2, 3], [4, 5, 6]])).tolist()
        [[2, 2, 3, 3]]
    """

    def __init__(
        self,
        top: int,
        left: int,
        height: int,
        width: int,
        size: Size,
        interpolation: Inter | str = Inter.BILINEAR,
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

    def motions(self, draws: Draws, sizes: np.ndarray) -> list[Motion]:
        windows = np.tile((self.top, self.left, *self.extent), (len(sizes), 1))
        return [_zoom(windows, self.height, self.width)]


def _zoom(windows: np.ndarray, height: int, width: int) -> Motion:
    """The motion that fills a new size with each window of (top, left, height, width)."""
    sizes = np.tile((height, width), (len(windows), 1))
    scale = sizes / windows[:, 2:]
    return Motion.scaling(scale, -windows[:, :2] * scale, sizes, Cut.CLIP)


class RandomResizedCrop(Resizing):
    """Keeps a window of random size, shape and place, and scales it to a fixed size.

    Args:
        size: The result's (height, width) in pixels, or one number for a square.
        scale: The range (least, most) of the window's share of the image's area.
        ratio: The range (least, most) of the window's width over its height, which is drawn
            log-uniformly.
        interpolation: The filter, an ``Inter`` or its name. ``Inter.PILLINEAR`` antialiases as
            torchvision does.
        max_attempts: How many windows to draw, from 1 to 1000, in search of one that fits. If none
            does, the largest middle window within ``ratio`` is kept.

    Example:
        >>> vision.RandomResizedCrop(16)(np.zeros((30, 40, 3), np.uint8)).shape
        (16, 16, 3)
    """

    random = True

    def __init__(
        self,
        size: Size,
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        interpolation: Inter | str = Inter.BILINEAR,
        max_attempts: int = 10,
    ) -> None:
        self.height, self.width = integers("size", size, (1, 2), 1)
        self.scale, self.ratio = interval("scale", scale, 0), interval("ratio", ratio, 1e-6)
        self.method = METHODS[Inter(interpolation)]
        self.max_attempts = checks.integer("max_attempts", max_attempts, 1, 1000)

    def windows(self, draws: Draws, sizes: np.ndarray) -> tuple[np.ndarray, ...]:
        """Draw a window for each image, and return their tops, lefts, heights and widths.

        Args:
            draws: The source of each image's random numbers.
            sizes: The images' heights and widths, as an array (images, 2).
        """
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

    def motions(self, draws: Draws, sizes: np.ndarray) -> list[Motion]:
        return [_zoom(np.array(self.windows(draws, sizes)).T, self.height, self.width)]


class RandomCropDecodeResize(RandomResizedCrop):
    """Decodes the bytes of an image file, and then applies ``RandomResizedCrop``.

    Only the window of a JPEG is decoded. ``Decode`` followed by ``RandomResizedCrop`` is as quick.

    Args:
        size: The result's (height, width) in pixels, or one number for a square.
        scale: The range (least, most) of the window's share of the image's area.
        ratio: The range (least, most) of the window's width over its height, which is drawn
            log-uniformly.
        interpolation: The filter, an ``Inter`` or its name. ``Inter.PILLINEAR`` antialiases as
            torchvision does.
        max_attempts: How many windows to draw, from 1 to 1000, in search of one that fits. If none
            does, the largest middle window within ``ratio`` is kept.

    Raises:
        ValueError: When it runs, if the file is damaged, too large or in no known format.

    Example:
        >>> from PIL import Image
        >>> Image.new("RGB", (40, 30), "red").save("red.bmp")
        >>> vision.RandomCropDecodeResize(16)(np.fromfile("red.bmp", np.uint8)).shape
        (16, 16, 3)
    """

    decode: Decode
    reads_axes, gives = False, Layout.LAST

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        self = super().__new__(cls, *args, **kwargs)
        self.decode = Decode()  # with an index of its own
        return self

    def preload(self) -> None:
        self.decode.preload()
        super().preload()

    def for_mask(self, fill: int) -> NoReturn:
        raise TypeError("for boxes or a mask, write Decode and RandomResizedCrop as two steps")

    def column_of(self, value: object) -> Column:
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
    """Return the heights and widths (2, rows) of the first attempt that fits, and whether one did.

    ``units`` holds uniform random numbers, two rows for each attempt. An attempt fits if it leaves
    ``spare`` pixels each way.
    """
    areas = (scale[0] + units[::2] * (scale[1] - scale[0])) * sizes.prod(axis=1)
    ratios = ratio[0] * np.exp(units[1::2] * math.log(ratio[1] / ratio[0]))
    extents = np.rint(np.sqrt([areas / ratios, areas * ratios]))
    fits = ((extents > 0) & (extents <= sizes.T[:, None] - spare)).all(axis=0)
    first = extents[:, fits.argmax(axis=0), np.arange(len(sizes))]
    return first.astype(np.int64), fits.any(axis=0)
