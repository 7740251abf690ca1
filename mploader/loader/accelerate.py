"""Makes Accelerate leave a sharded pipeline's rows alone, and tell a pipeline its epoch."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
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
        holder = loader.dataset if isinstance(loader.dataset, pipelines) else loader.base_dataloader
        return holder.set_epoch

    if not hasattr(module.SkipDataLoader, "set_epoch"):
        module.SkipDataLoader.set_epoch = property(get_set_epoch)
    module.SkipDataLoader._tells_pipelines = True


def refuse_second_sharding() -> None:
    """Raise if Accelerate is dividing the caller's rows, as where ``adapt`` came too soon."""
    module: Any = sys.modules.get(_MODULE)
    frame = inspect.currentframe() if module else None
    while frame := frame and frame.f_back:
        if frame.f_globals is vars(module):
            caller = frame.f_locals.get("self")
            divides = type(caller) in (module.DataLoaderDispatcher, module.IterableDatasetShard)
            if divides and getattr(caller, "state", caller).num_processes > 1:
                raise ValueError(
                    "Accelerate is dividing a pipeline that is sharded already, so rows would be "
                    "lost. Import accelerate before you build the DataLoader, or leave out shard()."
                )
