import collections
import itertools
import tracemalloc

import numpy as np
import pytest

import mploader as ml
from mploader.plan import orders
from mploader.plan.base import OrderSeed


def rows(sampler=None, count=10, **options):
    return ml.NumpySlicesDataset(
        {"x": range(count), "label": [n % 3 for n in range(count)]}, sampler=sampler, **options
    )


def epoch(dataset):
    return [int(row[0]) for row in dataset]


def is_uniform(counts):
    """Pearson's statistic is within five standard deviations of its mean."""
    counts = np.ravel(counts)
    statistic, degrees = ((counts - counts.mean()) ** 2).sum() / counts.mean(), len(counts) - 1
    return abs(statistic - degrees) < 5 * (2 * degrees) ** 0.5


@pytest.mark.parametrize("length", [1, 2, 3, 100, 4096, 4097, 8191, 8192, 65_537, 200_003])
def test_a_permutation_has_each_row_once_with_or_without_its_kernel(monkeypatch, length):
    order, found = orders.permutation(length, OrderSeed(length)), []
    for shortest in (length + 1, length):
        monkeypatch.setattr(orders, "KERNEL_LENGTH", shortest)
        found.append(order.rows(np.arange(length)[::-1], 3))
    assert np.array_equal(*found)
    assert np.array_equal(np.sort(found[0]), np.arange(length))


