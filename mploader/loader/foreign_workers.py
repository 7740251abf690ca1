"""Workers that are not Python's own processes, such as MONAI's threads, are left to torch."""

from __future__ import annotations

import multiprocessing.context
from typing import Any

from torch.utils.data import DataLoader

from mploader.loader import torch_private
from mploader.loader.epoch_progress import EpochProgress
from mploader.loader.iterators import LoaderState

_PROCESSES = ("Process", "ForkProcess", "SpawnProcess", "ForkServerProcess")


def is_foreign(context: multiprocessing.context.BaseContext | None) -> bool:
    if context is None:
        return False
    kinds = tuple(getattr(multiprocessing.context, name) for name in _PROCESSES)
    process = getattr(context, "Process", None)
    known = context.get_start_method() in multiprocessing.get_all_start_methods()
    return not (known and isinstance(process, type) and issubclass(process, kinds))


class ForeignIterator(torch_private.TorchIterator):
    """Torch's iterator, which also moves a sampler to its next epoch."""

    def __init__(self, loader: DataLoader[object]) -> None:
        self._begin(loader)
        super().__init__(loader)

    def _begin(self, loader: DataLoader[object]) -> None:
        self._loader_state = LoaderState.of(loader)
        self._loader_state.switch_to(progress := EpochProgress(loader))
        self._pass, self._given = self._loader_state.passes.begin(loader, progress), 0
        self._loader_state.lost_count = True

    def _before_next_epoch(self, loader: DataLoader[object]) -> None:
        self._begin(loader)

    def __next__(self) -> Any:
        try:
            batch = super().__next__()
        except StopIteration:
            self._pass.count()
            self._loader_state.lost_count = False
            raise
        self._given += 1
        if self._pass.is_open:
            self._pass.note(self._given)
        return batch
