"""The loader's class, and the switch that gives its engine to torch's own."""

from __future__ import annotations

import functools
import inspect
import multiprocessing
import numbers
from collections.abc import Callable, Iterable
from multiprocessing.context import BaseContext
from typing import Any, Literal, TypeVar

import torch.utils.data
from torch.utils.data import IterableDataset

from mploader import checks
from mploader.device import Uploader
from mploader.engine.checkpoint import State
from mploader.loader import foreign_workers, gather, saving, torch_private
from mploader.loader.bad_samples.iterator import BadSampleIterator, log_of, mode_of, policy_of
from mploader.loader.epoch_progress import EpochProgress, installed, is_seeded, option, samplers_of
from mploader.loader.frameworks import accelerate_patches, lightning, trainer
from mploader.loader.iterators import InlineIterator, LoaderIterator, LoaderState
from mploader.loader.parallel import WorkerIterator
from mploader.loader.pipelines import PipelineBatches, unchanged
from mploader.loader.seeded import SeededIterator, SeededWorkerIterator
from mploader.loader.uploading import DeviceBatches
from mploader.pipeline.dataset import Dataset
from mploader.plan.bad_samples.log import BadSamples
from mploader.randomness.fingerprints import fingerprint
from mploader.workers import system

T_co = TypeVar("T_co", covariant=True)

_MOST_AUTO_WORKERS = 16
_OPTIONS = ("repair", "fuse", "on_error", "seed_batches", "prefetch_epochs", "_device")
_SHARED = ("state_dict", "load_state_dict", "_is_accelerate_prepared")
# If we are first imported inside one of Lightning's hooks, it has wrapped this for the while.
_torch_init = vars(torch.utils.data.DataLoader).get(
    "__old__init__", torch.utils.data.DataLoader.__init__
)


