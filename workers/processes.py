"""The executor whose workers are processes.

It has no thread and no signal handler: all its work happens inside ``submit`` and ``wait``.
"""

from __future__ import annotations

import atexit
import contextlib
import logging
import multiprocessing
import multiprocessing.util  # its exit handler must be registered first, to run after ours
import os
import select
import signal
import socket
import time
import weakref
from collections import deque
from collections.abc import Callable, Collection
from typing import Any

from mploader.workers import child, status, system
from mploader.workers.errors import Failure, WorkerDied
from mploader.workers.executors import Executor, Job, Ticket
from mploader.workers.link import Link
from mploader.workers.slots import HOARD, LARGE_BYTES, Mirror

_QUEUED_PER_WORKER = 2  # one to work on, and one so that it never waits for us
_LIVENESS_INTERVAL_MS = 250
_EXIT_GRACE_S = 1.0
_INTERRUPT_INTERVAL_S = 0.05
_DEATHS_PER_TASK = 2

_log = logging.getLogger("mploader")


class Depot:
    """Keeps the slots of closed executors for the next one, which is spared filling fresh pages."""

    def __init__(self) -> None:
        self.mirrors: list[Mirror] = []

    def take(self) -> Mirror:
        try:
            return self.mirrors.pop()
        except IndexError:
            return Mirror()

    @property
    def largest(self) -> int:
        """The size of the largest slot that those executors used."""
        return max((mirror.largest for mirror in self.mirrors), default=0)

    def __reduce__(self) -> Any:
        return Depot, ()


class _Worker:
    """The coordinator's handle on one process."""

    def __init__(self, number: int, mirror: Mirror) -> None:
        self.number = number
        self.tickets: deque[Ticket] = deque()  # sent and not yet answered
        self.process: Any = None
        ours, self._their_socket = socket.socketpair()
        ours.setblocking(False)
        self.link = Link(ours, mirror)
        self._their_lifeline, self._lifeline = multiprocessing.Pipe(duplex=False)
        _workers.add(self)

    def start(self, context: Any, open_job: Callable[[], Job]) -> None:
        inherited = self.link.mirror.bequeath()
        ends = self._their_socket, self._their_lifeline
        arguments = (self.number, open_job, *ends, os.getpid(), inherited)
        process = context.Process(
            target=child.main, args=arguments, name=f"mploader-{self.number}", daemon=True
        )
        # Ctrl-C must not reach the child before it ignores it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            process.start()
            self.process = process
        finally:
            for end in ends:
                end.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self.link.channel.socket.shutdown(socket.SHUT_RDWR)

    def stop(self, grace_s: float, interrupts: Collection[int] = ()) -> int | None:
        """Wait a little for the process to end, or until an interrupt, and then kill it."""
        exit_code = None
        if (process := self.process) is not None:
            try:
                deadline = time.monotonic() + grace_s
                while not interrupts and process.is_alive() and time.monotonic() < deadline:
                    process.join(_INTERRUPT_INTERVAL_S)
            finally:
                process.kill()
                process.join()
            exit_code, self.process = process.exitcode, None
            with contextlib.suppress(ValueError):  # someone else reaped it
                process.close()
        self.disconnect()
        return exit_code

    def disconnect(self) -> None:
        self.link.channel.close()
        self._lifeline.close()


