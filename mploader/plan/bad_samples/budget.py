"""Counts the bad samples of a pass, and ends it when they are too many. Both fronts use it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NoReturn, TypeVar

from mploader.plan.bad_samples.bisect import Gap
from mploader.plan.bad_samples.policy import BadSamplePolicy, Fault

T = TypeVar("T")

_LEAST_UNCOUNTED = 1000  # a stream that has not ended is taken to have at least this many samples


class ErrorBudget:
    """Holds one pass over ``total`` samples to the limits, and ``report``s those within them."""

    def __init__(
        self, policy: BadSamplePolicy, total: int | None, report: Callable[[Fault], None]
    ) -> None:
        self._policy, self._total, self._report = policy, total, report
        self._bad = self._in_a_row = 0
        self._last: Fault | None = None

    def note_good(self) -> None:
        """Ends any run of failures, since a result without bad samples has come."""
        self._in_a_row = 0

    def note(self, gap: Gap[T], seen: int, batch_size: int = 1) -> T | None:
        """Counts a gap that came after ``seen`` samples, and returns what was made in its place."""
        for fault in gap.faults:
            self._last = fault
            self._bad += batch_size if fault.of_batch else 1
            run = self._in_a_row + self._policy.run_length([fault])
            self._in_a_row = run if gap.unbroken else 0
            if self._in_a_row >= self._policy.in_a_row:
                fault.raise_after_all(self._policy.too_many_in_a_row)
            self._check(self._total or max(seen, _LEAST_UNCOUNTED), batch_size)
            self._report(fault)
        return gap.made

    def finish(self, seen: int) -> None:
        """Checks the share of a pass whose length was unknown until it ended."""
        if self._total is None:
            self._check(seen, 1)

    def raise_unfilled(self) -> NoReturn:
        """Raises the last fault, for a gap that had to be filled and was not."""
        reason = "no good sample was found to take its place."
        if self._last:
            self._last.raise_after_all(reason)
        raise ValueError(f"a bad sample was not passed over, because {reason}")

    def _check(self, total: int, batch_size: int) -> None:
        if self._last is None:
            return
        unit = batch_size if self._last.of_batch else 1
        if self._bad >= total:
            self._last.raise_after_all("every sample is bad.")
        if self._bad > math.ceil(round(self._policy.share * total / unit, 6)) * unit:
            self._last.raise_after_all(
                f"{self._bad:,} bad samples are more than {self._policy.share * 100:g}% of "
                f"{total:,}. To allow more, call config.set_error_samples_limit."
            )
