"""The life of a worker process."""

from __future__ import annotations

import gc
import signal
import socket
from collections import deque
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from mploader.workers import slots, status, system
from mploader.workers.errors import Failure
from mploader.workers.link import Link, Parcel


def main(
    number: int,
    open_job: Callable[[], Any],
    connection: socket.socket,
    lifeline: Connection,
    coordinator: int,
    inherited: list[slots.Slot],
) -> None:
    """Answer each task, in order, until the coordinator hangs up."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the coordinator's to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    system.die_with(coordinator, lifeline.fileno())
    system.keep_freed_memory()
    gc.freeze()  # collecting inherited objects would copy their pages and run their finalizers

    connection.setblocking(True)
    link = Link(connection, slots.Mirror(), inherited)
    inherited.clear()
    status.share(link.announce)
    slots.use_pool(link.pool)
    run = _start(open_job, number)

    tasks: deque[Parcel] = deque()
    while True:
        status.words[status.IDLE] = True
        tasks += link.receive(wait=not tasks)  # even with work in hand, to learn of freed slots
        if link.channel.ended or link.channel.unheard:
            return
        if tasks:
            status.words[status.IDLE] = False
            status.words[status.ITEM], status.words[status.COUNT] = status.NO_ITEM, 0
            try:
                link.send(run(link.unpack(tasks.popleft())))
            except Exception as error:
                link.send(Failure(error, number))
            link.trim()


def _start(open_job: Callable[[], Any], number: int) -> Callable[[Any], Any]:
    """A job that fails to start fails each of its tasks, so that the error has a place to go."""
    try:
        job = open_job()
        system.limit_native_threads()
        run: Callable[[Any], Any] = job(number)
    except Exception as error:
        failure = Failure(error, number)
        return lambda _: failure
    return run
