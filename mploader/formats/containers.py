"""What a file compressed with gzip, Zstandard, xz or bzip2 holds, from its start to its end."""

from __future__ import annotations

import io
import re
from collections.abc import Generator
from typing import TYPE_CHECKING

from mploader.formats import compressed
from mploader.storage.derived import cached_copy
from mploader.storage.file import File

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_PIECE = 1 << 20
# A file's first bytes decide, since downloads are often unpacked or packed under their old names.
_SIGNATURES = {
    "gz": rb"\x1f\x8b\x08",
    "zst": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # pzstd starts with a skippable frame
    "xz": rb"\xfd7zXZ\0",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",  # a block, or the end of an empty stream
}
_ENDING = re.compile(r"\.(gz|gzip|zst|zstd|xz|bz2)$")


def plain_name(name: str) -> str:
    """A file's name in lower case, without the ending that compression added."""
    return _ENDING.sub("", name.lower()).replace(".tgz", ".tar")


def compression(head: bytes) -> str | None:
    """Gives "gz", "zst", "xz" or "bz2" if a file that starts with these 16 bytes is compressed."""
    return next((kind for kind, start in _SIGNATURES.items() if re.match(start, head)), None)


def unpacked(file: File) -> File:
    """The file itself, or a copy in the cache of what it holds if it is compressed."""
    if not compression(*file.read_ranges([(0, min(file.size, 16))])):
        return file
    return cached_copy(file, "unpacked-1", lambda out: out.writelines(content(file)))


def content(
    file: File, stored: bytes | None = None, piece_bytes: int = _PIECE
) -> Generator[bytes, None, None]:
    """All that a file holds, in pieces that are not empty, whether it is compressed or not.

    ``stored`` is the file's bytes, if they have been read. A file that is cut short, is damaged or
    unpacks to too much is a ``ValueError`` naming it.
    """
    packed, size = _Packed(_Ranges(file, stored), piece_bytes), 0
    if (kind := compression(packed.peek(16))) is None:
        yield from iter(lambda: packed.read(piece_bytes), b"")
        return
    from xopen import xopen

    with xopen(packed, "rb", threads=0, format=kind) as stream:
        while True:
            try:
                piece = stream.read(piece_bytes)
            except EOFError:
                raise ValueError(
                    f"{file.path} is cut short: it ends too soon, at byte {file.size:,}"
                ) from None
            except Exception as error:  # each codec has a class of its own
                if packed.raw.failure:
                    raise
                raise ValueError(
                    f"{file.path} is damaged before byte {packed.tell():,}: {error}"
                ) from None
            if not piece:
                break
            compressed.check_gain(file.path, size := size + len(piece), packed.tell())
            yield piece
    # Python's readers of xz and bzip2 take a later stream that is damaged for the file's end.
    if kind in ("xz", "bz2") and not packed.ended:
        raise ValueError(
            f"{file.path} is damaged before byte {packed.tell():,}: other data follows a stream"
        )


class _Ranges(io.RawIOBase):
    """A ``File`` as a stream. ``failure`` says that the file, and not its content, was at fault."""

    def __init__(self, file: File, stored: bytes | None) -> None:
        self._file, self._stored, self._offset, self.failure = file, stored, 0, False

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._offset

    def readinto(self, buffer: WriteableBuffer) -> int:
        out, self.failure = memoryview(buffer), True
        stop = min(self._offset + len(out), self._file.size)
        if self._stored is not None or stop == self._offset:
            data = (self._stored or b"")[self._offset : stop]
        else:
            (data,) = self._file.read_ranges([(self._offset, stop)])
        out[: len(data)], self._offset, self.failure = data, stop, False
        return len(data)


class _Packed(io.BufferedReader):
    """Notes whether its reader went on to the end."""

    raw: _Ranges
    ended = False

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        self.ended = not data
        return data
