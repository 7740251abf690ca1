"""Refuses to give the same random draws again, as a cache would.

A row for which the user's function drew is never kept. It is computed when it is asked for, with
draws that depend on the row alone, and is an error in any pass but its reader's first.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from mploader.columns.block import Block
from mploader.declared import name_of
from mploader.plan.bad_samples.policy import final
from mploader.plan.base import Stage
from mploader.randomness import draw_detection, seeding
from mploader.storage import change_detection
from mploader.workers.transport.arena import ALIGNMENT, Arena

T = TypeVar("T")
_NAME_BYTES = 240


class Reader:
    """A pipeline that reads a cache. All its processes know the epoch in which it began to."""

    def __init__(self) -> None:
        self._arena = Arena(2 * ALIGNMENT)

    def has_read_before(self, epoch: int) -> bool:
        words = self._arena.writable_words
        if not words[0] or epoch < words[1]:
            words[1], words[0] = epoch, 1
        return bool(epoch > words[1])


class PassCount:
    """Tells a reader's first pass over a cache from the later ones.

    With no ``reader``, as inside a ``flat_map``, the first is epoch 0.
    """

    def __init__(self, probing: bool) -> None:
        self.probing, self.repeated = probing, False
        self.reader: Reader | None = None

    def refuse_draws(self, epoch: int) -> bool:
        if self.probing or self.repeated:
            return not self.probing
        return self.reader.has_read_before(epoch) if self.reader else epoch > 0


def refusal(function: str | None) -> Exception:
    return final(
        ValueError(
            f"cache() comes after {function or 'a function'}, which draws random numbers or "
            "follows the epoch, so every epoch would get the first one's rows. Call cache() first, "
            "and do what varies after it."
        )
    )


def never_work_ahead() -> None:
    """Have this task done again if it is early. Only its own epoch tells whether it may draw."""
    change_detection.note_read("", (0, 0, 0))


def call_watched(function: Callable[..., T], *arguments: object) -> T:
    """Calls a function that is not seeded row by row, and notes whether it draws."""
    before = seeding.states() if draw_detection.is_watched() else None
    result = function(*arguments)
    if before is not None and before != seeding.states():
        draw_detection.note_draw(name_of(function))
    return result


class DrawingFunction:
    """The name of a function that has drawn, in whichever process."""

    def __init__(self) -> None:
        self._arena = Arena(ALIGNMENT + _NAME_BYTES)

    def note(self, name: str | None) -> None:
        if not self:
            self._arena.write(ALIGNMENT, (name or "").encode()[:_NAME_BYTES])
            self._arena.writable_words[0] = 1

    def __bool__(self) -> bool:
        return bool(self._arena.words[0])

    def __str__(self) -> str:
        return bytes(self._arena.bytes[ALIGNMENT:]).rstrip(b"\0").decode(errors="ignore")


class Watched(Stage):
    """Runs ``stage``, and notes any draw of its functions in ``drawing``."""

    runs_user_code = True

    def __init__(self, stage: Stage, drawing: DrawingFunction) -> None:
        self.stage, self.drawing, self.exact = stage, drawing, stage.exact

    def preload(self) -> None:
        self.stage.preload()

    def users_objects(self) -> list[object]:
        return self.stage.users_objects()

    def __call__(self, block: Block) -> Block:
        with draw_detection.watch_draws() as watch:
            block = self.stage(block)
        if watch.drew:
            self.drawing.note(watch.label)
        return block
