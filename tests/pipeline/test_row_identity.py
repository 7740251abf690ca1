"""A row's part of a split, and its partner in a zip, do not depend on any order."""

import itertools
import json
import pickle
import random

import numpy as np
import pytest

import mploader as ml


def numbers(count=200, name="n", **options):
    return ml.NumpySlicesDataset({name: np.arange(count)}, **options)


def ids(rows):
    return [int(row[0]) for row in rows]


def counting(count=200):
    return ml.GeneratorDataset(lambda: iter(range(count)), "n")


def noisy(rows):
    return rows.map(lambda n: (n, np.random.rand()), "n", ["n", "draw"])


@pytest.fixture(scope="module")
def large_file(tmp_path_factory):
    """Compressed, and too large to be kept inflated, so it is shuffled piece by piece."""
    path = tmp_path_factory.mktemp("large") / "rows.h5"
    data = {"n": np.arange(3600), "image": np.zeros((3600, 10_000), np.uint8)}
    ml.NumpySlicesDataset(data, shuffle=False).save(path, compression_type="GZIP")
    return path


BEFORE_A_SPLIT = {
    "nothing": lambda rows: rows,
    "shuffle": lambda rows: rows.shuffle(50),
    "filter": lambda rows: rows.filter(lambda n: n % 3),
    "filter and shuffle": lambda rows: rows.filter(lambda n: n % 3).shuffle(20),
    "concat": lambda rows: rows + numbers(50).map(lambda n: n + 1000),
    "zip": lambda rows: rows.zip(numbers(name="m")),
    "cache": lambda rows: rows.cache(),
    "split": lambda rows: rows.split([0.5, 0.5], seed=3)[1],
    "inline map": lambda rows: rows.map(abs, python_multiprocessing=False),
    "flat_map": lambda rows: rows.take(200).flat_map(
        lambda n: ml.NumpySlicesDataset({"n": [2 * int(n), 2 * int(n) + 1]})
    ),
}


@pytest.mark.parametrize("before", BEFORE_A_SPLIT)
def test_a_split_has_the_same_parts_whatever_the_shuffle(before):
    ml.config.set_num_parallel_workers(0)
    in_order, shuffled = (BEFORE_A_SPLIT[before](numbers(shuffle=s)) for s in (False, True))
    wanted = [sorted(ids(part)) for part in in_order.split([0.8, 0.2])]
    assert sorted(wanted[0] + wanted[1]) == sorted(ids(in_order))
    for part, rows in zip(shuffled.split([0.8, 0.2]), wanted, strict=True):
        first, second = ids(part), ids(part)
        assert sorted(first) == sorted(second) == rows
        assert first != second
        assert len(part) == len(rows)


@pytest.mark.parametrize("make", [numbers, counting, lambda: numbers().filter(lambda n: True)])
def test_a_split_in_order_holds_out_the_end_and_draws_anew(make):
    _, held = noisy(make()).split([150, 50], randomize=False)
    epochs = [{int(n): float(draw) for n, draw in held} for _ in range(2)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(150, 200))
    assert not set(epochs[0].values()) & set(epochs[1].values())


def test_a_part_of_a_filtered_source_is_mixed_as_well_as_the_source():
    train, _ = numbers(20_000).filter(lambda n: True).split([0.9, 0.1])
    assert max(ids(train.take(100))) > 15_000


def test_a_large_compressed_file_is_split_by_its_rows(large_file):
    train, test = ml.HDF5Dataset(large_file).project("n").split([3000, 600], randomize=False)
    assert sorted(ids(test)) == list(range(3000, 3600))
    assert sorted(first := ids(train)) == list(range(3000))
    assert first != ids(train)


@pytest.mark.parametrize("subset", [lambda: numbers(num_samples=50), lambda: numbers().take(50)])
def test_a_random_subset_is_chosen_once_for_a_split(subset):
    early, late = subset().split([40, 10], randomize=False)
    assert sorted(ids(early)) == sorted(ids(early))
    assert max(ids(early)) < min(ids(late))
    assert max(ids(late)) > 50