def test_in_the_smallest_computed_shuffle_any_two_rows_are_independent():
    length = 4097
    order = orders.permutation(length, OrderSeed(2))
    rows = np.array([order.rows(np.array([0, 1, 64, 4096]), epoch) for epoch in range(8000)])
    for one, other in itertools.combinations(rows.T, 2):
        for measure in ((one - other) % length * 64 // length, (one ^ other) % 64):
            assert is_uniform(np.bincount(measure, minlength=64))
        assert is_uniform(np.bincount(one * 8 // length * 8 + other * 8 // length))


def test_every_order_of_a_few_rows_is_as_likely():
    ml.config.set_seed(0)
    drawn = collections.Counter(tuple(x.tolist()) for x, _ in rows(count=4).batch(4).repeat(2400))
    assert len(drawn) == 24
    assert is_uniform(list(drawn.values()))


@pytest.mark.parametrize("length", [70_001, 10**9])
def test_a_large_shuffle_shows_no_pattern(length):
    order, cells = orders.permutation(length, OrderSeed(1)), 16
    first, second = (order.rows(np.arange(64_000), number) for number in (0, 1))
    pairs = [
        (first[:-1], first[1:]),
        (first[:-256], first[256:]),
        (first, second),
        (np.arange(64_000) * length // 64_000, first),
    ]
    for one, other in pairs:
        assert is_uniform(np.bincount(one * cells // length * cells + other * cells // length))
        assert is_uniform(np.bincount(one % cells * cells + other % cells)) or one is pairs[-1][0]
    assert is_uniform(
        np.bincount([order.rows(np.zeros(1, np.int64), n)[0] * 8 // length for n in range(200)])
    )


def test_a_billion_rows_are_shuffled_without_an_array_of_them():
    tracemalloc.start()
    try:
        dataset = ml.GeneratorDataset(range(10**9), "x", num_parallel_workers=0).batch(1000)
        (first,) = next(iter(dataset))
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()
    assert len(set(first.tolist())) == 1000
    assert 0.45e9 < first.mean() < 0.55e9


def test_each_epoch_has_a_new_order_and_a_seed_repeats_them():
    dataset = rows(count=30)
    ml.config.set_seed(3)
    first = [epoch(dataset) for _ in range(3)]
    ml.config.set_seed(3)
    assert [epoch(dataset) for _ in range(3)] == first
    assert len(set(map(tuple, first))) == 3
    dataset.set_epoch(1)
    assert epoch(dataset) == first[1]


def test_without_a_seed_runs_differ():
    assert epoch(rows(count=30)) != epoch(rows(count=30))


@pytest.mark.parametrize("child", [None, ml.RandomSampler])
def test_shards_share_one_order_whatever_seed_each_rank_sets(child):
    def two_epochs(rank):
        sampler = ml.DistributedSampler(3, rank, shuffle=child is None)
        if child:
            sampler.add_child(child())
        dataset, epochs = rows(sampler, 30).map(lambda x: x + np.random.rand() / 2, "x"), []
        for number in range(2):
            ml.config.set_seed(100 * number + rank)
            epochs.append([float(x) for x, _ in dataset])
        return epochs

    first, second = (
        np.concatenate(shards) for shards in zip(*map(two_epochs, range(3)), strict=True)
    )
    assert sorted(first.astype(int)) == sorted(second.astype(int)) == list(range(30))
    assert list(first.astype(int)) != list(second.astype(int))


def test_ranks_with_one_seed_augment_differently():
    draws = []
    for rank in range(2):
        ml.config.set_seed(1)
        draws += [
            float(x) for x, _ in rows(num_shards=2, shard_id=rank).map(lambda x: np.random.rand())
        ]
    assert len(set(draws)) == 10


@pytest.mark.parametrize(
    ("count", "shards", "offset"), list(itertools.product([1, 7, 8], [1, 4, 9], [-1, 0, 1]))
)
def test_shards_follow_the_stated_arithmetic(count, shards, offset):
    for rank in range(shards):
        expected = [p for p in range(count) if (p + offset) % shards == rank]
        if offset < 0:
            expected = [(rank + k * shards) % count for k in range(-(-count // shards))]
        assert (
            epoch(rows(ml.DistributedSampler(shards, rank, False, offset=offset), count))
            == expected
        )


@pytest.mark.parametrize("replacement", [True, False])
def test_weighted_draws_follow_the_weights(replacement):
    ml.config.set_seed(0)
    sampler = ml.WeightedRandomSampler([1, 0, 3, 6, 0], None if replacement else 1, replacement)
    (drawn, _) = next(iter(rows(sampler, 5).repeat().batch(4000)))
    np.testing.assert_allclose(
        np.bincount(drawn, minlength=5) / 4000, [0.1, 0, 0.3, 0.6, 0], atol=0.025
    )
    assert set(drawn) == {0, 2, 3}


def test_a_row_drawn_twice_is_augmented_twice():
    dataset = rows([4, 4, 4]).map(lambda x: np.random.rand())
    assert len({float(x) for x, _ in dataset}) == 3


def test_pk_gives_each_class_equally_and_repeats_a_small_one():
    dataset = rows(ml.PKSampler(4))
    chosen = epoch(dataset)
    assert [x % 3 for x in chosen] == [0] * 4 + [1] * 4 + [2] * 4
    assert set(chosen) == set(range(10))
    two = [x % 3 for x in epoch(rows(ml.PKSampler(3, num_class=2, shuffle=True)))]
    assert sorted(collections.Counter(two).values()) == [3, 3]
    indexable = ml.GeneratorDataset(
        [(n, "ab"[n % 2]) for n in range(6)], ["x", "label"], sampler=ml.PKSampler(2)
    )
    assert [x % 2 for x in epoch(indexable)] == [0, 0, 1, 1]


def test_pk_chooses_among_the_rows_of_its_child():
    dataset = rows([0, 3, 5, 8])
    dataset.add_sampler(ml.PKSampler(2))
    assert sorted(epoch(dataset)) == [0, 3, 5, 8]


class Counting(ml.Sampler):
    """A new rotation in each epoch."""

    def __init__(self):
        super().__init__()
        self.turn = 0

    def __iter__(self):
        self.turn += 1
        return ((n + self.turn) % self.dataset_size for n in range(3))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_users_sampler_runs_once_an_epoch_and_getters_do_not_advance_it(workers):
    dataset = rows(Counting(), num_parallel_workers=workers)
    assert (len(dataset), dataset.output_shapes()) == (3, [[], []])
    assert [epoch(dataset), epoch(dataset.repeat(2))] == [[1, 2, 3], [2, 3, 4, 3, 4, 5]]
    dataset.add_sampler(ml.SequentialSampler(1))
    assert epoch(dataset) == [5, 6]


def test_an_endless_iterable_is_a_sampler():
    assert [x.tolist() for x, _ in rows(itertools.cycle([2, 5, 7])).batch(2).take(2)] == [
        [2, 5],
        [7, 2],
    ]


def test_use_sampler_reaches_datasets_already_derived():
    source = rows(shuffle=False)
    batches = source.batch(2)
    assert len(list(batches)) == 5
    source.use_sampler(ml.SubsetSampler([9, 1]))
    assert [x.tolist() for x, _ in batches] == [[9, 1]]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ml.SubsetSampler([0, 10]), "row number 10, but there are 10 rows"),
        (lambda: iter([0, -1]), "row number -1"),
        (lambda: ml.SubsetSampler([0.5]), "integer row numbers"),
        (lambda: ml.SequentialSampler(10), "start_index is 10"),
        (lambda: ml.WeightedRandomSampler([0, 0]), "not all 0"),
        (lambda: ml.WeightedRandomSampler([1] * 11), "11 weights for 10 rows"),
        (lambda: ml.DistributedSampler(2, 2), "shard_id must be from 0 to 1"),
        (lambda: ml.PKSampler(1, class_column="kind"), "'kind'"),
    ],
)
def test_bad_samplers_are_errors(make, message):
    with pytest.raises((ValueError, IndexError, TypeError), match=message):
        epoch(rows(make()))
