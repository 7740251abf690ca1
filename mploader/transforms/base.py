"""What a transform is: a function from columns to columns, a whole block at a time."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from mploader.blocks import columns, overheads
from mploader.blocks.block import blame, blamed
from mploader.blocks.columns import Column, Virtual
from mploader.blocks.draws import Draws
from mploader.blocks.values import as_array
from mploader.declared import Declared
from mploader.transforms.forms import Forms, after_function


class Transform(Declared, ABC, abstract=True):
    """A row's result must depend on that row and its draws alone, not on the rest of the block."""

    random = False
    runs_user_code = False
    keeps_form = False  # its results are what its inputs were, with the same axes
    inputs: ClassVar[int | None] = 1  # columns taken, or None for any number
    outputs: ClassVar[int | None] = 1

    @abstractmethod
    def apply(self, draws: Draws, values: list[Column]) -> list[Column]:
        """Transform a block of at least one row."""

    def preload(self) -> None:
        """Load what is slow to load, so that forked workers inherit it."""

    def followed_by(self, steps: list[Transform]) -> list[Transform]:
        """The later ``steps`` of the same list, if this one changes how they must act."""
        return steps

    def given(self, forms: Forms) -> tuple[Transform, Forms]:
        """This transform for columns of these forms, and the forms of its results."""
        return self, forms if self.keeps_form else after_function(forms)

    def act(self, draws: Draws, values: list[Column]) -> list[Column]:
        """``apply``, to columns of the forms that it has been ``given``."""
        return self.apply(draws, values)

    def parts(self) -> Iterator[Transform]:
        """This transform and all those inside it."""
        yield self

    @property
    def label(self) -> str:
        """Its name in errors and profiles."""
        return type(self).__name__

    def columns_after(self, count: int | None) -> int | None:
        """How many columns come of ``count``, as far as can be known without running."""
        if None not in (count, self.inputs) and count != self.inputs:
            raise ValueError(f"{self.label} takes {self.inputs} column(s), but is given {count}")
        return self.outputs

    def run(self, draws: Draws, values: list[Column]) -> list[Column]:
        """``act``, with errors naming this transform."""
        unused = draws.take(slice(None))
        try:
            self.columns_after(len(values))
            return self.act(draws, values)
        except Exception as error:
            if "origin" not in blamed(error) and not self.runs_user_code:
                blame(error, origin=self._first_failing(unused, values))
            blame(error, self.label)
            raise

    def _first_failing(self, draws: Draws, values: list[Column]) -> int | None:
        for index in range(len(draws)):
            row = slice(index, index + 1)
            try:
                self.act(draws.take(row), [columns.take(value, row) for value in values])
            except Exception:
                return int(draws.origins[index])
        return None

    def __call__(self, *values: Any) -> Any:
        """Transform one row. Returns a value, or a tuple if there are several."""
        self.columns_after(len(values))
        results = self.act(Draws.fresh(), [self.column_of(value) for value in values])
        row = tuple(columns.rows(result)[0] for result in results)
        return row[0] if len(row) == 1 else row

    def column_of(self, value: Any) -> Column:
        """A caller's value as a column of one row."""
        return [value] if isinstance(value, dict) else as_array(value).copy()[None]


class UniformTransform(Transform, abstract=True):
    """Written for rows of one shape and dtype. Other blocks are sorted into such groups."""

    @abstractmethod
    def uniform(self, draws: Draws, *values: Any) -> Column | tuple[Column, ...]:
        """Each of ``values`` is an array (rows, ...), or a ``Virtual`` with a ``row_shape``."""

    def apply(self, draws: Draws, values: list[Column]) -> list[Column]:
        if all(columns.row_shape(value) is not None for value in values):
            return _listed(self.uniform(draws, *values))
        tables = [[as_array(row) for row in columns.rows(value)] for value in values]
        groups: defaultdict[Any, list[int]] = defaultdict(list)
        for index, row in enumerate(zip(*tables, strict=True)):
            groups[*[(array.shape, array.dtype) for array in row]].append(index)

        def transform(chosen: np.ndarray) -> list[Column]:
            stacked = [_stacked([table[index] for index in chosen.tolist()]) for table in tables]
            return _listed(self.uniform(draws.take(chosen), *stacked))

        return in_groups([np.array(group) for group in groups.values()], transform)


class ArrayTransform(UniformTransform, abstract=True):
    """Written in NumPy, for arrays whose first axis is the row."""

    @abstractmethod
    def arrays(self, draws: Draws, *values: Any) -> Column | tuple[Column, ...]:
        """The arrays belong to the block, so they may be changed or returned."""

    def uniform(self, draws: Draws, *values: Any) -> Column | tuple[Column, ...]:
        return self.arrays(draws, *map(columns.settle, values))


def _stacked(arrays: list[np.ndarray]) -> np.ndarray:
    return arrays[0][None] if len(arrays) == 1 else np.array(arrays, arrays[0].dtype)


def _listed(result: Column | tuple[Column, ...]) -> list[Column]:
    return list(result) if isinstance(result, tuple) else [result]


def in_groups(
    groups: Sequence[np.ndarray], transform: Callable[[np.ndarray], list[Column]]
) -> list[Column]:
    """Transform each group of row numbers, and put the results back in the rows' order."""
    overheads.note(overheads.GROUP_S * len(groups))
    results = [transform(group) for group in groups if len(group)]
    if len(results) == 1:
        return results[0]
    if len(counts := {len(result) for result in results}) > 1:
        raise ValueError(f"every row must give as many columns, but they give {sorted(counts)}")
    order = np.argsort(np.concatenate(groups))
    return [columns.take(_joined(parts), order) for parts in zip(*results, strict=True)]


def _joined(parts: Sequence[Column]) -> Column:
    """Large rows go in a list, where putting them in order copies nothing."""
    if not any(map(columns.is_heavy, parts)):
        return columns.concat(parts)
    first = parts[0]
    alike = isinstance(first, Virtual) and all(type(part) is type(first) for part in parts)
    joined = first.join(parts) if alike else None  # type: ignore[union-attr]
    return joined or [row for part in parts for row in columns.rows(columns.settle(part))]
