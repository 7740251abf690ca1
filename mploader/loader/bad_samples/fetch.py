"""Makes a loader's batch in spite of bad samples, in a worker or in the main process."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from mploader.loader import fetch
from mploader.loader.early_collate import EarlyCollator
from mploader.loader.rng_state import DatasetState
from mploader.loader.sampling import Request, unpacked
from mploader.plan.bad_samples.policy import (
    BadSamplePolicy,
    Fault,
    SkipErrors,
    bisect_failure,
    is_samples_fault,
)
from mploader.workers.status import ITEM
from mploader.workers.transport import slots


class BatchWithFaults(NamedTuple):
    """Stands for a batch of ``size`` keys that met ``faults``. ``made`` has it, or is empty."""

    made: tuple[Any, ...]
    faults: list[Fault]
    size: int
    all_bad: bool  # none of its own samples was good


@dataclass(frozen=True)
class BadSampleFetchSpec(fetch.FetchSpec):
    policy: Any = None

    def fetcher(self, pool: slots.Pool, dataset_state: DatasetState, words: Any) -> Any:
        if self.is_stream:
            return _BadSampleStreamFetcher(self, pool, dataset_state, words)
        return _BadSampleKeyFetcher(self, pool, words)


class _BadSampleKeyFetcher(fetch.KeyFetcher):
    """A bad sample's place goes to another key of its batch, or failing that to a spare one."""

    def __init__(self, spec: BadSampleFetchSpec, pool: slots.Pool, words: Any) -> None:
        super().__init__(spec, pool, words)
        self._policy: BadSamplePolicy = spec.policy
        self._results: list[Any] | None = None  # each key's sample or ``Fault``, if one was bad
        self._collating = False

    def fetch(self, task: Any) -> Any:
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
        return self._replace_or_skip(listed, results or self._samples_or_faults(listed), spares)

    def _collate(self, samples: Any, collator: EarlyCollator | None = None) -> Any:
        self._collating = True
        return super()._collate(samples, collator)

    def _one_by_one(self, dataset: Any, keys: Any) -> Any:
        """The usual case, in which no good sample need be read again."""
        samples: list[Any] = []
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
                if self._in_worker:
                    for words[ITEM], key in enumerate(unread, len(samples)):
                        samples.append(dataset[key])
                for key in unread:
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

    def _read(self, keys: list[Any]) -> Any:
        """Their samples, uncollated."""
        dataset = self._spec.dataset
        if self._fused and (samples := self._fused.fetch(keys, list)) is not None:
            return samples
        if self._spec.batched and getattr(dataset, "__getitems__", None):
            return dataset.__getitems__(keys)
        return [dataset[key] for key in keys]

    def _samples_or_faults(self, keys: list[Any]) -> list[Any]:
        def attempt(start: int, stop: int) -> list[Any]:
            samples = self._read(keys[start:stop])
            one_each = type(samples) is list and len(samples) == stop - start
            return samples if one_each else [_READ_WHOLE] * (stop - start)

        results: list[Any] = []
        for index, result in bisect_failure(attempt, 0, len(keys)):
            failed = isinstance(result, Exception)
            results += [_fault(result, self._spec.dataset, keys[index])] if failed else result
        return results

    def _replace_or_skip(
        self, keys: list[Any], results: list[Any], spares: Sequence[Any]
    ) -> BatchWithFaults:
        good = [key for key, result in zip(keys, results, strict=True) if type(result) is not Fault]
        faults, pairs = [], []
        for index, (key, result) in enumerate(zip(keys, results, strict=True)):
            if type(result) is not Fault:
                pairs.append((key, result))
                continue
            result.at = key
            faults.append(result)
            if self._policy.replaces and (good or spares):
                others = good or list(spares)
                turn = (index - 1 if good else index) % len(others)  # so a run gets different ones
                found = self._first_good(itertools.chain(others[turn:], others[:turn]))
                pairs, spares = pairs + found, spares if found else ()
        if not pairs:
            return BatchWithFaults((), faults, len(keys), True)
        chosen, samples = map(list, zip(*pairs, strict=True))
        if any(sample is _READ_WHOLE for sample in samples):
            samples = self._read(chosen)
        batch = self._collate(samples if self._spec.batched else samples[0])
        return BatchWithFaults((batch,), faults, len(keys), not good)

    def _first_good(self, keys: Iterable[Any]) -> list[tuple[Any, Any]]:
        """Read anew, so it has its own augmentation. A bad key is reported in its own batch."""
        for key in keys:
            if type(result := self._samples_or_faults([key])[0]) is not Fault:
                return [(key, result)]
        return []


_READ_WHOLE = object()  # for a sample of a ``__getitems__`` that does not give one for each key


def _fault(error: Exception, dataset: Any, key: Any) -> Fault:
    """An index past the end is the sampler's mistake."""
    past_the_end = False
    with contextlib.suppress(TypeError, NotImplementedError):
        past_the_end = isinstance(error, IndexError) and type(key) is int and key >= len(dataset)
    if past_the_end:
        raise error
    return Fault(error, key)


class _BadSampleStreamFetcher(fetch.StreamFetcher):
    def __init__(
        self, spec: BadSampleFetchSpec, pool: slots.Pool, dataset_state: DatasetState, words: Any
    ) -> None:
        super().__init__(spec, pool, dataset_state, words)
        self._faults: list[Fault] = []
        self._skip_errors = SkipErrors(self._stream, spec.policy, self._faults)
        self._stream = iter(self._skip_errors)

    def fetch(self, keys: Any) -> Any:
        try:
            made: tuple[Any, ...] = (super().fetch(keys),)
        except StopIteration:
            if not self._faults:
                raise
            made, self._dataset_state.spent = (), True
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
        return BatchWithFaults(made, faults, self._spec.batch_size or 1, False)
