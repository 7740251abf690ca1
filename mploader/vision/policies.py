"""Transforms that draw which other transforms to run."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from mploader import checks
from mploader.blocks.columns import Column
from mploader.blocks.draws import Draws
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
    """Picks ``num_ops`` of ``transforms``, and runs each, in the order given, half of the time."""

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
    """Picks one list of (transform, probability) from ``policy``, and runs each by its chance."""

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
    shift: tuple[float, float]  # pixels, across and down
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


class Policy(Warping, abstract=True):
    """Each step is one of ``STEPS``, at a strength from 0 to 1, in either direction."""

    random = True
    changes_tone = True
    tone_changes = _TONES

    def __init__(self, num_magnitude_bins: int, interpolation: Inter, fill_value: Size) -> None:
        super().__init__(interpolation, fill_value)
        self.bins = checks.integer("num_magnitude_bins", num_magnitude_bins, 2)

    def limits(self, height: int, width: int) -> _Limits:
        """The strongest form of each step, for images of this size."""
        return _Limits(0.3, (150 / 331 * width, 150 / 331 * height), 30, 0.9, 4)

    @abstractmethod
    def choices(self, draws: Draws) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each step in turn: which it is for each image, and its magnitude."""

    def for_mask(self, fill: int) -> Any:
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

    def _plan(
        self, draws: Draws, steps: np.ndarray, magnitudes: np.ndarray, height: int, width: int
    ) -> tuple[Any, Any, Any]:
        """For each image: the step, its matrix if it is a warp, and otherwise its amount."""
        limits, strengths = self.limits(height, width), magnitudes / (self.bins - 1)
        signed = np.where(draws.chance(0.5), -strengths, strengths)
        shear_x, shear_y, x, y, turn = (steps == np.arange(_WARPS)[:, None]) * signed
        shear = np.degrees(np.arctan([shear_x * limits.shear, shear_y * limits.shear]))
        shift = np.trunc(x * limits.shift[0]), np.trunc(y * limits.shift[1])
        centre = [np.where(steps < 2, -0.5, place) for place in middle(height, width)]
        inverses = inverse_maps(centre, turn * limits.degrees, shift, 1.0, shear)

        amounts: list[Any] = (1 + signed * limits.blend).tolist()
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
    """All but inversion are equally likely."""
    steps = draws.below(_NONE)
    return np.where(steps == _INVERT, _NONE, steps)


class RandAugment(Policy):
    """Runs ``num_ops`` random steps on each image, all at one ``magnitude``."""

    def __init__(
        self,
        num_ops: int = 2,
        magnitude: int = 9,
        num_magnitude_bins: int = 31,
        interpolation: Inter = Inter.NEAREST,
        fill_value: Size = 0,
    ) -> None:
        super().__init__(num_magnitude_bins, interpolation, fill_value)
        self.num_ops = checks.integer("num_ops", num_ops)
        self.magnitude = checks.integer("magnitude", magnitude, 0, self.bins - 1)

    def choices(self, draws: Draws) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for _ in range(self.num_ops):
            yield _any_step(draws), np.full(len(draws), self.magnitude)


class TrivialAugmentWide(Policy):
    """Runs one random step on each image, at a random magnitude."""

    def __init__(
        self,
        num_magnitude_bins: int = 31,
        interpolation: Inter = Inter.NEAREST,
        fill_value: Size = 0,
    ) -> None:
        super().__init__(num_magnitude_bins, interpolation, fill_value)

    def limits(self, height: int, width: int) -> _Limits:
        return _Limits(0.99, (32, 32), 135, 0.99, 6)

    def choices(self, draws: Draws) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        yield _any_step(draws), draws.below(self.bins)
