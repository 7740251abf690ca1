"""A column of text, packed as UTF-8, which becomes NumPy arrays only when a user asks for rows."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mploader.columns import columns
from mploader.columns.columns import Column, LazyColumn, Selection, bounds_of
from mploader.columns.plain import NOT_AN_ARRAY
from mploader.columns.runs import copy_runs, joined_runs
from mploader.workers.transport import slots

_Size = int | np.ndarray
# Dtype U pads every string to the longest. An array gets StringDType instead when that padding
# would pass both of these.
_HARMLESS_CHARACTERS = 1 << 20
_MOST_PADDING = 8
_WORTH_A_KERNEL = 64  # strings
_WORTH_SPLITTING, _SHORT_STRING_BYTES = 512, 48  # beyond these, slicing each is as quick
_WIDENED_AT_ONCE = 1 << 17  # characters, which are then still in cache when they are used
_SHORT_ROW_BYTES = 16 << 10  # a longer array travels as cheaply as it is


def _is_wasteful(count: _Size, longest: _Size, total: _Size) -> bool | np.ndarray:
    return (count * longest > _HARMLESS_CHARACTERS) & (count * longest > _MOST_PADDING * total)


def text_array(texts: Sequence[str]) -> np.ndarray:
    """A vector of dtype U, or of StringDType if U would be mostly padding or drop a final null."""
    lengths = list(map(len, texts))
    wasteful = _is_wasteful(len(texts), max(lengths, default=0), sum(lengths))
    if wasteful or any(text[-1:] == "\0" for text in texts):
        return np.array(texts, np.dtypes.StringDType())
    return np.array(texts, str)


def bytes_array(items: Sequence[bytes]) -> np.ndarray:
    """A vector of dtype S. If that would drop a final null: of V, or of objects if sizes differ."""
    if not any(item[-1:] == b"\0" for item in items):
        return np.array(items, "S")
    return np.array(items, f"V{len(items[0])}" if columns.are_alike(len, items) else object)


def are_all_str(values: Sequence[object]) -> bool:
    return not len(values) or (type(values[0]) is str and columns.are_alike(type, values))


def spans_of(bounds: np.ndarray) -> np.ndarray:
    """Pair each bound with the next."""
    spans = slots.empty((len(bounds) - 1, 2), np.int64)
    spans[:, 0], spans[:, 1] = bounds[:-1], bounds[1:]
    return spans


def frozen(data: np.ndarray) -> np.ndarray:
    """A read-only view, so that a kernel is compiled once for all bytes that it reads."""
    view = data.view()
    view.flags.writeable = False
    return view


class Strings(LazyColumn):
    """Rows that are each a string, or an array of strings.

    String ``i`` is the valid UTF-8 in ``data[spans[i, 0] : spans[i, 1]]``. Spans (int64) may skip
    bytes, overlap and come in any order, so tokens need no copy of their text. ``shapes`` is
    (rows, rank), with rank 0 by default. Nothing ever writes to ``data``.
    """

    dtype = np.dtype(str)

    def __init__(
        self, data: np.ndarray, spans: np.ndarray, shapes: np.ndarray | None = None
    ) -> None:
        self.data, self.spans = data, spans
        self.shapes = np.empty((len(spans), 0), np.int64) if shapes is None else shapes

    @classmethod
    def packed(
        cls, data: np.ndarray, bounds: np.ndarray, shapes: np.ndarray | None = None
    ) -> Strings:
        """Makes a column of strings that lie end to end in ``data``, between ``bounds``."""
        return cls(data, spans_of(bounds), shapes)

    @classmethod
    def of(cls, texts: Sequence[str], shapes: np.ndarray | None = None) -> Strings:
        joined = "".join(texts)
        if joined.isascii():
            data, lengths = joined.encode(), map(len, texts)
        else:
            encoded = [text.encode(errors="surrogatepass") for text in texts]
            data, lengths = b"".join(encoded), map(len, encoded)
        bounds = bounds_of(np.fromiter(lengths, np.int64, len(texts)))
        return cls.packed(np.frombuffer(data, np.uint8), bounds, shapes)

    def __len__(self) -> int:
        return len(self.shapes)

    @property
    def rank(self) -> int:
        return int(self.shapes.shape[1])

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + self.spans.nbytes + self.shapes.nbytes

    def lengths(self) -> np.ndarray:
        """The bytes in each string."""
        return self.spans[:, 1] - self.spans[:, 0]

    def bounds(self) -> np.ndarray:
        """Row ``i`` holds the strings ``bounds[i]`` to ``bounds[i + 1]``."""
        if not self.rank:
            return np.arange(len(self) + 1)
        return bounds_of(self.shapes[:, 0] if self.rank == 1 else self.shapes.prod(axis=1))

    def pick(self, chosen: Selection, shapes: np.ndarray | None = None) -> Strings:
        """Strings by their number, whatever rows they are in, arranged in rows of ``shapes``."""
        spans = self.spans[chosen] if isinstance(chosen, slice) else self.spans.take(chosen, 0)
        return Strings(self.data, spans, shapes)

    def take(self, selection: Selection) -> Strings:
        if not self.rank:
            return self.pick(selection)
        bounds, shapes = self.bounds(), self.shapes[selection]
        if isinstance(selection, slice):
            start, stop, _ = selection.indices(len(self))
            return self.pick(slice(bounds[start], bounds[stop]), shapes)
        return self.pick(columns.spans(bounds[selection], np.diff(bounds)[selection]), shapes)

    def compact(self) -> Strings:
        """Returns a copy whose ``data`` holds these strings end to end, and nothing else."""
        lengths = self.lengths()
        data = joined_runs(self.data, self.spans[:, 0], lengths)
        return Strings.packed(data, bounds_of(lengths), self.shapes)

    def is_compact(self) -> bool:
        """Whether ``data`` holds these strings end to end, and nothing else."""
        starts, stops = self.spans.T
        ends = (starts[0], stops[-1]) if len(starts) else (0, 0)
        return ends == (0, len(self.data)) and bool((starts[1:] == stops[:-1]).all())

    def materialize(self) -> Strings:
        used = int(self.lengths().sum()) + 2 * len(self.spans)  # line ends and spaces may stay
        return self if len(self.data) <= 1.5 * used + 256 else self.compact()

    def tolist(self) -> list[str]:
        """Every string of every row."""
        if len(self.spans) >= _WORTH_SPLITTING and (texts := self._split()) is not None:
            return texts
        materialized = self.materialize()
        raw, pairs = materialized.data.tobytes(), zip(*materialized.spans.T.tolist(), strict=True)
        if raw.isascii():
            text = raw.decode()
            return [text[start:stop] for start, stop in pairs]
        return [raw[start:stop].decode(errors="surrogatepass") for start, stop in pairs]

    def _split(self) -> list[str] | None:
        """Decodes all at once, with nulls between them. Returns None if that does not suit."""
        bounds = bounds_of((lengths := self.lengths()) + 1)
        if bounds[-1] > _SHORT_STRING_BYTES * len(lengths):
            return None
        joined = np.zeros(bounds[-1] - 1, np.uint8)
        copy_runs(self.data, self.spans[:, 0], joined, bounds[:-1], lengths)
        texts = str(joined.data, "utf-8", "surrogatepass").split("\0")
        return texts if len(texts) == len(lengths) else None

    def rows(self) -> list[np.ndarray]:
        if not self.rank:
            return columns.rows(self.tolist())
        if len(self.spans) >= _WORTH_A_KERNEL:
            return list(self._widened())
        texts, runs = self.tolist(), itertools.pairwise(self.bounds().tolist())
        shapes = self.shapes.tolist()
        return [text_array(texts[a:b]).reshape(s) for (a, b), s in zip(runs, shapes, strict=True)]

    def each(self) -> Iterator[np.ndarray]:
        many = self.rank and len(self.spans) >= _WORTH_A_KERNEL
        return self._widened() if many else iter(self.rows())

    def _widened(self) -> Iterator[np.ndarray]:
        """Yields each row as ``text_array`` would make it, without an object for each string."""
        from mploader.kernels.text import strings as kernels

        data, spans, bounds = frozen(self.data), frozen(self.spans), self.bounds()
        counts, measured = np.diff(bounds), np.empty((len(self), 3), np.int64)
        kernels.measure(data, spans, bounds, measured)
        longest, total, nulls = measured.T
        widths = np.maximum(longest, 1)
        widths[_is_wasteful(counts, longest, total) | (nulls > 0)] = 0
        places = bounds_of(widths * counts)
        cuts = np.flatnonzero(np.diff(places[:-1] // _WIDENED_AT_ONCE)) + 1
        shapes, offsets, sizes = self.shapes.tolist(), places.tolist(), widths.tolist()
        for first, stop in itertools.pairwise([0, *cuts.tolist(), len(self)]):
            out = slots.empty((offsets[stop] - offsets[first],), np.uint32)
            kernels.widen(data, spans, bounds[first : stop + 1], widths[first:stop], out)
            for row in range(first, stop):
                if sizes[row]:
                    offset = 4 * (offsets[row] - offsets[first])
                    yield np.ndarray(shapes[row], f"U{sizes[row]}", out, offset)
                else:
                    texts = self.pick(slice(*bounds[row : row + 2])).tolist()
                    yield text_array(texts).reshape(shapes[row])

    @classmethod
    def join(cls, parts: Sequence[Strings]) -> Column | None:
        if len({part.rank for part in parts}) > 1:
            return None
        parts = [part.materialize() for part in parts]
        shifts = list(itertools.accumulate((len(part.data) for part in parts), initial=0))
        data = np.concatenate([p.data for p in parts], out=slots.empty((shifts[-1],), np.uint8))
        spans = [part.spans + shift for part, shift in zip(parts, shifts, strict=False)]
        return cls(data, np.concatenate(spans), np.concatenate([part.shapes for part in parts]))

    def stack(self, bounds: np.ndarray) -> Column | None:
        sizes, firsts = np.diff(bounds), self.shapes[bounds[:-1]]
        if self.rank and not (np.repeat(firsts, sizes, axis=0) == self.shapes).all():
            return None
        return Strings(self.data, self.spans, np.column_stack([sizes, firsts]))

    def padded(self, widths: np.ndarray, filler: str | None) -> Strings:
        """Rows that are vectors, each cut or filled to its number in ``widths``."""
        if not isinstance(filler, str | None):
            raise TypeError(f"a column of text cannot be filled with {filler!r}")
        both: Any = Strings.join([self.pick(slice(None)), Strings.of([filler or ""])])
        kept, places = np.minimum(self.shapes[:, 0], widths), bounds_of(widths)
        chosen = np.full(places[-1], len(self.spans))
        chosen[columns.spans(places[:-1], kept)] = columns.spans(self.bounds()[:-1], kept)
        return both.pick(chosen, widths[:, None])


def as_strings(column: Column) -> Strings | None:
    """A column of text in any form, packed, or None if its rows differ in rank."""
    if isinstance(column, Strings):
        return column
    column = columns.materialize(column)
    if isinstance(column, np.ndarray):
        flat = columns.Ragged.of_array(column)
        return _packed_ascii(flat.values, flat.shapes) or Strings.of(
            _texts(flat.values), flat.shapes
        )
    if isinstance(column, list) and are_all_str(column):
        return Strings.of(column)
    arrays = [np.asarray(row) for row in columns.rows(column)]
    if len({array.ndim for array in arrays}) > 1:
        return None
    texts = [text for array in arrays for text in _texts(array)]
    return Strings.of(texts, np.array([array.shape for array in arrays], np.int64))


def _packed_ascii(texts: np.ndarray, shapes: np.ndarray) -> Strings | None:
    """A vector of dtype U with no Python object for each string, if all are ASCII."""
    if texts.dtype.kind != "U" or not texts.dtype.isnative or not texts.nbytes:
        return None
    if (characters := texts.view(np.uint32)).max() > 0x7F:
        return None
    starts = np.arange(0, len(characters), texts.itemsize // 4)
    spans = np.column_stack([starts, starts + np.strings.str_len(texts)])
    return Strings(characters.astype(np.uint8), spans, shapes)


def stacked_text(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Arrays of text with one shape as the rows of a new one, with the dtype of ``text_array``."""
    texts = [text for array in arrays for text in array.ravel().tolist()]
    return text_array(texts).reshape(len(arrays), *arrays[0].shape)


def packed_text(column: Column) -> Column:
    """A list of strings or of short arrays of them, packed if its rows would come back the same."""
    if not isinstance(column, list) or len(column) < _WORTH_A_KERNEL:
        return column
    if are_all_str(column):
        return Strings.of(column)
    texts, rank = [], getattr(column[0], "ndim", 0)
    for value in column:
        if type(value) is not np.ndarray or value.dtype.kind != "U" or value.ndim != rank:
            return column
        if value.nbytes > _SHORT_ROW_BYTES or not value.dtype.isnative:
            return column
        texts += (row := value.ravel().tolist())
        if 4 * max(map(len, ("?", *row))) != value.itemsize:
            return column
    return Strings.of(texts, np.array([value.shape for value in column], np.int64))


def _texts(array: np.ndarray) -> list[str]:
    if array.dtype.kind in "SV":
        return [value.decode() for value in array.ravel().tolist()]
    if array.dtype.kind == "O" and array.size:
        raise TypeError(f"expected text, but got {array.tolist()!r:.100}: {NOT_AN_ARRAY}")
    if array.dtype.kind not in "UT" and math.prod(array.shape):
        raise TypeError(f"expected text, but got {array.dtype.name}")
    return array.ravel().tolist()
