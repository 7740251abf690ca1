"""The parts of a ``split``. A row's part follows from which row it is, not from its position."""

from __future__ import annotations

import copy
import zlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from mploader.columns import columns
from mploader.columns.block import Block
from mploader.plan.bad_samples.policy import final
from mploader.plan.base import STAND_IN, OrderSeed, Rows, Run
from mploader.plan.iterable import Iterated
from mploader.plan.orders import Order
from mploader.plan.streams import UnaryStream

_UNKNOWN = -1  # the checksum of a row that was bad


class RepeatedRows(ValueError):
    """The dataset gives some rows more than once."""

    @classmethod
    def of(cls, cause: str, remedy: str) -> RepeatedRows:
        return cls(f"{cause}, so the parts of a split would share rows. {remedy}.")

    @classmethod
    def by_sampler(cls) -> RepeatedRows:
        remedy = "Split first, and give the sampler to a part with use_sampler"
        return cls.of("the sampler gives some rows more than once", remedy)


class Numbering:
    """Numbers a stream's rows by their ``origins``, in whatever order they come later.

    Rows that share an origin, as after a ``flat_map``, are numbered in the order that they come.
    """

    def __init__(self, origins: np.ndarray) -> None:
        self._numbers = np.argsort(origins, kind="stable")
        self._origins = origins[self._numbers]

    def __len__(self) -> int:
        return len(self._origins)

    def has_repeats(self) -> bool:
        return bool((self._origins[1:] == self._origins[:-1]).any())

    def counter(self) -> Callable[[np.ndarray], np.ndarray]:
        """Returns a function from a pass's origins to numbers, with -1 for rows that have none."""
        seen = np.zeros(len(self) + 1, np.int32)

        def numbers(origins: np.ndarray) -> np.ndarray:
            order = np.argsort(origins, kind="stable")
            rising = origins[order]
            firsts = self._origins.searchsorted(rising)
            places = firsts + seen[firsts] + np.arange(len(rising)) - rising.searchsorted(rising)
            known = places < self._origins.searchsorted(rising, "right")
            np.add.at(seen, firsts[known], 1)
            found = np.full(len(origins), -1)
            found[order[known]] = self._numbers[places[known]]
            return found

        return numbers


class Part(UnaryStream):
    """A stream that keeps the rows of one part of a split."""

    moves_rows_only = True
    rearranges = True
    counts_rows = True


class StreamPart(Part):
    """The rows whose number has a rank in ``order`` that is within ``ranks``.

    ``base`` is the origin that the child's sources count from.
    """

    def __init__(
        self, child: Rows, base: int, numbering: Numbering, order: Order, ranks: range
    ) -> None:
        super().__init__(child)
        self.base, self.numbering, self.order, self.ranks = base, numbering, order, ranks

    def predicted_length(self) -> int | None:
        return len(self.ranks)

    def blocks(self, run: Run, epoch: int) -> Iterator[Block]:
        number, seen = self.numbering.counter(), 0
        for block in self.child.blocks(run, epoch):
            numbers = number(block.origins % STAND_IN - self.base)
            if ((numbers < 0) & (block.origins < STAND_IN)).any():
                raise self._other_rows()
            known = np.flatnonzero(numbers >= 0)
            seen += len(known)
            ranks = self.order.rows(numbers[known], epoch) if len(known) else known
            if len(ours := known[(ranks >= self.ranks.start) & (ranks < self.ranks.stop)]):
                yield block.movable().take(ours)
        if seen != len(self.numbering):
            raise self._other_rows()

    def _other_rows(self) -> ValueError:
        return ValueError(
            f"split divided {len(self.numbering)} rows, but the dataset now has other rows. "
            "Split before any step that keeps different rows in each epoch."
        )


