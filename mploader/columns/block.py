"""A block is a run of rows that the engine handles together, and where each came from."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mploader.columns import columns
from mploader.columns.columns import Column, Selection
from mploader.columns.nested import packed_plain
from mploader.columns.strings import packed_text
from mploader.workers import spans

ROW_BITS = 48  # an origin is the source's number above this many bits of row number
ROW_MASK = (1 << ROW_BITS) - 1
_BLAME = "_mploader_blame"
_PACKED = (np.ndarray, columns.Ragged)


class Block:
    """Holds ``columns`` by name, and two int64 tags for each row that follow it through the plan.

    A row's *key* seeds its random draws. Its *origin* names it in errors.
    """

    __slots__ = ("columns", "tags")

    def __init__(self, columns: dict[str, Column], tags: np.ndarray) -> None:
        self.columns, self.tags = columns, tags

    @classmethod
    def tagged(cls, columns: dict[str, Column], keys: np.ndarray, origins: np.ndarray) -> Block:
        tags = np.empty((len(keys), 2), np.int64)
        tags[:, 0], tags[:, 1] = keys, origins
        return cls(columns, tags)

    def __reduce__(self) -> tuple[type[Block], tuple[dict[str, Column], np.ndarray]]:
        return Block, (self.columns, self.tags)

    def __len__(self) -> int:
        return len(self.tags)

    @property
    def keys(self) -> np.ndarray:
        return self.tags[:, 0]

    @property
    def origins(self) -> np.ndarray:
        return self.tags[:, 1]

    @property
    def nbytes(self) -> int:
        return self.tags.nbytes + sum(map(columns.nbytes, self.columns.values()))

    def take(self, selection: Selection) -> Block:
        taken = {name: columns.take(column, selection) for name, column in self.columns.items()}
        return Block(taken, self.tags_of(selection))

    def tags_of(self, selection: Selection) -> np.ndarray:
        if isinstance(selection, slice):
            return self.tags[selection]
        return self.tags.take(selection, 0)  # ten times quicker than indexing

    def packed(self) -> Block:
        """Returns the block computed and in few buffers, ready to be sent to another process."""
        with spans.span(spans.PACKING):
            packed = {
                name: c if type(c) in _PACKED else columns.packed(packed_plain(packed_text(c)))
                for name, c in self.columns.items()
            }
        return Block(packed, self.tags)

    def movable(self) -> Block:
        """Returns the block in a form whose rows can be reordered without copying large ones."""
        return Block({name: columns.movable(c) for name, c in self.columns.items()}, self.tags)

    def detached(self) -> Block:
        """Returns a block whose rows do not keep larger arrays in memory."""
        return Block({name: columns.detached(c) for name, c in self.columns.items()}, self.tags)

    @staticmethod
    def concat(blocks: Sequence[Block]) -> Block:
        if len(blocks) == 1:
            return blocks[0]
        joined = {
            name: columns.concat([block.columns[name] for block in blocks])
            for name in blocks[0].columns
        }
        return Block(joined, np.concatenate([block.tags for block in blocks]))


def blame(
    error: BaseException,
    step: str | None = None,
    origin: int | None = None,
    within: str | None = None,
) -> None:
    """Record where an exception came from, unless that is known. The engine words the note."""
    given = {"step": step, "origin": None if origin is None else int(origin), "within": within}
    vars(error)[_BLAME] = {k: v for k, v in given.items() if v is not None} | blamed(error)


def blamed(error: BaseException) -> dict[str, Any]:
    return vars(error).get(_BLAME, {})


def pop_blame(error: BaseException) -> dict[str, Any]:
    return vars(error).pop(_BLAME, {})
