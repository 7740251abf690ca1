"""The same loader under other settings, on another engine, or as one rank of several."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from mploader import config
from mploader.pipeline.dataset import Dataset
from mploader.profiling.traits import is_torch_loader, pipeline_of
from mploader.profiling.watching import describe_loader

if TYPE_CHECKING:
    from torch.utils.data import DataLoader

Loader = Iterable[object]  # a pipeline, a DataLoader, or whatever else a target returns


@dataclasses.dataclass(frozen=True)
class Setting:
    """A loader's ``executor`` is "processes", or "persistent" to keep them between epochs."""

    workers: int
    prefetch: int
    executor: str = "processes"

    def arguments(self, loader: Loader) -> str:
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


def workers_of(pipeline: Dataset) -> int:
    asked = [step._workers for step in pipeline._lineage() if step._workers is not None]
    return max(asked, default=config.get_num_parallel_workers())


def copied(
    loader: DataLoader[object], engine: str | None = None, **attributes: object
) -> DataLoader[object]:
    """A torch loader with no workers yet, on the ``engine`` "torch" or "mploader" if given."""
    from torch.utils.data import DataLoader as plain

    from mploader.loader import DataLoader, torch_private

    to_plain = engine == "torch" and type(loader) is DataLoader
    twin = torch_private.twin_of(loader, plain if to_plain else type(loader))
    vars(twin).update(attributes)
    vars(twin).pop("_mploader", None)
    if engine:
        torch_private.use_engine_of(twin, None if engine == "torch" else DataLoader)
    return twin


def fused(loader: DataLoader[object]) -> DataLoader[object]:
    """The loader on our engine, as if it had been given ``fuse=True``."""
    from mploader.loader import DataLoader

    ours = vars(DataLoader(range(0)))  # for our own arguments, which torch's loader lacks
    return copied(loader, "mploader", **ours | vars(loader) | {"fuse": True, "_iterator": None})


def with_workers(loader: DataLoader[object], workers: int) -> DataLoader[object]:
    if workers:
        return copied(loader, num_workers=workers, prefetch_factor=loader.prefetch_factor or 2)
    return copied(loader, num_workers=0, prefetch_factor=None, persistent_workers=False, timeout=0)


@contextlib.contextmanager
def configured(loader: Loader, setting: Setting) -> Iterator[Loader]:
    """Give the loader with this setting.

    Its workers are stopped at the end, so that they take nothing from the next trial.
    """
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
    assert is_torch_loader(loader)
    kept = setting.executor == "persistent"
    twin = copied(loader, prefetch_factor=setting.prefetch, persistent_workers=kept)
    twin = with_workers(twin, setting.workers)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")
            yield twin
    finally:
        release(twin)


def release(loader: Loader) -> None:
    """Stop the workers that it keeps between epochs."""
    if (pipeline := pipeline_of(loader)) is not None:
        pipeline._epochs.idle_workers.release()
    elif is_torch_loader(loader):
        from mploader.loader import torch_private

        torch_private.stop_persistent_workers(loader)


def sharded(loader: Loader, rank: int, world: int) -> Loader:
    """One rank's part. What has a sampler of its own, or is a stream, must follow RANK itself."""
    if isinstance(loader, Dataset):
        return loader if loader.is_sharded() else loader.shard()
    if not is_torch_loader(loader) or not loader.batch_size:
        return loader
    from torch.utils import data

    if type(loader.sampler) not in (data.RandomSampler, data.SequentialSampler):
        return loader
    shuffle = type(loader.sampler) is data.RandomSampler
    sampler: data.Sampler[int] = data.DistributedSampler(loader.dataset, world, rank, shuffle)
    batches = data.BatchSampler(sampler, loader.batch_size, loader.drop_last)
    return copied(loader, sampler=sampler, batch_sampler=batches)


def describe(loader: Loader) -> str:
    if isinstance(loader, Dataset):
        return repr(loader)
    return describe_loader(loader) if is_torch_loader(loader) else type(loader).__name__
