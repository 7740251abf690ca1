"""Datasets whose files may be compressed, so that rows are cheap only beside their neighbours."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mploader.columns.block import Block
from mploader.pipeline.source import SourceDataset
from mploader.plan import streams
from mploader.plan.base import Context, Node, Rows, Run
from mploader.plan.cursor import Cursor
from mploader.plan.shuffling import ShuffleBuffer
from mploader.plan.source import Source
from mploader.samplers import Sampler
from mploader.sources.filesets import FileSampler

HELD_BYTES = 32 << 20  # up to here, each reader keeps all the data inflated, and any order is cheap
_MIXED_BYTES = 32 << 20
_MIXED_ROWS = range(64, 1 << 18)
_SALT = 0x77696E


@dataclass(frozen=True)
class Packing:
    """How files are compressed. ``runs`` counts the rows of each piece that inflates alone."""

    runs: Sequence[np.ndarray]
    row_bytes: int

    def stream(self, context: Context, rows: Rows, sampler: FileSampler) -> Rows:
        """Turn ``rows`` into a stream, so that no later shuffle can scatter the reads.

        Where ``sampler`` has shuffled only the runs, their rows are then mixed.
        """
        size = min(max(_MIXED_BYTES // max(self.row_bytes, 1), _MIXED_ROWS.start), _MIXED_ROWS.stop)
        if sampler.runs is None:
            return streams.as_stream(rows)
        return _Windows(rows, size, context.order.salted(_SALT))


class _Windows(ShuffleBuffer):
    """Shuffles each ``size`` rows among themselves, which moves a row twice where a buffer would
    move it ten times. One window is handed out at the pace at which the next arrives."""

    keeps_state = False

    def blocks(self, run: Run, epoch: int) -> Iterator[Block]:
        cursor = Cursor(self.child.blocks(run, epoch))
        rng = np.random.default_rng(self.seed.at(epoch))
        window, order = None, np.zeros(0, np.int64)
        while cursor.available() or len(order):
            arrived, count = [], 0
            while (count < self.size and cursor.available()) or len(order):
                step = self.size // 8
                if count < self.size and cursor.available():
                    arrived.append(cursor.up_to(self.size - count).movable().detached())
                    count += (step := len(arrived[-1]))
                if window is not None and len(order):
                    yield window.take(order[:step])
                    order = order[step:]
            window = None  # before its successor takes memory
            window, order = Block.concat(arrived) if arrived else None, rng.permutation(count)


class PackedDataset(SourceDataset, abstract=True):
    def __init__(
        self, source: Source, packing: Packing | None, sampler: Sampler, workers: int | None
    ) -> None:
        super().__init__(source, num_parallel_workers=workers, sampler=sampler)
        self._packing = packing

    def _reads_in_runs(self) -> bool:
        is_packed = bool(self._packing) and isinstance(self._sampler, FileSampler)
        return is_packed or super()._reads_in_runs()

    def _plan(self, context: Context) -> Rows:
        # In order, a zip or a split needs the positions.
        rows = super()._plan(context)
        return rows if context.in_order else self._streamed(context, rows)

    def _ordered(self, context: Context, rows: Node) -> Rows:
        return self._streamed(context, super()._ordered(context, rows))

    def _streamed(self, context: Context, rows: Rows) -> Rows:
        if self._packing and isinstance(self._sampler, FileSampler):
            return self._packing.stream(context, rows, self._sampler)
        return rows
