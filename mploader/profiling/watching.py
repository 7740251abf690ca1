"""Notes how long each loader of this process keeps its loop waiting."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Sized
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, cast

from mploader.profiling.figures import Figures
from mploader.profiling.patches import Function, Patches
from mploader.profiling.recorder import IN_CONSUMER, clock, local
from mploader.profiling.traits import Traits, is_stream, traits_of
from mploader.tracing import Waits
from mploader.workers.spans import T

if TYPE_CHECKING:
    from torch.utils.data import DataLoader

    from mploader.pipeline.dataset import Dataset
    from mploader.pipeline.iterators import TupleIterator

_MARK = "_mploader_watched"


@dataclass
class Watched:
    number: int  # as its records give it
    label: str
    loader: weakref.ref[object]
    waits: Waits = field(default_factory=Waits)
    setup_s: float | None = None  # spent in ``iter``, until the epoch's first batch comes
    open: bool = False  # an epoch has given a batch, and has not ended
    _traits: Traits = field(default_factory=Traits)

    def traits(self) -> Traits:
        """Return the loader's traits, or if it has gone, those of the last call."""
        if (loader := self.loader()) is not None:
            self._traits = traits_of(loader)
        return self._traits

    def figures(self) -> Figures:
        about: Figures = {"loader": self.label, "image_kernels": self.traits().image_kernels}
        return about | cast(Figures, self.waits.figures())


class Watcher:
    """Times every loader's batches.

    ``before_loader`` is called as each torch loader begins an epoch.
    """

    def __init__(self, before_loader: Callable[[], None] = lambda: None) -> None:
        self.loaders: list[Watched] = []
        self._patches, self._before_loader = Patches(), before_loader

    def start(self) -> None:
        wrap, on_import = self._patches.wrap, self._patches.on_import
        on_import(
            "torch.utils.data.dataloader",
            lambda module: wrap(module.DataLoader, "__iter__", self._starting),
        )
        on_import(
            "mploader.pipeline.iterators",
            lambda module: wrap(module._Iterator, "__next__", self._stepping_pipeline),
        )

    def stop(self) -> None:
        self._patches.undo()

    @staticmethod
    def of(iterator: object) -> Watched | None:
        return getattr(iterator, _MARK, None)

    def _entry(self, loader: T, describe: Callable[[T], str]) -> Watched:
        """A loader that is built anew for each epoch carries on its predecessor's figures."""
        for entry in self.loaders:
            if entry.loader() is loader:
                return entry
        label = describe(loader)
        for entry in self.loaders:
            if entry.loader() is None and entry.label == label:
                entry.loader = weakref.ref(loader)
                return entry
        self.loaders.append(Watched(len(self.loaders) + 1, label, weakref.ref(loader)))
        return self.loaders[-1]

    def _starting(self, start: Function) -> Function:
        def __iter__(loader: DataLoader[object]) -> object:
            self._before_loader()
            watch = local.watch
            if watch.loader or watch.worker != IN_CONSUMER:  # inside another loader
                return start(loader)
            entry, asked = self._entry(loader, describe_loader), clock()
            watch.loader = entry.number
            try:
                iterator = start(loader)
            finally:
                watch.loader = 0
            entry.setup_s = clock() - asked
            with contextlib.suppress(AttributeError, TypeError):  # a subclass's own generator
                setattr(iterator, _MARK, entry)
                self._patches.wrap(type(iterator), "__next__", _stepping)
            return iterator

        return __iter__

    def _stepping_pipeline(self, step: Function) -> Function:
        watched = _stepping(step)

        def __next__(iterator: TupleIterator) -> object:
            if iterator._blocks is None and not local.watch.loader:
                entry = self._entry(cast("Dataset", iterator._loops._pipeline), describe_pipeline)
                entry.setup_s = 0.0
                setattr(iterator, _MARK, entry)
            return watched(iterator)

        return __next__


def _stepping(step: Function) -> Function:
    def __next__(iterator: object) -> object:
        watch, entry = local.watch, getattr(iterator, _MARK, None)
        if entry is None or watch.loader:
            return step(iterator)
        watch.loader, asked = entry.number, clock()
        try:
            batch = step(iterator)
        except StopIteration:
            if entry.setup_s is None and entry.open:
                entry.waits.note_end(asked, clock())
            entry.open = False
            entry.traits()
            raise
        finally:
            watch.loader = 0
        setup_s, entry.setup_s, entry.open = entry.setup_s, None, True
        entry.waits.note(asked - (setup_s or 0.0), clock(), setup_s is not None)
        if entry.waits.batches == 1:  # the loop may be left before its end
            entry.traits()
        return batch

    return __next__


def describe_loader(loader: DataLoader[object]) -> str:
    dataset, details = loader.dataset, []
    if not is_stream(loader) and isinstance(dataset, Sized):  # asking a stream may be slow
        with contextlib.suppress(TypeError, NotImplementedError):
            details.append(f"{len(dataset):,} samples")
    if size := loader.batch_size or getattr(loader.batch_sampler, "batch_size", None):
        details.append(f"batch_size={size}")
    details.append(f"num_workers={loader.num_workers}")
    return f"{type(loader).__name__} of {type(dataset).__name__} ({', '.join(details)})"


def describe_pipeline(pipeline: Dataset) -> str:
    return " > ".join(reversed([step._step.name for step in pipeline._first_branch()]))
