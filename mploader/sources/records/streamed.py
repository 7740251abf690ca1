"""TFRecord files, as a format that is read in blocks."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from isal import isal_zlib

from mploader.columns.casts import BadRow
from mploader.columns.columns import Column
from mploader.formats import compressed, tfrecord
from mploader.formats.channels import Feature
from mploader.sources import damage
from mploader.sources.streaming import blocks
from mploader.sources.streaming.blocks import Block, BlockFormat, Parser, Records, Unpacking
from mploader.storage.file import File
from mploader.storage.ranges import read_once

_HEAD_BYTES = 128 << 10
_READ_BYTES, _INFLATED_AT_ONCE = 8 << 20, 256 << 10
_GZIP_OR_ZLIB = 47  # as window bits


def _content(file: File, step: int, stated: str | None) -> tuple[str | None, Iterator[bytes]]:
    """How a file is compressed, and what it holds, fetched ``step`` bytes at a time."""
    starts = range(0, file.size, step)
    stored = (read_once(file, [(start, min(start + step, file.size))])[0] for start in starts)
    wrapping = tfrecord.wrapping(file.path, (first := next(stored, b""))[:12], stated)
    pieces = itertools.chain([first], stored)
    return wrapping, _inflated(file, pieces) if wrapping else pieces


def _inflated(file: File, pieces: Iterator[bytes]) -> Iterator[bytes]:
    inflater, packed, plain = isal_zlib.decompressobj(_GZIP_OR_ZLIB), 0, 0
    for stored in pieces:
        packed += len(stored)
        data = memoryview(stored)
        while data:
            if inflater.eof:  # another gzip member may follow, or padding
                if not (data := memoryview(bytes(data).lstrip(b"\0"))):
                    break
                inflater = isal_zlib.decompressobj(_GZIP_OR_ZLIB)
            try:
                piece = inflater.decompress(data[:_INFLATED_AT_ONCE])
            except isal_zlib.error as error:  # type: ignore[misc]
                raise ValueError(
                    f"{file.path} is damaged before byte {packed:,}: {error}"
                ) from None
            data = data[min(len(data), _INFLATED_AT_ONCE) - len(inflater.unused_data) :]
            compressed.check_gain(file.path, plain := plain + len(piece), packed)
            yield piece
    if not inflater.eof:
        raise ValueError(f"{file.path} is cut short: it ends too soon, at byte {packed:,}")


def first_records(files: Sequence[File], compression: str | None) -> File:
    """A plain copy of the first records, from which a dataset takes its features."""

    def whole_part(data: bytes) -> bytes:
        scanner = tfrecord.Scanner(file.path, file.size, damage.is_tolerated())
        scanner.feed(data)
        return data[: scanner.whole_until(len(data))]

    for file in files:
        content = _content(file, blocks.HEAD_PIECE_BYTES * 4, compression)[1]
        if head := blocks.head_of(file, content, _HEAD_BYTES, whole_part):
            break
    return blocks.head_copy(file, f"tfrecord {len(head)}", lambda: head)


class TFRecordBlocks(BlockFormat):
    """``keys`` and ``features`` are as the decoder takes them. With ``known``, a feature of any
    other name is an error, since it would be lost."""

    def __init__(
        self,
        files: Sequence[File],
        keys: list[str],
        features: Mapping[str, Feature],
        known: set[str] | None,
        compression: str | None,
        checksums: bool,
    ) -> None:
        self.files, self.columns, self._keys, self._features = (
            files,
            tuple(features),
            keys,
            features,
        )
        self._known, self._compression, self._checksums = known, compression, checksums
        self._tolerant, self.name = damage.is_tolerated(), "tfrecord-1"

    def unpacking(self, number: int) -> str:
        return f"{self._tolerant} {self._known and sorted(self._known)}"

    def count(self, number: int) -> list[Block]:
        file = self.files[number]
        wrapping, content = _content(file, _READ_BYTES, self._compression)
        scanner = tfrecord.Scanner(file.path, file.size, self._tolerant)
        for piece in content:
            scanner.feed(piece)
        bounds = scanner.bounds()
        if wrapping or not file.size:
            return [Block(0, file.size, file.size, len(bounds) - 1)]
        firsts = bounds.searchsorted(np.arange(0, file.size, blocks.BLOCK_BYTES))
        edges = np.union1d(firsts, [len(bounds) - 1])
        pairs = itertools.pairwise(zip(bounds[edges].tolist(), edges.tolist(), strict=True))
        return [Block(a, b, b - a, after - before) for (a, before), (b, after) in pairs]

    def unpack(self, number: int, block: Block) -> Unpacking:
        file, path = self.files[number], self.files[number].path
        blocks.check_size(file, block.size)
        if block.size == file.size:
            content = bytearray()
            for piece in _content(file, max(file.size, 1), self._compression)[1]:
                content += piece
                blocks.check_size(file, len(content))
            data = np.frombuffer(content, np.uint8)
        else:
            data = np.frombuffer(read_once(file, [block[:2]])[0], np.uint8)
            path = f"{path}, after byte {block.start:,}"
        scanner = tfrecord.Scanner(path, file.size, self._tolerant)
        scanner.feed(data)
        entries = np.column_stack([(bounds := scanner.bounds())[:-1], np.diff(bounds)])
        if self._known is not None and len(entries):
            seen = tfrecord.survey(path, [entries + (data.ctypes.data, 0)], self._checksums)  # noqa: RUF005
            if new := sorted({each.name for each in seen} - self._known):
                raise ValueError(
                    f"{path} has the feature {new[0]!r}, which the dataset's first records lack. "
                    "Give a schema, or name the features to read in columns_list."
                )
        return [data], entries

    def parser(self) -> Parser:
        decode = tfrecord.decoder(self._keys, self._checksums, self._features.values())
        wanted = [(feature, feature.dtype) for feature in self._features.values()]

        def parse(records: Records) -> Mapping[str, Column]:
            places = records.entries.copy()
            places[:, 0] += records.origins
            try:
                return decode(places, wanted)
            except BadRow as error:
                raise ValueError(str(error)) from None

        return parse
