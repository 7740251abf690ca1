"""The loader's class, and the switch that gives its engine to torch's own."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeVar

import torch.utils.data
from torch.utils.data import IterableDataset

from mploader import checks
from mploader.loader import gather, private
from mploader.loader.iterators import InlineIterator, LoaderIterator
from mploader.loader.parallel import WorkerIterator
from mploader.loader.pipelines import PipelineBatches, unchanged
from mploader.pipeline.dataset import Dataset
from mploader.workers import system

T_co = TypeVar("T_co", covariant=True)

_MOST_AUTO_WORKERS = 16


class DataLoader(torch.utils.data.DataLoader[T_co]):
    """``torch.utils.data.DataLoader``, with the same arguments and the same batches.

    ``num_workers`` may also be ``"auto"``, and ``dataset`` may also be a pipeline.
    ``fuse=True`` runs torchvision's datasets and transforms on our kernels, with our random draws.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int | Literal["auto"] = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        fuse: bool = False,
    ) -> None:
        self.fuse = checks.flag("fuse", fuse) and not isinstance(dataset, Dataset)
        if isinstance(num_workers, str) and num_workers != "auto":
            raise ValueError(f'num_workers must be a number or "auto", but it is {num_workers!r}')
        of_workers: dict[str, Any] = {
            "timeout": timeout,
            "worker_init_fn": worker_init_fn,
            "multiprocessing_context": multiprocessing_context,
            "prefetch_factor": prefetch_factor,
        }
        of_order: dict[str, Any] = {
            "sampler": sampler,
            "batch_sampler": batch_sampler,
            "generator": generator,
        }
        if isinstance(dataset, Dataset):
            _refuse_for_pipeline(of_order | of_workers | {"timeout": timeout or None})
            workers = None if num_workers == "auto" else num_workers
            dataset = PipelineBatches(dataset, batch_size, shuffle, drop_last, workers, collate_fn)
            batch_size, shuffle, drop_last, collate_fn = None, None, False, unchanged
            num_workers, persistent_workers = 0, False
        elif num_workers == "auto":
            one_gather = gather.can_gather(dataset) and collate_fn is None
            wanted = persistent_workers or any(of_workers.values())
            num_workers = _auto_workers(dataset, one_gather and not wanted)
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            num_workers=num_workers,
            collate_fn=collate_fn,
            pin_memory=pin_memory,
            drop_last=drop_last,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
            **of_order,
            **of_workers,
        )


def _refuse_for_pipeline(options: dict[str, Any]) -> None:
    if given := [name for name, value in options.items() if value is not None]:
        raise ValueError(
            f"a pipeline has its own order and workers, so {', '.join(given)} cannot apply. "
            "Use its sampler and operators, and mploader.config."
        )


def _auto_workers(dataset: Any, needs_none: bool) -> int:
    """Follows from the arguments and the machine, never a timing, so that a seed repeats a run."""
    if needs_none or multiprocessing.current_process().daemon:
        return 0
    if isinstance(dataset, IterableDataset):
        return 1  # more would repeat a stream that does not split itself
    return min(system.usable_cpus(), _MOST_AUTO_WORKERS)


def _start(loader: torch.utils.data.DataLoader[Any]) -> LoaderIterator:
    if loader.num_workers == 0:
        return InlineIterator(loader)
    loader.check_worker_number_rationality()
    return WorkerIterator(loader)


def install() -> None:
    """Make every torch ``DataLoader`` in this process run on mploader, from its next epoch on.

    That includes those that exist already, and those that Accelerate and ``Trainer`` build.
    Persistent workers that have started carry on as they are.
    """
    private.set_engine(torch.utils.data.DataLoader, _start)


def uninstall() -> None:
    """Undo ``install``."""
    private.set_engine(torch.utils.data.DataLoader, None)


private.set_engine(DataLoader, _start)
