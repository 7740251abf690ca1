import itertools
import multiprocessing
import os
import time

import numpy as np
import pytest
import torch
from conftest import eventually
from torch.utils.data import DistributedSampler, IterableDataset

import mploader as ml
from mploader import DataLoader, config

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
FRONTS = {"pipeline": lambda rows: rows, "loader": DataLoader}
through_both = pytest.mark.parametrize("front", FRONTS.values(), ids=FRONTS)


def values(batches):
    return [(batch[0] if type(batch) is list else batch).tolist() for batch in batches]


def flat(batches):
    return np.hstack(values(batches)).tolist()


class Dated:
    """Its rows show the epoch. ``reads`` counts them in all processes."""

    def __init__(self, length=6):
        self.length, self.epoch, self.reads = length, 0, multiprocessing.Value("i")

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        with self.reads.get_lock():
            self.reads.value += 1
        return 100 * self.epoch + index


class DatedStream(Dated, IterableDataset):
    def __iter__(self):
        return iter([100 * self.epoch + index for index in range(self.length)])


@through_both
def test_shards_advance_by_themselves_and_alike_on_all_ranks(front):
    rows = ml.GeneratorDataset(Dated(12), "n", num_parallel_workers=2)
    ranks = [front(rows.shard(2, rank).batch(3)) for rank in range(2)]
    epochs = [[flat(rank) for rank in ranks] for _ in range(2)]
    assert epochs[0] != epochs[1]
    assert all(sorted(first + second) == list(range(12)) for first, second in epochs)


@pytest.mark.parametrize("kind", [Dated, DatedStream])
def test_set_epoch_reaches_persistent_workers_from_the_loader_or_the_dataset(kind):
    loader = DataLoader(kind(), 3, num_workers=1, persistent_workers=True)
    for epoch in range(3):
        loader.set_epoch(epoch)
        assert flat(loader) == [100 * epoch + index for index in range(6)]
    loader.dataset.set_epoch(7)
    assert flat(loader)[0] == 700


@through_both
def test_a_pipelines_workers_see_the_datasets_epoch(front):
    source = Dated()
    rows = front(ml.GeneratorDataset(source, "n", shuffle=False, num_parallel_workers=2).batch(3))
    for epoch in range(2):
        source.set_epoch(epoch)
        assert flat(rows) == [100 * epoch + index for index in range(6)]


@pytest.mark.parametrize("counts", [(10, 10, 3), (7,)])
@pytest.mark.parametrize("kind", ["text", "tfrecord"])
def test_ranks_with_uneven_files_take_equal_steps(tmp_path, counts, kind):
    config.set_num_parallel_workers(4)
    files = [str(tmp_path / f"{number}.{kind}") for number in range(len(counts))]
    for file, count in zip(files, counts, strict=True):
        if kind == "text":
            np.savetxt(file, np.arange(count))
        else:
            ml.NumpySlicesDataset({"n": range(count)}, num_parallel_workers=0).save(file, 1, kind)
    source = ml.TextFileDataset if kind == "text" else ml.TFRecordDataset
    ways = [lambda rank: source(files).shard(2, rank)]
    ways.append(lambda rank: source(files, num_shards=2, shard_id=rank))
    for divide in ways:
        ranks = [front(divide(rank).batch(2)) for rank, front in enumerate(FRONTS.values())]
        assert len({count for rank in ranks for count in (len(rank), len(list(rank)))}) == 1


@through_both
def test_evaluation_has_each_sample_once_or_equal_steps_with_the_padding_marked(front):
    rows = ml.GeneratorDataset(Dated(10), "n", num_parallel_workers=1)
    exact = [n for rank in range(4) for n in flat(front(rows.shard(4, rank, "exact").batch(2)))]
    padded = [list(front(rows.shard(4, rank, padded_column="p").batch(2))) for rank in range(4)]
    real = [n for batches in padded for ns, made in batches for n in ns[~made].tolist()]
    assert sorted(exact) == sorted(real) == list(range(10))
    assert [len(batches) for batches in padded] == [2] * 4


@through_both
def test_a_stream_is_read_once_and_its_transform_uses_every_worker(front):
    def slow(n):
        time.sleep(0.003)
        return np.array([n, os.getpid()])

    rows = ml.GeneratorDataset(lambda: iter(range(100)), "n").map(slow, num_parallel_workers=4)
    numbers, workers = np.concatenate(values(front(rows.batch(5)))).T
    assert numbers.tolist() == list(range(100))
    assert len(set(workers) - {os.getpid()}) == 4


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loader_over_a_pipeline_resumes_on_other_workers_without_replay(workers):
    def build(workers):
        source = Dated(1000)
        return source, DataLoader(ml.GeneratorDataset(source, "n"), 1, num_workers=workers)

    _, loader = build(4)
    batches = iter(loader)
    list(itertools.islice(batches, 900))
    state, rest = loader.state_dict(), values(batches)
    source, resumed = build(workers)
    resumed.load_state_dict(state)
    assert values(resumed) == rest
    assert source.reads.value == 100


