"""Times work on a CUDA stream, between two events that the stream records as it reaches them."""

from __future__ import annotations

import contextlib
import os
import threading
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from mploader import extras
from mploader.profiling import recorder
from mploader.workers.spans import Stage

if TYPE_CHECKING:
    from torch.cuda import Event, Stream


class _Queued(NamedTuple):
    loader: int
    stage: Stage
    at: float
    begun: Event
    ended: Event


class DeviceTimer:
    """Times work on a GPU.

    It asks only about work that has ended, so the loop never waits for it.
    """

    def __init__(self) -> None:
        self._queued: deque[_Queued] = deque()
        self._free_at: dict[int, float] = {}  # when each loader's last work ended
        self._lock, self._pid = threading.Lock(), os.getpid()

    @contextlib.contextmanager
    def span(self, stage: Stage, stream: Stream) -> Iterator[None]:
        event = extras.require("torch", "torch").cuda.Event
        at, begun = recorder.clock(), stream.record_event(event(enable_timing=True))
        yield
        ended = stream.record_event(event(enable_timing=True))
        self._queued.append(_Queued(recorder.local.watch.loader, stage, at, begun, ended))
        self.collect()

    def collect(self) -> None:
        if self._pid != os.getpid():  # a forked child cannot use CUDA
            return
        with self._lock:
            while self._queued and self._queued[0].ended.query():
                work = self._queued.popleft()
                seconds = work.begun.elapsed_time(work.ended) / 1e3
                # Events have no time on our clock. Work begins once it is queued and has its turn.
                start = max(work.at, self._free_at.get(work.loader, 0.0))
                self._free_at[work.loader] = start + seconds
                recorder.note_on_device(work.loader, work.stage, start, seconds)
