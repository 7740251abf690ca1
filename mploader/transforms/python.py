"""The user's functions as a transform: called for each row, with the global generators seeded."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from mploader.columns import columns
from mploader.columns.block import blame
from mploader.columns.builder import RowWriter
from mploader.columns.columns import Column
from mploader.columns.text_argument import arguments_with_text
from mploader.declared import name_of
from mploader.randomness.draws import Draws
from mploader.randomness.tracking import Tracked
from mploader.storage import change_detection
from mploader.transforms.base import Transform
from mploader.workers import spans, status
from mploader.workers.status import ITEM, NO_ITEM


class PythonFunctions(Transform, abstract=True):
    """Calls the user's functions on each row in turn, each on what the one before returned.

    A function returns a tuple to give several columns.
    """

    runs_user_code = True
    inputs = outputs = None
    generators: Tracked | None = None  # the functions' own. Each plan looks for them anew.

    def __init__(self, *functions: Callable[..., Any]) -> None:
        self.functions = functions

    @property
    def label(self) -> str:
        return ", ".join(map(name_of, self.functions))

    def preload(self) -> None:
        self._tracked().preload()

    def _tracked(self) -> Tracked:
        tracked = self.generators = self.generators or Tracked(self.functions)
        tracked.search()
        return tracked

    def arguments_in(self, column: Column) -> Iterable[Any]:
        """Return the value that the first function is given for each row.

        Args:
            column: One of the input columns.
        """
        return arguments_with_text(column)

    def writer(self, capacity: int) -> RowWriter:
        """Return the object that gathers the functions' results into columns.

        Args:
            capacity: The number of rows in the block.
        """
        return RowWriter(capacity)

    def apply(self, draws: Draws, values: list[Column]) -> list[Column]:
        change_detection.note_opened_files()
        tracked = self._tracked()
        call = functools.partial(self._call_each, tracked, draws.bits(), draws)
        if not tracked.makes_more:
            return call(values)
        # They may be called again, and may have changed their arguments.
        return tracked.run(lambda: call([*map(columns.copy_of, values)]))

    def _call_each(
        self, tracked: Tracked, bits: np.ndarray, draws: Draws, values: list[Column]
    ) -> list[Column]:
        writer = self.writer(len(draws))
        origins, add, words = draws.origins.tolist(), writer.add, status.words
        first, *others = spans.listener.row_functions(self.functions, origins)
        origin, function = None, first
        try:
            with tracked.seeded_rows(bits, lambda: self.label) as seeds:
                given = [*map(self.arguments_in, values)]
                lone = len(given) == 1  # a call with a star takes twice as long
                rows = given[0] if lone else zip(*given, strict=True)
                for origin, row, _ in zip(origins, rows, seeds, strict=False):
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
