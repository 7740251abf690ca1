"""Samplers choose a source's rows and their order.

``num_samples`` keeps at most that many rows, and never makes an epoch longer than it would be.
"""

from __future__ import annotations

import copy
import functools
import zlib
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mploader import checks, config
from mploader.columns.columns import bounds_of
from mploader.declared import Declared, Option
from mploader.plan import orders
from mploader.plan.base import OrderSeed
from mploader.plan.orders import Order
from mploader.plan.replay import Replay, is_one_shot
from mploader.ranks import Place


class Shuffle(Option):
    r"""What a source of files shuffles in each epoch. A member's name works too.

    Attributes:
        FALSE: Nothing.
        FILES: The order of the files, and not the rows in each.
        GLOBAL: All rows of all files.
        INFILE: The rows in each file, and not the order of the files.
        PARTIAL: The rows in each stretch of a million, and not the order of the stretches.
        ADAPTIVE: The same as ``GLOBAL``, which needs no memory at any size.
        BLOCKS: Blocks of neighbouring rows, and then the rows in a window of many blocks, so that a
            rank reads only its own. Files at a URL are shuffled so in place of ``GLOBAL``.

    Example:
        >>> for name in "ab":
        ...     with open(f"{name}.txt", "w") as file:
        ...         print(name + "1", name + "2", sep="\n", file=file)
        >>> lines = ml.TextFileDataset("*.txt", shuffle=ml.Shuffle.FILES)
        >>> "".join(str(line) for (line,) in lines) in ("a1a2b1b2", "b1b2a1a2")
        True
    """

    FALSE, FILES, GLOBAL, INFILE, PARTIAL, ADAPTIVE, BLOCKS = range(7)


PARTIAL_ROWS = 1_000_000


def shuffle_mode(shuffle: Shuffle | bool | str) -> Shuffle:
    """The mode that a ``shuffle`` argument stands for."""
    if isinstance(shuffle, bool | np.bool_):
        return Shuffle.GLOBAL if shuffle else Shuffle.FALSE
    return Shuffle.GLOBAL if (mode := Shuffle(shuffle)) is Shuffle.ADAPTIVE else mode


def row_shuffle_mode(shuffle: Shuffle | bool) -> Shuffle:
    """The mode for rows that are not read in blocks."""
    if (mode := shuffle_mode(shuffle)) is Shuffle.BLOCKS:
        raise ValueError(
            "Shuffle.BLOCKS is for the shuffle argument of Parquet, Arrow, WebDataset, TFRecord, "
            "JSON lines and text datasets"
        )
    return mode


def shuffled(size: int, seed: OrderSeed, partial: bool) -> Order:
    """A new order of ``size`` rows in each epoch, of all or as in ``Shuffle.PARTIAL``."""
    if partial and size > PARTIAL_ROWS:
        return orders.ShuffledChunks(size, PARTIAL_ROWS, seed)
    return orders.permutation(size, seed)


@dataclass(frozen=True)
class Population:
    """What a sampler chooses from. ``labels`` gives every row's value in a column."""

    size: int
    seed: OrderSeed
    labels: Callable[[str], np.ndarray]
    first_rules: bool = False  # see ``Context``
    source: object = None  # if these are its rows
    is_repeated: bool = False


