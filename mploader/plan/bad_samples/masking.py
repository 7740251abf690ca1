"""What a pipeline's worker does about bad samples: it gives rows and gaps.

A task runs as it would in the default mode, with its lazy columns fused. Only if it raises is it
done again in pieces, and each single position with a ``FaultCollector``, so that a batch can
replace its own bad rows.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mploader.columns import columns
from mploader.columns.block import Block, blamed
from mploader.columns.columns import Column
from mploader.plan.bad_samples.bisect import (
    Gap,
    bisect_failure,
    read_in_pieces,
    without_bad_samples,
)
from mploader.plan.bad_samples.policy import (
    BadSamplePolicy,
    Fault,
    collecting_faults,
    is_samples_fault,
    this_thread,
)
from mploader.plan.base import STAND_IN, Node, Rows, Stage
from mploader.plan.grouping import Groups
from mploader.plan.nodes import through
from mploader.plan.streams import Parallel
from mploader.vision.decoding import PillowImages

_DISTANCES = (1, 2, 3, 4, 8, 16, 64, 256)  # in samples, at which a stand-in is looked for
_LEAST_DISTANCE = 2  # in batches, however large


Part = Block | Gap[Block]


class MaskedBlock(Block):
    """Travels in place of a block, with its rows and gaps in ``parts``. It is never empty."""

    __slots__ = ("parts",)

    def __init__(self, parts: list[Part]) -> None:
        super().__init__({}, np.zeros((1, 2), np.int64))
        self.parts = parts

    def __reduce__(self) -> tuple[type[MaskedBlock], tuple[list[Part]]]:  # type: ignore[override]
        return MaskedBlock, (self.parts,)

    @property
    def nbytes(self) -> int:
        blocks = (part.made if isinstance(part, Gap) else part for part in self.parts)
        return sum(block.nbytes for block in blocks if block is not None)


class _NoSubstitute(Exception):
    """A batch's faults are noted, and it has nothing to put in their place."""


@dataclass(frozen=True)
class Recovery:
    """Says how failed work is done again.

    Its rows may be ``batches``, and ``markers`` are the columns that are true for made-up rows.
    """

    policy: BadSamplePolicy
    batches: bool = False
    markers: Sequence[str] = ()

    def faults_of(self, error: Exception) -> list[Fault]:
        """Describes a failure.

        A batch is bad if a map over it fails, but not if it will not stack.
        """
        if isinstance(error, _NoSubstitute):
            return []
        blame = blamed(error)
        if self.batches and "within" not in blame:
            raise error
        origin = blame.get("origin")
        if origin is not None and origin >= STAND_IN:
            return []
        fault = Fault(error, origin)
        fault.of_batch = self.batches
        return [fault]

    def recover(self, compute: Callable[[int, int], Block], count: int) -> MaskedBlock:
        """Returns the good rows and the gaps of ``count`` positions. ``compute`` gives any run."""

        def attempt(start: int, stop: int) -> Part:
            return compute(start, stop) if stop - start > 1 else self._one(compute, start)

        parts, run = [], 0
        for _, part in bisect_failure(attempt, 0, count):
            if isinstance(part, Exception):
                raise part
            if isinstance(part, Gap) or len(part):
                parts.append(part)
                if isinstance(part, Gap) and part.unbroken:
                    run += self.policy.run_length(part.faults)
                else:
                    run = 0
            if run >= self.policy.in_a_row:  # the coordinator will go no further
                break
        return MaskedBlock(parts)

    def _one(self, compute: Callable[[int, int], Block], index: int) -> Part:
        origin = None
        with collecting_faults() as found:
            try:
                row = compute(index, index + 1)
            except Exception as error:
                if not is_samples_fault(error):
                    raise
                row, found.faults = None, found.faults + self.faults_of(error)
                origin = blamed(error).get("origin")
        if row is not None and not found.faults:
            return row
        unbroken = not found.any_good or any(fault.of_batch for fault in found.faults)
        return Gap(found.faults, row, unbroken, origin)


class ForwardFill:
    """Gives a copy of the good row before each gap, or for gaps at the start, of the one after."""

    def __init__(self, markers: Sequence[str], marks: bool) -> None:
        self._markers, self._marks = markers, marks
        self._last: Block | None = None
        self._pending: list[int | None] = []

    @property
    def pending(self) -> int:
        return len(self._pending)

    def gap(self, origin: int | None = None) -> list[Block]:
        """Returns the copies that fill a gap.

        A marked one takes ``origin``, which a split goes by.
        """
        self._pending.append(origin)
        return [] if self._last is None else self.fill_with(self._last)

    def before(self, rows: Block) -> list[Block]:
        """Returns the copies that go before these good ``rows``, and keeps a copy of the last."""
        self._last = copy.deepcopy(rows.take(slice(len(rows) - 1, len(rows))))
        return self.fill_with(rows.take(slice(0, 1))) if self.pending else []

    def fill_with(self, row: Block) -> list[Block]:
        origins, self._pending = self._pending, []
        return [_stand_in(row, self._markers, self._marks, origin) for origin in origins]


