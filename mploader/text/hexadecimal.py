"""Reads the hexadecimal ids that click logs hold."""

from __future__ import annotations

import numpy as np
from numpy.typing import DTypeLike

from mploader import checks
from mploader.columns.columns import Column
from mploader.columns.strings import Strings, frozen
from mploader.text.base import PackedTransform, numbers_like
from mploader.workers.transport import slots


class ParseHex(PackedTransform):
    """Reads each string as a hexadecimal number, with or without "0x". It takes text of any shape.

    Args:
        data_type: The dtype of the result, an integer.
        empty: The number for an empty string.

    Raises:
        ValueError: When it runs, if a string is not such a number of up to 16 digits, or
            ``data_type`` cannot hold it.

    Example:
        >>> text.ParseHex()(["68fd1e64", "FF", ""]).tolist()
        [1761418852, 255, 0]
    """

    def __init__(self, data_type: DTypeLike = "int64", empty: int = 0) -> None:
        self.dtype = checks.dtype("data_type", data_type)
        checks.choice("the kind of data_type", self.dtype.kind, "iu")
        self.empty = checks.integer("empty", empty, 0, np.iinfo(self.dtype).max)

    def packed(self, strings: Strings) -> list[Column]:
        from mploader.kernels.text.hashing import read_hex

        numbers = slots.empty((len(strings.spans),), np.dtype(np.uint64))
        wrong = read_hex(
            frozen(strings.data), frozen(strings.spans), np.uint64(self.empty), numbers
        )
        if wrong < 0 and numbers.max(initial=0) > np.iinfo(self.dtype).max:
            wrong = int(numbers.argmax())
        if wrong >= 0:
            (found,) = strings.pick(slice(wrong, wrong + 1)).tolist()
            raise ValueError(f"{found!r:.80} is no hexadecimal {self.dtype.name}")
        is_wide = self.dtype.itemsize == 8 and self.dtype.isnative
        values = numbers.view(self.dtype) if is_wide else numbers.astype(self.dtype)
        return [numbers_like(values, strings)]
