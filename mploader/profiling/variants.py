"""The same loader under other settings, on another engine, or as one rank of several."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from mploader import config
from mploader.pipeline.dataset import Dataset
from mploader.profiling.watching import describe_loader


@dataclasses.dataclass(frozen=True)
class Setting:
    """A loader's ``executor`` is "processes", or "persistent" to keep them between epochs."""

    workers: int
    prefetch: int
    executor: str = "processes"

    def arguments(self, loader: Any) -> str:
        """What to paste."""
        if isinstance(loader, Dataset):
            calls = {"num_parallel_workers": self.workers} | (
                {"prefetch_size": self.prefetch, "executor": self.executor} if self.workers else {}
            )
            return "; ".join(f"mploader.config.set_{k}({v!r})" for k, v in calls.items())
        if not self.workers:
            return "num_workers=0"
        kept = ", persistent_workers=True" * (self.executor == "persistent")
        return f"num_workers={self.workers}, prefetch_factor={self.prefetch}{kept}"


def _torch_data() -> Any:
    return sys.modules.get("torch.utils.data")


def is_torch_loader(loader: Any) -> bool:
    return _torch_data() is not None and isinstance(loader, _torch_data().DataLoader)


def pipeline_of(loader: Any) -> Dataset | None:
    """The loader itself, or the pipeline that it hands out as tensors."""
    inner = getattr(getattr(loader, "dataset", None), "pipeline", loader)
    return inner if isinstance(inner, Dataset) else None


def copied(loader: Any, engine: str | None = None, **attributes: Any) -> Any:
    """A torch loader with no workers yet, on the ``engine`` "torch" or "mploader" if given."""
    from mploader.loader import DataLoader, torch_private

    plain = _torch_data().DataLoader
    to_plain = engine == "torch" and type(loader) is DataLoader
    twin = torch_private.twin_of(loader, plain if to_plain else type(loader))
    vars(twin).update(attributes)
    vars(twin).pop("_mploader", None)
    if engine:
        torch_private.use_engine_of(twin, None if engine == "torch" else DataLoader)
    return twin


def with_workers(loader: Any, workers: int) -> Any:
    if workers:
        return copied(loader, num_workers=workers, prefetch_factor=loader.prefetch_factor or 2)
    return copied(loader, num_workers=0, prefetch_factor=None, persistent_workers=False, timeout=0)


@contextlib.contextmanager
def configured(loader: Any, setting: Setting) -> Iterator[Any]:
    """Its workers are stopped at the end, so that they take nothing from the next trial."""
    if (pipeline := pipeline_of(loader)) is not None:
        before, asked = config.current(), [(step, step._workers) for step in pipeline._lineage()]
        config.change(**dataclasses.asdict(setting))
        try:
            for step, _ in asked:
                step._workers = None
            yield loader
        finally:
            for step, workers in asked:
                step._workers = workers
            release(loader)
            config.change(**dataclasses.asdict(before))
        return
    kept = setting.executor == "persistent"
    twin = copied(loader, prefetch_factor=setting.prefetch, persistent_workers=kept)
    twin = with_workers(twin, setting.workers)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")
            yield twin
    finally:
        release(twin)


def release(loader: Any) -> None:
    """Stop the workers that it keeps between epochs."""
    if (pipeline := pipeline_of(loader)) is not None:
        pipeline._epochs.parked.release()
    elif is_torch_loader(loader):
        from mploader.loader import torch_private

        torch_private.stop_persistent_workers(loader)


def sharded(loader: Any, rank: int, world: int) -> Any:
    """One rank's part. What has a sampler of its own, or is a stream, must follow RANK itself."""
    if isinstance(loader, Dataset):
        return loader if loader.is_sharded() else loader.shard()
    data = _torch_data()
    if not is_torch_loader(loader) or not loader.batch_size:
        return loader
    if type(loader.sampler) not in (data.RandomSampler, data.SequentialSampler):
        return loader
    shuffle = type(loader.sampler) is data.RandomSampler
    sampler = data.DistributedSampler(loader.dataset, world, rank, shuffle)
    batches = data.BatchSampler(sampler, loader.batch_size, loader.drop_last)
    return copied(loader, sampler=sampler, batch_sampler=batches)


def describe(loader: Any) -> str:
    if isinstance(loader, Dataset):
        return repr(loader)
    return describe_loader(loader) if is_torch_loader(loader) else type(loader).__name__
