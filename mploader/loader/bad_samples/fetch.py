"""Makes a loader's batch in spite of bad samples, in a worker or in the main process."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from mploader.loader import fetch
from mploader.loader.early_collate import Placer
from mploader.loader.rng_state import Keeper
from mploader.loader.sampling import Request, unpacked
from mploader.plan.bad_samples.policy import (
    BadSamplePolicy,
    Fault,
    SkipErrors,
    is_samples_fault,
    sift,
)
from mploader.workers.status import ITEM
from mploader.workers.transport import slots


class Salvaged(NamedTuple):
    """Stands for a batch of ``size`` keys that met ``faults``. ``made`` has it, or is empty."""

    made: tuple[Any, ...]
    faults: list[Fault]
    size: int
    unbroken: bool  # none of its own samples was good


@dataclass(frozen=True)
class TolerantRecipe(fetch.Recipe):
    policy: Any = None

    def fetcher(self, pool: slots.Pool, keeper: Keeper, words: Any) -> Any:
        if self.is_stream:
            return _StreamSalvager(self, pool, keeper, words)
        return _KeySalvager(self, pool, words)


class _KeySalvager(fetch.KeyFetcher):
    """A bad sample's place goes to another key of its batch, or failing that to a spare one."""

    def __init__(self, recipe: TolerantRecipe, pool: slots.Pool, words: Any) -> None:
        super().__init__(recipe, pool, words)
        self._policy: BadSamplePolicy = recipe.policy
        self._results: list[Any] | None = None  # each key's sample or ``Fault``, if one was bad
        self._collating = False

    def fetch(self, task: Any) -> Any:
        keys, spares = task[:2] if type(task) is Request else (task, ())
        if self._recipe.batched and not hasattr(keys, "__len__"):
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
        listed = list(unpacked(keys)) if self._recipe.batched else [keys]
        return self._salvage(listed, results or self._sifted(listed), spares)

    def _collate(self, samples: Any, placer: Placer | None = None) -> Any:
        self._collating = True
        return super()._collate(samples, placer)

    def _one_by_one(self, dataset: Any, keys: Any) -> Any:
        """The usual case, in which no good sample need be read again."""
        samples: list[Any] = []
        placer = Placer(len(keys), self._pool) if self._placing and type(keys) is list else None
        words, unread, sound = self._words, iter(keys), True
        while True:
            try:
                if placer and sound:
                    self._read_placing(dataset, unread, samples, placer)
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
            return self._collate(samples, placer)
        self._results = samples
        return None

    def _read(self, keys: list[Any]) -> Any:
        """Their samples, uncollated."""
        dataset = self._recipe.dataset
        if self._fused and (samples := self._fused.fetch(keys, list)) is not None:
            return samples
        if self._recipe.batched and getattr(dataset, "__getitems__", None):
            return dataset.__getitems__(keys)
        return [dataset[key] for key in keys]

    def _sifted(self, keys: list[Any]) -> list[Any]:
        def attempt(start: int, stop: int) -> list[Any]:
            samples = self._read(keys[start:stop])
            one_each = type(samples) is list and len(samples) == stop - start
            return samples if one_each else [_READ_WHOLE] * (stop - start)

        results: list[Any] = []
        for index, result in sift(attempt, 0, len(keys)):
            failed = isinstance(result, Exception)
            results += [_fault(result, self._recipe.dataset, keys[index])] if failed else result
        return results

    def _salvage(self, keys: list[Any], results: list[Any], spares: Sequence[Any]) -> Salvaged:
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
            return Salvaged((), faults, len(keys), True)
        chosen, samples = map(list, zip(*pairs, strict=True))
        if any(sample is _READ_WHOLE for sample in samples):
            samples = self._read(chosen)
        batch = self._collate(samples if self._recipe.batched else samples[0])
        return Salvaged((batch,), faults, len(keys), not good)

    def _first_good(self, keys: Iterable[Any]) -> list[tuple[Any, Any]]:
        """Read anew, so it has its own augmentation. A bad key is reported in its own batch."""
        for key in keys:
            if type(result := self._sifted([key])[0]) is not Fault:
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


class _StreamSalvager(fetch.StreamFetcher):
    def __init__(
        self, recipe: TolerantRecipe, pool: slots.Pool, keeper: Keeper, words: Any
    ) -> None:
        super().__init__(recipe, pool, keeper, words)
        self._faults: list[Fault] = []
        self._persevering = SkipErrors(self._stream, recipe.policy, self._faults)
        self._stream = iter(self._persevering)

    def fetch(self, keys: Any) -> Any:
        try:
            made: tuple[Any, ...] = (super().fetch(keys),)
        except StopIteration:
            if not self._faults:
                raise
            made, self._keeper.spent = (), True
        finally:
            self._keeper.lags = self._persevering.holds_samples
        if not self._faults:
            return made[0]
        faults, self._faults[:] = list(self._faults), []
        where, info = type(self._recipe.dataset).__name__, get_worker_info()
        for fault in faults:
            fault.record = f"sample {fault.at} of {where}" + (
                f" in worker {info.id}" if info else ""
            )
        return Salvaged(made, faults, self._recipe.batch_size or 1, False)
