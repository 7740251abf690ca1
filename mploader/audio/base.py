"""What the audio transforms have in common."""

from __future__ import annotations

import copy
from abc import abstractmethod
from dataclasses import replace
from typing import ClassVar

import numpy as np

from mploader.columns import columns
from mploader.columns.columns import Column
from mploader.randomness.draws import Draws
from mploader.transforms.base import Transform
from mploader.transforms.forms import Forms, Role

MAX_VALUES = 1 << 30  # in a row of samples, or in its spectrogram
MAX_SAMPLE_RATE = 1 << 22


def check_size(what: str, values: int) -> None:
    if values > MAX_VALUES:
        raise ValueError(f"{what} would have {values:,} values, and the limit is {MAX_VALUES:,}")


class AudioTransform(Transform, abstract=True):
    """A transform of sounds or spectrograms. They differ in length, so each is taken alone."""

    takes: ClassVar[tuple[str, ...]] = ("time",)  # the last axes of a row
    gives: ClassVar[Role | None] = None  # what its results are, if not what it was given
    batch_axes = 0

    @abstractmethod
    def row(self, draws: Draws, values: np.ndarray) -> np.ndarray:
        """Transform one row.

        Args:
            draws: The source of this row's random numbers.
            values: The row as float32, which may be changed.
        """

    def given(self, forms: Forms) -> tuple[Transform, Forms]:
        twin = copy.copy(self)
        twin.batch_axes = forms[0].batch_axes
        return twin, (replace(forms[0], role=self.gives or forms[0].role),)

    def apply(self, draws: Draws, values: list[Column]) -> list[Column]:
        rows = enumerate(map(self._checked, columns.rows(values[0])))
        return [[self.row(draws.take(slice(n, n + 1)), row) for n, row in rows]]

    def _checked(self, row: object) -> np.ndarray:
        array = np.asarray(row)
        if array.dtype.kind != "f" or array.ndim < len(self.takes):
            raise TypeError(
                f"{self.label} takes floats of shape (..., {', '.join(self.takes)}), not "
                f"{array.dtype} of shape {array.shape}"
                + (". Is audio.Decode() missing?" if array.dtype.kind not in "fi" else "")
            )
        return np.require(array, np.float32, "W")
