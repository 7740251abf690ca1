"""Refuses an ``IterableDataset`` that every worker reads whole.

Workers can divide a stream only if they know their number or talk to something outside their
process. So each reports whether it did either, and the main process compares what two of them give.
"""

from __future__ import annotations

import hashlib
import io
import pickle
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset

from mploader.loader import components
from mploader.loader.frameworks import user_code

_SAMPLES_ALIKE = 64  # more than independent draws give by chance

_REPEATED = (
    "each of this DataLoader's {workers} workers reads the whole of {name}, so every sample would "
    "come {workers} times. Split the stream in its __iter__:\n"
    "    info = torch.utils.data.get_worker_info()\n"
    "    yield from itertools.islice(samples, info.id, None, info.num_workers)\n"
    "Or use num_workers=1. If the repeats are meant, pass repair=False to the DataLoader or to "
    "install()."
)


def streams_in(dataset: object) -> list[IterableDataset[object]]:
    if not isinstance(dataset, IterableDataset):
        return []
    return [part for _, part in components.parts_of(dataset) if isinstance(part, IterableDataset)]


class StreamTraits(NamedTuple):
    """What a worker's stream has done so far."""

    knows_worker: bool = False
    communicates: bool = False  # to a queue, a server or the like
    draws: bool = False
    divides: bool = False  # it has asked how many workers there are


class StreamMonitor:
    """Notes, in a worker, whether its stream has any means of taking only a share."""

    def __init__(self, dataset: object, worker_init_fn: object, resumes: bool) -> None:
        # A restored state may hold the share that the stream took when it did know.
        told = resumes or (worker_init_fn is not None and not user_code.only_seeds(worker_init_fn))
        held = (v for s in streams_in(dataset) for v in components.attributes(s).values())
        self._traits = StreamTraits(told, any(map(_is_shared, held)))
        self._sent: StreamTraits | None = None
        self._listener = user_code.CommunicationListener(self._saw_communication)

    def saw_number(self, name: str) -> None:
        if not self._traits.divides:
            self._traits = self._traits._replace(knows_worker=True, divides=name == "num_workers")
            self._listener.stop()

    @property
    def has_updates(self) -> bool:
        return self._sent is not self._traits

    def listen(self) -> None:
        """Watch every call, until the first batch is made or there is an answer."""
        if not any(self._traits):
            self._listener.start()

    def _saw_communication(self) -> None:
        self._traits = self._traits._replace(communicates=True)

    def updates(self, drew: bool) -> tuple[bool, ...] | None:
        self._listener.stop()
        if drew and not self._traits.draws:
            self._traits = self._traits._replace(draws=True)
        sent, self._sent = self._sent, self._traits
        return None if sent == self._traits else tuple(self._traits)


def _is_shared(value: object) -> bool:
    """Forked workers have one position in a file that was open, and one copy of shared memory."""
    if isinstance(value, torch.Tensor):
        return value.is_shared()
    if isinstance(value, io.IOBase):
        return not isinstance(value, io.BytesIO | io.StringIO)
    return type(value).__module__.startswith("multiprocessing.")


class RepeatCheck:
    """Compares two workers' batches in the main process, for one pass or until two differ."""

    def __init__(
        self,
        dataset: object,
        batch_size: int,
        counts: list[int],
        traits_of: Callable[[int], tuple[bool, ...] | None],
    ) -> None:
        self._dataset, self._batch_size, self._traits_of = dataset, batch_size, traits_of
        self._counts, self._ended = list(counts), set[int]()
        self._digests: tuple[dict[int, bytes], ...] = ({}, {})  # of two workers, by position
        self._alike: list[bytes] = []
        self._differs = False
        self._only_draws = user_code.only_draws(streams_in(dataset)[-1])

    def _traits(self) -> StreamTraits:
        pairs = zip(*(self._traits_of(worker) or StreamTraits() for worker in (0, 1)), strict=True)
        return StreamTraits(*map(any, pairs))

    @property
    def is_settled(self) -> bool:
        """Whether the stream is split, even if its shares should hold equal values."""
        return any((self._traits_of(worker) or StreamTraits())[-1] for worker in (0, 1))

    def see(self, worker: int, batch: Callable[[], object]) -> None:
        """Compare a batch with the other worker's, before it is handed out."""
        place = self._counts[worker]
        self._counts[worker] += 1
        if worker > 1 or self._differs:
            return
        digest, theirs = _digest(batch), self._digests[1 - worker].pop(place, None)
        if digest is not None and theirs is None:
            self._digests[worker][place] = digest
            return
        traits = self._traits()
        if digest is None or digest != theirs:
            self._differs = True
            if self._is_hidden(traits) and hasattr(type(streams_in(self._dataset)[-1]), "__len__"):
                self._refuse()
            return
        self._alike.append(digest)
        if traits.knows_worker:
            return  # its shares may begin alike
        if not (traits.communicates or self._may_be_chance(traits)):
            self._refuse()
        if len(self._alike) * self._batch_size >= _SAMPLES_ALIKE and self._varies():
            self._refuse()

    def end(self, worker: int) -> None:
        """Note that this worker has no more batches."""
        self._ended.add(worker)
        if not self._ended >= {0, 1} or not 0 < self._counts[0] == self._counts[1]:
            return
        traits = self._traits()
        equal = not self._differs and self._varies() and not self._may_be_chance(traits)
        if equal or self._is_hidden(traits):
            self._refuse()

    def _may_be_chance(self, traits: StreamTraits) -> bool:
        few = len(self._alike) * self._batch_size < _SAMPLES_ALIKE
        return (traits.draws or self._only_draws) and (few or not self._varies())

    def _is_hidden(self, traits: StreamTraits) -> bool:
        """Whether nothing but random draws can have made the workers' samples differ."""
        return not (traits.knows_worker or traits.communicates or self._only_draws)

    def _varies(self) -> bool:
        """Shares of constant data are equal too. The last batch may differ by being short."""
        return len(set(self._alike[:-1])) > 1

    def _refuse(self) -> None:
        name = type(streams_in(self._dataset)[-1]).__name__
        raise RuntimeError(_REPEATED.format(workers=len(self._counts), name=name))


class _Digester(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        raw = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        return tuple, ((str(value.dtype), tuple(value.shape), raw),)


def _digest(batch: Callable[[], object]) -> bytes | None:
    digest = hashlib.sha1(usedforsecurity=False)
    try:
        _Digester(types.SimpleNamespace(write=digest.update), 5).dump(batch())
    except Exception:
        return None
    return digest.digest()
