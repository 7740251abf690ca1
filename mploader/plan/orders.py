"""Orders: which row is at each position. They are arithmetic where they can be, not arrays."""

from __future__ import annotations

import contextlib
import functools
from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numpy as np

from mploader.kernels.rows import feistel
from mploader.plan.base import ENDLESS, OrderSeed
from mploader.randomness.draws import scramble, unit_floats
from mploader.ranks import Place
from mploader.workers import system

T = TypeVar("T")
_LARGEST_ARRAY = 1 << 12  # up to here, shuffling a whole array is quicker than computing
KERNEL_LENGTH = 1 << 15  # a shorter shuffle would not win back the time that LLVM takes to load
_MOST_KEPT_BYTES = 64 << 20


class Order:
    """Says which row is at each of ``length`` positions, in each epoch."""

    length: int

    @abstractmethod
    def rows(self, positions: np.ndarray, epoch: int) -> np.ndarray: ...

    def unsharded(self, positions: np.ndarray) -> np.ndarray:
        """Returns the positions as they were before any sharding, so different on every rank."""
        return positions

    def prefix(self, delivered: int) -> int | None:
        """Returns how many rows all ranks have had once each has had this many of its share."""
        return None

    def after(self, prefix: int) -> Order:
        """Returns this rank's share of the rows after that prefix."""
        raise NotImplementedError


class PerEpoch(Generic[T]):
    """Builds arrays from each epoch's seed. It keeps the last two, or more if epochs come mixed."""

    def __init__(self, seed: OrderSeed, build: Callable[[np.random.Generator], T]) -> None:
        self._seed, self._build = seed, build
        self._kept: OrderedDict[int, T] = OrderedDict()
        self._latest = 0

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_kept": OrderedDict()}

    def __call__(self, epoch: int) -> T:
        value = (kept := self._kept).get(epoch)
        if value is None:
            value = self._build(np.random.default_rng(self._seed.at(epoch)))
            # Those are the passes of a repeat, with a shuffle after it.
            mixed, self._latest = epoch < self._latest, max(epoch, self._latest)
            grows = len(kept) < 2 or (mixed and len(kept) * _nbytes(value) < _MOST_KEPT_BYTES)
            if not grows:
                with contextlib.suppress(KeyError):  # another thread has emptied it
                    kept.popitem(last=False)
            kept[epoch] = value
        return value


def _nbytes(arrays: Any) -> int:
    return sum(map(_nbytes, arrays)) if isinstance(arrays, list | tuple) else arrays.nbytes + 256


class Span(Order):
    """Gives ``length`` consecutive rows from ``start``."""

    def __init__(self, start: int, length: int) -> None:
        self.start, self.length = start, length

    def rows(self, positions: np.ndarray, epoch: int) -> np.ndarray:
        return positions + self.start


class Strided(Order):
    """Every ``stride``-th of ``total`` rows from ``start``, wrapping to the first row."""

    def __init__(self, total: int, start: int, stride: int, length: int) -> None:
        self.total, self.start, self.stride, self.length = total, start, stride, length

    def rows(self, positions: np.ndarray, epoch: int) -> np.ndarray:
        return self.unsharded(positions) % self.total

    def unsharded(self, positions: np.ndarray) -> np.ndarray:
        return self.start + positions * self.stride


def share_length(rows: int, place: Place, remainder: str) -> int:
    """How many of ``rows`` a rank gets, if the ``remainder`` is "pad", "drop" or "exact"."""
    if rows == ENDLESS:
        return rows
    extra = {"pad": place.world - 1, "drop": 0, "exact": place.world - 1 - place.rank}[remainder]
    return (rows + extra) // place.world


class Share(Strided):
    """One rank's shard: its turns at the rows from ``first`` on.

    If it ``wraps``, padding starts again at the first row. Otherwise it runs past the last.
    """

    def __init__(self, rows: int, place: Place, remainder: str, first: int = 0, wraps: bool = True):
        length = share_length(rows if rows == ENDLESS else rows - first, place, remainder)
        super().__init__(rows if wraps else ENDLESS, first + place.rank, place.world, length)
        self.rows_in_all, self.place, self.remainder = rows, place, remainder
        self.first, self.wraps = first, wraps

    def prefix(self, delivered: int) -> int | None:
        return min(self.first + delivered * self.stride, self.rows_in_all)

    def after(self, prefix: int) -> Share:
        return Share(self.rows_in_all, self.place, self.remainder, prefix, self.wraps)


