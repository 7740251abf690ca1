"""Keeps a dataset's workers from one loop to the next."""

from __future__ import annotations

import os
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager

from mploader.engine import executor_choice
from mploader.engine.session import Session
from mploader.plan.batch_sampler import FetchLists, Lists
from mploader.plan.iterable import Iterated
from mploader.plan.source import Read
from mploader.randomness.fingerprints import fingerprint
from mploader.workers.executors.processes import IdleSlots

_MOST_IDLE = 8  # datasets whose workers wait for another loop
_idle: deque[weakref.ref[IdleWorkers]] = deque()


class IdleWorkers:
    """Keeps one dataset's session, with its workers, until the next loop."""

    def __init__(self) -> None:
        self._kept: list[tuple[tuple[object, list[object]], Session]] = []
        self.idle_slots = IdleSlots()

    @contextmanager
    def session(self, key: object, start: Callable[[], Session]) -> Iterator[Session]:
        """Gives the idle session if it was made under an equal ``key``, or else a new one."""
        session, state = self._take(key)
        if session is None:
            state = _users_state(session := start())
        try:
            yield session
        finally:
            if session.reusable and not session.closed and not self._kept:
                self._keep((key, state), session)
            else:
                session.close()

    def release(self) -> None:
        """Stop the idle workers, and free their memory."""
        self._take(None)
        self.idle_slots = IdleSlots()

    def _take(self, key: object) -> tuple[Session | None, list[object]]:
        """Returns the idle session if it is still of use, with its ``_users_state``."""
        try:
            (kept_key, state), session = self._kept.pop()
        except IndexError:
            return None, []
        if kept_key == key and session.owner == os.getpid() and state == _users_state(session):
            return session, state
        session.close()
        return None, []

    def _keep(self, key: tuple[object, list[object]], session: Session) -> None:
        self._kept.append((key, session))
        if session.executor.size and not any(known() is self for known in list(_idle)):
            _idle.append(weakref.ref(self))
            if len(_idle) > _MOST_IDLE and (oldest := _idle.popleft()()):
                oldest.release()


def _users_state(session: Session) -> list[object]:
    """Return a value that differs once the user has changed what the plan or its workers hold."""
    if not session.settings.prefetch_epochs or not session.self_contained:
        return []
    plans = list(session.root.walk())
    reads = [plan for plan in plans if isinstance(plan, Read)]
    stages = [stage for plan in plans for stage in plan.own_stages()]
    reads += [p for s in stages for node in s.reads for p in node.walk() if isinstance(p, Read)]
    stages += [stage.then for stage in stages if isinstance(stage, FetchLists)]
    held = [each for stage in stages for each in stage.users_objects()]
    held += [read.source for read in reads if read.runs_user_code or read.reads_user_state]
    sized: list[object] = [read.source for read in reads]
    sized += [plan.owner for plan in plans if isinstance(plan, Iterated)]
    sized += [plan.lists for plan in plans if isinstance(plan, Lists)]
    lengths = [len(each) for each in sized if isinstance(each, Sized)]
    return [lengths, _inline(session) or fingerprint(held)]


def _inline(session: Session) -> bool:
    """Whether arrays are all that could change, and each is read only when its rows are due."""
    return not session.executor.size and executor_choice.shows_only_arrays(session.root)
