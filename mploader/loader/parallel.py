"""A loader's iterator when there are workers: it runs the loader's feed on the scheduler."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
from multiprocessing.process import BaseProcess
from typing import Any, NoReturn

from torch.utils.data import DataLoader

from mploader import ranks
from mploader.engine.scheduler import Scheduler
from mploader.loader import (
    cloned_generators,
    forkserver,
    repeated_streams,
    rng_state,
    tensors,
    torch_private,
)
from mploader.loader.dataset_epochs import EpochAttributes, Setting
from mploader.loader.epoch_progress import option, repairs
from mploader.loader.feed import GRACE_AFTER_ERROR_S, BatchTask, KeysGuess, LoaderFeed
from mploader.loader.iterators import LoaderIterator
from mploader.loader.pinning import Pinner
from mploader.loader.rng_state import FoundGenerators, RngSnapshot
from mploader.loader.worker import Job, NextPass, Raised, ResultWithChanges, StreamEnded
from mploader.workers import system
from mploader.workers.status import Report


class WorkerIterator(LoaderIterator):
    """A pass over a loader with workers.

    As in torch, the sampler is asked once for each batch that is handed out.
    """

    def __init__(self, loader: DataLoader[object]) -> None:
        super().__init__(loader)
        self._size, self._persistent = loader.num_workers, loader.persistent_workers
        self._feed = feed = LoaderFeed(
            loader, self._progress, self._loader_state.reserve.idle_slots
        )
        self._scheduler = Scheduler[BatchTask](loader.in_order, loader.timeout or None)
        self._check: repeated_streams.RepeatCheck | None = None
        loaded = self._loaded if self._resumes else None
        try:
            job = self._job(loader)
            settings = self._dataset_changes(loader)
            make_pinner = functools.partial(Pinner, self._pin_device) if self._pins else None
            feed.start_workers(job, make_pinner, self._resumes)
            self._scheduler.begin(feed)
            if loaded is None:
                self._open_sampler(loader)
            if loaded is None or loaded.under_way:
                self._fill()
            feed.executor.start_all()
            if loaded:
                self._discard(loaded)
                self._restore_process(loaded)
                if not loaded.under_way:  # the persistent workers are as the last epoch left them
                    self._resumes = False
                    self._begin_again(loader, settings or [])
        except BaseException as error:
            self._stop_for(error)
            raise
        self._ready()

    def _job(self, loader: DataLoader[object]) -> Job:
        context = loader.multiprocessing_context
        method = system.start_method(context and context.get_start_method())
        if method == "forkserver":
            forkserver.preload()
        if method != "fork":
            tensors.register_job_reducers()
        rng_state.prepare()
        self._drawn = self._loader_state.drawn_from(self._source)
        reseeds = self._progress.reseeds and not self._spec.seeded  # which seeds every generator
        return Job(
            self._spec,
            self._size,
            self._epoch_seed,
            self._datapipe_seed,
            self._rank_of_world,
            loader.worker_init_fn,
            [],
            self._pass.number,
            ranks.place().rank,
            dict(self._drawn) if reseeds else None,
            self._spec.is_stream and self._size > 1 and repairs(loader),
            FoundGenerators.search(self._source, loader.collate_fn) if method == "fork" else None,
        )

    def _dataset_changes(self, loader: DataLoader[object]) -> list[Setting] | None:
        """What persistent workers' copies lack, or None if only new workers can have it."""
        if not self._persistent or option(loader, "prefetch_epochs"):  # which sees every change
            return []
        was, now = self._loader_state.dataset_was, EpochAttributes(self._source)
        if was is not None and not (repairs(loader) or self._loader_state.sets_epoch):
            return []
        self._loader_state.dataset_was = now
        return now.changes_since(was) if was else []

    def _rewind(self, loader: DataLoader[object]) -> None:
        if self._feed.inherited:  # another thread may have been at it when we were forked
            self._turn = threading.RLock()
        with self._turn:
            try:
                unfit = self._loader_state.loaded or self._failure or self._feed.executor.closed
                if unfit or (settings := self._dataset_changes(loader)) is None:
                    self.close()  # only new workers can take a loaded state
                    WorkerIterator.__init__(self, loader)
                else:
                    self._loader_state.switch_to(self._progress)
                    self._pass = self._loader_state.passes.begin(loader, self._progress)
                    self._begin_again(loader, settings)
            except BaseException as error:
                self._stop_for(error)
                raise

    def _open_sampler(self, loader: DataLoader[object]) -> None:
        self._progress.open()
        self._restart_sampler(loader)
        self._feed.job = dataclasses.replace(  # for workers that replace dead ones
            self._feed.job, shared_seed=self._datapipe_seed, pass_number=self._pass.number
        )

    def _begin_again(self, loader: DataLoader[object], settings: list[Setting]) -> None:
        self._drain()
        self._open_sampler(loader)
        self._progress.seeds = [self._epoch_seed, self._datapipe_seed]
        if settings or not self._spec.seeded:  # whose tasks name their pass
            rewind = NextPass(self._datapipe_seed, self._pass.number, settings)
            for worker in range(self._size):
                self._scheduler.submit(BatchTask(rewind, worker))
            self._drain()
        self._fill()

    def _drain(self) -> None:
        """Let the pending tasks finish, and keep only how they moved the workers' generators."""
        for task in self._scheduler.drain():
            if not task.collected:
                with contextlib.suppress(Exception):
                    self._split_result(task)
            if task.moved:
                self._absorb(task.worker, task.moved)

    @property
    def _workers(self) -> list[BaseProcess]:
        """The worker processes, where Ultralytics looks for them on torch's iterator."""
        return self._feed.executor.processes

    def close(self) -> None:
        self._feed.stop_workers(GRACE_AFTER_ERROR_S if self._failure else None)
        with self._turn:  # a thread that was waiting for them has been woken by now
            self._scheduler.clear()
        if kernels := self._spec.image_kernels:
            kernels.workers_stopped()

    def _fill(self) -> None:
        progress, fresh = self._progress, not self._resumes
        keys = self._begin_epoch()
        if fresh:
            progress.workers_begin()
            progress.note_first()
        if self._feed.job.checks_stream:
            size = self._spec.batch_size or 1
            self._check = repeated_streams.RepeatCheck(
                self._source,
                size,
                progress.counts,
                lambda worker: progress.latest[worker].get("traits"),
            )
        self._feed.begin_epoch(keys, self._guess())
        for _ in range(self._feed.window):
            self._scheduler.request()

    def _guess(self) -> KeysGuess | None:
        """A subclass that works ahead says how to guess the next epoch's keys."""
        return None

    def _next_batch(self) -> object:
        scheduler, feed = self._scheduler, self._feed
        try:
            while task := scheduler.next():
                try:
                    answer = task.answer if task.collected else self._take(task)
                except Exception:  # the batch would not pickle
                    feed.delivered(task)
                    scheduler.request()
                    raise
                if task.moved:
                    self._absorb(task.worker, task.moved)
                if self._check:
                    self._compare(self._check, task.worker, answer)
                if type(answer) is StreamEnded:
                    if feed.retire(task.worker):
                        scheduler.request()
                    continue
                feed.delivered(task)
                scheduler.request()
                if type(answer) is Raised:
                    self._raise(answer, task)
                if feed.pinner:
                    self._pin_ahead()
                    return answer.result()
                return answer
        except BaseException as error:
            if scheduler.broken:
                self._stop_for(error)
            raise
        self._end_epoch()
        if not self._persistent:
            self.close()
        raise StopIteration

    def _compare(self, check: repeated_streams.RepeatCheck, worker: int, answer: Any) -> None:
        try:
            if check.is_settled:
                self._check = None
            elif type(answer) is StreamEnded:
                check.end(worker)
            elif type(answer) is not Raised:
                check.see(worker, answer.result if self._feed.pinner else lambda: answer)
        except RuntimeError as error:
            self._stop_for(error)
            raise

    def _absorb(self, worker: int, moved: RngSnapshot) -> None:
        if "drawn" in moved:
            note = functools.partial(cloned_generators.note, self._drawn, moved.pop("drawn"))
            # A stream's order may follow from it, and a look on one rank must not change that.
            if self._spec.is_stream:
                self._pass.once_counted(note)
            else:
                note()
        self._progress.absorb(worker, moved)

    def _split_result(self, task: BatchTask) -> Any:
        task.moved = None  # it may have come from workers that have since been replaced
        answer = self._scheduler.result(task)
        if type(answer) is ResultWithChanges:
            answer, task.moved = answer
        return answer

    def _take(self, task: BatchTask) -> Any:
        answer, pinner = self._split_result(task), self._feed.pinner
        if pinner and type(answer) not in (StreamEnded, Raised):
            return pinner.submit(answer)
        return answer

    def _pin_ahead(self) -> None:
        """Start on the batches that have arrived, so that they are pinned during the next step."""
        for task in self._scheduler.finished():
            try:
                task.answer = self._take(task)
            except Exception as error:
                task.answer = Pinner.failed(error)

    def _raise(self, answer: Raised, task: BatchTask) -> NoReturn:
        original = answer.failure.rebuild()
        original.__cause__ = None  # the message will hold the traceback
        text = answer.trace
        if answer.place is not None:
            doing = self._feed.policy.describe(task.work, Report(item=answer.place))
            text += f"The worker was {doing}."
        try:
            torch_private.raise_as_torch(
                original, f"in DataLoader worker process {task.worker}", text
            )
        except BaseException as error:
            # Torch's frame holds the error, and that cycle would keep our workers.
            raise error.with_traceback(None) from original
