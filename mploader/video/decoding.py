"""From the bytes of a video file to a clip."""

from __future__ import annotations

import functools
from fractions import Fraction

from mploader import checks
from mploader.columns.columns import Column
from mploader.extras import require
from mploader.imaging.regions import Regions
from mploader.randomness.draws import Draws
from mploader.transforms.base import Transform
from mploader.transforms.forms import Form, Forms, Layout
from mploader.transforms.reading import contents_of, file_bytes, names_of
from mploader.video.clips import Clip, EncodedClips
from mploader.video.files import VideoFile
from mploader.video.timelines import Timeline

MAX_CLIP_PIXELS = 1 << 31
_POSITIONS = ("random", "center", "spread")
_RATE_DENOMINATOR = 1_000_000  # finds 30000 / 1001 again from its float


class DecodeClip(Transform):
    """Decodes some frames of a video file, to uint8 RGB of shape (frames, height, width, 3).

    They are exactly the frames that decoding the whole file would give. The ``vision`` steps that
    follow make one random draw for a whole clip, and are fused with the conversion to RGB.

    Args:
        num_frames: The frames in a clip.
        stride: The step from one frame of the clip to the next, in frames of the file. By default
            it is 1.
        rate: The clip's frames a second, in place of ``stride``. Each is the frame that is on the
            screen at its time, so files of any rate, or a variable one, play at one speed.
        position: "random" for a new place each time, "center" for the middle of the video, or
            "spread" for frames at even steps from its first to its last.
        pad: Whether a video that is too short repeats frames, rather than being an error. It
            repeats its last, or with "spread" all of them evenly.
        apply_rotation: Whether to turn or mirror the frames as the file's header says, as a player
            does. A phone stores its upright videos on their side.

    Raises:
        TypeError: When it runs, if a row is not ``bytes`` or a uint8 vector.
        ValueError: When it runs, if the file is damaged, too short, too large or no video.

    Example:
        >>> from PIL import Image
        >>> greys = [Image.new("L", (6, 4), 10 * number) for number in range(9)]
        >>> greys[0].save("fade.gif", save_all=True, append_images=greys[1:])
        >>> clip = video.DecodeClip(3, stride=2, position="center")(np.fromfile("fade.gif", "u1"))
        >>> clip.shape, clip[:, 0, 0, 0].tolist()
        ((3, 4, 6, 3), [20, 40, 60])
    """

    def __init__(
        self,
        num_frames: int,
        stride: int | None = None,
        rate: float | None = None,
        position: str = "random",
        pad: bool = False,
        apply_rotation: bool = True,
    ) -> None:
        self.num_frames = checks.integer("num_frames", num_frames, 1)
        self.position = checks.choice("position", position, _POSITIONS)
        if stride is not None and rate is not None:
            raise ValueError("give stride or rate, and not both")
        if position == "spread" and (stride, rate) != (None, None):
            raise ValueError("position='spread' covers the whole video, so give no stride or rate")
        self.stride = 1 if stride is None else checks.integer("stride", stride, 1)
        self.rate = None
        if rate is not None:
            exact = Fraction(checks.number("rate", rate, 1 / _RATE_DENOMINATOR))
            self.rate = exact.limit_denominator(_RATE_DENOMINATOR)
        self.pad = checks.flag("pad", pad)
        self.apply_rotation = checks.flag("apply_rotation", apply_rotation)
        self.random = position == "random"

    def preload(self) -> None:
        require("av", "video")

    def given(self, forms: Forms) -> tuple[Transform, Forms]:
        return self, (Form(Layout.LAST),)

    def column_of(self, value: object) -> Column:
        return [file_bytes(value)]

    def apply(self, draws: Draws, values: list[Column]) -> list[Column]:
        places = draws.uniform().tolist() if self.random else [None] * len(draws)
        names, clips = names_of(values[0]), []
        rows = zip(contents_of(values[0]), places, draws.origins.tolist(), strict=True)
        for content, place, origin in rows:
            with names.blaming("DecodeClip", origin):
                file = VideoFile(content, self.apply_rotation)
                if self.num_frames * file.size[0] * file.size[1] > MAX_CLIP_PIXELS:
                    raise ValueError(
                        f"{self.num_frames} frames of {file.size[0]} x {file.size[1]} pixels are "
                        f"more than a clip may have, which is {MAX_CLIP_PIXELS:,} pixels"
                    )
            clips.append(Clip(file, functools.partial(self._choose, place), origin, names))
        return [Regions.whole(EncodedClips(clips, self.num_frames), (self.num_frames,))]

    def _choose(self, place: float | None, timeline: Timeline) -> list[int]:
        """The numbers of a clip's frames. ``place`` is a random number, or None for the middle."""
        last, steps = timeline.count - 1, range(self.num_frames)
        if last < 0:
            raise ValueError("the video has no frames")
        if self.rate:
            latest_start = timeline.frame_at(timeline.time_of(last) - steps[-1] / self.rate)
        else:
            latest_start = last - steps[-1] * self.stride
        if latest_start < 0 and not self.pad:
            raise ValueError(f"{self._shortfall(timeline)}. To repeat frames, give pad=True.")
        if self.position == "spread" and steps[-1]:
            return [step * last // steps[-1] for step in steps]
        latest_start = max(latest_start, 0)
        start = latest_start // 2 if place is None else int(place * (latest_start + 1))
        if not self.rate:
            return [min(start + step * self.stride, last) for step in steps]
        began = timeline.time_of(start)
        return [timeline.frame_at(began + step / self.rate) for step in steps]

    def _shortfall(self, timeline: Timeline) -> str:
        steps = self.num_frames - 1
        if not self.rate:
            needed = steps * self.stride + 1
            return (
                f"the video is too short: it has {timeline.count} frames, and a clip needs {needed}"
            )
        seconds = timeline.time_of(timeline.count - 1) - timeline.time_of(0)
        return (
            f"the video is too short: its frames span {float(seconds):.3f} seconds, and a clip's "
            f"span {float(steps / self.rate):.3f}"
        )
