import json
import random

import numpy as np
import pytest

import mploader as ml
from mploader import ranks


def numbers(count, **options):
    return ml.NumpySlicesDataset({"n": range(count)}, num_parallel_workers=0, **options)


def flat(dataset):
    return [n for row in dataset for n in row[0].ravel().tolist()]


def model(order, world, remainder):
    """Deal the rows out in turn."""
    extra = -len(order) % world
    dealt = {
        "pad": (order * (world + 1))[: len(order) + extra],
        "drop": order[: len(order) // world * world],
        "exact": order,
    }[remainder]
    return [dealt[rank::world] for rank in range(world)]


@pytest.mark.parametrize("remainder", ["pad", "drop", "exact"])
@pytest.mark.parametrize("kind", ["indexed", "stream"])
def test_shards_are_the_rows_dealt_out_in_turn(kind, remainder):
    ml.config.set_num_parallel_workers(0)
    for count, world in [(1, 1), (1, 3), (2, 5), (10, 2), (23, 4), (700, 3), (70, 64)]:
        source = numbers(count, shuffle=False)
        if kind == "stream":
            source = ml.GeneratorDataset(lambda count=count: iter(range(count)), "n").map(abs)
        shards = [source.shard(world, rank, remainder) for rank in range(world)]
        expected = model(list(range(count)), world, remainder)
        assert [flat(shard) for shard in shards] == expected
        assert [len(shard) for shard in shards] == [len(part) for part in expected]


@pytest.mark.parametrize(("count", "world"), [(1000, 1024), (5000, 1024), (99_999, 7), (3, 1)])
def test_shuffled_shards_partition_the_rows_for_many_ranks(count, world):
    source = numbers(count)
    exact = [flat(source.shard(world, rank, "exact").batch(count)) for rank in range(world)]
    assert sorted(n for part in exact for n in part) == list(range(count))
    assert {len(source.shard(world, rank)) for rank in range(world)} == {-(-count // world)}


@pytest.mark.parametrize("stream", [False, True])
def test_padding_can_be_marked(stream):
    source = numbers(10).filter(lambda n: True) if stream else numbers(10)
    rows = [row for rank in range(4) for row in source.shard(4, rank, padded_column="padded")]
    assert len(rows) == 12
    assert sorted(int(n) for n, padded in rows if not padded) == list(range(10))


@pytest.mark.parametrize("seeding", ["none", "own", "same"])
def test_ranks_agree_on_the_order_and_differ_in_augmentation(seeding):
    def epochs(rank):
        if seeding != "none":
            ml.config.set_seed(7 + rank * (seeding == "own"))
        kept = numbers(60).shuffle(9).filter(lambda n: random.random() < 0.8).shuffle(5)
        sharded = kept.shard(3, rank, "drop").map(lambda n: n + np.random.rand())
        return [flat(sharded) for _ in range(2)]

    first, second = zip(*map(epochs, range(3)), strict=True)
    for shards in (first, second):
        rows, draws = np.divmod(np.array(shards), 1)  # a rectangle, so the steps are equal
        assert len(np.unique(rows)) == len(np.unique(draws)) == rows.size > 30
    assert [int(n) for n in first[0]] != [int(n) for n in second[0]]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, [0, 1, 2, 3]),
        (
            {"RANK": "1", "WORLD_SIZE": "2", "SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"},
            [1, 3],
        ),
        ({"OMPI_COMM_WORLD_RANK": "2", "OMPI_COMM_WORLD_SIZE": "4"}, [2]),
        ({"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2"}, [0, 2]),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, [0, 1, 2, 3]),  # a batch script without srun
    ],
)
def test_the_rank_comes_from_the_launcher_when_the_loop_starts(monkeypatch, variables, expected):
    dataset = numbers(4, shuffle=False).shard()
    assert flat(dataset) == [0, 1, 2, 3]
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert (flat(dataset), len(dataset)) == (expected, len(expected))


def test_a_pipeline_that_could_fall_out_of_step_is_refused():
    def filtered(*place):
        return numbers(9).shard(*place).filter(lambda n: n > 0)

    with pytest.raises(ValueError, match="Filter comes after sharding"):
        next(iter(filtered(2, 0).batch(2)))
    assert len(list(filtered(2, 0).repeat().take(7))) == 7
    assert (
        len(list(filtered(1, 0))) == len([*filtered(2, 0, "exact"), *filtered(2, 1, "exact")]) == 8
    )
    with pytest.warns(UserWarning, match="different numbers of steps"):
        list(numbers(9, num_shards=2, shard_id=0).filter(lambda n: n > 0))


def test_a_shard_is_saved_without_its_rank(monkeypatch):
    loaded = ml.deserialize(json.loads(json.dumps(ml.serialize(numbers(6, shuffle=False).shard()))))
    monkeypatch.setattr(ranks, "place", lambda: ranks.Place(2, 3))
    assert flat(loaded) == [2, 5]
