"""Times a torch dataset's samples, transforms and collation, on our engine or on torch's."""

from __future__ import annotations

import contextlib
import inspect
import weakref
from collections.abc import Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any, cast

import torch
from torch.utils.data import ConcatDataset, Dataset, Subset, default_collate, default_convert

from mploader.loader import torch_private
from mploader.loader.bad_samples.iterator import locate
from mploader.loader.collate import collate
from mploader.loader.pipelines import PipelineBatches
from mploader.profiling import recorder, stage_names
from mploader.profiling.patches import Function, probe_patches
from mploader.profiling.recorder import clock, local
from mploader.workers.spans import COLLATE, COLLATION, HAND_OVER, TRANSFORM, F, Stage, reading

_DEEPEST = 8
_sampled: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def install() -> None:
    probe_patches.wrap(*torch_private.FETCHER_MAKER, _probing_torch)
    probe_patches.wrap(ForkingPickler, "loads", _receiving)


def _receiving(loads: Function) -> Function:
    """Times the consumer's calls alone. A worker's bring only keys, which are small."""
    timed = recorder.timed(loads, HAND_OVER)

    def call(*args: Any, **kwargs: Any) -> Any:
        return (timed if local.watch.worker == recorder.IN_CONSUMER else loads)(*args, **kwargs)

    return call


def _probing_torch(create: Function) -> Function:
    def create_fetcher(*args: object) -> object:
        fetcher = create(*args)
        if not isinstance(fetcher.dataset, PipelineBatches):
            fetcher.collate_fn = timed_collate(fetcher.collate_fn)
            fetcher.fetch = probed_fetch(fetcher.fetch, fetcher.dataset, True)
        return fetcher

    return create_fetcher


def timed_collate(function: F) -> F:
    stock = function in (collate, default_collate, default_convert)
    stage = COLLATION if stock else (COLLATE, f"collation ({stage_names.step_name(function)})")
    return recorder.timed(function, stage)


def _reading(dataset: Any) -> Stage:
    return reading(type(next(_leaves(dataset), dataset)).__name__)


def _leaves(dataset: Any) -> Iterator[Any]:
    if isinstance(dataset, Subset):
        yield from _leaves(dataset.dataset)
    elif isinstance(dataset, ConcatDataset):
        for part in dataset.datasets:
            yield from _leaves(part)
    else:
        yield dataset


def probed_fetch(get: F, dataset: object, by_step: bool) -> F:
    """Steps are swapped for timed ones only during a fetch, so the user never meets those."""
    if isinstance(dataset, PipelineBatches):  # a pipeline marks its own spans
        return get
    for leaf in _leaves(dataset):
        if inspect.isfunction(getattr(type(leaf), "__getitem__", None)):
            with contextlib.suppress(TypeError):  # it has no weak references
                _sampled[id(leaf)] = leaf
                probe_patches.wrap(type(leaf), "__getitem__", _sampling)
    places = list(_steps_of_dataset(dataset, set(), 0)) if by_step else []
    swaps = [(holder, key, holder[key], _TimedStep(holder[key])) for holder, key in places]
    timed = recorder.timed(get, _reading(dataset))

    def fetch_batch(keys: Any) -> Any:
        for holder, key, step, stand_in in swaps:
            _swap(holder, key, step, stand_in)
        try:
            return timed(keys)
        finally:
            for holder, key, step, stand_in in swaps:
                _swap(holder, key, stand_in, step)

    return cast(F, fetch_batch)


def _swap(holder: Any, key: Any, old: Any, new: Any) -> None:
    with contextlib.suppress(LookupError):  # the user has changed the steps since
        if holder[key] is old:
            holder[key] = new


def _sampling(get: Function) -> Function:
    def __getitem__(dataset: Any, key: Any) -> Any:
        watch = local.watch
        if watch.in_sample or watch.stage is None:
            return get(dataset, key)
        watch.in_sample, began = True, clock()
        try:
            return get(dataset, key)
        finally:
            watch.in_sample = False
            if (seconds := clock() - began) > watch.floor and id(dataset) in _sampled:
                watch.note_sample(seconds, locate(dataset, key)[1], "")

    return __getitem__


def _steps_of_dataset(dataset: Any, seen: set[int], depth: int) -> Iterator[tuple[Any, Any]]:
    """Each step as a container and a key, in this dataset and those that it wraps."""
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


def _inner_steps(step: Any) -> Any:
    if isinstance(step, torch.nn.Sequential):
        return torch_private.steps_of(step) if type(step) is torch.nn.Sequential else None
    inner = getattr(step, "__dict__", {}).get("transforms")
    return inner if callable(step) and isinstance(inner, list) else None


def _keys(holder: Any) -> list[tuple[Any, Any]]:
    return [(holder, key) for key in (holder if isinstance(holder, dict) else range(len(holder)))]


def _steps_at(holder: Any, key: Any, seen: set[int]) -> Iterator[tuple[Any, Any]]:
    step = holder[key]
    if (inner := _inner_steps(step)) is None:
        if callable(step) and not inspect.isclass(step) and type(step) is not _TimedStep:
            yield holder, key
    elif id(inner) not in seen:
        seen.add(id(inner))
        for place in _keys(inner):
            yield from _steps_at(*place, seen)


class _TimedStep:
    """Passes for its step, in case ``__getitem__`` looks at that or changes it."""

    __slots__ = ("_stage", "_step")

    def __init__(self, step: Any) -> None:
        object.__setattr__(self, "_step", step)
        object.__setattr__(self, "_stage", (TRANSFORM, stage_names.step_name(step)))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        watch = local.watch
        before = watch.switch(self._stage)
        try:
            return self._step(*args, **kwargs)
        finally:
            watch.switch(before)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._step, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._step, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _itself, (self._step,)

    def __repr__(self) -> str:
        return repr(self._step)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._step)


def _itself(step: Any) -> Any:
    return step
