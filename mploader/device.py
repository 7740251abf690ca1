"""Moves batches to a torch device ahead of the step that uses them.

For CUDA, a batch is copied on a stream of its own, straight from the memory that the workers
filled, which is page-locked for the purpose. The batch is held until its copy has ended, and while
it is held its slot is not filled again.
"""

from __future__ import annotations

import contextlib
import copy
import os
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from mploader import extras
from mploader.workers import slots

_LOCKED_BYTES = 4 << 30
_PAGE_BYTES = 4096


def map_tensors(function: Callable[[Any], Any], value: Any) -> Any:
    """``value`` with ``function`` applied to each tensor in it. Containers keep their types."""
    torch = extras.require("torch", "torch")

    def walk(item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            return function(item)
        if isinstance(item, MutableMapping):
            clone = copy.copy(item)
            clone.update({key: walk(inner) for key, inner in item.items()})
            return clone
        if isinstance(item, Mapping):
            return {key: walk(inner) for key, inner in item.items()}
        if isinstance(item, tuple) and hasattr(item, "_fields"):
            return type(item)(*map(walk, item))
        return type(item)(map(walk, item)) if type(item) in (list, tuple) else item

    return walk(value)


class Transfer:
    """One batch on its way. ``finish`` gives it to the current stream."""

    def __init__(self, batch: Any, event: Any = None, device: Any = None) -> None:
        self._batch, self._event, self._device = batch, event, device

    def finish(self) -> Any:
        if self._event is not None:
            stream = extras.require("torch", "torch").cuda.current_stream(self._device)
            stream.wait_event(self._event)
            # The copy stream allocated them, and must not reuse them while this one works.
            map_tensors(lambda tensor: tensor.record_stream(stream), self._batch)
        return self._batch


class Uploader:
    """Starts each batch's copy to ``device``. ``then`` runs there, on the copied batch."""

    def __init__(self, device: Any, then: Callable[[Any], Any] | None = None) -> None:
        self._torch = torch = extras.require("torch", "torch")
        self.device, self._then = torch.device(device), then or (lambda batch: batch)
        self._stream = None
        self._in_flight: deque[tuple[Any, Any]] = deque()  # an event, and the batch that it reads
        if self.device.type == "cuda":
            if not torch.cuda.is_available():
                raise RuntimeError(f"cannot send batches to {device!r}: torch finds no CUDA device")
            if self.device.index is None:
                self.device = torch.device("cuda", torch.cuda.current_device())
            self._stream = torch.cuda.Stream(self.device)
            self._locked = _LockedMemory(torch.cuda.cudart(), self._stream.synchronize)
            # The batches are an argument, so that they outlive their copies even if we do not.
            weakref.finalize(self, _drain, self._locked, self._in_flight)

    def start(self, batch: Any) -> Transfer:
        if self._stream is None:
            return Transfer(self._then(map_tensors(lambda t: t.to(self.device), batch)))
        while self._in_flight and self._in_flight[0][0].query():
            self._in_flight.popleft()
        with self._torch.cuda.stream(self._stream):
            moved = self._then(map_tensors(self._copy, batch))
            event = self._stream.record_event()
        self._in_flight.append((event, batch))
        return Transfer(moved, event, self.device)

    def _copy(self, tensor: Any) -> Any:
        if tensor.device.type == "cpu" and tensor.layout == self._torch.strided and tensor.numel():
            storage = tensor.untyped_storage()
            self._locked.cover(storage.data_ptr(), storage.nbytes())
        return tensor.to(self.device, non_blocking=True)


def _drain(locked: _LockedMemory, in_flight: deque[Any]) -> None:
    if locked.owner == os.getpid():
        with contextlib.suppress(RuntimeError):  # CUDA has shut down
            locked.unlock_all()
    in_flight.clear()


class _LockedMemory:
    """Page-locks the used part of each slot when it is first seen. Other memory stays as it is."""

    def __init__(self, cudart: Any, wait_for_copies: Callable[[], None]) -> None:
        self.owner = os.getpid()
        self._cudart, self._wait_for_copies = cudart, wait_for_copies
        self._sizes: OrderedDict[slots.Slot, int] = OrderedDict()  # holding a slot keeps it mapped
        _all_locked.add(self)

    def cover(self, address: int, nbytes: int) -> None:
        slot = slots.shared_slot_at(address) if nbytes >= slots.SMALL_BYTES else None
        if slot is None:
            return
        needed = address + nbytes - slot.address
        if self._sizes.get(slot, 0) < needed:
            self._unlock(slot)
            # A block's later batches lie further on in the slot, so take room for them too.
            size = min(-(-2 * needed // _PAGE_BYTES) * _PAGE_BYTES, slot.size)
            while self._sizes and sum(self._sizes.values()) + size > _LOCKED_BYTES:
                self._unlock(next(iter(self._sizes)))
            if code := int(self._cudart.cudaHostRegister(slot.address, size, 0)):
                raise RuntimeError(f"CUDA cannot page-lock {size:,} bytes: error {code}")
            self._sizes[slot] = size
        self._sizes.move_to_end(slot)

    def _unlock(self, slot: slots.Slot) -> None:
        if self._sizes.pop(slot, None):
            self._wait_for_copies()
            self._cudart.cudaHostUnregister(slot.address)

    def unlock_all(self) -> None:
        self._wait_for_copies()
        for slot in list(self._sizes):
            self._unlock(slot)


_all_locked: weakref.WeakSet[_LockedMemory] = weakref.WeakSet()


def _before_fork() -> None:
    """The driver may keep locked pages from a child, and new workers inherit our slots."""
    for locked in list(_all_locked):
        if locked.owner == os.getpid() and locked._sizes:
            locked.unlock_all()


os.register_at_fork(before=_before_fork)


class Ahead:
    """Gives ``batches`` on the device, with the next one's copy begun before each is handed out.

    ``mark`` is asked before each batch is pulled. ``marked`` is its answer for the next batch that
    the user will get, or None while none is waiting.
    """

    def __init__(self, batches: Iterator[Any], uploader: Uploader, mark: Callable[[], Any]) -> None:
        self._batches, self._uploader, self._mark = batches, uploader, mark
        self._waiting: Transfer | Exception | None = None
        self.marked: Any = None

    def __iter__(self) -> Ahead:
        return self

    def __next__(self) -> Any:
        if self._waiting is None:
            self._pull()
        current, self._waiting, self.marked = self._waiting, None, None
        if not isinstance(current, Transfer):
            raise current or StopIteration  # an epoch's end or an error, each in its turn
        self._pull()
        return current.finish()

    def _pull(self) -> None:
        self.marked = self._mark()
        try:
            self._waiting = self._uploader.start(next(self._batches))
        except Exception as error:
            self._waiting = error

    def drop(self) -> None:
        """Forget the batch that is waiting."""
        self._waiting = self.marked = None
