"""Transforms made of other transforms and functions."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from mploader import checks
from mploader.columns import columns
from mploader.columns.columns import Column
from mploader.randomness.draws import Draws
from mploader.transforms.base import Transform, in_groups
from mploader.transforms.forms import Form, Forms, Layout, one_of
from mploader.transforms.python import PythonFunctions
from mploader.transforms.torchvision import OnArrays, adapted

Operation = Callable[..., object]  # a transform, or a function of one row


def as_transforms(name: str, operations: Operation | Sequence[Operation]) -> list[Transform]:
    """Check the argument ``name``, and wrap each plain function in it as a transform."""
    listed: Sequence[Any] = operations if isinstance(operations, list | tuple) else [operations]
    if not listed:
        raise ValueError(f"{name} must hold at least one transform or function")
    for operation in listed:
        if isinstance(operation, type) and issubclass(operation, Transform):
            raise TypeError(f"{name} holds the class {operation.__name__}; call it to make one")
        checks.function(f"each of {name}", operation)
    return [op if isinstance(op, Transform) else PythonFunctions(adapted(op)) for op in listed]


def as_steps(name: str, operations: Operation | Sequence[Operation]) -> list[Transform]:
    """Return transforms to run in turn.

    Neighbouring functions become one step, so that they can pass any object to each other.
    """
    steps: list[Transform] = []
    for transform in as_transforms(name, operations):
        for step in transform.transforms if type(transform) is Compose else [transform]:
            if isinstance(step, PythonFunctions) and steps and type(steps[-1]) is PythonFunctions:
                step = PythonFunctions(*steps.pop().functions, *step.functions)  # type: ignore[attr-defined]
            steps.append(step)
    for number in range(len(steps)):
        steps[number + 1 :] = steps[number].followed_by(steps[number + 1 :])
    return steps


def in_turn(steps: Sequence[Transform], forms: Forms) -> tuple[list[Transform], Forms]:
    """Call ``Transform.given`` on steps that run one after another."""
    fitted = []
    for step in steps:
        functions = step.functions if isinstance(step, PythonFunctions) else ()
        step, forms = step.given(forms)
        fitted.append(step)
        if theirs := [function for function in functions if isinstance(function, OnArrays)]:
            forms = tuple(dataclasses.replace(form, layout=Layout.EITHER) for form in forms)
            if any(function.moves_pixels for function in theirs):
                move = object()
                forms = tuple(form.moved(move) for form in forms)
    return fitted, forms


def any_one(steps: Sequence[Transform], forms: Forms) -> tuple[list[Transform], Forms]:
    """Call ``Transform.given`` on steps of which just one runs for each row."""
    each = [in_turn([step], forms) for step in steps]
    return [step for (step,), _ in each], one_of([after for _, after in each], object())


def in_any_order(steps: Sequence[Transform], forms: Forms) -> tuple[list[Transform], Forms]:
    """Call ``Transform.given`` on steps of which any may run before another."""
    for _ in steps[:2]:
        forms = one_of([forms, any_one(steps, forms)[1]], object())
    return any_one(steps, forms)[0], forms


class _Combinator(Transform):
    inputs = outputs = None

    def __init__(self, transforms: list[Transform]) -> None:
        self.transforms = self._fit(transforms, (Form(),))[0]  # for a direct call
        self.runs_user_code = any(transform.runs_user_code for transform in transforms)
        self.random = self.random or any(transform.random for transform in transforms)

    def _fit(self, steps: Sequence[Transform], forms: Forms) -> tuple[list[Transform], Forms]:
        return any_one(steps, forms)

    def given(self, forms: Forms) -> tuple[Transform, Forms]:
        twin = copy.copy(self)
        twin.transforms, after = self._fit(self.transforms, forms)
        return twin, after

    def parts(self) -> Iterator[Transform]:
        yield self
        for transform in self.transforms:
            yield from transform.parts()

    def column_of(self, value: object) -> Column:
        first = self.transforms[0]
        return [value] if first.runs_user_code and _is_object(value) else first.column_of(value)

    def _by_choice(self, choices: np.ndarray, draws: Draws, values: list[Column]) -> list[Column]:
        """Give each row to the transform that ``choices`` numbers, or to none for -1."""

        def transform(chosen: np.ndarray) -> list[Column]:
            whole = len(chosen) == len(choices)
            part = values if whole else [columns.take(value, chosen) for value in values]
            if (choice := int(choices[chosen[0]])) < 0:
                return part
            return self.transforms[choice].run(draws.branch(choice).take(chosen), part)

        return in_groups([np.flatnonzero(choices == c) for c in np.unique(choices)], transform)


def _is_object(value: object) -> bool:
    """Whether a function should get this value as it is, like a PIL image, and not as an array."""
    return not isinstance(value, np.ndarray | np.generic | list | tuple | int | float)


class Compose(_Combinator):
    """Runs transforms and functions in turn, each on the result of the one before.

    Args:
        transforms: At least one transform or function of a row. A function returns a tuple to give
            several columns.

    Example:
        >>> steps = transforms.Compose([lambda x: x + 1, transforms.OneHot(3)])
        >>> steps(1).tolist()
        [0, 0, 1]
    """

    def __init__(self, transforms: Sequence[Operation]) -> None:
        super().__init__(as_steps("transforms", transforms))

    def _fit(self, steps: Sequence[Transform], forms: Forms) -> tuple[list[Transform], Forms]:
        return in_turn(steps, forms)

    def columns_after(self, count: int | None) -> int | None:
        return functools.reduce(lambda n, step: step.columns_after(n), self.transforms, count)

    def apply(self, draws: Draws, values: list[Column]) -> list[Column]:
        for number, transform in enumerate(self.transforms):
            values = transform.run(draws.branch(number), values)
        return values


class RandomApply(_Combinator):
    """Runs either all of its transforms on a row, or none of them.

    Args:
        transforms: The transforms and functions to run in turn.
        prob: The probability, from 0 to 1, that they run on a row.

    Example:
        >>> sometimes = transforms.RandomApply([lambda x: -x], prob=0.5)
        >>> sorted({int(sometimes(3)) for _ in range(50)})
        [-3, 3]
    """

    random = True

    def __init__(self, transforms: Sequence[Operation], prob: float = 0.5) -> None:
        self.prob = checks.number("prob", prob, 0, 1)
        super().__init__([Compose(transforms)])

    def _fit(self, steps: Sequence[Transform], forms: Forms) -> tuple[list[Transform], Forms]:
        fitted, after = in_turn(steps, forms)
        return fitted, after if self.prob == 1 else one_of([forms, after], object())

    def apply(self, draws: Draws, values: list[Column]) -> list[Column]:
        return self._by_choice(draws.chance(self.prob).astype(np.int64) - 1, draws, values)


class RandomChoice(_Combinator):
    """Runs one of its transforms on each row.

    Args:
        transforms: The transforms and functions to choose from. All are equally likely.

    Example:
        >>> either = transforms.RandomChoice([lambda x: x + 1, lambda x: x * 10])
        >>> sorted({int(either(3)) for _ in range(50)})
        [4, 30]
    """

    random = True

    def __init__(self, transforms: Sequence[Operation]) -> None:
        super().__init__(as_transforms("transforms", transforms))

    def apply(self, draws: Draws, values: list[Column]) -> list[Column]:
        return self._by_choice(draws.below(len(self.transforms)), draws, values)


class RandomOrder(_Combinator):
    """Runs all of its transforms on each row, in an order drawn for that row.

    Args:
        transforms: The transforms and functions to run. All orders are equally likely.

    Example:
        >>> both = transforms.RandomOrder([lambda x: x + 1, lambda x: x * 10])
        >>> sorted({int(both(3)) for _ in range(50)})
        [31, 40]
    """

    random = True

    def __init__(self, transforms: Sequence[Operation]) -> None:
        super().__init__(as_transforms("transforms", transforms))

    def _fit(self, steps: Sequence[Transform], forms: Forms) -> tuple[list[Transform], Forms]:
        return in_any_order(steps, forms)

    def apply(self, draws: Draws, values: list[Column]) -> list[Column]:
        for choices in np.argsort([draws.uniform() for _ in self.transforms], axis=0):
            values = self._by_choice(choices, draws, values)
        return values
