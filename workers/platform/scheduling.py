"""How a thread's time divides into running, waiting for a CPU, and sleeping."""

from __future__ import annotations

import os
import resource
import time
import weakref
from typing import NamedTuple

_THIS_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)
_SCHEDSTAT = "/proc/thread-self/schedstat"  # nanoseconds running and runnable, and time slices


class Reading(NamedTuple):
    """Totals since the thread began."""

    cpu_s: float
    queued_s: float  # ready to run, with no CPU free; 0 where the system does not say
    sleeps: int
    preemptions: int


class Split(NamedTuple):
    cpu_s: float
    asleep_s: float  # off the CPU by its own doing: I/O, a lock or a sleep
    queued_s: float


class ThreadClock:
    """The scheduler's times for the thread that makes it."""

    def __init__(self) -> None:
        try:
            self._descriptor: int | None = os.open(_SCHEDSTAT, os.O_RDONLY)
        except OSError:
            self._descriptor = None
        else:
            weakref.finalize(self, os.close, self._descriptor).atexit = False

    def read(self) -> Reading:
        usage, queued_ns = resource.getrusage(_THIS_THREAD), 0
        if self._descriptor is not None:
            queued_ns = int(os.pread(self._descriptor, 80, 0).split()[1])
        return Reading(time.thread_time(), queued_ns / 1e9, usage.ru_nvcsw, usage.ru_nivcsw)

    def since(self, before: Reading, seconds: float) -> Split:
        """How the ``seconds`` that have passed since that reading were spent."""
        now = self.read()
        cpu_s, sleeps = now.cpu_s - before.cpu_s, now.sleeps - before.sleeps
        off_cpu_s = max(seconds - cpu_s, 0.0)
        if not sleeps:
            queued_s = off_cpu_s
        elif now.queued_s:
            queued_s = min(now.queued_s - before.queued_s, off_cpu_s)
        else:  # only the number of each kind of pause is known
            preemptions = now.preemptions - before.preemptions
            queued_s = off_cpu_s * preemptions / (preemptions + sleeps)
        return Split(cpu_s, off_cpu_s - queued_s, queued_s)
