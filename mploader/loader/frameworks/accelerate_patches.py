"""Makes the loaders that Accelerate builds keep our options, our rows and our place.

It builds a plain torch loader whatever it is given, and has no hook, so some of its names are
wrapped. A loader that is not ours is treated as it was.
"""

from __future__ import annotations

import functools
import inspect
import sys
from types import ModuleType
from typing import Any

from torch.utils.data import DataLoader

from mploader.engine.checkpoint import State
from mploader.loader import saving
from mploader.loader.frameworks import accelerate, callers
from mploader.loader.pipelines import PipelineBatches

_REBUILDERS = ("prepare_data_loader", "skip_first_batches")
_SNAPSHOT = "_mploader_snapshot"


class PatchOnPrepare:
    """Stands for ``_is_accelerate_prepared``, which ``prepare`` reads first of all.

    So it does not matter whether the loader or Accelerate came first.
    """

    def __get__(self, loader: object, kind: type | None = None) -> bool:
        apply()
        return False


def apply() -> None:
    """Does nothing unless Accelerate has been imported."""
    module = sys.modules.get(accelerate.MODULE)
    if module and hasattr(module, "skip_first_batches") and not hasattr(module, "_mploader"):
        vars(module)["_mploader"] = True
        _keep_options(module)
        _leave_shards(module)
        _keep_place(module)
        for wrapper in (module.DataLoaderShard, module.DataLoaderDispatcher):
            _keep_epoch(wrapper)


def _replaced_loader() -> object:
    """The loader that Accelerate is building another in place of, if it is."""
    frames = callers.frames(accelerate.MODULE)
    frame = next((each for each in frames if each.f_code.co_name in _REBUILDERS), None)
    return frame and frame.f_locals["dataloader"]


def _keep_epoch(wrapper_class: Any) -> None:
    """Carry the epoch over to a rebuilt wrapper.

    In 1.12, ``skip_first_batches`` forgets the epoch, so ``Trainer`` resumes in epoch 0.
    """
    init = wrapper_class.__init__

    @functools.wraps(init)
    def __init__(wrapper: Any, *args: object, **kwargs: object) -> None:
        init(wrapper, *args, **kwargs)
        replaced = _replaced_loader()
        if type(replaced) is wrapper_class and _has_our_state(wrapper.base_dataloader):
            wrapper.iteration = vars(replaced)["iteration"]

    wrapper_class.__init__ = __init__


def _keep_options(module: ModuleType) -> None:
    plain = module.DataLoader

    def build(*args: object, **kwargs: object) -> object:
        loader = plain(*args, **kwargs)
        if hand_on := getattr(_replaced_loader(), "_hand_on", None):
            hand_on(loader)
        return loader

    vars(module)["DataLoader"] = build


def _leave_shards(module: ModuleType) -> None:
    prepare = module.prepare_data_loader

    @functools.wraps(prepare)
    def prepare_data_loader(*args: object, **kwargs: object) -> object:
        call = inspect.signature(prepare).bind(*args, **kwargs)
        given, batches = call.arguments, getattr(call.arguments["dataloader"], "dataset", None)
        if isinstance(batches, PipelineBatches) and batches.pipeline.is_sharded():
            # It would read rank 0's share alone and deal that out, or keep a share of each share.
            given |= {"num_processes": 1, "process_index": 0, "torch_device_mesh": None}
            given |= {"dispatch_batches": False, "split_batches": False}
        elif isinstance(batches, PipelineBatches) and given.get("put_on_device"):
            given["dispatch_batches"] = None  # it has no other way to divide finished batches
        return prepare(*call.args, **call.kwargs)

    for name in ("accelerate.accelerator", accelerate.MODULE):
        if getattr(holder := sys.modules.get(name), "prepare_data_loader", None) is prepare:
            vars(holder)["prepare_data_loader"] = prepare_data_loader

    def get_set_epoch(wrapper: Any) -> object:
        """``Trainer`` resumes through a ``SkipDataLoader``, and looks for ``set_epoch`` on it."""
        is_pipeline = isinstance(wrapper.dataset, PipelineBatches)
        return (wrapper.dataset if is_pipeline else wrapper.base_dataloader).set_epoch

    if not hasattr(module.SkipDataLoader, "set_epoch"):
        module.SkipDataLoader.set_epoch = property(get_set_epoch)


def _has_our_state(loader: DataLoader[object]) -> bool:
    method = getattr(type(loader), "state_dict", None)
    return getattr(method, "__module__", "").startswith("mploader.")


def _keep_place(module: ModuleType) -> None:
    """Make Accelerate save the place of the last batch that was delivered.

    Its wrappers read ahead, and correct a state for that only by torchdata's private keys.
    """
    adapter, dispatcher = module.DataLoaderAdapter, module.DataLoaderDispatcher
    update, save, load = adapter._update_state_dict, adapter.state_dict, adapter.load_state_dict
    fetch = dispatcher._fetch_batches

    def _update_state_dict(wrapper: Any) -> None:
        if not _has_our_state(wrapper.base_dataloader):
            update(wrapper)
        elif type(wrapper) is not dispatcher or wrapper.end_of_dataloader:
            vars(wrapper)[_SNAPSHOT] = saving.snapshot(wrapper.base_dataloader)

    def _fetch_batches(wrapper: Any, batches: object) -> object:
        """One call reads the next step's batch for every rank."""
        if _has_our_state(wrapper.base_dataloader):
            vars(wrapper)[_SNAPSHOT] = saving.snapshot(wrapper.base_dataloader)
        return fetch(wrapper, batches)

    def state_dict(wrapper: Any) -> State:
        snapshot = vars(wrapper).get(_SNAPSHOT)
        return snapshot() if snapshot else save(wrapper)

    def load_state_dict(wrapper: Any, state_dict: State) -> None:
        base = wrapper.base_dataloader
        if not _has_our_state(base):
            load(wrapper, state_dict)
        elif type(wrapper) is not dispatcher or wrapper.state.process_index == 0:  # which reads
            # The wrapper sets each loop's epoch from a count that it does not save.
            if (epoch := saving.load(base, state_dict)) is not None:
                wrapper.iteration = epoch
            vars(wrapper)[_SNAPSHOT] = saving.snapshot(base)

    adapter._update_state_dict, dispatcher._fetch_batches = _update_state_dict, _fetch_batches
    adapter.state_dict, adapter.load_state_dict = state_dict, load_state_dict
