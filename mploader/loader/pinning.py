"""Copies batches to page-locked memory, off the training thread.

Slots are not pinned themselves: torch would record no event for them, so one could be filled
again while a ``non_blocking`` copy still reads it.
"""

from __future__ import annotations

from concurrent.futures import Future, ThreadPoolExecutor

import torch

from mploader.loader import torch_private


class Pinner:
    def __init__(self, device_type: str | None) -> None:
        self._device_type = device_type
        device = torch.accelerator.current_device_index()
        self._thread = ThreadPoolExecutor(1, "mploader-pin", _start, (device,))

    def submit(self, batch: object) -> Future[object]:
        return self._thread.submit(torch_private.pinned, batch, self._device_type)

    @staticmethod
    def failed(error: Exception) -> Future[object]:
        future: Future[object] = Future()
        future.set_exception(error)
        return future

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)


def _start(device: int) -> None:
    torch.set_num_threads(1)  # for this thread, so that the copy leaves the cores to others
    torch.accelerator.set_device_index(device)
