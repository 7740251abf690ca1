"""Fits a pipeline to the loader that Hugging Face's ``Trainer`` builds round its dataset."""

from __future__ import annotations

import sys
from typing import Any

from torch.utils.data import RandomSampler, SequentialSampler

from mploader.loader.frameworks import callers
from mploader.loader.pipelines import makes_batches
from mploader.pipeline.dataset import Dataset


def fit_arguments(arguments: dict[str, Any]) -> None:
    """Changes the ``arguments`` of a loader over a pipeline, if a ``Trainer`` is building it."""
    if (trainer := _calling_trainer()) is None:
        return
    pipeline: Dataset = arguments["dataset"]
    if makes_batches(pipeline):
        raise ValueError(
            "Trainer batches and collates the rows itself, so leave batch() out of the pipeline. "
            "Or make get_train_dataloader return "
            "self.accelerator.prepare(mploader.DataLoader(pipeline, as_dict=True))."
        )
    trains = arguments.pop("worker_init_fn", None) is not None  # which only seeds
    if type(arguments.get("sampler")) in (RandomSampler, SequentialSampler):
        del arguments["sampler"]
    arguments |= {"as_dict": True, "shuffle": None if trains else False}
    # Otherwise rank 0 reads for all, which keeps the order and the count for an evaluation.
    settings, accelerator = trainer.args, trainer.accelerator
    is_data_parallel = getattr(accelerator, "torch_device_mesh", None) is None
    divides = trains and settings.world_size > 1 and not accelerator.split_batches
    if divides and is_data_parallel and not pipeline.is_sharded():
        seed = settings.seed if settings.data_seed is None else settings.data_seed
        arguments["dataset"] = pipeline.shard(
            settings.world_size, settings.process_index, seed=seed
        )


def _calling_trainer() -> Any:
    kind = getattr(sys.modules.get("transformers.trainer"), "Trainer", None)
    for frame in callers.frames() if kind else ():
        owner = frame.f_locals.get("self") if frame.f_code.co_name.endswith("_dataloader") else None
        if kind and isinstance(owner, kind):
            return owner
    return None