class DataLoader(torch.utils.data.DataLoader[T_co]):
    """``torch.utils.data.DataLoader``, with the same arguments and the same batches.

    Where torch silently repeats data, the batches differ: a shuffling ``DistributedSampler`` moves
    to its next epoch unless one is set, generator objects are reseeded in workers, persistent
    workers get the dataset's epoch, and a stream that every worker repeats is an error.

    Args:
        dataset: A map-style dataset, an ``IterableDataset``, or a pipeline.
        batch_size: The samples in a batch, or None to give them one by one.
        shuffle: Whether each epoch has a new random order.
        sampler: An iterable of the samples' keys, in place of ``shuffle``.
        batch_sampler: An iterable of each batch's keys, in place of ``batch_size``, ``shuffle``,
            ``sampler`` and ``drop_last``.
        num_workers: The worker processes, or 0 to load in this process. With "auto", the number
            follows the kind of dataset and the usable CPUs.
        collate_fn: A function that makes a batch of a list of samples.
        pin_memory: Whether tensors are copied to page-locked memory. ``device`` takes its place.
        drop_last: Whether a last, short batch is left out.
        timeout: The most seconds to wait for a worker's batch, or 0 for no limit.
        worker_init_fn: A function that each worker calls with its number, after it is seeded.
        multiprocessing_context: How workers start: a start method's name, or its context.
        generator: The ``torch.Generator`` that the shuffle and the workers' seeds are drawn from.
        prefetch_factor: The batches that each worker may be ahead. By default that is 2.
        persistent_workers: Whether the workers are kept from one epoch to the next.
        pin_memory_device: Deprecated by torch, which pins for the current accelerator.
        in_order: False gives each batch as soon as it is ready, whatever its turn.
        fuse: Whether a dataset's torchvision transforms are computed a batch at a time, which is
            faster and may differ from them by rounding. It includes ``seed_batches``.
        device: The device that each batch's tensors arrive on.
        on_error: Whether to "raise" a bad sample's error, or to "replace" or "skip" the sample. By
            default ``config.set_error_samples_mode`` says, and raises.
        seed_batches: Whether random draws follow the batch's number and not the worker that makes
            it, so that any ``num_workers`` gives the same batches.
        prefetch_epochs: Adds to ``seed_batches`` persistent workers that begin the next epoch
            early.
        repair: False gives torch's batches even where torch repeats data.
        as_dict: Whether a pipeline's rows and batches are dicts by column name, and not lists.

    Raises:
        ValueError: If arguments conflict, as in torch; if a pipeline is given a sampler, a
            generator or an option for workers; if any other dataset is given ``as_dict``; or if an
            ``IterableDataset`` is given ``seed_batches`` or ``prefetch_epochs``.

    Example:
        >>> samples = torch.utils.data.TensorDataset(torch.arange(5))
        >>> [n for (n,) in ml.DataLoader(samples, batch_size=2, num_workers=1)]
        [tensor([0, 1]), tensor([2, 3]), tensor([4])]
    """

    _is_accelerate_prepared = accelerate_patches.PatchOnPrepare()

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[object] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int | Literal["auto"] = 0,
        collate_fn: Callable[[Any], object] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: BaseContext | str | None = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        fuse: bool = False,
        device: torch.device | str | int | None = None,
        on_error: Literal["raise", "replace", "skip"] | None = None,
        seed_batches: bool = False,
        prefetch_epochs: bool = False,
        repair: bool = True,
        as_dict: bool = False,
    ) -> None:
        accelerate_patches.apply()
        if checks.flag("as_dict", as_dict) and not isinstance(dataset, Dataset | PipelineBatches):
            raise ValueError("as_dict is for a pipeline. Make this dataset's samples dicts.")
        was_recorded = "__pl_saved_args" in vars(self)
        self.repair = checks.flag("repair", repair)
        self._device, self.on_error = device, on_error
        self.seed_batches = checks.flag("seed_batches", seed_batches)
        self.prefetch_epochs = checks.flag("prefetch_epochs", prefetch_epochs)
        self._dataset_was: object = None  # when the persistent workers were last given an epoch
        is_stream = isinstance(dataset, IterableDataset) and not isinstance(
            dataset, PipelineBatches
        )
        if (seed_batches or prefetch_epochs) and is_stream:
            raise ValueError(
                "seed_batches and prefetch_epochs need batches that any worker can make, and "
                "each worker has its own part of an IterableDataset. Use a pipeline."
            )
        persistent_workers = persistent_workers or prefetch_epochs
        if prefetch_epochs and num_workers == 0 and not isinstance(dataset, Dataset):
            raise ValueError("prefetch_epochs needs num_workers > 0")
        error_mode = mode_of(on_error)
        if device is not None:  # for Lightning to copy; a subclass may have its own `device`
            self.device = torch.device(device)
        pin_memory = pin_memory and device is None  # the copy locks the batch's own pages
        self.fuse = checks.flag("fuse", fuse) and not isinstance(dataset, Dataset)
        if isinstance(num_workers, str) and num_workers != "auto":
            raise ValueError(f'num_workers must be a number or "auto", but it is {num_workers!r}')
        _check_workers(num_workers)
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
            _refuse_for_pipeline({"prefetch_epochs": prefetch_epochs or None})
            workers = None if num_workers == "auto" else num_workers
            dataset = PipelineBatches(
                dataset,
                batch_size,
                shuffle,
                drop_last,
                workers,
                collate_fn,
                device,
                error_mode,
                as_dict,
            )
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
        if not was_recorded:
            lightning.forget_arguments(self)

    def _hand_on(self, loader: torch.utils.data.DataLoader[T_co]) -> None:
        """Make one of ours of the plain loader that a framework has built in place of this."""
        loader.__class__ = DataLoader
        vars(loader).update({name: vars(self)[name] for name in _OPTIONS}, _dataset_was=None)
        vars(loader)["_bad_samples"] = log_of(self)

    def set_epoch(self, epoch: int) -> None:
        """Call ``set_epoch`` on the samplers and the dataset. Persistent workers follow.

        Args:
            epoch: The number of the next epoch, from 0.

        Example:
            >>> sampler = torch.utils.data.DistributedSampler(range(8), num_replicas=2, rank=0)
            >>> ml.DataLoader(range(8), sampler=sampler).set_epoch(3)
            >>> sampler.epoch
            3
        """
        epoch = checks.integer("epoch", epoch)
        loader_state = LoaderState.of(self)
        loader_state.passes.told, loader_state.sets_epoch = epoch, True
        for holder in (*samplers_of(self), self.dataset):
            if hasattr(holder, "set_epoch"):
                holder.set_epoch(epoch)

    def _review_workers(self) -> None:
        """Persistent workers have the dataset and the mode for bad samples that they began with."""
        was = self._dataset_was
        if self.prefetch_epochs:
            self._dataset_was = fingerprint(self.dataset), fingerprint(self.collate_fn)
        if self._iterator is None:
            return
        policy = getattr(self._iterator, "_policy", None)
        if self._dataset_was != was or policy != policy_of(self):
            torch_private.drop_iterator(self)

    def __iter__(self) -> Any:
        if self.persistent_workers:
            self._review_workers()
        if self._device is None or (
            isinstance(self.dataset, PipelineBatches) and self.dataset.on_device is not None
        ):
            return super().__iter__()
        loader_state = LoaderState.of(self)
        loader_state.uploader = loader_state.uploader or Uploader(self._device)
        # Without workers, reading ahead would reorder this process's random draws.
        ahead = self.num_workers > 0 and not foreign_workers.is_foreign(
            self.multiprocessing_context
        )
        return DeviceBatches(super().__iter__(), loader_state.uploader, loader_state, ahead)

    def bad_samples(self) -> BadSamples:
        """Return the samples that it has replaced or skipped, in all of its epochs.

        Example:
            >>> class Numbers(list):
            ...     def __getitem__(self, index):
            ...         return int(super().__getitem__(index))
            >>> loader = ml.DataLoader(Numbers(["1", "two", "3"]), batch_size=3, on_error="skip")
            >>> list(loader)
            [tensor([1, 3])]
            >>> [(bad.index, bad.action) for bad in loader.bad_samples()]
            [(1, 'skipped')]
        """
        if isinstance(self.dataset, PipelineBatches):
            return self.dataset.pipeline.bad_samples()
        return log_of(self).samples()

    def state_dict(self) -> State:
        """Return the place after the batches delivered so far, and the random generators.

        Asking changes nothing. Store it with ``torch.save``, whose ``weights_only=True`` accepts
        it, with ``torch.distributed.checkpoint``, or as JSON.

        Example:
            >>> loader = ml.DataLoader(range(6), batch_size=2)
            >>> first = next(iter(loader))
            >>> torch.save(loader.state_dict(), "loader.pt")
            >>> loader.load_state_dict(torch.load("loader.pt", weights_only=True))
            >>> list(loader)
            [tensor([2, 3]), tensor([4, 5])]
        """
        accelerate_patches.apply()
        return saving.snapshot(self)()

    def load_state_dict(self, state: State) -> None:
        """Make the next loop the rest of the epoch in which a state was saved.

        Unless the dataset is a pipeline, that loop sets this process's global random generators to
        what they were then.

        Args:
            state: What ``state_dict`` returned for a loader of the same data.

        Raises:
            ValueError: If the dataset's class or length differs or, in the middle of an epoch, the
                batch size, the sampler or its number of ranks.

        Example:
            >>> loader, resumed = ml.DataLoader(range(6), 2), ml.DataLoader(range(6), 2)
            >>> first = next(iter(loader))
            >>> resumed.load_state_dict(loader.state_dict())
            >>> list(resumed)
            [tensor([2, 3]), tensor([4, 5])]
        """
        saving.load(self, state)


