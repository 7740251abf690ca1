"""Finds the video and sound files whose decoders would end early without a word."""

from __future__ import annotations

import io

Seekable = io.RawIOBase | io.BufferedIOBase
_OGG, _PAGE_HEADER_BYTES, _LONGEST_PAGE_BYTES = b"OggS\0", 27, 65_307
_ID3_BYTES, _MOST_PADDING_BYTES, _LEAST_FRAME_BYTES = 10, 4096, 24
_MP3_RATES = 44_100, 48_000, 32_000  # of MPEG-1; MPEG-2 halves them, and 2.5 does so again
_MATROSKA = b"\x1a\x45\xdf\xa3"
_SEGMENT = b"\x18\x53\x80\x67"
_HEAD_BYTES = 128
# What programs that write to a pipe put for a RIFF length, which they cannot know, starts here.
_UNKNOWN_RIFF_BYTES = 0x7FFF0000
_RIFF_SLACK = 8  # writers differ on whether the length counts the header and the last padding


def refuse_if_cut(file: Seekable, size: int) -> None:
    """Raise if a WAV, AVI, Matroska, WebM or Ogg file has fewer bytes than its headers say."""
    if not size:
        raise ValueError("the file is empty")
    head = _read(file, 0, _HEAD_BYTES)
    require_size(size, _last_page_end(file, size) if head.startswith(_OGG) else _stated_size(head))


def recounted_mp3(file: Seekable, size: int) -> io.BytesIO | None:
    """For an MP3 file that does not count its frames, a copy that claims more than it can have.

    libsndfile would guess the length from the first frame's bit rate, and stop there.
    """
    start = 0
    while (tag := _read(file, start, _ID3_BYTES)).startswith(b"ID3"):
        start += _ID3_BYTES + sum(byte << 7 * n for n, byte in enumerate(reversed(tag[6:])))
    head = _read(file, start, _MOST_PADDING_BYTES if start else _HEAD_BYTES)
    first = head.lstrip(b"\0")[:_HEAD_BYTES]
    if len(first) < 4 or first[0] != 0xFF or first[1] & 0xE6 != 0xE2:  # a frame of layer III
        return None
    version, rate_number, is_mono = first[1] >> 3 & 3, first[2] >> 2 & 3, first[3] >> 6 == 3
    if b"Xing" in first or b"Info" in first or version == 1 or rate_number == 3:
        return None
    # An empty frame like the first, at the ninth bit rate and with no checksum, holds the count.
    rate = _MP3_RATES[rate_number] >> (2, 0, 1, 0)[version]
    length = (144 * 128_000 if version == 3 else 72 * 80_000) // rate
    side_bytes = ((32, 17) if version == 3 else (17, 9))[is_mono]
    header = bytes([0xFF, first[1] | 1, 0x90 | rate_number << 2, first[3]]) + bytes(side_bytes)
    count = b"Xing" + (1).to_bytes(4) + (size // _LEAST_FRAME_BYTES + 2).to_bytes(4)
    frames = _read(file, start, size - start).lstrip(b"\0")
    return io.BytesIO((header + count).ljust(length, b"\0") + frames)


def _read(file: Seekable, start: int, count: int) -> bytes:
    file.seek(start)
    return file.read(count) or b""


def _last_page_end(file: Seekable, size: int) -> int:
    first = max(size - _LONGEST_PAGE_BYTES, 0)
    tail = _read(file, first, _LONGEST_PAGE_BYTES)
    if (page := tail.rfind(_OGG)) < 0:
        return 0
    table = page + _PAGE_HEADER_BYTES  # the lengths of its segments, after their number
    count = int.from_bytes(tail[table - 1 : table])
    return first + table + count + sum(tail[table : table + count])


def require_size(size: int, stated: int) -> None:
    if stated > size:
        raise ValueError(f"the file is cut short: it has {size:,} bytes, and needs {stated:,}")


def _stated_size(head: bytes) -> int:
    """The least that the file can have, or 0 if its header does not tell."""
    if head.startswith(b"RIFF"):
        length = int.from_bytes(head[4:8], "little")
        return 8 + length - _RIFF_SLACK if length < _UNKNOWN_RIFF_BYTES else 0
    start = head.find(_SEGMENT) + len(_SEGMENT)
    if not head.startswith(_MATROSKA) or not len(_SEGMENT) <= start < len(head) - 8:
        return 0
    width = 9 - head[start].bit_length()  # the first bit that is set marks a number's width
    unknown = (1 << 7 * width) - 1
    length = int.from_bytes(head[start : start + width]) & unknown
    return 0 if length == unknown else start + width + length
