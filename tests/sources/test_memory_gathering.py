"""Data in memory comes out the same by every route, and its owner's changes are always seen."""

import numpy as np
import psutil
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view

import mploader as ml
from mploader.columns import gathering


@pytest.mark.parametrize("width", [4, 3000, 20_000])  # inline, on threads, and copied in bulk
def test_plain_gathers_fork_nothing_and_see_every_change(width):
    rows, before = np.zeros((400, width), np.float32), psutil.Process().children()
    iterator = ml.NumpySlicesDataset((rows, np.arange(400))).batch(32).create_tuple_iterator()
    for epoch in range(4):
        rows[:] = np.random.default_rng(epoch).random(rows.shape, np.float32)
        batches = list(iterator)
        assert psutil.Process().children() == before
        values, numbers = map(np.concatenate, zip(*batches, strict=True))
        assert sorted(numbers) == list(range(400))
        np.testing.assert_array_equal(values, rows[numbers])


@pytest.fixture
def by_the_kernel(monkeypatch):
    monkeypatch.setattr(gathering, "KERNEL_TABLE_BYTES", 0)
    monkeypatch.setattr(gathering, "KERNEL_ROWS", 0)


@pytest.mark.parametrize("count", [1, 7, 8, 137, 1003])
def test_rows_of_every_size_are_gathered_whole(by_the_kernel, count):
    rng = np.random.default_rng(count)
    sizes = [*range(1, 70), 127, 128, 129, 784, 2048, 2049, 2050, 5000]
    for size in sizes:
        table = rng.integers(256, size=(40_000 // size + 9, size), dtype=np.uint8)
        chosen = [0, len(table) - 1, *rng.integers(len(table), size=count).tolist()][-count:]
        for view in (table, table[:, 1:]):
            ((batch,),) = ml.NumpySlicesDataset(view, sampler=chosen).batch(count)
            np.testing.assert_array_equal(batch, view[chosen])


def test_unusual_arrays_are_gathered_as_numpy_would(by_the_kernel):
    numbers = np.arange(60_000)
    tables = {
        "swapped": numbers.astype(">i4"),
        "strided": np.stack([numbers, -numbers], 1)[:, 1],
        "unaligned": np.frombuffer(b"?" + numbers.tobytes(), np.int64, offset=1),
        "backwards": np.stack([numbers, -numbers], 1)[::-1],
        "some columns": numbers[:, None].repeat(9, 1).cumsum(1)[:, 2:7],
        "by column": np.stack([numbers, -numbers]).T,
        "windows": sliding_window_view(np.arange(60_002, dtype="u2"), 3),
        "repeated": np.broadcast_to(np.arange(5), (60_000, 5)),
        "empty": np.zeros((60_000, 0)),
        "record": np.rec.fromarrays([numbers, numbers.astype("f4")]).view(np.ndarray),
        "text": numbers.astype(np.dtypes.StringDType()),
        "dates": numbers.astype("datetime64[s]"),
    }
    seen = 0
    for *columns, chosen in ml.NumpySlicesDataset(tables | {"n": numbers}).batch(7001):
        seen += len(chosen)
        for column, table in zip(columns, tables.values(), strict=True):
            assert column.tolist() == table[chosen].tolist()
    assert seen == len(numbers)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loader_gathers_an_array_as_torch_reads_it(by_the_kernel, workers):
    table = np.random.default_rng(0).random((3000, 11), np.float32)
    ours, theirs = (
        list(kind(table, 500, True, num_workers=workers, generator=torch.Generator()))
        for kind in (ml.DataLoader, torch.utils.data.DataLoader)
    )
    assert torch.equal(torch.cat(ours), torch.cat(theirs))


def test_a_class_sampler_sees_changed_labels():
    labels = np.arange(12) % 2
    dataset = ml.NumpySlicesDataset({"label": labels}, sampler=ml.PKSampler(2))
    assert sorted(int(label) for (label,) in dataset) == [0, 0, 1, 1]
    labels[:] = np.arange(12) // 4
    assert sorted(int(label) for (label,) in dataset) == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize("workers", [0, 2])
def test_shuffled_text_and_ragged_rows_stay_with_their_numbers(workers):
    rng = np.random.default_rng(0)
    ids = [rng.integers(1, 99, size, np.int16) for size in rng.integers(0, 300, 3000)]
    texts = ["añ€😀b"[: n % 6] * (n % 90) + "x" * (n % 7) for n in range(3000)]
    data = {"ids": ids, "text": texts, "n": range(3000)}
    dataset = ml.NumpySlicesDataset(data, num_parallel_workers=workers)
    seen = []
    for padded, words, numbers in list(dataset.padded_batch(64, pad_info={"ids": (None, -1)})):
        assert words.tolist() == [texts[n] for n in numbers]
        width = max(len(ids[n]) for n in numbers)
        assert padded.tolist() == [[*ids[n], *[-1] * (width - len(ids[n]))] for n in numbers]
        seen += numbers.tolist()
    assert sorted(seen) == list(range(3000))
