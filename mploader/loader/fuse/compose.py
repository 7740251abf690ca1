"""Our ``Compose``: it runs the steps that we know on our code, and calls any other as it is."""

from __future__ import annotations

import copy
import functools
import math
import operator
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.nn.modules import module

from mploader.imaging.pictures import Picture
from mploader.loader.fuse import deferred, pending, steps
from mploader.loader.fuse.hooks import Exactly, Hook
from mploader.loader.fuse.known import V1, V2, Known, Role, known, normalization, of_class
from mploader.loader.fuse.lookup_table import Table
from mploader.loader.fuse.pillow_calls import is_factor
from mploader.loader.fuse.session import Session
from mploader.loader.fuse.steps import ByteTensor, Frame, Move, Step
from mploader.loader.fuse.to_tensor import Conversion

_GLOBAL_HOOKS = [getattr(module, f"_global_forward{kind}_hooks") for kind in ("", "_pre")]
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_MODES = ("RGB", "L")
_MOST_RUNS = 256  # a dataset may make new steps for each sample
_MOST_HELD_BYTES = 512 << 10  # of the source that one sample keeps until it is collated


def _suits(image: Image.Image) -> bool:
    """Whether it has pixels, and torch has no mode such as a default device or another dtype."""
    is_watched = torch.overrides.has_torch_function_unary(None) or any(_GLOBAL_HOOKS)
    return 0 not in image.size and torch.get_default_dtype() is torch.float32 and not is_watched


def _through(chain: Sequence[Step], value: object) -> object:
    for step in chain:
        value = step(value)
    return value


class _Settings:
    """What some steps held when they were prepared. A dataset may change them at any time."""

    def __init__(self, chain: Sequence[Step]) -> None:
        self._chain = chain
        self._fields = [
            {
                name: copy.copy(value) if type(value) is list or name in _HOOKS else value
                for name, value in vars(step).items()
            }
            for step in chain
        ]
        values = (value for fields in self._fields for value in fields.values())
        self._arrays = [(v, v.tolist()) for v in values if isinstance(v, torch.Tensor | np.ndarray)]

    def hold_for(self, chain: Sequence[Step]) -> bool:
        if not all(map(operator.is_, chain, self._chain)):
            return False
        for array, values in self._arrays:
            if array.tolist() != values:
                return False
        try:
            return list(map(vars, self._chain)) == self._fields
        except (RuntimeError, ValueError):  # an array has taken a field's place
            return False


class _Run:
    """The first steps of a chain, with their options checked once for all images.

    It is one change of colour; or crops, resizes and flips, and then any steps that make a tensor.
    """

    def __init__(self, session: Session, chain: Sequence[Step]) -> None:
        self._session, self._taken = session, list[Step]()
        self._moves: list[tuple[Step, Move]] = []
        self._tensor_moves: list[Move] = []
        self._conversions: list[Conversion] = []  # by the first such step, and by all of them
        found = known(chain[0])
        if found and found.role in (Role.COLOUR, Role.ROUNDED):
            self._take_move(chain[0], found)
        else:
            self._take_geometry(chain)
        self.length = len(self._taken)
        self.settings = _Settings(self._taken or chain[:1])

    def _take_move(self, step: Step, found: Known) -> bool:
        session = self._session
        is_allowed = session.fuse if found.role is Role.ROUNDED else session.allows(found.check)
        if move := is_allowed and found.prepare and found.prepare(session, step):
            self._moves.append((step, move))
            self._taken.append(step)
        return bool(move)

    def _take_geometry(self, chain: Sequence[Step]) -> None:
        for at, step in enumerate(chain):
            if not (found := known(step)):
                return
            if found.role in (Role.TO_BYTES, Role.TO_FLOATS) and self._session.allows("tensors"):
                self._take_tensor_steps(chain[at:], found.role is Role.TO_BYTES)
            if found.role is not Role.GEOMETRY or not self._take_move(step, found):
                return

    def _take_tensor_steps(self, chain: Sequence[Step], has_bytes: bool) -> None:
        session, converting, normalizations = self._session, [chain[0]], []
        key: list[object] = [type(chain[0])]
        self._taken.append(chain[0])
        for step in chain[1:]:
            if not (found := known(step)):
                break
            if found.role is Role.VALUES:
                try:
                    hash(settings := (type(step), found.settings(step)))
                except (TypeError, ValueError):
                    break
                key.append(settings)
                converting.append(step)
                normalizations += [normalization(step)] if found.settings is normalization else []
                has_bytes = False
            elif move := (
                has_bytes
                and found.role is Role.GEOMETRY
                and found.prepare
                and steps.suits_tensors(step)
                and session.allows("v2 on tensors")
                and found.prepare(session, step)
            ):
                self._tensor_moves.append(move)
            else:
                break
            self._taken.append(step)
        self._conversions = [
            Conversion(tuple(key[:1]), functools.partial(_through, converting[:1])),
            Conversion(tuple(key), functools.partial(_through, converting), normalizations),
        ]

    def __call__(self, image: Image.Image, is_last: bool) -> object:
        session, mode = self._session, image.mode
        held: Any = image
        converts = self._conversions and mode in _MODES
        if converts and (picture := deferred.picture_of(session, image)):
            held = Frame(session, picture, mode)
        for step, move in self._moves:
            moved = move(held)
            held = step(held.image() if type(held) is Frame else held) if moved is None else moved
        if type(held) is Frame:
            picture = held.picture
        elif not (converts and (picture := deferred.any_picture(session, held))):
            return _through(self._taken[len(self._moves) :], held)
        if session.fuse and not self._tensor_moves and (table := self._conversions[1].table(mode)):
            return _fused(session, table, picture, is_last)
        return self._tensor(picture, mode, is_last)

    def _tensor(self, picture: Picture, mode: str, is_last: bool) -> object:
        held, conversion, rest = ByteTensor(picture), self._conversions[1], []
        for at, move in enumerate(self._tensor_moves, len(self._moves) + 1):
            if mode != "RGB" or (moved := move(held)) is None:
                conversion, rest, is_last = self._conversions[0], self._taken[at:], False
                break
            held = moved
        if not (table := conversion.table(mode)):
            tensor = conversion.convert(deferred.image_of(held.picture, mode))
        elif self._session.fuse:
            tensor = _fused(self._session, table, held.picture, is_last)
        else:
            make = table.view if held.has_gaps and table.dtype is torch.uint8 else table.tensor
            tensor = make(held.picture, table.is_planar or held.is_planar)
        return _through(rest, tensor) if rest else tensor


