"""The user's functions as a transform: called for each row, with the global generators seeded."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from mploader.blocks import columns, owned, seeding
from mploader.blocks.block import blame
from mploader.blocks.columns import Column, Virtual
from mploader.blocks.draws import Draws
from mploader.blocks.writer import RowWriter
from mploader.declared import name_of
from mploader.transforms.base import Transform
from mploader.workers import status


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
        seeding.preload()

    def arguments_by_row(self, values: list[Column]) -> Iterable[Sequence[Any]]:
        """What the first function is given for each row."""
        rows = (c.arguments() if isinstance(c, Virtual) else columns.each_row(c) for c in values)
        return zip(*rows, strict=True)

    def writer(self, capacity: int) -> RowWriter:
        """What gathers the results of that many rows into columns."""
        return RowWriter(capacity)

    def apply(self, draws: Draws, values: list[Column]) -> list[Column]:
        if self.generators is None:  # in the process that uses them
            self.generators = [rng for _, rng in owned.generators_in(self.functions, "functions")]
        writer = self.writer(len(draws))
        functions, words = self.functions, status.words
        origin, function = None, functions[0]
        try:
            with owned.seeded_rows(draws.bits(), self.generators) as seeds:
                rows = zip(
                    draws.origins.tolist(), self.arguments_by_row(values), seeds, strict=False
                )
                for origin, row, _ in rows:
                    words[status.ITEM] = origin
                    for function in functions:
                        row = function(*row)
                        if not isinstance(row, tuple):
                            row = (row,)
                    writer.add(row)
        except Exception as error:
            blame(error, name_of(function), origin)
            raise
        words[status.ITEM] = status.NO_ITEM
        return writer.finish()
