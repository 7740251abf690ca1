"""Pictures of clips, sounds and spectrograms, for the contact sheet."""

from __future__ import annotations

import re

import numpy as np

from mploader import audio, video
from mploader.transforms.forms import Role

SOUND_HEIGHT, SOUND_WIDTH = 128, 448
SHOWN_FRAMES = 4
_SOUND_FILE = re.compile(rb"RIFF.{4}WAVE|fLaC|OggS|ID3|\xff[\xe3\xf3\xfb]", re.DOTALL)
_VIDEO_FILE = re.compile(rb"RIFF.{4}AVI |\x1a\x45\xdf\xa3|.{4}ftyp(?!avi|hei|mif|M4A)", re.DOTALL)
_SOUND_NAME = re.compile(r"audio|sound|speech|wav|(\b|_|log)(mel|spec(tro|s?\b)|fbank|mfcc)", re.I)
_MOST_CHANNELS = 8
_RANGE_DB = 80
_SHADES = np.array([(0, 0, 8), (70, 20, 110), (190, 55, 90), (250, 150, 40), (255, 250, 200)])
_PAPER, _INK = (12, 12, 16), (110, 190, 255)


def _starts_as(pattern: re.Pattern[bytes], value: np.ndarray) -> bool:
    return value.dtype == np.uint8 and value.ndim == 1 and bool(pattern.match(value[:16].tobytes()))


def is_video_file(value: np.ndarray) -> bool:
    return _starts_as(_VIDEO_FILE, value)


def is_sound_file(value: np.ndarray) -> bool:
    return _starts_as(_SOUND_FILE, value)


def shown_frames(value: np.ndarray) -> list[np.ndarray]:
    """A few frames of a clip or a video file, from its first to its last. Otherwise the value."""
    if is_video_file(value):
        return list(video.DecodeClip(SHOWN_FRAMES, position="spread", pad=True)(value))
    if value.ndim != 4 or not value.size:
        return [value]
    if len(value) == 3 and value.shape[1] not in (1, 3) and value.shape[3] > 4:
        value = value.swapaxes(0, 1)  # (channels, frames, height, width), as 3D networks take
    return list(value[np.linspace(0, len(value) - 1, SHOWN_FRAMES).round().astype(int)])


def sound_picture(name: str, value: np.ndarray, role: Role) -> np.ndarray | None:
    """RGB, if the value is a sound or a spectrogram. Without a ``role``, its name must say so."""
    if is_sound_file(value):
        return _waveform(audio.Decode()(value))
    is_known = role in (Role.SOUND, Role.SPECTROGRAM)
    if value.dtype.kind != "f" or not (value.ndim and value.size):
        return None
    if not (is_known or _SOUND_NAME.search(name)):
        return None
    value = np.nan_to_num(value.astype(np.float32), posinf=0, neginf=0)
    looks_like_samples = value.ndim == 1 or value.shape[-2] <= _MOST_CHANNELS
    if role is Role.SOUND or (looks_like_samples and not is_known):
        return _waveform(value.reshape(-1, value.shape[-1])[0])
    return _spectrogram(value.reshape(-1, *value.shape[-2:])[0])


def _places(length: int, pixels: int) -> np.ndarray:
    return np.arange(pixels) * length // pixels


def _waveform(samples: np.ndarray) -> np.ndarray:
    """Draw the samples.

    Each column of pixels spans its samples' range. The picture spans -1 to 1, or the peak.
    """
    starts, peak = _places(len(samples), SOUND_WIDTH), max(np.abs(samples).max(), 1)
    top, bottom = (
        np.rint((1 - extreme.reduceat(samples, starts) / peak) * (SOUND_HEIGHT - 1) / 2)
        for extreme in (np.maximum, np.minimum)
    )
    lines = np.arange(SOUND_HEIGHT)[:, None]
    return np.where(((top <= lines) & (lines <= bottom))[..., None], _INK, _PAPER).astype(np.uint8)


def _spectrogram(values: np.ndarray) -> np.ndarray:
    """Low frequencies are at the bottom. Values that cannot be logarithms are shown in decibels."""
    if values.min() >= 0:
        values = 10 * np.log10(np.maximum(values, 1e-30))
        values = np.maximum(values, values.max() - _RANGE_DB)
    low, high = np.percentile(values, [1, 99.9])
    lines = np.maximum.reduceat(values, _places(len(values), SOUND_HEIGHT))[::-1]
    shown = np.maximum.reduceat(lines, _places(values.shape[1], SOUND_WIDTH), axis=1)
    levels = (shown - low) / max(high - low, 1e-12) * (len(_SHADES) - 1)
    channels = [np.interp(levels, range(len(_SHADES)), channel) for channel in _SHADES.T]
    return np.stack(channels, axis=2).astype(np.uint8)
