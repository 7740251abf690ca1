"""Where the stopwatch is started and stopped in pipelines. The engine marks its own spans."""

from __future__ import annotations

import copy
import functools
import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from mploader.columns.block import Block
from mploader.columns.columns import LazyColumn, Ragged
from mploader.columns.strings import Strings
from mploader.declared import import_builtins, name_of
from mploader.plan.collation import Collate
from mploader.plan.grouping import Batched, Groups
from mploader.plan.iterable import Iterated
from mploader.plan.nodes import Reordered
from mploader.plan.source import Read
from mploader.profiling import recorder
from mploader.profiling.patches import Function, probe_patches
from mploader.profiling.recorder import COLLATE, READ, TRANSFORM, clock, local, timing
from mploader.profiling.stage_names import FUSED, reading, step_name
from mploader.transforms.base import Transform
from mploader.transforms.python import PythonFunctions
from mploader.workers import spans
from mploader.workers.spans import Job, Stage

_COLLATION: Stage = (COLLATE, "collation")
_MAKERS = "_profiled_makers"

origins: dict[int, Callable[[int], str]] = {}  # how each loader's last plan names a row
_makers_by_class: dict[type, tuple[Stage, ...]] = {}  # of each lazy class, for unmarked columns


class _Listener(spans.Listener):
    def span(self, stage: Stage) -> recorder.Span:
        return recorder.Span(stage)

    def warm_up(self) -> AbstractContextManager[None]:
        return recorder.muted()

    def plan_begins(self, describe_row: Callable[[int], str]) -> None:
        origins[local.watch.loader] = describe_row

    def for_workers(self, job: Job) -> Job:
        return Probed.around(job)


def install() -> None:
    spans.listener, wrap = _Listener(), probe_patches.wrap
    wrap(Block, "packed", timing((COLLATE, "packing")))
    wrap(Reordered, "get", timing((READ, "sampling")))
    wrap(Read, "get", _reading)
    wrap(Iterated, "blocks", _iterating)
    wrap(Transform, "run", _transforming)
    wrap(PythonFunctions, "apply", _by_function)
    wrap(Batched, "get", timing(_COLLATION))
    wrap(Collate, "__call__", timing(_COLLATION))
    import_builtins()  # so that every kind of column exists
    for kind in _lazy_classes(LazyColumn):
        _makers_by_class.setdefault(kind, ())
        wrap(kind, "materialize", timing(_settling))
    probe_patches.on_import("torch.utils.data.dataloader", _probe_loaders)


def uninstall() -> None:
    spans.listener = spans.NOBODY
    probe_patches.undo()


def _install_with_loaders() -> None:
    """Adds the probes of torch's loaders too. Call it only once torch is fully imported."""
    from mploader.profiling import loader_probes

    install()
    loader_probes.install()


def _probe_loaders(module: Any) -> None:
    def probed(iterate: Function) -> Function:
        def __iter__(loader: Any) -> Any:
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

    then: Any
    path: str
    loader: int
    pid: int
    install: Callable[[], None] = install

    def __call__(self, worker: int) -> Any:
        own_process = os.getpid() != self.pid
        if own_process:
            self.install()
        recorder.become_worker(self.path, self.loader, worker, own_process)
        return None if self.then is None else self.then(worker)

    @classmethod
    def around(cls, then: Any, install: Callable[[], None] = install) -> Any:
        if recorder.path is None:
            return then
        return cls(then, recorder.path, local.watch.loader, os.getpid(), install)


def _reading(get: Function) -> Function:
    def read(node: Read, positions: Any, epoch: int) -> Block:
        source, watch = node.source, local.watch
        stage = reading(getattr(source, "label", type(source).__name__))
        before = watch.switch(stage)
        try:
            block = get(node, positions, epoch)
        finally:
            watch.switch(before)
        _mark(block.columns.values(), (stage,))
        return block

    return read


def _iterating(blocks: Function) -> Function:
    def read(stream: Iterated, *args: Any) -> Iterator[Block]:
        step = recorder.timed(next, reading(stream.label))
        unread = blocks(stream, *args)
        yield from iter(lambda: step(unread, None), None)

    return read


def _transforming(run: Function) -> Function:
    def transform(step: Transform, draws: Any, values: list[Any]) -> list[Any]:
        watch = local.watch
        own = step.runs_user_code and isinstance(step, PythonFunctions)  # each has its own stage
        stage = (COLLATE, "rows to and from Python") if own else (TRANSFORM, step.label)
        earlier = [maker for value in values for maker in _makers(value) if maker[0] != READ]
        materialized, before = watch.materialized, watch.switch(stage)
        try:
            results = run(step, draws, values)
        finally:
            watch.switch(before)
        if not hasattr(step, "transforms"):  # a combinator's steps have marked them
            _mark(results, (*earlier, stage) if watch.materialized == materialized else (stage,))
        return results

    return transform


def _by_function(apply: Function) -> Function:
    def call_each(step: PythonFunctions, draws: Any, values: list[Any]) -> list[Any]:
        rows, probed = draws.origins.tolist(), copy.copy(step)
        probed.functions = tuple(_on_rows(function, rows) for function in step.functions)
        return apply(probed, draws, values)

    return call_each


def _on_rows(function: Function, rows: list[int]) -> Function:
    name, watch, unread = name_of(function), local.watch, itertools.cycle(rows)
    stage = reading(name) if name == "__getitem__" else (TRANSFORM, step_name(function))

    def call(*row: Any) -> Any:
        origin, before, began = next(unread), watch.switch(stage), clock()
        try:
            return function(*row)
        finally:
            if (seconds := clock() - began) > watch.floor:
                watch.note_sample(seconds, origin, stage[1])
            watch.switch(before)

    call.__name__ = name
    return call


# A lazy column works when it is settled. That time goes to the steps that put the work off.


def _lazy_classes(base: type) -> Iterator[type]:
    kinds: list[type] = base.__subclasses__()
    for kind in kinds:
        if not issubclass(kind, Ragged | Strings | Groups):
            yield kind
            yield from _lazy_classes(kind)


def _mark(columns: Any, makers: tuple[Stage, ...]) -> None:
    for column in columns:
        if type(column) in _makers_by_class:
            column.__dict__[_MAKERS] = _makers_by_class[type(column)] = makers


def _makers(column: Any) -> tuple[Stage, ...]:
    usual = _makers_by_class.get(type(column))
    return () if usual is None else column.__dict__.get(_MAKERS, usual)


def _settling(column: LazyColumn) -> Stage:
    watch, makers = local.watch, _makers(column)
    watch.materialized += 1
    return _together(makers) if makers and watch.stage != FUSED else watch.stage or spans.ENGINE


@functools.cache
def _together(makers: tuple[Stage, ...]) -> Stage:
    names = dict.fromkeys(name for _, name in makers)
    return makers[0] if len(names) == 1 else (TRANSFORM, " + ".join(names) + ", fused")
