"""Compares each part of ours with the installed Pillow and torchvision, before its first use.

A check is a list of calls. They are made with our hooks and without, from the same seed, and must
give the same values, classes, layouts and draws. A part that fails is left to the library.
"""

from __future__ import annotations

import functools
import importlib
import io
import operator
from collections.abc import Callable, Hashable, Iterator
from types import ModuleType
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

from mploader.imaging.jpeg_index import ScanIndex
from mploader.kernels.compiler import store
from mploader.loader.fuse import compose, hooks, jpeg_headers, pillow_calls
from mploader.loader.fuse.known import V1, V2
from mploader.loader.fuse.pending import PendingTensors
from mploader.loader.fuse.session import using
from mploader.randomness.seeding import PrivateRandomness

Call = Callable[[Any], object]
ALL_HOOKS = [pillow_calls.ENTRY, jpeg_headers.HOOK, *pillow_calls.HOOKS, *compose.HOOKS]
verdicts: dict[str, bool] = {}  # of the checks that this process has made
_call = operator.methodcaller
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@functools.cache
def _noise() -> np.ndarray:
    return np.random.default_rng(0).integers(256, size=(59, 46, 3), dtype=np.uint8)


def _reopened(image: Image.Image, **options: int) -> object:
    image.save(file := io.BytesIO(), "JPEG", **options)
    opened = Image.open(file)
    opened.load()
    return opened, opened.fp, opened.tile, file.closed


def _overshooting(_: Image.Image) -> object:
    """A damaged quantiser takes a sample far past white, which some builds of libjpeg wrap."""
    spot = Image.new("L", (8, 8), 128)
    spot.putpixel((3, 3), 255)
    spot.save(file := io.BytesIO(), "JPEG", qtables=[[1] * 64])
    return Image.open(io.BytesIO(file.getvalue().replace(b"\1" * 64, b"\x08" * 64))).copy()


def _files() -> Iterator[Call]:
    yield from (functools.partial(_reopened, subsampling=kind, quality=90) for kind in range(3))
    yield lambda image: _reopened(image.getchannel(0))
    yield _overshooting


def _headers() -> Iterator[Call]:
    def opened(height: int, image: Image.Image) -> object:
        image.crop((0, 0, 40, height)).save(file := io.BytesIO(), "JPEG", optimize=True)
        return vars(Image.open(file)) | {"fp": file.tell()}

    return (functools.partial(opened, height) for height in (50, 30))


def _windows() -> Iterator[Call]:
    yield from (_call("crop", box) for box in ((3, 5, 40, 41), (-3, -2, 50, 20)))
    yield from (_call("transpose", method) for method in Image.Transpose)
    yield from (_call("copy"), _call("convert", "RGB"), lambda image: image.load()[3, 4])


def _resizes() -> Iterator[Call]:
    """Yield resizes to compare with Pillow's.

    Those of 36 pixels across lie on both sides of where the order of the passes changes.
    """
    sizes = (36, 39), (36, 38), (13, 70), (70, 13), (46, 20), (20, 59), (92, 118), (50, 58)
    return (_call("resize", size, method) for size in sizes for method in pillow_calls.RADII)


def _blends() -> Iterator[Call]:
    def blend(alpha: float, image: Image.Image) -> Image.Image:
        return Image.blend(image, image.transpose(Image.Transpose.ROTATE_180), alpha)

    return (functools.partial(blend, alpha) for alpha in (0, 0.1, 0.3, 0.5, 0.7, 1, 1.1, 1.9, -0.3))


def _affine_maps() -> Iterator[Call]:
    for method in (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC):
        yield _call("rotate", 31, method, fillcolor=(1, 2, 3))
        for matrix in ((1, 0.3, 0, 0, 1, 0), (1, 0, -4.1, 0, 1, 0.5), (0.7, 0, 0, 0.2, 0.6, -3)):
            yield _call("transform", (50, 40), Image.Transform.AFFINE, matrix, method)


def _torchvision(version: str) -> ModuleType:
    return importlib.import_module(V2 if version == "v2" else V1)


def _tensors() -> Iterator[Call]:
    t = _torchvision("v1")
    yield t.Compose([t.ToTensor(), t.Normalize(_MEAN, _STD)])
    yield t.Compose([t.PILToTensor(), t.ConvertImageDtype(torch.float32)])
    yield t.functional.to_tensor


def _presets() -> Iterator[Call]:
    preset = importlib.import_module(f"{V1}._presets").ImageClassification
    yield from (preset(crop_size=size, resize_size=32) for size in (21, 40))


