"""What a worker is asked to do, and how much of it at a time."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mploader.columns import overheads
from mploader.columns.block import Block
from mploader.plan.bad_samples.full_batches import Positions
from mploader.plan.bad_samples.masking import MaskedBlock, MaskingParallel, or_recovered
from mploader.plan.base import Node, Rows, Stage
from mploader.plan.grouping import Batched
from mploader.plan.nodes import through
from mploader.plan.source import Read
from mploader.plan.streams import Parallel
from mploader.storage import change_detection
from mploader.workers import spans

Result = tuple[Block, float, int]  # with its seconds and its bytes

TASK_S = 0.008  # long enough that scheduling it costs a few percent
TASK_BYTES = 16 << 20
_MOST_POSITIONS = 1 << 16
_GROWTH = 16
_FIXED_SHARE, _LONGEST_S = 0.1, 0.25  # a task with more overheads than that may run longer


@dataclass(slots=True)
class PositionRange:
    """Some of a node's rows. ``parallel_id`` is the number of its ``Parallel`` in the plan."""

    parallel_id: int
    epoch: int
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def __reduce__(self) -> tuple[type, tuple[int, ...]]:
        return PositionRange, (
            self.parallel_id,
            self.epoch,
            self.start,
            self.stop,
        )  # the quickest way

    def part(self, start: int, stop: int) -> PositionRange:
        return PositionRange(self.parallel_id, self.epoch, self.start + start, self.start + stop)

    def copy(self) -> PositionRange:
        return self


@dataclass(slots=True)
class StreamBlock:
    """Some of a stream's rows. ``parallel_id`` is the number of its ``Parallel`` in the plan."""

    parallel_id: int
    block: Block

    def __len__(self) -> int:
        return len(self.block)

    def part(self, start: int, stop: int) -> StreamBlock:
        return StreamBlock(self.parallel_id, self.block.take(slice(start, stop)))

    def copy(self) -> StreamBlock:
        """Stages may change a block in place, and it may be needed again."""
        return StreamBlock(self.parallel_id, copy.deepcopy(self.block))


class Work:
    """The workers' part of a plan. It is the job, so under spawn it alone is pickled."""

    def __init__(self, parallels: Sequence[Parallel]) -> None:
        self.parallels: list[tuple[Node | None, Sequence[Stage]]] = [
            (each.feed if isinstance(each.feed, Node) else None, each.stages) for each in parallels
        ]
        self.recoveries = [
            each.recovery if isinstance(each, MaskingParallel) else None for each in parallels
        ]

    def __call__(self, worker: int) -> Callable[[object], Result]:
        def run(work: Any) -> Result:
            with spans.span(spans.ENGINE):
                return self.run(work[0] if type(work) is change_detection.Early else work)

        return change_detection.watched(run)

    def run(self, rows: PositionRange | StreamBlock) -> Result:
        began, began_cpu, noted = time.perf_counter(), time.thread_time(), overheads.noted()
        count, recovery = len(rows), self.recoveries[rows.parallel_id]
        if recovery is None:
            block = self._compute(rows)
        else:
            block = or_recovered(
                lambda *part: self._compute(rows.part(*part).copy()), count, recovery
            )
        # A filter's input took memory too.
        nbytes = block.nbytes * (1 if type(block) is MaskedBlock else count) // max(len(block), 1)
        fixed_s = overheads.noted() - noted + overheads.COLUMN_S * len(block.columns)
        seconds = time.perf_counter() - began
        if (allowed_s := fixed_s / _FIXED_SHARE) > TASK_S:
            # Overheads are in CPU time, which a busy machine gives more slowly than the clock runs.
            used = max((time.thread_time() - began_cpu) / allowed_s, seconds / _LONGEST_S)
            seconds = used * TASK_S  # as if TASK_S were allowed
        return block, seconds, nbytes

    def _compute(self, rows: PositionRange | StreamBlock) -> Block:
        node, stages = self.parallels[rows.parallel_id]
        if isinstance(rows, StreamBlock):
            return through(stages, rows.block, Block.packed)
        assert node is not None
        return through(stages, node.get(np.arange(rows.start, rows.stop), rows.epoch), Block.packed)


def halves(rows: PositionRange | StreamBlock) -> list[PositionRange | StreamBlock]:
    """Returns the two halves of a task's rows, or nothing for a single row."""
    size = len(rows)
    return [rows.part(0, size // 2), rows.part(size // 2, size)] if size > 1 else []


def least_size(feed: Rows) -> int:
    """The fewest positions for a task, so that a source can wait for several rows at once."""
    if isinstance(feed, Read):
        return getattr(feed.source, "rows_at_once", 1)
    if isinstance(feed, Positions):
        return least_size(feed.node)
    if not isinstance(feed, Node):
        return 1
    rows = max((least_size(c) for c in feed.children if isinstance(c, Node)), default=1)
    return -(-rows // feed.size) if isinstance(feed, Batched) else rows


def next_size(size: int, seconds: float, nbytes: int) -> int:
    """The positions for a task, from what the last one of ``size`` took."""
    room = min(TASK_S / max(seconds, 1e-6), TASK_BYTES / max(nbytes, 1), _GROWTH)
    return max(1, min(int(size * room), _MOST_POSITIONS))
