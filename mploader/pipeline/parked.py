"""Keeps a dataset's workers from one loop to the next."""

from __future__ import annotations

import os
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from mploader.blocks.owned import fingerprint
from mploader.engine.session import Session
from mploader.plan.source import Read
from mploader.workers.processes import Depot

_MOST_IDLE = 8  # datasets whose workers wait for another loop
_idle: deque[weakref.ref[Parked]] = deque()


class Parked:
    def __init__(self) -> None:
        self._parked: list[tuple[object, Session]] = []
        self.depot = Depot()

    @contextmanager
    def session(self, key: object, start: Callable[[], Session]) -> Iterator[Session]:
        """The parked session if it was made under an equal ``key``, or a new one."""
        session = self._unpark(key) or start()
        if session.settings.prefetch_epochs:
            key = key, _users_state(session)
        try:
            yield session
        finally:
            if session.reusable and not session.closed and not self._parked:
                self._park(key, session)
            else:
                session.close()

    def release(self) -> None:
        """Stop the parked workers, and free their memory."""
        self._unpark(None)
        self.depot = Depot()

    def _unpark(self, key: object) -> Session | None:
        try:
            parked_key, session = self._parked.pop()
        except IndexError:
            return None
        if session.settings.prefetch_epochs and key is not None:
            key = key, _users_state(session)
        if parked_key == key and session.owner == os.getpid():
            return session
        session.close()
        return None

    def _park(self, key: object, session: Session) -> None:
        self._parked.append((key, session))
        if session.executor.size and not any(known() is self for known in list(_idle)):
            _idle.append(weakref.ref(self))
            if len(_idle) > _MOST_IDLE and (oldest := _idle.popleft()()):
                oldest.release()


def _users_state(session: Session) -> list[Any]:
    """It differs once the user has changed what the workers have copies of, as far as is seen."""
    plans = list(session.root.walk())
    sources = [
        plan.source
        for plan in plans
        if isinstance(plan, Read) and (plan.runs_user_code or plan.reads_user_state)
    ]
    held = [each for plan in plans for stage in plan.own_stages() for each in stage.users_objects()]
    return [fingerprint(each) for each in (*sources, *held)]
