"""An affine map without interpolation, which suits pixels of any dtype."""

from __future__ import annotations

import functools

import numba
import numpy as np

from mploader.kernels.compiler.jit import kernel
from mploader.kernels.compiler.vectors import copy_bytes

_ONE = 2.0**32  # coordinates are in fixed point
_HALF = 0.5001  # a little over, so that rounding errors cannot send ties both ways


@functools.cache
def specialise(size: int) -> numba.core.dispatcher.Dispatcher:
    """The kernel for pixels of ``size`` bytes."""

    def nearest(image, inverse, fill, out):  # type: ignore[no-untyped-def]
        """``image`` and ``out`` are contiguous (height, width, size), and ``fill`` is one pixel.

        ``inverse`` (2, 3) takes an output's (x, y, 1) to the source's (x, y).
        """
        height, width = image.shape[:2]
        source, outside = np.int64(image.ctypes.data), np.int64(fill.ctypes.data)
        target = np.int64(out.ctypes.data)
        x_step, y_step = np.int64(inverse[0, 0] * _ONE), np.int64(inverse[1, 0] * _ONE)
        for row in range(len(out)):
            x = np.int64((inverse[0, 1] * row + inverse[0, 2] + _HALF) * _ONE)
            y = np.int64((inverse[1, 1] * row + inverse[1, 2] + _HALF) * _ONE)
            for _ in range(out.shape[1]):
                left, top = x >> 32, y >> 32
                if np.uint64(left) < np.uint64(width) and np.uint64(top) < np.uint64(height):
                    copy_bytes(target, source + (top * width + left) * size, size)
                else:
                    copy_bytes(target, outside, size)
                x, y, target = x + x_step, y + y_step, target + size

    nearest.__qualname__ = f"nearest_{size}"  # a cache file and a symbol of its own
    return kernel(nearest)
