"""What Pillow does to pixels, on our kernels and to the same bytes.

Each function takes arrays (height, width, 1 or 3) of uint8 in C order, and gives a new one.
"""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Sequence
from types import ModuleType

import numpy as np

from mploader.workers import system

MOST_SIGMA = 32  # of a blur, whose time here grows with its radius
_f = np.float32


@functools.cache
def _kernels(name: str = "pillow_tones") -> ModuleType:
    return importlib.import_module(f"mploader.kernels.image.{name}")


def reframe(
    image: np.ndarray, top: int, left: int, shape: tuple[int, ...], mirrored: bool, flipped: bool
) -> np.ndarray:
    """A window of the image, flipped as asked. What lies outside the image is black."""
    out = np.empty(shape, np.uint8)
    _kernels().reframe(image, top, left, mirrored, flipped, out)
    return out


def look_up_into(image: np.ndarray, table: np.ndarray, planar: bool, address: int) -> None:
    """Write each value's entry in ``table`` (channels, 256), with the channels first or last."""
    _kernels().look_up(image.ravel(), table, planar, address)


def look_up(image: np.ndarray, table: np.ndarray) -> np.ndarray:
    out = np.empty_like(image)
    look_up_into(image, table, False, system.address(out))
    return out


def histogram(image: np.ndarray) -> list[int]:
    counts = np.empty((12, 256), np.int32)
    _kernels("tones").count_levels(image.ravel(), image.shape[2], counts)
    levels: list[int] = counts[: image.shape[2]].ravel().tolist()
    return levels


def blend(one: np.ndarray, other: np.ndarray, alpha: float, rounds: bool) -> np.ndarray:
    out = np.empty_like(one)
    _kernels().blend(one.ravel(), other.ravel(), float(alpha), 0.5 * rounds, out.ravel())
    return out


def to_luma(rgb: np.ndarray) -> tuple[np.ndarray, int]:
    """The grey image, and its mean as a whole number."""
    out = np.empty((*rgb.shape[:2], 1), np.uint8)
    return out, int(_kernels().to_luma(rgb.ravel(), out.ravel()) / out.size + 0.5)


def from_luma(luma: np.ndarray) -> np.ndarray:
    out = np.empty((*luma.shape[:2], 3), np.uint8)
    _kernels().from_luma(luma.ravel(), out.ravel())
    return out


def to_hsv(rgb: np.ndarray, turn: int = 0) -> np.ndarray:
    """Convert to HSV, and add ``turn`` to each hue, of which there are 256."""
    out = np.empty_like(rgb)
    _kernels().to_hsv(rgb.ravel(), turn, out.ravel())
    return out


def from_hsv(hsv: np.ndarray) -> np.ndarray:
    out = np.empty_like(hsv)
    _kernels().from_hsv(hsv.ravel(), out.ravel())
    return out


def blur(image: np.ndarray, sigma: float) -> np.ndarray:
    """Three boxes each way, with a radius that is not whole, as Gwosdek and others describe."""
    variance = _f(sigma) * _f(sigma) / _f(3)
    whole = _f(math.floor((float(_f(math.sqrt(12 * float(variance) + 1))) - 1) / 2))
    part = (2 * whole + 1) * (whole * (whole + 1) - 3 * variance)
    reach = whole + part / (6 * (variance - (whole + 1) * (whole + 1)))
    radius, inner = int(reach), int(_f(1 << 24) / (reach * 2 + 1))
    outer = ((1 << 24) - (2 * radius + 1) * inner) % (1 << 32) // 2
    (height, width, channels), margins = image.shape, 2 * radius + 2
    sums, out = np.empty(width * channels, np.uint16), np.empty_like(image)
    lines = np.empty((2, width + margins, channels), np.uint8)
    planes = np.empty((2, height + margins, width, channels), np.uint8)
    _kernels("pillow_filters").blur(image, radius, inner, outer, sums, lines, planes, out)
    return out


def smooth(image: np.ndarray) -> np.ndarray:
    out = image.copy()
    if min(image.shape[:2]) > 2:
        _kernels("pillow_filters").smooth(image, out)
    return out


def affine(
    rgb: np.ndarray, size: Sequence[int], matrix: tuple[float, ...], is_cubic: bool, fill: bytes
) -> np.ndarray:
    """Apply an affine map. ``matrix`` takes the result, of this width and height, to the image."""
    out, words = np.empty((size[1], size[0], 3), np.uint8), np.empty(rgb.size // 3, np.uint32)
    colour = int.from_bytes(fill, "little")
    _kernels("pillow_filters").affine(rgb, matrix, is_cubic, colour, words, out)
    return out
