"""Transforms of the colour and tone of uint8 images."""

from __future__ import annotations

import itertools
import math
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import ClassVar

import numpy as np

from mploader import checks
from mploader.columns import columns
from mploader.columns.columns import Column, LazyGather
from mploader.randomness.draws import Draws
from mploader.vision import tones
from mploader.vision.base import BlockTransform, Range, Size, integers, interval, uniforms
from mploader.workers.transport import slots


class _Recolouring(BlockTransform):
    @abstractmethod
    def edit(self, draws: Draws, images: Iterable[np.ndarray]) -> None:
        """Change the images in place.

        Args:
            draws: The source of each image's random numbers.
            images: Contiguous uint8 images. Every one must be taken from the iterable, even if it
                is not changed, since taking it may be what copies it to the result.
        """

    def preload(self) -> None:
        draws = Draws(np.arange(64).reshape(-1, 2), 0)
        self.edit(draws, np.zeros((len(draws), 4, 4, 3), np.uint8))

    def images(self, draws: Draws, images: np.ndarray) -> np.ndarray:
        self.edit(draws, images := tones.editable(images))
        return images

    def column(self, draws: Draws, images: Column) -> Column:
        if columns.row_shape(images) is None:
            rows = columns.rows(columns.materialize(images))
            if all(np.ndim(row) == 3 for row in rows):
                self.edit(draws, rows := list(map(tones.editable, rows)))
                return rows
            images = rows
        elif isinstance(images, LazyGather) and images.dtype == np.uint8:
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

    change: ClassVar[tones.Change]
    amount: object = None
    prob = 1.0

    def amounts(self, draws: Draws) -> Iterable[object]:
        """Return the amount to pass to ``change`` for each image.

        Args:
            draws: The source of each image's random numbers.
        """
        return itertools.repeat(self.amount)

    def edit(self, draws: Draws, images: Iterable[np.ndarray]) -> None:
        change = type(self).change
        chosen: Iterable[tuple[np.ndarray, object]] = zip(images, self.amounts(draws), strict=False)
        if self.prob < 1:
            chosen = itertools.compress(chosen, draws.chance(self.prob).tolist())
        for image, amount in chosen:
            change(image, amount)


class _Sometimes(_Tone):
    random = True

    def __init__(self, prob: float = 0.5) -> None:
        self.prob = checks.number("prob", prob, 0, 1)


class Invert(_Tone):
    """Turns a uint8 image into its negative, ``255 - image``.

    Example:
        >>> vision.Invert()(np.uint8([[0, 55, 255]])).tolist()
        [[255, 200, 0]]
    """

    change = tones.invert


class RandomInvert(_Sometimes):
    """Turns some uint8 images into their negatives, ``255 - image``.

    Args:
        prob: The probability, from 0 to 1, that an image is changed.

    Example:
        >>> vision.RandomInvert(prob=1)(np.uint8([[0, 55, 255]])).tolist()
        [[255, 200, 0]]
    """

    change = tones.invert


class Equalize(_Tone):
    """Spreads the levels of a uint8 image so that each channel's histogram is flat.

    Example:
        >>> image = np.uint8([[10, 11, 12, 13]]).repeat(255, axis=0)
        >>> vision.Equalize()(image)[0].tolist()
        [0, 85, 170, 255]
    """

    change = tones.equalize


class RandomEqualize(_Sometimes):
    """Applies ``Equalize``, which flattens each channel's histogram, to some uint8 images.

    Args:
        prob: The probability, from 0 to 1, that an image is changed.

    Example:
        >>> image = np.uint8([[10, 11, 12, 13]]).repeat(255, axis=0)
        >>> vision.RandomEqualize(prob=1)(image)[0].tolist()
        [0, 85, 170, 255]
    """

    change = tones.equalize


