"""Operators that treat each row on its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mploader.columns import columns
from mploader.columns.block import Block, blame
from mploader.columns.dicts import Fields, parts_of
from mploader.declared import name_of
from mploader.plan.base import Context, Node, Stage
from mploader.randomness.draws import Draws
from mploader.transforms.base import Transform
from mploader.transforms.python import PythonFunctions

VALUES, DRAWS = "values", "draws"


class Select(Stage):
    """Keeps, orders and renames columns. ``sources`` gives the old name of each new one."""

    moves_rows_only = True
    trivial = True

    def __init__(self, sources: Mapping[str, str]) -> None:
        self.sources = sources

    def __call__(self, block: Block) -> Block:
        return Block({new: block.columns[old] for new, old in self.sources.items()}, block.tags)


class OriginsInPlace(Stage):
    """Gives each row's origin in place of the columns ``names``, which a device holds."""

    trivial = True

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names

    def __call__(self, block: Block) -> Block:
        return Block(block.columns | {n: block.origins.copy() for n in self.names}, block.tags)


class Fetch(Stage):
    """Reads from ``node`` the rows that the coordinator has chosen."""

    def __init__(self, node: Node) -> None:
        self.node, self.reads = node, (node,)


class Map(Stage):
    """Turns ``inputs`` into ``outputs``, and keeps the columns ``kept``, in that order.

    The last ``left`` steps are left to the device. For each that is random, the first output is
    sent as ``VALUES``, beside the ``DRAWS`` for that step.
    """

    def __init__(
        self,
        context: Context,
        steps: Sequence[Transform],
        inputs: Sequence[str],
        outputs: Sequence[str],
        kept: Sequence[str],
        operator: str = "map",
        left: int = 0,
    ) -> None:
        seeded = [(step, context.operator_seed()) for step in steps]
        self.steps = seeded[: len(seeded) - left]
        self._device_seeds = [seed for step, seed in seeded[len(self.steps) :] if step.random]
        self.inputs, self.outputs, self.kept, self.operator = inputs, outputs, kept, operator
        self.runs_user_code = any(step.runs_user_code for step in steps)

    def preload(self) -> None:
        for part in self._parts():
            part.preload()

    def forget_generators(self) -> None:
        for part in self._parts():
            if isinstance(part, PythonFunctions):
                part.generators = None

    def users_objects(self) -> list[object]:
        parts = (part for part in self._parts() if part.runs_user_code)
        return [part.functions if isinstance(part, PythonFunctions) else part for part in parts]

    def _parts(self) -> Iterator[Transform]:
        return (part for step, _ in self.steps for part in step.parts())

    def __call__(self, block: Block) -> Block:
        values = [block.columns[name] for name in self.inputs]
        try:
            for step, seed in self.steps:
                values = step.run(Draws(block.tags, seed), values)
            if len(values) == 1 < len(self.outputs):
                values = parts_of(values[0], self.outputs) or values
            if len(values) != len(self.outputs):
                raise ValueError(
                    f"{self.steps[-1][0].label} gave {len(values)} value(s) for the columns "
                    f"{list(self.outputs)}. Name one column for each in output_columns."
                )
        except Exception as error:
            blame(error, within=f"{self.operator}({', '.join(self.inputs)})")
            raise
        for seed in self._device_seeds:
            draws = np.column_stack([block.keys, np.full(len(block), seed)])
            values[0] = Fields({VALUES: values[0], DRAWS: draws})
        results = block.columns | dict(zip(self.outputs, values, strict=True))
        return Block({name: results[name] for name in self.kept}, block.tags)


class Measure(Stage):
    """Adds the column ``name``, of one scalar that the user's function gives for each row."""

    runs_user_code = True

    def __init__(
        self,
        context: Context,
        operator: str,
        function: Callable[..., object],
        scalar: Callable[[Any], float],
        inputs: Sequence[str],
        name: str,
    ) -> None:
        def measure(*row: object) -> float:
            return scalar(function(*row))

        measure.__name__ = name_of(function)
        self.map = Map(context, [PythonFunctions(measure)], inputs, [name], [name], operator)

    def preload(self) -> None:
        self.map.preload()

    def forget_generators(self) -> None:
        self.map.forget_generators()

    def users_objects(self) -> list[object]:
        return self.map.users_objects()

    def __call__(self, block: Block) -> Block:
        # Settled here, so that the work is not done again for the rows that go on. The function
        # gets a copy, since nothing that it does to its arguments may reach them.
        inputs = {name: block.columns[name] for name in self.map.inputs}
        seen = {
            k: c if columns.is_heavy_pick(c) else columns.materialize(c) for k, c in inputs.items()
        }
        copies = {name: columns.copy_of(column) for name, column in seen.items()}
        measured = self.map(Block(copies, block.tags))
        return Block(block.columns | seen | measured.columns, block.tags)


class Filter(Measure):
    """Keeps the rows for which the predicate is true."""

    exact = False
    _KEEP = "\0keep"

    def __init__(self, context: Context, predicate: Callable[..., object], inputs: Sequence[str]):
        super().__init__(context, "filter", predicate, _truth, inputs, self._KEEP)

    def __call__(self, block: Block) -> Block:
        block = super().__call__(block)
        keep = np.asarray(block.columns.pop(self._KEEP))
        return block if keep.all() else block.take(np.flatnonzero(keep))


def _truth(answer: object) -> bool:
    if answer is None or isinstance(answer, tuple | list):
        raise TypeError(f"the predicate must return True or False, but it returned {answer!r:.80}")
    return bool(answer)
