"""Counts what a task spends whatever its number of rows, so that it can be given enough of them.

Shuffled rows of many files each come from another, until a task is larger than their number. Time
alone would show only that rows are slow, and keep the tasks small.
"""

from __future__ import annotations

import threading

# Roughly, the seconds for each column, each file read, each part of a concat or a repeat, and each
# group of rows that a transform takes apart.
COLUMN_S, FILE_S, PART_S, GROUP_S = 50e-6, 25e-6, 100e-6, 30e-6


class _Count(threading.local):
    seconds = 0.0


_count = _Count()


def note(seconds: float) -> None:
    _count.seconds += seconds


def noted() -> float:
    """Return the overheads that this thread has noted so far."""
    return _count.seconds
