"""The stack of calls that has led into the loader."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from types import FrameType


def frames(module: str = "") -> Iterator[FrameType]:
    """Yield the frames whose module's name ends in ``module``, from the innermost outwards."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if str(frame.f_globals.get("__name__")).endswith(module):
            yield frame
