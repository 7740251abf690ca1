"""The one scheduler, on which both pipelines and ``DataLoader`` run.

A *feed* says what the tasks of an epoch are. The scheduler keeps a *window* of them in flight on
the feed's executor, and hands them back as they finish. When the epoch has no more, the room in the
window goes to *early* tasks, which are the feed's guess at the next epoch's. The scheduler has no
thread: it works only while it is called.
"""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from mploader.workers.errors import WorkerDied
from mploader.workers.executors.base import Executor, Ticket


@dataclass(slots=True, eq=False)
class Task:
    """Some ``work`` for this ``worker``, or for any. A subclass's fields stay in this process."""

    work: object
    worker: int | None = None
    collected: bool = False  # its result has been taken from the executor
    ticket: Ticket = field(init=False)


T = TypeVar("T", bound=Task)


class Feed(ABC, Generic[T]):
    """What a front gives the scheduler: its workers, its tasks, and how many may be in flight."""

    executor: Executor
    window: int

    @abstractmethod
    def next_task(self, early: T | None) -> T | None:
        """The epoch's next task, or None. Return ``early`` itself if that guess was right."""

    def early_task(self, last: T | None) -> T | None:
        """A task of a later epoch, to follow the ``last`` such task, or None."""
        return None

    def replace_workers(self, death: WorkerDied, first: T, again: bool) -> None:
        """Make ``executor`` a new one that can go on from the task ``first``, or raise ``death``.

        It is called for an executor that does not replace its own workers. ``again`` says that no
        task has been delivered since the last call.
        """
        raise death

    def timed_out(self, task: T) -> Exception:
        """The error for a task that was waited for too long."""
        return TimeoutError("no worker has answered in time")


class Scheduler(Generic[T]):
    """Delivers tasks ``in_order`` or as they finish, and waits ``timeout_s`` for any to finish.

    It is ``broken`` once an error or a Ctrl-C has come out of the executor. A reply may have been
    lost then, which would shift the rest, so the owner must stop the workers.
    """

    def __init__(self, in_order: bool = True, timeout_s: float | None = None) -> None:
        self._in_order, self._timeout_s = in_order, timeout_s
        self._pending: deque[T] = deque()  # of this epoch, in the order of submission
        self._early: deque[T] = deque()
        self._just_replaced = self.broken = False

    def begin(self, feed: Feed[T]) -> None:
        """Give up what is left of the last epoch, and take tasks from ``feed``.

        The caller keeps the feed alive. A feed may refer to the scheduler's owner, and that cycle
        would keep the workers after the loop is gone.
        """
        self._feed: Feed[T] = weakref.proxy(feed)
        self._executor = feed.executor
        self._discard(self._pending)

    def fill(self, until_ready: bool = False) -> None:
        """Fill the window, or with ``until_ready``, stop as soon as a task can be delivered."""
        while self.request():
            if until_ready and self._executor.ready(self._pending[0].ticket):
                return

    def request(self) -> bool:
        """Ask the feed for one task if the window has room, and say whether one came."""
        feed, pending, early = self._feed, self._pending, self._early
        if len(pending) >= feed.window:
            return False
        guess = early[0] if early else None
        task = feed.next_task(guess)
        if task is None:
            return self._work_ahead()
        if task is guess:
            pending.append(early.popleft())
            return True
        if early:
            self._discard(early)
        self._start(task, pending)
        return True

    def submit(self, task: T) -> None:
        """Start a task of this epoch, whether or not the window has room."""
        self._start(task, self._pending)

    def next(self) -> T | None:
        """Wait for the task whose turn it is, and take it out of the window, if there is one."""
        pending = self._pending
        if not pending:
            return None
        task = pending[0]
        if not self._in_order:
            for task in pending:
                if task.collected:
                    break
            else:
                task = self._any_of(pending)
        elif task.collected:
            pass
        elif self._timeout_s is None:
            self._wait((task.ticket,))
        else:
            unfinished = list(pending)
            while (done := self._any_of(unfinished)) is not task:  # each restarts the clock
                unfinished.remove(done)
        pending.remove(task)
        self._just_replaced = False
        return task

    def result(self, task: T) -> Any:
        """What the worker returned for a finished task, or its exception. Ask only once."""
        task.collected = True
        return self._executor.result(task.ticket)

    def finished(self) -> Iterator[T]:
        """The uncollected tasks that could be delivered at once. They stay in the window."""
        for task in self._pending:
            if task.collected:
                continue
            try:
                ready = self._executor.ready(task.ticket)
            except WorkerDied as death:  # raised again at the first task that it withholds
                death.__traceback__ = None  # or the executor, which keeps it, would keep our owner
                return
            except BaseException:
                self.broken = True
                raise
            if ready:
                yield task
            elif self._in_order:
                return

    def drain(self) -> list[T]:
        """Wait for all of this epoch's tasks, ask for no more, and take them out of the window."""
        pending = self._pending
        while unfinished := [t for t in pending if t.ticket.outcome is None and not t.collected]:
            self._any_of(unfinished)
        drained = list(pending)
        pending.clear()
        return drained

    def cancel(self) -> None:
        """Give up all tasks. Those that have started still finish."""
        self._discard(self._pending)
        self._discard(self._early)

    def clear(self) -> None:
        """Forget all tasks, once the workers have been stopped."""
        self._pending.clear()
        self._early.clear()

    def _work_ahead(self) -> bool:
        early = self._early
        if len(self._pending) + len(early) >= self._feed.window:
            return False
        task = self._feed.early_task(early[-1] if early else None)
        if task is not None:
            self._start(task, early)
        return task is not None

    def _start(self, task: T, queue: deque[T]) -> None:
        try:
            task.ticket = self._executor.submit(task.work, task.worker)
        except BaseException:
            self.broken = True
            raise
        queue.append(task)

    def _discard(self, tasks: deque[T]) -> None:
        self._executor.discard([task.ticket for task in tasks if not task.collected])
        tasks.clear()

    def _any_of(self, tasks: Sequence[T]) -> T:
        tickets = [task.ticket for task in tasks]
        ticket = self._wait(tickets)
        if ticket is None:
            raise self._feed.timed_out(tasks[0])
        return tasks[tickets.index(ticket)]

    def _wait(self, tickets: Collection[Ticket]) -> Ticket | None:
        try:
            while True:
                try:
                    return self._executor.wait(tickets, self._timeout_s)
                except WorkerDied as death:
                    self._replace_workers(death)
        except BaseException:
            self.broken = True
            raise

    def _replace_workers(self, death: WorkerDied) -> None:
        """New workers do all pending tasks again, since a result may depend on the one before."""
        self._feed.replace_workers(death, self._pending[0], self._just_replaced)
        self._executor, self._just_replaced = self._feed.executor, True
        self._early.clear()
        for task in self._pending:
            task.collected = False
            self._executor.take_on(task.ticket)
