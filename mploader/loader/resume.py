"""A loader's state: its contents, and the check that it fits."""

from __future__ import annotations

import contextlib
import functools
import weakref
from typing import Any, ClassVar

import torch.distributed
from torch.utils.data import DataLoader

from mploader.engine.checkpoint import LOADER, State
from mploader.loader import rng_state
from mploader.loader.epoch_progress import EpochProgress, Position, is_seeded
from mploader.loader.frameworks import accelerate, lightning
from mploader.loader.passes import PassCounter
from mploader.loader.rng_state import RngSnapshot

_COUNT_KEY = "_num_yielded"  # the batches given, less those that a framework has read ahead
_STOCK_SAMPLERS = ("torch.", "accelerate.", "lightning.", "pytorch_lightning.")
_SAMPLER_OPTIONS = (
    *("batch_size", "drop_last", "replacement", "num_samples", "_num_samples"),
    *("shuffle", "seed", "num_replicas", "num_processes", "split_batches"),
)


def _identity(loader: DataLoader[object], progress: EpochProgress) -> dict[str, dict[str, object]]:
    """What must agree always, and what must agree in the middle of an epoch."""
    if progress.identity is None:
        dataset: Any = loader.dataset
        data: dict[str, object] = {
            "the dataset": type(dataset).__name__,
            "the dataset's length": None,
        }
        if not progress.is_stream:
            with contextlib.suppress(TypeError, NotImplementedError):
                data["the dataset's length"] = len(dataset)
        order: dict[str, object] = {
            "the samplers": [type(each).__name__ for each in progress.samplers]
        }
        for sampler in progress.samplers:
            if type(sampler).__module__.startswith(_STOCK_SAMPLERS):
                for option in _SAMPLER_OPTIONS:
                    if type(value := vars(sampler).get(option)) in (int, bool):
                        order[f"{type(sampler).__name__}.{option.lstrip('_')}"] = value
        if progress.is_stream:  # which each worker divides in its own way
            order["num_workers"] = loader.num_workers
        progress.identity = {"data": data, "order": order}
    return progress.identity


def rank() -> int:
    distributed = torch.distributed
    return (
        distributed.get_rank() if distributed.is_available() and distributed.is_initialized() else 0
    )


def save(
    loader: DataLoader[object], progress: EpochProgress, where: Position, passes: PassCounter
) -> State:
    held, done = lightning.fetched()
    finished = done and not held and not progress.is_stream
    if finished:
        where = progress.position(finished=True)
    contents = {
        _COUNT_KEY: max(where.get("taken", 0) - held, 0),
        "identity": _identity(loader, progress),
        "workers": [loader.num_workers, loader.persistent_workers],
        "where": where,
        "passes": passes.save(loader.dataset, finished),
        "now": progress.dataset_state.snapshot()
        if progress.dataset_state
        else rng_state.global_snapshot(),
    }
    return rng_state.deep_copy(LOADER.wrap(rank(), contents))


def _check(state: State, identity: dict[str, dict[str, object]]) -> None:
    if state.get("lost count"):
        raise ValueError(
            "the state is from the middle of an epoch whose workers were not Python's own "
            "processes, so it has no place. Leave out multiprocessing_context, or save between "
            "epochs."
        )
    for part in ("data", "order") if state["where"]["under_way"] else ("data",):
        theirs, ours = state["identity"][part], identity[part]
        LOADER.check_identity((name, theirs.get(name), ours.get(name)) for name in theirs | ours)


class LoadedState:
    """A state that waits for the next pass."""

    _waiting: ClassVar[weakref.WeakSet[LoadedState]] = weakref.WeakSet()

    def __init__(self, loader: DataLoader[object], state: State) -> None:
        progress = EpochProgress(loader)
        with LOADER.reading(state):
            _check(state, _identity(loader, progress))
            self.state = state = rng_state.deep_copy(dict(state))
            self.where: Position = state["where"].copy()
            self.now: RngSnapshot = state["now"]
            self.same_rank = state["rank"] == rank()
            self.same_workers = state["workers"][0] == loader.num_workers
            self.was_read_ahead = state[_COUNT_KEY] != self.where.get("taken", 0)
        self.under_way: bool = self.where["under_way"]
        self.to_discard = 0  # batches that are made again and thrown away
        self.keeps_seeds = self.same_rank and self.same_workers and "seeds" in self.where
        if not self.under_way:
            self.keeps_seeds &= loader.persistent_workers
        elif self.was_read_ahead or not self.keeps_seeds:
            self._keep_only_the_count(progress)
        if is_seeded(loader) and "seeds" in self.where:  # no batch depends on its worker
            self.keeps_seeds = self.under_way or loader.persistent_workers
            if not self.same_workers:
                self.where["latest"] = [{} for _ in range(progress.size)]
        # Accelerate's own copy of the global generators is a training step newer than ours.
        self.by_accelerate = accelerate.is_loading_checkpoint()
        self.sets_globals = self.same_rank and not self.by_accelerate
        self._waiting.add(self)
        progress.set_epochs(self.where["epochs"])
        self.epochs = progress.epochs()

    def _keep_only_the_count(self, progress: EpochProgress) -> None:
        """Drop the workers' states, which are of another rank, other workers or another batch."""
        where, count, size = self.where, self.state[_COUNT_KEY], progress.size
        blank: list[RngSnapshot] = [{} for _ in range(size)]
        if progress.is_stream:
            openings = where["openings"] if self.same_rank else blank
            where |= {"taken": 0, "turn": 0, "latest": openings, "openings": openings}
            self.to_discard = count
        else:
            where |= {"taken": count, "turn": count, "latest": blank}
        self.keeps_seeds = progress.is_stream
        where["counts"] = [0] * size
        if not self.same_rank:  # its sampler's and dataset's own states are of its own shard
            where["opening"] = where["opening"] | {"place": {}, "own state": None}
        if self.was_read_ahead or not self.same_rank:
            where |= {"place": {}, "keys": None}

    def restore_between_epochs(self, progress: EpochProgress) -> None:
        """Restore the samplers and generators, for an iterator that is not ours."""
        progress.load_place(self.where["place"] if self.same_rank else {})
        rng_state.set_generators(self.globals_to_restore | self.where["own"], progress.generators())

    @property
    def dataset_snapshot(self) -> RngSnapshot:
        """The saved state of the dataset in this process, less the global generators."""
        usable = self.same_rank and self.same_workers and not self.was_read_ahead
        return {key: self.now[key] for key in self.now if usable and key not in rng_state.GLOBALS}

    @functools.cached_property
    def globals_to_restore(self) -> RngSnapshot:
        """Loaders that were saved together share these, and only the first to start sets them."""
        if not self.sets_globals:
            return rng_state.global_snapshot()
        snapshot = {name: self.now[name] for name in rng_state.GLOBALS}
        for other in self._waiting:
            if other is not self and all(other.now[name] == snapshot[name] for name in snapshot):
                other.sets_globals = False
        return snapshot