class OriginList(Part):
    """Gives no rows, and adds the child's origins, less ``base``, to ``found``."""

    def __init__(self, child: Rows, base: int, found: list[np.ndarray]) -> None:
        super().__init__(child)
        self.base, self.found = base, found

    def blocks(self, run: Run, epoch: int) -> Iterator[Block]:
        self.found += (b.origins % STAND_IN - self.base for b in self.child.blocks(run, epoch))
        yield from ()


class Checksums:
    """A checksum of each value of an iterable, whose rows can be told apart by nothing else."""

    def __init__(self, label: str) -> None:
        self._label = label
        self.passes: list[list[np.ndarray]] = []  # read while the dataset is split
        self._steady: tuple[np.ndarray, np.ndarray] | None = None  # columns, and their checksums

    def compare_passes(self) -> None:
        """Find the columns that every pass gave alike. They must say which row is which."""
        passes, self.passes = [np.concatenate(each) for each in self.passes if each], []
        if len(passes) < 2:  # a cache stands in for it
            return
        count = min(map(len, passes))
        first, *others = (each[:count] for each in passes)
        steady = np.logical_and.reduce([_agree(first, other).all(axis=0) for other in others])
        sound = first[(first != _UNKNOWN).all(axis=1)][:, steady]
        if not steady.all() and len(np.unique(sound, axis=0)) < len(sound):
            raise self._error()
        self._steady = steady, max(passes, key=len)[:, steady]

    def verify(self, start: int, checksums: np.ndarray) -> None:
        if self._steady is not None:
            steady, known = self._steady[0], self._steady[1][start : start + len(checksums)]
            if not _agree(known, checksums[: len(known), steady]).all():
                raise self._error()

    def _error(self) -> Exception:
        return final(
            ValueError(
                f"split cannot tell the rows of {self._label} apart, because it gives other values "
                "or another order in each pass. Its parts would overlap. Yield the rows in one "
                "order and unchanged, and then shuffle and map after split."
            )
        )


def _agree(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    return (one == other) | (one == _UNKNOWN) | (other == _UNKNOWN)


class _Checked(UnaryStream):
    """Records the checksums of an iterable's rows, or checks them against the record."""

    def __init__(self, child: Rows, checksums: Checksums, records: bool) -> None:
        super().__init__(child)
        self.checksums, self.records = checksums, records

    def blocks(self, run: Run, epoch: int) -> Iterator[Block]:
        seen, recorded = 0, list[np.ndarray]()
        if self.records:
            self.checksums.passes.append(recorded)
        for block in self.child.blocks(run, epoch):
            values = [[*map(_checksum, columns.each_row(c))] for c in block.columns.values()]
            found = np.where(block.origins < STAND_IN, values, _UNKNOWN).T
            if self.records:
                recorded.append(found)
            else:
                self.checksums.verify(seen, found)
            seen += len(block)
            yield block


def _checksum(value: object) -> int:
    """Hash a value without a scalar's dtype or text's width, which may differ between blocks."""
    if isinstance(value, dict):
        return zlib.crc32(repr([(key, _checksum(item)) for key, item in value.items()]).encode())
    array = np.asarray(value)
    if array.ndim and array.dtype.kind in "biufc":
        return zlib.crc32(array.tobytes())
    item = array.tolist()
    return zlib.crc32(
        ascii(int(item) if type(item) is float and item.is_integer() else item).encode()
    )


def iterables_in(rows: Rows) -> list[Iterated]:
    return [plan for plan in rows.walk() if isinstance(plan, Iterated)]


def checked(rows: Rows, checksums: Sequence[Checksums], seed: OrderSeed, records: bool) -> Rows:
    """Returns ``rows`` with each iterable drawing from ``seed`` and held to its checksums."""
    theirs = dict(zip(iterables_in(rows), checksums, strict=True))

    def rewritten(plan: Rows) -> Rows:
        if isinstance(plan, Iterated):
            source = copy.copy(plan)
            source.seed = seed
            return _Checked(source, theirs[plan], records)
        return plan.with_children(map(rewritten, plan.children)) if iterables_in(plan) else plan

    return rewritten(rows)
