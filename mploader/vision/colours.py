"""Transforms of the colour and tone of uint8 images."""

from __future__ import annotations

import itertools
import math
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import numpy as np

from mploader import checks
from mploader.blocks import columns
from mploader.blocks.columns import Column, Picked
from mploader.blocks.draws import Draws
from mploader.vision import tones
from mploader.vision.base import BlockTransform, Range, Size, integers, interval, uniforms
from mploader.workers import slots


class _Recolouring(BlockTransform):
    @abstractmethod
    def edit(self, draws: Draws, images: Iterable[np.ndarray]) -> None:
        """Change the images in place, going through all of them."""

    def preload(self) -> None:
        draws = Draws(np.arange(64).reshape(-1, 2), 0)
        self.edit(draws, np.zeros((len(draws), 4, 4, 3), np.uint8))

    def images(self, draws: Draws, images: np.ndarray) -> np.ndarray:
        self.edit(draws, images := tones.editable(images))
        return images

    def column(self, draws: Draws, images: Column) -> Column:
        if columns.row_shape(images) is None:
            rows = columns.rows(columns.settle(images))
            if all(np.ndim(row) == 3 for row in rows):
                self.edit(draws, rows := list(map(tones.editable, rows)))
                return rows
            images = rows
        elif isinstance(images, Picked) and images.dtype == np.uint8:
            shape = images.row_shape
            if len(shape) == 3 and columns.is_heavy(images):
                out = slots.empty((len(images), *shape), np.uint8)
                self.edit(draws, map(_copied, images.views(), out))  # while it is in the cache
                return out
        return super().column(draws, images)


