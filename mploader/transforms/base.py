"""What a transform is: a function from columns to columns, a whole block at a time."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, cast

import numpy as np

from mploader.columns import columns, overheads
from mploader.columns.block import blame, blamed
from mploader.columns.columns import Column, LazyColumn
from mploader.columns.values import as_array
from mploader.declared import Declared
from mploader.randomness.draws import Draws
from mploader.transforms.forms import Form, Forms, after_function
from mploader.workers import spans

if TYPE_CHECKING:
    import torch

Uniform = np.ndarray | LazyColumn  # a column whose rows have one shape and dtype


class Placement(enum.IntEnum):
    """When a transform at the end of a pipeline runs on the device."""

    WORKER = 0  # never
    EITHER = 1  # if its input is there
    CLOSING = 2  # then, or if its map has offload=True
    WIDENING = 3  # by default too, since it makes floats of bytes


class Transform(Declared, ABC, abstract=True):
    """The base of all transforms: a function from columns to columns, a block of rows at a time.

    A row's result must depend on that row and its random draws alone, and not on the rest of the
    block.
    """

    random = False
    runs_user_code = False
    placement = Placement.WORKER
    has_device_code = False  # otherwise, on a device it may only add steps to a lazy column
    keeps_form = False  # its results are what its inputs were, with the same axes
    inputs: ClassVar[int | None] = 1  # columns taken, or None for any number
    outputs: ClassVar[int | None] = 1

    @abstractmethod
    def apply(self, draws: Draws, values: list[Column]) -> list[Column]:
        """Transform a block of at least one row, and return the new columns. Subclasses write this.

        Args:
            draws: The source of each row's random numbers.
            values: The input columns.
        """

    def apply_on_device(self, draws: Draws, values: list[torch.Tensor]) -> list[torch.Tensor]:
        """Do as ``apply`` does, with torch's operations. It is called if it ``has_device_code``.

        Args:
            draws: The source of each row's random numbers.
            values: A tensor (rows, ...) for each input column. It may be changed.
        """
        raise NotImplementedError

    def preload(self) -> None:
        """Load what is slow to load, so that forked workers inherit it."""

    def followed_by(self, steps: list[Transform]) -> list[Transform]:
        """Return the steps after this one, changed if this one affects how they must act.

        Args:
            steps: The later transforms of the same list.
        """
        return steps

    def among(
        self, steps: list[Transform], forms: Mapping[str, Form]
    ) -> tuple[list[Transform], list[str]] | None:
        """If this transform names its own columns, return a map's steps for those, and the names.

        Args:
            steps: The steps of the map that this transform is in.
            forms: What is known of each column of the dataset.
        """
        return None

    def given(self, forms: Forms) -> tuple[Transform, Forms]:
        """Return this transform fitted to its input columns, and the forms of its results.

        Args:
            forms: What is known of each input column, such as where its channels are.
        """
        return self, forms if self.keeps_form else after_function(forms)

    def act(self, draws: Draws, values: list[Column]) -> list[Column]:
        """Call ``apply``, first arranging the columns as it expects them.

        Args:
            draws: The source of each row's random numbers.
            values: The input columns, which have the forms that were passed to ``given``.
        """
        return self.apply(draws, values)

    def parts(self) -> Iterator[Transform]:
        """Yield this transform and all those inside it."""
        yield self

    @property
    def label(self) -> str:
        """The name of this transform in errors and profiles."""
        return type(self).__name__

    def columns_after(self, count: int | None) -> int | None:
        """Return the number of output columns, or None if it cannot be known without running.

        Args:
            count: The number of input columns, or None if that is unknown.

        Raises:
            ValueError: If this transform does not take that many columns.
        """
        if None not in (count, self.inputs) and count != self.inputs:
            raise ValueError(f"{self.label} takes {self.inputs} column(s), but is given {count}")
        return self.outputs

    def run(self, draws: Draws, values: list[Column]) -> list[Column]:
        """Call ``act``, and add this transform's name and the failing row to any error.

        Args:
            draws: The source of each row's random numbers.
            values: The input columns.
        """
        unused = draws.take(slice(None))
        try:
            self.columns_after(len(values))
            return spans.listener.transform(self.act, self)(draws, values)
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

    def __call__(self, *values: object) -> Any:
        """Transform one row outside a pipeline. Returns a value, or a tuple if there are several.

        Args:
            values: The row's value in each input column, such as an array or a string.

        Example:
            >>> transforms.OneHot(3)(1).tolist()
            [0, 1, 0]
        """
        self.columns_after(len(values))
        results = self.act(Draws.fresh(), [self.column_of(value) for value in values])
        row = tuple(columns.rows(result)[0] for result in results)
        return row[0] if len(row) == 1 else row

    def column_of(self, value: object) -> Column:
        """Wrap an argument of a direct call as a column of one row.

        Args:
            value: What the caller passed.
        """
        return [value] if isinstance(value, dict) else as_array(value).copy()[None]


class UniformTransform(Transform, abstract=True):
    """A transform written for rows of one shape and dtype.

    A block whose rows differ is sorted into groups that are alike, and each is transformed in turn.
    """

    @abstractmethod
    def uniform(self, draws: Draws, *values: Uniform) -> Column | tuple[Column, ...]:
        """Transform rows that have one shape and dtype. Returns a column, or a tuple of them.

        Args:
            draws: The source of each row's random numbers.
            values: The input columns. Each is an array (rows, ...), or a lazy column that has a
                ``row_shape``.
        """

    def apply(self, draws: Draws, values: list[Column]) -> list[Column]:
        if all(columns.row_shape(value) is not None for value in values):
            return _listed(self.uniform(draws, *cast("list[Uniform]", values)))
        tables = [[as_array(row) for row in columns.rows(value)] for value in values]
        groups: defaultdict[Hashable, list[int]] = defaultdict(list)
        for index, row in enumerate(zip(*tables, strict=True)):
            groups[*[(array.shape, array.dtype) for array in row]].append(index)

        def transform(chosen: np.ndarray) -> list[Column]:
            stacked = [_stacked([table[index] for index in chosen.tolist()]) for table in tables]
            return _listed(self.uniform(draws.take(chosen), *stacked))

        return in_groups([np.array(group) for group in groups.values()], transform)


class ArrayTransform(UniformTransform, abstract=True):
    """A transform written in NumPy, for arrays whose first axis is the row."""

    @abstractmethod
    def arrays(self, draws: Draws, *values: np.ndarray) -> Column | tuple[Column, ...]:
        """Transform whole arrays. Returns a column, or a tuple of them.

        Args:
            draws: The source of each row's random numbers.
            values: An array (rows, ...) for each input column. It may be changed or returned.
        """

    def uniform(self, draws: Draws, *values: Uniform) -> Column | tuple[Column, ...]:
        return self.arrays(draws, *cast("Iterator[np.ndarray]", map(columns.materialize, values)))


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
    alike = isinstance(first, LazyColumn) and all(type(part) is type(first) for part in parts)
    joined = first.join(parts) if alike else None  # type: ignore[union-attr]
    return joined or [row for part in parts for row in columns.rows(columns.materialize(part))]
