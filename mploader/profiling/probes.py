"""What the engine's marks (``workers/spans``) do while a recording runs."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, cast

import numpy as np

from mploader.columns.columns import Column, LazyColumn, Ragged
from mploader.columns.strings import Strings
from mploader.declared import name_of
from mploader.plan.grouping import Groups
from mploader.profiling import decoder_probes, recorder
from mploader.profiling.device_probes import DeviceTimer
from mploader.profiling.patches import Function, probe_patches
from mploader.profiling.recorder import clock, local
from mploader.profiling.stage_names import step_name
from mploader.randomness.draws import Draws
from mploader.transforms.base import Transform
from mploader.transforms.python import PythonFunctions
from mploader.workers import spans
from mploader.workers.spans import COLLATE, READ, TRANSFORM, F, Job, Stage, T

if TYPE_CHECKING:
    from torch.cuda import Stream
    from torch.utils.data import DataLoader

_FLAT_MAP: Stage = (TRANSFORM, "flat_map")
_MAKERS = "_profiled_makers"
_NO_WORK_LEFT = (Ragged, Strings, Groups)  # lazy columns that only pack their rows

origins: dict[int, Callable[[int], str]] = {}  # how each loader's last plan names a row
_makers_by_class: dict[type, tuple[Stage, ...]] = {}  # of each lazy class, for unmarked columns


class _Listener(spans.Listener):
    def __init__(self) -> None:
        self.device = DeviceTimer()

    def span(self, stage: Stage) -> recorder.Span:
        return recorder.Span(stage)

    def on_device(self, stage: Stage, stream: object) -> AbstractContextManager[None]:
        return self.device.span(stage, cast("Stream", stream))

    def warm_up(self) -> AbstractContextManager[None]:
        return recorder.muted()

    def plan_begins(self, describe_row: Callable[[int], str]) -> None:
        if local.watch.expanding is None:
            origins[local.watch.loader] = describe_row

    def expansion(self, blocks: Iterator[T], origin: int) -> Iterator[T]:
        while True:
            watch = local.watch
            outer = watch.expanding
            watch.expanding = origin if outer is None else outer
            try:
                with recorder.Span(_FLAT_MAP):
                    block = next(blocks, None)
            finally:
                watch.expanding = outer
            if block is None:
                return
            yield block

    def for_workers(self, job: Job) -> Job:
        return Probed.around(job)

    def timed(self, function: F, stage: Stage) -> F:
        return recorder.timed(function, stage)

    def reader(self, read: F, stage: Stage) -> F:
        return cast(F, functools.partial(_read, read, stage))

    def transform(self, act: F, step: object) -> F:
        return cast(F, functools.partial(_transform, act, cast(Transform, step)))

    def row_functions(self, functions: Sequence[F], origins: list[int]) -> Sequence[F]:
        decoder_probes.install()
        return [cast(F, _on_rows(function, origins)) for function in functions]

    def materializing(self, column: object) -> AbstractContextManager[object]:
        if not _has_work_left(column):
            return nullcontext()
        watch, makers = local.watch, _makers(column)
        watch.materialized += 1
        return recorder.Span(_together(makers) if makers else watch.stage or spans.ENGINE)

    def fetcher(self, fetch: F, dataset: object) -> F:
        from mploader.profiling import loader_probes

        return loader_probes.probed_fetch(fetch, dataset)

    def collator(self, collate: F) -> F:
        from mploader.profiling import loader_probes

        return loader_probes.timed_collate(collate)


def install() -> None:
    if not isinstance(spans.listener, _Listener):
        spans.listener = _Listener()
    probe_patches.on_import("torch.utils.data.dataloader", _probe_loaders)


def collect() -> None:
    """Record the work on the device that has ended."""
    if isinstance(spans.listener, _Listener):
        spans.listener.device.collect()


def uninstall() -> None:
    collect()
    spans.listener = spans.NOBODY
    probe_patches.undo()


def _install_with_loaders() -> None:
    """Adds the probes of torch's loaders too. Call it only once torch is fully imported."""
    from mploader.profiling import loader_probes

    install()
    loader_probes.install()


