"""The stack of calls that has led into the loader."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from types import FrameType


def frames(module: str = "") -> Iterator[FrameType]:
    """From the innermost outwards, those whose module's name ends in ``module``."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if str(frame.f_globals.get("__name__")).endswith(module):
            yield frame
