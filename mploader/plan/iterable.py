"""The stream of a Python iterable, which the coordinator reads once."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from mploader.columns.block import Block, blame
from mploader.columns.builder import RowWriter
from mploader.plan.base import Context, Run, Stream
from mploader.plan.streams import Local
from mploader.randomness.draws import mix
from mploader.randomness.tracking import StreamRandomness
from mploader.workers import spans
from mploader.workers.transport import slots

SEVERAL = (tuple, list)  # the types of a source's row that hold a value for each column
_BLOCK_S = 0.005
_BLOCK_BYTES = 8 << 20


class Iterated(Stream):
    """The rows of ``start()``, each with a value for every name. ``owner`` is the user's object."""

    runs_user_code = True
    apart: slots.Pool | None = None  # gives each heavy row memory of its own

    def __init__(
        self,
        context: Context,
        label: str,
        start: Callable[[], Iterator[object]],
        names: Sequence[str],
        length: int | None,
        owner: object = None,
    ) -> None:
        self.owner = owner
        self.label, self.start, self.names, self.stated_length = label, start, names, length
        self.seed, self.batch_rows = context.order, context.batch_rows
        self.first_origin = context.origins.register(lambda row: f"row {row} of {label}")

    def predicted_length(self) -> int | None:
        return self.stated_length

    def blocks(self, run: Run, epoch: int) -> Iterator[Block]:
        randomness = StreamRandomness(self.owner, self.seed.at(epoch), epoch, self.label)
        rows, seen, batches = None, 0, 1
        while True:
            # Whole batches, so that regrouping them copies nothing.
            wanted, failure = batches * self.batch_rows, None
            writer = RowWriter(wanted, len(self.names), SEVERAL, self.apart)
            add, began = writer.add, time.perf_counter()
            try:
                with spans.span(spans.reading(self.label)), randomness.entered():
                    rows = self.start() if rows is None else rows
                    for row in itertools.islice(rows, wanted):
                        add(row)
            except Exception as error:
                blame(error, origin=self.first_origin + seen + writer.count)
                failure = error
            if writer.count:
                numbers = np.arange(seen, seen + writer.count)
                columns = dict(zip(self.names, writer.finish(), strict=True))
                block = Block.tagged(columns, numbers + mix(epoch), numbers + self.first_origin)
                room = min(_BLOCK_S / (time.perf_counter() - began), _BLOCK_BYTES / block.nbytes, 4)
                seen, batches = seen + writer.count, max(int(batches * room), 1)
                yield block
            if failure:
                raise failure
            if writer.count < wanted:
                return


def expect_rows_to_wait(stream: Stream) -> None:
    """Rows that wait are copied out of their blocks, unless they were never in one."""
    while isinstance(stream, Local) and stream.stage.trivial:
        stream = stream.child
    if isinstance(stream, Iterated):
        stream.apart = slots.Pool()
