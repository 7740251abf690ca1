"""Changes of tone that follow from an image's own values. Each is made in place, to uint8.

Indices are unsigned, which spares the test for a negative one.
"""

from __future__ import annotations

import numpy as np

from mploader.kernels.compiler.jit import kernel

_RUN = 12  # values taken at a time: whole pixels of 1 to 4 channels, and whole words


@kernel
def count_levels(values, channels, counts):  # type: ignore[no-untyped-def]
    """Put the histogram of each channel of the vector ``values`` in the first rows of ``counts``.

    ``counts`` is int32 (12, 256), so that neighbours of one level do not wait for one counter.
    """
    flat, whole = counts.reshape(-1), len(values) // _RUN * _RUN
    words = values[:whole].view(np.uint32)
    for at in range(_RUN * 256):
        flat[at] = 0
    for run in range(np.uint64(whole // _RUN)):
        for place in range(3):
            word = words[run * np.uint64(3) + np.uint64(place)]
            flat[np.uint64(1024 * place + (word & 255))] += 1
            flat[np.uint64(1024 * place + 256 + (word >> 8 & 255))] += 1
            flat[np.uint64(1024 * place + 512 + (word >> 16 & 255))] += 1
            flat[np.uint64(1024 * place + 768 + (word >> 24))] += 1
    for at in range(whole, len(values)):
        counts[at - whole, values[at]] += 1
    for row in range(channels, _RUN):
        total, part = counts[row % channels], counts[row]
        for level in range(256):
            total[level] += part[level]


@kernel
def equalize(values, channels, counts):  # type: ignore[no-untyped-def]
    """Flatten each channel's histogram as OpenCV does. See ``count_levels`` for the arguments."""
    count_levels(values, channels, counts)
    flat, whole = counts.reshape(-1), len(values) // _RUN * _RUN
    for row in range(_RUN):  # each becomes the table for its place in a run
        table = counts[row]
        if row >= channels:
            same = counts[row % channels]
            for level in range(256):
                table[level] = same[level]
            continue
        low, reached = 0, 0
        while not table[low]:
            low += 1
        rest = len(values) // channels - table[low]
        table[low], scale = 0 if rest else low, 255 / max(rest, 1)
        for level in range(low + 1, 256):
            reached += table[level]
            table[level] = int(reached * scale + 0.5)
    words = values[:whole].view(np.uint32)
    for run in range(np.uint64(whole // _RUN)):
        for place in range(3):
            at = run * np.uint64(3) + np.uint64(place)
            word = words[at]
            words[at] = (
                flat[np.uint64(1024 * place + (word & 255))]
                | flat[np.uint64(1024 * place + 256 + (word >> 8 & 255))] << 8
                | flat[np.uint64(1024 * place + 512 + (word >> 16 & 255))] << 16
                | flat[np.uint64(1024 * place + 768 + (word >> 24))] << 24
            )
    for last in range(whole, len(values)):
        values[last] = counts[last - whole, values[last]]


@kernel
def trimmed_range(counts, channels, cutoff, counted, ends):  # type: ignore[no-untyped-def]
    """Put each channel's lowest and highest level in the first columns of ``ends`` (2, n).

    The levels at which ``counted`` is 0, and the share ``cutoff`` at each end, are set aside.
    """
    for c in range(channels):
        count, total = counts[c], 0
        for level in range(256):
            count[level] *= counted[level]
            total += count[level]
        for end in range(2):
            level, passed = 255 * end, 0
            for _ in range(255):
                passed += count[level]
                if passed > int(total * cutoff):
                    break
                level += 1 - 2 * end
            ends[end, c] = level


@kernel
def stretch(rows, channels, known, ends, scales):  # type: ignore[no-untyped-def]
    """Map each channel's range to 0 to 255. It is in ``ends`` if ``known``, and else is found.

    ``rows`` is (height, n), ``ends`` uint8 (2, n) and ``scales`` float32 (n).
    """
    lows, highs, width = ends[0], ends[1], rows.shape[1]
    if not known:
        for x in range(width):
            lows[x], highs[x] = 255, 0
        for y in range(len(rows)):
            row = rows[y]
            for x in range(width):
                lows[x], highs[x] = min(lows[x], row[x]), max(highs[x], row[x])
        for x in range(width - 1, channels - 1, -1):
            lows[x - channels] = min(lows[x - channels], lows[x])
            highs[x - channels] = max(highs[x - channels], highs[x])
    for c in range(channels):
        low, high = (lows[c], highs[c]) if lows[c] < highs[c] else (np.uint8(0), np.uint8(255))
        for x in range(c, width, channels):
            lows[x], highs[x], scales[x] = low, high, 255.0001 / (high - low)
    for y in range(len(rows)):
        row = rows[y]
        for x in range(width):
            above = np.uint8(min(max(row[x], lows[x]), highs[x]) - lows[x])
            row[x] = np.int32(np.float32(above) * scales[x])
