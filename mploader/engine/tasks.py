"""What a worker is asked to do, and how much of it at a time."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mploader.blocks import freshness, overheads, streaming
from mploader.blocks.block import Block
from mploader.plan.base import Node, Rows, Stage
from mploader.plan.grouping import Batched
from mploader.plan.nodes import through
from mploader.plan.refilling import Positions
from mploader.plan.repairs import Damaged, Sifting, or_salvaged
from mploader.plan.source import Read
from mploader.plan.streams import Parallel

# (recipe, epoch, start, stop) for rows that have positions, and (recipe, block) for a stream's.
Task = tuple[Any, ...]
Result = tuple[Block, float, int, int]  # with its seconds, its bytes, and those copied in bulk

TASK_S = 0.008  # long enough that scheduling it costs a few percent
TASK_BYTES = 16 << 20
_MOST_POSITIONS = 1 << 16
_GROWTH = 16
_FIXED_SHARE, _LONGEST_S = 0.1, 0.25  # a task with more overheads than that may run longer


class Work:
    """The workers' part of a plan. It is the job, so under spawn it alone is pickled."""

    def __init__(self, parallels: Sequence[Parallel]) -> None:
        self.recipes: list[tuple[Node | None, Sequence[Stage]]] = [
            (each.feed if isinstance(each.feed, Node) else None, each.stages) for each in parallels
        ]
        self.levels = [each.level if isinstance(each, Sifting) else None for each in parallels]

    def __call__(self, worker: int) -> Callable[[Task], Result]:
        return freshness.watched(self.run)

    def run(self, task: Task) -> Result:
        began, moved, noted = time.perf_counter(), streaming.copied(), overheads.noted()
        count, level = size_of(task), self.levels[task[0]]
        if level is None:
            block = self._compute(task)
        else:
            block = or_salvaged(lambda *span: self._compute(_own(part(task, *span))), count, level)
        # A filter's input took memory too.
        nbytes = block.nbytes * (1 if type(block) is Damaged else count) // max(len(block), 1)
        fixed_s = overheads.noted() - noted + overheads.COLUMN_S * len(block.columns)
        allowed_s = min(max(fixed_s / _FIXED_SHARE, TASK_S), _LONGEST_S)
        seconds = (time.perf_counter() - began) * TASK_S / allowed_s  # as if TASK_S were allowed
        return block, seconds, nbytes, streaming.copied() - moved

    def _compute(self, task: Task) -> Block:
        node, stages = self.recipes[task[0]]
        block = task[1] if node is None else node.get(np.arange(task[2], task[3]), task[1])
        return through(stages, block, Block.packed)


def _own(task: Task) -> Task:
    """Stages may change a block in place, and it may be needed again."""
    return copy.deepcopy(task) if len(task) == 2 else task


def size_of(task: Task) -> int:
    return len(task[1]) if len(task) == 2 else int(task[3] - task[2])


def part(task: Task, start: int, stop: int) -> Task:
    if len(task) == 2:
        return task[0], task[1].take(slice(start, stop))
    return task[0], task[1], task[2] + start, task[2] + stop


def halves(task: Task) -> tuple[Task, Task]:
    size = size_of(task)
    return part(task, 0, size // 2), part(task, size // 2, size)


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
