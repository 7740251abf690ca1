"""Marks what the engine spends its time on, for a profiler. Without one, a mark does nothing."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

# The real type would bring NumPy, which `mploader run` must leave for the script to import.
Job = TypeVar("Job")

Stage = tuple[str, str]  # its kind and its name
ENGINE: Stage = ("engine", "scheduling")
HAND_OVER: Stage = ("transport", "transport")
DEVICE_COPY: Stage = ("device", "device copy")

_NOTHING = nullcontext()


class Listener:
    """This one ignores everything. A profiler puts its own in ``listener`` while it records."""

    def span(self, stage: Stage) -> AbstractContextManager[object]:
        return _NOTHING

    def warm_up(self) -> AbstractContextManager[object]:
        """For work whose time says nothing about later batches."""
        return _NOTHING

    def plan_begins(self, describe_row: Callable[[int], str]) -> None:
        """A pipeline has been compiled, and this is how it names the row of an origin."""

    def for_workers(self, job: Job) -> Job:
        """The job to give to this machine's threads or processes."""
        return job


NOBODY = Listener()
listener = NOBODY


def span(stage: Stage) -> AbstractContextManager[object]:
    """The time in the ``with`` block goes to this stage, less that of the spans within it."""
    return listener.span(stage)
