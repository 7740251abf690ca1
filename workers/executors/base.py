"""The executor interface, and the two executors that stay in this process."""

from __future__ import annotations

import itertools
import logging
import multiprocessing
import os
import sys
import threading
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from concurrent import futures
from dataclasses import dataclass
from typing import Any

from mploader.workers import status, terminal
from mploader.workers.status import Report
from mploader.workers.transport import slots

# Called once in each worker with its number. It returns the function that does a task.
Job = Callable[[int], Callable[[Any], object]]

WORKER_BYTES = 64 << 20  # what one may hold of tasks and their results
_THREAD_GRACE_S = 1.0

log = logging.getLogger("mploader")
log.addFilter(terminal.escape_record)


@dataclass(frozen=True)
class StallPolicy:
    """What to do about a worker that is silent for long, and how to say what it is doing.

    ``describe`` gets the task and the worker's report. It must not keep the executor's owner alive.
    """

    describe: Callable[[Any, Report], str] = lambda task, report: "doing a task"
    warning_s: float = 60
    timeout_s: float | None = None

    def activity(self, task: object, report: Report) -> str:
        """The words after "it was"."""
        return report.activity(lambda busy: self.describe(task, busy))


def log_stall(worker: str, seconds: float, doing: str, stack: str) -> None:
    text = f"{worker} has given nothing for {seconds:.0f} seconds. It is {doing}.\n{stack}"
    log.warning("mploader: %s", text.rstrip())


class Ticket:
    """A submitted task. Redeem it once, with ``result`` or ``discard``."""

    __slots__ = ("deaths", "discarded", "outcome", "task", "worker")

    def __init__(self, task: object) -> None:
        self.task = task
        self.worker: int | None = None
        self.outcome: Any = None  # the executor's own business
        self.deaths = 0
        self.discarded = False


class Executor(ABC):
    """Runs tasks in any order and hands back each result on request. Not for sharing by threads."""

    size: int  # tasks that can run at once
    in_process = True

    @abstractmethod
    def submit(self, task: object, worker: int | None = None) -> Ticket:
        """Queue a task. Never blocks. Only processes keep a state, so only they heed ``worker``."""

    def take_on(self, ticket: Ticket) -> None:
        """Queue again the task of a ticket that a closed executor of this kind gave."""
        ticket.outcome = self.submit(ticket.task, ticket.worker).outcome

    def wait(self, tickets: Collection[Ticket], timeout: float | None = None) -> Ticket | None:
        """The ticket to ask about next. By default it is the first, and ``result`` waits."""
        return next(iter(tickets))

    @abstractmethod
    def result(self, ticket: Ticket) -> Any:
        """Wait for a task, and return its result or raise its exception."""

    def ready(self, ticket: Ticket) -> bool:
        """Whether ``result`` would return without waiting for a worker."""
        return True

    def discard(self, tickets: Collection[Ticket]) -> None:
        """Give up these results. Tasks that have started still finish."""
        for ticket in tickets:
            ticket.discarded = True

    @property
    def leased(self) -> int:
        """How many large buffers of results are still held."""
        return slots.current_pool().leased

    def close(self) -> None:
        """Stop the workers. Results already returned stay valid."""
        slots.trim_private()


class InlineExecutor(Executor):
    """Runs each task in the calling thread, when its result is asked for."""

    size = 0

    def __init__(self, job: Job) -> None:
        self._run = job(0)

    def submit(self, task: object, worker: int | None = None) -> Ticket:
        return Ticket(task)

    def result(self, ticket: Ticket) -> object:
        words = status.set_aside()  # a worker's page is about its own task, not one within it
        try:
            return self._run(ticket.task)
        finally:
            status.restore(words)


class ThreadExecutor(Executor):
    """Runs tasks on threads, which helps as far as they release the GIL."""

    def __init__(self, job: Job, size: int, policy: StallPolicy | None = None) -> None:
        self.size, self._owner, self._policy = size, os.getpid(), policy or StallPolicy()
        local, numbers = threading.local(), itertools.count()
        busy: dict[int, Ticket] = {}  # by thread

        def run(ticket: Ticket) -> object:
            busy[thread := threading.get_ident()] = ticket
            try:
                if not hasattr(local, "run"):
                    local.run = job(next(numbers))
                return local.run(ticket.task)
            finally:
                del busy[thread]

        self._run, self._busy = run, busy
        self._threads = futures.ThreadPoolExecutor(size, "mploader")

    def submit(self, task: object, worker: int | None = None) -> Ticket:
        ticket = Ticket(task)
        ticket.outcome = self._threads.submit(self._run, ticket)
        return ticket

    def result(self, ticket: Ticket) -> object:
        if not ticket.outcome.done():
            self._wait(ticket)
        future, ticket.outcome = ticket.outcome, None
        return future.result()

    def _wait(self, ticket: Ticket) -> None:
        if os.getpid() != self._owner:
            raise forked_away(self._owner)
        waited_s, due_s = 0.0, self._policy.warning_s
        while futures.wait([ticket.outcome], due_s - waited_s).not_done:
            waited_s, due_s = due_s, 2 * due_s
            frames = sys._current_frames()
            # Any of them may hold what the awaited one needs.
            for thread in self._busy.copy().keys() & frames.keys():
                stack = "".join(traceback.format_stack(frames[thread]))
                log_stall(f"worker thread {thread}", waited_s, "at this point", stack)

    def ready(self, ticket: Ticket) -> bool:
        return bool(ticket.outcome.done())

    def discard(self, tickets: Collection[Ticket]) -> None:
        for ticket in tickets:
            ticket.outcome.cancel()

    def close(self) -> None:
        """Stop the threads. One that is stuck cannot be killed, and is left to itself."""
        if os.getpid() != self._owner:
            return
        self._threads.shutdown(wait=False, cancel_futures=True)
        # The collector may close us from one of our own threads, which cannot wait for itself.
        if not on_worker_thread():
            running = [future for t in self._busy.copy().values() if (future := t.outcome)]
            futures.wait(running, _THREAD_GRACE_S)
        super().close()


def on_worker_thread() -> bool:
    return threading.current_thread().name.startswith("mploader_")


def in_worker() -> bool:
    """Whether this is a thread or a process of a pool's, ours or another loader's."""
    return on_worker_thread() or multiprocessing.current_process().daemon


def forked_away(owner: int) -> RuntimeError:
    """The error for a forked child that goes on with its parent's iterator."""
    return RuntimeError(
        f"this iterator's workers belong to process {owner}, from which this one was forked. "
        "Begin a new loop here."
    )
