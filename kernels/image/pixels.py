"""One pass that gathers images, crops, pads and flips them, does arithmetic, and changes layout.

The pass is generated for each ``PixelProgram``: its loops by ``pixel_loops``, and its inner step by
``pixel_vectors``. Neither is imported if the machine code is on disk.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mploader.kernels.compiler import native

FILL = -1  # in a table of coordinates: not a pixel of the source
LINE_BYTES = 64
ARITHMETIC = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv"}
ARGUMENT_COUNT = 12


class PixelProgram(NamedTuple):
    """What is fixed in the generated code."""

    source: str  # dtype
    channels: int
    planar_source: bool
    steps: tuple[str, ...]  # a dtype to cast to, or arithmetic in float32 with an operand a channel
    planar_target: bool
    # Write whole cache lines past the cache. Rows must be unpadded and a multiple of ``lanes``.
    streaming: bool = False
    whole: bool = False  # an image is one run of ``height * width`` pixels, so no table is read

    @property
    def lanes(self) -> int:
        """Pixels handled at a time."""
        size = np.dtype(self.target).itemsize
        return LINE_BYTES // size if self.streaming else 16 if size == 1 else 8

    @property
    def target(self) -> str:
        return [self.source, *(step for step in self.steps if step not in ARITHMETIC)][-1]


@functools.cache
def specialise(recipe: PixelProgram) -> Callable[..., None]:
    """The kernel that fills contiguous images. Arrays are given by address, and hold int64.

    ``images``, ``count``     a row for each image: the source's address, then a start and a step
                              into ``ys``, then the same for ``xs``
    ``out``                   the first image to fill
    ``source_row``, ``plane`` the source's strides, in bytes
    ``ys``, ``xs``            source coordinates, or ``FILL``
    ``height``, ``width``     of the result
    ``operands``              each step's, and their reciprocals: float32 (steps, 2, channels)
    ``colour``                of the fill, in the result's dtype
    ``runs``                  scratch space, (2 * width, 4)
    """
    name = "_".join(map(str, ("convert", *recipe[:3], *recipe.steps, *recipe[4:])))

    def write() -> str:
        from mploader.kernels.image.pixel_loops import Pass

        return Pass(name, recipe).text()

    return native.load(name, ARGUMENT_COUNT, write, Path(__file__))
