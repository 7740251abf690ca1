"""A lazy column of clips, whose frames go through the same fused steps as images do."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from mploader.columns.columns import Selection
from mploader.extras import require
from mploader.imaging.regions import Reader
from mploader.storage.whole_files import FileNames
from mploader.video.files import Choose, Turn, VideoFile

if TYPE_CHECKING:
    from av import VideoFrame

# A part of such a frame has the same colours when it is converted alone, if it is cut in steps
# that keep the chroma, and the vector code, in line.
_CROPPED_FORMATS = ("yuv420p", "yuvj420p")
_ROW_STEP, _COLUMN_STEP = 2, 32


class Clip(NamedTuple):
    """Frames of a file that are still to be chosen and decoded."""

    file: VideoFile
    choose: Choose
    origin: int
    names: FileNames


class EncodedClips:
    """The source of a ``Regions`` column of clips. To be read, it lists each ``frames`` times."""

    depth: tuple[int, ...] = (3,)

    def __init__(self, clips: list[Clip], frames: int) -> None:
        self.clips, self.frames = clips, frames

    def __len__(self) -> int:
        return len(self.clips)

    def sizes(self) -> np.ndarray:
        return np.array([c.file.size[:: -1 if c.file.turn.transposes else 1] for c in self.clips])

    def take(self, selection: Selection) -> EncodedClips:
        chosen = np.arange(len(self))[selection].tolist()
        return EncodedClips([self.clips[number] for number in chosen], self.frames)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> EncodedClips:
        return EncodedClips([clip for part in parts for clip in part.clips], parts[0].frames)

    def reader(self, windows: np.ndarray, needed: np.ndarray, offsets: np.ndarray) -> Reader:
        """Return the clips' reader, which holds one clip's frames at a time."""
        held: dict[int, _Decoded] = {}

        def read(first: int, stop: int, out: np.ndarray, origin: int) -> None:
            for image in range(first, stop):
                number, frame = divmod(image, self.frames)
                clip = self.clips[image]
                top, left, height, width = windows[image].tolist()
                target = out[origin + int(offsets[image]) :][: height * width * 3]
                with clip.names.blaming("DecodeClip", clip.origin):
                    if number not in held:
                        held.clear()
                        held[number] = _Decoded(clip, needed[image].tolist())
                    held[number].write(frame, top, left, target.reshape(height, width, 3))

        return read


class _Decoded:
    """A clip's frames, of which only the ``needed`` top, left, bottom and right become RGB."""

    def __init__(self, clip: Clip, needed: list[int]) -> None:
        self._frames, self._file, self._needed = clip.file.frames(clip.choose), clip.file, needed
        self._reformatter = require("av.video.reformatter", "video").VideoReformatter()
        self._converted: tuple[VideoFrame, np.ndarray] | None = None  # the next may be the same

    def write(self, number: int, top: int, left: int, window: np.ndarray) -> None:
        """Fill the needed part of a window that has its corner at ``top`` and ``left``."""
        frame, (y, x, bottom, right) = self._frames[number], self._needed
        if self._converted is None or self._converted[0] is not frame:
            self._converted = frame, self._rgb(frame)
        window[y - top : bottom - top, x - left : right - left] = self._converted[1]

    def _rgb(self, frame: VideoFrame) -> np.ndarray:
        (height, width), (top, left, bottom, right) = self._file.size, self._needed
        y = x = 0
        is_usual = (frame.height, frame.width) == (height, width) and not (height | width) % 2
        if is_usual and frame.format.name in _CROPPED_FORMATS and self._file.turn == Turn():
            frame.crop_top = y = top // _ROW_STEP * _ROW_STEP
            frame.crop_left = x = left // _COLUMN_STEP * _COLUMN_STEP
            frame.crop_bottom = (height - bottom) // _ROW_STEP * _ROW_STEP
            frame.crop_right = (width - right) // _COLUMN_STEP * _COLUMN_STEP
            frame.apply_cropping(unaligned=True)
            height, width = frame.height, frame.width
        # A frame of another size than the header's, as in a recorded call, is scaled to that.
        rgb = self._reformatter.reformat(frame, width, height, "rgb24", threads=1).to_ndarray()
        rgb = self._file.turn.applied(rgb)
        return rgb[top - y : bottom - y, left - x : right - x]
