"""The operator that puts datasets side by side, with row i of each source beside row i."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from mploader import checks
from mploader.pipeline.base import Operators, Pipeline, Result
from mploader.pipeline.operator import operator
from mploader.pipeline.steps import Trait
from mploader.plan import build
from mploader.plan.base import Context, Node, Rows
from mploader.plan.source import Streamed

_BUFFER_ROWS = 1000  # shuffles pairs that must be read in order


class Zipping(Operators[Result]):
    """The ``zip`` operator."""

    def zip(self, datasets: Result | Sequence[Result]) -> Result:
        """Put the columns of this dataset and others side by side, until the shortest ends.

        Row i of one source stays beside row i of the others, and if any of them shuffles, the
        pairs are shuffled. Datasets that you gave a ``shuffle()`` each are paired at random.

        Args:
            datasets: The other dataset, or a list of them. No column name may occur twice.

        Raises:
            ValueError: If the sources shuffle or shard in ways that would part their rows.

        Example:
            >>> words = ml.NumpySlicesDataset({"word": ["zero", "one", "two"]})
            >>> pairs = words.zip(ml.NumpySlicesDataset({"n": range(3)}))
            >>> sorted((int(n), str(word)) for word, n in pairs)
            [(0, 'zero'), (1, 'one'), (2, 'two')]
        """
        parts = [self, *self._datasets(datasets)]
        numbers: dict[int, int] = {}
        shuffles = [numbers.setdefault(id(each), len(numbers)) for each in _shuffles_in(parts)]
        return self._zip(datasets, shuffles if any(shuffles) else None)

    @operator("Zip")
    def _zip(
        self, datasets: Result | Sequence[Result], shuffles: Sequence[int] | None = None
    ) -> Result:
        """Zip the datasets.

        ``shuffles`` numbers each ``shuffle()`` beneath it. Those of one number go alike.
        """
        parts = [self, *self._datasets(datasets)]
        names = checks.names("the zip", [name for part in parts for name in part._columns])
        numbers = dict(zip(map(id, _shuffles_in(parts)), shuffles, strict=True)) if shuffles else {}
        shared = set.intersection(*({*map(id, _shuffles_in([part]))} for part in parts))
        apart = {k: numbers.get(k, 0) + 1 for k in map(id, _shuffles_in(parts)) if k not in shared}
        needs_realigning(parts)  # to refuse now, and not in the loop

        def plan(context: Context) -> Rows:
            context = context.but(
                shuffles=(apart if context.choice else numbers) | context.shuffles
            )
            if context.in_order or not needs_realigning(parts):
                return build.side_by_side([part._plan(context) for part in parts])
            return _realigned(context, parts)

        return self._combine(names, parts, plan)


def _shuffles_in(parts: Sequence[Pipeline]) -> Iterator[Pipeline]:
    return (d for part in parts for d in part._lineage() if d._step.name == "Shuffle")


def needs_realigning(parts: Sequence[Pipeline]) -> bool:
    """Whether the parts' own orders would separate rows that belong together."""
    paired = [part for part in parts if not part._has_step("Shuffle")]
    random = any(part.is_shuffled() for part in paired)
    if not random and sum(part.is_sharded() for part in paired) < 2:
        return False
    first, *others = (_order_of(part, True, random) for part in paired)
    if all(other == first for other in others):
        return False
    if len(paired) < len(parts) or not all(map(_can_go_in_order, parts)):
        raise ValueError(
            "zip would pair rows that do not belong together, because its datasets are shuffled, "
            "sampled or sharded in different ways. Give the sources shuffle=False and zip them "
            "first; shuffle, shard and batch afterwards. For random pairs, call shuffle() on each."
        )
    if len(lengths := {part._known_length() for part in parts} - {None}) > 1:
        raise ValueError(
            f"zip was given shuffled datasets of {sorted(map(str, lengths))} rows. To pair row i "
            "with row i until the shortest ends, give the sources shuffle=False. For random "
            "pairs, call shuffle() on each."
        )
    return True


def _order_of(dataset: Pipeline, is_last: bool, exact: bool) -> list[object]:
    """Returns a value that is equal for datasets that give their sources' rows in one order.

    A step that ``is_last`` may cut that order short. Unless ``exact``, only the sharding counts.
    """
    name, sampler = dataset._step.name, dataset._sampler
    own: list[object] = []
    if sampler is not None and (exact or sampler.is_sharded()):
        own += dataset._sampling(is_last)
    if not dataset._children:
        return own + [dataset._token] * (sampler is None and dataset.is_shuffled())
    if name == "Zip" and exact and needs_realigning(dataset._children):
        return [dataset._token]
    is_reordered = name == "Shard" or (exact and name in ("Repeat", "Split"))
    if is_reordered and any(isinstance(source, Streamed) for source in dataset._sources()):
        return [dataset._token]  # these steps give such a source an order of their own
    if Trait.ROW_WISE in dataset._step.traits or name == "Zip" or (name == "Take" and is_last):
        return own + _order_of(dataset._children[0], is_last and not own, exact)
    inner = [_order_of(child, False, exact) for child in dataset._children]
    if not exact and name != "Shard":
        return own + [each for order in inner for each in order]
    given = dataset._step.arguments()
    return [*own, name, [given.get(key) for key in _ORDERING_ARGUMENTS], inner]


_ORDERING_ARGUMENTS = (
    *("batch_size", "count", "num_shards", "shard_id"),
    *("part", "randomize", "seed", "sizes"),
)


def _can_go_in_order(part: Pipeline) -> bool:
    return all(
        (d._is_order_free() or d._step.name == "Zip")
        and not (
            d._sampler is not None and (d._sampler.is_sharded() or d._sampler.picks_at_random())
        )
        and not (d._sampler is not None and d._sampler.is_users())
        for d in part._lineage()
    )


def _realigned(context: Context, parts: Sequence[Pipeline]) -> Rows:
    """Pair the rows in the sources' order, and then shuffle the pairs."""
    rows = build.side_by_side([part._plan(context.but(in_order=True)) for part in parts])
    if isinstance(rows, Node):
        sources = (d for part in parts for d in part._lineage() if d._reads_in_runs())
        for source in sources:  # it is slow in any order but its own
            if source._known_length() == rows.length:
                rows = source._ordered(context, rows)
                return rows if source.is_shuffled() else build.shuffle(context, rows, _BUFFER_ROWS)
    return build.shuffle(context, rows, _BUFFER_ROWS)
