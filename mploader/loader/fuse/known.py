"""Which of torchvision's and timm's transforms we can run, and what each is for."""

from __future__ import annotations

import enum
import functools
import sys
import types
from collections.abc import Callable, Hashable
from typing import NamedTuple

from PIL.Image import Image

from mploader.loader.fuse import steps, to_tensor
from mploader.loader.fuse.hooks import is_stock
from mploader.loader.fuse.steps import Step

V1, V2 = "torchvision.transforms", "torchvision.transforms.v2"
_METHODS = frozenset({"__call__", "forward", "get_params", "make_params", "transform"})
_HELPERS = (  # the modules whose functions the known steps would call
    *(f"{V1}.{name}" for name in ("functional", "_functional_pil", "_functional_tensor")),
    f"{V2}.functional",
    *(f"PIL.{name}" for name in ("Image", "ImageEnhance", "ImageOps")),
)


class Role(enum.Enum):
    GEOMETRY = enum.auto()
    COLOUR = enum.auto()
    ROUNDED = enum.auto()  # as colour, but only under ``fuse=True``
    SOMETIMES = enum.auto()
    TO_BYTES = enum.auto()  # an image becomes a uint8 tensor
    TO_FLOATS = enum.auto()
    VALUES = enum.auto()  # each value of a tensor is changed alone


class Known(NamedTuple):
    role: Role
    check: str
    prepare: steps.Prepare | None = None
    settings: Callable[[Step], Hashable] = lambda _: None  # what a tensor's values depend on


def normalization(step: Step) -> to_tensor.Normalization:
    return to_tensor.numbers(step.mean), to_tensor.numbers(step.std)


_OF_TENSORS = {
    "ConvertImageDtype": Known(Role.VALUES, "tensors", settings=lambda step: step.dtype),
    "MaybePILToTensor": Known(Role.TO_BYTES, "tensors"),
    "MaybeToTensor": Known(Role.TO_FLOATS, "tensors"),
    "Normalize": Known(Role.VALUES, "tensors", settings=normalization),
    "PILToTensor": Known(Role.TO_BYTES, "tensors"),
    "ToDtype": Known(Role.VALUES, "tensors", settings=lambda step: (step.dtype, step.scale)),
    "ToImage": Known(Role.TO_BYTES, "tensors"),
    "ToPureTensor": Known(Role.VALUES, "tensors"),
    "ToTensor": Known(Role.TO_FLOATS, "tensors"),
}
_RUNS = {Role.GEOMETRY: steps.GEOMETRY, Role.COLOUR: steps.COLOUR, Role.ROUNDED: steps.ROUNDED}


def review() -> None:
    """Look again for functions that the user has replaced."""
    _helpers_are_stock.cache_clear()
    of_class.cache_clear()


@functools.cache
def _helpers_are_stock() -> bool:
    scopes = (vars(sys.modules[name]) for name in _HELPERS if name in sys.modules)
    values = (value for scope in scopes for value in list(scope.values()))
    functions = [value for value in values if type(value) is types.FunctionType]
    return all(map(is_stock, [*functions, Image.crop, Image.resize, Image.transpose]))


@functools.lru_cache(256)
def of_class(kind: type) -> Known | None:
    """Only the library's own class is known, since a subclass may do anything."""
    place, name = kind.__module__, kind.__name__
    is_torchvision = place.startswith(f"{V1}.")
    if not (is_torchvision or place == "timm.data.transforms") or not _helpers_are_stock():
        return None
    if not all(is_stock(getattr(kind, method)) for method in _METHODS if method in dir(kind)):
        return None
    if name in _OF_TENSORS or not is_torchvision:
        return _OF_TENSORS.get(name)
    check = f"{'v2' if place.startswith(V2) else 'v1'}.{name}"
    if name == "RandomApply":
        return Known(Role.SOMETIMES, check)
    return next(
        (Known(role, check, runs[name]) for role, runs in _RUNS.items() if name in runs), None
    )


def known(step: Step) -> Known | None:
    """None also if the step has methods or hooks of its own."""
    if (found := of_class(type(step))) is None:  # type: ignore[arg-type]
        return None
    fields = vars(step)
    has_hooks = fields.get("_forward_hooks") or fields.get("_forward_pre_hooks")
    return None if has_hooks or not fields.keys().isdisjoint(_METHODS) else found


def is_preset(kind: type) -> bool:
    return (kind.__module__, kind.__name__) == (f"{V1}._presets", "ImageClassification")
