"""Resizes windows of images: on our kernel where it applies, and otherwise by a library."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType

import numpy as np

from mploader.extras import require

# Columns of a table with a row for each image: a window of the source, the size that the window
# is scaled to, and the part of that which is kept.
WINDOW, SCALED, KEPT = slice(0, 4), slice(4, 6), slice(6, 10)
METHODS = ("nearest", "antialias", "linear", "cubic", "area", "pilcubic", "pillinear", "pilnearest")
_OPENCV = {"linear": "INTER_LINEAR", "cubic": "INTER_CUBIC", "area": "INTER_AREA"}
_PILLOW = {"pillinear": "BILINEAR", "pilcubic": "BICUBIC", "antialias": "LANCZOS"}
_WIDENING = (*_PILLOW, "area")  # filters that take in more pixels the more an image shrinks
_WIDEST_RADIUS = 3  # of a filter, in pixels of the smaller image
_KERNEL_DEPTHS = ((), (1,), (2,), (3,), (4,))
_OPENCV_DTYPES = ("uint8", "uint16", "int16", "float32", "float64")


@functools.cache
def opencv() -> ModuleType:
    """OpenCV without its threads, which would hang a forked worker and crowd the others."""
    cv2 = require("cv2", "vision")
    cv2.setNumThreads(0)
    return cv2


def kernel_suits(dtype: np.dtype, depth: tuple[int, ...], method: str | None) -> bool:
    return dtype == np.uint8 and method is not None and depth in _KERNEL_DEPTHS


def needed(cuts: np.ndarray) -> np.ndarray:
    """The top, left, bottom and right of the part of each source that reaches the result."""
    corners, sizes = cuts[:, :2], cuts[:, 2:4]
    if (cuts[:, SCALED] == cuts[:, 8:]).all():
        return np.hstack([corners, corners + sizes])
    scales = sizes / cuts[:, SCALED]
    reach = _WIDEST_RADIUS * np.maximum(scales, 1) + 2
    starts = np.maximum(cuts[:, 6:8] * scales - reach, 0)
    stops = np.minimum((cuts[:, 6:8] + cuts[:, 8:]) * scales + reach, sizes)
    return np.hstack([corners + starts, corners + stops]).astype(np.int64)


def by_kernel(table: np.ndarray, channels: int, method: str) -> Callable[[int, int, int], None]:
    """A function that writes images ``first`` to ``stop`` end to end at an address.

    ``table`` has each source's address and three strides in front of the usual columns.
    """
    from mploader.kernels.image.resampling import specialise

    resample, cuts = specialise(channels, method in _PILLOW), table[:, 4:]
    shrink = (
        (cuts[:, 2:4] / cuts[:, SCALED]).max(axis=0).tolist() if method in _WIDENING else (1, 1)
    )
    y_taps, x_taps = (int(6 * max(factor, 1)) + 3 for factor in shrink)
    largest = cuts.max(axis=0).tolist()
    height, width, taps = largest[8] + 3, largest[9] + 3, max(y_taps, x_taps)
    line = np.empty((max(largest[3], width) + x_taps) * channels + 64, np.uint8)
    ring = np.empty(2 * y_taps * (2 * width * channels + 128) + 64, np.uint8)
    arguments = (
        METHODS.index(method),
        np.empty((2, max(height, width)), np.int64),
        np.empty((2, max(height * y_taps, width * x_taps)), np.int16),
        np.empty(2 * width * x_taps, np.int32),
        np.empty(taps, np.float64),
        np.empty(taps, np.int64),
        line,
        ring,
    )
    return lambda first, stop, address: resample(table, first, stop, *arguments, address)


def by_library(image: np.ndarray, cut: list[int], method: str | None, out: np.ndarray) -> None:
    """Fill ``out`` from one image and its row of the table."""
    top, left, height, width, scaled_height, scaled_width, y, x, kept_height, kept_width = cut
    image = image[top : top + height, left : left + width]
    if method and (height, width) != (scaled_height, scaled_width):
        image = resized(image, scaled_height, scaled_width, method)
    out[...] = image[y : y + kept_height, x : x + kept_width]


def resized(image: np.ndarray, height: int, width: int, method: str) -> np.ndarray:
    """Resizes one image of any dtype and number of channels, with NumPy, Pillow or OpenCV."""
    if method in ("nearest", "pilnearest"):
        for axis, size in enumerate((height, width)):
            image = image.take(_nearest(image.shape[axis], size, method == "pilnearest"), axis)
        return image
    if image.ndim == 3 and (method in _PILLOW or image.shape[2] > 4):
        planes = [resized(plane, height, width, method) for plane in image.transpose(2, 0, 1)]
        return np.stack(planes, axis=2)
    if method in _PILLOW:
        pillow = require("PIL.Image", "vision")
        plane = pillow.fromarray(image.astype(np.float32))
        result = np.asarray(plane.resize((width, height), pillow.Resampling[_PILLOW[method]]))
    else:
        cv2 = opencv()
        result = cv2.resize(
            for_opencv(image), (width, height), interpolation=getattr(cv2, _OPENCV[method])
        )
    return rounded(result, image.dtype).reshape(height, width, *image.shape[2:])


@functools.lru_cache(1024)
def _nearest(source: int, target: int, centred: bool) -> np.ndarray:
    if centred:
        steps = np.full(target, source / target)  # added up, as Pillow does, so that ties agree
        steps[0] /= 2
        return steps.cumsum().astype(np.int64)
    return (np.arange(target) * (1 / (target / source))).astype(np.int64)  # OpenCV's rounding


def for_opencv(image: np.ndarray) -> np.ndarray:
    """The image in a dtype that OpenCV computes with."""
    known = image.dtype == np.uint8 or (image.dtype.name in _OPENCV_DTYPES and image.dtype.isnative)
    return image if known else image.astype(np.float64)


def rounded(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The nearest values of ``dtype``."""
    if values.dtype != dtype and dtype.kind != "f":
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        values = np.rint(values).clip(low, high)
    return values.astype(dtype, copy=False)