def _refuse_for_pipeline(options: dict[str, object]) -> None:
    if given := [name for name, value in options.items() if value is not None]:
        raise ValueError(
            f"a pipeline has its own order and workers, so {', '.join(given)} cannot apply. "
            "Use its sampler and operators, and mploader.config."
        )


def _check_workers(count: object) -> None:
    if isinstance(count, numbers.Integral) and int(count) > checks.MOST_WORKERS:
        checks.workers("num_workers", count)


def _auto_workers(dataset: object, needs_none: bool) -> int:
    """Follows from the arguments and the machine, never a timing, so that a seed repeats a run."""
    if needs_none or multiprocessing.current_process().daemon:
        return 0
    if isinstance(dataset, IterableDataset):
        return 1  # more would repeat a stream that does not split itself
    return min(system.usable_cpus(), _MOST_AUTO_WORKERS)


class _InlineWithOptions(SeededIterator, BadSampleIterator, InlineIterator):
    """A class apart, so that a loader without these options pays nothing for them."""


class _WorkersWithOptions(BadSampleIterator, SeededWorkerIterator):
    """The same with workers."""


def _start(
    loader: torch.utils.data.DataLoader[object],
) -> LoaderIterator | foreign_workers.ForeignIterator:
    _check_workers(loader.num_workers)  # it may have been assigned, or be torch's own loader
    if LoaderState.of(loader).progress is None:
        lightning.load_withheld_state(loader)
    loaded = LoaderState.of(loader).loaded
    owes_samples = loaded and loaded.where.get("left over") is not None  # whatever the mode is now
    plain = not (policy_of(loader) or is_seeded(loader) or owes_samples)
    if loader.num_workers == 0:
        return InlineIterator(loader) if plain else _InlineWithOptions(loader)
    loader.check_worker_number_rationality()
    if foreign_workers.is_foreign(loader.multiprocessing_context):
        asks = any(option(loader, name) for name in ("seed_batches", "prefetch_epochs", "fuse"))
        if asks or policy_of(loader) or owes_samples or (loaded and loaded.under_way):
            raise ValueError(
                "on_error, seed_batches, prefetch_epochs, fuse and resuming within an epoch need "
                f"Python's own processes as workers, but {type(loader.multiprocessing_context)} "
                "makes others. Leave out multiprocessing_context."
            )
        if loaded:
            loaded.restore_between_epochs(EpochProgress(loader))
        return foreign_workers.ForeignIterator(loader)
    return WorkerIterator(loader) if plain else _WorkersWithOptions(loader)


