"""JPEG files of every kind, some from an encoder of our own that writes what libraries do not."""

import io

import cv2
import numpy as np
from PIL import Image


def photo(height, width, seed=0):
    """Sharp edges in every colour, so that a wrong neighbour shows."""
    rng = np.random.default_rng(seed)
    patches = rng.integers(0, 216, (height // 3 + 1, width // 3 + 1, 3), np.uint8)
    pixels = patches.repeat(3, 0).repeat(3, 1)[:height, :width]
    return pixels + rng.integers(0, 40, pixels.shape, np.uint8)


def by_pillow(pixels, mode="RGB", **options):
    Image.fromarray(pixels).convert(mode).save(file := io.BytesIO(), "jpeg", **options)
    return file.getvalue()


def by_opencv(pixels, sampling):
    factor = getattr(cv2, f"IMWRITE_JPEG_SAMPLING_FACTOR_{sampling}")
    return cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, factor])[1].tobytes()


def segment(marker, content):
    return bytes([0xFF, marker]) + (len(content) + 2).to_bytes(2) + content


def with_comment(data, size=3000):
    """Long enough to hold a large image, should its header come to claim one."""
    return data[:2] + segment(0xFE, bytes(size)) + data[2:]


def _random_code(rng, symbols):
    """A DHT's lists, and each symbol's bits. Codes of every length come up often."""
    lengths, room = [], 0xFFFF
    for left in range(len(symbols) - 1, -1, -1):
        length = int(rng.integers(2, 17))
        while room - (1 << 16 - length) < left:
            length += 1
        lengths.append(length)
        room -= 1 << 16 - length
    symbols, bits, start = rng.permutation(symbols).tolist(), {}, 0
    for symbol, length in zip(symbols, sorted(lengths), strict=True):
        bits[symbol], start = f"{start:016b}"[:length], start + (1 << 16 - length)
    return bytes([*map(lengths.count, range(1, 17)), *symbols]), bits


def _coded(bits, run, value):
    size = abs(value).bit_length()
    return bits[run << 4 | size] + f"{value - (value < 0) & 0xFFFF:016b}"[16 - size :]


def made_up(height, width, factors, interval=0, seed=0):
    """Random coefficients under random codes. ``factors`` are as in the frame header."""
    rng = np.random.default_rng(seed)
    ac_symbols = [0, 0xF0, *(run << 4 | size for run in range(16) for size in range(1, 11))]
    dcs, acs = ([_random_code(rng, s) for _ in factors] for s in (range(12), ac_symbols))
    across, down = (8 * max(f >> shift & 15 for f in factors) for shift in (4, 0))
    counts = [(f >> 4) * (f & 15) for f in factors]
    if len(factors) == 1:
        across, down, counts = 8, 8, [1]
    units, scan = -(-height // down) * -(-width // across), b""
    for number, first in enumerate(range(0, units, interval or units)):
        text, last = "", [0] * len(factors)
        for _ in range(min(interval or units, units - first)):
            for c in np.repeat(range(len(factors)), counts):
                block = rng.integers(-9, 10, 64) * (rng.random(64) < rng.choice([0, 0.05, 0.5, 1]))
                block[[0, rng.integers(64)]] = rng.integers(-600, 600, 2)
                dc, *rest = block.tolist()
                text, last[c], run = text + _coded(dcs[c][1], 0, dc - last[c]), dc, 0
                for value in rest:
                    if value:
                        text += acs[c][1][0xF0] * (run // 16) + _coded(acs[c][1], run % 16, value)
                    run = 0 if value else run + 1
                text += acs[c][1][0] * bool(run)
        text += "1" * (-len(text) % 8)
        scan += bytes([0xFF, 0xD0 + (number - 1) % 8]) * bool(number)
        scan += int(text, 2).to_bytes(len(text) // 8).replace(b"\xff", b"\xff\0")
    components = range(len(factors))
    frame = b"\x08" + height.to_bytes(2) + width.to_bytes(2) + bytes([len(factors)])
    parts = [segment(0xDB, bytes([c, *rng.integers(1, 3, 64)])) for c in components]
    parts += [segment(0xC0, frame + bytes(v for c in components for v in (c + 1, factors[c], c)))]
    parts += [
        segment(0xC4, bytes([c]) + dcs[c][0] + bytes([16 + c]) + acs[c][0]) for c in components
    ]
    parts += [segment(0xDD, interval.to_bytes(2))]
    chosen = bytes(v for c in components for v in (c + 1, 17 * c))
    parts += [segment(0xDA, bytes([len(factors)]) + chosen + b"\0\x3f\0")]
    return b"\xff\xd8" + b"".join(parts) + scan + b"\xff\xd9"


def decoded(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))
