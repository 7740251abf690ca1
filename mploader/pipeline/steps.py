"""How a dataset was made, and what each operator does to the order of its rows."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable
from typing import Any

from mploader import declared


class Trait(enum.Flag):
    """What an operator does to rows. One with no traits is assumed to do anything."""

    NONE = 0
    ROW_WISE = enum.auto()  # one row comes out for each row in, in the same order
    ORDER_FREE = enum.auto()  # what becomes of a row does not depend on its position
    COUNT_VARIES = enum.auto()  # how many rows come out depends on their values
    MOVES_ROWS_ONLY = enum.auto()  # it looks at no value, and keeps the columns' names
    EACH_ROW = ROW_WISE | ORDER_FREE


@dataclasses.dataclass(frozen=True)
class Step:
    """How a dataset was made: its name in a pipeline file, and the call."""

    name: str
    function: Callable[..., object]
    given: tuple[tuple[object, ...], dict[str, object]]
    traits: Trait = Trait.NONE

    def arguments(self) -> dict[str, Any]:
        return declared.bind(self.function, *self.given)
