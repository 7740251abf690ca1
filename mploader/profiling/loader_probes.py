"""Times a torch dataset's samples, transforms and collation, on our engine or on torch's."""

from __future__ import annotations

import contextlib
import inspect
import weakref
from collections.abc import Iterator
from multiprocessing.reduction import ForkingPickler
from typing import cast

from torch.utils.data import (
    ConcatDataset,
    IterableDataset,
    Subset,
    TensorDataset,
    default_collate,
    default_convert,
)

from mploader.loader import torch_private
from mploader.loader.collate import collate
from mploader.loader.pipelines import PipelineBatches
from mploader.loader.sample_names import locate
from mploader.profiling import decoder_probes, recorder, stage_names, step_probes
from mploader.profiling.patches import Function, probe_patches
from mploader.profiling.recorder import clock, local
from mploader.workers.spans import COLLATE, COLLATION, HAND_OVER, F, Stage, reading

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
            fetcher.fetch = probed_fetch(fetcher.fetch, fetcher.dataset)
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


def probed_fetch(get: F, dataset: object) -> F:
    """Steps are swapped for timed ones only during a fetch, so the user never meets those."""
    if isinstance(dataset, PipelineBatches):  # a pipeline marks its own spans
        return get
    for leaf in _leaves(dataset):
        if inspect.isfunction(getattr(type(leaf), "__getitem__", None)):
            with contextlib.suppress(TypeError):  # it has no weak references
                _sampled[id(leaf)] = leaf
                probe_patches.wrap(type(leaf), "__getitem__", _sampling)
    swaps = step_probes.swaps_for(dataset)
    stage = _reading(dataset)
    timed = recorder.timed(get, stage)
    decoder_probes.install()

    def fetch_batch(keys: object) -> object:
        watch = local.watch
        outer, watch.reading = watch.reading, stage
        try:
            with step_probes.swapped(swaps):
                return timed(keys)
        finally:
            watch.reading = outer

    return cast(F, fetch_batch)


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
