"""What every iterator of a loader does, and the one that needs no workers."""

from __future__ import annotations

import functools
import threading
import time
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from mploader import tracing
from mploader.device import Uploader
from mploader.loader import cloned_generators, rng_state, torch_private
from mploader.loader.dataset_epochs import EpochAttributes
from mploader.loader.epoch_progress import EpochProgress, Position, fuses
from mploader.loader.fetch import FetchSpec
from mploader.loader.fuse import status
from mploader.loader.passes import PassCounter
from mploader.loader.resume import LoadedState
from mploader.loader.rng_state import ResumePoint, RngSnapshot
from mploader.workers.executors.processes import IdleSlots
from mploader.workers.transport import slots


class SlotReserve:
    """The slots that wait between epochs. All loaders share one, which goes with the last."""

    _shared: weakref.ref[SlotReserve] | None = None

    def __init__(self) -> None:
        self.pool, self.idle_slots = slots.Pool(), IdleSlots()

    @classmethod
    def shared(cls) -> SlotReserve:
        reserve = (cls._shared and cls._shared()) or cls()
        cls._shared = weakref.ref(reserve)
        return reserve


class LoaderState:
    """What a loader keeps from one epoch to the next."""

    def __init__(self) -> None:
        self.reserve, self.passes = SlotReserve.shared(), PassCounter()
        self.drawn: cloned_generators.Drawn | None = None
        self.dataset_was: EpochAttributes | None = None  # as the persistent workers have it
        self.sets_epoch = False  # the loader's ``set_epoch`` has been called
        self.lost_count = False  # torch's workers are in the middle of a pass
        self.progress: EpochProgress | None = None
        self.loaded: LoadedState | None = None  # until a pass has been asked for a batch
        self.behind: Position | None = None  # the position, while a batch is read ahead
        self.uploader: Uploader | None = None  # kept, since it learns whether pages may be locked

    def __reduce__(self) -> tuple[type[LoaderState], tuple[()]]:
        return LoaderState, ()

    def switch_to(self, progress: EpochProgress | None, loaded: LoadedState | None = None) -> None:
        self.progress, self.loaded, self.behind = progress, loaded, None

    def drawn_from(self, dataset: object) -> cloned_generators.Drawn:
        if self.drawn is None:
            self.drawn = cloned_generators.drawn_from(dataset)
        return self.drawn

    @classmethod
    def of(cls, loader: DataLoader[object]) -> LoaderState:
        """Return the loader's state.

        It is added on first use, because after ``install`` the loader may be torch's own.
        """
        return vars(loader).get("_mploader") or vars(loader).setdefault("_mploader", cls())


