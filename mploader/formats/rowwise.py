"""Columns stored row by row, so that one read fetches a whole row.

A record is a header, with each value of fixed size and the length of each other, then those others.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mploader.columns.columns import Column, Ragged, bounds_of
from mploader.columns.runs import copy_runs, joined_runs
from mploader.columns.strings import Strings, spans_of
from mploader.workers.transport import slots

FORMAT_VERSION = 1
Part = tuple[np.ndarray, np.ndarray]  # bytes end to end, and how many of them each row has


def _taken_apart(column: Any) -> tuple[list[np.ndarray], list[Part]]:
    if isinstance(column, np.ndarray):
        return [column], []
    if isinstance(column, Ragged):
        sizes = column.shapes.prod(axis=1) * column.dtype.itemsize
        return [column.shapes], [(column.values.view(np.uint8), sizes)]
    column = column.compact()
    lengths, bounds = column.lengths(), column.bounds()
    if not column.rank:
        return [], [(column.data, lengths)]
    each = lengths.view(np.uint8), np.diff(bounds) * lengths.itemsize
    return [column.shapes], [each, (column.data, np.diff(bounds_of(lengths)[bounds]))]


class RowFormat:
    """For columns of the same forms, dtypes and ranks as those of ``model``."""

    def __init__(self, model: Sequence[Column]) -> None:
        self._model: Sequence[Any] = model
        fixed, _ = self._split(model)
        self._header = np.dtype([(str(n), a.dtype, a.shape[1:]) for n, a in enumerate(fixed)])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RowFormat) and self._signature() == other._signature()

    def _signature(self) -> tuple[Any, ...]:
        return self._header, [(type(column), column.dtype) for column in self._model]

    @staticmethod
    def _split(columns: Sequence[Column]) -> tuple[list[np.ndarray], list[Part]]:
        fixed, varying = [], []
        for arrays, parts in map(_taken_apart, columns):
            fixed += [*arrays, *(sizes for _, sizes in parts)]
            varying += parts
        return fixed, varying

    def pack(self, columns: Sequence[Column]) -> tuple[np.ndarray, np.ndarray]:
        """The records end to end, and the span of each."""
        fixed, varying = self._split(columns)
        headers = np.empty(len(fixed[0]), self._header)
        for number, array in enumerate(fixed):
            headers[str(number)] = array
        parts = [(headers.view(np.uint8), np.full(len(headers), headers.itemsize)), *varying]
        bounds = bounds_of(np.sum([sizes for _, sizes in parts], axis=0))
        out, places = np.empty(bounds[-1], np.uint8), bounds[:-1].copy()
        for data, sizes in parts:
            copy_runs(data, bounds_of(sizes)[:-1], out, places, sizes)
            places += sizes
        return out, spans_of(bounds)

    def unpack(self, data: np.ndarray, starts: np.ndarray) -> list[Column]:
        """The columns of the records at ``starts``."""
        size = self._header.itemsize
        headers = joined_runs(data, starts, np.full(len(starts), size)).view(self._header)
        names, places = iter(self._header.names or ()), starts + size

        def fixed() -> np.ndarray:
            values = headers[next(names)]
            out = slots.empty(values.shape, values.dtype)
            out[...] = values
            return out

        def varying() -> Part:
            sizes = fixed()
            values = joined_runs(data, places, sizes)
            places[:] += sizes
            return values, sizes

        def column(model: Any) -> Column:
            if isinstance(model, np.ndarray):
                return fixed()
            if not model.shapes.shape[1]:
                text, lengths = varying()
                return Strings.packed(text, bounds_of(lengths))
            shapes, (values, _) = fixed(), varying()
            if isinstance(model, Ragged):
                return Ragged(values.view(model.dtype), shapes)
            return Strings.packed(varying()[0], bounds_of(values.view(np.int64)), shapes)

        return [column(model) for model in self._model]
