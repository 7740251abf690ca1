"""What a format must say for its files to be streamed: where blocks are, and what they hold."""

from __future__ import annotations

import copy
import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from mploader.columns.columns import Column
from mploader.formats import containers
from mploader.storage.derived import cached_copy
from mploader.storage.file import File
from mploader.storage.ranges import read_once

BLOCK_BYTES = 1 << 20  # where a format can be cut anywhere. It decides the order of the rows.
MOST_UNPACKED_BYTES = 4 << 30
HEAD_PIECE_BYTES = 32 << 10
UNCOUNTED = -1


class Block(NamedTuple):
    """A part of a file that is read alone. Its format says what ``start`` and ``stop`` count."""

    start: int
    stop: int
    size: int  # in bytes
    rows: int = UNCOUNTED


class Records(NamedTuple):
    """Some rows of unpacked blocks. The ``entries`` of each count from its ``origin``, an address.

    ``rows`` are their numbers in the source, and ``files`` the numbers of their files.
    """

    entries: np.ndarray
    origins: np.ndarray
    rows: np.ndarray
    files: np.ndarray

    def spans(self) -> np.ndarray:
        """The entries as addresses."""
        return self.entries + self.origins[:, None]

    def take(self, chosen: np.ndarray) -> Records:
        return Records._make(values[chosen] for values in self)


Unpacking = tuple[Sequence[bytes | np.ndarray], np.ndarray]
Parser = Callable[[Records], Mapping[str, Column]]


class BlockFormat(ABC):
    """How to read some ``files`` in blocks.

    A block is *unpacked* into bytes and ``width`` integers for each row, which say where the row
    is in those. Rows are then *parsed* from any blocks together.
    """

    name: str  # in an index, so it changes whenever blocks or counts would
    width = 2
    reads_to_count = True  # False if it needs only headers
    files: Sequence[File]
    columns: tuple[str, ...]

    def pieces(self, number: int) -> list[Block]:
        """The blocks of a file that has not been read, with their rows if a footer gives them."""
        size = self.files[number].size
        return [Block(0, size, size)]

    def count(self, number: int) -> list[Block]:
        """Read a file for its counted blocks. Each lies inside one of its ``pieces``."""
        return [b._replace(rows=len(self.unpack(number, b)[1])) for b in self.pieces(number)]

    @abstractmethod
    def unpack(self, number: int, block: Block) -> Unpacking:
        """A block's bytes, in parts, and the integers of each row."""

    def unpacking(self, number: int) -> str:
        """Names all that decides what ``unpack`` makes of a file."""
        return self.name

    @abstractmethod
    def parser(self) -> Parser:
        """Make a parser for one thread. It raises ``ValueError`` if a row is wrong."""

    def narrowed(self, names: Sequence[str]) -> Self:
        twin = copy.copy(self)
        twin.columns = tuple(names)
        return twin

    def strict(self) -> Self:
        """The format to use while bad samples are passed over."""
        return self


def bytes_at(address: int, size: int) -> bytes:
    return ctypes.string_at(int(address), int(size))


def whole_content(file: File) -> bytes:
    """What a file holds, decompressed if it is compressed."""
    check_size(file, file.size)
    (stored,) = read_once(file, [(0, file.size)])
    if not containers.compression(stored[:16]):
        return stored
    pieces, size = [], 0
    for piece in containers.content(file, stored):
        check_size(file, size := size + len(piece))
        pieces.append(piece)
    return b"".join(pieces)


def check_size(file: File, size: int) -> None:
    if size > MOST_UNPACKED_BYTES:
        raise ValueError(
            f"{file.path} has a block of over {MOST_UNPACKED_BYTES >> 30} GiB, which is the limit. "
            "Split the file, or store it uncompressed and run `mploader index`."
        )


def head_of(
    file: File, content: Iterable[bytes], least: int, whole_part: Callable[[bytes], bytes]
) -> bytes:
    """A file's first records, from which a dataset takes its columns, or all of a short file.

    ``whole_part`` gives the whole records in ``least`` bytes or more, or nothing to be given more.
    """
    data = bytearray()
    for piece in content:
        data += piece
        while len(data) >= least:
            if found := whole_part(bytes(data[:least])):
                return found
            check_size(file, least := 2 * least)
    return bytes(data)


def head_copy(file: File, kind: str, head: Callable[[], bytes]) -> File:
    """Those records as a file in the cache, for a reader of whole files to describe."""
    return cached_copy(file, f"head-1 {kind}", lambda out: out.write(head()))