class AutoContrast(_Tone):
    """Stretches each channel of a uint8 image so that its levels span 0 to 255.

    Args:
        cutoff: The percentage, from 0 to 50, of the darkest pixels and of the lightest that is left
            out in finding the range.
        ignore: A level from 0 to 255, or a list of them, that is left out too, such as the
            background's.

    Example:
        >>> vision.AutoContrast()(np.uint8([[100, 110, 151]])).tolist()
        [[0, 50, 255]]
    """

    change = tones.stretch

    def __init__(self, cutoff: float = 0.0, ignore: Size | None = None) -> None:
        listed = () if ignore is None else np.ravel(ignore).tolist()
        ignored = tuple(checks.integer("ignore", level, 0, 255) for level in listed)
        self.amount = checks.number("cutoff", cutoff, 0, 50) / 100, ignored


class RandomAutoContrast(AutoContrast):
    """Applies ``AutoContrast``, which stretches each channel to 0 to 255, to some uint8 images.

    Args:
        cutoff: The percentage, from 0 to 50, of the darkest pixels and of the lightest that is left
            out in finding the range.
        ignore: A level from 0 to 255, or a list of them, that is left out too, such as the
            background's.
        prob: The probability, from 0 to 1, that an image is changed.

    Example:
        >>> vision.RandomAutoContrast(prob=1)(np.uint8([[100, 110, 151]])).tolist()
        [[0, 50, 255]]
    """

    random = True

    def __init__(self, cutoff: float = 0.0, ignore: Size | None = None, prob: float = 0.5) -> None:
        super().__init__(cutoff, ignore)
        self.prob = checks.number("prob", prob, 0, 1)


class Posterize(_Tone):
    """Reduces the number of levels in a uint8 image, by clearing the low bits of each value.

    Args:
        bits: The number of high bits to keep, from 0 to 8.

    Example:
        >>> vision.Posterize(2)(np.uint8([[63, 100, 255]])).tolist()
        [[0, 64, 192]]
    """

    change = tones.posterize

    def __init__(self, bits: int) -> None:
        self.amount = checks.integer("bits", bits, 0, 8)


class RandomPosterize(_Tone):
    """Clears the low bits of each value in a uint8 image, keeping a random number of high ones.

    Args:
        bits: The inclusive range (least, most) of the bits to keep, from 1 to 8, or one number. The
            default keeps all.

    Example:
        >>> posterize = vision.RandomPosterize((1, 2))
        >>> sorted({posterize(np.uint8([[255]])).item() for _ in range(50)})
        [128, 192]
    """

    change, random = tones.posterize, True
    saved_names: ClassVar = {"bit_range": "bits"}

    def __init__(self, bits: Size = (8, 8)) -> None:
        self.low, self.high = map(int, interval("bits", integers("bits", bits, (1, 2)), 1, 8))

    def amounts(self, draws: Draws) -> Iterable[object]:
        return (self.low + draws.below(self.high - self.low + 1)).tolist()


def _solarized(low: float, high: float) -> tuple[int, int]:
    return math.ceil(low), 255 if low == high else math.floor(high)


class Solarize(_Tone):
    """Inverts the values of a uint8 image that lie in a range.

    Args:
        threshold: The inclusive range (low, high), from 0 to 255. One number, or two equal ones,
            means from there up.

    Example:
        >>> vision.Solarize(128)(np.uint8([[100, 200]])).tolist()
        [[100, 55]]
    """

    change = tones.solarize

    def __init__(self, threshold: Range) -> None:
        pair = threshold if isinstance(threshold, list | tuple) else (threshold, threshold)
        self.amount = _solarized(*interval("threshold", pair, 0, 255))


class RandomSolarize(_Tone):
    """Inverts the values of a uint8 image that lie between two random levels.

    Args:
        threshold: The inclusive range (low, high), from 0 to 255, that both levels are drawn from.
            If they are equal, the values from there up are inverted.

    Example:
        >>> vision.RandomSolarize((200, 200))(np.uint8([[100, 250]])).tolist()
        [[100, 5]]
    """

    change, random = tones.solarize, True

    def __init__(self, threshold: Sequence[int] = (0, 255)) -> None:
        self.low, self.high = map(int, interval("threshold", threshold, 0, 255))

    def amounts(self, draws: Draws) -> Iterable[object]:
        levels = np.sort([self.low + draws.below(self.high - self.low + 1) for _ in "ab"], axis=0)
        return map(_solarized, *levels.tolist())


