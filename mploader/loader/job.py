"""The worker's side of a loader: torch's seeds, in torch's order, and then batch after batch."""

from __future__ import annotations

import random
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy.random  # NumPy would load it on first use, again in each worker
import torch

from mploader.loader import gather, mistakes, private, tensors
from mploader.loader.fetch import Recipe
from mploader.loader.resume_marks import Bookmark, Keeper, Mark
from mploader.workers import enclosing, slots, status
from mploader.workers.errors import Failure


class Rewind(NamedTuple):
    """The task that starts a persistent worker's next pass over a stream, or in a new epoch."""

    shared_seed: int | None
    epoch: int | None = None  # for the dataset's ``set_epoch``
    pass_number: int = 0


class StreamEnded:
    """The answer of a worker whose stream has no more."""


class Raised(NamedTuple):
    """The answer of a worker whose task failed, at this ``place`` in the batch if it is known."""

    failure: Failure
    trace: str
    place: int | None


class Inspected(NamedTuple):
    """A worker's first batch, with what it noticed while making it."""

    batch: Any
    findings: mistakes.Findings


class Marked(NamedTuple):
    """Any answer, with what has moved in the worker since its last."""

    answer: Any
    moved: Mark


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    workers: int
    base_seed: int
    shared_seed: int | None
    rank_of_world: tuple[int, int]
    worker_init_fn: Callable[[int], Any] | None
    checks: mistakes.Checks
    bookmarks: list[Bookmark]  # of each worker, if it resumes
    pass_number: int = 0

    def __call__(self, number: int) -> Callable[[Any], Any]:
        return _Worker(self, number).run


def _seed_torch(seed: int) -> None:
    """Torch records the stack for each kind of device, and reading its files takes milliseconds."""
    limit = getattr(sys, "tracebacklimit", None)
    sys.tracebacklimit = 0
    torch.manual_seed(seed)
    if limit is None:
        del sys.tracebacklimit
    else:
        sys.tracebacklimit = limit


class _Worker:
    def __init__(self, job: Job, number: int) -> None:
        self._recipe, self._number = job.recipe, number
        self._is_stream = job.recipe.is_stream
        self._refusal: Raised | StreamEnded | None = None  # the answer to every task
        dataset, seed = job.recipe.dataset, job.base_seed + number
        enclosing.enter_loader_pass(job.pass_number)
        random.seed(seed)
        _seed_torch(seed)
        entropy = [number, job.base_seed & 0xFFFFFFFF, job.base_seed >> 32, 0]
        numpy.random.seed(numpy.random.SeedSequence(entropy).generate_state(4))
        if job.shared_seed is not None:
            private.seed_datapipe(dataset, job.shared_seed)
        private.set_worker_info(id=number, num_workers=job.workers, seed=seed, dataset=dataset)
        private.redirect_shared_storage(tensors.slot_storage)
        self._keeper = Keeper(dataset)
        self._draws_nothing = job.recipe.is_default and gather.can_gather(dataset)
        watched = not job.recipe.seeded  # which reseeds every generator
        self._inspector = job.checks.inspector(number, job.workers, dataset) if watched else None
        try:
            if private.is_datapipe(dataset):
                private.shard_datapipe(dataset, *job.rank_of_world, number)
            if job.worker_init_fn is not None:
                job.worker_init_fn(number)
            if self._inspector:
                self._inspector.excuse_reseeded()
            self._fetch = self._resume(job.bookmarks[number]) if job.bookmarks else self._open()
            self._keeper.start()
        except Exception as error:
            self._refusal = self._raised(error)

    def _open(self) -> Callable[[Any], Any]:
        return self._recipe.open(slots.current_pool(), self._keeper, status.words)

    def _resume(self, at: Bookmark) -> Callable[[Any], Any]:
        self._inspector = None  # restored generators would look like cloned ones
        if self._is_stream:
            return self._keeper.reopen(at, self._open, {})
        self._keeper.restore(at.latest)
        return self._open()

    def run(self, task: Any) -> Any:
        if type(task) is Rewind:
            return self._rewind(*task)
        if self._refusal is not None:
            return self._refusal
        answer = self._answer(task)
        if self._draws_nothing or not (moved := self._keeper.moved()):
            return answer
        return Marked(answer, moved)

    def _answer(self, task: Any) -> Any:
        try:
            batch = self._fetch(task)
        except Exception as error:
            if self._is_stream and isinstance(error, StopIteration):
                self._refusal, self._keeper.spent = StreamEnded(), True
                return self._refusal
            return self._raised(error)
        if self._inspector:
            inspector, self._inspector = self._inspector, None
            return Inspected(batch, inspector.findings(batch))
        return batch

    def _rewind(self, shared_seed: int | None, epoch: int | None, pass_number: int) -> None:
        enclosing.enter_loader_pass(pass_number)
        if type(self._refusal) is Raised:
            return
        self._refusal = None
        try:
            if epoch is not None:
                self._recipe.dataset.set_epoch(epoch)
            if shared_seed is not None:
                private.seed_datapipe(self._recipe.dataset, shared_seed)
            self._fetch = self._open()
        except Exception as error:
            self._refusal = self._raised(error)

    def _raised(self, error: Exception) -> Raised:
        place = status.words[status.ITEM]
        trace = "".join(traceback.format_exception(error))
        return Raised(Failure(error, self._number), trace, None if place < 0 else place)
