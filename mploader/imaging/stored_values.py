"""An image file's own values. Pillow stretches, narrows or inverts some to make them pictures."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

import numpy as np

from mploader.imaging.resampling import opencv

if TYPE_CHECKING:
    from PIL.Image import Image

_BITS, _PHOTOMETRIC, _SAMPLE_FORMAT = 258, 262, 339  # TIFF's tags
_WHITE_IS_ZERO, _UNSIGNED, _SIGNED = 0, 1, 2
_PNG_BITS, _PNG_COLOUR, _PNG_GREY_ALPHA = 24, 25, 4
# The bits of the first channel: in JPEG 2000's SIZ segment, less one, and in AVIF's pixi box.
_JPEG2000_BITS = re.compile(rb"\xff\x4f\xff\x51.{38}(.)", re.DOTALL)
_AVIF_BITS = re.compile(rb"pixi\0{4}.(.)", re.DOTALL)


def stored_values(image: Image, data: memoryview) -> np.ndarray:
    """The values in the file ``data``, which Pillow has opened as ``image`` and not yet read."""
    opened: Any = image
    tiles = list(getattr(image, "tile", ()))  # reading empties it
    pixels = np.asarray(image)
    if image.mode == "1":
        pixels = (pixels.view(np.uint8) != 0).astype(np.uint8)
    pixels = pixels.astype(pixels.dtype.newbyteorder("="), copy=False)
    if image.format == "PNG":
        if data[_PNG_BITS] == 16 and data[_PNG_COLOUR]:
            wide = _sixteen_bits(pixels, data)
            return wide[..., 2:] if data[_PNG_COLOUR] == _PNG_GREY_ALPHA else wide
        return _unstretched(pixels, image.mode, data[_PNG_BITS])
    if image.format == "TIFF":
        return _of_tiff(pixels, image.mode, opened.tag_v2, data)
    if image.format == "PPM":
        return 1 - pixels if image.mode == "1" else _of_netpbm(pixels, tiles[0], data)
    if image.format == "JPEG2000" and (found := _JPEG2000_BITS.search(data)):
        bits = found[1][0] + 1  # over 128 if they are signed
    elif image.format == "AVIF" and (found := _AVIF_BITS.search(data)):
        bits = found[1][0]
    else:
        return pixels
    if (spare := 8 * pixels.itemsize - bits) < 0:
        raise ValueError(f"its values cannot be read exactly from {image.format} of this depth")
    return pixels >> spare


def _unstretched(pixels: np.ndarray, mode: str, bits: int) -> np.ndarray:
    return pixels // (255 // (2**bits - 1)) if mode == "L" and bits < 8 else pixels


def _of_tiff(pixels: np.ndarray, mode: str, tags: dict[int, Any], data: memoryview) -> np.ndarray:
    bits, kind = tags.get(_BITS, (1,))[0], tags.get(_SAMPLE_FORMAT, (_UNSIGNED,))[0]
    if bits > 8 * pixels.itemsize:
        return _sixteen_bits(pixels, data)
    pixels = _unstretched(pixels, mode, bits)
    if tags.get(_PHOTOMETRIC, _WHITE_IS_ZERO) == _WHITE_IS_ZERO and mode in ("1", "L"):
        return 2**bits - 1 - pixels
    if (bits, kind) in ((8, _SIGNED), (32, _UNSIGNED)):
        return pixels.view(np.int8 if bits == 8 else np.uint32)
    return pixels


def _of_netpbm(pixels: np.ndarray, tile: Any, data: memoryview) -> np.ndarray:
    decoder, _, start, arguments = tile
    if decoder == "raw":
        return pixels
    is_wide = arguments[-1] > 255  # the largest value that the header allows
    if decoder == "ppm":
        values = np.frombuffer(data, ">u2" if is_wide else "u1", pixels.size, start)
    else:
        values = np.array(re.sub(rb"#[^\r\n]*", b"", data[start:]).split()[: pixels.size])
    dtype = pixels.dtype if pixels.itemsize > 1 or not is_wide else np.dtype(np.uint16)
    return values.astype(dtype).reshape(pixels.shape)


def _sixteen_bits(high_bytes: np.ndarray, data: memoryview) -> np.ndarray:
    """Colour by OpenCV, which keeps 16 bits. It is checked against the 8 that Pillow kept."""
    cv2 = opencv()
    wide = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if wide is not None and wide.ndim == high_bytes.ndim == 3:
        wide = wide[..., [2, 1, 0, 3][: min(wide.shape[2], high_bytes.shape[2])]]
        if np.array_equal(wide >> 8, high_bytes):
            return np.ascontiguousarray(wide)
    raise ValueError("its 16-bit values cannot be read exactly from this kind of file")
