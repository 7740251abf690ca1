"""WebDataset shards, as a format that is read in blocks."""

from __future__ import annotations

import contextlib
import copy
import functools
import io
import itertools
import os
import threading
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np

from mploader.columns.columns import Column, Ragged, bounds_of
from mploader.columns.layout import Numbers
from mploader.columns.nested import column_of
from mploader.columns.plain import boxed
from mploader.columns.runs import runs_at
from mploader.formats import containers, tar, webdataset
from mploader.sources.images import members
from mploader.sources.images.members import ABSENT, KEY
from mploader.sources.streaming import blocks
from mploader.sources.streaming.blocks import Block, BlockFormat, Parser, Records, Unpacking
from mploader.storage.file import File
from mploader.storage.ranges import Sequential, read_once

_HEAD_BYTES, _HEAD_SAMPLES = 64 << 10, 4
_READ_BYTES = 8 << 20


@functools.cache
def _one_at_a_time(process: int) -> threading.Lock:
    """For work in Python. If every thread that fetches did it at once, the reader would starve."""
    return threading.Lock()


def _index(found: Sequence[tar.Member]) -> np.ndarray:
    return webdataset.index(found, members.is_stray_name)


def _end_of(index: np.ndarray) -> np.ndarray:
    """Where the header after each member starts."""
    return index["offset"] + index["size"] + -index["size"] % tar.BLOCK


def _head(file: File) -> np.ndarray:
    """The index of a file's first samples."""

    def whole_part(data: bytes) -> bytes:
        found: list[tar.Member] = []
        with contextlib.suppress(tar.CutShort):
            found.extend(tar.members_in(io.BytesIO(data), file.path, len(data)))
        index = _index(found)
        if not len(index) or (last := index["sample"][-1]) < _HEAD_SAMPLES:
            return b""
        # The last sample may be incomplete.
        return data[: _end_of(index[index["sample"] < last]).max()] + bytes(tar.BLOCK)

    content = containers.content(file, piece_bytes=blocks.HEAD_PIECE_BYTES)
    data = blocks.head_of(file, content, _HEAD_BYTES, whole_part)
    return _index(list(tar.members_in(io.BytesIO(data), file.path, len(data))))


