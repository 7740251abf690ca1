"""The worker's side of a loader: torch's seeds, in torch's order, and then batch after batch."""

from __future__ import annotations

import random
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy.random  # NumPy would load it on first use, again in each worker
import torch

from mploader.loader import (
    cloned_generators,
    dataset_epochs,
    gather,
    repeated_streams,
    tensors,
    torch_private,
)
from mploader.loader.fetch import FetchSpec
from mploader.loader.rng_state import (
    DatasetState,
    Fetch,
    FoundGenerators,
    ResumePoint,
    RngSnapshot,
    state_of,
)
from mploader.loader.sampling import Request
from mploader.workers import enclosing, status
from mploader.workers.errors import Failure
from mploader.workers.transport import slots

_PLACES = {"spent", "own state", "iterator", "first state"}  # all else in a mark is a generator


class NextPass(NamedTuple):
    """The task that starts a persistent worker's next pass."""

    shared_seed: int | None
    pass_number: int
    settings: list[dataset_epochs.Setting]


class StreamEnded:
    """The answer of a worker whose stream has no more."""


class Raised(NamedTuple):
    """The answer of a worker whose task failed, at this ``place`` in the batch if it is known."""

    failure: Failure
    trace: str
    place: int | None


class ResultWithChanges(NamedTuple):
    """Any answer, with what has moved in the worker since its last."""

    answer: object
    moved: RngSnapshot


@dataclass(frozen=True)
class Job:
    spec: FetchSpec
    workers: int
    base_seed: int
    shared_seed: int | None
    rank_of_world: tuple[int, int]
    worker_init_fn: Callable[[int], object] | None
    resume_points: list[ResumePoint]  # of each worker, if it resumes
    pass_number: int
    rank: int
    drawn: cloned_generators.Drawn | None  # None leaves generator objects as they are
    checks_stream: bool
    found: FoundGenerators | None  # if the workers are forked

    def __call__(self, number: int) -> Fetch:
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
        self._spec, self._number = job.spec, number
        self._is_stream = job.spec.is_stream
        self._fixed_answer: Raised | StreamEnded | None = None  # the answer to every task
        dataset, seed = job.spec.dataset, job.base_seed + number
        enclosing.enter_loader_pass(job.pass_number)
        random.seed(seed)
        _seed_torch(seed)
        entropy = [number, job.base_seed & 0xFFFFFFFF, job.base_seed >> 32, 0]
        numpy.random.seed(numpy.random.SeedSequence(entropy).generate_state(4))
        if job.shared_seed is not None:
            torch_private.seed_datapipe(dataset, job.shared_seed)
        self._monitor: repeated_streams.StreamMonitor | None = None
        self._clones: cloned_generators.ClonedGenerators | None = None
        if job.checks_stream:
            self._monitor = repeated_streams.StreamMonitor(
                dataset, job.worker_init_fn, bool(job.resume_points)
            )
        on_number = self._monitor.saw_number if self._monitor else None
        torch_private.set_worker_info(
            on_number, id=number, num_workers=job.workers, seed=seed, dataset=dataset
        )
        torch_private.redirect_shared_storage(tensors.slot_storage)
        self._dataset_state = DatasetState(dataset, job.spec.collate_fn, job.found)
        self._draws_nothing = job.spec.is_default and gather.can_gather(dataset)
        self._initial: tuple[RngSnapshot, RngSnapshot] | None = None
        try:
            if torch_private.is_datapipe(dataset):
                torch_private.shard_datapipe(dataset, *job.rank_of_world, number)
            self._initialise(job)
            if self._monitor:
                self._monitor.listen()
            self._fetch = (
                self._resume(job.resume_points[number]) if job.resume_points else self._open()
            )
            self._dataset_state.start()
        except Exception as error:
            self._fixed_answer = self._raised(error)

    def _initialise(self, job: Job) -> None:
        dataset, number, init = job.spec.dataset, self._number, job.worker_init_fn
        if job.drawn is not None and (inherited := self._dataset_state.generators):
            self._clones = cloned_generators.ClonedGenerators(inherited)
        if init is not None:
            init(number)
            self._dataset_state = DatasetState(
                dataset, found=self._dataset_state.found.with_new(dataset)
            )
        if self._clones and job.drawn is not None:
            # The function may have seeded the first worker's to the very state that it had.
            keeps_first = number == 0 and (job.workers == 1 or init is not None)
            start = cloned_generators.WorkerStart(
                job.base_seed, job.pass_number, job.rank, number, keeps_first
            )
            self._clones.reseed(dataset, start, job.drawn)
        if self._is_stream and not job.resume_points and self._dataset_state.generators:
            own = {name: state_of(rng) for name, rng in self._dataset_state.generators.items()}
            alike = self._clones.alike if self._clones else ()
            self._initial = own, {name: own[name] for name in own if name in alike}

    def _open(self) -> Fetch:
        return self._spec.open(slots.current_pool(), self._dataset_state, status.words)

    def _resume(self, at: ResumePoint) -> Fetch:
        if self._is_stream:
            return self._dataset_state.reopen(at, self._open, {})
        self._dataset_state.restore(at.latest)
        return self._open()

    def run(self, task: object) -> object:
        if type(task) is NextPass:
            self._begin_pass(*task)
            return None
        if self._fixed_answer is not None:
            return self._fixed_answer
        if type(task) is Request and self._spec.seeded:  # it may be of the next pass
            enclosing.enter_loader_pass(task.pass_number)
        answer = self._answer(task)
        if self._draws_nothing:
            return answer
        moved = self._dataset_state.moved()
        monitored = self._monitor and (moved or self._monitor.has_updates)
        if monitored or self._clones or self._initial:
            moved = (moved or {}) | self._updates(moved or {})
        return ResultWithChanges(answer, moved) if moved else answer

    def _updates(self, moved: RngSnapshot) -> RngSnapshot:
        """What the main process is to learn besides the marks."""
        updates: RngSnapshot = {"born": self._initial}
        if self._initial:  # opening the stream may have drawn from them
            now = {name: state_of(rng) for name, rng in self._dataset_state.generators.items()}
            moved = moved | {name: now[name] for name in now if now[name] != self._initial[0][name]}
        self._initial = None
        if self._clones:
            updates["drawn"] = self._clones.updates(moved)
        if self._monitor:
            updates["traits"] = self._monitor.updates(bool(moved.keys() - _PLACES))
        return {name: value for name, value in updates.items() if value}

    def _answer(self, task: object) -> object:
        try:
            return self._fetch(task)
        except Exception as error:
            if self._is_stream and isinstance(error, StopIteration):
                self._fixed_answer, self._dataset_state.spent = StreamEnded(), True
                return self._fixed_answer
            return self._raised(error)

    def _begin_pass(
        self, shared_seed: int | None, pass_number: int, settings: list[dataset_epochs.Setting]
    ) -> None:
        enclosing.enter_loader_pass(pass_number)
        if type(self._fixed_answer) is Raised:
            return
        self._fixed_answer = None
        try:
            dataset_epochs.apply(self._spec.dataset, settings)
            if shared_seed is not None:
                torch_private.seed_datapipe(self._spec.dataset, shared_seed)
            if self._is_stream or settings:
                self._fetch = self._open()
        except Exception as error:
            self._fixed_answer = self._raised(error)

    def _raised(self, error: Exception) -> Raised:
        place = status.words[status.ITEM]
        trace = "".join(traceback.format_exception(error))
        return Raised(Failure(error, self._number), trace, None if place < 0 else place)
