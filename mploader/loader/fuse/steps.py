"""torchvision's commonest transforms, v1 and v2, without the cost of their dispatch.

Each makes the same draws from torch's generator, and the same calls of the image's methods. It
returns None, before any draw, for options that it does not have.
"""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from PIL import Image, ImageOps

from mploader.imaging import pillow_pixels
from mploader.imaging.pictures import Filter, Picture
from mploader.imaging.resampling import opencv
from mploader.loader.fuse import deferred
from mploader.loader.fuse.pillow_calls import RADII, SEQUENCES, are_whole, blends_round, is_factor
from mploader.loader.fuse.session import Session

Step = Any  # one of torchvision's transforms, which has no types
_FILTERS = {name.lower(): Image.Resampling[name] for name in Image.Resampling.__members__}
_FILTERS["nearest-exact"] = Image.Resampling.NEAREST
_OF_TENSORS = Image.Resampling.BILINEAR, Image.Resampling.BICUBIC
_CROP_ATTEMPTS = 10


class ByteTensor(NamedTuple):
    """Stands for the uint8 tensor of an RGB image, behind the methods of Pillow's that we call.

    Torch's resize keeps the channels last in memory only if the rows have no gaps between them.
    """

    picture: Picture
    is_planar: bool = False
    has_gaps: bool = False

    @property
    def size(self) -> tuple[int, int]:
        return self.picture.width, self.picture.height

    def crop(self, box: tuple[int, int, int, int]) -> ByteTensor:
        left, top, right, bottom = box
        has_gaps = self.has_gaps or right - left < self.picture.width
        picture = self.picture.crop(top, left, bottom - top, right - left)
        return ByteTensor(picture, self.is_planar, has_gaps)

    def resize(self, size: tuple[int, int], resample: Image.Resampling) -> ByteTensor:
        picture = self.picture.resize(size[1], size[0], Filter(RADII[resample], False, True))
        return ByteTensor(picture, self.is_planar or self.has_gaps)

    def transpose(self, method: Image.Transpose) -> ByteTensor:
        mirror = method is Image.Transpose.FLIP_LEFT_RIGHT
        return ByteTensor(self.picture.flip(mirror, not mirror), self.is_planar)


Held = TypeVar("Held", Image.Image, ByteTensor)


class _Draws(threading.local):
    """Torch's draws, into tensors that are made once."""

    def __init__(self) -> None:
        with torch.inference_mode(False):
            self.real = torch.empty(1, dtype=torch.float32, device="cpu")
            self.whole = torch.empty(1, dtype=torch.int64, device="cpu")


_draws = _Draws()


def _uniform(low: float, high: float) -> float:
    return _draws.real.uniform_(low, high).item()


def _below(stop: int) -> int:
    return int(_draws.whole.random_(0, stop).item())


def happens(chance: float, on_tie: bool = False) -> bool:
    """Torch compares its draw with the chance as float32."""
    drawn, limit = _draws.real.uniform_().item(), _float32(chance)
    return drawn < limit or (on_tie and drawn == limit)


@functools.lru_cache(64)
def _float32(value: float) -> float:
    return float(np.float32(value))


@functools.lru_cache(64)
def _logs(low: float, high: float) -> list[float]:
    return torch.log(torch.tensor((low, high))).tolist()


def is_v2(step: Step) -> bool:
    return ".v2." in type(step).__module__


def _filter(step: Step, image: Held) -> Image.Resampling | None:
    name = getattr(step.interpolation, "value", step.interpolation if is_v2(step) else None)
    found = _FILTERS.get(name) if type(name) is str and step.antialias is True else None
    return found if type(image) is not ByteTensor or found in _OF_TENSORS else None


def _is_size(size: object) -> bool:
    return are_whole(size, 2) and deferred.fits(*size)


def _is_range(pair: object) -> bool:
    return isinstance(pair, SEQUENCES) and len(pair) == 2 and all(map(is_factor, pair))


def _resized(image: Held, height: int, width: int, method: Image.Resampling) -> Held:
    return image if image.size == (width, height) else image.resize((width, height), method)


def resize(_: Session, step: Step, image: Held) -> Held | None:
    size = [step.size] if type(step.size) is int else step.size
    if (method := _filter(step, image)) is None or step.max_size is not None:
        return None
    if are_whole(size, 1):
        width, height = image.size
        long = int(size[0] * max(width, height) / min(width, height))
        size = (long, size[0]) if width <= height else (size[0], long)
    return _resized(image, size[0], size[1], method) if _is_size(size) else None


def random_resized_crop(_: Session, step: Step, image: Held) -> Held | None:
    method, scale, ratio = _filter(step, image), step.scale, step.ratio
    if method is None or not (_is_size(step.size) and _is_range(scale) and _is_range(ratio)):
        return None
    if min(image.size) * min(*ratio, 1 / max(*ratio, 1)) < 1:  # the crop might be empty
        return None
    logs = step._log_ratio.tolist() if is_v2(step) else _logs(*ratio)
    width, height = image.size
    for _attempt in range(_CROP_ATTEMPTS):
        area = height * width * _uniform(*scale)
        aspect = _draws.real.uniform_(*logs).exp_().item()
        across, down = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < across <= width and 0 < down <= height:
            top, left = _below(height - down + 1), _below(width - across + 1)
            break
    else:
        across = round(height * max(ratio)) if width / height > max(ratio) else width
        down = round(width / min(ratio)) if width / height < min(ratio) else height
        top, left = (height - down) // 2, (width - across) // 2
    cut = image.crop((left, top, left + across, top + down))
    return _resized(cut, step.size[0], step.size[1], method)


