"""Each thread's stopwatch, and the log that brings its records to the profiling process.

Time is exclusive: entering a stage stops the clock of the one around it. An outermost stage makes
one record. Workers append theirs to one private file, so no result changes on its way.
"""

from __future__ import annotations

import contextlib
import functools
import heapq
import marshal
import os
import struct
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple, cast

from mploader.workers.platform.scheduling import Reading, ThreadClock
from mploader.workers.spans import HAND_OVER, F, Stage

IN_CONSUMER, ON_DEVICE = -1, -2  # in place of a worker's number

Sample = int | str  # a pipeline's origin, or the name of a loader's sample
SlowCall = tuple[float, Sample, str, bool]  # seconds, sample, stage, and if its thread's first

_SLOWEST_IN_TASK = 3
_LENGTH = struct.Struct("I")
clock = time.perf_counter  # the same in every process of a machine


class Record(NamedTuple):
    loader: int
    worker: int
    start: float
    end: float
    cpu_s: float
    asleep_s: float  # off the CPU by its own doing, and not because the machine is busy
    queued_s: float  # waiting for a CPU
    stages: dict[Stage, float]
    slow: list[SlowCall]


class Log:
    """The records of this process and its workers."""

    def __init__(self) -> None:
        self._file = tempfile.NamedTemporaryFile(prefix="mploader-profile-", delete=False)  # noqa: SIM115
        self.path, self.pid = self._file.name, os.getpid()
        self.local: list[tuple[object, ...]] = []
        self._records: list[Record] = []
        self._unread = b""

    def records(self) -> list[Record]:
        data, at = self._unread + (b"" if self._file.closed else self._file.read()), 0
        while at + _LENGTH.size <= len(data):
            stop = at + _LENGTH.size + _LENGTH.unpack_from(data, at)[0]
            if stop > len(data):
                break
            self._records += map(Record._make, marshal.loads(data[at + _LENGTH.size : stop]))
            at = stop
        self._unread, count = data[at:], len(self.local)
        self._records += map(Record._make, self.local[:count])
        del self.local[:count]
        return self._records

    def close(self) -> None:
        if self.pid == os.getpid():
            self.records()
            self._file.close()
            os.unlink(self.path)


class Stopwatch:
    """One thread's."""

    def __init__(self) -> None:
        self.loader, self.worker = 0, IN_CONSUMER
        self.stage: Stage | None = None
        self.muted = self.in_sample = False
        self.floor = 0.0  # a sample that is quicker than this is not among the task's slowest
        self.materialized = 0  # how many lazy columns have done their work
        self.expanding: int | None = None  # the origin of the row that flat_map is working on
        self.reading: Stage | None = None  # while the user's code runs, the stage of its I/O
        self._since = self._start = 0.0
        self._reading: Reading | None = None  # taken for tasks, and not for their hand-over
        self._totals: defaultdict[Stage, float] = defaultdict(float)
        self._slow: list[SlowCall] = []
        self._fresh = True

    @functools.cached_property
    def thread(self) -> ThreadClock:
        return ThreadClock()

    def switch(self, stage: Stage | None) -> Stage | None:
        """Returns the stage that was running, to switch back to."""
        now, before = clock(), self.stage
        if before is None:
            self._start = now
            self._reading = None if stage is HAND_OVER else self.thread.read()
        else:
            self._totals[before] += now - self._since
        self.stage, self._since = stage, now
        if stage is None:
            self._finish(now)
        return before

    def reassign(self, seconds: float, stage: Stage) -> None:
        """Give some of the running stage's time to another."""
        self._totals[stage] += seconds
        self._since += seconds

    def note_sample(self, seconds: float, sample: Sample, stage: str) -> None:
        heapq.heappush(self._slow, (seconds, sample, stage, self._fresh))
        self._fresh = False
        if len(self._slow) > _SLOWEST_IN_TASK:
            heapq.heappop(self._slow)
            self.floor = self._slow[0][0]

    def _finish(self, now: float) -> None:
        if not self.muted:
            seconds, reading = now - self._start, self._reading
            split = (seconds, 0.0, 0.0) if reading is None else self.thread.since(reading, seconds)
            times = self._start, now, *split
            _out.append((self.loader, self.worker, *times, dict(self._totals), self._slow))
            # The time to send a result goes with the next task's record.
            if _descriptor is not None and reading is not None:
                _flush(_descriptor, now)
        self._totals.clear()
        self._slow, self.floor = [], 0.0


class _Local(threading.local):
    def __init__(self) -> None:
        self.watch = Stopwatch()
        self.watch.muted = _descriptor is not None  # a worker's other threads overlap its tasks


path: str | None = None  # of the log that is being written
_out: list[tuple[object, ...]] = []
_descriptor: int | None = None
_next_check = 0.0
local = _Local()


def write_to(log: Log | None) -> None:
    global path, _out
    path, _out = (log.path, log.local) if log else (None, [])
    local.watch = Stopwatch()


def become_worker(log_path: str, loader: int, worker: int, own_process: bool) -> None:
    global path, _out, _descriptor
    watch = local.watch = Stopwatch()
    watch.loader, watch.worker = loader, worker
    if own_process:
        path, _out = log_path, []
        try:
            _descriptor = os.open(log_path, os.O_WRONLY | os.O_APPEND)
        except FileNotFoundError:  # the recording has ended
            watch.muted = True


def note_on_device(loader: int, stage: Stage, start: float, seconds: float) -> None:
    _out.append((loader, ON_DEVICE, start, start + seconds, 0.0, 0.0, 0.0, {stage: seconds}, []))


def _flush(descriptor: int, now: float) -> None:
    global _next_check
    data = marshal.dumps(_out)
    _out.clear()
    try:
        os.write(descriptor, _LENGTH.pack(len(data)) + data)
        if now > _next_check:  # workers may outlive the recording
            _next_check, local.watch.muted = now + 1, not os.fstat(descriptor).st_nlink
    except OSError:  # a full disk must not stop the training
        local.watch.muted = True


def timed(function: F, stage: Stage) -> F:
    def call(*args: object, **kwargs: object) -> object:
        watch = local.watch
        before = watch.switch(stage)
        try:
            return function(*args, **kwargs)
        finally:
            watch.switch(before)

    return cast(F, call)


class Span:
    """Times a ``with`` block, as ``timed`` does a function."""

    def __init__(self, stage: Stage) -> None:
        self._stage, self._watch = stage, local.watch

    def __enter__(self) -> None:
        self._before = self._watch.switch(self._stage)

    def __exit__(self, *_: object) -> None:
        self._watch.switch(self._before)


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """Record nothing during a warm-up, whose time says nothing about later batches."""
    watch, local.watch = local.watch, Stopwatch()
    local.watch.muted = True
    try:
        yield
    finally:
        local.watch = watch
