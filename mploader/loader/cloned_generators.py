"""Reseeds the generator objects of which each worker, in each epoch, gets the same copy."""

from __future__ import annotations

import hashlib
import re
import weakref
from typing import NamedTuple

import torch
from torch.utils.data import IterableDataset

from mploader.loader import repeated_streams
from mploader.loader.frameworks import user_code
from mploader.loader.rng_state import Rng, RngSnapshot, state_of
from mploader.randomness.draws import mix
from mploader.randomness.generators import seeder

# From the digest of a state to the epoch that first drew from it. None: the user reseeds it.
Drawn = dict[int, int | None]

_OF_SAMPLES = re.compile(r"^collate_fn|transform|aug|noise|jitter", re.IGNORECASE)
_drawn: dict[int, Drawn] = {}


def drawn_from(dataset: object) -> Drawn:
    """Return the states that workers have drawn from.

    They are kept with the dataset, since a loader may be built anew for each epoch.
    """
    if id(dataset) not in _drawn:
        try:
            weakref.finalize(dataset, _drawn.pop, id(dataset), None).atexit = False
        except TypeError:
            return {}
    return _drawn.setdefault(id(dataset), {})


def note(drawn: Drawn, updates: Drawn) -> None:
    for digest, epoch in updates.items():
        if epoch is None or digest not in drawn:
            drawn[digest] = epoch


class WorkerStart(NamedTuple):
    """What sets one start of one worker apart."""

    base_seed: int
    pass_number: int
    rank: int
    worker: int
    keeps_first: bool  # whether it draws as in torch from a state that no worker has drawn from


class ClonedGenerators:
    """Reseeds a worker's ``generators``. It is built before ``worker_init_fn`` runs."""

    def __init__(self, generators: dict[str, Rng]) -> None:
        self._generators = generators
        self._digests = {name: _digest(rng) for name, rng in generators.items()}
        self._epochs: dict[str, int] = {}  # of those that have yet to be drawn from
        self._updates: Drawn = {}
        self.alike: set[str] = set()  # in all workers

    def reseed(self, dataset: object, start: WorkerStart, drawn: Drawn) -> None:
        """Give each generator a seed of this worker and epoch.

        A stream may shuffle and then take its share, so its generators must stay alike in all
        workers.
        """
        streams = repeated_streams.streams_in(dataset) if self._generators else []
        for name, rng in self._generators.items():
            digest = self._digests[name]
            if _digest(rng) != digest:
                self._updates[digest] = None
                continue
            alike = bool(streams) and _may_order(name, streams)
            if alike:
                self.alike.add(name)
            epoch = self._epochs[name] = start.pass_number if alike else start.base_seed
            is_first = drawn.get(digest, epoch) in (epoch, None)
            if not is_first or not (alike or start.keeps_first):
                _seed(rng, mix(digest, epoch, *(() if alike else (start.rank, start.worker))))

    def updates(self, moved: RngSnapshot) -> Drawn:
        """Return what the main process must ``note``, given the generators that a batch moved."""
        updates, self._updates = self._updates, {}
        for name in self._epochs.keys() & moved:
            updates[self._digests[name]] = self._epochs.pop(name)
        return updates


def _may_order(name: str, streams: list[IterableDataset[object]]) -> bool:
    """Whether this generator may decide a stream's order.

    It does not if it is named as a transform's, or if the streams have no order to divide.
    """
    return not (_OF_SAMPLES.search(name) or all(map(user_code.only_draws, streams)))


def _digest(rng: Rng) -> int:
    digest = hashlib.blake2b(repr(state_of(rng)).encode(), digest_size=7)
    return int.from_bytes(digest.digest())


def _seed(rng: Rng, seed: int) -> None:
    if not isinstance(rng, torch.Generator):
        seeder(rng)(seed)
        return
    initial = rng.get_state()[:8]  # a dataset may derive seeds of its own from ``initial_seed``
    seeder(rng)(seed)
    rng.set_state(torch.cat([initial, rng.get_state()[8:]]))
