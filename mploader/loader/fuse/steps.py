"""torchvision's commonest transforms, v1 and v2, without the cost of their dispatch.

Each function here checks a step's options, and returns its ``Move``, or None for options that we do
not have. A move makes the same draws from torch's generator, and the same calls of the image's
methods. It returns None, before any draw, for an image that it cannot take.
"""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps

from mploader.imaging import pillow_pixels
from mploader.imaging.pictures import MOST_SIDE, Filter, Picture
from mploader.imaging.resampling import opencv
from mploader.loader.fuse import deferred, pillow_calls
from mploader.loader.fuse.pillow_calls import RADII, SEQUENCES, are_whole, blends_round, is_factor
from mploader.loader.fuse.session import Session

Step = Any  # one of torchvision's transforms, which has no types
Move = Callable[[Any], Any]
Prepare = Callable[[Session, Step], Move | None]
_FILTERS = {name.lower(): Image.Resampling[name] for name in Image.Resampling.__members__}
_FILTERS["nearest-exact"] = Image.Resampling.NEAREST
_OF_TENSORS = Image.Resampling.BILINEAR, Image.Resampling.BICUBIC
_MIRROR = Image.Transpose.FLIP_LEFT_RIGHT
_CROP_ATTEMPTS = 10


@functools.cache
def _resizing_a_crop_gives_planes() -> bool:
    """Some releases of torch keep the channels last in memory only if the rows have no gaps."""
    crop = torch.zeros(4, 5, 3, dtype=torch.uint8, device="cpu").permute(2, 0, 1)[..., :4]
    batch = crop.reshape(-1, *crop.shape)  # as torchvision does
    return torch.nn.functional.interpolate(
        batch, 3, mode="bilinear", antialias=True
    ).is_contiguous()


class ByteTensor(NamedTuple):
    """Stands for the uint8 tensor of an RGB image, behind the methods of Pillow's that we call."""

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
        is_planar = self.is_planar or (self.has_gaps and _resizing_a_crop_gives_planes())
        return ByteTensor(picture, is_planar)

    def transpose(self, method: Image.Transpose) -> ByteTensor:
        mirror = method is _MIRROR
        return ByteTensor(self.picture.flip(mirror, not mirror), self.is_planar)


class Frame:
    """Stands for an image that nothing but the next step will see, and so is changed in place."""

    __slots__ = ("_mode", "_session", "picture", "size")

    def __init__(self, session: Session, picture: Picture, mode: str) -> None:
        self._session, self.picture, self._mode = session, picture, mode
        self.size = picture.width, picture.height

    def image(self) -> Image.Image:
        return deferred.image_of(self.picture, self._mode)

    def crop(self, box: tuple[int, int, int, int]) -> Frame:
        left, top, right, bottom = box
        self.size = width, height = right - left, bottom - top
        self.picture = self.picture.crop(top, left, height, width)
        return self

    def resize(self, size: tuple[int, int], resample: Image.Resampling) -> Frame | Image.Image:
        method = pillow_calls.filter_for(self._session, self._mode, self.size, size, resample)
        if method is None:
            return self.image().resize(size, resample)
        self.size, self.picture = size, self.picture.resize(size[1], size[0], method)
        return self

    def transpose(self, method: Image.Transpose) -> Frame:
        mirror = method is _MIRROR
        self.picture = self.picture.flip(mirror, not mirror)
        return self


Held = Image.Image | Frame | ByteTensor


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


def _filter(step: Step) -> Image.Resampling | None:
    name = getattr(step.interpolation, "value", step.interpolation if is_v2(step) else None)
    return _FILTERS.get(name) if type(name) is str and step.antialias is True else None


def suits_tensors(step: Step) -> bool:
    """Whether this step's move may be given a ``ByteTensor``."""
    return is_v2(step) and (not hasattr(step, "interpolation") or _filter(step) in _OF_TENSORS)


def _is_size(size: object) -> bool:
    return are_whole(size, 2) and deferred.fits(*size)


def _is_range(pair: object) -> bool:
    return isinstance(pair, SEQUENCES) and len(pair) == 2 and all(map(is_factor, pair))


def _resized(image: Held, height: int, width: int, method: Image.Resampling) -> Held:
    return image if image.size == (width, height) else image.resize((width, height), method)


def resize(_: Session, step: Step) -> Move | None:
    given = [step.size] if type(step.size) is int else step.size
    if (method := _filter(step)) is None or step.max_size is not None:
        return None
    if not (are_whole(given, 1) or _is_size(given)):
        return None
    size = list(map(int, given))

    def move(image: Held) -> Held | None:
        down, across, (width, height) = size[0], size[-1], image.size
        if len(size) == 1:
            long = int(down * max(width, height) / min(width, height))
            down, across = (long, across) if width <= height else (down, long)
        return _resized(image, down, across, method) if deferred.fits(across, down) else None

    return move


