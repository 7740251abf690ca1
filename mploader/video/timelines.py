"""Which frames a video has, when each is shown, and which packets hold it."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    from av import AVRational, Packet, VideoStream
    from av.container import InputContainer

_MOST_ROUNDING = Fraction(1, 1000)  # Matroska rounds times to milliseconds


class CannotSeek(Exception):
    """The packets do not say reliably which frame each holds, so all must be decoded in order."""


class Timeline(Protocol):
    """A video's frames, numbered from 0 in the order in which they are shown."""

    count: int

    def time_of(self, frame: int) -> Fraction:
        """The second at which a frame appears."""

    def frame_at(self, time: Fraction) -> int:
        """The frame that is on the screen at that second, or -1 before the first."""


def _exact(ratio: AVRational) -> Fraction:
    return Fraction(ratio.numerator, ratio.denominator)


def _limit(time: Fraction, tick: Fraction) -> int:
    """The tick before which a frame has appeared by ``time``, allowing for rounded timestamps."""
    return math.ceil((time + min(tick, _MOST_ROUNDING)) / tick)


class Listed:
    """A timeline of these timestamps. If some are missing or alike, it has the stream's rate."""

    def __init__(self, stamps: Sequence[int | None], stream: VideoStream) -> None:
        self.count = len(stamps)
        self._ticks: Sequence[int] = sorted({stamp for stamp in stamps if stamp is not None})
        if stream.time_base and len(self._ticks) == self.count:
            self._tick = _exact(stream.time_base)
        else:
            rate = stream.average_rate or stream.guessed_rate
            self._ticks, self._tick = range(self.count), 1 / _exact(rate) if rate else Fraction(0)

    def time_of(self, frame: int) -> Fraction:
        if not self._tick:
            raise ValueError("the video has no frame rate, so give stride in place of rate")
        return self._ticks[frame] * self._tick

    def frame_at(self, time: Fraction) -> int:
        return bisect.bisect_left(self._ticks, _limit(time, self._tick)) - 1


class _Entry(NamedTuple):
    """A packet. Its ``stamp`` is no later than the time at which its frame is shown."""

    position: int | None
    stamp: int | None
    is_key: bool
    is_shown: bool


class _Group(NamedTuple):
    position: int  # of the key frame, in the file
    earliest: int  # none of its frames is shown before this timestamp
    sought: int  # a seek to this timestamp lands on the key frame, or before it
    packets: int


