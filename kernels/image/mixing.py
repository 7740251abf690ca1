"""Mixes a batch in place: each image in ``order`` takes from the next, and the last from ``first``.

``first`` is a copy of the image ``order[0]`` as it was.
"""

from __future__ import annotations

import numpy as np

from mploader.kernels.compiler.jit import kernel
from mploader.kernels.compiler.vectors import copy_bytes


@kernel
def blend(images, order, first, own, other, half):  # type: ignore[no-untyped-def]
    """``images`` is (n, values). ``half`` is 0.5 if they are unsigned integers, to round them."""
    for place in range(len(order)):
        image = images[order[place]]
        partner = images[order[place + 1]] if place + 1 < len(order) else first
        for i in range(len(image)):
            image[i] = image[i] * own + partner[i] * other + half


@kernel
def paste(images, order, first, width, edges):  # type: ignore[no-untyped-def]
    """Copy a rectangle into each of ``images`` (n, planes, rows, bytes), ``width`` pixels wide.

    ``edges`` (4, n) are the rectangles' tops, lefts, bottoms and rights, which must be inside.
    """
    pixel = images.shape[3] // width
    for place in range(len(order)):
        n = order[place]
        image = images[n]
        partner = images[order[place + 1]] if place + 1 < len(order) else first
        top, left, bottom, right = edges[0, n], edges[1, n], edges[2, n], edges[3, n]
        target, source = np.int64(image.ctypes.data), np.int64(partner.ctypes.data)
        for plane in range(len(image)):
            for y in range(top, bottom):
                at = plane * image.strides[0] + y * image.strides[1] + left * pixel
                copy_bytes(target + at, source + at, (right - left) * pixel)
