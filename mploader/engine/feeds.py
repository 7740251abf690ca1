"""The pipeline's feeds: they cut one ``Parallel``'s rows into tasks that any worker may do."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from mploader.columns.block import Block
from mploader.columns.by_reference import Referent
from mploader.engine import tasks
from mploader.engine.scheduler import Feed, Scheduler, Task
from mploader.engine.tasks import PositionRange, Result, StreamBlock
from mploader.plan.base import Stage
from mploader.plan.by_reference import with_carried, without_carried
from mploader.plan.cursor import Cursor
from mploader.storage.change_detection import Early, Stored
from mploader.workers.errors import WorkerDied
from mploader.workers.executors.base import Executor

_AHEAD_BYTES_PER_WORKER = 48 << 20  # but two tasks may always be ahead


@dataclass(slots=True, eq=False)
class RowsTask(Task):
    """A task that keeps its ``rows`` for a second try, and the columns that they refer to."""

    rows: PositionRange | StreamBlock = field(kw_only=True)
    referents: Sequence[Referent] = ()


class Sizing:
    """The rows for a task and the tasks for the window, from what the last task took."""

    def __init__(self, workers: int, prefetch: int, least: int) -> None:
        self._workers, self._prefetch = workers, prefetch
        self.rows = self._least = least
        self.window = max(workers * min(prefetch, 2), 1)

    def adapt(self, rows: int, seconds: float, nbytes: int) -> None:
        if rows * 2 > self.rows or seconds > tasks.TASK_S:  # a small task says little
            self.rows = max(tasks.next_size(rows, seconds, nbytes), self._least)
            depth = max(_AHEAD_BYTES_PER_WORKER * rows // (nbytes * self.rows + 1), 2)
            self.window = max(self._workers * min(self._prefetch, depth), 1)


class _RowsFeed(Feed[RowsTask]):
    def __init__(self, executor: Executor, parallel_id: int, sizing: Sizing) -> None:
        self.executor, self._parallel_id, self._sizing = executor, parallel_id, sizing

    @property
    def window(self) -> int:  # type: ignore[override]
        return self._sizing.window


class PositionFeed(_RowsFeed):
    """An epoch of a node of this ``length``. With ``works_ahead``, it guesses the next epochs."""

    def __init__(
        self,
        executor: Executor,
        parallel_id: int,
        sizing: Sizing,
        length: int,
        epoch: int,
        works_ahead: bool,
    ) -> None:
        super().__init__(executor, parallel_id, sizing)
        self._length, self._epoch, self._works_ahead = length, epoch, works_ahead
        self._start = 0  # of the next task

    def next_task(self, early: RowsTask | None) -> RowsTask | None:
        if self._start == self._length:
            return None
        rows = early.rows if early else None
        if type(rows) is PositionRange and (rows.epoch, rows.start) == (self._epoch, self._start):
            self._start = rows.stop
            return early
        rows = self._range(self._epoch, self._start)
        self._start = rows.stop
        return RowsTask(rows, rows=rows)

    def early_task(self, last: RowsTask | None) -> RowsTask | None:
        if not self._works_ahead:
            return None
        epoch, stop = self._epoch, self._length
        if last and type(last.rows) is PositionRange:
            epoch, stop = last.rows.epoch, last.rows.stop
        rows = self._range(epoch, stop) if stop < self._length else self._range(epoch + 1, 0)
        return RowsTask(Early([rows]), rows=rows)

    def _range(self, epoch: int, start: int) -> PositionRange:
        # Tasks of even size fit the same slots, and each worker gets some of a short epoch.
        length = self._length
        count = max(-(-length // self._sizing.rows), self.executor.size)
        return PositionRange(
            self._parallel_id, epoch, start, min(start - (-length // count), length)
        )


class BlockFeed(_RowsFeed):
    """An epoch of a stream. Given the ``stages``, it sends them only what they need."""

    def __init__(
        self,
        executor: Executor,
        parallel_id: int,
        sizing: Sizing,
        blocks: Iterator[Block],
        stages: Sequence[Stage] | None,
    ) -> None:
        super().__init__(executor, parallel_id, sizing)
        self._cursor, self._stages = Cursor(blocks), stages

    def next_task(self, early: RowsTask | None) -> RowsTask | None:
        if not self._cursor.available():
            return None
        block = self._cursor.up_to(self._sizing.rows)
        referents: Sequence[Referent] = ()
        if self._stages is not None:
            block, referents = without_carried(block, self._stages)
        rows = StreamBlock(self._parallel_id, block.packed())
        return RowsTask(_to_send(rows, self.executor), rows=rows, referents=referents)

    def replace_workers(self, death: WorkerDied, first: RowsTask, again: bool) -> None:
        _name_rows(death, first.rows)
        raise death


class Dispatcher:
    """Turns one ``Parallel``'s tasks into blocks. ``prefetch`` is the most for each worker."""

    def __init__(self, executor: Executor, parallel_id: int, prefetch: int, least: int = 1) -> None:
        self._executor, self._parallel_id = executor, parallel_id
        self._sizing = Sizing(executor.size, prefetch, least)
        self._scheduler = Scheduler[RowsTask]()

    def positions(self, length: int, epoch: int, work_ahead: bool) -> Iterator[Block]:
        """Yields an epoch of a node.

        With ``work_ahead``, the next ones are begun before it ends.
        """
        feed = PositionFeed(
            self._executor, self._parallel_id, self._sizing, length, epoch, work_ahead
        )
        self._scheduler.begin(feed)
        while length:
            self._scheduler.fill()
            task = self._scheduler.next()
            assert task, "another loop has taken over this epoch's workers"
            length -= len(task.rows)
            yield from self._collect(task)

    def blocks(self, stream: Iterator[Block], stages: Sequence[Stage] | None) -> Iterator[Block]:
        """Yields the results of a stream's blocks.

        Given the ``stages``, it sends only what they need.
        """
        feed = BlockFeed(self._executor, self._parallel_id, self._sizing, stream, stages)
        self._scheduler.begin(feed)
        failure: Exception | None = None
        while True:
            try:
                if not failure:
                    self._scheduler.fill(until_ready=True)  # so that a slow stream delays no row
            except Exception as error:
                failure = error  # raised in its turn, after the rows before it
            if not (task := self._scheduler.next()):
                break
            yield from self._collect(task)
            del task  # which would keep its block while the next is read
        if failure:
            raise failure

    def _collect(self, task: RowsTask) -> Iterator[Block]:
        rows = task.rows
        try:
            *blocks, seconds, nbytes = self._result(task)
        except WorkerDied as death:
            _name_rows(death, rows)
            raise
        except Exception as error:
            failure = error
        else:
            if task.referents:
                nbytes += sum(referent.nbytes for referent in task.referents)
                blocks = [with_carried(block) if len(block) else block for block in blocks]
                task.referents = ()
            self._sizing.adapt(len(rows), seconds, nbytes)
            if len(blocks[0]):
                yield blocks.pop()  # not kept here, so that its memory is free once it is used
            return
        self._scheduler.cancel()
        before = self._before_failure(rows, failure)
        yield from map(with_carried, before) if task.referents else before

    def _result(self, task: RowsTask) -> Result:
        outcome = self._scheduler.result(task)
        if type(outcome) is Stored:  # a file may have changed between the epochs
            outcome = outcome.if_fresh() or self._run(task.rows)
        return outcome

    def _run(self, rows: PositionRange | StreamBlock) -> Result:
        return self._executor.result(self._executor.submit(_to_send(rows, self._executor)))

    def _before_failure(
        self, rows: PositionRange | StreamBlock, failure: Exception
    ) -> Iterator[Block]:
        """Deliver what precedes the failure, however the work was divided, and then raise it."""
        parts = tasks.halves(rows)
        while parts:
            part = parts.pop(0)
            try:
                block = self._run(part)[0]
            except Exception as error:
                failure, parts = error, tasks.halves(part)
            else:
                if len(block):
                    yield block
        raise failure


def _to_send(rows: PositionRange | StreamBlock, executor: Executor) -> PositionRange | StreamBlock:
    """Stages may change their block in place, and ours must stay as it is for a second try."""
    return rows.copy() if executor.in_process else rows


def _name_rows(death: WorkerDied, rows: PositionRange | StreamBlock) -> None:
    """Adds the rows that a dead worker was sent to its report, which has only those it read."""
    if type(rows) is StreamBlock:
        origins = tuple(rows.block.origins[:8].tolist())
        death.report = death.report._replace(items=origins, total=len(rows))