def test_a_generator_that_draws_is_split_by_its_steady_column():
    def samples():
        return ((n, np.random.rand()) for n in range(100))

    train, test = ml.GeneratorDataset(samples, ["n", "draw"]).split([80, 20])
    assert sorted(ids(train) + ids(test)) == list(range(100))
    assert [float(draw) for _, draw in test] != [float(draw) for _, draw in test]


@pytest.mark.parametrize("steady_passes", [0, 3])
def test_a_generator_that_reorders_itself_cannot_be_split(steady_passes):
    items, passes = list(range(100)), itertools.count()

    def samples():
        if next(passes) >= steady_passes:
            random.shuffle(items)
        yield from items

    with pytest.raises(ValueError, match="split cannot tell the rows"):
        [ids(part) for part in ml.GeneratorDataset(samples, "n").split([0.8, 0.2])]


@pytest.mark.parametrize(
    "make",
    [
        lambda: numbers().repeat(2),
        lambda: numbers(sampler=ml.RandomSampler(replacement=True)),
        lambda: numbers(sampler=[1, 2, 3, 1]),
        lambda: (rows := numbers()) + rows.map(abs),
    ],
)
def test_rows_that_come_twice_cannot_be_split(make):
    with pytest.raises(ValueError, match="share"):
        make().split([0.5, 0.5])


def test_a_random_filter_cannot_be_split():
    parts = numbers().filter(lambda n: np.random.rand() < 0.5).split([0.5, 0.5])
    with pytest.raises(ValueError, match="other rows"):
        [ids(part) for part in parts * 2]


@pytest.mark.parametrize("mode", ["skip", "replace"])
def test_a_bad_row_stays_in_its_own_part(mode):
    def parts(bad):
        checked = numbers().map(lambda n: {}["bad"] if int(n) in bad else n)
        return [ids(part) for part in checked.filter(lambda n: True).split([150, 50])]

    sound, bad = parts(()), {3, 77, 120, 199}
    ml.config.set_error_samples_mode(mode)
    for found, wanted in zip(parts(bad), sound, strict=True):
        assert set(found) == set(wanted) - bad
        assert len(found) == len(wanted if mode == "replace" else set(wanted) - bad)


@pytest.mark.parametrize(
    "train", [lambda rows: rows.skip(50), lambda rows: rows.map(abs).skip(50).batch(1)]
)
def test_take_and_skip_are_refused_before_they_overlap(train):
    rows = numbers()
    held, train = rows.take(50), train(rows)
    assert not {int(np.ravel(n)[0]) for (n,) in train} & set(ids(held))
    with pytest.raises(ValueError, match=r"Use split\(\)"):
        list(train)


@pytest.mark.parametrize("then", [lambda rows: rows.repeat(2), lambda rows: rows.shard(2, 0)])
def test_take_and_skip_of_different_orders_are_refused_at_once(then):
    rows = numbers()
    ids(rows.take(50))
    with pytest.raises(ValueError, match=r"Use split\(\)"):
        ids(then(rows.skip(50)))


def test_take_and_skip_that_hold_nothing_out_are_allowed():
    fixed, endless, rows = numbers(shuffle=False), numbers().repeat(), numbers()
    for _ in range(3):
        assert ids(fixed.take(2)) + ids(fixed.skip(198)) == [0, 1, 198, 199]
        assert len(ids(endless.take(5)) + ids(endless.skip(5).take(5))) == 10
        assert len(ids(rows.skip(5).take(7))) == 7


PARTNERS = {
    "shuffled": lambda count: numbers(count, "m"),
    "in order": lambda count: numbers(count, "m", shuffle=False),
    "stream": lambda count: counting(count).rename("n", "m"),
    "concat": lambda count: numbers(9, "m") + numbers(count - 9, "m").map(lambda m: m + 9),
}


