"""One trial of each kind: a fault in a worker, or a Ctrl-C in the loop, at a random moment."""

from __future__ import annotations

import contextlib
import gc
import multiprocessing.util
import os
import random
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from soak_cases import BATCH, Case

import mploader as ml
from mploader.workers.executors import process_handle
from mploader.workers.transport import channel

ACTIONS = ("SIGKILL", "SIGKILL", "SIGSTOP", "SIGSEGV", "SIGTERM", "SIGBUS")
FROM_OUTSIDE = ("at birth", "at any time")
MOMENTS = (*FROM_OUTSIDE, "starting", "mid-write", "at any call", "mid-reply", "exiting")


@dataclass(eq=False)
class Fault:
    """It strikes once, in the process that removes ``token``. It is the hook of a ``Case``."""

    action: str
    moment: str
    row: int
    fraction: float  # how far into the moment
    token: Path

    def arm(self) -> None:
        self.token.touch()
        multiprocessing.util.register_after_fork(self, Fault._at_start)

    def __setstate__(self, state: dict[str, Any]) -> None:  # in a worker that was not forked
        vars(self).update(state)
        self._at_start()

    def _at_start(self) -> None:
        if self.moment == "starting":
            self.strike()
        elif self.moment == "exiting":
            multiprocessing.util.Finalize(None, self.strike, exitpriority=0)

    def __call__(self, row: int) -> None:
        if row != self.row or not self.token.exists():
            return
        if self.moment == "mid-write":  # the rows before it are in the batch's slot
            self.strike()
        elif self.moment == "at any call":
            sys.setprofile(_at_event(int(self.fraction * 600), self.strike))
        elif self.moment == "mid-reply":
            channel.Channel.flush = self._halting(channel.Channel.flush)  # type: ignore[method-assign, assignment]

    def _halting(self, flush: Callable[[Any], None]) -> Callable[[Any], None]:
        def flush_in_two(link: Any) -> None:
            data, descriptor = link.unsent.pop()
            cut = 1 + int(self.fraction * (len(data) - 2))
            link.unsent.append((data[:cut], descriptor))
            flush(link)
            self.strike()
            link.unsent.append((data[cut:], None))
            flush(link)

        return flush_in_two

    def strike(self, victim: psutil.Process | None = None) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.token.unlink()
            try:
                (victim or psutil.Process()).send_signal(signal.Signals[self.action])
            except psutil.NoSuchProcess:
                self.token.touch()

    def lie_in_wait(self, over: threading.Event, usual_s: float) -> None:
        """Signal a worker of this process's, from a thread."""
        over.wait(self.fraction * usual_s if self.moment == "at any time" else 0)
        while self.token.exists() and not over.wait(0.0005):
            # Workers come and go as they are listed.
            with contextlib.suppress(RuntimeError, ValueError, AttributeError, psutil.Error):
                pids = [
                    worker.process.pid for worker in list(process_handle._workers) if worker.process
                ]
                victim = psutil.Process(pids[self.row % len(pids)]) if pids else None
                if victim and psutil.Process() in victim.parents():
                    self.strike(victim)


def _at_event(count: int, act: Callable[[], object]) -> Callable[..., None]:
    """A profiler that acts at a function's start or after a call, where Python takes signals."""
    pid = os.getpid()

    def profile(frame: Any, event: str, _: Any) -> None:
        nonlocal count
        if event in ("call", "c_return") and (count := count - 1) < 0:
            sys.setprofile(None)
            if os.getpid() == pid:
                act()

    return profile


