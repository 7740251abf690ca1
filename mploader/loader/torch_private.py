"""Every use of torch's private names, so that a new release of torch is one file to check."""

from __future__ import annotations

import contextlib
import ctypes
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
from torch._utils import ExceptionWrapper
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, IterDataPipe, MapDataPipe, graph_settings
from torch.utils.data._utils import collate, pin_memory, worker
from torch.utils.data.dataloader import (
    _BaseDataLoaderIter,
    _MultiProcessingDataLoaderIter,
    _sharding_worker_init_fn,
)

from mploader.workers import spans

TensorT = TypeVar("TensorT", bound=torch.Tensor)
Rules = dict[Any, Callable[..., object]]

DATAPIPES = (IterDataPipe, MapDataPipe)
NUMPY_SCALARS = (np.bool_, np.number, np.object_)
STOCK_RULES: Rules = {
    torch.Tensor: collate.collate_tensor_fn,
    np.ndarray: collate.collate_numpy_array_fn,
    NUMPY_SCALARS: collate.collate_numpy_scalar_fn,
    float: collate.collate_float_fn,
    int: collate.collate_int_fn,
    str: collate.collate_str_fn,
    bytes: collate.collate_str_fn,
}
map_leaves: Callable[[type, Callable[[Any], object], Any], Any] = tree_map_only
collate_by_rules = collate.collate
FETCHER_MAKER = torch.utils.data._DatasetKind, "create_fetcher"
profiling = torch._C._autograd._profiler_enabled
_torch_get_iterator = DataLoader._get_iterator


def pinned(batch: object, device: str | None) -> object:
    with spans.span(spans.PINNING):
        return pin_memory.pin_memory(batch, device)


def rules_are_stock() -> bool:
    """Whether nobody has changed ``default_collate``: its rules, or torch's default device."""
    modes = torch._C._len_torch_function_stack()
    return not modes and collate.default_collate_fn_map == STOCK_RULES


def set_engine(kind: type, start: Callable[[DataLoader[object]], object] | None) -> None:
    """Make loaders of this class get their iterators from ``start``, or with None from torch."""
    kind._get_iterator = start or _torch_get_iterator  # type: ignore[attr-defined]


def drop_iterator(loader: DataLoader[object]) -> None:
    """Stop the persistent workers, if there are any."""
    if (iterator := loader._iterator) is not None:
        loader._iterator = None
        iterator._shutdown_workers()  # type: ignore[attr-defined]


def use_engine_of(loader: DataLoader[object], kind: type | None) -> None:
    """Make this one loader get its iterators as ``kind`` does, or for None as torch does."""
    start = _torch_get_iterator if kind is None else kind._get_iterator  # type: ignore[attr-defined]
    vars(loader)["_get_iterator"] = types.MethodType(start, loader)


def runs_on_torch(loader: DataLoader[object]) -> bool:
    return getattr(loader._get_iterator, "__func__", None) is _torch_get_iterator


def twin_of(loader: DataLoader[object], kind: type) -> Any:
    """A loader of class ``kind`` with the same arguments and engine, and no workers yet."""
    twin: Any = object.__new__(kind)
    vars(twin).update(vars(loader), _iterator=None)
    if start := vars(twin).get("_get_iterator"):
        vars(twin)["_get_iterator"] = types.MethodType(start.__func__, twin)
    return twin


def stop_persistent_workers(loader: DataLoader[object]) -> None:
    loader._iterator = None


def steps_of(sequential: torch.nn.Sequential) -> dict[str, Any]:
    return sequential._modules


class BaseIterator(_BaseDataLoaderIter):
    """Torch's own start of an epoch, with its draws and warnings, under names of our own."""

    def __init__(self, loader: DataLoader[object]) -> None:
        super().__init__(loader)
        self._batched: bool = self._auto_collation
        self._key_sampler: Any = self._index_sampler
        self._epoch_seed = int(self._base_seed)
        self._pins: bool = self._pin_memory
        self._pin_device = self._pin_memory_device
        self._rank_of_world: tuple[int, int] = self._rank, self._world_size
        self._label = self._profile_name

    @property
    def _source(self) -> Any:
        """The loader's dataset."""
        return self._dataset

    @property
    def _datapipe_seed(self) -> int | None:
        """What an ``IterDataPipe`` is shuffled with in every worker and rank."""
        return self._shared_seed

    def _set_seeds(self, base_seed: int, shared_seed: int | None) -> None:
        """Replace the seeds that were drawn for this epoch.

        Args:
            base_seed: The seed that each worker's own follows from.
            shared_seed: What an ``IterDataPipe`` is shuffled with, or None for other datasets.
        """
        self._epoch_seed, self._shared_seed = base_seed, shared_seed
        if shared_seed is not None:
            seed_datapipe(self._dataset, shared_seed)

    @property
    def _stated_length(self) -> int | None:
        """The length of an iterable dataset, if ``len(loader)`` has asked for it."""
        return self._IterableDataset_len_called

    @property
    def _sampler_iterator(self) -> Iterator[object]:
        """The keys that have not been drawn yet."""
        return self._sampler_iter

    def _restart_sampler(self, loader: DataLoader[object]) -> None:
        """Begin the sampler's next pass, as torch does at the start of an epoch.

        Args:
            loader: The loader that this iterator belongs to.
        """
        super()._reset(loader)

    def _rewind(self, loader: DataLoader[object]) -> None:
        """Begin another epoch with persistent workers.

        Args:
            loader: The loader that this iterator belongs to.
        """
        raise NotImplementedError

    def close(self) -> None:
        """Stop the workers, if there are any. Batches already given stay valid."""

    def _reset(self, loader: DataLoader[object], first_iter: bool = False) -> None:
        self._rewind(loader)

    def _shutdown_workers(self) -> None:  # scripts and libraries call it on torch's iterator
        self.close()


