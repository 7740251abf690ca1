"""Draws the polygons and run lengths of an image's objects, after a projective map.

Polygons follow COCO's rule, so they have pycocotools' pixels: vertices are rounded to fifths of a
pixel, and a pixel is inside if an odd number of edges cross its column above it.
"""

from __future__ import annotations

import math

import numpy as np

from mploader.kernels.compiler.bytewise import inlined, kernel

HEADER, PART_HEADER, POLYGON = 3, 3, 0  # as in ``imaging.outlines``
_FINE, _MIDDLE = 5, 2  # fifths in a pixel, and the last one before its middle
_FAR = 1e8  # further coordinates are moved here, so that they fit in integers


@inlined
def _project(matrix, x, y):  # type: ignore[no-untyped-def]
    depth = max(matrix[2, 0] * x + matrix[2, 1] * y + matrix[2, 2], 1e-12)
    across = (matrix[0, 0] * x + matrix[0, 1] * y + matrix[0, 2]) / depth
    down = (matrix[1, 0] * x + matrix[1, 1] * y + matrix[1, 2]) / depth
    return min(across, _FAR) if across > -_FAR else -_FAR, min(
        down, _FAR
    ) if down > -_FAR else -_FAR


@inlined
def _vertex(matrix, code, at):  # type: ignore[no-untyped-def]
    x, y = _project(matrix, code[at], code[at + 1])
    return int(_FINE * x + 0.5), int(_FINE * y + 0.5)


@kernel
def _crossing(x0, y0, x1, y1, x):  # type: ignore[no-untyped-def]
    """The upper y of the step from ``x`` to ``x + 1``, along an edge drawn in whole fifths."""
    if abs(x1 - x0) >= abs(y1 - y0):
        if x0 > x1:
            x0, y0, x1, y1 = x1, y1, x0, y0
        slope = (y1 - y0) / (x1 - x0)
        return min(int(y0 + slope * (x - x0) + 0.5), int(y0 + slope * (x - x0 + 1) + 0.5))
    if y0 > y1:
        x0, y0, x1, y1 = x1, y1, x0, y0
    slope = (x1 - x0) / (y1 - y0)
    step = max(int((x + 0.5 - x0) / slope) - 1, 0)
    while step < y1 - y0 and (int(x0 + slope * (step + 1) + 0.5) > x) == (x0 > x):
        step += 1
    return y0 + step


