"""The life of a worker process."""

from __future__ import annotations

import gc
import os
import signal
import socket
import threading
import traceback
from collections import deque
from collections.abc import Callable
from multiprocessing.connection import Connection

from mploader.workers import spans, status, system
from mploader.workers.errors import Failure
from mploader.workers.executors.base import Job
from mploader.workers.platform import fork_safety, inheritance
from mploader.workers.transport import slots
from mploader.workers.transport.link import Link, Parcel

# A scheduler sends these to every process of a job, and the loop may need more batches before it
# can save. If they end the coordinator, its workers die with it.
PREEMPTION_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


def main(
    number: int,
    open_job: Callable[[], Job],
    connection: socket.socket,
    parent_pipe: Connection,
    coordinator: int,
    inherited: list[slots.Slot],
    positions: list[inheritance.Position],
) -> None:
    """Answer each task, in order, until the coordinator hangs up."""
    if fork_safety.was_unsafe():
        os._exit(0)  # another will be forked
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the coordinator's to handle
    for notice in PREEMPTION_SIGNALS:
        signal.signal(notice, lambda *_: None)  # programs that we run would inherit SIG_IGN
        signal.siginterrupt(notice, False)
    signal.set_wakeup_fd(-1)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT, *PREEMPTION_SIGNALS])
    system.keep_freed_memory()
    gc.freeze()  # collecting inherited objects would copy their pages and run their finalizers
    inheritance.separate(positions)

    connection.setblocking(True)
    link = Link(connection, slots.ReaderSlots(), inherited)
    inherited.clear()
    page = status.Page(link.announce)
    try:
        system.die_with(coordinator, parent_pipe.fileno())
        link.pool.owner = threading.get_ident()
        slots.use_pool(link.pool)
        _serve(link, page, _start(open_job, number), number)
    except BaseException as error:
        page.write(traceback.format_exc())  # the coordinator's error will show it
        raise error if isinstance(error, SystemExit) else SystemExit(1) from None


def _serve(link: Link, page: status.Page, run: Callable[[object], object], number: int) -> None:
    tasks: deque[Parcel] = deque()
    words = status.words
    while True:
        words[status.PHASE] = status.IDLE
        tasks += link.receive(wait=not tasks)  # even with work in hand, to learn of freed slots
        if link.channel.ended or link.channel.unheard:
            return
        if tasks:
            page.begin_task()
            try:
                _answer(link, run(link.unpack(tasks.popleft())))
            except Exception as error:
                if link.channel.unsent:  # a second answer could follow the first
                    raise
                link.send(Failure(error, number))
            link.trim()


def _answer(link: Link, result: object) -> None:
    if spans.listener is spans.NOBODY:  # an empty span would show in batches of one sample
        return link.send(result)
    with spans.span(spans.HAND_OVER):
        return link.send(result)


def _start(open_job: Callable[[], Job], number: int) -> Callable[[object], object]:
    """A job that fails to start fails each of its tasks, so that the error has a place to go."""
    try:
        job = open_job()
        inheritance.limit_native_threads()
        run = job(number)
    except Exception as error:
        failure = Failure(error, number)
        return lambda _: failure
    return run
