"""The executor interface, and the two executors that stay in this process."""

from __future__ import annotations

import itertools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from concurrent import futures
from typing import Any

from mploader.workers import slots

# Called once in each worker with its number. It returns the function that does a task.
Job = Callable[[int], Callable[[Any], Any]]


class Ticket:
    """A submitted task. Redeem it once, with ``result`` or ``discard``."""

    __slots__ = ("deaths", "discarded", "outcome", "task", "worker")

    def __init__(self, task: Any) -> None:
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
    def submit(self, task: Any) -> Ticket:
        """Queue a task. Never blocks."""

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
        slots.current_pool().trim(0)


class InlineExecutor(Executor):
    """Runs each task in the calling thread, when its result is asked for."""

    size = 0

    def __init__(self, job: Job) -> None:
        self._run = job(0)

    def submit(self, task: Any) -> Ticket:
        return Ticket(task)

    def result(self, ticket: Ticket) -> Any:
        return self._run(ticket.task)


class ThreadExecutor(Executor):
    """Runs tasks on threads, which helps as far as they release the GIL."""

    def __init__(self, job: Job, size: int) -> None:
        self.size = size
        local, numbers = threading.local(), itertools.count()

        def run(task: Any) -> Any:
            if not hasattr(local, "run"):
                local.run = job(next(numbers))
            return local.run(task)

        self._run = run
        self._threads = futures.ThreadPoolExecutor(size, "mploader")

    def submit(self, task: Any) -> Ticket:
        ticket = Ticket(task)
        ticket.outcome = self._threads.submit(self._run, task)
        return ticket

    def result(self, ticket: Ticket) -> Any:
        future, ticket.outcome = ticket.outcome, None
        return future.result()

    def ready(self, ticket: Ticket) -> bool:
        return bool(ticket.outcome.done())

    def discard(self, tickets: Collection[Ticket]) -> None:
        for ticket in tickets:
            ticket.outcome.cancel()

    def close(self) -> None:
        # The collector may close us from one of our own threads, which cannot join itself.
        ours = threading.current_thread().name.startswith("mploader_")
        self._threads.shutdown(wait=not ours, cancel_futures=True)
        super().close()