class Sampler(Declared, abstract=True):
    """The base of all samplers, which choose a source's rows and their order.

    Subclass it with an ``__iter__`` that yields row numbers below ``self.dataset_size``. That is
    called anew for each epoch, in the training process.

    Args:
        num_samples: The most rows to keep. It never makes an epoch longer. None or 0 keeps all.

    Attributes:
        dataset_size: The number of rows to choose from. It is set before ``__iter__`` is called.

    Example:
        >>> class Backwards(ml.Sampler):
        ...     def __iter__(self):
        ...         return reversed(range(self.dataset_size))
        >>> [int(n) for (n,) in ml.NumpySlicesDataset(range(5), sampler=Backwards(num_samples=3))]
        [4, 3, 2]
    """

    num_samples: int | None = None
    child_sampler: Sampler | None = None
    dataset_size = 0
    shared_seed: int | None = None  # of a sampler that shards: the order's, on every rank

    def __init__(self, num_samples: int | None = None) -> None:
        self.num_samples = checks.optional_integer("num_samples", num_samples) or None

    def __iter__(self) -> Iterator[int]:
        raise NotImplementedError(f"{type(self).__name__} must define __iter__")

    def reset(self) -> None:
        """Do nothing. It is called after each complete epoch, for a subclass to override."""

    def add_child(self, sampler: Sampler | Iterable[int]) -> None:
        """Let another sampler choose first, so that this one chooses among its rows.

        Args:
            sampler: A ``Sampler``, or an iterable of row numbers.

        Raises:
            ValueError: If this sampler has a child already, or would become its own descendant.

        Example:
            >>> sampler = ml.SequentialSampler(num_samples=2)
            >>> sampler.add_child(ml.SubsetSampler([9, 7, 5]))
            >>> [int(n) for (n,) in ml.NumpySlicesDataset(range(10), sampler=sampler)]
            [9, 7]
        """
        child = as_sampler(sampler)
        if any(link is self for link in child.chain()):
            raise ValueError("a sampler cannot be its own descendant")
        if self.child_sampler is not None:
            raise ValueError("this sampler has a child already; add the new one to that child")
        self.child_sampler = child
        config.change()

    def get_child(self) -> Sampler | None:
        """Return the sampler that chooses before this one, or None."""
        return self.child_sampler

    def get_num_samples(self) -> int | None:
        """Return the smallest ``num_samples`` of this sampler and its children, or None."""
        return min((s.num_samples for s in self.chain() if s.num_samples), default=None)

    def is_shuffled(self) -> bool:
        """Return whether it or a child is a built-in sampler that gives a random order."""
        return any(isinstance(s, BuiltinSampler) and s.shuffles for s in self.chain())

    def is_sharded(self) -> bool:
        """Return whether it or a child keeps only one rank's share."""
        return any(sampler.shared_seed is not None for sampler in self.chain())

    def is_users(self) -> bool:
        """Whether it or a child runs your own code."""
        return not all(isinstance(sampler, BuiltinSampler) for sampler in self.chain())

    def picks_at_random(self) -> bool:
        """Whether a built-in sampler of the chain gives other rows in each epoch."""
        shuffled = False
        for link in self.chain():
            if isinstance(link, BuiltinSampler):
                picks_by_position = shuffled and not link.keeps_every_row()
                shuffled = shuffled or link.shuffles
                if link.draws or picks_by_position or (shuffled and link.num_samples):
                    return True
        return False

    def can_go_on_uncounted(self) -> bool:
        """Whether it can give passes without end over a source that has not counted its rows."""
        return False

    def only_reorders(self) -> bool:
        """Whether the chain gives each row once."""
        return all(
            isinstance(link, BuiltinSampler) and link.keeps_every_row() and not link.num_samples
            for link in self.chain()
        )

    def chain(self) -> list[Sampler]:
        """The samplers in the order that they choose: this one last."""
        return [*(self.child_sampler.chain() if self.child_sampler is not None else []), self]


class IterSampler(Sampler):
    """A sampler of the row numbers that an iterable yields, such as one of torch's samplers.

    Args:
        sampler: The iterable. It is iterated anew in each epoch, and the numbers of a generator
            object are kept so that they can be repeated.
        num_samples: The most rows to keep. It never makes an epoch longer. None or 0 keeps all.

    Example:
        >>> sampler = ml.IterSampler(n * n for n in range(4))
        >>> [int(n) for (n,) in ml.NumpySlicesDataset(range(10), sampler=sampler)]
        [0, 1, 4, 9]
    """

    def __init__(self, sampler: Iterable[int], num_samples: int | None = None) -> None:
        super().__init__(num_samples)
        self.sampler = sampler
        self._replay = Replay(sampler) if is_one_shot(sampler) else None

    def __iter__(self) -> Iterator[int]:
        given: Any = self._replay or self.sampler
        return iter(given) if isinstance(given, Iterable) else (given[n] for n in range(len(given)))


