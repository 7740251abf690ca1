"""Tells when a video or sound file is cut short, where its decoder would quietly end early."""

from __future__ import annotations

import io

_MATROSKA = b"\x1a\x45\xdf\xa3"
_SEGMENT = b"\x18\x53\x80\x67"
_HEAD_BYTES = 128
# What programs that write to a pipe put for a RIFF length, which they cannot know, starts here.
_UNKNOWN_RIFF_BYTES = 0x7FFF0000
_RIFF_SLACK = 8  # writers differ on whether the length counts the header and the last padding


def refuse_if_cut(file: io.RawIOBase | io.BytesIO, size: int) -> None:
    """Raise if a WAV, AVI, Matroska or WebM file has fewer bytes than its header says."""
    if not size:
        raise ValueError("the file is empty")
    require_size(size, _stated_size(file.read(_HEAD_BYTES) or b""))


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
