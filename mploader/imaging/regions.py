"""Images of any sizes, with decoding, a crop, a resize and another crop still to be done to them.

Sources are only read, so they may be a cache's own memory. An encoded one is decoded when its turn
comes, into memory that the next one reuses.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike

from mploader.columns import columns
from mploader.columns.columns import Column, LazyColumn, LazyGather, Ragged, Selection, Table
from mploader.imaging import resampling
from mploader.imaging.resampling import KEPT, SCALED, WINDOW
from mploader.workers import system
from mploader.workers.transport import slots

PerImage = np.ndarray | int
# Writes the rows from ``first`` on, end to end, to a vector: (first, stop, vector).
Renderer = Callable[[int, int, np.ndarray], None]
Reader = Callable[[int, int, np.ndarray, int], None]  # the same, each at its place after an origin
_RUN_BYTES = 64 << 10


class Encoded(Protocol):
    """Image files of uint8 pixels, whose headers have been read."""

    depth: tuple[int, ...]

    def __len__(self) -> int: ...

    def sizes(self) -> np.ndarray:
        """The height and width of each."""

    def take(self, selection: Selection) -> Encoded: ...

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Encoded: ...

    def reader(self, windows: np.ndarray, needed: np.ndarray, offsets: np.ndarray) -> Reader:
        """Returns a function that decodes each of ``windows`` to its offset in a vector.

        Only the ``needed`` part of each window has to be right.
        """


class Regions(LazyColumn):
    """A lazy column of windows cut from images, each of which may also be resized.

    ``sources`` is a ``LazyGather``, a list of arrays, or ``Encoded`` files.

    ``cuts`` is the table that ``resampling`` describes, and ``method`` is None until a resize.
    ``depth`` is the shape after height and width. If the rows are clips, ``frames`` is the shape
    before them, and the frames of a row share its cuts.
    """

    def __init__(
        self,
        sources: Any,
        cuts: np.ndarray,
        depth: tuple[int, ...],
        dtype: np.dtype,
        method: str | None = None,
        frames: tuple[int, ...] = (),
    ) -> None:
        self.sources, self.cuts, self.depth, self.dtype = sources, cuts, depth, dtype
        self.method, self.frames, sizes = method, frames, self.sizes
        if len(sizes) == 1 or (len(sizes) and (sizes == sizes[0]).all()):
            self.row_shape = (*frames, *sizes[0].tolist(), *depth)

    @classmethod
    def of(cls, column: Column) -> Regions | None:
        """Wraps a column of single images with one dtype and depth, or else returns None."""
        if isinstance(column, Regions):
            return column
        if (shape := columns.row_shape(column)) is None:
            rows = columns.rows(column)
            if any(getattr(row, "ndim", 0) not in (2, 3) for row in rows):
                return None
            if len({(row.dtype, row.shape[2:]) for row in rows}) > 1:
                return None
            first, cuts = rows[0], _uncut(len(rows), [row.shape[:2] for row in rows])
            return cls(rows, cuts, first.shape[2:], first.dtype)
        if len(shape) not in (2, 3):
            return None
        if not isinstance(column, LazyGather):
            array: Any = columns.materialize(column)
            column = LazyGather(Table([array]), np.arange(len(array)))
        return cls(column, _uncut(len(column), shape[:2]), shape[2:], column.dtype)

    @classmethod
    def whole(cls, files: Encoded, frames: tuple[int, ...] = ()) -> Regions:
        cuts = _uncut(len(files), files.sizes())
        return cls(files, cuts, files.depth, np.dtype(np.uint8), None, frames)

    def __len__(self) -> int:
        return len(self.cuts)

    @property
    def sizes(self) -> np.ndarray:
        """The height and width of each result."""
        return self.cuts[:, 8:]

    def _with(self, cuts: np.ndarray, method: str | None) -> Regions:
        return Regions(self.sources, cuts, self.depth, self.dtype, method, self.frames)

    def each_frame(self) -> Regions:
        """Returns a column with a row for each frame of each clip, or this one if it has none."""
        if not self.frames:
            return self
        rows = np.arange(len(self)).repeat(math.prod(self.frames))
        listed = isinstance(self.sources, list)
        sources = [f for clip in self.sources for f in clip] if listed else self.sources.take(rows)
        frames = Regions(sources, self.cuts[rows], self.depth, self.dtype, self.method)
        frames.row_shape = self.row_shape and self.row_shape[len(self.frames) :]
        return frames

    def take(self, selection: Selection) -> Regions:
        listed = isinstance(self.sources, list)
        sources = columns.take(self.sources, selection) if listed else self.sources.take(selection)
        cuts = self.cuts[selection]
        taken = Regions(sources, cuts, self.depth, self.dtype, self.method, self.frames)
        taken.row_shape = taken.row_shape or self.row_shape
        return taken

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Column | None:
        kinds = {(p.depth, p.dtype, p.method, p.frames, type(p.sources)) for p in parts}
        first, sources = parts[0], [part.sources for part in parts]
        if len(kinds) > 1 or isinstance(first.sources, LazyGather):
            return None
        listed = isinstance(first.sources, list)
        joined = [row for each in sources for row in each] if listed else sources[0].join(sources)
        cuts = np.concatenate([part.cuts for part in parts])
        return cls(joined, cuts, first.depth, first.dtype, first.method, first.frames)

    def crop(self, top: PerImage, left: PerImage, height: PerImage, width: PerImage) -> Regions:
        """Keeps a window of each image. The window must lie inside the image."""
        cuts = self.cuts.copy()
        window = cuts[:, KEPT if self.method else WINDOW]
        window[:, 0] += top
        window[:, 1] += left
        window[:, 2], window[:, 3] = height, width
        if not self.method:
            cuts[:, SCALED] = cuts[:, 8:] = window[:, 2:]
        return self._with(cuts, self.method)

    def resize(self, height: PerImage, width: PerImage, method: str) -> Regions:
        regions: Any = self
        if self.method and self.frames:
            uncut = _uncut(len(self), self.sizes)
            regions = Regions(self.rows(), uncut, self.depth, self.dtype, None, self.frames)
        elif self.method:
            regions = Regions.of(columns.materialize(self))
        if not regions.sizes.all():
            raise ValueError("an image without pixels cannot be resized")
        cuts = regions.cuts.copy()
        cuts[:, 4] = cuts[:, 8] = height
        cuts[:, 5] = cuts[:, 9] = width
        return regions._with(cuts, method)

    def materialize(self) -> Column:
        if not len(self):
            return np.empty((0, *self.row_shape), self.dtype) if self.row_shape else []
        images = self.each_frame()
        out = slots.empty((int(images._bounds[-1]),), self.dtype)
        images.renderer()(0, len(images), out)
        if self.row_shape:
            return out.reshape(len(self), *self.row_shape)
        return Ragged(out, self.shapes())

    def shapes(self) -> np.ndarray:
        """The shape of each result."""
        shapes = np.tile([*self.frames, 0, 0, *self.depth], (len(self), 1))
        shapes[:, len(self.frames) :][:, :2] = self.sizes
        return shapes

    @functools.cached_property
    def _bounds(self) -> np.ndarray:
        return columns.bounds_of(self.sizes.prod(axis=1) * math.prod(self.depth))

    def renderer(self) -> Renderer:
        """Returns a function that computes a range of the rows into a vector."""
        if not isinstance(self.sources, list | LazyGather):
            return self._decoder()
        if self.method and resampling.kernel_suits(self.dtype, self.depth, self.method):
            resample = resampling.by_kernel(self._table(), math.prod(self.depth), self.method)
            return lambda first, stop, out: resample(first, stop, out.ctypes.data)
        bounds, cuts = self._bounds.tolist(), self.cuts.tolist()
        sources = self.sources if isinstance(self.sources, list) else self.sources.views()

        def render(first: int, stop: int, out: np.ndarray) -> None:
            for index in range(first, stop):
                cut, start = cuts[index], bounds[index] - bounds[first]
                target = out[start : bounds[index + 1] - bounds[first]]
                target = target.reshape(cut[8], cut[9], *self.depth)
                resampling.by_library(sources[index], cut, self.method, target)

        return render

    def _decoder(self) -> Renderer:
        windows, needed, channels = (
            self.cuts[:, WINDOW],
            resampling.needed(self.cuts),
            math.prod(self.depth),
        )
        bounds = self._bounds.tolist()
        if not self.method:
            read = self.sources.reader(windows, needed, self._bounds[:-1])
            return lambda first, stop, out: read(first, stop, out, -bounds[first])

        # Small windows are decoded a run at a time, so that they share the cost of each call.
        sizes = windows[:, 2] * windows[:, 3] * channels
        starts = sizes.cumsum() - sizes
        runs = starts // _RUN_BYTES
        offsets = starts - starts[runs.searchsorted(runs)]
        scratch = slots.empty((int((offsets + sizes).max()),), np.uint8)
        table = np.zeros((len(self), 14), np.int64)
        table[:, 0], table[:, 1] = offsets + system.address(scratch), windows[:, 3] * channels
        table[:, 2:4], table[:, 6:] = (channels, 1), self.cuts[:, 2:]
        read, ends = (
            self.sources.reader(windows, needed, offsets),
            runs.searchsorted(runs, "right").tolist(),
        )
        resample = resampling.by_kernel(table, channels, self.method)

        def decode_and_resize(first: int, stop: int, out: np.ndarray) -> None:
            origin = system.address(out) - bounds[first]
            while first < stop:
                read(first, end := min(ends[first], stop), scratch, 0)
                resample(first, end, origin + bounds[first])
                first = end

        return decode_and_resize

    def _table(self) -> np.ndarray:
        """Returns the kernel's table: each source's address and strides, and then its cuts."""
        table = np.zeros((len(self), 14), np.int64)
        table[:, 4:], sources = self.cuts, self.sources
        layout = table[:, : 3 + len(self.depth)]
        if isinstance(sources, LazyGather) and sources.table.alike:
            layout[:] = sources.table.parts[0].strides
            layout[:, 0] = sources.table.addresses(sources.indices)
        else:
            arrays = sources if isinstance(sources, list) else sources.views()
            layout[:] = [(array.ctypes.data, *array.strides) for array in arrays]
        return table


def _uncut(count: int, sizes: ArrayLike) -> np.ndarray:
    cuts = np.zeros((count, 10), np.int64)
    cuts[:, 2:4] = cuts[:, SCALED] = cuts[:, 8:] = sizes
    return cuts