class AdjustBrightness(_Tone):
    """Multiplies a uint8 image by a factor, and clips the result at 255.

    Args:
        brightness_factor: At least 0. With 0 the image is black, and with 1 it is unchanged.

    Example:
        >>> vision.AdjustBrightness(2)(np.uint8([[50, 200]])).tolist()
        [[100, 255]]
    """

    change = tones.brightness

    def __init__(self, brightness_factor: float) -> None:
        self.amount = checks.number("brightness_factor", brightness_factor, 0)


class AdjustContrast(_Tone):
    """Scales the distance of each value in a uint8 image from the image's mean grey.

    Args:
        contrast_factor: At least 0. With 0 the image is plain grey, and with 1 it is unchanged.

    Example:
        >>> vision.AdjustContrast(2)(np.uint8([[90, 110]])).tolist()
        [[80, 120]]
    """

    change = tones.contrast

    def __init__(self, contrast_factor: float) -> None:
        self.amount = checks.number("contrast_factor", contrast_factor, 0)


class AdjustSaturation(_Tone):
    """Makes the colours of a uint8 RGB image weaker or stronger. A grey image is unchanged.

    Args:
        saturation_factor: At least 0. With 0 the image is in shades of grey, and with 1 it is
            unchanged.

    Example:
        >>> vision.AdjustSaturation(0)(np.uint8([[[255, 0, 0]]])).tolist()
        [[[76, 76, 76]]]
    """

    change = tones.saturation

    def __init__(self, saturation_factor: float) -> None:
        self.amount = checks.number("saturation_factor", saturation_factor, 0)


class AdjustHue(_Tone):
    """Moves each colour of a uint8 RGB image round the colour wheel. A grey image is unchanged.

    Args:
        hue_factor: The share of a turn, from -0.5 to 0.5. A third of a turn takes red to green.

    Example:
        >>> vision.AdjustHue(1 / 3)(np.uint8([[[255, 0, 0]]])).tolist()
        [[[0, 255, 0]]]
    """

    change = tones.hue

    def __init__(self, hue_factor: float) -> None:
        self.amount = checks.number("hue_factor", hue_factor, -0.5, 0.5)


class AdjustGamma(_Tone):
    """Applies gamma correction to a uint8 image: ``255 * gain * (image / 255) ** gamma``.

    Args:
        gamma: The power, at least 0. Above 1 it darkens the image, and below 1 it lightens it.
        gain: The factor, at least 0. The result is clipped at 255.

    Example:
        >>> vision.AdjustGamma(2)(np.uint8([[0, 128, 255]])).tolist()
        [[0, 64, 255]]
    """

    change = tones.gamma

    def __init__(self, gamma: float, gain: float = 1) -> None:
        self.amount = checks.number("gamma", gamma, 0), checks.number("gain", gain, 0)


class AdjustSharpness(_Tone):
    """Blurs or sharpens a uint8 image. Its outermost pixels are unchanged.

    Args:
        sharpness_factor: At least 0. With 0 the image is smoothed, with 1 it is unchanged, and with
            more it is sharper.

    Example:
        >>> dot = np.uint8([[0, 0, 0], [0, 130, 0], [0, 0, 0]])
        >>> vision.AdjustSharpness(2)(dot)[1].tolist()
        [0, 210, 0]
    """

    change = tones.sharpness

    def __init__(self, sharpness_factor: float) -> None:
        self.amount = checks.number("sharpness_factor", sharpness_factor, 0)


class RandomAdjustSharpness(_Sometimes):
    """Blurs or sharpens some uint8 images by a fixed factor, as ``AdjustSharpness`` does.

    Args:
        degree: At least 0. With 0 the image is smoothed, with 1 it is unchanged, and with more it
            is sharper.
        prob: The probability, from 0 to 1, that an image is changed.

    Example:
        >>> dot = np.uint8([[0, 0, 0], [0, 130, 0], [0, 0, 0]])
        >>> vision.RandomAdjustSharpness(2, prob=1)(dot)[1].tolist()
        [0, 210, 0]
    """

    change = tones.sharpness

    def __init__(self, degree: float, prob: float = 0.5) -> None:
        super().__init__(prob)
        self.amount = checks.number("degree", degree, 0)


