"""What a loader keeps for its image kernels, and whether they were on.

Nothing here imports Pillow: a program that has not done so pays nothing.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.util
import os
import sys
import weakref
from collections.abc import Callable, Sized
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from torch.utils.data import DataLoader

from mploader import config
from mploader.imaging.jpeg_index import ScanIndex
from mploader.loader import gather
from mploader.loader.fuse.compiling import compiler
from mploader.loader.pipelines import PipelineBatches
from mploader.workers import system

if TYPE_CHECKING:
    from mploader.loader.fuse.reading import Reader

T = TypeVar("T")
_OUTCOMES = ("used", "failed", "awaited")
_LEAST_SAMPLES = 256  # for which the kernels are loaded on a guess
_NO_MARKS = np.empty(0, np.int64)
_indexes: weakref.WeakSet[ScanIndex] = weakref.WeakSet()  # the one that all loaders share
_kept: dict[int, ImageKernels] = {}  # by the identity of their loaders


class ImageKernels:
    """One loader's. Workers get a copy, and leave notes for the main process in the index."""

    def __init__(self, fuse: bool) -> None:
        self.fuse, self._has_run = fuse, False
        self._name, self._notes = os.urandom(8), set[str]()
        self._index: ScanIndex | None = None

    def _open_index(self) -> ScanIndex:
        if self._index is None:
            self._index = next(iter(_indexes), None)
        if self._index is None:
            _indexes.add(index := ScanIndex())
            self._index = index
        self._index.open()
        return self._index

    def _key(self, note: str) -> bytes:
        return hashlib.blake2b(self._name + note.encode(), digest_size=16).digest()

    def _note(self, note: str) -> None:
        if self._index and not self._has(note):
            self._index.add(self._key(note), _NO_MARKS)
        self._notes.add(note)

    def _has(self, note: str) -> bool:
        index = self._index
        return note in self._notes or bool(index and index.lookup(self._key(note), _NO_MARKS))

    def checks(self, outcome: str) -> list[str]:
        """The names of the parts that were "used", "failed" their check, or were "awaited"."""
        if "PIL.Image" not in sys.modules:
            return []
        from mploader.loader.fuse.self_check import CHECKS

        return [check for check in CHECKS if self._has(f"{outcome} {check}")]

    def workers_starting(self, dataset: object, forks: bool) -> None:
        """Opens the index for them. Those that are forked inherit the kernels that they need."""
        if "PIL.Image" not in sys.modules or (self._has_run and not self._notes):
            return
        self._open_index()
        from mploader.loader.fuse import reading, self_check

        if not forks:
            if awaited := self.awaited():
                compiler.start(awaited)
            return
        checks = {check for outcome in _OUTCOMES for check in self.checks(outcome)}
        if not checks and isinstance(dataset, Sized) and (likely := reading.checks_for(dataset)):
            with contextlib.suppress(Exception):  # a stream may refuse
                checks = likely if len(dataset) >= _LEAST_SAMPLES else checks
        passes = self_check.passes if self.fuse else self_check.passes_now
        if awaited := [c for c in self_check.CHECKS if c in checks and passes(c) is None]:
            compiler.start(awaited)  # from here, it outlasts the workers of a short epoch

    def awaited(self) -> list[str]:
        """The parts that were left to Pillow, since their kernels were not compiled yet."""
        judged = self.checks("used") + self.checks("failed")
        return [check for check in self.checks("awaited") if check not in judged]

    def workers_stopped(self) -> None:
        """Takes in their notes, and lets go of an index that they had no use for."""
        if self._index:
            self._has_run = True
            for outcome in _OUTCOMES:
                self._notes.update(f"{outcome} {check}" for check in self.checks(outcome))
        if not self._has("used JPEG"):
            self._index = None

    def around(self, fetch: Callable[[Any], T]) -> Callable[[Any], T]:
        @functools.cache
        def reader() -> Reader:
            from mploader.loader.fuse.reading import Reader

            return Reader(self.fuse, self._open_index, self._note)

        return lambda keys: (
            reader().read(fetch, keys) if "PIL.Image" in sys.modules else fetch(keys)
        )


def kernels_for(loader: DataLoader[object], fuse: bool) -> ImageKernels | None:
    """The loader's, ready for the workers of an epoch that is starting. None if they are off."""
    dataset = loader.dataset
    if _obstacle(fuse) or gather.can_gather(dataset) or type(dataset) is PipelineBatches:
        _kept.pop(id(loader), None)
        return None
    if (kernels := _kept.get(id(loader))) is None:
        kernels = _kept[id(loader)] = ImageKernels(fuse)
        # Not at exit, when `mploader run` has yet to report on the loaders that are left.
        weakref.finalize(loader, _forget, id(loader)).atexit = False
    kernels.fuse = fuse
    if loader.num_workers:
        context = loader.multiprocessing_context
        kernels.workers_starting(
            dataset, system.start_method(context and context.get_start_method()) == "fork"
        )
    return kernels


def _forget(loader: int) -> None:
    _kept.pop(loader, None)
    if not _kept:
        compiler.stop()


def _obstacle(fuse: bool) -> str | None:
    if not (fuse or config.current().image_kernels):
        return "config.set_image_kernels(False) turned them off"
    return None if _has_hash() else 'they need xxhash: pip install "mploader[vision]"'


@functools.cache
def _has_hash() -> bool:
    return importlib.util.find_spec("xxhash") is not None


def why_off(loader: DataLoader[object]) -> str | None:
    """Why a loader that has run left its images to Pillow, or None if our kernels took them."""
    if (kernels := _kept.get(id(loader))) is None:
        return _obstacle(False) or "it has called no dataset's own code on mploader"
    if failed := kernels.checks("failed"):
        return f"the installed Pillow or torchvision gives other results for {', '.join(failed)}"
    if kernels.awaited():
        return "they were still to be compiled, which happens once and in the background"
    if not kernels.checks("used"):
        return "it did too little with Pillow's JPEG files or torchvision's Compose"
    return None
