"""Describes one fused pass over images, for the modules that generate and load its code."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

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
