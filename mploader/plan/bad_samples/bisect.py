"""Finds the bad samples of a batch that has failed, and makes the batch without them.

Both fronts do this in their workers. Each supplies a ``KeyReader``.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Generic, NamedTuple, Protocol, TypeVar

from mploader.plan.bad_samples.policy import BadSamplePolicy, Fault, is_samples_fault

T = TypeVar("T")
Key = TypeVar("Key")
Key_contra = TypeVar("Key_contra", contravariant=True)
Samples = TypeVar("Samples", bound=Sized)

_PIECES = 8  # that failed work is cut into: more would add calls, and fewer would repeat more work


class Gap(NamedTuple, Generic[T]):
    """Takes the place of a result that met bad samples. ``made`` is what was made without them."""

    faults: Sequence[Fault] = ()
    made: T | None = None
    unbroken: bool = True  # no good sample lay among them
    origin: int | None = None  # of a pipeline's missing row, where that is known
    size: int = 1  # the keys that were asked for


class KeyReader(Protocol[Key_contra, Samples]):
    """How a front reads some keys, and how it joins the results."""

    spreads: bool  # each bad sample of a run gets another stand-in, and not the one before the run

    def read(self, keys: Sequence[Key_contra]) -> Samples:
        """Returns a sample for each key, or raises if one of them is bad."""

    def stand_in(self, key: Key_contra) -> Samples:
        """Returns this key's sample in a form that can take another's place, or raises."""

    def join(self, parts: Sequence[Samples]) -> Samples: ...

    def faults_of(self, error: Exception, key: Key_contra) -> list[Fault]:
        """Describes the failure of one key, or raises it if the sample is not to blame."""


def bisect_failure(
    attempt: Callable[[int, int], T], start: int, stop: int
) -> Iterator[tuple[int, T | Exception]]:
    """Do failed work again in pieces: each piece's start and result, or a bad item's exception."""
    step = -(-(stop - start) // _PIECES) or 1
    for first in range(start, stop, step):
        last = min(first + step, stop)
        result: T | Exception | None
        try:
            result = attempt(first, last)
        except Exception as error:
            if not is_samples_fault(error):
                raise
            result = error
        if isinstance(result, Exception) and last - first > 1:
            result = None  # its traceback holds the piece's memory
            yield from bisect_failure(attempt, first, last)
        else:
            yield first, result


def read_in_pieces(
    reader: KeyReader[Key, Samples], keys: Sequence[Key]
) -> Iterator[Samples | Gap[Samples]]:
    """Yields the runs of good samples in order, and a gap for each bad one."""
    for index, part in bisect_failure(lambda i, j: reader.read(keys[i:j]), 0, len(keys)):
        yield Gap(reader.faults_of(part, keys[index])) if isinstance(part, Exception) else part


def without_bad_samples(
    reader: KeyReader[Key, Samples],
    keys: Sequence[Key],
    pieces: Iterable[Samples | Gap[Samples]],
    policy: BadSamplePolicy,
    spares: Sequence[Key] = (),
) -> Gap[Samples]:
    """Joins the ``pieces`` of ``keys``, with each gap filled or left out as the policy says.

    A stand-in is one of the good keys, or if there is none, one of the ``spares``.
    """
    placed: dict[int, Samples] = {}  # by the index of the first key
    faults: list[Fault] = []
    good: list[int] = []
    bad: list[int] = []
    for piece in pieces:
        index = len(good) + len(bad)
        if not isinstance(piece, Gap):
            placed[index] = piece
            good += range(index, index + len(piece))
            continue
        faults += piece.faults
        bad.append(index)
        if not good and len(bad) >= policy.in_a_row:  # the budget will go no further
            return Gap(faults, size=len(keys))
    others = [keys[index] for index in good] or list(spares)
    for index in bad if policy.replaces else ():
        first = index - bool(good) if reader.spreads else max(bisect_left(good, index) - 1, 0)
        if (stand_in := _first_good(reader, others, first)) is None:
            break
        placed[index] = stand_in
    made = reader.join([placed[index] for index in sorted(placed)]) if placed else None
    return Gap(faults, made, not good, size=len(keys))


def _first_good(reader: KeyReader[Key, Samples], keys: Sequence[Key], first: int) -> Samples | None:
    """Tries each key once, from ``first`` round. A bad one is reported in its own batch."""
    for turn in range(first, first + len(keys)):
        key = keys[turn % len(keys)]
        try:
            return reader.stand_in(key)
        except Exception as error:
            if not is_samples_fault(error):
                raise
    return None
