"""Conversions between arrays of text and arrays of bytes."""

from __future__ import annotations

import numpy as np

from mploader.columns.strings import bytes_array, text_array

__all__ = ["to_bytes", "to_str"]


def to_str(array: np.ndarray, encoding: str = "utf8") -> np.ndarray:
    """Decode an array of bytes to an array of text with the same shape.

    Args:
        array: The bytes. An array of text, which is what mploader's sources give, is returned as it
            is.
        encoding: The encoding of the bytes.

    Raises:
        UnicodeDecodeError: If an element is not valid in that encoding.

    Example:
        >>> text.to_str(np.array([b"cat", b"dog"])).tolist()
        ['cat', 'dog']
    """
    if array.dtype.kind in "UT":
        return array
    texts = [item.decode(encoding) for item in array.ravel().tolist()]
    return text_array(texts).reshape(array.shape)


def to_bytes(array: np.ndarray, encoding: str = "utf8") -> np.ndarray:
    """Encode an array of text as an array of bytes with the same shape.

    Args:
        array: The text.
        encoding: The encoding of the result.

    Raises:
        UnicodeEncodeError: If the encoding lacks one of the characters.

    Example:
        >>> text.to_bytes(np.array(["cat", "dog"])).tolist()
        [b'cat', b'dog']
    """
    items = [text.encode(encoding) for text in np.ravel(array).tolist()]
    return bytes_array(items).reshape(np.shape(array))
