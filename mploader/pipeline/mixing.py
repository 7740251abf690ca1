"""The operator that takes rows from several datasets in given shares."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction

import numpy as np

from mploader import checks
from mploader.columns.block import Block
from mploader.pipeline.base import Operators, Result
from mploader.pipeline.operator import operator
from mploader.plan import build
from mploader.plan.base import Context, Phases, Rows, Stage
from mploader.plan.mix_schedule import MixSchedule, without_repeats
from mploader.plan.mixing import mixed

Schedule = Mapping[int, Sequence[float]]


class Mixing(Operators[Result]):
    @operator("Mix")
    def _mix(
        self,
        datasets: Sequence[Result],
        weights: Sequence[float] | None,
        stop: str,
        schedule: Schedule | None,
        source_column: str | None,
    ) -> Result:
        """See ``mploader.mix``."""
        parts = self._datasets([self, *datasets])
        for part in parts:
            if set(part._columns) != set(self._columns):
                raise ValueError(
                    f"cannot mix the columns {list(self._columns)} and {list(part._columns)}. "
                    "Rename or project one of the datasets."
                )
        checks.choice("stop", stop, ("last", "first", "never"))
        phases = _phases([1] * len(parts) if weights is None else weights, schedule, len(parts))
        added = [] if source_column is None else [source_column]
        names = checks.names("the result", [*self._columns, *added])

        def plan(context: Context) -> Rows:
            inner = context.but(later_repeats=(None, *context.later_repeats), mix_phases=None)
            children = [part._plan(inner) for part in parts]
            if source_column is not None:
                labels = (_Label(source_column, number) for number in range(len(parts)))
                children = [
                    build.stage(inner, *pair) for pair in zip(children, labels, strict=True)
                ]
            end = "last" if context.one_pass and stop == "never" else stop
            return mixed(children, MixSchedule(context.mix_phases or phases), end)

        dataset = self._combine(names, parts, plan)
        dataset._mix_phases = phases
        if stop == "never":
            dataset._repeat_count = -1
        return dataset


def _phases(weights: Sequence[float], schedule: Schedule | None, count: int) -> Phases:
    if not isinstance(schedule or {}, Mapping):
        raise TypeError(f"schedule must be a dict of weights by row, but it is {schedule!r:.100}")
    later = {checks.integer("each row of schedule", r, 1): w for r, w in (schedule or {}).items()}
    listed = [(0, weights), *sorted(later.items())]
    return without_repeats([(row, _shares(given, count)) for row, given in listed])


def _shares(weights: Sequence[float], count: int) -> tuple[float, ...]:
    if np.shape(weights) != (count,):
        raise ValueError(f"give a weight for each of the {count} datasets, not {weights!r:.100}")
    numbers = [checks.number("each weight", weight, 0) for weight in weights]
    if not 0 < sum(numbers) < math.inf:
        raise ValueError(f"the weights must be finite and not all 0, but they are {numbers}")
    exact = [Fraction(repr(number)) for number in numbers]  # so 0.7 and 0.3 are as 7 and 3
    return tuple(float(weight / sum(exact)) for weight in exact)


class _Label(Stage):
    trivial = True

    def __init__(self, name: str, number: int) -> None:
        self.name, self.number = name, number

    def __call__(self, block: Block) -> Block:
        labels = np.full(len(block), self.number, np.int32)
        return Block(block.columns | {self.name: labels}, block.tags)
