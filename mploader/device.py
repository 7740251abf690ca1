"""Moves batches to a torch device ahead of the step that uses them.

For CUDA, a batch is copied on a stream of its own, straight from the memory that the workers
filled, which is page-locked for the purpose. The batch is held until its copy has ended, and while
it is held its slot is not filled again.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from mploader import extras
from mploader.workers import pagelocks, spans

if TYPE_CHECKING:
    from torch import Tensor, UntypedStorage
    from torch import device as Device
    from torch.cuda import Event, Stream

_HOLD_NO_SLOT = (str, bytes, int, float, np.number, type(None))


def map_tensors(
    function: Callable[[Tensor], object],
    value: object,
    other: Callable[[object], object] = lambda item: item,
) -> Any:
    """``value`` with ``function`` applied to each dense tensor, and ``other`` to every other leaf.

    Containers keep their types.
    """
    torch = extras.require("torch", "torch")

    def walk(item: Any) -> object:
        if isinstance(item, torch.Tensor):
            is_dense = item.layout is torch.strided and not item.is_nested
            return function(item) if is_dense else other(item)
        if isinstance(item, Mapping):
            return rebuilt(item, [walk(inner) for _, inner in item.items()])
        if isinstance(item, torch.nn.utils.rnn.PackedSequence):  # its batch_sizes stay on the CPU
            return other(item)
        is_sequence = type(item) in (list, tuple) or _is_named_tuple(item)
        return rebuilt(item, map(walk, item)) if is_sequence else other(item)

    return walk(value)


def _moved_by_itself(device: Device, item: object) -> object:
    """A sparse tensor, a ``PackedSequence`` or a graph knows what to move. An array's ``to``, as
    in astropy, converts units."""
    move = None if isinstance(item, (*_HOLD_NO_SLOT, np.ndarray)) else getattr(item, "to", None)
    moved = move(device) if callable(move) else None
    return item if moved is None else moved


def rebuilt(container: Any, items: Iterable[object]) -> Any:
    """A mapping or sequence like ``container``, with these in place of its values."""
    if not isinstance(container, Mapping):
        return type(container)(*items) if _is_named_tuple(container) else type(container)(items)
    made = dict(zip(container, items, strict=True))
    if not isinstance(container, MutableMapping):
        return made
    (clone := copy.copy(container)).update(made)
    return clone


def _is_named_tuple(item: object) -> bool:
    return isinstance(item, tuple) and hasattr(item, "_fields")


class Transfer:
    """One batch on its way. ``finish`` gives it to the current stream."""

    def __init__(
        self, batch: object, event: Event | None = None, device: Device | None = None
    ) -> None:
        self._batch, self._event, self._device = batch, event, device

    def finish(self) -> Any:
        if self._event is None or self._device is None:
            return self._batch
        stream = extras.require("torch", "torch").cuda.current_stream(self._device)
        stream.wait_event(self._event)

        def hand_over(tensor: Tensor) -> Tensor:
            # The copy stream allocated it, and must not reuse it while this one works.
            tensor.record_stream(stream)
            return tensor

        # We cannot reach the tensors inside other objects, so they are copied on this stream.
        move = functools.partial(_moved_by_itself, self._device)
        return map_tensors(hand_over, self._batch, move)


class Uploader:
    """Starts each batch's copy to ``device``. ``then`` runs there, on the copied batch."""

    def __init__(
        self, device: Device | str | int, then: Callable[[Any], Any] | None = None
    ) -> None:
        self._torch = torch = extras.require("torch", "torch")
        self.device, self._then = torch.device(device), then or _unchanged
        self._stream, self._locks_pages = None, True
        self._in_flight: deque[tuple[Event, object]] = deque()  # each with the batch that it reads
        if self.device.type == "cuda":
            if not torch.cuda.is_available():
                raise RuntimeError(f"cannot send batches to {device!r}: torch finds no CUDA device")
            if self.device.index is None:
                self.device = torch.device("cuda", torch.cuda.current_device())
            self._stream = _copy_stream(self.device)
            # The batches are an argument, so that they outlive their copies even if we do not.
            weakref.finalize(self, _drain, os.getpid(), self._stream, self._in_flight)

    def start(self, batch: object) -> Transfer:
        with spans.span(spans.DEVICE_COPY):
            return self._start(batch)

    def _start(self, batch: object) -> Transfer:
        if self._stream is None:
            move = functools.partial(_moved_by_itself, self.device)
            return Transfer(self._then(map_tensors(move, batch, move)))
        while self._in_flight and self._in_flight[0][0].query():
            self._in_flight.popleft()
        with self._torch.cuda.stream(self._stream):
            with spans.listener.on_device(spans.DEVICE_COPY, self._stream):
                moved = map_tensors(self._copy, batch, self._pass_on)
            if self._then is not _unchanged:
                with spans.listener.on_device(spans.DEVICE_TRANSFORMS, self._stream):
                    moved = self._then(moved)
            event = self._stream.record_event()
        self._in_flight.append((event, batch))
        return Transfer(moved, event, self.device)

    def _copy(self, tensor: Tensor) -> Tensor:
        if self._locks_pages and tensor.is_cpu and not self._cover(tensor.untyped_storage()):
            # Torch cannot clear the refusal, and would raise it at the next kernel launch.
            with contextlib.suppress(RuntimeError):
                self._torch.ones(1, device=self.device)
        return tensor.to(self.device, non_blocking=True)

    def _cover(self, storage: UntypedStorage) -> bool:
        cudart = self._torch.cuda.cudart()
        return pagelocks.cover(cudart, storage.data_ptr(), storage.nbytes(), self._stream)

    def _pass_on(self, item: object) -> object:
        """What stays on the host may view a slot, and the user may copy it: see ``pagelocks``."""
        is_text = isinstance(item, np.ndarray) and item.dtype.kind in "SUT"
        if self._locks_pages and not is_text and not isinstance(item, _HOLD_NO_SLOT):
            self._locks_pages = False
            pagelocks.end_all()
        return item


