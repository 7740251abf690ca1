"""Image files: their size from the header, and their pixels on demand."""

from __future__ import annotations

import io
from typing import Any

import numpy as np

from mploader.extras import require
from mploader.formats import jpeg, png

MAX_PIXELS = 175_000_000  # just under Pillow's own limit
MODES = ("RGB", "L", "stored")
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000")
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


class Picture:
    """An encoded image whose header has been read. Any fault in it is a ``ValueError``."""

    __slots__ = ("_data", "_frame", "_mode", "_reader", "_turn", "shape")
    dtype = np.dtype(np.uint8)

    def __init__(self, data: np.ndarray, mode: str = "RGB", apply_exif: bool = False) -> None:
        if not data.size:
            raise ValueError("the image file is empty")
        self._data, self._mode, self._turn = data.data, mode, None
        self._reader: Any = jpeg if self._data[0] == 0xFF else png
        frame = self._reader.read_frame(self._data)
        self._frame = frame if mode == "RGB" else None
        if frame:
            _check_size(frame.height, frame.width)
        if self._frame and not apply_exif:
            height, width = self._frame[:2]
        else:
            image = self._open()
            width, height = image.size
            _check_size(height, width)
            if apply_exif and image.format != "TIFF":  # which Pillow always turns upright
                self._turn = _UPRIGHT.get(_guarded(image.getexif).get(_ORIENTATION))
        if self._turn:
            self._frame = None
            height, width = (width, height) if self._turn[2] else (height, width)
        self.shape: tuple[int, ...] = (height, width, 3) if mode == "RGB" else (height, width)

    def read(self, rows: int, out: np.ndarray) -> None:
        """Fill at least the first ``rows`` of ``out``, which is contiguous and of ``shape``."""
        if not (self._frame and _guarded(self._reader.decode, self._data, self._frame, rows, out)):
            out[...] = self.pixels()

    def pixels(self) -> np.ndarray:
        """By way of Pillow, and read-only. The mode "stored" gives any dtype and depth."""
        pixels = _guarded(self._converted, self._open())
        if not self._turn:
            return pixels
        down, across, transposed = self._turn
        return pixels[::down, ::across].swapaxes(0, int(transposed))

    def _open(self) -> Any:
        pillow = require("PIL.Image", "vision")
        pillow.init()
        formats = [name for name in _FORMATS if name in pillow.OPEN]
        try:
            return pillow.open(io.BytesIO(self._data), formats=formats)
        except pillow.UnidentifiedImageError:
            raise ValueError(
                f"these {len(self._data)} bytes, which begin {bytes(self._data[:12])!r}, are not "
                f"an image with a sound header in any of the formats {', '.join(formats)}"
            ) from None
        except Exception as error:
            raise ValueError(f"cannot read the image's header: {error}") from error

    def _converted(self, image: Any) -> np.ndarray:
        if self._mode == "stored":
            pixels = np.asarray(image.convert("L") if image.mode == "1" else image)
            return pixels.astype(pixels.dtype.newbyteorder("="), copy=False)
        if image.mode == "F" or image.mode.startswith("I"):  # Pillow would clip these at 255
            grey = np.asarray(image)
            if image.mode == "F" or grey.min() < 0 or grey.max() > 0xFFFF:
                raise ValueError('its values have no fixed range; use Decode(mode="stored")')
            image = require("PIL.Image", "vision").fromarray((grey >> 8).astype(np.uint8))
        image.info.pop("transparency", None)
        return np.asarray(image if image.mode == self._mode else image.convert(self._mode))


def _check_size(height: int, width: int) -> None:
    if not 0 < height * width <= MAX_PIXELS:
        raise ValueError(
            f"the image's header claims {height} x {width} pixels, and the limit is {MAX_PIXELS:,}"
        )


def _guarded(function: Any, *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except (ImportError, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise a dozen kinds
        raise ValueError(f"cannot decode the image: {error}") from error
