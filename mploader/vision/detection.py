"""The resizes, crops and pads of the usual recipes for detection."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import Self

import numpy as np

from mploader import checks
from mploader.columns import columns
from mploader.columns.columns import Column
from mploader.imaging.image_files import MAX_PIXELS
from mploader.imaging.motions import Cut, Motion, Track
from mploader.imaging.padded import padded
from mploader.imaging.pixels import Pixels
from mploader.imaging.regions import Regions
from mploader.imaging.resampling import METHODS
from mploader.randomness.draws import Draws
from mploader.vision.base import (
    ImageTransform,
    Inter,
    Size,
    colour,
    integers,
    interval,
    sizes_of,
    uniforms,
)
from mploader.vision.framing import padding_motion
from mploader.vision.resizing import Resizing


def _within_limit(sizes: np.ndarray) -> np.ndarray:
    if sizes.prod(axis=1).max() > MAX_PIXELS:
        raise ValueError(f"the result would have more than {MAX_PIXELS:,} pixels")
    return sizes.astype(np.int64)


class _Rescaling(Resizing):
    """Scales both sides of each image by one random factor."""

    random = True

    @abstractmethod
    def factors(self, draws: Draws, sizes: np.ndarray) -> np.ndarray:
        """Return the factor for each image.

        Args:
            draws: The source of each image's random numbers.
            sizes: The images' heights and widths, as an array (images, 2).
        """

    def _targets(self, draws: Draws, sizes: np.ndarray) -> np.ndarray:
        exact = sizes * self.factors(draws, np.maximum(sizes, 1))[:, None]
        return _within_limit(np.maximum(np.floor(exact + 1e-6), 1))

    def edit(self, draws: Draws, images: Regions) -> Column:
        heights, widths = self._targets(draws, images.sizes).T
        return images.resize(heights, widths, self.method)

    def motions(self, draws: Draws, sizes: np.ndarray) -> list[Motion]:
        targets = self._targets(draws, sizes)
        return [Motion.scaling(targets / sizes, 0, targets)]


class ScaleJitter(_Rescaling):
    """Scales an image to fit in a size, times a random factor. It keeps its proportions.

    For large-scale jitter, follow it with ``RandomCrop(target_size, pad_if_needed=True)``. Only
    what that crop keeps is then decoded and resized.

    Args:
        target_size: The (height, width) that the image just fits in at a factor of 1, or one number
            for a square.
        scale_range: The range (least, most) of the factor, which is above 0.
        interpolation: The filter, an ``Inter`` or its name. ``Inter.PILLINEAR`` antialiases as
            torchvision does.

    Example:
        >>> vision.ScaleJitter(10, (2, 2))(np.zeros((20, 40, 3), np.uint8)).shape
        (10, 20, 3)
    """

    def __init__(
        self,
        target_size: Size,
        scale_range: Sequence[float] = (0.1, 2.0),
        interpolation: Inter | str = Inter.BILINEAR,
    ) -> None:
        self.size = integers("target_size", target_size, (1, 2), 1)
        self.scale = interval("scale_range", scale_range, 1e-6)
        self.method = METHODS[Inter(interpolation)]

    def factors(self, draws: Draws, sizes: np.ndarray) -> np.ndarray:
        return (self.size / sizes).min(axis=1) * draws.uniform(*self.scale)


class RandomShortestSize(_Rescaling):
    """Scales an image so that its shorter side has one of some lengths. It keeps its proportions.

    Args:
        min_size: The lengths in pixels, which are equally likely, or one length.
        max_size: The most that the longer side may be. If it would be more, the image is smaller.
        interpolation: The filter, an ``Inter`` or its name. ``Inter.PILLINEAR`` antialiases as
            torchvision does.

    Example:
        >>> resize = vision.RandomShortestSize([5, 15], max_size=20)
        >>> sorted({resize(np.zeros((20, 40), np.uint8)).shape for _ in range(50)})
        [(5, 10), (10, 20)]
    """

    def __init__(
        self,
        min_size: Size,
        max_size: int | None = None,
        interpolation: Inter | str = Inter.BILINEAR,
    ) -> None:
        self.lengths = np.array([checks.integer("min_size", n, 1) for n in np.ravel(min_size)])
        if not len(self.lengths):
            raise ValueError("min_size must hold at least one length")
        self.longest = np.inf if max_size is None else checks.integer("max_size", max_size, 1)
        self.method = METHODS[Inter(interpolation)]

    def factors(self, draws: Draws, sizes: np.ndarray) -> np.ndarray:
        lengths = self.lengths[draws.below(len(self.lengths))]
        return np.minimum(lengths / sizes.min(axis=1), self.longest / sizes.max(axis=1))


class _EachItsOwn(ImageTransform):
    """A transform whose results differ in size, even if its images do not."""

    random = moves_pixels = True

    def uniform(self, draws: Draws, *values: Column) -> Column:
        return self.column(draws, values[0])


def _each(images: Column) -> list[Pixels]:
    return [Pixels.of(row[None]) for row in columns.rows(images)]


class RandomZoomOut(_EachItsOwn):
    """Puts some images at a random place on a larger canvas, as SSD's recipe does.

    Args:
        fill_value: The canvas's colour: a level from 0 to 255, or (red, green, blue).
        side_range: The range (least, most) of the canvas's sides over the image's, at least 1.
        prob: The probability, from 0 to 1, that an image is changed.

    Example:
        >>> canvas = vision.RandomZoomOut(9, (2, 2), prob=1)(np.uint8([[1]]))
        >>> canvas.shape, sorted(canvas.ravel().tolist())
        ((2, 2), [1, 9, 9, 9])
    """

    def __init__(
        self, fill_value: Size = 0, side_range: Sequence[float] = (1.0, 4.0), prob: float = 0.5
    ) -> None:
        self.fill = colour("fill_value", fill_value)
        self.sides = interval("side_range", side_range, 1)
        self.prob = checks.number("prob", prob, 0, 1)

    def _margins(self, draws: Draws, sizes: np.ndarray) -> np.ndarray:
        factors = np.where(draws.chance(self.prob), draws.uniform(*self.sides), 1)
        spare = (_within_limit(np.floor(sizes * factors[:, None])) - sizes)[:, ::-1]
        before = (uniforms(draws, 2).T * (spare + 1)).astype(np.int64)
        return np.hstack([before, spare - before])

    def column(self, draws: Draws, images: Column) -> Column:
        margins = self._margins(draws, sizes_of(images))
        return padded(images, margins, self.fill) or [
            image.pad(own, "constant", self.fill).materialize()[0]
            for image, own in zip(_each(images), margins.tolist(), strict=True)
        ]

    def motions(self, draws: Draws, sizes: np.ndarray) -> list[Motion]:
        return [padding_motion(sizes, self._margins(draws, sizes))]


class RandomIoUCrop(_EachItsOwn):
    """Keeps a random window that overlaps one of an image's boxes enough, as SSD's recipe does.

    It works inside a ``Joint`` that has boxes. For each image it draws one of ``sampler_options``,
    and tries windows until one has that intersection over union with a box whose centre it holds.
    Objects whose centres are outside are dropped. If no window is found for any of 8 options, or
    there is no box, the image stays whole.

    Args:
        min_scale, max_scale: The range of each of the window's sides over the image's, up to 1.
        min_aspect_ratio, max_aspect_ratio: The range of the window's width over its height.
        sampler_options: The least overlaps to draw from. One of 1 or more keeps the whole image.
            None means 0, 0.1, 0.3, 0.5, 0.7, 0.9 and 1.
        trials: How many windows to try for each option, from 1 to 1000.

    Raises:
        ValueError: When it runs, if it is not inside a ``Joint``.

    Example:
        >>> crop = vision.Joint([vision.RandomIoUCrop(0.5, 0.5, sampler_options=[0])], boxes="box")
        >>> image, boxes = crop(np.zeros((20, 20), np.uint8), [[0, 0, 20, 20]])
        >>> image.shape, boxes.tolist()
        ((10, 10), [[0.0, 0.0, 10.0, 10.0]])
    """

    _ROUNDS = 8
    windows: np.ndarray | None = None  # what ``choose`` gave for the block in hand

    def __init__(
        self,
        min_scale: float = 0.3,
        max_scale: float = 1.0,
        min_aspect_ratio: float = 0.5,
        max_aspect_ratio: float = 2.0,
        sampler_options: Sequence[float] | None = None,
        trials: int = 40,
    ) -> None:
        self.scale = interval("min_scale and max_scale", (min_scale, max_scale), 0, 1)
        self.ratio = interval("the aspect ratios", (min_aspect_ratio, max_aspect_ratio), 0)
        given = (0, 0.1, 0.3, 0.5, 0.7, 0.9, 1) if sampler_options is None else sampler_options
        self.options = [checks.number("each of sampler_options", least, 0) for least in given]
        if not self.options:
            raise ValueError("sampler_options must hold at least one overlap")
        self.trials = checks.integer("trials", trials, 1, 1000)

    def for_mask(self, fill: int) -> Self:
        return self

    def choose(self, draws: Draws, track: Track) -> np.ndarray:
        """Draw a window for each image, and return rows of (top, left, height, width).

        Args:
            draws: The source of each image's random numbers.
            track: The images' sizes and boxes.
        """
        windows = np.hstack([np.zeros_like(track.sizes), track.sizes])
        moved = track.moved_boxes()
        rows = np.arange(len(track)).repeat([len(boxes) for boxes in track.boxes])[moved.seen]
        boxes = np.split(moved.corners[moved.seen], rows.searchsorted(range(1, len(track))))
        waiting = np.unique(rows)
        for number in range(self._ROUNDS):
            own = draws.branch(number).take(waiting)
            overlaps = np.take(self.options, own.below(len(self.options)))
            units = uniforms(own, 4 * self.trials).T.reshape(len(waiting), self.trials, 4)
            failed = []
            for row, least, tries in zip(waiting.tolist(), overlaps, units, strict=True):
                if least < 1:
                    found = self._fitting(tries, track.sizes[row, ::-1], boxes[row], least)
                    windows[row] = found[0, (1, 0, 3, 2)] if len(found) else windows[row]
                    failed += [] if len(found) else [row]
            if not len(waiting := np.array(failed, np.int64)):
                break
        return windows

    def _fitting(
        self, units: np.ndarray, size: np.ndarray, boxes: np.ndarray, least: float
    ) -> np.ndarray:
        """Return the tries that will do, as rows of (x, y, width, height). ``size`` is (x, y)."""
        sides = np.floor((self.scale[0] + units[:, :2] * (self.scale[1] - self.scale[0])) * size)
        starts = np.floor(units[:, 2:] * (size - sides + 1))
        near, far = starts[:, None], (starts + sides)[:, None]
        centres = (boxes[:, :2] + boxes[:, 2:]) / 2
        holds = ((near < centres) & (centres < far)).all(axis=2)
        shared = (np.minimum(far, boxes[:, 2:]) - np.maximum(near, boxes[:, :2])).prod(axis=2)
        union = sides.prod(axis=1)[:, None] + (boxes[:, 2:] - boxes[:, :2]).prod(axis=1) - shared
        fits = (holds & (shared >= least * union)).any(axis=1)
        width, height = sides.T
        fits &= (width >= self.ratio[0] * height) & (width <= self.ratio[1] * height)
        return np.hstack([starts, sides])[fits].astype(np.int64)

    def _chosen(self) -> np.ndarray:
        if self.windows is None:
            raise ValueError("RandomIoUCrop needs boxes, so put it inside a Joint that has them")
        return self.windows

    def column(self, draws: Draws, images: Column) -> Column:
        if (regions := Regions.of(images)) is not None:
            return regions.crop(*self._chosen().T)
        pairs = zip(_each(images), self._chosen().tolist(), strict=True)
        return [image.crop(*window).materialize()[0] for image, window in pairs]

    def motions(self, draws: Draws, sizes: np.ndarray) -> list[Motion]:
        corners, kept = np.hsplit(self._chosen(), 2)
        return [Motion.scaling(1, -corners, kept, Cut.BY_CENTRE)]
