"""A pass over a loader whose batches arrive on a device."""

from __future__ import annotations

from typing import Any

from mploader.device import DeviceIterator, Uploader
from mploader.loader.iterators import LoaderState


class DeviceBatches(DeviceIterator):
    """Uploads a loader's batches, and keeps its state behind the batch that is on its way."""

    def __init__(
        self, batches: Any, uploader: Uploader, loader_state: LoaderState, ahead: bool
    ) -> None:
        super().__init__(batches, uploader, batches._position if ahead else None, ahead)
        self._loader_state = loader_state

    def __len__(self) -> int:
        return len(self._batches)

    def __next__(self) -> Any:
        try:
            return super().__next__()
        finally:
            if self._reads_ahead and self._batches._is_latest:
                self._loader_state.behind = self.marked
