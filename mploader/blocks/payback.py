"""Decides when the kernels that run for each row of the user's are worth their time to load.

With or without them, the results are the same.
"""

from __future__ import annotations

_PAYS_AFTER_ROWS = 20_000  # each loses a few microseconds without them, and LLVM takes 50 ms
_rows = 0


def is_due(rows: int) -> bool:
    """Count these rows, which are about to be handled."""
    global _rows
    _rows += rows
    return _rows >= _PAYS_AFTER_ROWS


def expect_many() -> None:
    """They are due from now on: workers that are forked for each epoch would count from 0."""
    is_due(_PAYS_AFTER_ROWS)
