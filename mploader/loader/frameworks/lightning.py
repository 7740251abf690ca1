"""Asks Lightning's training loop, if that is the caller, what it does not tell a loader."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from mploader.loader.frameworks import callers
from mploader.loader.rng_state import is_stateful


class FetchProgress(NamedTuple):
    """How far Lightning has read the loader that it is saving."""

    held: int  # batches that it has read ahead, as when there is no length, and not trained on
    done: bool  # it counts the batches, and so never asks past the last


def fetched() -> FetchProgress:
    """Say how far Lightning has read ahead.

    Nothing is held or done unless Lightning is the one that saves.
    """
    fetcher = getattr(_fit_loop("on_save_checkpoint"), "_data_fetcher", None)
    return FetchProgress(
        len(getattr(fetcher, "batches", ())), bool(getattr(fetcher, "done", False))
    )


def load_withheld_state(loader: DataLoader[object]) -> None:
    """Load the state that Lightning withholds at an epoch's end, or orders would repeat."""
    loop = _fit_loop("setup_data")
    states = getattr(loop, "_combined_loader_states_to_load", None)
    if states and getattr(loop, "is_resuming", True):  # which early releases of 2.5 lack
        stateful = filter(is_stateful, loop._combined_loader.flattened)
        for number, (each, state) in enumerate(zip(stateful, states, strict=False)):
            if each is loader and state:
                states[number] = {}  # or a loader that is built for a later epoch would get it
                with contextlib.suppress(ValueError):  # Lightning lets the data change there
                    each.load_state_dict(state)  # type: ignore[attr-defined]


def forget_arguments(loader: DataLoader[object]) -> None:
    """Inside its hooks it records a loader's arguments, to build it again with another sampler.

    It misses a class that is first imported there, and records what that gives to torch's. Without
    a record it reads the attributes, which hold all of our options.
    """
    for name in [name for name in vars(loader) if name.startswith("__pl_saved_")]:
        del vars(loader)[name]


def unsharded_error(dataset: object) -> ValueError | None:
    """The error if it would train several ranks on the same rows: it can only add a sampler."""
    loop = _fit_loop("setup_data")
    loaders = getattr(getattr(loop, "_combined_loader", None), "flattened", ())
    if any(getattr(loader, "dataset", None) is dataset for loader in loaders):
        trainer = loop.trainer
        ranks = (trainer.distributed_sampler_kwargs or {}).get("num_replicas", 1)
        if ranks > 1 and trainer._accelerator_connector.use_distributed_sampler:
            return ValueError(
                f"each of Lightning's {ranks} ranks would train on all of this pipeline's rows. "
                "Add shard() before its batch(). If each rank has other data already, give the "
                "Trainer use_distributed_sampler=False."
            )
    return None


def _fit_loop(method: str) -> Any:
    """Lightning's training loop, if this method of it has called us."""
    frames = callers.frames(".loops.fit_loop")
    return next((each.f_locals["self"] for each in frames if each.f_code.co_name == method), None)