class Groups:
    """The timeline of a file that allows seeking. A group is a key frame and the packets after it.

    Each group's frames are shown after those of the group before. So a frame's number follows from
    the sizes of the groups and the timestamps of its own group, and no other has to be read.
    """

    def __init__(self, container: InputContainer, stream: VideoStream, is_mp4: bool) -> None:
        self._container, self._stream = container, stream
        self._packets: dict[int, list[Packet[VideoStream]]] = {}
        self._shown: dict[int, list[int]] = {}
        self._next: int | None = 0  # the group that the demuxer has reached
        self._demuxed = packets_of(container, stream)
        indexed = self._from_index() if is_mp4 else None
        entries = indexed or self._from_packets()
        keys = [number for number, entry in enumerate(entries) if entry.is_key]
        if keys[:1] != [0] or not stream.time_base:
            raise CannotSeek
        self._tick = _exact(stream.time_base)
        self._groups: list[_Group] = []
        self._firsts, latest = [0], None
        for start, stop in itertools.pairwise([*keys, len(entries)]):
            members, position = entries[start:stop], entries[start].position
            stamps = [entry.stamp for entry in members if entry.stamp is not None]
            if position is None or len(set(stamps)) < len(members):
                raise CannotSeek
            if latest is not None and min(stamps) <= latest:
                raise CannotSeek
            latest = max(stamps)
            # An index has the times of decoding, but a seek goes by those of showing.
            sought = latest if indexed else min(stamps)
            self._groups.append(_Group(position, min(stamps), sought, len(members)))
            self._firsts.append(self._firsts[-1] + sum(entry.is_shown for entry in members))
        self.count = self._firsts.pop()
        self._check_start()

    def _from_index(self) -> list[_Entry] | None:
        """An MP4 file lists its packets, unless it is in fragments that have not been read."""
        index, duration = self._stream.index_entries, self._stream.duration
        if len(index) < 2 or not self._stream.frames or not duration:
            return None
        if (index[-1].timestamp - index[0].timestamp) * (1 + 2 / len(index)) < duration - 1:
            return None
        return [_Entry(e.pos, e.timestamp, e.is_keyframe, not e.is_discard) for e in index]

    def _from_packets(self) -> list[_Entry]:
        self._next = None
        return [_Entry(p.pos, p.pts, p.is_keyframe, not p.is_discard) for p in self._demuxed]

    def _check_start(self) -> None:
        """Frames from before the first key frame may be ones that a decoder leaves out."""
        key, *others = itertools.islice(self._from_key(0), 2)
        self._next = None
        if any(_stamp(other) < _stamp(key) and not other.is_discard for other in others):
            raise CannotSeek

    def _from_key(self, number: int) -> Iterator[Packet[VideoStream]]:
        group = self._groups[number]
        # Some formats seek by another clock than the packets', and land a little too late.
        for sought in (group.sought, self._groups[max(number - 1, 0)].earliest - 1 / self._tick):
            if self._next != number:
                self._container.seek(int(sought), stream=self._stream)
                self._demuxed = packets_of(self._container, self._stream)
            self._next = None
            for packet in self._demuxed:
                if packet.pos == group.position:
                    return itertools.chain([packet], self._demuxed)
                if (packet.pos or 0) > group.position:
                    break
        raise CannotSeek

    def packets(self, number: int) -> list[Packet[VideoStream]]:
        """A group's packets, in the order of decoding."""
        if number not in self._packets:
            packets = list(itertools.islice(self._from_key(number), self._groups[number].packets))
            self._next = number + 1
            shown = sorted({_stamp(packet) for packet in packets if not packet.is_discard})
            stop = self._firsts[number + 1] if number + 1 < len(self._firsts) else self.count
            if len(shown) != stop - self._firsts[number] or any(p.is_corrupt for p in packets):
                raise CannotSeek
            self._packets[number], self._shown[number] = packets, shown
        return self._packets[number]

    def _stamps(self, number: int) -> list[int]:
        self.packets(number)
        return self._shown[number]

    def locate(self, frame: int) -> tuple[int, int]:
        """The number of a frame's group, and its timestamp."""
        number = bisect.bisect_right(self._firsts, frame) - 1
        return number, self._stamps(number)[frame - self._firsts[number]]

    def time_of(self, frame: int) -> Fraction:
        return self.locate(frame)[1] * self._tick

    def frame_at(self, time: Fraction) -> int:
        limit = _limit(time, self._tick)
        for number in reversed(range(bisect.bisect_left(self._groups, limit, key=_earliest))):
            if before := bisect.bisect_left(self._stamps(number), limit):
                return self._firsts[number] + before - 1
        return -1

    def runs(self, frames: Sequence[int]) -> list[list[Packet[VideoStream]]]:
        """The runs of packets, each from a key frame, that it takes to decode these frames."""
        wanted: dict[int, set[int]] = {}
        for number, stamp in map(self.locate, frames):
            wanted.setdefault(number, set()).add(stamp)
        runs: list[list[Packet[VideoStream]]] = []
        for number, stamps in sorted(wanted.items()):
            packets = self.packets(number)
            last = max(place for place, packet in enumerate(packets) if packet.pts in stamps)
            if min(stamps) >= _stamp(packets[0]):
                runs.append([])
            elif not number:
                raise CannotSeek
            else:  # it is shown before its key frame, and refers to the group before as well
                before = self.packets(number - 1)
                if number - 1 in wanted:
                    runs[-1] += before[before.index(runs[-1][-1]) + 1 :]
                else:
                    runs.append(list(before))
            runs[-1] += packets[: last + 1]
        return runs


def packets_of(container: InputContainer, stream: VideoStream) -> Iterator[Packet[VideoStream]]:
    """The stream's next packets, without the empty one that PyAV adds to drain the decoder."""
    return (packet for packet in container.demux(stream) if packet.size)


def _stamp(packet: Packet[VideoStream]) -> int:
    if packet.pts is None:
        raise CannotSeek
    return packet.pts


def _earliest(group: _Group) -> int:
    return group.earliest
