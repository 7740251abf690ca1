"""Tables and lines of text, as formats that are read in blocks."""

from __future__ import annotations

import codecs
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Self

import numpy as np

from mploader.columns.columns import Column, bounds_of
from mploader.columns.nested import column_of
from mploader.columns.runs import runs_at
from mploader.columns.strings import Strings, spans_of
from mploader.formats import containers, rowwise
from mploader.formats.arrow import arrow
from mploader.sources.streaming import blocks
from mploader.sources.streaming.blocks import Block, BlockFormat, Parser, Records, Unpacking
from mploader.sources.tables.base import groups_of
from mploader.sources.tables.columnar import GroupedSource
from mploader.sources.tables.textfiles import MAX_RECORD_BYTES, Scan, refuse_other_containers
from mploader.storage.file import File
from mploader.storage.object_store import RANGES_AT_ONCE, concurrently
from mploader.storage.ranges import read_once
from mploader.transforms.base import in_groups

if TYPE_CHECKING:
    from pyarrow import RecordBatch

_FREE_FAILURES = 200
_HEAD_BYTES = 4096
_OVERRUN_BYTES = 32 << 10  # fetched past a block, for the end of its last line
_LINE_FEED = ord("\n")


class BatchBlocks(BlockFormat):
    """Blocks of record batches, which are unpacked into ``rowwise`` records.

    A row that is wrong has the reason in its place, and its span reversed.
    """

    def __init__(self, table: GroupedSource) -> None:
        self.table, self.files, self.columns = table, table.files, table.columns
        self._formats: dict[str, rowwise.RowFormat] = {}

    @abstractmethod
    def batches(self, number: int, block: Block) -> Iterator[RecordBatch]:
        """A block's rows, in pieces that are not empty."""

    def narrowed(self, names: Sequence[str]) -> Self:
        twin = super().narrowed(names)
        twin.table, twin._formats = self.table.narrowed(names), {}
        return twin

    def unpacking(self, number: int) -> str:
        return f"rows-{rowwise.FORMAT_VERSION} {self.table.fields(number)}"

    def _row_format(self, number: int) -> rowwise.RowFormat:
        if (first := self.table.first_alike[number]) not in self._formats:
            pa, schema = arrow(), self.table.schema(number)
            empty = pa.RecordBatch.from_arrays([pa.nulls(0, f.type) for f in schema], schema.names)
            model = [field.tree(empty) for field in self.table.fields(number)]
            self._formats[first] = rowwise.RowFormat(model)
        return self._formats[first]

    def unpack(self, number: int, block: Block) -> Unpacking:
        form, fields = self._row_format(number), self.table.fields(number)
        parts: list[bytes | np.ndarray] = []
        spans, size, failures = [np.zeros((0, 2), np.int64)], 0, 0

        def add(data: bytes | np.ndarray, own: np.ndarray) -> None:
            nonlocal size
            parts.append(data)
            spans.append(own + size)
            blocks.check_size(self.files[number], size := size + len(data))

        def refuse(error: ValueError, count: int) -> None:
            add(reason := str(error).encode(), np.tile([len(reason), 0], (count, 1)))

        def pack(piece: RecordBatch) -> None:
            nonlocal failures
            try:
                packed = form.pack([field.tree(piece) for field in fields])
            except ValueError as error:
                if piece.num_rows == 1:
                    refuse(error, 1)
                    return
                # When many are wrong, finding each would take too long.
                if (failures := failures + 1) > _FREE_FAILURES + sum(map(len, spans)) // 100:
                    refuse(ValueError(f"it is among many that are wrong: {error}"), len(piece))
                    return
                pack(piece.slice(0, middle := piece.num_rows // 2))
                pack(piece.slice(middle))
            else:
                add(*packed)

        pieces = self.batches(number, block)
        while True:
            try:
                piece = next(pieces, None)
            except ValueError as error:
                if (left := block.rows - sum(map(len, spans))) <= 0:
                    raise
                refuse(error, left)
                break
            if piece is None:
                break
            pack(piece)
        return parts, np.concatenate(spans)

    def parser(self) -> Parser:
        formats: list[rowwise.RowFormat] = []
        format_of = np.full(len(self.files), -1)

        def parse(records: Records) -> Mapping[str, Column]:
            spans, numbers = records.spans(), format_of[records.files]
            for stop, start in spans[spans[:, 0] > spans[:, 1]][:1].tolist():
                raise ValueError(blocks.bytes_at(start, stop - start).decode())
            for number in np.unique(records.files[numbers < 0]).tolist():
                if (form := self._row_format(number)) not in formats:
                    formats.append(form)
                format_of[number] = formats.index(form)
                numbers = format_of[records.files]

            def unpack(chosen: np.ndarray) -> list[Column]:
                return [*map(column_of, formats[numbers[chosen[0]]].unpack(spans[chosen]))]

            values = in_groups([chosen for _, chosen in groups_of(numbers)], unpack)
            return dict(zip(self.columns, values, strict=True))

        return parse


class LineBlocks(BlockFormat):
    """Lines of UTF-8. A plain file is cut anywhere, and a line is in the block where it starts."""

    name, spaces_are_blank = "lines-1", False
    columns: tuple[str, ...] = ("text",)

    def __init__(self, files: Sequence[File]) -> None:
        self.files = files

    def pieces(self, number: int) -> list[Block]:
        file, step = self.files[number], blocks.BLOCK_BYTES
        name = str(file.path).lower()
        if file.size <= step or containers.plain_name(name) != name:
            return super().pieces(number)
        (head,) = file.read_ranges([(0, min(file.size, _HEAD_BYTES))])
        if containers.compression(head) or _line_ending(head.rstrip(b"\r")) != _LINE_FEED:
            return super().pieces(number)
        stops = [*range(step, file.size, step), file.size]
        return [Block(a, b, b - a) for a, b in zip([0, *stops], stops, strict=False)]

    def count(self, number: int) -> list[Block]:
        def counted(block: Block) -> Block:
            return block._replace(rows=len(self.unpack(number, block)[1]))

        return concurrently(counted, self.pieces(number), RANGES_AT_ONCE)

    def unpack(self, number: int, block: Block) -> Unpacking:
        file = self.files[number]
        is_whole = block.size == file.size
        data = blocks.whole_content(file) if is_whole else _lines_in(file, block)
        if not block.start:
            refuse_other_containers(file, data[:16])
            data = data.removeprefix(codecs.BOM_UTF8)
        ending = _line_ending(data) if is_whole else _LINE_FEED
        # A tolerant scan gives an empty span to a line that is not UTF-8.
        spans = Scan("scan_lines", (ending, self.spaces_are_blank), 0, True).spans(data, ending)
        return [data, b"\n"], spans

    def parser(self) -> Parser:
        return self._parse

    def _parse(self, records: Records) -> Mapping[str, Column]:
        return {"text": lines_of(records)}


def lines_of(records: Records) -> Strings:
    """The lines in new memory, with a line feed after each."""
    starts, stops = records.spans().T
    if (starts == stops).any():
        raise ValueError(
            'it is not UTF-8 text. Give the file\'s encoding, as in encoding="cp1252" or '
            'encoding="utf-16".'
        )
    data = runs_at(starts.copy(), sizes := stops - starts + 1)
    spans = spans_of(bounds_of(sizes))
    spans[:, 1] -= 1
    data[spans[:, 1]] = _LINE_FEED
    return Strings(data, spans)


def _line_ending(data: bytes) -> int:
    """A lone carriage return ends lines only where there are no line feeds."""
    return ord("\r") if b"\n" not in data and b"\r" in data else _LINE_FEED


def _lines_in(file: File, block: Block) -> bytes:
    """The lines that start inside a block of a plain file."""
    first, stop = max(block.start - 1, 0), min(block.stop + _OVERRUN_BYTES, file.size)
    (data,) = read_once(file, [(first, stop)])
    last = block.stop - 1 - first  # a line feed here or later ends the last line
    start = data.find(b"\n", 0, last) + 1 if block.start else 0
    if block.start and not start:
        return b""
    while (end := data.find(b"\n", last)) < 0 and stop < file.size:
        if len(data) - last > MAX_RECORD_BYTES:
            raise ValueError(
                f"{file.path} has a line of more than {MAX_RECORD_BYTES >> 20} MiB at byte "
                f"{block.stop:,}, which is the limit. A line end may be missing."
            )
        stop = min(stop + 3 * (stop - block.stop), file.size)
        data += read_once(file, [(first + len(data), stop)])[0]
    return data[start : end if end >= 0 else None]
