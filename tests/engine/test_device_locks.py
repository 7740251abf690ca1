"""Page locks, against a stand-in for CUDA that keeps to the rules in its documentation."""

import contextlib
from unittest import mock

import numpy as np
import pytest

import mploader as ml
from mploader import device
from mploader.workers import pagelocks

torch = pytest.importorskip("torch")
LENGTHS = np.random.default_rng(0).lognormal(4, 0.4, 32_000).astype(int) + 1


class Cuda:
    """It locks at most ``room`` bytes. A failed call's error is raised at the next launch."""

    def __init__(self, room):
        self.room, self.locked, self.error = room, {}, 0
        self.refusals = self.direct = self.staged = 0

    def cudaHostRegister(self, start, size, flags):
        assert not any(a < start + size and start < b for a, b in self.locked.items())
        if size + sum(b - a for a, b in self.locked.items()) > self.room:
            self.error, self.refusals = 2, self.refusals + 1
            return self.error
        self.locked[start] = start + size
        return 0

    def cudaHostUnregister(self, start):
        del self.locked[start]

    def launch(self, *arguments, **options):
        error, self.error = self.error, 0
        if error:
            raise RuntimeError("CUDA error: out of memory")

    def copy(self, tensor):
        start, stop = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
        touched = [(a, b) for a, b in self.locked.items() if a < stop and start < b]
        assert all(a <= start and stop <= b for a, b in touched), "it is only partly locked"
        self.direct, self.staged = self.direct + bool(touched), self.staged + (not touched)
        return tensor.clone()


@pytest.mark.parametrize("room", [0, 200_000, 1 << 40])
def test_each_copy_is_wholly_locked_or_staged(room, monkeypatch):
    cuda, stream = Cuda(room), mock.Mock()
    for name, value in {
        "is_available": lambda: True,
        "cudart": lambda: cuda,
        "current_stream": lambda device: stream,
        "stream": contextlib.nullcontext,
    }.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(device, "_copy_stream", lambda device: stream)
    monkeypatch.setattr(torch, "ones", cuda.launch)
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, *_, **__: cuda.copy(tensor))
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)

    # Padded batches lie on both sides of 32 KiB, below which they get no lock of their own.
    rows = ml.NumpySlicesDataset(LENGTHS, shuffle=False, num_parallel_workers=2)
    batches = rows.map(lambda n: np.ones(n, np.int64)).padded_batch(32).to_device("cuda:0")
    sums = []
    try:
        for (ids,) in batches:
            cuda.launch()
            sums += ids.sum(1).tolist()
    finally:
        pagelocks.end_all()
    assert sums == LENGTHS.tolist()
    if room < 1 << 40:
        assert cuda.staged and 0 < cuda.refusals < 20
    else:
        assert cuda.direct and not cuda.refusals