@functools.wraps(_torch_init)
def _init_taking_pipelines(
    self: torch.utils.data.DataLoader[object], *args: object, **kwargs: object
) -> None:
    if not isinstance(args[0] if args else kwargs.get("dataset"), Dataset):
        _torch_init(self, *args, **kwargs)
        return
    _, *given = inspect.signature(_torch_init).bind(self, *args, **kwargs).arguments.items()
    trainer.fit_arguments(arguments := dict(given))
    vars(self).update(vars(DataLoader(**arguments)))


def install(repair: bool = True, fuse: bool = False) -> None:
    """Make every torch ``DataLoader`` in this process run on mploader, from its next epoch on.

    That includes those that exist already, and those that Accelerate and ``Trainer`` build.
    Persistent workers that have started carry on as they are. Each loader also gains ``state_dict``
    and ``load_state_dict``, and takes a pipeline as its dataset.

    Args:
        repair: False gives torch's batches from every loader, even where torch repeats data.
        fuse: Whether every loader works as if it were given ``fuse=True``.

    Example:
        >>> ml.install()
        >>> batches = iter(torch.utils.data.DataLoader(range(4), batch_size=2))
        >>> next(batches), type(batches).__module__.startswith("mploader")
        (tensor([0, 1]), True)
        >>> ml.uninstall()
    """
    installed.update(repair=checks.flag("repair", repair), fuse=checks.flag("fuse", fuse))
    torch_private.set_engine(torch.utils.data.DataLoader, _start)
    for name in _SHARED:
        setattr(torch.utils.data.DataLoader, name, vars(DataLoader)[name])
    torch.utils.data.DataLoader.__init__ = _init_taking_pipelines  # type: ignore[method-assign]
    accelerate_patches.apply()


def uninstall() -> None:
    """Undo ``install``, so that torch's loaders run on torch's own code from their next epoch.

    Example:
        >>> ml.install()
        >>> ml.uninstall()
        >>> type(iter(torch.utils.data.DataLoader(range(4)))).__module__
        'torch.utils.data.dataloader'
    """
    installed.update(repair=True, fuse=False)
    torch_private.set_engine(torch.utils.data.DataLoader, None)
    if torch.utils.data.DataLoader.__init__ is _init_taking_pipelines:
        torch.utils.data.DataLoader.__init__ = _torch_init  # type: ignore[method-assign]
    for name in _SHARED:
        if name in vars(torch.utils.data.DataLoader):
            delattr(torch.utils.data.DataLoader, name)


torch_private.set_engine(DataLoader, _start)