class BuiltinSampler(Sampler, abstract=True):
    """A sampler whose order is a function of position, so any worker can compute any part."""

    shuffles = False
    partial = False  # it shuffles only within stretches
    draws = False  # which rows it gives is random too, and not only their order

    @abstractmethod
    def order(self, population: Population) -> Order:
        """Return the rows that it chooses, as an order that can be computed for any epoch.

        Args:
            population: The number of rows to choose from, their labels and the seed.
        """

    def _shuffle_as(self, shuffle: Shuffle | bool) -> None:
        mode = row_shuffle_mode(shuffle)
        self.shuffles, self.partial = mode is not Shuffle.FALSE, mode is Shuffle.PARTIAL

    def keeps_every_row(self) -> bool:
        """Whether ``order`` has each row once."""
        return False

    def unshuffled(self) -> BuiltinSampler:
        """A sampler of the same rows, in the source's order."""
        if self.draws:
            raise ValueError(
                f"{type(self).__name__} draws rows at random, so they cannot come in order. Leave "
                "out the sampler, or shuffle=False."
            )
        twin = copy.copy(self)
        twin.shuffles = False
        return twin

    def settings(self) -> list[object]:
        """Equal for samplers that give one population the same order, ``num_samples`` aside."""
        if self.keeps_every_row():
            return ["partly shuffled" if self.partial else "shuffled"] * self.shuffles
        ignored = ("_given", "child_sampler", "num_samples", "dataset_size")
        values = [_summary(value) for name, value in vars(self).items() if name not in ignored]
        return [type(self).__name__, *values]

    @classmethod
    def from_mindspore(cls, saved: dict[str, Any], dialect: str) -> dict[str, Any]:
        if "shuffle_mode" in saved:
            saved["shuffle"] = bool(saved.pop("shuffle_mode"))
        return {k: v for k, v in saved.items() if k not in ("even_dist", "reshuffle_each_epoch")}


def _summary(value: object) -> object:
    if isinstance(value, _Followed):
        value = value.array
    if isinstance(value, list | tuple):
        return [*map(_summary, value)]
    return zlib.crc32(value.tobytes()) if isinstance(value, np.ndarray) else value


class _Followed:
    """An array made of the user's list, array or tensor, and made again when that has changed."""

    def __init__(self, given: object, convert: Callable[[object], np.ndarray]) -> None:
        self._given, self._convert = given, convert
        self._array = convert(given)
        self._checksum = _summary(np.asarray(given))

    @property
    def array(self) -> np.ndarray:
        if (checksum := _summary(np.asarray(self._given))) != self._checksum:
            self._array, self._checksum = self._convert(self._given), checksum
        return self._array


def _is_sequence(given: object) -> bool:
    return hasattr(given, "__getitem__") and hasattr(given, "__len__")


def as_sampler(given: Any) -> Sampler:
    if isinstance(given, Sampler):
        return given
    if isinstance(given, list | tuple | range | np.ndarray | int):
        return SubsetSampler([given] if isinstance(given, int) else given)
    if not (isinstance(given, Iterable) or _is_sequence(given)) or isinstance(given, str):
        raise TypeError(f"sampler must be a Sampler or an iterable of row numbers, not {given!r}")
    return IterSampler(given)


def row_numbers(name: str, values: object, size: int | None = None) -> np.ndarray:
    """Return ``values`` as a new int64 vector, each of them below ``size``."""
    array = np.array(values)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(f"{name} must give integer row numbers, but gave {values!r:.100}")
    if (wrong := array[(array < 0) | (array >= (np.inf if size is None else size))]).size:
        allowed = "they start at 0" if size is None else f"there are {size} rows"
        raise IndexError(f"{name} gave the row number {wrong[0]}, but {allowed}")
    return array.astype(np.int64, copy=False)


