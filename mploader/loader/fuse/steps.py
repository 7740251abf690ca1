"""Our transforms for torchvision's, v1 and v2, wherever the two give the same distribution."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from mploader import transforms, vision
from mploader.loader.fuse import variants
from mploader.transforms.base import Transform
from mploader.vision import Border, Inter


class Form(NamedTuple):
    """What torchvision would be holding. Ours has its channels last until it is ``planar``."""

    kind: str = "pillow"  # or "tensor", or "image" for v2's subclass of that
    floats: bool = False  # float32, and otherwise uint8
    planar: bool = False


Lowered = tuple[list[Transform], Form]
_PILLOW_NUMBERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
_OF_PILLOW = {
    "nearest": Inter.PILNEAREST,
    "nearest-exact": Inter.PILNEAREST,
    "bilinear": Inter.PILLINEAR,
    "bicubic": Inter.PILCUBIC,
    "lanczos": Inter.ANTIALIAS,
}
_OF_TENSORS = {"nearest": Inter.NEAREST, "nearest-exact": Inter.PILNEAREST}
_OF_WARPS = {"nearest": Inter.NEAREST, "bilinear": Inter.BILINEAR}


def name_of(step: Any) -> str | None:
    """The name of one of torchvision's own classes. A subclass may do anything, and has none."""
    kind = type(step)
    return kind.__name__ if kind.__module__.startswith("torchvision.transforms.") else None


def _is_v2(step: Any) -> bool:
    return ".v2." in type(step).__module__


def flattened(step: Any) -> Iterator[Any]:
    if name_of(step) == "Compose" or type(step) is torch.nn.Sequential:
        for inner in getattr(step, "transforms", step):
            yield from flattened(inner)
    elif step is not None and name_of(step) != "Identity" and type(step) is not torch.nn.Identity:
        yield step


def lower(step: Any, form: Form) -> Lowered | None:
    """What does the work of ``step`` on images in this form, and the form of the result."""
    name = name_of(step)
    try:
        if name in _CONVERSIONS:
            return _CONVERSIONS[name](step, form)
        if name not in _ON_ANY and (name not in _ON_BYTES or form.floats):
            return None
        first: list[Transform] = [variants.ChannelsLast()] if form.planar else []
        form = form._replace(planar=False)
        ours = (_ON_ANY | _ON_BYTES)[name](step, form)
    except (ValueError, TypeError, KeyError):  # an option that ours does not have
        return None
    keeps_class = form.kind != "image" or _is_v2(step)
    return [*first, ours], form if keeps_class else form._replace(kind="tensor")


def _require(condition: object) -> None:
    if not condition:
        raise ValueError


def _mode(step: Any) -> str:
    mode = getattr(step.interpolation, "value", step.interpolation)
    return str(_PILLOW_NUMBERS.get(mode, mode))


def _filter(step: Any, form: Form) -> Inter:
    mode = _mode(step)
    if form.kind == "pillow" or (step.antialias and mode in ("bilinear", "bicubic")):
        return _OF_PILLOW[mode]
    return Inter.LINEAR if mode == "bilinear" else _OF_TENSORS[mode]


def _integers(values: Any) -> list[int]:
    numbers = np.ravel(np.array(values, float))
    _require((numbers % 1 == 0).all())
    return [int(number) for number in numbers]


def _fill(step: Any) -> list[int]:
    return _integers(0 if step.fill is None else step.fill)


def _resize(step: Any, form: Form) -> Transform:
    _require(step.max_size is None)
    return vision.Resize(_integers(step.size), _filter(step, form))


def _random_crop(step: Any, form: Form) -> Transform:
    margins = _integers(step.padding or 0)
    if _is_v2(step) and len(margins) == 4:  # it keeps left, right, top, bottom
        margins[1:3] = margins[2:0:-1]
    options = step.pad_if_needed, _fill(step), Border(step.padding_mode)
    return variants.RandomCrop(_integers(step.size), margins, *options)


def _rotation(step: Any, form: Form) -> Transform:
    _require(step.center is None and not step.expand)
    return vision.RandomRotation(step.degrees, _OF_WARPS[_mode(step)], fill_value=_fill(step))


def _affine(step: Any, form: Form) -> Transform:
    _require(step.center is None)
    across, down = step.translate or (0, 0)
    ranges = step.degrees, (-across, across, -down, down), step.scale, step.shear
    return variants.RandomAffine(*ranges, _OF_WARPS[_mode(step)], _fill(step))


def _jitter(step: Any, form: Form) -> Transform:
    factors = (given or (1, 1) for given in (step.brightness, step.contrast, step.saturation))
    return vision.RandomColorAdjust(*factors, step.hue or (0, 0))  # type: ignore[call-arg]


def _lower_each(steps: Any, form: Form) -> list[Transform]:
    """One for each of ``steps``, which must all leave the form as it is."""
    results = []
    for step in steps:
        parts = [lower(part, form) for part in flattened(step)]
        _require(all(part and part[1] == form for part in parts))
        results.append(transforms.Compose([ours for part in parts if part for ours in part[0]]))
    return list(results)


