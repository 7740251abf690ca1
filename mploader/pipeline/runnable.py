"""Turns a dataset into a session that runs it, under its own seed and epochs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from mploader import checks, config
from mploader.engine.session import Session
from mploader.pipeline.bad_samples import ready_to_run
from mploader.pipeline.epochs import Epochs
from mploader.pipeline.graph import Graph
from mploader.pipeline.state import Identity, Position
from mploader.pipeline.steps import Trait
from mploader.plan.base import ENDLESS, Context, OrderSeed, Phases, Rows


class Runnable(Graph):
    """A dataset that can be compiled to a plan and run."""

    _no_workers = False
    _mix_phases: Phases | None = None
    _unbatches = False
    _init_step = 0

    def __init__(
        self, columns: Sequence[str], children: Sequence[Runnable], workers: int | None
    ) -> None:
        super().__init__(columns, children)
        self._workers = checks.workers("num_parallel_workers", workers)
        self._epochs: Epochs = Epochs(children[0]._epochs if children else None)

    @property
    def num_parallel_workers(self) -> int | None:
        """The number of workers that this step asked for, or None."""
        return self._workers

    def _reporter(self) -> Callable[[], None]:
        """Returns what a loop calls after each block, to tell a terminal of work beside it."""
        return lambda: None

    def set_init_step(self, init_step: int) -> None:
        """Make the next loop begin at a step that is counted from the start of the first epoch.

        A stream is read up to that step. An iterator's ``state_dict`` resumes without reading.

        Args:
            init_step: The rows, or after ``batch`` the batches, that were used in all epochs.

        Example:
            >>> rows = ml.NumpySlicesDataset({"n": range(4)}, shuffle=False)
            >>> rows.set_init_step(6)
            >>> [int(n) for (n,) in rows], [int(n) for (n,) in rows]
            ([2, 3], [0, 1, 2, 3])
        """
        self._init_step = checks.integer("init_step", init_step)

    def get_init_step(self) -> int:
        """Return the step that ``set_init_step`` gave for the next loop, or 0.

        Example:
            >>> rows = ml.NumpySlicesDataset({"n": range(4)})
            >>> rows.set_init_step(1)
            >>> rows.batch(2).get_init_step()
            1
        """
        return next((d._init_step for d in self._first_branch() if d._init_step), 0)

    def _batch_sizes(self) -> list[int]:
        """The size of each batching that no ``unbatch`` has undone, the last first."""
        sizes: list[int] = []
        for step in reversed([*self._first_branch()]):
            sizes = sizes[1:] if step._unbatches else [*filter(None, [step._batch_size]), *sizes]
        return sizes

    def _steps_per_epoch(self) -> int:
        raise NotImplementedError

    def _varies(self) -> bool:
        """Whether a shuffle or a built-in transform makes one epoch differ from another."""
        raise NotImplementedError

    def _context(self, **options: Any) -> Context:
        seed = self._epochs.seed(self)
        return Context(seed, OrderSeed(seed), in_order=self._in_order, **options)

    def _known_length(self) -> int | None:
        """The rows in an epoch, if none must be read to count them."""
        return self._plan(self._context(probing=True)).length

    def _check_in_step(self) -> None:
        varies = Trait.COUNT_VARIES in self._step.traits and self.is_sharded()
        if not (varies and self._known_length() == ENDLESS):  # then no rank can run out first
            super()._check_in_step()

    def _session(
        self, context: Context, plan: Rows | None = None, start: Position | None = None
    ) -> Session:
        """Returns a session that gives whole epochs, or with ``start``, the rest of that epoch."""
        asked = [d._workers for d in self._lineage() if d._workers is not None]
        plan = self._plan(context) if plan is None else plan
        plan = ready_to_run(self, context, plan, start, self._epochs.bad_samples)
        workers = 0 if self._no_workers else max(asked, default=None)
        return Session(
            plan, context.origins, config.current(), workers, self._epochs.idle_workers.idle_slots
        )

    @contextmanager
    def _inline(self, wanted: bool) -> Iterator[None]:
        """While entered, and if ``wanted``, no workers are started for this dataset."""
        before, self._no_workers = self._no_workers, wanted
        try:
            yield
        finally:
            self._no_workers = before

    def _identity(self) -> Identity:
        """What a saved state must agree with."""
        raise NotImplementedError
