"""Keeps the ranks of a process group on one epoch of a sharded pipeline.

Ranks that count different epochs divide different orders, and so overlap. They compare notes
through the group's store, and never by a collective, which a loop on one rank alone would hang in.
"""

from __future__ import annotations

import hashlib
import os
import sys
import time
import weakref
from collections.abc import Callable
from typing import Any

from mploader.pipeline.graph import Graph
from mploader.pipeline.state import Identity
from mploader.workers import enclosing

_PATIENCE_S, _POLL_S = 5.0, 0.01  # for the other ranks to leave a loop that this one has left
_starts: dict[str, tuple[int, int]] = {}  # collectives so far, and loops since the last of them


class SharedLoop:
    """One loop of this rank, which the others may or may not be making too."""

    def __init__(self, name: str, shards: int, epoch: int, was_set: bool) -> None:
        self.epoch, self._name, self._shards, self._was_set = epoch, name, shards, was_set
        self._c10d = sys.modules["torch.distributed"].distributed_c10d
        self._group = weakref.ref(self._c10d.group.WORLD)  # whose threads must end with it
        self._process, self._collectives = os.getpid(), self._collectives_of_all_groups()
        self._start = self._collectives_of_the_world()
        self._compared = was_set
        self._left: str | None = None  # the key that counts the ranks which left where this did
        self._ended = self._in_step = False
        start, loops = _starts.get(name, (None, 0))
        self._number = loops if start == self._start else 0
        _starts[name] = self._start, self._number + 1
        if not was_set:
            self._compare(f"start {self._number}")

    @classmethod
    def of(
        cls, pipeline: Graph, identity: Callable[[], Identity], epoch: int, was_set: bool
    ) -> SharedLoop | None:
        """Returns None unless the ranks of a group divide an order that depends on the epoch."""
        distributed = sys.modules.get("torch.distributed")
        if not (distributed and distributed.is_available() and distributed.is_initialized()):
            return None
        shards = max((place.world for place in pipeline._places()), default=1)
        if not 1 < shards <= distributed.get_world_size() or not pipeline.is_shuffled():
            return None
        if enclosing.loader_pass() is not None or sys.modules["torch"].utils.data.get_worker_info():
            return None  # the store's connection is the parent's
        name = hashlib.sha256(repr(identity().steps).encode()).hexdigest()[:16]
        return cls(f"mploader/{name}", shards, epoch, was_set)

    def advance(self) -> None:
        """Once a collective has run, every rank is in this loop, and must be in this epoch."""
        if not self._compared and self._is_live():
            self._compared = self._collectives_of_the_world() != self._start
            if self._compared:
                self._compare("step")

    def finish(self) -> None:
        self._ended = True
        if self._is_live():
            self._store.set(f"{self._name}/finished {self.epoch}", "")

    def leave(self, delivered: int) -> None:
        """Say that the loop was left early."""
        if not self._ended and self._is_live():
            self._ended, self._left = True, f"{self._name}/left {self.epoch} after {delivered}"
            self._in_step = delivered > 1 and self._collectives_of_all_groups() != self._collectives
            if self._store.add(self._left, 1) >= self._shards:
                self._in_step = True

    def was_alone(self) -> bool:
        """Whether it was left early, and the other ranks made no such loop. Then it is no epoch."""
        if self._left is None or self._in_step or self._was_set or not self._is_live():
            return False
        deadline, finished = time.monotonic() + _PATIENCE_S, f"{self._name}/finished {self.epoch}"
        while self._store.add(self._left, 0) < self._shards:
            if time.monotonic() > deadline or self._store.check([finished]):
                break
            time.sleep(_POLL_S)
        # Withdrawn in one step, so that a rank which comes now decides as this one does.
        if self._store.add(self._left, -1) + 1 >= self._shards:
            self._store.add(self._left, self._shards)
            return False
        if _starts[self._name] == (self._start, self._number + 1):
            _starts[self._name] = self._start, self._number
        return True

    def _compare(self, moment: str) -> None:
        key = f"{self._name}/{moment} after {self._start}"
        if (theirs := int(self._store.compare_set(key, "", str(self.epoch)))) != self.epoch:
            raise RuntimeError(
                f"this rank is in epoch {self.epoch} of a sharded pipeline, and another is in "
                f"epoch {theirs}, so they would overlap. One has made more loops than the other. "
                "Call set_epoch(epoch) on every rank before each loop."
            )

    def _is_live(self) -> bool:
        world = self._c10d.group.WORLD
        return self._process == os.getpid() and world is not None and world is self._group()

    @property
    def _store(self) -> Any:
        return self._c10d._get_default_store()

    def _collectives_of_the_world(self) -> int:
        return int(self._c10d.group.WORLD._get_sequence_number_for_group())

    def _collectives_of_all_groups(self) -> int:
        groups = list(self._c10d._world.pg_map)
        return sum(group._get_sequence_number_for_group() for group in groups)
