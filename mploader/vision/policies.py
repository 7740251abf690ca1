"""Transforms that draw which other transforms to run."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from mploader import checks
from mploader.columns.columns import Column
from mploader.imaging.motions import Motion
from mploader.imaging.pixel_steps import PerImage
from mploader.randomness.draws import Draws
from mploader.transforms.base import Transform
from mploader.transforms.combinators import (
    Compose,
    Operation,
    RandomApply,
    RandomChoice,
    in_any_order,
)
from mploader.transforms.forms import Forms
from mploader.vision import tones
from mploader.vision.base import Inter, Size
from mploader.vision.warping import Warping, inverse_maps, middle


class UniformAugment(RandomChoice):
    """Picks some of its transforms for each row, and runs each with a probability of one half.

    Args:
        transforms: The transforms and functions to pick from. Those picked run in this order.
        num_ops: How many to pick, from 1 to the number of ``transforms``.

    Example:
        >>> augment = vision.UniformAugment([vision.Invert(), vision.Posterize(1)], num_ops=1)
        >>> sorted({augment(np.uint8([[200]])).item() for _ in range(100)})
        [55, 128, 200]
    """

    saved_as = "UniformAug"

    def __init__(self, transforms: Sequence[Operation], num_ops: int = 2) -> None:
        super().__init__(transforms)
        self.num_ops = checks.integer("num_ops", num_ops, 1, len(self.transforms))

    def _fit(self, steps: Sequence[Transform], forms: Forms) -> tuple[list[Transform], Forms]:
        return in_any_order(steps, forms)

    def apply(self, draws: Draws, values: list[Column]) -> list[Column]:
        lots = np.array([draws.uniform() for _ in self.transforms])
        for number, picked in enumerate(lots <= np.sort(lots, axis=0)[self.num_ops - 1]):
            runs = picked & draws.chance(0.5)
            values = self._by_choice(np.where(runs, number, -1), draws, values)
        return values


class RandomSelectSubpolicy(RandomChoice):
    """Picks one list of steps for each row, and runs each of them with its own probability.

    Args:
        policy: The lists, which are equally likely. A step is a pair (transform, probability).

    Example:
        >>> policy = [[(vision.Invert(), 1.0)], [(vision.Posterize(1), 1.0), (vision.Invert(), 0)]]
        >>> augment = vision.RandomSelectSubpolicy(policy)
        >>> sorted({augment(np.uint8([[200]])).item() for _ in range(50)})
        [55, 128]
    """

    def __init__(self, policy: Sequence[Sequence[tuple[Operation, float]]]) -> None:
        try:
            pairs = [[(transform, prob) for transform, prob in steps] for steps in policy]
        except (TypeError, ValueError):
            raise TypeError(
                f"policy must be a list of lists of (transform, probability), not {policy!r:.100}"
            ) from None
        super().__init__([Compose([RandomApply([op], p) for op, p in steps]) for steps in pairs])

    @classmethod
    def from_mindspore(cls, saved: dict[str, Any], dialect: str) -> dict[str, Any]:
        policy = saved["policy"]
        return {"policy": [[[step["tensor_op"], step["prob"]] for step in row] for row in policy]}


class _Limits(NamedTuple):
    """The strongest form of each step."""

    shear: float
    shift: tuple[float | np.ndarray, float | np.ndarray]  # pixels, across and down
    degrees: float
    blend: float
    bits_lost: int


STEPS = (
    *("shear_x", "shear_y", "shift_x", "shift_y", "rotate"),
    *("brightness", "colour", "contrast", "sharpness"),
    *("posterize", "solarize", "stretch", "equalize", "invert", "none"),
)
_WARPS, _EQUALIZE, _INVERT, _NONE = map(STEPS.index, ("brightness", "equalize", "invert", "none"))
_BLENDS = (tones.brightness, tones.saturation, tones.contrast, tones.sharpness)
_TONES: tuple[tones.Change, ...] = (
    *_BLENDS,
    tones.posterize,
    tones.solarize,
    tones.stretch,
    tones.equalize,
    tones.invert,
)


class AugmentPolicy(Warping, abstract=True):
    """The base of ``AutoAugment`` and its relatives, which draw steps from ``STEPS``.

    Each step runs at a strength from 0 to 1, and in a random direction if it has two.
    """

    random = True
    changes_tone = True
    tone_changes = _TONES

    def __init__(
        self, num_magnitude_bins: int, interpolation: Inter | str, fill_value: Size
    ) -> None:
        super().__init__(interpolation, fill_value)
        self.bins = checks.integer("num_magnitude_bins", num_magnitude_bins, 2)

    def limits(self, height: PerImage, width: PerImage) -> _Limits:
        """Return the strongest form of each step.

        Args:
            height, width: The size of the images, in pixels.
        """
        return _Limits(0.3, (150 / 331 * width, 150 / 331 * height), 30, 0.9, 4)

    @abstractmethod
    def choices(self, draws: Draws) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield two arrays for each step in turn: each image's index in ``STEPS``, and magnitude.

        Args:
            draws: The source of each image's random numbers.
        """

    def for_mask(self, fill: int) -> Self:
        return super().for_mask(fill).but(changes_tone=False)

    def preload(self) -> None:
        super().preload()
        for change in (tones.equalize, tones.stretch):
            change(np.zeros((1, 1, 3), np.uint8), tones.WHOLE_HISTOGRAM)

    def images(self, draws: Draws, images: np.ndarray) -> np.ndarray:
        images = tones.editable(images) if self.changes_tone else images.copy()
        height, width = images.shape[1:3]
        plans = [self._plan(draws, *choice, height, width) for choice in self.choices(draws)]
        spare = np.empty_like(images[0])
        for row, image in enumerate(images):
            for steps, inverses, amounts in plans:
                if (step := steps[row]) < _WARPS:
                    self.warp(image, inverses[row], spare)
                    image[...] = spare
                elif step != _NONE and self.changes_tone:
                    self.tone_changes[step - _WARPS](image, amounts[row])
        return images

    def motions(self, draws: Draws, sizes: np.ndarray) -> list[Motion]:
        height, width = sizes.T
        plans = [self._plan(draws, *choice, height, width) for choice in self.choices(draws)]
        return [Motion.warping(inverses, sizes) for _, inverses, _ in plans]

    def _plan(
        self,
        draws: Draws,
        steps: np.ndarray,
        magnitudes: np.ndarray,
        height: PerImage,
        width: PerImage,
    ) -> tuple[list[int], np.ndarray, list[object]]:
        """Return each image's step, its matrix in case it is a warp, and its amount otherwise."""
        limits, strengths = self.limits(height, width), magnitudes / (self.bins - 1)
        signed = np.where(draws.chance(0.5), -strengths, strengths)
        shear_x, shear_y, x, y, turn = (steps == np.arange(_WARPS)[:, None]) * signed
        shear = np.degrees(np.arctan([shear_x * limits.shear, shear_y * limits.shear]))
        shift = np.trunc(x * limits.shift[0]), np.trunc(y * limits.shift[1])
        centre = [np.where(steps < 2, -0.5, place) for place in middle(height, width)]
        inverses = inverse_maps(centre, turn * limits.degrees, shift, 1.0, shear)

        amounts: list[object] = (1 + signed * limits.blend).tolist()
        for row in np.flatnonzero((steps >= _WARPS + len(_BLENDS)) & (steps < _EQUALIZE)).tolist():
            strength, change = float(strengths[row]), _TONES[steps[row] - _WARPS]
            if change is tones.posterize:
                amounts[row] = 8 - round(strength * limits.bits_lost)
            elif change is tones.solarize:
                amounts[row] = math.ceil(255 * (1 - strength)), 255
            else:
                amounts[row] = tones.WHOLE_HISTOGRAM
        return steps.tolist(), inverses, amounts


