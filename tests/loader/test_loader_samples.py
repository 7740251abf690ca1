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