# The arguments that each step is tried with. A random one is run a few times with each.
_STEPS: dict[str, Callable[[ModuleType], list[Any]]] = {
    "CenterCrop": lambda t: [t.CenterCrop(size) for size in (20, 21, 22, 23)],
    "ColorJitter": lambda t: [t.ColorJitter(0.4, 0.4, 0.4, 0.3), t.ColorJitter(saturation=0.9)] * 3,
    "RandomApply": lambda t: [t.RandomApply([ImageOps.invert], 0.4)] * 8,
    "RandomCrop": lambda t: [t.RandomCrop((59, 20)), t.RandomCrop(46, (1, 2, 3, 4))] * 3,
    "RandomGrayscale": lambda t: [t.RandomGrayscale(0.4)] * 8,
    "RandomHorizontalFlip": lambda t: [t.RandomHorizontalFlip(0.4)] * 8,
    "RandomResizedCrop": lambda t: (
        [t.RandomResizedCrop((20, 24))] * 6
        + [t.RandomResizedCrop(20, (0.9, 1), ratio) for ratio in ((2, 3), (0.2, 0.3))]
    ),
    "RandomVerticalFlip": lambda t: [t.RandomVerticalFlip(0.4)] * 8,
    "Resize": lambda t: [t.Resize(25), t.Resize((70, 20), t.InterpolationMode.BICUBIC)],
}


def _steps(version: str, name: str) -> Iterator[Call]:
    t = _torchvision(version)
    return (t.Compose([step]) for step in _STEPS[name](t))


def _steps_on_tensors() -> Iterator[Call]:
    t = _torchvision("v2")
    for name in ("CenterCrop", "RandomHorizontalFlip", "RandomResizedCrop", "Resize"):
        for step in _STEPS[name](t):
            yield t.Compose([t.ToImage(), step, t.ToDtype(torch.float32, scale=True)])
    for name in ("RandomCrop", "RandomVerticalFlip"):
        yield from (t.Compose([t.PILToTensor(), step, t.Resize(30)]) for step in _STEPS[name](t))


CHECKS: dict[str, Callable[[], Iterator[Call]]] = {
    "pixels": _windows,
    "JPEG": _files,
    "JPEG header": _headers,
    "resize": _resizes,
    "grey": lambda: iter(
        [_call("convert", "L"), lambda image: ImageEnhance.Color(image).degenerate]
    ),
    "hue": lambda: iter([_call("convert", "HSV"), lambda im: im.convert("HSV").convert("RGB")]),
    "levels": lambda: iter([_call("histogram"), ImageOps.invert, ImageOps.equalize]),
    "blend": _blends,
    "smoothing": lambda: iter([_call("filter", ImageFilter.SMOOTH)]),
    "blur": lambda: (_call("filter", ImageFilter.GaussianBlur(s)) for s in (0.1, 0.8, 1.5, 2, 9.3)),
    "affine": _affine_maps,
    "tensors": _tensors,
    "preset": _presets,
    "v2 on tensors": _steps_on_tensors,
    **{
        f"{version}.{name}": functools.partial(_steps, version, name)
        for version in ("v1", "v2")
        for name in _STEPS
    },
}


class _Trial:
    """The session of one check, in which the part that it checks is allowed."""

    fuse = False
    index: ScanIndex | None = None

    def __init__(self, check: str) -> None:
        self._check, self.pending = check, PendingTensors()
        self.runs: dict[Hashable, Any] = {}

    def wakes(self, pixels: int) -> bool:
        return True

    def allows(self, check: str) -> bool:
        return check == self._check or passes(check)


def passes(check: str) -> bool:
    if check not in verdicts:
        held = hooks.hold(ALL_HOOKS)
        try:
            with using(None):
                calls = list(CHECKS[check]())
            verdicts[check] = _results(calls, _Trial(check)) == _results(calls, None)
        except Exception:  # a library that differs may well raise
            verdicts[check] = False
        finally:
            hooks.release(held)
    return verdicts[check]


def passes_now(check: str) -> bool | None:
    """None if its kernels have yet to be compiled."""
    try:
        with store.without_compiling():
            return passes(check)
    except store.NotCompiled:
        return None


def _results(calls: list[Call], session: _Trial | None) -> list[object]:
    results = []
    with PrivateRandomness(0):
        for call in calls:
            with using(session):
                image = Image.fromarray(_noise())
                image.info["comment"] = b"kept or not"
                results.append(call(image))
        with using(None):
            return [*map(_described, results), torch.rand(1).item()]


def _described(value: object) -> object:
    if isinstance(value, tuple):
        return tuple(map(_described, value))
    if isinstance(value, Image.Image):
        return type(value), value.mode, value.size, value.info, value.readonly, value.tobytes()
    if isinstance(value, torch.Tensor):
        return type(value), value.shape, value.stride(), value.dtype, value.numpy().tobytes()
    return value
