"""Images of any sizes, with decoding, a crop, a resize and another crop still to be done to them.

Sources are only read, so they may be a cache's own memory. An encoded one is decoded when its turn
comes, into memory that the next one reuses.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mploader.blocks import columns, resampling
from mploader.blocks.block import blame
from mploader.blocks.columns import Column, Picked, Ragged, Selection, Table, Virtual
from mploader.blocks.resampling import KEPT, SCALED, WINDOW
from mploader.workers import slots, system

PerImage = np.ndarray | int
# Writes the rows from ``first`` on, end to end, to a vector: (first, stop, vector).
Renderer = Callable[[int, int, np.ndarray], None]


class Regions(Virtual):
    """``sources`` is a ``Picked``, or a list of arrays or of ``formats.pictures.Picture``.

    ``cuts`` is the table that ``resampling`` describes, and ``method`` is None until a resize.
    ``depth`` is the shape after height and width. ``origins`` name encoded sources in errors.
    """

    def __init__(
        self,
        sources: Any,
        cuts: np.ndarray,
        depth: tuple[int, ...],
        dtype: np.dtype[Any],
        method: str | None = None,
        origins: np.ndarray | None = None,
    ) -> None:
        self.sources, self.cuts, self.depth, self.dtype = sources, cuts, depth, dtype
        self.method, self.origins = method, origins
        sizes = self.sizes
        if len(sizes) and (sizes == sizes[0]).all():
            self.row_shape = (*sizes[0].tolist(), *depth)

    @classmethod
    def of(cls, column: Column, origins: np.ndarray | None = None) -> Regions | None:
        """None unless the rows are single images, of one dtype and depth."""
        if isinstance(column, Regions):
            return column
        sources: Any = column
        if (shape := columns.row_shape(column)) is None:
            sources = column if origins is not None else columns.rows(column)
            shapes = [getattr(source, "shape", ()) for source in sources]
            shape = shapes[0]
            if any(len(other) != len(shape) or other[2:] != shape[2:] for other in shapes):
                return None
        if len(shape) not in (2, 3):
            return None
        if columns.row_shape(column) is None:
            dtype, sizes = sources[0].dtype, [other[:2] for other in shapes]
            if any(source.dtype != dtype for source in sources):
                return None
        else:
            if not isinstance(column, Picked):
                array: Any = columns.settle(column)
                sources = Picked(Table([array]), np.arange(len(array)))
            dtype, sizes = sources.dtype, [shape[:2]]
        cuts = np.zeros((len(column), 10), np.int64)
        cuts[:, 2:4] = sizes
        cuts[:, SCALED] = cuts[:, 8:] = cuts[:, 2:4]
        return cls(sources, cuts, shape[2:], dtype, None, origins)

    def __len__(self) -> int:
        return len(self.cuts)

    @property
    def sizes(self) -> np.ndarray:
        """The height and width of each result."""
        return self.cuts[:, 8:]

    def _with(self, cuts: np.ndarray, method: str | None) -> Regions:
        return Regions(self.sources, cuts, self.depth, self.dtype, method, self.origins)

    def take(self, selection: Selection) -> Regions:
        sources, cuts = columns.take(self.sources, selection), self.cuts[selection]
        origins = None if self.origins is None else self.origins[selection]
        taken = Regions(sources, cuts, self.depth, self.dtype, self.method, origins)
        taken.row_shape = taken.row_shape or self.row_shape
        return taken

    @classmethod
    def join(cls, parts: Sequence[Any]) -> Column | None:
        kinds = {(p.depth, p.dtype, p.method, p.origins is None, type(p.sources)) for p in parts}
        first = parts[0]
        if len(kinds) > 1 or not isinstance(first.sources, list):
            return None
        sources = [source for part in parts for source in part.sources]
        cuts = np.concatenate([part.cuts for part in parts])
        origins = None if first.origins is None else np.concatenate([p.origins for p in parts])
        return cls(sources, cuts, first.depth, first.dtype, first.method, origins)

    def crop(self, top: PerImage, left: PerImage, height: PerImage, width: PerImage) -> Regions:
        """The window must lie inside the image."""
        cuts = self.cuts.copy()
        window = cuts[:, KEPT if self.method else WINDOW]
        window[:, 0] += top
        window[:, 1] += left
        window[:, 2], window[:, 3] = height, width
        if not self.method:
            cuts[:, SCALED] = cuts[:, 8:] = window[:, 2:]
        return self._with(cuts, self.method)

    def resize(self, height: PerImage, width: PerImage, method: str) -> Regions:
        regions: Any = Regions.of(self.settle()) if self.method else self
        if not regions.sizes.all():
            raise ValueError("an image without pixels cannot be resized")
        cuts = regions.cuts.copy()
        cuts[:, 4] = cuts[:, 8] = height
        cuts[:, 5] = cuts[:, 9] = width
        return regions._with(cuts, method)

    def settle(self) -> Column:
        if not len(self):
            return np.empty((0, *self.row_shape), self.dtype) if self.row_shape else []
        out = slots.empty((int(self._bounds()[-1]),), self.dtype)
        self.renderer()(0, len(self), out)
        if self.row_shape:
            return out.reshape(len(self), *self.row_shape)
        return Ragged(
            out, np.column_stack([self.sizes, *[np.full(len(self), d) for d in self.depth]])
        )

    def _bounds(self) -> np.ndarray:
        return columns.bounds_of(self.sizes.prod(axis=1) * math.prod(self.depth))

    def renderer(self) -> Renderer:
        """What is common to all the rows is worked out once, here."""
        scratch, resample = self._scratch(), None
        if self.method and resampling.kernel_suits(self.dtype, self.depth, self.method):
            resample = resampling.by_kernel(
                self._table(scratch), math.prod(self.depth), self.method
            )
            if scratch is None:
                return lambda first, stop, out: resample(first, stop, out.ctypes.data)
        bounds, cuts = self._bounds().tolist(), self.cuts.tolist()
        sources = self.sources if isinstance(self.sources, list) else self.sources.views()
        needed = [] if scratch is None else list(map(tuple, resampling.needed(self.cuts).tolist()))

        def render(first: int, stop: int, out: np.ndarray) -> None:
            for index in range(first, stop):
                cut, start = cuts[index], bounds[index] - bounds[first]
                target = out[start : bounds[index + 1] - bounds[first]]
                target = target.reshape(cut[8], cut[9], *self.depth)
                if scratch is None:
                    resampling.by_library(sources[index], cut, self.method, target)
                else:
                    self._decode(index, target, cut, needed[index])

        if resample is None:
            return render
        # Made beforehand: between two images, Python runs with cold caches.
        windows = [np.ndarray((*cut[2:4], *self.depth), np.uint8, scratch) for cut in cuts]

        def decode_and_resize(first: int, stop: int, out: np.ndarray) -> None:
            origin = system.address(out) - bounds[first]
            for index in range(first, stop):
                self._decode(index, windows[index], cuts[index], needed[index])
                resample(index, index + 1, origin + bounds[index])

        return decode_and_resize

    def _table(self, scratch: np.ndarray | None) -> np.ndarray:
        """The cuts, after where each source lies in memory."""
        table = np.zeros((len(self), 14), np.int64)
        table[:, 4:], sources = self.cuts, self.sources
        layout = table[:, : 3 + len(self.depth)]
        if scratch is not None:
            channels = math.prod(self.depth)
            table[:, :4] = scratch.ctypes.data, 0, channels, 1
            table[:, 1], table[:, 4:6] = self.cuts[:, 3] * channels, 0  # it holds only the window
        elif isinstance(sources, Picked) and sources.table.alike:
            layout[:] = sources.table.parts[0].strides
            layout[:, 0] = sources.table.addresses(sources.indices)
        else:
            arrays = sources if isinstance(sources, list) else sources.views()
            layout[:] = [(array.ctypes.data, *array.strides) for array in arrays]
        return table

    def _scratch(self) -> np.ndarray | None:
        """If the sources are encoded, room for the largest window that is to be resized."""
        if self.origins is None:
            return None
        area = int((self.cuts[:, 2] * self.cuts[:, 3]).max()) if self.method else 0
        return slots.empty((area * math.prod(self.depth),), np.uint8)

    def _decode(self, index: int, out: np.ndarray, cut: list[int], needed: Any) -> None:
        try:
            self.sources[index].read(out, cut[0], cut[1], needed)
        except Exception as error:
            blame(error, "Decode", None if self.origins is None else self.origins[index])
            raise