def _fused(session: Session, table: Table, picture: Picture, may_wait: bool) -> torch.Tensor:
    """The tensor under ``fuse=True``, which is left for collation to compute if it can be."""
    if not may_wait or table.arithmetic is None or table in session.pending.used_early:
        return table.tensor(picture, True)
    if picture.source_bytes() > _MOST_HELD_BYTES:
        picture.pixels()
    return session.pending.tensor(table, picture)


def _run(session: Session, chain: Sequence[Step], value: Any) -> object:
    at, runs = 0, session.runs
    while at < len(chain):
        step = chain[at]
        found = isinstance(value, Image.Image) and of_class(type(step))  # type: ignore[arg-type]
        if found and found.role is Role.SOMETIMES:
            value, at = _sometimes(session, step, value), at + 1
            continue
        if found and _suits(value):
            rest, key = chain[at:], (id(step), id(chain[-1]), len(chain) - at)
            if not (run := runs.get(key)) or not run.settings.hold_for(rest):
                if len(runs) >= _MOST_RUNS:
                    runs.clear()
                run = runs[key] = _Run(session, rest)
            if run.length:
                value, at = run(value, run.length == len(rest)), at + run.length
                continue
        value, at = step(pending.settled(value)), at + 1
    return value


def _sometimes(session: Session, step: Step, image: Image.Image) -> object:
    found = known(step)
    if not (found and _suits(image) and is_factor(step.p) and session.allows(found.check)):
        return step(image)
    happens = steps.happens(step.p, not steps.is_v2(step))
    return _run(session, list(step.transforms), image) if happens else image


def _wakes(session: Session, image: object) -> bool:
    return isinstance(image, Image.Image) and session.wakes(math.prod(image.size))


def _compose(session: Session, compose: Step, img: object) -> Exactly | None:
    chain = compose.transforms
    if not (type(chain) in (list, tuple) and chain and _wakes(session, img)):
        return None
    return Exactly((_run(session, chain, img),))


def _converted(session: Session, image: Any, conversion: Conversion) -> torch.Tensor | None:
    if not (_wakes(session, image) and image.mode in _MODES and _suits(image)):
        return None
    table = session.allows("tensors") and conversion.table(image.mode)
    if not (table and (picture := deferred.any_picture(session, image))):
        return None
    if session.fuse:
        return _fused(session, table, picture, True)
    return table.tensor(picture, table.is_planar)


def _to_tensor(session: Session, pic: object) -> torch.Tensor | None:
    theirs = sys.modules[f"{V1}.functional"].to_tensor
    return _converted(session, pic, Conversion("to_tensor", theirs))


def _preset(session: Session, preset: Step, img: Any) -> object:
    """What ``weights.transforms()`` gives for a classifier."""
    if not (_wakes(session, img) and _suits(img) and session.allows("preset")):
        return None
    try:
        settings = normalization(preset)
    except (TypeError, ValueError):
        return None
    functional = sys.modules[f"{V1}.functional"]

    def convert(image: Image.Image) -> object:
        floats = functional.convert_image_dtype(functional.pil_to_tensor(image), torch.float32)
        return functional.normalize(floats, preset.mean, preset.std)

    img = functional.resize(img, preset.resize_size, preset.interpolation, None, preset.antialias)
    cut = functional.center_crop(img, preset.crop_size)
    tensor = _converted(session, cut, Conversion(("preset", settings), convert, [settings]))
    return convert(cut) if tensor is None else tensor


def _before_v2(session: Session, _: Step, *inputs: object) -> None:
    """These choose options such as ``fill`` by the exact class of each input."""
    if session.pending.alive:
        pending.all_settled(inputs)


HOOKS = [
    Hook(f"{V1}.transforms", "Compose.__call__", _compose),
    Hook(f"{V2}._container", "Compose.forward", _compose),
    Hook(f"{V2}._transform", "Transform.forward", _before_v2),
    Hook(f"{V1}.functional", "to_tensor", _to_tensor),
    Hook(f"{V1}._presets", "ImageClassification.forward", _preset),
]
