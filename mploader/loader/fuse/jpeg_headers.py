"""Spares Pillow from parsing a JPEG header like one that it has parsed before.

The files of a dataset mostly differ only in their size, and in Huffman tables that Pillow skips.
"""

from __future__ import annotations

import io
import pickle

from PIL import ImageFile

from mploader.loader.fuse.deferred import fits
from mploader.loader.fuse.hooks import Exactly, Hook
from mploader.loader.fuse.session import Session, using

_BASELINE, _HUFFMAN, _SCAN = 0xC0, 0xC4, 0xDA
_PLAIN = frozenset({0xDB, 0xDD, 0xE0, 0xEE, 0xFE})  # segments that mean the same wherever they lie
_OF_THE_FILE = frozenset({"fp", "filename", "_exclusive_fp"})
_MOST_BYTES, _MOST_HEADERS = 1024, 256
_parsed: dict[bytes, bytes] = {}  # the pickled attributes of an image, by its header


def _summary(head: bytes) -> tuple[bytes, tuple[int, int], int] | None:
    """What Pillow reads but for the size, the size, and where the scan starts."""
    at, parts, size = 2, [head[:2]], None
    while at + 9 < len(head) and head[at] == 0xFF:
        marker, end = head[at + 1], at + 2 + (head[at + 2] << 8 | head[at + 3])
        if marker == _SCAN:
            return (b"".join(parts), size, end) if size and at + 4 < end < len(head) else None
        if marker == _BASELINE and end > at + 9 and not size:
            size = head[at + 7] << 8 | head[at + 8], head[at + 5] << 8 | head[at + 6]
            parts += head[at : at + 5], head[at + 9 : end]
        elif marker in _PLAIN:
            parts.append(head[at:end])
        elif marker != _HUFFMAN or end < at + 4:
            break
        at = end
    return None


def _open(session: Session, image: ImageFile.ImageFile) -> Exactly | None:
    file = image.fp
    is_plain = type(image).__name__ == "JpegImageFile" and isinstance(file, io.BufferedIOBase)
    if not (file and is_plain and file.seekable() and session.allows("JPEG header")):
        return None
    start, found = file.tell(), _summary(file.read(_MOST_BYTES))
    if not found or not fits(*found[1]):
        file.seek(start)
        return None
    key, size, scan = found
    if fields := _parsed.get(key):
        vars(image).update(pickle.loads(fields), _size=size)
        if image.tile[0].extents:
            image.tile = [image.tile[0]._replace(extents=(0, 0, *size))]
        file.seek(start + scan)
    else:
        file.seek(start)
        with using(None):
            image._open()
        if len(_parsed) < _MOST_HEADERS:
            kept = {name: value for name, value in vars(image).items() if name not in _OF_THE_FILE}
            _parsed[key] = pickle.dumps(kept)
    return Exactly((None,))


HOOK = Hook("PIL.JpegImagePlugin", "JpegImageFile._open", _open)
