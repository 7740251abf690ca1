"""Copies large rows to main memory without reading what was there."""

import numpy as np

from mploader.kernels.bytewise import LINE, fence, move, stream_line, view
from mploader.kernels.jit import kernel


@kernel
def stream_rows(sources: np.ndarray, size: int, target: int, stride: int) -> None:
    """Copy ``size`` bytes, at least a line, from each address to ``target``, ``stride`` apart."""
    for row in range(len(sources)):
        address = target + row * stride
        data, out = view(sources[row], size), view(address, size)
        at = -address % LINE
        move(out, 0, data, 0, at)
        while at + LINE <= size:
            stream_line(out, at, data, at)
            at += LINE
        move(out, at, data, at, size - at)
    fence()
