"""A shared page on which a worker notes what it is doing, to be read if it dies or stalls."""

from __future__ import annotations

import faulthandler
import os
import signal
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from mploader.workers import system
from mploader.workers.link import STATUS_SLOT
from mploader.workers.slots import Slot

IDLE, ITEM, COUNT, FIRST_ITEMS = range(4)
NO_ITEM = -1
_LISTED_ITEMS = 8
_WORDS_BYTES = 8 * (FIRST_ITEMS + _LISTED_ITEMS)
_PAGE_BYTES = 1 << 16
_STACK_SIGNAL = signal.SIGUSR2
_STACK_WAIT_S = 0.5

# A job sets ``status.words[status.ITEM]`` at each item. Outside a worker nobody reads it.
words = memoryview(bytearray(_WORDS_BYTES)).cast("q")


def note_items(items: Sequence[int], count: int) -> None:
    """Note the first few of the ``count`` items that the task is about."""
    words[COUNT] = count
    for index, item in enumerate(items[:_LISTED_ITEMS], FIRST_ITEMS):
        words[index] = item


def share(announce: Callable[[int, int, int], None]) -> None:
    """Move this worker's page to shared memory. Stack dumps go behind the words."""
    global words
    descriptor = system.memory_file(_PAGE_BYTES)
    words = memoryview(system.map_file(descriptor, _PAGE_BYTES))[:_WORDS_BYTES].cast("q")
    words[ITEM] = NO_ITEM
    os.lseek(descriptor, _WORDS_BYTES, os.SEEK_SET)
    faulthandler.enable(descriptor, all_threads=False)
    faulthandler.register(_STACK_SIGNAL, descriptor, all_threads=False)
    announce(STATUS_SLOT, _PAGE_BYTES, os.dup(descriptor))


class Report(NamedTuple):
    """What the page said."""

    idle: bool = False
    item: int | None = None
    items: tuple[int, ...] = ()
    total: int = 0  # of which ``items`` are the first
    stack: str = ""


def read(page: Slot | None) -> Report:
    if page is None:
        return Report()
    idle, item, count, *items = memoryview(page.memory)[:_WORDS_BYTES].cast("q")
    text = bytes(page.memory[_WORDS_BYTES:]).rstrip(b"\0").decode(errors="replace")
    stack = text.partition("\nExtension modules:")[0].strip()
    return Report(bool(idle), None if item == NO_ITEM else item, tuple(items[:count]), count, stack)


def read_live(page: Slot | None, pid: int) -> Report:
    """The report of a running worker, with its stack if it can still take a signal."""
    if page is None:
        return Report()
    earlier = last = read(page).stack
    os.kill(pid, _STACK_SIGNAL)
    deadline = time.monotonic() + _STACK_WAIT_S
    while time.monotonic() < deadline:
        time.sleep(0.02)
        previous, last = last, read(page).stack
        if earlier != last == previous:
            break
    report = read(page)
    return report._replace(stack=report.stack.removeprefix(earlier).strip())
