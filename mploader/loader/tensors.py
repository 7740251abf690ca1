"""Tensors over slots, and how tensors cross between processes without /dev/shm."""

from __future__ import annotations

import math
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from mploader.loader import torch_private
from mploader.workers import system
from mploader.workers.transport import link, slots

Reduced = str | tuple[object, ...]  # what ``__reduce__`` returns

_NATIVE = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64"
NUMPY_DTYPES = {
    getattr(torch, name): np.dtype(name) for name in (*_NATIVE.split(), "complex64", "complex128")
}
TORCH_DTYPES = {theirs: ours for ours, theirs in NUMPY_DTYPES.items()}
# Those that NumPy lacks travel as integers of their size.
_CARRIERS = {dtype: dtype for dtype in NUMPY_DTYPES} | {
    torch.bfloat16: torch.int16,
    torch.float8_e4m3fn: torch.int8,
    torch.float8_e5m2: torch.int8,
}
_DTYPES = tuple(_CARRIERS)
_DTYPE_NUMBERS = {dtype: number for number, dtype in enumerate(_DTYPES)}
_ALIGNMENT = 64  # as torch's allocator; BLAS may round differently at another
_INT64 = np.dtype(np.int64)
_WIDEST_SPAN = 4  # a view that uses less than this share of its memory is compacted


def is_plain(value: object) -> bool:
    """Whether it is a tensor that is no more than numbers in main memory."""
    return (
        type(value) is torch.Tensor
        and value.is_cpu
        and value.dtype in _CARRIERS
        and value.layout is torch.strided
        and not (value.requires_grad or value.is_nested or value.is_conj() or value.is_neg())
    )


def from_array(array: np.ndarray) -> torch.Tensor:
    """A tensor for an array that nobody else will use."""
    tensor = torch.from_numpy(array)
    # Labels are spared the copy: no rounding depends on where they lie.
    return tensor.clone() if array.dtype != _INT64 and tensor.data_ptr() % _ALIGNMENT else tensor


def empty_array(shape: Sequence[int], dtype: np.dtype, pool: slots.Pool) -> np.ndarray:
    """Allocate as ``slots.empty`` does, aligned so that ``from_array`` will not copy it."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes >= slots.SMALL_BYTES:
        return np.ndarray(shape, dtype, pool.take(nbytes))
    memory = np.empty(nbytes + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -system.address(memory) % _ALIGNMENT)


def empty(shape: Sequence[int], dtype: torch.dtype, pool: slots.Pool) -> torch.Tensor:
    """Allocate an empty tensor in a slot. The dtype must be that of a plain tensor."""
    carrier = _CARRIERS[dtype]
    tensor = from_array(empty_array(shape, NUMPY_DTYPES[carrier], pool))
    return tensor if carrier is dtype else tensor.view(dtype)


def slot_storage(nbytes: int) -> torch.UntypedStorage:
    if nbytes < slots.SMALL_BYTES:
        return torch.UntypedStorage(nbytes)
    return _storage_over(slots.empty((nbytes,), np.uint8))


class Outgoing:
    """A contiguous array that arrives as a tensor, which spares the worker making one."""

    __slots__ = ("array",)

    def __init__(self, array: np.ndarray) -> None:
        self.array = array

    def __reduce__(self) -> Reduced:
        array = self.array
        number = _DTYPE_NUMBERS[TORCH_DTYPES[array.dtype]]
        return _rebuild_tensor, (link.buffer_of(array), number, array.shape, None)


def _reduce_tensor(tensor: torch.Tensor) -> Reduced:
    if not is_plain(tensor) or not tensor.numel() or vars(tensor):
        return tensor.__reduce_ex__(5)
    dtype = tensor.dtype
    array = (tensor if dtype in NUMPY_DTYPES else tensor.view(_CARRIERS[dtype])).numpy()
    shape, strides = array.shape, None
    if not array.flags.c_contiguous:
        steps = zip(shape, array.strides, strict=True)
        span = 1 + sum((size - 1) * stride for size, stride in steps) // array.itemsize
        if span > _WIDEST_SPAN * array.size:
            array = array.copy()
        else:
            strides = array.strides
            array = np.lib.stride_tricks.as_strided(array, (span,), (array.itemsize,))
    return _rebuild_tensor, (link.buffer_of(array), _DTYPE_NUMBERS[dtype], shape, strides)


def _rebuild_tensor(
    buffer: bytearray | np.ndarray,
    number: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...] | None,
) -> torch.Tensor:
    dtype = _DTYPES[number]
    carrier = _CARRIERS[dtype]
    if type(buffer) is bytearray and strides:  # a later clone would close the gaps
        buffer = from_array(np.frombuffer(buffer, np.uint8)).numpy()
    tensor = from_array(np.ndarray(shape, NUMPY_DTYPES[carrier], buffer, 0, strides))
    return tensor if carrier is dtype else tensor.view(dtype)


def _reduce_typed(storage: torch.TypedStorage) -> Reduced:
    untyped = torch_private.untyped_storage(storage)  # one object for all views, so it is sent once
    if untyped.device.type != "cpu":
        return storage.__reduce__()
    return torch_private.typed_storage, (untyped, storage.dtype)


def _reduce_untyped(storage: torch.UntypedStorage) -> Reduced:
    if storage.device.type != "cpu":
        return storage.__reduce__()
    if not storage.nbytes():
        return torch.UntypedStorage, ()
    return _storage_over, (pickle.PickleBuffer(torch_private.storage_bytes(storage)),)


def _storage_over(buffer: bytearray | np.ndarray) -> torch.UntypedStorage:
    return from_array(np.frombuffer(buffer, np.uint8)).untyped_storage()


def _is_shared(value: object) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.layout is torch.strided
        and (value.is_cuda or (value.is_cpu and value.is_shared()))
    )


def register_job_reducers() -> None:
    """Let workers that are not forked map one copy of a dataset's tensors."""
    from mploader.workers.transport import job_pickle  # cloudpickle is slow to import

    job_pickle.REDUCERS.update(_STORAGE_REDUCERS)
    if _is_shared not in job_pickle.SHARED_TESTS:
        job_pickle.SHARED_TESTS.append(_is_shared)


# Subclasses, sparse tensors and the like keep their own form, down to these.
_STORAGE_REDUCERS: dict[type, Callable[[Any], Reduced]] = {
    torch.TypedStorage: _reduce_typed,
    torch.UntypedStorage: _reduce_untyped,
}
link.REDUCERS.update(_STORAGE_REDUCERS)
link.REDUCERS.update({torch.Tensor: _reduce_tensor, Outgoing: Outgoing.__reduce__})
