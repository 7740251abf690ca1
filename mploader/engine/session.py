"""One plan with its executor, for one or more epochs."""

from __future__ import annotations

import multiprocessing
import os
import sys
import weakref
from collections.abc import Generator, Iterator
from functools import partial

from mploader import extras
from mploader.columns import bulk_copy
from mploader.columns.block import Block, pop_blame
from mploader.config import Settings
from mploader.engine import executor_choice
from mploader.engine.feeds import Dispatcher
from mploader.engine.tasks import TASK_BYTES, Work, least_size
from mploader.plan.bad_samples.masking import MaskingParallel
from mploader.plan.base import Node, Origins, Rows, Stream
from mploader.plan.dealing import has_blocks
from mploader.plan.streams import Parallel, as_stream
from mploader.workers import spans, system, terminal
from mploader.workers.errors import WorkerDied
from mploader.workers.executors import capacity
from mploader.workers.executors.base import Executor, InlineExecutor, StallPolicy, ThreadExecutor
from mploader.workers.executors.processes import IdleSlots, ProcessExecutor
from mploader.workers.platform import interrupts
from mploader.workers.status import Report

# An epoch shorter than this runs inline. Workers that must be forked for each need longer to pay.
_TINY_S, _TINY_UNLESS_KEPT_S = 0.005, 0.1
_NEAR = 4  # times the limit
_MOST_DEFAULT_WORKERS = 32
# Plain copies from the user's arrays need neither the GIL nor a fork for each epoch. Columns of
# this size are shared among a few threads.
_THREAD_BYTES = 4 << 20


