"""What every iterator of a loader does, and the one that needs no workers."""

from __future__ import annotations

import functools
import os
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from mploader import tracing
from mploader.loader import cloned_generators, rng_state, torch_private
from mploader.loader.dataset_epochs import Snapshot
from mploader.loader.epoch_progress import Ledger
from mploader.loader.fetch import Recipe
from mploader.loader.fuse import datasets
from mploader.loader.passes import Passes
from mploader.loader.resume import Loaded
from mploader.loader.rng_state import Bookmark, Mark
from mploader.workers.executors.processes import Depot
from mploader.workers.transport import slots

_LIBRARIES = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, __file__))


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


class Memory:
    """What a loader keeps from one epoch to the next."""

    def __init__(self) -> None:
        self.reserve, self.passes = Reserve.shared(), Passes()
        self.drawn: cloned_generators.Drawn | None = None
        self.dataset_was: Snapshot | None = None  # as the persistent workers have it
        self.sets_epoch = False  # the loader's ``set_epoch`` has been called
        self.lost_count = False  # torch's workers are in the middle of a pass
        self._warned = False
        self.ledger: Ledger | None = None
        self.loaded: Loaded | None = None  # until a pass has been asked for a batch
        self.behind: dict[str, Any] | None = None  # the bookmark, while a batch is read ahead
        self.uploader: Any = None  # kept, since it learns whether pages may be locked

    def __reduce__(self) -> Any:
        return Memory, ()

    def move_on(self, ledger: Ledger | None, loaded: Loaded | None = None) -> None:
        self.ledger, self.loaded, self.behind = ledger, loaded, None

    def drawn_from(self, dataset: Any) -> cloned_generators.Drawn:
        if self.drawn is None:
            self.drawn = cloned_generators.drawn_from(dataset)
        return self.drawn

    def warn_once(self, message: str) -> None:
        """At the user's own line."""
        if self._warned:
            return
        self._warned = True
        frame, level = sys._getframe(), 1
        while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
            frame, level = frame.f_back, level + 1
        warnings.warn(message, stacklevel=level)

    @classmethod
    def of(cls, loader: DataLoader[Any]) -> Memory:
        """It is added on first use, because after ``install`` the loader may be torch's own."""
        return vars(loader).get("_mploader") or vars(loader).setdefault("_mploader", cls())


class LoaderIterator(torch_private.BaseIterator):
    """One pass over a loader. ``delivered`` counts the batches that it has given.

    Threads may share it, and then each batch goes to one of them.
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        # A persistent iterator is made anew in place, maybe while another thread waits its turn.
        self._turn: threading.RLock = vars(self).get("_turn") or threading.RLock()
        self._failure: str | None = None
        self._memory = memory = Memory.of(loader)
        self._waits = tracing.Waits()
        self._ledger, loaded = Ledger(loader), memory.loaded
        memory.move_on(self._ledger, loaded)
        self._loaded = loaded  # until the first batch
        self._loader = loader if loaded else None
        self._resumes = bool(loaded and (loaded.under_way or loaded.keeps_seeds))
        self._postponed: Mark = {}  # the global generators, as the first batch is to leave them
        self._pass = memory.passes.begin(loader, self._ledger, bool(loaded and loaded.under_way))
        self._epochs = self._ledger.epochs() if loaded else []
        if loaded:
            self._leaves = loaded.globals_to_leave
            if not self._resumes:
                self._settle(loaded)
        if not loader.num_workers and not self._ledger.is_stream:
            self._ledger.open()
        super().__init__(loader)
        if loaded and self._resumes:
            if loaded.keeps_seeds:
                self.set_seeds(*loaded.where["seeds"])
            self._ledger.adopt(loaded.where)
        self._ledger.seeds = [self.base_seed, self.shared_seed]
        fuses = getattr(loader, "fuse", False) is True
        if fuses and (remark := datasets.prepare(self.dataset, loader.num_workers > 0)):
            memory.warn_once(remark)
        recipe = Recipe(
            self.dataset,
            loader.collate_fn,
            self.batched,
            loader.drop_last,
            fuses,
            loader.batch_size,
        )
        self._recipe, self.delivered = self._adapted(recipe), 0

    def _adapted(self, recipe: Recipe) -> Recipe:
        """A subclass that passes over bad samples makes its batches another way."""
        return recipe

    def _begin_epoch(self) -> Iterator[Any]:
        """The keys of each batch."""
        self.delivered = 0
        if not self._resumes:
            return self._ledger.keys(self.sampler_iterator, self.batched)
        self._resumes, self.delivered = False, self._ledger.taken
        keys = self._ledger.remaining_keys(self.batched)
        self._pass = self._memory.passes.resumed(self.dataset)
        return keys

    def _settle(self, loaded: Loaded) -> None:
        """Leave this process as it was when the state was saved."""
        ledger = self._ledger
        if not loaded.under_way:
            ledger.set_epochs(self._epochs)
            ledger.load_place(loaded.where["place"] if loaded.same_rank else {})
            if ledger.keeper:
                ledger.keeper.restore(loaded.dataset_mark)
        rng_state.set_generators(self._leaves | loaded.where["own"], ledger.generators())

    def _discard(self, loaded: Loaded) -> None:
        for _ in range(loaded.to_discard):
            try:
                self._next_batch()
            except StopIteration:
                break  # another rank's stream was longer
        self.delivered += loaded.to_discard

    def _first_after_loading(self, loaded: Loaded, loader: Any) -> Any:
        if self.is_latest:
            if not loaded.under_way and self._ledger.epochs() != self._epochs_at_start:
                self.rewind(loader)  # on resuming, Lightning calls set_epoch after iter
            self._memory.loaded = None
        self._loaded = self._loader = None
        try:
            try:
                return self._next_batch()
            finally:
                rng_state.set_generators(self._postponed)
        except StopIteration:  # it was saved after the last batch, so the next epoch is due
            pairs = zip(self._epochs, loaded.epochs, strict=False)
            self._ledger.set_epochs([ours if ours != saved else None for ours, saved in pairs])
            if not self.is_latest:
                raise
            self._memory.passes.nothing_was_left()
        self.rewind(loader)
        return self._next_batch()

    @property
    def is_latest(self) -> bool:
        """Whether the loader's state is about this pass."""
        return self._memory.ledger is self._ledger

    def bookmark(self) -> dict[str, Any]:
        """Return its place in the epoch, for the loader's ``state_dict``."""
        return self._ledger.bookmark()

    def _ready(self) -> None:
        self._epochs_at_start = self._ledger.epochs() if self._loaded else []

    def _end_epoch(self) -> None:
        self._ledger.under_way = False
        self._pass.count()

    def _next_batch(self) -> Any:
        raise NotImplementedError

    def _stop_for(self, error: BaseException) -> None:
        """Stop for good. An interruption may have lost a batch, and so shifted the rest."""
        self._failure = f"{type(error).__name__}: {error}".removesuffix(": ")
        self.close()

    def stats(self) -> dict[str, Any]:
        """Return how long it has kept its loop waiting, and inside ``profiling.record()``, why.

        The keys are ``batches``, ``seconds``, ``first_batch_s``, ``wait_s``, ``wait_share``,
        ``wait_p50_ms``, ``wait_p99_ms``, ``epoch_start_s`` and ``bottleneck``.
        """
        return self._waits.stats(self)

    def __next__(self) -> Any:
        try:
            with self._turn:
                if self._failure:
                    raise RuntimeError(
                        f"this iterator's batches were stopped by {self._failure}\n"
                        "Begin a new loop over the loader."
                    )
                asked, starts = time.perf_counter(), not self.delivered or bool(self._loaded)
                if self._loaded:
                    batch = self._first_after_loading(self._loaded, self._loader)
                elif torch_private.profiling():
                    with torch.autograd.profiler.record_function(self.label):
                        batch = self._next_batch()
                else:
                    batch = self._next_batch()
                self._waits.note(asked, time.perf_counter(), starts)
                self.delivered += 1
                if self._pass.is_open:
                    self._pass.note(self._ledger.taken)
            if (length := self.stated_length) is not None and self.delivered > length:
                warnings.warn(
                    f"Length of IterableDataset {self.dataset} was reported to be {length}, but "
                    "it has given more. With workers, each must yield only its part of the stream.",
                    stacklevel=2,
                )
            return batch
        except Exception:
            raise  # as in torch, the next batch may be asked for
        except BaseException as error:
            self._stop_for(error)
            raise


