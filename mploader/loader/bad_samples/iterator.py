"""A loader's iterator for ``on_error="replace"`` and ``"skip"``, which keeps the count."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import operator
import os
import reprlib
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset

from mploader import checks, ranks
from mploader.config import ErrorSamplesMode
from mploader.loader import torch_private
from mploader.loader.bad_samples.collated import Collated
from mploader.loader.bad_samples.fetch import BadSampleFetchSpec
from mploader.loader.epoch_progress import option, samplers_of
from mploader.loader.fetch import FetchSpec
from mploader.loader.iterators import LoaderIterator
from mploader.loader.pipelines import PipelineBatches
from mploader.plan.bad_samples.bisect import Gap
from mploader.plan.bad_samples.budget import ErrorBudget
from mploader.plan.bad_samples.log import Log
from mploader.plan.bad_samples.policy import BadSamplePolicy, Fault
from mploader.plan.cursor import Rebatcher

_MODES = {
    None: None,
    "raise": ErrorSamplesMode.RETURN,
    "replace": ErrorSamplesMode.REPLACE,
    "skip": ErrorSamplesMode.SKIP,
}
_PATH_LISTS = ("samples", "imgs", "images", "files", "paths", "filenames", "image_paths", "items")


def mode_of(on_error: str | None) -> ErrorSamplesMode | None:
    return _MODES[checks.choice("on_error", on_error, _MODES)]


def policy_of(loader: DataLoader[Any]) -> BadSamplePolicy | None:
    """Ranks must take equal steps, and ``drop_last`` asks for batches of one size."""

    def keeps_count() -> bool:
        samplers = samplers_of(loader)
        if ranks.place().world > 1 or any(getattr(s, "num_replicas", 1) > 1 for s in samplers):
            return True
        is_stream = isinstance(loader.dataset, IterableDataset)
        return not is_stream and bool(getattr(loader.batch_sampler, "drop_last", False))

    if isinstance(loader.dataset, PipelineBatches):  # which sees to its own
        return None
    return BadSamplePolicy.of(mode_of(option(loader, "on_error")), keeps_count)


def log_of(loader: DataLoader[Any]) -> Log:
    return vars(loader).setdefault("_bad_samples", Log())


def locate(dataset: Any, key: Any) -> tuple[str | None, str]:
    """A sample's path, if the dataset lists them under a usual name, and how to name it."""
    shown = int(key) if hasattr(key, "__index__") and not getattr(key, "ndim", 0) else key
    where = f"index {reprlib.repr(shown)} of {type(dataset).__name__}"
    with contextlib.suppress(LookupError, TypeError, StopIteration):
        while isinstance(dataset, Subset | ConcatDataset):
            dataset, key = _beneath(dataset, key)
    for name in _PATH_LISTS:
        with contextlib.suppress(LookupError, TypeError):
            if isinstance(listed := vars(dataset)[name], list | tuple):
                item = listed[key][0] if isinstance(listed[key], list | tuple) else listed[key]
                path = os.fsdecode(item if isinstance(item, str | os.PathLike) else None)[:500]  # type: ignore[arg-type]
                return path, f"{path} ({where})"
    return None, where


def _beneath(dataset: Any, key: Any) -> tuple[Any, Any]:
    if isinstance(dataset, Subset):
        return dataset.dataset, dataset.indices[key]
    parts = zip(dataset.datasets, [0, *dataset.cumulative_sizes], strict=False)
    return next((part, key - start) for part, start in parts if key - start < len(part))


class BadSampleIterator(LoaderIterator):
    """Counts the gaps that the workers give, and closes them. Without a policy it does nothing."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.policy: Any = policy_of(loader)
        self._log = log_of(loader)
        self._samples = loader.sampler if loader.batch_size or not loader.batch_sampler else None
        self._budget: ErrorBudget | None = None  # from the epoch's first fault on
        self._refills = False
        super().__init__(loader)

    def _adapted(self, spec: FetchSpec) -> FetchSpec:
        spec = super()._adapted(spec)
        if self.policy is None:
            return spec
        self._progress.offers_spares = self.policy.replaces and not spec.is_stream
        # Another collate's batches cannot be taken apart, and another sampler's belong together.
        plain = spec.is_default and spec.batch_size and torch_private.rules_are_stock()
        self._refills = bool(plain) and not self.policy.replaces and not spec.is_stream
        given = {f.name: getattr(spec, f.name) for f in dataclasses.fields(spec) if f.init}
        return BadSampleFetchSpec(**given, policy=self.policy)

    def _begin_epoch(self) -> Iterator[Any]:
        self._budget = None
        return super()._begin_epoch()

    def _end_epoch(self) -> None:
        budget, self._budget = self._budget, None
        super()._end_epoch()
        if budget:
            budget.finish(self._progress.taken * self._batch_size)

    def _next_batch(self) -> Any:
        progress, size = self._progress, self._spec.batch_size or 0
        if progress.left_over is None:
            batch = self._next_unwrapped()
            if not (self._refills and self._budget and 0 < len(Collated(batch)) < size):
                return batch
            progress.left_over = batch
        following = map(operator.call, itertools.repeat(self._next_unwrapped))
        batches = map(Collated, itertools.chain([progress.left_over], following))
        samples = Rebatcher(batches, Collated.join, Collated.fits)
        try:
            full = samples.exactly(size)
        finally:
            progress.left_over = rest.detached() if (rest := samples.unread()) else None
        assert full is not None
        return torch_private.pinned(full.batch, self.pin_device) if self.pins else full.batch

    def _next_unwrapped(self) -> Any:
        while type(batch := super()._next_batch()) is Gap:
            budget = self._budget or self._start_budget(batch.size)
            if made := budget.note(batch, self._progress.taken * self._batch_size):
                return made[0]
            if self.policy.replaces and not self._spec.is_stream:
                budget.raise_unfilled()
        if self._budget:
            self._budget.note_good()
        return batch

    def _start_budget(self, batch_size: int) -> ErrorBudget:
        # It must not refer to the iterator, which ends as soon as nothing does.
        report = partial(self._log.report, self.policy, partial(_locate_fault, self.dataset))
        self._batch_size = batch_size
        self._budget = ErrorBudget(self.policy, self._total(batch_size), report)
        return self._budget

    def _total(self, batch_size: int) -> int | None:
        """The samples in this process's epoch, if that can be told."""
        with contextlib.suppress(TypeError, NotImplementedError):
            if self._spec.is_stream:
                return len(self.dataset)
            if self._samples is None:
                return len(self.index_sampler) * batch_size
            return len(self._samples)  # type: ignore[arg-type]
        return None


def _locate_fault(dataset: object, fault: Fault) -> tuple[str | None, str, object]:
    file, record = (None, fault.record) if fault.record else locate(dataset, fault.at)
    return file, record, fault.at
