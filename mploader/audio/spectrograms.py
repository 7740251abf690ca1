"""From samples to spectrograms, mel bands, decibels and cepstral coefficients."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from mploader import checks
from mploader.audio.base import MAX_SAMPLE_RATE, AudioTransform, check_size
from mploader.audio.fourier import Spectra, mel_filters, window_of
from mploader.audio.options import BorderType, MelType, NormMode, NormType, ScaleType, WindowType
from mploader.randomness.draws import Draws
from mploader.transforms.forms import Role

MAX_FFT, MAX_MELS = 1 << 16, 1 << 10
_LOG_OFFSET = 1e-6  # keeps the logarithm of silence finite
_FRAMES_TO_WARM_UP = 32


class Spectrogram(AudioTransform):
    """Turns samples (..., time) into the power at each frequency, as float32 (..., freq, frames).

    Args:
        n_fft: The samples in a frame, which give ``n_fft // 2 + 1`` frequencies.
        win_length: The length of the window in the middle of a frame. By default it is ``n_fft``.
        hop_length: The samples from one frame to the next. By default it is half the window.
        pad: The zeros to add at each end first.
        window: A ``WindowType`` or its name.
        power: The exponent of the magnitudes: 1 for amplitude, and 2 for power.
        normalized: Whether the magnitudes are divided by the window's Euclidean norm.
        center: Whether the sound is padded so that frame ``t`` is centred on ``t * hop_length``.
        pad_mode: What ``center`` pads with, a ``BorderType`` or its name.
        onesided: Whether to leave out the upper frequencies, which mirror the lower ones.

    Raises:
        TypeError: When it runs, if a row does not hold floats.
        ValueError: When it runs, if a sound is too short for one frame.

    Example:
        >>> tone = np.sin(2 * np.pi * 1000 * np.arange(16_000) / 16_000)
        >>> power = audio.Spectrogram(n_fft=400)(tone)
        >>> power.shape, int(power[:, 40].argmax()) * 16_000 / 400
        ((201, 81), 1000.0)
    """

    gives = Role.SPECTROGRAM

    def __init__(
        self,
        n_fft: int = 400,
        win_length: int | None = None,
        hop_length: int | None = None,
        pad: int = 0,
        window: WindowType | str = WindowType.HANN,
        power: float = 2.0,
        normalized: bool = False,
        center: bool = True,
        pad_mode: BorderType | str = BorderType.REFLECT,
        onesided: bool = True,
    ) -> None:
        self.n_fft = checks.integer("n_fft", n_fft, 2, MAX_FFT)
        length = checks.integer("win_length", n_fft if win_length is None else win_length, 1, n_fft)
        hop = checks.integer("hop_length", length // 2 if hop_length is None else hop_length, 1)
        weights, spare = window_of(WindowType(window), length), n_fft - length
        if checks.flag("normalized", normalized):
            weights = weights / np.linalg.norm(weights)
        if not checks.number("power", power) > 0:
            raise ValueError(f"power must be above 0, but it is {power}")
        self.spectra = Spectra(np.pad(weights, (spare // 2, spare - spare // 2)), hop, power)
        self.pad = checks.integer("pad", pad)
        self.margin = n_fft // 2 if checks.flag("center", center) else 0
        self.pad_mode = BorderType(pad_mode)
        self.onesided = checks.flag("onesided", onesided)

    def preload(self) -> None:
        samples = self.n_fft + _FRAMES_TO_WARM_UP * min(self.spectra.hop, self.n_fft)
        self.spectra(np.zeros(samples, np.float32))

    def row(self, draws: Draws, values: np.ndarray) -> np.ndarray:
        least = max(self.n_fft - 2 * self.margin, 1)
        if self.pad_mode is BorderType.REFLECT:
            least = max(least, self.margin + 1)
        if (length := values.shape[-1] + 2 * self.pad) < least:
            raise ValueError(
                f"the sound is too short: it has {values.shape[-1]} samples, and a frame of "
                f"{self.n_fft} needs {least - 2 * self.pad}. Time must be its last axis."
            )
        frames = math.prod(values.shape[:-1]) * self.spectra.frames_in(length + 2 * self.margin)
        check_size("the spectrogram", frames * self.spectra.bands)
        values = _padded(values, self.pad, BorderType.CONSTANT)
        result = self.spectra(_padded(values, self.margin, self.pad_mode))
        if self.onesided:
            return result
        return np.concatenate([result, result[..., (self.n_fft - 1) // 2 : 0 : -1, :]], axis=-2)


def _padded(values: np.ndarray, margin: int, border: BorderType) -> np.ndarray:
    mode: Any = border.name.lower()
    margins = [(0, 0)] * (values.ndim - 1) + [(margin, margin)]
    return np.pad(values, margins, mode) if margin else values


class MelSpectrogram(Spectrogram):
    """Turns samples (..., time) into the power in mel bands, as float32 (..., n_mels, frames).

    Args:
        sample_rate: The samples a second. Give ``Decode`` the same.
        n_fft: The samples in a frame.
        win_length: The length of the window in the middle of a frame. By default it is ``n_fft``.
        hop_length: The samples from one frame to the next. By default it is half the window.
        f_min, f_max: Where the first band starts and the last ends, in hertz. By default they
            reach half the sample rate.
        pad: The zeros to add at each end first.
        n_mels: The number of bands.
        window: A ``WindowType`` or its name.
        power: The exponent of the magnitudes: 1 for amplitude, and 2 for power.
        normalized: Whether the magnitudes are divided by the window's Euclidean norm.
        center: Whether the sound is padded so that frame ``t`` is centred on ``t * hop_length``.
        pad_mode: What ``center`` pads with, a ``BorderType`` or its name.
        onesided: It must be True, since the bands are of the lower frequencies.
        norm: The filters' heights, a ``NormType`` or its name. None is ``NormType.NONE``.
        mel_scale: A ``MelType`` or its name.

    Raises:
        TypeError: When it runs, if a row does not hold floats.
        ValueError: When it runs, if a sound is too short for one frame.

    Example:
        >>> audio.MelSpectrogram(16_000, hop_length=160, n_mels=80)(np.zeros(16_000)).shape
        (80, 101)
    """

    def __init__(
        self,
        sample_rate: int = 16_000,
        n_fft: int = 400,
        win_length: int | None = None,
        hop_length: int | None = None,
        f_min: float = 0.0,
        f_max: float | None = None,
        pad: int = 0,
        n_mels: int = 128,
        window: WindowType | str = WindowType.HANN,
        power: float = 2.0,
        normalized: bool = False,
        center: bool = True,
        pad_mode: BorderType | str = BorderType.REFLECT,
        onesided: bool = True,
        norm: NormType | str | None = NormType.NONE,
        mel_scale: MelType | str = MelType.HTK,
    ) -> None:
        framing = n_fft, win_length, hop_length, pad, window, power, normalized, center, pad_mode
        super().__init__(*framing, onesided)
        if not onesided:
            raise ValueError("mel bands are of the lower frequencies, so onesided must be True")
        highest = checks.integer("sample_rate", sample_rate, 2, MAX_SAMPLE_RATE) // 2
        high = highest if f_max is None else checks.number("f_max", f_max)
        if not (low := checks.number("f_min", f_min, 0)) < high:
            raise ValueError(f"f_min must be below f_max, but they are {low} and {high}")
        self.n_mels = checks.integer("n_mels", n_mels, 1, MAX_MELS)
        bins, heights = np.linspace(0, highest, n_fft // 2 + 1), NormType(norm or NormType.NONE)
        filters = mel_filters(bins, low, high, n_mels, MelType(mel_scale), heights)
        self.spectra = Spectra(self.spectra.window, self.spectra.hop, power, filters)


class AmplitudeToDB(AudioTransform):
    """Turns a spectrogram (..., freq, time) into decibels, as float32.

    Args:
        stype: What the spectrogram holds, a ``ScaleType`` or its name.
        ref_value: The value that becomes 0 decibels.
        amin: Smaller values are raised to this first, so that silence is finite.
        top_db: How far a value may lie below the sound's loudest, in all its channels. None is no
            limit, which is torchaudio's default.

    Raises:
        TypeError: When it runs, if a row does not hold floats with two axes or more.

    Example:
        >>> audio.AmplitudeToDB(top_db=50)(np.float32([[100, 1, 0]])).round().tolist()
        [[20.0, 0.0, -30.0]]
    """

    takes = ("freq", "time")
    gives = Role.SPECTROGRAM

    def __init__(
        self,
        stype: ScaleType | str = ScaleType.POWER,
        ref_value: float = 1.0,
        amin: float = 1e-10,
        top_db: float | None = 80.0,
    ) -> None:
        self.multiplier = 10 if ScaleType(stype) is ScaleType.POWER else 20
        least = float(np.finfo(np.float32).tiny)
        self.amin = checks.number("amin", amin, least)
        reference = max(checks.number("ref_value", ref_value, least), self.amin)
        self.offset = self.multiplier * math.log10(reference)
        self.top_db = None if top_db is None else checks.number("top_db", top_db, 0)

    def row(self, draws: Draws, values: np.ndarray) -> np.ndarray:
        # Without AVX-512, NumPy has vector code only for the natural logarithm.
        np.log(np.maximum(values, self.amin, out=values), out=values)
        values *= self.multiplier / math.log(10)
        if self.offset:
            values -= self.offset
        if self.top_db is not None and values.size:
            axes = tuple(range(max(self.batch_axes, values.ndim - 3), values.ndim))
            np.maximum(values, values.max(axes, keepdims=True) - self.top_db, out=values)
        return values


class MFCC(AudioTransform):
    """Turns samples (..., time) into mel cepstral coefficients, as float32 (..., n_mfcc, frames).

    Args:
        sample_rate: The samples a second. Give ``Decode`` the same.
        n_mfcc: The number of coefficients, which is at most that of the mel bands.
        dct_type: The kind of cosine transform, which must be 2.
        norm: Its scale, a ``NormMode`` or its name. None is ``NormMode.NONE``.
        log_mels: Whether it is of the bands' natural logarithms, rather than of their decibels
            down to 80 below the loudest.
        melkwargs: Other arguments for ``MelSpectrogram``.

    Raises:
        TypeError: When it runs, if a row does not hold floats.
        ValueError: When it runs, if a sound is too short for one frame.

    Example:
        >>> audio.MFCC(16_000, 13, melkwargs={"n_mels": 40})(np.zeros(16_000)).shape
        (13, 81)
    """

    gives = Role.SPECTROGRAM

    def __init__(
        self,
        sample_rate: int = 16_000,
        n_mfcc: int = 40,
        dct_type: int = 2,
        norm: NormMode | str | None = NormMode.ORTHO,
        log_mels: bool = False,
        melkwargs: Mapping[str, Any] | None = None,
    ) -> None:
        checks.choice("dct_type", dct_type, (2,))
        self.mel = MelSpectrogram(sample_rate, **(melkwargs or {}))
        self.log_mels, bands = checks.flag("log_mels", log_mels), self.mel.n_mels
        orders = np.arange(checks.integer("n_mfcc", n_mfcc, 1, bands))[:, None]
        is_ortho = NormMode(norm or NormMode.NONE) is NormMode.ORTHO
        scales = np.sqrt(np.where(orders, 2, 1) / bands) if is_ortho else 2
        cosines = np.cos(np.pi * orders * (np.arange(bands) + 0.5) / bands)
        self.cosines = (cosines * scales).astype(np.float32)

    def preload(self) -> None:
        self.mel.preload()

    def row(self, draws: Draws, values: np.ndarray) -> np.ndarray:
        bands = self.mel.row(draws, values)
        if self.log_mels:
            return self.cosines @ np.log(bands + _LOG_OFFSET)
        decibels = AmplitudeToDB()
        decibels.batch_axes = self.batch_axes
        return self.cosines @ decibels.row(draws, bands)
