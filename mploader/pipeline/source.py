"""The dataset at the start of a pipeline."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

from mploader import checks
from mploader.columns import columns
from mploader.declared import Declared
from mploader.pipeline import projection
from mploader.pipeline.dataset import Dataset
from mploader.pipeline.sampling import sampled
from mploader.pipeline.steps import Step
from mploader.plan import build
from mploader.plan.base import Context, Rows
from mploader.plan.source import Read, Source
from mploader.samplers import (
    DistributedSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    Shuffle,
    as_sampler,
    row_shuffle_mode,
)
from mploader.workers.terminal import escape_error


def _escaping(construct: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(construct)
    def escaping(*args: object, **kwargs: object) -> None:
        try:
            construct(*args, **kwargs)
        except Exception as error:
            escape_error(error)
            raise

    return escaping


class RootDataset(Dataset, Declared, abstract=True):
    """A dataset made by a constructor. Subclasses define ``_plan``."""

    recognition_rank = 0  # higher for a source that many folders would fit
    _first_sampler: Sampler | None = None  # the one that the constructor's arguments make

    def __init_subclass__(cls, abstract: bool = False) -> None:
        super().__init_subclass__(abstract)
        reads_files = sum("from_path" in vars(base) for base in cls.__mro__) > 1
        if reads_files and "__init__" in vars(cls):  # its errors name the files that it finds
            cls.__init__ = _escaping(cls.__init__)  # type: ignore[method-assign]

    @property
    def _step(self) -> Step:  # type: ignore[override]
        return Step(self.saved_as, type(self).__init__, self._given)

    def __getitem__(self, index: int) -> list[Any]:
        """Return the row at a position of the next loop, which is not used up.

        Args:
            index: The position. A negative one counts from the end.

        Raises:
            IndexError: If there is no such position.
            TypeError: If the source can only be iterated.

        Example:
            >>> ml.NumpySlicesDataset({"n": [5, 6, 7]}, shuffle=False)[1]
            [array(6)]
        """
        position, context = operator.index(index), self._context(probing=True)
        plan = self._plan(context)
        if (length := plan.length) is None:
            raise TypeError(f"this {type(self).__name__} can only be iterated, and not indexed")
        if not -length <= position < length:
            raise IndexError(f"there is no row {index} among {length}")
        row = build.window(plan, position % length, 1)
        with self._inline(True), closing(self._session(context, row)) as session:
            block = next(session.blocks(self._epochs.upcoming(self)))
            return [columns.rows(block.columns[name])[0] for name in self._columns]

    @classmethod
    def from_path(cls, path: Path) -> Dataset | None:
        """Return a dataset with default arguments if ``path`` holds this kind of data, else None.

        The command line asks every source, in order of ``recognition_rank``.

        Args:
            path: The file or folder to look at.
        """
        return None


class SourceDataset(RootDataset):
    """A dataset of the rows of a ``Source``, by default in a new random order for each epoch.

    Args:
        source: A ``Source``, or any object with its ``__len__`` and ``open``.
        column_names: The names of the columns. It is needed only if the source has no ``columns``.
        num_samples: The most rows in an epoch, counted after sharding. None or 0 keeps all.
        num_parallel_workers: The pipeline's workers, or 0 to run in this process. The largest
            number in a pipeline wins, and by default ``config`` decides.
        shuffle: Whether each epoch has a new random order. By default it has.
        sampler: A ``Sampler``, or row numbers, to use in place of ``shuffle`` and the shards.
        num_shards: The number of ranks that divide the rows, as ``DistributedSampler`` does.
        shard_id: The share that this rank reads, from 0. Give it with ``num_shards``.

    Raises:
        TypeError: If ``source`` lacks ``__len__`` or ``open``.
        ValueError: If ``sampler`` is given with ``shuffle`` or ``num_shards``.

    Example:
        >>> class Squares:
        ...     def __len__(self):
        ...         return 6
        ...
        ...     def open(self):
        ...         return lambda rows: {"square": rows**2}
        >>> odd = ml.SourceDataset(Squares(), "square", shuffle=False, num_shards=2, shard_id=1)
        >>> [int(square) for (square,) in odd]
        [1, 9, 25]
    """

    def __init__(
        self,
        source: Source,
        column_names: checks.Names | None = None,
        num_samples: int | None = None,
        num_parallel_workers: int | None = None,
        shuffle: Shuffle | bool | None = None,
        sampler: Sampler | Iterable[int] | None = None,
        num_shards: int | None = None,
        shard_id: int | None = None,
    ) -> None:
        if not (hasattr(source, "open") and hasattr(source, "__len__")):
            raise TypeError(f"a source needs __len__ and open(), but this is {source!r:.100}")
        names = checks.names("column_names", column_names or getattr(source, "columns", None))  # type: ignore[arg-type]
        super().__init__(names, num_parallel_workers=num_parallel_workers)
        self.source = source
        self._sampler = choose_sampler(num_samples, shuffle, sampler, num_shards, shard_id)
        self._first_sampler = self._sampler

    def _sources(self) -> list[Source]:
        return [self.source]

    def _plan(self, context: Context) -> Rows:
        return projection.planned(self, context, lambda c: sampled(c, self._sampler, self._read))

    def _read(self, context: Context) -> Read:
        names, source = tuple(projection.wanted(self, context)), self.source
        if names != self._columns and hasattr(source, "narrowed"):
            source = source.narrowed(names)
        return Read(context, source, names)


def choose_sampler(
    num_samples: int | None,
    shuffle: Shuffle | bool | None,
    sampler: Sampler | Iterable[int] | None,
    num_shards: int | None,
    shard_id: int | None,
) -> Sampler:
    """The sampler that a source's usual arguments stand for."""
    checks.shards(num_shards, shard_id)
    if sampler is not None:
        if shuffle is not None or num_shards is not None:
            raise ValueError("sampler decides the order, so leave out shuffle and num_shards")
        if not num_samples:
            return as_sampler(sampler)
        first = SequentialSampler(0, num_samples)
        first.child_sampler = as_sampler(sampler)
        return first
    shuffles = True if shuffle is None else shuffle
    if num_shards is not None and shard_id is not None:
        return DistributedSampler(num_shards, shard_id, shuffles, num_samples)
    if (mode := row_shuffle_mode(shuffles)) is Shuffle.PARTIAL:
        return RandomSampler(False, num_samples, mode)
    if mode:
        return RandomSampler(False, num_samples)
    return SequentialSampler(0, num_samples)
