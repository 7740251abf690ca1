"""``seed_batches`` and ``prefetch_epochs``: batches that any worker can make, at any time."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator

import torch
from torch.utils.data import DataLoader

from mploader import ranks
from mploader.loader import sampling
from mploader.loader.dataset_epochs import Setting
from mploader.loader.epoch_progress import EpochProgress, is_seeded, option, samplers_within
from mploader.loader.feed import KeysGuess
from mploader.loader.fetch import FetchSpec
from mploader.loader.iterators import LoaderIterator
from mploader.loader.parallel import WorkerIterator
from mploader.plan.replay import copy_for_probing
from mploader.randomness.draws import mix


class SeededIterator(LoaderIterator):
    """Gives each batch a seed that follows from the epoch's, the rank and the batch's number."""

    def __init__(self, loader: DataLoader[object]) -> None:
        self._works_ahead = option(loader, "prefetch_epochs")
        self._seeds = is_seeded(loader)
        super().__init__(loader)

    def _adapted(self, spec: FetchSpec) -> FetchSpec:
        return super()._adapted(dataclasses.replace(spec, seeded=self._seeds))

    def _begin_epoch(self) -> Iterator[object]:
        self._progress.order_seed = self._epoch_seed if self._works_ahead else None
        keys = super()._begin_epoch()
        if not self._seeds:
            return keys
        return _seeded(keys, self._epoch_seed, self._delivered, self._pass.number)


def _seeded(
    batches: Iterator[object], seed: int, first: int, pass_number: int
) -> Iterator[sampling.Request]:
    start = mix(seed, ranks.place().rank)
    for number, keys in enumerate(batches, first):
        request = keys if type(keys) is sampling.Request else sampling.Request(keys)
        yield request._replace(seed=mix(start, number), pass_number=pass_number)


class SeededWorkerIterator(SeededIterator, WorkerIterator):
    """When an epoch's keys run out, it guesses the next one's. A wrong guess is thrown away."""

    def __init__(self, loader: DataLoader[object]) -> None:
        self._numbers_of_passes: list[int] = []  # the last two
        self._epochs_before: list[int | None] | None = None
        super().__init__(loader)

    def _begin_again(self, loader: DataLoader[object], settings: list[Setting]) -> None:
        if self._works_ahead:
            self._epoch_seed = mix(self._epoch_seed)
        elif self._seeds:  # as a new iterator would, so that persistent workers change nothing
            self._epoch_seed = int(
                torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
            )
        super()._begin_again(loader, settings)

    def _begin_epoch(self) -> Iterator[object]:
        epochs = self._progress.epochs()[: len(self._progress.samplers)]
        pairs = zip(epochs, self._epochs_before or [None] * len(epochs), strict=True)
        self._next_epochs = [now if now is None or now == was else now + 1 for now, was in pairs]
        self._epochs_before = epochs
        self._numbers_of_passes = [*self._numbers_of_passes[-1:], self._pass.number]
        return super()._begin_epoch()

    def _guess(self) -> KeysGuess | None:
        if not self._works_ahead:
            return None
        stays = self._numbers_of_passes == [self._pass.number] * 2
        number, seed = self._pass.number + (not stays), mix(self._epoch_seed)
        return functools.partial(
            _likely_keys, self._progress, self._next_epochs, self._batched, seed, number
        )


def _likely_keys(
    progress: EpochProgress, epochs: list[int | None], batched: bool, seed: int, pass_number: int
) -> Iterator[object]:
    """The next epoch's tasks, from a copy of the sampler, whose own state must not move."""
    copies = samplers_within(copy_for_probing(progress.samplers[0]))
    for copy, own, epoch in zip(copies, progress.samplers, epochs, strict=True):
        if copy is own and (hasattr(own, "__dict__") or isinstance(own, Iterator)):
            return iter(())
        if epoch is not None and hasattr(copy, "set_epoch"):
            copy.set_epoch(epoch)
    keys = iter(copies[0])
    keys = sampling.begun_with(seed, sampling.fast_batches(copies[0], keys) if batched else keys)
    if progress.offers_spares:
        keys = (task for task, _ in sampling.with_spares(keys, batched))
    return _seeded(keys, seed, 0, pass_number)
