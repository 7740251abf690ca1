"""Keeps the executor supplied with one ``Parallel``'s tasks, and collects them in order."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from mploader.blocks import streaming
from mploader.blocks.block import Block
from mploader.blocks.freshness import Early, Stored
from mploader.engine import tasks
from mploader.engine.tasks import Task
from mploader.engine.withheld import Withheld
from mploader.plan.base import Stage
from mploader.plan.cursor import Cursor
from mploader.workers.errors import WorkerDied
from mploader.workers.executors import Executor, Ticket

_AHEAD_BYTES_PER_WORKER = 48 << 20  # but two tasks may always be ahead


class Dispatcher:
    """``prefetch`` is the most tasks ahead for each worker."""

    def __init__(self, executor: Executor, recipe: int, prefetch: int, least: int = 1) -> None:
        self._executor, self._recipe, self._prefetch = executor, recipe, prefetch
        self._pending: deque[tuple[Task, Ticket, Withheld | None]] = deque()
        self._size = self._least = least
        self._window = max(executor.size * min(prefetch, 2), 1)
        self._next = (-1, 0)  # the epoch and position of the next task to submit

    def positions(self, length: int, epoch: int, work_ahead: bool) -> Iterator[Block]:
        """With ``work_ahead``, the following epochs are begun before this one is used up."""
        pending = self._pending
        if (pending[0][0][1:3] if pending else self._next) != (epoch, 0):
            self._drop_pending()
            self._next = epoch, 0
        finished = not length
        while not finished:
            if pending:
                task, ticket, _ = pending.popleft()
                finished = task[3] == length
            else:
                ticket = None
            while len(pending) + (ticket is not None) < self._window:
                ahead, start = self._next
                if ahead != epoch and not work_ahead:
                    break
                # Tasks of even size fit the same slots, and each worker gets some of a short epoch.
                count = max(-(-length // self._size), self._executor.size)
                stop = min(start - (-length // count), length)
                self._next = (ahead, stop) if stop < length else (ahead + 1, 0)
                coming = self._recipe, ahead, start, stop
                self._submit(coming if ahead == epoch else Early(coming))
            if ticket is not None:
                yield from self._collect(task, ticket)

    def blocks(self, feed: Iterator[Block], stages: Sequence[Stage] | None) -> Iterator[Block]:
        """Given the ``stages``, it sends them only what they need."""
        self._drop_pending()
        pending, cursor = self._pending, Cursor(feed)
        failure: Exception | None = None
        while True:
            # Read one block at a time once a result is ready, so that a slow feed delays no row.
            try:
                while not failure and len(pending) < self._window and cursor.available():
                    self._submit_block(cursor.up_to(self._size), stages)
                    if self._executor.ready(pending[0][1]):
                        break
            except Exception as error:
                failure = error  # raised in its turn, after the rows before it
            if not pending:
                break
            yield from self._collect(*pending.popleft())
        if failure:
            raise failure

    def _drop_pending(self) -> None:
        self._executor.discard([ticket for _, ticket, _ in self._pending])
        self._pending.clear()

    def _submit_block(self, block: Block, stages: Sequence[Stage] | None) -> None:
        held = None if stages is None else Withheld(block, stages)
        self._submit((self._recipe, (held.sent if held else block).packed()), held)

    def _submit(self, task: Task, held: Withheld | None = None) -> None:
        self._pending.append((task, self._start(task), held))

    def _start(self, task: Task) -> Ticket:
        # Stages may change their block in place, and ours must stay as it is for a second try.
        shared = self._executor.in_process and len(task) == 2
        return self._executor.submit(copy.deepcopy(task) if shared else task)

    def _collect(self, task: Task, ticket: Ticket, held: Withheld | None = None) -> Iterator[Block]:
        try:
            *blocks, seconds, nbytes, moved = self._result(task, ticket)
        except WorkerDied as death:
            if len(task) == 2:
                death.report = death.report._replace(
                    items=tuple(task[1].origins[:8].tolist()), total=len(task[1])
                )
            raise
        except Exception as error:
            failure = error
        else:
            if moved and not self._executor.in_process:
                streaming.note(moved)
            self._adapt(tasks.size_of(task), seconds, nbytes + (held.nbytes if held else 0))
            if len(blocks[0]):
                blocks, held = [held.restored(blocks[0])] if held else blocks, None
                yield blocks.pop()  # not kept here, so that its memory is free once it is used
            return
        self._drop_pending()
        before = self._before_failure(task, failure)
        yield from map(held.restored, before) if held else before

    def _result(self, task: Task, ticket: Ticket) -> Any:
        outcome = self._executor.result(ticket)
        if type(outcome) is not Stored:
            return outcome
        # A file may have changed between the epochs.
        return outcome.if_fresh() or self._executor.result(self._start(tuple(task)))

    def _adapt(self, size: int, seconds: float, nbytes: int) -> None:
        if size * 2 > self._size or seconds > tasks.TASK_S:  # a small task says little
            self._size = max(tasks.next_size(size, seconds, nbytes), self._least)
            depth = max(_AHEAD_BYTES_PER_WORKER * size // (nbytes * self._size + 1), 2)
            self._window = max(self._executor.size * min(self._prefetch, depth), 1)

    def _before_failure(self, task: Task, failure: Exception) -> Iterator[Block]:
        """Deliver what precedes the failure, however the work was divided, and then raise it."""
        parts = list(tasks.halves(task)) if tasks.size_of(task) > 1 else []
        while parts:
            part = parts.pop(0)
            try:
                block = self._executor.result(self._start(part))[0]
            except Exception as error:
                failure = error
                parts = list(tasks.halves(part)) if tasks.size_of(part) > 1 else []
            else:
                if len(block):
                    yield block
        raise failure
