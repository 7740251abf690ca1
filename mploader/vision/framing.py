"""Crops, pads and flips: transforms that move pixels without changing them."""

from __future__ import annotations

from collections.abc import Sequence

from mploader import checks
from mploader.blocks.draws import Draws
from mploader.blocks.pixels import Pixels
from mploader.declared import Option
from mploader.vision.base import Size, colour, integers
from mploader.vision.fused import PixelTransform


class Border(Option):
    """Padding is one colour, the edge pixel, or a mirror image without or with the edge."""

    CONSTANT, EDGE, REFLECT, SYMMETRIC = range(4)


class Pad(PixelTransform):
    """Pads by one number, (left and right, top and bottom), or (left, top, right, bottom)."""

    def __init__(
        self, padding: Size, fill_value: Size = 0, padding_mode: Border = Border.CONSTANT
    ) -> None:
        self.margins = integers("padding", padding, (1, 2, 4))
        self.fill = colour("fill_value", fill_value)
        self.mode = Border(padding_mode).name.lower()

    def edit(self, draws: Draws, images: Pixels) -> Pixels:
        return images.pad(self.margins, self.mode, self.fill)


def _require_room(images: Pixels, height: int, width: int, advice: str) -> None:
    if height > images.height or width > images.width:
        raise ValueError(
            f"the crop needs {height} x {width} pixels, but the image has "
            f"{images.height} x {images.width}. {advice}"
        )


class RandomCrop(PixelTransform):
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
        self.pad = Pad(0 if padding is None else padding, fill_value, padding_mode)
        self.pad_if_needed = checks.flag("pad_if_needed", pad_if_needed)

    def edit(self, draws: Draws, images: Pixels) -> Pixels:
        images = self.pad.edit(draws, images)
        if self.pad_if_needed:
            missing = max(self.width - images.width, 0), max(self.height - images.height, 0)
            images = images.pad((0, 0, *missing), self.pad.mode, self.pad.fill)
        _require_room(images, self.height, self.width, "Give padding or pad_if_needed=True.")
        top = draws.below(images.height - self.height + 1)
        left = draws.below(images.width - self.width + 1)
        return images.crop(top, left, self.height, self.width)


class CenterCrop(PixelTransform):
    """Keeps the middle ``size`` pixels. A smaller image is padded with zeros."""

    def __init__(self, size: Size) -> None:
        self.height, self.width = integers("size", size, (1, 2), 1)

    def edit(self, draws: Draws, images: Pixels) -> Pixels:
        across, down = max(self.width - images.width, 0), max(self.height - images.height, 0)
        margins = across - across // 2, down - down // 2, across // 2, down // 2
        images = images.pad(margins, "constant", [0])
        top, left = (images.height - self.height) // 2, (images.width - self.width) // 2
        return images.crop(top, left, self.height, self.width)


class Crop(PixelTransform):
    """Keeps ``size`` pixels from ``coordinates``, which are (top, left)."""

    def __init__(self, coordinates: Sequence[int], size: Size) -> None:
        self.top, self.left = integers("coordinates", coordinates, (2,))
        self.height, self.width = integers("size", size, (1, 2), 1)

    def edit(self, draws: Draws, images: Pixels) -> Pixels:
        _require_room(images, self.top + self.height, self.left + self.width, "Pad it first.")
        return images.crop(self.top, self.left, self.height, self.width)


class HorizontalFlip(PixelTransform):
    """Swaps left and right."""

    def edit(self, draws: Draws, images: Pixels) -> Pixels:
        return images.flip_horizontally()


class VerticalFlip(PixelTransform):
    """Swaps top and bottom."""

    def edit(self, draws: Draws, images: Pixels) -> Pixels:
        return images.flip_vertically()


class _RandomFlip(PixelTransform):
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
