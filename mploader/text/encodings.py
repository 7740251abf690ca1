"""Between arrays of text and arrays of bytes."""

from __future__ import annotations

import numpy as np

__all__ = ["to_bytes", "to_str"]


def to_str(array: np.ndarray, encoding: str = "utf8") -> np.ndarray:
    """Decode each element. Text, which is what mploader's sources give, is returned as it is."""
    return array if array.dtype.kind in "UT" else np.char.decode(array, encoding)


def to_bytes(array: np.ndarray, encoding: str = "utf8") -> np.ndarray:
    """Encode each element."""
    return np.char.encode(array, encoding)
