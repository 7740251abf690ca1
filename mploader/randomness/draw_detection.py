"""Notices whether the user's code draws from the generators that were seeded for it."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass


@dataclass
class Watch:
    drew: bool = False
    label: str | None = None  # of the first function that did, if that is known


class _Thread(threading.local):
    watches: tuple[Watch, ...] = ()


_thread = _Thread()


@contextlib.contextmanager
def watch_draws() -> Iterator[Watch]:
    """Gives a ``Watch`` of the user's code that runs inside, on this thread."""
    watch = Watch()
    _thread.watches += (watch,)
    try:
        yield watch
    finally:
        _thread.watches = tuple(each for each in _thread.watches if each is not watch)


def is_watched() -> bool:
    return bool(_thread.watches) and not all(watch.drew for watch in _thread.watches)


def note_draw(label: str | None = None) -> None:
    for watch in _thread.watches:
        watch.drew, watch.label = True, watch.label or label


@contextlib.contextmanager
def watched_steps(
    steps: Iterable[object], states: Callable[[], object], label: str | None
) -> Iterator[Iterator[None]]:
    """Wraps ``steps`` that each seed generators, and notes a draw if their ``states`` change."""
    seeded: list[object] = []

    def check() -> None:
        if seeded and seeded.pop() != states():
            note_draw(label)

    def each() -> Iterator[None]:
        for _ in steps:
            if is_watched():
                seeded.append(states())
            yield None
            check()

    try:
        yield each()
    finally:
        check()
