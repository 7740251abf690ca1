"""The short-time Fourier transform and the mel filters, on arrays."""

from __future__ import annotations

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mploader.audio.options import MelType, NormType, WindowType
from mploader.workers.transport import slots

_KAISER_BETA = 12.0
_SLANEY_KNEE_HZ, _SLANEY_KNEE_MELS, _SLANEY_LOG_STEP = 1000.0, 15.0, math.log(6.4) / 27
_SAMPLES_AT_ONCE = 1 << 18  # in the frames that NumPy transforms together


def window_of(kind: WindowType, length: int) -> np.ndarray:
    """A periodic window, which is a symmetric one without its last value."""
    if length == 1:
        return np.ones(1)
    if kind is WindowType.KAISER:
        return np.kaiser(length + 1, _KAISER_BETA)[:-1]
    symmetric = np.bartlett, np.blackman, np.hamming, np.hanning
    return symmetric[kind](length + 1)[:-1]


def _mels(hertz: float, scale: MelType) -> float:
    if scale is MelType.HTK:
        return 2595 * math.log10(1 + hertz / 700)
    if hertz < _SLANEY_KNEE_HZ:
        return hertz / _SLANEY_KNEE_HZ * _SLANEY_KNEE_MELS
    return _SLANEY_KNEE_MELS + math.log(hertz / _SLANEY_KNEE_HZ) / _SLANEY_LOG_STEP


def _hertz(mels: np.ndarray, scale: MelType) -> np.ndarray:
    if scale is MelType.HTK:
        return 700 * (10 ** (mels / 2595) - 1)
    above = np.exp((mels - _SLANEY_KNEE_MELS) * _SLANEY_LOG_STEP)
    return _SLANEY_KNEE_HZ * np.where(mels < _SLANEY_KNEE_MELS, mels / _SLANEY_KNEE_MELS, above)


def mel_filters(
    bins: np.ndarray, low: float, high: float, count: int, scale: MelType, norm: NormType
) -> np.ndarray:
    """Triangles (count, bins) from ``low`` to ``high`` hertz. ``bins`` are frequencies too."""
    edges = _hertz(np.linspace(_mels(low, scale), _mels(high, scale), count + 2), scale)[:, None]
    left, peak, right = edges[:-2], edges[1:-1], edges[2:]
    filters = np.minimum((bins - left) / (peak - left), (right - bins) / (right - peak)).clip(0)
    return (filters * 2 / (right - left) if norm is NormType.SLANEY else filters).astype(np.float32)


class Spectra:
    """Computes each frame's magnitudes to a ``power``, and sums them by any ``filters``."""

    def __init__(
        self, window: np.ndarray, hop: int, power: float, filters: np.ndarray | None = None
    ) -> None:
        self.window, self.hop, self.power, self.filters = window, hop, power, filters
        n_fft, bins = len(window), np.arange(len(window) // 2 + 1)
        self.bands = len(bins if filters is None else filters)
        self._halved = (window / 2).astype(np.float32)
        self._roots = np.exp(-2j * np.pi * np.arange(n_fft) / n_fft).astype(np.complex64)
        self._spans, self._weights = np.column_stack([bins, bins + 1]), np.ones(len(bins), "f4")
        if filters is not None:  # a triangle's weights are neighbours
            used = filters > 0
            firsts = used.argmax(axis=1)
            self._spans = np.column_stack([firsts, firsts + used.sum(axis=1)])
            self._weights = np.append(filters[used], np.float32(0))  # never empty

    def frames_in(self, samples: int) -> int:
        return (samples - len(self.window)) // self.hop + 1

    def __call__(self, signals: np.ndarray) -> np.ndarray:
        """Turn float32 signals (..., samples) into spectra (..., bands, frames)."""
        from mploader.kernels.audio import spectra

        n_fft, frames = len(self.window), self.frames_in(signals.shape[-1])
        signals = np.ascontiguousarray(signals)
        out = slots.empty((*signals.shape[:-1], self.bands, frames), np.float32)
        for index in np.ndindex(signals.shape[:-1]):
            if self.power in (1, 2) and spectra.suits(n_fft, frames):
                one, other = slots.aligned((2, n_fft * spectra.MOST_LANES), np.float32)
                spectra.spectra(n_fft, self.power == 2)(
                    *(signals[index].ctypes.data, self.hop, frames),
                    *(self._halved.ctypes.data, self._roots.ctypes.data, self.bands),
                    *(a.ctypes.data for a in (self._spans, self._weights, one, other, out[index])),
                )
            else:
                self._by_numpy(signals[index], out[index])
        return out

    def _by_numpy(self, signal: np.ndarray, out: np.ndarray) -> None:
        frames = sliding_window_view(signal, len(self.window))[:: self.hop]
        step = _SAMPLES_AT_ONCE // len(self.window) + 1
        for first in range(0, len(frames), step):
            bins = np.abs(np.fft.rfft(frames[first : first + step] * self.window)).T ** self.power
            out[:, first : first + step] = bins if self.filters is None else self.filters @ bins
