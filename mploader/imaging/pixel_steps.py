"""Describes the work still to be done to images: changes of geometry, casts and arithmetic."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from mploader.columns.columns import Selection

FILL = -1  # as in the kernel, which is too slow to import here
PerImage = np.ndarray | int
# A dtype to cast to, or a NumPy function with its operand: one number, or one a channel.
Step = tuple[np.dtype | str, float | tuple[float, ...] | None]


@dataclass(slots=True)
class Axis:
    """Output coordinate ``i`` of an image is source coordinate ``table[start + step * i]``."""

    table: np.ndarray
    size: int
    start: PerImage = 0
    step: PerImage = 1
    padded: bool = False

    @staticmethod
    @functools.lru_cache(256)
    def whole(size: int) -> Axis:
        return Axis(np.arange(size), size)

    @property
    def untouched(self) -> bool:
        same = isinstance(self.start, int) and isinstance(self.step, int) and self.step == 1
        return same and not self.padded and self.size == len(self.table)

    def coordinates(self) -> np.ndarray:
        """Returns the source coordinates: (images, size), or (1, size) if the images are alike."""
        if self.untouched:
            return self.table[None]
        start, step = np.reshape(self.start, (-1, 1)), np.reshape(self.step, (-1, 1))
        return self.table[start + step * np.arange(self.size)]

    def crop(self, offset: PerImage, size: int) -> Axis:
        return Axis(self.table, size, self.start + self.step * offset, self.step, self.padded)

    def flip(self, chosen: PerImage) -> Axis:
        """Reverses the axis in each image for which ``chosen`` is 1, and not 0."""
        start = self.start + self.step * chosen * (self.size - 1)
        return Axis(self.table, self.size, start, self.step * (1 - 2 * chosen), self.padded)

    def pad(self, before: int, after: int, mode: Any) -> Axis:
        if not before and not after:
            return self
        inner, size = self.coordinates(), before + self.size + after
        if mode == "constant":
            table = np.full((len(inner), size), FILL)
            table[:, before : before + self.size] = inner
        else:
            table = np.ascontiguousarray(np.pad(inner, [(0, 0), (before, after)], mode))
        start = 0 if len(table) == 1 else np.arange(len(table)) * size
        return Axis(table.ravel(), size, start, 1, padded=True)

    def take(self, selection: Selection) -> Axis:
        start, step = (v if isinstance(v, int) else v[selection] for v in (self.start, self.step))
        return Axis(self.table, self.size, start, step, self.padded)