class Session:
    """Runs one plan on its executor. ``workers`` is the number that the pipeline asked for."""

    def __init__(
        self,
        plan: Rows,
        origins: Origins,
        settings: Settings,
        workers: int | None = None,
        idle_slots: IdleSlots | None = None,
    ) -> None:
        self.root, self.settings, self._origins = as_stream(plan), settings, origins
        self.owner = os.getpid()
        plans = list(self.root.walk())
        # Nothing of the user's can change under it, so it may work ahead and serve later loops.
        self.self_contained = not any(
            plan.runs_user_code or plan.reads_user_state for plan in plans
        )
        # With this setting the dataset looks out for changes, which costs more than a plain gather.
        self.self_contained |= (
            settings.prefetch_epochs and executor_choice.bytes_to_gather(self.root) is None
        )
        parallels = [plan for plan in plans if isinstance(plan, Parallel)]
        self._ended = False
        self._policy = StallPolicy(
            partial(_describe, origins), settings.stall_warning_s, settings.worker_timeout_s
        )
        spans.listener.plan_begins(origins.describe)
        self.executor = self._start(parallels, settings.workers_for(workers), idle_slots)
        if self.executor.in_process:
            system.expect_to_free(TASK_BYTES)  # in columns too small for slots
        # Forked workers have a copy of the user's arrays, but this process sees them change.
        self.reusable = self.self_contained or (
            self.executor.in_process and executor_choice.shows_only_arrays(self.root)
        )
        self._finalizer = weakref.finalize(self, interrupts.finalizing, self.executor.close)
        if isinstance(self.executor, ProcessExecutor) and not self.root.has_user_code():
            self.executor.grace_s = 0  # no lock of the user's can be held
        self._dispatchers = {
            parallel: Dispatcher(
                self.executor, parallel_id, settings.prefetch, least_size(parallel.feed)
            )
            for parallel_id, parallel in enumerate(parallels)
        }

    def _start(
        self, parallels: list[Parallel], workers: int | None, idle_slots: IdleSlots | None
    ) -> Executor:
        work, kind = Work(parallels), self.settings.executor
        if not parallels or workers == 0 or kind == "inline":
            return InlineExecutor(work)
        feeds = [parallel.feed for parallel in parallels]
        lengths = [feed.length for feed in feeds if isinstance(feed, Node)]
        counted = len(lengths) == len(feeds)
        most_tasks = max(sum(lengths), 1) if counted else sys.maxsize
        if kind == "ray":
            extras.require("ray", "ray")
            from mploader.workers.executors.ray_cluster import RayExecutor

            return RayExecutor(work, workers, self._policy, most_tasks)
        chooses = kind == "auto" and workers is None
        nbytes = (
            executor_choice.bytes_to_gather(self.root)
            if chooses and not self.self_contained
            else None
        )
        if nbytes is not None and nbytes < _THREAD_BYTES:
            return InlineExecutor(work)
        usual = min(system.usable_cpus(), _MOST_DEFAULT_WORKERS)
        size = min(workers or usual, most_tasks)
        job = spans.listener.for_workers(work)
        if kind == "threads":
            return ThreadExecutor(job, capacity.affordable(size, None), self._policy)
        if multiprocessing.current_process().daemon:  # another loader's worker may not have any
            return InlineExecutor(work)
        if nbytes is not None:
            size = min(size, bulk_copy.MOST_THREADS)
            return ThreadExecutor(job, size, self._policy) if size > 1 else InlineExecutor(work)
        seconds = self._warm_up()
        if chooses and self._is_tiny(seconds):
            return InlineExecutor(work)
        method = system.pipeline_start_method(self.settings.start_method)
        restart = self.settings.restart_workers is not False
        size = capacity.affordable(size, method)
        executor = ProcessExecutor(
            job,
            size,
            method,
            restart=restart,
            policy=self._policy,
            idle_slots=idle_slots,
            eager=False,
            near_gpu=self.settings.numa,
        )
        # A stream may be short, but a later fork copies the locks and pipes that its code holds.
        # So the usual number start before it does, and the others once it has work for them.
        try:
            executor.start_all(size if counted else usual)
        except BaseException:
            executor.close(0)
            raise
        return executor

    def _warm_up(self) -> float:
        with spans.listener.warm_up():
            return executor_choice.warm(self.root)

    def _is_tiny(self, seconds: float) -> bool:
        limit = _TINY_S if self.self_contained else _TINY_UNLESS_KEPT_S
        # The first trial had to fill fresh memory, so a near miss deserves another.
        return seconds < limit or (seconds < _NEAR * limit and self._warm_up() < limit)

    @property
    def closed(self) -> bool:
        return self._ended or not self._finalizer.alive

    def close(self) -> None:
        self._ended = True
        if self._finalizer.alive:
            self.executor.close()
            self._finalizer.detach()

    def dispatch(self, parallel: Parallel, epoch: int) -> Iterator[Block]:
        dispatcher, feed = self._dispatchers[parallel], parallel.feed
        if isinstance(feed, Node):
            # A guess at the next epoch would fetch a whole window that may never be used.
            works_ahead = self.reusable and self.self_contained and not has_blocks(feed)
            return dispatcher.positions(feed.length, epoch, works_ahead)
        stages = (
            None if isinstance(parallel, MaskingParallel) else parallel.stages
        )  # its results have gaps
        return dispatcher.blocks(feed.blocks(self, epoch), stages)

    def blocks(self, epoch: int, stream: Stream | None = None) -> Generator[Block, None, None]:
        """An epoch of the plan, or of one ``stream`` in it. Any failure ends the session."""
        try:
            yield from (stream or self.root).blocks(self, epoch)
        except GeneratorExit:
            raise
        except BaseException as error:
            self._ended = True  # at once, in case a second Ctrl-C follows
            self.close()
            self._explain(error)
            raise

    def _explain(self, error: BaseException) -> None:
        if isinstance(error, WorkerDied):
            error.elaborate(self._policy.activity(error.task, error.report))
        blame = pop_blame(error)
        where = [blame[key] for key in ("step", "within") if key in blame]
        if "origin" in blame:
            where.append(self._origins.describe(blame["origin"]))
        if where:
            error.add_note("mploader: in " + ", ".join(where))
        terminal.escape_error(error)


def _describe(origins: Origins, task: object, report: Report) -> str:
    """What a worker is doing, from the rows on its status page."""
    if report.item is not None:
        return f"at {origins.describe(report.item)}"
    rows = [*map(origins.describe, report.items), *["..."] * (report.total > len(report.items))]
    return f"on a block of {report.total} row(s): {', '.join(rows)}" if rows else "on a block"
