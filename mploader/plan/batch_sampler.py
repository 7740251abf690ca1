"""Batches whose row numbers a ``batch_sampler`` lists."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sized

import numpy as np

from mploader.columns import columns
from mploader.columns.block import Block
from mploader.plan import sampler_epochs
from mploader.plan.base import Context, Node, Run, Stage, Stream
from mploader.plan.grouping import grouped
from mploader.plan.replay import copy_for_probing
from mploader.plan.stages import Fetch
from mploader.randomness.draws import mix, scramble
from mploader.randomness.tracking import StreamRandomness

_MOST_AT_ONCE = 64  # batches
_ROWS = "rows"


class Lists(Stream):
    """A row for each list of row numbers, read as it is needed, since they may never end.

    ``check`` makes an array of a list, or says what is wrong with it.
    """

    runs_user_code = True

    def __init__(
        self, context: Context, lists: Iterable[object], check: Callable[[object], np.ndarray]
    ) -> None:
        self.lists = copy_for_probing(lists, 3) if context.probing else lists
        self.check, self.seed = check, context.order
        self.sets_epochs = not (context.probing or context.first_rules)
        self.first_origin = context.origins.register(lambda n: f"batch {n} of batch_sampler")

    def predicted_length(self) -> int | None:
        return len(self.lists) if isinstance(self.lists, Sized) else None

    def blocks(self, run: Run, epoch: int) -> Iterator[Block]:
        randomness = StreamRandomness(self.lists, self.seed.at(epoch), epoch, "batch_sampler")
        lists, seen = None, 0
        if self.sets_epochs:
            sampler_epochs.advance(self.lists, epoch)
        while True:
            with randomness.entered():
                lists = lists or map(self.check, self.lists)
                piece = list(itertools.islice(lists, min(seen + 1, _MOST_AT_ONCE)))
            if not piece:
                return
            numbers, seen = np.arange(seen, seen + len(piece)), seen + len(piece)
            yield Block.tagged({_ROWS: piece}, numbers + mix(epoch), numbers + self.first_origin)


class FetchLists(Fetch):
    """Groups the listed rows of ``node``, after ``then``."""

    def __init__(self, node: Node, then: Stage) -> None:
        super().__init__(node)
        self.then, self.runs_user_code = then, then.runs_user_code

    def preload(self) -> None:
        self.then.preload()

    def __call__(self, block: Block) -> Block:
        lists = columns.rows(block.columns[_ROWS])
        sizes, positions = np.array([len(each) for each in lists]), np.concatenate(lists)
        rows = self.node.get(positions, 0)
        # Keyed by row and place: the sampler may be sharding, and may list a row twice.
        places = columns.spans(scramble(block.keys, 0).view(np.int64), sizes)
        rows.tags[:, 0] = scramble(positions, 1).view(np.int64) + places
        return grouped(self.then(rows), sizes)
