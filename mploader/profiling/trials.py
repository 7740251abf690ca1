"""Tries the advice that is only a setting, so that a measurement takes the place of its bound."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator

from mploader import config
from mploader.profiling import advice, variants
from mploader.profiling.figures import Advice, Change
from mploader.profiling.measure import Loop, Progress, trial
from mploader.profiling.traits import is_torch_loader, pipeline_of
from mploader.profiling.variants import Loader, Setting


def measured(loader: Loader, pieces: list[Advice], loop: Loop, progress: Progress) -> list[Advice]:
    """Advice that brings too little when it is tried is dropped."""
    settings = [piece for piece in pieces if piece["setting"]]
    if not settings:
        return pieces
    present, rates = [_rate(loader, {}, loop)], []
    for number, piece in enumerate(settings):
        progress(number / len(settings), "trying the advice")
        rates.append(_rate(loader, piece["setting"], loop))
    present.append(_rate(loader, {}, loop))  # the better of two, so that no slow run flatters
    tried = [
        piece | {"speedup": rate / max(present), "measured": True}
        for piece, rate in zip(settings, rates, strict=True)
    ]
    return advice.ranked([*tried, *(piece for piece in pieces if not piece["setting"])])


def _rate(loader: Loader, change: Change, loop: Loop) -> float:
    with warnings.catch_warnings(), _changed(loader, change) as changed:
        warnings.simplefilter("ignore")  # they would be about a loader that the user did not write
        return trial(changed, loop, change.get("workers", getattr(loader, "num_workers", 1)))


@contextlib.contextmanager
def _changed(loader: Loader, change: Change) -> Iterator[Loader]:
    if not change:
        yield loader
    elif (pipeline := pipeline_of(loader)) is not None:
        now = config.current()
        workers = change.get("workers", variants.workers_of(pipeline))
        setting = Setting(workers, now.prefetch, change.get("executor", now.executor))
        with variants.configured(loader, setting) as changed:
            yield changed
    else:
        assert is_torch_loader(loader)
        if "workers" in change:
            yield variants.with_workers(loader, change["workers"])
        elif "fuse" in change:
            yield variants.fused(loader)
        elif "engine" in change:
            yield variants.copied(loader, change["engine"])
        else:
            yield variants.copied(loader, persistent_workers=change["persistent_workers"])