def _probe_loaders(module: ModuleType) -> None:
    def probed(iterate: Function) -> Function:
        def __iter__(loader: DataLoader[object]) -> object:
            _install_with_loaders()
            original = loader.worker_init_fn  # either engine calls it first thing in each worker
            if loader.num_workers:
                loader.worker_init_fn = Probed.around(original, _install_with_loaders)
            try:
                return iterate(loader)
            finally:
                loader.worker_init_fn = original

        return __iter__

    probe_patches.wrap(module.DataLoader, "__iter__", probed)


@dataclass(frozen=True)
class Probed:
    """Calls ``then`` in a worker, with the probes in place however the worker was started."""

    then: Callable[[int], object] | None
    path: str
    loader: int
    pid: int
    install: Callable[[], None] = install

    def __call__(self, worker: int) -> object:
        own_process = os.getpid() != self.pid
        if own_process:
            self.install()
        recorder.become_worker(self.path, self.loader, worker, own_process)
        return None if self.then is None else self.then(worker)

    @classmethod
    def around(cls, then: Job, install: Callable[[], None] = install) -> Job:
        if recorder.path is None:
            return then
        job = cast("Callable[[int], object] | None", then)
        return cast(Job, cls(job, recorder.path, local.watch.loader, os.getpid(), install))


def _read(read: Function, stage: Stage, positions: np.ndarray) -> Mapping[str, Column]:
    with recorder.Span(stage):
        columns = read(positions)
    _mark(columns.values(), (stage,))
    return columns


def _transform(act: Function, step: Transform, draws: Draws, values: list[Column]) -> list[Column]:
    own = step.runs_user_code and isinstance(step, PythonFunctions)  # each has its own stage
    stage = (COLLATE, "rows to and from Python") if own else (TRANSFORM, step.label)
    earlier = [maker for value in values for maker in _makers(value) if maker[0] != READ]
    materialized = local.watch.materialized
    with recorder.Span(stage):
        results = act(draws, values)
    if not hasattr(step, "transforms"):  # a combinator's steps have marked them
        _mark(results, (*earlier, stage) if local.watch.materialized == materialized else (stage,))
    return results


def _on_rows(function: Function, rows: list[int]) -> Function:
    name, watch, unread = name_of(function), local.watch, itertools.cycle(rows)
    if watch.expanding is not None:  # an inner plan's rows go by the row that they were made from
        unread = itertools.cycle([watch.expanding])
    stage = spans.reading(name) if name == "__getitem__" else (TRANSFORM, step_name(function))

    def call(*row: object) -> object:
        origin, before, began = next(unread), watch.switch(stage), clock()
        outer, watch.reading = watch.reading, stage
        try:
            return function(*row)
        finally:
            if (seconds := clock() - began) > watch.floor:
                watch.note_sample(seconds, origin, stage[1])
            watch.reading = outer
            watch.switch(before)

    call.__name__ = name
    return call


# A lazy column works when it is materialized. That time goes to the steps that put the work off.


def _has_work_left(column: object) -> bool:
    return isinstance(column, LazyColumn) and not isinstance(column, _NO_WORK_LEFT)


def _mark(columns: Iterable[Column], makers: tuple[Stage, ...]) -> None:
    for column in filter(_has_work_left, columns):
        vars(column)[_MAKERS] = _makers_by_class[type(column)] = makers


def _makers(column: object) -> tuple[Stage, ...]:
    usual = _makers_by_class.get(type(column))
    return () if usual is None else vars(column).get(_MAKERS, usual)


@functools.cache
def _together(makers: tuple[Stage, ...]) -> Stage:
    names = dict.fromkeys(name for _, name in makers)
    return makers[0] if len(names) == 1 else (TRANSFORM, " + ".join(names) + ", fused")
