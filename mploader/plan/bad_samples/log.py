"""The record of the samples that were passed over."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from mploader.plan.bad_samples.policy import BadSamplePolicy, Fault
from mploader.workers.executors.base import log
from mploader.workers.terminal import escaped

Locate = Callable[[Fault], tuple[str | None, str, object]]  # gives its file, record and index

MOST_LISTED = 100_000
_MOST_LOGGED, _LOGGED_EVERY = 100, 1000


class BadSample(NamedTuple):
    """One sample that could not be read, decoded or transformed, and was replaced or skipped.

    Args:
        file: The path of its file, or None where that is not known.
        record: The sample as an error would name it.
        index: Its row in the source, its key in a torch dataset, or its place in a stream.
        step: The pipeline's step that failed, or None where that is not known.
        cause: The type and the message of its last exception.
        action: "replaced" or "skipped".
        times: How often that was done.

    Example:
        >>> ml.config.set_error_samples_mode("skip")
        >>> numbers = ml.NumpySlicesDataset({"n": ["1", "two", "3"]}).map(int)
        >>> epoch = list(numbers)
        >>> (bad,) = numbers.bad_samples()
        >>> bad.index, bad.action, bad.cause.partition(":")[0]
        (1, 'skipped', 'ValueError')
    """

    file: str | None
    record: str
    index: Any
    step: str | None
    cause: str
    action: str
    times: int = 1

    def __str__(self) -> str:
        step = f" in {self.step}" if self.step else ""
        again = f" {self.times:,} times" if self.times > 1 else ""
        text = f"{self.action} {self.record}{again}, which failed{step} with {self.cause}"
        return escaped(text).replace("\n", "\\n")


class BadSamples(tuple[BadSample, ...]):
    """A tuple with a ``BadSample`` for each bad sample, once and in the order met.

    Attributes:
        total: Every time that one was met. It counts on past the 100,000 that are listed.

    Example:
        >>> ml.config.set_error_samples_mode("skip")
        >>> numbers = ml.NumpySlicesDataset({"n": ["1", "two", "3"]}).map(int)
        >>> epochs = list(numbers), list(numbers)
        >>> len(numbers.bad_samples()), numbers.bad_samples().total
        (1, 2)
    """

    total = 0


class Log:
    """The bad samples of one dataset or loader. They are also added to the process's log."""

    def __init__(self) -> None:
        self._listed: dict[str, BadSample] = {}
        self._total = 0

    def samples(self) -> BadSamples:
        samples = BadSamples(list(self._listed.values()))
        samples.total = self._total
        return samples

    def report(self, policy: BadSamplePolicy, locate: Locate, fault: Fault) -> None:
        self._add(BadSample(*locate(fault), fault.step, fault.cause, policy.action))

    def _add(self, sample: BadSample) -> None:
        is_new = self._enter(sample)
        _everything._enter(sample)
        if is_new and len(self._listed) <= _MOST_LOGGED:
            log.warning("mploader: %s", sample)
        elif self._total % _LOGGED_EVERY == 0 or (is_new and len(self._listed) == _MOST_LOGGED + 1):
            log.warning(
                "mploader: has passed over bad samples %d times, and lists them in bad_samples()",
                self._total,
            )

    def _enter(self, sample: BadSample) -> bool:
        self._total += 1
        if known := self._listed.get(sample.record):
            self._listed[sample.record] = sample._replace(times=known.times + 1)
        elif len(self._listed) < MOST_LISTED:
            self._listed[sample.record] = sample
        return known is None


_everything = Log()


def bad_samples() -> BadSamples:
    """Return what every pipeline and ``DataLoader`` in this process has replaced or skipped.

    Example:
        >>> ml.config.set_error_samples_mode("skip")
        >>> before = ml.bad_samples().total
        >>> epoch = list(ml.NumpySlicesDataset({"n": ["1", "two", "3"]}).map(int))
        >>> ml.bad_samples().total - before
        1
    """
    return _everything.samples()
