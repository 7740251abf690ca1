"""What advice must know about a loader. It is noted early, since a script may drop its loader."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeGuard

if TYPE_CHECKING:  # `mploader run` leaves NumPy and torch for the script to import
    from torch.utils.data import DataLoader

    from mploader.pipeline.dataset import Dataset


@dataclass(frozen=True)
class Traits:
    batch_size: int = 1
    is_pipeline: bool = False
    is_cached: bool = False
    uses_threads: bool = False
    is_loader: bool = False  # a DataLoader of anything but a pipeline; the rest are about those
    is_stream: bool = False
    on_torch: bool = False
    restarts_workers: bool = False  # for each epoch
    reads_one_by_one: bool = False
    fuses: bool = False
    library_steps: frozenset[str] = frozenset()  # the stages that are torchvision's or timm's
    image_kernels: str | None = None  # "on", or "off, because ..."


def is_torch_loader(loader: object) -> TypeGuard[DataLoader[object]]:
    data = sys.modules.get("torch.utils.data")
    return data is not None and isinstance(loader, data.DataLoader)


def is_stream(loader: object) -> bool:
    """Whether it is a torch loader of an ``IterableDataset``."""
    data = sys.modules.get("torch.utils.data")
    return data is not None and isinstance(getattr(loader, "dataset", None), data.IterableDataset)


def pipeline_of(loader: object) -> Dataset | None:
    """The loader itself, or the pipeline that it hands out as tensors."""
    from mploader.pipeline.dataset import Dataset

    inner = getattr(getattr(loader, "dataset", None), "pipeline", loader)
    return inner if isinstance(inner, Dataset) else None


def batch_size_of(loader: object) -> int | None:
    """Return the size of the batches, or None if they have no one size or there are none."""
    if (pipeline := pipeline_of(loader)) is not None:
        return size if (size := pipeline.get_batch_size()) > 1 else None
    return getattr(getattr(loader, "batch_sampler", None), "batch_size", None)


def traits_of(loader: object) -> Traits:
    from mploader import config

    size = batch_size_of(loader) or 1
    if (pipeline := pipeline_of(loader)) is not None:
        cached = any(getattr(step, "_cache", None) for step in pipeline._lineage())
        return Traits(size, True, cached, uses_threads=config.current().executor == "threads")
    if not is_torch_loader(loader):
        return Traits(size)

    from mploader.loader import epoch_progress, torch_private
    from mploader.loader.fuse import status
    from mploader.profiling import loader_probes, step_probes

    on_torch = torch_private.runs_on_torch(loader)
    why_off = None if on_torch else status.why_off(loader)
    return Traits(
        size,
        is_loader=True,
        is_stream=is_stream(loader),
        on_torch=on_torch,
        restarts_workers=bool(loader.num_workers) and not loader.persistent_workers,
        reads_one_by_one=size > 1 and loader_probes.reads_one_by_one(loader.dataset),
        fuses=not on_torch and epoch_progress.fuses(loader),
        library_steps=step_probes.library_steps(loader.dataset),
        image_kernels=None if on_torch else f"off, because {why_off}" if why_off else "on",
    )