class TorchIterator(_MultiProcessingDataLoaderIter):
    """Torch's own workers."""

    def _before_next_epoch(self, loader: DataLoader[object]) -> None:
        """Persistent workers are about to begin another epoch."""

    def _reset(self, loader: DataLoader[object], first_iter: bool = False) -> None:
        if not first_iter:
            self._before_next_epoch(loader)
        super()._reset(loader, first_iter)


def collectives() -> int:
    """How many collectives this rank has begun with all the others. Asking waits for nothing."""
    distributed, count = torch.distributed, 0
    if distributed.is_available() and distributed.is_initialized():
        world = distributed.get_world_size()
        groups: list[Any] = list(distributed.distributed_c10d._world.pg_map)
        for group in groups:
            with contextlib.suppress(RuntimeError):  # its backend does not count them
                count += group._get_sequence_number_for_group() if group.size() == world else 0
    return count


def first_rank_value(key: str, value: str) -> str:
    """The value that the first rank to come gave for ``key``."""
    try:
        store = torch.distributed.distributed_c10d._get_default_store()
        return store.compare_set(key, "", value).decode()
    except RuntimeError:  # the rank that held the store has finished
        return value


def is_datapipe(dataset: object) -> bool:
    return isinstance(dataset, DATAPIPES)


def shard_datapipe(dataset: Any, rank: int, world: int, worker_id: int | None = None) -> None:
    if worker_id is None:
        graph_settings.apply_sharding(dataset, world, rank)
    else:
        _sharding_worker_init_fn(None, world, rank, worker_id)


def seed_datapipe(dataset: Any, seed: int) -> None:
    graph_settings.apply_random_seed(dataset, torch.Generator().manual_seed(seed))


class _NotedInfo(worker.WorkerInfo):
    on_number: Callable[[str], None]

    def __getattribute__(self, name: str) -> object:
        if name in ("id", "num_workers"):
            _NotedInfo.on_number(name)
        return super().__getattribute__(name)


def set_worker_info(on_number: Callable[[str], None] | None, **fields: Any) -> None:
    """Give ``get_worker_info`` its answer in this process. ``on_number`` hears of a split."""
    worker._worker_info = (_NotedInfo if on_number else worker.WorkerInfo)(**fields)
    if on_number:
        _NotedInfo.on_number = on_number


def redirect_shared_storage(allocate: Callable[[int], torch.UntypedStorage]) -> None:
    """Give collate functions our memory where they ask for a file in /dev/shm."""
    original = torch.TypedStorage._new_shared

    def new_shared(
        self: torch.TypedStorage, size: int, *, device: torch.device | str | None = None
    ) -> torch.TypedStorage:
        if torch.device(device or "cpu").type != "cpu":
            return original(self, size, device=device)
        return typed_storage(allocate(size * self._element_size()), self.dtype)

    torch.TypedStorage._new_shared = new_shared  # type: ignore[method-assign]


def typed_storage(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def untyped_storage(storage: torch.TypedStorage) -> torch.UntypedStorage:
    return storage._untyped_storage


def storage_bytes(storage: torch.UntypedStorage) -> ctypes.Array[ctypes.c_char]:
    """A view of a CPU storage. Going through NumPy would make it unresizable for good."""
    view: Any = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    view.owner = storage
    return view


def _holders(tensor: Any) -> tuple[int, int, int]:
    storage = tensor.untyped_storage()
    users = torch._C._storage_Use_Count(storage._cdata)
    return tensor._use_count(), users, sys.getrefcount(storage)


_FRESH_HOLDERS = _holders(torch.empty(1, device="cpu"))


def tensor_without_memory(
    kind: type[TensorT], shape: tuple[int, ...], dtype: torch.dtype
) -> TensorT:
    """``kind`` has a ``__torch_dispatch__``, which answers for it."""
    return torch.Tensor._make_wrapper_subclass(kind, shape, dtype=dtype)


def swap_tensors(first: torch.Tensor, second: torch.Tensor) -> None:
    """Torch's checks read a tensor's properties, which must not reach ``__torch_function__``."""
    with torch._C.DisableTorchFunctionSubclass():
        torch.utils.swap_tensors(first, second)


def owns_memory(tensor: torch.Tensor) -> bool:
    """Whether this Python object is the only way to the tensor's memory."""
    if _holders(tensor) != _FRESH_HOLDERS:
        return False
    storage = tensor.untyped_storage()
    # Memory borrowed from or lent to NumPy, a buffer or a file is not resizable.
    return storage.resizable() and not storage.is_shared()


def raise_as_torch(error: BaseException, where: str, text: str) -> NoReturn:
    """Raise a new exception of the type of ``error``, whose message holds ``text``."""
    wrapper = ExceptionWrapper((type(error), error, None), where)
    wrapper.exc_msg = text
    wrapper.reraise()
    raise AssertionError("unreachable")
