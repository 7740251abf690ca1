"""A loader's iterator for ``on_error="replace"`` and ``"skip"``, which keeps the count."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import reprlib
from collections.abc import Iterator
from typing import Any

from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset

from mploader import checks, ranks
from mploader.config import ErrorSamplesMode
from mploader.loader import torch_private
from mploader.loader.bad_samples import full_batches
from mploader.loader.bad_samples.fetch import BadSampleFetchSpec, BatchWithFaults
from mploader.loader.epoch_progress import option, samplers_of
from mploader.loader.fetch import FetchSpec
from mploader.loader.iterators import LoaderIterator
from mploader.loader.pipelines import PipelineBatches
from mploader.plan.bad_samples.log import BadSample, Log
from mploader.plan.bad_samples.policy import BadSamplePolicy, ErrorBudget, Fault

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
    """Counts and unwraps what the workers salvage. Without a policy it does nothing."""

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
            if not (self._refills and self._budget and 0 < full_batches.length(batch) < size):
                return batch
            progress.left_over = batch
        while full_batches.length(progress.left_over) < size:
            try:
                following = self._next_unwrapped()
            except StopIteration:
                break
            batch, rest = full_batches.refilled(progress.left_over, following, size)
            if rest is not None:
                return self._hand_out(batch, rest)
            progress.left_over = batch
        return self._hand_out(progress.left_over, None)

    def _hand_out(self, batch: Any, rest: Any) -> Any:
        self._progress.left_over = rest
        return torch_private.pinned(batch, self.pin_device) if self.pins else batch

    def _next_unwrapped(self) -> Any:
        while type(batch := super()._next_batch()) is BatchWithFaults:
            self._count(batch)
            if batch.made:
                return batch.made[0]
        if self._budget:
            self._budget.run = 0
        return batch

    def _count(self, batch: BatchWithFaults) -> None:
        if self._budget is None:
            report = _Reporter(self._log, self.dataset, self.policy).report
            self._budget = ErrorBudget(self.policy, self._total(batch.size), report)
            self._batch_size = batch.size
        self._budget.note(batch.faults, self._progress.taken * self._batch_size, batch.all_bad)
        if self.policy.replaces and not batch.made and not self._spec.is_stream:
            batch.faults[-1].raise_after_all("no good sample was found to take its place.")

    def _total(self, batch_size: int) -> int | None:
        """The samples in this process's epoch, if that can be told."""
        with contextlib.suppress(TypeError, NotImplementedError):
            if self._spec.is_stream:
                return len(self.dataset)
            if self._samples is None:
                return len(self.index_sampler) * batch_size
            return len(self._samples)  # type: ignore[arg-type]
        return None


@dataclasses.dataclass(frozen=True)
class _Reporter:
    """Apart from the iterator, which must end as soon as nothing refers to it."""

    log: Log
    dataset: Any
    policy: BadSamplePolicy

    def report(self, fault: Fault) -> None:
        file, record = (None, fault.record) if fault.record else locate(self.dataset, fault.at)
        self.log.add(BadSample(file, record, fault.at, fault.step, fault.cause, self.policy.action))
