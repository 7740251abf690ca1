"""Reads a stream in pieces of the reader's choosing."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Generic, Protocol, Self, TypeVar

from mploader.columns.block import Block


class Sliceable(Protocol):
    """A run of rows that can be cut and joined: a block, or a loader's collated batch."""

    def __len__(self) -> int: ...

    def take(self, selection: slice) -> Self: ...


B = TypeVar("B", bound=Sliceable)


class Rebatcher(Generic[B]):
    """Cuts runs of rows, and ``join``s them into others. It keeps apart two that do not ``fit``."""

    def __init__(
        self,
        blocks: Iterator[B],
        join: Callable[[Sequence[B]], B],
        fit: Callable[[B, B], bool] | None = None,
    ) -> None:
        self._blocks, self._join, self._fit = blocks, join, fit
        self._block: B | None = None
        self._start = 0
        self._parts: list[B] = []  # of a run that ``exactly`` has begun

    def available(self) -> int:
        """Returns how many rows can be had without copying, which is 0 only at the end."""
        if self._block is None:
            self._block, self._start = next(self._blocks, None), 0
        return 0 if self._block is None else len(self._block) - self._start

    def up_to(self, count: int) -> B:
        """Returns from 1 to ``count`` rows. ``available`` must have said that there are some."""
        block, start = self._block, self._start
        assert block is not None
        self._start = min(start + count, len(block))
        if self._start == len(block):
            self._block = None
            if not start:
                return block
        return block.take(slice(start, self._start))

    def exactly(self, count: int) -> B | None:
        """Returns ``count`` rows, or what is left, or None at the end."""
        parts = self._parts = []
        while count and self.available():
            if self._fit and parts and self._block and not self._fit(parts[0], self._block):
                break
            parts.append(self.up_to(count))
            count -= len(parts[-1])
        self._parts = []
        return self._join(parts) if parts else None

    def unread(self) -> B | None:
        """Returns the rows that it has received and not given, also after its input has raised."""
        if self._block is None:
            return self._join(self._parts) if self._parts else None
        return self._block.take(slice(self._start, len(self._block)))


class Cursor(Rebatcher[Block]):
    """Reads a stream's blocks."""

    def __init__(self, blocks: Iterator[Block]) -> None:
        super().__init__(blocks, Block.concat)
