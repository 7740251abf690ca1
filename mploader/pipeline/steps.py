"""How a dataset was made, and what each operator does to the order of its rows."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from mploader import declared

# One row out for each row in, in the same order.
ROW_WISE = frozenset({"Cache", "Map", "Project", "Rename", "SyncWait"})
# What becomes of a row does not depend on its position.
ORDER_FREE = ROW_WISE | {"Concat", "Filter", "FlatMap", "Shuffle", "Split"}
# How many rows come out depends on their values.
CHANGE_THE_COUNT = frozenset({"BucketBatchByLength", "Filter", "FlatMap"})


@dataclasses.dataclass(frozen=True)
class Step:
    """How a dataset was made: its name in a pipeline file, and the call."""

    name: str
    function: Callable[..., Any]
    given: tuple[tuple[Any, ...], dict[str, Any]]

    def arguments(self) -> dict[str, Any]:
        return declared.bind(self.function, *self.given)
