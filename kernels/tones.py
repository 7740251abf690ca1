"""Changes of tone that follow from each channel's histogram."""

from __future__ import annotations

import numpy as np

from mploader.kernels.jit import kernel


@kernel
def spread(values, channels, equalize, cutoff, counted, counts, table):  # type: ignore[no-untyped-def]
    """Spread each channel of one image, given as the uint8 vector ``values``, over 0 to 255.

    Either ``equalize`` its histogram, or stretch it evenly after setting aside the levels for
    which ``counted`` (256) is 0, and the share ``cutoff`` of the rest at each end.
    ``counts`` (int32) and ``table`` (uint8) are (channels, 256) of scratch space.
    """
    pixels, step = np.uint64(len(values) // channels), np.uint64(channels)
    for c in range(channels):
        for level in range(256):
            counts[c, level] = 0
    if channels == 3:  # three counters in turn do not wait for each other
        red, green, blue = counts[0], counts[1], counts[2]
        for pixel in range(pixels):
            at = pixel * np.uint64(3)
            red[values[at]] += 1
            green[values[at + np.uint64(1)]] += 1
            blue[values[at + np.uint64(2)]] += 1
    else:
        for pixel in range(pixels):
            for c in range(channels):
                counts[c, values[pixel * step + np.uint64(c)]] += 1

    for c in range(channels):
        count, total = counts[c], 0
        for level in range(256):
            count[level] *= counted[level]
            total += count[level]
            table[c, level] = level
        low, high, cut = 0, 255, int(total * cutoff)
        below, above = np.int64(count[0]), np.int64(count[255])
        while below <= cut and low < 255:
            low += 1
            below += count[low]
        while above <= cut and high > 0:
            high -= 1
            above += count[high]
        if high <= low:
            continue
        scale, reached = 255 / (total - below if equalize else high - low), 0
        for level in range(256):
            if level > low:
                reached += count[level] if equalize else 1
            table[c, level] = min(int(reached * scale + (0.5 if equalize else 1e-9)), 255)

    if channels == 3:
        reds, greens, blues = table[0], table[1], table[2]
        for pixel in range(pixels):
            at = pixel * np.uint64(3)
            values[at] = reds[values[at]]
            values[at + np.uint64(1)] = greens[values[at + np.uint64(1)]]
            values[at + np.uint64(2)] = blues[values[at + np.uint64(2)]]
    else:
        for pixel in range(pixels):
            for c in range(channels):
                at = pixel * step + np.uint64(c)
                values[at] = table[c, values[at]]
