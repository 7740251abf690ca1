"""The executor whose workers are processes.

It has no thread and no signal handler: all its work happens inside ``submit`` and ``wait``. If
either is interrupted, a reply may be lost and the next taken for it, so it fails for good.
"""

from __future__ import annotations

import contextlib
import errno
import multiprocessing
import os
import select
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Collection
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess

from mploader.workers import spans, status, system
from mploader.workers.errors import Failure, WorkerDied
from mploader.workers.executors.base import (
    Executor,
    Job,
    StallPolicy,
    Ticket,
    forked_away,
    log,
    log_stall,
)
from mploader.workers.executors.process_handle import Worker
from mploader.workers.platform import exits, fork_safety, interrupts, numa
from mploader.workers.transport.slots import LARGE_BYTES, MANY_LEASES, ReaderSlots

_QUEUED_PER_WORKER = 2  # one to work on, and one so that it never waits for us
_HEALTH_CHECK_INTERVAL_S = 0.25
_LONGEST_COUNTED_S = 1.0  # a longer gap between two checks may be a suspension of the whole job
_EXIT_GRACE_S = 1.0
_DEATHS_PER_TASK = 2


class IdleSlots:
    """Keeps the slots of closed executors for the next one, which is spared filling fresh pages."""

    def __init__(self) -> None:
        self.readers: list[ReaderSlots] = []

    def take(self) -> ReaderSlots:
        try:
            return self.readers.pop()
        except IndexError:
            return ReaderSlots()

    def __reduce__(self) -> tuple[object, ...]:
        return IdleSlots, ()