def center_crop(_: Session, step: Step, image: Held) -> Held | None:
    if not _is_size(step.size):
        return None
    (width, height), (down, across) = image.size, step.size
    if down > height or across > width:
        return None
    top, left = round((height - down) / 2), round((width - across) / 2)
    return image.crop((left, top, left + across, top + down))


def _margins(step: Step) -> Sequence[int] | None:
    """The left, top, right and bottom."""
    padding = step.padding
    if padding is None:
        return 0, 0, 0, 0
    if step.padding_mode != "constant" or type(step.fill) is not int or step.fill:
        return None
    if type(padding) is int:
        padding = [padding] * 4
    elif are_whole(padding, 2):
        padding = [*padding] * 2
    if not are_whole(padding, 4) or min(padding) < 0:
        return None
    return (padding[0], padding[2], padding[1], padding[3]) if is_v2(step) else padding


def random_crop(_: Session, step: Step, image: Held) -> Held | None:
    """A crop that reaches outside the image is the padding."""
    if (margins := _margins(step)) is None or step.pad_if_needed or not _is_size(step.size):
        return None
    (width, height), (down, across) = image.size, step.size
    spare_x, spare_y = width + sum(margins[::2]) - across, height + sum(margins[1::2]) - down
    pads = step.padding is not None
    if spare_x < 0 or spare_y < 0 or not (spare_x or spare_y) or pads != any(margins):
        return None
    if pads and not (deferred.pending(image) or _is_in_memory(image)):
        return None
    always = not is_v2(step)  # v1 draws even where there is no choice
    top = (_below(spare_y + 1) if spare_y or always else 0) - margins[1]
    left = (_below(spare_x + 1) if spare_x or always else 0) - margins[0]
    result = image.crop((left, top, left + across, top + down))
    if pads and isinstance(result, Image.Image) and not _padding_keeps_info():
        result.info = {}
    return result


@functools.cache
def _padding_keeps_info() -> bool:
    """It does not in older versions of Pillow."""
    image = Image.new("L", (1, 1))
    image.info["comment"] = b""
    return bool(ImageOps.expand(image, 1).info)


def _is_in_memory(image: object) -> bool:
    return type(image) is Image.Image and image.mode in ("RGB", "L")


def _flip(method: Image.Transpose, _: Session, step: Step, image: Held) -> Held | None:
    if not is_factor(step.p):
        return None
    return image.transpose(method) if happens(step.p) else image


def _rgb(session: Session, image: Image.Image) -> Picture | None:
    is_plain = image.mode == "RGB" and "transparency" not in image.info
    return deferred.any_picture(session, image) if is_plain else None


def colour_jitter(session: Session, step: Step, image: Image.Image) -> Image.Image | None:
    ranges = step.brightness, step.contrast, step.saturation, step.hue
    if not all(pair is None or _is_range(pair) for pair in ranges) or not any(ranges):
        return None
    if (step.hue and max(map(abs, step.hue)) > 0.5) or not (picture := _rgb(session, image)):
        return None
    order, factors = torch.randperm(4).tolist(), [pair and _uniform(*pair) for pair in ranges]
    pixels, blend, rounds = picture.pixels(), pillow_pixels.blend, blends_round()
    for number in order:
        if (factor := factors[number]) is None:
            continue
        if number == 3:
            pixels = pillow_pixels.from_hsv(pillow_pixels.to_hsv(pixels, int(factor * 255) % 256))
        elif number == 2:
            grey = pillow_pixels.from_luma(pillow_pixels.to_luma(pixels)[0])
            pixels = blend(grey, pixels, factor, rounds)
        else:
            level = pillow_pixels.to_luma(pixels)[1] if number else 0
            pixels = blend(np.full_like(pixels, level), pixels, factor, rounds)
    keeps_info = not (step.brightness or step.contrast or step.hue)
    return deferred.from_array(pixels, "RGB", image.info if keeps_info else None)


def random_grey(session: Session, step: Step, image: Image.Image) -> Image.Image | None:
    if not is_factor(step.p) or not (picture := _rgb(session, image)):
        return None
    if not happens(step.p):
        return image
    grey = pillow_pixels.from_luma(pillow_pixels.to_luma(picture.pixels())[0])
    return deferred.from_array(grey, "RGB")


def gaussian_blur(session: Session, step: Step, image: Image.Image) -> Image.Image | None:
    """Only for ``fuse=True``, since OpenCV rounds in its own way."""
    is_usual = are_whole(step.kernel_size, 2) and max(step.kernel_size) < min(image.size)
    if not (is_usual and _is_range(step.sigma) and (picture := _rgb(session, image))):
        return None
    sigma = _uniform(*step.sigma)
    blurred = opencv().GaussianBlur(picture.pixels(), step.kernel_size, sigma, None, sigma)
    return deferred.from_array(blurred, "RGB")


Run = Callable[[Session, Step, Any], Any]
GEOMETRY: dict[str, Run] = {
    "CenterCrop": center_crop,
    "RandomCrop": random_crop,
    "RandomHorizontalFlip": functools.partial(_flip, Image.Transpose.FLIP_LEFT_RIGHT),
    "RandomResizedCrop": random_resized_crop,
    "RandomVerticalFlip": functools.partial(_flip, Image.Transpose.FLIP_TOP_BOTTOM),
    "Resize": resize,
}
COLOUR: dict[str, Run] = {"ColorJitter": colour_jitter, "RandomGrayscale": random_grey}
ROUNDED: dict[str, Run] = {"GaussianBlur": gaussian_blur}