class ProcessExecutor(Executor):
    """Runs tasks in ``size`` processes.

    With ``restart``, a worker that dies is replaced and its tasks are done again, and only a
    task that kills two workers fails. Without it, any death makes ``wait`` raise ``WorkerDied``.
    ``context`` is a start method's name, a multiprocessing context, or None for Python's default.
    Unless ``eager``, the first worker can be given work while the others have yet to be started,
    by their first task or by ``start_all``.
    """

    in_process = False

    def __init__(
        self,
        job: Job,
        size: int,
        context: Any = None,
        *,
        restart: bool = True,
        depot: Depot | None = None,
        eager: bool = True,
    ) -> None:
        self.size = size
        self.owner = os.getpid()
        self._restart = restart
        self._depot = depot or Depot()
        if context is None or isinstance(context, str):
            context = multiprocessing.get_context(system.start_method(context))
        self._context = context
        self._forks = self._context.get_start_method() == "fork"
        self._workers: dict[int, _Worker] = {}
        self._by_descriptor: dict[int, _Worker] = {}
        self._backlog: deque[Ticket] = deque()
        self._poller = select.poll()
        self._death: WorkerDied | None = None
        self._started = 0
        self._winding_down = self._lends_large = False
        self._shipment = None
        self._open_job: Callable[[], Job] = lambda: job
        _executors.add(self)
        try:
            if not self._forks:
                from mploader.workers.shipping import Shipment  # cloudpickle is slow to import

                self._shipment = Shipment(job)
                self._open_job = self._shipment.open
            self._start_up_to(size if eager else 1)
        except BaseException:
            self.close(0)
            raise

    @property
    def inherited(self) -> bool:
        """Whether this is a forked copy, which has no workers."""
        return os.getpid() != self.owner

    @property
    def pids(self) -> list[int]:
        return [worker.process.pid for worker in self._workers.values()]

    @property
    def leased(self) -> int:
        return sum(len(worker.link.mirror.leases) for worker in self._workers.values())

    def submit(self, task: Any, worker: int | None = None) -> Ticket:
        """Queue a task for the first worker with room, or for the one given."""
        ticket = Ticket(task)
        if worker is None:
            self._backlog.append(ticket)
            self._assign()
        elif self._death is None:
            if worker >= self._started:
                self._start_up_to(worker + 1)
            self._send(self._workers[worker], ticket)
        return ticket

    def wait(self, tickets: Collection[Ticket], timeout: float | None = None) -> Ticket | None:
        """The first of ``tickets`` that is finished, or None if none is within ``timeout``."""
        deadline = None if timeout is None else time.monotonic() + timeout
        wait_ms: float = 0 if self._backlog else -1  # keep workers fed, even with results in hand
        while True:
            if wait_ms >= 0:
                self._pump(wait_ms)
            for ticket in tickets:
                if ticket.outcome is not None:
                    return ticket
            if self._death:
                raise self._death
            if not self._workers and not self._backlog:
                raise RuntimeError("the workers have been stopped")
            if deadline is None:
                wait_ms = _LIVENESS_INTERVAL_MS
            elif (left := deadline - time.monotonic()) > 0 or wait_ms < 0:
                wait_ms = min(_LIVENESS_INTERVAL_MS, max(left, 0) * 1000)
            else:
                return None

    def ready(self, ticket: Ticket) -> bool:
        return self.wait((ticket,), 0) is not None

    def result(self, ticket: Ticket) -> Any:
        if ticket.outcome is None or self._backlog:
            self.wait((ticket,))
        outcome, ticket.outcome = ticket.outcome, None
        if isinstance(outcome, WorkerDied):
            raise outcome
        link, parcel = outcome
        value = link.unpack(parcel)
        if type(value) is Failure:
            raise value.rebuild()
        return value

    def discard(self, tickets: Collection[Ticket]) -> None:
        for ticket in tickets:
            outcome, ticket.outcome, ticket.discarded = ticket.outcome, None, True
            if isinstance(outcome, tuple):
                outcome[0].discard(outcome[1])
        self._backlog = deque(ticket for ticket in self._backlog if not ticket.discarded)

    def start_all(self) -> None:
        self._start_up_to(self.size)

    def wind_down(self) -> None:
        """No more tasks will come, so each worker may exit as soon as it has answered its last."""
        self._winding_down = True

    def inspect(self, number: int) -> status.Report:
        """What a live worker is doing, with its stack."""
        worker = self._workers[number]
        return status.read_live(worker.link.status, worker.process.pid)

    def close(self, grace_s: float = _EXIT_GRACE_S) -> None:
        """Workers get ``grace_s`` to finish a task, in case it holds a lock of the user's."""
        if self.inherited:
            return
        with system.ctrl_c_deferred() as interrupts:
            self._close(grace_s, interrupts)

    def _close(self, grace_s: float, interrupts: Collection[int]) -> None:
        self._backlog.clear()
        for worker in self._workers.values():
            worker.hang_up()
        deadline = time.monotonic() + grace_s
        for number in sorted(self._workers, reverse=True):
            self._workers[number].stop(deadline - time.monotonic(), interrupts)
            mirror = self._workers.pop(number).link.mirror
            if len(mirror.leases) > HOARD:
                mirror.retire_leased()
            if self._forks:
                self._depot.mirrors.append(mirror)
        self._by_descriptor.clear()
        shipment, self._shipment = self._shipment, None
        if shipment:
            shipment.close()
        super().close()

    def _start_up_to(self, count: int) -> None:
        while self._started < count:
            self._started += 1
            self._start(self._started - 1)

    def _start(self, number: int) -> _Worker:
        with system.ctrl_c_deferred():  # the hooks that run around a fork would swallow it
            mirror = self._depot.take() if self._forks else Mirror()
            worker = self._workers[number] = _Worker(number, mirror)
            worker.start(self._context, self._open_job)
            self._by_descriptor[worker.link.channel.socket.fileno()] = worker
            self._poller.register(worker.link.channel.socket, select.POLLIN)
        return worker

    def _assign(self) -> None:
        while self._backlog and self._death is None:
            if len(self._workers) < self.size:
                self._start(min(set(range(self.size)) - set(self._workers)))
            worker = min(self._workers.values(), key=_load)
            if len(worker.tickets) >= _QUEUED_PER_WORKER:
                return
            self._send(worker, self._backlog.popleft())

    def _send(self, worker: _Worker, ticket: Ticket) -> None:
        worker.link.send(ticket.task)
        ticket.worker = worker.number
        worker.tickets.append(ticket)
        self._watch_unsent(worker)

    def _watch_unsent(self, worker: _Worker) -> None:
        if worker.link.channel.unsent:
            self._poller.modify(worker.link.channel.socket, select.POLLIN | select.POLLOUT)

    def _pump(self, wait_ms: float) -> None:
        if wait_ms and self._lends_large:  # or a worker may fill a new slot beside a free one
            for worker in self._by_descriptor.values():
                if len(worker.tickets) > 1:
                    worker.link.hand_back()
                    self._watch_unsent(worker)
        events = self._poller.poll(wait_ms)
        for descriptor, event in events:
            worker = self._by_descriptor[descriptor]
            channel = worker.link.channel
            if event & select.POLLOUT:
                channel.flush()
                if not channel.unsent:
                    self._poller.modify(descriptor, select.POLLIN)
            self._receive(worker)
            if channel.ended:
                self._bury(worker)
            elif self._winding_down and not worker.tickets:
                self._poller.unregister(descriptor)
                del self._by_descriptor[descriptor]
                worker.hang_up()
        if wait_ms and not events:  # a process that the worker forked can keep its socket open
            for worker in list(self._by_descriptor.values()):
                if not worker.process.is_alive() and not self._poller.poll(0):
                    self._bury(worker)
        if self._backlog:
            self._assign()

    def _receive(self, worker: _Worker) -> None:
        link = worker.link
        for parcel in link.receive(wait=False):
            ticket = worker.tickets.popleft()
            if ticket.discarded:
                link.discard(parcel)
            else:
                ticket.outcome = link, parcel
        if link.mirror.largest >= LARGE_BYTES:
            self._lends_large = True

    def _bury(self, worker: _Worker) -> None:
        descriptor, pid = worker.link.channel.socket.fileno(), worker.process.pid
        self._poller.unregister(descriptor)
        exit_code = worker.stop(_EXIT_GRACE_S)
        del self._by_descriptor[descriptor], self._workers[worker.number]
        death = WorkerDied(worker.number, pid, exit_code, status.read(worker.link.status))
        if worker.tickets and not death.report.idle:
            death.task = worker.tickets[0].task
        if not self._restart:
            self._death = self._death or death
            return
        if worker.tickets and not death.report.idle:
            running = worker.tickets[0]
            running.deaths += 1
            if running.deaths >= _DEATHS_PER_TASK:
                worker.tickets.popleft().outcome = death
        _log.warning("mploader: %s; another takes its place", death)
        self._backlog.extendleft(t for t in reversed(worker.tickets) if not t.discarded)


def _load(worker: _Worker) -> int:
    return len(worker.tickets)


_workers: weakref.WeakSet[_Worker] = weakref.WeakSet()
_executors: weakref.WeakSet[ProcessExecutor] = weakref.WeakSet()


def _disown_workers() -> None:
    """A forked child must not keep its parent's workers alive, nor talk to them."""
    for worker in list(_workers):
        worker.disconnect()
        # A child that exits normally would terminate every daemon that it finds listed there.
        multiprocessing.process._children.discard(worker.process)  # type: ignore[attr-defined]
    _workers.clear()


@atexit.register
def _close_all() -> None:
    for executor in list(_executors):
        executor.close()


os.register_at_fork(after_in_child=_disown_workers)
