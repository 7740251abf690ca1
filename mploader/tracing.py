"""What every iterator notes about its waits. The profiler adds the reasons while it records."""

from __future__ import annotations

import bisect
import itertools
from collections import deque
from collections.abc import Callable
from typing import Any

KEEPING_UP = 0.1  # a loop that waits for less of its time than this is its own bottleneck
_KEPT_WAITS, _KEPT_EPOCHS = 4096, 1000

# Set while a recording runs: from an iterator, its waits and its figures to more figures.
explain: Callable[[object, Waits, dict[str, Any]], dict[str, Any]] | None = None


class Waits:
    """The time that a loop spent inside ``next``. Rates and shares leave out the first wait."""

    def __init__(self, kept: int = _KEPT_WAITS) -> None:
        self.batches = 0
        self.began = self.started = self.ended = 0.0  # first asked, first got, and last got
        self.seconds = self.waited = self.stalled = 0.0  # stalls are the waits between epochs
        self.recent: deque[tuple[float, float, int]] = deque(maxlen=kept)
        self.epoch_starts: deque[float] = deque(maxlen=_KEPT_EPOCHS)

    def note(self, asked: float, got: float, starts_epoch: bool, batches: int = 1) -> None:
        """One wait, on ``time.perf_counter``, which brought this many ``batches``."""
        if starts_epoch:
            self.epoch_starts.append(got - asked)
        if not self.began:
            self.began, self.started = asked, got
        else:
            self.waited += got - asked
            # What a script does between two epochs, such as validation, is not this loop's time.
            self.seconds += got - (asked if starts_epoch else self.ended)
            self.stalled += starts_epoch * (got - asked)
            self.recent.append((asked, got, batches))
        self.batches += batches
        self.ended = got

    def note_end(self, asked: float, got: float) -> None:
        """The wait that brought only the news that the epoch is over."""
        self.note(asked, got, False, 0)
        self.stalled += got - asked

    def figures(self, unread: int = 0) -> dict[str, Any]:
        share = self.waited / self.seconds if self.seconds else 1.0
        p50, p99 = self._percentiles(0.5, 0.99)
        return {
            "batches": self.batches - unread,
            "seconds": self.seconds,
            "first_batch_s": self.started - self.began,
            "wait_s": self.waited,
            "wait_share": share if self.began else 0.0,
            "wait_p50_ms": p50 * 1e3,
            "wait_p99_ms": p99 * 1e3,
            "epoch_start_s": list(self.epoch_starts),
            "bottleneck": ("consumer" if share < KEEPING_UP else "loader") if self.began else None,
        }

    def stats(self, iterator: object, unread: int = 0) -> dict[str, Any]:
        figures = self.figures(unread)
        return figures | explain(iterator, self, figures) if explain and self.began else figures

    def _percentiles(self, *fractions: float) -> list[float]:
        """Return percentiles of the recent waits.

        A batch that came with another was not waited for.
        """
        waits = sorted((got - asked, 1) for asked, got, count in self.recent if count)
        waits.insert(0, (0.0, sum(count - 1 for _, _, count in self.recent if count)))
        if len(waits) == 1:
            return [self.started - self.began for _ in fractions]
        ranks = list(itertools.accumulate(count for _, count in waits))
        return [waits[bisect.bisect_left(ranks, f * ranks[-1])][0] for f in fractions]
