"""Times a torch dataset's samples, transforms and collation, on our engine or on torch's."""

from __future__ import annotations

import contextlib
import inspect
import weakref
from collections.abc import Collection, Iterator, MutableMapping
from multiprocessing.reduction import ForkingPickler
from typing import cast

import torch
from torch.utils.data import (
    ConcatDataset,
    Dataset,
    IterableDataset,
    Subset,
    TensorDataset,
    default_collate,
    default_convert,
)

from mploader.loader import torch_private
from mploader.loader.bad_samples.iterator import locate
from mploader.loader.collate import collate
from mploader.loader.pipelines import PipelineBatches
from mploader.profiling import decoder_probes, recorder, stage_names
from mploader.profiling.patches import Function, probe_patches
from mploader.profiling.recorder import clock, local
from mploader.workers.spans import COLLATE, COLLATION, HAND_OVER, TRANSFORM, F, Stage, reading

# A step is at ``holder[key]``: in a list, an object's attributes, or a ``Sequential``'s modules.
_Holder = MutableMapping[str | int, object]
_Place = tuple[_Holder, str | int]

_LIBRARIES = ("torchvision", "timm")
_DEEPEST = 8
_sampled: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()


def install() -> None:
    probe_patches.wrap(*torch_private.FETCHER_MAKER, _probing_torch)
    probe_patches.wrap(ForkingPickler, "loads", _receiving)


def _receiving(loads: Function) -> Function:
    """Times the consumer's calls alone. A worker's bring only keys, which are small."""
    timed = recorder.timed(loads, HAND_OVER)

    def call(*args: object, **kwargs: object) -> object:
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


def _reading(dataset: object) -> Stage:
    return reading(type(next(_leaves(dataset), dataset)).__name__)


def _leaves(dataset: object) -> Iterator[object]:
    if isinstance(dataset, Subset):
        yield from _leaves(dataset.dataset)
    elif isinstance(dataset, ConcatDataset):
        for part in dataset.datasets:
            yield from _leaves(part)
    else:
        yield dataset


def reads_one_by_one(dataset: object) -> bool:
    """Whether the user's ``__getitem__`` is called for each sample."""
    return all(
        inspect.isfunction(getattr(type(leaf), "__getitem__", None))
        and not isinstance(leaf, IterableDataset | TensorDataset)
        and not hasattr(leaf, "__getitems__")
        for leaf in _leaves(dataset)
    )


def library_steps(dataset: object) -> frozenset[str]:
    """The names of the stages that are torchvision's or timm's own transforms."""
    steps = (holder[key] for holder, key in _steps_of_dataset(dataset, set(), 0))
    own = (step for step in steps if type(step).__module__.partition(".")[0] in _LIBRARIES)
    return frozenset(stage_names.step_name(step) for step in own if not hasattr(step, "lambd"))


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
    stage = _reading(dataset)
    timed = recorder.timed(get, stage)
    decoder_probes.install()

    def fetch_batch(keys: object) -> object:
        for holder, key, step, stand_in in swaps:
            _swap(holder, key, step, stand_in)
        watch = local.watch
        outer, watch.reading = watch.reading, stage
        try:
            return timed(keys)
        finally:
            watch.reading = outer
            for holder, key, step, stand_in in swaps:
                _swap(holder, key, stand_in, step)

    return cast(F, fetch_batch)


def _swap(holder: _Holder, key: str | int, old: object, new: object) -> None:
    with contextlib.suppress(LookupError):  # the user has changed the steps since
        if holder[key] is old:
            holder[key] = new


def _sampling(get: Function) -> Function:
    def __getitem__(dataset: object, key: object) -> object:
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


def _steps_of_dataset(dataset: object, seen: set[int], depth: int) -> Iterator[_Place]:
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
    if (inner := _inner_steps(step)) is None:
        if type(step) is not _TimedStep and callable(step) and not inspect.isclass(step):
            yield holder, key
    elif id(inner) not in seen:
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


def _itself(step: object) -> object:
    return step
