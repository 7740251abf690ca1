"""Crops, pads and flips: transforms that move pixels without changing them."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from mploader import checks
from mploader.blocks import columns
from mploader.blocks.columns import Column
from mploader.blocks.draws import Draws
from mploader.blocks.pixels import Pixels
from mploader.blocks.regions import Regions
from mploader.declared import Option
from mploader.transforms.base import Transform
from mploader.transforms.forms import Forms
from mploader.vision.axes import View
from mploader.vision.base import OnImages, Size, colour, integers
from mploader.vision.fused import PixelTransform


class Border(Option):
    """Padding is one colour, the edge pixel, or a mirror image without or with the edge."""

    CONSTANT, EDGE, REFLECT, SYMMETRIC = range(4)


class _Framing(PixelTransform):
    moves_pixels = True
    fill: tuple[int, ...] = (0,)


class Pad(_Framing):
    """Pads by one number, (left and right, top and bottom), or (left, top, right, bottom)."""

    def __init__(
        self, padding: Size, fill_value: Size = 0, padding_mode: Border = Border.CONSTANT
    ) -> None:
        self.margins = integers("padding", padding, (1, 2, 4))
        self.fill = colour("fill_value", fill_value)
        self.mode = Border(padding_mode).name.lower()

    def edit(self, draws: Draws, images: Pixels) -> Pixels:
        return images.pad(self.margins, self.mode, self.fill)


class PadToSize(Pad):
    """Pads to ``size``, with the image in the middle or at the ``offset`` (top, left)."""

    def __init__(
        self,
        size: Size,
        offset: Size | None = None,
        fill_value: Size = 0,
        padding_mode: Border = Border.CONSTANT,
    ) -> None:
        super().__init__(0, fill_value, padding_mode)
        self.size = integers("size", size, (1, 2), 1)
        self.offset = None if offset is None else integers("offset", offset, (1, 2))

    def edit(self, draws: Draws, images: Pixels) -> Pixels:
        down, across = self.size[0] - images.height, self.size[1] - images.width
        top, left = self.offset or (down // 2, across // 2)
        if top > down or left > across or min(down, across) < 0:
            raise ValueError(
                f"an image of {images.height} x {images.width} does not fit in the size {self.size}"
                + (f" at the offset {self.offset}" if self.offset else "")
            )
        return images.pad((left, top, across - left, down - top), self.mode, self.fill)


class _Cropping(_Framing):
    """Keeps ``height`` by ``width`` pixels, from ``corner`` of the ``padded`` image."""

    height: int
    width: int
    top = left = 0  # the least that the corner can be
    margins: tuple[int, ...] = ()

    @abstractmethod
    def corner(self, draws: Draws, height: Any, width: Any) -> tuple[Any, Any]:
        """The top and left, in images of that size: numbers, or one for each."""

    def padded(self, images: Pixels) -> Pixels:
        """The images as they are just before the crop."""
        return images

    def column(self, draws: Draws, images: Column) -> Column:
        # Images of several sizes, and those still to be decoded or resized, are cut at the source.
        varied = isinstance(images, Regions) or columns.row_shape(images) is None
        regions = Regions.of(images) if varied and not any(self.margins) else None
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
    """Pads as ``Pad`` does, then keeps a random window of ``size``: a side, or (height, width).

    With ``pad_if_needed``, an image that is still too small is padded at the bottom and right.
    """

    random = True

    def __init__(
        self,
        size: Size,
        padding: Size | None = None,
        pad_if_needed: bool = False,
        fill_value: Size = 0,
        padding_mode: Border = Border.CONSTANT,
    ) -> None:
        self.height, self.width = integers("size", size, (1, 2), 1)
        pad = Pad(0 if padding is None else padding, fill_value, padding_mode)
        self.margins, self.mode, self.fill = pad.margins, pad.mode, pad.fill
        self.pad_if_needed = checks.flag("pad_if_needed", pad_if_needed)

    def padded(self, images: Pixels) -> Pixels:
        images = images.pad(self.margins, self.mode, self.fill)
        if not self.pad_if_needed:
            return images
        missing = max(self.width - images.width, 0), max(self.height - images.height, 0)
        return images.pad((0, 0, *missing), self.mode, self.fill)

    def corner(self, draws: Draws, height: Any, width: Any) -> tuple[Any, Any]:
        return draws.below(height - self.height + 1), draws.below(width - self.width + 1)


class CenterCrop(_Cropping):
    """Keeps the middle ``size`` pixels. A smaller image is padded with zeros."""

    def __init__(self, size: Size) -> None:
        self.height, self.width = integers("size", size, (1, 2), 1)

    def padded(self, images: Pixels) -> Pixels:
        across, down = max(self.width - images.width, 0), max(self.height - images.height, 0)
        margins = across - across // 2, down - down // 2, across // 2, down // 2
        return images.pad(margins, "constant", self.fill)

    def corner(self, draws: Draws, height: Any, width: Any) -> tuple[Any, Any]:
        return (height - self.height) // 2, (width - self.width) // 2


class Crop(_Cropping):
    """Keeps ``size`` pixels from ``coordinates``, which are (top, left)."""

    def __init__(self, coordinates: Sequence[int], size: Size) -> None:
        self.top, self.left = integers("coordinates", coordinates, (2,))
        self.height, self.width = integers("size", size, (1, 2), 1)

    def corner(self, draws: Draws, height: Any, width: Any) -> tuple[Any, Any]:
        return self.top, self.left

    @classmethod
    def from_mindspore(cls, saved: dict[str, Any], dialect: str) -> dict[str, Any]:
        return saved | {"coordinates": saved["coordinates"][::-1]}  # written as (left, top)


class _Corner(_Cropping):
    def __init__(self, size: Size, down: float, across: float) -> None:
        self.height, self.width = integers("size", size, (1, 2), 1)
        self.shares = down, across

    def corner(self, draws: Draws, height: Any, width: Any) -> tuple[Any, Any]:
        down, across = (
            (height - self.height) * self.shares[0],
            (width - self.width) * self.shares[1],
        )
        return np.rint(down).astype(np.int64), np.rint(across).astype(np.int64)


class FiveCrop(OnImages):
    """Gives five columns of ``size``: the top corners, the bottom corners, and the middle."""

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
        images = columns.settle(values[0])
        return [columns.settle(crop.column(draws, images)) for crop in self.crops]

    @classmethod
    def from_mindspore(cls, saved: dict[str, Any], dialect: str) -> dict[str, Any]:
        return {"size": saved["size"]}


class TenCrop(FiveCrop):
    """Gives ``FiveCrop``'s columns, and then those of the flipped image."""

    outputs = 10

    def __init__(self, size: Size, use_vertical_flip: bool = False) -> None:
        super().__init__(size)
        vertical = checks.flag("use_vertical_flip", use_vertical_flip)
        self.flip = VerticalFlip() if vertical else HorizontalFlip()

    def apply(self, draws: Draws, values: list[Column]) -> list[Column]:
        images = [columns.settle(values[0])]
        return super().apply(draws, images) + super().apply(draws, self.flip.apply(draws, images))

    @classmethod
    def from_mindspore(cls, saved: dict[str, Any], dialect: str) -> dict[str, Any]:
        return {key: saved[key] for key in ("size", "use_vertical_flip")}


class HorizontalFlip(_Framing):
    """Swaps left and right."""

    def edit(self, draws: Draws, images: Pixels) -> Pixels:
        return images.flip_horizontally()


class VerticalFlip(_Framing):
    """Swaps top and bottom."""

    def edit(self, draws: Draws, images: Pixels) -> Pixels:
        return images.flip_vertically()


class _RandomFlip(_Framing):
    random = True

    def __init__(self, prob: float = 0.5) -> None:
        self.prob = checks.number("prob", prob, 0, 1)


class RandomHorizontalFlip(_RandomFlip):
    """Swaps left and right with probability ``prob``."""

    def edit(self, draws: Draws, images: Pixels) -> Pixels:
        return images.flip_horizontally(draws.chance(self.prob))


class RandomVerticalFlip(_RandomFlip):
    """Swaps top and bottom with probability ``prob``."""

    def edit(self, draws: Draws, images: Pixels) -> Pixels:
        return images.flip_vertically(draws.chance(self.prob))
