"""One pass that gathers images, crops, pads and flips them, does arithmetic, and changes layout.

The pass is generated for each ``PixelProgram``: its loops by ``pixel_loops``, and its inner step by
``pixel_vectors``. Neither is imported if the machine code is on disk.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path

from mploader.kernels.compiler import native
from mploader.kernels.image.pixel_program import ARGUMENT_COUNT, PixelProgram


@functools.cache
def specialise(program: PixelProgram) -> Callable[..., None]:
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
    name = "_".join(map(str, ("convert", *program[:3], *program.steps, *program[4:])))

    def write() -> str:
        from mploader.kernels.image.pixel_loops import Pass

        return Pass(name, program).text()

    return native.load(name, ARGUMENT_COUNT, write, Path(__file__))
