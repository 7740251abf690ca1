"""Datasets whose files may be compressed, so that rows are cheap only beside their neighbours."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mploader.pipeline.source import SourceDataset
from mploader.plan import build, streams
from mploader.plan.base import Context, Rows
from mploader.plan.source import Source
from mploader.samplers import Sampler
from mploader.sources.filesets import FileSampler

HELD_BYTES = 32 << 20  # up to here, each reader keeps all the data inflated, and any order is cheap
_MIXED_BYTES = 32 << 20
_MIXED_ROWS = range(64, 1 << 18)


@dataclass(frozen=True)
class Packing:
    """``runs`` has for each file the rows of each piece that can be inflated alone."""

    runs: Sequence[np.ndarray]
    row_bytes: int

    def stream(self, context: Context, rows: Rows, sampler: FileSampler) -> Rows:
        """``rows`` as a stream, so that no later shuffle can scatter the reads.

        Where ``sampler`` has shuffled only the runs, a buffer mixes their rows.
        """
        size = min(max(_MIXED_BYTES // max(self.row_bytes, 1), _MIXED_ROWS.start), _MIXED_ROWS.stop)
        stream = streams.as_stream(rows)
        return build.shuffle(context, stream, size) if sampler.runs is not None else stream


class PackedDataset(SourceDataset, abstract=True):
    def __init__(
        self, source: Source, packing: Packing | None, sampler: Sampler, workers: int | None
    ) -> None:
        super().__init__(source, num_parallel_workers=workers, sampler=sampler)
        self._packing = packing

    def _plan(self, context: Context) -> Rows:
        rows = super()._plan(context)
        if self._packing and isinstance(self._sampler, FileSampler):
            return self._packing.stream(context, rows, self._sampler)
        return rows
