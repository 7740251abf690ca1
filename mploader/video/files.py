"""A video file: the size of its frames from the header, and chosen frames on demand."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mploader.extras import require
from mploader.formats.media import refuse_if_cut, require_size
from mploader.storage.ranges import reader_of
from mploader.transforms.reading import Content
from mploader.video.timelines import CannotSeek, Groups, Listed, Timeline, packets_of

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream
    from av.container import InputContainer

Choose = Callable[[Timeline], Sequence[int]]  # the numbers of a clip's frames, in order
MAX_FRAME_PIXELS = 1 << 26
# Playlists are left out, since they would make FFmpeg open other files and URLs.
_FORMATS = "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,ogg,asf,gif,h264,hevc,ivf,m4v,yuv4mpegpipe"
_NO_PROBE = {"codec_whitelist": "none", "probesize": "32"}
_SIZE_IN_HEADER = ("mov", "matroska")
# In these, each packet is one frame and has the time at which that is shown.
_TIMED_FORMATS = (*_SIZE_IN_HEADER, "mpegts", "flv")
_TIMED_CODECS = ("h264", "hevc", "av1", "vp9", "mpeg4", "mpeg2video", "mjpeg", "prores", "ffv1")
# HEVC is not here, because a higher temporal layer may refer to a frame that FFmpeg would skip.
_SKIPPING_CODECS = ("h264", "mpeg4", "mpeg2video")
_BUFFER_BYTES = 1 << 16
_USUAL_REORDERING = 2  # frames, for H.264 that does not state it


class Turn(NamedTuple):
    """Sets a frame upright: whether it is transposed, and then the steps along its two axes."""

    transposes: bool = False
    row_step: int = 1
    column_step: int = 1

    @classmethod
    def of(cls, display_matrix: bytes) -> Turn:
        """The nearest to a matrix that shows the pixel (x, y) at (ax + cy, bx + dy)."""
        a, b, _, c, d = np.frombuffer(display_matrix, np.int32, 5).tolist()
        transposes = abs(b) > abs(a)
        down, across = (b, c) if transposes else (d, a)
        return cls(transposes, -1 if down < 0 else 1, -1 if across < 0 else 1)

    def applied(self, pixels: np.ndarray) -> np.ndarray:
        pixels = pixels.swapaxes(0, 1) if self.transposes else pixels
        return pixels[:: self.row_step, :: self.column_step]


class VideoFile:
    """A video whose header has been read. Any fault in its content is a ``ValueError``.

    ``turn`` is what the frames need, if they are to be ``upright``. ``size`` is their height and
    width before that.
    """

    def __init__(self, content: Content, upright: bool) -> None:
        self._content, self.turn = content, Turn()
        self._opened: tuple[InputContainer, VideoStream] | None
        # A container and its streams refer to each other, so their frames would wait for the
        # garbage collector unless it is closed.
        self._containers = contextlib.ExitStack()
        weakref.finalize(self, self._containers.close)
        with _faults():
            refuse_if_cut(reader_of(content), content.size)
            _, stream = self._opened = self._open()
            self.size = stream.cctx.height, stream.cctx.width
            if upright and (matrix := stream.cctx.coded_side_data.get("display_matrix")):
                self.turn = Turn.of(matrix)

    def _open(self, probe: bool = False) -> tuple[InputContainer, VideoStream]:
        """FFmpeg's probe decodes frames, so it is used only where the header is not enough."""
        av = require("av", "video")
        options = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
        container: InputContainer = av.open(
            reader_of(self._content),
            "r",
            options={"max_pixels": str(MAX_FRAME_PIXELS), "threads": "1"},
            container_options=options | ({} if probe else _NO_PROBE),
            buffer_size=_BUFFER_BYTES,
        )
        self._containers.callback(container.close)
        cover = av.stream.Disposition.attached_pic
        stream = next((s for s in container.streams.video if not s.disposition & cover), None)
        has_size = stream and stream.cctx and stream.cctx.width and stream.cctx.height
        if not probe and not (has_size and _format(container) in _SIZE_IN_HEADER):
            return self._open(probe=True)
        if stream is None or not has_size:
            raise ValueError("the file has no video that can be decoded")
        decoder, index = stream.cctx, stream.index_entries
        if decoder.height * decoder.width > MAX_FRAME_PIXELS:
            raise ValueError(
                f"the video's header claims {decoder.height} x {decoder.width} pixels, and the "
                f"limit is {MAX_FRAME_PIXELS:,}"
            )
        if _format(container) == "mov" and len(index):
            require_size(self._content.size, index[-1].pos + index[-1].size)
        for other in container.streams:
            if other is not stream:
                other.discard = av.stream.Discard.all
        decoder.thread_count = 1  # threads would crowd the workers, and be lost in a fork
        decoder.options = {"max_pixels": str(MAX_FRAME_PIXELS)}
        if decoder.name == "hevc":  # whose decoder does not mark the frames that it has patched
            decoder.options["err_detect"] = "explode"
        if decoder.name == "h264":
            decoder.reorder_depth = max(decoder.reorder_depth, _USUAL_REORDERING)
        return container, stream

    def frames(self, choose: Choose) -> list[VideoFrame]:
        """Decodes the chosen frames, which are those that decoding the whole file would give."""
        with _faults(), self._containers:
            (container, stream), self._opened = self._opened or self._open(), None
            if (
                _format(container) in _TIMED_FORMATS
                and stream.cctx.codec.canonical_name in _TIMED_CODECS
            ):
                with contextlib.suppress(CannotSeek, require("av", "video").FFmpegError):
                    groups = Groups(container, stream, _format(container) == "mov")
                    return _by_seeking(stream, groups, choose(groups))
            return self._in_order(choose)

    def _in_order(self, choose: Choose) -> list[VideoFrame]:
        """Decode the file in order, for the chosen frames.

        Only decoding all frames counts them. Packets give a guess, which saves a second pass.
        """
        container, stream = self._open(probe=True)
        stamps = [packet.pts for packet in packets_of(container, stream)]
        numbers: Sequence[int] = ()
        with contextlib.suppress(ValueError):
            numbers = choose(Listed(stamps, stream))
        for _ in range(2):
            kept, stamps, wanted = {}, [], set(numbers)
            for number, frame in enumerate(self._all_frames()):
                stamps.append(frame.pts)
                if number in wanted:
                    kept[number] = frame
            if kept.keys() >= set(numbers := choose(Listed(stamps, stream))):
                return [kept[number] for number in numbers]
        raise ValueError("the video gives other frames each time that it is decoded")

    def _all_frames(self) -> Iterator[VideoFrame]:
        container, stream = self._open(probe=True)
        for number, frame in enumerate(container.decode(stream)):
            if frame.is_corrupt:
                raise ValueError(f"cannot decode the video: frame {number} is damaged")
            yield frame


def _by_seeking(stream: VideoStream, groups: Groups, numbers: Sequence[int]) -> list[VideoFrame]:
    stamps = [groups.locate(number)[1] for number in numbers]
    wanted, decoder = set(stamps), stream.cctx
    skips = decoder.name in _SKIPPING_CODECS
    kept: dict[int | None, VideoFrame] = {}
    for run in groups.runs(numbers):
        latest = (run[0].pts or 0) - 1
        for packet in (*run, None):
            if skips and packet is not None:
                decoder.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
            for frame in decoder.decode(packet):
                if frame.pts is None or frame.is_corrupt or frame.pts <= latest:
                    raise CannotSeek
                if (latest := frame.pts) in wanted:
                    kept[latest] = frame
        decoder.flush_buffers()
    if len(kept) < len(wanted):
        raise CannotSeek
    return [kept[stamp] for stamp in stamps]


def _format(container: InputContainer) -> str:
    return container.format.name.partition(",")[0]


@contextlib.contextmanager
def _faults() -> Iterator[None]:
    try:
        yield
    except require("av", "video").FFmpegError as error:
        raise ValueError(f"cannot decode the video: {error.strerror}") from None
