"""What every iterator of a loader does, and the one that needs no workers."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from mploader.loader import fuse, mistakes, private, sampling
from mploader.loader.fetch import Recipe
from mploader.workers import slots
from mploader.workers.processes import Depot


class Reserve:
    """The slots that wait between epochs. All loaders share one, which goes with the last."""

    _shared: weakref.ref[Reserve] | None = None

    def __init__(self) -> None:
        self.pool, self.depot = slots.Pool(), Depot()

    @classmethod
    def shared(cls) -> Reserve:
        reserve = (cls._shared and cls._shared()) or cls()
        cls._shared = weakref.ref(reserve)
        return reserve

    def __reduce__(self) -> Any:
        return Reserve.shared, ()


class Memory:
    """What a loader keeps from one epoch to the next."""

    def __init__(self) -> None:
        self.reserve, self.watch = Reserve.shared(), mistakes.Watch()

    @classmethod
    def of(cls, loader: DataLoader[Any]) -> Memory:
        """It is added on first use, because after ``install`` the loader may be torch's own."""
        return vars(loader).get("_mploader") or vars(loader).setdefault("_mploader", cls())


class LoaderIterator(private.BaseIterator):
    """One pass over a loader. ``delivered`` counts the batches that it has given."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__(loader)
        self._memory = Memory.of(loader)
        fuses = getattr(loader, "fuse", False) is True
        if fuses and (remark := fuse.prepare(self.dataset, loader.num_workers > 0)):
            self._memory.watch.say("{}", remark)
        self._recipe = Recipe(
            self.dataset, loader.collate_fn, self.batched, loader.drop_last, fuses
        )
        self.delivered = 0

    def _begin_epoch(self) -> Iterator[Any]:
        """The keys of each batch."""
        self.delivered = 0
        self._order = self._memory.watch.epoch_begins(self.index_sampler)
        if not self.batched:
            return self.sampler_iterator
        return sampling.quickened(self.index_sampler, self.sampler_iterator)

    def _end_epoch(self) -> None:
        self._memory.watch.epoch_ends(self._order)

    def _next_batch(self) -> Any:
        raise NotImplementedError

    def __next__(self) -> Any:
        if private.profiling():
            with torch.autograd.profiler.record_function(self.label):
                batch = self._next_batch()
        else:
            batch = self._next_batch()
        self.delivered += 1
        if (length := self.stated_length) is not None and self.delivered > length:
            warnings.warn(
                f"Length of IterableDataset {self.dataset} was reported to be {length}, but it "
                "has given more. With workers, each must yield only its own part of the stream.",
                stacklevel=2,
            )
        return batch


class InlineIterator(LoaderIterator):
    """Makes each batch when it is asked for, in this process."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__(loader)
        if loader.timeout:
            raise AssertionError("a timeout needs num_workers > 0")
        if private.is_datapipe(self.dataset):
            private.shard_datapipe(self.dataset, *self.rank_of_world)
        pool = self._memory.reserve.pool
        weakref.finalize(self, pool.rest).atexit = False
        self._fetch = self._recipe.open(pool)
        self._keys = self._begin_epoch()

    def _next_batch(self) -> Any:
        try:
            keys = next(self._keys)
        except StopIteration:
            self._end_epoch()
            raise
        batch = self._fetch(keys)
        return private.pinned(batch, self.pin_device) if self.pins else batch
