"""Asks Lightning's training loop, if that is the caller, what it does not tell a loader."""

from __future__ import annotations

import contextlib
import inspect
from typing import Any, NamedTuple

from mploader.loader.rng_state import is_stateful


class FetchProgress(NamedTuple):
    """How far Lightning has read the loader that it is saving."""

    held: int  # batches that it has read ahead, as when there is no length, and not trained on
    done: bool  # it counts the batches, and so never asks past the last


def fetched() -> FetchProgress:
    """Nothing is held or done unless Lightning is the one that saves."""
    fetcher = getattr(_fit_loop("on_save_checkpoint"), "_data_fetcher", None)
    return FetchProgress(
        len(getattr(fetcher, "batches", ())), bool(getattr(fetcher, "done", False))
    )


def load_withheld_state(loader: Any) -> None:
    """It withholds the state if the checkpoint is from an epoch's end, so orders would repeat."""
    loop = _fit_loop("setup_data")
    states = getattr(loop, "_combined_loader_states_to_load", None)
    if states and getattr(loop, "is_resuming", False):
        stateful = filter(is_stateful, loop._combined_loader.flattened)
        for each, state in zip(stateful, states, strict=False):
            if each is loader:
                with contextlib.suppress(ValueError):  # Lightning lets the data change there
                    loader.load_state_dict(state)


def _fit_loop(method: str) -> Any:
    """Lightning's training loop, if this method of it has called us."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        in_loop = frame.f_globals.get("__name__", "").endswith(".loops.fit_loop")
        if in_loop and frame.f_code.co_name == method:
            return frame.f_locals["self"]
    return None
