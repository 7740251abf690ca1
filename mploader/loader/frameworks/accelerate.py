"""Asks Accelerate, if that is the caller, what it does not tell a loader."""

from __future__ import annotations

from mploader.loader.frameworks import callers

MODULE = "accelerate.data_loader"


def refuse_second_sharding() -> None:
    """Raise if Accelerate is dividing the caller's rows, as where our patches came too late."""
    for frame in callers.frames(MODULE):
        caller, names = frame.f_locals.get("self"), frame.f_globals
        divides = type(caller) in (names["DataLoaderDispatcher"], names["IterableDatasetShard"])
        if divides and getattr(getattr(caller, "state", caller), "num_processes", 1) > 1:
            raise ValueError(
                "Accelerate is dividing a pipeline that is sharded already, so rows would be "
                "lost. Give the loader to Accelerator.prepare, or leave out shard()."
            )


def is_loading_checkpoint() -> bool:
    """Whether the caller is ``Accelerator.load_state``, which also sets the global generators."""
    return any(callers.frames("accelerate.checkpointing"))