class SequentialSampler(BuiltinSampler):
    """A sampler of the rows in their own order.

    Args:
        start_index: The row to start from, by default 0.
        num_samples: The most rows to keep. It never makes an epoch longer. None or 0 keeps all.

    Raises:
        IndexError: In the loop, if ``start_index`` is past the last row.

    Example:
        >>> sampler = ml.SequentialSampler(start_index=2, num_samples=3)
        >>> [int(n) for (n,) in ml.NumpySlicesDataset(range(10), sampler=sampler)]
        [2, 3, 4]
    """

    def __init__(self, start_index: int | None = None, num_samples: int | None = None) -> None:
        super().__init__(num_samples)
        self.start_index = checks.optional_integer("start_index", start_index) or 0

    def keeps_every_row(self) -> bool:
        return not self.start_index

    def order(self, population: Population) -> Order:
        if self.start_index and self.start_index >= population.size:
            raise IndexError(
                f"start_index is {self.start_index}, but there are {population.size} rows"
            )
        return orders.Span(self.start_index, population.size - self.start_index)


class RandomSampler(BuiltinSampler):
    """A sampler of each row once, in a new random order for each epoch.

    Args:
        replacement: True makes as many independent draws instead, so a row may come twice.
        num_samples: The most rows to keep. It never makes an epoch longer. None or 0 keeps all.
        shuffle: False or ``Shuffle.FALSE`` gives the rows in their own order.

    Raises:
        ValueError: If ``replacement`` is asked for without ``shuffle``.

    Example:
        >>> rows = ml.NumpySlicesDataset(range(100), sampler=ml.RandomSampler(num_samples=10))
        >>> len({int(n) for (n,) in rows})
        10
    """

    def __init__(
        self,
        replacement: bool = False,
        num_samples: int | None = None,
        shuffle: Shuffle | bool = Shuffle.GLOBAL,
    ) -> None:
        super().__init__(num_samples)
        self.replacement = checks.flag("replacement", replacement)
        self._shuffle_as(shuffle)
        if self.replacement and not self.shuffles:
            raise ValueError("drawing with replacement is random; leave shuffle as it is")
        self.draws = self.replacement

    def keeps_every_row(self) -> bool:
        return not self.replacement

    def order(self, population: Population) -> Order:
        size = population.size
        if self.replacement:
            return orders.Drawn(size, population.seed, lambda u: (u * size).astype(np.int64))
        if self.shuffles:
            return shuffled(size, population.seed, self.partial)
        return orders.Span(0, size)


class SubsetSampler(BuiltinSampler):
    """A sampler of the listed rows, in the order that they are listed.

    Args:
        indices: The row numbers, which may repeat. A change to them shows in the next epoch.
        num_samples: The most rows to keep. It never makes an epoch longer. None or 0 keeps all.

    Raises:
        IndexError: If a number is negative or, in the loop, past the last row.

    Example:
        >>> rows = ml.NumpySlicesDataset(["a", "b", "c"], sampler=ml.SubsetSampler([2, 0, 2]))
        >>> [str(letter) for (letter,) in rows]
        ['c', 'a', 'c']
    """

    def __init__(self, indices: Iterable[int], num_samples: int | None = None) -> None:
        super().__init__(num_samples)
        self.indices = indices

    @property
    def indices(self) -> np.ndarray:
        """The row numbers. A change to them, or to what was given, shows in the next epoch."""
        return self._indices.array

    @indices.setter
    def indices(self, indices: Iterable[int]) -> None:
        listed = indices if isinstance(indices, Sequence | np.ndarray) else list(indices)
        self._indices = _Followed(listed, functools.partial(row_numbers, type(self).__name__))

    def arguments(self) -> dict[str, Any]:
        return super().arguments() | {"indices": self.indices.tolist()}

    def order(self, population: Population) -> Order:
        count = len(row_numbers(type(self).__name__, self.indices, population.size))
        listed = orders.Listed(count, self.indices.copy())
        if self.shuffles:
            return orders.Composed(orders.permutation(count, population.seed), listed)
        return listed


