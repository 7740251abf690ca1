"""A pipeline as the dataset of a ``DataLoader``."""

from __future__ import annotations

import copy
import dataclasses
import functools
import hashlib
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from mploader import config
from mploader.config import ErrorSamplesMode
from mploader.engine.checkpoint import State
from mploader.loader.frameworks import accelerate, lightning
from mploader.pipeline.base import Pipeline
from mploader.pipeline.dataset import Dataset
from mploader.pipeline.iterators import DictIterator, TupleIterator
from mploader.pipeline.loops import Loops
from mploader.pipeline.on_device import DeviceRows
from mploader.pipeline.state import Position
from mploader.randomness.draws import mix

_SHUFFLE_BUFFER = 10_000  # matters only for rows that must be read in order
Rows = TupleIterator | DictIterator | DeviceRows


class PipelineBatches(IterableDataset[object]):
    """The finished batches of a pipeline, as tensors.

    A loader holds it with no workers and no batching of its own, so that a framework which builds
    the loader again from its attributes cannot repeat the stream or batch it twice.
    """

    def __init__(
        self,
        pipeline: Dataset,
        batch_size: int | None = None,
        shuffle: bool | None = None,
        drop_last: bool = False,
        workers: int | None = None,
        collate_fn: Callable[[Any], object] | None = None,
        device: torch.device | str | int | None = None,
        error_mode: ErrorSamplesMode | None = None,
        as_dict: bool = False,
    ) -> None:
        is_batched = makes_batches(pipeline)
        if is_batched and batch_size == 1:  # the default
            batch_size = None
        if is_batched and batch_size is not None:
            raise ValueError(f"the pipeline makes its own batches: leave out {batch_size=}")
        if drop_last and batch_size is None:
            raise ValueError("drop_last needs a batch_size. In a pipeline, use drop_remainder.")
        in_order = shuffle is not None and not shuffle and pipeline.is_shuffled()
        if shuffle and not _is_mixed(pipeline):
            if is_batched:
                raise ValueError("shuffle=True would mix whole batches: shuffle in the pipeline")
            was_shuffled, pipeline = pipeline.is_shuffled(), pipeline.shuffle(_SHUFFLE_BUFFER)
            pipeline._loader_reorders = was_shuffled
        if batch_size is not None and collate_fn is None:
            pipeline, batch_size = pipeline.batch(batch_size, drop_last), None
        self.pipeline = pipeline = _run_with(pipeline, workers, error_mode, in_order)
        self._group, self._drop_last, self._collate_fn = batch_size, drop_last, collate_fn
        # What a collate_fn makes is moved afterwards, by the loader.
        self.on_device = (
            pipeline.to_device(device) if device is not None and not collate_fn else None
        )
        self._as_dict = as_dict
        self._loaded: State | None = None
        self._position: Position | None = None  # of the latest pass, until that ends
        self._unread: weakref.ref[TupleIterator | DictIterator] | None = None  # the latest pass
        self._torch_seeds: tuple[int, int] | None = None  # see ``_follow_torch``
        if in_order:
            pipeline._known_length()  # to refuse now a sampler that has no order

    def set_epoch(self, epoch: int) -> None:
        self.pipeline.set_epoch(epoch)

    def __len__(self) -> int:
        # ``list(loader)`` asks just after ``iter``, and must not read a stream twice.
        unread = None if self._loaded or self._unread is None else self._unread()
        whole, rest = divmod(self._count(unread), self._group or 1)
        return whole + bool(rest and not self._drop_last)

    def _count(self, unread: TupleIterator | DictIterator | None) -> int:
        try:
            return self.pipeline._size(unread)
        finally:
            if unread:  # counting may have begun its epoch
                self._position = unread._loops.position

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_unread": None}

    def __iter__(self) -> Iterator[object]:
        self._position = None
        if self.pipeline.is_sharded():
            accelerate.refuse_second_sharding()
        elif error := lightning.unsharded_error(self):
            return _raising(error)  # its teardown would hide an error from ``iter``
        self._follow_torch()
        rows = self._rows()
        self._unread = weakref.ref(rows._batches if isinstance(rows, DeviceRows) else rows)
        return self._batches(rows)

    def _follow_torch(self) -> None:
        """Unless ``config.set_seed`` was called, start afresh after each ``torch.manual_seed``."""
        pipeline, epochs = self.pipeline, self.pipeline._epochs
        if pipeline._common_seed() is not None:
            return
        state = hashlib.sha256(torch.get_rng_state().numpy().data).digest()
        initial, drawn = torch.initial_seed(), mix(int.from_bytes(state[:8]))
        before = self._torch_seeds
        if before is None or before[0] != initial or before[1] == drawn:
            self._torch_seeds = initial, drawn
            if config.current().seed is None and not self._loaded:
                # A framework that sets the epoch resumes by it, with the generator elsewhere.
                told = epochs.was_set(pipeline)
                goes_on = told or before is None or pipeline.is_sharded()
                epoch = epochs.upcoming(pipeline) if goes_on else 0
                epochs.go_on_from(pipeline, epoch, mix(initial) if told else drawn)

    def _rows(self) -> Rows:
        source: Any = self.pipeline if self.on_device is None else self.on_device
        create = source.create_dict_iterator if self._as_dict else source.create_tuple_iterator
        as_tensors = {"output_numpy": False} if self.on_device is None else {}
        rows: Rows = create(num_epochs=1, **as_tensors)
        return rows

    def _batches(self, rows: Rows) -> Iterator[object]:
        loaded, self._loaded, self._unread = self._loaded, None, None
        if self.pipeline._epochs.was_set(self.pipeline):  # perhaps since counting began another
            rows = self._rows()
        if loaded:
            rows.load_state_dict(loaded)
        batches: Iterator[Any] = iter(rows.__next__, None)
        if self._group:
            batches = map(_with_plain_text, batches) if self._as_dict else batches
            batches = self._grouped(batches, self._group)
        for batch in batches if self._collate_fn is None else map(self._collate_fn, batches):
            loaded = None
            self._position = rows.marked if isinstance(rows, DeviceRows) else rows._loops.position
            yield batch
            del batch  # which would keep its block while the next is waited for
        self._position = None
        if loaded:  # all that was left is what drop_last drops
            yield from self._batches(self._rows())

    def snapshot(self) -> Callable[[], State]:
        """Notes the present place, and returns the function that gives the pipeline's state."""
        loops, at = Loops(self.pipeline), copy.copy(self._position)
        if self._loaded or at is None:  # the next epoch is known only now
            return functools.partial(copy.deepcopy, self._loaded or loops.state_dict(None))
        if held := lightning.fetched().held:
            group = self._group or 1
            at = dataclasses.replace(at, delivered=(-(-at.delivered // group) - held) * group)
        return functools.partial(loops.state_dict, at)

    def load(self, state: State) -> int:
        """Returns the epoch that the next loop is in."""
        loops = Loops(self.pipeline)
        loops.load_state_dict(state)
        self._loaded = loops.state_dict(None)
        return loops.current().epoch

    def _grouped(self, rows: Iterator[object], size: int) -> Iterator[list[object]]:
        while group := list(itertools.islice(rows, size)):
            if len(group) == size or not self._drop_last:
                yield group


def _raising(error: Exception) -> Iterator[object]:
    yield from ()
    raise error


def makes_batches(pipeline: Dataset) -> bool:
    if pipeline._has_step("Unbatch"):
        return pipeline.is_batched()
    return any(step._batch_size for step in pipeline._lineage())


def _with_plain_text(row: dict[str, object]) -> dict[str, object]:
    """Collators that take dicts tell text from numbers by ``isinstance(value, str)``."""
    for name, value in row.items():
        if isinstance(value, np.ndarray) and not value.ndim and value.dtype.kind in "UT":
            row[name] = value.item()
    return row


def _is_mixed(pipeline: Pipeline) -> bool:
    """Whether any of its rows may come anywhere, which shuffling each part of a concat fails."""
    if pipeline._is_shuffled() or pipeline._step.name in ("Split", "Zip"):
        return pipeline.is_shuffled()
    return len(pipeline._children) == 1 and _is_mixed(pipeline._children[0])


def _run_with(
    pipeline: Dataset, workers: int | None, error_mode: ErrorSamplesMode | None, in_order: bool
) -> Dataset:
    """The same pipeline, with the same epochs and states, but run as the loader was told to."""
    if not workers and error_mode is None and not in_order:
        return pipeline
    twin = object.__new__(type(pipeline))  # ``copy`` would build it again, and lose a cache
    vars(twin).update(vars(pipeline), _token=object(), _identified=None, _counted=None)
    twin._workers, twin._error_mode = workers or pipeline._workers, error_mode
    twin._in_order = in_order
    twin._loader_reorders |= in_order
    return twin


def unchanged(batch: object) -> object:
    return batch
