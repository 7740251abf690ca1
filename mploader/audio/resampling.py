"""A change of sample rate by a windowed sinc filter."""

from __future__ import annotations

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mploader import checks
from mploader.audio.base import MAX_SAMPLE_RATE, AudioTransform, check_size
from mploader.audio.options import ResampleMethod
from mploader.randomness.draws import Draws
from mploader.transforms.forms import Role

_DEFAULT_BETA = 14.769656459379492
_MOST_WEIGHTS = 1 << 24


class Resample(AudioTransform):
    """Changes the sample rate of sounds (..., time), with torchaudio's filter.

    ``Decode(sample_rate=...)`` is quicker, has a sharper filter, and knows each file's own rate.

    Args:
        orig_freq, new_freq: The samples a second before and after, which are whole numbers.
        resample_method: The filter's window, a ``ResampleMethod`` or its name.
        lowpass_filter_width: The filter's zero crossings on each side. More make it sharper.
        rolloff: Its cut-off, as a share of the highest frequency that both rates can hold.
        beta: The shape of Kaiser's window. By default it is about 14.77.

    Raises:
        TypeError: When it runs, if a row does not hold floats.

    Example:
        >>> audio.Resample(48_000, 16_000)(np.zeros((2, 300))).shape
        (2, 100)
    """

    gives = Role.SOUND

    def __init__(
        self,
        orig_freq: float = 16_000,
        new_freq: float = 16_000,
        resample_method: ResampleMethod | str = ResampleMethod.SINC_INTERPOLATION,
        lowpass_filter_width: int = 6,
        rolloff: float = 0.99,
        beta: float | None = None,
    ) -> None:
        before, after = _rate("orig_freq", orig_freq), _rate("new_freq", new_freq)
        # Each period turns ``down`` samples into ``up``, and each of those has its own weights.
        self.down, self.up = (rate // math.gcd(before, after) for rate in (before, after))
        crossings = checks.integer("lowpass_filter_width", lowpass_filter_width, 1)
        cutoff = min(self.up / self.down, 1) * checks.number("rolloff", rolloff, 1e-3, 1)
        self.reach = math.ceil(crossings / cutoff)
        if self.up * (2 * self.reach + 1) > _MOST_WEIGHTS:
            raise ValueError(
                f"a filter from {before} to {after} would have over {_MOST_WEIGHTS:,} weights"
            )
        fractions = np.arange(self.up)[:, None] * self.down % self.up / self.up
        places = (np.arange(-self.reach, self.reach + 1) - fractions) * cutoff
        shares = (places / crossings).clip(-1, 1)
        if ResampleMethod(resample_method) is ResampleMethod.KAISER_WINDOW:
            beta = _DEFAULT_BETA if beta is None else checks.number("beta", beta, 0, 700)
            window = np.i0(beta * np.sqrt(1 - shares**2)) / np.i0(beta)
        elif beta is not None:
            raise ValueError("beta is for resample_method='kaiser_window'")
        else:
            window = np.cos(shares * np.pi / 2) ** 2
        self.weights = (np.sinc(shares * crossings) * window * cutoff).astype(np.float32)

    def row(self, draws: Draws, values: np.ndarray) -> np.ndarray:
        if self.up == self.down or not values.shape[-1]:
            return values
        shape = (*values.shape[:-1], -(-values.shape[-1] * self.up // self.down))
        check_size("the resampled sound", math.prod(shape))
        out = np.empty(shape, np.float32)
        padded = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(self.reach, self.reach)])
        windows = sliding_window_view(padded, 2 * self.reach + 1, axis=-1)
        for phase, weights in enumerate(self.weights[: shape[-1]]):
            chosen = windows[..., phase * self.down // self.up :: self.down, :]
            np.einsum("...k,k->...", chosen, weights, out=out[..., phase :: self.up])
        return out


def _rate(name: str, value: float) -> int:
    if (rate := checks.number(name, value, 1, MAX_SAMPLE_RATE)) != int(rate):
        raise ValueError(f"{name} must be a whole number, but it is {value}")
    return int(rate)
