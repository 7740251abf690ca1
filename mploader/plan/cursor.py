"""Reads a stream in pieces of the reader's choosing."""

from __future__ import annotations

from collections.abc import Iterator

from mploader.columns.block import Block


class Cursor:
    def __init__(self, blocks: Iterator[Block]) -> None:
        self._blocks = blocks
        self._block: Block | None = None
        self._start = 0

    def available(self) -> int:
        """The rows that can be had without copying, which is 0 only at the end."""
        if self._block is None:
            self._block, self._start = next(self._blocks, None), 0
        return 0 if self._block is None else len(self._block) - self._start

    def up_to(self, count: int) -> Block:
        """From 1 to ``count`` rows. ``available`` must have said that there are some."""
        block, start = self._block, self._start
        assert block is not None
        self._start = min(start + count, len(block))
        if self._start == len(block):
            self._block = None
            if not start:
                return block
        return block.take(slice(start, self._start))

    def exactly(self, count: int) -> Block | None:
        """``count`` rows, or what is left, or None at the end."""
        parts = []
        while count and self.available():
            parts.append(self.up_to(count))
            count -= len(parts[-1])
        return Block.concat(parts) if parts else None
