"""Arrays that stay in their store, as zarr's do, and are read a few rows at a time."""

from __future__ import annotations

from typing import Any

import numpy as np


class StoredArray:
    """Gives a length, and reads of many rows, to anything with a ``shape`` and ``__getitem__``."""

    def __init__(self, array: Any) -> None:
        self.array = array

    @staticmethod
    def lacks_length(value: object) -> bool:
        indexable = hasattr(value, "__getitem__") and not hasattr(value, "__len__")
        return indexable and bool(getattr(value, "shape", ()))

    def __len__(self) -> int:
        return int(self.array.shape[0])

    def __getitem__(self, index: int) -> np.ndarray:
        return np.asarray(self.array[index])

    def take(self, rows: np.ndarray) -> np.ndarray:
        """Zarr's ``oindex`` decompresses each chunk once for all the rows that lie in it."""
        if hasattr(self.array, "oindex"):
            return np.asarray(self.array.oindex[rows])
        return np.stack([self[row] for row in rows.tolist()])
