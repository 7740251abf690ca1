"""Makes a loader's batch in spite of bad samples, in a worker or in the main process."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils.data import Dataset, get_worker_info

from mploader.loader import fetch
from mploader.loader.early_collate import EarlyCollator
from mploader.loader.rng_state import DatasetState
from mploader.loader.sampling import Request, unpacked
from mploader.plan.bad_samples.bisect import Gap, read_in_pieces, without_bad_samples
from mploader.plan.bad_samples.policy import (
    BadSamplePolicy,
    Fault,
    is_samples_fault,
)
from mploader.plan.bad_samples.skip_errors import SkipErrors
from mploader.workers.status import ITEM
from mploader.workers.transport import slots

Keyed = list[tuple[object, object]]  # keys, each with its sample
_READ_WHOLE = object()  # for a sample of a ``__getitems__`` that does not give one for each key


@dataclass(frozen=True)
class BadSampleFetchSpec(fetch.FetchSpec):
    policy: Any = None

    def fetcher(
        self, pool: slots.Pool, dataset_state: DatasetState, words: fetch.Words | None
    ) -> fetch.KeyFetcher | fetch.StreamFetcher:
        if self.is_stream:
            return _BadSampleStreamFetcher(self, pool, dataset_state, words)
        return _BadSampleKeyFetcher(self, pool, words)


class _BadSampleKeyFetcher(fetch.KeyFetcher):
    """The loader's ``KeyReader``. A ``Gap`` holds its batch in a list, since one may be None."""

    spreads = True

    def __init__(
        self, spec: BadSampleFetchSpec, pool: slots.Pool, words: fetch.Words | None
    ) -> None:
        super().__init__(spec, pool, words)
        self._policy: BadSamplePolicy = spec.policy
        self._results: list[object] | None = None  # each key's sample or ``Fault``, if one was bad
        self._collating = False

    def fetch(self, task: Any) -> object:
        keys, spares = task[:2] if type(task) is Request else (task, ())
        if self._spec.batched and not hasattr(keys, "__len__"):
            keys = list(keys)
        self._collating = False
        try:
            batch = super().fetch(keys)
            if self._results is None:
                return batch
        except Exception as error:
            if self._collating or not is_samples_fault(error):
                raise
        results, self._results = self._results, None
        listed = list(unpacked(keys)) if self._spec.batched else [keys]
        pieces = map(_piece, listed, results) if results else read_in_pieces(self, listed)
        gap = without_bad_samples(self, listed, pieces, self._policy, spares)
        return Gap(gap.faults, gap.made and [self._batch_of(gap.made)], gap.unbroken, size=gap.size)

    def _collate(self, samples: object, collator: EarlyCollator | None = None) -> object:
        self._collating = True
        return super()._collate(samples, collator)

    def _one_by_one(self, dataset: Dataset[object], keys: Iterable[object]) -> object:
        """The usual case, in which no good sample need be read again."""
        samples: list[object] = []
        collator = (
            EarlyCollator(len(keys), self._pool)
            if self._collates_early and type(keys) is list
            else None
        )
        words, unread, sound = self._words, iter(keys), True
        while True:
            try:
                if collator and sound:
                    self._read_collating(dataset, unread, samples, collator)
                for words[ITEM], key in enumerate(unread, len(samples)):
                    samples.append(dataset[key])
                break
            except Exception as error:
                if not is_samples_fault(error):
                    raise
                samples.append(_fault(error, dataset, list(keys)[len(samples)]))
                sound = False
        if sound:
            return self._collate(samples, collator)
        self._results = samples
        return None

    def _read(self, keys: Sequence[object]) -> Any:
        """Read the samples of these keys, without collating them."""
        dataset, keys = self._spec.dataset, list(keys)
        if self._spec.batched and getattr(dataset, "__getitems__", None):
            return dataset.__getitems__(keys)
        return [dataset[key] for key in keys]

    def read(self, keys: Sequence[object]) -> Keyed:
        samples = self._read(keys)
        one_each = type(samples) is list and len(samples) == len(keys)
        return list(zip(keys, samples if one_each else [_READ_WHOLE] * len(keys), strict=True))

    def stand_in(self, key: object) -> Keyed:
        return self.read([key])  # anew, so that it has its own augmentation

    def join(self, parts: Sequence[Keyed]) -> Keyed:
        return list(itertools.chain.from_iterable(parts))

    def faults_of(self, error: Exception, key: object) -> list[Fault]:
        return [_fault(error, self._spec.dataset, key)]

    def _batch_of(self, keyed: Keyed) -> Any:
        keys, samples = map(list, zip(*keyed, strict=True))
        if any(sample is _READ_WHOLE for sample in samples):
            samples = self._read(keys)
        return self._collate(samples if self._spec.batched else samples[0])


def _piece(key: object, result: object) -> Keyed | Gap[Keyed]:
    if type(result) is not Fault:
        return [(key, result)]
    result.at = key  # the sampler's, and not that of the dataset beneath a ``Subset``
    return Gap([result])


def _fault(error: Exception, dataset: Any, key: object) -> Fault:
    """An index past the end is the sampler's mistake."""
    past_the_end = False
    with contextlib.suppress(TypeError, NotImplementedError):
        past_the_end = isinstance(error, IndexError) and type(key) is int and key >= len(dataset)
    if past_the_end:
        raise error
    return Fault(error, key)


class _BadSampleStreamFetcher(fetch.StreamFetcher):
    def __init__(
        self,
        spec: BadSampleFetchSpec,
        pool: slots.Pool,
        dataset_state: DatasetState,
        words: fetch.Words | None,
    ) -> None:
        super().__init__(spec, pool, dataset_state, words)
        self._faults: list[Fault] = []
        self._skip_errors = SkipErrors(self._stream, spec.policy, self._faults)
        self._stream = iter(self._skip_errors)

    def fetch(self, keys: Sequence[None]) -> object:
        try:
            made = [super().fetch(keys)]
        except StopIteration:
            if not self._faults:
                raise
            made, self._dataset_state.spent = [], True
        finally:
            self._dataset_state.lags = self._skip_errors.holds_samples
        if not self._faults:
            return made[0]
        faults, self._faults[:] = list(self._faults), []
        where, info = type(self._spec.dataset).__name__, get_worker_info()
        for fault in faults:
            fault.record = f"sample {fault.at} of {where}" + (
                f" in worker {info.id}" if info else ""
            )
        return Gap(faults, made, unbroken=False, size=self._spec.batch_size or 1)
