"""Crops, pads and flips: transforms that move pixels without changing them."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from mploader import checks
from mploader.columns import columns
from mploader.columns.columns import Column
from mploader.declared import Option
from mploader.imaging.motions import Cut, Motion
from mploader.imaging.padded import padded
from mploader.imaging.pixel_steps import PerImage
from mploader.imaging.pixels import Pixels
from mploader.imaging.regions import Regions
from mploader.randomness.draws import Draws
from mploader.transforms.base import Transform
from mploader.transforms.forms import Forms
from mploader.vision.axes import View
from mploader.vision.base import OnImages, Size, colour, integers
from mploader.vision.fused import PixelTransform


class Border(Option):
    """What an image is padded with.

    ``CONSTANT`` is one colour, and ``EDGE`` repeats the outermost pixel. ``REFLECT`` mirrors the
    image without repeating that pixel, and ``SYMMETRIC`` mirrors it with it.

    Example:
        >>> for border in vision.Border:
        ...     print(border.name, vision.Pad((2, 0), padding_mode=border)(np.uint8([[1, 2, 3]])))
        CONSTANT [[0 0 1 2 3 0 0]]
        EDGE [[1 1 1 2 3 3 3]]
        REFLECT [[3 2 1 2 3 2 1]]
        SYMMETRIC [[2 1 1 2 3 3 2]]
    """

    CONSTANT, EDGE, REFLECT, SYMMETRIC = range(4)


class _Framing(PixelTransform):
    moves_pixels = True
    fill: tuple[int, ...] = (0,)


class _Padding(_Framing):
    mode = "constant"
    margins: tuple[int, ...] = (0, 0, 0, 0)

    def margins_of(self, sizes: np.ndarray) -> np.ndarray:
        """Return the left, top, right and bottom that are added to each image, as (images, 4).

        Args:
            sizes: The images' heights and widths, as an array (images, 2).
        """
        return np.tile(self.margins, (len(sizes), 1))

    def _padded(self, images: Pixels) -> Pixels:
        (margins,) = self.margins_of(np.array([[images.height, images.width]])).tolist()
        return images.pad(margins, self.mode, self.fill)

    def _padded_at_source(self, images: Column) -> Regions | None:
        """Return the padded images, if a crop of them can still be cut at their source."""
        varied = isinstance(images, Regions) or columns.row_shape(images) is None
        if not varied or (regions := Regions.of(images)) is None:
            return None
        margins = self.margins_of(regions.sizes)
        # Images of one size are padded quicker by the fused pass.
        suits = not margins.any() or (self.mode == "constant" and regions.row_shape is None)
        return padded(regions, margins, self.fill) if suits else None

    def motions(self, draws: Draws, sizes: np.ndarray) -> list[Motion]:
        return [padding_motion(sizes, self.margins_of(sizes))]


def padding_motion(sizes: np.ndarray, margins: np.ndarray) -> Motion:
    return Motion.scaling(1, margins[:, (1, 0)], sizes + margins[:, (1, 0)] + margins[:, (3, 2)])


class Pad(_Padding):
    """Adds a margin round an image.

    Args:
        padding: The margin in pixels: one number for all sides, (left and right, top and bottom),
            or (left, top, right, bottom).
        fill_value: The colour for ``Border.CONSTANT``: a level from 0 to 255, or (red, green,
            blue).
        padding_mode: What to pad with, a ``Border`` or its name.

    Example:
        >>> vision.Pad((1, 0, 2, 0), fill_value=9)(np.uint8([[1, 2]])).tolist()
        [[9, 1, 2, 9, 9]]
    """

    def __init__(
        self, padding: Size, fill_value: Size = 0, padding_mode: Border | str = Border.CONSTANT
    ) -> None:
        self.margins = integers("padding", padding, (1, 2, 4))
        self.fill = colour("fill_value", fill_value)
        self.mode = Border(padding_mode).name.lower()

    def column(self, draws: Draws, images: Column) -> Column:
        return self._padded_at_source(images) or super().column(draws, images)

    def edit(self, draws: Draws, images: Pixels) -> Pixels:
        return self._padded(images)


class PadToSize(Pad):
    """Pads an image to a fixed size.

    Args:
        size: The result's (height, width) in pixels, or one number for a square.
        offset: Where the image's corner goes: (top, left), or one number for both. None puts the
            image in the middle.
        fill_value: The colour for ``Border.CONSTANT``: a level from 0 to 255, or (red, green,
            blue).
        padding_mode: What to pad with, a ``Border`` or its name.

    Raises:
        ValueError: When it runs, if the image does not fit.

    Example:
        >>> vision.PadToSize((2, 3), offset=0)(np.uint8([[1, 2]])).tolist()
        [[1, 2, 0], [0, 0, 0]]
    """

    def __init__(
        self,
        size: Size,
        offset: Size | None = None,
        fill_value: Size = 0,
        padding_mode: Border | str = Border.CONSTANT,
    ) -> None:
        super().__init__(0, fill_value, padding_mode)
        self.size = integers("size", size, (1, 2), 1)
        self.offset = None if offset is None else integers("offset", offset, (1, 2))

    def margins_of(self, sizes: np.ndarray) -> np.ndarray:
        spare = self.size - sizes
        before = np.tile(self.offset, (len(sizes), 1)) if self.offset else spare // 2
        for height, width in sizes[((before > spare) | (spare < 0)).any(axis=1)]:
            raise ValueError(
                f"an image of {height} x {width} does not fit in the size {self.size}"
                + (f" at the offset {self.offset}" if self.offset else "")
            )
        return np.hstack([before[:, ::-1], (spare - before)[:, ::-1]])


class _Cropping(_Padding):
    """Keeps ``height`` by ``width`` pixels, from ``corner`` of the ``padded`` image."""

    height: int
    width: int
    top = left = 0  # the least that the corner can be

    @abstractmethod
    def corner(self, draws: Draws, height: PerImage, width: PerImage) -> tuple[PerImage, PerImage]:
        """Return the crop's top and left, each as a number or an array with one for each image.

        Args:
            draws: The source of each image's random numbers.
            height, width: The size of the padded images, as numbers or as such arrays.
        """

    def padded(self, images: Pixels) -> Pixels:
        """Return the images with any padding that comes before the crop.

        Args:
            images: The images as they arrive.
        """
        return images

    def motions(self, draws: Draws, sizes: np.ndarray) -> list[Motion]:
        (padding,) = super().motions(draws, sizes)
        top, left = self.corner(draws, *padding.sizes.T)
        padding.matrices[:, 0, 2] -= left
        padding.matrices[:, 1, 2] -= top
        kept = np.tile((self.height, self.width), (len(sizes), 1))
        return [Motion(padding.matrices, kept, Cut.CLIP)]

    def column(self, draws: Draws, images: Column) -> Column:
        regions = self._padded_at_source(images)
        needed = self.top + self.height, self.left + self.width
        if regions is None or (regions.sizes < needed).any():
            return super().column(draws, images)
        return regions.crop(*self.corner(draws, *regions.sizes.T), self.height, self.width)

    def edit(self, draws: Draws, images: Pixels) -> Pixels:
        images, bottom, right = self.padded(images), self.top + self.height, self.left + self.width
        if bottom > images.height or right > images.width:
            raise ValueError(
                f"the crop needs {bottom} x {right} pixels, but the image has "
                f"{images.height} x {images.width}. Pad or resize it first"
                + (", or give pad_if_needed=True." if self.random else ".")
            )
        return images.crop(
            *self.corner(draws, images.height, images.width), self.height, self.width
        )


class RandomCrop(_Cropping):
    """Keeps a window of an image at a random place, after any padding.

    Args:
        size: The result's (height, width) in pixels, or one number for a square.
        padding: A margin to add first, in pixels: one number for all sides, (left and right, top
            and bottom), or (left, top, right, bottom). None adds none.
        pad_if_needed: Whether an image that is still too small is padded at the bottom and right.
        fill_value: The colour for ``Border.CONSTANT``: a level from 0 to 255, or (red, green,
            blue).
        padding_mode: What to pad with, a ``Border`` or its name.

    Raises:
        ValueError: When it runs, if the image is too small and ``pad_if_needed`` is not set.

    Example:
        >>> crop = vision.RandomCrop((1, 2))
        >>> sorted({str(crop(np.uint8([[1, 2, 3]]))) for _ in range(50)})
        ['[[1 2]]', '[[2 3]]']
    """

    random = True

    def __init__(
        self,
        size: Size,
        padding: Size | None = None,
        pad_if_needed: bool = False,
        fill_value: Size = 0,
        padding_mode: Border | str = Border.CONSTANT,
    ) -> None:
        self.height, self.width = integers("size", size, (1, 2), 1)
        pad = Pad(0 if padding is None else padding, fill_value, padding_mode)
        self.margins, self.mode, self.fill = pad.margins, pad.mode, pad.fill
        self.pad_if_needed = checks.flag("pad_if_needed", pad_if_needed)

    def margins_of(self, sizes: np.ndarray) -> np.ndarray:
        margins = super().margins_of(sizes)
        if self.pad_if_needed:
            missing = (self.width, self.height) - sizes[:, ::-1] - margins[:, :2]
            margins[:, 2:] = np.maximum(margins[:, 2:], missing)
        return margins

    def padded(self, images: Pixels) -> Pixels:
        images = images.pad(self.margins, self.mode, self.fill)
        if not self.pad_if_needed:
            return images
        missing = max(self.width - images.width, 0), max(self.height - images.height, 0)
        return images.pad((0, 0, *missing), self.mode, self.fill)

    def corner(self, draws: Draws, height: PerImage, width: PerImage) -> tuple[PerImage, PerImage]:
        return draws.below(height - self.height + 1), draws.below(width - self.width + 1)


class CenterCrop(_Cropping):
    """Keeps the middle of an image. One that is too small is padded with zeros.

    Args:
        size: The result's (height, width) in pixels, or one number for a square.

    Example:
        >>> vision.CenterCrop((1, 2))(np.uint8([[1, 2, 3, 4]])).tolist()
        [[2, 3]]
    """

    def __init__(self, size: Size) -> None:
        self.height, self.width = integers("size", size, (1, 2), 1)

    def margins_of(self, sizes: np.ndarray) -> np.ndarray:
        missing = np.maximum((self.width, self.height) - sizes[:, ::-1], 0)
        return np.hstack([missing - missing // 2, missing // 2])

    def padded(self, images: Pixels) -> Pixels:
        fits = images.height >= self.height and images.width >= self.width
        return images if fits else self._padded(images)

    def corner(self, draws: Draws, height: PerImage, width: PerImage) -> tuple[PerImage, PerImage]:
        return (height - self.height) // 2, (width - self.width) // 2


class Crop(_Cropping):
    """Keeps a fixed window of an image.

    Args:
        coordinates: The window's first row and column, (top, left).
        size: The result's (height, width) in pixels, or one number for a square.

    Raises:
        ValueError: When it runs, if the window reaches outside the image.

    Example:
        >>> vision.Crop((1, 0), (1, 2))(np.uint8([[1, 2, 3], [4, 5, 6]])).tolist()
        [[4, 5]]
    """

    def __init__(self, coordinates: Sequence[int], size: Size) -> None:
        self.top, self.left = integers("coordinates", coordinates, (2,))
        self.height, self.width = integers("size", size, (1, 2), 1)

    def corner(self, draws: Draws, height: PerImage, width: PerImage) -> tuple[PerImage, PerImage]:
        return self.top, self.left

    @classmethod
    def from_mindspore(cls, saved: dict[str, Any], dialect: str) -> dict[str, Any]:
        return saved | {"coordinates": saved["coordinates"][::-1]}  # written as (left, top)


class _Corner(_Cropping):
    def __init__(self, size: Size, down: float, across: float) -> None:
        self.height, self.width = integers("size", size, (1, 2), 1)
        self.shares = down, across

    def corner(self, draws: Draws, height: PerImage, width: PerImage) -> tuple[PerImage, PerImage]:
        down, across = (
            (height - self.height) * self.shares[0],
            (width - self.width) * self.shares[1],
        )
        return np.rint(down).astype(np.int64), np.rint(across).astype(np.int64)


class FiveCrop(OnImages):
    """Gives five columns: the top left, top right, bottom left, bottom right and middle crops.

    Args:
        size: Each crop's (height, width) in pixels, or one number for a square.

    Raises:
        ValueError: When it runs, if the image is smaller than that.

    Example:
        >>> image = np.uint8([[1, 2, 3], [4, 5, 6], [7, 8, 9]])
        >>> [crop.item() for crop in vision.FiveCrop(1)(image)]
        [1, 3, 7, 9, 5]
    """

    outputs: ClassVar[int] = 5

    def __init__(self, size: Size) -> None:
        places = (0, 0), (0, 1), (1, 0), (1, 1), (0.5, 0.5)
        self.crops = [_Corner(size, *place) for place in places]

    def given(self, forms: Forms) -> tuple[Transform, Forms]:
        (form,), move = self.crops[0].given(forms[:1])[1], self.move()
        return self.taking(forms), tuple(form.moved((move, n)) for n in range(self.outputs))

    def act(self, draws: Draws, values: list[Column]) -> list[Column]:
        view = View(values[0], self.forms[0])
        return list(map(view.restored, self.apply(draws, [view.images])))

    def apply(self, draws: Draws, values: list[Column]) -> list[Column]:
        images = columns.materialize(values[0])
        return [columns.materialize(crop.column(draws, images)) for crop in self.crops]

    @classmethod
    def from_mindspore(cls, saved: dict[str, Any], dialect: str) -> dict[str, Any]:
        return {"size": saved["size"]}


class TenCrop(FiveCrop):
    """Gives ten columns: ``FiveCrop``'s of the image, and then those of the flipped image.

    Args:
        size: Each crop's (height, width) in pixels, or one number for a square.
        use_vertical_flip: Whether the flip swaps top and bottom. If not, it swaps left and right.

    Raises:
        ValueError: When it runs, if the image is smaller than ``size``.

    Example:
        >>> image = np.uint8([[1, 2, 3], [4, 5, 6], [7, 8, 9]])
        >>> [crop.item() for crop in vision.TenCrop(1)(image)]
        [1, 3, 7, 9, 5, 3, 1, 9, 7, 5]
    """

    outputs = 10

    def __init__(self, size: Size, use_vertical_flip: bool = False) -> None:
        super().__init__(size)
        vertical = checks.flag("use_vertical_flip", use_vertical_flip)
        self.flip = VerticalFlip() if vertical else HorizontalFlip()

    def apply(self, draws: Draws, values: list[Column]) -> list[Column]:
        images = [columns.materialize(values[0])]
        return super().apply(draws, images) + super().apply(draws, self.flip.apply(draws, images))

    @classmethod
    def from_mindspore(cls, saved: dict[str, Any], dialect: str) -> dict[str, Any]:
        return {key: saved[key] for key in ("size", "use_vertical_flip")}


class _Flip(_Framing):
    axes: ClassVar[tuple[int, int]]  # whether y and x are reversed
    prob = 1.0

    def motions(self, draws: Draws, sizes: np.ndarray) -> list[Motion]:
        flipped = draws.chance(self.prob)[:, None] * self.axes
        return [Motion.scaling(1 - 2 * flipped, flipped * sizes, sizes)]


class HorizontalFlip(_Flip):
    """Mirrors an image from left to right.

    Example:
        >>> vision.HorizontalFlip()(np.uint8([[1, 2], [3, 4]])).tolist()
        [[2, 1], [4, 3]]
    """

    axes = 0, 1

    def edit(self, draws: Draws, images: Pixels) -> Pixels:
        return images.flip_horizontally()


class VerticalFlip(_Flip):
    """Mirrors an image from top to bottom.

    Example:
        >>> vision.VerticalFlip()(np.uint8([[1, 2], [3, 4]])).tolist()
        [[3, 4], [1, 2]]
    """

    axes = 1, 0

    def edit(self, draws: Draws, images: Pixels) -> Pixels:
        return images.flip_vertically()


class _RandomFlip(_Flip):
    random = True

    def __init__(self, prob: float = 0.5) -> None:
        self.prob = checks.number("prob", prob, 0, 1)


class RandomHorizontalFlip(_RandomFlip):
    """Mirrors some images from left to right.

    Args:
        prob: The probability, from 0 to 1, that an image is changed.

    Example:
        >>> vision.RandomHorizontalFlip(prob=1)(np.uint8([[1, 2], [3, 4]])).tolist()
        [[2, 1], [4, 3]]
    """

    axes = 0, 1

    def edit(self, draws: Draws, images: Pixels) -> Pixels:
        return images.flip_horizontally(draws.chance(self.prob))


class RandomVerticalFlip(_RandomFlip):
    """Mirrors some images from top to bottom.

    Args:
        prob: The probability, from 0 to 1, that an image is changed.

    Example:
        >>> vision.RandomVerticalFlip(prob=1)(np.uint8([[1, 2], [3, 4]])).tolist()
        [[3, 4], [1, 2]]
    """

    axes = 1, 0

    def edit(self, draws: Draws, images: Pixels) -> Pixels:
        return images.flip_vertically(draws.chance(self.prob))
