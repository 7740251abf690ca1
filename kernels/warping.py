"""An affine map without interpolation, which suits pixels of any dtype."""

from __future__ import annotations

import numpy as np

from mploader.kernels.jit import kernel

_ONE = 2.0**32  # coordinates are in fixed point


@kernel
def nearest(image, inverse, fill, out):  # type: ignore[no-untyped-def]
    """``image`` and ``out`` are contiguous (height, width, bytes), and ``fill`` is one pixel.

    ``inverse`` (2, 3) takes an output's (x, y, 1) to the source's (x, y).
    """
    height, width, size = np.uint64(len(image)), np.uint64(image.shape[1]), np.uint64(len(fill))
    source, target, to = image.reshape(-1), out.reshape(-1), np.uint64(0)
    one, two = np.uint64(1), np.uint64(2)
    x_step, y_step = np.int64(inverse[0, 0] * _ONE), np.int64(inverse[1, 0] * _ONE)
    for row in range(len(out)):
        x = np.int64((inverse[0, 1] * row + inverse[0, 2] + 0.5) * _ONE)
        y = np.int64((inverse[1, 1] * row + inverse[1, 2] + 0.5) * _ONE)
        for _ in range(out.shape[1]):
            left, top = np.uint64(x >> 32), np.uint64(y >> 32)
            inside, at = left < width and top < height, (top * width + left) * size
            if size != 3:
                for byte in range(size):
                    target[to + byte] = source[at + byte] if inside else fill[byte]
            elif inside:
                target[to], target[to + one] = source[at], source[at + one]
                target[to + two] = source[at + two]
            else:
                target[to], target[to + one], target[to + two] = fill[0], fill[1], fill[2]
            x, y, to = x + x_step, y + y_step, to + size
