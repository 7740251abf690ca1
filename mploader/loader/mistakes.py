"""Notices the silent mistakes that giving torch's batches makes us repeat, and says each once."""

from __future__ import annotations

import contextlib
import copyreg
import hashlib
import io
import os
import pickle
import sys
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DistributedSampler

from mploader.blocks import owned
from mploader.loader import private
from mploader.workers import link

_COMPARED_BYTES = 1 << 14  # of each array, when two workers' batches are compared
_LIBRARIES = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, __file__))

_SAME_ORDER = (
    "This DataLoader's DistributedSampler is still at epoch {}, so it repeats the order of the "
    "last pass. Call sampler.set_epoch(epoch) before each."
)
_CLONED = (
    "Each DataLoader worker starts with the same copy of the random generator at {}, so its "
    "draws repeat from worker to worker or from epoch to epoch. Pass seed_batches=True, reseed it "
    "in worker_init_fn from get_worker_info().seed, or draw from the global torch, numpy.random "
    "or random."
)
MISSED_EPOCH = (
    "The dataset's epoch has changed, but this DataLoader's persistent workers have their own "
    "copies of the dataset. Call loader.set_epoch(epoch), which calls set_epoch on each."
)
_REPEATED = (
    "Two DataLoader workers began with the same batch. Every worker iterates its own copy of an "
    "IterableDataset, so each sample will come once per worker. Split the stream by "
    "get_worker_info(), or use one worker."
)


class Findings(NamedTuple):
    cloned: list[str]  # where the generators are that were drawn from and never reseeded
    digest: bytes | None  # of the batch


class Checks(NamedTuple):
    """What new workers are to look out for in their first batch."""

    generators: bool
    stream: bool

    def inspector(self, number: int, workers: int, dataset: Any) -> Inspector | None:
        searches = self.generators and number == min(1, workers - 1)  # 0 is being waited for
        digests = self.stream and number < 2
        return Inspector(dataset if searches else None, digests) if searches or digests else None


class Watch:
    """The main process's side, for one loader."""

    def __init__(self) -> None:
        self._said: set[str] = set()
        self._finished_order: tuple[int, int] | None = None
        self._digests: set[bytes] = set()
        self._workers_checked = False

    def epoch_begins(self, sampler: Any) -> tuple[int, int] | None:
        """Returns what to pass to ``epoch_ends``. A pass that is left early is not an epoch."""
        sampler = getattr(sampler, "sampler", sampler)
        if not isinstance(sampler, DistributedSampler) or not getattr(sampler, "shuffle", False):
            return None
        if type(sampler).__iter__ is not DistributedSampler.__iter__:
            return None  # it may advance by itself
        order = sampler.seed, sampler.epoch
        if order == self._finished_order:
            self.say(_SAME_ORDER, sampler.epoch)
        return order

    def epoch_ends(self, order: tuple[int, int] | None) -> None:
        self._finished_order = order
        self._workers_checked = True

    def checks(self, is_stream: bool, workers: int, persistent: bool) -> Checks:
        self._digests.clear()
        wanted = not self._workers_checked
        return Checks(
            wanted and (workers > 1 or not persistent), wanted and is_stream and workers > 1
        )

    def review(self, findings: Findings) -> None:
        if findings.cloned:
            self.say(_CLONED, ", ".join(findings.cloned))
        if findings.digest in self._digests:
            self.say(_REPEATED)
        elif findings.digest:
            self._digests.add(findings.digest)

    def say(self, message: str, *details: Any) -> None:
        """Warn, at the user's own line, unless this loader has said it before."""
        if message in self._said:
            return
        self._said.add(message)
        frame, level = sys._getframe(), 1
        while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
            frame, level = frame.f_back, level + 1
        warnings.warn(message.format(*details), stacklevel=level)


class Inspector:
    """The worker's side. It watches the generators in ``dataset`` from before worker_init_fn."""

    def __init__(self, dataset: Any, digests: bool) -> None:
        self._digests = digests
        self._watched: list[tuple[str, Any, tuple[Any, Any]]] = []
        with contextlib.suppress(Exception):  # an odd object must not fail the run
            for path, rng in generators_in(dataset):
                self._watched.append((path, rng, _state(rng)))

    def excuse_reseeded(self) -> None:
        self._watched = [entry for entry in self._watched if _state(entry[1]) == entry[2]]

    def findings(self, batch: Any) -> Findings:
        cloned = []
        for path, rng, (seed, position) in self._watched:
            seed_now, position_now = _state(rng)
            if seed_now == seed and position_now != position:
                cloned.append(path)
        return Findings(cloned, _digest(batch) if self._digests else None)


def generators_in(dataset: Any) -> Iterator[tuple[str, Any]]:
    """Datapipes are left out, since they share one seed on purpose."""
    return owned.generators_in(dataset, "dataset", private.DATAPIPES)


def _state(rng: Any) -> tuple[Any, Any]:
    """What changes only when the generator is reseeded, if anything, and what any draw changes."""
    if type(rng) is torch.Generator:
        return rng.initial_seed(), rng.get_state().numpy().tobytes()
    return None, pickle.dumps(rng)


def _digest(batch: Any) -> bytes | None:
    digest = hashlib.blake2b()

    def sample(buffer: pickle.PickleBuffer) -> None:
        raw = np.frombuffer(buffer.raw(), np.uint8)
        digest.update(raw[:: len(raw) // _COMPARED_BYTES | 1].tobytes())

    pickler = pickle.Pickler(file := io.BytesIO(), 5, buffer_callback=sample)
    pickler.dispatch_table = copyreg.dispatch_table | link.REDUCERS
    try:
        pickler.dump(batch)
    except Exception:
        return None  # sending it will say why
    digest.update(file.getbuffer())
    return digest.digest()