@kernel
def _polygon(code, matrix, height, width, pixels):  # type: ignore[no-untyped-def]
    """Fill ``pixels`` with a window of the polygon. Returns its left, top, right and bottom."""
    left, top, right, bottom = width, height, 0, 0
    for at in range(0, len(code), 2):
        x, y = _vertex(matrix, code, at)
        left, right = min(left, max(x // _FINE, 0)), max(right, min(x // _FINE + 1, width))
        top, bottom = min(top, max(y // _FINE - 1, 0)), max(bottom, min(y // _FINE + 2, height))
    if left >= right or top >= bottom:
        return 0, 0, 0, 0
    pitch = right - left
    pixels[: pitch * (bottom - top)] = 0
    x0, y0 = _vertex(matrix, code, len(code) - 2)
    for at in range(0, len(code), 2):
        x1, y1 = _vertex(matrix, code, at)
        first, stop = (min(x0, x1) + _MIDDLE) // _FINE, (max(x0, x1) + _MIDDLE) // _FINE
        for x in range(max(first, left), min(stop, right)):
            y = (_crossing(x0, y0, x1, y1, _FINE * x + _MIDDLE) + _MIDDLE) // _FINE
            if y < bottom:
                pixels[max(y - top, 0) * pitch + x - left] ^= 1
        x0, y0 = x1, y1
    for y in range(1, bottom - top):
        above, line = pixels[(y - 1) * pitch : y * pitch], pixels[y * pitch : (y + 1) * pitch]
        for x in range(pitch):
            line[x] ^= above[x]
    return left, top, right, bottom


@kernel
def _runs(code, rows, columns, pixels):  # type: ignore[no-untyped-def]
    """Fill ``pixels`` with runs of zeros and ones, column by column. Returns the ones' window."""
    at, left, top, right, bottom = 0, columns, rows, 0, 0
    for number in range(len(code)):
        length = int(code[number])
        pixels[at : at + length] = number & 1
        if number & 1 and length:
            left, right, y = min(left, at // rows), (at + length - 1) // rows + 1, at % rows
            top, bottom = (0, rows) if y + length > rows else (min(top, y), max(bottom, y + length))
        at += length
    return left, top, right, bottom


@kernel
def _moved(source, window, layout, matrix, inverse, height, width, pixels):  # type: ignore[no-untyped-def]
    """As ``_polygon``, for a ``window`` of pixels at ``layout @ (x, y, 1)`` in ``source``."""
    (x0, y0, x1, y1), (across, down, origin) = window, layout
    left, top, right, bottom = width, height, 0, 0
    for corner in range(4 if x0 < x1 else 0):
        u, v = _project(matrix, x1 if corner & 1 else x0, y1 if corner & 2 else y0)
        left, right = min(left, max(int(u), 0)), max(right, min(int(u) + 1, width))
        top, bottom = min(top, max(int(v), 0)), max(bottom, min(int(v) + 1, height))
    at = 0
    for y in range(top, bottom):
        for x in range(left, right):
            u, v = _project(inverse, x + 0.5, y + 0.5)
            inside = x0 <= u < x1 and y0 <= v < y1
            pixels[at] = source[int(u) * across + int(v) * down + origin] if inside else 0
            at += 1
    return left, top, right, bottom


@kernel
def draw(  # type: ignore[no-untyped-def]
    code, matrix, inverse, edges, is_moved, still, places, spans, source, pixels, extents, out
):
    """Draw object ``n`` in ``out[places[n]]``, and leave out those whose place is -1.

    ``code`` is a checked row of ``Outlines``. ``matrix`` takes its (x, y, 1) to the result's, and
    ``inverse`` back. With ``is_moved``, polygons are drawn by the identity matrix ``still`` and
    their pixels are then moved, as those of runs always are.

    Only pixels whose middles have ``edges @ (x, y, 1) >= 0`` are drawn. ``out`` is (masks, height,
    width). If it has no masks, ``extents`` (places, 4) is widened to each object's left, top, right
    and bottom instead. The rest is scratch: ``spans`` (height, 2) of int64, and a byte for each
    pixel of the ``source`` and of the result.
    """
    height, width = out.shape[1:]
    for y in range(height):
        low, high = 0.0, float(width)
        for edge in edges:
            rest = edge[1] * (y + 0.5) + edge[2]
            if edge[0] > 0:
                low = max(low, -rest / edge[0] - 0.5)
            elif edge[0] < 0:
                high = min(high, -rest / edge[0] + 0.5)
            elif rest < 0:
                high = 0.0
        spans[y, 0], spans[y, 1] = math.ceil(min(low, width)), math.floor(max(high, 0.0))
    rows, columns, at, cleared = int(code[0]), int(code[1]), HEADER, 0
    while at < len(code):
        place, kind, start = places[int(code[at])], code[at + 1], at + PART_HEADER
        at = start + int(code[at + 2])
        if place < 0:
            continue
        if kind == POLYGON and not is_moved:
            window = _polygon(code[start:at], matrix, height, width, pixels)
        else:
            if kind == POLYGON:
                window = _polygon(code[start:at], still, rows, columns, source)
                pitch = window[2] - window[0]
                layout = 1, pitch, -window[0] - window[1] * pitch
            else:
                window, layout = _runs(code[start:at], rows, columns, source), (rows, 1, 0)
            window = _moved(source, window, layout, matrix, inverse, height, width, pixels)
        while cleared <= place < len(out):  # only now, so that it is drawn on in the cache
            out[cleared] = 0
            cleared += 1
        left, top, right, bottom = window
        for y in range(top, bottom):
            first, stop = max(left, spans[y, 0]), min(right, spans[y, 1])
            if first >= stop:
                continue
            line = pixels[(y - top) * (right - left) + first - left :][: stop - first]
            if len(out):
                target = out[place, y, first:stop]
                for x in range(len(line)):
                    target[x] |= line[x]
                continue
            found = np.uint8(0)
            for x in range(len(line)):
                found |= line[x]
            if found:
                box, x0, x1 = extents[place], first, stop
                while x0 < box[0] and not line[x0 - first]:
                    x0 += 1
                while x1 > box[2] and not line[x1 - 1 - first]:
                    x1 -= 1
                box[0], box[1] = min(box[0], x0), min(box[1], y)
                box[2], box[3] = max(box[2], x1), max(box[3], y + 1)
    for place in range(cleared, len(out)):
        out[place] = 0
