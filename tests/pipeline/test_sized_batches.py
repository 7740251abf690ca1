"""``batch_by_size``, ``jagged_batch``, and padding on the left or to a multiple."""

import numpy as np
import pytest
from packing_cases import check_resuming, documents, in_file, in_memory, listed, run_ranks

import mploader as ml

RNG = np.random.default_rng(0)
SECONDS, RATIOS = RNG.lognormal(1, 0.6, 600).round(2), RNG.integers(5, size=600)


@pytest.fixture(autouse=True)
def seeded():
    ml.config.set_seed(2)
    ml.config.set_executor("inline")


def clips(decoded=None, **options):
    def decode(n):
        (decoded if decoded is not None else []).append(int(n))
        return np.full(int(SECONDS[n] * 10) + 1, n)

    table = {"n": np.arange(600), "sound": np.arange(600), "seconds": SECONDS, "ratio": RATIOS}
    return ml.NumpySlicesDataset(table, **options).map(decode, "sound")


def test_batches_keep_to_the_budget_with_little_padding_however_sizes_are_given():
    batches = listed(clips().batch_by_size(40, "seconds", buffer_size=300))
    assert sorted(n for batch in batches for n in batch[0]) == list(range(600))
    costs = [len(seconds) * max(seconds) for _, _, seconds, _ in batches]
    assert max(costs) <= 40
    assert SECONDS.sum() > 0.9 * sum(costs) > 0.8 * 40 * len(batches)
    for numbers, sounds, _, _ in batches:
        for n, sound in zip(numbers, sounds, strict=True):
            length = int(SECONDS[n] * 10) + 1
            assert sound == [n] * length + [0] * (len(sound) - length)
    for rows, size, inputs in [
        (clips(), SECONDS, None),
        (clips(), lambda n, *_: SECONDS[n], None),
        (clips(), float, "seconds"),
        (clips().filter(lambda *_: True), SECONDS, None),
        (clips().cache(), "seconds", None),
    ]:
        again = rows.batch_by_size(40, size, input_columns=inputs, buffer_size=300)
        assert listed(again) == batches
    assert listed(clips().batch_by_size(40, "seconds", buffer_size=300).cache()) == batches
    ml.config.set_executor("processes")
    rows = clips(num_parallel_workers=2)
    assert listed(rows.batch_by_size(40, "seconds", buffer_size=300)) == batches


@pytest.mark.parametrize("size", ["seconds", SECONDS])
def test_with_metadata_a_rank_decodes_only_its_own_rows_and_len_decodes_none(size):
    decoded, lengths = [], set()
    for rank in range(8):
        batches = clips(decoded).batch_by_size(40, size).shard(8, rank)
        lengths.add(len(batches))
        assert not decoded
        given = listed(batches)
        assert decoded == [n for batch in given for n in batch[0]]
        assert lengths == {len(given)}
        decoded.clear()


@pytest.mark.parametrize("size", ["seconds", "sound"])
def test_resuming_is_exact_on_any_number_of_ranks(size):
    def build(world=1, rank=0):
        budget = 40 if size == "seconds" else 400
        batches = clips().batch_by_size(budget, size, bucket="ratio", buffer_size=100)
        return batches.shard(world, rank, "exact")

    check_resuming(build, [1, 30])
    batches, state = [], None
    for world, steps in [(2, 5), (3, 4), (2, None)]:
        given, (state, *_) = run_ranks(build, world, state, steps)
        batches += [batch for rank in given for batch in rank]
    assert sorted(batches) == sorted(listed(build()))


def test_buckets_are_never_mixed_and_their_batches_are_full():
    rows = clips().batch_by_size(8, lambda n: 1, bucket=RATIOS, input_columns="n", buffer_size=100)
    batches = [ratios for *_, ratios in listed(rows)]
    assert all(len(set(ratios)) == 1 for ratios in batches)
    assert sum(map(len, batches)) == 600
    assert sum(len(ratios) < 8 for ratios in batches) <= 5


