"""Our ``Compose``: it runs the steps that we know on our code, and calls any other as it is."""

from __future__ import annotations

import enum
import functools
import sys
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch.nn.modules import module

from mploader.loader.fuse import deferred, steps, to_tensor
from mploader.loader.fuse.hooks import Exactly, Hook, is_stock
from mploader.loader.fuse.pillow_calls import is_factor
from mploader.loader.fuse.session import Session
from mploader.loader.fuse.steps import ByteTensor, Step

V1, V2 = "torchvision.transforms", "torchvision.transforms.v2"
_METHODS = frozenset({"__call__", "forward", "get_params", "make_params", "transform"})
_HELPERS = (  # the modules whose functions the known steps would call
    *(f"{V1}.{name}" for name in ("functional", "_functional_pil", "_functional_tensor")),
    f"{V2}.functional",
    *(f"PIL.{name}" for name in ("Image", "ImageEnhance", "ImageOps")),
)
_GLOBAL_HOOKS = [getattr(module, f"_global_forward{kind}_hooks") for kind in ("", "_pre")]
_MODES = ("RGB", "L")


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
    run: steps.Run | None = None
    settings: Callable[[Step], Hashable] = lambda _: None  # what a tensor's values depend on


def _normalization(step: Step) -> Hashable:
    return to_tensor.numbers(step.mean), to_tensor.numbers(step.std)


_OF_TENSORS = {
    "ConvertImageDtype": Known(Role.VALUES, "tensors", settings=lambda step: step.dtype),
    "MaybePILToTensor": Known(Role.TO_BYTES, "tensors"),
    "MaybeToTensor": Known(Role.TO_FLOATS, "tensors"),
    "Normalize": Known(Role.VALUES, "tensors", settings=_normalization),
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
    return all(is_stock(value) for value in values if type(value) is types.FunctionType)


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


def _torch_is_plain() -> bool:
    """Whether torch computes as it does at the start, with no mode such as a default device."""
    is_watched = torch.overrides.has_torch_function_unary(None) or any(_GLOBAL_HOOKS)
    return torch.get_default_dtype() is torch.float32 and not is_watched


def _run(session: Session, chain: Sequence[Step], value: object) -> object:
    at = 0
    while at < len(chain):
        step, result = chain[at], None
        at += 1
        found = known(step) if isinstance(value, Image.Image) else None
        if found and _suits(session, value):
            result, at = _run_known(session, chain, at, found, value)
        value = step(value) if result is None else result[0]
    return value


def _run_known(
    session: Session, chain: Sequence[Step], at: int, found: Known, image: Any
) -> tuple[tuple[object] | None, int]:
    """Runs the step before ``at``, and maybe more. Returns the result and the next step's place."""
    role, step, result = found.role, chain[at - 1], None
    if found.run:
        if session.fuse if role is Role.ROUNDED else session.allows(found.check):
            result = found.run(session, step, image)
    elif role is Role.SOMETIMES:
        if is_factor(step.p) and session.allows(found.check):
            happens = steps.happens(step.p, not steps.is_v2(step))
            return (_run(session, list(step.transforms), image) if happens else image,), at
    elif role is not Role.VALUES:
        result, at = _as_tensor(session, chain, at - 1, found, image)
    return None if result is None else (result,), at


def _suits(session: Session, image: Any) -> bool:
    width, height = image.size
    return width > 0 and height > 0 and session.wakes(width * height) and _torch_is_plain()


def _as_tensor(
    session: Session, chain: Sequence[Step], at: int, first: Known, image: Image.Image
) -> tuple[object, int]:
    """Runs from the step that makes a tensor to the last that we know. Returns the next's place."""
    taken, at = [chain[at]], at + 1
    is_usual = image.mode in _MODES and session.allows("tensors")
    if not (is_usual and (picture := deferred.any_picture(session, image))):
        return None, at
    key: list[object] = [type(taken[0])]
    held, moves = ByteTensor(picture), first.role is Role.TO_BYTES and image.mode == "RGB"
    while at < len(chain) and (found := known(step := chain[at])):
        if found.role is Role.VALUES:
            try:
                hash(settings := (type(step), found.settings(step)))
            except (TypeError, ValueError):
                break
            key.append(settings)
            taken.append(step)
            moves = False
        elif not (
            moves
            and found.role is Role.GEOMETRY
            and found.run
            and steps.is_v2(step)
            and session.allows("v2 on tensors")
            and (moved := found.run(session, step, held))
        ):
            break
        else:
            held = moved
        at += 1

    def convert(value: Any) -> object:
        for each in taken:
            value = each(value)
        return value

    if table := to_tensor.table_of(tuple(key), image.mode, convert):
        is_view = held.has_gaps and table.dtype is torch.uint8 and not session.fuse
        make = table.view if is_view else table.tensor
        return make(held.picture, table.is_planar or held.is_planar or session.fuse), at
    return convert(deferred.image_of(held.picture, image.mode)), at


def _compose(session: Session, compose: Step, img: object) -> Exactly | None:
    chain = compose.transforms
    if not (isinstance(img, Image.Image) and type(chain) in (list, tuple) and chain):
        return None
    return Exactly((_run(session, chain, img),))


def _converted(
    session: Session, image: object, key: Hashable, convert: to_tensor.Convert
) -> torch.Tensor | None:
    if not (isinstance(image, Image.Image) and image.mode in _MODES and _suits(session, image)):
        return None
    table = session.allows("tensors") and to_tensor.table_of(key, image.mode, convert)
    if table and (picture := deferred.any_picture(session, image)):
        return table.tensor(picture, table.is_planar or session.fuse)
    return None


def _to_tensor(session: Session, pic: object) -> torch.Tensor | None:
    return _converted(session, pic, "to_tensor", sys.modules[f"{V1}.functional"].to_tensor)


def is_preset(kind: type) -> bool:
    return (kind.__module__, kind.__name__) == (f"{V1}._presets", "ImageClassification")


def _preset(session: Session, preset: Step, img: object) -> object:
    """What ``weights.transforms()`` gives for a classifier."""
    if not (isinstance(img, Image.Image) and _suits(session, img) and session.allows("preset")):
        return None
    try:
        key = "preset", _normalization(preset)
    except (TypeError, ValueError):
        return None
    functional = sys.modules[f"{V1}.functional"]

    def convert(image: Image.Image) -> object:
        floats = functional.convert_image_dtype(functional.pil_to_tensor(image), torch.float32)
        return functional.normalize(floats, preset.mean, preset.std)

    img = functional.resize(img, preset.resize_size, preset.interpolation, None, preset.antialias)
    cut = functional.center_crop(img, preset.crop_size)
    tensor = _converted(session, cut, key, convert)
    return convert(cut) if tensor is None else tensor


HOOKS = [
    Hook(f"{V1}.transforms", "Compose.__call__", _compose),
    Hook(f"{V2}._container", "Compose.forward", _compose),
    Hook(f"{V1}.functional", "to_tensor", _to_tensor),
    Hook(f"{V1}._presets", "ImageClassification.forward", _preset),
]
