"""One image whose crop, resize and flips are noted, and done together when its pixels are needed.

The arrays here are (height, width, 1 or 3) of uint8 in C order, and nobody ever changes one.
Only a source may be in another order.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import numpy as np

from mploader.imaging import pillow_pixels
from mploader.imaging.jpeg_baseline import SoundFile
from mploader.imaging.pixel_steps import Axis
from mploader.imaging.pixels import Pixels
from mploader.imaging.regions import Renderer

MOST_SIDE = 8192  # of what is resized here, which bounds the scratch space
_SMALL_BYTES = 16 << 10  # of a source that is copied sooner than a kernel is called for it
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
        source, y, x, mirrored, flipped = self._place
        below, right = self.height - top - height, self.width - left - width
        if top < 0 or left < 0 or below < 0 or right < 0:
            is_whole = type(source) is np.ndarray and source.shape[:2] == (self.height, self.width)
            if not is_whole or y or x or mirrored or flipped:
                source = self.pixels()
            return Picture((source, top, left, False, False), height, width, self.channels)
        y, x = y + (below if flipped else top), x + (right if mirrored else left)
        return Picture((source, y, x, mirrored, flipped), height, width, self.channels)

    def flip(self, mirror: bool, flip: bool) -> Picture:
        source, y, x, mirrored, flipped = self._place
        place = source, y, x, mirrored != mirror, flipped != flip
        return Picture(place, self.height, self.width, self.channels)

    def resize(self, height: int, width: int, method: Filter) -> Picture:
        """Note a resize. The picture must have three channels, and no side above ``MOST_SIDE``."""
        source, y, x, mirrored, flipped = self._place
        if mirrored or flipped or isinstance(source, _Resized) or not self._is_inside(source, y, x):
            source, y, x = self.pixels(), 0, 0  # weights are rounded, so flips must stay in order
        resized = _Resized(source, y, x, (self.height, self.width, height, width), method)
        return Picture((resized, 0, 0, False, False), height, width, 3)

    def _is_inside(self, source: np.ndarray | SoundFile, y: int, x: int) -> bool:
        return 0 <= y <= source.shape[0] - self.height and 0 <= x <= source.shape[1] - self.width

    def source_bytes(self) -> int:
        """The memory that it holds until its pixels are made."""
        source = self._place[0]
        return (source.source if isinstance(source, _Resized) else source).nbytes

    def pixels(self) -> np.ndarray:
        source, y, x, mirrored, flipped = self._place
        shape = self.height, self.width, self.channels
        if isinstance(source, _Resized):
            source.write(y, x, mirrored, flipped, out := np.empty(shape, np.uint8))
        else:
            out, y, x = _read(source, y, x, self.height, self.width)
            if out.shape != shape or y or x or mirrored or flipped:
                out = pillow_pixels.reframe(out, y, x, shape, mirrored, flipped)
        self._place = out, 0, 0, False, False
        return out

    def write(self, out: np.ndarray) -> None:
        """Puts the pixels there, and need not keep them."""
        if isinstance(source := self._place[0], _Resized):
            source.write(*self._place[1:], out)
        else:
            out[...] = self.pixels()


def column_of(pictures: Sequence[Picture]) -> Pixels | None:
    """The pictures as a pipeline's lazy column, or None if they differ in shape."""
    shape, *others = {(picture.height, picture.width, picture.channels) for picture in pictures}
    if others:
        return None
    sources, *places = zip(*[picture._place for picture in pictures], strict=True)
    arrays = [source for source in sources if type(source) is np.ndarray]
    is_alike = len(arrays) == len(sources) and len({array.shape for array in arrays}) == 1
    if not is_alike or arrays[0].nbytes > _SMALL_BYTES:
        rows = _Rows(pictures, shape)
        return Pixels(rows, Axis.whole(shape[0]), Axis.whole(shape[1]), rows.dtype)
    (ys, xs, mirrored, flipped), (height, width, _) = np.array(places, np.int64), shape
    images = Pixels.of(np.concatenate(arrays).reshape(len(arrays), *arrays[0].shape))
    ends = xs.max() + width - images.width, ys.max() + height - images.height
    margins = [max(int(margin), 0) for margin in (-xs.min(), -ys.min(), *ends)]
    images = images.pad(margins, "constant", [0])
    images = images.crop(ys + margins[1], xs + margins[0], height, width)
    return images.flip_horizontally(mirrored).flip_vertically(flipped)


class _Rows:
    """A source for ``Pixels``, which makes each picture when its turn comes."""

    dtype = np.dtype(np.uint8)

    def __init__(self, pictures: Sequence[Picture], row_shape: tuple[int, int, int]) -> None:
        self._pictures, self.row_shape = pictures, row_shape

    def __len__(self) -> int:
        return len(self._pictures)

    def renderer(self) -> Renderer:
        def render(first: int, stop: int, out: np.ndarray) -> None:
            rows = out.reshape(-1, *self.row_shape)
            for number, picture in enumerate(self._pictures[first:stop]):
                picture.write(rows[number])

        return render


class _Resized(NamedTuple):
    source: np.ndarray | SoundFile
    top: int
    left: int
    shapes: tuple[int, int, int, int]  # the height and width before, and after
    method: Filter

    def write(self, y: int, x: int, mirrored: bool, flipped: bool, out: np.ndarray) -> None:
        shape = out.shape
        source, top, left, shapes, method = self
        height, width, scaled_height, scaled_width = shapes
        above, rows = _needed(y, shape[0], height, scaled_height, method.radius)
        before, columns = _needed(x, shape[1], width, scaled_width, method.radius)
        pixels, top, left = _read(source, top + above, left + before, rows, columns)
        top, left = top - above, left - before
        if not method.rows_first and height != scaled_height and width != scaled_width:
            upright = height, width, scaled_height, width
            part = np.empty((shape[0], columns, 3), np.uint8)
            _resize(pixels, top, left, upright, y, before, part, method, False, False)
            pixels, top, left = part, -y, -before
            shapes = scaled_height, width, scaled_height, scaled_width
        _resize(pixels, top, left, shapes, y, x, out, method, mirrored, flipped)


_Place = tuple[np.ndarray | SoundFile | _Resized, int, int, bool, bool]


def _read(
    source: np.ndarray | SoundFile, top: int, left: int, height: int, width: int
) -> tuple[np.ndarray, int, int]:
    if isinstance(source, SoundFile):
        return source.read(top, left, height, width)
    return np.ascontiguousarray(source), top, left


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
    out: np.ndarray,
    method: Filter,
    mirrored: bool,
    flipped: bool,
) -> None:
    kernels, (radius, is_fine, _) = _kernels(), method
    needed = kernels.ring_bytes(radius, shapes[0], shapes[2], out.shape[1])
    if len(_scratch.ring) < needed:
        _scratch.ring = np.empty(needed, np.uint8)
    space = _scratch.ring, _scratch.space
    kernels.resize(pixels, top, left, shapes, y, x, radius, is_fine, mirrored, flipped, out, *space)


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