def ahead(front, source):
    config.set_seed(0)
    torch.manual_seed(0)
    if front == "pipeline":
        config.set_prefetch_epochs(True)
        return ml.GeneratorDataset(source, "n", num_parallel_workers=2).batch(2)
    sampler = DistributedSampler(source, 1, 0) if front == "distributed" else None
    return DataLoader(source, 2, not sampler, sampler, num_workers=2, prefetch_epochs=True)


class Plain(Dated):
    set_epoch = property()  # which hides it


@pytest.mark.parametrize("front", ["pipeline", "loader", "distributed"])
def test_the_next_epoch_is_read_ahead_and_none_of_that_is_wasted(front):
    source = Plain()
    batches, orders = ahead(front, source), set()
    for epoch in range(8):
        batches.set_epoch(epoch)
        orders.add(order := tuple(flat(batches)))
        assert sorted(order) == list(range(6))
        assert eventually(lambda epoch=epoch: source.reads.value >= 6 * (epoch + 1) + 4)
        torch.rand(1)  # as a training step does
    assert len(orders) > 4
    assert source.reads.value <= 6 * 8 + 2 * 4 * 6  # at most each worker's prefetch is ahead
    assert front == "pipeline" or source.reads.value <= 6 * 9


@pytest.mark.parametrize("front", ["pipeline", "distributed"])
def test_batches_read_ahead_are_dropped_after_set_epoch_or_a_change(front):
    source = Plain()
    batches = ahead(front, source)
    first = flat(batches)
    batches.set_epoch(0)
    assert flat(batches) == first
    batches.set_epoch(1)
    source.epoch = 3
    assert sorted(flat(batches)) == list(range(300, 306))
    if front == "pipeline":
        source.length = 8
        assert sorted(flat(batches)) == list(range(300, 308))


def test_a_loader_that_reads_ahead_tells_the_dataset_its_epoch():
    loader = ahead("loader", Dated())
    for epoch in (0, 1, 1, 2):
        loader.set_epoch(epoch)
        assert sorted(flat(loader)) == [100 * epoch + index for index in range(6)]


class Augmented(Dated):
    def __getitem__(self, index):
        return super().__getitem__(index) + np.random.rand() / 2


def resumable(front):
    source = Augmented(1000)
    if front == "loader":
        return source, DataLoader(source, 1, True, num_workers=2)
    rows = ml.GeneratorDataset(source, "n", num_parallel_workers=2)
    return source, rows.batch(1).create_tuple_iterator()


def test_a_new_process_gives_the_rest_and_reads_nothing_else(tmp_path, run_script):
    rests = []
    for front in FRONTS:
        _, holder = resumable(front)
        batches = iter(holder)
        list(itertools.islice(batches, 900))
        torch.save(holder.state_dict(), tmp_path / front)
        rests.append(f"{values(batches)} 100")
    source = """
        import sys, torch
        sys.path += sys.argv[1], f"{sys.argv[1]}/.."
        from test_pitfalls_epochs import FRONTS, resumable, values

        for front in FRONTS:
            source, holder = resumable(front)
            holder.load_state_dict(torch.load(f"{sys.argv[2]}/{front}"))
            print(values(holder), source.reads.value)
    """
    assert run_script(source, os.path.dirname(__file__), tmp_path).splitlines() == rests


def test_a_loader_that_reads_ahead_sees_one_changed_value_or_weight():
    table, weights = np.zeros((4, 5000)), torch.tensor([1.0, 0, 0, 0], dtype=torch.float64)
    sampler = torch.utils.data.WeightedRandomSampler(weights, 4)
    loader = DataLoader(table, 2, sampler=sampler, num_workers=1, prefetch_epochs=True)
    assert sum(batch.sum() for batch in loader) == 0
    table[0, 1], table[3, 1] = 1, 10
    assert sum(batch.sum() for batch in loader) == 4
    sampler.weights[:] = weights.flip(0)
    assert sum(batch.sum() for batch in loader) == 40


def test_a_pipeline_read_in_a_map_function_follows_the_row_and_not_the_worker():
    def two_epochs(workers):
        config.set_seed(3)
        negatives = ml.NumpySlicesDataset({"n": np.arange(1000)})
        rows = ml.NumpySlicesDataset({"n": np.arange(6)}, shuffle=False)
        rows = rows.map(lambda _: next(iter(negatives))[0], num_parallel_workers=workers)
        return [int(n) for _ in range(2) for (n,) in rows]

    inline = two_epochs(0)
    assert inline == two_epochs(2)
    assert len(set(inline)) > 10


def test_saving_take_and_skip_in_different_orders_is_refused(tmp_path):
    rows = ml.NumpySlicesDataset({"n": np.arange(100)})
    rows.take(20).save(tmp_path / "test.tfrecord")
    with pytest.raises(ValueError, match="split"):
        rows.skip(20).shard(2, 0).save(tmp_path / "train.tfrecord")
