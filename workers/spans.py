"""Marks what the engine spends its time on, for a profiler. Without one, a mark does nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

# The real types would bring NumPy, which `mploader run` must leave for the script to import.
Job = TypeVar("Job")
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., object])

READ, DECODE, TRANSFORM = "read", "decode", "transform"
COLLATE, TRANSPORT, DEVICE = "collate", "transport", "device"

Stage = tuple[str, str]  # its kind and its name
ENGINE: Stage = ("engine", "scheduling")
SAMPLING: Stage = (READ, "sampling")
DECODING: Stage = (DECODE, "decoding (mploader)")
COLLATION: Stage = (COLLATE, "collation")
PACKING: Stage = (COLLATE, "packing")
HAND_OVER: Stage = (TRANSPORT, "transport")
PINNING: Stage = (DEVICE, "pinning")
DEVICE_COPY: Stage = (DEVICE, "device copy")
DEVICE_TRANSFORMS: Stage = (TRANSFORM, "transforms on the device")

_NOTHING = nullcontext()


def reading(label: str) -> Stage:
    return READ, f"reading ({label})"


class Listener:
    """This one ignores everything. A profiler puts its own in ``listener`` while it records.

    The methods that take a function return one to call in its place. Here that is the function
    itself, so code that asks once and calls for every batch pays nothing.
    """

    def span(self, stage: Stage) -> AbstractContextManager[object]:
        return _NOTHING

    def on_device(self, stage: Stage, stream: object) -> AbstractContextManager[object]:
        """Time the work that the block queues on a CUDA stream, which ends after the block does."""
        return _NOTHING

    def warm_up(self) -> AbstractContextManager[object]:
        """Mark work whose time says nothing about later batches."""
        return _NOTHING

    def plan_begins(self, describe_row: Callable[[int], str]) -> None:
        """A pipeline has been compiled, and this is how it names the row of an origin."""

    def expansion(self, blocks: Iterator[T], origin: int) -> Iterator[T]:
        """Time the blocks that ``flat_map`` makes of one row, by running a plan of their own."""
        return blocks

    def for_workers(self, job: Job) -> Job:
        """The job to give to this machine's threads or processes."""
        return job

    def timed(self, function: F, stage: Stage) -> F:
        """Time a function that is called for each sample, as ``span`` times a block."""
        return function

    def reader(self, read: F, stage: Stage) -> F:
        """Time a source's function from row numbers to columns."""
        return read

    def transform(self, act: F, step: object) -> F:
        """Time the method with which a ``Transform`` turns columns into columns."""
        return act

    def row_functions(self, functions: Sequence[F], origins: list[int]) -> Sequence[F]:
        """Time the user's functions, each of which is about to be called on these rows in turn."""
        return functions

    def materializing(self, column: object) -> AbstractContextManager[object]:
        """Time the work that a lazy column put off, and charge it to the steps that made it."""
        return _NOTHING

    def fetcher(self, fetch: F, dataset: object) -> F:
        """Time a loader's function from keys to a batch."""
        return fetch

    def collator(self, collate: F) -> F:
        """Time a loader's function from samples to a batch."""
        return collate


NOBODY = Listener()
listener = NOBODY


def span(stage: Stage) -> AbstractContextManager[object]:
    """The time in the ``with`` block goes to this stage, less that of the spans within it."""
    return listener.span(stage)


def materializing(column: object) -> AbstractContextManager[object]:
    return listener.materializing(column)
