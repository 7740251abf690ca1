"""The masks of SpecAugment, across a spectrogram's frequencies or its frames."""

from __future__ import annotations

from typing import ClassVar

import numpy as np

from mploader import checks
from mploader.audio.base import AudioTransform
from mploader.randomness.draws import Draws


class _Masking(AudioTransform):
    takes = ("freq", "time")
    axis: ClassVar[int]

    def _set(self, iid_masks: bool, width: int, start: int | None, value: float) -> None:
        self.iid_masks, self.width = checks.flag("iid_masks", iid_masks), width
        self.start = None if start is None else checks.integer("mask_start", start)
        if iid_masks and start:
            raise ValueError("iid_masks draws each mask's place, so give no mask_start")
        self.value = checks.number("mask_value", value)
        self.random = iid_masks or start is None

    def row(self, draws: Draws, values: np.ndarray) -> np.ndarray:
        along = np.moveaxis(values, self.axis, -1)  # a view, so the masks reach values
        size = along.shape[-1]
        if not self.random and self.start is not None:
            if self.start + self.width > size:
                raise ValueError(
                    f"the mask ends at {self.start + self.width}, but the spectrogram's "
                    f"{self.takes[self.axis]} axis has {size}"
                )
            along[..., self.start : self.start + self.width] = self.value
            return values
        for index in np.ndindex(along.shape[:-2][: None if self.iid_masks else self.batch_axes]):
            width = draws.uniform()[0] * min(self.width, size)
            start = int(draws.uniform()[0] * (size - width))
            along[index][..., start : start + int(width)] = self.value
        return values


class FrequencyMasking(_Masking):
    """Sets a random run of frequencies in a spectrogram (..., freq, time) to one value.

    Args:
        iid_masks: Whether each channel has a mask of its own. Each row always has.
        freq_mask_param: The mask's width is drawn uniformly below this.
        mask_start: Makes the mask a fixed one, which starts here and has the full width.
        mask_value: The value under the mask.

    Raises:
        ValueError: When it runs, if a fixed mask does not fit.

    Example:
        >>> audio.FrequencyMasking(freq_mask_param=1, mask_start=1)(np.ones((3, 2))).tolist()
        [[1.0, 1.0], [0.0, 0.0], [1.0, 1.0]]
    """

    axis = -2

    def __init__(
        self,
        iid_masks: bool = False,
        freq_mask_param: int = 0,
        mask_start: int | None = None,
        mask_value: float = 0.0,
    ) -> None:
        width = checks.integer("freq_mask_param", freq_mask_param)
        self._set(iid_masks, width, mask_start, mask_value)


class TimeMasking(_Masking):
    """Sets a random run of frames in a spectrogram (..., freq, time) to one value.

    Args:
        iid_masks: Whether each channel has a mask of its own. Each row always has.
        time_mask_param: The mask's width is drawn uniformly below this.
        mask_start: Makes the mask a fixed one, which starts here and has the full width.
        mask_value: The value under the mask.

    Raises:
        ValueError: When it runs, if a fixed mask does not fit.

    Example:
        >>> audio.TimeMasking(time_mask_param=2, mask_start=1)(np.ones((1, 4))).tolist()
        [[1.0, 0.0, 0.0, 1.0]]
    """

    axis = -1

    def __init__(
        self,
        iid_masks: bool = False,
        time_mask_param: int = 0,
        mask_start: int | None = None,
        mask_value: float = 0.0,
    ) -> None:
        width = checks.integer("time_mask_param", time_mask_param)
        self._set(iid_masks, width, mask_start, mask_value)