class InlineIterator(LoaderIterator):
    """The iterator of a ``DataLoader`` without workers, which makes each batch when asked.

    Args:
        loader: The loader to make one pass over.

    Example:
        >>> batches = iter(ml.DataLoader(range(4), batch_size=2))
        >>> next(batches), batches.stats()["batches"]
        (tensor([0, 1]), 1)
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__(loader)
        if loader.timeout:
            raise AssertionError("a timeout needs num_workers > 0")
        if torch_private.is_datapipe(self.dataset):
            torch_private.shard_datapipe(self.dataset, *self.rank_of_world)
        pool = self._memory.reserve.pool
        weakref.finalize(self, pool.rest).atexit = False
        ledger, keeper, loaded = self._ledger, self._ledger.keeper, self._loaded
        assert keeper
        self._open = functools.partial(self._recipe.open, pool, keeper)
        if loaded and self._resumes:
            self._resume(loaded, keeper)
        else:
            if ledger.is_stream:
                ledger.open()
            self._fetch = self._open()
            self._keys = self._begin_epoch()
        self._ready()

    def _resume(self, loaded: Loaded, keeper: rng_state.Keeper) -> None:
        ledger, mark = self._ledger, loaded.dataset_mark
        self._keys = self._begin_epoch()
        if ledger.extra:
            raise ValueError("the state is of batches that came out of order: it needs workers")
        if ledger.is_stream:
            at = Bookmark(ledger.opening, mark, ledger.taken, self._recipe.stream_keys)
            self._fetch = keeper.reopen(at, self._open, ledger.first)
            rng_state.set_generators(mark, keeper.generators)
        else:
            keeper.restore(mark)
            self._fetch = self._open()
        self._discard(loaded)
        # A framework that reads ahead had made the next batch before the last training step.
        if loaded.lowered:
            self._postponed, self._leaves = self._leaves, {}
        elif loaded.by_accelerate and loaded.same_rank:
            self._postponed, self._leaves = self._leaves, loaded.now
        self._settle(loaded)

    def rewind(self, loader: DataLoader[Any]) -> None:
        InlineIterator.__init__(self, loader)

    def _next_batch(self) -> Any:
        ledger = self._ledger
        if not ledger.first:
            ledger.note_first()
        try:
            keys = next(self._keys)
        except StopIteration:
            self._end_epoch()
            raise
        try:
            batch = self._fetch(keys)
        except Exception as error:
            if ledger.is_stream and isinstance(error, StopIteration):
                self._end_epoch()
            else:
                ledger.taken, ledger.last_keys = ledger.taken + 1, keys
            raise
        ledger.taken, ledger.last_keys = ledger.taken + 1, keys
        return torch_private.pinned(batch, self.pin_device) if self.pins else batch
