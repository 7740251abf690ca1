"""A stream resumes at its place without computing again what was delivered."""

import itertools
import json
import random

import numpy as np
import pytest

import mploader as ml


def numbers(count, **options):
    return ml.NumpySlicesDataset({"n": np.arange(count)}, **options)


def first(value):
    return int(np.ravel(value)[0])


def expand(n):
    return ml.NumpySlicesDataset({"n": 10 * first(n) + np.arange(1 + first(n) % 3)})


def buckets(rows, drop=False):
    length = lambda n: first(n) % 10  # noqa: E731
    return rows.bucket_batch_by_length("n", [1, 6], [4, 3, 2], length, drop_remainder=drop)


def collapsed(rows):
    """One number for each batch, which depends on its members and their order."""
    return rows.map(lambda n: int((n * np.arange(1, len(n) + 1)).sum()) % 10_007)


STEPS = {
    "filter": lambda rows, rng: rows.filter(lambda n: first(n) % 4),
    "random filter": lambda rows, rng: rows.filter(lambda n: random.random() < 0.8),
    "map": lambda rows, rng: rows.map(lambda n: n + random.randrange(5)),
    "inline map": lambda rows, rng: rows.map(lambda n: n + 1, python_multiprocessing=False),
    "flat_map": lambda rows, rng: rows.flat_map(expand),
    "buckets": lambda rows, rng: collapsed(buckets(rows, rng.random() < 0.3)),
    "batch": lambda rows, rng: collapsed(rows.batch(rng.randint(2, 3), rng.random() < 0.3)),
    "numbered batch": lambda rows, rng: collapsed(
        rows.batch(2, per_batch_map=lambda n, info: [x + info.get_batch_num() for x in n])
    ),
    "shuffle": lambda rows, rng: rows.shuffle(rng.choice([2, 7, 30])),
    "repeat": lambda rows, rng: rows.repeat(rng.randint(2, 3)),
    "endless": lambda rows, rng: rows.repeat().take(rng.randint(40, 120)),
    "skip": lambda rows, rng: rows.skip(rng.randint(0, 5)),
    "concat": lambda rows, rng: rows + numbers(9).filter(lambda n: n != 4) + numbers(3),
    "zip": lambda rows, rng: (
        rows.shuffle(2).zip(numbers(50).filter(bool).rename("n", "m")).map(max, ["n", "m"], "n")
    ),
}


def chain(seed):
    rng = random.Random(seed)
    count = rng.randint(30, 90)
    stream = ml.GeneratorDataset(lambda: iter(range(count)), "n")
    rows = rng.choice([numbers(count).filter(lambda n: n != 7), stream])
    rows = rows.cache() if rng.random() < 0.2 else rows
    names = rng.choices(list(STEPS), k=rng.randint(1, 4))
    for name in names:
        rows = STEPS[name](rows, rng)
    if rng.random() < 0.3:
        rows = rows.shard(3, rng.randrange(3), rng.choice(["pad", "drop", "exact"]))
        rows = rows.shuffle(5) if rng.random() < 0.5 else rows
    return rows, names


@pytest.mark.parametrize("seed", [*range(60), 941])
def test_random_chains_of_streams_resume_exactly_again_and_again(seed):
    ml.config.set_seed(seed)
    ml.config.set_num_parallel_workers(2 if seed % 20 == 0 else 0)
    rows, names = chain(seed)
    whole, rng = [int(n) for (n,) in rows], random.Random(seed)
    rows.set_epoch(0)
    iterator, found = iter(rows), []
    while len(found) < len(whole):
        steps = min(rng.randint(1, len(whole) // 4 + 1), len(whole) - len(found))
        found += [int(n) for (n,) in itertools.islice(iterator, steps)]
        state = json.loads(json.dumps(iterator.state_dict()))
        (iterator := iter(rows)).load_state_dict(state)
    assert found == whole, names


@pytest.mark.parametrize(
    "then",
    [
        lambda rows: rows.filter(lambda n: n % 3).batch(4),
        lambda rows: rows.filter(lambda n: n % 3).shuffle(50),
        lambda rows: rows.filter(lambda n: n % 3).repeat(2).shard(2, 1, "drop").batch(2),
        buckets,
        lambda rows: rows.flat_map(lambda n: ml.NumpySlicesDataset({"n": [n, n]})).batch(4),
    ],
)
def test_resuming_computes_no_row_that_was_delivered(then):
    computed = []
    ml.config.set_num_parallel_workers(0)
    rows = then(numbers(3000).map(lambda n: (computed.append(int(n)), n)[1]))
    iterator = iter(rows)
    delivered = [n for (batch,) in itertools.islice(iterator, 450) for n in np.ravel(batch)]
    state, following = iterator.state_dict(), next(iterator)[0]
    (resumed := iter(rows)).load_state_dict(state)
    computed.clear()
    assert np.array_equal(next(resumed)[0], following)
    again = set(computed[: computed.index(first(following)) + 1]) & set(delivered)
    assert again <= {delivered[-1]}  # a flat_map's row may have more to give
    assert computed.index(first(following)) < 100


def test_a_generator_is_read_again_but_the_maps_after_it_are_not():
    mapped = []
    ml.config.set_num_parallel_workers(0)
    rows = ml.GeneratorDataset(lambda: iter(range(500)), "n")
    iterator = iter(rows := rows.map(lambda n: (mapped.append(int(n)), n)[1]).batch(10))
    list(itertools.islice(iterator, 40))
    (resumed := iter(rows)).load_state_dict(iterator.state_dict())
    mapped.clear()
    assert [first(n) for (n,) in resumed] == list(range(400, 500, 10))
    assert mapped == list(range(400, 500))
