"""From the bytes of a sound file to its samples."""

from __future__ import annotations

import numpy as np

from mploader import checks
from mploader.audio.base import MAX_SAMPLE_RATE, check_size
from mploader.audio.files import Sound, open_sound
from mploader.columns import columns
from mploader.columns.columns import Column
from mploader.extras import require
from mploader.randomness.draws import Draws
from mploader.transforms.base import Transform
from mploader.transforms.forms import Form, Forms, Role
from mploader.transforms.reading import contents_of, file_bytes, names_of

_POSITIONS = ("random", "center")
_MOST_SECONDS = 1e9
_ROUNDING_S = 0.01  # by which a list's times may pass a file's end, having two decimals


class Decode(Transform):
    """Decodes a WAV, FLAC, MP3, Opus or Vorbis file, to float32 samples of shape (time,).

    Integers are scaled to between -1 and 1. Given three columns, it takes the second and third as
    each row's ``offset`` and ``duration``, and gives one column. Only a window's part of a file is
    read and decoded.

    Args:
        sample_rate: The samples a second to resample each file to. None keeps each file's own.
        mono: Whether the channels are averaged. If not, the shape is (channels, time).
        duration: The seconds in a window to keep. None keeps everything after ``offset``.
        offset: The second at which the window starts. By default ``position`` decides.
        position: "random" for a new place for the window each time, or "center".
        pad: Whether a sound that ends before its window does is padded with zeros, rather than
            being an error.

    Raises:
        TypeError: When it runs, if a row is not ``bytes`` or a uint8 vector.
        ValueError: When it runs, if the file is damaged, too short, too long or in another format.

    Example:
        >>> import soundfile
        >>> soundfile.write("steps.wav", np.arange(8) / 8, 4)
        >>> audio.Decode(duration=0.75, offset=1)(np.fromfile("steps.wav", np.uint8)).tolist()
        [0.5, 0.625, 0.75]
    """

    saved_as = "audio.Decode"
    inputs = None

    def __init__(
        self,
        sample_rate: int | None = None,
        mono: bool = True,
        duration: float | None = None,
        offset: float | None = None,
        position: str = "random",
        pad: bool = False,
    ) -> None:
        self.sample_rate = sample_rate
        if sample_rate is not None:
            self.sample_rate = checks.integer("sample_rate", sample_rate, 1, MAX_SAMPLE_RATE)
        self.mono, self.pad = checks.flag("mono", mono), checks.flag("pad", pad)
        self.duration, self.offset = _seconds("duration", duration), _seconds("offset", offset)
        self.position = checks.choice("position", position, _POSITIONS)
        if position != "random" and (duration is None or offset is not None):
            raise ValueError("position places a window, so give a duration and no offset")
        self.random = position == "random" and duration is not None and offset is None

    def preload(self) -> None:
        require("soundfile", "audio")
        require("soxr", "audio")

    def columns_after(self, count: int | None) -> int | None:
        if count not in (None, 1, 3):
            raise ValueError(
                f"Decode takes 1 column, or 3 with an offset and a duration, but is given {count}"
            )
        if count == 3 and (self.offset, self.duration) != (None, None):
            raise ValueError("give Decode its offset and duration as columns or as arguments")
        return 1

    def given(self, forms: Forms) -> tuple[Transform, Forms]:
        return self, (Form(role=Role.SOUND),)

    def column_of(self, value: object) -> Column:
        return [file_bytes(value)] if isinstance(value, bytes) else super().column_of(value)

    def apply(self, draws: Draws, values: list[Column]) -> list[Column]:
        files, names, sounds = values[0], names_of(values[0]), []
        places = draws.uniform().tolist() if self.random else [0.5] * len(draws)
        listed = list(zip(*map(columns.rows, values[1:]), strict=True))
        is_whole = not listed and (self.offset, self.duration) == (None, None)
        for number, content in enumerate(
            contents_of(columns.materialize(files) if is_whole else files)
        ):
            with names.blaming("Decode", draws.origins[number]), open_sound(content) as sound:
                if listed:
                    offset, duration = (value.item() for value in listed[number])
                    window = _seconds("offset", offset), _seconds("duration", duration)
                    sounds.append(self._window(sound, *window, 0, _ROUNDING_S))
                else:
                    sounds.append(self._window(sound, self.offset, self.duration, places[number]))
        return [sounds]

    def _window(
        self,
        sound: Sound,
        offset: float | None,
        duration: float | None,
        place: float,
        slack: float = 0,
    ) -> np.ndarray:
        """Decode a window of the sound.

        ``place`` is from 0 to 1. The window may end ``slack`` seconds after the sound does.
        """
        rate = self.sample_rate or sound.rate
        if not (length := sound.length_at(rate)):
            raise ValueError("the sound has no samples")
        start = round((offset or 0) * rate)
        count = max(length - start if duration is None else round(duration * rate), 1)
        if offset is None:
            start = int(place * max(length - count + 1, 0)) if count < length else 0
        if start >= length or (start + count > length + slack * rate and not self.pad):
            raise ValueError(
                f"the sound is too short: it has {length / rate:.3f} seconds, and the window ends "
                f"at {(start + count) / rate:.3f}."
                + " To add zeros, give pad=True."
                * (start < length)
            )
        samples = sound.samples(start, min(start + count, length), rate, self.mono).T
        if self.pad and (missing := start + count - length) > 0:
            check_size("the sound", count * len(samples))
            samples = np.pad(samples, [(0, 0), (0, missing)])
        return np.ascontiguousarray(samples[0] if self.mono else samples)


def _seconds(name: str, value: float | None) -> float | None:
    seconds = None if value is None else checks.number(name, value, 0, _MOST_SECONDS)
    if name == "duration" and seconds == 0:
        raise ValueError("duration must be above 0")
    return seconds
