"""Decides the seed and the number of a dataset's next epoch.

A dataset counts its own loops. One that is built later goes on from the loops made so far over
what it is built on, or over the same chain of operators, so ``for batch in train.take(20)`` gives a
new epoch each time. ``set_epoch`` also reaches the datasets that are built on this one.
"""

from __future__ import annotations

import itertools
import secrets
import sys
from collections.abc import Iterator, Mapping
from typing import NamedTuple, Protocol

from mploader import config, ranks
from mploader.pipeline.agreement import SharedLoop
from mploader.pipeline.idle_workers import IdleWorkers
from mploader.pipeline.state import Position
from mploader.pipeline.steps import Step
from mploader.plan.bad_samples.log import Log
from mploader.workers import enclosing

_clock = itertools.count(1)
_PASSES = 1 << 20  # of a loader. Further loops within one pass get epochs beyond these.
# The operators after a dataset, and the rank's place in each division of their rows.
Chain = tuple[tuple[str, ...], tuple[ranks.Place, ...]]


class _Counted(Protocol):
    """A dataset, as far as counting its epochs goes."""

    _epochs: Epochs

    @property
    def _step(self) -> Step: ...
    def _lineage(self) -> Iterator[_Counted]: ...
    def _first_branch(self) -> Iterator[_Counted]: ...
    def _places(self) -> list[ranks.Place]: ...
    def _common_seed(self) -> int | None: ...
    def is_sharded(self) -> bool: ...
    def is_shuffled(self) -> bool: ...


class Count(NamedTuple):
    """What the next epoch is, as of ``time``. It lapses when ``config.set_seed`` is called."""

    epoch: int = 0
    time: int = 0
    times_seeded: int = -1
    seed: int | None = None  # that of the last loop, or of a loaded state
    was_set: bool = False  # by set_epoch, with no loop since
    loader_pass: tuple[int, int] | None = None  # in a loader's worker: it, and the count before it
    loop: tuple[SharedLoop, Position] | None = None  # the last, if other ranks may have made it


class Epochs:
    """Counts one dataset's epochs. ``before`` belongs to the dataset that this one is built on."""

    def __init__(self, before: Epochs | None) -> None:
        self.own_seed: int = before.own_seed if before else secrets.randbits(62)
        self._count, self._set = Count(), Count()
        self._chains: Mapping[Chain, Count] = {}  # replaced, so that older ones stay as they were
        self._inherited: list[Mapping[Chain, Count]] = (
            [before._chains, *before._inherited] if before else []
        )
        self.idle_workers, self.bad_samples = IdleWorkers(), Log()

    def seed(self, pipeline: _Counted) -> int:
        settings, count = config.current(), self._latest(pipeline)
        if count.seed is not None and count.times_seeded == settings.times_seeded:
            return count.seed
        if (common := pipeline._common_seed()) is not None:
            return common
        return self.own_seed if settings.seed is None else settings.seed

    def upcoming(self, pipeline: _Counted) -> int:
        count = self._current(pipeline)
        if count.was_set or (number := _loader_pass(pipeline)) is None:
            return count.epoch
        if count.loader_pass is None:
            return count.epoch + number
        earlier, first = count.loader_pass
        return count.epoch - 1 + _PASSES if number == earlier else first + number

    def was_set(self, pipeline: _Counted) -> bool:
        return self._current(pipeline).was_set

    def set_upcoming(self, epoch: int) -> None:
        self._set = Count(epoch, next(_clock), config.current().times_seeded, was_set=True)

    def last_loop(self, pipeline: _Counted) -> tuple[SharedLoop, Position] | None:
        return self._current(pipeline).loop

    def begin(
        self, pipeline: _Counted, epoch: int, seed: int, loop: tuple[SharedLoop, Position] | None
    ) -> None:
        """Count a loop, which is ``epoch`` under ``seed``."""
        inside = None
        if not self.was_set(pipeline) and (number := _loader_pass(pipeline)) is not None:
            inside = number, epoch % _PASSES - number
        self._note(pipeline, Count(epoch + 1, seed=seed, loader_pass=inside, loop=loop))

    def go_on_from(self, pipeline: _Counted, epoch: int, seed: int) -> None:
        self._note(pipeline, Count(epoch, seed=seed, was_set=self.was_set(pipeline)))

    def _note(self, pipeline: _Counted, count: Count) -> None:
        self._count = count._replace(time=next(_clock), times_seeded=config.current().times_seeded)
        for dataset, chain in _chains_of(pipeline):
            dataset._epochs._chains = {**dataset._epochs._chains, chain: self._count}

    def carried(self, pipeline: _Counted) -> tuple[int, int | None]:
        """What a copy in another process needs, for ``carry_on``."""
        count = self._current(pipeline)
        return self.seed(pipeline), count.epoch if count.was_set else None

    def carry_on(self, seed: int, epoch: int | None) -> None:
        """Takes over another process's seed. The count starts again, unless the epoch was set."""
        self.own_seed, self._inherited = seed, []
        if epoch is not None:
            self.set_upcoming(epoch)

    def _current(self, pipeline: _Counted) -> Count:
        """A new seed restarts the count, except where the order does not follow that seed."""
        count = self._latest(pipeline)
        lapsed = count.times_seeded != config.current().times_seeded
        return Count() if lapsed and not pipeline.is_sharded() else count

    def _latest(self, pipeline: _Counted) -> Count:
        told = max([self._set, *(d._epochs._set for d in pipeline._lineage())], key=_time)
        counts = [self._count]
        if not self._count.time and any(self._inherited):
            chains = itertools.islice(_chains_of(pipeline), 1, None)
            for known, (_, chain) in zip(self._inherited, chains, strict=False):
                counts += [known[key] for key in (chain, ((), chain[1])) if key in known]
        last = max(counts, key=_time)
        if told.time > last.time:
            return told._replace(seed=last.seed if last.times_seeded == told.times_seeded else None)
        alike = (c for c in counts if c.time >= told.time and c.times_seeded == last.times_seeded)
        return max(alike, key=lambda count: (count.epoch, count.time))


def _time(count: Count) -> int:
    return count.time


def _chains_of(pipeline: _Counted) -> Iterator[tuple[_Counted, Chain]]:
    """The pipeline and what it is built on, each with the chain from there to the end."""
    names, places = tuple[str, ...](), tuple(pipeline._places())
    for dataset in pipeline._first_branch():
        yield dataset, (names, places)
        names = (dataset._step.name, *names)


def _loader_pass(pipeline: _Counted) -> int | None:
    """A number for the pass of the loader whose worker this is, which loses our own count."""
    if (number := enclosing.loader_pass()) is not None:
        return number
    data = sys.modules.get("torch.utils.data")
    if not data or (worker := data.get_worker_info()) is None:
        return None
    if pipeline.is_shuffled() and pipeline.is_sharded() and ranks.place().world > 1:
        raise RuntimeError(
            "a sharded pipeline in a worker of torch's DataLoader cannot know its epoch, so each "
            "would repeat the first. Use mploader.DataLoader, or call set_epoch before each loop."
        )
    return int(worker.seed - worker.id) % _PASSES  # torch draws it anew for each pass
