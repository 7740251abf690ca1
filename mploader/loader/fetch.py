"""Turns the keys of one batch into that batch, in a worker or in the main process."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils.data import Dataset, IterableDataset, default_collate

from mploader.loader import gather, tensors
from mploader.loader.collate import collate
from mploader.loader.early_collate import EarlyCollator
from mploader.loader.fuse.status import ImageKernels
from mploader.loader.rng_state import DatasetState, Fetch
from mploader.loader.sample_names import locate
from mploader.loader.sampling import Request, unpacked
from mploader.randomness.generators import reseeding
from mploader.randomness.seeding import PrivateRandomness
from mploader.workers import spans
from mploader.workers.status import ITEM, NO_ITEM
from mploader.workers.terminal import escaped
from mploader.workers.transport import slots

Words = memoryview | dict[int, int]  # where the place of the sample being read is noted


@dataclass(frozen=True)
class FetchSpec:
    """How a loader makes its batches."""

    dataset: Any
    collate_fn: Callable[[Any], object]
    batched: bool
    drop_last: bool
    image_kernels: ImageKernels | None = None
    batch_size: int | None = None
    seeded: bool = False  # each task is a ``Request`` with a seed

    @property
    def is_stream(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    @property
    def is_default(self) -> bool:
        return self.batched and self.collate_fn is default_collate

    @property
    def stream_keys(self) -> list[None]:
        """The keys of a stream's batch, which only say how many samples it has."""
        return [None] * (self.batch_size or 0)

    def open(
        self, pool: slots.Pool, dataset_state: DatasetState, words: Words | None = None
    ) -> Fetch:
        """Return the function from keys to batch. A worker passes its status ``words``."""
        fetch: Fetch = self.fetcher(pool, dataset_state, words).fetch
        if kernels := self.image_kernels:
            fetch = kernels.around(fetch)
        fetch = spans.listener.fetcher(fetch, self.dataset)
        if not self.seeded:
            return fetch
        generators = [rng for named in dataset_state.found for rng in named.values()]

        def fetch_seeded(request: Request) -> object:
            with PrivateRandomness(request.seed), reseeding(generators) as reseed:
                reseed(request.seed)
                return fetch(request if request.spares else request.keys)

        return fetch_seeded

    def fetcher(
        self, pool: slots.Pool, dataset_state: DatasetState, words: Words | None
    ) -> KeyFetcher | StreamFetcher:
        if self.is_stream:
            return StreamFetcher(self, pool, dataset_state, words)
        return KeyFetcher(self, pool, words)


class _Fetcher:
    def __init__(self, spec: FetchSpec, pool: slots.Pool, words: Words | None) -> None:
        self._spec, self._pool = spec, pool
        self._in_worker = words is not None
        self._words: Words = {} if words is None else words
        self._is_default = spec.is_default
        self._finish = tensors.Outgoing if self._in_worker else tensors.from_array
        self._default_collate = spans.listener.collator(collate)
        self._collate_fn = spans.listener.collator(spec.collate_fn)

    def _collate(self, samples: object, collator: EarlyCollator | None = None) -> object:
        self._words[ITEM] = NO_ITEM
        if self._is_default:
            return self._default_collate(samples, self._pool, collator, self._finish)
        return self._collate_fn(samples)


class KeyFetcher(_Fetcher):
    def __init__(self, spec: FetchSpec, pool: slots.Pool, words: Words | None) -> None:
        super().__init__(spec, pool, words)
        self._gathers = self._is_default and gather.can_gather(spec.dataset)
        self._collates_early = self._is_default  # until a batch has nothing to place

    def fetch(self, keys: object) -> object:
        self._words[ITEM] = NO_ITEM
        try:
            return self._fetch(keys)
        except Exception as error:
            with contextlib.suppress(Exception):  # the error matters more than its note
                if (place := self._words[ITEM]) != NO_ITEM:
                    key = list(unpacked(keys))[place] if self._spec.batched else keys
                    error.add_note(escaped(f"mploader: in {locate(self._spec.dataset, key)[1]}"))
            raise

    def _fetch(self, keys: object) -> object:
        dataset, words = self._spec.dataset, self._words
        if not self._spec.batched:
            words[ITEM] = 0
            return self._collate(dataset[keys])
        if self._gathers and gather.can_gather(dataset):
            batch = gather.gather(dataset, keys, self._pool)
            if batch is not None:
                return batch
        keys = unpacked(keys)
        while gather.is_subset(dataset):
            indices, dataset = dataset.indices, dataset.dataset
            keys = [indices[key] for key in keys]
        if getattr(dataset, "__getitems__", None):
            return self._collate(dataset.__getitems__(keys))
        return self._one_by_one(dataset, keys)

    def _one_by_one(self, dataset: Dataset[object], keys: Iterable[object]) -> object:
        samples: list[object] = []
        collator, words = None, self._words
        unread = iter(keys)
        if self._collates_early and type(keys) is list:
            collator = EarlyCollator(len(keys), self._pool)
            self._read_collating(dataset, unread, samples, collator)
        samples += [dataset[key] for words[ITEM], key in enumerate(unread, len(samples))]
        return self._collate(samples, collator)

    def _read_collating(
        self,
        dataset: Dataset[object],
        keys: Iterator[object],
        samples: list[object],
        collator: EarlyCollator,
    ) -> None:
        """Read all of ``keys``, or only the first if it has nothing large to place."""
        place = spans.listener.timed(collator.place, spans.COLLATION)
        for self._words[ITEM], key in enumerate(keys):
            samples.append(dataset[key])
            place(samples, -1)
            if not collator.columns:
                self._collates_early = False
                break


class StreamFetcher(_Fetcher):
    """Raises ``StopIteration`` at the end of the stream."""

    def __init__(
        self, spec: FetchSpec, pool: slots.Pool, dataset_state: DatasetState, words: Words | None
    ) -> None:
        super().__init__(spec, pool, words)
        self._stream: Iterator[object] = iter(spec.dataset)
        self._dataset_state, self._is_first = dataset_state, True
        dataset_state.opened(self._stream)

    def fetch(self, keys: Sequence[None]) -> object:
        if self._dataset_state.spent:
            raise StopIteration
        if self._is_first:
            self._is_first = False
            batch = self._read(keys)
            self._dataset_state.note_first_batch()
            return batch
        return self._read(keys)

    def _read(self, keys: Sequence[None]) -> object:
        stream = self._stream
        if not self._spec.batched:
            return self._collate(next(stream))
        samples: list[object] = []
        collator = EarlyCollator(len(keys), self._pool) if self._is_default else None
        try:
            for _ in keys:
                samples.append(next(stream))
                if collator and (collator.columns or len(samples) == 1):
                    collator.place(samples, -1)
        except StopIteration:
            self._dataset_state.spent = True
            if not samples or self._spec.drop_last:
                raise
        return self._collate(samples, collator)
