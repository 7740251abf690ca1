"""Finds the files in a tar archive. ``tarfile`` takes ten times as long over a million of them."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from typing import BinaryIO

from mploader.storage.file import File

BLOCK = 512
_REGULAR, _HARD_LINK = (b"0", b"\0", b"7"), b"1"
_LONG_FIELDS = {b"L": b"path", b"K": b"linkpath"}  # GNU's; "x" is POSIX's header for any field
_MOST_EXTENSION_BYTES, _LONGEST_NAME = 1 << 20, 4096
Member = tuple[bytes, int, int]


class CutShort(ValueError):
    """The archive goes on past the bytes that there are."""


def members(file: File) -> Iterator[Member]:
    """The name, offset and size of each file. A hard link has those of the file that it names."""
    with open(file.path, "rb", buffering=4 * BLOCK) as stream:
        yield from members_in(stream, (file.original or file).path, file.size)


def members_in(
    stream: BinaryIO, path: str, end: int, base: int = 0, is_last: bool = True
) -> Iterator[Member]:
    """The members in ``end`` bytes of an archive, which begin at its byte ``base``."""
    seen: dict[bytes, tuple[int, int]] = {}
    extended: dict[bytes, bytes] = {}
    while any(header := stream.read(BLOCK)):
        start, kind = stream.tell(), header[156:157]
        try:
            size = _checked_size(header)
            size = int(extended.get(b"size", size))
            if not 0 <= size <= end - start:
                raise CutShort(f"{size:,} bytes should follow, and the file is cut short")
            if kind == b"x" or kind in _LONG_FIELDS:
                if size > _MOST_EXTENSION_BYTES:
                    raise ValueError(f"an extended header claims {size:,} bytes")
                body = stream.read(size)
                extended |= _pax(body) if kind == b"x" else {_LONG_FIELDS[kind]: _text(body)}
            else:
                name = extended.get(b"path") or _name(header)
                if len(name) > _LONGEST_NAME:
                    raise ValueError(
                        f"a name has {len(name):,} bytes; the limit is {_LONGEST_NAME:,}"
                    )
                if kind == b"S" or (extended and b"GNU.sparse." in b" ".join(extended)):
                    raise ValueError(f"{name!r} is a sparse file; pack without tar -S")
                if kind == _HARD_LINK:
                    target = extended.get(b"linkpath") or _text(header[157:257])
                    if target not in seen:
                        raise ValueError(f"{name!r} links to {target!r}, which is absent")
                    yield name, *seen[target]
                elif kind == b"2":
                    raise ValueError(f"{name!r} is a symbolic link; pack with tar -h")
                elif kind in _REGULAR and not name.endswith(b"/"):
                    seen[name] = start, size
                    yield name, start, size
                extended = {}
        except ValueError as error:
            failure = CutShort if isinstance(error, CutShort) else ValueError
            raise failure(f"{path}, at byte {base + start - len(header):,}: {error}") from None
        stream.seek(start + size + -size % BLOCK)
    if is_last and not header:
        raise CutShort(f"{path} is cut short: it lacks the zeros that end a tar file")


def _checked_size(header: bytes) -> int:
    # Adler-32 holds one plus the sum of the bytes, which for half a block is below its modulus.
    total = (zlib.adler32(header[:256]) & 0xFFFF) + (zlib.adler32(header[256:]) & 0xFFFF) - 2
    stated = header[148:156]
    wanted = b"%o" % (total - sum(stated) + 8 * ord(" "))
    if len(header) < BLOCK or stated.strip(b" \0").lstrip(b"0") != wanted:
        raise ValueError("this is not a tar header; the file is damaged, or is not a tar file")
    if header[124] == 0x80:
        return int.from_bytes(header[125:136])
    return int(header[124:136].strip(b" \0") or b"0", 8)


def _text(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _name(header: bytes) -> bytes:
    prefix = _text(header[345:500]) if header[257:263] == b"ustar\0" else b""
    return prefix + b"/" * bool(prefix) + _text(header[:100])


def _pax(body: bytes) -> dict[bytes, bytes]:
    """Parse a pax header. Each line is "length key=value", and the length counts all of it."""
    fields, start = {}, 0
    while start < len(body) and body[start]:
        space = body.index(b" ", start)
        stop = start + int(body[start:space])
        if stop <= space:
            raise ValueError("an extended header is damaged")
        key, _, value = body[space + 1 : stop - 1].partition(b"=")
        fields[key], start = value, stop
    return fields
