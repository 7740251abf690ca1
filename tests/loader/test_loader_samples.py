"""Samples and batches as other libraries make them."""

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils import data

import mploader as ml


def test_big_endian_arrays_are_collated():
    values = np.arange(6, dtype=">f4").reshape(3, 2)
    for dataset in (values, [values[0].astype("<f4"), *values[1:]]):
        (batch,) = ml.DataLoader(dataset, 3)
        assert (batch.dtype, batch.tolist()) == (torch.float32, values.tolist())


@pytest.mark.parametrize("workers", [0, 1])
def test_small_batches_have_torchs_strides(workers):
    clips = [torch.rand(2, 4, 4, 3).permute(0, 3, 1, 2) for _ in range(2)]
    kinds = data.DataLoader, ml.DataLoader
    theirs, ours = (next(iter(kind(clips, 2, num_workers=workers))).stride() for kind in kinds)
    assert ours == theirs


class Graph:
    def __init__(self, nodes):
        self.nodes = nodes

    def to(self, device):
        return Graph(self.nodes.to(device))


def test_the_device_takes_whatever_knows_how_to_move():
    def collate(rows):
        return pack_sequence(rows, enforce_sorted=False), rows[0].to_sparse(), Graph(rows[0])

    loader = ml.DataLoader([torch.ones(2), torch.ones(3)], 2, collate_fn=collate, device="meta")
    ((packed, sparse, graph),) = loader
    assert all(each.is_meta for each in (packed.data, packed.sorted_indices, sparse, graph.nodes))
    assert packed.batch_sizes.tolist() == [2, 2, 1]


class Files:
    def __init__(self):
        self.samples = [(f"cats/{n}.jpg", 0) for n in range(6)]

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return 1 // (index - 4)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("batch_size", [None, 3])
def test_a_failing_sample_is_named_by_its_index_and_file(workers, batch_size):
    loader = ml.DataLoader(data.Subset(Files(), [5, 0, 4]), batch_size, num_workers=workers)
    with pytest.raises(ZeroDivisionError, match=r"in cats/4\.jpg \(index 2 of Subset\)"):
        list(loader)


def test_a_failing_collate_names_no_sample():
    with pytest.raises(TypeError) as raised:
        list(ml.DataLoader([1, 2], 2, collate_fn=lambda samples: samples + 1))
    assert not hasattr(raised.value, "__notes__")


def test_an_iterator_shows_only_what_users_call():
    for workers in (0, 1):
        batches = iter(ml.DataLoader(range(2), num_workers=workers, on_error="skip"))
        assert [name for name in dir(batches) if name[0] != "_"] == ["close", "stats"]
