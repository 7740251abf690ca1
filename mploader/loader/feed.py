"""The loader's feed: torch's schedule, and the worker processes that follow it."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import os
import pickle
import reprlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from mploader import config
from mploader.engine.scheduler import Feed, Task
from mploader.loader import sampling
from mploader.loader.epoch_progress import EpochProgress
from mploader.loader.pinning import Pinner
from mploader.loader.rng_state import ResumePoint, RngSnapshot
from mploader.loader.worker import Job, NextPass
from mploader.workers.errors import WorkerDied
from mploader.workers.executors.base import StallPolicy, log
from mploader.workers.executors.processes import IdleSlots, ProcessExecutor
from mploader.workers.platform import interrupts
from mploader.workers.status import Report

GRACE_AFTER_ERROR_S = 0.05
_GRACE_S = 5.0  # as torch gives a worker to finish its batch, in case it holds a lock

KeysGuess = Callable[[], Iterator[object]]  # gives the likely keys of the next epoch's batches


@dataclass(slots=True, eq=False)
class BatchTask(Task):
    """A loader's task, whose work is a batch's keys or a ``NextPass``."""

    worker: int = 0
    number: int | None = None  # in the sampler's order, if the batch may leave that
    moved: RngSnapshot | None = None  # came with the result, and counts when that is delivered
    answer: Any = None  # the result, if it was collected before its turn


class LoaderFeed(Feed[BatchTask]):
    """Batch k goes whole to worker k mod W, and the window is ``prefetch_factor * W``."""

    executor: ProcessExecutor

    def __init__(
        self, loader: DataLoader[object], progress: EpochProgress, idle_slots: IdleSlots
    ) -> None:
        if not loader.prefetch_factor or loader.prefetch_factor < 0:
            raise AssertionError("prefetch_factor must be greater than 0 when there are workers")
        self._progress, self._idle_slots, self._owner = progress, idle_slots, os.getpid()
        self._size, self._in_order = loader.num_workers, loader.in_order
        self.window = loader.prefetch_factor * self._size
        self._context, self._timeout_s = loader.multiprocessing_context, loader.timeout
        self._winds_down = not loader.persistent_workers and not progress.is_stream
        # Torch starts every worker before it asks the sampler, which they might notice.
        self._eager = not sampling.is_self_contained(progress.samplers[0])
        self._restarts = config.current().restart_workers is True
        self._finalizer: weakref.finalize[..., LoaderFeed] | None = None
        self._guessed: Iterator[tuple[int, object]] | None = None

    @property
    def inherited(self) -> bool:
        """Whether this is a forked copy. There is no executor to ask if the start has failed."""
        return os.getpid() != self._owner

    def start_workers(
        self, job: Job, make_pinner: Callable[[], Pinner] | None, resumes: bool
    ) -> None:
        """Unless the sampler might be noticed, some are left for ``executor.start_all``."""
        self.job, self._make_pinner = job, make_pinner
        describe = functools.partial(_describe, job.spec.is_stream, job.spec.batched)
        self.policy = StallPolicy(describe, config.current().stall_warning_s)
        self._start(self._resume_points(self._progress.under_way) if resumes else [])

    def stop_workers(self, grace_s: float | None = None) -> None:
        if self._finalizer and self._finalizer.alive:
            _stop(self.executor, self.pinner, grace_s)
            self._finalizer.detach()

    def begin_epoch(self, keys: Iterator[object], guess: KeysGuess | None) -> None:
        """Begin to send tasks.

        ``keys`` gives those of each batch, from the place that the epoch has reached.
        """
        progress, self._keys = self._progress, keys
        self._guess, self._guessed = guess, None
        self._asked, self._given = progress.taken, frozenset(progress.extra)
        workers = itertools.cycle(range(self._size))
        self._turns = itertools.islice(workers, progress.turn % self._size, None)
        self._loads = dict.fromkeys(range(self._size), 0)  # of the workers that have more to give

    def next_task(self, early: BatchTask | None) -> BatchTask | None:
        try:
            keys = next(self._keys)
            while self._asked in self._given:  # out of order, before the state was saved
                self._asked += 1
                keys = next(self._keys)
        except StopIteration:
            if self._winds_down:
                self._keys = iter(())  # one that went on after its end would find no workers
                self.executor.wind_down()
            return None
        if not (loads := self._loads):
            return None
        worker = next(self._turns)
        while worker not in loads:
            worker = next(self._turns)
        if not self._in_order:
            room = max(self.window // len(loads), min(loads.values()) + 1)
            while loads.get(worker, room) >= room:
                worker = next(self._turns)
        if early and early.worker == worker and pickle.dumps(early.work) == pickle.dumps(keys):
            task = early
        else:
            task = BatchTask(keys, worker)
        if not self._in_order and not self._progress.is_stream:
            task.number = self._asked
        self._asked += 1
        loads[worker] += 1
        return task

    def early_task(self, last: BatchTask | None) -> BatchTask | None:
        if self._guess is not None:
            self._guessed = self._guessed or enumerate(self._guess())
            for number, keys in self._guessed:
                return BatchTask(keys, number % self._size)
        return None

    def delivered(self, task: BatchTask) -> None:
        """Count a batch, or the error that came in its place."""
        worker = task.worker
        self._progress.deliver(worker, task.number)
        if self._in_order:
            self._progress.last_keys = task.work
        if worker in self._loads:
            self._loads[worker] -= 1

    def retire(self, worker: int) -> bool:
        """Send no more to a worker whose stream has ended. False if that was known already."""
        return self._loads.pop(worker, None) is not None

    def replace_workers(self, death: WorkerDied, first: BatchTask, again: bool) -> None:
        """Start all of them as a resumed loader would, unless the last ones gave nothing either."""
        death.args = (f"DataLoader {death}",)
        doing = self.policy.activity(death.task, death.report)
        if not self._restarts or again:
            death.repeated = self._restarts
            death.elaborate(doing)
            raise death
        # As text: a handler may keep the record, and the traceback would keep us.
        log.warning("mploader: %s. It was %s. The workers are started again.", str(death), doing)
        self.stop_workers()
        self._guessed = None
        self._start(self._resume_points(type(first.work) is not NextPass))
        self.executor.start_all()

    def timed_out(self, task: BatchTask) -> Exception:
        self.executor.grace_s = GRACE_AFTER_ERROR_S
        report = self.executor.inspect(task.worker)
        return RuntimeError(
            f"DataLoader timed out after {self._timeout_s} seconds. Worker {task.worker} is "
            f"{self.policy.activity(task.work, report)}.\n{report.stack}".rstrip()
        )

    def _resume_points(self, under_way: bool) -> list[ResumePoint]:
        """Where each worker was after the last of its batches that has been delivered."""
        progress = self._progress
        if not under_way:
            return [ResumePoint({}, snapshot | {"spent": True}, 0) for snapshot in progress.latest]
        openings, keys = progress.openings or [{}] * self._size, self.job.spec.stream_keys
        places = zip(openings, progress.latest, progress.counts, strict=True)
        return [ResumePoint(*place, keys) for place in places]

    def _start(self, resume_points: list[ResumePoint]) -> None:
        self.executor = ProcessExecutor(
            dataclasses.replace(self.job, resume_points=resume_points),
            self._size,
            self._context,
            restart=False,
            policy=self.policy,
            idle_slots=self._idle_slots,
            eager=self._eager,
            near_gpu=config.current().numa,
            share_positions=self._progress.is_stream,  # its workers may take turns at one file
        )
        self.executor.grace_s = _GRACE_S
        self.pinner = self._make_pinner() if self._make_pinner else None
        stop = functools.partial(_stop, self.executor, self.pinner)
        self._finalizer = weakref.finalize(self, interrupts.finalizing, stop)


def _describe(is_stream: bool, batched: bool, task: object, report: Report) -> str:
    if is_stream:
        return "reading or collating its stream"
    keys: Any = sampling.unpacked(task) if batched else task
    if report.item is None:
        return f"making the batch of indices {reprlib.repr(keys)}"
    key = next(itertools.islice(keys, report.item, None), None) if batched else keys
    return f"reading the sample at index {reprlib.repr(key)}"


def _stop(executor: ProcessExecutor, pinner: Pinner | None, grace_s: float | None = None) -> None:
    if pinner:
        pinner.close()
    executor.close(grace_s)