class TarBlocks(BlockFormat):
    """A row has the offset and size of each column's member, of its key, and of what is wrong.

    Without ``wanted``, the columns are those of the first samples.
    """

    name = "webdataset-1"

    def __init__(self, files: Sequence[File], wanted: Mapping[str, list[str]] | None) -> None:
        self.files, self._is_chosen = files, bool(wanted)
        self.endings, self._usual, self._is_strict = dict(wanted or {}), set[str](), False
        if not wanted:
            if (head := next(filter(len, map(_head, files)), None)) is None:
                raise ValueError(f"{files[0].path} holds no samples, such as 01.jpg with 01.cls")
            present = set(map(os.fsdecode, np.unique(head["ending"])))
            self.endings = members.default_columns([head], present)
            if "image" in self.endings:  # later samples may have other kinds of picture
                self.endings["image"] += [e for e in members.IMAGES if e not in present]
            for name, endings in self.endings.items():
                counts = members.extents(head, endings)[1]
                self._usual |= {name} if 2 * np.count_nonzero(counts) > len(counts) else set()
        self.columns, self.width = tuple(self.endings), 2 * len(self.endings) + 4

    def strict(self) -> Self:
        twin = copy.copy(self)
        twin._is_strict = True
        return twin

    def unpacking(self, number: int) -> str:
        return f"{self.endings} {self._is_chosen}"

    def count(self, number: int) -> list[Block]:
        """A plain file is cut between samples, wherever each part alone gives the same ones."""
        file = self.files[number]
        stream = io.BufferedReader(Sequential(file), _READ_BYTES)
        if containers.compression(stream.peek(16)):
            return super().count(number)
        index = _index(found := list(tar.members_in(stream, file.path, file.size)))
        firsts = np.flatnonzero(np.diff(index["sample"], prepend=-1))
        whole = [Block(0, file.size, file.size, len(firsts))]
        offsets = np.array([offset for _, offset, _ in found])
        if (np.diff(offsets) <= 0).any():  # a hard link needs the member that it names
            return whole
        ends = np.maximum.accumulate(_end_of(index))[firsts[1:] - 1]
        is_free = ends < np.minimum.accumulate(index["offset"][::-1])[::-1][firsts[1:]]
        cuts = [(0, 0)]  # each with the samples before it
        for sample in (np.flatnonzero(is_free) + 1).tolist():
            if ends[sample - 1] - cuts[-1][0] >= blocks.BLOCK_BYTES:
                cuts.append((int(ends[sample - 1]), sample))
        cut = []
        for (start, before), (stop, after) in itertools.pairwise([*cuts, (file.size, len(firsts))]):
            own = _index(found[slice(*offsets.searchsorted([start, stop], "right"))])
            expected = index[slice(*index["sample"].searchsorted([before, after]))]
            same = (np.array_equal(own[name], expected[name]) for name in ("key", "offset"))
            if not (all(same) and np.array_equal(own["sample"] + before, expected["sample"])):
                return whole
            cut.append(Block(start, stop, stop - start, after - before))
        return cut

    def unpack(self, number: int, block: Block) -> Unpacking:
        file, is_whole = self.files[number], block.size == self.files[number].size
        data = blocks.whole_content(file) if is_whole else read_once(file, [block[:2]])[0]
        with _one_at_a_time(os.getpid()):
            return self._unpacked(file, block, data)

    def _unpacked(self, file: File, block: Block, data: bytes) -> Unpacking:
        is_last = block.stop == file.size
        index = _index([*tar.members_in(io.BytesIO(data), file.path, len(data), block[0], is_last)])
        keys = index["key"][np.diff(index["sample"], prepend=-1) > 0].tolist()
        extents, causes = [], dict[int, str]()
        for endings in self.endings.values():
            own, counts = members.extents(index, endings)
            if endings != [KEY]:
                causes |= members.miscounted(counts, endings, self._is_chosen)
            extents.append(own)
        if not self._is_chosen:
            known = [os.fsencode(e) for endings in self.endings.values() for e in endings]
            for member in index[~np.isin(index["ending"], known)]:
                causes[int(member["sample"])] = (
                    f"it has a member that ends in {os.fsdecode(member['ending'])!r}, and the "
                    "first samples have none. Name the members to read in columns_list."
                )
        texts = [*keys, *(causes.get(row, "").encode() for row in range(len(keys)))]
        sizes = np.array([*map(len, texts)], np.int64)
        places = np.column_stack([len(data) + bounds_of(sizes)[:-1], sizes])
        return [data, b"".join(texts)], np.hstack([*extents, *np.split(places, 2)])

    def parser(self) -> Parser:
        return self._parse

    def _parse(self, records: Records) -> Mapping[str, Column]:
        addresses = records.entries[:, ::2].T + records.origins
        *stored, keys, causes = zip(addresses, records.entries[:, 1::2].T, strict=True)

        def refuse(row: int, cause: str) -> ValueError:
            key = os.fsdecode(blocks.bytes_at(keys[0][row], keys[1][row]))
            return ValueError(f"sample {key!r}: {cause}")

        for row in np.flatnonzero(causes[1])[:1].tolist():
            raise refuse(row, blocks.bytes_at(causes[0][row], causes[1][row]).decode())
        columns: dict[str, Column] = {}
        for (name, endings), (starts, sizes) in zip(self.endings.items(), stored, strict=True):
            if endings == [KEY]:
                columns[name] = [os.fsdecode(key.tobytes()) for key in _each(*keys)]
                continue
            if self._is_strict and name in self._usual and ABSENT in sizes:
                raise refuse(int(sizes.argmin()), f"it lacks {name!r}, which most samples have")
            try:
                columns[name] = _column(members.kind_of(endings), starts, sizes)
            except (ValueError, OverflowError, MemoryError) as error:
                raise refuse(0, f"{name!r}: {error}") from None
        return columns


def _each(starts: np.ndarray, sizes: np.ndarray) -> list[np.ndarray]:
    data, bounds = runs_at(starts.copy(), sizes.copy()), bounds_of(sizes).tolist()
    return [data[start:stop] for start, stop in itertools.pairwise(bounds)]


def _column(kind: str, starts: np.ndarray, sizes: np.ndarray) -> Column:
    present, sizes = sizes != ABSENT, np.maximum(sizes, 0)
    if (parse := members.parser(kind)) is members.as_bytes and present.all():
        return Ragged(runs_at(starts.copy(), sizes), sizes[:, None])
    values = zip(_each(starts, sizes), present.tolist(), strict=True)
    if kind in members.INTEGERS:
        numbers = [int(data.tobytes()) if is_there else 0 for data, is_there in values]
        return column_of(Numbers(np.array(numbers, np.int32)).with_nulls(present))
    return [parse(data) if is_there else boxed(None) for data, is_there in values]
