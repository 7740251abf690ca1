"""Puts the hooks in place around each fetch of one epoch, in the process that reads."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch

from mploader.imaging.jpeg_index import ScanIndex
from mploader.loader.fuse import compose, hooks, known, pillow_calls, self_check
from mploader.loader.fuse.compiling import compiler
from mploader.loader.fuse.pending import PendingTensors
from mploader.loader.fuse.session import current
from mploader.randomness.reachable import Reach

T = TypeVar("T")
_ENTRIES = [pillow_calls.ENTRY, *compose.HOOKS]  # enough to learn that a dataset has images
_WAKING_PIXELS = 8 << 20  # Pillow's work that takes about a tenth as long as loading the kernels
_PIXELS_OF_A_CALL = 8 << 10
_RETRY_S = 1.0  # between looks for kernels that are being compiled


class Reader:
    """The ``Session`` of a loader's fetches. ``note`` tells the main process what happened."""

    def __init__(
        self, fuse: bool, open_index: Callable[[], ScanIndex], note: Callable[[str], None]
    ) -> None:
        self.fuse, self._note = fuse, note
        self._open_index = open_index
        self.index: ScanIndex | None = None
        self.pending = PendingTensors()
        self.runs: dict[Hashable, Any] = {}
        self._allowed: dict[str, bool] = {}
        self._retry_at = 0.0  # while any kernels are awaited
        self._held: list[hooks.Hook] = []
        self._pixels, self._is_awake = 0, False
        known.review()

    def read(self, fetch: Callable[[object], T], keys: object) -> T:
        """Return ``fetch(keys)``. Between two calls, the libraries have their own functions."""
        if 0 < self._retry_at < time.monotonic():
            self._retry_at, self._allowed = 0.0, {}
            self.runs.clear()
        outer, held = current.session, self._held
        try:
            self._held = hooks.hold(
                self_check.ALL_HOOKS if self._is_awake or self.fuse else _ENTRIES
            )
            current.session = self
            return fetch(keys)
        finally:
            current.session = outer
            self._held, held = held, self._held
            hooks.release(held)
            if self.pending.alive:
                self.pending.settle()

    def wakes(self, pixels: int) -> bool:
        if not self._is_awake:
            self._pixels += pixels + _PIXELS_OF_A_CALL
            if self.fuse or self._pixels > _WAKING_PIXELS or "pixels" in self_check.verdicts:
                self._is_awake = True
                self._held += hooks.hold(pillow_calls.HOOKS)
        return self._is_awake

    def allows(self, check: str) -> bool:
        if (verdict := self._allowed.get(check)) is None:
            verdict = self._allowed[check] = self._judge(check)
        return verdict

    def _judge(self, check: str) -> bool:
        """Under ``fuse=True`` the kernels decide the result, so they are waited for."""
        passes = self_check.passes if self.fuse else self_check.passes_now
        if (verdict := passes("pixels") and passes(check)) is None:
            compiler.start(["pixels", check])
            self._retry_at = time.monotonic() + _RETRY_S
        elif check == "JPEG":
            self.index = self._open_index()
        self._note(f"{'awaited' if verdict is None else 'used' if verdict else 'failed'} {check}")
        return bool(verdict)


def checks_for(dataset: object) -> set[str]:
    """A guess at what a dataset will need, from the torchvision transforms that it holds."""
    kinds: set[type] = set()
    with contextlib.suppress(Exception):
        Reach(dataset, lambda _, __, seen: kinds.update(seen), _is_tensor, shallow=True)
    checks = {found.check for found in map(known.of_class, kinds) if found}
    checks |= {"preset", "tensors"} if any(map(known.is_preset, kinds)) else set()
    return (
        (checks | {"pixels", "JPEG", "JPEG header", "resize"}) & self_check.CHECKS.keys()
        if checks
        else set()
    )


def _is_tensor(kind: type) -> bool:
    return issubclass(kind, torch.Tensor)
