"""Values with nulls and nesting, in Arrow's layout: a tree of nodes over a few flat buffers.

Nothing here needs pyarrow, and nothing writes to a node's buffers. ``nested.column_of`` makes a
block's column of a tree.
"""

from __future__ import annotations

import copy
import itertools
import json
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from decimal import Decimal
from typing import Literal, Self

import numpy as np

from mploader.columns import columns
from mploader.columns.columns import Selection, bounds_of
from mploader.columns.runs import joined_runs, spans
from mploader.columns.strings import Strings

Encoding = Literal["text", "bytes", "decimal", "json", "pickle"]
_DECODERS: dict[Encoding, Callable[[bytes], object]] = {
    "decimal": lambda raw: Decimal(raw.decode() or 0),
    "json": lambda raw: json.loads(raw or b"null"),
    "pickle": pickle.loads,
}


class Node(ABC):
    """A vector of values of one type. Where ``valid`` is False, the value is null."""

    valid: np.ndarray | None = None

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def type(self) -> Hashable:
        """Nodes of equal types can be joined."""

    @abstractmethod
    def _nbytes(self) -> int: ...

    @abstractmethod
    def _take(self, selection: Selection) -> Self: ...

    @abstractmethod
    def _join(self, parts: Sequence[Self]) -> Self: ...

    @abstractmethod
    def _tolist(self) -> list[object]: ...

    def with_nulls(self, valid: np.ndarray | None) -> Self:
        """Returns these values, null wherever the bool vector ``valid`` is False."""
        if valid is None and self.valid is None:
            return self
        node = copy.copy(self)
        node.valid = None if valid is None or valid.all() else valid
        return node

    def is_valid(self) -> np.ndarray:
        return np.ones(len(self), bool) if self.valid is None else self.valid

    @property
    def nbytes(self) -> int:
        return self._nbytes() + (0 if self.valid is None else len(self))

    def take(self, selection: Selection) -> Self:
        taken = self._take(selection)
        return taken if self.valid is None else taken.with_nulls(self.valid[selection])

    def join(self, parts: Sequence[Self]) -> Self:
        """Concatenates ``parts``, which have this node's type."""
        return self._join(parts).with_nulls(np.concatenate([part.is_valid() for part in parts]))

    def compact(self) -> Self:
        """Returns the same values without the text of others that ``take`` left behind."""
        return self

    def tolist(self) -> list[object]:
        """Returns each value, made of lists, dicts, None and Python's scalars."""
        if self.valid is None:
            return self._tolist()
        values: list[object] = [None] * len(self)
        if len(present := np.flatnonzero(self.valid)):
            for place, value in zip(present.tolist(), self._take(present)._tolist(), strict=True):
                values[place] = value
        return values