def _choice(step: Any, form: Form) -> Transform:
    _require(step.p is None or len(set(step.p)) == 1)
    return transforms.RandomChoice(_lower_each(step.transforms, form))


def _sometimes(ours: Transform, step: Any) -> Transform:
    return transforms.RandomApply([ours], step.p)


Maker = Callable[[Any, Form], Transform]
_ON_ANY: dict[str | None, Maker] = {
    "CenterCrop": lambda s, _: variants.CenterCrop(_integers(s.size)),
    "Pad": lambda s, _: vision.Pad(_integers(s.padding), _fill(s), Border(s.padding_mode)),
    "RandomApply": lambda s, form: transforms.RandomApply(_lower_each(s.transforms, form), s.p),
    "RandomChoice": _choice,
    "RandomCrop": _random_crop,
    "RandomHorizontalFlip": lambda s, _: vision.RandomHorizontalFlip(s.p),
    "RandomOrder": lambda s, form: transforms.RandomOrder(_lower_each(s.transforms, form)),
    "RandomVerticalFlip": lambda s, _: vision.RandomVerticalFlip(s.p),
}
_ON_BYTES: dict[str | None, Maker] = {
    "ColorJitter": _jitter,
    "GaussianBlur": lambda s, _: variants.RandomBlur(_integers(s.kernel_size), s.sigma),
    "Grayscale": lambda s, _: vision.Grayscale(s.num_output_channels),
    "RandAugment": lambda s, _: variants.RandAugment(
        s.num_ops, s.magnitude, s.num_magnitude_bins, _OF_WARPS[_mode(s)], _fill(s)
    ),
    "RandomAdjustSharpness": lambda s, _: vision.RandomAdjustSharpness(s.sharpness_factor, s.p),
    "RandomAffine": _affine,
    "RandomAutocontrast": lambda s, _: vision.RandomAutoContrast(prob=s.p),
    "RandomEqualize": lambda s, _: variants.RandomEqualize(s.p),
    "RandomGrayscale": lambda s, _: vision.RandomGrayscale(s.p),
    "RandomInvert": lambda s, _: vision.RandomInvert(s.p),
    "RandomPosterize": lambda s, _: _sometimes(vision.Posterize(s.bits), s),
    "RandomResizedCrop": lambda s, form: vision.RandomResizedCrop(
        _integers(s.size), s.scale, s.ratio, _filter(s, form)
    ),
    "RandomRotation": _rotation,
    "RandomSolarize": lambda s, _: _sometimes(vision.Solarize(s.threshold), s),
    "Resize": _resize,
    "TrivialAugmentWide": lambda s, _: variants.TrivialAugmentWide(
        s.num_magnitude_bins, _OF_WARPS[_mode(s)], _fill(s)
    ),
}


def _to_tensor(step: Any, form: Form) -> Lowered:
    _require(form.kind == "pillow" and torch.get_default_dtype() is torch.float32)
    return [vision.ToTensor()], Form("tensor", True, True)


def _unscaled(kind: str) -> Callable[[Any, Form], Lowered]:
    def convert(step: Any, form: Form) -> Lowered:
        _require(form.kind == "pillow" or kind == "image")
        return [], form._replace(kind=kind)

    return convert


def _to_dtype(step: Any, form: Form) -> Lowered:
    _require(form.kind != "pillow")
    if step.dtype is (torch.float32 if form.floats else torch.uint8):
        return [], form
    _require(step.dtype is torch.float32)
    scale = 1 / 255 if getattr(step, "scale", True) else 1
    return [vision.Rescale(scale, 0)], form._replace(floats=True)


def _normalize(step: Any, form: Form) -> Lowered:
    _require(form.floats)
    mean, std = (np.array(values, float) for values in (step.mean, step.std))
    _require(mean.ndim < 2 and std.ndim < 2)
    means, stds = (values.tolist() for values in np.broadcast_arrays(mean, std))
    return [vision.Normalize(means, stds, not form.planar)], form


def _erase(step: Any, form: Form) -> Lowered:
    value = "random" if step.value is None else step.value
    _require(form.floats or (form.kind != "pillow" and not isinstance(value, str)))
    ratio = 1 / step.ratio[1], 1 / step.ratio[0]  # theirs is the height over the width
    erase = vision.RandomErasing(step.p, step.scale, ratio, value)
    return [erase] if form.planar else [vision.HWC2CHW(), erase], form._replace(planar=True)


_CONVERSIONS: dict[str | None, Callable[[Any, Form], Lowered]] = {
    "ConvertImageDtype": _to_dtype,
    "Normalize": _normalize,
    "PILToTensor": _unscaled("tensor"),
    "RandomErasing": _erase,
    "ToDtype": _to_dtype,
    "ToImage": _unscaled("image"),
    "ToPureTensor": lambda _, f: ([], f._replace(kind="tensor") if f.kind == "image" else f),
    "ToTensor": _to_tensor,
}
