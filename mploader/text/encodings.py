"""Between arrays of text and arrays of bytes."""

from __future__ import annotations

import numpy as np

from mploader.blocks.strings import bytes_array, text_array

__all__ = ["to_bytes", "to_str"]


def to_str(array: np.ndarray, encoding: str = "utf8") -> np.ndarray:
    """Decode each element. Text, which is what mploader's sources give, is returned as it is."""
    if array.dtype.kind in "UT":
        return array
    texts = [item.decode(encoding) for item in array.ravel().tolist()]
    return text_array(texts).reshape(array.shape)


def to_bytes(array: np.ndarray, encoding: str = "utf8") -> np.ndarray:
    """Encode each element."""
    items = [text.encode(encoding) for text in np.ravel(array).tolist()]
    return bytes_array(items).reshape(np.shape(array))
