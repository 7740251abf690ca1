"""Tells decoding from reading, where the user's code decodes with Pillow, OpenCV or torchvision."""

from __future__ import annotations

import sys

from mploader.profiling.patches import Function, probe_patches
from mploader.profiling.recorder import clock, local
from mploader.workers.spans import DECODE

_TORCHVISION_DECODERS = ("decode_image", "decode_jpeg", "decode_png")


def install() -> None:
    """Time the decoders that have been imported by now. Calling it again changes nothing."""
    if pillow := sys.modules.get("PIL.ImageFile"):
        probe_patches.wrap(pillow.ImageFile, "__init__", lambda parse: _timed(parse, "Pillow"))
        probe_patches.wrap(pillow.ImageFile, "load", _pillow)
    for name in ("imread", "imdecode"):
        if hasattr(opencv := sys.modules.get("cv2"), name):
            probe_patches.wrap(opencv, name, lambda decode: _timed(decode, "OpenCV"))
    if "torchvision.io.image" in sys.modules:
        # Scripts hold torchvision's functions by name, but those look their operators up each time.
        operators = sys.modules["torch"].ops.image
        for name in _TORCHVISION_DECODERS:
            if hasattr(operators, name):
                probe_patches.wrap(operators, name, lambda decode: _timed(decode, "torchvision"))


def _pillow(load: Function) -> Function:
    timed = _timed(load, "Pillow")
    # Every operation calls it, and only the first finds tiles left to decode.
    return lambda image: timed(image) if image.tile else load(image)


def _timed(decode: Function, library: str) -> Function:
    stage = DECODE, f"decoding ({library})"

    def call(*args: object, **kwargs: object) -> object:
        watch = local.watch
        if watch.reading is None or watch.stage is None:  # our own transforms have their stages
            return decode(*args, **kwargs)
        began, reading = clock(), watch.thread.read()
        before = watch.switch(stage)
        try:
            return decode(*args, **kwargs)
        finally:
            # A decoder reads its file as it goes, and sleeps only for that.
            watch.reassign(watch.thread.since(reading, clock() - began).asleep_s, watch.reading)
            watch.switch(before)

    return call
