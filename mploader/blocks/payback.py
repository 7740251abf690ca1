"""Decides when a kernel is worth the 25 to 50 ms that LLVM takes to load.

With or without these kernels, the results are the same.
"""

from __future__ import annotations


class Payback:
    def __init__(self, rows: int) -> None:
        """Doing without the kernel for that many ``rows`` loses about what loading it costs."""
        self._left = rows

    def is_due(self, rows: int) -> bool:
        """Count these rows, which are about to be handled."""
        self._left -= rows
        return self._left <= 0

    def expect_many(self) -> None:
        """It is due from now on: workers that are forked for each epoch would count anew."""
        self._left = 0


python_rows = Payback(20_000)
