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
def paste(images, order, first, width, centres, shares):  # type: ignore[no-untyped-def]
    """Copy a rectangle into each of ``images`` (n, planes, rows, bytes), ``width`` pixels wide.

    It leaves the image its ``shares`` (n), and is centred at ``centres`` (2, n), which run from 0
    to 1. It is cut off at the edges, so ``shares`` is corrected.
    """
    height, pixel = images.shape[2], images.shape[3] // width
    for place in range(len(order)):
        n = order[place]
        image = images[n]
        partner = images[order[place + 1]] if place + 1 < len(order) else first
        down, across = int((1 - shares[n]) ** 0.5 * height), int((1 - shares[n]) ** 0.5 * width)
        top, left = (
            int(centres[0, n] * height) - down // 2,
            int(centres[1, n] * width) - across // 2,
        )
        bottom, right = min(top + down, height), min(left + across, width)
        top, left = max(top, 0), max(left, 0)
        shares[n] = 1 - (bottom - top) * (right - left) / (height * width)
        target, source = np.int64(image.ctypes.data), np.int64(partner.ctypes.data)
        for plane in range(len(image)):
            for y in range(top, bottom):
                at = plane * image.strides[0] + y * image.strides[1] + left * pixel
                copy_bytes(target + at, source + at, (right - left) * pixel)
