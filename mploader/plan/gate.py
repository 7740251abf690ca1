"""``sync_wait``: rows are held back until the training loop lets them through."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from typing import Any

from mploader import config
from mploader.columns.block import Block
from mploader.plan.base import Rows, Run
from mploader.plan.cursor import Cursor
from mploader.plan.streams import UnaryStream


class Gate:
    """Counts the batches that may pass. The dataset owns it, and each of its plans uses it."""

    def __init__(self, name: str, batches: int, callback: Callable[[Any], object] | None) -> None:
        self.name, self._batches, self._callback = name, batches, callback
        self._changed = threading.Condition()
        self._allowed, self._disabled = batches, False

    def reset(self) -> None:
        with self._changed:
            self._allowed = self._batches

    def release(self, batches: int | None, data: object) -> None:
        with self._changed:
            if self._callback is not None:
                self._callback(data)
            self._allowed += self._batches if batches is None else batches
            self._changed.notify_all()

    def disable(self) -> None:
        with self._changed:
            self._disabled = True
            self._changed.notify_all()

    def admit(self) -> None:
        """Wait for leave to make one batch. With no other thread, none can come."""
        timeout = config.get_callback_timeout() if threading.active_count() > 1 else 0
        with self._changed:
            if not self._changed.wait_for(lambda: self._disabled or self._allowed > 0, timeout):
                raise RuntimeError(
                    f"sync_wait({self.name!r}) has let its {self._batches} batch(es) through. "
                    f"Call sync_update({self.name!r}) before asking for the next."
                )
            self._allowed -= 1


class Gated(UnaryStream):
    """What follows it runs in the coordinator, with no reading ahead, and so sees each update."""

    reads_user_state = True
    keeps_state = True

    def __init__(self, child: Rows, gate: Gate, batch_rows: int) -> None:
        super().__init__(child)
        self.gate, self.batch_rows = gate, batch_rows

    def blocks(self, run: Run, epoch: int) -> Iterator[Block]:
        self.gate.reset()
        cursor = Cursor(self.child.blocks(run, epoch))
        while (block := cursor.exactly(self.batch_rows)) is not None:
            self.gate.admit()
            yield block