def _copied(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    target[...] = source
    return target


class _Tone(_Recolouring):
    """Makes one ``change`` to each image, by ``amount`` or by what is drawn for it."""

    change: ClassVar[Any]  # a ``tones.Change``
    amount: Any = None
    prob = 1.0

    def amounts(self, draws: Draws) -> Iterable[Any]:
        """What to give ``change`` for each image."""
        return itertools.repeat(self.amount)

    def edit(self, draws: Draws, images: Iterable[np.ndarray]) -> None:
        change = type(self).change
        chosen: Iterable[Any] = zip(images, self.amounts(draws), strict=False)
        if self.prob < 1:
            chosen = itertools.compress(chosen, draws.chance(self.prob).tolist())
        for image, amount in chosen:
            change(image, amount)


class _Sometimes(_Tone):
    random = True

    def __init__(self, prob: float = 0.5) -> None:
        self.prob = checks.number("prob", prob, 0, 1)


class Invert(_Tone):
    """Gives ``255 - image``."""

    change = tones.invert


class RandomInvert(_Sometimes):
    """``Invert`` with probability ``prob``."""

    change = tones.invert


class Equalize(_Tone):
    """Flattens each channel's histogram."""

    change = tones.equalize


class RandomEqualize(_Sometimes):
    """``Equalize`` with probability ``prob``."""

    change = tones.equalize


class AutoContrast(_Tone):
    """Stretches each channel to span 0 to 255.

    The levels ``ignore``, and ``cutoff`` percent of the pixels at each end, are left out of count.
    """

    change = tones.stretch

    def __init__(self, cutoff: float = 0.0, ignore: Size | None = None) -> None:
        listed = () if ignore is None else np.ravel(ignore).tolist()
        ignored = tuple(checks.integer("ignore", level, 0, 255) for level in listed)
        self.amount = checks.number("cutoff", cutoff, 0, 50) / 100, ignored


class RandomAutoContrast(AutoContrast):
    """``AutoContrast`` with probability ``prob``."""

    random = True

    def __init__(self, cutoff: float = 0.0, ignore: Size | None = None, prob: float = 0.5) -> None:
        super().__init__(cutoff, ignore)
        self.prob = checks.number("prob", prob, 0, 1)


class Posterize(_Tone):
    """Keeps the highest ``bits`` of each value."""

    change = tones.posterize

    def __init__(self, bits: int) -> None:
        self.amount = checks.integer("bits", bits, 0, 8)


class RandomPosterize(_Tone):
    """``Posterize`` to a number of bits drawn from the inclusive range ``bits``."""

    change, random = tones.posterize, True
    saved_names: ClassVar = {"bit_range": "bits"}

    def __init__(self, bits: Size = (8, 8)) -> None:
        self.low, self.high = map(int, interval("bits", integers("bits", bits, (1, 2)), 1, 8))

    def amounts(self, draws: Draws) -> Iterable[Any]:
        return (self.low + draws.below(self.high - self.low + 1)).tolist()


def _solarized(low: float, high: float) -> tuple[int, int]:
    return math.ceil(low), 255 if low == high else math.floor(high)


class Solarize(_Tone):
    """Inverts the values from ``threshold`` up, or those in the inclusive range (low, high)."""

    change = tones.solarize

    def __init__(self, threshold: Range) -> None:
        pair = threshold if isinstance(threshold, list | tuple) else (threshold, threshold)
        self.amount = _solarized(*interval("threshold", pair, 0, 255))


class RandomSolarize(_Tone):
    """``Solarize`` between two levels drawn from the inclusive range ``threshold``."""

    change, random = tones.solarize, True

    def __init__(self, threshold: Sequence[int] = (0, 255)) -> None:
        self.low, self.high = map(int, interval("threshold", threshold, 0, 255))

    def amounts(self, draws: Draws) -> Iterable[Any]:
        levels = np.sort([self.low + draws.below(self.high - self.low + 1) for _ in "ab"], axis=0)
        return map(_solarized, *levels.tolist())


class AdjustBrightness(_Tone):
    """Multiplies by the factor."""

    change = tones.brightness

    def __init__(self, brightness_factor: float) -> None:
        self.amount = checks.number("brightness_factor", brightness_factor, 0)


class AdjustContrast(_Tone):
    """A factor of 0 gives the image's mean grey, and 1 the image itself."""

    change = tones.contrast

    def __init__(self, contrast_factor: float) -> None:
        self.amount = checks.number("contrast_factor", contrast_factor, 0)


class AdjustSaturation(_Tone):
    """A factor of 0 gives the image in grey, and 1 the image itself."""

    change = tones.saturation

    def __init__(self, saturation_factor: float) -> None:
        self.amount = checks.number("saturation_factor", saturation_factor, 0)


class AdjustHue(_Tone):
    """Moves each hue round the colour wheel, by -0.5 to 0.5 of a turn."""

    change = tones.hue

    def __init__(self, hue_factor: float) -> None:
        self.amount = checks.number("hue_factor", hue_factor, -0.5, 0.5)


class AdjustGamma(_Tone):
    """Gives ``255 * gain * (image / 255) ** gamma``."""

    change = tones.gamma

    def __init__(self, gamma: float, gain: float = 1) -> None:
        self.amount = checks.number("gamma", gamma, 0), checks.number("gain", gain, 0)


class AdjustSharpness(_Tone):
    """A factor of 0 gives a smoothed image, 1 the image itself, and more a sharper one."""

    change = tones.sharpness

    def __init__(self, sharpness_factor: float) -> None:
        self.amount = checks.number("sharpness_factor", sharpness_factor, 0)


class RandomAdjustSharpness(_Sometimes):
    """``AdjustSharpness`` by ``degree``, with probability ``prob``."""

    change = tones.sharpness

    def __init__(self, degree: float, prob: float = 0.5) -> None:
        super().__init__(prob)
        self.amount = checks.number("degree", degree, 0)


class _ByDegrees(_Tone):
    random = True

    def __init__(self, degrees: Sequence[float] = (0.1, 1.9)) -> None:
        self.degrees = interval("degrees", degrees, 0)

    def amounts(self, draws: Draws) -> Iterable[Any]:
        return draws.uniform(*self.degrees).tolist()


class RandomColor(_ByDegrees):
    """``AdjustSaturation`` by a factor drawn from the range ``degrees``."""

    change = tones.saturation


class RandomSharpness(_ByDegrees):
    """``AdjustSharpness`` by a factor drawn from the range ``degrees``."""

    change = tones.sharpness


class RandomGrayscale(_Sometimes):
    """With probability ``prob``, gives every channel the image's grey."""

    change = tones.grey

    def __init__(self, prob: float = 0.1) -> None:
        super().__init__(prob)


class RandomColorAdjust(_Recolouring):
    """Adjusts four things in a random order, each by a factor drawn from its range.

    One number is the distance on either side of 1, or for ``hue`` of 0.
    """

    random = True

    def __init__(
        self,
        brightness: Range = (1, 1),
        contrast: Range = (1, 1),
        saturation: Range = (1, 1),
        hue: Range = (0, 0),
    ) -> None:
        self.changes: list[tuple[tones.Change, tuple[float, float]]] = []
        changes = tones.brightness, tones.contrast, tones.saturation, tones.hue
        for change, given in zip(changes, (brightness, contrast, saturation, hue), strict=True):
            same, least, most = (0, -0.5, 0.5) if change is tones.hue else (1, 0, 1e30)
            if not isinstance(given, list | tuple):
                distance = checks.number(change.__name__, given, 0, most)
                given = max(same - distance, least), same + distance
            if (limits := interval(change.__name__, given, least, most)) != (same, same):
                self.changes.append((change, limits))

    def edit(self, draws: Draws, images: Iterable[np.ndarray]) -> None:
        amounts = [draws.uniform(*limits).tolist() for _, limits in self.changes]
        orders = uniforms(draws, len(self.changes)).argsort(axis=0).T.tolist()
        for row, (image, order) in enumerate(zip(images, orders, strict=True)):
            for number in order:
                self.changes[number][0](image, amounts[number][row])


class RandomLighting(_Tone):
    """AlexNet's noise: a shift along each of ImageNet's principal colours, ``alpha`` in spread."""

    random = True
    change = tones.shift
    _COMPONENTS = np.array(
        [[-0.5675, 0.7192, 0.4009], [-0.5808, -0.0045, -0.8140], [-0.5836, -0.6948, 0.4203]]
    ) * (55.46, 4.794, 1.148)

    def __init__(self, alpha: float = 0.05) -> None:
        self.alpha = checks.number("alpha", alpha, 0)

    def amounts(self, draws: Draws) -> Iterable[Any]:
        radii, turns = uniforms(draws, 6).reshape(2, 3, -1)
        normals = np.sqrt(-2 * np.log1p(-radii)) * np.cos(2 * np.pi * turns)  # Box and Muller
        return (self._COMPONENTS @ normals * self.alpha).T.tolist()
