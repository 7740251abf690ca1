"""Decoding and a random resized crop on one core, for many kinds of JPEG, beside libjpeg-turbo.

The peer decodes whole images with simplejpeg, and resizes the same windows with OpenCV.
"""

from __future__ import annotations

import argparse
import functools
import io
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import simplejpeg
from PIL import Image
from timing import Rate, ratio, table

from mploader import vision
from mploader.columns import columns
from mploader.randomness.draws import Draws

# The width, how many files, and how Pillow saves them.
KINDS: dict[str, tuple[int, int, dict[str, Any]]] = {
    "32 px": (32, 256, {}),
    "64 px": (64, 256, {}),
    "64 px, optimised": (64, 256, {"optimize": True}),
    "128 px": (128, 128, {}),
    "128 px, optimised": (128, 128, {"optimize": True}),
    "256 px, optimised": (256, 64, {"optimize": True}),
    "500 px, quality 30": (500, 32, {"quality": 30}),
    "500 px, quality 75": (500, 32, {}),
    "500 px, quality 90, optimised": (500, 32, {"quality": 90, "optimize": True}),
    "500 px, quality 96, 4:4:4": (500, 32, {"quality": 96, "subsampling": 0}),
    "500 px, quality 100, 4:2:2": (500, 32, {"quality": 100, "subsampling": 1}),
    "500 px, restarts": (500, 32, {"restart_marker_blocks": 4}),
    "500 px, grey": (500, 32, {"grey": True}),
    "500 px, progressive": (500, 32, {"progressive": True}),
    "4,000 px, quality 85": (4000, 3, {"quality": 85}),
}


def texture() -> Image.Image:
    """Noise at every scale, which compresses about as a photograph does."""
    rng, total = np.random.default_rng(0), np.full((768, 768, 3), 128.0)
    for side in (6, 24, 96, 384, 768):
        layer = rng.normal(0, 1, (side, side, 1)) + rng.normal(0, 0.3, (side, side, 3))
        total += cv2.resize(layer, (768, 768)) * 60 / side**0.35
    return Image.fromarray(total.clip(0, 255).astype(np.uint8))


def files_of(photos: list[Image.Image], width: int, count: int, options: Any) -> list[np.ndarray]:
    files = []
    for number in range(count):
        photo = photos[number % len(photos)]
        box = (number % 97, number % 89, *photo.size)
        image = photo.resize((width, width * 3 // 4), box=box)
        image.convert("L" if "grey" in options else "RGB").save(
            f := io.BytesIO(), "jpeg", **options
        )
        files.append(np.frombuffer(f.getvalue(), np.uint8))
    return files


def per_second(count: int, work: Callable[[], object]) -> Rate:
    """Of this thread's time, after one untimed run."""
    runs = []
    for _ in range(6):
        began = time.thread_time()
        work()
        runs.append(count / (time.thread_time() - began))
    return Rate.of(runs[1:])


def compare(files: list[np.ndarray]) -> list[object]:
    size = simplejpeg.decode_jpeg_header(files[0])[:2]
    side, tags = min(size[0], 224), np.arange(len(files)).repeat(2).reshape(-1, 2)
    crop, known = vision.RandomResizedCrop(side), vision.Decode()
    windows = np.transpose(crop.windows(Draws(tags, 0), np.tile(size, (len(files), 1)))).tolist()
    out = np.empty((len(files), *size, 3), np.uint8)

    def ours(decode: vision.Decode) -> None:
        columns.materialize(crop.column(Draws(tags, 0), decode.column(Draws(tags, 0), files)))

    def theirs() -> None:
        for data, (y, x, height, width) in zip(files, windows, strict=True):
            cv2.resize(simplejpeg.decode_jpeg(data)[y : y + height, x : x + width], (side, side))

    def their_whole() -> None:
        for data, image in zip(files, out, strict=True):
            simplejpeg.decode_jpeg(data, buffer=image)

    rate = functools.partial(per_second, len(files))
    whole = rate(lambda: columns.materialize(known.column(Draws(tags, 0), files)))
    peer, first, later = (
        rate(theirs),
        rate(lambda: ours(vision.Decode())),
        rate(lambda: ours(known)),
    )
    gains = ratio(first, peer), ratio(later, peer), ratio(whole, rate(their_whole))
    return [f"{sum(map(len, files)) // len(files):,}", later, *gains]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", nargs="*", type=Path, help="images to make the files from")
    photos = [Image.open(path).convert("RGB") for path in parser.parse_args().photos] or [texture()]
    cv2.setNumThreads(0)
    rows = ([name, *compare(files_of(photos, *kind))] for name, kind in KINDS.items())
    table(["Files", "Bytes", "Crops/s", "First epoch", "Later epochs", "Whole images"], rows)


if __name__ == "__main__":
    main()
