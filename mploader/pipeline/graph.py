"""A dataset as a tree of steps, and what can be told of it without reading a row."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any, Self, cast

from mploader import config, ranks
from mploader.pipeline.sampling import sampled
from mploader.pipeline.steps import Step, Trait
from mploader.plan.base import Context, Node, Rows
from mploader.plan.source import Source, Streamed
from mploader.ranks import Place
from mploader.samplers import BuiltinSampler, Sampler, as_sampler

_SAME_IN_EACH_PASS = ("Map", "Project", "Rename", "Shuffle")


class Graph:
    """A step, with the datasets that it reads."""

    _step: Step
    _sampler: Sampler | None = None
    _stated_size: int | None = None
    _batch_size: int | None = None
    _repeat_count: int | None = None
    _shard: tuple[Callable[[], Place], str] | None = None  # with its ``remainder``
    _seed_if_common: Callable[[], int | None] | None = None  # of a shard: see ``_common_seed``
    _in_order = False  # a loader was given shuffle=False
    _loader_reorders = False  # a loader's ``shuffle`` has changed a shuffled pipeline's order
    _error_mode: config.ErrorSamplesMode | None = None  # a loader's, in place of the config's

    def __init__(self, columns: Sequence[str], children: Sequence[Graph]) -> None:
        self._columns = tuple(columns)
        self._children = cast(tuple[Self, ...], tuple(children))
        self._token = object()  # never another dataset's

    def _plan(self, context: Context) -> Rows:
        """Compile this dataset and those before it."""
        raise NotImplementedError

    def _lineage(self) -> Iterator[Self]:
        """This dataset, and then each that it is made from."""
        yield self
        for child in self._children:
            yield from child._lineage()

    def _first_branch(self) -> Iterator[Self]:
        yield self
        if self._children:
            yield from self._children[0]._first_branch()

    def _has_step(self, name: str) -> bool:
        return any(dataset._step.name == name for dataset in self._lineage())

    def _is_order_free(self) -> bool:
        return Trait.ORDER_FREE in self._step.traits if self._children else not self._batch_size

    def _sources(self) -> list[Source]:
        return [source for child in self._children for source in child._sources()]

    def _source_lengths(self) -> list[int]:
        sources = (getattr(dataset, "source", None) for dataset in self._lineage())
        sized = (s for s in sources if isinstance(s, Sized) and not isinstance(s, Graph))
        # A streamed source never changes, and counting it may take reading it.
        return [-id(s) if isinstance(s, Streamed) else len(s) for s in sized]

    def _is_sharded(self) -> bool:
        return bool(self._shard) or (self._sampler is not None and self._sampler.is_sharded())

    def _is_shuffled(self) -> bool:
        return self._sampler is not None and self._sampler.is_shuffled()

    def is_sharded(self) -> bool:
        """Return whether any step keeps only one rank's share.

        Example:
            >>> rows = ml.NumpySlicesDataset({"n": range(4)})
            >>> rows.is_sharded(), rows.shard(2, 0).is_sharded()
            (False, True)
        """
        return any(dataset._is_sharded() for dataset in self._lineage())

    def is_shuffled(self) -> bool:
        """Return whether any step gives a random order.

        Example:
            >>> rows = ml.NumpySlicesDataset({"n": range(4)}, shuffle=False)
            >>> rows.is_shuffled(), rows.shuffle(4).is_shuffled()
            (False, True)
        """
        return any(dataset._is_shuffled() for dataset in self._lineage())

    def use_sampler(self, new_sampler: Sampler | Iterable[int]) -> None:
        """Replace this dataset's sampler, in place. Its rows must be readable in any order.

        Args:
            new_sampler: A ``Sampler``, or an iterable of row numbers.

        Example:
            >>> rows = ml.NumpySlicesDataset({"letter": ["a", "b", "c"]})
            >>> rows.use_sampler([2, 0])
            >>> [str(letter) for (letter,) in rows]
            ['c', 'a']
        """
        self._sampler = as_sampler(new_sampler)
        config.change()

    def add_sampler(self, new_sampler: Sampler | Iterable[int]) -> None:
        """Let another sampler choose among the rows of the present one. It changes this dataset.

        Args:
            new_sampler: A ``Sampler``, or an iterable of positions in the present order.

        Example:
            >>> rows = ml.NumpySlicesDataset({"n": range(10)}, sampler=[9, 7, 5, 3])
            >>> rows.add_sampler(ml.SequentialSampler(start_index=2))
            >>> [int(n) for (n,) in rows]
            [5, 3]
        """
        parent = copy.copy(as_sampler(new_sampler))
        if self._sampler is not None:
            parent.add_child(self._sampler)
        self.use_sampler(parent)

    def _users_samplers(self) -> list[object]:
        chain = [] if self._sampler is None else self._sampler.chain()
        own = [link for link in chain if not isinstance(link, BuiltinSampler)]
        lists = getattr(self, "_lists", None)  # a batch_sampler
        return [*own, *([] if lists is None else [lists])]

    def _sampling(self, may_end_early: bool) -> list[object]:
        """Returns a value that is equal for datasets whose samplers give the same order."""
        assert self._sampler is not None
        found: list[object] = []
        for link in (chain := self._sampler.chain()):
            own = getattr(link, "sampler", link)
            found += link.settings() if isinstance(link, BuiltinSampler) else [id(own)]
            if link.num_samples and not (may_end_early and link is chain[-1]):
                found.append(link.num_samples)
        return found and [*found, self._source_lengths()]

    def _samplers_now(self) -> list[object]:
        """Return a value that differs once the user has changed a built-in sampler."""
        chains = (d._sampler.chain() for d in self._lineage() if d._sampler is not None)
        links = (link for chain in chains for link in chain if isinstance(link, BuiltinSampler))
        return [(link.num_samples, link.settings()) for link in links]

    def _goes_on_uncounted(self) -> bool:
        """Whether its source can stand in for an endless ``repeat`` here, and so need no count."""
        if self._sampler is not None:
            return not self._children and self._sampler.can_go_on_uncounted()
        return self._step.name in _SAME_IN_EACH_PASS and self._children[0]._goes_on_uncounted()

    def _reads_in_runs(self) -> bool:
        """Whether it is a source that is quick only in an order of its own."""
        return isinstance(getattr(self, "source", None), Streamed)

    def _ordered(self, context: Context, rows: Node) -> Rows:
        """Put ``rows``, which are as many as this source has, in the order of its own."""
        return sampled(context, self._sampler, lambda _: rows)

    def _places(self) -> list[Place]:
        """This rank's place in each division of the rows."""
        places = []
        for dataset in self._lineage():
            chain: list[Any] = dataset._sampler.chain() if dataset._sampler is not None else []
            places += [Place(s.shard_id, s.num_shards) for s in chain if s.shared_seed is not None]
            places += [dataset._shard[0]()] if dataset._shard else []
        return places

    def _common_seed(self) -> int | None:
        """The seed of every draw, where other ranks have this shard too and must draw alike."""
        seeds = (each._seed_if_common() for each in self._lineage() if each._seed_if_common)
        return next((seed for seed in seeds if seed is not None), None)

    def _conditions(self) -> object:
        """What is computed from this dataset is kept only while this stays equal."""
        return config.current(), self._places(), self._source_lengths()

    def _has_unequal_shards(self) -> bool:
        shards = (dataset._shard for dataset in self._lineage() if dataset._shard)
        return any(remainder == "exact" and place().world > 1 for place, remainder in shards)

    def _check_in_step(self) -> None:
        """Ranks that take different numbers of steps would wait for each other for ever."""
        if self._repeat_count == -1:
            return
        name, varies = self._step.name, Trait.COUNT_VARIES in self._step.traits
        if varies and any(place.world > 1 for place in self._places()):
            problem = (
                f"{name} comes after sharding, so ranks may take different numbers of steps and "
                "hang. Call shard() after it, or fix the steps with repeat().take(steps)"
            )
            if not any(dataset._shard for dataset in self._lineage()):
                refuse_unequal_steps(problem)
            elif not self._has_unequal_shards():
                raise ValueError(f"{problem}, or give remainder='exact' if the ranks never meet.")
        for child in self._children:
            child._check_in_step()


def refuse_unequal_steps(problem: str) -> None:
    """Raises where there are ranks to hang. A lone process only gets a warning."""
    if ranks.place().world > 1:
        raise ValueError(problem)
    warnings.warn(problem, stacklevel=4)
