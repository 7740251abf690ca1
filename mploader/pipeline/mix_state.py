"""What a saved state notes of a pipeline's mix, so that its weights may change on resume."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import NamedTuple

from mploader.pipeline.runnable import Runnable
from mploader.plan import mix_schedule
from mploader.plan.base import ENDLESS, Phases


class MixShare(NamedTuple):
    """What one dataset of a ``mix`` has given to all ranks together, in the present epoch.

    Attributes:
        rows: Its rows that have been delivered in full.
        share: Their part of all the mix's delivered rows.
        passes: How many times the dataset has been gone through, or None if its length is unknown.

    Example:
        >>> ml.MixShare(rows=30, share=0.3, passes=1.5).passes
        1.5
    """

    rows: int
    share: float
    passes: float | None


def report(counts: list[int], lengths: Sequence[int | None]) -> list[MixShare]:
    total = max(sum(counts), 1)
    return [
        MixShare(rows, rows / total, rows / length if length and length != ENDLESS else None)
        for rows, length in zip(counts, lengths, strict=True)
    ]


def last_mix(pipeline: Runnable) -> Runnable | None:
    """The mix that all of the pipeline's rows come from, if there is one."""
    while pipeline._mix_phases is None:
        if len(pipeline._children) != 1:
            return None
        pipeline = pipeline._children[0]
    return pipeline


def saved(mix: Runnable, used: Phases | None, reached: int | None) -> str:
    """Encode the mix's state.

    ``used`` are the epoch's phases, if an earlier resume changed them.
    """
    return json.dumps({"given": mix._mix_phases, "used": used, "reached": reached})


def loaded(pipeline: Runnable, text: str, ranks_alike: bool) -> Phases | None:
    """The phases for the rest of the saved epoch, or None if they are the mix's own."""
    mix, state = last_mix(pipeline), json.loads(text)
    assert mix and mix._mix_phases
    given, used = (_phases(state[key]) for key in ("given", "used"))
    own = list(mix._mix_phases)
    if given == own or len(given[0][1]) != len(own[0][1]):  # the second is another pipeline
        return used or None
    used, reached = used or given, state["reached"]
    if reached is not None and mix_schedule.before(used, reached) == mix_schedule.before(
        own, reached
    ):
        return None
    later = [*pipeline._first_branch()]
    is_repeated = any(step._repeat_count for step in later[: later.index(mix)])
    if reached is None or is_repeated or not ranks_alike:
        raise ValueError(
            f"the state is of a mix with the weights {list(used[-1][1])}, and they cannot change "
            "at this place: a shuffle or a repeat follows the mix, bad samples are passed over, or "
            "the ranks have read it to different rows. Keep the weights, and give the new ones in "
            "schedule" + ("." if reached is None else f", for a row well past {reached:,}.")
        )
    return mix_schedule.spliced(used, reached, own)


def _phases(listed: list[tuple[int, list[float]]] | None) -> Phases:
    return [(row, tuple(weights)) for row, weights in listed or ()]
