"""Image files: their size from the header, and their pixels on demand."""

from __future__ import annotations

import functools
import io
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

import numpy as np

from mploader.extras import require
from mploader.imaging import bitmaps, jpeg, pillow_strict, png
from mploader.imaging.stored_values import stored_values
from mploader.workers.transport import slots

T = TypeVar("T")
MAX_PIXELS = 175_000_000  # just under Pillow's own limit
MODES = ("RGB", "L", "stored")
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000")
_UNCOMPRESSED = ("raw", "ppm", "ppm_plain")  # among Pillow's decoders
_MOST_KEPT_PIXELS = 1 << 16  # up to here, opening a file again would cost much of its time
_READERS = {0xFF: jpeg, 0x89: png}  # by the first byte
_ORIENTATION = 0x0112
# For each EXIF orientation: the step through rows and through columns, then whether to transpose.
_UPRIGHT = {
    2: (1, -1, False),
    3: (-1, -1, False),
    4: (-1, 1, False),
    5: (1, 1, True),
    6: (-1, 1, True),
    7: (-1, -1, True),
    8: (1, -1, True),
}


class EncodedImage:
    """An encoded image whose header has been read. Any fault in it is a ``ValueError``."""

    __slots__ = ("_data", "_frame", "_image", "_mode", "_turn", "shape")

    def __init__(self, data: np.ndarray, mode: str = "RGB", apply_exif: bool = False) -> None:
        if not data.size:
            raise ValueError("the image file is empty")
        self._data, self._mode, self._turn = data.data, mode, None
        self._frame: Any = _READERS.get(self._data[0], bitmaps).read_frame(self._data)
        self._image: Any = None
        if self._frame:
            height, width = self._frame[:2]
            _check_size(height, width)
        if apply_exif or not self._frame:
            image = self._open()
            if not self._frame:
                width, height = image.size
                _check_size(height, width)
                is_raw = image.tile and all(tile[0] in _UNCOMPRESSED for tile in image.tile)
                if is_raw and height * width > 8 * data.size:
                    raise ValueError(f"{data.size} bytes cannot hold {height} x {width} pixels")
                if height * width <= _MOST_KEPT_PIXELS:
                    self._image = image
            if apply_exif and image.format != "TIFF":  # which Pillow always turns upright
                self._turn = _UPRIGHT.get(_guarded(image.getexif).get(_ORIENTATION))
        if self._turn and self._turn[2]:
            height, width = width, height
        self.shape: tuple[int, ...] = (height, width, 3) if mode == "RGB" else (height, width)

    @property
    def turned(self) -> bool:
        return self._turn is not None

    def pixels(self, rows: int | None = None) -> np.ndarray:
        """Decodes the image, or at least its first ``rows``. The result must not be written to.

        It is uint8, unless the mode is "stored".
        """
        frame, stored = self._frame, None
        if isinstance(frame, png.Frame):
            rows = frame.height if self._turn or not rows else rows
            stored = _guarded(png.decode, self._data, frame, self._mode, rows)
        elif isinstance(frame, bitmaps.Frame):
            stored = bitmaps.decode(self._data, frame, self._mode)
        elif frame:  # Pillow would fill in what a JPEG lacks with grey, so it is the last resort
            stored = _guarded(self._of_jpeg, *frame)
        if stored is None:
            image, self._image = self._image or self._open(), None
            stored = _guarded(self._converted, image)
        if not self._turn:
            return stored
        down, across, transposed = self._turn
        return stored[::down, ::across].swapaxes(0, int(transposed))

    def _of_jpeg(self, height: int, width: int, components: int) -> np.ndarray | None:
        channels = 3 if components == 1 and self._mode == "RGB" else components
        if not jpeg.decode(self._data, stored := slots.empty((height, width, channels), np.uint8)):
            return None
        if channels == 1:
            return stored[..., 0]
        if channels == 3 and self._mode != "L":
            return stored
        mode, layout = ("CMYK", "CMYK;I") if channels == 4 else ("RGB", "RGB")
        pillow = require("PIL.Image", "vision")
        return self._converted(pillow.frombytes(mode, (width, height), stored.data, "raw", layout))

    def _open(self) -> Any:
        pillow, formats = _pillow()
        try:
            image = pillow.open(file := io.BytesIO(self._data), formats=formats)
        except pillow.UnidentifiedImageError:
            raise ValueError(
                f"these {len(self._data)} bytes, which begin {bytes(self._data[:12])!r}, are not "
                f"an image with a sound header in any of the formats {', '.join(formats)}"
            ) from None
        except Exception as error:
            raise ValueError(f"cannot read the image's header: {error}") from error
        if image.format == "JPEG2000" and b"\xff\xd9" not in file.getvalue():  # its last marker
            raise ValueError("cannot decode the image: the file is truncated")
        return image

    def _converted(self, image: Any) -> np.ndarray:
        if self._mode == "stored":
            return stored_values(image, self._data)
        if image.mode == "F" or image.mode.startswith("I"):  # Pillow would clip these at 255
            grey = np.asarray(image)
            if image.mode == "F" or grey.min() < 0 or grey.max() > 0xFFFF:
                raise ValueError('its values have no fixed range; use Decode(mode="stored")')
            image = require("PIL.Image", "vision").fromarray((grey >> 8).astype(np.uint8))
        image.info.pop("transparency", None)
        return np.asarray(image if image.mode == self._mode else image.convert(self._mode))


@functools.cache
def _pillow() -> tuple[ModuleType, list[str]]:
    """Returns Pillow's module, and those of our formats that it was built to read."""
    (pillow := require("PIL.Image", "vision")).init()
    return pillow, [name for name in _FORMATS if name in pillow.OPEN]


def _check_size(height: int, width: int) -> None:
    if not 0 < height * width <= MAX_PIXELS:
        raise ValueError(
            f"the image's header claims {height} x {width} pixels, and the limit is {MAX_PIXELS:,}"
        )


def _guarded(function: Callable[..., T], *arguments: object) -> T:
    """Calls a decoder strictly, and turns whatever it raises into a ``ValueError``."""
    try:
        return pillow_strict.strictly(function, *arguments)
    except (ImportError, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise a dozen kinds
        raise ValueError(f"cannot decode the image: {error}") from error
