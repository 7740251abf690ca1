"""The base of the text transforms, which work on all of a block's strings at once."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any

import numpy as np

from mploader.columns import columns
from mploader.columns.columns import Column, Ragged
from mploader.columns.strings import Strings, as_strings
from mploader.randomness.draws import Draws
from mploader.transforms.base import Transform, in_groups


class PackedTransform(Transform, abstract=True):
    """A transform whose columns are packed, with all their strings in one buffer."""

    @abstractmethod
    def packed(self, *values: Any) -> list[Column]:
        """Transform a block, and return the new columns.

        Args:
            values: What ``pack`` made of each input column.
        """

    def pack(self, column: Column) -> Any:
        """Convert a column for ``packed``. Returns None if its rows must be taken one at a time.

        Args:
            column: One of the input columns.
        """
        return as_strings(column)

    def apply(self, draws: Draws, values: list[Column]) -> list[Column]:
        def one(row: np.ndarray) -> list[Column]:
            return self.packed(*(self.pack(columns.take(value, row)) for value in values))

        packed = [self.pack(value) for value in values]
        if any(value is None for value in packed):
            return in_groups(list(np.arange(len(draws))[:, None]), one)
        return self.packed(*packed)

    def need_rank(self, value: Strings | Ragged, *ranks: int) -> None:
        """Raise a ``ValueError`` unless the rows have an allowed number of axes.

        Args:
            value: A packed column.
            ranks: The allowed numbers: 0 for one string, and 1 for a vector.
        """
        if value.shapes.shape[1] not in ranks:
            wanted = " or ".join(("one string", "a vector")[rank] for rank in ranks)
            raise ValueError(
                f"{self.label} takes {wanted} for each row, but this one has shape "
                f"{tuple(value.shapes[0].tolist())}. Map it before batch(), and after a tokenizer "
                "only if it takes a vector."
            )


def numbers_like(values: np.ndarray, model: Strings) -> Column:
    """Arrange ``values``, one for each string of ``model``, in rows of the same shapes."""
    return Ragged(values, model.shapes) if model.rank else values


def check_text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, but it is {value!r:.100}")
    return value
