"""Changes of colour and tone, each made in place to one contiguous uint8 image with channels."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from mploader.imaging.resampling import opencv

Change = Callable[[np.ndarray, Any], object]  # of an image, by an amount
WHOLE_HISTOGRAM = 0.0, ()  # no cutoff, and no level ignored
_COUNTS = 12, 256  # see the kernel
_LUMA = (0.299, 0.587, 0.114)
_TO_GREY = np.array([_LUMA] * 3, np.float32)
_FROM_GREY = np.eye(3, dtype=np.float32) - _TO_GREY
_SMOOTH = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]], np.float32) / 13
_DETAIL = np.diag(np.array([0, 1, 0], np.float32)) - _SMOOTH


def _flat(image: np.ndarray) -> np.ndarray:
    """View an image as having one channel, which is the form that OpenCV is quickest with."""
    return image.reshape(len(image), -1)


def _is_grey(image: np.ndarray) -> bool:
    if image.shape[2] not in (1, 3):
        raise ValueError(f"it takes grey or RGB images, channels last, not the shape {image.shape}")
    return image.shape[2] == 1


def brightness(image: np.ndarray, factor: float) -> None:
    flat = _flat(image)
    opencv().convertScaleAbs(flat, flat, factor)


def shift(image: np.ndarray, levels: list[float]) -> None:
    if _is_grey(image):
        raise ValueError("it takes RGB images, but this one is grey")
    opencv().add(image, (*levels, 0), image)


def contrast(image: np.ndarray, factor: float) -> None:
    cv2, flat = opencv(), _flat(image)
    grey = image if _is_grey(image) else cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    mean = round(cv2.sumElems(grey)[0] / grey.size)
    cv2.addWeighted(flat, factor, flat, 0, (1 - factor) * mean, flat)


def saturation(image: np.ndarray, factor: float) -> None:
    if not _is_grey(image):
        opencv().transform(image, _TO_GREY + factor * _FROM_GREY, image)


def hue(image: np.ndarray, turns: float) -> None:
    if not _is_grey(image) and (shift := round(turns * 256) % 256):
        cv2 = opencv()
        hsv = cv2.cvtColor(image, cv2.COLOR_RGB2HSV_FULL)
        hsv.reshape(len(hsv), -1)[:] += _hues(image.shape[1]) * np.uint8(shift)
        cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB_FULL, image)


@functools.lru_cache(64)
def _hues(width: int) -> np.ndarray:
    return np.tile(np.array([1, 0, 0], np.uint8), width)


def sharpness(image: np.ndarray, factor: float) -> None:
    """Blend an image with a smoothed copy. The outermost pixels stay as they are."""
    filtered = opencv().filter2D(image, -1, _SMOOTH + factor * _DETAIL)
    image[1:-1, 1:-1] = filtered.reshape(image.shape)[1:-1, 1:-1]


def gamma(image: np.ndarray, power_and_gain: tuple[float, float]) -> None:
    flat = _flat(image)
    opencv().LUT(flat, _gamma_table(*power_and_gain), flat)


@functools.lru_cache(64)
def _gamma_table(power: float, gain: float) -> np.ndarray:
    return np.rint(255 * gain * np.linspace(0, 1, 256) ** power).clip(0, 255).astype(np.uint8)


def grey(image: np.ndarray, _: object = None) -> None:
    if not _is_grey(image):
        cv2 = opencv()
        cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB, image)


def invert(image: np.ndarray, _: object = None) -> None:
    np.invert(image, image)


def posterize(image: np.ndarray, bits: int) -> None:
    np.bitwise_and(image, 0xFF00 >> bits & 0xFF, image)


def solarize(image: np.ndarray, levels: tuple[int, int]) -> None:
    """Inverts the values from the first level to the second, inclusive."""
    flat = _flat(image)
    np.bitwise_xor(flat, opencv().inRange(flat, *levels), flat)


def equalize(image: np.ndarray, _: object = None) -> None:
    _kernels().equalize(image.reshape(-1), _channels(image), np.empty(_COUNTS, np.int32))


def stretch(image: np.ndarray, cutoff_and_ignored: tuple[float, tuple[int, ...]]) -> None:
    kernels, flat, channels = _kernels(), _flat(image), _channels(image)
    ends, scales = np.empty((2, flat.shape[1]), np.uint8), np.empty(flat.shape[1], np.float32)
    if trimmed := cutoff_and_ignored != WHOLE_HISTOGRAM:
        counts, (cutoff, ignored) = np.empty(_COUNTS, np.int32), cutoff_and_ignored
        kernels.count_levels(image.reshape(-1), channels, counts)
        kernels.trimmed_range(counts, channels, cutoff, _counted(ignored), ends)
    kernels.stretch(flat, channels, trimmed, ends, scales)


def _channels(image: np.ndarray) -> int:
    if image.shape[2] > 4:
        raise ValueError(f"it takes up to 4 channels, last, and not the shape {image.shape}")
    return image.shape[2]


@functools.cache
def _kernels() -> ModuleType:
    from mploader.kernels.image import tones

    return tones


@functools.lru_cache(64)
def _counted(ignored: tuple[int, ...]) -> np.ndarray:
    return np.isin(np.arange(256), ignored, invert=True).astype(np.int32)


def editable(images: np.ndarray) -> np.ndarray:
    """Check that ``images`` are uint8, and copy them unless they are contiguous and writable."""
    if images.dtype != np.uint8:
        raise TypeError(
            f"it takes uint8 images, not {images.dtype}. "
            "Put it before Rescale, Normalize and ToTensor."
        )
    if not images.size:
        raise ValueError(f"an image of shape {images.shape} has no pixels")
    return images if images.flags.carray else images.copy()
