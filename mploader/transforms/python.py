"""The user's functions as a transform: called for each row, with the global generators seeded."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from mploader.blocks import columns, owned, payback, seeding
from mploader.blocks.block import blame
from mploader.blocks.columns import Column, Virtual
from mploader.blocks.draws import Draws
from mploader.blocks.writer import RowWriter
from mploader.declared import name_of
from mploader.transforms.base import Transform
from mploader.workers import status
from mploader.workers.status import ITEM, NO_ITEM


class PythonFunctions(Transform, abstract=True):
    """Calls ``functions`` in turn, each on what the last returned. A tuple is several columns."""

    runs_user_code = True
    inputs = outputs = None
    generators: Sequence[Any] | None = ()  # the functions' own, to seed. None until looked for.

    def __init__(self, *functions: Callable[..., Any]) -> None:
        self.functions = functions

    @property
    def label(self) -> str:
        return ", ".join(map(name_of, self.functions))

    def preload(self) -> None:
        payback.python_rows.expect_many()
        RowWriter(0).adder()
        seeding.preload()

    def arguments_in(self, column: Column) -> Iterable[Any]:
        """What the first function is given of this column, for each row."""
        return column.arguments() if isinstance(column, Virtual) else columns.each_row(column)

    def writer(self, capacity: int) -> RowWriter:
        """What gathers the results of that many rows into columns."""
        return RowWriter(capacity)

    def apply(self, draws: Draws, values: list[Column]) -> list[Column]:
        if self.generators is None:  # in the process that uses them
            self.generators = [rng for _, rng in owned.generators_in(self.functions, "functions")]
        writer = self.writer(len(draws))
        (first, *others), add, words = self.functions, writer.adder(), status.words
        origin, function = None, first
        try:
            with owned.seeded_rows(draws.bits(), self.generators, lambda: self.label) as seeds:
                given = [*map(self.arguments_in, values)]
                lone = len(given) == 1  # a call with a star takes twice as long
                rows = given[0] if lone else zip(*given, strict=True)
                for origin, row, _ in zip(draws.origins.tolist(), rows, seeds, strict=False):
                    words[ITEM], function = origin, first
                    row = first(row) if lone else first(*row)
                    if others:
                        for function in others:
                            row = function(*row) if isinstance(row, tuple) else function(row)
                    add(row)
        except Exception as error:
            blame(error, name_of(function), origin)
            raise
        words[ITEM] = NO_ITEM
        return writer.finish()
