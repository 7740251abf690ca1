"""A loader's iterator for ``on_error="replace"`` and ``"skip"``, which keeps the count."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import operator
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from mploader import checks, ranks
from mploader.config import ErrorSamplesMode
from mploader.loader import torch_private
from mploader.loader.bad_samples.collated import Collated
from mploader.loader.bad_samples.fetch import BadSampleFetchSpec
from mploader.loader.epoch_progress import option, samplers_of
from mploader.loader.fetch import FetchSpec
from mploader.loader.iterators import LoaderIterator
from mploader.loader.pipelines import PipelineBatches
from mploader.loader.sample_names import locate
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


def mode_of(on_error: str | None) -> ErrorSamplesMode | None:
    return _MODES[checks.choice("on_error", on_error, _MODES)]


def policy_of(loader: DataLoader[object]) -> BadSamplePolicy | None:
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


def log_of(loader: DataLoader[object]) -> Log:
    return vars(loader).setdefault("_bad_samples", Log())


class BadSampleIterator(LoaderIterator):
    """Counts the gaps that the workers give, and closes them. Without a policy it does nothing."""

    def __init__(self, loader: DataLoader[object]) -> None:
        self._policy: Any = policy_of(loader)
        self._log = log_of(loader)
        self._samples = loader.sampler if loader.batch_size or not loader.batch_sampler else None
        self._budget: ErrorBudget | None = None  # from the epoch's first fault on
        self._refills = False
        super().__init__(loader)

    def _adapted(self, spec: FetchSpec) -> FetchSpec:
        spec = super()._adapted(spec)
        if self._policy is None:
            return spec
        self._progress.offers_spares = self._policy.replaces and not spec.is_stream
        # Another collate's batches cannot be taken apart, and another sampler's belong together.
        plain = spec.is_default and spec.batch_size and torch_private.rules_are_stock()
        self._refills = bool(plain) and not self._policy.replaces and not spec.is_stream
        given = {f.name: getattr(spec, f.name) for f in dataclasses.fields(spec) if f.init}
        return BadSampleFetchSpec(**given, policy=self._policy)

    def _begin_epoch(self) -> Iterator[object]:
        self._budget = None
        return super()._begin_epoch()

    def _end_epoch(self) -> None:
        budget, self._budget = self._budget, None
        super()._end_epoch()
        if budget:
            budget.finish(self._progress.taken * self._batch_size)

    def _next_batch(self) -> object:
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
        return torch_private.pinned(full.batch, self._pin_device) if self._pins else full.batch

    def _next_unwrapped(self) -> object:
        while type(batch := super()._next_batch()) is Gap:
            budget = self._budget or self._start_budget(batch.size)
            if made := budget.note(batch, self._progress.taken * self._batch_size):
                return made[0]
            if self._policy.replaces and not self._spec.is_stream:
                budget.raise_unfilled()
        if self._budget:
            self._budget.note_good()
        return batch

    def _start_budget(self, batch_size: int) -> ErrorBudget:
        # It must not refer to the iterator, which ends as soon as nothing does.
        report = partial(self._log.report, self._policy, partial(_locate_fault, self._source))
        self._batch_size = batch_size
        self._budget = ErrorBudget(self._policy, self._total(batch_size), report)
        return self._budget

    def _total(self, batch_size: int) -> int | None:
        """The samples in this process's epoch, if that can be told."""
        with contextlib.suppress(TypeError, NotImplementedError):
            if self._spec.is_stream:
                return len(self._source)
            if self._samples is None:
                return len(self._key_sampler) * batch_size
            return len(self._samples)  # type: ignore[arg-type]
        return None


def _locate_fault(dataset: object, fault: Fault) -> tuple[str | None, str, object]:
    file, record = (None, fault.record) if fault.record else locate(dataset, fault.at)
    return file, record, fault.at
