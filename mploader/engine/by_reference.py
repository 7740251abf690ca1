"""Keeps back the large columns of a stream's block that its stages would only carry along."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mploader.columns import columns
from mploader.columns.block import Block
from mploader.columns.columns import Column
from mploader.plan.base import Stage
from mploader.plan.stages import Map, Measure, Select

_LEAST_ROW_BYTES = 1 << 10


def carried(stages: Sequence[Stage], name: str) -> list[str] | None:
    """The names of a column after ``stages``, or None if one of them may look at it."""
    names = [name]
    for stage in stages:
        if isinstance(stage, Select):
            names = [new for new, old in stage.sources.items() if old in names]
            continue
        mapping = stage.map if isinstance(stage, Measure) else stage
        if type(mapping) is not Map or set(names) & set(mapping.inputs):
            return None
        if mapping is stage:
            names = [name for name in names if name in mapping.kept and name not in mapping.outputs]
    return names


class Withheld:
    """``sent`` is the block with row numbers in place of those columns."""

    def __init__(self, block: Block, stages: Sequence[Stage]) -> None:
        self._kept: dict[str, Column] = {}  # by their later names
        sent, self._count = dict(block.columns), len(block)
        for name, column in block.columns.items():
            later = carried(stages, name)
            if later is not None and len(later) < 2:
                sent[name] = column = columns.materialize(column)
                if columns.nbytes(column) >= _LEAST_ROW_BYTES * len(block):
                    sent[name] = np.arange(len(block))
                    self._kept |= dict.fromkeys(later, column)
        self.sent = Block(sent, block.tags)

    @property
    def nbytes(self) -> int:
        return sum(map(columns.nbytes, self._kept.values()))

    def restored(self, result: Block) -> Block:
        """What the stages made of some or all of ``sent``, with the real columns."""
        for name, column in self._kept.items():
            rows = np.asarray(result.columns[name])
            whole = len(rows) == self._count
            result.columns[name] = column if whole else columns.take(columns.movable(column), rows)
        return result
