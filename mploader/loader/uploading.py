"""A pass over a loader whose batches arrive on a device."""

from __future__ import annotations

from typing import Any, Self

from mploader.device import Ahead, Uploader
from mploader.loader.iterators import Memory


class DeviceBatches:
    """Without workers nothing is read ahead, as that would reorder the draws of the process."""

    def __init__(self, batches: Any, uploader: Uploader, memory: Memory, ahead: bool) -> None:
        self._batches, self._uploader, self._memory = batches, uploader, memory
        self._ahead = Ahead(batches, uploader, self._batches.bookmark) if ahead else None

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._batches)

    def stats(self) -> dict[str, Any]:
        """Those of the batches before the copy."""
        return self._batches.stats()

    def __next__(self) -> Any:
        if self._ahead is None:
            return self._uploader.start(next(self._batches)).finish()
        try:
            return next(self._ahead)
        finally:
            if self._batches.is_latest:
                self._memory.behind = self._ahead.marked