class _ByDegrees(_Tone):
    random = True

    def __init__(self, degrees: Sequence[float] = (0.1, 1.9)) -> None:
        self.degrees = interval("degrees", degrees, 0)

    def amounts(self, draws: Draws) -> Iterable[object]:
        return draws.uniform(*self.degrees).tolist()


class RandomColor(_ByDegrees):
    """Changes the saturation of a uint8 image by a random factor, as ``AdjustSaturation`` does.

    Args:
        degrees: The range (least, most) of the factor, which is at least 0. With 0 the image is in
            shades of grey, and with 1 it is unchanged.

    Example:
        >>> vision.RandomColor((0, 0.001))(np.uint8([[[255, 0, 0]]])).tolist()
        [[[76, 76, 76]]]
    """

    change = tones.saturation


class RandomSharpness(_ByDegrees):
    """Blurs or sharpens a uint8 image by a random factor, as ``AdjustSharpness`` does.

    Args:
        degrees: The range (least, most) of the factor, which is at least 0. With 0 the image is
            smoothed, with 1 it is unchanged, and with more it is sharper.

    Example:
        >>> dot = np.uint8([[0, 0, 0], [0, 130, 0], [0, 0, 0]])
        >>> vision.RandomSharpness((3, 4))(dot)[1].tolist()
        [0, 255, 0]
    """

    change = tones.sharpness


class RandomGrayscale(_Sometimes):
    """Turns some uint8 RGB images grey. They keep their three channels.

    Args:
        prob: The probability, from 0 to 1, that an image is changed.

    Example:
        >>> vision.RandomGrayscale(prob=1)(np.uint8([[[255, 0, 0]]])).tolist()
        [[[76, 76, 76]]]
    """

    change = tones.grey

    def __init__(self, prob: float = 0.1) -> None:
        super().__init__(prob)


class RandomColorAdjust(_Recolouring):
    """Changes a uint8 image's brightness, contrast, saturation and hue by random amounts.

    It is torchvision's ``ColorJitter``. The four are changed in a random order, and by default each
    is left as it is.

    Args:
        brightness: The range (least, most) of ``AdjustBrightness``'s factor. One number ``x`` means
            ``(max(0, 1 - x), 1 + x)``.
        contrast: The same, for ``AdjustContrast``.
        saturation: The same, for ``AdjustSaturation``.
        hue: The range of ``AdjustHue``'s share of a turn, from -0.5 to 0.5. One number ``x`` means
            ``(-x, x)``.

    Example:
        >>> jitter = vision.RandomColorAdjust(brightness=0.1)
        >>> sorted({jitter(np.uint8([[10]])).item() for _ in range(100)})
        [9, 10, 11]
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
    """Adds AlexNet's lighting noise to a uint8 RGB image.

    All pixels get the same random shift along each principal component of ImageNet's colours.

    Args:
        alpha: The standard deviation of each shift, as a multiple of its component's eigenvalue.
            AlexNet used 0.1, and 0 leaves the image as it is.

    Example:
        >>> lit = vision.RandomLighting(0.1)(np.full((2, 2, 3), 128, np.uint8))
        >>> lit.shape, bool((lit == lit[0, 0]).all())
        ((2, 2, 3), True)
    """

    random = True
    change = tones.shift
    _COMPONENTS = np.array(
        [[-0.5675, 0.7192, 0.4009], [-0.5808, -0.0045, -0.8140], [-0.5836, -0.6948, 0.4203]]
    ) * (55.46, 4.794, 1.148)

    def __init__(self, alpha: float = 0.05) -> None:
        self.alpha = checks.number("alpha", alpha, 0)

    def amounts(self, draws: Draws) -> Iterable[object]:
        radii, turns = uniforms(draws, 6).reshape(2, 3, -1)
        normals = np.sqrt(-2 * np.log1p(-radii)) * np.cos(2 * np.pi * turns)  # Box and Muller
        return (self._COMPONENTS @ normals * self.alpha).T.tolist()
