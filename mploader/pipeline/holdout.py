"""Refuses ``take`` and ``skip`` as a way to hold out rows of a dataset that reshuffles.

They give disjoint rows only while both cut the same order, so the error comes with the first loop
that would cut another.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import NamedTuple

from mploader.pipeline.graph import Graph

Window = tuple[tuple[str, int], ...]  # each take and skip, with its count
_MOST_LOOPS = 64  # that are remembered


class _Use(NamedTuple):
    window: Window
    shard_seed: int | None  # which the order follows, in place of the pipeline's
    repeats: bool


class Windows:
    """The windows that were made of one dataset that reshuffles, and the orders that they cut."""

    def __init__(self) -> None:
        self.made: weakref.WeakKeyDictionary[Graph, Window] = weakref.WeakKeyDictionary()
        self.read: dict[frozenset[Window], set[object]] = {}


_windows: weakref.WeakKeyDictionary[Graph, Windows] = weakref.WeakKeyDictionary()


def note(dataset: Graph) -> None:
    """Records a new ``take`` or ``skip``."""
    for shuffled, use in _uses(dataset, _Use((), None, False)):
        _windows.setdefault(shuffled, Windows()).made[dataset] = use.window


def check(pipeline: Graph, seed: int, epoch: int) -> None:
    """Raise if this loop could give rows that a loop over another window gives too."""
    uses: dict[Graph, list[_Use]] = {}
    for shuffled, use in _uses(pipeline, _Use((), None, False)):
        uses.setdefault(shuffled, []).append(use)
    for shuffled, own in uses.items():
        windows, ours = (
            _windows.setdefault(shuffled, Windows()),
            frozenset(use.window for use in own),
        )
        orders = set(windows.read.pop(ours, ()))
        for use in own:
            passes = (0, 1) if use.repeats else (0,)
            orders |= {
                (epoch, n, seed if use.shard_seed is None else use.shard_seed) for n in passes
            }
        inside = set(pipeline._lineage())
        others = {frozenset([w]): set[object]() for d, w in windows.made.items() if d not in inside}
        for theirs, their_orders in (others | windows.read).items():
            if _hold_out(ours, theirs) and len(orders | their_orders) > 1:
                raise ValueError(
                    "take() and skip() are both used on a dataset that has a new order in each "
                    "epoch, so rows of one would turn up in the other. Use split(), or give the "
                    "source shuffle=False and shuffle after take() and skip()."
                )
        recent = [*windows.read.items()][-_MOST_LOOPS:]
        windows.read = dict(recent) | {ours: set([*orders][:2])}


def _hold_out(ours: frozenset[Window], theirs: frozenset[Window]) -> bool:
    """Whether they are different windows, of which one takes and one skips."""
    names = {name for window in ours | theirs for name, _ in window}
    return len(names) == 2 and not (theirs <= ours or ours <= theirs)


def _uses(dataset: Graph, use: _Use) -> Iterator[tuple[Graph, _Use]]:
    """Yield each dataset beneath that reshuffles, with the window that is cut from its order."""
    name = dataset._step.name
    if dataset._is_shuffled() or name == "Split":
        if use.window and dataset.is_shuffled():
            yield dataset, use
        if name == "Split":
            return
    if name in ("Take", "Skip"):
        if (count := dataset._step.arguments()["count"]) > 0:
            use = use._replace(window=((name, count), *use.window))
    elif name == "Repeat":  # a later window counts steps, and holds nothing out
        use = _Use((), use.shard_seed, dataset._repeat_count != 1)
    elif name == "Shard":
        use = use._replace(shard_seed=dataset._step.arguments()["seed"])
    for child in dataset._children:
        yield from _uses(child, use)