def test_rows_over_the_budget_and_rounded_lengths(tmp_path):
    docs = documents(200)
    rows = in_file(docs, tmp_path / "docs.bin")
    with pytest.raises(ValueError, match=r"(?s)over max_size=30.*record \d+ of .*docs.bin"):
        listed(rows.batch_by_size(30))
    alone, skipped = (listed(rows.batch_by_size(30, too_large=it)) for it in ("alone", "skipped"))
    assert sum(len(batch) for (batch,) in alone) == 200
    assert sum(len(batch) for (batch,) in skipped) == sum(len(doc) <= 30 for doc in docs)
    shapes = [t.shape for (t,) in rows.batch_by_size(100, max_rows=9, pad_to_multiple_of=8)]
    assert all(n <= 9 and width % 8 == 0 and n * width <= 100 for n, width in shapes)
    with pytest.raises(ValueError, match="has 3 numbers, but the source has 200 rows"):
        rows.batch_by_size(30, [1, 2, 3])


def test_a_bad_clip_costs_only_its_own_row():
    ml.config.set_error_samples_mode("skip")
    rows = clips().map(lambda sound: sound if sound[0] != 7 else 1 / 0, "sound")
    numbers = [n for batch in listed(rows.batch_by_size(40, "seconds")) for n in batch[0]]
    assert sorted(numbers) == [n for n in range(600) if n != 7]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("form", ["numbers", "pairs", "words", "equal", "large"])
def test_padding_on_either_side_to_a_multiple(side, form):
    lengths = [3] * 5 if form == "equal" else [3, 9, 1, 4, 2]
    inner = {"pairs": (2,), "large": (9000,)}.get(form, ())
    rows = [np.full((n, *inner), str(n) if form == "words" else n) for n in lengths]
    pad = "-" if form == "words" else -1
    batches = in_memory(rows, shuffle=False).padded_batch(
        2, pad_info={"tokens": (None, pad)}, pad_side=side, pad_to_multiple_of=4
    )
    for start, (batch,) in zip(range(0, 5, 2), batches, strict=True):
        width = -(-max(lengths[start : start + 2]) // 4) * 4
        for found, row in zip(batch, rows[start : start + 2], strict=True):
            parts = [row, np.full((width - len(row), *inner), pad)]
            np.testing.assert_array_equal(
                found, np.concatenate(parts[:: -1 if side == "left" else 1])
            )


@pytest.mark.parametrize("workers", [0, 2])
def test_jagged_batches_hold_each_list_without_padding(tmp_path, workers):
    pa, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    clicks = [doc.tolist() for doc in documents(50, 4)]
    tags = [None if n % 7 == 0 else [n] * (n % 3) for n in range(50)]
    table = {"n": range(50), "clicks": clicks, "tags": tags, "dense": [[0.5, n] for n in range(50)]}
    parquet.write_table(pa.table(table), tmp_path / "t.parquet", row_group_size=20)
    ml.config.set_executor("processes")
    rows = ml.ParquetDataset(tmp_path / "t.parquet", shuffle=True, num_parallel_workers=workers)

    def jagged(lists):
        lists = [each or [] for each in lists]
        return {"values": [n for each in lists for n in each], "lengths": [*map(len, lists)]}

    for dataset in (rows, rows.filter(lambda n: n != 3, "n")):
        for numbers, *others in listed(dataset.jagged_batch(8)):
            assert others == [jagged([table[name][n] for n in numbers]) for name in [*table][1:]]
    keyed = rows.jagged_batch(8, ["tags", "clicks"], output_column="sparse")
    for numbers, dense, sparse in listed(keyed):
        assert dense == [[0.5, n] for n in numbers]
        assert sparse == jagged([lists[n] for lists in (tags, clicks) for n in numbers])
    assert next(iter(keyed))[2]["lengths"].dtype == np.int32
    check_resuming(lambda: in_memory(documents(50)).jagged_batch(4), [3])


@pytest.mark.parametrize("kinds", [["en", "de"], [2**60, 2**60 + 1], [[1, 2], [2, 1]], [0.5, 1.0]])
def test_any_value_may_be_a_bucket(kinds):
    rows = ml.NumpySlicesDataset({"size": [1] * 4, "kind": kinds * 2}, shuffle=False)
    for bucket in "kind", kinds * 2, lambda size, kind: (size, kind):
        batches = [kind.tolist() for _, kind in rows.batch_by_size(4, bucket=bucket)]
        assert batches == [[kind] * 2 for kind in kinds]
