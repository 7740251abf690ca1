"""Counts a dataset's epochs."""

from __future__ import annotations

import secrets
from collections.abc import Callable

from mploader import config
from mploader.pipeline.parked import Parked
from mploader.plan.bad_samples import Log


class Epochs:
    def __init__(self) -> None:
        self._own_seed = secrets.randbits(62)
        self._next, self._times_seeded = 0, config.current().times_seeded
        self._adopted: tuple[int, int] | None = None
        self.parked, self.bad_samples = Parked(), Log()

    @property
    def seed(self) -> int:
        settings = config.current()
        if self._adopted and self._adopted[0] == settings.times_seeded:
            return self._adopted[1]
        return self._own_seed if settings.seed is None else settings.seed

    def adopt_seed(self, seed: int) -> None:
        """Use a saved run's seed, until another is set."""
        self._adopted = config.current().times_seeded, seed

    def upcoming(self, is_sharded: Callable[[], bool]) -> int:
        """A new seed restarts the count, except where the order does not follow that seed."""
        restart = self._times_seeded != config.current().times_seeded and not is_sharded()
        return 0 if restart else self._next

    def set_upcoming(self, epoch: int) -> None:
        self._next, self._times_seeded = epoch, config.current().times_seeded