@pytest.mark.parametrize("partner", PARTNERS)
@pytest.mark.parametrize("large", [False, True])
def test_zip_keeps_row_i_with_row_i(large, partner, large_file):
    first = ml.HDF5Dataset(large_file).project("n") if large else numbers()
    pairs = first.zip(PARTNERS[partner](len(first)))
    epochs = [[(int(n), int(m)) for n, m in pairs] for _ in range(2)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == [(n, n) for n in range(len(first))]
    assert epochs[0] != epochs[1]


def test_zip_pairs_sources_that_are_batched_and_sharded_alike():
    first, second = (numbers(name=name).shard(3, 1).batch(7) for name in "nm")
    assert all((n == m).all() for n, m in first.zip(second))


@pytest.mark.parametrize(
    "other",
    [
        lambda: numbers(199, "m"),
        lambda: numbers(name="m").skip(1),
        lambda: numbers(name="m", shuffle=False).batch(2),
        lambda: numbers(name="m", sampler=ml.WeightedRandomSampler([1.0] * 200)),
    ],
)
def test_a_zip_that_would_part_rows_is_refused(other):
    with pytest.raises(ValueError, match="shuffle=False"):
        numbers().zip(other())


def through_json(rows):
    return ml.deserialize(json.loads(json.dumps(ml.serialize(rows))))


@pytest.mark.parametrize("copy", [lambda rows: rows, through_json, pickle.loads])
def test_separate_shuffles_are_independent_and_a_shared_one_is_not(copy):
    def matches(pairs):
        pairs = copy(pickle.dumps(pairs) if copy is pickle.loads else pairs)
        return sum(int(n == m) for n, m in pairs)

    rows = numbers(shuffle=False)
    assert matches(rows.shuffle(200).zip(rows.shuffle(200).rename("n", "m"))) < 10
    assert matches((mixed := rows.shuffle(200)).zip(mixed.rename("n", "m"))) == 200


def test_a_padded_concat_is_sharded_without_repeats():
    def share(rank):
        rows = numbers(9, shuffle=False) + ml.PaddedDataset([{"n": np.array(-1)}])
        rows.use_sampler(ml.DistributedSampler(4, rank, shuffle=False))
        return ids(rows)

    assert [share(rank) for rank in range(4)] == [[0, 4, 8], [1, 5, -1], [2, 6], [3, 7]]


@pytest.mark.parametrize(("files", "shards"), [(6, 3), (2, 5)])
@pytest.mark.parametrize("shuffle", [ml.Shuffle.GLOBAL, ml.Shuffle.FILES])
def test_shuffled_record_files_are_dealt_anew(tmp_path, files, shards, shuffle):
    paths = numbers(60, shuffle=False).save(tmp_path / "a.tfrecord", num_files=files)
    options = {"shuffle": shuffle, "num_shards": shards, "num_parallel_workers": 0}
    ranks = [ml.TFRecordDataset(paths, shard_id=rank, **options) for rank in range(shards)]
    epochs = [[sorted(int(n[0]) for (n,) in rank) for rank in ranks] for _ in range(12)]
    assert all(sorted(itertools.chain(*epoch)) == list(range(60)) for epoch in epochs)
    assert len({tuple(epoch[0]) for epoch in epochs}) > 1


def test_classes_may_be_text_in_a_mindrecord_file(tmp_path):
    kinds = ml.NumpySlicesDataset({"kind": ["ant", "bee", "bee", "wasp"] * 2}, shuffle=False)
    (path,) = kinds.save(tmp_path / "insects.mindrecord")
    rows = ml.MindDataset(path, sampler=ml.PKSampler(1, class_column="kind"))
    assert [str(kind) for (kind,) in rows] == ["ant", "bee", "wasp"]


def test_random_pairs_stay_random_and_apart_through_a_split():
    pairs = numbers(shuffle=False).shuffle(9).zip(numbers(name="m", shuffle=False).shuffle(9))
    train, test = ([(int(n), int(m)) for n, m in part] for part in pairs.split([150, 50]))
    assert sum(n == m for n, m in train) < 10
    assert all(sorted(column) == list(range(200)) for column in zip(*train, *test, strict=True))
