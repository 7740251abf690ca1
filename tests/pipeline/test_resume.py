import itertools
import json

import numpy as np
import pytest

import mploader as ml


def numbers(count=14, **options):
    return ml.NumpySlicesDataset({"n": range(count)}, **options)


def noisy(n):
    return n + np.random.rand()


def through_json(state):
    return json.loads(json.dumps(state))


PIPELINES = {
    "indexed": lambda: numbers().map(noisy).batch(4),
    "sharded": lambda: numbers().shard(2, 1).repeat(2).map(noisy).batch(4, drop_remainder=True),
    "stream": lambda: (
        ml.GeneratorDataset(lambda: iter(range(14)), "n").shuffle(5).map(noisy).batch(4)
    ),
    "filtered": lambda: numbers().map(noisy).filter(lambda n: n % 1 < 0.7).batch(3),
}


@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize("name", PIPELINES)
def test_the_rest_of_a_run_equals_the_unbroken_one_from_any_point(name, seed):
    if seed:
        ml.config.set_seed(seed)
    ml.config.set_num_parallel_workers(0)
    iterator, run, saved = PIPELINES[name]().create_tuple_iterator(), [], []
    for epoch in range(3):
        saved.append((len(run), iterator.state_dict()))
        for (batch,) in iterator:
            run.append((epoch, batch.tolist()))
            saved.append((len(run), iterator.state_dict()))

    for number, (done, state) in enumerate(saved[:-1]):
        ml.config.set_num_parallel_workers(2 * (number % 4 == 1))
        resumed = PIPELINES[name]().create_tuple_iterator()
        resumed.load_state_dict(through_json(state))
        assert resumed.state_dict() == state
        for _, batches in itertools.groupby(run[done:], lambda step: step[0]):  # none is empty
            assert [batch.tolist() for (batch,) in resumed] == [batch for _, batch in batches]


def test_resuming_far_into_an_epoch_loads_only_what_it_delivers():
    read = []

    class Watched:
        def __len__(self):
            return 10**9

        def __getitem__(self, index):
            read.append(index)
            return index

    dataset = ml.GeneratorDataset(Watched(), "n", num_parallel_workers=0).batch(10)
    iterator = iter(dataset)
    state = iterator.state_dict()
    assert not read
    assert len(json.dumps(state)) < 600
    iterator.load_state_dict(state | {"delivered": 10**7})
    assert next(iterator)[0].tolist() == read
    assert iterator.state_dict()["delivered"] == 10**7 + 1


SHAPES = {
    "shard": lambda place, size: (
        numbers(50).map(abs).shard(*place, padded_column="pad").batch(size)
    ),
    "repeat first": lambda place, size: numbers(25).shard(*place, "exact").repeat(2).batch(size),
    "repeat last": lambda place, size: numbers(25).shard(*place, "exact").batch(size).repeat(2),
    "sampler": lambda place, size: numbers(
        50, sampler=ml.DistributedSampler(*place, offset=0)
    ).batch(size),
}


@pytest.mark.parametrize("name", SHAPES)
def test_a_run_goes_on_with_other_ranks_and_sees_each_row_once(name):
    ml.config.set_num_parallel_workers(0)
    seen, state = [], None
    for world, size, steps in [(2, 2, 3), (3, 1, 2), (3, 1, 1), (1, 4, 1), (4, 2, None)]:
        for rank in range(world):
            iterator = iter(SHAPES[name]((world, rank), size))
            if state:
                iterator.load_state_dict(through_json(state))
            for n, *padded in itertools.islice(iterator, steps):
                seen += n[~padded[0]].tolist() if padded else n.tolist()
        state = iterator.state_dict()
    assert sorted(seen) == (sorted([*range(25)] * 2) if "repeat" in name else list(range(50)))
    assert state["epoch"] == 1


def test_an_interrupted_iterator_still_knows_where_it_was():
    failing = [True]

    def check(n):
        return 1 // int(n != 6 or not failing[0]) * n

    iterator = numbers(shuffle=False).map(check).batch(2).create_tuple_iterator()
    with pytest.raises(ZeroDivisionError):
        list(iterator)
    failing[0] = False
    iterator.load_state_dict(iterator.state_dict())
    assert [int(batch[0]) for (batch,) in iterator] == [6, 8, 10, 12]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (
            lambda: numbers(15).shard(2, 0).shuffle(2).batch(2),
            "source of 14 rows, where this has a source of 15",
        ),
        (
            lambda: numbers(shuffle=False).shard(2, 0).shuffle(2).batch(2),
            "RandomSampler.*SequentialSampler",
        ),
        (lambda: numbers().shard(2, 0, seed=1).shuffle(2).batch(2), '"seed": 0.*"seed": 1'),
        (lambda: numbers().shard(2, 0).batch(2), "had Shuffle .* has Shard"),
        (
            lambda: numbers().shard(2, 0).shuffle(2).batch(3),
            r"batches of \[2\], but these are \[3\]",
        ),
        (lambda: numbers().shard(3, 0).shuffle(2).batch(2), "on 2 rank.* now 3"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_with_the_difference(other, message):
    iterator = iter(numbers().shard(2, 0).shuffle(2).batch(2))
    next(iterator)
    with pytest.raises(ValueError, match=message):
        iter(other()).load_state_dict(iterator.state_dict())


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({}, "not the state"),
        ({"mploader_state": 2}, "version 2"),
        ({"mploader_state": 1}, "lost its key"),
    ],
)
def test_a_damaged_state_is_refused(state, message):
    with pytest.raises(ValueError, match=message):
        iter(numbers()).load_state_dict(state)


def test_a_state_saved_in_version_1_gives_the_rest_of_that_run():
    source = 'NumpySlicesDataset {"columns": ["n"], "sampler": '
    source += '[["RandomSampler", {"replacement": false, "shuffle": 2}]]}'
    state = {
        "mploader_state": 1,
        "epoch": 0,
        "seed": 5,
        "delivered": 1,
        "base": None,
        "progress": None,
    }
    state |= {"batch_sizes": [4], "rank": 0, "world": 1}
    state["steps"] = ['Batch {"drop_remainder": false}', source, "a source of 14 rows"]
    iterator = iter(numbers().batch(4))
    iterator.load_state_dict(state)
    assert [n.tolist() for (n,) in iterator] == [[1, 6, 8, 7], [3, 12, 9, 10], [2, 11]]
