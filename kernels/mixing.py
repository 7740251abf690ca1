"""Mixes a batch in place: each image in ``order`` takes from the next, and the last from ``first``.

``first`` is a copy of the image ``order[0]`` as it was.
"""

from __future__ import annotations

import numpy as np

from mploader.kernels.jit import kernel


@kernel
def blend(images, order, first, own, other, half):  # type: ignore[no-untyped-def]
    """``images`` is (n, values). ``half`` is 0.5 if they are unsigned integers, to round them."""
    for place in range(len(order)):
        image = images[order[place]]
        partner = images[order[place + 1]] if place + 1 < len(order) else first
        for i in range(len(image)):
            image[i] = image[i] * own + partner[i] * other + half


@kernel
def paste(images, order, first, starts, stops):  # type: ignore[no-untyped-def]
    """``images`` is (n, planes, rows, bytes). ``starts`` and ``stops`` are (n, 2): row, byte."""
    for place in range(len(order)):
        n = order[place]
        image = images[n]
        partner = images[order[place + 1]] if place + 1 < len(order) else first
        for plane in range(len(image)):
            for y in range(starts[n, 0], stops[n, 0]):
                for x in range(np.uint64(starts[n, 1]), np.uint64(stops[n, 1])):
                    image[plane, y, x] = partner[plane, y, x]