def _any_step(draws: Draws) -> np.ndarray:
    """Draw a step for each image. All are equally likely, but inversion is never drawn."""
    steps = draws.below(_NONE)
    return np.where(steps == _INVERT, _NONE, steps)


class RandAugment(AugmentPolicy):
    """Runs several random steps on a uint8 image, all at one magnitude, as RandAugment does.

    A step is a shear, a shift, a rotation, a change of brightness, saturation, contrast or
    sharpness, ``Posterize``, ``Solarize``, ``AutoContrast``, ``Equalize`` or nothing.

    Args:
        num_ops: The number of steps for each image.
        magnitude: Their strength, from 0 to ``num_magnitude_bins - 1``. The greatest turns an image
            by 30 degrees.
        num_magnitude_bins: The number of levels of strength, at least 2.
        interpolation: The filter of the rotations, shears and shifts: any ``Inter`` but
            ``ANTIALIAS``.
        fill_value: The colour of what comes into view: a level from 0 to 255, or (red, green,
            blue).

    Example:
        >>> vision.RandAugment(num_ops=2, magnitude=9)(np.zeros((32, 32, 3), np.uint8)).shape
        (32, 32, 3)
    """

    def __init__(
        self,
        num_ops: int = 2,
        magnitude: int = 9,
        num_magnitude_bins: int = 31,
        interpolation: Inter | str = Inter.NEAREST,
        fill_value: Size = 0,
    ) -> None:
        super().__init__(num_magnitude_bins, interpolation, fill_value)
        self.num_ops = checks.integer("num_ops", num_ops)
        self.magnitude = checks.integer("magnitude", magnitude, 0, self.bins - 1)

    def choices(self, draws: Draws) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for _ in range(self.num_ops):
            yield _any_step(draws), np.full(len(draws), self.magnitude)


class TrivialAugmentWide(AugmentPolicy):
    """Runs one random step on a uint8 image, at a random magnitude, as TrivialAugment does.

    The steps are those of ``RandAugment``, with wider ranges: a rotation reaches 135 degrees.

    Args:
        num_magnitude_bins: The number of levels of strength, at least 2.
        interpolation: The filter of the rotations, shears and shifts: any ``Inter`` but
            ``ANTIALIAS``.
        fill_value: The colour of what comes into view: a level from 0 to 255, or (red, green,
            blue).

    Example:
        >>> vision.TrivialAugmentWide()(np.zeros((32, 32, 3), np.uint8)).shape
        (32, 32, 3)
    """

    def __init__(
        self,
        num_magnitude_bins: int = 31,
        interpolation: Inter | str = Inter.NEAREST,
        fill_value: Size = 0,
    ) -> None:
        super().__init__(num_magnitude_bins, interpolation, fill_value)

    def limits(self, height: PerImage, width: PerImage) -> _Limits:
        return _Limits(0.99, (32, 32), 135, 0.99, 6)

    def choices(self, draws: Draws) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        yield _any_step(draws), draws.below(self.bins)
