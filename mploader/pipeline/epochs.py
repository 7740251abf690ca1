"""Counts a dataset's epochs, and keeps its workers from one loop to the next."""

from __future__ import annotations

import os
import secrets
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from mploader import config
from mploader.engine.session import Session
from mploader.workers.processes import Depot

_MOST_IDLE = 8  # datasets whose workers wait for another loop
_idle: deque[weakref.ref[Epochs]] = deque()


class Epochs:
    def __init__(self) -> None:
        self._own_seed = secrets.randbits(62)
        self._next, self._times_seeded = 0, config.current().times_seeded
        self._parked: list[Session] = []
        self.depot = Depot()

    @property
    def seed(self) -> int:
        seed = config.current().seed
        return self._own_seed if seed is None else seed

    def upcoming(self, sharded: bool) -> int:
        """A new seed restarts the count, except where the order does not follow that seed."""
        restart = self._times_seeded != config.current().times_seeded and not sharded
        return 0 if restart else self._next

    def set_upcoming(self, epoch: int) -> None:
        self._next, self._times_seeded = epoch, config.current().times_seeded

    @contextmanager
    def session(self, start: Callable[[], Session]) -> Iterator[Session]:
        """The parked session if it still applies, or a new one, for the caller alone."""
        session = self._unpark() or start()
        try:
            yield session
        finally:
            if session.reusable and not session.closed and not self._parked:
                self._park(session)
            else:
                session.close()

    def release(self) -> None:
        """Stop the parked workers, and free their memory."""
        if session := self._unpark():
            session.close()
        self.depot = Depot()

    def _unpark(self) -> Session | None:
        try:
            session = self._parked.pop()
        except IndexError:
            return None
        if session.settings is config.current() and session.owner == os.getpid():
            return session
        session.close()
        return None

    def _park(self, session: Session) -> None:
        self._parked.append(session)
        if session.executor.size and not any(known() is self for known in list(_idle)):
            _idle.append(weakref.ref(self))
            if len(_idle) > _MOST_IDLE and (oldest := _idle.popleft()()):
                oldest.release()
