"""A shared page on which a worker notes what it is doing, to be read if it dies or stalls."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from mploader.workers import system
from mploader.workers.transport.link import STATUS_SLOT
from mploader.workers.transport.slots import Slot

PHASE, ITEM, COUNT, FIRST_ITEMS = range(4)
STARTING, IDLE, BUSY = range(3)
NO_ITEM = -1
_LISTED_ITEMS = 8
_WORDS_BYTES = 8 * (FIRST_ITEMS + _LISTED_ITEMS)
_PAGE_BYTES = 1 << 16
_STACK_SIGNAL = signal.SIGUSR2
_STACK_WAIT_S = 1.0

_unread = memoryview(bytearray(_WORDS_BYTES)).cast("q")


class _Thread(threading.local):
    words = _unread  # but the page, in the thread that does a worker's tasks


_thread = _Thread()


def __getattr__(name: str) -> memoryview:
    """A job sets ``status.words[status.ITEM]`` at each item. They are the calling thread's."""
    if name != "words":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _thread.words


def set_aside() -> memoryview:
    """Keep this thread's notes off the page, until the result is given to ``restore``."""
    words, _thread.words = _thread.words, _unread
    return words


def restore(words: memoryview) -> None:
    _thread.words = words


def note_items(items: Sequence[int], count: int) -> None:
    """Note the first few of the ``count`` items that the task is about."""
    words = _thread.words
    words[COUNT] = count
    for index, item in enumerate(items[:_LISTED_ITEMS], FIRST_ITEMS):
        words[index] = item


class Page:
    """The worker's side. It holds its thread's ``words``, and stack dumps go behind them."""

    def __init__(self, announce: Callable[[int, int, int], None]) -> None:
        self._descriptor = descriptor = system.memory_file(_PAGE_BYTES)
        memory = system.map_file(descriptor, _PAGE_BYTES)
        system.commit(memory, _PAGE_BYTES)  # the coordinator reads all of it
        self._words = _thread.words = memoryview(memory)[:_WORDS_BYTES].cast("q")
        self._words[ITEM] = NO_ITEM
        self._text = memoryview(memory)[_WORDS_BYTES:]
        os.lseek(descriptor, _WORDS_BYTES, os.SEEK_SET)
        faulthandler.disable()  # or it would not displace a handler that a library has put in since
        faulthandler.enable(descriptor, all_threads=False)
        faulthandler.register(_STACK_SIGNAL, descriptor, all_threads=False)
        announce(STATUS_SLOT, _PAGE_BYTES, os.dup(descriptor))

    def begin_task(self) -> None:
        words = self._words
        words[ITEM], words[COUNT], words[PHASE] = NO_ITEM, 0, BUSY
        if self._text[0]:  # the stack of an earlier stall
            self._text[:] = bytes(len(self._text))
            os.lseek(self._descriptor, _WORDS_BYTES, os.SEEK_SET)

    def write(self, text: str) -> None:
        os.write(self._descriptor, text.encode(errors="replace")[-len(self._text) // 2 :])


class Report(NamedTuple):
    """What the page said."""

    phase: int = STARTING
    item: int | None = None
    items: tuple[int, ...] = ()
    total: int = 0  # of which ``items`` are the first
    stack: str = ""

    def activity(self, at_work: Callable[[Report], str]) -> str:
        """The words after "it was", which are those of ``at_work`` if it had a task in hand."""
        if self.phase == BUSY:
            return at_work(self)
        return "starting" if self.phase == STARTING else "between two tasks"


def read(page: Slot | None) -> Report:
    if page is None:
        return Report()
    phase, item, count, *items = memoryview(page.memory)[:_WORDS_BYTES].cast("q")
    text = bytes(page.memory[_WORDS_BYTES:]).rstrip(b"\0").decode(errors="replace")
    stack = text.partition("\nExtension modules:")[0].strip()
    return Report(phase, None if item == NO_ITEM else item, tuple(items[:count]), count, stack)


def read_live(page: Slot | None, pid: int) -> Report:
    """The report of a running worker, with its stack if it can still take a signal."""
    if page is None:
        return Report()
    before = read(page)  # it may move on while its stack is waited for
    last = before.stack
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, _STACK_SIGNAL)
    deadline = time.monotonic() + _STACK_WAIT_S
    while time.monotonic() < deadline:
        time.sleep(0.02)
        previous, last = last, read(page).stack
        if before.stack != last == previous:
            break
    return before._replace(stack=last.removeprefix(before.stack).strip())
