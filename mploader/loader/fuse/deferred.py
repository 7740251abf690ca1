"""Pillow images whose pixels come when first needed.

Such an image is of Pillow's own class, and lacks only ``_im``, the attribute that holds the pixels.
Whatever asks for that finds the class's attribute of the same name, which makes them. So every use
that we do not know gets real pixels, in any thread and at any time.
"""

from __future__ import annotations

import io
from typing import Any

import numpy as np
from PIL import Image, ImageFile

from mploader.imaging.jpeg_baseline import SoundFile
from mploader.imaging.pictures import MOST_SIDE, Picture
from mploader.loader.fuse.hooks import is_stock
from mploader.loader.fuse.session import Session
from mploader.workers import spans

CHANNELS = {"RGB": 3, "L": 1, "HSV": 3}
_JPEG = "PIL.JpegImagePlugin", "JpegImageFile"
_KEY = "_mploader_pixels"
Info = dict[Any, Any]


class _Pixels:
    """A picture until Pillow needs it. After that Pillow's copy counts, since it may change."""

    __slots__ = ("_made", "_mode", "picture")

    def __init__(self, picture: Picture, mode: str) -> None:
        self.picture: Picture | None = picture
        self._mode = mode
        self._made: list[Any] = []

    def core(self) -> Any:
        if picture := self.picture:
            size = picture.width, picture.height
            with spans.span(spans.DECODING):
                self._made.append(Image.frombytes(self._mode, size, picture.pixels().data).im)
            self.picture = None
        return self._made[0]  # the same for threads that come at once


class _OnDemand:
    def __get__(self, image: Image.Image | None, owner: type) -> Any:
        if image is None or (pixels := vars(image).get(_KEY)) is None:
            raise AttributeError(f"{owner.__name__!r} object has no attribute '_im'")
        return vars(image).setdefault("_im", pixels.core())


class PixelAccess:
    """What ``load`` returns. Most callers drop it, so it makes the pixels only if it is used."""

    __slots__ = ("_access", "_pixels")

    def __init__(self, image: Image.Image) -> None:
        self._pixels: _Pixels = vars(image)[_KEY]
        self._access: Any = None

    def _opened(self) -> Any:
        self._access = self._pixels.core().pixel_access(0)
        return self._access

    def __getitem__(self, place: tuple[int, int]) -> Any:
        return (self._access or self._opened())[place]

    def __setitem__(self, place: tuple[int, int], colour: object) -> None:
        (self._access or self._opened())[place] = colour


Image.Image._im = _OnDemand()  # type: ignore[assignment]  # every other image has its own


def image_of(picture: Picture, mode: str, info: Info | None = None) -> Image.Image:
    image = Image.Image()
    fields = vars(image)
    del fields["_im"]
    fields[_KEY], image._mode = _Pixels(picture, mode), mode
    image._size = picture.width, picture.height
    if info:
        image.info = {key: v.copy() if isinstance(v, list) else v for key, v in info.items()}
    return image


def from_array(pixels: np.ndarray, mode: str, info: Info | None = None) -> Image.Image:
    return image_of(Picture.of(pixels), mode, info)


def pending(image: object) -> Picture | None:
    """The picture of an image whose pixels Pillow has not been given."""
    fields = getattr(image, "__dict__", ())
    return fields[_KEY].picture if _KEY in fields and "_im" not in fields else None  # type: ignore


def picture_of(session: Session, image: Image.Image) -> Picture | None:
    """That of a pending image, or of a JPEG file that we can make one."""
    return pending(image) or (pending(image) if load_jpeg(session, image) else None)


def any_picture(session: Session, image: Image.Image) -> Picture | None:
    """Return what ``picture_of`` does, or else a copy of the pixels that Pillow holds."""
    if picture := picture_of(session, image):
        return picture
    (width, height), channels = image.size, CHANNELS.get(image.mode)
    is_loaded = getattr(image, "_im", None) is not None and not getattr(image, "tile", None)
    if channels and is_loaded and fits(width, height) and session.allows("pixels"):
        pixels = np.frombuffer(bytearray(image.tobytes()), np.uint8)
        return Picture.of(pixels.reshape(height, width, channels))
    return None


def fits(width: int, height: int) -> bool:
    """Whether it is a size for our kernels, and one of which Pillow would give no warning."""
    most = Image.MAX_IMAGE_PIXELS
    is_usual = 0 < width <= MOST_SIDE and 0 < height <= MOST_SIDE
    return is_usual and (most is None or width * height <= most)


def load_jpeg(session: Session, image: Image.Image) -> bool:
    """Leave an opened JPEG file as Pillow's ``load`` would, but pending, if its scan is sound.

    So a damaged file goes to Pillow, and raises there and then.
    """
    kind = type(image)
    if not isinstance(image, ImageFile.ImageFile) or (kind.__module__, kind.__name__) != _JPEG:
        return False
    (width, height), mode, file = image.size, image.mode, getattr(image, "fp", None)
    if not (
        isinstance(file, io.IOBase)
        and not file.closed
        and is_stock(kind.load)
        and len(image.tile) == 1
        and image.tile[0][2:] == (0, (mode, ""))
        and not image.decoderconfig  # which ``draft`` sets
        and vars(image).get("_im", False) is None
        and mode in CHANNELS
        and "progressive" not in image.info
        and fits(width, height)
        and session.wakes(width * height)
        and session.allows("JPEG")
    ):
        return False
    file.seek(0)
    index = session.index if mode == "RGB" else None  # grey is wanted whole, to be converted
    encoded = file.read()
    with spans.span(spans.DECODING):
        sound = SoundFile.of(encoded, (height, width, CHANNELS[mode]), index)
    if sound is None:
        return False
    vars(image)[_KEY] = _Pixels(Picture.of(sound), mode)
    del image._im
    if image._exclusive_fp:
        file.close()
    image.tile, image.readonly, image.map, image.fp = [], 0, None, None
    return True