class ProcessExecutor(Executor):
    """Runs tasks in ``size`` processes. Any thread may close it.

    With ``restart``, a worker that dies is replaced and its tasks are done again, and only a
    task that kills two workers fails. Without it, any death makes ``wait`` raise ``WorkerDied``.
    ``context`` is a start method's name, a multiprocessing context, or None for Python's default.
    Unless ``eager``, the first worker can be given work while the others have yet to be started,
    by a task that finds no idle worker or by ``start_all``. Unless ``share_positions``, each forked
    worker has a position of its own in every file that is open for reading. With ``near_gpu``,
    workers stay on the NUMA node of this rank's GPU.
    """

    in_process = False

    def __init__(
        self,
        job: Job,
        size: int,
        context: BaseContext | str | None = None,
        *,
        restart: bool = True,
        policy: StallPolicy | None = None,
        idle_slots: IdleSlots | None = None,
        eager: bool = True,
        share_positions: bool = False,
        near_gpu: bool = False,
    ) -> None:
        self.size, self.owner = size, os.getpid()
        self.grace_s = _EXIT_GRACE_S  # for a worker to finish its task, which may hold a lock
        self._restart, self._policy, self._idle_slots = (
            restart,
            policy or StallPolicy(),
            idle_slots or IdleSlots(),
        )
        if context is None or isinstance(context, str):
            context = multiprocessing.get_context(system.start_method(context))
        self._context = context
        self._forks = self._context.get_start_method() == "fork"
        self._own_positions = self._forks and not share_positions
        self._cpus = numa.cpus_for(size) if near_gpu else None
        self._workers: dict[int, Worker] = {}
        self._by_descriptor: dict[int, Worker] = {}
        self._changing = threading.RLock()  # held while workers come or go
        self._backlog: deque[Ticket] = deque()
        self._poller = select.poll()
        self._failure: BaseException | None = None
        self._started, self._checked_at = 0, time.monotonic()
        self._winding_down = self._lends_large = False
        self._pickled_job = None
        self._open_job: Callable[[], Job] = lambda: job
        self.closed = False
        try:
            exits.watch(self)
            if not self._forks:
                from mploader.workers.transport.job_pickle import (
                    PickledJob,
                )  # cloudpickle is slow to import

                self._pickled_job = PickledJob(job)
                self._open_job = self._pickled_job.open
            self._start_up_to(size if eager else 1)
        except BaseException as error:
            self.close(0)
            self._explain(error)
            raise

    def __del__(self) -> None:
        if vars(self).get("closed") is False:  # Ctrl-C came before its maker could store it
            self.close(0)

    @property
    def inherited(self) -> bool:
        """Whether this is a forked copy, which has no workers."""
        return os.getpid() != self.owner

    @property
    def processes(self) -> list[BaseProcess]:
        return [worker.process for worker in self._workers.values()]

    @property
    def pids(self) -> list[int]:
        return [worker.process.pid for worker in self._workers.values()]

    @property
    def leased(self) -> int:
        return sum(len(worker.link.reader.leases) for worker in list(self._workers.values()))

    def submit(self, task: object, worker: int | None = None) -> Ticket:
        """Queue a task for the first worker with room, or for the one given."""
        ticket = Ticket(task)
        ticket.worker = worker
        self.take_on(ticket)
        return ticket

    def take_on(self, ticket: Ticket) -> None:
        """Queue a ticket that is new, or that a closed executor gave, for ``ticket.worker``."""
        ticket.outcome, number = None, ticket.worker
        try:
            if number is None:
                self._backlog.append(ticket)
                self._assign()
            elif self._failure is None:
                if number >= self._started:
                    self._start_up_to(number + 1)
                self._send(self._workers[number], ticket)
        except BaseException as error:
            self._break(error)
            raise

    def wait(self, tickets: Collection[Ticket], timeout: float | None = None) -> Ticket | None:
        """The first of ``tickets`` that is finished, or None if none is within ``timeout``."""
        deadline = None if timeout is None else time.monotonic() + timeout
        wait_s: float = 0 if self._backlog else -1  # keep workers fed, even with results in hand
        while not self.closed:
            if wait_s >= 0 and self._failure is None:
                try:
                    self._poll(wait_s)
                except BaseException as error:
                    self._break(error)
                    raise
            for ticket in tickets:
                if ticket.outcome is not None:
                    return ticket
            if self._failure:
                raise self._failure
            if deadline is None:
                wait_s = _HEALTH_CHECK_INTERVAL_S
            elif (left := deadline - time.monotonic()) > 0 or wait_s < 0:
                wait_s = min(_HEALTH_CHECK_INTERVAL_S, max(left, 0))
            else:
                return None
        raise self._refusal()

    def ready(self, ticket: Ticket) -> bool:
        return self.wait((ticket,), 0) is not None

    def result(self, ticket: Ticket) -> object:
        if ticket.outcome is None or self._backlog or self.closed:  # its slots may be another's
            self.wait((ticket,))
        outcome, ticket.outcome = ticket.outcome, None
        if isinstance(outcome, WorkerDied):
            raise outcome
        link, parcel = outcome
        if spans.listener is spans.NOBODY:  # an empty span would show in batches of one sample
            value = link.unpack(parcel)
        else:
            with spans.span(spans.HAND_OVER):
                value = link.unpack(parcel)
        if type(value) is Failure:
            raise value.rebuild()
        return value

    def discard(self, tickets: Collection[Ticket]) -> None:
        for ticket in tickets:
            outcome, ticket.outcome, ticket.discarded = ticket.outcome, None, True
            if isinstance(outcome, tuple) and not self.closed:
                outcome[0].discard(outcome[1])
        self._backlog = deque(ticket for ticket in self._backlog if not ticket.discarded)

    def start_all(self, most: int = sys.maxsize) -> None:
        try:
            self._start_up_to(min(self.size, most))
        except BaseException as error:
            self._break(error)
            raise

    def wind_down(self) -> None:
        """Let each worker exit once it has answered its last task, since no more will come."""
        self._winding_down = True

    def inspect(self, number: int) -> status.Report:
        """What a live worker is doing, with its stack."""
        return self._workers[number].inspect()

    def close(self, grace_s: float | None = None) -> None:
        """Kill the workers that have not left within ``grace_s``, by default the attribute."""
        if self.inherited:
            return
        with interrupts.deferred() as presses, self._changing:
            self.closed, self._failure = True, None
            for worker in self._workers.values():
                if not self._forks and worker.process and not worker.has_begun():
                    worker.process.kill()  # it would take seconds to import, and holds no lock
                worker.hang_up()
            deadline = time.monotonic() + (self.grace_s if grace_s is None else grace_s)
            while self._workers:
                worker = self._workers.pop(max(self._workers))
                worker.stop(deadline - time.monotonic(), presses)
                reader = worker.link.reader
                if len(reader.leases) > MANY_LEASES:
                    reader.retire_leased()
                if self._forks and worker.gone:
                    self._idle_slots.readers.append(reader)
            self._by_descriptor, self._backlog = {}, deque()
            pickled_job, self._pickled_job = self._pickled_job, None
            if pickled_job:
                pickled_job.close()
            super().close()

    def _refusal(self) -> BaseException:
        if self.inherited:
            return forked_away(self.owner)
        return (
            SystemExit() if exits.is_abandoned() else RuntimeError("the workers have been stopped")
        )

    def _break(self, error: BaseException) -> None:
        if not self.closed:
            self._failure = self._failure or error
            self._explain(error)
        elif isinstance(error, Exception):  # another thread has closed us, under our feet
            raise self._refusal() from None

    def _explain(self, error: BaseException) -> None:
        if isinstance(error, OSError) and error.errno == errno.EMFILE:
            error.add_note(
                f"mploader: {self.size} worker(s) need about {4 * self.size + 8} free descriptors, "
                f"and the limit for all is {os.sysconf('SC_OPEN_MAX')}. Raise `ulimit -n`."
            )

    def _start_up_to(self, count: int) -> None:
        while self._started < count:
            self._started += 1
            self._start(self._started - 1)

    def _start(self, number: int) -> None:
        # No lock is held while waiting, since the other thread may need it in a finalizer.
        while not self._try_to_start(number, self._forks and fork_safety.wait_for_other_threads()):
            pass

    def _try_to_start(self, number: int, watched: bool) -> bool:
        # The hooks that run around a fork would swallow a Ctrl-C.
        with interrupts.deferred(), self._changing, fork_safety.watching(watched):
            if self.closed or exits.is_abandoned():
                raise self._refusal()
            reader = self._idle_slots.take() if self._forks else ReaderSlots()
            worker = self._workers[number] = Worker(number, reader)
            with exits.quietly_if_ending():
                worker.start(self._context, self._open_job, self._own_positions)
            if fork_safety.was_unsafe():
                self._workers.pop(number).stop(0)
                return False
            if self._cpus:
                with contextlib.suppress(OSError):  # its death is noticed later
                    os.sched_setaffinity(worker.process.pid, self._cpus)
            self._by_descriptor[worker.link.channel.socket.fileno()] = worker
            self._poller.register(worker.link.channel.socket, select.POLLIN)
            return True

    def _assign(self) -> None:
        while self._backlog and self._failure is None:
            if len(self._workers) < self._started:
                self._start(min(set(range(self._started)) - set(self._workers)))
            elif self._started < self.size and all(map(_load, self._workers.values())):
                self._start_up_to(self._started + 1)
            worker = min(self._workers.values(), key=_load)
            if len(worker.tickets) >= _QUEUED_PER_WORKER:
                return
            self._send(worker, self._backlog.popleft())

    def _send(self, worker: Worker, ticket: Ticket) -> None:
        worker.link.send(ticket.task)
        ticket.worker = worker.number
        worker.tickets.append(ticket)
        if worker.link.channel.unsent:
            self._watch_unsent(worker)

    def _watch_unsent(self, worker: Worker) -> None:
        self._poller.modify(worker.link.channel.socket, select.POLLIN | select.POLLOUT)

    def _poll(self, wait_s: float) -> None:
        if wait_s and self._lends_large:  # or a worker may fill a new slot beside a free one
            for worker in self._by_descriptor.values():
                if len(worker.tickets) > 1:
                    worker.link.hand_back()
                    if worker.link.channel.unsent:
                        self._watch_unsent(worker)
        for descriptor, event in self._poller.poll(wait_s * 1000):
            worker = self._by_descriptor[descriptor]
            channel, worker.silent_s = worker.link.channel, None
            if event & select.POLLOUT:
                channel.flush()
                if not channel.unsent:
                    self._poller.modify(descriptor, select.POLLIN)
            self._receive(worker)
            if self._winding_down and not worker.tickets:
                self._stop_listening(worker)
                worker.hang_up()
            elif channel.ended:
                self._handle_death(worker)
        if time.monotonic() - self._checked_at >= _HEALTH_CHECK_INTERVAL_S:
            self._check_health()
        if self._backlog:
            self._assign()

    def _receive(self, worker: Worker) -> None:
        link = worker.link
        for parcel in link.receive(wait=False):
            ticket, worker.answered = worker.tickets.popleft(), True
            if ticket.discarded:
                link.discard(parcel)
            else:
                ticket.outcome = link, parcel
        if link.reader.largest >= LARGE_BYTES:
            self._lends_large = True

    def _stop_listening(self, worker: Worker) -> None:
        descriptor = worker.link.channel.socket.fileno()
        self._poller.unregister(descriptor)
        del self._by_descriptor[descriptor]

    def _check_health(self) -> None:
        """Look for what no socket tells: workers that are dead, stopped or stalled."""
        last, self._checked_at = self._checked_at, time.monotonic()
        for worker in list(self._by_descriptor.values()):
            if not worker.is_alive():  # a process that it forked keeps its socket open
                worker.hang_up()  # what it had sent is still read first
            elif worker.silent_s is None or not worker.tickets:
                worker.silent_s, worker.warned_at_s = 0.0 if worker.tickets else None, 0.0
            else:
                worker.silent_s += min(self._checked_at - last, _LONGEST_COUNTED_S)
                self._look_into(worker, worker.silent_s)

    def _look_into(self, worker: Worker, silent_s: float) -> None:
        policy, name = self._policy, f"worker {worker.number} (pid {worker.process.pid})"
        if system.is_stopped(worker.process.pid):
            log.warning("mploader: %s had been stopped by a signal, and is continued", name)
            worker.wake()
        if policy.timeout_s is not None and silent_s >= policy.timeout_s:
            self._handle_death(worker, stalled=worker.inspect())
        elif silent_s >= max(policy.warning_s, 2 * worker.warned_at_s):
            worker.warned_at_s, report = silent_s, worker.inspect()
            doing = policy.activity(worker.tickets[0].task, report)
            log_stall(name, silent_s, doing, report.stack)

    def _handle_death(self, worker: Worker, stalled: status.Report | None = None) -> None:
        """Deal with a worker that has died, or kill one that has ``stalled`` for too long."""
        with self._changing:
            pid, tickets = worker.process.pid, worker.tickets
            self._stop_listening(worker)
            exit_code = worker.stop(0 if stalled else _EXIT_GRACE_S)
            del self._workers[worker.number]
        report = stalled or status.read(worker.link.status)
        timeout_s = self._policy.timeout_s if stalled else None
        death = WorkerDied(worker.number, pid, exit_code, report, timeout_s)
        death.task, death.forked = tickets[0].task if tickets else None, self._forks
        if not self._restart:
            self._failure = self._failure or death
            return
        # Workers that die before their first answer would otherwise be replaced for ever.
        if tickets and (stalled or report.phase != status.IDLE or not worker.answered):
            tickets[0].deaths += 1
            death.repeated = tickets[0].deaths >= _DEATHS_PER_TASK
            if stalled or death.repeated:
                tickets.popleft().outcome = death
        if not stalled and not death.repeated:
            doing = self._policy.activity(death.task, report)
            log.warning("mploader: %s. It was %s. Another takes its place.", death, doing)
        self._backlog.extendleft(t for t in reversed(tickets) if not t.discarded)


def _load(worker: Worker) -> int:
    return len(worker.tickets)