class Listed(Order):
    """The rows in an array, which is fixed or made for each epoch."""

    def __init__(self, length: int, array: np.ndarray | Callable[[int], np.ndarray]) -> None:
        self.length, self.array = length, array

    def rows(self, positions: np.ndarray, epoch: int) -> np.ndarray:
        return (self.array(epoch) if callable(self.array) else self.array)[positions]


class Drawn(Order):
    """Independent draws. ``pick`` turns floats in [0, 1) into rows."""

    def __init__(self, length: int, seed: OrderSeed, pick: Callable[[np.ndarray], np.ndarray]):
        self.length, self.seed, self.pick = length, seed, pick

    def rows(self, positions: np.ndarray, epoch: int) -> np.ndarray:
        return self.pick(unit_floats(scramble(positions, self.seed.at(epoch))))


class Composed(Order):
    """Lets ``outer`` pick among the positions of ``inner``."""

    def __init__(self, outer: Order, inner: Order) -> None:
        self.outer, self.inner, self.length = outer, inner, outer.length

    def rows(self, positions: np.ndarray, epoch: int) -> np.ndarray:
        return self.inner.rows(self.outer.rows(positions, epoch), epoch)

    def unsharded(self, positions: np.ndarray) -> np.ndarray:
        return self.inner.unsharded(self.outer.unsharded(positions))

    def prefix(self, delivered: int) -> int | None:
        return self.outer.prefix(delivered)

    def after(self, prefix: int) -> Order:
        return Composed(self.outer.after(prefix), self.inner)


class _Tables:
    """One epoch's arguments for ``feistel.scrambled``, about ``sqrt(length)`` long."""

    def __init__(self, length: int, rng: np.random.Generator) -> None:
        bits = length.bit_length() // 2
        lows, highs = 1 << bits, -(-length // (1 << bits))
        noise = rng.bit_generator.random_raw((feistel.ROUNDS, highs + lows)).view(np.int64)
        masks, shifts = noise[:, :highs] & lows - 1, noise[:, highs:] % highs
        wrapped = np.arange(2 * highs) % highs
        self.arguments = bits, wrapped, masks, shifts
        self.nbytes = wrapped.nbytes + masks.nbytes + shifts.nbytes
        self.for_the_kernel = np.array([bits, *map(system.address, (wrapped, *masks, *shifts))])


class _Feistel(Order):
    """A permutation computed index by index.

    Indices that land past the end, about one in ``sqrt(length)``, go round again.
    """

    def __init__(self, length: int, seed: OrderSeed) -> None:
        self.length, self.tables = length, PerEpoch(seed, functools.partial(_Tables, length))

    def rows(self, positions: np.ndarray, epoch: int) -> np.ndarray:
        tables = self.tables(epoch)
        if self.length >= KERNEL_LENGTH:
            from mploader.kernels.rows.shuffling import shuffle

            rows, table = positions.astype(np.int64), system.address(tables.for_the_kernel)
            shuffle()(system.address(rows), len(rows), self.length, table)
            return rows
        rows = feistel.scrambled(positions, *tables.arguments)
        if (outside := np.flatnonzero(rows >= self.length)).size:
            rows[outside] = self.rows(rows[outside], epoch)
        return rows


def permutation(length: int, seed: OrderSeed) -> Order:
    """Return an order that gives each of ``length`` rows once, and is new in every epoch."""
    if length > _LARGEST_ARRAY:
        return _Feistel(length, seed)
    return Listed(length, PerEpoch(seed, lambda rng: rng.permutation(length)))


class ShuffledChunks(Order):
    """Shuffles the rows within each chunk of ``size``, and keeps the chunks in order."""

    def __init__(self, length: int, size: int, seed: OrderSeed) -> None:
        self.length, self.size = length, size
        self.whole, self.last = permutation(size, seed), permutation(length % size, seed)

    def rows(self, positions: np.ndarray, epoch: int) -> np.ndarray:
        inside, is_last = positions % self.size, positions >= self.length - self.last.length
        rows = positions - inside + self.whole.rows(inside, epoch)
        if is_last.any():
            rows[is_last] = self.length - self.last.length + self.last.rows(inside[is_last], epoch)
        return rows


def sorted_rows(order: Order) -> Listed:
    """The rows of an order that is the same in every epoch, from the lowest to the highest."""
    rows = order.rows(np.arange(order.length), 0) if order.length else np.zeros(0, np.int64)
    return Listed(order.length, np.sort(rows))


def first(order: Order, count: int | None) -> Order:
    """Return at most ``count`` positions of ``order``."""
    return order if count is None or count >= order.length else Composed(Span(0, count), order)
