"""Reads shuffled rows of Parquet or Arrow files from a copy of each, which is stored row by row.

A copy holds ``rowwise`` records, and then the span of each.
"""

from __future__ import annotations

import contextlib
import os
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
import psutil

from mploader.columns.columns import Column
from mploader.columns.gathering import take_at
from mploader.columns.nested import column_of
from mploader.formats import rowwise
from mploader.formats.arrow import arrow
from mploader.formats.compressed import FREE_BYTES, MOST_GAIN
from mploader.plan.source import Reader
from mploader.sources.tables.base import groups_of
from mploader.sources.tables.columnar import GroupedSource, InOrder
from mploader.storage.derived import NoRoom, cached_copy
from mploader.storage.file import File
from mploader.transforms.base import in_groups
from mploader.workers import system

if TYPE_CHECKING:
    from pyarrow import RecordBatch

_FREE_FAILURES = 200
_MOST_THREADS = 8
_SPAN_BYTES = 16
_STEPS_BACK = 8  # in one request, beyond which its order is taken for a shuffle
# Short records are gathered from a mapping, since a system call for each would take most of the
# time. A page that is not in memory brings its neighbours too, so the copies must fit there.
_SHORT_RECORD_BYTES = 4096
_MAPPED_SHARE_OF_MEMORY = 0.25


def reader(source: GroupedSource, scattered: bool) -> Reader:
    """Reads in place while the rows come in order. ``scattered`` says that they will not."""
    in_order, unpacked, has_room = InOrder(source), _Unpacked(source), True

    def read(rows: np.ndarray) -> list[Column]:
        nonlocal scattered, has_room
        if not scattered:
            scattered = in_order.is_wasteful() or (np.diff(rows) < 0).sum() > _STEPS_BACK
        if scattered and has_room:
            try:
                return unpacked.read(rows)
            except NoRoom as error:
                has_room = False
                warnings.warn(f"{error} Shuffled rows will come slowly.", stacklevel=1)
        return in_order.read(rows)

    return lambda rows: dict(zip(source.columns, source.verified(read, rows), strict=True))


class _Unpacked:
    def __init__(self, source: GroupedSource) -> None:
        self.source, self._in_order = source, InOrder(source)
        self._copies: dict[int, tuple[File, np.ndarray]] = {}  # each with its records' spans
        self._formats: list[rowwise.RowFormat] = []
        self._format_of = np.full(len(source.files), -1)
        # For each file, the address of its copy, and the one that the span of row 0 would have.
        self._addresses, self._span_origins = np.zeros((2, len(source.files)), np.int64)
        self._bytes = self._rows = 0
        self._most_mapped = _MAPPED_SHARE_OF_MEMORY * psutil.virtual_memory().total

    def read(self, rows: np.ndarray) -> list[Column]:
        numbers = self.source.file_of(rows)
        touched = np.flatnonzero(np.bincount(numbers))
        # Workers start at different files, so that they unpack them side by side.
        for number in np.roll(touched[self._format_of[touched] < 0], os.getpid()).tolist():
            self._prepare(number)
        try:
            if len(self._formats) == 1:
                return self._unpack(rows, numbers)
            groups = [chosen for _, chosen in groups_of(self._format_of[numbers])]
            return in_groups(groups, lambda chosen: self._unpack(rows[chosen], numbers[chosen]))
        finally:
            for number in touched.tolist():
                self._copies[number][0].check()

    def _unpack(self, rows: np.ndarray, numbers: np.ndarray) -> list[Column]:
        if self._bytes <= min(self._most_mapped, _SHORT_RECORD_BYTES * self._rows):
            spans, origins = np.empty((len(rows), 2), np.int64), self._addresses[numbers]
            take_at(self._span_origins[numbers] + _SPAN_BYTES * rows, spans)
        else:
            records = self.source.fetch(rows, self._copies.__getitem__)
            spans, origins = records.spans, records.data.ctypes.data
        if (spans[:, 0] == spans[:, 1]).any():
            return self._in_order.read(rows)  # which says what is wrong
        form = self._formats[self._format_of[numbers[0]]]
        return [*map(column_of, form.unpack(spans + np.reshape(origins, (-1, 1))))]

    def _prepare(self, number: int) -> None:
        source, pa = self.source, arrow()
        fields, schema = source.fields(number), source.schema(number)
        nothing = pa.RecordBatch.from_arrays([pa.nulls(0, f.type) for f in schema], schema.names)
        form = rowwise.RowFormat([field.tree(nothing) for field in fields])
        kind = f"rows-{rowwise.FORMAT_VERSION} {fields}"
        copy = cached_copy(source.files[number], kind, lambda out: self._write(number, form, out))
        copy = copy._replace(recipe=None)  # or its mapping would keep this reader for ever
        data, count = copy.map(), int(source.counts[number])
        spans = data[copy.size - _SPAN_BYTES * count :].view(np.int64).reshape(-1, 2)
        self._copies[number], self._addresses[number] = (copy, spans), data.ctypes.data
        self._span_origins[number] = spans.ctypes.data - _SPAN_BYTES * source.bounds[number]
        self._bytes, self._rows = self._bytes + copy.size, self._rows + count
        if form not in self._formats:
            self._formats.append(form)
        self._format_of[number] = self._formats.index(form)

    def _write(self, number: int, form: rowwise.RowFormat, out: BinaryIO) -> None:
        """Write a file's copy, on threads that have ended before anything can fork."""
        source, lock, stopped = self.source, threading.Lock(), threading.Event()
        file, failures = source.files[number], 0
        index = np.zeros((source.counts[number], 2), np.int64)  # a row that is wrong stays empty

        def pack(first: int, piece: RecordBatch, rows: np.ndarray) -> None:
            nonlocal failures
            try:
                data, spans = form.pack(source.trees(number, first, piece, rows))
            except ValueError:
                if (failures := failures + 1) > _FREE_FAILURES + len(index) // 100:
                    stopped.set()  # so many are wrong that finding each would take too long
                for half in np.array_split(rows, 2) if len(rows) > 1 else ():
                    if not stopped.is_set():
                        pack(first, piece, half)
                return
            with lock:
                if out.tell() > FREE_BYTES + MOST_GAIN * file.size:
                    raise NoRoom(f"{file.path} unpacks to over {MOST_GAIN} times its size.")
                index[rows - source.bounds[number]] = spans + out.tell()
                out.write(data.data)

        def unpack(groups: np.ndarray) -> None:
            decode = source.decoder(number)
            for group in groups.tolist():
                with contextlib.suppress(ValueError):
                    for first, piece in source.pieces(decode, number, group):
                        if stopped.is_set():
                            return
                        pack(first, piece, np.arange(first, first + piece.num_rows))

        groups = np.arange(*source.first_groups[number : number + 2])
        threads = min(system.usable_cpus(), _MOST_THREADS, len(groups))
        with ThreadPoolExecutor(threads, "mploader") as pool:
            try:
                list(pool.map(unpack, np.array_split(groups, threads)))
            finally:
                stopped.set()
        out.write(bytes(-out.tell() % _SPAN_BYTES))
        out.write(index.data)
