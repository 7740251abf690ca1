"""The rules for bad samples, which both fronts follow: what counts as one, and what is done."""

from __future__ import annotations

import contextlib
import errno
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from mploader import config
from mploader.columns.block import blamed
from mploader.config import ErrorSamplesMode
from mploader.storage.change_detection import FileChanged
from mploader.workers.errors import Failure, WorkerDied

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
        """Returns None if bad samples are errors. Where the count must hold, it replaces them."""
        settings = config.current()
        mode = settings.error_mode if mode is None else mode
        if mode is ErrorSamplesMode.RETURN:
            return None
        replaces = mode is ErrorSamplesMode.REPLACE or keeps_count()
        return cls(replaces, settings.bad_share, settings.bad_in_a_row)

    @property
    def action(self) -> str:
        return "replaced" if self.replaces else "skipped"

    @property
    def too_many_in_a_row(self) -> str:
        return (
            f"{self.in_a_row} samples or {_BATCHES_IN_A_ROW} batches in a row are bad. If that is "
            "as it should be, raise in_a_row with config.set_error_samples_limit."
        )

    def run_length(self, faults: Sequence[Fault]) -> int:
        """Returns what these add to a run of failures.

        Batches are slow to fail, and count for more.
        """
        batch = -(-self.in_a_row // _BATCHES_IN_A_ROW)
        return sum(batch if fault.of_batch else 1 for fault in faults)


def final(error: Exception) -> Exception:
    """Mark ``error`` as one that no mode passes over."""
    vars(error)[_FINAL] = True
    return error


def is_samples_fault(error: BaseException) -> bool:
    """Returns False if the error or its cause is the program's fault or the machine's."""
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
        error = self._failure.rebuild()
        assert isinstance(error, Exception)
        raise given_up(error, reason)


@dataclass
class FaultCollector:
    """The faults in one position of a task, and whether any of its samples was good."""

    faults: list[Fault] = field(default_factory=list)
    any_good: bool = False


class _ThreadState(threading.local):
    collector: FaultCollector | None = None


this_thread = _ThreadState()


@contextlib.contextmanager
def collecting_faults() -> Iterator[FaultCollector]:
    """While entered, the nodes that can replace bad rows do so, and say here what they found."""
    before = this_thread.collector
    this_thread.collector = collector = FaultCollector()
    try:
        yield collector
    finally:
        this_thread.collector = before


def given_up(error: Exception, reason: str) -> Exception:
    """Returns ``error`` with a note of why it is raised after all."""
    error.add_note(f"mploader: not passed over, because {reason}")
    return final(error)