class SubsetRandomSampler(SubsetSampler):
    """A sampler of the listed rows, in a new random order for each epoch.

    Args:
        indices: The row numbers, which may repeat. A change to them shows in the next epoch.
        num_samples: The most rows to keep. It never makes an epoch longer. None or 0 keeps all.

    Raises:
        IndexError: If a number is negative or, in the loop, past the last row.

    Example:
        >>> rows = ml.NumpySlicesDataset(range(10), sampler=ml.SubsetRandomSampler([8, 2, 5]))
        >>> sorted(int(n) for (n,) in rows)
        [2, 5, 8]
    """

    shuffles = True


def _weights(given: object) -> np.ndarray:
    weights = np.array(given, np.float64, ndmin=1)
    if weights.ndim != 1 or not (np.isfinite(weights) & (weights >= 0)).all() or not weights.any():
        raise ValueError(
            f"weights must be finite, not negative and not all 0, but are {given!r:.100}"
        )
    return weights


class WeightedRandomSampler(BuiltinSampler):
    """A sampler that draws row ``i`` in proportion to ``weights[i]``.

    Args:
        weights: A weight for each row, which need not add up to 1. A row of weight 0, or past the
            last weight, never comes. A change to them shows in the next epoch.
        num_samples: The most rows to keep. It never makes an epoch longer. None or 0 keeps all.
        replacement: With True, an epoch has as many draws as the source has rows. With False, each
            row of some weight comes once, and heavier ones tend to come first.

    Raises:
        ValueError: If a weight is negative or not finite, or all are 0. In the loop, if there are
            more weights than rows.

    Example:
        >>> sampler = ml.WeightedRandomSampler([0, 5, 0])
        >>> [str(letter) for (letter,) in ml.NumpySlicesDataset(["a", "b", "c"], sampler=sampler)]
        ['b', 'b', 'b']
    """

    shuffles = draws = True

    def __init__(
        self, weights: Sequence[float], num_samples: int | None = None, replacement: bool = True
    ) -> None:
        super().__init__(num_samples)
        self.weights = weights
        self.replacement = checks.flag("replacement", replacement)

    @property
    def weights(self) -> np.ndarray:
        """The weights. A change to them, or to what was given, shows in the next epoch."""
        return self._weights.array

    @weights.setter
    def weights(self, weights: Sequence[float]) -> None:
        self._weights = _Followed(weights, _weights)

    def order(self, population: Population) -> Order:
        weights = _weights(self.weights)
        if len(weights) > population.size:
            raise ValueError(f"there are {len(weights)} weights for {population.size} rows")
        rows = np.flatnonzero(weights)
        weights = weights[rows] / weights.max()
        if self.replacement:
            ends = np.cumsum(weights)
            inner = ends[:-1] / ends[-1]
            return orders.Drawn(
                population.size, population.seed, lambda u: rows[inner.searchsorted(u, "right")]
            )

        def race(rng: np.random.Generator) -> np.ndarray:
            """Exponential clocks ring in the order of successive weighted draws."""
            return rows[np.argsort(rng.exponential(size=len(rows)) / weights)]

        return orders.Listed(len(rows), orders.PerEpoch(population.seed, race))


