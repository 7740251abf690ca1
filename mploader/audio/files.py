"""A sound file: its rate and length from the header, and any run of its samples on demand."""

from __future__ import annotations

import contextlib
import io
import math
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from mploader.audio.base import MAX_SAMPLE_RATE, check_size
from mploader.extras import require
from mploader.formats.media import recounted_mp3, refuse_if_cut
from mploader.storage.ranges import RangeReader, reader_of
from mploader.transforms.reading import Content

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer
    from soundfile import SoundFile

_UNKNOWN_LENGTH = (1 << 63) - 1
_BLOCK_SAMPLES = 1 << 18
_BUFFER_BYTES = 1 << 16
# A lossy decoder's state depends on earlier packets, so it starts this long before a window.
_LEAD_IN_S = {"MP3": 1.0, "OGG": 0.5}
_FILTER_REACH = 256  # more than soxr's, in samples at the lower rate


class _Guarded(io.RawIOBase):
    """libsndfile cannot pass on an exception from a read, so it is kept to be raised later."""

    def __init__(self, file: RangeReader | io.BytesIO) -> None:
        self._file = file
        self.failure: BaseException | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._file.seek(offset if whence else max(offset, 0), whence)

    def readinto(self, buffer: WriteableBuffer) -> int:
        try:
            return 0 if self.failure else self._file.readinto(buffer)
        except BaseException as error:
            self.failure = error
            return 0


@contextlib.contextmanager
def open_sound(content: Content) -> Iterator[Sound]:
    """Any fault in the file's content is a ``ValueError``."""
    soundfile, reader = require("soundfile", "audio"), reader_of(content)
    guarded = _Guarded(reader)
    file = reader if isinstance(reader, io.BytesIO) else io.BufferedReader(guarded, _BUFFER_BYTES)
    try:
        refuse_if_cut(file, content.size)
        recounted = recounted_mp3(file, content.size)
        file.seek(0)
        with soundfile.SoundFile(recounted or file) as opened:
            yield Sound(opened, states_length=recounted is None)
    except soundfile.LibsndfileError as error:
        raise ValueError(f"cannot decode the sound: {error.error_string}") from None
    finally:
        if guarded.failure:
            raise guarded.failure from None


class Sound:
    """An open sound of ``length`` samples in each channel, at ``rate`` a second."""

    def __init__(self, file: SoundFile, states_length: bool) -> None:
        self._file, self.rate, self.length = file, int(file.samplerate), int(file.frames)
        if self.rate > MAX_SAMPLE_RATE:
            raise ValueError(
                f"the header claims {self.rate:,} samples a second, and the limit is "
                f"{MAX_SAMPLE_RATE:,}"
            )
        self._whole: np.ndarray | None = None
        # Only decoding tells the length of some, and some codecs, such as GSM, cannot seek.
        if not states_length or self.length == _UNKNOWN_LENGTH or not file.seekable():
            self._whole = self._read(_UNKNOWN_LENGTH)
            self.length = len(self._whole)

    def length_at(self, rate: int) -> int:
        """The number of samples after resampling, rounded as soxr rounds it."""
        return (2 * self.length * rate + self.rate) // (2 * self.rate)

    def samples(self, start: int, stop: int, rate: int, mono: bool) -> np.ndarray:
        """A run of what resampling the whole sound to ``rate`` would give, as (time, channels)."""
        check_size("the sound", (stop - start) * self._file.channels)
        if rate == self.rate:
            return self._stored(start, stop, mono)
        # Start well before the run, at a moment that has a sample at both rates.
        up, down = (each // math.gcd(rate, self.rate) for each in (rate, self.rate))
        reach = math.ceil(_FILTER_REACH * max(up / down, 1))
        periods = max(start - reach, 0) // up
        end = min(-(-(stop + reach) * down // up), self.length)
        stored = self._stored(periods * down, end, mono)
        resampled = require("soxr", "audio").resample(stored, self.rate, rate)
        run = resampled[start - periods * up : stop - periods * up]
        return (
            run if len(run) == stop - start else np.pad(run, [(0, stop - start - len(run)), (0, 0)])
        )

    def _stored(self, start: int, stop: int, mono: bool) -> np.ndarray:
        if self._whole is not None:
            values = self._whole[start:stop]
        else:
            check_size("the sound", (stop - start) * self._file.channels)
            if first := max(start - int(_LEAD_IN_S.get(self._file.format, 0) * self.rate), 0):
                self._file.seek(first)
            values = self._read(stop - first)[start - first :]
            if len(values) < stop - start:
                raise ValueError(
                    f"the file is cut short or damaged: its header claims {self.length:,} samples"
                )
        channels = values.shape[1]
        return (
            values @ np.full((channels, 1), 1 / channels, "f4") if mono and channels > 1 else values
        )

    def _read(self, most: int) -> np.ndarray:
        """Reads in blocks, to take memory for what the file holds and not for what it claims."""
        self._file.seekable = lambda: False  # or soundfile seeks after each read
        blocks: list[np.ndarray] = []
        count, step = 0, _BLOCK_SAMPLES // self._file.channels
        while True:
            blocks.append(self._file.read(min(most - count, step), "float32", always_2d=True))
            count += len(blocks[-1])
            check_size("the sound", count * self._file.channels)
            if count == most or len(blocks[-1]) < step:
                return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)
