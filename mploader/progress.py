"""Shows long work on a terminal. It is silent if stderr is anything else, and on ranks but 0.

Nothing here has a thread, which could hold a lock when a worker is forked. So the display is drawn
only when a task begins, moves on or ends.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar

from mploader import ranks
from mploader.workers.terminal import escaped

if TYPE_CHECKING:
    from rich.progress import Progress

T = TypeVar("T")
_FIRST_DRAW_S = 0.3  # a task that counts its steps and is over sooner is never shown
_REDRAW_S = 0.1
_FIRST_LINE_S = 5.0


def is_shown() -> bool:
    """Whether this process shows its progress."""
    try:
        # Lightning's ranks have no other variable until they have made their process group.
        is_first = os.environ.get("LOCAL_RANK", "0") == "0"
        return sys.stderr.isatty() and is_first and ranks.place().rank == 0
    except (AttributeError, ValueError, RuntimeError):  # no stderr, or a rank that cannot be told
        return False


class Task:
    """One line of the display. ``total`` is the number of its steps, if that is known."""

    def __init__(self, text: str, total: float | None) -> None:
        self.text, self.total, self.done = text, total, 0.0
        self.began = time.monotonic()

    def update(self, done: float, text: str | None = None) -> None:
        """Say how many steps are done, and perhaps what is under way now."""
        is_news = text not in (None, self.text)
        if done < self.done:  # another round of the work, at a pace of its own
            self.began = time.monotonic()
        self.done, self.text = done, text or self.text
        if self in _display.tasks:
            now = time.monotonic()
            if is_news or (now > self.began + _FIRST_DRAW_S and now > _display.drawn + _REDRAW_S):
                _display.draw()

    def count(self) -> str:
        if not self.total:
            return f"{self.done:,.0f}" if self.done else ""
        share = min(self.done / self.total, 1)
        left = (time.monotonic() - self.began) * (1 / share - 1) if share else 0
        return f"{share:.0%}" + f", {left:,.0f} s left" * (left >= 1)


class _Display:
    """The tasks of all this process's threads. It leaves nothing on the terminal."""

    def __init__(self) -> None:
        self.tasks: list[Task] = []
        self.drawn = 0.0
        self._bars: Progress | None = None
        self._lock = threading.RLock()

    def draw(self) -> None:
        with self._lock, contextlib.suppress(OSError):  # the terminal may have gone
            self.drawn, bars = time.monotonic(), self._bars or self._start()
            for row in bars.task_ids:
                bars.remove_task(row)
            for each in list(self.tasks):
                text = f"mploader: {escaped(each.text)}"
                done = int(1000 * each.done / each.total) if each.total else 0
                total = 1000 if each.total else None
                bars.add_task(text, total=total, completed=done, count=each.count())

    def remove(self, task: Task) -> None:
        with self._lock, contextlib.suppress(OSError):
            self.tasks.remove(task)
            if self._bars and self.tasks:
                self.draw()
            elif bars := self._bars:
                self._bars = None
                bars.stop()

    def _start(self) -> Progress:
        from rich import console, progress

        self._bars = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(20),
            progress.TextColumn("{task.fields[count]}"),
            console=console.Console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._bars.start()
        self._bars.console.show_cursor()  # a process that is killed could not bring it back
        return self._bars


_display = _Display()


@contextlib.contextmanager
def task(text: str, total: float | None = None) -> Iterator[Task]:
    """Show the progress of work that reports its steps. It appears once it has taken a moment."""
    display, this = _display, Task(text, total)
    if not is_shown():
        yield this
        return
    display.tasks.append(this)
    try:
        yield this
    finally:
        display.remove(this)


@contextlib.contextmanager
def waiting(text: str) -> Iterator[None]:
    """Show that one long call is running, which cannot report steps. It appears at once."""
    with task(text) as this:
        if this in _display.tasks:
            _display.draw()
        yield


def counted(items: Sequence[T], text: str) -> Iterator[T]:
    """The items, as a task that has a step for each."""
    with task(text, len(items)) as this:
        for done, item in enumerate(items, 1):
            yield item
            this.update(done)


def reporter(describe: Callable[[], str]) -> Callable[[], None]:
    """For work that goes on beside the user's loop, whose own output would break up a bar.

    The result is to be called often. It prints a whole line at ever longer intervals, provided that
    ``describe`` has something new to say.
    """
    if not is_shown():
        return lambda: None
    interval, last = _FIRST_LINE_S, describe()
    due = time.monotonic() + interval

    def report() -> None:
        nonlocal due, interval, last
        if (now := time.monotonic()) > due:
            interval *= 2
            due, text = now + interval, describe()
            if text != last and not _display.tasks:
                print(f"mploader: {text}", file=sys.stderr)
            last = text

    return report


def _after_fork() -> None:
    """Start afresh in a child.

    The parent's tasks are its own to draw, and another of its threads may hold the lock.
    """
    global _display
    _display = _Display()


os.register_at_fork(after_in_child=_after_fork)