class PKSampler(BuiltinSampler):
    """A sampler of the same number of random rows from each class.

    Args:
        num_val: The rows of each class. A class with too few repeats them.
        num_class: The number of classes, chosen at random in each epoch. By default all are taken.
        shuffle: Whether all the rows are mixed. If not, the classes come in order.
        class_column: The column that holds each row's class.
        num_samples: The most rows to keep. It never makes an epoch longer. None or 0 keeps all.

    Raises:
        ValueError: In the loop, if there are fewer classes than ``num_class``.

    Example:
        >>> rows = ml.NumpySlicesDataset({"label": [1, 1, 1, 1, 0]}, sampler=ml.PKSampler(2))
        >>> [int(label) for (label,) in rows]
        [0, 0, 1, 1]
    """

    draws = True

    def __init__(
        self,
        num_val: int,
        num_class: int | None = None,
        shuffle: bool = False,
        class_column: str = "label",
        num_samples: int | None = None,
    ) -> None:
        super().__init__(num_samples)
        self.num_val = checks.integer("num_val", num_val, 1)
        self.num_class = checks.optional_integer("num_class", num_class, 1)
        self.shuffles, self.class_column = checks.flag("shuffle", shuffle), class_column

    def order(self, population: Population) -> Order:
        labels = population.labels(self.class_column)
        _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
        count, each, shuffles = self.num_class or len(sizes), self.num_val, self.shuffles
        if count > len(sizes):
            raise ValueError(f"num_class is {count}, but there are {len(sizes)} classes")

        def choose(rng: np.random.Generator) -> np.ndarray:
            mixed = rng.permutation(len(classes))
            by_class = mixed[np.argsort(classes[mixed], kind="stable")]
            chosen = np.sort(rng.permutation(len(sizes))[:count])[:, None]
            rows = by_class[bounds_of(sizes)[chosen] + np.arange(each) % sizes[chosen]].ravel()
            return rng.permutation(rows) if shuffles else rows

        return orders.Listed(count * each, orders.PerEpoch(population.seed, choose))


class DistributedSampler(BuiltinSampler):
    """A sampler of one rank's share: every ``num_shards``-th row, from ``shard_id``.

    It wraps round to the first rows, so that the shards are equal.

    Args:
        num_shards: The number of ranks that divide the rows.
        shard_id: This rank's number, from 0.
        shuffle: Whether the rows get a new random order in each epoch, before they are divided.
        num_samples: The most rows to keep in this shard. None or 0 keeps all.
        offset: At 0 or more nothing wraps, and position ``p`` goes to shard
            ``(p + offset) % num_shards``.
        seed: The order follows it and the epoch, and not ``config.set_seed``, which ranks may give
            different values. It must be the same on all ranks.

    Example:
        >>> def share(rank):
        ...     sampler = ml.DistributedSampler(2, rank, shuffle=False)
        ...     return [int(n) for (n,) in ml.NumpySlicesDataset(range(5), sampler=sampler)]
        >>> share(0), share(1)
        ([0, 2, 4], [1, 3, 0])
    """

    def __init__(
        self,
        num_shards: int,
        shard_id: int,
        shuffle: Shuffle | bool = True,
        num_samples: int | None = None,
        offset: int = -1,
        seed: int = 0,
    ) -> None:
        super().__init__(num_samples)
        self.num_shards = checks.integer("num_shards", num_shards, 1)
        self.shard_id = checks.integer("shard_id", shard_id, 0, num_shards - 1)
        self._shuffle_as(shuffle)
        self.offset = checks.integer("offset", offset, -1, num_shards)
        self.shared_seed = checks.integer("seed", seed)

    def keeps_every_row(self) -> bool:
        return self.num_shards == 1

    def _share(self) -> tuple[Place, str]:
        """Return its turn in each round, and what becomes of the last round if that is short."""
        rank = (self.shard_id - max(self.offset, 0)) % self.num_shards
        return Place(rank, self.num_shards), "pad" if self.offset < 0 else "exact"

    def order(self, population: Population) -> Order:
        shard = orders.Share(size := population.size, *self._share())
        if self.shuffles:
            return orders.Composed(shard, shuffled(size, population.seed, self.partial))
        return shard