def _stand_in(row: Block, markers: Sequence[str], marks: bool, origin: int | None = None) -> Block:
    """Copies ``row`` with its ``markers`` set. With ``marks``, its origin is marked too."""
    row = copy.deepcopy(row)
    if marks:
        row.tags[:, 1] = (row.origins if origin is None else origin) | STAND_IN
    for name in row.columns.keys() & markers:
        row.columns[name] = np.ones_like(columns.rows(row.columns[name])[0])[None]
    return row


def materialized(block: Block) -> Block:
    """Returns the block with all its work done, so that whatever can fail has failed."""

    def materialize(column: Column) -> Column:
        done = columns.materialize(column)
        return PillowImages(done) if isinstance(column, PillowImages) else done

    return Block({name: materialize(column) for name, column in block.columns.items()}, block.tags)


class Substitute(Node):
    """The child's rows. While faults are collected, a good row of the request replaces a bad one.

    If none is good, it looks ``reach`` positions further. Without ``fills`` it only finds the
    faults, and with ``marks`` it leaves the stand-ins for ``Trim``.
    """

    def __init__(
        self, child: Node, recovery: Recovery, reach: int, fills: bool = True, marks: bool = False
    ) -> None:
        self.child, self.children, self.length = child, (child,), child.length
        self.recovery, self.reach, self.fills, self.marks = recovery, reach, fills, marks

    def get(self, positions: np.ndarray, epoch: int) -> Block:
        if (found := this_thread.collector) is None:
            return self.child.get(positions, epoch)

        reader, keys = _PositionReader(self, epoch), positions.tolist()
        policy = replace(self.recovery.policy, replaces=True)  # a node gives every row asked for
        pieces, spares = read_in_pieces(reader, keys), self._nearby(keys[0], keys[-1])
        gap = without_bad_samples(reader, keys, pieces, policy, spares)
        found.faults += gap.faults
        found.any_good |= not (gap.unbroken or self.recovery.batches)
        if gap.made is None or len(gap.made) < len(keys):
            raise _NoSubstitute
        return gap.made

    def _nearby(self, first: int, last: int) -> list[int]:
        distances = (each for each in _DISTANCES if each <= self.reach)
        around = (position for each in distances for position in (first - each, last + each))
        return [position for position in around if 0 <= position < self.length]


class _PositionReader:
    """The pipeline's ``KeyReader``. Its keys are positions, and its stand-ins are copies."""

    spreads = False
    join = staticmethod(Block.concat)

    def __init__(self, node: Substitute, epoch: int) -> None:
        self._node, self._epoch = node, epoch
        self._read: list[tuple[Sequence[int], Block]] = []

    def read(self, keys: Sequence[int]) -> Block:
        block = through((), self._node.child.get(np.array(keys), self._epoch), materialized)
        self._read.append((keys, block))
        return block

    def stand_in(self, key: int) -> Block:
        if not self._node.fills:
            raise _NoSubstitute
        for keys, block in self._read:
            if key in keys:
                row = block.take(slice(start := keys.index(key), start + 1))
                break
        else:
            with collecting_faults():  # its faults are reported in its own turn
                row = self.read([key])
        return _stand_in(row, self._node.recovery.markers, self._node.marks)

    def faults_of(self, error: Exception, key: int) -> list[Fault]:
        return self._node.recovery.faults_of(error)


def reach_for(batch_size: int) -> int:
    """Returns how far a ``Substitute`` looks among positions that each hold this many samples."""
    return max(_DISTANCES[-1] // batch_size, _LEAST_DISTANCE)


class Trim(Stage):
    """Takes the marked stand-ins out of a batch, which is then short."""

    trivial = True

    def __call__(self, block: Block) -> Block:
        if this_thread.collector is None:  # otherwise the block is one batch
            return block
        trimmed = dict(block.columns)
        for name, groups in block.columns.items():
            if isinstance(groups, Groups):
                kept = np.flatnonzero(groups.origins < STAND_IN)
                members, sizes = columns.take(groups.members, kept), np.array([len(kept)])
                trimmed[name] = Groups(members, sizes, groups.origins[kept], groups.widths)
        return Block.tagged(trimmed, block.keys, block.origins % STAND_IN)


class MaskingParallel(Parallel):
    """A ``Parallel`` that gives a ``MaskedBlock`` for each block that would have raised."""

    def __init__(self, feed: Rows, stages: Sequence[Stage], recovery: Recovery) -> None:
        super().__init__(feed, stages)
        self.recovery = recovery


class MaskingStage(Stage):
    """A stage in the coordinator that gives a ``MaskedBlock`` where it would have raised."""

    def __init__(self, stage: Stage, recovery: Recovery) -> None:
        self.stage, self.recovery = stage, recovery
        self.exact, self.runs_user_code = stage.exact, stage.runs_user_code

    def users_objects(self) -> list[object]:
        return self.stage.users_objects()

    def __call__(self, block: Block) -> Block:
        def compute(start: int, stop: int) -> Block:
            rows = block.take(slice(start, stop))
            rows = rows if self.stage.trivial else copy.deepcopy(rows)  # it may be changed in place
            return through([self.stage], rows, materialized)

        return or_recovered(compute, len(block), self.recovery)


def or_recovered(compute: Callable[[int, int], Block], count: int, recovery: Recovery) -> Block:
    """Returns ``compute(0, count)``, or if a sample makes that fail, its good rows and its gaps."""
    try:
        return compute(0, count)
    except Exception as error:
        if not is_samples_fault(error):
            raise
    return recovery.recover(compute, count)
