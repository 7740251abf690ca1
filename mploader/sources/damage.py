"""Damaged records that are found while a dataset is being built.

By default the first is an error, there and then. If bad samples are to be passed over, each becomes
a row that fails when it is read, so that it is counted and listed like any other.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from mploader import config


def is_tolerated() -> bool:
    return config.get_error_samples_mode() is not config.ErrorSamplesMode.RETURN


@contextlib.contextmanager
def could_be_tolerated() -> Iterator[None]:
    """Add a note to a scan's error that says how to pass over damaged records."""
    try:
        yield
    except ValueError as error:
        if not is_tolerated():
            error.add_note(
                "If only some records are damaged, call mploader.config.set_error_samples_mode("
                "'skip') before the dataset is built."
            )
        raise


class Damage:
    """Rows that cannot be read, and why."""

    def __init__(self, causes: Mapping[int, str] | None = None) -> None:
        self.causes = causes or {}
        self._rows = np.array(sorted(self.causes), np.int64)

    def refuse(self, rows: np.ndarray, where: Callable[[int], str]) -> None:
        """Raise for the first of these rows that is damaged. ``where`` names a row."""
        if self.causes:
            nearest = self._rows.take(self._rows.searchsorted(rows), mode="clip")
            for row in rows[nearest == rows][:1].tolist():
                raise ValueError(f"{where(row)}: {self.causes[row]}")