class LoaderIterator(torch_private.BaseIterator):
    """One pass over a loader. ``_delivered`` counts the batches that it has given.

    Threads may share it, and then each batch goes to one of them.
    """

    def __init__(self, loader: DataLoader[object]) -> None:
        # A persistent iterator is made anew in place, maybe while another thread waits its turn.
        self._turn: threading.RLock = vars(self).get("_turn") or threading.RLock()
        self._failure: str | None = None
        self._loader_state = loader_state = LoaderState.of(loader)
        self._waits = tracing.Waits()
        self._progress, loaded = EpochProgress(loader), loader_state.loaded
        loader_state.switch_to(self._progress, loaded)
        self._loaded = loaded  # until the first batch
        self._loader = loader if loaded else None
        self._resumes = bool(loaded and (loaded.under_way or loaded.keeps_seeds))
        # The global generators, as the first batch is to leave them.
        self._postponed: RngSnapshot = {}
        self._pass = loader_state.passes.begin(
            loader, self._progress, bool(loaded and loaded.under_way)
        )
        self._epochs = self._progress.epochs() if loaded else []
        if loaded:
            self._saved_globals = loaded.globals_to_restore
            if not self._resumes:
                self._restore_process(loaded)
        if not loader.num_workers and not self._progress.is_stream:
            self._progress.open()
        super().__init__(loader)
        if loaded and self._resumes:
            if loaded.keeps_seeds:
                self._set_seeds(*loaded.where["seeds"])
            self._progress.adopt(loaded.where)
        self._progress.seeds = [self._epoch_seed, self._datapipe_seed]
        spec = FetchSpec(
            self._source,
            loader.collate_fn,
            self._batched,
            loader.drop_last,
            status.kernels_for(loader, fuses(loader)),
            loader.batch_size,
        )
        self._spec, self._delivered = self._adapted(spec), 0

    def _adapted(self, spec: FetchSpec) -> FetchSpec:
        """A subclass that passes over bad samples makes its batches another way."""
        return spec

    def _begin_epoch(self) -> Iterator[object]:
        """The keys of each batch."""
        self._delivered = 0
        if not self._resumes:
            return self._progress.keys(self._sampler_iterator, self._batched)
        self._resumes, self._delivered = False, self._progress.taken
        keys = self._progress.remaining_keys(self._batched)
        self._pass = self._loader_state.passes.resumed(self._source)
        return keys

    def _restore_process(self, loaded: LoadedState) -> None:
        """Leave this process as it was when the state was saved."""
        progress = self._progress
        if not loaded.under_way:
            progress.set_epochs(self._epochs)
            progress.load_place(loaded.where["place"] if loaded.same_rank else {})
            if progress.dataset_state:
                progress.dataset_state.restore(loaded.dataset_snapshot)
        rng_state.set_generators(self._saved_globals | loaded.where["own"], progress.generators())

    def _discard(self, loaded: LoadedState) -> None:
        for _ in range(loaded.to_discard):
            try:
                self._next_batch()
            except StopIteration:
                break  # another rank's stream was longer
        self._delivered += loaded.to_discard

    def _first_after_loading(self, loaded: LoadedState, loader: Any) -> object:
        if self._is_latest:
            if not loaded.under_way and self._progress.epochs() != self._epochs_at_start:
                self._rewind(loader)  # on resuming, Lightning calls set_epoch after iter
            self._loader_state.loaded = None
        self._loaded = self._loader = None
        try:
            try:
                return self._next_batch()
            finally:
                rng_state.set_generators(self._postponed)
        except StopIteration:  # it was saved after the last batch, so the next epoch is due
            pairs = zip(self._epochs, loaded.epochs, strict=False)
            self._progress.set_epochs([ours if ours != saved else None for ours, saved in pairs])
            if not self._is_latest:
                raise
            self._loader_state.passes.nothing_was_left()
        self._rewind(loader)
        return self._next_batch()

    @property
    def _is_latest(self) -> bool:
        """Whether the loader's state is about this pass."""
        return self._loader_state.progress is self._progress

    def _position(self) -> Position:
        """Return its place in the epoch, for the loader's ``state_dict``."""
        return self._progress.position()

    def _ready(self) -> None:
        self._epochs_at_start = self._progress.epochs() if self._loaded else []

    def _end_epoch(self) -> None:
        self._progress.under_way = False
        self._pass.count()

    def _next_batch(self) -> object:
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
                asked, starts = time.perf_counter(), not self._delivered or bool(self._loaded)
                if self._loaded:
                    batch = self._first_after_loading(self._loaded, self._loader)
                elif torch_private.profiling():
                    with torch.autograd.profiler.record_function(self._label):
                        batch = self._next_batch()
                else:
                    batch = self._next_batch()
                self._waits.note(asked, time.perf_counter(), starts)
                self._delivered += 1
                if self._pass.is_open:
                    self._pass.note(self._progress.taken)
            if (length := self._stated_length) is not None and self._delivered > length:
                warnings.warn(
                    f"Length of IterableDataset {self._source} was reported to be {length}, but "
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

    def __init__(self, loader: DataLoader[object]) -> None:
        super().__init__(loader)
        if loader.timeout:
            raise AssertionError("a timeout needs num_workers > 0")
        if torch_private.is_datapipe(self._source):
            torch_private.shard_datapipe(self._source, *self._rank_of_world)
        pool = self._loader_state.reserve.pool
        weakref.finalize(self, pool.rest).atexit = False
        progress, dataset_state, loaded = self._progress, self._progress.dataset_state, self._loaded
        assert dataset_state
        self._open = functools.partial(self._spec.open, pool, dataset_state)
        if loaded and self._resumes:
            self._resume(loaded, dataset_state)
        else:
            if progress.is_stream:
                progress.open()
            self._fetch = self._open()
            self._keys = self._begin_epoch()
        self._ready()

    def _resume(self, loaded: LoadedState, dataset_state: rng_state.DatasetState) -> None:
        progress, snapshot = self._progress, loaded.dataset_snapshot
        self._keys = self._begin_epoch()
        if progress.extra:
            raise ValueError("the state is of batches that came out of order: it needs workers")
        if progress.is_stream:
            at = ResumePoint(progress.opening, snapshot, progress.taken, self._spec.stream_keys)
            self._fetch = dataset_state.reopen(at, self._open, progress.first)
            rng_state.set_generators(snapshot, dataset_state.generators)
        else:
            dataset_state.restore(snapshot)
            self._fetch = self._open()
        self._discard(loaded)
        # A framework that reads ahead had made the next batch before the last training step.
        if loaded.was_read_ahead:
            self._postponed, self._saved_globals = self._saved_globals, {}
        elif loaded.by_accelerate and loaded.same_rank:
            self._postponed, self._saved_globals = self._saved_globals, loaded.now
        self._restore_process(loaded)

    def _rewind(self, loader: DataLoader[object]) -> None:
        InlineIterator.__init__(self, loader)

    def _next_batch(self) -> object:
        progress = self._progress
        if not progress.first:
            progress.note_first()
        try:
            keys = next(self._keys)
        except StopIteration:
            self._end_epoch()
            raise
        try:
            batch = self._fetch(keys)
        except Exception as error:
            if progress.is_stream and isinstance(error, StopIteration):
                self._end_epoch()
            else:
                progress.taken, progress.last_keys = progress.taken + 1, keys
            raise
        progress.taken, progress.last_keys = progress.taken + 1, keys
        return torch_private.pinned(batch, self._pin_device) if self._pins else batch
