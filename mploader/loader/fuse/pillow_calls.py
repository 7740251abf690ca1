"""Our versions of Pillow's functions. Each takes the usual arguments, and leaves all else to it.

Most also leave an image that Pillow holds, since copying it out would cost more than they save.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeGuard

import numpy as np
from PIL import Image, ImageFile, ImageFilter

from mploader.imaging import pillow_pixels
from mploader.imaging.pictures import Filter
from mploader.loader.fuse import deferred
from mploader.loader.fuse.deferred import any_picture, fits, from_array, image_of, picture_of
from mploader.loader.fuse.hooks import Exactly, Hook
from mploader.loader.fuse.session import Session, using

RADII = {Image.Resampling.BILINEAR: 1, Image.Resampling.BICUBIC: 2, Image.Resampling.LANCZOS: 3}
_FLIPS = {
    Image.Transpose.FLIP_LEFT_RIGHT: (True, False),
    Image.Transpose.FLIP_TOP_BOTTOM: (False, True),
    Image.Transpose.ROTATE_180: (True, True),
}
_CONVERSIONS: dict[tuple[str, str | None], tuple[str, Callable[[np.ndarray], np.ndarray]]] = {
    ("RGB", "L"): ("grey", lambda rgb: pillow_pixels.to_luma(rgb)[0]),
    ("L", "RGB"): ("grey", pillow_pixels.from_luma),
    ("RGB", "HSV"): ("hue", pillow_pixels.to_hsv),
    ("HSV", "RGB"): ("hue", pillow_pixels.from_hsv),
}
_TALLEST = 100  # height over width, past which some versions of Pillow resize in another order
_MOST_FACTOR = 1e4
SEQUENCES = tuple, list
_WHOLE, _NUMBERS = frozenset({int, np.int64, np.int32}), (int, float)


def are_whole(values: object, count: int) -> TypeGuard[Sequence[int]]:
    if not isinstance(values, SEQUENCES):
        return False
    return len(values) == count and _WHOLE.issuperset(map(type, values))


@functools.cache
def blends_round() -> bool:
    """Older versions of Pillow drop the fraction."""
    with using(None):
        black, grey = (Image.new("L", (1, 1), level) for level in (0, 1))
        return Image.blend(black, grey, 0.75).getpixel((0, 0)) == 1


@functools.cache
def _may_go_down_first() -> bool:
    """Older versions of Pillow resize along the rows first, whatever the sizes."""
    with using(None):
        image = Image.frombytes("L", (16, 64), np.random.default_rng(0).bytes(1024))
        return image.resize((12, 16)) != image.resize((12, 64)).resize((12, 16))


def _load_file(session: Session, image: Image.Image) -> object:
    if picture_of(session, image):
        return deferred.PixelAccess(image)
    if not session.fuse:
        return None
    name = getattr(image, "filename", "") or getattr(getattr(image, "fp", None), "name", "")
    try:
        with using(None):
            return Exactly((ImageFile.ImageFile.load(image),))  # type: ignore[arg-type]
    except OSError as error:  # Pillow does not say which file is damaged
        error.add_note(f"mploader: in {name or 'an image in memory'}")
        raise


def _load(_: Session, image: Image.Image) -> deferred.PixelAccess | None:
    return deferred.PixelAccess(image) if deferred.pending(image) else None


def _from_array(session: Session, obj: object, mode: str | None = None) -> Image.Image | None:
    if type(obj) is not np.ndarray or obj.shape[2:] != (3,) or obj.dtype != np.uint8 or mode:
        return None
    is_ours = fits(obj.shape[1], obj.shape[0]) and session.allows("pixels")
    return from_array(obj.copy("K"), "RGB") if is_ours else None


def _to_bytes(session: Session, image: Image.Image) -> bytes | None:
    picture = picture_of(session, image)
    return picture.pixels().tobytes() if picture else None


def _copy(session: Session, image: Image.Image) -> Image.Image | None:
    picture = picture_of(session, image)
    return image_of(picture, image.mode, image.info) if picture else None


def _convert(session: Session, image: Image.Image, mode: str | None = None) -> Image.Image | None:
    modes = image.mode, mode
    if not mode or "transparency" in image.info:
        return None
    if mode == image.mode:
        return _copy(session, image)
    if not isinstance(mode, str) or modes not in _CONVERSIONS:
        return None
    check, change = _CONVERSIONS[modes]
    find = any_picture if check == "hue" else picture_of
    if (picture := find(session, image)) and session.allows(check):
        return from_array(change(picture.pixels()), mode, image.info)
    return None


def _crop(session: Session, image: Image.Image, box: object = None) -> Image.Image | None:
    if not are_whole(box, 4):
        return None
    left, top, right, bottom = map(int, box)
    is_usual = fits(right - left, bottom - top) and abs(left) + abs(top) < 1 << 30
    if is_usual and (picture := picture_of(session, image)):
        return image_of(picture.crop(top, left, bottom - top, right - left), image.mode, image.info)
    return None


def _transpose(session: Session, image: Image.Image, method: Image.Transpose) -> Image.Image | None:
    if isinstance(method, int) and method in _FLIPS and (picture := picture_of(session, image)):
        return image_of(picture.flip(*_FLIPS[method]), image.mode, image.info)
    return None


def _resize(
    session: Session,
    image: Image.Image,
    size: object,
    resample: Image.Resampling = Image.Resampling.BICUBIC,
    box: object = None,
    reducing_gap: float | None = None,
) -> Image.Image | None:
    if not (isinstance(resample, int) and box is reducing_gap is None and are_whole(size, 2)):
        return None
    width, height = map(int, size)
    if not (method := filter_for(session, image.mode, image.size, (width, height), resample)):
        return None
    if (width, height) == image.size:
        return _copy(session, image)
    picture = any_picture(session, image)
    return image_of(picture.resize(height, width, method), "RGB", image.info) if picture else None


def filter_for(
    session: Session,
    mode: str,
    old: tuple[int, int],
    new: tuple[int, int],
    resample: Image.Resampling,
) -> Filter | None:
    """How we resize from one width and height to another, or None if Pillow has to."""
    (old_width, old_height), (width, height), radius = old, new, RADII.get(resample)
    if not (radius and mode == "RGB" and fits(width, height)) or old_height > _TALLEST * old_width:
        return None
    if not session.allows("resize"):
        return None
    goes_down_first = old_height - height > max(0, 2 * (old_width - width)) and _may_go_down_first()
    return Filter(radius, not session.fuse, session.fuse or not goes_down_first)


def _point(session: Session, image: Image.Image, lut: object) -> Image.Image | None:
    picture = deferred.pending(image)
    if not picture or type(lut) is not list or len(lut) != 256 * picture.channels:
        return None
    try:
        table = np.frombuffer(bytearray(lut), np.uint8).reshape(-1, 256)
    except (TypeError, ValueError):
        return None
    if not session.allows("levels"):
        return None
    return from_array(pillow_pixels.look_up(picture.pixels(), table), image.mode, image.info)


def _histogram(session: Session, image: Image.Image, mask: object = None) -> list[int] | None:
    if mask is None and (picture := deferred.pending(image)) and session.allows("levels"):
        return pillow_pixels.histogram(picture.pixels())
    return None


def is_factor(value: object) -> TypeGuard[float]:
    return isinstance(value, _NUMBERS) and abs(value) < _MOST_FACTOR


def _blend(session: Session, im1: Image.Image, im2: Image.Image, alpha: float) -> object:
    if not (deferred.pending(im2) and isinstance(im1, Image.Image) and is_factor(alpha)):
        return None
    if (im1.mode, im1.size) != (im2.mode, im2.size) or not session.allows("blend"):
        return None
    if (one := any_picture(session, im1)) and (other := any_picture(session, im2)):
        pixels = pillow_pixels.blend(one.pixels(), other.pixels(), alpha, blends_round())
        return from_array(pixels, im1.mode, im1.info)
    return None


def _filter(session: Session, image: Image.Image, filter: object) -> Image.Image | None:
    if image.mode not in ("RGB", "L"):
        return None
    if filter is ImageFilter.SMOOTH:
        if session.allows("smoothing") and (picture := any_picture(session, image)):
            return from_array(pillow_pixels.smooth(picture.pixels()), image.mode, image.info)
    elif type(filter) is ImageFilter.GaussianBlur and isinstance(sigma := filter.radius, _NUMBERS):
        is_usual = 1e-3 < sigma <= pillow_pixels.MOST_SIGMA
        if is_usual and session.allows("blur") and (picture := any_picture(session, image)):
            return from_array(pillow_pixels.blur(picture.pixels(), sigma), image.mode, image.info)
    return None


def _transform(
    session: Session,
    image: Image.Image,
    size: object,
    method: object,
    data: object = None,
    resample: Image.Resampling = Image.Resampling.NEAREST,
    *,
    fillcolor: object = None,
) -> Image.Image | None:
    colour = (0, 0, 0) if fillcolor is None else fillcolor
    if not (
        image.mode == "RGB"
        and isinstance(method, int)
        and method == Image.Transform.AFFINE
        and isinstance(resample, int)
        and RADII.get(resample) in (1, 2)
        and are_whole(size, 2)
        and fits(*size)
        and isinstance(data, SEQUENCES)
        and len(data) == 6
        and all(isinstance(number, _NUMBERS) and math.isfinite(number) for number in data)
        and type(colour) is tuple
        and len(colour) == 3
        and all(type(level) is int and 0 <= level < 256 for level in colour)
        and session.allows("affine")
        and (picture := any_picture(session, image))
    ):
        return None
    matrix, is_cubic = tuple(map(float, data)), RADII[resample] == 2
    pixels = pillow_pixels.affine(picture.pixels(), size, matrix, is_cubic, bytes(colour))
    return from_array(pixels, "RGB", image.info)


ENTRY = Hook("PIL.ImageFile", "ImageFile.load", _load_file)
_OURS: dict[str, Callable[..., object]] = {
    "Image.convert": _convert,
    "Image.copy": _copy,
    "Image.crop": _crop,
    "Image.filter": _filter,
    "Image.histogram": _histogram,
    "Image.load": _load,
    "Image.point": _point,
    "Image.resize": _resize,
    "Image.tobytes": _to_bytes,
    "Image.transform": _transform,
    "Image.transpose": _transpose,
    "blend": _blend,
    "fromarray": _from_array,
}
HOOKS = [Hook("PIL.Image", path, ours) for path, ours in _OURS.items()]
