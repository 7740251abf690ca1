"""The coordinator's handle on one worker process: how it is started, woken and ended."""

from __future__ import annotations

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import signal
import socket
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Collection
from multiprocessing.connection import Connection
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess
from typing import Any

from mploader.workers import status, system
from mploader.workers.executors import process_main
from mploader.workers.executors.base import Job, Ticket
from mploader.workers.platform import inheritance
from mploader.workers.transport.link import Link
from mploader.workers.transport.slots import ReaderSlots

_INTERRUPT_INTERVAL_S = 0.05
_SERVER_LOST = 255  # the exit code that multiprocessing makes up
_KILL_WAIT_S = 5.0  # one that takes longer is stuck in the kernel, as on a dead network disk

# A fork by one thread would keep the pipes of another's new worker open, and multiprocessing
# reaps every thread's children as it starts one.
_one_at_a_time = threading.RLock()


class Worker:
    """One process, with the tasks that it has been sent and has not yet answered."""

    def __init__(self, number: int, reader: ReaderSlots) -> None:
        self.number = number
        self.tickets: deque[Ticket] = deque()
        self.process: Any = None
        self.gone = True  # it can no longer write to its slots
        self.answered = False
        self.silent_s: float | None = None  # with tasks in hand; None if it has just been heard
        self.warned_at_s = 0.0
        with _one_at_a_time:
            ours, theirs = socket.socketpair()
            try:
                their_parent_pipe, self._parent_pipe = multiprocessing.Pipe(duplex=False)
            except OSError:
                ours.close()
                theirs.close()
                raise
            ours.setblocking(False)
            self.link = Link(ours, reader)
            self._their_ends: tuple[socket.socket | Connection, ...] = theirs, their_parent_pipe
            _workers.add(self)

    def start(self, context: BaseContext, open_job: Callable[[], Job], own_positions: bool) -> None:
        with _one_at_a_time:
            ends, self._their_ends = self._their_ends, ()
            try:
                arguments = (
                    self.number,
                    open_job,
                    *ends,
                    os.getpid(),
                    self.link.reader.hand_to_new_worker(),
                    inheritance.file_positions() if own_positions else [],
                )
                try:
                    self._launch(context, arguments)
                except (BrokenPipeError, EOFError):  # killed before it had read its arguments
                    self._launch(context, arguments)
                system.kill_on_close(ends[1].fileno(), self.process.pid)
            finally:
                for end in ends:
                    end.close()

    def _launch(self, context: Any, arguments: tuple[object, ...]) -> None:
        process = context.Process(
            target=process_main.main, args=arguments, name=f"mploader-{self.number}", daemon=True
        )
        start_helpers(context.get_start_method())
        # These must not reach the child before it ignores them.
        held = [signal.SIGINT, *process_main.PREEMPTION_SIGNALS]
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, held)
        parent = multiprocessing.current_process()
        was_daemon = parent.daemon
        try:
            # A daemon is refused children because it would orphan them. Ours die with it.
            parent.daemon = False
            process.start()
            self.process, self.gone = process, False
        finally:
            parent.daemon = was_daemon
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def is_alive(self) -> bool:
        """A fork server dies of the job's SIGTERM, and its children are then reported dead too."""
        if self.process.is_alive():
            return True
        return self.process.exitcode == _SERVER_LOST and system.is_running(self.process.pid)

    def has_begun(self) -> bool:
        """Whether it has got as far as our own code, which first of all sends its status page."""
        return bool(
            self.link.status or multiprocessing.connection.wait([self.link.channel.socket], 0)
        )

    def inspect(self) -> status.Report:
        """What it is doing, with its stack."""
        return status.read_live(self.link.status, self.process.pid)

    def wake(self) -> None:
        """Undo a SIGSTOP."""
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.process.pid, signal.SIGCONT)

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self.link.channel.socket.shutdown(socket.SHUT_RDWR)

    def stop(self, grace_s: float, interrupts: Collection[int] = ()) -> int | None:
        """Wait a little for the process to end, or until an interrupt, and then kill it."""
        exit_code = None
        if (process := self.process) is not None:
            try:
                self._ends_within(grace_s, interrupts)
            finally:
                if process.is_alive():
                    process.kill()
                self.gone = self._ends_within(_KILL_WAIT_S)
            with _one_at_a_time:
                if self.gone:
                    process.join()
                exit_code, self.process = process.exitcode, None
                _unlist(process)
                with contextlib.suppress(ValueError):  # it is stuck, or someone else reaped it
                    process.close()
        self.disconnect()
        return exit_code

    def _ends_within(self, seconds: float, interrupts: Collection[int] = ()) -> bool:
        deadline = time.monotonic() + seconds
        while self.process.is_alive():
            if interrupts or time.monotonic() >= deadline:
                return False
            if multiprocessing.connection.wait([self.process.sentinel], _INTERRUPT_INTERVAL_S):
                break
            self.wake()
        return True

    def disconnect(self) -> None:
        with _one_at_a_time:  # or another thread's new worker would close a descriptor again
            self.link.channel.close()
            for end in (self._parent_pipe, *self._their_ends):
                end.close()


def start_helpers(method: str) -> None:
    """Start multiprocessing's own processes, which must be done while Ctrl-C is not blocked.

    Starting the tracker would unblock it, and the server would keep it blocked for all its forks.
    """
    if method == "spawn":
        from multiprocessing import resource_tracker

        resource_tracker.ensure_running()
    elif method == "forkserver":
        from multiprocessing import forkserver

        try:
            forkserver.ensure_running()
        except ChildProcessError:  # that server is the one of the process that forked us
            forkserver._forkserver._forkserver_pid = None  # type: ignore[attr-defined]
            forkserver.ensure_running()


def _unlist(process: BaseProcess | None) -> None:
    """Take a process off multiprocessing's list.

    At exit, multiprocessing terminates and awaits every daemon that it finds listed.
    """
    multiprocessing.process._children.discard(process)  # type: ignore[attr-defined]


_workers: weakref.WeakSet[Worker] = weakref.WeakSet()


def _disown_workers() -> None:
    """A forked child must not keep its parent's workers alive, nor talk to them."""
    global _one_at_a_time
    _one_at_a_time = threading.RLock()
    for worker in list(_workers):
        worker.disconnect()
        _unlist(worker.process)
    _workers.clear()


os.register_at_fork(after_in_child=_disown_workers)
