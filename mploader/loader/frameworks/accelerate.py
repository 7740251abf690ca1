"""Makes Accelerate leave a sharded pipeline's rows alone, and agree with us on the epoch."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

_MODULE = "accelerate.data_loader"


def adapt(is_sharded: Callable[[object], bool], pipelines: type) -> None:
    """Accelerate has no hook for either, so two of its names are wrapped, if it is imported."""
    module: Any = sys.modules.get(_MODULE)
    if module is None or hasattr(module.SkipDataLoader, "_tells_pipelines"):
        return
    prepare = module.prepare_data_loader

    @functools.wraps(prepare)
    def prepare_data_loader(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(prepare).bind(*args, **kwargs)
        if is_sharded(getattr(call.arguments["dataloader"], "dataset", None)):
            # It would read rank 0's share alone and deal that out, or keep a share of each share.
            call.arguments |= {"num_processes": 1, "process_index": 0, "torch_device_mesh": None}
            call.arguments |= {"dispatch_batches": False, "split_batches": False}
        return prepare(*call.args, **call.kwargs)

    for holder in (module, sys.modules.get("accelerate.accelerator")):
        if getattr(holder, "prepare_data_loader", None) is prepare:
            vars(holder)["prepare_data_loader"] = prepare_data_loader

    def get_set_epoch(loader: Any) -> Any:
        """``Trainer`` resumes through a ``SkipDataLoader``, and looks for ``set_epoch`` on it."""
        is_pipeline = isinstance(loader.dataset, pipelines)
        return (loader.dataset if is_pipeline else loader.base_dataloader).set_epoch

    if not hasattr(module.SkipDataLoader, "set_epoch"):
        module.SkipDataLoader.set_epoch = property(get_set_epoch)
    module.SkipDataLoader._tells_pipelines = True


def refuse_second_sharding() -> None:
    """Raise if Accelerate is dividing the caller's rows, as where ``adapt`` came too soon."""
    for frame in _callers(_MODULE):
        caller: Any = frame.f_locals.get("self")
        names = frame.f_globals
        divides = type(caller) in (names["DataLoaderDispatcher"], names["IterableDatasetShard"])
        if divides and getattr(caller, "state", caller).num_processes > 1:
            raise ValueError(
                "Accelerate is dividing a pipeline that is sharded already, so rows would be "
                "lost. Import accelerate before you build the DataLoader, or leave out shard()."
            )


def tell_epoch(epoch: int) -> None:
    """If it is loading a state: its wrapper sets the epoch from a count that it does not save."""
    for frame in _callers(_MODULE):
        if frame.f_code.co_name == "load_state_dict":
            frame.f_locals["self"].iteration = epoch


def is_loading_checkpoint() -> bool:
    """Whether the caller is ``Accelerator.load_state``, which also sets the global generators."""
    return any(_callers("accelerate.checkpointing"))


def _callers(module: str) -> Iterator[FrameType]:
    frame = inspect.currentframe() if module in sys.modules else None
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__") == module:
            yield frame
