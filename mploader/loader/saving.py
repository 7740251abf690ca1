"""``state_dict`` and ``load_state_dict`` for any loader that runs on our engine."""

from __future__ import annotations

import functools
from collections.abc import Callable

from torch.utils.data import DataLoader

from mploader.engine.checkpoint import State
from mploader.loader import resume, state_text, torch_private
from mploader.loader.dataset_epochs import EpochAttributes
from mploader.loader.epoch_progress import EpochProgress
from mploader.loader.iterators import LoaderState
from mploader.loader.pipelines import PipelineBatches


def snapshot(loader: DataLoader[object]) -> Callable[[], State]:
    """Notes the present place cheaply, and returns the function that makes a state of it."""
    if isinstance(loader.dataset, PipelineBatches):
        return loader.dataset.snapshot()
    loader_state = LoaderState.of(loader)
    if loader_state.loaded:
        return functools.partial(state_text.packed, loader_state.loaded.state)
    progress = loader_state.progress or EpochProgress(loader)
    where = loader_state.behind or progress.position()
    state = resume.save(loader, progress, where, loader_state.passes)
    state["drawn"] = dict(loader_state.drawn_from(loader.dataset))
    if loader_state.lost_count:
        state["lost count"] = True
    return functools.partial(state_text.packed, state)


def load(loader: DataLoader[object], state: State) -> int | None:
    """Returns the number of the epoch that the next loop is in, if the state tells."""
    if isinstance(loader.dataset, PipelineBatches):
        return loader.dataset.load(state)
    loaded = resume.LoadedState(loader, state_text.unpacked(state, resume.rank()))
    loader_state, passes = LoaderState.of(loader), loaded.state.get("passes")
    loader_state.switch_to(None, loaded)
    loader_state.passes.load(loader, EpochProgress(loader), passes)
    (drawn := loader_state.drawn_from(loader.dataset)).clear()
    drawn.update(loaded.state.get("drawn", {}))
    persists = loader.persistent_workers
    loader_state.dataset_was = EpochAttributes(loader.dataset) if persists else None
    loader_state.lost_count = False
    torch_private.drop_iterator(loader)
    return passes["number"] + (passes["counts"] and not loaded.under_way) if passes else None
