"""One image whose crop, resize and flips are noted, and done together when its pixels are needed.

The arrays here are (height, width, 1 or 3) of uint8 in C order, and nobody ever changes one.
"""

from __future__ import annotations

import functools
import threading
from types import ModuleType
from typing import NamedTuple

import numpy as np

from mploader.imaging import pillow_pixels
from mploader.imaging.jpeg_baseline import SoundFile

MOST_SIDE = 8192  # of what is resized here, which bounds the scratch space
_NO_ROOM = np.empty(0, np.uint8)


class Filter(NamedTuple):
    radius: int  # 1 for bilinear, 2 for bicubic and 3 for Lanczos
    is_fine: bool  # whether the weights have Pillow's 22 bits, or torch's 14 or so
    rows_first: bool  # whether the pass along the rows comes before the pass down


class Picture:
    """A window of a source, and then flips. Only a window of an array may reach outside it."""

    __slots__ = ("_place", "channels", "height", "width")

    def __init__(self, place: _Place, height: int, width: int, channels: int) -> None:
        self._place, self.height, self.width, self.channels = place, height, width, channels

    @staticmethod
    def of(source: np.ndarray | SoundFile) -> Picture:
        return Picture((source, 0, 0, False, False), *source.shape)

    def crop(self, top: int, left: int, height: int, width: int) -> Picture:
        """What lies outside this picture is black."""
        source, y, x, mirrored, upended = self._place
        below, right = self.height - top - height, self.width - left - width
        if top < 0 or left < 0 or below < 0 or right < 0:
            place = self.pixels(), top, left, False, False
            return Picture(place, height, width, self.channels)
        y, x = y + (below if upended else top), x + (right if mirrored else left)
        return Picture((source, y, x, mirrored, upended), height, width, self.channels)

    def flip(self, mirror: bool, upend: bool) -> Picture:
        source, y, x, mirrored, upended = self._place
        place = source, y, x, mirrored != mirror, upended != upend
        return Picture(place, self.height, self.width, self.channels)

    def resize(self, height: int, width: int, method: Filter) -> Picture:
        """For three channels, and no side above ``MOST_SIDE``."""
        source, y, x, mirrored, upended = self._place
        if mirrored or upended or isinstance(source, _Resized) or not self._is_inside(source, y, x):
            source, y, x = self.pixels(), 0, 0  # weights are rounded, so flips must stay in order
        resized = _Resized(source, y, x, (self.height, self.width, height, width), method)
        return Picture((resized, 0, 0, False, False), height, width, 3)

    def _is_inside(self, source: np.ndarray | SoundFile, y: int, x: int) -> bool:
        return 0 <= y <= source.shape[0] - self.height and 0 <= x <= source.shape[1] - self.width

    def pixels(self) -> np.ndarray:
        source, y, x, mirrored, upended = self._place
        shape = self.height, self.width, self.channels
        if isinstance(source, _Resized):
            out = source.part(y, x, shape, mirrored, upended)
        else:
            out, y, x = _read(source, y, x, self.height, self.width)
            if out.shape != shape or y or x or mirrored or upended:
                out = pillow_pixels.reframe(out, y, x, shape, mirrored, upended)
        self._place = out, 0, 0, False, False
        return out


class _Resized(NamedTuple):
    source: np.ndarray | SoundFile
    top: int
    left: int
    shapes: tuple[int, int, int, int]  # the height and width before, and after
    method: Filter

    def part(
        self, y: int, x: int, shape: tuple[int, int, int], mirrored: bool, upended: bool
    ) -> np.ndarray:
        source, top, left, shapes, method = self
        height, width, scaled_height, scaled_width = shapes
        above, rows = _needed(y, shape[0], height, scaled_height, method.radius)
        before, columns = _needed(x, shape[1], width, scaled_width, method.radius)
        pixels, top, left = _read(source, top + above, left + before, rows, columns)
        top, left = top - above, left - before
        if not method.rows_first and height != scaled_height and width != scaled_width:
            upright, part = (height, width, scaled_height, width), (shape[0], columns, 3)
            pixels = _resize(pixels, top, left, upright, y, before, part, method, False, False)
            top, left, shapes = -y, -before, (scaled_height, width, scaled_height, scaled_width)
        return _resize(pixels, top, left, shapes, y, x, shape, method, mirrored, upended)


_Place = tuple[np.ndarray | SoundFile | _Resized, int, int, bool, bool]


def _read(
    source: np.ndarray | SoundFile, top: int, left: int, height: int, width: int
) -> tuple[np.ndarray, int, int]:
    if isinstance(source, SoundFile):
        return source.read(top, left, height, width)
    return source, top, left


def _needed(first: int, count: int, size: int, scaled: int, radius: int) -> tuple[int, int]:
    """The first source pixel that may reach these outputs, and how many do."""
    if count == scaled:
        return 0, size
    scale = size / scaled
    reach = radius * max(scale, 1) + 1
    start = max(int(first * scale - reach), 0)
    return start, min(int((first + count) * scale + reach), size) - start


def _resize(
    pixels: np.ndarray,
    top: int,
    left: int,
    shapes: tuple[int, int, int, int],
    y: int,
    x: int,
    shape: tuple[int, int, int],
    method: Filter,
    mirrored: bool,
    upended: bool,
) -> np.ndarray:
    kernels, out, (radius, is_fine, _) = _kernels(), np.empty(shape, np.uint8), method
    needed = kernels.ring_bytes(radius, shapes[0], shapes[2], shape[1])
    if len(_scratch.ring) < needed:
        _scratch.ring = np.empty(needed, np.uint8)
    space = _scratch.ring, _scratch.space
    kernels.resize(pixels, top, left, shapes, y, x, radius, is_fine, mirrored, upended, out, *space)
    return out


class _Scratch(threading.local):
    ring = _NO_ROOM

    @functools.cached_property
    def space(self) -> tuple[np.ndarray, ...]:
        """A few megabytes, of which only the pages in use take memory."""
        arrays: tuple[np.ndarray, ...] = _kernels().workspace(MOST_SIDE, MOST_SIDE)
        return arrays


_scratch = _Scratch()


@functools.cache
def _kernels() -> ModuleType:
    from mploader.kernels.image import pillow_resize

    return pillow_resize
