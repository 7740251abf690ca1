"""Margins of one colour round images of any sizes, which leave the images' own work undone.

A crop of the padded image is passed on to the image inside, so only that part is decoded and
resized.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Self

import numpy as np

from mploader.columns import columns
from mploader.columns.columns import Column, Selection
from mploader.imaging import resampling
from mploader.imaging.regions import Reader, Regions
from mploader.workers.transport import slots


def padded(images: Column, margins: np.ndarray, fill: Sequence[int]) -> Regions | None:
    """Returns a lazy column of the padded images, or None unless they are single and uint8.

    ``margins`` is (images, 4): left, top, right and bottom.
    """
    regions = Regions.of(images)
    if regions is None or not margins.any():
        return regions
    if regions.frames or not resampling.kernel_suits(regions.dtype, regions.depth, "linear"):
        return None
    colour = np.resize(fill, math.prod(regions.depth)).astype(np.uint8)
    return Regions.whole(Padded(regions, margins, np.tile(colour, (len(regions), 1))))


class Padded:
    """The sources of ``Regions``: ``images``, each with its ``margins`` in its own colour."""

    def __init__(self, images: Regions, margins: np.ndarray, colours: np.ndarray) -> None:
        self.images, self.margins, self.colours, self.depth = images, margins, colours, images.depth

    def __len__(self) -> int:
        return len(self.images)

    def sizes(self) -> np.ndarray:
        return self.images.sizes + self.margins[:, (1, 0)] + self.margins[:, (3, 2)]

    def take(self, selection: Selection) -> Padded:
        return Padded(self.images.take(selection), self.margins[selection], self.colours[selection])

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Padded:
        images = Regions.of(columns.concat([part.images for part in parts]))
        assert images is not None  # they have one dtype and depth
        margins = np.concatenate([part.margins for part in parts])
        return cls(images, margins, np.concatenate([part.colours for part in parts]))

    def reader(self, windows: np.ndarray, needed: np.ndarray, offsets: np.ndarray) -> Reader:
        corners, sizes, channels = self.margins[:, (1, 0)], self.images.sizes, self.colours.shape[1]
        starts = (needed[:, :2] - corners).clip(0, sizes)
        extents = (needed[:, 2:] - corners).clip(0, sizes) - starts
        # An image that lies outside its window is still read, so that damage is always found.
        parts = self.images.crop(*np.minimum(starts, sizes - 1).T, *np.maximum(extents, 1).T)
        render = parts.renderer()
        scratch = slots.empty((int(parts.sizes.prod(axis=1).max()) * channels,), np.uint8)
        places = np.hstack([starts + corners - windows[:, :2], extents, windows[:, 2:]]).tolist()

        def read(first: int, stop: int, out: np.ndarray, origin: int) -> None:
            for row in range(first, stop):
                top, left, height, width, full_height, full_width = places[row]
                target = out[origin + int(offsets[row]) :][: full_height * full_width * channels]
                if (height, width) == (full_height, full_width):
                    render(row, row + 1, target)
                    continue
                render(row, row + 1, scratch)
                lines, colour = target.reshape(full_height, -1), self.colours[row]
                lines[:] = np.tile(colour, full_width) if (colour != colour[0]).any() else colour[0]
                if height and width:
                    part = scratch[: height * width * channels].reshape(height, -1)
                    lines[top : top + height, left * channels : (left + width) * channels] = part

        return read
