"""``mix``: its shares, its passes, and weights that change."""

import numpy as np
import pytest
from packing_cases import check_resuming, documents, in_memory, in_turn, listed, run_ranks

import mploader as ml

SIZES = 200, 31, 7


@pytest.fixture(autouse=True)
def seeded():
    ml.config.set_seed(1)
    ml.config.set_executor("inline")


def parts(streams=(), sizes=SIZES):
    """Row ``n`` of dataset ``d`` is ``1000 * d + n``. Those in ``streams`` have no positions."""
    made = [ml.NumpySlicesDataset({"n": 1000 * d + np.arange(n)}) for d, n in enumerate(sizes)]
    return [p.filter(lambda _: True) if d in streams else p for d, p in enumerate(made)]


def numbers(rows):
    return np.concatenate([np.ravel(row[0]) for row in rows])


def check_passes(rows):
    for dataset, size in enumerate(SIZES):
        own = rows[rows // 1000 == dataset]
        passes = [own[start : start + size].tolist() for start in range(0, len(own), size)]
        assert all(len(set(each)) == len(each) for each in passes)
        assert len(passes) < 3 or passes[0] != passes[1]


@pytest.mark.parametrize("weights", [[7, 2, 1], [1, 1, 1], [0.013, 0.9, 0.087]])
@pytest.mark.parametrize("stop", ["first", "last"])
def test_shares_hold_at_every_point_and_each_is_used_up_before_it_repeats(weights, stop):
    rows = numbers(ml.mix(parts(), weights, stop).batch(999))
    counts = (rows[:, None] // 1000 == np.arange(3)).cumsum(0)
    ideal = np.arange(1, len(rows) + 1)[:, None] * np.array(weights) / sum(weights)
    assert np.abs(counts - ideal).max() < 2
    check_passes(rows)
    is_over = (np.any if stop == "first" else np.all)(counts >= SIZES, axis=1)
    assert is_over.argmax() + 1 == len(rows) == len(ml.mix(parts(), weights, stop))
    for streams in ([0], [1, 2]):
        assert numbers(ml.mix(parts(streams), weights, stop)).tolist() == rows.tolist()


def test_every_rank_gets_every_dataset():
    for rank in range(2):
        rows = numbers(ml.mix(parts(sizes=(500, 500))).shard(2, rank))
        assert 0.4 < (rows >= 1000).mean() < 0.6


def test_a_schedule_changes_the_shares_and_may_retire_a_dataset():
    schedule = {40: [0, 1, 0], 50: [0, 1, 1]}
    rows = listed(ml.mix(parts(), [1, 0, 0], schedule=schedule, source_column="from"))
    sources = [source for _, source in rows]
    assert sources == [n // 1000 for n, _ in rows]
    assert sources[:50] == [0] * 40 + [1] * 10
    assert (sources.count(0), sources.count(1), sources[-1]) == (40, 31, 1)


@pytest.mark.parametrize("streams", [(), (0, 2)])
def test_workers_change_nothing_and_resuming_is_exact(streams):
    def build(workers=None):
        return ml.mix(parts(streams), [5, 3, 2]).batch(3, num_parallel_workers=workers)

    check_resuming(build, [1, 12, 100])
    check_resuming(lambda: ml.mix(parts(streams), [5, 3, 2]).filter(bool).shuffle(20), [5, 390])
    expected = listed(build())
    ml.config.set_executor("processes")
    assert listed(build(2)) == expected


@pytest.mark.parametrize("streams", [(), (1,)])
def test_weights_and_ranks_may_change_on_resume(streams):
    rows, state = [], None
    for world, weights in [(2, [8, 1, 1]), (3, [1, 2, 1]), (3, [1, 2, 1]), (1, [0, 0, 1])]:

        def build(world, rank, weights=weights):
            return ml.mix(parts(streams), weights, "never").shard(world, rank).batch(4)

        given, (state, *_) = run_ranks(build, world, state, 10)
        found = np.array(in_turn([numbers(batches).tolist() for batches in given]))
        shares = np.bincount(found // 1000, minlength=3)
        assert shares.tolist() == [len(found) * weight // sum(weights) for weight in weights]
        rows += found.tolist()
    check_passes(np.array(rows))
    iterator = build(2, 0).create_tuple_iterator()
    iterator.load_state_dict(state)
    counts = np.bincount(np.array(rows) // 1000).tolist()
    assert [share.rows for share in iterator.mix_report()] == counts
    assert iterator.mix_report()[2] == (counts[2], counts[2] / len(rows), counts[2] / 7)


def test_the_report_counts_whole_documents_that_were_packed():
    docs = [[doc for doc in documents(80, first=first) if len(doc)] for first in (0, 100)]
    iterator = ml.mix([*map(in_memory, docs)], [3, 1]).pack(32).batch(2).create_tuple_iterator()
    tokens = set(numbers(listed(iterator, 10)).tolist())
    finished = [sum(doc[-1] in tokens for doc in each) for each in docs]
    assert [share.rows for share in iterator.mix_report()] == finished


def test_weights_cannot_change_where_ranks_are_at_different_rows():
    def build(weights, **options):
        mixed = ml.mix(parts(), weights, "never", **options)
        return lambda world, rank: mixed.shard(world, rank).filter(lambda n: n % 3 > 0)

    _, states = run_ranks(build([1, 1, 1]), 2, None, 20)
    with pytest.raises(ValueError, match="give the new ones in schedule"):
        run_ranks(build([1, 0, 0]), 2, states, 1)
    (later, _), _ = run_ranks(build([1, 1, 1], schedule={100: [1, 0, 0]}), 2, states, 60)
    assert numbers(later[-20:]).max() < 1000


@pytest.mark.parametrize("streams", [(), (0,)])
def test_a_mix_may_have_one_dataset(streams):
    alone = ml.mix(parts(streams)[:1], [3])
    alone = alone if streams else ml.deserialize(ml.serialize(alone))
    assert sorted(numbers(alone)) == list(range(200))


def test_what_cannot_be_mixed_is_refused():
    one, two, _ = parts()
    for arguments, message in [
        (([one, two], [1]), "a weight for each of the 2"),
        (([one, two], [0, 0]), "not all 0"),
        (([one, two], [1, -1]), "at least 0"),
        (([one, two.rename("n", "m")],), "cannot mix the columns"),
        (([one, two.skip(99)],), "dataset 1 of the mix has no rows"),
        (([one, two.filter(lambda _: False)],), "dataset 1 of the mix has no rows"),
        (([one, two.map(np.float32)],), "mix cannot join column 'n'"),
    ]:
        with pytest.raises(ValueError, match=message):
            listed(ml.mix(*arguments))
