"""What a worker is asked to do, and how much of it at a time."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mploader.blocks import freshness
from mploader.blocks.block import Block
from mploader.plan.base import Node, Rows, Stage
from mploader.plan.grouping import Batched
from mploader.plan.source import Read
from mploader.plan.streams import Parallel
from mploader.workers import streaming

# (recipe, epoch, start, stop) for rows that have positions, and (recipe, block) for a stream's.
Task = tuple[Any, ...]
Result = tuple[Block, float, int, int]  # with its seconds, its bytes, and those copied in bulk

TASK_S = 0.008  # long enough that scheduling it costs a few percent
TASK_BYTES = 16 << 20
_MOST_POSITIONS = 1 << 16
_GROWTH = 16


class Work:
    """The workers' part of a plan. It is the job, so under spawn it alone is pickled."""

    def __init__(self, parallels: Sequence[Parallel]) -> None:
        self.recipes: list[tuple[Node | None, Sequence[Stage]]] = [
            (each.feed if isinstance(each.feed, Node) else None, each.stages) for each in parallels
        ]

    def __call__(self, worker: int) -> Callable[[Task], Result]:
        return freshness.watched(self.run)

    def run(self, task: Task) -> Result:
        began, moved = time.perf_counter(), streaming.copied()
        node, stages = self.recipes[task[0]]
        block = task[1] if node is None else node.get(np.arange(task[2], task[3]), task[1])
        count = len(block)
        for stage in stages:
            if len(block):
                block = stage(block)
        block = block.packed()
        # A filter's input took memory too.
        nbytes = block.nbytes * count // max(len(block), 1)
        return block, time.perf_counter() - began, nbytes, streaming.copied() - moved


def size_of(task: Task) -> int:
    return len(task[1]) if len(task) == 2 else int(task[3] - task[2])


def halves(task: Task) -> tuple[Task, Task]:
    middle = size_of(task) // 2
    if len(task) == 2:
        return (task[0], task[1].take(slice(middle))), (task[0], task[1].take(slice(middle, None)))
    recipe, epoch, start, stop = task
    return (recipe, epoch, start, start + middle), (recipe, epoch, start + middle, stop)


def least_size(feed: Rows) -> int:
    """The fewest positions for a task, so that a source can wait for several rows at once."""
    if isinstance(feed, Read):
        return getattr(feed.source, "rows_at_once", 1)
    if not isinstance(feed, Node):
        return 1
    rows = max((least_size(c) for c in feed.children if isinstance(c, Node)), default=1)
    return -(-rows // feed.size) if isinstance(feed, Batched) else rows


def next_size(size: int, seconds: float, nbytes: int) -> int:
    """The positions for a task, from what the last one of ``size`` took."""
    room = min(TASK_S / max(seconds, 1e-6), TASK_BYTES / max(nbytes, 1), _GROWTH)
    return max(1, min(int(size * room), _MOST_POSITIONS))
