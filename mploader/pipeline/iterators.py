"""Hands out a pipeline's blocks one row at a time."""

from __future__ import annotations

import copy
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, Self

import numpy as np

from mploader import extras
from mploader.blocks import columns
from mploader.blocks.block import Block


class _Iterator:
    """A ``for`` loop over it is one epoch. After ``break``, the next loop goes on from there."""

    def __init__(
        self,
        next_epoch: Callable[[], Generator[tuple[Block, bool], None, None]],
        release: Callable[[], None],
        names: Sequence[str],
        num_epochs: int | None,
        output_numpy: bool,
    ) -> None:
        """With ``num_epochs`` None it is an ordinary iterator, which gives one epoch."""
        self._next_epoch, self._release, self._names = next_epoch, release, names
        self._epochs, self._epochs_left = num_epochs, num_epochs or 1
        self._to_tensor = None if output_numpy else _tensor_maker()
        self._blocks: Generator[tuple[Block, bool], None, None] | None = None
        self._rows: Iterator[Any] = iter(())
        self._stopped = False

    def _assemble(self, rows: Iterator[tuple[Any, ...]]) -> Iterator[Any]:
        raise NotImplementedError

    def get_col_names(self) -> list[str]:
        return list(self._names)

    def __iter__(self) -> Self:
        if self._epochs is not None and self._blocks is None and not self._epochs_left:
            reason = "was stopped" if self._stopped else f"has given its {self._epochs} epoch(s)"
            raise RuntimeError(f"this iterator {reason}. Create another, or raise num_epochs.")
        return self

    def __next__(self) -> Any:
        row = next(self._rows, None)
        while row is None:
            self._rows = iter(())  # frees the last block before the next is asked for
            if self._blocks is None:
                if not self._epochs_left:
                    raise StopIteration
                self._blocks, self._epochs_left = self._next_epoch(), self._epochs_left - 1
            try:
                self._rows = self._rows_of(*next(self._blocks))
            except BaseException:
                blocks, self._blocks = self._blocks, None
                blocks.close()
                raise
            row = next(self._rows)
        return row

    def _rows_of(self, block: Block, crowded: bool) -> Iterator[Any]:
        values = [columns.each_row(block.columns[name]) for name in self._names]
        if crowded and len(block) > 1:  # rows are being kept, and each would keep its whole block
            values = [map(copy.deepcopy, column) for column in values]
        if self._to_tensor:
            values = [map(self._to_tensor, column) for column in values]
        return self._assemble(zip(*values, strict=False))

    def stop(self) -> None:
        """End the iteration, and stop the dataset's workers. Batches already given stay valid."""
        blocks, self._blocks, self._rows = self._blocks, None, iter(())
        self._epochs_left, self._stopped = 0, True
        if blocks is not None:
            blocks.close()
        self._release()

    release = stop

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


class TupleIterator(_Iterator):
    """Gives each row as a list of its columns."""

    def _assemble(self, rows: Iterator[tuple[Any, ...]]) -> Iterator[Any]:
        return map(list, rows)


class DictIterator(_Iterator):
    """Gives each row as a dict of its columns."""

    def _assemble(self, rows: Iterator[tuple[Any, ...]]) -> Iterator[Any]:
        names = self._names
        return (dict(zip(names, row, strict=False)) for row in rows)


def _tensor_maker() -> Callable[[Any], Any]:
    from_numpy = extras.require("torch", "torch").from_numpy

    def to_tensor(value: Any) -> Any:
        if type(value) is dict:
            return {key: to_tensor(item) for key, item in value.items()}
        dtype = value.dtype
        if dtype.kind not in "biufc":
            return value
        if dtype.kind == "u" and dtype.itemsize in (2, 4):  # torch cannot compute with these
            return from_numpy(value.astype(np.int64))
        return from_numpy(value if dtype.isnative else value.astype(dtype.newbyteorder()))

    return to_tensor