def random_resized_crop(_: Session, step: Step) -> Move | None:
    method, scale, ratio = _filter(step), step.scale, step.ratio
    if method is None or not (_is_size(step.size) and _is_range(scale) and _is_range(ratio)):
        return None
    if (narrowest := min(*ratio, 1 / max(*ratio, 1))) <= 0:
        return None
    logs = step._log_ratio.tolist() if is_v2(step) else _logs(*ratio)
    new_height, new_width = map(int, step.size)

    def move(image: Held) -> Held | None:
        width, height = image.size
        if min(width, height) * narrowest < 1:  # the crop might be empty
            return None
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
        return _resized(cut, new_height, new_width, method)

    return move


def center_crop(_: Session, step: Step) -> Move | None:
    if not _is_size(step.size):
        return None
    down, across = map(int, step.size)

    def move(image: Held) -> Held | None:
        width, height = image.size
        if down > height or across > width:
            return None
        top, left = round((height - down) / 2), round((width - across) / 2)
        return image.crop((left, top, left + across, top + down))

    return move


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


def random_crop(_: Session, step: Step) -> Move | None:
    """A crop that reaches outside the image is the padding."""
    if (margins := _margins(step)) is None or step.pad_if_needed or not _is_size(step.size):
        return None
    if (pads := step.padding is not None) != any(margins) or max(margins) > MOST_SIDE:
        return None
    (down, across), (before, above, after, below) = map(int, step.size), map(int, margins)
    always = not is_v2(step)  # v1 draws even where there is no choice

    def move(image: Held) -> Held | None:
        width, height = image.size
        spare_x, spare_y = before + width + after - across, above + height + below - down
        if spare_x < 0 or spare_y < 0 or not (spare_x or spare_y):
            return None
        if pads and not (type(image) is Frame or deferred.pending(image) or _is_in_memory(image)):
            return None
        top = (_below(spare_y + 1) if spare_y or always else 0) - above
        left = (_below(spare_x + 1) if spare_x or always else 0) - before
        result = image.crop((left, top, left + across, top + down))
        if pads and isinstance(result, Image.Image) and not _padding_keeps_info():
            result.info = {}
        return result

    return move


@functools.cache
def _padding_keeps_info() -> bool:
    """Whether a padded image keeps its ``info``, which it does not in older Pillow."""
    image = Image.new("L", (1, 1))
    image.info["comment"] = b""
    return bool(ImageOps.expand(image, 1).info)


def _is_in_memory(image: object) -> bool:
    return type(image) is Image.Image and image.mode in ("RGB", "L")


def _flip(method: Image.Transpose, _: Session, step: Step) -> Move | None:
    if not is_factor(chance := step.p):
        return None
    return lambda image: image.transpose(method) if happens(chance) else image


def _of_rgb(session: Session, change: Callable[[Image.Image, Picture], Image.Image]) -> Move:
    def move(image: Image.Image) -> Image.Image | None:
        is_plain = image.mode == "RGB" and "transparency" not in image.info
        picture = deferred.any_picture(session, image) if is_plain else None
        return change(image, picture) if picture else None

    return move


def colour_jitter(session: Session, step: Step) -> Move | None:
    ranges = step.brightness, step.contrast, step.saturation, step.hue
    if not all(pair is None or _is_range(pair) for pair in ranges) or not any(ranges):
        return None
    if step.hue and max(map(abs, step.hue)) > 0.5:
        return None
    return _of_rgb(session, functools.partial(_jittered, step))


def _jittered(step: Step, image: Image.Image, picture: Picture) -> Image.Image:
    ranges = step.brightness, step.contrast, step.saturation, step.hue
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


def random_grey(session: Session, step: Step) -> Move | None:
    def change(image: Image.Image, picture: Picture) -> Image.Image:
        if not happens(step.p):
            return image
        grey = pillow_pixels.from_luma(pillow_pixels.to_luma(picture.pixels())[0])
        return deferred.from_array(grey, "RGB")

    return _of_rgb(session, change) if is_factor(step.p) else None


def gaussian_blur(session: Session, step: Step) -> Move | None:
    """Blur with OpenCV. This is only for ``fuse=True``, since OpenCV rounds in its own way."""
    if not (are_whole(step.kernel_size, 2) and _is_range(step.sigma)):
        return None

    def change(_: Image.Image, picture: Picture) -> Image.Image:
        sigma = _uniform(*step.sigma)
        blurred = opencv().GaussianBlur(picture.pixels(), step.kernel_size, sigma, None, sigma)
        return deferred.from_array(blurred, "RGB")

    move = _of_rgb(session, change)
    return lambda image: move(image) if max(step.kernel_size) < min(image.size) else None


GEOMETRY: dict[str, Prepare] = {
    "CenterCrop": center_crop,
    "RandomCrop": random_crop,
    "RandomHorizontalFlip": functools.partial(_flip, _MIRROR),
    "RandomResizedCrop": random_resized_crop,
    "RandomVerticalFlip": functools.partial(_flip, Image.Transpose.FLIP_TOP_BOTTOM),
    "Resize": resize,
}
COLOUR: dict[str, Prepare] = {"ColorJitter": colour_jitter, "RandomGrayscale": random_grey}
ROUNDED: dict[str, Prepare] = {"GaussianBlur": gaussian_blur}