def _unchanged(batch: object) -> object:
    return batch


@functools.cache
def _copy_stream(device: Device) -> Stream:
    """One for each device, since torch reuses freed memory only on the stream that allocated it."""
    return extras.require("torch", "torch").cuda.Stream(device)


def _drain(owner: int, stream: Stream, in_flight: deque[tuple[Event, object]]) -> None:
    if owner == os.getpid():
        with contextlib.suppress(RuntimeError):  # CUDA has shut down
            stream.synchronize()
    in_flight.clear()


class DeviceIterator:
    """Gives either front's ``batches`` on the device.

    If it ``reads_ahead``, the next batch's copy is begun before each is handed out, and ``mark`` is
    asked for the place of ``batches`` before each is read. ``marked`` is its answer for the next
    batch that the user will get, or None while none is waiting.
    """

    def __init__(
        self,
        batches: Any,
        uploader: Uploader,
        mark: Callable[[], object] | None = None,
        reads_ahead: bool = True,
    ) -> None:
        self._batches, self._uploader = batches, uploader
        self._mark, self._reads_ahead = mark, reads_ahead
        self._waiting: Transfer | Exception | None = None
        self.marked: Any = None
        self._interruption: type[BaseException] | None = None
        self._turn = threading.RLock()  # threads may share an iterator

    def __iter__(self) -> Self:
        return self

    def stats(self) -> dict[str, Any]:
        """Return the waits for the rows before the copy, which are one batch ahead.

        The keys are ``batches``, ``seconds``, ``first_batch_s``, ``wait_s``, ``wait_share``,
        ``wait_p50_ms``, ``wait_p99_ms``, ``epoch_start_s`` and ``bottleneck``.
        """
        return self._batches.stats()

    def __next__(self) -> Any:
        if not self._reads_ahead:
            return self._uploader.start(next(self._batches)).finish()
        before = self.marked
        try:
            with self._turn:
                if self._interruption:
                    raise RuntimeError(
                        f"this iterator's batches were stopped by {self._interruption.__name__}. "
                        "Begin a new loop."
                    )
                if self._waiting is None:
                    self._pull()
                current, self._waiting, before, self.marked = self._waiting, None, self.marked, None
                if not isinstance(current, Transfer):
                    raise current or StopIteration  # an epoch's end or an error, each in its turn
                self._pull()
                return current.finish()
        except Exception:
            raise
        except BaseException as error:  # the batches in hand are lost
            self._interruption, self.marked = error.__class__, before or self.marked
            raise

    def _pull(self) -> None:
        self.marked = self._mark() if self._mark else None
        try:
            self._waiting = self._uploader.start(next(self._batches))
        except Exception as error:
            self._waiting = error

    def _drop(self) -> None:
        """Forget the batch that is waiting."""
        self._waiting = self.marked = self._interruption = None
