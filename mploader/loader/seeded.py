"""``seed_batches`` and ``prefetch_epochs``: batches that any worker can make, at any time."""

from __future__ import annotations

import dataclasses
import pickle
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from mploader import ranks
from mploader.blocks.draws import mix
from mploader.loader import sampling
from mploader.loader.dataset_epochs import Setting
from mploader.loader.fetch import Recipe
from mploader.loader.iterators import LoaderIterator
from mploader.loader.parallel import WorkerIterator
from mploader.loader.resume_ledger import is_seeded, option, samplers_within
from mploader.plan.rereading import understudy
from mploader.workers.executors import Ticket


class SeededIterator(LoaderIterator):
    """Gives each batch a seed that follows from the epoch's, the rank and the batch's number."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._works_ahead = option(loader, "prefetch_epochs")
        self._seeds = is_seeded(loader)
        super().__init__(loader)

    def _adapted(self, recipe: Recipe) -> Recipe:
        return super()._adapted(dataclasses.replace(recipe, seeded=self._seeds))

    def _begin_epoch(self) -> Iterator[Any]:
        self._ledger.order_seed = self.base_seed if self._works_ahead else None
        keys = super()._begin_epoch()
        if not self._seeds:
            return keys
        return _seeded(keys, self.base_seed, self.delivered, self._pass.number)


def _seeded(
    batches: Iterator[Any], seed: int, first: int, pass_number: int
) -> Iterator[sampling.Request]:
    start = mix(seed, ranks.place().rank)
    for number, keys in enumerate(batches, first):
        request = keys if type(keys) is sampling.Request else sampling.Request(keys)
        yield request._replace(seed=mix(start, number), pass_number=pass_number)


class SeededWorkerIterator(SeededIterator, WorkerIterator):
    """When an epoch's keys run out, it guesses the next one's. A wrong guess is thrown away."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._guessed: Iterator[Any] | None = None
        self._early: deque[Ticket] = deque()  # of the next epoch
        self._begun: deque[Ticket] = deque()  # of this one, and not yet asked for
        self._numbers_of_passes: list[int] = []  # the last two
        self._epochs_before: list[int | None] | None = None
        super().__init__(loader)

    def _start_workers(self, bookmarks: Any) -> None:
        self._guessed, self._early, self._begun = None, deque(), deque()
        super()._start_workers(bookmarks)

    def _begin_again(self, loader: DataLoader[Any], settings: list[Setting]) -> None:
        if self._works_ahead:
            self.base_seed = mix(self.base_seed)
        elif self._seeds:  # as a new iterator would, so that persistent workers change nothing
            self.base_seed = int(
                torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
            )
        self._guessed, self._begun, self._early = None, self._early, deque()
        super()._begin_again(loader, settings)
        self._discard_begun()

    def _begin_epoch(self) -> Iterator[Any]:
        epochs = self._ledger.epochs()[: len(self._ledger.samplers)]
        pairs = zip(epochs, self._epochs_before or [None] * len(epochs), strict=True)
        self._next_epochs = [now if now is None or now == was else now + 1 for now, was in pairs]
        self._epochs_before = epochs
        self._numbers_of_passes = [*self._numbers_of_passes[-1:], self._pass.number]
        return super()._begin_epoch()

    def _discard_begun(self) -> None:
        self._executor.discard(self._begun)
        self._begun.clear()

    def _submit(self, task: Any, worker: int) -> Ticket:
        if self._begun and type(task) is sampling.Request:
            early = self._begun[0]
            if early.worker == worker and pickle.dumps(early.task) == pickle.dumps(task):
                return self._begun.popleft()
            self._discard_begun()
        return super()._submit(task, worker)

    def _ask(self) -> None:
        asked = self._asked
        super()._ask()
        if self._works_ahead and self._asked == asked and len(self._early) < self._depth:
            self._guessed = self._guessed or self._guess()
            for task in self._guessed:
                self._early.append(super()._submit(task, len(self._early) % self._size))
                return

    def _guess(self) -> Iterator[Any]:
        """The next epoch's tasks, from a copy of the sampler, whose own state must not move."""
        copies = samplers_within(understudy(self.index_sampler))
        for copy, own, epoch in zip(copies, self._ledger.samplers, self._next_epochs, strict=True):
            if copy is own and (hasattr(own, "__dict__") or isinstance(own, Iterator)):
                return iter(())
            if epoch is not None and hasattr(copy, "set_epoch"):
                copy.set_epoch(epoch)
        seed, keys = mix(self.base_seed), iter(copies[0])
        keys = sampling.begun_with(
            seed, sampling.quickened(copies[0], keys) if self.batched else keys
        )
        if self._ledger.offers_spares:
            keys = (task for task, _ in sampling.with_spares(keys, self.batched))
        stays = self._numbers_of_passes == [self._pass.number] * 2
        return _seeded(keys, seed, 0, self._pass.number + (not stays))