class Numbers(Node):
    """A vector of numbers, bools or times. A null float is NaN, and a null time is NaT."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values

    def __len__(self) -> int:
        return len(self.values)

    @property
    def type(self) -> Hashable:
        return self.values.dtype.str

    def with_nulls(self, valid: np.ndarray | None) -> Self:
        dtype = self.values.dtype
        if valid is None or dtype.kind not in "fmM":
            return super().with_nulls(valid)
        missing = np.array("nan" if dtype.kind == "f" else "NaT", dtype)
        return type(self)(np.where(valid, self.values, missing))

    def _nbytes(self) -> int:
        return self.values.nbytes

    def _take(self, selection: Selection) -> Self:
        return type(self)(np.asarray(columns.take(self.values, selection)))

    def _join(self, parts: Sequence[Self]) -> Self:
        return type(self)(np.concatenate([part.values for part in parts]))

    def _tolist(self) -> list[object]:
        # Python's own times have no nanoseconds and no NaT.
        return list(self.values) if self.values.dtype.kind in "mM" else self.values.tolist()


class Encoded(Node):
    """Values that are each a run of bytes, which ``encoding`` says how to read."""

    def __init__(self, runs: Strings, encoding: Encoding = "text") -> None:
        self.runs, self.encoding = runs, encoding

    @classmethod
    def of(cls, items: Sequence[bytes], encoding: Encoding = "bytes") -> Self:
        bounds = bounds_of(np.fromiter(map(len, items), np.int64, len(items)))
        return cls(Strings.packed(np.frombuffer(b"".join(items), np.uint8), bounds), encoding)

    def __len__(self) -> int:
        return len(self.runs)

    @property
    def type(self) -> Hashable:
        return self.encoding

    def _nbytes(self) -> int:
        return self.runs.nbytes

    def _take(self, selection: Selection) -> Self:
        return type(self)(self.runs.pick(selection), self.encoding)

    def _join(self, parts: Sequence[Self]) -> Self:
        runs = Strings.join([part.runs for part in parts])
        assert isinstance(runs, Strings)
        return type(self)(runs, self.encoding)

    def compact(self) -> Self:
        return type(self)(self.runs.materialize(), self.encoding).with_nulls(self.valid)

    def _tolist(self) -> list[object]:
        if self.encoding == "text":
            return [*self.runs.tolist()]
        data = self.runs.data.data
        items = [data[start:stop].tobytes() for start, stop in self.runs.spans.tolist()]
        return [*items] if self.encoding == "bytes" else [*map(_DECODERS[self.encoding], items)]


class Lists(Node):
    """Lists that lie end to end in ``items``. ``size`` is their length, if the type fixes it."""

    def __init__(self, items: Node, lengths: np.ndarray, size: int | None = None) -> None:
        self.items, self.lengths, self.size = items, lengths, size

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def type(self) -> Hashable:
        return type(self).__name__, self.size, self.items.type

    def _nbytes(self) -> int:
        return self.lengths.nbytes + self.items.nbytes

    def _take(self, selection: Selection) -> Self:
        bounds, lengths = bounds_of(self.lengths), self.lengths[selection]
        if isinstance(selection, slice):
            start, stop, _ = selection.indices(len(self))
            items = self.items.take(slice(bounds[start], bounds[stop]))
        elif isinstance(self.items, Numbers) and self.items.valid is None:
            items = Numbers(joined_runs(self.items.values, bounds[selection], lengths))
        else:
            items = self.items.take(spans(bounds[selection], lengths))
        return type(self)(items, lengths, self.size)

    def _join(self, parts: Sequence[Self]) -> Self:
        items = self.items.join([part.items for part in parts])
        return type(self)(items, np.concatenate([part.lengths for part in parts]), self.size)

    def compact(self) -> Self:
        return type(self)(self.items.compact(), self.lengths, self.size).with_nulls(self.valid)

    def _tolist(self) -> list[object]:
        items, bounds = self.items.tolist(), bounds_of(self.lengths).tolist()
        return [items[start:stop] for start, stop in itertools.pairwise(bounds)]


class Maps(Lists):
    """Dicts with keys of their own. ``items`` is ``Structs`` of a key and then a value."""

    def _tolist(self) -> list[object]:
        assert isinstance(self.items, Structs)
        keys, values = (field.tolist() for field in self.items.fields.values())
        maps: list[object] = []
        for start, stop in itertools.pairwise(bounds_of(self.lengths).tolist()):
            pairs = list(zip(keys[start:stop], values[start:stop], strict=True))
            # A dict would drop the value of a repeated key, and cannot have a list for a key.
            found = dict(pairs) if pairs and isinstance(pairs[0][0], Hashable) else {}
            maps.append(found if len(found) == len(pairs) else list(map(list, pairs)))
        return maps


class Structs(Node):
    """A run of ``length`` dicts that have the keys of ``fields``."""

    def __init__(self, fields: dict[str, Node], length: int) -> None:
        self.fields, self.length = fields, length

    def __len__(self) -> int:
        return self.length

    @property
    def type(self) -> Hashable:
        return tuple((name, field.type) for name, field in self.fields.items())

    def _nbytes(self) -> int:
        return sum(field.nbytes for field in self.fields.values())

    def _take(self, selection: Selection) -> Self:
        chosen = range(self.length)[selection] if isinstance(selection, slice) else selection
        return type(self)(
            {k: field.take(selection) for k, field in self.fields.items()}, len(chosen)
        )

    def _join(self, parts: Sequence[Self]) -> Self:
        fields = {k: f.join([part.fields[k] for part in parts]) for k, f in self.fields.items()}
        return type(self)(fields, sum(map(len, parts)))

    def compact(self) -> Self:
        fields = {name: field.compact() for name, field in self.fields.items()}
        return type(self)(fields, self.length).with_nulls(self.valid)

    def _tolist(self) -> list[object]:
        dicts: list[dict[str, object]] = [{} for _ in range(self.length)]
        for name, field in self.fields.items():  # twice as quick as a zip for each dict
            for each, value in zip(dicts, field.tolist(), strict=True):
                each[name] = value
        return [*dicts]


def sums(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Adds up each run of ``counts`` values, which lie end to end."""
    return np.diff(bounds_of(values)[bounds_of(counts)])