class Trials:
    """Trials of one front and start method. Each returns what it did, or None if it missed."""

    def __init__(self, front: str, method: str, folder: Path) -> None:
        self._front, self._method, self._token = front, method, folder / "token"
        self._usual_s = 0.05  # for two epochs
        self.doing: object = None

    def fault(self, rng: random.Random) -> str | None:
        case = Case.drawn(self._front, self._method, rng)
        moment = rng.choice(FROM_OUTSIDE if case.kind == "built-in" else MOMENTS)
        row = rng.randrange(case.batches * BATCH)
        case.hook = fault = Fault(rng.choice(ACTIONS), moment, row, rng.random(), self._token)
        restarts = case.front == "pipeline" or rng.random() < 0.5
        self.doing = case, f"{restarts=}"
        ml.config.set_restart_workers(restarts)
        fault.arm()
        over, began = threading.Event(), time.monotonic()
        hunter = threading.Thread(target=fault.lie_in_wait, args=(over, self._usual_s))
        if moment in FROM_OUTSIDE:
            hunter.start()
        try:
            outcome = _two_epochs(case, may_fail=not restarts and fault.action != "SIGSTOP")
        finally:
            over.set()
            if moment in FROM_OUTSIDE:
                hunter.join()
        if fault.action != "SIGSTOP":
            self._usual_s = 0.8 * self._usual_s + 0.15 * (time.monotonic() - began)
        fault.moment = "over"  # the token will be the next trial's
        return None if self._token.exists() else f"{fault.action}, {moment}: {outcome}"

    def ctrl_c(self, rng: random.Random) -> str | None:
        case = Case.drawn(self._front, self._method, rng)
        case.batches = 6
        if self._method == "fork" and rng.random() < 0.2:
            case.workers = 0
        real, fraction = rng.random() < 0.3, rng.random()
        self.doing = case, f"{real=} {fraction=}"
        source, events = case.build(), [0]

        def count(frame: Any, event: str, _: Any) -> None:
            events[0] += event in ("call", "c_return")

        case.check_whole(list(iter(source)))
        began = time.monotonic()
        sys.setprofile(None if real else count)
        seen = list(iter(source))
        sys.setprofile(None)
        case.check_whole(seen, 1)
        if real:
            pressed = _signal_after(fraction * (time.monotonic() - began))
        else:
            pressed = _signal_at_event(int(fraction * events[0]))
        outcome = _interrupted_epoch(case, source, pressed)
        return outcome and f"{'a signal' if real else 'at a call'}: {outcome}"


def _two_epochs(case: Case, may_fail: bool) -> str:
    source, outcome, epochs = case.build(), "right batches", 0
    for _ in range(2):
        seen: list[Any] = []
        try:
            seen.extend(iter(source))
        except ml.WorkerDied as death:
            assert may_fail and f"worker {death.worker} (pid {death.pid})" in str(death)
            case.check(seen, epochs)
            outcome, may_fail, epochs = "a clear error, then right batches", False, 0
            seen = list(iter(source))
        case.check_whole(seen, epochs)
        epochs += 1
    del source
    gc.collect(1)
    return outcome


@contextlib.contextmanager
def _signal_after(seconds: float) -> Iterator[None]:
    timer = threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGINT))
    try:
        timer.start()
        yield
        timer.cancel()
    finally:
        timer.join()


@contextlib.contextmanager
def _signal_at_event(count: int) -> Iterator[None]:
    try:
        sys.setprofile(_at_event(count, lambda: signal.raise_signal(signal.SIGINT)))
        yield
    finally:
        sys.setprofile(None)


def _interrupted_epoch(case: Case, source: Any, pressed: Any) -> str | None:
    """The same iterator must give the rest or refuse, and a new loop must be right."""
    seen: list[Any] = []
    batches, outcome, armed = None, None, [True]

    def handler(*_: object) -> None:
        if armed:
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, handler)
    try:
        with pressed:
            try:
                batches = iter(source)
                seen.extend(batches)
            finally:
                del armed[:]
    except KeyboardInterrupt:
        del armed[:]
        outcome = "the iterator went on"
    case.check(seen, 2)
    if batches is not None:
        try:
            seen.extend(batches)
            case.check_whole(seen, 2)
        except RuntimeError as error:
            assert "stopped by KeyboardInterrupt" in str(error), error
            outcome = "the iterator refused to go on"
    # Persistent workers have been started again, or have drawn for more or less than an epoch.
    case.check_whole([batch[:2] for batch in source])
    return outcome
