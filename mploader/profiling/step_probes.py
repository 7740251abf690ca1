"""Finds a torch dataset's transforms, and swaps them for timed ones while a batch is fetched."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Collection, Iterator, MutableMapping
from typing import NamedTuple, cast

import torch
from torch.utils.data import Dataset

from mploader.loader import torch_private
from mploader.loader.fuse.session import current
from mploader.profiling import stage_names
from mploader.profiling.patches import Function
from mploader.profiling.recorder import local
from mploader.workers.spans import TRANSFORM, Stage

# A step is at ``holder[key]``: in a list, an object's attributes, or a ``Sequential``'s modules.
_Holder = MutableMapping[str | int, object]
_Place = tuple[_Holder, str | int]

_LIBRARIES = ("torchvision", "timm")
_DEEPEST = 8


class Swap(NamedTuple):
    holder: _Holder
    key: str | int
    step: object
    stand_in: object


@contextlib.contextmanager
def swapped(swaps: list[Swap]) -> Iterator[None]:
    for holder, key, step, stand_in in swaps:
        _swap(holder, key, step, stand_in)
    try:
        yield
    finally:
        for holder, key, step, stand_in in swaps:
            _swap(holder, key, stand_in, step)


def _swap(holder: _Holder, key: str | int, old: object, new: object) -> None:
    with contextlib.suppress(LookupError):  # the user has changed the steps since
        if holder[key] is old:
            holder[key] = new


def swaps_for(dataset: object) -> list[Swap]:
    """One for each step, and one for each ``Compose`` that our image kernels could run."""
    places = list(_steps_of_dataset(dataset, set(), 0))
    leaves = [(holder, key) for holder, key in places if _inner_steps(holder[key]) is None]
    swaps = [Swap(holder, key, holder[key], _TimedStep(holder[key])) for holder, key in leaves]
    for holder, key in places:
        if _is_compose(step := holder[key]) and (ours := _for_kernels(step, swaps)):
            swaps.append(Swap(holder, key, step, _TimedCompose(step, ours)))
    return swaps


def _is_compose(step: object) -> bool:
    return type(step).__name__ == "Compose" and type(step).__module__.startswith("torchvision.")


def _for_kernels(chain: object, swaps: list[Swap]) -> list[Swap]:
    """Swaps that put back those steps of a chain that our kernels know."""
    from mploader.loader.fuse.known import known

    found, steps = [], _inner_steps(chain)
    for holder, key in _keys(steps or []):
        if known(step := cast(Function, holder[key])):
            own = (swap for swap in swaps if swap.holder is holder and swap.key == key)
            found += [Swap(holder, key, swap.stand_in, step) for swap in own]
            found += _for_kernels(step, swaps)
    return found


def library_steps(dataset: object) -> frozenset[str]:
    """The names of the stages that are torchvision's or timm's own transforms."""
    found = (holder[key] for holder, key in _steps_of_dataset(dataset, set(), 0))
    steps = (step for step in found if _inner_steps(step) is None)
    own = (step for step in steps if type(step).__module__.partition(".")[0] in _LIBRARIES)
    return frozenset(stage_names.step_name(step) for step in own if not hasattr(step, "lambd"))


def _steps_of_dataset(dataset: object, seen: set[int], depth: int) -> Iterator[_Place]:
    """The place of each step and chain of steps, in this dataset and those that it wraps."""
    if id(dataset) in seen or depth > _DEEPEST:
        return
    seen.add(id(dataset))
    attributes = getattr(dataset, "__dict__", {})
    for name, value in list(attributes.items()):
        listed = isinstance(value, list) and len(value) > 0
        if isinstance(value, Dataset):
            yield from _steps_of_dataset(value, seen, depth + 1)
        elif listed and name == "datasets":
            for part in value:
                yield from _steps_of_dataset(part, seen, depth + 1)
        elif type(value).__name__ == "StandardTransform":  # holds the same two steps again
            yield from _steps_of_dataset(value, seen, depth + 1)
        elif "transform" in name or "augment" in name or _inner_steps(value) is not None:
            for holder, key in _keys(value) if listed else [(attributes, name)]:
                yield from _steps_at(holder, key, seen)


def _inner_steps(step: object) -> Collection[object] | None:
    if isinstance(step, torch.nn.Sequential):
        return torch_private.steps_of(step) if type(step) is torch.nn.Sequential else None
    inner = getattr(step, "__dict__", {}).get("transforms")
    return inner if callable(step) and isinstance(inner, list) else None


def _keys(holder: Collection[object]) -> list[_Place]:
    keys = holder if isinstance(holder, dict) else range(len(holder))
    return [(cast(_Holder, holder), key) for key in keys]


def _steps_at(holder: _Holder, key: str | int, seen: set[int]) -> Iterator[_Place]:
    step = holder[key]
    if type(step) in (_TimedStep, _TimedCompose) or not callable(step) or inspect.isclass(step):
        return
    yield holder, key
    if (inner := _inner_steps(step)) is not None and id(inner) not in seen:
        seen.add(id(inner))
        for place in _keys(inner):
            yield from _steps_at(*place, seen)


class _TimedStep:
    """Passes for its step, in case ``__getitem__`` looks at that or changes it."""

    __slots__ = ("_stage", "_step")
    _stage: Stage
    _step: Function

    def __init__(self, step: object) -> None:
        object.__setattr__(self, "_step", step)
        object.__setattr__(self, "_stage", (TRANSFORM, stage_names.step_name(step)))

    def __call__(self, *args: object, **kwargs: object) -> object:
        watch = local.watch
        before = watch.switch(self._stage)
        try:
            return self._step(*args, **kwargs)
        finally:
            watch.switch(before)

    def __getattr__(self, name: str) -> object:
        return getattr(self._step, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._step, name, value)

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return _itself, (self._step,)

    def __repr__(self) -> str:
        return repr(self._step)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._step)


class _TimedCompose(_TimedStep):
    """Our kernels run several steps as one, and only if they meet the steps themselves."""

    __slots__ = ("_put_back",)
    _put_back: list[Swap]

    def __init__(self, step: object, put_back: list[Swap]) -> None:
        super().__init__(step)
        names = dict.fromkeys(stage_names.step_name(swap.stand_in) for swap in put_back)
        object.__setattr__(self, "_stage", (TRANSFORM, " + ".join(names) + ", fused"))
        object.__setattr__(self, "_put_back", put_back)

    def __call__(self, *args: object, **kwargs: object) -> object:
        is_image = len(args) == 1 and isinstance(args[0], sys.modules["PIL.Image"].Image)
        if current.session is None or not is_image:
            return self._step(*args, **kwargs)
        with swapped(self._put_back):
            return super().__call__(*args, **kwargs)


def _itself(step: object) -> object:
    return step
