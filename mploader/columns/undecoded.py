"""Columns of records that are decoded when the first of them is needed, all in one pass.

Until then a column can be dropped, which skips its decoding, or be given another dtype, which is
then written directly.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from mploader.columns import columns
from mploader.columns.columns import Column, LazyColumn, Selection

Dtypes = Mapping[str, np.dtype]
Decode = Callable[[np.ndarray, Dtypes], Mapping[str, Column]]  # row numbers, and what is wanted


def undecoded(decode: Decode, rows: np.ndarray, dtypes: Dtypes) -> dict[str, Column]:
    siblings: list[weakref.ref[Undecoded]] = []
    return {name: Undecoded(decode, rows, name, dtype, siblings) for name, dtype in dtypes.items()}


class Undecoded(LazyColumn):
    """One column of records not yet decoded. Decoding it decodes its ``siblings`` too."""

    def __init__(
        self,
        decode: Decode,
        numbers: np.ndarray,
        name: str,
        dtype: np.dtype,
        siblings: list[weakref.ref[Undecoded]],
    ) -> None:
        self._decode, self._numbers, self._name, self.dtype = decode, numbers, name, dtype
        self._siblings = siblings
        self._decoded: Column | None = None
        siblings.append(weakref.ref(self))

    def __len__(self) -> int:
        return len(self._numbers)

    def retype(self, dtype: np.dtype) -> None:
        """Decode integers straight to ``dtype``, if it is not too late. Each must fit."""
        if self._decoded is None and self.dtype.kind == dtype.kind == "i":
            self.dtype = dtype

    def take(self, selection: Selection) -> Column:
        return columns.take(columns.materialize(self), selection)

    def arguments(self) -> Iterator[object]:
        return columns.arguments(self.materialize())

    def materialize(self) -> Column:
        if self._decoded is None:
            wanted = [column for sibling in self._siblings if (column := sibling()) is not None]
            decoded = self._decode(self._numbers, {c._name: c.dtype for c in wanted})
            for column in wanted:
                column._decoded = decoded[column._name]
        assert self._decoded is not None
        return self._decoded
