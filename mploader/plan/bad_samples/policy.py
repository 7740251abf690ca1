"""The rules for bad samples, which both fronts follow: what is one, and how many may pass."""

from __future__ import annotations

import contextlib
import copy
import errno
import inspect
import itertools
import math
import re
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeVar

from mploader import config
from mploader.columns.block import blamed
from mploader.config import ErrorSamplesMode
from mploader.storage.change_detection import FileChanged
from mploader.workers.errors import Failure, WorkerDied

T = TypeVar("T")

_PIECES = 8  # that failed work is cut into: more would add calls, and fewer would repeat more work
_LEAST_UNCOUNTED = 1000  # a stream that has not ended is taken to have at least this many samples
_BATCHES_IN_A_ROW = 3
_LONGEST_CAUSE = 500
_FINAL = "_mploader_final"
_EXHAUSTED = {errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.ENOSPC, errno.EDQUOT}
_OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory|insufficient memory", re.I)


@dataclass(frozen=True)
class BadSamplePolicy:
    """Bad samples are replaced or else skipped, up to a ``share`` and short of ``in_a_row``."""

    replaces: bool
    share: float
    in_a_row: int

    @classmethod
    def of(
        cls, mode: ErrorSamplesMode | None, keeps_count: Callable[[], bool]
    ) -> BadSamplePolicy | None:
        """None if they are errors. Where the count of rows must be kept, skipping is replacing."""
        settings = config.current()
        mode = settings.error_mode if mode is None else mode
        if mode is ErrorSamplesMode.RETURN:
            return None
        replaces = mode is ErrorSamplesMode.REPLACE or keeps_count()
        return cls(replaces, settings.bad_share, settings.bad_in_a_row)

    @property
    def action(self) -> str:
        return "replaced" if self.replaces else "skipped"

    def run_length(self, faults: Sequence[Fault]) -> int:
        """What these add to a run of failures. Batches are slow to fail, so they count for more."""
        batch = -(-self.in_a_row // _BATCHES_IN_A_ROW)
        return sum(batch if fault.of_batch else 1 for fault in faults)


def final(error: Exception) -> Exception:
    """Mark ``error`` as one that no mode passes over."""
    vars(error)[_FINAL] = True
    return error


def is_samples_fault(error: BaseException) -> bool:
    """False if this, or what it was raised from, is the program's fault or the machine's."""
    seen: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in seen:
        if (
            _FINAL in vars(link)
            or not isinstance(link, Exception)
            or isinstance(link, MemoryError | ImportError | WorkerDied | FileChanged)
            or type(link) is NameError  # an unbound local often comes of a swallowed failure
            or (isinstance(link, OSError) and link.errno in _EXHAUSTED)
            or (not isinstance(link, ValueError) and _OUT_OF_MEMORY.search(str(link)))
        ):
            return False
        seen.append(link)
        link = link.__cause__
    return True


class Fault:
    """One bad sample, in a form that pickles. ``at`` is its origin, key or place in a stream."""

    of_batch = False  # a step after batching failed, so the whole batch is bad
    record: str | None = None  # its name, if only its finder knows that

    def __init__(self, error: Exception, at: Any) -> None:
        self.at, self.step = at, blamed(error).get("step")
        self.cause = f"{type(error).__name__}: {error}"[:_LONGEST_CAUSE]
        self._failure = Failure(error, 0)
        self._failure.text = self._failure.text.partition("\n")[2]  # it names a worker

    def raise_after_all(self, reason: str) -> NoReturn:
        error: Any = self._failure.rebuild()
        raise _given_up(error, reason)


@dataclass
class FaultCollector:
    faults: list[Fault] = field(default_factory=list)
    any_good: bool = False


class _Current(threading.local):
    findings: FaultCollector | None = None


care = _Current()


@contextlib.contextmanager
def collecting_faults() -> Iterator[FaultCollector]:
    """While entered, the nodes that can mend a batch do so, and say here what they found."""
    before = care.findings
    care.findings = collector = FaultCollector()
    try:
        yield collector
    finally:
        care.findings = before


def _given_up(error: Exception, reason: str) -> Exception:
    error.add_note(f"mploader: not passed over, because {reason}")
    return final(error)


def _too_many_in_a_row(policy: BadSamplePolicy) -> str:
    return (
        f"{policy.in_a_row} samples or {_BATCHES_IN_A_ROW} batches in a row are bad. If that is "
        "as it should be, raise in_a_row with config.set_error_samples_limit."
    )


def bisect_failure(
    attempt: Callable[[int, int], T], start: int, stop: int
) -> Iterator[tuple[int, Any]]:
    """Do failed work again in pieces: each piece's start and result, or a bad item's exception."""
    step = -(-(stop - start) // _PIECES) or 1
    for first in range(start, stop, step):
        last = min(first + step, stop)
        result: Any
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


class ErrorBudget:
    """Holds one pass over ``total`` samples to the limits, and ``report``s those within them."""

    def __init__(
        self, policy: BadSamplePolicy, total: int | None, report: Callable[[Fault], None]
    ) -> None:
        self._policy, self._total, self._report = policy, total, report
        self._bad = 0
        self.run = 0  # of failures. The owner zeroes it at each good sample.
        self.last: Fault | None = None

    def note(self, faults: Sequence[Fault], seen: int, unbroken: bool, batch_size: int = 1) -> None:
        """``seen`` samples came before these, and none among them was good if ``unbroken``."""
        for fault in faults:
            self.last = fault
            self._bad += batch_size if fault.of_batch else 1
            self.run = self.run + self._policy.run_length([fault]) if unbroken else 0
            if self.run >= self._policy.in_a_row:
                fault.raise_after_all(_too_many_in_a_row(self._policy))
            self._check(self._total or max(seen, _LEAST_UNCOUNTED), batch_size)
            self._report(fault)

    def finish(self, seen: int) -> None:
        """The pass has ended, so its length is known."""
        if self._total is None:
            self._check(seen, 1)

    def _check(self, total: int, batch_size: int) -> None:
        if self.last is None:
            return
        unit = batch_size if self.last.of_batch else 1
        if self._bad >= total:
            self.last.raise_after_all("every sample is bad.")
        if self._bad > math.ceil(round(self._policy.share * total / unit, 6)) * unit:
            self.last.raise_after_all(
                f"{self._bad:,} bad samples are more than {self._policy.share * 100:g}% of "
                f"{total:,}. To allow more, call config.set_error_samples_limit."
            )


class SkipErrors:
    """Goes on with an iterator after it raises, and adds each of those samples to ``found``."""

    def __init__(self, items: Iterator[Any], policy: BadSamplePolicy, found: list[Fault]) -> None:
        self._items, self._policy, self._found = items, policy, found
        self._numbers = itertools.count(1)
        self.holds_samples = False  # which the iterator has given and we have not

    def __iter__(self) -> Iterator[Any]:
        # No variable keeps a sample, and no ``iter`` is called, which might rewind the user's own.
        items = itertools.compress(map(next, itertools.repeat(self._items)), self._numbers)
        first: list[Any] = []  # stands in for bad samples at the very end
        while True:
            try:
                if self._policy.replaces and not first:
                    for item in itertools.islice(items, 1):
                        first.append(copy.deepcopy(item))
                        yield item
                yield from items
                return
            except Exception as error:
                faults, following = self._past(error, items)
            self._found += faults
            if not (following or first) and self._policy.replaces:
                faults[-1].raise_after_all("every sample is bad.")
            self.holds_samples = True
            for _ in faults if self._policy.replaces else ():
                yield copy.deepcopy((following or first)[0])
            self.holds_samples = False
            if not following:
                return
            if self._policy.replaces and not first:
                first.append(copy.deepcopy(following[0]))
            yield following.pop()

    def _past(self, error: Exception, items: Iterator[Any]) -> tuple[list[Fault], list[Any]]:
        """The run of faults that begins with ``error``, and the sample after it if there is one."""
        faults: list[Fault] = []
        while is_samples_fault(error):
            if len(faults) + 1 >= self._policy.in_a_row:
                raise _given_up(error, _too_many_in_a_row(self._policy))
            faults.append(Fault(error, next(self._numbers) - 1))
            try:
                following = list(itertools.islice(items, 1))
            except Exception as another:
                error = another
                continue
            if not following and _left_a_generator(error):
                raise _given_up(
                    error,
                    "a generator ends when it raises, and its later samples would be lost. Catch "
                    "the error inside it, or move the step that fails out of it, as into a map.",
                )
            return faults, following
        raise error


def _left_a_generator(error: Exception) -> bool:
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    theirs = (frame for frame in frames if frame.f_globals is not globals())
    return any(frame.f_code.co_flags & inspect.CO_GENERATOR for frame in theirs)
